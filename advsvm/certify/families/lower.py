"""The lower bound: a strategy of the adversary against which no model does better.

Give each row masses ``p`` on the classes. The hinge is at least ``p·s`` for its pieces ``s``, and
the log-loss at least ``p·s + entropy(p)``. Summed over the rows, for every model ``(W, c)``,

    total loss >= value + <slope, W> + <imbalance, c>.

The model is unknown, so the last two terms must go. `Minorant.without_intercepts` removes one,
and the adversary's moves (``moves.py``) cancel the other. If they need ``share`` times its budget,
it plays them with probability ``1 / share``, and otherwise leaves the rows alone, where no
loss is negative. So the bound is ``value / share``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import entr

from advsvm.certify.budget import cancels
from advsvm.certify.families.candidate import on_simplex
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Block, Chunk, Rows, Sums, Survey
from advsvm.spec.interval import EPS, Array, Interval


@dataclass(frozen=True, eq=False)
class Minorant:
    """The affine function above. Over the classes, both of its slopes add up to exactly zero.

    Beside each slope is the sum of the sizes of its terms.
    """

    value: float
    slope: Interval  # (K, d)
    slope_terms: Array
    imbalance: Interval  # (K,): the mass that each class gets, less what it gives
    imbalance_terms: Array
    mean_sizes: Array  # (d,): the sum of the classes' means of |x|, which exceeds each of them
    sums: Sums  # with those that the moves asked for

    @classmethod
    def of(
        cls, rows: Rows, survey: Survey, log: bool, masses: Callable[[Chunk], Array], moves: Moves
    ) -> "Minorant":
        sums = rows.reduce(_chunk_sums, survey, masses, log, moves)
        rounding, flows = survey.rounding, sums["flows"]
        mean_sizes = sums.pop("mean_sizes")
        # The entropy of a mass near 1 has an absolute error.
        value = sums["value"] - rounding * (sums["value"] + log * survey.total_weight)
        slope = Interval(sums["slope"], rounding * sums["slope_terms"])
        gets, gives = flows.sum(axis=0), flows.sum(axis=1)
        imbalance = Interval(gets - gives, rounding * (gets + gives))
        return cls(value, slope, sums["slope_terms"], imbalance, gets + gives, mean_sizes, sums)

    def plus(self, value: float, slope: Interval, terms: Array) -> "Minorant":
        """With another affine function of the weights, whose slope also adds up to zero."""
        total = float((Interval(np.array(self.value)) + value).low)
        return replace(
            self, value=total, slope=self.slope + slope, slope_terms=self.slope_terms + terms
        )

    def is_flat(self, directions: Array | None, intercepts: bool) -> bool:
        """Whether it is constant to rounding in ``c``, and along some directions of the weights.

        Those are the columns of a matrix, or the marked coordinates, or for None all of them.
        """
        slope, terms = self.slope, self.slope_terms
        if directions is not None and directions.ndim == 1:
            slope, terms = slope[:, directions], terms[:, directions]
        elif directions is not None:
            slope, terms = slope @ directions, terms @ np.abs(directions)
        if intercepts and not cancels(self.imbalance, self.imbalance_terms).all():
            return False
        return bool(cancels(slope, terms).all())

    def without_intercepts(self, survey: Survey) -> tuple[Interval, float]:
        """The slope once the imbalance is repaired, and what that adds to the share.

        Let class ``j`` have weight ``u_j`` and mean ``μ_j``. For any class ``k``, its rows show

            total loss / u_j >= (w_k - w_j)·μ_j + c_k - c_j.

        Add multiples of this, from the classes that get too much to those that get too little,
        until ``c`` drops out. The multiples that involve class ``k`` add up to ``|imbalance_k|``.
        """
        amounts = self.imbalance.magnitude * (1 + 4 * survey.rounding)
        radius = amounts[:, None] * self.mean_sizes
        radius += self.slope.radius
        return Interval(self.slope.mid, radius), float((amounts / survey.class_weights).sum())

    def bound(self, survey: Survey, share: float, surcharge: float) -> float:
        """The mean loss that no model is below."""
        divisor = (np.maximum(share, 1.0) + surcharge) * survey.total_weight
        return float(self.value / divisor * (1 - survey.rounding - 4 * EPS))


def _chunk_sums(
    chunk: Chunk, survey: Survey, masses: Callable[[Chunk], Array], log: bool, moves: Moves
) -> Sums:
    given = np.broadcast_to(masses(chunk), (len(chunk.y), survey.layout.n_classes))
    return survey.layout.fold(chunk, _block_sums, survey.class_weights, given, log, moves.on(chunk))


def _block_sums(block: Block, class_weights: Array, masses: Array, log: bool, moves: Moves) -> Sums:
    p = on_simplex(masses[block.span])
    wrong = p * block.weights * (1 - block.labels)
    score_slopes = wrong - block.labels * wrong.sum(axis=0)
    sizes = abs(block.X)
    return {
        "value": (entr(p) @ block.weights if log else wrong.sum(axis=1)).sum(),
        "flows": block.labels @ wrong.T,  # from each label to each class
        "slope": score_slopes @ block.X,
        "slope_terms": np.abs(score_slopes) @ sizes,
        "mean_sizes": (block.weights / (class_weights @ block.labels)) @ sizes,
        **moves.block_sums(block, p),
    }
