"""Train by a dedicated solver, and have the checker of its family judge the model."""

import numpy as np

from advsvm.certify.certificate import judge
from advsvm.certify.families.candidate import Classifier, Hints
from advsvm.certify.families.checker import Checker
from advsvm.fitting.embedding import KERNEL_HINT
from advsvm.fitting.sigma import strength_name
from advsvm.fitting.task import Centred, Model, Task
from advsvm.spec.family import Family
from advsvm.trainers.maximisers import maximiser
from advsvm.trainers.proposer import Proposer
from advsvm.trainers.rows import MemoryRows
from advsvm.trainers.train import Callback, train


class Referee:
    """The checker of a task that has a family, once the family has been compared with the spec."""

    def __init__(self, task: Task, family: Family) -> None:
        self.task, self.doubt = task, task.sample.disagreement(task.adversary, family)
        rows, space = task.rows, None
        if task.embedding is not None:
            rows, space = task.embedding.rows(task.sample, family.row_sigma), task.embedding.space
        self.checker = Checker(
            rows, family, task.loss == "log", task.fit_intercept, space, task.alpha
        )

    def bounds(self, model: Classifier) -> tuple[float, float]:
        """The best lower bound that the checker has proved, and its upper bound for this model."""
        if self.doubt is not None:
            return 0.0, np.inf
        return self.checker.lower, self.checker.upper(model, Hints(maximiser(self.checker.family)))


def by_dedicated_solver(
    task: Task, family: Family, progress: Callback, referee: Referee, centred: Centred | None
) -> Model:
    """The model that the family's trainer finds, with the referee's bounds on it as stored."""
    rows, sample = task.rows, task.sample
    if centred is not None:
        rows = MemoryRows(centred.X, sample.y, len(sample.classes), sample.weights)

    def moved_back(W: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        return intercept if centred is None else intercept - W @ centred.centre

    fit = train(
        rows,
        family,
        loss=task.loss,
        fit_intercept=task.fit_intercept,
        alpha=task.alpha,
        tol=task.tol,
        max_iter=task.max_iter,
        start=task.start,
        callback=progress,
        watched=task.watched,
        proposer=Proposer(referee.checker, lambda W, c: task.store(W, moved_back(W, c))),
    )
    intercept = moved_back(fit.W, fit.intercept)
    stored = task.store(fit.W, intercept)
    hint = (
        f"The solver gave up after {fit.n_iter} iterations. Raise tol or "
        f"{strength_name(task.adversary)}, or scale X."
    )
    if fit.diverges:
        hint = "The weights grow without limit on columns with no noise. Set alpha > 0."
    elif task.max_iter is not None and fit.n_iter >= task.max_iter:
        hint = f"The solver stopped at max_iter={task.max_iter}. Raise max_iter or tol."
    elif task.embedding is not None:
        hint = f"{KERNEL_HINT} {hint}"
    certificate = judge(*referee.bounds(stored), 0.0, tol=task.tol, hint=referee.doubt or hint)
    return Model(
        fit.W,
        intercept,
        stored,
        certificate,
        "direct",
        max(fit.n_iter, 1),
        fit.state,
        diverges=fit.diverges,
    )
