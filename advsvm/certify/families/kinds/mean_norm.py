"""``E δ = 0`` and ``E ‖δ‖_p <= sigma`` on each row."""

from dataclasses import dataclass

from advsvm.certify.families.candidate import Hints
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.matrices import row_lengths
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Rows, Sums, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.interval import Array, Interval


class NormProofs(Proofs):
    """A reply needs no guide."""

    plain = True

    def takes_log_loss(self, n_classes: int) -> bool:
        """The noise adds the same penalty to any loss with the hinge's slopes."""
        return True

    def exposed(self, W: Interval, hints: Hints) -> Interval:
        """Since ``E δ = 0``, any centre may be taken from the weights."""
        return W if hints.centre is None else W - hints.centre

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """By Hölder's inequality, a move raises no score by more than ``‖δ‖_p max_k ‖w_k‖_q``."""
        penalty = survey.total_sigma * row_lengths(W, self.family.q).max()
        return loss.total(rows, survey) + penalty

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        return NormMoves(self.family.p)


@dataclass(frozen=True, eq=False)
class NormMoves(Moves):
    """The noise adds ``total_sigma * min_β max_k ‖w_k - β‖_q`` to the total loss.

    The slope's rows add up to zero, so ``|<slope, W>| <= Σ_k ‖slope_k‖_p max_k ‖w_k - β‖_q``.
    """

    p: float

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        cost = row_lengths(slope, self.p).sum()
        return cost / survey.total_sigma * (1 + 2 * survey.rounding)
