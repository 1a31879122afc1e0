"""The checks that every family of the trainers gets. A new family adds a row to `ROWS`."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from trainers.programs import blobs

import advsvm as adv
from advsvm import Adversary, Ball, Box, Covariance, E, MeanNorm, MeanSquare, Wasserstein
from advsvm.trainers.families.choice import OBJECTIVES
from advsvm.trainers.families.closed_form import ClosedForm

N, D = 24, 3
S = np.array([[0.004, 0.001, 0.0], [0.001, 0.002, 0.0], [0.0, 0.0, 0.003]])


class Row(NamedTuple):
    objective: str
    """The name of the class that is to take it."""
    classes: int
    adversary: Callable[[float], Adversary]
    """For features between 0 and ``u``. It must be the same problem whatever ``u`` is."""
    row_data: bool = False
    """Whether it reads a number for each entry. Those are about 1 whatever ``u`` is, or else 0."""


def error_bars(u):
    return Adversary(
        lambda z, x, row_data: [E(z) == x, E(cp.square(z - x)) <= 0.002 * u**2 * row_data]
    )


def deviations(u):
    return Adversary(lambda z, x: [E(z) == x, E(cp.abs(z - x)) <= 0.03 * u])


ROWS = {
    "no budget": Row("Unopposed", 2, lambda u: MeanNorm(0.0)),
    "mean norm": Row("FirstMoment", 3, lambda u: MeanNorm(0.03 * u)),
    "mean 1-norm": Row("FirstMoment", 2, lambda u: MeanNorm(0.03 * u, p=1)),
    "mean max-norm": Row("FirstMoment", 3, lambda u: MeanNorm(0.02 * u, p=np.inf)),
    "wasserstein": Row("FirstMoment", 3, lambda u: Wasserstein(0.02 * u)),
    "covariance": Row("MatrixMoment", 3, lambda u: Covariance(S * u**2)),
    "binary covariance": Row("SecondMoment", 2, lambda u: Covariance(S * u**2)),
    "mean square": Row("SecondMoment", 3, lambda u: MeanSquare(0.004 * u**2)),
    "ball": Row("Ball", 3, lambda u: Ball(0.05 * u)),
    "wasserstein 2": Row("Transport", 3, lambda u: Wasserstein(0.04 * u, order=2)),
    "cube": Row("Intervals", 3, lambda u: Ball(0.03 * u, np.inf)),
    "wasserstein in a box": Row("Intervals", 3, lambda u: Wasserstein(0.03 * u, 1) & Box(0, u)),
    "binary error bars": Row("ErrorBars", 2, error_bars, row_data=True),
    "error bars": Row("Budgets", 3, error_bars, row_data=True),
    "square in a box": Row("Budgets", 3, lambda u: MeanSquare(0.01 * u**2) & Box(0, u)),
    "deviations in a box": Row("Budgets", 2, lambda u: deviations(u) & Box(0, u)),
}


def in_a_box(row):
    return row._replace(objective="Budgets", adversary=lambda u: row.adversary(u) & Box(0, u))


# A support is the near miss that a formula must leave alone.
FORMULAS = {objective.__name__ for objective in OBJECTIVES if issubclass(objective, ClosedForm)}
ROWS |= {f"{name} in a box": in_a_box(r) for name, r in ROWS.items() if r.objective in FORMULAS}

each_row = pytest.mark.parametrize("name", ROWS)


def sample(name):
    """Overlapping classes in the unit box, and their ``row_data``."""
    row, rng = ROWS[name], np.random.default_rng(0)
    X, y = blobs(rng, N, D, row.classes, spread=0.8)
    X = (X - X.min(axis=0)) / np.ptp(X, axis=0)
    X[X < 0.2] = 0.0
    data = rng.uniform(0.5, 2, X.shape) * (rng.random(X.shape) < 0.8)
    return X, y, data if row.row_data else None


def fit(name, form="direct", unit=1.0, layout=np.asarray, weights=None, **settings):
    X, y, data = sample(name)
    model = adv.RobustSVC(ROWS[name].adversary(unit), form=form, **settings)
    model.fit(layout(unit * X), y, sample_weight=weights, row_data=data)
    assert (model.form_ == "direct") == (form == "direct")
    return model


@cache
def conic(name):
    return fit(name, "cone")


def assert_agree(model, other):
    """Both are certified, and neither's bounds contradict the other's."""
    a, b = model.certificate_, other.certificate_
    assert a.ok and b.ok
    assert max(a.lower, b.lower) <= min(a.upper, b.upper)


def test_every_objective_has_a_row():
    assert {row.objective for row in ROWS.values()} == {kind.__name__ for kind in OBJECTIVES}


@each_row
def test_the_expected_class_finds_the_conic_optimum(name, objectives):
    model = fit(name)
    assert [type(objective).__name__ for objective in objectives] == [ROWS[name].objective]
    assert_agree(model, conic(name))
    assert model.coef_.any() and model.certificate_.lower > 0.01, "this row tests too little"


@each_row
@pytest.mark.parametrize("unit", [2.0**-20, 2.0**20])  # which round nothing
def test_units_do_not_matter(name, unit):
    assert_agree(fit(name, unit=unit), conic(name))


@each_row
def test_weights_and_a_ridge(name):
    settings = {"weights": np.random.default_rng(1).uniform(0.5, 2, N), "alpha": 0.01}
    assert_agree(fit(name, **settings), fit(name, "cone", **settings))


@each_row
@pytest.mark.parametrize(
    "layout", [sp.csr_array, lambda X: da.from_array(X, (N // 2, D))], ids=["sparse", "dask"]
)
def test_the_layout_of_the_rows_changes_nothing(name, layout):
    assert_agree(fit(name, layout=layout), conic(name))


@each_row
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bounds_are_true_when_stopped_early(name):
    X, y, data = sample(name)
    model = fit(name, max_iter=2)
    attained = adv.audit(model, model.adversary, X, y, row_data=data).certificate.lower
    assert model.certificate_.lower <= conic(name).certificate_.upper
    assert model.certificate_.upper >= attained > conic(name).certificate_.upper
