"""Bounds from restored points are true, and tight, in every kind of cone."""

import cvxpy as cp
import numpy as np
import pytest
from duality.problem_zoo import ZOO

import advsvm as adv
from advsvm.duality import bounds
from advsvm.duality.optimum import Search
from advsvm.duality.program import program


def bracket(problem):
    search = Search(program(problem))
    optimum = search.optimum(1e-6)
    point = bounds.feasible_point(search, optimum, lenient=True)
    return bounds.lower_bound(search, optimum), bounds.value_at(search, point)


@pytest.mark.parametrize("name", ZOO)
def test_the_bounds_meet_and_never_cross(name):
    lower, upper = bracket(ZOO[name]())
    assert 0 <= upper - lower <= 1e-7 * max(1, abs(upper))


@pytest.mark.parametrize(
    "objective, value",
    [
        (lambda v: cp.norm1(v - [1, 3]) + cp.norm1(v), 4),
        (lambda v: cp.sum_squares(v) - cp.sum(v), -0.5),
        (lambda v: cp.sum(cp.exp(v) - v), 2),
        (lambda v: cp.lambda_max(cp.diag(v)) - cp.sum(v) / 2 + cp.abs(v[0] - 1) + 3, 3),
    ],
)
def test_the_bounds_hold_an_exact_value_with_no_tolerance(objective, value):
    lower, upper = bracket(cp.Problem(cp.Minimize(objective(cp.Variable(2)))))
    assert value - 1e-7 <= lower <= value <= upper <= value + 1e-7


@pytest.mark.parametrize("slope", [1e-5, 1e-8, 1e-10, 1e-12])
def test_check_dual_does_not_take_a_barely_unbounded_problem_for_solved(slope):
    t, s = cp.Variable(), cp.Variable()
    primal = cp.Problem(cp.Minimize(cp.abs(t) - (1 + slope) * t + 1))
    assert not adv.check_dual(primal, cp.Problem(cp.Maximize(s), [s <= 1])).ok


@pytest.mark.parametrize("shift", [1e6, 1e9, 1e12])
def test_check_dual_does_not_take_a_far_infeasible_problem_for_solved(shift):
    v, s = cp.Variable(2), cp.Variable()
    apart = [v[0] - v[1] >= 1, v[0] - v[1] <= 0, v >= 0, v[1] >= shift]
    primal = cp.Problem(cp.Minimize(v[1] / shift), apart)
    assert not adv.check_dual(primal, cp.Problem(cp.Maximize(s), [s <= 1])).ok


def test_a_linear_problem_with_no_strictly_feasible_point_still_passes():
    v, s = cp.Variable(2), cp.Variable()
    primal = cp.Problem(
        cp.Minimize(cp.sum(v)), [v[0] - v[1] >= 1, v[0] - v[1] <= 1, v >= np.ones(2)]
    )
    assert adv.check_dual(primal, cp.Problem(cp.Maximize(s), [s <= 3])).ok
