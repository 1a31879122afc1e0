"""Solve, check, and solve again round the answer, until the bounds on the minimum meet."""

from dataclasses import replace

import numpy as np

from advsvm.certify.budget import ROW_GAP, SOLVER_ACCURACY
from advsvm.decisions.joint import Answer, Joint
from advsvm.decisions.lower import bound_from_below
from advsvm.decisions.model import Model
from advsvm.decisions.upper import Decision, decisions
from advsvm.solvers.options import Options
from advsvm.spec.interval import Array

ROUNDS = ((SOLVER_ACCURACY, 1 / 4), (1e-5, 1 / 4), (1e-5, 1 / 40), (1e-6, 1 / 400))
"""As shares of ``tol``: what is asked of the solver, and what the worst cases may cost in all."""

SAFETY = 4
"""A margin is so many times the error that it is to absorb."""

TIGHT_EXCESS = 1e-3
"""A constraint that no decision meets strictly may be missed by this share of ``tol``."""


class Bracket:
    """The best bounds so far on the minimum of a model. All are true, so each side keeps its best.

    Attributes
    ----------
    lower, residual
        The lower bound, and how far the distributions behind it are from their specs.
    feasible, nearest
        The best decision that meets every constraint, and of the others the one that comes nearest.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.joint, self.options = Joint(model, options), options
        self.lower, self.residual = -np.inf, 0.0
        self.feasible: Decision | None = None
        self.nearest: Decision | None = None

    @property
    def decision(self) -> Decision | None:
        """The one to return, if any. One that misses a constraint is a last resort."""
        feasible, nearest = self.feasible, self.nearest
        if nearest is None or nearest.excess > TIGHT_EXCESS * self.options.tol:
            return feasible
        if feasible is None or (self._meets(nearest.value) and not self._meets(feasible.value)):
            return nearest
        return feasible

    def narrow(self) -> None:
        """A worst case that binds in a constraint needs a margin, for the checker's own error.

        A constraint may also leave no room for one. So the rounds go with and without margins in
        turn, until one way gives a feasible decision.
        """
        limited = self.joint.model.limited
        near, with_margins = None, bool(limited.any())
        for accuracy, share in ROUNDS:
            answer = self.solve(self.joint, accuracy, share, near, with_margins)
            if answer is None and not with_margins:
                return
            feasible = answer is not None and self._check_decisions(answer)
            if answer and (feasible or not with_margins):
                near = answer
                self.raise_lower(answer, accuracy, share)
            if self.options.solver.stopped or (self.feasible and self._meets(self.feasible.value)):
                return
            if not feasible and limited.any():
                with_margins = not with_margins

    def solve(
        self,
        joint: Joint,
        accuracy: float,
        share: float,
        near: Answer | None = None,
        with_margins: bool = False,
    ) -> Answer | None:
        """Round an earlier answer, or else in the data's units, or else in the user's."""
        search, share = joint.whole, share * self.options.tol
        accuracy = self.options.accuracy(accuracy)
        frames = [search.frame(near.whole)] if near else []
        margins = self._margins(near, share) if with_margins else np.zeros(len(joint.units))
        for frame in [*frames, search.frame(), search.users_frame()]:
            found = joint.solve(frame, accuracy, share, margins)
            if found or self.options.solver.stopped:
                return found
        return None

    def raise_lower(self, answer: Answer, accuracy: float, share: float) -> None:
        """A long sum first gives way to an ordinary term below it, which takes another solve."""
        value, model = answer.outer.value, self.joint.model
        goal = value - ROW_GAP * self.options.tol * abs(value)
        terms = [saddle.term.below(saddle.z) for saddle in answer.saddles]
        if self.lower < goal and terms != model.terms:
            smaller = Joint(replace(model, terms=terms), self.options)
            if found := self.solve(smaller, accuracy, share):
                self._keep_lower(*bound_from_below(smaller, found, goal))
        if self.lower < goal:
            self._keep_lower(*bound_from_below(self.joint, answer, goal))

    def _keep_lower(self, lower: float, residual: float) -> None:
        if lower > self.lower:
            self.lower, self.residual = lower, residual

    def _margins(self, near: Answer | None, share: float) -> Array:
        """Some times the excess that was seen, within what the objective can afford."""
        sizes = np.array([s.size for s in near.saddles] if near else self.joint.units)
        affordable = np.array([s.allowed for s in near.saddles]) if near else share * sizes
        seen = self.nearest.excess * sizes if self.nearest else 0.0
        return self.joint.model.limited * np.clip(SAFETY * seen, affordable / SAFETY**2, affordable)

    def _check_decisions(self, answer: Answer) -> bool:
        """Keep what is best of the answer's decisions, and say whether one is feasible."""
        for decision in decisions(self.joint, answer):
            if decision.excess == 0:
                if not self.feasible or decision.value < self.feasible.value:
                    self.feasible = decision
                return True
            if not self.nearest or decision.excess < self.nearest.excess:
                self.nearest = decision
        return False

    def _meets(self, upper: float) -> bool:
        """Relative to the value itself. The allowance for one near zero is a last resort."""
        return abs(upper - self.lower) <= self.options.tol * abs(upper)
