"""Awkward inputs give the clean result, and bad ones a clear error."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import integers, sampled_from, tuples
from scipy import sparse

import advsvm as adv
from advsvm.fitting import merging

both = pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.RobustLogisticRegression])
tables = arrays(
    float, tuples(integers(1, 30), integers(1, 3)), elements=sampled_from([0, -0.0, 1, 2])
)


@given(tables)
def test_merging_finds_the_distinct_rows_in_one_order(X):
    first, group = merging.distinct_rows([X])
    np.testing.assert_array_equal(X[first][group], X)
    assert len(first) == len(np.unique(X + 0.0, axis=0))
    again, _ = merging.distinct_rows([sparse.csr_array(X[::-1])])
    np.testing.assert_array_equal(X[::-1][again], X[first])


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_a_hash_collision_merges_nothing(monkeypatch, container):
    monkeypatch.setattr(merging, "_hash", lambda table: np.zeros(table.shape[0], np.uint64))
    assert len(merging.distinct_rows([container(np.eye(4))])[0]) == 4


def split_entries(X):
    """CSR in which every entry is stored as two halves."""
    S = sparse.csr_array(X)
    return sparse.csr_array((S.data.repeat(2) / 2, S.indices.repeat(2), 2 * S.indptr), S.shape)


@both
@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        np.float32,
        np.uint8,
        np.asfortranarray,
        np.ndarray.tolist,
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
        split_entries,
    ],
)
def test_containers_and_dtypes(Estimator, convert, iris):
    X, y = np.maximum(np.round(50 * iris[0] + 40), 0), iris[1]
    clean, other = Estimator().fit(X, y), Estimator().fit(convert(X), y)
    np.testing.assert_allclose(
        other.decision_function(convert(X)), clean.decision_function(X), atol=1e-9
    )


@both
@pytest.mark.parametrize("names", [["no", "yes"], [False, True], [-7.0, 3.0]])
def test_labels(Estimator, names, overlap):
    X, y = overlap
    predicted = Estimator().fit(X, pd.Series(np.array(names)[y])).predict(X)
    np.testing.assert_array_equal(predicted, np.array(names)[Estimator().fit(X, y).predict(X)])


@both
def test_constant_duplicate_and_collinear_columns(Estimator, iris):
    X, y = iris
    plain = Estimator().fit(X, y)
    padded = Estimator().fit(np.c_[X, np.full((150, 9), 1e9 + 0.1), np.zeros(150)], y)
    assert padded.sigma_ == pytest.approx(plain.sigma_)
    assert padded.certificate_.upper == pytest.approx(plain.certificate_.upper, abs=2e-6)
    # An orthonormal map into more columns makes them collinear and keeps every length.
    Q = np.linalg.qr(np.random.default_rng(0).normal(size=(7, 4)))[0]
    for wide in (X @ Q.T, np.c_[X, X] / np.sqrt(2)):
        upper = Estimator(plain.adversary_).fit(wide, y).certificate_.upper
        assert upper == pytest.approx(plain.certificate_.upper, abs=2e-6)


@both
def test_more_columns_than_rows_and_a_class_of_one_row(Estimator):
    X, y = np.random.default_rng(0).normal(size=(9, 40)), [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert Estimator().fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("sigma", ["auto", "neighbors"])
@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"kernel": "rbf"}])
def test_weights_equal_repeated_and_dropped_rows(sigma, options, iris):
    X, y = (part[::4] for part in iris)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    clf = adv.RobustSVC(adv.MeanNorm(sigma), **options)
    scores = clf.fit(X, y, weights).decision_function(X)
    clf.fit(X.repeat(weights, axis=0)[::-1], y.repeat(weights)[::-1])
    np.testing.assert_array_equal(clf.decision_function(X), scores)


def test_a_class_without_weight_is_dropped(iris):
    X, y = iris
    clf = adv.RobustSVC().fit(X, y, sample_weight=y != 1)
    assert clf.classes_.tolist() == [0, 2]
    np.testing.assert_array_equal(clf.coef_, adv.RobustSVC().fit(X[y != 1], y[y != 1]).coef_)


@both
def test_class_weight_is_a_sample_weight(Estimator, overlap):
    X, y = overlap
    for class_weight, factors in [({1: 3}, np.array([1, 3])), ("balanced", 30 / np.bincount(y))]:
        by_class = Estimator(class_weight=class_weight).fit(X, y)
        np.testing.assert_allclose(by_class.coef_, Estimator().fit(X, y, factors[y]).coef_, 1e-6)


def test_nothing_of_the_users_changes(overlap):
    X, y = overlap
    S, weights, adversary = split_entries(X), np.arange(60.0), adv.MeanNorm("auto")
    for array in (X, y, weights, S.data, S.indices, S.indptr):
        array.flags.writeable = False
    for data in (X, S):
        adv.RobustSVC(adversary, class_weight="balanced").fit(data, y, weights)
    assert adversary.sigma == "auto"
    assert S.nnz == 2 * X.size


X4, Y4 = np.arange(8.0).reshape(4, 2), np.array([0, 0, 1, 1])


@both
@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"X": np.where(X4 == 3, np.nan, X4)}, "NaN"),
        ({"X": np.where(X4 == 3, np.inf, X4)}, "infinity"),
        ({"X": X4[:0], "y": Y4[:0]}, "0 sample"),
        ({"X": X4[:, :0]}, "0 feature"),
        ({"X": X4[:, 0]}, "2D array"),
        ({"y": Y4[:3]}, "inconsistent numbers of samples"),
        ({"y": Y4 + 0.5}, "continuous"),
        ({"y": np.array(["a", None, "b", "b"])}, "label is missing"),
        ({"y": Y4 * 0}, "only one class"),
        ({"sample_weight": Y4}, "only one class"),
        ({"sample_weight": [1, 1]}, "one entry per row"),
        ({"sample_weight": [1, 1, -1, 1]}, "negative"),
        ({"sample_weight": [1, 1, np.nan, 1]}, "sample_weight contains NaN"),
        ({"row_data": [1, 2]}, "row_data has shape"),
    ],
)
def test_bad_data(Estimator, arguments, message):
    with pytest.raises(ValueError, match=message):
        Estimator().fit(**{"X": X4, "y": Y4, **arguments})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"adversary__sigma": -0.1}, "sigma must be non-negative"),
        ({"adversary": 0.1}, "must be an Adversary"),
        ({"adversary": adv.MeanSquare("auto")}, "only MeanNorm"),
        ({"adversary": adv.Wasserstein("auto")}, "only MeanNorm"),
        (
            {"adversary": adv.Covariance(np.eye(2)) & adv.Box(0, 9), "form": "direct"},
            "dedicated solver",
        ),
        ({"solver": "fastest"}, "Unknown solver"),
        ({"form": "dual"}, "form must be one of"),
        ({"tol": 0}, "tol must be"),
        ({"max_iter": 0.5}, "max_iter must be"),
        ({"fit_intercept": "no"}, "fit_intercept must be"),
        ({"class_weight": "even"}, "class_weight must be"),
        ({"class_weight": {"1": 2}}, "the classes of y are"),
        ({"class_weight": {1: -2}}, ">= 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(adv.SpecError, match=message):
        adv.RobustSVC().set_params(**options).fit(X4, Y4)
