"""Row blocks of Dask arrays: cut to match, checked where they live, and summarised."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError, needs_extra


@dataclass(frozen=True)
class Block:
    """Some checked rows, possibly none. It stays on its worker."""

    X: Any
    y: np.ndarray
    weights: np.ndarray
    row_data: np.ndarray | None

    def __sizeof__(self) -> int:
        # Dask spills by size, and would otherwise count only the shell.
        return sum(size_of(part) for part in (self.X, self.y, self.weights, self.row_data))


class Workers:
    """Runs functions beside their data: on the current Dask client, or else in this process."""

    def __init__(self) -> None:
        with needs_extra("dask"):
            import distributed
        try:
            self.client = distributed.get_client()
        except ValueError:
            self.client = None

    def hold(self, tasks: list) -> list:
        """Compute delayed values, and leave them where they are."""
        import dask

        return self.client.compute(tasks) if self.client else list(dask.compute(*tasks))

    def map(self, function: Any, *held: list) -> list:
        """Apply a function to held values, and hold the results."""
        if self.client is None:
            return list(map(function, *held))
        return self.client.map(function, *held, pure=False)

    def collect(self, function: Any, *held: list) -> list:
        """Apply a function to held values, and fetch the results, which must be small."""
        if self.client is None:
            return self.map(function, *held)
        # Go first, while the values just made have not been spilled.
        return self.client.gather(self.client.map(function, *held, pure=False, priority=1))


def is_dask(X: Any) -> bool:
    """Whether ``X`` is a Dask array. This never imports Dask."""
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(X, module.Array)


def whole_rows(X: Any) -> Any:
    """``X`` with every row in one chunk."""
    if X.ndim != 2 or not X.shape[1] > 0:
        raise SpecError(
            f"X must have shape (rows, features), with a known number of features, not {X.shape}."
        )
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def cut_like(X: Any, name: str, values: Any) -> Any:
    """``values`` as a Dask array with the row chunks of ``X``, and whole in other directions."""
    import dask.array as da

    if not is_dask(values):
        lazy = hasattr(values, "to_dask_array")
        values = values.to_dask_array(lengths=True) if lazy else np.asarray(values)
    unknown = values.ndim and np.isnan([X.shape[0], values.shape[0]])
    if np.all(unknown) and values.numblocks[0] == X.numblocks[0]:
        return values.rechunk(dict.fromkeys(range(1, values.ndim), -1))  # each block is checked
    if np.any(unknown):
        raise SpecError(
            f"The rows of X and {name} cannot be matched, because their chunk sizes are unknown. "
            "Call compute_chunk_sizes() on each Dask array first."
        )
    if values.shape[:1] != X.shape[:1]:
        raise SpecError(f"{name} has shape {values.shape}, but X has {X.shape[0]} rows.")
    chunks = (X.chunks[0], *values.shape[1:])
    return values.rechunk(chunks) if is_dask(values) else da.from_array(values, chunks, name=False)


def read_blocks(X: Any, y: Any, weights: Any = None, row_data: Any = None) -> list:
    """One delayed `Block` for each row chunk of ``X``."""
    import dask

    X = whole_rows(X)
    if y is None:
        raise SpecError("This needs y, the label of each row, but y is None.")
    if np.isscalar(weights):
        weights = np.ones_like(cut_like(X, "y", y), dtype=float) * weights
    columns = [X.to_delayed().ravel()]
    for name, values in {"y": y, "sample_weight": weights, "row_data": row_data}.items():
        given = values is not None
        columns.append(
            cut_like(X, name, values).to_delayed().ravel() if given else [None] * X.numblocks[0]
        )
    return [dask.delayed(_check)(*parts) for parts in zip(*columns)]


def size_of(array: Any) -> int:
    """The bytes in a dense or CSR array, or in None."""
    if sp.issparse(array):
        return array.data.nbytes + array.indices.nbytes + array.indptr.nbytes
    return 0 if array is None else array.nbytes


def _check(X: Any, y: Any, weights: Any, row_data: Any) -> Block:
    X, y = _numbers("X", X), np.asarray(y)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    weights = np.ones(X.shape[0]) if weights is None else _numbers("sample_weight", weights)
    row_data = None if row_data is None else _numbers("row_data", row_data)
    if (
        not y.shape == weights.shape == X.shape[:1]
        or row_data is not None
        and len(row_data) != len(y)
    ):
        raise SpecError(
            f"A chunk of X has {X.shape[0]} rows, but its y has shape {y.shape}. y and "
            "sample_weight need one number for each row, and row_data one entry."
        )
    if (y != y).any() or y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
        raise SpecError("y holds NaN or continuous values, but must hold class labels.")
    if (weights < 0).any():
        raise SpecError("sample_weight has negative entries. Use 0 to leave a row out.")
    return Block(X, y, weights, row_data)


def _numbers(name: str, values: Any) -> Any:
    try:
        if np.iscomplexobj(values) or np.ma.is_masked(values):
            raise TypeError("it has complex or masked entries")
        if sp.issparse(values):
            values = sp.csr_array(values, dtype=float)
        else:
            values = np.ascontiguousarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise SpecError(f"{name} must be an array of real numbers ({error}).") from error
    if not np.isfinite(values.data if sp.issparse(values) else values).all():
        raise SpecError(f"{name} contains NaN or infinity. Fill in or drop those rows.")
    return values
