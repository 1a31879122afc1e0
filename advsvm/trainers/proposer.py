"""Hand models and replies to the checker, in the coordinates of the rows that it reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from advsvm.certify.families.candidate import Classifier, Reply
from advsvm.certify.families.checker import Checker
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point
from advsvm.trainers.rows import Chunk, MemoryRows

Store = Callable[[np.ndarray, np.ndarray], Classifier]
"""From weights ``(K, d)`` and intercepts ``(K,)`` to the model that an estimator would store."""

Lift = Callable[[np.ndarray], np.ndarray]
"""A linear map of models ``(k, d + 1)``, from one set of coordinates to another."""


def reported(W: np.ndarray, intercept: np.ndarray) -> Classifier:
    """The model as scikit-learn gives it: for two classes, the difference."""
    if len(W) == 2:
        return Classifier(W[1:] - W[:1], intercept[1:] - intercept[:1])
    return Classifier(W, intercept)


@dataclass(frozen=True)
class Proposer:
    """The ``lifts`` lead, the last one first, from a run's coordinates to the family's units."""

    checker: Checker
    store: Store
    lifts: tuple[Lift, ...] = ()

    def through(self, lift: Lift) -> "Proposer":
        """For a run whose models ``lift`` takes to this one's coordinates."""
        return replace(self, lifts=(*self.lifts, lift))

    def weights(self, objective: Objective, best: Point | None) -> tuple[np.ndarray, np.ndarray]:
        """The weights and intercepts of each class. None stands for the best model with W = 0."""
        W, intercepts = self._uncentred(objective, best)
        return W - W.mean(axis=0) if self.checker.alpha else W, intercepts

    def model(self, objective: Objective, best: Point | None) -> float:
        """The checker's upper bound."""
        hints = objective.hints(best)
        if self.checker.alpha and objective.sees_common and objective.frame.n_classes > 2:
            W, intercepts = self._uncentred(objective, best)  # whose ball is centred at zero
            centre = np.broadcast_to(-W.mean(axis=0), W.shape)
            hints = replace(hints, centre=self.store(centre, intercepts).coef[0])
        return self.checker.upper(self.store(*self.weights(objective, best)), hints)

    def reply(self, objective: Objective, point: Point, reply: Reply) -> float:
        """The checker's best lower bound, once it has seen this reply."""
        rows, family = objective.rows, self.checker.family
        if isinstance(rows, MemoryRows) and family.limits is None:
            # The checker has other columns, so it may have cut the rows differently.
            masses = np.vstack([reply.masses(chunk) for chunk in rows.chunks])
            reply = replace(reply, masses=partial(_rows_of, masses))
        if reply.guide is not None and self.checker.proofs.guide_is_by_pair:
            guide = self._lifted(np.column_stack([reply.guide, np.zeros(len(reply.guide))]))[:, :-1]
            reply = replace(reply, guide=guide[:, family.units.noisy] if family.units else guide)
        if self.checker.alpha:
            reply = replace(reply, model=self.store(*self.weights(objective, point)))
        return self.checker.raise_lower(reply)

    def _uncentred(self, objective: Objective, best: Point | None) -> tuple[np.ndarray, np.ndarray]:
        if best is None:
            V = np.zeros((objective.frame.n_classes, len(objective.space.scale)))
            V[:, -1] = objective.constant_model()[0]
        else:
            V = best.V if len(best.V) > 1 else np.vstack([-best.V, best.V]) / 2
        V, units = self._lifted(V), self.checker.family.units
        W = V[:, :-1].copy() if units is None else units.weights_back(V[:, :-1])
        return W, V[:, -1] - V[:, -1].mean()

    def _lifted(self, V: np.ndarray) -> np.ndarray:
        for lift in reversed(self.lifts):
            V = lift(V)
        return V


def _rows_of(masses: np.ndarray, chunk: Chunk) -> np.ndarray:
    return masses[chunk.first : chunk.first + len(chunk.y)]
