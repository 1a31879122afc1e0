"""Chance constraints, against values from closed forms and hand-written programs."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import advsvm as adv
from advsvm import E

MEAN = np.array([0.04, 0.08, 0.12])
S = np.array([[0.0025, 0.001, 0], [0.001, 0.01, 0.006], [0, 0.006, 0.04]])
SAMPLE = np.array([1, 2, 2.5, 3, 4, 4.5, 5, 6, 7, 12])[:, None]


def least(objective, constraints):
    return cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")


def conservative(*arguments, **keywords):
    with pytest.warns(adv.UncertifiedWarning, match="safe, but may be conservative"):
        return adv.chance(*arguments, **keywords)


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_the_largest_return_that_is_safe(unit):
    w, returns = cp.Variable(3, nonneg=True), adv.Covariance(S * unit**2)
    safe = adv.chance(lambda z: [w @ z >= -0.15 * unit], returns, MEAN * unit, 0.1)
    assert -least(-MEAN @ w, [cp.sum(w) == 1, *safe]) == pytest.approx(0.07530197, abs=1e-7)
    fails = adv.probability(lambda z: [w.value @ z <= -0.15 * unit])
    assert adv.worst_case(fails, returns, MEAN * unit).value == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize(
    "returns",
    [adv.Covariance(S), adv.Adversary(lambda z, x: [E(z) == x, E(adv.outer(z - x)) == S])],
    ids=["<<", "=="],
)
def test_the_least_value_at_risk(returns):
    w, risk = cp.Variable(3), cp.Variable()
    bounded = adv.chance(lambda z: [-w @ z <= risk], returns, MEAN, eps=0.1)
    assert least(risk, [cp.sum(w) == 1, *bounded]) == pytest.approx(0.09222962, abs=1e-7)


@pytest.mark.parametrize("eps", [0.1, 1e-4])
def test_the_value_at_risk_under_delage_and_yes_set(eps):
    """Cantelli's bound from the moved mean, or Chebyshev's if the mean cannot move that far."""
    w, risk, inverse = cp.Variable(3), cp.Variable(), np.linalg.inv(S)
    returns = adv.Adversary(
        lambda z, x: [cp.quad_form(E(z) - x, inverse) <= 0.1, E(adv.outer(z - x)) << 2 * S]
    )
    deviations = 0.1**0.5 + (1.9 * (1 - eps) / eps) ** 0.5 if eps > 0.05 else (2 / eps) ** 0.5
    truth = least(-MEAN @ w + deviations * cp.norm(np.linalg.cholesky(S).T @ w), [cp.sum(w) == 1])
    bounded = adv.chance(lambda z: [-w @ z <= risk], returns, MEAN, eps)
    assert least(risk, [cp.sum(w) == 1, *bounded]) == pytest.approx(truth)


def test_a_joint_constraint_is_conservative_until_its_inequalities_are_weighted():
    u, noise = cp.Variable(2), adv.Covariance([[2, 0.6], [0.6, 1]])

    def cost(weight):
        region = lambda z: [z[0] <= u[0], weight * z[1] <= weight * u[1]]  # noqa: E731
        return least(u[0] + 2 * u[1], conservative(region, noise, [1, -0.5], 0.1))

    assert cost(1) == pytest.approx(14.65225, abs=1e-5)
    best = minimize_scalar(cost, bounds=(1, 4), options={"xatol": 1e-3})
    assert best.fun == pytest.approx(14.36604, abs=1e-5)


def test_a_wasserstein_ball_is_conservative():
    u, ball = cp.Variable(), adv.Wasserstein(0.15)
    enough = conservative(lambda z: [z <= u], ball, SAMPLE, 0.3)
    assert least(u, enough) == pytest.approx(8.833333)
    exact = adv.worst_case(adv.probability(lambda z: [z >= 7.25]), ball, SAMPLE)
    assert exact.value == pytest.approx(0.3, abs=1e-6)


def test_a_region_may_take_row_data():
    u, ball, X = cp.Variable(), adv.Wasserstein(0.15), np.zeros((10, 1))
    region = lambda z, row_data: [z + row_data <= u]  # noqa: E731
    assert least(u, conservative(region, ball, X, 0.3, SAMPLE)) == pytest.approx(8.833333)
    assert least(u, adv.chance(region, adv.MeanSquare(16), 0, 0.1, 10)) == pytest.approx(22)


@pytest.mark.parametrize(
    "spec, stock",
    [
        (lambda z, x: [z >= 0, E(z) == x], 100),  # Markov
        (lambda z, x: [E(z) == x, E(cp.square(z - x)) == 16], 22),  # Cantelli
        (lambda z, x: [E(z) == x, E(cp.square(z - x)) <= 16, z <= 20], 20),
        (lambda z, x: [E(z) == x, E(cp.abs(z - x)) == 2], 20),  # half of it on a tenth of the mass
        (lambda z, x: [cp.abs(z - x) <= 3], 13),
    ],
)
def test_one_inequality_is_exact_and_does_not_warn(spec, stock):
    u = cp.Variable()
    enough = adv.chance(lambda z: z <= u, adv.Adversary(spec), 10, 0.1)
    assert least(u, enough) == pytest.approx(stock)


def test_a_spec_that_is_not_convex_warns():
    """With all of its mass at the ends, it is at 1 too seldom to matter, yet the CVaR sees it."""
    u = cp.Variable()
    ends = adv.Adversary(lambda z, x: [z >= 0, z <= 1, E(z) == x, E(cp.square(z)) == x])
    assert least(u, conservative(lambda z: [z <= u], ends, 0.05, 0.1)) == pytest.approx(
        0.5, abs=1e-3
    )


def test_a_constraint_without_xbar_simply_holds():
    u = cp.Variable()
    enough = adv.chance(lambda z: [z <= u, u >= 30], adv.MeanSquare(16), 10, 0.1)
    assert least(u, enough) == pytest.approx(30)


def test_a_parameter_in_the_region_keeps_the_problem_dpp():
    u, spare = cp.Variable(), cp.Parameter()
    enough = adv.chance(lambda z: [z + spare <= u], adv.MeanSquare(16), 10, 0.1)
    problem = cp.Problem(cp.Minimize(u), enough)
    for spare.value in (0, 5):
        assert problem.solve(enforce_dpp=True) == pytest.approx(22 + spare.value)


def test_a_level_near_the_solvers_tolerance_warns():
    with pytest.warns(adv.UncertifiedWarning, match="may not be safe"):
        adv.chance(lambda z: [z <= cp.Variable()], adv.MeanSquare(1), 0, 1e-7)


def test_an_empty_adversary_is_refused():
    with pytest.raises(adv.EmptyAdversaryError):
        adv.chance(lambda z: [z <= cp.Variable()], adv.MeanSquare(1) & adv.Box(1, 2), 0, 0.1)


@pytest.mark.parametrize("eps", [0, 1, 5, -0.1, np.nan, [0.1, 0.2], "5%", cp.Parameter()])
def test_a_bad_level_is_refused(eps):
    with pytest.raises(adv.SpecError, match="eps"):
        adv.chance(lambda z: [z <= cp.Variable()], adv.MeanSquare(1), 0, eps)


@pytest.mark.parametrize(
    "region, message",
    [
        (lambda z: [z[0] == cp.Variable()], "Give an equation some width"),
        (lambda z: z[0], "a list of comparisons"),
        (lambda z: [cp.norm(z) <= cp.Variable()], "must be affine in xbar"),
        (lambda z: [cp.abs(z[0]) >= 1], "must be affine in xbar"),
        (lambda z: [z[0] <= cp.log(cp.Variable())], "a variable of its own"),
        (lambda z: [cp.Variable(3) @ z <= np.nan], "finite coefficients"),
        (lambda z: [E(z) <= 1], "Move E"),
        (lambda z: [], "does not involve xbar"),
        (lambda z, row_data: [z <= row_data], "Pass row_data"),
        (lambda z: [z <= np.ones(2)], "Check the shapes"),
        ([cp.Variable() <= 1], "must be a function"),
    ],
)
def test_a_bad_region_is_refused(region, message):
    with warnings.catch_warnings(action="error"), pytest.raises(adv.SpecError, match=message):
        adv.chance(region, adv.Covariance(S), MEAN, 0.1)
