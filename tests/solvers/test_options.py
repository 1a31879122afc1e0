"""``solver_options``, the user's limits, and solvers other than Clarabel."""

import copy
import pickle
import warnings

import cvxpy as cp
import numpy as np
import pytest
from sklearn.base import clone

import advsvm as adv
from advsvm.errors import SolveError
from advsvm.solvers.solver import Solver

RANDOM = np.random.default_rng(0)
LOSS = adv.MaxAffine(RANDOM.normal(size=(6, 4)), RANDOM.normal(size=6))
X, Y = RANDOM.uniform(-1, 1, size=(12, 4)), np.arange(12) % 2
X[:, 0] += Y
LINEAR = adv.MeanNorm(0.1, p=1) & adv.Box(-3, 3)


def newsvendor(q):
    return lambda z: cp.maximum(q - z, 5 * (z - q))


def solved(**options):
    cost = adv.sup_expectation(newsvendor(cp.Variable()), adv.MeanSquare(16), 10)
    return adv.solve(cp.Problem(cp.Minimize(cost)), **options)


CALLS = {
    "worst_case": lambda **o: adv.worst_case(LOSS, LINEAR, X[0], **o).certificate,
    "best_case": lambda **o: adv.best_case(cp.abs, LINEAR, 0.05, **o).certificate,
    "compile": lambda **o: adv.compile(LOSS, LINEAR, X[0]).solve(**o),
    "solve": solved,
    "fit": lambda **o: adv.RobustSVC(LINEAR, form="cone", **o).fit(X, Y).certificate_,
}


@pytest.fixture
def solves(monkeypatch):
    """The options of each solve, leaving out the trial that checks them."""
    real, seen = Solver.all_options, []

    def all_options(self, *arguments):
        seen.append(real(self, *arguments))
        return copy.deepcopy(seen[-1])

    monkeypatch.setattr(Solver, "all_options", all_options)
    monkeypatch.setattr("advsvm.solvers.options._check_options", lambda *_: None)
    return seen


def reason_of(call):
    """A solver that keeps nothing of an unfinished solve leaves no decision to return."""
    try:
        with warnings.catch_warnings(action="ignore", category=adv.UncertifiedWarning):
            return call().reason
    except SolveError as error:
        return str(error)


@pytest.mark.parametrize("name", CALLS)
def test_a_limit_is_named_and_the_bounds_still_hold(name):
    truth = CALLS[name](solver_options={"max_iter": 100, "time_limit": 1e6})
    with pytest.warns(adv.UncertifiedWarning, match="CLARABEL stopped at your limit max_iter=2"):
        early = CALLS[name](solver_options={"max_iter": 2})
    assert truth.ok and early.lower <= truth.upper and truth.lower <= early.upper


@pytest.mark.parametrize("name, count", [("worst_case", 1), ("best_case", 1), ("compile", 2)])
def test_a_limit_ends_the_retries(name, count, solves):
    reason_of(lambda: CALLS[name](solver_options={"max_iter": 1}))
    assert len(solves) == count


def test_a_limit_that_is_not_reached_leaves_the_retries(solves):
    rough = {"max_iter": 100, "tol_gap_abs": 0.1, "tol_gap_rel": 0.1, "tol_feas": 0.1}
    problem = cp.abs, adv.MeanSquare(1), 0, None, "cone"
    reason = reason_of(lambda: adv.worst_case(*problem, solver_options=rough).certificate)
    assert "limit" not in reason
    assert len(solves) > 2 and solves[0]["tol_feas"] == 0.1


@pytest.mark.parametrize(
    "solver, options, named",
    [
        ("CLARABEL", {"time_limit": 1e-12}, "time_limit=1e-12"),
        ("SCS", {"max_iters": 2}, "max_iters=2"),
        ("CVXOPT", {"max_iters": 2}, "max_iters=2"),
        ("HIGHS", {"time_limit": 0.0}, "time_limit=0.0"),
        ("SCIPY", {"scipy_options": {"maxiter": 1, "method": "highs-ds"}}, "maxiter=1"),
    ],
)
def test_each_solver_gets_its_options_and_the_dict_is_not_changed(solver, options, named):
    given = copy.deepcopy(options)
    reason = reason_of(lambda: CALLS["worst_case"](solver=solver, solver_options=given))
    assert solver in reason and f"stopped at your limit {named}" in reason and given == options


@pytest.mark.parametrize("solver", ["CLARABEL", "SCS", "CVXOPT", "HIGHS", "OSQP", "SCIPY", "GLPK"])
def test_max_iter_holds_for_every_solver(solver):
    model = adv.RobustSVC(LINEAR, form="cone", solver=solver, max_iter=2)
    reason = reason_of(lambda: model.fit(X, Y).certificate_)
    assert solver in reason and "stopped at your limit max_iter=2" in reason


def test_a_fit_is_not_retried_after_max_iter(solves):
    model = adv.RobustSVC(LINEAR, form="cone", max_iter=2)
    reason_of(lambda: model.fit(X, Y).certificate_)
    assert len(solves) == 1


def test_the_solvers_own_limit_wins_over_max_iter():
    assert CALLS["fit"](max_iter=1, solver_options={"max_iter": 100}).ok


NEEDS_CVXOPTS_ERRORS = pytest.mark.skipif(
    cp.__version__.startswith("1.9."), reason="that CVXPY swallows CVXOPT's errors"
)


@pytest.mark.parametrize(
    "solver, wrong",
    [
        (None, {"max_iters": 5}),
        (None, {"max_iter": -1}),
        (None, {"direct_solve_method": "guess"}),
        (None, {"verbose": "yes"}),
        ("SCS", {"max_iter": 5}),
        ("SCS", {"alpha": 3.0}),
        ("CVXOPT", {"max_iter": 5}),
        pytest.param("CVXOPT", {"feastol": -1}, marks=NEEDS_CVXOPTS_ERRORS),
        ("HIGHS", {"max_iter": 5}),
        ("OSQP", {"max_iters": 5}),
        ("SCIPY", {"maxiter": 5}),
    ],
)
def test_a_wrong_option_is_named_even_if_a_formula_answers(solver, wrong):
    with pytest.raises(adv.SpecError, match=next(iter(wrong))):
        adv.worst_case(cp.abs, adv.MeanSquare(1), 0, solver=solver, solver_options=wrong)


@pytest.mark.parametrize("name", CALLS)
def test_every_call_checks_its_options(name):
    with pytest.raises(adv.SpecError, match=r"take \{'speed': 3\} in"):
        CALLS[name](solver_options={"max_iter": 50, "speed": 3})
    with pytest.raises(adv.SpecError, match="must be a dict"):
        CALLS[name](solver_options="max_iter=50")


def test_formulas_and_dedicated_solvers_ignore_the_options():
    options = {"solver_options": {"max_iter": 1}}
    assert adv.worst_case(cp.abs, adv.MeanSquare(1), 0, **options).certificate.ok
    assert adv.RobustSVC(adv.MeanNorm(0.1), **options).fit(X, Y).certificate_.ok


@pytest.mark.parametrize("solver", ["CLARABEL", "SCS", "HIGHS"])
def test_verbose_shows_the_solvers_log(solver, capfd):
    CALLS["worst_case"](solver=solver, solver_options={"verbose": True})
    assert solver in capfd.readouterr().out.upper()


def test_a_model_that_was_stored_without_the_options_still_works():
    model = adv.RobustSVC(LINEAR, form="cone").fit(X, Y)
    del model.solver_options
    old = pickle.loads(pickle.dumps(model))
    assert "solver_options" not in repr(old) and clone(old).solver_options is None
    assert (old.predict(X) == old.fit(X, Y).predict(X)).all()


def test_cvxopt_certifies_a_covariance():
    loss = adv.MaxAffine([[1, 0], [-1, 2], [0, -3]], [0, 1, 0])
    problem = loss, adv.Covariance(np.eye(2) + 0.3), X[:2, :2]
    truth = adv.worst_case(*problem).value
    result = adv.worst_case(*problem, solver="CVXOPT")
    compiled = adv.compile(*problem, form="cone").solve("CVXOPT")
    assert result.certificate.ok and compiled.ok
    assert [result.value, compiled.upper] == pytest.approx([truth] * 2, rel=2e-6)


@pytest.mark.parametrize("name", ["worst_case", "compile", "fit"])
def test_highs_agrees_with_clarabel(name):
    found, truth = CALLS[name](solver="HIGHS"), CALLS[name]()
    assert found.ok and found.upper == pytest.approx(truth.upper, rel=2e-6)


def test_scs_takes_a_worst_case_with_only_linear_cones():
    cost = adv.sup_expectation(newsvendor(cp.Variable()), adv.Box(0, 20), 10)
    assert cp.Problem(cp.Minimize(cost)).solve("SCS") == pytest.approx(50 / 3, rel=1e-4)
