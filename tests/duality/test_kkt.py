"""check_kkt passes true optima, and blames the right condition for everything else."""

import cvxpy as cp
import numpy as np
import pytest
from duality.problem_zoo import UNITS, ZOO, A, b, in_units

import advsvm as adv

CONDITIONS = ("primal", "dual", "complementarity", "stationarity")


def failures(problem):
    report = adv.check_kkt(problem)
    failed = {name for name in CONDITIONS if getattr(report, name) > 1e-6}
    assert report.ok == (not failed) == (report.reason is None)
    return failed


def disc(point, multiplier):
    problem = ZOO["disc"]()
    problem.variables()[0].value = np.array(point, float)
    problem.constraints[0].dual_variables[0].value = multiplier
    return problem


@pytest.mark.parametrize("name", ZOO)
def test_an_optimum_passes_and_a_moved_point_does_not(name):
    problem = ZOO[name]()
    problem.solve(solver="CLARABEL")
    assert failures(problem) == set()
    for variable in problem.variables():
        variable.value = variable.project((0.9 * variable + 0.01).value)
    assert failures(problem)


@pytest.mark.parametrize("name", ["linear_maximum", "second_order", "log_det", "power_cone"])
def test_a_wrong_multiplier_is_caught(name):
    problem = ZOO[name]()
    problem.solve(solver="CLARABEL")
    for part in problem.constraints[1].dual_variables:
        part.value = 1.05 * np.reshape(part.value, part.shape)
    assert "stationarity" in failures(problem)


@pytest.mark.parametrize(
    "name", ["linear", "second_order", "semidefinite", "exponential_cone", "long_power_cone"]
)
def test_a_multiplier_outside_its_cone_is_caught(name):
    problem = ZOO[name]()
    problem.solve(solver="CLARABEL")
    part = problem.constraints[0].dual_variables[0]
    part.value = (
        np.reshape(part.value, part.shape) * (1.1 if name == "exponential_cone" else 0.9) - 0.01
    )
    assert "dual" in failures(problem)


@pytest.mark.parametrize(
    "point, multiplier, failed",
    [
        ([0.6, 0.8], 5, set()),
        ([0.8, 0.6], 5, {"stationarity"}),
        ([0.6, 0.8], 5.1, {"stationarity"}),
        ([0.3, 0.4], 10, {"complementarity"}),
        ([1.2, 1.6], 2.5, {"primal", "complementarity"}),
        ([-0.6, -0.8], -5, {"dual", "stationarity"}),
    ],
)
def test_the_lectures_example_by_hand(point, multiplier, failed):
    assert failures(disc(point, multiplier)) == failed


def test_the_gap_is_to_the_dual_function():
    report = adv.check_kkt(disc([0.3, 0.4], 10))
    assert report.gap == pytest.approx((10 + 25 / 10) - 5)
    assert report.complementarity == pytest.approx(10 * 0.75 / 10)
    assert "NOT ok" in repr(report) and "&lt;=" in report._repr_html_()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_soft_thresholding_sits_on_kinks(unit):
    target, x = unit * np.array([3.0, 0.5, -1.0, 0.0, -2.0]), cp.Variable(5)
    lasso = cp.Problem(cp.Minimize(cp.sum_squares(x - target) / 2 + unit * cp.norm1(x)))
    x.value = unit * np.array([2.0, 0, 0, 0, -1])
    assert failures(lasso) == set()
    for wrong in ([2.0, 1e-4, 0, 0, -1], [2.0, 0, 0, 0, 0], np.zeros(5)):
        x.value = unit * np.array(wrong)
        assert failures(lasso) == {"stationarity"}


def test_an_attribute_contributes_its_normal_cone():
    x = cp.Variable(2, nonneg=True, value=np.array([0.0, 1.0]))
    assert failures(cp.Problem(cp.Minimize(cp.sum_squares(x - [-1, 1])))) == set()
    assert failures(cp.Problem(cp.Minimize(cp.sum_squares(x - [1, 1])))) == {"stationarity"}


def test_a_point_outside_an_atoms_domain():
    x = cp.Variable(value=-1.0)
    slack = cp.inv_pos(x) <= 5  # CVXPY evaluates this as -1 <= 5
    slack.dual_variables[0].value = 0
    assert "primal" in failures(cp.Problem(cp.Minimize(0), [slack]))
    assert "primal" in failures(cp.Problem(cp.Minimize(x - cp.log(x))))


def test_a_point_a_hair_outside_an_atoms_domain():
    x = cp.Variable(2, value=np.array([-1e-10, 4 / 9]))
    assert failures(cp.Problem(cp.Minimize(cp.sum(x**1.5) + x[0] - x[1]))) == set()
    assert failures(cp.Problem(cp.Minimize(cp.sum(x**1.5) - x[0] - x[1]))) == {"stationarity"}


@pytest.mark.parametrize("unit, size, shift", UNITS)
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_in_any_units_ok_means_optimal(unit, size, shift):
    for plain, scaled in zip(in_units(1, 1, 0), in_units(unit, size, shift)):
        plain.solve(solver="CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
        x = scaled.variables()[0]
        x.value = unit * plain.variables()[0].value + shift
        for known, constraint in zip(plain.constraints, scaled.constraints):
            power = 1 if constraint.expr.is_affine() else 2
            constraint.dual_variables[0].value = (
                np.reshape(known.dual_value, known.shape) * size / unit**power
            )
        assert failures(scaled) == set()
        x.value = x.value + 0.01 * unit
        assert failures(scaled)


def test_a_solvers_false_optimal():
    tiny = next(in_units(1, 1e-9, 0))
    tiny.solve(solver="CLARABEL")
    assert tiny.status == "optimal"
    assert tiny.value > 0.9e-9 * next(in_units(1, 1, 0)).solve(solver="CLARABEL")
    assert failures(tiny)
    rough = ZOO["log_det"]()
    rough.solve(solver="SCS", eps=1e-2)
    assert rough.status == "optimal" and failures(rough)


def test_slopes_too_gentle_to_see_nearby():
    x = cp.Variable(2, value=np.zeros(2))
    narrow = np.array([[1, 1], [1, 1 + 1e-5]])
    for objective in (
        cp.abs(x[0]) + 1e-9 * x[1],
        cp.abs(x[0]) + cp.abs(1e-9 * x[1] - 1),
        cp.norm(narrow @ x - [1, -1]),
        1e9 + cp.sum_squares(x - 0.1),
    ):
        assert failures(cp.Problem(cp.Minimize(objective))) == {"stationarity"}


def test_missing_values():
    x = cp.Variable(4, name="x")
    problem = cp.Problem(cp.Minimize(cp.norm(A @ x - b)), [x >= 0])
    with pytest.raises(adv.SpecError, match="no point to check"):
        adv.check_kkt(problem)
    x.value = np.zeros(4)
    with pytest.raises(adv.SpecError, match="no finite multiplier"):
        adv.check_kkt(problem)


def at(problem, *point):
    """The problem at a point, with multipliers of zero."""
    problem.variables()[0].value = np.array(point, float)
    for constraint in problem.constraints:
        constraint.dual_variables[0].value = np.zeros(constraint.shape)
    return problem


@pytest.mark.parametrize("shift", [0, 1e6, 1e9, 1e12])
@pytest.mark.parametrize("signs", [False, True])
@pytest.mark.parametrize("step", [0, 0.5, 1])
def test_no_point_of_an_infeasible_problem_passes_however_far_out(shift, signs, step):
    v = cp.Variable(2)
    constraints = [v[0] - v[1] >= 1, v[0] - v[1] <= 0] + [v >= 0] * signs
    assert "primal" in failures(at(cp.Problem(cp.Minimize(0), constraints), shift + step, shift))


@pytest.mark.parametrize("shift", [0, 1e6, 1e9])
@pytest.mark.parametrize(
    "constraint",
    [
        lambda u: u[0] - u[1] >= 1,
        lambda u: u[0] - u[1] == 1,
        lambda u: u[0] >= 1,
        lambda u: cp.norm(u - 2) <= 1,
        lambda u: cp.exp(1 - u[0]) <= 1,
        lambda u: cp.diag(u) >> np.eye(2),
    ],
)
def test_a_far_origin_excuses_no_violation(shift, constraint):
    v = cp.Variable(2)
    u = v - shift
    alone = cp.Problem(cp.Minimize(0), [constraint(u)])
    assert "primal" in failures(at(alone, shift, shift))
    # Bounds at the origin hide the data's centre, but the violation still pays.
    paying = cp.Problem(cp.Minimize(cp.norm1(u)), [constraint(u), v >= 0])
    assert "primal" in failures(at(paying, shift, shift))


def test_rounding_far_from_the_origin_is_no_violation():
    v = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(0), [v[0] - v[1] == 0.1])
    assert failures(at(problem, 1e12 + 0.1, 1e12)) == set()
