"""Kernels, and coordinates for the training rows in a kernel's feature space.

A kernel is a plain dict of its parameters, so that a fitted model can hold it.
"""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpstrf
from sklearn.base import BaseEstimator
from sklearn.utils.extmath import row_norms

from advsvm.certify.families.kernel_matrix import KernelMatrix, polynomial_entries, rbf_entries
from advsvm.errors import SpecError, TooLarge
from advsvm.fitting.sample import column_moments
from advsvm.memory import check_memory
from advsvm.spec.arguments import check_choice, check_number
from advsvm.spec.arrays import Matrix, dense

_PAIR_BYTES = 36  # the matrix, its errors, its factor and their product, as measured
_NYSTROEM = (
    "Put sklearn.kernel_approximation.Nystroem in a Pipeline, before this estimator with "
    'kernel="linear".'
)
MAX_ROWS = 10_000  # the kernel matrix and its factor then take 1.6 GB
_NAMES = ("linear", "rbf", "poly", "polynomial", "precomputed")
_ROUNDING = 1e-5  # of the largest entry; lets through a matrix that was computed in float32
_BLOCK_ENTRIES, _LEAST_BLOCK_ROWS = 2**18, 128  # a block stays in the cache, but keeps BLAS busy
_CHECKED_ROWS = 512  # at a time, so that checking a factor needs no second matrix

Kernel: TypeAlias = dict[str, Any]


def resolve_kernel(
    estimator: BaseEstimator, X: Matrix, weights: np.ndarray | None = None
) -> Kernel:
    """Check the estimator's ``kernel, gamma, degree, coef0``, and make ``gamma`` a number.

    ``X`` is dense or CSR, and ``weights`` sum to 1. The meanings are those of scikit-learn's SVC.
    """
    kernel, gamma = estimator.kernel, estimator.gamma
    if not callable(kernel):
        check_choice("kernel, if not a function,", kernel, _NAMES)
    if not (isinstance(estimator.degree, Integral) and int(estimator.degree) >= 0):
        raise SpecError(f"degree must be an integer >= 0, not {estimator.degree!r}.")
    check_number("coef0", estimator.coef0)
    if isinstance(gamma, str):
        check_choice("gamma, if not a number,", gamma, ("scale", "auto"))
    else:
        check_number("gamma", gamma, at_least=0)
    if kernel not in ("rbf", "poly", "polynomial"):
        return {"kernel": kernel}
    n, d = X.shape
    if gamma == "scale":
        mean, variance = column_moments(X, np.full(n, 1 / n) if weights is None else weights)
        gamma = 1 / (d * (variance.mean() + mean.var()) or 1)
    gamma = 1 / d if gamma == "auto" else float(gamma)
    return {"kernel": kernel, "gamma": gamma, "degree": estimator.degree, "coef0": estimator.coef0}


def gram(kernel: Kernel, X: Matrix, Z: Matrix) -> np.ndarray:
    """The dense matrix ``k(X[i], Z[j])``, for any kernel but a precomputed one."""
    name = kernel["kernel"]
    if callable(name):
        K = dense(name(X, Z))
        if K.shape != (X.shape[0], Z.shape[0]):
            raise SpecError(
                f"kernel(X, Z) returned shape {K.shape}. It must return a matrix with a row for "
                f"each row of X and a column for each row of Z: {X.shape[0], Z.shape[0]}."
            )
    elif name == "rbf":
        # scikit-learn's rbf_kernel spends longer on checking a small input than on the kernel.
        if not (sparse.issparse(X) or sparse.issparse(Z)):
            centre = Z.mean(axis=0)  # distances come from inner products, which cancel far from 0
            X, Z = X - centre, Z - centre
        squares = (kernel["gamma"] * row_norms(rows, squared=True) for rows in (X, Z))
        K = rbf_entries(dense(X @ (2 * kernel["gamma"] * Z.T)), *squares)
    elif name == "linear":
        K = dense(X @ Z.T)
    else:
        products = dense(X @ (kernel["gamma"] * Z.T))
        K = polynomial_entries(products, kernel["degree"], kernel["coef0"])
    return finite(K)


def finite(values: np.ndarray) -> np.ndarray:
    """Refuse values of a kernel that are not numbers."""
    if not np.isfinite(values).all():
        raise SpecError("The kernel gave NaN or infinity. Scale the features, or lower gamma.")
    return values


def formula_matrix(kernel: Kernel, X: Matrix) -> KernelMatrix:
    """The checker's matrix of a kernel that has a formula, on the rows ``X``."""
    if kernel["kernel"] == "rbf":
        return KernelMatrix.rbf(X, kernel["gamma"])
    if kernel["kernel"] == "linear":
        return KernelMatrix.polynomial(X, 1.0, 1, 0.0)
    return KernelMatrix.polynomial(X, kernel["gamma"], kernel["degree"], kernel["coef0"])


def gram_blocks(kernel: Kernel, X: Matrix, Z: Matrix) -> Iterator[np.ndarray]:
    """The kernel matrix of ``X`` and ``Z``, a few rows at a time."""
    step = max(_LEAST_BLOCK_ROWS, _BLOCK_ENTRIES // max(Z.shape[0], 1))
    return (gram(kernel, X[start : start + step], Z) for start in range(0, X.shape[0], step))


def training_gram(
    kernel: Kernel, X: Matrix, index: np.ndarray, n_given: int
) -> tuple[np.ndarray, KernelMatrix]:
    """The kernel matrix of ``X``, the rows at ``index`` among the ``n_given`` that were passed.

    It comes as an array, and with bounds on its errors.
    """
    if len(index) > MAX_ROWS:
        raise TooLarge(
            f"A kernel needs a matrix with an entry for each pair of rows, and {len(index):,} rows "
            f"are more than the limit of {MAX_ROWS:,}. {_NYSTROEM}"
        )
    check_memory(_PAIR_BYTES * len(index) ** 2, f"A kernel on {len(index):,} rows", _NYSTROEM)
    if callable(kernel["kernel"]):
        K = gram(kernel, X, X)
    elif kernel["kernel"] != "precomputed":
        matrix = formula_matrix(kernel, X)
        with np.errstate(all="ignore"):
            K = finite(matrix.whole())
        return K, matrix.stored(K)
    elif X.shape[1] == n_given:
        K = dense(X[:, index])
    else:
        raise SpecError(
            f"A precomputed kernel must be a square matrix, but X has shape {n_given, X.shape[1]}."
        )
    return K, KernelMatrix.given(K)


def factor(K: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return features ``F`` of shape ``(n, rank)`` with ``F @ F.T ≈ K``, and their ``basis``.

    ``basis`` lists the rows that span all others, and ``F[basis]`` is lower triangular. This is
    Cholesky's factorisation with pivoting: it stops when only rounding is left of ``K``'s largest
    entries. What it drops may matter, and the checker counts it.
    """
    triangle, pivots, rank, _ = dpstrf(K, lower=True)
    F = np.zeros((len(K), max(rank, 1)))
    F[pivots - 1, :rank] = np.tril(triangle[:, :rank])
    del triangle
    size = max(K.max(), -K.min())
    blocks = (slice(i, i + _CHECKED_ROWS) for i in range(0, len(K), _CHECKED_ROWS))
    error = max(np.abs(F[rows] @ F.T - K[rows]).max() for rows in blocks)
    if error > _ROUNDING * size:
        raise SpecError(
            "The kernel matrix is not symmetric positive semidefinite, so it has no feature "
            "space. Use a valid kernel; a polynomial one needs coef0 >= 0."
        )
    return F, pivots[:rank].astype(np.intp) - 1
