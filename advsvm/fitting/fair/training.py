"""Train under a fairness criterion, and say what is proved about the result.

Asking for fairness cannot lower the objective, so the lower bound of the unconstrained problem
holds for the fair one too. The upper bound is the model that a local search found. The two meet
when fairness costs nothing; otherwise the certificate is not ``ok``, and brackets the optimum.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
from scipy import sparse

from advsvm.certify.certificate import judge
from advsvm.certify.families.candidate import Classifier
from advsvm.errors import SpecError
from advsvm.fitting.direct import Referee
from advsvm.fitting.fair.objective import KINDS, BinaryObjective
from advsvm.fitting.fair.rates import Rates
from advsvm.fitting.fair.search import FairSearch
from advsvm.fitting.task import Centred, Model, Task
from advsvm.fitting.training import solve
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS
from advsvm.trainers.design import shifted
from advsvm.trainers.train import Callback

_ROUGH = 1e-3  # enough for a start and a lower bound, unless the bounds may meet
_SPARSE_SHARE = 0.2  # with fewer nonzero entries than this, sparse products are the faster


class Criterion(Protocol):
    """A bound on the gap between groups, or else its weight in the objective."""

    max_gap: float | None
    strength: float | None


def solve_fairly(
    task: Task,
    fairness: Criterion,
    rates: Rates,
    progress: Callback,
    gap_of: Callable[[Classifier], float],
) -> Model:
    """Search for the best model under the criterion. ``gap_of`` measures a model's predictions."""
    if not isinstance(task.family, Family) or task.family.kind not in KINDS:
        raise SpecError(
            f"{fairness!r} needs an adversary with a dedicated solver in closed form (MeanNorm, "
            "MeanSquare, Covariance, Wasserstein of order 1 or a spec of the same structure), and "
            f"{task.adversary!r} is not one."
        )
    centred = _centred(task.sample.X, task.fit_intercept)
    search = _search(task, task.family, centred, fairness, rates)
    referee = Referee(task, task.family)

    def unconstrained(task: Task) -> tuple[Model, np.ndarray, float]:
        # Its upper bounds belong to models that may be unfair, so only the lower ones are shown.
        model = solve(task, lambda i, lower, _: progress(i, lower, search.value), referee, centred)
        w, intercept = model.W[1] - model.W[0], model.intercept[1] - model.intercept[0]
        intercept += w @ centred.centre
        search.offer(w, intercept)
        return model, w, intercept

    model, w, intercept = unconstrained(replace(task, tol=max(task.tol, _ROUGH)))
    lower, n_iter = model.certificate.lower, model.n_iter
    if w.any() and search.value > model.certificate.upper + task.tol / 2:
        n_iter += search.run(w, intercept, lambda i, value: progress(i, lower, value))
    if search.value <= model.certificate.upper + task.tol:
        model, *_ = unconstrained(replace(task, start=model.state))
        lower, n_iter = max(lower, model.certificate.lower), n_iter + model.n_iter
    progress(n_iter, lower, search.value)

    W = np.outer([-0.5, 0.5], search.w)
    intercepts = np.array([-0.5, 0.5]) * (search.intercept - search.w @ centred.centre)
    stored = task.store(W, intercepts)
    hint = referee.doubt or model.certificate.reason
    hint = hint or (
        "Fairness makes the problem non-convex, so this model is the best that a local search "
        "found. The fair optimum lies between the bounds."
    )
    upper, gap = referee.bounds(stored)[1], gap_of(stored)
    if fairness.strength:  # each of the two rates is a ratio of sums over the rows
        upper = (upper + fairness.strength * (gap + 2 * len(rates.cell) * EPS)) * (1 + 2 * EPS)
    elif fairness.max_gap is not None and gap > fairness.max_gap:
        upper, hint = np.inf, "The model's predictions exceed max_gap, so it bounds nothing."
    residual, covers = model.certificate.residual, _covers(fairness)
    certificate = judge(lower, upper, residual, tol=task.tol, hint=hint, covers=covers)
    solved = model.certificate.ok
    return Model(W, intercepts, stored, certificate, model.form, n_iter, model.state, solved)


def _centred(X: Matrix, movable: bool) -> Centred:
    """The rows less the columns' medians, dense or sparse as suits their values.

    The local optimum that is found then depends on neither the origin nor the container. And
    one-hot columns that were standardised are sparse again, which speeds up the search.
    """
    n, d = X.shape
    centre, busy = np.zeros(d), np.flatnonzero((X != 0).sum(axis=0) >= n / 2)
    if movable:
        centre[busy] = np.median(dense(X.T[busy]), axis=1, overwrite_input=True)
        X = shifted(X, centre)
    return Centred(
        sparse.csr_array(X) if (X != 0).sum() < _SPARSE_SHARE * n * d else dense(X), centre
    )


def _search(
    task: Task, family: Family, centred: Centred, fairness: Criterion, rates: Rates
) -> FairSearch:
    sample = task.sample
    objective = BinaryObjective(family, task.loss, 2.0 * sample.y - 1, sample.weights, task.alpha)
    max_gap = math.inf if fairness.max_gap is None else fairness.max_gap
    strength = fairness.strength or 0.0
    return FairSearch(centred.X, objective, rates, max_gap, strength, task.fit_intercept)


def _covers(fairness: Criterion) -> str:
    upper = "upper is the objective of this model"
    if fairness.strength is not None:
        upper += f", plus {fairness.strength:g} times its gap on the training rows"
    return (
        f"{upper}. lower is that of the convex problem without fairness, so it bounds every "
        "model, fair or not."
    )
