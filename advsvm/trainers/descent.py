"""The one loop: descend on the smoothed objective, smooth it less, stop when the bounds meet."""

from collections.abc import Callable

import numpy as np

from advsvm.certify.budget import ROUNDING_SHARE, SPARE_BUDGET_SHARE, TRAINER_SHARE
from advsvm.trainers.objective import Objective, Point, SecondMoment
from advsvm.trainers.proposer import Proposer
from advsvm.trainers.replies import forecast, repaired_forecast, repairs
from advsvm.trainers.search import line_search
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.steps import Steps

Callback = Callable[[int, float, float], object]

MAX_STALLS = 12
MAX_REFUSALS = 25  # of replies that were forecast to end the run, but lost too much to rounding
PATIENCE = 40  # iterations that the anchored stages get for each thirtyfold fall of the gap
WARM_LEVEL = 2.0  # where a run starts that is given a useful model
SHRINK = 0.3  # of the barrier, from one stage to the next


class Descent:
    """A run from the model ``V``. ``best`` is the best model so far, or None for ``W = 0``.

    Anchored stages are fast, since most rows drop out of their Hessians, but they can crawl when
    the adversary is weak and the classes all but separate. A barrier then takes over.

    ``upper`` is the run's own estimate of the best model's objective. ``lower`` and ``proved``, its
    upper bound, come from the checker, and the run succeeds only when those two meet.
    """

    def __init__(
        self, objective: Objective, proposer: Proposer, V: np.ndarray, tol: float, warm: bool
    ) -> None:
        self.proposer = proposer
        self.objective, self.tol, self.dot = objective, tol, objective.space.dot
        self.steps = Steps(objective, V.shape)
        self.best: Point | None = None
        self.centre: np.ndarray | None = None  # the minimiser under the previous barrier
        self.upper = self.last_gap = objective.constant_model()[1]
        self.lower, self.proved = 0.0, np.inf
        self.rounding = 0.0  # what the checker last added to the estimate
        self.iteration = self.stage_began = self.stalls = self.refusals = 0
        self.point = objective.evaluate(V)
        self._keep_if_best()
        if warm and self.best is not None:
            self._next_stage(WARM_LEVEL)

    @property
    def allowed(self) -> float:
        """The estimated gap that calls for a check."""
        return TRAINER_SHARE * self.tol * max(1.0, self.upper) - self.rounding

    def run(self, max_iter: int, callback: Callback | None, watched: bool) -> None:
        """Iterate until the bounds meet, ``max_iter`` is reached, or no step helps any more."""
        last = False
        while not last:
            self.iteration += 1
            self._step()
            self._keep_if_best()
            last = self.iteration >= max_iter or self.stalls > MAX_STALLS
            last |= self.refusals > MAX_REFUSALS
            target = self.lower if watched else self.upper - self.allowed
            if last or self._may_prove(target):
                self._raise_lower()
            if last or self.upper - self.lower <= self.allowed:
                last |= self._check_model()
            if callback:
                callback(self.iteration, self.lower, min(self.upper, self.proved))
            if not last and (self.iteration % PATIENCE == 0 or self.stalls == MAX_STALLS // 2):
                self._review()

    def _may_prove(self, target: float) -> bool:
        """Whether the reply is worth a check, by ever closer and dearer guesses at its bound."""
        objective, point = self.objective, self.point
        if not (point.worth >= target and (hoped := self._forecast()) >= target):
            return False
        # With axes a check costs only a few passes. But a guess above the upper bound is wrong.
        if objective.space.has_axes and hoped <= self.upper + self.allowed:
            return True
        repair = next(repairs(objective, point, self.tol))
        return repaired_forecast(objective, point, repair, self.tol) >= target

    def _raise_lower(self) -> None:
        needed = self.upper - self.allowed
        for repair in repairs(self.objective, self.point, self.tol):
            self.lower = self.proposer.reply(self.objective, self.point, repair)
            if self.lower >= needed:
                return
            hoped = self._forecast()
            if self.lower >= hoped - SPARE_BUDGET_SHARE * self.allowed:
                return  # a dearer repair has too little to gain
        self.refusals += hoped >= needed

    def _check_model(self) -> bool:
        """Have the best model checked. Tell whether it passes, or fails through rounding alone."""
        self.proved = self.proposer.model(self.objective, self.best)
        excess, gap = self.proved - self.upper, self.tol * max(1.0, self.upper)
        if self.proved - self.lower <= gap or not excess <= ROUNDING_SHARE * gap:
            return True
        self.rounding = excess
        return False

    def _keep_if_best(self) -> None:
        if self.point.upper < self.upper - 1e-13:  # rounding must not displace W = 0
            self.best, self.upper = self.point, self.point.upper

    def _forecast(self) -> float:
        return forecast(self.objective, self.point, self.tol)

    def _step(self) -> None:
        objective, smoothing, old = self.objective, self.objective.smoothing, self.point
        direction = self.steps.direction(old)
        promise = -self.dot(old.gradient, direction)
        new, length = line_search(objective, old, direction)
        self.point = new
        if new.lost:  # the anchors went with a chunk's state
            self.steps.forget()
            self._next_stage(min(0.0, 2 - smoothing.level))
            return
        self.steps.learn(old, new, length)
        smoothing.blur *= 0.3 if length >= 1 else 1.0
        # The part of the gap that is due to smoothing, and that no descent in this stage can close.
        slack = new.upper - new.worth - self.dot(new.gradient, new.V)
        if length == 0 or promise < 1e-26:
            self.stalls += 1
            self.steps.forget()
            self._next_stage(1)
        elif self._too_stiff():
            self._restart(Smoothing(mass=smoothing.mass / 2), new)
        elif slack > 0.3 * self.allowed:
            self._advance_if_settled(promise, slack)

    def _advance_if_settled(self, promise: float, slack: float) -> None:
        """End the stage once a step promises less than the next stage would."""
        objective, took = self.objective, self.iteration - self.stage_began
        if objective.smoothing.barrier:
            centred = self.point.upper - self._forecast() <= 3 * slack
            settled = promise <= (0.03 if centred else 3e-4) * objective.smoothing.barrier
            if settled and objective.smoothing.barrier > 0.3 * self.allowed:
                self._lower_barrier()
        elif isinstance(objective, SecondMoment):
            if promise <= 0.3 * slack:
                self._next_stage(1)
        else:
            eagerness = 0.7 if objective.smoothing.level or objective.log else 0.15
            if promise <= eagerness * min(slack, self.point.pull):
                self._next_stage({1: 1.5, 2: 1.0}.get(took, 0.5))

    def _too_stiff(self) -> bool:
        """Whether the first stage finds the multipliers far smaller than it had assumed."""
        smoothing = self.objective.smoothing
        first = self.objective.piecewise and smoothing.level == smoothing.barrier == 0
        return first and smoothing.mass > max(10 * self.point.worth, 1e-3)

    def _next_stage(self, rise: float) -> None:
        old, mass = self.objective.smoothing, min(max(5 * self.point.worth, 1e-4), 1.0)
        self._restart(Smoothing(old.level + rise, old.barrier, mass), self.point)

    def _restart(self, smoothing: Smoothing, point: Point) -> None:
        self.objective.smooth(smoothing, point)
        self.point = self.objective.evaluate(point.V)
        self.stage_began = self.iteration

    def _review(self) -> None:
        """Turn to the barrier if the gap has stopped falling."""
        objective, gap = self.objective, self.upper - max(self.lower, self._forecast())
        crawls, self.last_gap = gap > self.last_gap / 30, gap
        wanted = (crawls or self.stalls) and not objective.smoothing.barrier
        if wanted and objective.barrier_pays(self.iteration) and self.steps.turn_exact():
            self._restart(Smoothing(barrier=SHRINK * gap), self.best or self.point)

    def _lower_barrier(self) -> None:
        """The minimisers lie nearly on a line, so extend it from the last two."""
        centre, barrier = self.point.V, self.objective.smoothing.barrier
        self._restart(Smoothing(barrier=SHRINK * barrier), self.point)
        if self.centre is not None:
            self.point = line_search(self.objective, self.point, SHRINK * (centre - self.centre))[0]
        self.centre = centre
