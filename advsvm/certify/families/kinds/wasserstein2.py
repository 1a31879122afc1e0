"""The Wasserstein ball of type 2: ``E ‖δ‖₂² <= sigma``, pooled over the rows."""

import numpy as np

from advsvm.certify.families.candidate import Hints
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.matrices import UNDERFLOW, pair_distances
from advsvm.certify.families.moves import Moves, PairMoves
from advsvm.certify.families.rows import Rows, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.interval import EPS, Array, Interval


class Wasserstein2Proofs(Proofs):
    """A reply's guide holds the ``directions`` of `PairMoves`."""

    pooled = guide_is_by_pair = True
    degree = 2

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """For any positive price, ``a·δ <= sigma ‖a‖² / (4 price) + price ‖δ‖² / sigma``."""
        price = hints.price if hints.price > 0 else 1.0
        shifts = pair_distances(W, 2) ** 2 / (4 * price) * (1 + 2 * EPS) + UNDERFLOW
        return loss.total(rows, survey, shifts) + survey.total_weight * price

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        return PooledSquareMoves(self.family.p, guide)

    def moment(self, moves: Array, masses: Array) -> Array:
        return np.vecdot(np.vecdot(moves, moves), masses)


class PooledSquareMoves(PairMoves):
    """The moves spend the mean of ``links ‖z‖²`` times the budget."""

    def spent(self, sizes: Array, links: Array, total_weight: float, rounding: float) -> float:
        return links @ sizes**2 / total_weight * (1 + 3 * rounding)
