"""solve, against closed forms and programs by hand."""

import warnings
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from duality.problem_zoo import ZOO, snapshot
from random_decisions import verdict

import advsvm as adv
from advsvm import E
from advsvm.decisions import terms
from advsvm.duality import optimum
from advsvm.spec.problem import pose

UNITS = [1e-6, 1e6]
RETURNS = np.random.RandomState(0).standard_t(5, (40, 3)) * [0.003, 0.01, 0.008] + 3e-4


def certifies(problem, truth, error=0.0, **options):
    """The truth is between the bounds, but for its own relative ``error``."""
    found, slack = adv.solve(problem, **options), error * abs(truth)
    assert found.ok and found.lower - slack <= truth <= found.upper + slack
    assert found.gap <= 1e-6 * abs(truth) or truth == 0
    assert problem.status == cp.OPTIMAL
    assert problem.value == (found.upper if problem.objective.NAME == "minimize" else found.lower)
    return found


def newsvendor(q, unit=1.0, short=5, mean=10):
    noise = adv.MeanSquare(16 * unit**2)
    return adv.sup_expectation(lambda z: cp.maximum(q - z, short * (z - q)), noise, mean * unit)


def shortage(q, unit=1.0):
    """It is ``(sqrt(16 + (q - 10)²) - (q - 10)) / 2``, which is 1 at 13."""
    return adv.sup_expectation(lambda z: cp.pos(z - q), adv.MeanSquare(16 * unit**2), 10 * unit)


def least_cvar(adversary, x):
    w, t = cp.Variable(x.shape[-1], nonneg=True), cp.Variable()
    cvar = adv.sup_expectation(lambda r: t + cp.pos(-w @ r - t) / 0.05, adversary, x)
    return cp.Problem(cp.Minimize(cvar), [cp.sum(w) == 1]), w


def by_hand(objective, constraints):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    return problem.solve(solver="CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)


@pytest.mark.parametrize("unit, mean", [(1e-6, 10), (1e6, 10), (1, 1e6)])
def test_scarfs_order(unit, mean):
    q = cp.Variable()
    found = certifies(cp.Problem(cp.Minimize(newsvendor(q, unit, mean=mean))), 80**0.5 * unit)
    assert q.value / unit - mean == pytest.approx(2 * (5**0.5 - 5**-0.5), abs=1e-3)
    assert found.covers is None


@pytest.mark.parametrize("unit", UNITS)
def test_a_worst_case_in_a_constraint_is_met_and_priced(unit):
    q = cp.Variable()
    limit = shortage(q, unit) <= unit
    assert certifies(cp.Problem(cp.Maximize(-q), [limit]), -13 * unit).covers is None
    assert q.value >= 13 * unit
    assert limit.dual_value == pytest.approx(5, rel=1e-3)  # q = 10 + 4 / limit - limit


@pytest.mark.parametrize("unit", UNITS)
def test_an_exact_chance_constraint(unit):
    q = cp.Variable()
    enough = adv.chance(lambda z: [z <= q], adv.MeanSquare(16 * unit**2), 10 * unit, 0.1)
    assert certifies(cp.Problem(cp.Minimize(q), enough), 22 * unit).covers is None
    assert q.value >= 22 * unit


def test_a_conservative_chance_constraint_is_named():
    q, sample = cp.Variable(), np.array([1, 2, 2.5, 3, 4, 4.5, 5, 6, 7, 12])[:, None]
    with pytest.warns(adv.UncertifiedWarning, match="conservative"):
        enough = adv.chance(lambda z: [z <= q], adv.Wasserstein(0.15), sample, 0.3)
    assert "CVaR" in certifies(cp.Problem(cp.Minimize(q), enough), 25 / 3 + 0.15 / 0.3).covers


def test_a_constraint_with_no_interior_is_named_if_it_is_missed():
    q = cp.Variable()
    demand = adv.Box(0, 10) & adv.Adversary(lambda z, x: [E(z) == x])
    never_short = adv.sup_expectation(lambda z: cp.pos(z - q), demand, 2) <= 0
    found = certifies(cp.Problem(cp.Minimize(q), [never_short]), 10, error=1e-9)
    assert q.value >= 10 or ("above its limit" in found.covers and found.residual > 0)


@pytest.mark.parametrize("unit, cash", [(0.02, 1e-4), (1e-6, -0.1), (1e6, 0.0)])
def test_a_portfolio_with_cash(unit, cash):
    """The worst CVaR is the mean loss plus sqrt(19) deviations. Cash that earns is best."""
    returns = np.c_[RETURNS, np.full(len(RETURNS), cash)] * unit
    problem, w = least_cvar(adv.Covariance(np.cov(returns.T)), returns.mean(axis=0))
    v, root = cp.Variable(3, nonneg=True), np.linalg.cholesky(np.cov(RETURNS.T))
    risky = by_hand(19**0.5 * cp.norm(root.T @ v) - RETURNS.mean(axis=0) @ v, [cp.sum(v) == 1])
    certifies(problem, min(risky, -cash) * unit, error=1e-8)
    assert w.value[3] == pytest.approx(1.0 * (cash >= 0), abs=1e-5) and (w.value >= 0).all()


@pytest.mark.parametrize("unit", UNITS)
def test_a_wasserstein_portfolio_whose_support_binds(unit):
    """Mohajerin Esfahani and Kuhn's program, in percent."""
    R, radius = 100 * RETURNS, 0.1
    floor = R.min() - 0.1
    v, t, price = cp.Variable(3, nonneg=True), cp.Variable(), cp.Variable()
    top, g = cp.Variable(len(R)), cp.Variable(R.shape, nonneg=True)
    tail = top >= t + 20 * (-R @ v - t) + cp.sum(cp.multiply(g, R - floor), axis=1)
    slopes = cp.norm(g - 20 * cp.outer(np.ones(len(R)), v), axis=1) <= price
    truth = by_hand(radius * price + cp.mean(top), [cp.sum(v) == 1, top >= t, tail, slopes])
    ball = adv.Wasserstein(radius * unit) & adv.Box(floor * unit, np.inf)
    certifies(least_cvar(ball, R * unit)[0], truth * unit, error=1e-8)


def test_parameters_count_at_their_current_values():
    q, short, fee = cp.Variable(), cp.Parameter(nonneg=True), cp.Parameter()
    problem = cp.Problem(cp.Minimize(newsvendor(q, short=short) + fee))
    for short.value, fee.value in [(5, 0), (100, -1)]:
        certifies(problem, 4 * short.value**0.5 + fee.value)


def test_a_bound_on_a_moment_counts_at_its_current_value():
    q, stock, variance = cp.Variable(), cp.Variable(), cp.Parameter(nonneg=True)
    noise = adv.MeanSquare(variance)
    cost = adv.sup_expectation(lambda z: cp.maximum(q - z, 5 * (z - q)), noise, 0)
    problem = cp.Problem(cp.Minimize(cost + stock), adv.chance(lambda z: z <= stock, noise, 0, 0.1))
    for variance.value in (1e-8, 1e8):
        certifies(problem, (5**0.5 + 3) * variance.value**0.5)


def test_terms_inside_functions_and_a_term_without_decisions():
    q = cp.Variable()
    cost = newsvendor(q)
    cantelli = adv.sup_expectation(adv.probability(lambda z: [z >= 3]), adv.MeanSquare(1), 0)
    objective = cp.square(cp.pos(cost)) + cp.maximum(cost, 1) + 10 * cantelli
    certifies(cp.Problem(cp.Minimize(objective), [shortage(q) <= 100]), 80 + 80**0.5 + 1)


def test_a_long_sum():
    """Each item is Scarf's problem, and costs sqrt(3) deviations."""
    q, deviations = cp.Variable(20), np.linspace(1, 2, 20)
    noise = adv.Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) <= deviations**2])
    cost = adv.sup_expectation(lambda z: cp.sum(cp.maximum(q - z, 3 * (z - q))), noise, np.ones(20))
    certifies(cp.Problem(cp.Minimize(cost)), 3**0.5 * 30)


@pytest.mark.parametrize("curved", [cp.square, cp.huber])
def test_a_decision_inside_a_curved_loss(curved):
    q = cp.Variable()
    loss = adv.sup_expectation(lambda z: curved(z - q), adv.MeanSquare(0.25), 3)
    certifies(cp.Problem(cp.Minimize(loss), [q <= 2.75]), 0.25 + 0.25**2)


def test_slopes_that_cancel_at_the_optimum():
    """An affine rule buys all of the demand late, so ``z - slope * z`` is only rounding."""
    stock, base, slope, box = cp.Variable(nonneg=True), cp.Variable(), cp.Variable(), adv.Box(0, 10)
    demand = box & adv.Adversary(lambda z, x: [E(z) == x])
    cost = stock + adv.sup_expectation(lambda z: 3 * (base + slope * z), demand, 2)
    unmet = adv.sup_expectation(lambda z: z - stock - base - slope * z, box, 2)
    certifies(cp.Problem(cp.Minimize(cost), [unmet <= 0, base >= 0, slope >= 0]), 6)


def test_a_slope_that_must_cancel_exactly():
    """Nothing limits the second coordinate, so only a full hedge has a finite worst case."""
    hedge = cp.Variable()
    noise = adv.Adversary(lambda z, x: [E(z[0]) == 0, E(cp.square(z[0])) <= 4])
    risk = adv.sup_expectation(lambda z: cp.abs(z[0]) + (3 - hedge) * z[1], noise, [0, 0])
    certifies(cp.Problem(cp.Minimize(risk)), 2)
    assert hedge.value == 3


def test_a_classifier_whose_weights_are_not_unique():
    """Under a first moment the loss is the hinge plus sigma times the longest row of weights."""
    X = np.random.RandomState(2).normal(size=(20, 3))
    y, W, c = X.argmax(axis=1), cp.Variable((3, 3)), cp.Variable(3)
    scores, label = X @ W.T + cp.outer(np.ones(20), c), np.eye(3)[y]
    hinge = cp.max(scores + 1 - label, axis=1) - cp.sum(cp.multiply(scores, label), axis=1)
    truth = by_hand(cp.mean(hinge) + 0.2 * cp.max(cp.norm(W, axis=1)), [])
    risk = adv.sup_expectation(adv.multiclass_hinge(W, y, intercept=c), adv.MeanNorm(0.2), X)
    certifies(cp.Problem(cp.Minimize(risk)), truth, error=1e-8)


@pytest.mark.parametrize("name", ["linear_maximum", "second_order", "log_det", "matrix_attributes"])
def test_an_ordinary_problem_gets_its_point_and_multipliers(name):
    problem, twin = ZOO[name](), ZOO[name]()
    certifies(problem, twin.solve(solver="CLARABEL"), error=1e-7)
    assert adv.check_kkt(problem).ok


def test_another_solver_and_a_tighter_tolerance():
    problem = cp.Problem(cp.Minimize(newsvendor(cp.Variable())))
    certifies(problem, 80**0.5, solver="SCS")
    assert certifies(problem, 80**0.5, tol=1e-9).gap < 1e-8


def test_a_bound_that_stands_for_infinity_does_not_widen_the_gap():
    x = cp.Variable()
    certifies(cp.Problem(cp.Minimize(cp.abs(x - 1) + 1e-3), [cp.abs(x) <= 1e12]), 1e-3)


def failing():
    q, v, whole = cp.Variable(), cp.Variable(2), cp.Variable(integer=True)
    mean_alone = adv.Adversary(lambda z, x: [E(z) == x])
    apart = [v[0] - v[1] >= 1, v[0] - v[1] <= 0, v >= 1e6]
    hidden = cp.transforms.indicator([shortage(q) <= 1])
    return [
        (q, [shortage(q) <= 1, q <= 12.999], adv.SolveError, "is infeasible"),
        (v[0], apart, adv.SolveError, "is infeasible"),
        (q, [q == 1, q == 2], adv.SolveError, "is infeasible"),
        (shortage(q) + 2 * q, [], adv.SolveError, "seems unbounded"),
        (q, [shortage(q) <= 0], adv.SolveError, "infeasible"),  # met only in a limit
        (adv.sup_expectation(lambda z: cp.abs(z - q), mean_alone, 0), [], adv.SolveError, "moment"),
        (newsvendor(whole), [], adv.SpecError, "mixed-integer solver"),
        (-newsvendor(q), [], adv.SpecError, "not DCP"),
        (cp.Parameter() * q, [], adv.SpecError, "has no value"),
        (q + hidden, [], adv.SpecError, "hidden inside"),
    ]


@pytest.mark.parametrize("objective, constraints, error, message", failing())
def test_a_failure_is_named_and_changes_nothing(objective, constraints, error, message):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    for variable in problem.variables():
        variable.value = np.full(variable.shape, 7.0)
    before = snapshot(problem)
    with pytest.raises(error, match=message):
        adv.solve(problem)
    assert snapshot(problem) == before


@pytest.mark.parametrize("objective, least", [(cp.inv_pos, 0), (lambda x: -cp.log(x), -np.inf)])
def test_an_optimum_that_is_not_attained_gets_true_bounds(objective, least):
    with warnings.catch_warnings(action="ignore", category=adv.UncertifiedWarning):
        found = adv.solve(cp.Problem(cp.Minimize(objective(cp.Variable()))))
    assert found.lower <= least <= found.upper


@pytest.mark.parametrize("sigma", [14, 18])
def test_a_fault_in_the_compiler_only_widens_the_gap(sigma, monkeypatch):
    def wrongly(problem, form):
        other = pose(problem.loss, adv.MeanSquare(sigma), 10)
        return replace(honest(other, form), whole=problem)

    honest, q = terms.compile_problem, cp.Variable()
    monkeypatch.setattr(terms, "compile_problem", wrongly)
    monkeypatch.setattr("advsvm.decisions.bracket.ROUNDS", ((1e-3, 0.25),))
    problem = cp.Problem(cp.Minimize(newsvendor(q)))
    with pytest.warns(adv.UncertifiedWarning):
        found = adv.solve(problem)
    assert found.lower <= 80**0.5 <= found.upper and problem.status == cp.OPTIMAL_INACCURATE


def test_a_lying_solver_only_widens_the_gap(monkeypatch):
    def lying(*arguments, **options):
        found = honest(*arguments, **options)
        return found and tuple(a * random.uniform(0.99, 1.01, a.shape) for a in found)

    honest, random, q = optimum.maximise, np.random.default_rng(0), cp.Variable()
    monkeypatch.setattr(optimum, "maximise", lying)
    monkeypatch.setattr("advsvm.decisions.bracket.ROUNDS", ((1e-3, 0.25),))
    with pytest.warns(adv.UncertifiedWarning):
        found = adv.solve(cp.Problem(cp.Minimize(newsvendor(q))))
    assert -np.inf < found.lower <= 80**0.5 <= found.upper


@pytest.mark.parametrize("seed", [2, 3, 29, 1462])
def test_a_random_problem(seed):
    assert verdict(seed)[1] in ("certified", "proved", "reported")


def test_a_coefficient_that_nearly_cancels_is_not_taken_for_a_misreading():
    slope = cp.Variable(value=1 - 1e-10)
    found = adv.worst_case(lambda z: z - slope * z, adv.Box(0, 10), 2)
    assert found.value == pytest.approx(1e-9, rel=1e-5)


@pytest.mark.parametrize("matrix", [np.diag([1e6, 1e-6]), sp.diags_array([1e6, 1e-6, 0.0])])
def test_a_quadratic_form_in_mixed_units_keeps_its_small_terms(matrix):
    w = cp.Variable(matrix.shape[0])
    certifies(cp.Problem(cp.Minimize(cp.quad_form(w, matrix)), [w[0] >= 1e-3, w[1] >= 1e3]), 2)
    certifies(cp.Problem(cp.Maximize(w[1]), [cp.quad_form(w, -matrix) >= -1, w[1] <= 1e4]), 1000)


def test_an_exponent_that_cvxpy_rounds_is_named():
    q = cp.Variable()
    rounded = adv.solve(cp.Problem(cp.Minimize(cp.power(q, 1.2345)), [q >= 1000]))
    assert "approximation in place of power" in rounded.covers
    exact = cp.Problem(cp.Minimize(cp.power(q, 1.2345, approx=False)), [q >= 1000])
    certifies(exact, 1000**1.2345)
