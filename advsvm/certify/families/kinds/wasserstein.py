"""The Wasserstein ball of type 1: ``E ‖δ‖_p <= sigma``, pooled over the rows."""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.candidate import Hints
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.matrices import pair_distances, row_lengths
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Rows, Sums, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.interval import Array, Interval


class WassersteinProofs(Proofs):
    """A reply's guide holds the ``transfers``, if there are more than two classes."""

    pooled = guide_is_by_pair = plain = True

    def takes_log_loss(self, n_classes: int) -> bool:
        """The noise adds the same penalty to any loss with the hinge's slopes."""
        return True

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """By Hölder's inequality, no piece rises by more than ``‖δ‖_p max_jk ‖w_j - w_k‖_q``."""
        penalty = survey.total_sigma * pair_distances(W, self.family.q).max()
        return loss.total(rows, survey) + penalty

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        return WassersteinMoves(self.family.p, guide)


@dataclass(frozen=True, eq=False)
class WassersteinMoves(Moves):
    """The noise adds ``total_sigma * max_jk ‖w_j - w_k‖_q`` to the total loss.

    Let ``A`` have a row ``e_j - e_k`` for each ``j < k``. If ``slope + AᵀT = 0``, then
    ``|<slope, W>| <= Σ_r ‖T_r‖_p max_jk ‖w_j - w_k‖_q``. Any ``transfers`` are made into such a
    ``T``, since ``AᵀA / K`` is the identity on rows that add up to zero. They are given for a total
    weight of 1, and columns that are left out are zero.
    """

    p: float
    transfers: Array | None

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        K, d = slope.shape
        first, second = np.nonzero(np.arange(K)[:, None] < np.arange(K))
        T = np.zeros((len(first), d))
        if self.transfers is not None:
            T[:, : self.transfers.shape[1]] = self.transfers * survey.total_weight
        A = np.eye(K)[first] - np.eye(K)[second]
        leftover = (slope + Interval(A.T) @ T) / K
        cost = 0.0
        for j in range(K - 1):  # a class at a time, since the rows may be very long
            repaired = leftover[j + 1 :] - leftover[j] + T[first == j]
            cost += row_lengths(repaired, self.p).sum()
        return cost / survey.total_sigma * (1 + 2 * survey.rounding)
