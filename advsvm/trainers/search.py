"""The line search. Near the optimum values differ by less than their rounding, so slopes lead."""

from typing import NamedTuple

import numpy as np

from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point

MAX_TRIALS = 30
ARMIJO = 1e-4
"""The share of the first slope that a step must realise (Wolfe's first condition)."""

BARRIER_SLOPE, NEWTON_SLOPE, QUASI_NEWTON_SLOPE = 0.3, 0.7, 0.9
"""The share of the first slope that may be left (Wolfe's second). Where a direction costs more
than a pass over the rows, it pays to follow it further."""

GROWTH = 4
"""Of a step that has not passed the minimum yet."""

ROUNDING = 1e-14
"""Of a value, relative to itself."""


class _Trial(NamedTuple):
    length: float
    value: float
    slope: float


def line_search(objective: Objective, point: Point, direction: np.ndarray) -> tuple[Point, float]:
    """Find a step that lowers the objective and flattens its slope; return it and its length.

    A length of zero means that there is none.
    """
    dot = objective.space.dot
    start = low = _Trial(0.0, point.value, dot(point.gradient, direction))
    if not start.slope < 0:
        return point, 0.0
    share = NEWTON_SLOPE if objective.newton else QUASI_NEWTON_SLOPE
    share = BARRIER_SLOPE if objective.smoothing.barrier else share
    high, length = None, 1.0
    for count in range(MAX_TRIALS):
        new = objective.evaluate(point.V + length * direction)
        trial = _Trial(length, new.value, dot(new.gradient, direction))
        fell = new.value <= start.value + ARMIJO * length * start.slope + ROUNDING * abs(
            start.value
        )
        if new.lost or (objective.passes_are_costly and fell and trial.slope <= -2 * start.slope):
            return new, length
        if abs(trial.slope) <= -share * start.slope and (trial.slope <= 0 or fell):
            return new, length
        low, high = (trial, high) if trial.slope < 0 else (low, trial)
        length = GROWTH * length if high is None else _between(low, high, count % 2 == 1)
    return objective.evaluate(point.V + low.length * direction), 0.0


def _between(low: _Trial, high: _Trial, kinked: bool) -> float:
    """Where the minimum would be if the objective were two straight lines, or else a parabola."""
    width, turn = high.length - low.length, high.slope - low.slope
    if kinked:
        share, margin = (high.slope - (high.value - low.value) / (width + 1e-300)) / turn, 0.01
    else:
        share, margin = -low.slope / turn, 0.1
    return low.length + width * (min(share, 1 - margin) if share > margin else margin)
