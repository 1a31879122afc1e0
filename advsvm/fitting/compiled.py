"""Train by the compiled program, which takes any adversary."""

from dataclasses import replace

import numpy as np

from advsvm.certify.certificate import Certificate, cause, judge
from advsvm.certify.families import ridge
from advsvm.certify.families.checker import constant_upper
from advsvm.fitting.embedding import KERNEL_HINT, Embedding
from advsvm.fitting.task import Model, Task
from advsvm.solvers.training import train_compiled
from advsvm.spec.arrays import dense
from advsvm.spec.interval import EPS, Interval
from advsvm.trainers.proposer import reported

_KERNEL_VARIABLES = 300_000  # as many as may be added to a program, for a kernel's lower bound
_CONSTANT_TIE = 1e-7  # a conic solver's accuracy: a model must win by more to displace W = 0


def by_compiled_program(task: Task) -> Model:
    """The model that a conic solver finds, with the general checker's bounds."""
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
    lower, hint = bounds.lower, f"{KERNEL_HINT} {cause(bounds)}".strip()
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


def constant_if_optimal(task: Task, model: Model) -> Model:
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
