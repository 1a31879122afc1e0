"""Hand a training problem to a dedicated solver or to the compiler, and judge what comes back."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from advsvm.certify.certificate import Certificate, cause, judge
from advsvm.certify.families.candidate import Classifier
from advsvm.certify.families.checker import Checker, constant_upper
from advsvm.errors import AdvsvmError, SpecError
from advsvm.estimators.embedding import Embedding
from advsvm.estimators.inputs import Sample
from advsvm.estimators.kernels import dense
from advsvm.solvers.training import train_compiled
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.trainers.maximisers import maximiser
from advsvm.trainers.proposer import Proposer, reported
from advsvm.trainers.rows import MemoryRows, Rows
from advsvm.trainers.train import Callback, train

FAST = "MeanNorm, MeanSquare, Covariance, Wasserstein of order 1 or a spec of the same structure"
_DENSE_ENTRIES = 10**7
_BACKUP_VARIABLES = 30_000  # a few seconds of Clarabel
_LARGEST_ENTRY = 1e150  # the squares of larger ones overflow, in any solver
_KERNEL_VARIABLES = 300_000  # as many as may be added to a program, for a kernel's lower bound
_CONSTANT_TIE = 1e-7  # a conic solver's accuracy: a model must win by more to displace W = 0
_KERNEL_HINT = (
    "Rounding in the kernel matrix counts against the bounds. Standardise the features, so that "
    "its entries are of one size."
)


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
    embedding: Embedding | None = None  # with a kernel, where `sample.X` holds its coordinates

    @cached_property
    def rows(self) -> Rows:
        return self.sample.rows(self.family)

    def store(self, W: np.ndarray, intercept: np.ndarray) -> Classifier:
        """The model that the estimator keeps, and that the upper bound is for."""
        return (reported if self.embedding is None else self.embedding.store)(W, intercept)


class Referee:
    """The checker of a task that has a family, once the family has been compared with the spec."""

    def __init__(self, task: Task, family: Family) -> None:
        self.task, self.doubt = task, task.sample.disagreement(task.adversary, family)
        rows, space = task.rows, None
        if task.embedding is not None:
            sigma = family.row_sigma
            rows, space = task.embedding.rows(task.sample, sigma), task.embedding.space
        self.checker = Checker(rows, family, task.loss == "log", task.fit_intercept, space)

    def bounds(self, model: Classifier) -> tuple[float, float]:
        """The best lower bound that the checker has proved, and its upper bound for this model."""
        if self.doubt is not None:
            return 0.0, np.inf
        return self.checker.lower, self.checker.upper(model, maximiser(self.checker.family))


@dataclass(frozen=True)
class Centred:
    """The sample's rows less a ``centre``, which a dedicated solver may work on instead."""

    X: Any
    centre: np.ndarray


@dataclass(frozen=True)
class Model:
    """Weights ``(K, d)`` and intercepts ``(K,)`` on the sample's rows, and their ``stored`` form.

    A dedicated solver can resume from ``state``.
    """

    W: np.ndarray
    intercept: np.ndarray
    stored: Classifier
    certificate: Certificate
    form: str
    n_iter: int
    state: Any = None
    solved: bool = False  # the convex part is certified, and only a fair search leaves a gap


def solve(
    task: Task, progress: Callback, referee: Referee | None = None, centred: Centred | None = None
) -> Model:
    """Minimise the mean worst-case loss."""
    if task.family is not None and task.form in ("auto", "direct"):
        referee = referee or Referee(task, task.family)
        model = _direct(task, task.family, progress, referee, centred)
        if not model.certificate.ok and _small(task, task.family):
            with suppress(AdvsvmError):
                backup = _constant_if_optimal(task, _compiled(task))
                return backup if backup.certificate.ok else model
        return model
    if task.loss == "log":
        raise SpecError(
            f"The log-loss needs a first-moment adversary, not {task.adversary!r}. Use MeanNorm or "
            "Wasserstein of order 1, or train RobustSVC, which takes any adversary."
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
    if abs(task.sample.X).max() > _LARGEST_ENTRY:
        return False
    (n, d), K = task.sample.X.shape, len(task.sample.classes)
    return n * K * d * (d if family.kind == "covariance" else 1) <= _BACKUP_VARIABLES


def _direct(
    task: Task, family: Family, progress: Callback, referee: Referee, centred: Centred | None
) -> Model:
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
        tol=task.tol,
        max_iter=task.max_iter,
        start=task.start,
        callback=progress,
        watched=task.watched,
        proposer=Proposer(referee.checker, lambda W, c: task.store(W, moved_back(W, c))),
    )
    intercept = moved_back(fit.W, fit.intercept)
    stored = task.store(fit.W, intercept)
    hint = f"The solver gave up after {fit.n_iter} iterations. Raise tol or sigma, or scale X."
    if task.max_iter is not None and fit.n_iter >= task.max_iter:
        hint = f"The solver stopped at max_iter={task.max_iter}. Raise max_iter or tol."
    elif task.embedding is not None:
        hint = f"{_KERNEL_HINT} {hint}"
    certificate = judge(*referee.bounds(stored), 0.0, tol=task.tol, hint=referee.doubt or hint)
    return Model(fit.W, intercept, stored, certificate, "direct", max(fit.n_iter, 1), fit.state)


def _compiled(task: Task) -> Model:
    sample = task.sample
    n, d = sample.X.shape
    if sparse.issparse(sample.X) and n * d > _DENSE_ENTRIES:
        raise SpecError(
            f"A compiled program would make this {n:,} x {d:,} sparse matrix dense. Leave "
            f'form="auto", and use an adversary with a dedicated solver: {FAST}.'
        )
    if task.embedding is not None:
        return _compiled_with_kernel(task, task.embedding)
    W, intercept, certificate, form = _train_compiled(task, dense(sample.X))
    return Model(W, intercept, task.store(W, intercept), certificate, form, 1)


def _compiled_with_kernel(task: Task, embedding: Embedding) -> Model:
    """Train on rows that are no harder than the kernel's, and carry the bounds over to it."""
    sample, space = task.sample, embedding.space
    (n, rank), K = sample.X.shape, len(sample.classes)
    # With more than two classes the easier rows have n more columns.
    affordable = K == 2 or n <= 2 * rank or n * n * K <= _KERNEL_VARIABLES
    X = space.easier_rows(sample.y) if affordable else sample.X
    W, intercept, bounds, form = _train_compiled(task, X)
    stored = task.store(W[:, :rank], intercept)
    upper = space.transfer_upper(stored, X, W, intercept, bounds.upper)
    lower, hint = bounds.lower, f"{_KERNEL_HINT} {cause(bounds)}".strip()
    if not affordable:
        lower = 0.0
        hint = (
            f"For {n:,} rows of {K} classes, a kernel of rank {rank} needs a dedicated solver for "
            "a lower bound. Make explicit features instead."
        )
    certificate = judge(lower, upper, bounds.residual, tol=task.tol, hint=hint)
    return Model(W[:, :rank], intercept, stored, certificate, form, 1)


def _train_compiled(task: Task, X: np.ndarray) -> tuple[np.ndarray, np.ndarray, Certificate, str]:
    sample = task.sample
    return train_compiled(
        task.adversary,
        X,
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


def _constant_if_optimal(task: Task, model: Model) -> Model:
    """Where ``W = 0`` is optimal a conic solver returns noise, whose predictions mean nothing."""
    shares, bounds = task.sample.shares(), model.certificate
    majority = task.fit_intercept and shares.max() > 0.5
    intercept = majority * (shares == shares.max()).astype(float)
    W, intercept = np.zeros_like(model.W), intercept - intercept.mean()
    upper = constant_upper(task.rows, reported(W, intercept))
    certificate = judge(bounds.lower, upper, bounds.residual, tol=task.tol)
    if not certificate.ok or upper > bounds.upper + _CONSTANT_TIE:
        return model
    stored = task.store(W, intercept)
    return replace(model, W=W, intercept=intercept, stored=stored, certificate=certificate)
