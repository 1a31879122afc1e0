"""The base of the closed forms: its chain rule, its hard cases, and a formula that is wrong."""

import cvxpy as cp
import numpy as np
import pytest
from trainers.programs import blobs

import advsvm as adv
from advsvm import E
from advsvm.trainers.families.error_bars import ErrorBars
from advsvm.trainers.smoothing import Smoothing

ERROR_BARS = adv.Adversary(lambda z, x, row_data: [E(z) == x, E(cp.square(z - x)) <= row_data**2])


def sample(size=0.3):
    rng = np.random.default_rng(0)
    X, y = blobs(rng, 30, 3, 2, spread=1.0)
    return X, y, size * rng.random(X.shape) * (rng.random(X.shape) < 0.7)


def fit(X, y, bars, **settings):
    return adv.RobustSVC(ERROR_BARS, form="direct", **settings).fit(X, y, row_data=bars)


def optimum(X, y, bars):
    """The least mean of Scarf's bounds."""
    w, c, spreads = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(X))
    h = 1 - cp.multiply(2 * y - 1, X @ w + c)
    losses = (h + cp.norm(cp.vstack([h, spreads]), axis=0)) / 2
    problem = cp.Problem(cp.Minimize(cp.mean(losses)), [spreads >= bars @ cp.abs(w)])
    return problem.solve(cp.CLARABEL)


def assert_true(model, X, y, bars):
    h = 1 - (2 * y - 1) * model.decision_function(X)
    losses = (h + np.hypot(h, bars @ np.abs(model.coef_[0]))) / 2
    assert model.certificate_.lower <= optimum(X, y, bars) + 1e-7
    assert model.certificate_.upper >= losses.mean()


@pytest.mark.filterwarnings("ignore:.*W = 0 is optimal")
@pytest.mark.parametrize("size", [1e-4, 0.3, 30.0])
def test_small_and_swamping_error_bars(size, objectives):
    model = fit(*sample(size))
    assert model.certificate_.ok and isinstance(objectives[0], ErrorBars)
    assert_true(model, *sample(size))


@pytest.mark.parametrize("alpha", [0.0, 0.01])
def test_a_frozen_column_is_taken_only_with_a_ridge(alpha, objectives):
    X, y, bars = sample()
    bars[:, 0] = 0.0
    assert fit(X, y, bars, alpha=alpha).certificate_.ok
    assert isinstance(objectives[0], ErrorBars) == (alpha > 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_the_hessian_is_the_derivative_of_the_gradient(exponent, objectives, monkeypatch):
    monkeypatch.setattr(ErrorBars, "exponent", exponent)
    fit(*sample(), max_iter=1)
    (objective,), V = objectives, np.array([[0.5, -0.02, 1.0, 0.2]])
    objective.smooth(Smoothing(barrier=0.01), None)
    H = objective.hessian(objective.evaluate(V))[0, :, 0]
    for row, step in zip(H, 1e-6 * np.eye(4)):
        change = objective.evaluate(V + step).gradient - objective.evaluate(V - step).gradient
        np.testing.assert_allclose(row, change[0] / 2e-6, atol=1e-4)


FAULTS = {
    "short scales": ("scales", lambda scales: 0.7 * scales),
    "long scales": ("scales", lambda scales: 1.4 * scales),
    "long pushes": ("worst", lambda worst: worst._replace(push=1.3 * worst.push)),
    "low losses": ("worst", lambda worst: worst._replace(loss=0.5 * worst.loss)),
    "low prices": ("duals", lambda duals: duals._replace(prices=(duals.prices[0] / 2,))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_formula_gets_true_bounds_and_no_certificate(fault, monkeypatch):
    name, change = FAULTS[fault]
    true = getattr(ErrorBars, name)
    monkeypatch.setattr(ErrorBars, name, staticmethod(lambda *args: change(true(*args))))
    with pytest.warns(adv.UncertifiedWarning):
        model = fit(*sample(), max_iter=25)
    assert_true(model, *sample())
