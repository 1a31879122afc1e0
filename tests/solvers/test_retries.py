"""Each retry earns its place: some input is settled with it, and is not by all the others."""

import math

import cvxpy as cp
import pytest

import advsvm as adv
from advsvm import E
from advsvm.solvers import retries


def spec(constraints):
    return adv.Adversary(lambda z, x: constraints(z))


def scarf(h, variance):
    """``(h + sqrt(variance + h²)) / 2``, without cancellation for a negative ``h``."""
    return variance / (2 * (math.sqrt(variance + h**2) - h))


# For each retry: a loss, an adversary, x, and the value.
CERTIFIED = {
    "no_multipliers": (
        adv.probability(lambda z: [z[0] >= 1]),
        spec(lambda z: [E(cp.log_sum_exp(cp.hstack([z, -z]))) <= 3]),
        [0, 0],
        1,
    ),
    # The fourth moments say nothing, so this is Scarf's bound.
    "drop_idle": (
        lambda z: cp.pos(z[0] + z[1] - 1),
        spec(lambda z: [E(z) == 0, E(z**2) == 1, E(z**4) >= 3, E(z[0] * z[1]) == 0]),
        [0, 0, 0, 0],
        scarf(-1, 2),
    ),
    # One escaping atom takes the variance, and another, much further out, restores the skewness.
    "exchange": (
        lambda z: cp.pos(z - 1) ** 2,
        spec(lambda z: [E(z) == 0, E(z**2) == 1, E(z**3) == 0.5]),
        0,
        1,
    ),
    # Of three signs, two agree. The first moment matrix allows 3/2.
    "raise_order": (
        lambda z: -(z[0] * z[1] + z[1] * z[2] + z[0] * z[2]),
        spec(lambda z: [z**2 == 1]),
        [0, 0, 0],
        1,
    ),
    "take_care": (
        lambda z: cp.pos(z - 1e4),
        adv.MeanSquare(1) & adv.Box(-1e6, 1e6),
        0,
        scarf(-1e4, 1),
    ),
    "back_up": (
        adv.hinge([1, 2], +1),
        adv.Covariance([[2, 1], [1, 3]]),
        [1e8, 0],
        scarf(1 - 1e8, 18),
    ),
    "rescale": (
        lambda z: cp.abs(z[0] + z[1] - 1e6),
        spec(lambda z: [E(cp.square(z[0] + z[1] - 1e6)) <= 1, cp.abs(z[0] - z[1]) <= 1]),
        [0, 0],
        1,
    ),
    "search": (lambda z: cp.pos(z), spec(lambda z: [E(cp.exp(z)) <= 1e6]), 0, math.log(1e6)),
}


def remove(name, patch):
    others = tuple(retry for retry in retries.RETRIES if retry.__name__ != name)
    assert len(others) == len(retries.RETRIES) - 1
    patch.setattr(retries, "RETRIES", others)


@pytest.mark.parametrize("name", [retry.__name__ for retry in retries.RETRIES])
def test_every_retry_has_an_input_that_needs_it(name):
    assert name in {*CERTIFIED, "diagnose"}, "Find such an input, or delete the retry."


@pytest.mark.parametrize("name", CERTIFIED)
def test_an_input_certifies_only_with_its_retry(name, monkeypatch):
    *problem, truth = CERTIFIED[name]
    result = adv.worst_case(*problem)
    assert result.certificate.ok and result.value == pytest.approx(truth, rel=2e-6)
    remove(name, monkeypatch)
    with pytest.warns(adv.UncertifiedWarning):
        adv.worst_case(*problem)


def test_an_order_past_the_limit_leaves_the_bounds_of_the_one_before(monkeypatch):
    *problem, truth = CERTIFIED["raise_order"]
    monkeypatch.setattr("advsvm.reformulate.sizes.MAX_RAISED_ENTRIES", 1000)
    with pytest.warns(adv.UncertifiedWarning):
        proof = adv.worst_case(*problem).certificate
    assert proof.lower <= truth and proof.upper == pytest.approx(3 / 2, rel=1e-5)


def test_only_the_diagnosis_finds_a_spec_empty(monkeypatch):
    problem = lambda z: cp.pos(z), spec(lambda z: [E(z) == 2, z <= 1]), 0
    with pytest.raises(adv.EmptyAdversaryError):
        adv.worst_case(*problem)
    remove("diagnose", monkeypatch)
    with pytest.warns(adv.UncertifiedWarning, match="No distribution was found"):
        adv.worst_case(*problem)


def test_only_the_diagnosis_finds_a_worst_case_unbounded(monkeypatch):
    problem = lambda z: cp.pos(z), spec(lambda z: [E(z) == 0]), 0
    with pytest.warns(adv.UncertifiedWarning, match="The worst case is unbounded"):
        adv.worst_case(*problem)
    remove("diagnose", monkeypatch)
    with pytest.warns(adv.UncertifiedWarning, match="No upper bound could be proved"):
        adv.worst_case(*problem)
