"""A kernel's matrix on the training rows, and products with it that count all rounding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.certify.families.matrices import UNDERFLOW
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.interval import EPS, Array, Interval

BLOCK_COLUMNS = 64
"""A product is summed in blocks, which fit the cache and keep its rounding small."""


@dataclass(frozen=True, eq=False)
class KernelMatrix:
    """``columns(index)`` gives those columns of the computed matrix ``K``, as a new array's rows.

    The true entry differs by at most ``|K_ij| (relative_i + relative_j) + absolute_i absolute_j``.
    """

    columns: Callable[[Array], Array]
    relative: Array
    absolute: Array
    lengths: Array
    """No less than the length of each row's feature vector."""
    gaussian: bool = False
    """Whether no entry is negative, and the diagonal is exactly 1."""

    @classmethod
    def given(cls, K: Array) -> "KernelMatrix":
        """A matrix from the user, which is taken to be exact."""
        lengths = np.sqrt(np.abs(K.diagonal())) * (1 + EPS)
        return cls(partial(_columns, K), np.zeros(len(K)), np.zeros(len(K)), lengths)

    @classmethod
    @np.errstate(over="ignore")
    def rbf(cls, X: Matrix, gamma: float) -> "KernelMatrix":
        """``exp(-gamma ‖x - z‖²)``.

        The exponent comes from inner products, so its error is about ``d`` roundings of
        ``gamma (‖x‖ + ‖z‖)² <= 2 gamma (‖x‖² + ‖z‖²)``. Centring keeps that small.
        """
        if isinstance(X, np.ndarray):
            X = X - X.mean(axis=0)
        squares = gamma * _squared_lengths(X)
        exponent_errors = (_products(X) + 8) * EPS * squares  # each rounding is half of EPS
        # exp(a + b) - 1 <= (expm1(2a) + expm1(2b)) / 2, and exp itself rounds too.
        relative = np.expm1(2 * exponent_errors) * 0.51 + 2 * EPS
        absolute = np.sqrt(UNDERFLOW) * np.exp(exponent_errors)
        columns = partial(_rbf_columns, X, _transposed(X), gamma, squares)
        return cls(columns, relative, absolute, np.ones(len(squares)), gaussian=True)

    @classmethod
    @np.errstate(over="ignore")
    def polynomial(cls, X: Matrix, gamma: float, degree: int, coef0: float) -> "KernelMatrix":
        """``(gamma x·z + coef0) ** degree``.

        By Cauchy and Schwarz's inequality, the terms of the base add up to at most ``b(x) b(z)`` in
        size, where ``b(x)² = gamma ‖x‖² + |coef0|``.
        """
        sizes = (gamma * _squared_lengths(X) + abs(coef0)) ** (degree / 2)
        absolute = np.sqrt(degree * (_products(X) + 4) * EPS) * sizes + np.sqrt(UNDERFLOW)
        columns = partial(_polynomial_columns, X, _transposed(X), gamma, degree, coef0)
        return cls(columns, np.zeros(len(sizes)), absolute, sizes + absolute)

    def whole(self) -> Array:
        """All of the computed matrix."""
        return self.columns(np.arange(len(self.relative))).T

    def stored(self, K: Array) -> "KernelMatrix":
        """The same matrix, read from the result of `whole`."""
        return replace(self, columns=partial(_columns, K))

    @np.errstate(all="ignore")
    def times(self, A: Interval) -> Interval:
        """``A Kᵀ`` for the true matrix: the value of each row's function at each training row."""
        sizes = A.magnitude
        used = np.flatnonzero(sizes.any(axis=0))
        blocks = range(0, len(used), BLOCK_COLUMNS)
        rounding = (min(len(used), BLOCK_COLUMNS) + len(blocks) + 1) * EPS
        errors = sizes * rounding + A.radius  # each is multiplied by the size of an entry
        factors = A.mid
        if self.gaussian:
            factors = np.concatenate([A.mid, errors + sizes * self.relative, sizes])
        sums = np.zeros(factors.shape)
        for start in blocks:
            index = used[start : start + BLOCK_COLUMNS]
            block = self.columns(index)
            if self.gaussian:  # the exact diagonal is added below
                block[np.arange(len(index)), index] = 0.0
            sums += factors[:, index] @ block
        if self.gaussian:
            mid, by_column, terms = sums.reshape(3, *A.shape)
            mid, radius = mid + A.mid, by_column + terms * self.relative + errors
        else:  # by Cauchy and Schwarz's inequality
            mid, radius = sums, (errors @ self.lengths)[:, None] * self.lengths
        radius += (sizes @ self.absolute)[:, None] * self.absolute
        return Interval(mid, radius * (1 + (len(used) + 8) * EPS))


def rbf_entries(products: Array, first: Array, second: Array) -> Array:
    """Turn ``2 gamma x·z`` into the kernel in place, given ``gamma ‖x‖²`` and ``gamma ‖z‖²``."""
    products -= first[:, None]
    products -= second
    return np.exp(np.minimum(products, 0, out=products), out=products)


def polynomial_entries(products: Array, degree: int, coef0: float) -> Array:
    """The kernel, from ``gamma x·z``, which is overwritten."""
    if degree == 0:
        return np.ones_like(products)
    products += coef0
    K = products if degree == 1 else products * products
    for _ in range(degree - 2):  # ten times as fast as a power
        K *= products
    return K


def _columns(K: Array, index: Array) -> Array:
    return K.T[index]


def _rbf_columns(X: Matrix, Xt: Matrix, gamma: float, squares: Array, index: Array) -> Array:
    block = rbf_entries(dense((2 * gamma * X[index]) @ Xt), squares[index], squares)
    block[np.arange(len(index)), index] = 1.0
    return block


def _polynomial_columns(
    X: Matrix, Xt: Matrix, gamma: float, degree: int, coef0: float, index: Array
) -> Array:
    return polynomial_entries(dense((gamma * X[index]) @ Xt), degree, coef0)


def _transposed(X: Matrix) -> Matrix:
    return np.ascontiguousarray(X.T) if isinstance(X, np.ndarray) else sp.csr_array(X.T)


def _squared_lengths(X: Matrix) -> Array:
    return np.vecdot(X, X) if isinstance(X, np.ndarray) else (X * X).sum(axis=1)


def _products(X: Matrix) -> int:
    """The most terms in an inner product of two rows."""
    return X.shape[1] if isinstance(X, np.ndarray) else int(np.diff(X.indptr).max())
