"""Bad input gets an error that names the cause."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import advsvm as adv
from advsvm import Adversary, E

LOSS, X = adv.hinge([1, 2, 3], 1), np.array([1.0, 2, 3])


@pytest.mark.parametrize(
    "constraint, cause",
    [
        (lambda z, x: E(adv.outer(z - x)) << 1, "full symmetric matrix"),
        (lambda z, x: E(adv.outer(z - x)) == 1, "full symmetric matrix"),
        (lambda z, x: E(adv.outer(z - x)) << np.triu(np.ones((3, 3))), "not symmetric"),
        (lambda z, x: z <= np.ones((3, 1)), "broadcast"),
        (lambda z, x: cp.abs(z - np.ones((3, 1))) <= 1, "broadcast"),
        (lambda z, x: z <= np.array([1, np.nan, 1]), "NaN"),
        (lambda z, x: E(cp.abs(z - x)) / (x - 1) <= 1, "division by zero"),
        (lambda z, x: E(cp.sum((z - x) ** 1.5)) <= 1, "silently"),
        (lambda z, x: True, "not a constraint"),
        (lambda z, x: None, "not a constraint"),
        (lambda z, x: E(z), "not a constraint"),
        (lambda z, x: pd.Series(X) <= z, "pandas"),
        (lambda z, x: E(cp.abs(z - E(z))) <= 1, "nested"),
        (lambda z, x: E(z) <= z, "inside and outside"),
        (lambda z, x: E(cp.norm(z - x)) >= 1, "not convex"),
        (lambda z, x: E(cp.sqrt(z)) <= 9, "not convex"),
        (lambda z, x: cp.exp(z) >= 1, "nor a piecewise polynomial"),
        (lambda z, x: adv.P(E(z) >= 1) <= 0.5, "conditions on one point"),
        (lambda z, x: adv.either([z >= 1], [True]), "needs comparisons"),
        (lambda z, x: E(cp.norm(z - x)) <= -1, "cannot be negative"),
        (lambda z, x: E(cp.norm(z - x)) <= cp.Variable(), "variable or parameter"),
        (lambda z, x: E(z, pooled=True) <= x, "one bound for all rows"),
        (lambda z, x: E(np.abs(z)) <= 1, "NumPy"),
    ],
)
def test_a_bad_constraint(constraint, cause):
    adversary = adv.MeanSquare(1) & Adversary(lambda z, x: [constraint(z, x)])
    with pytest.raises(adv.SpecError, match=cause):
        adv.worst_case(LOSS, adversary, X)


def test_an_error_quotes_the_constraint():
    with pytest.raises(ValueError, match=r"^1.0 <= E\(exp\(xbar - x\)\): "):
        adv.worst_case(LOSS, Adversary(lambda z, x: [E(cp.exp(z - x)) >= 1]), X)


def test_a_variance_about_a_mean_that_is_not_known():
    with pytest.raises(adv.SpecError, match="about the known mean"):
        adv.worst_case(LOSS, Adversary(lambda z, x: [E(z**2) - E(z) ** 2 <= 1]), X)


@pytest.mark.parametrize("domain", [lambda z, x: z >= x, lambda z, x: x - z <= 0])
def test_a_cube_is_accepted_where_the_spec_imposes_its_domain(domain):
    adversary = Adversary(lambda z, x: [E(cp.sum((z - x) ** 3)) <= 3, domain(z, x)])
    assert adv.worst_case(cp.sum, adversary, X).value == pytest.approx(9)


def test_an_expectation_outside_a_spec():
    v = cp.Variable()
    with pytest.raises(adv.SpecError, match="sup_expectation"):
        cp.Problem(cp.Minimize(E(v)), [v >= 0]).solve()


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"x": [1, np.nan, 3]}, "NaN"),
        ({"x": [1, np.inf, 3]}, "infinite"),
        ({"x": np.zeros((0, 3))}, "empty"),
        ({"x": [1, 2]}, "3 coordinates"),
        ({"x": np.zeros((2, 2, 3))}, "shape"),
        ({"x": ["a", "b", "c"]}, "real numbers"),
        ({"loss": adv.hinge(X, [1, -1]), "x": np.ones((3, 3))}, "one per row"),
        ({"loss": adv.hinge(cp.Variable(3), 1)}, "no value"),
        ({"loss": lambda z: cp.log_sum_exp(z)}, "no piecewise polynomial"),
        ({"loss": lambda z: z[0] + cp.square(cp.Variable())}, "beside sup_expectation"),
        ({"loss": lambda z: z}, "scalar"),
        ({"adversary": lambda z, x: []}, "Adversary"),
        ({"adversary": adv.MeanNorm("auto")}, "estimator"),
        ({"adversary": Adversary(lambda z, x, row_data: [z <= row_data])}, "row_data"),
        ({"solver": "FASTEST"}, "Unknown solver"),
        ({"form": "smallest"}, "Unknown form"),
        ({"form": "direct", "adversary": adv.Ball(1) & adv.MeanSquare(1)}, "direct"),
        ({"form": "reduced", "adversary": adv.Box(0, 9)}, "does not apply"),
        ({"form": "lmi", "adversary": Adversary(lambda z, x: [E(cp.exp(z)) <= 99])}, "cone"),
        ({"tol": 0}, "positive"),
    ],
)
def test_a_bad_argument(change, cause):
    with pytest.raises(adv.SpecError, match=cause):
        adv.worst_case(**{"loss": LOSS, "adversary": adv.MeanSquare(1), "x": X, **change})


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: adv.MeanNorm(-1), "non-negative"),
        (lambda: adv.MeanNorm(1, p=0.5), "at least 1"),
        (lambda: adv.MeanSquare(np.nan), "NaN"),
        (lambda: adv.Covariance([[1, 2], [2, 1]]), "semidefinite"),
        (lambda: adv.Box(1, 0), "empty"),
        (lambda: adv.hinge(X, 0), "-1 or \\+1"),
        (lambda: adv.multiclass_hinge(np.eye(3), 3), "from 0 to 2"),
        (lambda: adv.MaxAffine(cp.square(cp.Variable((2, 3))), 0), "affine"),
        (lambda: adv.compile(LOSS, adv.MeanNorm(1), X, form="direct"), "no program"),
    ],
)
def test_a_bad_declaration(make, cause):
    with pytest.raises(adv.SpecError, match=cause):
        make()


@pytest.mark.parametrize("form, n, d", [("lmi", 2000, 64), ("cone", 3000, 784)])
def test_a_program_too_large_is_refused_before_it_is_built(form, n, d, monkeypatch):
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 4 * 10**9)
    loss = adv.multiclass_hinge(cp.Variable((10, d)), 0)
    with pytest.raises(adv.SpecError, match='limit is .* "reduced"'):
        adv.compile(loss, adv.MeanSquare(1), np.zeros((n, d)), form=form)
