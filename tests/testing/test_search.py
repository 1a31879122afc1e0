"""The searches of advsvm.testing pass what is right, and catch what is wrong only in a corner."""

from itertools import cycle

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.linalg import norm

import advsvm as adv
from advsvm import E
from advsvm.testing import arrays, check_duals, check_formula, instances, numbers

BALL = adv.Ball(0.5)


def in_ball(A, b, x):
    return max(A @ x + b + 0.5 * norm(A, axis=1))


def counterexample(check, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    assert all(f"\n  {name} = " in str(caught.value) for name in caught.value.example)
    return caught.value.example


def distinct(rows):
    return len(np.unique(rows, axis=0))


CORNERS = {
    "one dimension": lambda A, b, x: len(x) == 1,
    "one piece": lambda A, b, x: len(b) == 1,
    "a zero slope among others": lambda A, b, x: len(x) > 2 and distinct(A.any(axis=1)) == 2,
    "duplicate pieces": lambda A, b, x: A.all() and distinct(np.c_[A, b]) < len(b),
    "parallel pieces": lambda A, b, x: A.all() and distinct(A) < distinct(np.c_[A, b]),
    "a tie": lambda A, b, x: x.all() and distinct(A[A @ x + b == max(A @ x + b)]) > 1,
    "steep slopes": lambda A, b, x: np.abs(A).max() > 50,
    "fractions": lambda A, b, x: (b % 1).any(),
}


def test_instances_reach_every_corner():
    reached = set()

    @settings(max_examples=300)
    @given(instances())
    def look(case):
        reached.update(name for name, inside in CORNERS.items() if inside(*case))

    look()
    assert reached == set(CORNERS)


@pytest.mark.parametrize("corner", ["one dimension", "duplicate pieces", "a tie"])
def test_a_formula_that_is_wrong_in_one_corner(corner):
    def formula(A, b, x):
        return max(A @ x + b) + np.abs(A).max() + 0.1 * CORNERS[corner](A, b, x)

    example = counterexample(check_formula, formula, adv.Wasserstein(1, p=1))
    assert CORNERS[corner](**example) and example["A"].size <= 4


@pytest.mark.parametrize(
    "formula", [lambda A, b, x: np.nan, lambda A, b, x: np.inf, lambda A, b, x: 0 / float(b[0])]
)
def test_nan_infinity_and_exceptions_are_failures(formula):
    example = counterexample(check_formula, formula, BALL)
    assert example["A"].tolist() == [[0]]


def test_a_spec_with_its_own_dimension():
    widths = np.arange(1.0, 8)
    box = adv.Adversary(lambda xbar, x: [cp.abs(xbar - x) <= widths])
    check_formula(lambda A, b, x: max(A @ x + b + abs(A) @ widths), box, max_examples=10)


def test_an_unbounded_worst_case_needs_an_infinite_formula():
    def formula(A, b, x):
        return np.inf if np.ptp(A) else max(A @ x + b)

    free, cases = adv.Adversary(lambda xbar, x: [E(xbar) == x]), instances(1, 2)
    check_formula(formula, free, cases=cases, max_examples=8)
    finite = counterexample(check_formula, lambda A, b, x: max(A @ x + b), free, cases=cases)
    assert np.ptp(finite["A"])


def test_points_outside_the_support_are_skipped_but_not_all_of_them():
    def chord(A, b, x):  # Edmundson and Madansky
        return (1 - x[0]) * max(b) + x[0] * max(A[:, 0] + b)

    adversary = adv.Adversary(lambda xbar, x: [E(xbar) == x]) & adv.Box(0, 1)
    check_formula(chord, adversary, cases=instances(1), max_examples=20)
    with pytest.raises(adv.SpecError, match="Only 0 of"):
        check_formula(chord, adversary, cases=instances(1, x_range=(2, 3)), max_examples=2)


def test_undecided_cases_are_not_passed_in_silence(monkeypatch):
    def vague(loss, adversary, x, **options):
        wide = adv.Certificate(-1e9, 1e9, 0, False, "Too hard.")
        return (
            type("Result", (), {"certificate": wide}) if next(hard) else exact(loss, adversary, x)
        )

    exact, hard = adv.worst_case, cycle([True, False, False])
    monkeypatch.setattr("advsvm.testing.search.quiet_worst_case", vague)
    with pytest.warns(adv.UncertifiedWarning, match="could not be decided.*Too hard"):
        check_formula(in_ball, BALL, max_examples=10)
    hard = cycle([True])
    with pytest.raises(adv.SolveError, match="could not be decided"):
        check_formula(in_ball, BALL, max_examples=5)


def linear_pair(A, b, c, signed=True):
    x, u = cp.Variable(2), cp.Variable(2)
    dual = cp.Problem(cp.Maximize(b @ u), [A.T @ u <= c] + [u >= 0] * signed)
    return cp.Problem(cp.Minimize(c @ x), [A @ x >= b, x >= 0]), dual


def test_a_dropped_constraint_that_one_instance_hides():
    data = {"A": arrays((2, 2)), "b": arrays(2), "c": arrays(2)}
    check_duals(linear_pair, max_examples=15, **data)
    assert adv.check_dual(*linear_pair(np.eye(2), np.ones(2), np.ones(2), signed=False)).ok
    example = counterexample(check_duals, lambda **d: linear_pair(**d, signed=False), **data)
    assert np.abs(example["b"]).sum() == 1 and not example["A"].any()


def test_two_infeasible_problems_do_not_refute_a_dual():
    def build(c):
        return linear_pair(np.array([[1.0, -1], [-1, 1]]), np.ones(2), np.full(2, c))

    with pytest.raises(adv.SpecError, match="Only 0 of"):
        check_duals(build, c=numbers(-2, -1), max_examples=1)


@pytest.mark.parametrize("low, high", [(0.1, 3), (-7e-9, -1e-9), (1e6, 1e6 + 1), (0, 12345)])
def test_arrays_keep_to_their_range(low, high):
    @given(arrays((2, 3), low, high))
    def inside(drawn):
        assert drawn.shape == (2, 3) and low <= drawn.min() and drawn.max() <= high

    inside()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: check_formula(BALL, in_ball), "and then an Adversary"),
        (lambda: check_formula(in_ball, BALL, tol=0), "tol"),
        (lambda: check_formula(in_ball, adv.MeanNorm("auto")), "Pass a number"),
        (lambda: check_duals(linear_pair, A=np.eye(2)), "strategy for each"),
        (lambda: check_duals(lambda c: None, c=numbers()), "must return two"),
        (lambda: arrays(2, 1, 1), "low < high"),
        (lambda: instances(pieces=0), "positive integer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(adv.SpecError, match=message):
        call()


def in_any_ball(A, b, x, radius):
    return max(A @ x + b + radius * norm(A, axis=1))


def test_a_parameter_of_the_adversary_is_drawn():
    def squared(A, b, x, radius):  # right at the adversary's own radius
        return in_any_ball(A, b, x, radius**2)

    ball, options = adv.Ball(1), {"cases": instances(1, 1), "radius": numbers(0, 3)}
    check_formula(in_any_ball, ball, max_examples=10, **options)
    assert counterexample(check_formula, squared, ball, **options)["radius"] not in (0, 1)
    assert ball.radius == 1


@pytest.mark.parametrize(
    "formula, options, message",
    [
        (in_ball, {"radius": numbers(0, 3)}, r"formula\(A, b, x, radius\)"),
        (in_any_ball, {"sigma": numbers(0, 3)}, r"parameters to draw are \['radius'"),
        (in_any_ball, {"radius": 2}, r"not a strategy.*radius=numbers\(0, 3\)"),
        (in_any_ball, {"radius": numbers(-3, -1)}, "non-negative.*Draw from another range"),
        (in_ball, {"row_data": numbers()}, "cannot be drawn"),
    ],
)
def test_what_cannot_be_drawn(formula, options, message):
    with pytest.raises(adv.SpecError, match=message):
        check_formula(formula, BALL, **options)
