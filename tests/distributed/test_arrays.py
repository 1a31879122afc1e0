"""Dask arrays against the same data in memory. With no client the chunks run in this process."""

import pickle

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.preprocessing import scale

import advsvm as adv
from advsvm import E
from advsvm.distributed.rows import Bundle, _step
from advsvm.trainers.rows import Chunk

X, y = load_iris(return_X_y=True)
X = scale(X)
CHUNKS = (1, 48, 0, 70, 31)  # iris is sorted, so each lacks a class
chunked = da.from_array(X, (CHUNKS, (3, 1)))


def assert_same_optimum(model, *, X_dask=chunked, labels=y, **options):
    expected = clone(model).fit(X, labels, **options)
    model.fit(X_dask, da.from_array(labels, 40), **options)
    assert model.certificate_.ok
    assert model.certificate_.upper == pytest.approx(expected.certificate_.upper, abs=1e-6)
    assert np.array_equal(model.classes_, expected.classes_)
    assert model.sigma_ == pytest.approx(expected.sigma_)


@pytest.mark.parametrize(
    "adversary, optimum", [(adv.MeanSquare(0.5), 0.5283318), (adv.MeanNorm(0.1), 0.2772127)]
)
def test_known_optima(adversary, optimum):
    certificate = adv.RobustSVC(adversary).fit(chunked, y).certificate_
    assert certificate.ok
    assert certificate.upper == pytest.approx(optimum, abs=2e-6)


@pytest.mark.parametrize(
    "model",
    [
        adv.RobustSVC(),
        adv.RobustSVC(adv.MeanNorm(0.1, p=1), fit_intercept=False),
        adv.RobustSVC(adv.Wasserstein(0.05)),
        adv.RobustSVC(adv.Covariance(np.diag([0.1, 0.2, 0.05, 0.1]))),
        adv.RobustLogisticRegression(adv.MeanNorm(0.05)),
    ],
    ids=repr,
)
def test_every_fast_path(model):
    assert_same_optimum(model)


def test_weights_string_labels_and_a_class_without_weight():
    weights = np.where(y == 0, 0, np.arange(150) % 3)
    names = np.array(["c", "b", "a"])[y]
    assert_same_optimum(adv.RobustSVC(class_weight="balanced"), labels=names, sample_weight=weights)


def test_one_sigma_for_each_row():
    def error_bars(xbar, x, row_data):
        return [E(xbar) == x, E(cp.sum_squares(xbar - x)) <= row_data]

    model = adv.RobustSVC(adv.Adversary(error_bars))
    assert_same_optimum(model, row_data=np.linspace(0.01, 0.5, 150))


def test_sparse_chunks():
    assert_same_optimum(adv.RobustSVC(), X_dask=chunked.rechunk({1: 4}).map_blocks(sp.csr_array))


def test_chunks_of_unknown_size():
    rows, labels = da.from_array(X, (50, 4)), da.from_array(y, 50)
    model = adv.RobustSVC().fit(rows[labels > 0], labels[labels > 0])
    expected = adv.RobustSVC().fit(X[50:], y[50:])
    assert model.certificate_.upper == pytest.approx(expected.certificate_.upper, abs=1e-6)
    assert model.score(rows[labels > 0], labels[labels > 0]) == model.score(X[50:], y[50:])
    with pytest.raises(adv.SpecError, match="compute_chunk_sizes"):
        model.fit(rows[labels > 0], y[50:])


@pytest.mark.parametrize("labels", [y, y == 2])
@pytest.mark.parametrize("method", ["predict", "decision_function", "predict_proba"])
def test_predictions_are_lazy_and_survive_a_refit(method, labels):
    model = adv.RobustLogisticRegression(adv.MeanNorm(0.05)).fit(X, labels)
    lazy, expected = getattr(model, method)(chunked), getattr(model, method)(X)
    model.fit(-X, labels)
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert np.allclose(lazy.compute(), expected)


def test_score_and_a_pickle_that_holds_no_rows():
    model = adv.RobustSVC(adv.MeanNorm(0.1)).fit(chunked, y)
    assert model.score(chunked, y, y + 1) == pytest.approx(model.score(X, y, y + 1))
    assert b"dask" not in pickle.dumps(model).lower()
    with pytest.raises(ValueError, match="features"):
        model.predict(chunked[:, :3])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"adversary": adv.MeanNorm("neighbors")}, "neighbors"),
        ({"adversary": adv.MeanNorm(0.1, 3) & adv.Box(-9, 9)}, "consensus"),
        ({"kernel": "rbf"}, "kernel"),
        ({"form": "cone"}, "form"),
    ],
)
def test_what_needs_all_rows_together_is_refused(options, message):
    with pytest.raises(adv.SpecError, match=message):
        adv.RobustSVC(**options).fit(chunked, y)


@pytest.mark.parametrize(
    "rows, labels, weights, message",
    [
        (chunked[:, 0], y, None, "shape"),
        (chunked[:0], y[:0], None, "no rows"),
        (chunked * np.inf, y, None, "infinity"),
        (chunked * 1j, y, None, "real numbers"),
        (chunked, y[1:], None, "150 rows"),
        (chunked, y + 0.5, None, "class labels"),
        (chunked, y * 0, None, "two classes"),
        (chunked, y, y - 1, "negative"),
        (chunked, y, y * 0, "weight"),
    ],
)
def test_bad_data(rows, labels, weights, message):
    with pytest.raises(adv.SpecError, match=message):
        adv.RobustSVC().fit(rows, labels, weights)


def test_a_round_leaves_the_state_before_it_intact():
    def count(chunk):
        chunk.state["calls"] = chunk.state.get("calls", 0) + 1
        return dict(chunk.state)

    first = _step(count, (), Bundle([Chunk(X, y)], 0))
    assert [_step(count, (), first).sums["calls"] for _ in range(2)] == [2, 2]
