"""The judge of the random search is itself right, and sharp enough to see an error of 1e-6."""

from dataclasses import replace

import numpy as np
import pytest
from random_search import oracle, polynomials
from random_search.draws import KINDS
from random_search.judge import outcome, violation
from random_search.moments import Moment
from random_search.problem import Problem
from random_search.supports import Ball, Box
from random_specs import case

import advsvm as adv


def problem(A, b, moments, mean="fixed", support=None, probability=False, nominal=None):
    A, b = np.array(A, float), np.array(b, float)
    stay = np.zeros((1, A.shape[1])), np.ones(1)
    return Problem(A, b, probability, mean, moments, support or Box(), stay, nominal)


def at_most(name, budget):
    return [Moment(name, "<=", np.atleast_1d(np.array(budget, float)))]


GAP = 2.0**-30
KNOWN = {
    "Scarf": (problem([[-1], [0]], [1, 0], at_most("square", 3)), 1.5),
    "Cantelli": (problem([[1]], [-2], at_most("square", 1), probability=True), 0.2),
    "a matrix bound": (problem([[3, 4], [-3, -4]], [0, 0], at_most("outer", np.eye(2))), 5),
    "a huge box": (problem([[-1], [0]], [-1, 0], [], support=Box(-1.5, 1e12)), 0.5),
    "just inside a ball": (
        problem([[0, 1], [0, -1]], [0, 0], [], support=Ball(1 + GAP), nominal=np.eye(2)[0]),
        np.sqrt(2 * GAP + GAP**2),
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_oracle_comes_close_to_a_known_value_and_never_passes_it(name):
    known, value = KNOWN[name]
    assert 0 <= value - oracle.lower_bound(known, 0.0) <= 1e-6


def test_a_nearly_feasible_distribution_earns_no_more_than_the_value():
    scarf, value = KNOWN["Scarf"]
    u, weights = np.array([[-1.0], [3.0]]) * (1 + 1e-7) - 1e-8, np.array([0.75, 0.25])
    assert weights @ scarf.loss(u) > value
    assert violation(scarf, u, weights, 0.0) > 1e-8
    assert value - 1e-6 <= oracle.earned(scarf, u, weights, 0.0) <= value


@pytest.mark.parametrize("kind", KINDS)
def test_each_draw_holds_a_distribution_that_meets_its_spec(kind):
    for seed in range(50):
        drawn = Problem.draw(seed, kind)
        assert violation(drawn, *drawn.reference, 1.0) < 1e-14
        assert np.isfinite(oracle.earned(drawn, *drawn.reference, 1.0))


@pytest.mark.parametrize(
    "slope, mean, support, unbounded",
    [(-1, "free", Box(), True), (1, "free", Box(), False), (-1, "near", Box(), False)]
    + [(-1, "free", Box(-1e12), False)],
)
def test_a_one_sided_moment_leaves_one_way_open(slope, mean, support, unbounded):
    assert problem([[slope]], [0], at_most("pos", 1), mean, support).is_unbounded() == unbounded


@pytest.mark.parametrize(
    "field, change, fault",
    [("upper", -1e-6, "below a value"), ("lower", 1e-6, "less than lower")]
    + [("lower", -1e-4, "the gap is")],
)
def test_a_planted_error_is_seen(monkeypatch, field, change, fault):
    honest = adv.worst_case

    def planted(*arguments):
        result = honest(*arguments, tol=1e-7)
        bound = getattr(result.certificate, field) + change
        return replace(result, certificate=replace(result.certificate, **{field: bound}))

    assert not outcome(0)["wrong"]
    monkeypatch.setattr(adv, "worst_case", planted)
    assert fault in " ".join(outcome(0)["faults"])


HARD_SEEDS = {
    "atoms on a bound that is no floating-point number, under a fourth moment": 6481,
    "the same under two equations": 6619,
    "a fourth moment about zero whose budget is nearly spent": 6992,
    "an idle floor on the variance in a huge box": 1366,
}


@pytest.mark.parametrize("seed", HARD_SEEDS.values(), ids=HARD_SEEDS)
def test_hard_seeds_certify(seed):
    kind, _, units = case(seed)
    found = outcome(seed, units, kind, lp=False)
    assert found["ok"] and not found["faults"]


@pytest.mark.parametrize("seed", [1, 2, 4, 7, 9, 11, 26, 31, 32, 85, 117, 322])
def test_random_polynomials_certify_and_agree_with_the_grid(seed):
    found = polynomials.outcome(seed, polynomials.draw_units(seed) if seed % 2 else None)
    assert found["ok"] and not found["faults"]


def test_the_judge_of_polynomials_sees_a_planted_error(monkeypatch):
    honest = adv.worst_case

    def planted(*arguments):
        result = honest(*arguments)
        low = replace(result.certificate, lower=-np.inf, upper=result.value - 1e-4, ok=False)
        return replace(result, certificate=low)

    monkeypatch.setattr(adv, "worst_case", planted)
    assert "the grid earns" in polynomials.outcome(6)["faults"][0]
