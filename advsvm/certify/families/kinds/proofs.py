"""What the checker asks of each kind of adversary."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from advsvm.certify.families.candidate import Hints
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Rows, Survey
from advsvm.certify.families.upper import Loss
from advsvm.spec.evaluation import norm
from advsvm.spec.family import Family
from advsvm.spec.interval import Array, Interval


@dataclass(frozen=True, eq=False)
class Proofs:
    """All that the checker knows of one kind of ``family``. Moves are in the family's units."""

    family: Family

    pooled: ClassVar[bool] = False
    """Whether the rows share one budget."""
    degree: ClassVar[int] = 1
    """Stretching the moves by ``t`` multiplies their `moment` by ``t ** degree``."""
    guide_is_by_pair: ClassVar[bool] = False
    """Whether a reply's guide has one vector for each two classes."""
    plain: ClassVar[bool] = False
    """Whether ``comparison.py`` may try its sharper test, which reads off the moment."""

    def takes_log_loss(self, n_classes: int) -> bool:
        """Whether both bounds hold for the log-loss too."""
        return False

    # ---- The upper bound ----

    def exposed(self, W: Interval, hints: Hints) -> Interval:
        """The weights that meet the noise."""
        return W

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """No less than the weighted sum of the rows' worst cases, for the `exposed` weights ``W``.

        It must be a sum of terms that are not negative. The caller allows for rounding in the sum.
        """
        raise NotImplementedError

    # ---- The lower bound ----

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        """How the adversary cancels a slope. Any ``guide`` must give a true bound."""
        raise NotImplementedError

    # ---- The comparison with the constraints as written ----

    def moment(self, moves: Array, masses: Array) -> Array:
        """What ``sigma`` bounds, for ``moves`` ``(..., atoms, d)`` with these ``masses``.

        By default it is the mean length.
        """
        return np.vecdot(norm(moves, self.family.p), masses)

    def written_moments(self, moves: Array, masses: Array) -> Array:
        """The same as a constraint would have it, with a last axis for its entries."""
        return self.moment(moves, masses)[..., None]
