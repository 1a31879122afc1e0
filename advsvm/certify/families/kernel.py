"""A kernel's feature space, where vectors are combinations of the training rows' features.

The adversary is unchanged by rotation, so it sees some vectors only through their Gram matrix. If
``B Bᵀ`` is at least that matrix, the vectors are the image of ``B``'s rows under a contraction.
A contraction is a mean of rotations and reflections, and the worst case is convex in the weights.
So weights ``B`` meet at least as much noise, and a slope ``B`` costs at least as much to cancel.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.candidate import Classifier
from advsvm.certify.families.kernel_matrix import KernelMatrix
from advsvm.certify.families.matrices import (
    gram,
    largest_eigenvalue,
    least_eigenvalue_near_one,
    padded,
    transposed,
)
from advsvm.spec.interval import EPS, Array, Interval

BLOCK_ROWS = 128
"""Sums over the training rows are formed in blocks, to keep their rounding and memory small."""


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """``factor`` is any matrix with a row for each training row. The bounds are tight if
    ``factor @ factor.T`` is the kernel matrix, and true whatever it has dropped or rounded."""

    matrix: KernelMatrix
    factor: Array

    def values_and_coordinates(self, A: Interval) -> tuple[Interval, Array]:
        """For the vectors ``A φ``: their products with each ``φ_i``, and a ``B`` as above."""
        if not A.magnitude.any():
            return Interval(A.mid), A.mid @ self.factor
        values = self.matrix.times(A)
        return values, padded(A.mid @ self.factor, _inner_products(values, A))

    @np.errstate(all="ignore")
    def easier_rows(self, y: Array) -> Array:
        """Rows in coordinates whose optimum is no more than the kernel's, under any adversary.

        With ``K ⪯ F Fᵀ + diag(e²)``, the rows ``(F, diag(e))`` will do. For two classes one column
        ``±e``, signed by the label, does too: a weight ``‖v‖`` on it raises every margin at least
        as much as weights ``v`` on ``diag(e)`` would, and meets the same noise.
        """
        F, (n, rank) = self.factor, self.factor.shape
        sizes = np.sqrt(np.vecdot(F, F) * (rank + 2) * EPS)  # of the rounding in F Fᵀ
        relative, absolute = self.matrix.relative, self.matrix.absolute
        by_row, by_column = np.zeros(n), np.zeros(n)
        for start in range(0, n, BLOCK_ROWS):
            index = np.arange(start, min(start + BLOCK_ROWS, n))
            block = self.matrix.columns(index)
            errors = np.abs(block - F[index] @ F.T) + np.outer(sizes[index], sizes)
            errors += np.abs(block) * (relative[index, None] + relative)
            errors += np.outer(absolute[index], absolute)
            by_row[index] = errors.sum(axis=1)
            by_column += errors.sum(axis=0)
        e = np.sqrt(np.maximum(by_row, by_column) * (1 + (n + 8) * EPS))  # Gershgorin's theorem
        return np.column_stack([F, (2 * y - 1) * e if y.max() == 1 else np.diag(e)])

    @np.errstate(all="ignore")
    def transfer_upper(
        self, model: Classifier, X: Array, W: Array, intercepts: Array, upper: float
    ) -> float:
        """The hinge objective of ``model``, given that of ``(W, intercepts)`` on rows ``X``.

        Suppose that the model's weights meet no more noise than ``t W`` would, with ``t >= 1``,
        and that its pieces exceed ``t`` times the other's by at most ``excess``. Under any
        adversary, its objective is then at most ``t * upper + excess``.
        """
        A, offsets = model.by_class()
        differences = Interval.rounded(A[1:] - A[:1])
        products = _inner_products(self.matrix.times(differences), differences)
        try:
            t = _stretch(products, gram(Interval.rounded(W[1:] - W[:1]))) if A.any() else 1.0
        except np.linalg.LinAlgError:
            return np.inf
        own = self.matrix.times(Interval(A)) + offsets[:, None]
        change = own - (Interval(W) @ X.T + intercepts[:, None]) * t
        excess = (change.high.max(axis=0) - change.low.min(axis=0)).max()
        bound = float((t * upper + excess) * (1 + 4 * EPS))
        return np.inf if np.isnan(bound) else bound


def _inner_products(values: Interval, A: Interval) -> Interval:
    """``values @ Aᵀ``."""
    total = values[:, :BLOCK_ROWS] @ transposed(A[:, :BLOCK_ROWS])
    for start in range(BLOCK_ROWS, A.shape[1], BLOCK_ROWS):
        span = slice(start, start + BLOCK_ROWS)
        total = total + values[:, span] @ transposed(A[:, span])
    return total


def _stretch(products: Interval, reference: Interval) -> float:
    """A ``t >= 1`` with ``products ⪯ t² reference``."""
    R = Interval(np.linalg.inv(np.linalg.cholesky(reference.mid)))
    least = least_eigenvalue_near_one(R @ reference @ transposed(R))
    ratio = largest_eigenvalue(R @ products @ transposed(R)) / least
    return float(np.maximum(np.sqrt(ratio) * (1 + 2 * EPS), 1.0))
