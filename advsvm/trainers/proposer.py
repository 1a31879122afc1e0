"""Hand models and replies to the checker, in the coordinates of the rows that it reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from advsvm.certify.families.candidate import Classifier, Reply
from advsvm.certify.families.checker import Checker
from advsvm.trainers import passes
from advsvm.trainers.maximisers import maximiser
from advsvm.trainers.objective import Objective, Point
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
    """The ``lifts`` lead, the last one first, from a run's coordinates to those of the rows."""

    checker: Checker
    store: Store
    lifts: tuple[Lift, ...] = ()

    def through(self, lift: Lift) -> "Proposer":
        """For a run whose models ``lift`` takes to this one's coordinates."""
        return replace(self, lifts=(*self.lifts, lift))

    def weights(self, objective: Objective, best: Point | None) -> tuple[np.ndarray, np.ndarray]:
        """The weights and intercepts of each class. None stands for the best model with W = 0."""
        if best is None:
            V = np.zeros((objective.frame.n_classes, len(objective.space.scale)))
            V[:, -1] = objective.constant_model()[0]
        else:
            V = best.V if len(best.V) > 1 else np.vstack([-best.V, best.V]) / 2
        V = self._lifted(V)
        return V[:, :-1].copy(), V[:, -1] - V[:, -1].mean()

    def model(self, objective: Objective, best: Point | None) -> float:
        """The checker's upper bound."""
        model = self.store(*self.weights(objective, best))
        return self.checker.upper(model, maximiser(self.checker.family))

    def reply(self, objective: Objective, point: Point, repair: passes.Repair) -> float:
        """The checker's best lower bound, once it has seen this reply."""
        masses: Callable = partial(passes.masses, point.query, repair)
        if isinstance(objective.rows, MemoryRows):  # which the checker may have cut differently
            masses = partial(_rows_of, np.vstack([masses(c) for c in objective.rows.chunks]))
        guide = objective.guide(point)
        if guide is not None and self.checker.family.kind == "wasserstein":
            guide = self._lifted(np.column_stack([guide, np.zeros(len(guide))]))[:, :-1]
        return self.checker.raise_lower(Reply(masses, guide))

    def _lifted(self, V: np.ndarray) -> np.ndarray:
        for lift in reversed(self.lifts):
            V = lift(V)
        return V


def _rows_of(masses: np.ndarray, chunk: Chunk) -> np.ndarray:
    return masses[chunk.first : chunk.first + len(chunk.y)]
