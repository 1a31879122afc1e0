"""``E δ = 0`` and ``E δδᵀ ⪯ sigma * matrix`` on each row.

Two classes see the noise along one direction alone, so their proofs are those of ``variance.py``.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from advsvm.certify.families.candidate import Maximiser, on_simplex
from advsvm.certify.families.kinds.variance import ROOM, VarianceProofs, best_piece
from advsvm.certify.families.matrices import (
    UNDERFLOW,
    gram,
    largest_eigenvalue,
    least_eigenvalue_near_one,
    row_sums,
    solve,
    square_factor,
)
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Block, Sums, Survey
from advsvm.certify.families.upper import RowLoss
from advsvm.spec.interval import EPS, Array, Interval


class CovarianceProofs(VarianceProofs):
    """With more than two classes, a reply's guide holds the ``positions`` of `CovarianceMoves`."""

    def row_loss(self, W: Interval, maximiser: Maximiser) -> RowLoss:
        positions = square_factor(gram(W[1:] - W[:1], self.family.matrix))
        positions = np.vstack([np.zeros(W.shape[0] - 1), positions])
        return partial(under_covariance, positions, maximiser)

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        K = n_classes
        if K == 2:
            return super().moves(K, guide)
        return CovarianceMoves(np.eye(K, K - 1) if guide is None else guide.reshape(K, K - 1))

    def written_moments(self, moves: Array, masses: Array) -> Array:
        return ((moves.mT * masses) @ moves).reshape(*moves.shape[:-2], -1)


def under_covariance(positions: Array, maximiser: Maximiser, s: Array, sigma: Array) -> Array:
    """`under_variance` on each of some axes ``V``, for ``positions`` and ``E δδᵀ ⪯ sigma I``.

    With ``c_k = sqrt(sigma) V (w_k - β)``, the loss is at most
    ``Σ_a r_a / (2 λ_min(V Vᵀ)) + max_k s_k + Σ_a c_ka² / (2 r_a)``.
    """
    p = on_simplex(maximiser(s.T, positions, sigma)).T
    arms = Interval.rounded(positions - (p @ positions)[:, None])  # (n, K, K - 1)
    _, spreads, V = np.linalg.svd(np.sqrt(p)[:, :, None] * arms.mid, full_matrices=False)
    r = ROOM * np.sqrt(sigma)[:, None] * spreads + UNDERFLOW
    rounding = 1 + (len(s) + 4) * EPS
    squares = (arms @ V.mT).magnitude ** 2 * sigma[:, None, None]
    pushes = (squares / (2 * r[:, None])).sum(axis=2) * rounding
    price = r.sum(axis=1) / (2 * least_eigenvalue_near_one(Interval(V) @ V.mT)) * rounding
    return (best_piece(s, pushes.T) + price) * (1 + EPS)


@dataclass(frozen=True, eq=False)
class CovarianceMoves(Moves):
    """Each row moves by ``δ_k = Qᵀ m_k``, for a matrix ``Q`` that all rows share.

    The row's ``m_k`` have ``K - 1`` entries, mean zero and a covariance of at most ``sigma I``.
    They would be its best moves if the weights were ``positions``. The moves add ``H Q`` to the
    slope, with ``H_k = Σ_i weight_i p_ik m_ik``, and take ``λ_max(Q Qᵀ)`` times the budget.
    """

    positions: Array

    def block_sums(self, block: Block, p: Array) -> Sums:
        p = p.T[:, :, None]  # (n, K, 1)
        arms = self.positions - p.mT @ self.positions
        left, _, right = np.linalg.svd(np.sqrt(p) * arms, full_matrices=False)
        m = np.where(p > 0, left @ right / np.sqrt(p), 0.0)
        # Centring m can only lower its second moment, which is about the identity.
        moment = Interval.rounded(p * m, len(self.positions) + 1).map(np.matrix_transpose) @ m
        t = np.sqrt(block.sigma / row_sums(moment).max(axis=1)) * (1 - 2 * EPS)
        weighted = (block.weights * t)[:, None, None] * p
        return {
            "pushes": (weighted * (m - p.mT @ m)).sum(axis=0),
            "push_terms": (weighted * (np.abs(m) + p.mT @ np.abs(m))).sum(axis=0),
        }

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        pushes = Interval(sums["pushes"], survey.rounding * sums["push_terms"])
        # Both sides add up to zero over the classes, so the first equation follows from the rest.
        return largest_eigenvalue(gram(solve(pushes[1:], slope[1:])))
