"""Any `Limits`: intervals, fixed means, and budgets on the entries' costs.

The trainer proposes each row's multipliers, which ``row_duals.py`` turns into an upper bound, and
each row's moves, which ``pushes.py`` turns into a lower bound. Neither asks how they were found, so
a trainer for a special case of `Limits` needs nothing more of the checker.
"""

from collections.abc import Callable

import numpy as np

from advsvm.certify.families.candidate import Hints, RowDuals
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.row_duals import bound_rows
from advsvm.certify.families.rows import Block, Chunk, Layout, Rows, Sums, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.interval import EPS, Interval


class LimitsProofs(Proofs):
    """A reply has pushes and no guide, and ``boundary.py`` reads the limits, not a moment."""

    def takes_log_loss(self, n_classes: int) -> bool:
        """With two classes and a support alone, a row's worst point is the same for any loss."""
        limits = self.family.limits
        assert limits is not None
        sure = all(budget.scope == "surely" for budget in limits.budgets)
        return n_classes == 2 and sure and not limits.unbiased.any()

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        sums = rows.reduce(_chunk_total, survey.layout, loss, W, hints.duals)
        return sums["loss"] + survey.total_weight * sums["max_pooled"]


def _chunk_total(
    chunk: Chunk,
    layout: Layout,
    loss: Loss,
    W: Interval,
    duals: Callable[[Chunk], RowDuals | None] | None,
) -> Sums:
    return layout.fold(chunk, _block_total, loss, W, duals and duals(chunk))


def _block_total(block: Block, loss: Loss, W: Interval, duals: RowDuals | None) -> Sums:
    found = bound_rows(block, W, duals)
    pieces = loss.pieces(block)
    pieces += found.gains + 2 * EPS * (np.abs(pieces) + np.abs(found.gains))
    losses = loss.of_rows(pieces, block.sigma)
    losses = losses + found.prices + EPS * (np.abs(losses) + found.prices)
    return {"loss": block.weights @ np.maximum(losses, 0.0), "max_pooled": found.pooled}
