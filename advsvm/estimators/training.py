"""Hand a training problem to a dedicated solver or to the compiler, and judge what comes back."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from advsvm.certify.certificate import Certificate, cause, judge
from advsvm.certify.families import ridge
from advsvm.certify.families.candidate import Classifier, Hints
from advsvm.certify.families.checker import Checker, constant_upper
from advsvm.certify.families.comparison import PLAIN
from advsvm.errors import AdvsvmError, SpecError
from advsvm.estimators.embedding import Embedding
from advsvm.estimators.inputs import Sample
from advsvm.estimators.kernels import dense
from advsvm.estimators.sigma import strength_name
from advsvm.solvers.interrupts import through_numba
from advsvm.solvers.options import SolverOptions
from advsvm.solvers.training import train_compiled
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Interval
from advsvm.spec.recognition import NoFamily
from advsvm.trainers.families.choice import refusal
from advsvm.trainers.maximisers import maximiser
from advsvm.trainers.proposer import Proposer, reported
from advsvm.trainers.rows import MemoryRows, Rows
from advsvm.trainers.train import Callback, train

_DENSE_ENTRIES = 10**7
_QUICK_VARIABLES = 30_000  # a few seconds of Clarabel
_INSTANT_VARIABLES = 3_000  # a fraction of a second, and less than loading a row solver takes
_FIT_DEPTH = 6  # the calls between whoever called RobustSVC.fit and a warning of `_compiled`
_LARGEST_ENTRY = 1e150  # the squares of larger ones overflow, unless the compiler scales them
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
    family: Family | NoFamily
    loss: str
    fit_intercept: bool
    form: str
    solver: str | None
    alpha: float
    tol: float
    max_iter: int | None
    start: Any
    watched: bool  # refresh the lower bound at every iteration, at some cost
    embedding: Embedding | None = None  # with a kernel, where `sample.X` holds its coordinates
    solver_options: SolverOptions = None

    @cached_property
    def rows(self) -> Rows:
        return self.sample.rows(self.family if isinstance(self.family, Family) else None)

    @property
    def variables(self) -> int:
        """About how many the compiled program has."""
        (n, d), is_matrix = self.sample.shape, getattr(self.family, "kind", None) == "covariance"
        return n * len(self.sample.classes) * d * (d if is_matrix else 1)

    def store(self, W: np.ndarray, intercept: np.ndarray) -> Classifier:
        """The model that the estimator keeps, and that the upper bound is for."""
        return (reported if self.embedding is None else self.embedding.store)(W, intercept)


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
    diverges: bool = False


def solve(
    task: Task, progress: Callback, referee: Referee | None = None, centred: Centred | None = None
) -> Model:
    """Minimise the mean worst-case loss, plus the ridge."""
    family = task.family
    if task.loss == "log" and (reason := _log_loss_refusal(task)):
        raise SpecError(reason)
    if isinstance(family, NoFamily):
        if task.form == "direct":
            raise SpecError(
                f'form="direct" needs an adversary with a dedicated solver. {family.reason}. Leave '
                'form="auto" to train it as a compiled program.'
            )
        return _instead_of_direct(task, f"No dedicated solver applies: {family.reason}.", progress)
    # On the four plain moments, a large compiled program would do no better than their solvers.
    plain, may_compile = family.kind in PLAIN and not family.units, _may_compile(task)
    overflows = may_compile and abs(task.sample.X).max() > _LARGEST_ENTRY
    instant = may_compile and family.limits and task.variables <= _INSTANT_VARIABLES
    if task.form not in ("auto", "direct") or instant or (overflows and not plain):
        return _instead_of_direct(task, "", progress)

    with through_numba():
        model = _direct(task, family, progress, referee or Referee(task, family), centred)
    affordable = task.variables <= _QUICK_VARIABLES or not plain
    if not model.certificate.ok and affordable and may_compile and not overflows:
        with suppress(AdvsvmError):
            why = f"The dedicated solver left a gap of {model.certificate.gap:.1e}."
            backup = _instead_of_direct(task, why, None)
            return backup if backup.certificate.ok else model
    return model


def _log_loss_refusal(task: Task) -> str | None:
    family = task.family if isinstance(task.family, Family) else None
    reason = refusal(family, len(task.sample.classes))
    return reason and f"{task.adversary!r} will not do. {reason}"


def _may_compile(task: Task) -> bool:
    """Whether the compiled program may stand in for a dedicated solver."""
    free = (task.form, task.loss, task.max_iter) == ("auto", "hinge", None)
    return free and isinstance(task.sample, Sample)


def _instead_of_direct(task: Task, why: str, progress: Callback | None) -> Model:
    """Train by the compiled program. If that is slow and was not asked for, say ``why`` first."""
    n, d = task.sample.shape
    if sparse.issparse(task.sample.X) and n * d > _DENSE_ENTRIES:
        raise SpecError(
            f"A compiled program would make this {n:,} x {d:,} sparse matrix dense. {why} Leave "
            'form="auto", and use an adversary with a dedicated solver, such as MeanNorm, '
            "MeanSquare, Wasserstein or Ball."
        )
    if task.form == "auto" and task.variables > _QUICK_VARIABLES:
        warnings.warn(
            f"{why} So this fit uses a conic program of about {task.variables:,} variables, which "
            'may take minutes. Change that constraint, or pass form="cone" to go on in silence.',
            UserWarning,
            _FIT_DEPTH + (task.embedding is None),
        )
    model = _compiled(task)
    if progress:
        progress(1, model.certificate.lower, model.certificate.upper)
    return _constant_if_optimal(task, model)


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
        hint = f"{_KERNEL_HINT} {hint}"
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


def _compiled(task: Task) -> Model:
    if task.embedding is not None:
        return _compiled_with_kernel(task, task.embedding)
    W, intercept, certificate, form = _train_compiled(task, dense(task.sample.X))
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
    upper = bounds.upper
    if task.alpha:  # the program's ridge makes way for that of the stored model
        own = Interval(reported(W, intercept).coef.ravel())
        upper = float((upper - own.dot(own) * (task.alpha / 2)).high)
    upper = space.transfer_upper(stored, X, W, intercept, upper)
    upper = (upper + ridge.value(task.alpha, Interval(stored.coef), space)) * (1 + EPS)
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
        names=sample.names,
        labels=sample.labels,
        alpha=task.alpha,
        solver_options=task.solver_options,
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
