"""The upper bound on each row's worst case under `Limits`, from any multipliers.

By weak duality, a row loses at most ``Σ price bound + max_k (s_k + gain_k)``, where ``gain_k`` is
the largest value on the support of ``(a_k - β)·δ - Σ price cost(δ)``. That function is concave, so
it lies below its tangent at any point. At a good point the tangent has next to no slope, other than
into the ends of the intervals. What it has is charged up to those ends or, if they are far, for the
mean distance that the budgets allow.
"""

from typing import NamedTuple

import numpy as np

from advsvm.certify.families.candidate import RowDuals
from advsvm.certify.families.matrices import UNDERFLOW
from advsvm.certify.families.rows import Block
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.limits import Budget, Limits, Weights

FAR = 10
"""An end is far if it lies this many times beyond the mean distance. That distance is charged to
every piece, and an end only to its own."""

OPERATIONS = 32
"""More than the roundings that go into one entry's slope or value, for any number of budgets."""


class RowBounds(NamedTuple):
    """No less than the ``gains`` ``(K, n)``, and what each row adds to its highest piece.

    ``pooled`` is added once more to the mean over all rows, at its largest.
    """

    gains: Array
    prices: Array
    pooled: float


def bound_rows(block: Block, W: Interval, duals: RowDuals | None) -> RowBounds:
    """With no ``duals``, every multiplier is zero. That is exact for intervals alone."""
    limits, labels = block.limits, block.labels.argmax(axis=0)
    assert limits is not None
    n, d = len(labels), len(limits.unbiased)
    slopes = (W.mid - W.mid[:, None])[labels]  # each is rounded once
    low, high = limits.low[:, None], limits.high[:, None]
    if duals is None and np.isfinite(high - low).all():
        ends = np.where(slopes > 0, high, low) * slopes
        gains = ends.sum(axis=2) + (d + 4) * EPS * np.abs(ends).sum(axis=2)
        return RowBounds(gains.T, np.zeros(n), 0.0)
    if duals is None:
        return RowBounds(np.full(slopes.shape[1::-1], np.inf), np.zeros(n), 0.0)

    prices = [np.maximum(price[block.span], 0.0) for price in duals.prices]
    beta = (duals.beta[block.span] * limits.unbiased)[:, None]
    moves = np.clip(duals.moves[block.span], low, high)
    sizes, slopes = np.abs(slopes) + np.abs(beta), slopes - beta
    gains, paid, pooled = np.zeros(slopes.shape[:2]), np.zeros(n), 0.0
    for budget, price in zip(limits.budgets, prices, strict=True):
        if budget.scope == "row":
            paid += (price * budget.bound).sum(axis=1)
        elif budget.scope == "pooled":  # the highest price serves all rows
            pooled = float((price * budget.bound).max(initial=0.0))
        if budget.form == "root" and duals.radial is not None:
            radial, gain = _radial(budget, price, duals.radial[block.span])
            sizes, slopes, gains = sizes + np.abs(radial), slopes - radial, gains + gain

    costs, marginal = _tangent(limits, _total_weights(limits, prices), moves, slopes)
    sizes += np.abs(marginal)
    left, error = slopes - marginal, OPERATIONS * EPS * sizes
    rise, fall = np.maximum(left + error, 0), np.maximum(error - left, 0)
    reach = _mean_reach(limits)[:, None]
    far_up, far_down = ~(high - moves <= FAR * reach), ~(moves - low <= FAR * reach)
    distance = np.abs(moves)
    charges = rise * np.where(far_up, distance, high - moves)
    charges += fall * np.where(far_down, distance, moves - low)
    far = np.maximum(rise * far_up, fall * far_down).max(axis=1)
    far = np.where(far == 0, 0.0, far * reach[:, 0]).sum(axis=1)

    terms = gains + (sizes * distance + costs + charges).sum(axis=2)
    gains = gains + (slopes * moves - costs + charges).sum(axis=2)
    rounding = (d + OPERATIONS) * EPS
    if limits.pooled is not None:
        pooled += far.max(initial=0.0)
    return RowBounds(
        (gains + rounding * terms).T, (paid + far) * (1 + rounding), pooled * (1 + rounding)
    )


def _total_weights(limits: Limits, prices: list[Array]) -> Weights:
    """The priced weights of all budgets but a norm or a ball, ``(n, 1, d)``."""
    totals = [np.zeros((1, 1))] * 3
    for budget, price in zip(limits.budgets, prices):
        if budget.form != "root":
            parts = zip(totals, budget.weights)
            totals = [total + price * part if part.any() else total for total, part in parts]
    return Weights(*(total[:, None] for total in totals))


def _tangent(limits: Limits, weights: Weights, moves: Array, slopes: Array) -> tuple[Array, Array]:
    """The priced cost of each entry, and a subgradient. At a kink, the nearest to ``slopes``."""
    square, absolute, huber = weights
    marginal = 2 * square * moves
    costs = marginal * moves / 2
    if absolute.any():
        costs += absolute * np.abs(moves)
        marginal += np.where(
            moves == 0, np.clip(slopes, -absolute, absolute), np.sign(moves) * absolute
        )
    if huber.any():
        threshold = limits.threshold[:, None]
        inner = np.clip(moves, -threshold, threshold)
        costs += huber * inner * (2 * moves - inner)
        marginal += 2 * huber * inner
    return costs, marginal


def _radial(budget: Budget, price: Array, slopes: Array) -> tuple[Array, Array]:
    """Slopes that a priced norm lies above. For a ball, any slopes, and their most in the ball."""
    weights = budget.weights.square[:, None]
    slopes = np.where(weights > 0, slopes, 0.0)
    squares = np.where(weights > 0, slopes**2 / weights, 0.0).sum(axis=2) + UNDERFLOW
    lengths = np.sqrt(squares) * (1 + (slopes.shape[2] + 8) * EPS)
    if budget.scope == "surely":
        return slopes, lengths * budget.bound
    return slopes * np.minimum(price / lengths, 1.0)[:, :, None], np.zeros(lengths.shape)


def _mean_reach(limits: Limits) -> Array:
    """For each entry, a distance at which it alone costs some budget or more.

    By Jensen's inequality, ``E |δ_j|`` is no more than that. Under a pooled budget there is only
    ``|δ_j| <= reach (1 + cost / bound)``, which is why the largest charge is paid once more.
    """
    reach = np.full((1, len(limits.unbiased)), np.inf)
    for budget in limits.budgets:
        (square, absolute, huber), bound = budget.weights, budget.bound
        reach = np.minimum(reach, np.sqrt((bound**2 if budget.form == "root" else bound) / square))
        if absolute.any():
            reach = np.minimum(reach, bound / absolute)
        if huber.any():
            level, threshold = bound / huber, limits.threshold
            outside = (level / threshold + threshold) / 2
            reach = np.fmin(reach, np.where(level <= threshold**2, np.sqrt(level), outside))
    return reach * (1 + 8 * EPS)
