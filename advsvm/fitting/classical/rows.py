"""Training rows seen through a kernel, where possible without the whole kernel matrix."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC

from advsvm.certify.families.classical import KernelScores
from advsvm.certify.families.kernel_matrix import KernelMatrix
from advsvm.fitting.kernels import (
    Kernel,
    factor,
    finite,
    formula_matrix,
    gram_blocks,
    training_gram,
)
from advsvm.spec.arrays import Matrix, dense

_VERIFIED_ROWS = 1000  # up to here, checking that a kernel matrix is semidefinite is cheap
_RICH_COLUMNS = 10  # with more, a kernel's feature space puts many rows on the margin
_LIBSVM_TOLS = (1e-7, 1e-3)  # it caches its kernel in float32; the coarser is its default
_LIBSVM_STEPS, _STEPS_PER_ROW = 100_000, 200  # many times what well-scaled data takes


@dataclass(frozen=True)
class KernelRows:
    """The rows ``index`` of the array ``given``.

    ``X`` holds them less ``centre``, for the kernels under which an SVM ignores the origin. For a
    function or a precomputed kernel, ``X`` is their kernel matrix and ``kernel`` is None.
    """

    kernel: Kernel | None
    given: Matrix
    index: np.ndarray
    X: Matrix
    centre: np.ndarray

    @classmethod
    def read(cls, kernel: Kernel, given: Matrix, index: np.ndarray) -> "KernelRows":
        name, centre = kernel["kernel"], np.zeros(given.shape[1])
        X = _rows(given, index)
        if name == "precomputed" or callable(name):
            K = training_gram(kernel, X, index, given.shape[0])[0]
            return cls(None, given, index, K, centre)
        if name in ("linear", "rbf") and not sparse.issparse(X):
            centre = X.mean(axis=0)
            X -= centre
        return cls(kernel, given, index, X, centre)

    @property
    def linear(self) -> bool:
        return self.kernel is not None and self.kernel["kernel"] == "linear"

    @cached_property
    def originals(self) -> Matrix:
        """The rows as they were given, which is how the checker reads them."""
        return _rows(self.given, self.index)

    @cached_property
    def matrix(self) -> KernelMatrix:
        """The checker's kernel matrix."""
        if self.kernel is None:
            return KernelMatrix.given(self.X)
        return formula_matrix(self.kernel, self.originals)

    @cached_property
    def scores(self) -> KernelScores:
        return KernelScores(self.matrix)

    def squared_radius(self) -> float:
        """The squared length of the longest row in feature space, as `block` sees it."""
        if self.linear:
            return float((self.X * self.X).sum(axis=1).max())
        return float(self.matrix.lengths.max() ** 2)

    def take(self, rows: np.ndarray) -> "KernelRows":
        """Some of the rows, given in increasing order."""
        if len(rows) == len(self.index):
            return self
        X = _rows(self.X, rows) if self.kernel else self.block(rows)
        return replace(self, index=self.index[rows], X=X)

    def block(self, rows: np.ndarray) -> np.ndarray:
        """A new array with the kernel matrix of these rows."""
        if self.kernel is None:
            return self.X[np.ix_(rows, rows)]
        return np.vstack(list(gram_blocks(self.kernel, self.X[rows], self.X[rows])))

    def product(self, v: np.ndarray) -> np.ndarray:
        """The kernel matrix times ``v``, at a cost that grows with its change from the last."""
        return self.X @ (self.X.T @ v) if self.linear else finite(self.scores(v).mid)

    def features(self) -> Matrix:
        """Coordinates of the rows in feature space."""
        if self.kernel is None:
            return factor(self.X)[0]
        if self.kernel["kernel"] == "linear":
            return self.X
        return factor(training_gram(self.kernel, self.X, self.index, len(self.index))[0])[0]

    def assumption(self) -> str | None:
        """Refuse a kernel that is not semidefinite, or say that it was too large to check."""
        kernel = self.kernel
        if kernel and not (kernel["kernel"].startswith("poly") and kernel["coef0"] < 0):
            return None
        if len(self.index) <= _VERIFIED_ROWS:
            self.features()
            return None
        return "the optimum, provided that the kernel matrix is positive semidefinite"

    def libsvm(
        self, labels: np.ndarray, C: np.ndarray, tol: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """libsvm's ``αᵢ yᵢ`` in its own layout, with a column for every row, and its steps."""
        options = dict(self.kernel or {"kernel": "precomputed"})
        options["kernel"] = options["kernel"].replace("polynomial", "poly")
        X = self.X
        if not isinstance(X, np.ndarray):
            X = sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape)  # with 32-bit indices
        # A rich feature space puts many rows on the margin. There libsvm converges quickly and
        # polishing is dear; with few such rows it is the other way round.
        if options["kernel"] != "linear" and X.shape[1] > _RICH_COLUMNS:
            options["tol"] = float(np.clip(tol / 10, *_LIBSVM_TOLS))
        # On badly scaled data libsvm can run for days. Polishing takes over from where it stops.
        model = SVC(**options, max_iter=_LIBSVM_STEPS + _STEPS_PER_ROW * len(labels))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(X, labels, sample_weight=C)
        found = dense(model.dual_coef_)
        coef = np.zeros((len(found), len(labels)))
        coef[:, model.support_] = -found if len(found) == 1 else found
        return coef, model.n_iter_


def _rows(X: Matrix, index: np.ndarray) -> Matrix:
    return sparse.csr_array(X[index]) if sparse.issparse(X) else X.take(index, axis=0)
