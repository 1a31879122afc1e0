"""What the sweep of all atoms cannot reach: data as arguments, cones, transforms and signs."""

from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
from cvxpy.transforms import indicator
from cvxpy.transforms.partial_optimize import partial_optimize

import advsvm as adv
from advsvm import E

pytestmark = pytest.mark.filterwarnings("ignore:The problem includes expressions")

SLOPE = np.array([1.0, 2.0])
STACK = np.arange(1.0, 9).reshape(2, 2, 2)
ONES = np.ones(2)


def stacked(z):
    return cp.reshape(np.tile(np.eye(2), (4, 1)) @ z, (2, 2, 2), order="C")


def support_function(z):
    u = cp.Variable(2)
    return cp.suppfunc(u, [cp.norm(u) <= 1])(z)


def least_norm_above(z):
    u = cp.Variable(2)
    return partial_optimize(cp.Problem(cp.Minimize(cp.norm(u)), [u >= z]), opt_vars=[u])


def perspective(z):
    s = cp.Variable(nonneg=True)
    return [cp.perspective(cp.sum_squares(z), s) <= 1, s <= 1]


def plain(constraints):
    z = cp.Variable(2)
    problem = cp.Problem(cp.Maximize(SLOPE @ z), [*constraints(z), cp.abs(z) <= 5])
    problem.solve(cp.CLARABEL)
    return problem


def worst(spec, x=(0.5, 0.5), **options):
    limited = adv.Adversary(spec) & adv.Box(-5, 5)
    return adv.worst_case(lambda z: SLOPE @ z, limited, x, **options)


SUPPORTS = {
    "stack times stack": lambda z: [STACK @ stacked(z) <= 20],
    "stack times matrix": lambda z: [stacked(z) @ STACK[0] <= 20],
    "max over two axes": lambda z: [cp.max(cp.multiply(STACK, stacked(z)), axis=(0, 1)) <= 8],
    "stacked >>": lambda z: [cp.stack([np.eye(2) - cp.diag(z), STACK[0] @ STACK[0].T]) >> 0],
    "convolve": lambda z: [cp.convolve(np.array([1.0, -2, 3]), z) <= 2],
    "kron": lambda z: [cp.kron(cp.diag(z), STACK[0]) <= 3],
    "xexp": lambda z: [cp.xexp(cp.abs(z)) <= 2],
    "von_neumann_entr": lambda z: [cp.von_neumann_entr(cp.diag(z)) >= 0.3],
    "matrix_frac": lambda z: [cp.matrix_frac(ONES, cp.diag(2 - z)) <= 2],
    "indicator": lambda z: [indicator([cp.norm(z) <= 1]) <= 0],
    "indicator in a sum": lambda z: [z[1] + indicator([cp.norm(z) <= 1]) <= 0.6],
    "SOC": lambda z: [cp.SOC(1 + z[0] / 2, z)],
    "ExpCone": lambda z: [cp.ExpCone(z[0], cp.Constant(1), 3 - z[1])],
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_a_support_has_the_value_of_a_plain_solve(name):
    value = worst(lambda z, x: SUPPORTS[name](z)).value
    assert value == pytest.approx(plain(SUPPORTS[name]).value, rel=1e-6)


def test_an_empty_slice_says_nothing():
    def spec(z, x):
        return [cp.sum(cp.abs(z[2:])) + cp.norm(cp.hstack([z, z[2:]])) <= 1, z[2:] == x[2:]]

    assert worst(spec).value == pytest.approx(np.linalg.norm(SLOPE))


BY_ROW = {
    "huber": (lambda z, data: cp.sum(cp.huber(z, cp.abs(data))), [0.3, 2.0]),
    "quad_form": (lambda z, data: cp.quad_form(z, cp.psd_wrap(data)), [np.eye(2), np.eye(2) + 1]),
    "convolve": (lambda z, data: cp.max(cp.convolve(data, z)), [[1.0, 2], [3, -1]]),
}


@pytest.mark.parametrize("name", BY_ROW)
@pytest.mark.parametrize("mean", [E, lambda f: f], ids=["moment", "support"])
def test_an_argument_may_differ_by_row(name, mean):
    f, rows = BY_ROW[name]
    r = worst(lambda z, x, row_data: [mean(f(z, row_data)) <= 1], np.zeros((2, 2)), row_data=rows)
    truths = [plain(lambda z, row=row: [f(z, np.array(row)) <= 1]).value for row in rows]
    assert r.values == pytest.approx(truths, rel=1e-6)


@pytest.mark.parametrize(
    "spec, reason",
    [
        (lambda z, x: [E(support_function(z)) <= 1], "no formula"),
        (lambda z, x: [least_norm_above(z) <= 1], "no formula"),
        (lambda z, x: perspective(z), "variable of yours"),
        (lambda z, x: [indicator([z <= 1]) >= 1], "only as a convex term"),
        (lambda z, x: [cp.PowCone3D(z[0], z[1], cp.Constant(1), 0.3)], "geo_mean"),
        (lambda z, x: [cp.matrix_frac(1, cp.diag(z)) <= 1], "Check the shapes"),
    ],
)
def test_a_refusal_gives_its_reason(spec, reason):
    with pytest.raises(adv.SpecError, match=reason):
        worst(spec)


@pytest.mark.parametrize(
    "constraints",
    [
        lambda z: [support_function(z) <= 1],
        perspective,
        SUPPORTS["indicator"],
        SUPPORTS["stacked >>"],
        lambda z: [cp.cvar(STACK.reshape(4, 2) @ z, 0.5) <= 1],
        lambda z: [cp.tr_inv(cp.diag(2 - z)) <= 2],
    ],
)
def test_the_duality_tools_take_a_solved_problem_and_leave_its_values(constraints):
    problem = plain(constraints)
    before = [v.value.copy() for v in problem.variables()]
    assert adv.check_kkt(problem).ok
    assert adv.dual(problem).solve(cp.CLARABEL) == pytest.approx(problem.value, rel=1e-6)
    assert all(np.array_equal(v.value, old) for v, old in zip(problem.variables(), before))


def test_a_matrix_inequality_inside_an_indicator_has_a_dual():
    z = cp.Variable(2)
    problem = cp.Problem(cp.Maximize(SLOPE @ z - indicator([cp.diag(z) << np.eye(2)])))
    assert adv.dual(problem).solve(cp.CLARABEL) == pytest.approx(3, rel=1e-6)


def test_a_point_outside_a_domain_fails_the_kkt_conditions():
    v = cp.Variable(value=-1.0, name="v")
    report = adv.check_kkt(cp.Problem(cp.Minimize(cp.maximum(-cp.log(v), 0))))
    assert not report.ok and "violates `0.0 <= v`" in report.reason


def test_a_cone_that_is_not_known_is_not_dropped(monkeypatch):
    """CVXPY's own count of the rows leaves out the exponential cones here."""
    true = cp.Problem.get_problem_data

    def without_exp(*args, **options):
        data, *rest = true(*args, **options)
        return data | {"dims": SimpleNamespace(**vars(data["dims"]) | {"exp": 0})}, *rest

    monkeypatch.setattr(cp.Problem, "get_problem_data", without_exp)
    with pytest.raises(adv.SpecError, match="no cone that advsvm knows"):
        worst(lambda z, x: [E(cp.log_sum_exp(z)) <= 2])


@pytest.mark.parametrize(
    "negative", [lambda data: data**3, lambda data: data**-1, lambda data: cp.Constant(-1) ** 3]
)
def test_an_odd_power_of_data_may_be_negative(negative):
    def spec(z, x, row_data):
        return [E(negative(row_data) * cp.square(z)) <= -0.3, cp.abs(z) <= 1]

    r = adv.best_case(cp.square, adv.Adversary(spec), 0, row_data=-1)
    assert r.value == pytest.approx(0.3, rel=1e-6)


def test_an_odd_power_of_data_does_not_hide_that_a_function_grows():
    def spec(z, x, row_data):
        return [E(cp.exp(cp.abs(z) + row_data**3)) <= 1]

    assert adv.worst_case(cp.sum, adv.Adversary(spec), 0, row_data=-1).value == pytest.approx(1)


@pytest.mark.parametrize("door", [adv.worst_case, adv.derive])
def test_worst_case_and_derive_agree_on_a_domain_that_was_not_stated(door):
    rooted = adv.Adversary(lambda z, x: [E(z**1.5) <= 8])
    with pytest.raises(adv.SpecError, match="State that bound"):
        door(cp.sum, rooted, 0)
    found = door(cp.sum, rooted & adv.Box(0, np.inf), 0)
    value = found.value if door is adv.worst_case else found.dual.solve(cp.CLARABEL)
    assert value == pytest.approx(4, rel=1e-6)


@pytest.mark.parametrize("attributes", [{}, {"nonneg": True}])
def test_a_variable_may_weigh_a_hinge(attributes):
    """Scarf's bound on ``E pos(z - 1)`` is ``(√2 - 1) / 2``."""
    h = cp.Variable(**attributes)
    risk = adv.sup_expectation(lambda z: h * cp.pos(z - 1), adv.MeanSquare(1), 0)
    proof = adv.solve(cp.Problem(cp.Minimize(risk), [h >= 1]))
    assert proof.upper == pytest.approx((np.sqrt(2) - 1) / 2, rel=1e-6)


def test_a_concave_loss_beside_a_variable_is_told_what_works():
    """By Jensen's inequality, the worst case of a concave loss is its value at the mean."""
    q, noise = cp.Variable(), adv.MeanSquare(1) & adv.Box(0, 9)
    with pytest.raises(adv.SpecError, match="also a CVXPY variable.*cp.minimum of tangents"):
        adv.sup_expectation(lambda z: cp.sqrt(z) - q, noise, 4)
    q.value = 1.0
    assert adv.worst_case(lambda z: cp.sqrt(z) - q, noise, 4).value == pytest.approx(1)
    risk = adv.sup_expectation(lambda z: cp.minimum(0.5 + z / 2, 1 + z / 4) - q, noise, 4)
    assert adv.solve(cp.Problem(cp.Minimize(risk), [q <= 1])).upper == pytest.approx(1, rel=1e-6)


def test_the_best_case_of_a_concave_loss_is_told_what_works():
    """The ends of the box are best, and there the chords are exact."""
    anything = adv.MeanSquare(100) & adv.Box(0, 9)
    with pytest.raises(adv.SpecError, match="the minimum of chords gives a lower bound"):
        adv.best_case(cp.sqrt, anything, 3)
    chords = adv.best_case(lambda z: cp.minimum(z, 0.75 + z / 4), anything, 3)
    assert chords.value == pytest.approx(1, rel=1e-6)


def test_a_small_objective_is_named_when_a_solvers_answer_falls_short():
    """Daily variances are about 1e-4, and so a gap of 1e-8 is a hundred times tol."""
    random = np.random.default_rng(0)
    returns = random.normal(0, 0.01, (90, 30)) + random.normal(0, 0.01, (90, 1))
    w = cp.Variable(30)
    problem = cp.Problem(cp.Minimize(cp.quad_form(w, np.cov(returns.T))), [cp.sum(w) == 1, w >= 0])
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-7, tol_gap_rel=1e-7)
    rough, report = problem.value, adv.check_kkt(problem)
    assert not report.ok and "advsvm.solve(problem)" in report.reason
    assert adv.solve(problem).upper < rough * (1 - 1e-6)
    assert adv.check_kkt(problem).ok
