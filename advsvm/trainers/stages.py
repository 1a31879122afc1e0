"""Descend on the smoothed objective, and smooth it less whenever a stage is settled.

Anchored stages are the proximal point method on the adversary's side, that is, an augmented
Lagrangian. They are fast, since most rows drop out of their Hessians, but they can crawl when the
adversary is weak and the classes all but separate. A logarithmic barrier then takes over.
"""

import numpy as np

from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point
from advsvm.trainers.search import line_search
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.steps import Steps

SMOOTHING_SHARE = 0.3
"""Once the smoothing costs less than this share of the allowed gap, it is not lessened any more."""

WARM_LEVEL = 2.0
"""Where a run goes on that has a useful model but no anchors."""

NO_PROMISE = 1e-26
"""The square of a gradient that is all rounding."""

MASS_PER_LOSS, LEAST_MASS = 5, 1e-4
"""A stage expects the rows that tie to hold this many times the mean mass on wrong classes."""

TOO_STIFF, LEAST_FIRST_MASS = 10, 1e-3
"""The first stage starts again, softer, while it expects this many times the mass that it finds."""

BARRIER_RATIO = 0.3
"""Of each barrier to the last, and of the first one to the gap."""

CENTRED = 3
"""A point is near the central path if its gap is at most this many times the smoothing's share."""

CENTRED_PROMISE, OTHER_PROMISE = 0.03, 3e-4
"""A barrier is lowered when a step promises this share of it."""

SETTLED, CLOSED = 0.03, 1e-17
"""A closing stage starts when a step promises the first share of the allowed gap. If the bounds
have not met at the second, which is rounding, the run goes back to its stiff stages."""

SOFTENING, LEAST_SOFT_LEVEL = 7.0, 2.0
"""A closing stage is so many levels lower. With fewer, conjugate gradients take twice as long."""


class Stages:
    """The current ``point`` of a run, which starts at ``V``."""

    def __init__(self, objective: Objective, V: np.ndarray) -> None:
        self.objective, self.steps = objective, Steps(objective, V.shape)
        self.stalls = 0
        self._interrupted: tuple[Smoothing, np.ndarray] | None = None  # by a closing stage
        self._taken = 0  # steps in this stage
        self._centre: np.ndarray | None = None  # the minimiser under the previous barrier
        objective.smooth(Smoothing(), None)
        self.point = objective.evaluate(V)

    def skip_ahead(self) -> None:
        self._next_stage(WARM_LEVEL)

    def step(self, allowed: float) -> None:
        """Take one step, and end the stage if that is due. The aim is a gap of ``allowed``."""
        objective, smoothing, old = self.objective, self.objective.smoothing, self.point
        direction = self.steps.direction(old)
        promise = -objective.space.dot(old.gradient, direction)
        self.point, length = line_search(objective, old, direction)
        new, self._taken = self.point, self._taken + 1
        new.promise = promise
        if new.lost:  # the anchors went with a chunk's state
            self.steps.forget()
            self._next_stage(min(0.0, WARM_LEVEL - smoothing.level))
            return
        self.steps.learn(old, new, length)
        objective.learn(length)
        slack, is_closing = objective.slack(new), self._interrupted is not None
        self.steps.in_last_stage = is_closing or slack <= SMOOTHING_SHARE * allowed
        if length == 0 or promise < (CLOSED * allowed if is_closing else NO_PROMISE):
            self.stalls += 1
            self.steps.forget()
            self._next_stage(1)
        elif self._too_stiff():
            self._restart(Smoothing(mass=smoothing.mass / 2), new)
        elif self.steps.in_last_stage:
            if objective.closes_softly and not is_closing and promise <= SETTLED * allowed:
                self._close()
        elif smoothing.barrier:
            if smoothing.barrier > SMOOTHING_SHARE * allowed and self._is_centred(promise, slack):
                self._lower_barrier()
        elif rise := objective.rise(new, promise, slack, self._taken):
            self._next_stage(rise)

    def start_barrier(self, gap: float, point: Point) -> None:
        """Go on from ``point`` behind a barrier, if the exact Hessian that it needs can be had."""
        if self.steps.turn_exact():
            self._restart(Smoothing(barrier=BARRIER_RATIO * gap), point)

    def _too_stiff(self) -> bool:
        smoothing = self.objective.smoothing
        first = self.objective.piecewise and smoothing.level == smoothing.barrier == 0
        return first and smoothing.mass > max(TOO_STIFF * self.point.dual, LEAST_FIRST_MASS)

    def _next_stage(self, rise: float) -> None:
        old, V = self._interrupted or (self.objective.smoothing, self.point.V)
        mass = min(max(MASS_PER_LOSS * self.point.dual, LEAST_MASS), 1.0)
        self.objective.smooth(Smoothing(old.level + rise, old.barrier, mass), self.point)
        self.point, self._taken, self._interrupted = self.objective.evaluate(V), 0, None

    def _close(self) -> None:
        """The model is good, but its gradient must vanish for a lower bound, and a stiff stage
        makes that slow. A softer one does as well, since it is anchored at a good reply."""
        old = self.objective.smoothing
        self._interrupted = old, self.point.V
        level = min(old.level, max(old.level - SOFTENING, LEAST_SOFT_LEVEL))
        self._restart(Smoothing(level, mass=old.mass), self.point)

    def _restart(self, smoothing: Smoothing, point: Point) -> None:
        self.objective.smooth(smoothing, point)
        self.point, self._taken = self.objective.evaluate(point.V), 0

    def _is_centred(self, promise: float, slack: float) -> bool:
        near = self.objective.distance(self.point, self.point.upper) <= CENTRED * slack
        share = CENTRED_PROMISE if near else OTHER_PROMISE
        return promise <= share * self.objective.smoothing.barrier

    def _lower_barrier(self) -> None:
        """The minimisers lie nearly on a line, so extend it from the last two."""
        centre, barrier = self.point.V, self.objective.smoothing.barrier
        self._restart(Smoothing(barrier=BARRIER_RATIO * barrier), self.point)
        if self._centre is not None:
            guess = BARRIER_RATIO * (centre - self._centre)
            self.point = line_search(self.objective, self.point, guess)[0]
        self._centre = centre
