"""The one loop: take steps, ask the checker when that may pay, stop when its bounds meet."""

from collections.abc import Callable

import numpy as np

from advsvm.certify.budget import ROUNDING_SHARE, SPARE_BUDGET_SHARE, TRAINER_SHARE
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point
from advsvm.trainers.proposer import Proposer
from advsvm.trainers.stages import Stages

Callback = Callable[[int, float, float], object]

MAX_STALLS = 12
"""Steps that found nothing better. After half as many, the run turns to a barrier."""

MAX_REFUSALS = 25
"""Replies that were forecast to end the run, but that the checker found wanting."""

MAX_SURPRISES = 3
"""Models that the checker found worse than estimated, by more than the gap has room for."""

PATIENCE, PROGRESS = 40, 30
"""The anchored stages get so many iterations for each such fall of the gap."""

ROUNDING = 1e-13
"""Of a row's worst case, relative to the largest term of its scores."""

TIE = 1e-13
"""A model must be better by this much to be the best, lest rounding displace ``W = 0``."""


class Descent:
    """A run from the model ``V``. ``best`` is the best model so far, or None for ``W = 0``.

    ``upper`` is the run's own estimate of the best model's objective. ``lower`` and ``proved``, its
    upper bound, come from the checker, and the run succeeds only when those two meet.
    """

    def __init__(self, objective: Objective, proposer: Proposer, V: np.ndarray) -> None:
        self.objective, self.proposer = objective, proposer
        self.best: Point | None = None
        self.upper = self._constant = self._last_gap = objective.constant_model()[1]
        self.lower, self.proved = 0.0, np.inf
        self.iteration = self._refusals = self._surprises = 0
        self._excess = 0.0  # what the checker last added to the estimate
        self.stages = Stages(objective, objective.first_model(V))
        self._keep_if_best()
        if V.any() and self.best is not None:
            self.stages.skip_ahead()

    @property
    def allowed(self) -> float:
        """The estimated gap that calls for a check."""
        return TRAINER_SHARE * self.objective.tol * max(1.0, self.upper) - self._excess

    def run(self, max_iter: int, callback: Callback | None, watched: bool) -> None:
        """Iterate until the bounds meet, ``max_iter`` is reached, or no step helps any more."""
        stages, last = self.stages, False
        while not last:
            self.iteration += 1
            stages.step(self.allowed)
            self._keep_if_best()
            hopeless = stages.stalls > MAX_STALLS or self._refusals > MAX_REFUSALS
            last = hopeless or self.iteration >= max_iter
            target = self.lower if watched else self.upper - self.allowed
            if last or self.objective.may_prove(stages.point, target, self.upper + self.allowed):
                self._raise_lower()
            if last or self.upper - self.lower <= self.allowed:
                last |= self._check_model()
            if callback:
                callback(self.iteration, self.lower, min(self.upper, self.proved))
            if not last and (self.iteration % PATIENCE == 0 or stages.stalls == MAX_STALLS // 2):
                self._review()

    def _keep_if_best(self) -> None:
        point = self.stages.point
        rival = self.upper if self.objective.estimates_hold else self._constant
        if point.upper < rival - TIE and not self._has_run_away(point):
            self.best, self.upper = point, point.upper

    def _has_run_away(self, point: Point) -> bool:
        """Whether weights that no noise holds back are so large that rounding spoils the scores."""
        if self.objective.frozen is None or self.best is None:
            return False
        score = np.abs(point.V * self.objective.space.scale).max()
        return bool(score * ROUNDING > self.objective.tol)

    def _raise_lower(self) -> None:
        objective, point, needed = self.objective, self.stages.point, self.upper - self.allowed
        for reply in objective.replies(point):
            self.lower = self.proposer.reply(objective, point, reply)
            if self.lower >= needed:
                return
            if self.lower >= objective.forecast(point) - SPARE_BUDGET_SHARE * self.allowed:
                return  # a more costly repair has too little to gain
        self._refusals += objective.forecast(point) >= needed

    def _check_model(self) -> bool:
        """Have the best model checked. Tell whether it passes, or none is likely to."""
        self.proved = self.proposer.model(self.objective, self.best)
        if not self.objective.estimates_hold and self._constant < self.proved < np.inf:
            self.best, self.upper = None, self._constant
            self.proved = self.proposer.model(self.objective, None)
        excess, gap = self.proved - self.upper, self.objective.tol * max(1.0, self.upper)
        if self.proved - self.lower <= gap or not np.isfinite(excess):
            return True
        if excess <= ROUNDING_SHARE * gap:
            self._excess = excess
            return False
        self.upper, self._surprises = self.proved, self._surprises + 1
        self.stages.skip_ahead()
        return self._surprises > MAX_SURPRISES

    def _review(self) -> None:
        """Turn to the barrier if the gap has stopped falling."""
        objective, stages = self.objective, self.stages
        gap = min(self.upper - self.lower, objective.distance(stages.point, self.upper))
        crawls, self._last_gap = gap > self._last_gap / PROGRESS, gap
        wanted = (crawls or stages.stalls) and not objective.smoothing.barrier
        if wanted and objective.diverges(stages.point):
            self._raise_lower()  # a barrier would reward ever larger weights without limit
        elif wanted and objective.barrier_pays(self.iteration):
            stages.start_barrier(gap, self.best or stages.point)
