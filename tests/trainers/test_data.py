"""Awkward data: sparse, wide, raw, shifted, collinear, separable, and too noisy to learn from."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_breast_cancer, load_digits
from trainers.programs import Instance, assert_certified, assert_optimal, assert_same, blobs

from advsvm.certify.families.checker import Checker
from advsvm.errors import SpecError
from advsvm.spec.family import Family
from advsvm.trainers import train

CASES = [("norm", "hinge"), ("norm", "log"), ("wasserstein", "hinge"), ("square", "hinge")]


@pytest.fixture(params=[(*case, K) for case in CASES for K in (2, 4)], ids=str)
def instance(request):
    kind, loss, K = request.param
    return Instance(*blobs(np.random.default_rng(K), 40, 5, K, 1.0), Family(kind, 0.05), loss=loss)


def test_sparse_rows(instance):
    X = instance.X * (np.abs(instance.X) > 0.8)
    X[:, 0] += 100  # a column that must be shifted
    assert_same(instance._replace(X=sp.csr_array(X)).fit(), instance._replace(X=X).fit())


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_more_features_than_rows(instance, fit_intercept, monkeypatch):
    X = sp.random_array((20, 60), density=0.1, random_state=0).toarray()
    X[:, :2], X[-1], X[-2] = instance.X[:20, :2] + [0, 30], 0.0, X[0]
    wide = instance._replace(X=X, y=instance.y[:20], fit_intercept=fit_intercept)
    monkeypatch.setattr(train, "MAX_FACTORED", 0)  # so that sparse rows take the span too
    assert_optimal(wide, wide.fit(), wide._replace(X=sp.csr_array(X)).fit())


@pytest.mark.parametrize("family", [Family("norm", 0.01), Family("square", 0.01)])
def test_sparse_rows_are_never_made_dense(family):
    rng, n, d = np.random.default_rng(0), 600, 200_000
    words = (d ** rng.random(10 * n)).astype(int)
    X = sp.csr_array((np.ones(10 * n), (np.arange(10 * n) // 10, words)), shape=(n, d))
    instance = Instance(X, rng.integers(3, size=n), family)
    instance.fit(max_iter=2)  # compiles
    tracemalloc.start()
    fit = instance.fit(tol=1e-4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_certified(fit, 1e-4)
    assert peak < 8 * n * d / 20


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_and_shifts_do_not_matter(instance, unit):
    sigma = instance.family.sigma * unit ** (2 if instance.family.kind == "square" else 1)
    X = (instance.X + 1e6) * unit
    moved = instance._replace(X=X, family=replace(instance.family, sigma=sigma)).fit()
    plain = instance.fit()
    assert_same(moved, plain)
    predictions = (instance.X @ plain.W.T + plain.intercept).argmax(axis=1)
    assert np.array_equal((X @ moved.W.T + moved.intercept).argmax(axis=1), predictions)


def test_constant_and_collinear_columns(instance):
    X, ones = instance.X, np.ones(len(instance.y))
    padded = instance._replace(X=np.column_stack([X, X[:, 0], X.sum(axis=1), 0.1 * ones, 0 * ones]))
    assert_optimal(padded, padded.fit())


@pytest.mark.parametrize("kind", ["norm", "square"])
def test_raw_features(kind):
    X, y = load_breast_cancer(return_X_y=True)
    raw = Instance(X[::4], y[::4], Family(kind, 0.01))
    assert_optimal(raw, raw.fit())


def test_weights_are_repeats(instance):
    counts = np.append(np.ones(4, int), np.arange(36) % 3)
    X, y = (np.repeat(array, counts, axis=0) for array in instance[:2])
    assert_same(instance._replace(weights=1e-9 * counts).fit(), instance._replace(X=X, y=y).fit())


def test_no_adversary(instance):
    X = np.random.default_rng(0).normal(size=(40, 2)) + instance.y[:, None] / 2
    overlapping = instance._replace(X=X, family=replace(instance.family, sigma=0.0))
    assert_optimal(overlapping, overlapping.fit())
    separable = overlapping._replace(X=instance.y[:, None] + 0.0).fit()
    assert separable.lower == 0 and separable.upper <= 1e-6


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_zero_optimum_is_exactly_zero(instance, fit_intercept):
    y = np.where(np.arange(40) < 15, instance.y, 0)  # a majority, which the intercepts must favour
    family = replace(instance.family, sigma=1e3)
    if family.kind == "square" and not fit_intercept:  # which is smooth at zero
        family = Family("norm", 1e3, np.inf)
    drowned = instance._replace(y=y, family=family, fit_intercept=fit_intercept)
    fit = drowned.fit()
    assert not fit.W.any()
    assert_optimal(drowned, fit)


@pytest.mark.parametrize(
    "family",
    [
        Family("norm", 1e-4),
        Family("norm", 1e-2, 1),
        Family("norm", 1e-4, np.inf),
        Family("square", 1e-4),
    ],
    ids=str,
)
def test_a_weak_adversary_on_separable_classes(family):
    X, y = load_digits(n_class=6, return_X_y=True)
    weak = Instance(X[:40, 16:40] / 16, y[:40], family, fit_intercept=False)
    assert_optimal(weak, weak.fit(max_iter=250))


def test_wide_rows_are_checked_only_when_the_reply_will_do(monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(300) % 5
    words = (rng.zipf(1.2, (300, 20)) + 50 * y[:, None] * (rng.random((300, 20)) < 0.1)) % 4000
    X = sp.csr_array((np.full(6000, 0.2), (np.arange(300).repeat(20), words.ravel())), (300, 4000))
    checks, raise_lower = [], Checker.raise_lower

    def counted(checker, reply):
        checks.append(reply)
        return raise_lower(checker, reply)

    monkeypatch.setattr(Checker, "raise_lower", counted)
    assert_certified(Instance(X, y, Family("square", 1e-4)).fit())
    assert len(checks) == 1


def test_rounding_in_the_span_is_not_learnt():
    X = np.tile(np.random.default_rng(0).normal(size=(2, 30)), (2, 1))
    fit = Instance(X, np.array([0, 0, 1, 1]), Family("norm", 0.0), np.arange(1.0, 5)).fit()
    assert_certified(fit)
    assert fit.upper == pytest.approx(0.6)  # each point has both labels, and the lighter costs 2


@pytest.mark.parametrize("loss, cause", [("log", "first-moment"), ("huber", "'huber'")])
def test_a_loss_with_no_trainer_is_refused(loss, cause):
    with pytest.raises(SpecError, match=cause):
        Instance(np.eye(2), np.arange(2), Family("square", 1.0), loss=loss).fit()
