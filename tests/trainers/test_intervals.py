"""Training under intervals, against the linear program written by hand."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trainers.programs import blobs

import advsvm as adv
from advsvm.trainers.families import interval_passes, intervals

D = 4


def optimum(X, y, up, down, budget=None):
    """Each entry goes to the end of its interval wherever that gains more than the price."""
    K = y.max() + 1
    W, c, price = cp.Variable((K, D)), cp.Variable(K), cp.Variable(nonneg=True)
    losses, constraints = cp.Variable(len(X), nonneg=True), [] if budget else [price == 0]
    for label in range(K):
        own = y == label
        for k in set(range(K)) - {label}:
            a = W[k] - W[label]
            moved = up[own] @ cp.pos(a - price) + down[own] @ cp.pos(-a - price)
            constraints.append(losses[own] >= 1 + X[own] @ a + c[k] - c[label] + moved)
    objective = cp.mean(losses) + price * (budget or 0)
    return cp.Problem(cp.Minimize(objective), constraints).solve(cp.HIGHS)


def rows(seed, K, n=40, spread=1.0):
    X, y = blobs(np.random.default_rng(seed), n, D, K, spread)
    return (X - X.min(axis=0)) / np.ptp(X, axis=0), y


def lopsided(z, x, row_data):
    return [z <= x + row_data, z >= x - row_data / 3]


def assert_encloses(model, best):
    assert model.certificate_.ok
    assert model.certificate_.lower - 1e-9 <= best <= model.certificate_.upper + 1e-9


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([2, 4]), st.sampled_from([0.05, 0.5, 1.0]))
def test_intervals_on_any_share_of_the_entries(seed, K, share):
    X, y = rows(seed, K)
    rng = np.random.default_rng(seed)
    up = 0.1 * rng.random(X.shape) * (rng.random(X.shape) < share)
    model = adv.RobustSVC(adv.Adversary(lopsided), form="direct").fit(X, y, row_data=up)
    assert_encloses(model, optimum(X, y, up, up / 3))


@pytest.mark.parametrize("K", [2, 4])
@pytest.mark.parametrize("budget", [0.01, 0.1, 10.0])
@pytest.mark.parametrize("factored", [0, 10**4])
def test_a_pooled_budget_with_and_without_a_factor(K, budget, factored, monkeypatch):
    monkeypatch.setattr(intervals, "ALWAYS_FACTORED", factored)
    monkeypatch.setattr("advsvm.trainers.steps.SMALL_MODEL", factored)
    monkeypatch.setattr("advsvm.trainers.steps.CHEAP", factored)
    X, y = rows(1, K)
    adversary = adv.Wasserstein(budget, 1) & adv.Ball(0.05, np.inf) & adv.Box(0, 1)
    best = optimum(X, y, np.minimum(1 - X, 0.05), np.minimum(X, 0.05), budget)
    assert_encloses(adv.RobustSVC(adversary, form="direct").fit(X, y), best)


def test_rows_that_stay_separable_lose_nothing():
    X, y = rows(3, 3, n=12, spread=6.0)
    reach = np.full(X.shape, 0.02)
    assert optimum(X, y, reach, reach) == pytest.approx(0, abs=1e-9)
    assert_encloses(adv.RobustSVC(adv.Ball(0.02, np.inf), form="direct").fit(X, y), 0.0)


def test_an_empty_column_whose_moves_must_cancel_exactly():
    X, y = rows(4, 4)
    X[:, 0], reach = 0.0, np.full(X.shape, 0.03)
    X[0, 1], X[1:, 1] = 1.0, 0.0
    model = adv.RobustSVC(adv.Ball(0.03, np.inf), form="direct").fit(X, y)
    assert_encloses(model, optimum(X, y, reach, reach))


def test_intervals_that_leave_out_their_rows():
    X, y = rows(5, 3)
    reach = np.full(X.shape, 0.02)
    beside = adv.Adversary(lambda z, x: [z >= x + 0.1, z <= x + 0.14])
    model = adv.RobustSVC(beside, form="direct").fit(X, y)
    assert_encloses(model, optimum(X + 0.12, y, reach, reach))


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_a_trainer_that_misreads_the_intervals_gets_no_certificate(factor, monkeypatch):
    X, y = rows(6, 3)
    true, reach = interval_passes.Room, np.full(X.shape, 0.04)
    monkeypatch.setattr(interval_passes, "Room", lambda up, down: true(factor * up, factor * down))
    with pytest.warns(adv.UncertifiedWarning):
        bounds = adv.RobustSVC(adv.Ball(0.04, np.inf), form="direct").fit(X, y).certificate_
    assert bounds.lower <= optimum(X, y, reach, reach) <= bounds.upper
