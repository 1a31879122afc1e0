"""The lower bound under `Limits`, where the reply says how every row moves.

A *push* is an atom's mass times its move. The constraints are convex in masses and pushes together.
A push with no mass is the limit of ever lighter atoms that go ever further, and a bound that holds
for each of those holds in the limit.

Whatever pushes are given, they are first clipped and shortened until they meet the support and the
mean. The proof speaks of the exact results of those steps. Each step has a small relative error,
which the rounding of the sums includes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.families.lower import Minorant
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.rows import Block, Chunk, Sums, Survey
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.limits import Budget, Limits

NEGLIGIBLE_PUSH = 1e-100
"""Smaller pushes are dropped where an interval allows it, so that no square underflows."""


@dataclass(frozen=True, eq=False)
class Pushes(Moves):
    of_chunk: Callable[[Chunk], Array]
    given: Array | None = None

    def on(self, chunk: Chunk) -> "Pushes":
        return replace(self, given=self.of_chunk(chunk))

    def block_sums(self, block: Block, p: Array) -> Sums:
        assert self.given is not None and block.limits is not None
        limits, masses, (K, n) = block.limits, p.T[:, :, None], p.shape
        given = np.broadcast_to(self.given[block.span], (n, K, len(limits.unbiased)))
        pushes = feasible(limits, masses, given)
        most, pooled = 0.0, 0.0
        for budget in limits.budgets:
            if budget.scope == "row":
                most = np.maximum(most, _shares(limits, budget, masses, pushes).max(initial=0.0))
            elif budget.scope == "pooled":
                pooled = block.weights @ _shares(limits, budget, masses, pushes)[:, 0]

        # The push for class k of a row with label y adds to slope k, and takes from slope y.
        labels, others = block.labels * block.weights, (1 - np.eye(K))[:, :, None]
        flat = pushes.reshape(n, K * pushes.shape[2])
        moved, sizes = ((labels @ part).reshape(K, K, -1) * others for part in (flat, np.abs(flat)))
        return {
            "pushes": moved.sum(axis=0) - moved.sum(axis=1),
            "push_terms": sizes.sum(axis=0) + sizes.sum(axis=1),
            "max_share": most,
            "pooled_share": pooled,
        }

    @staticmethod
    def added(minorant: Minorant, survey: Survey) -> tuple[Minorant, float]:
        """The minorant with the pushes, and no less than the multiple of any budget they take."""
        sums, (K, d) = minorant.sums, minorant.slope.shape
        rounding = survey.rounding + (4 * K + d) * EPS
        slope = Interval(sums["pushes"], rounding * sums["push_terms"])
        share = np.maximum(sums["max_share"], sums["pooled_share"] / survey.total_weight)
        return minorant.plus(0.0, slope, sums["push_terms"]), float(share * (1 + 4 * rounding))


@np.errstate(divide="ignore", invalid="ignore")
def feasible(limits: Limits, masses: Array, pushes: Array) -> Array:
    """Where there is a ball or a fixed mean, the interval holds zero, so shortening is safe."""
    pushes = np.where(np.abs(pushes) < NEGLIGIBLE_PUSH, 0.0, pushes)
    # No mass times no end is NaN, which fmin and fmax take for no limit. A NaN push stays one.
    low, high = masses * limits.low[:, None], masses * limits.high[:, None]
    pushes = np.where(np.isnan(pushes), np.nan, np.fmin(np.fmax(pushes, low), high))
    for ball in (budget for budget in limits.budgets if budget.scope == "surely"):
        lengths, radii = limits.costs(ball, pushes), masses * ball.bound[:, None]
        shortened = pushes * np.where(lengths > radii, radii / lengths, 1.0)
        pushes = np.where(ball.priced[:, None], shortened, pushes)
    if limits.unbiased.any():
        up, down = np.maximum(pushes, 0), np.maximum(-pushes, 0)
        rise, fall = up.sum(axis=1, keepdims=True), down.sum(axis=1, keepdims=True)
        level = up * np.fmin(fall / rise, 1.0) - down * np.fmin(rise / fall, 1.0)
        pushes = np.where(limits.unbiased, level, pushes)
    return pushes


def _shares(limits: Limits, budget: Budget, masses: Array, pushes: Array) -> Array:
    """Each row's mean cost over its bound. A cost times the mass is written in the push."""
    if budget.form == "root":
        return limits.costs(budget, pushes).sum(axis=1) / budget.bound
    sizes, (square, absolute, huber) = np.abs(pushes), budget.weights
    moves, costs = np.where(sizes > 0, sizes / masses, 0.0), np.zeros(pushes.shape)
    if square.any():
        costs += np.where(square[:, None] > 0, square[:, None] * sizes * moves, 0.0)
    if absolute.any():
        costs += absolute[:, None] * sizes
    if huber.any():
        inner = np.minimum(moves, limits.threshold[:, None])
        costs += huber[:, None] * inner * (2 * sizes - masses * inner)
    costs = costs.sum(axis=1)
    return (costs if budget.form == "each" else costs.sum(axis=1, keepdims=True)) / budget.bound
