"""Hand rows of numbers to someone else's estimator in the kind of container that it expects."""

from dataclasses import dataclass

import narwhals as nw
import numpy as np
import scipy.sparse as sp

from advsvm.spec.arrays import Matrix
from advsvm.spec.frames import as_frame


@dataclass(frozen=True)
class Layout:
    """An array, a ``sparse`` class, or a table of some ``library`` with these ``columns``."""

    sparse: type | None = None
    library: nw.Implementation | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: object) -> "Layout":
        if (table := as_frame(given, "X")) is not None:
            return cls(library=table.implementation, columns=tuple(table.columns))
        if sp.issparse(given):
            return cls(sp.csr_matrix if sp.isspmatrix(given) else sp.csr_array)
        return cls()

    def holding(self, rows: Matrix) -> object:
        """A copy of the rows, since an estimator may write into what it is given."""
        if self.sparse:
            return self.sparse(rows, copy=True)
        numbers = rows.copy() if isinstance(rows, np.ndarray) else rows.toarray()
        if self.library is None:
            return numbers
        table = nw.from_numpy(numbers, backend=self.library)  # type: ignore[arg-type]
        return table.rename(dict(zip(table.columns, self.columns))).to_native()


def as_matrix(given: object) -> Matrix:
    """What an estimator returned, as rows of float64. Sparse rows stay sparse."""
    if sp.issparse(given):
        return sp.csr_array(given, dtype=np.float64)
    numbers = np.asarray(given).astype(np.float64, casting="unsafe", copy=False)
    return numbers.reshape(len(numbers), -1)


def stored_per_row(rows: Matrix) -> int:
    """The most numbers that one of the rows takes in memory."""
    if isinstance(rows, np.ndarray):
        return rows.shape[1]
    return int(np.diff(rows.indptr).max(initial=1))
