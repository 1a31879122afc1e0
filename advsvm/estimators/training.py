"""Hand a training problem to a dedicated solver or to the compiler, and judge what comes back."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from advsvm.certify.certificate import Certificate, judge
from advsvm.errors import AdvsvmError, SpecError
from advsvm.estimators.inputs import Sample
from advsvm.estimators.kernels import dense
from advsvm.solvers.training import train_compiled
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.trainers.train import Callback, train

FAST = "MeanNorm, MeanSquare, Covariance, Wasserstein or a spec of the same structure"
_DENSE_ENTRIES = 10**7
_BACKUP_VARIABLES = 30_000  # a few seconds of Clarabel


@dataclass(frozen=True)
class Task:
    """One training problem, and how it is to be solved."""

    sample: Sample
    adversary: Adversary
    family: Family | None
    loss: str
    fit_intercept: bool
    form: str
    solver: str | None
    tol: float
    max_iter: int | None
    start: Any
    watched: bool  # refresh the lower bound at every iteration, at some cost


@dataclass(frozen=True)
class Model:
    """Weights ``(K, d)`` and intercepts ``(K,)``. A dedicated solver can resume from ``state``."""

    W: np.ndarray
    intercept: np.ndarray
    certificate: Certificate
    form: str
    n_iter: int
    state: Any = None
    solved: bool = False  # the convex part is certified, and only a fair search leaves a gap


def solve(task: Task, progress: Callback) -> Model:
    """Minimise the mean worst-case loss."""
    if task.family is not None and task.form in ("auto", "direct"):
        model = _direct(task, task.family, progress)
        if not model.certificate.ok and _small(task, task.family):
            with suppress(AdvsvmError):
                backup = _constant_if_optimal(task, _compiled(task))
                return backup if backup.certificate.ok else model
        return model
    if task.loss == "log":
        raise SpecError(
            f"The log-loss needs a first-moment adversary, not {task.adversary!r}. Use MeanNorm or "
            "Wasserstein, or train RobustSVC, which takes any adversary."
        )
    if task.form == "direct":
        raise SpecError(
            f'form="direct" needs an adversary with a dedicated solver ({FAST}), and '
            f'{task.adversary!r} is not one. Leave form="auto" to train it as a compiled program.'
        )
    model = _compiled(task)
    progress(1, model.certificate.lower, model.certificate.upper)
    return _constant_if_optimal(task, model)


def _small(task: Task, family: Family) -> bool:
    """Whether the compiled program may stand in for a dedicated solver that gave up."""
    free = (task.form, task.loss, task.max_iter) == ("auto", "hinge", None)
    if not (free and isinstance(task.sample, Sample)):
        return False
    (n, d), K = task.sample.X.shape, len(task.sample.classes)
    return n * K * d * (d if family.kind == "covariance" else 1) <= _BACKUP_VARIABLES


def _direct(task: Task, family: Family, progress: Callback) -> Model:
    fit = train(
        task.sample.rows(),
        family,
        loss=task.loss,
        fit_intercept=task.fit_intercept,
        tol=task.tol,
        max_iter=task.max_iter,
        start=task.start,
        callback=progress,
        watched=task.watched,
    )
    hint = f"The solver gave up after {fit.n_iter} iterations. Raise tol or sigma."
    if task.max_iter is not None and fit.n_iter >= task.max_iter:
        hint = f"The solver stopped at max_iter={task.max_iter}. Raise max_iter or tol."
    certificate = judge(fit.lower, fit.upper, fit.residual, tol=task.tol, hint=hint)
    return Model(fit.W, fit.intercept, certificate, "direct", max(fit.n_iter, 1), fit.state)


def _compiled(task: Task) -> Model:
    sample = task.sample
    n, d = sample.X.shape
    if sparse.issparse(sample.X) and n * d > _DENSE_ENTRIES:
        raise SpecError(
            f"A compiled program would make this {n:,} x {d:,} sparse matrix dense. Leave "
            f'form="auto", and use an adversary with a dedicated solver: {FAST}.'
        )
    W, intercept, certificate, form = train_compiled(
        task.adversary,
        dense(sample.X),
        sample.y,
        len(sample.classes),
        weights=sample.weights,
        row_data=sample.row_data,
        fit_intercept=task.fit_intercept,
        form=task.form,
        solver=task.solver,
        tol=task.tol,
        max_iter=task.max_iter,
        names=sample.index,
    )
    return Model(W, intercept, certificate, form, 1)


def _constant_if_optimal(task: Task, model: Model) -> Model:
    """Where ``W = 0`` is optimal a conic solver returns noise, whose predictions mean nothing."""
    shares, bounds = task.sample.shares(), model.certificate
    majority = task.fit_intercept and shares.max() > 0.5
    value = 2 * (1 - shares.max()) if majority else 1.0
    certificate = judge(bounds.lower, value, bounds.residual, tol=task.tol)
    if not certificate.ok or value > bounds.upper + 1e-7:
        return model
    intercept = majority * (shares == shares.max()).astype(float)
    return replace(
        model,
        W=np.zeros_like(model.W),
        intercept=intercept - intercept.mean(),
        certificate=certificate,
    )
