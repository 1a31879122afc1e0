"""``‖δ‖_p <= sigma`` surely, on each row."""

import numpy as np

from advsvm.certify.families.candidate import Hints
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.matrices import pair_distances
from advsvm.certify.families.moves import Moves, PairMoves
from advsvm.certify.families.rows import Rows, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.evaluation import norm
from advsvm.spec.interval import Array, Interval


class BallProofs(Proofs):
    """A reply's guide holds the ``directions`` of `PairMoves`."""

    guide_is_by_pair = True

    def takes_log_loss(self, n_classes: int) -> bool:
        """With two classes, the worst point of a row is the same for any loss."""
        return n_classes == 2

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """By Hölder's inequality, a piece with slope ``a`` rises by ``sigma ‖a‖_q`` at most."""
        return loss.total(rows, survey, pair_distances(W, self.family.q))

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        return BallMoves(self.family.p, guide)

    def moment(self, moves: Array, masses: Array) -> Array:
        return norm(moves, self.family.p).max(axis=-1)


class BallMoves(PairMoves):
    """A ball needs ``‖z‖_p <= 1``, and playing less often is no help."""

    def spent(self, sizes: Array, links: Array, total_weight: float, rounding: float) -> float:
        return 1.0 if sizes.max() <= 1 else np.inf
