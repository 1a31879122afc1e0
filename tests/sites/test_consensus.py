import math

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import linprog

import advsvm as adv
from advsvm.duality import optimum
from advsvm.sites.site import Site


def records(n_sites=2, columns=1.0, response=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_sites, 20, 3)) + rng.normal(size=(n_sites, 1, 3))
    return X * columns, (X @ [1.0, -2.0, 0.5] + rng.normal(size=(n_sites, 20))) * response


def regressions(loss, X, y, factor=1.0):
    return [lambda t, A=A, b=b: (factor * loss(A @ t - b), []) for A, b in zip(X, y)]


def least_absolute_deviations(X, y):
    """By the dual LP: max y·u with X'u = 0 and |u| <= 1."""
    return -linprog(-y.ravel(), A_eq=np.vstack(X).T, b_eq=np.zeros(3), bounds=(-1, 1)).fun


@pytest.mark.parametrize("method", ["admm", "price"])
def test_least_squares_reaches_the_pooled_fit_at_the_right_prices(method):
    X, y = records(3)
    theta, (value,), *_ = np.linalg.lstsq(np.vstack(X), y.ravel())
    result = adv.consensus(regressions(cp.sum_squares, X, y), 3, method=method)
    assert result.converged
    assert result.theta == pytest.approx(theta, abs=1e-5)
    assert result.lower - 1e-7 <= value <= result.upper + 1e-7
    assert result.upper - result.lower <= 1e-6 * value
    assert result.multipliers.sum(axis=0) == pytest.approx(0, abs=1e-12)
    gradients = np.array([2 * A.T @ (A @ theta - b) for A, b in zip(X, y)])
    assert result.multipliers == pytest.approx(-gradients, abs=1e-3)
    assert result.history.shape == (result.rounds, 3)


@pytest.mark.parametrize(
    "columns, response, factor",
    [(1, 1, 1), ([1e-3, 1, 1e3], 1, 1), (1, 1e5, 1), (1, 1, 1e6), (1, 1, 1e-8)],
)
def test_non_smooth_sites_need_no_tuning_in_any_units(columns, response, factor):
    value = least_absolute_deviations(*records()) * response * factor
    result = adv.consensus(regressions(cp.norm1, *records(2, columns, response), factor), 3)
    assert result.converged
    assert result.value == pytest.approx(value, rel=1e-6, abs=0)
    assert result.lower <= value * (1 + 1e-8)


def test_a_faint_slope_is_followed_to_its_end():
    sites = [
        lambda t: (cp.square(t[0] - 1) + 1e-6 * cp.abs(t[1] - 1e6), []),
        lambda t: (cp.square(t[0] + 1), []),
    ]
    assert adv.consensus(sites, 2).value == pytest.approx(2, rel=1e-6)


def test_constraints_at_both_sites_meet_at_a_vertex():
    sites = [
        lambda t: (-t[0], [t[0] + 2 * t[1] <= 4, t >= 0]),
        lambda t: (cp.Minimize(-t[1]), [3 * t[0] + t[1] <= 6]),
    ]
    result = adv.consensus(sites, 2)
    assert result.converged
    assert result.theta == pytest.approx([1.6, 1.2], abs=1e-5)
    assert result.value == pytest.approx(-2.8, rel=1e-6)


def test_matrix_parameters_private_variables_and_one_build_each():
    target, builds = np.arange(6.0).reshape(2, 3), []

    def site(theta):
        builds.append(theta)
        own = cp.Variable((2, 3))
        return cp.sum_squares(own - 2 * target), [own == theta]

    result = adv.consensus([site, lambda t: (cp.sum_squares(t), None)], (2, 3))
    assert result.theta == pytest.approx(target, abs=1e-5)
    assert result.multipliers[0] == pytest.approx(2 * target, abs=1e-4)
    assert len(builds) == 1


def test_sites_may_hold_a_worst_case():
    # Scarf's order rule, with one site's share of the cost at each.
    def share(fraction):
        def site(q):
            cost = lambda z: cp.maximum(q - z, 5 * (z - q))  # noqa: E731
            return fraction * adv.sup_expectation(cost, adv.MeanSquare(16), 10.0), []

        return site

    result = adv.consensus([share(0.9), share(0.1)], ())
    assert result.converged
    assert result.value == pytest.approx(4 * math.sqrt(5), rel=1e-6)
    assert result.theta == pytest.approx(10 + 8 / math.sqrt(5), abs=1e-2)


def test_a_site_is_compiled_once():
    def hospital(theta):
        loss = adv.hinge(theta, [1, -1])
        risk = adv.sup_expectation(loss, adv.MeanSquare(0.5), np.eye(2))
        return risk + cp.sum_squares(theta), [risk <= 2]

    # CVXPY keeps the compiled form of a problem whose parameters follow its DPP rules.
    assert Site("north", hospital, (2,)).program[0].is_dpp()


def test_running_out_of_rounds_is_reported_with_true_bounds():
    X, y = records()
    (value,) = np.linalg.lstsq(np.vstack(X), y.ravel())[1]
    with pytest.warns(adv.UncertifiedWarning, match="max_rounds"):
        result = adv.consensus(regressions(cp.sum_squares, X, y), 3, max_rounds=3)
    assert (result.converged, result.rounds) == (False, 3)
    assert result.lower < value < result.upper
    assert "NOT converged" in repr(result)


def fine(theta):
    return cp.sum_squares(theta), []


@pytest.mark.parametrize(
    "site, error, message",
    [
        (lambda t: (0, [t >= 1, t <= 0]), adv.SolveError, "is infeasible"),
        (lambda t: (cp.Variable(), []), adv.SolveError, "is unbounded"),
        (lambda t: 1 / 0, adv.SpecError, "raised ZeroDivisionError"),
        (lambda t: cp.norm(t), adv.SpecError, "must return"),
        (lambda t: (t, []), adv.SpecError, "must return"),
        (lambda t: (-cp.norm(t), []), adv.SpecError, "is not convex"),
        (lambda t: (cp.Maximize(t[0]), []), adv.SpecError, "maximises"),
        (lambda t: (cp.norm(t - np.nan), []), adv.AdvsvmError, ".*NaN"),
        (None, adv.SpecError, "is a NoneType"),
    ],
)
def test_a_faulty_site_is_named(site, error, message):
    with pytest.raises(error, match=f"site 'south' {message}"):
        adv.consensus({"north": fine, "south": site}, 2)


@pytest.mark.parametrize("method", ["admm", "price"])
def test_constraints_that_cannot_agree_name_their_sites(method):
    sites = {
        "a": lambda t: (cp.sum_squares(t), [cp.norm(t - 3) <= 1]),
        "b": fine,
        "c": lambda t: (cp.sum_squares(t), [cp.norm(t) <= 1]),
    }
    with pytest.raises(adv.SolveError, match="site 'a' and site 'c' cannot agree"):
        adv.consensus(sites, 2, method=method)


def test_constraints_that_agree_only_far_away_are_not_refused():
    sites = [lambda t: (0, [t[0] >= 1]), lambda t: (1e-5 * t[1], [t[0] <= 1e-5 * t[1]])]
    assert adv.consensus(sites, 2).theta == pytest.approx([1, 1e5], rel=1e-5)


def test_an_unbounded_pooled_problem_ends():
    with pytest.raises(adv.SolveError, match="unbounded"):
        adv.consensus([lambda t: (t[0], []), lambda t: (cp.square(t[1]), [])], 2)


def test_a_variable_shared_behind_thetas_back_is_refused():
    shared = cp.Variable(name="shared")
    sites = [lambda t, c=c: (cp.square(t) + cp.square(shared - c), []) for c in (0, 1)]
    with pytest.raises(adv.SpecError, match="both use the variable shared"):
        adv.consensus(sites, ())


@pytest.mark.parametrize(
    "options",
    [{"sites": []}, {"sites": fine}, {"shape": 0}, {"method": "newton"}, {"max_rounds": 0}]
    + [{"tol": math.nan}, {"client": "localhost"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(adv.SpecError, match=next(iter(options))):
        adv.consensus(**{"sites": [fine], "shape": 2, **options})


def test_a_faint_coordinate_is_not_taken_for_settled_where_no_dual_value_is_finite():
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(2, 8, 3)), rng.normal(size=(2, 8))

    def sites(units):
        return [
            lambda t: (cp.norm1((X[0] * units) @ t - y[0]), [cp.norm(cp.multiply(units, t)) <= 1]),
            lambda t: (cp.norm((X[1] * units) @ t - y[1]) + 2 * X[1, 0] * units @ t, []),
        ]

    theta = cp.Variable(3)
    (first, ball), (second, _) = (site(theta) for site in sites(np.ones(3)))
    pooled = cp.Problem(cp.Minimize(first + second), ball).solve(cp.CLARABEL)
    assert adv.consensus(sites(np.array([1e-6, 1e3, 1e2])), 3).value == pytest.approx(pooled, 1e-6)


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@pytest.mark.parametrize("slope", [1e-5, 1e-8, 1e-11])
@pytest.mark.parametrize("rounds", [20, 150])
def test_a_barely_unbounded_problem_has_no_lower_bound(slope, rounds):
    sites = [lambda t: (cp.abs(t), []), lambda t: (-(1 + slope) * t, [])]
    try:
        result = adv.consensus(sites, (), max_rounds=rounds)
    except adv.SolveError as error:
        assert "unbounded" in str(error)
    else:
        assert result.lower == -math.inf
        assert result.upper >= abs(result.theta) - (1 + slope) * result.theta


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
def test_a_barely_infeasible_problem_has_no_upper_bound():
    sites = [lambda t: (cp.square(t), [t >= 1 + 1e-11]), lambda t: (cp.square(t), [t <= 1])]
    assert adv.consensus(sites, (), max_rounds=40).upper == math.inf


EXACT = {
    "squares": ([lambda t: (cp.square(t - 1), []), lambda t: (cp.square(t - 5), [])], 8),
    "a bound": ([lambda t: (cp.square(t - 1), []), lambda t: (cp.square(t - 5), [t <= 2])], 10),
    "an equality": ([lambda t: (cp.square(t), []), lambda t: (cp.square(t), [4 * t == 2])], 0.5),
    "kinks": ([lambda t: (cp.abs(t - 1), [t <= 9, t >= -9]), lambda t: (2 * cp.abs(t), [])], 1),
    "exponentials": ([lambda t: (cp.exp(t - 1), []), lambda t: (cp.exp(1 - t), [])], 2),
    "far": ([lambda t: (cp.square(t - 1e6), []), lambda t: (cp.square(t - 1e6 - 2), [])], 2),
    "unused": ([lambda t: (cp.square(t - 1) + 1, []), lambda t: (3, [cp.abs(t) <= 4])], 4),
}


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@pytest.mark.parametrize("name", EXACT)
def test_the_bounds_hold_the_optimum_with_no_tolerance(name):
    sites, value = EXACT[name]
    early, result = adv.consensus(sites, (), max_rounds=2), adv.consensus(sites, ())
    assert early.lower <= value <= early.upper
    assert result.converged
    assert value * (1 - 2e-6) <= result.lower <= value <= result.upper <= value * (1 + 2e-6)


def test_a_solver_that_lies_yields_no_false_bound(monkeypatch):
    honest, rng = optimum.maximise, np.random.default_rng(0)

    def lying(*arguments, **options):
        answer = honest(*arguments, **options)
        return answer and tuple(a + 0.01 * rng.normal(size=a.shape) for a in answer)

    monkeypatch.setattr(optimum, "maximise", lying)
    for sites, value in EXACT.values():
        result = adv.consensus(sites, ())
        assert result.lower <= value <= result.upper
