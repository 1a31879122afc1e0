"""Seeded properties: against closed forms, a grid LP, and the same problem in other units."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from random_specs import Problem, draw_units, outcome
from scipy.optimize import minimize

import advsvm as adv

seeds, numbers = st.integers(0, 10**6), st.integers(-8, 8).map(lambda k: k / 4)


@st.composite
def losses(draw):
    L, d = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    return [draw(arrays(float, shape, elements=numbers)) for shape in ((L, d), L, d)]


def on_simplex(s, A, sigma):
    """max p·s + sqrt(sigma V(p)) over the simplex."""
    D = ((A[:, None] - A) ** 2).sum(axis=2)

    def value(p):
        return p @ s + np.sqrt(max(sigma * p @ D @ p / 2, 1e-18))

    total = {"type": "eq", "fun": lambda p: p.sum() - 1}
    start, options = np.full(len(s), 1 / len(s)), {"ftol": 1e-14, "maxiter": 500}
    bounds = [(0, 1)] * len(s)
    return -minimize(
        lambda p: -value(p), start, bounds=bounds, constraints=total, options=options
    ).fun


@given(losses(), st.sampled_from([0.1, 1, 4]), st.sampled_from(["cone", "lmi", "reduced"]))
def test_second_moment_primal_is_dual_is_closed_form(data, sigma, form):
    A, b, x = data
    programs = adv.compile(adv.MaxAffine(A, b), adv.MeanSquare(sigma), x, form=form)
    assert programs.solve().ok
    values = programs.primal.value, programs.dual.value
    assert values == pytest.approx([on_simplex(A @ x + b, A, sigma)] * 2, abs=2e-6)


@given(losses(), st.sampled_from([0, 0.1, 4]), st.sampled_from(["cone", "lmi", "reduced"]))
def test_first_moment_primal_is_dual_is_closed_form(data, sigma, form):
    A, b, x = data
    radius = np.ptp(A, axis=0).max() / 2  # of the smallest ball in the dual norm, a cube
    programs = adv.compile(adv.MaxAffine(A, b), adv.MeanNorm(sigma, p=1), x, form=form)
    assert programs.solve().ok
    values = programs.primal.value, programs.dual.value
    assert values == pytest.approx([max(A @ x + b) + sigma * radius] * 2, abs=1e-6)


@given(losses(), st.sampled_from([1, 1.5, 2, np.inf, "square"]), seeds)
def test_the_witness_meets_the_equality_and_no_distribution_beats_the_bound(data, p, seed):
    A, b, x = data
    moment = cp.sum_squares if p == "square" else lambda v: cp.norm(v, p)
    adversary = adv.Adversary(lambda z, x: [adv.E(z) == x, adv.E(moment(z - x)) == 0.5])
    result, loss = adv.worst_case(adv.MaxAffine(A, b), adversary, x), adv.MaxAffine(A, b)
    witness = result.distribution
    assert witness.weights.sum() == pytest.approx(1) and witness.weights.min() > 0
    assert witness.weights @ witness.points == pytest.approx(x, abs=1e-7)
    assert witness.expect(lambda z: moment(z - x)) == pytest.approx(0.5, rel=1e-6)
    assert witness.expect(loss) == pytest.approx(result.value, abs=1e-5)
    moves = np.random.default_rng(seed).normal(size=(4, len(x)))
    moves -= moves.mean(axis=0)
    moves *= (0.5 / np.mean([moment(m).value for m in moves])) ** (0.5 if p == "square" else 1)
    assert loss(x + moves).mean() <= result.value + 1e-12


@settings(max_examples=25)
@given(seeds)
def test_random_specs_agree_with_a_grid_lp(seed):
    found = outcome(seed)
    assert not found["wrong"]
    if found["exact"] and np.isfinite(found["value"]):
        assert found["ok"] and found["value"] == pytest.approx(found["grid"], abs=5e-3)


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@settings(max_examples=40)
@given(seeds)
def test_units_do_not_matter(seed):
    problem = Problem.draw(seed)
    assume(adv.compile(*problem.posed()).exact)
    plain, units = adv.worst_case(*problem.posed()), draw_units(seed, problem.A.shape[1])
    assume(plain.certificate.ok)
    scaled = adv.worst_case(*problem.posed(**units))
    size = 1 if problem.probability else units["size"]
    assert scaled.certificate.ok
    assert scaled.value / size == pytest.approx(plain.value, rel=2e-6, abs=2e-6)


FAST = {
    "square": adv.MeanSquare(0.4),
    "norm": adv.MeanNorm(0.4),
    "3-norm": adv.MeanNorm(0.4, 3),
    "ball": adv.Ball(0.4),
    "Wasserstein": adv.Wasserstein(0.4),
    "three at once": adv.MeanNorm(0.4) & adv.MeanSquare(0.3) & adv.Ball(1),
    "covariance": adv.Covariance(np.ones((5, 5)) + np.diag([1, 2, 3, 4, 5])),
    "per row": adv.Adversary(
        lambda z, x, row_data: [adv.E(z) == x, adv.E((z - x) @ (z - x)) <= row_data]
    ),
    "one-sided": adv.MeanNorm(0.4, 1) & adv.MeanNorm(0.3),
}


@pytest.mark.parametrize("name", FAST)
@settings(max_examples=4)
@given(seeds, st.integers(2, 4), st.booleans())
def test_every_shortcut_agrees_with_the_cone_form(name, seed, L, hinge):
    rng = np.random.default_rng(seed)
    X, sigma = rng.normal(size=(3, 5)), rng.uniform(0.1, 1, 3)
    loss = adv.MaxAffine(rng.normal(size=(3, L, 5)), rng.normal(size=(3, L)))
    if hinge:
        loss = adv.multiclass_hinge(rng.normal(size=(L, 5)), rng.integers(L, size=3), intercept=1)
    fast, cone = (adv.worst_case(loss, FAST[name], X, sigma, form) for form in ("auto", "cone"))
    assert fast.value == pytest.approx(cone.value, abs=1e-6)
    programs = adv.compile(loss, FAST[name], X, sigma)
    assert programs.solve().ok and programs.dual.value == pytest.approx(cone.value, abs=1e-6)
    if name != "Wasserstein":
        assert fast.values == pytest.approx(cone.values, rel=1e-6, abs=1e-6)
    if name in ("square", "per row", "covariance"):
        assert fast.multipliers[0] == pytest.approx(cone.multipliers[0], abs=1e-3)
