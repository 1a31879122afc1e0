"""An audit sees through affine steps, whatever they are called, and refuses the others."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, SparsePCA, TruncatedSVD
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)

import advsvm as adv
from advsvm.audits import probing

pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
X = rng.uniform(1, 5, (40, 4))
y = X @ [1, -1, 0.5, 0] + rng.normal(size=40) > 1.5
NAMES = list("abcd")
RADIUS = 0.3


def piped(*steps):
    return make_pipeline(*steps, RidgeClassifier())


def assert_sees_through(model, X, wrap=np.asarray, units=1.0, rtol=1e-9):
    """In a ball, a margin falls by the radius times the length of the model's own gradient."""

    def score(rows):
        return model.decision_function(wrap(rows))

    slopes = score(X[:1] + units * np.eye(X.shape[1])) - score(X)[0]
    expected = np.maximum(1 - (2 * y - 1) * score(X) + RADIUS * np.linalg.norm(slopes), 0)
    ball = adv.Ball(RADIUS, scale=units * np.ones(X.shape[1]))
    result = adv.audit(model, ball, wrap(X), y, tol=max(rtol, 1e-6))
    np.testing.assert_allclose(result.values, expected, atol=rtol * expected.max())
    return result


class Differences(TransformerMixin, BaseEstimator):
    """It writes into its input, and counts its calls."""

    def fit(self, X, y=None):
        self.calls_ = 0
        return self

    def transform(self, X):
        self.calls_ += 1
        X += 7
        return np.diff(X, axis=1)


@pytest.mark.parametrize(
    "model",
    [
        piped(PCA(2)),
        piped(StandardScaler(), PCA(3, whiten=True)),
        piped(TruncatedSVD(2)),
        piped(SparsePCA(2, max_iter=1)),
        make_pipeline(StandardScaler(), RFE(RidgeClassifier(), n_features_to_select=2)),
        piped(SelectKBest(k=2), MinMaxScaler()),
        piped(make_column_transformer((PCA(1), [3, 0]), ("drop", [2]), remainder="passthrough")),
        piped(make_union(PCA(1), MaxAbsScaler())),
        piped(FunctionTransformer(lambda X: X[:, ::-1].cumsum(axis=1) - 3)),
        piped(PolynomialFeatures(2), FunctionTransformer(lambda X: X[:, :5])),  # drops the squares
        piped(SimpleImputer(add_indicator=True)),  # no finite row has a gap
        make_pipeline(make_pipeline(MinMaxScaler(), None, PCA(3)), piped(StandardScaler())),
        piped(FrozenEstimator(make_pipeline(StandardScaler(), PCA(2)).fit(X))),
        FrozenEstimator(OneVsRestClassifier(piped(PCA(2))).fit(X, y)),
        GridSearchCV(piped(PCA()), {"pca__n_components": [2, 3]}, cv=2),
    ],
)
def test_affine_steps(model):
    assert assert_sees_through(model.fit(X, y), X).certificate.covers is None


def test_neither_the_model_nor_the_rows_change():
    model, rows = piped(Differences()).fit(X.copy(), y), X.copy()
    before = pickle.dumps(model)
    adv.audit(model, adv.Ball(RADIUS), rows, y)
    assert pickle.dumps(model) == before and np.array_equal(rows, X)
    assert_sees_through(model, X, np.array)


@pytest.mark.parametrize(
    "wrap, output",
    [
        (lambda rows: pd.DataFrame(rows, columns=NAMES), "default"),
        (lambda rows: pd.DataFrame(rows, columns=NAMES), "pandas"),
        (lambda rows: pl.DataFrame(rows, schema=NAMES, orient="row"), "polars"),
    ],
)
def test_columns_by_name(wrap, output):
    columns = make_column_transformer((StandardScaler(), ["d", "a"]), (PCA(1), ["b", "c"]))
    model = piped(columns, PCA(2)).set_output(transform=output)
    assert_sees_through(model.fit(wrap(X), y), X, wrap)


def test_a_table_with_numbered_columns():
    model = piped(FunctionTransformer(lambda table: table[[2, 0]] * 2)).fit(pd.DataFrame(X), y)
    assert_sees_through(model, X, pd.DataFrame)


@pytest.mark.parametrize("wrap", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_rows(wrap):
    shift = FunctionTransformer(lambda X: X.toarray()[:, :1] - 2, accept_sparse=True)
    model = piped(MaxAbsScaler(), make_union(TruncatedSVD(2), SelectKBest(k=2), shift))
    assert_sees_through(model.fit(wrap(X), y), X, wrap)


def test_axes_are_probed_in_batches(monkeypatch):
    monkeypatch.setattr(probing, "ENTRIES_AT_ONCE", 8)
    assert_sees_through(piped(PCA(3)).fit(X, y), X)


@pytest.mark.parametrize("offset, rtol", [(0, 1e-9), (1e8, 1e-6)])
def test_columns_in_any_units_and_far_from_zero(offset, rtol):
    units = np.array([1e-12, 1, 1e6, 1e15])
    rows = (X + offset) * units
    model = piped(make_union(make_pipeline(StandardScaler(), PCA(3, whiten=True)))).fit(rows, y)
    assert_sees_through(model, rows, units=units, rtol=rtol)


def single(X):
    return X.astype(np.float32)


@pytest.mark.parametrize("function", [single, lambda X: single(X) * np.full(4, np.pi)])
def test_float32_is_rounding_and_the_certificate_says_so(function):
    model = piped(FunctionTransformer(function), PCA(3)).fit(X, y)
    assert "rounding" in assert_sees_through(model, X, rtol=1e-5).certificate.covers


def test_float32_far_from_zero_is_a_staircase():
    model = piped(FunctionTransformer(single), StandardScaler()).fit(X + 1e6, y)
    with pytest.raises(adv.SpecError, match="float32 far from zero"):
        adv.audit(model, adv.Ball(RADIUS), X + 1e6, y)


@pytest.mark.parametrize(
    "step, reason",
    [
        (MinMaxScaler(clip=True), "is not affine beyond the data"),
        (np.abs, "is not affine beyond the data"),
        (lambda X: np.maximum(X, 0), "is not affine beyond the data"),
        (lambda X: X.clip(-1e12, 1e12), "is not affine beyond the data"),
        (lambda X: X + np.eye(4)[3] * np.maximum(X - 100, 0) * 1e-6, "is not affine beyond"),
        (lambda X: X.round(6), "is not affine"),
        (lambda X: X + 1e-9 * X**2, "is not affine"),
        (Binarizer(threshold=3), r"is not affine\."),
        (Normalizer(), r"is not affine\."),
        (PolynomialFeatures(2, interaction_only=True), r"is not affine\."),
        (SimpleImputer(missing_values=-999, add_indicator=True), "is not affine"),
        (SimpleImputer(missing_values=0), "is not affine"),
        (make_column_transformer((FunctionTransformer(np.abs), [0]), (PCA(2), [1, 2])), "is not"),
        (lambda X: X - X.mean(axis=0), "gives a row other values when it comes in another batch"),
        (np.log, "gives NaN or infinity"),
        (OneHotEncoder(), "gives no numbers .*unknown categories"),
    ],
)
def test_other_steps_are_refused_by_name(step, reason):
    step = FunctionTransformer(step) if callable(step) else step
    inner = Pipeline([("odd", step), ("scale", MaxAbsScaler())])
    model = Pipeline([("prepare", inner), ("classify", RidgeClassifier())]).fit(X, y)
    with pytest.raises(adv.SpecError, match=rf"step 'prepare__odd' \(\w+\) {reason}"):
        adv.audit(model, adv.Ball(RADIUS), X, y)
    remedy = adv.audit(model[-1], adv.Ball(RADIUS), model[:-1].transform(X), y)
    assert remedy.certificate.ok


def test_rounding_is_seen_on_whole_numbers_far_from_zero():
    rows = (10 * X).round() + 1e9
    model = piped(FunctionTransformer(lambda X: (X - 1e9).round())).fit(rows, y)
    with pytest.raises(adv.SpecError, match="is not affine"):
        adv.audit(model, adv.Ball(RADIUS), rows, y)


def test_a_code_in_any_row_of_the_data_is_seen():
    rows = X.copy()
    rows[1, 0] = 77
    model = piped(FunctionTransformer(lambda X: np.where(X == 77, 0, X))).fit(rows, y)
    with pytest.raises(adv.SpecError, match="on every row of X"):
        adv.audit(model, adv.Ball(RADIUS), rows, y)


def test_affine_scores_with_another_threshold_are_refused():
    model = FixedThresholdClassifier(piped(PCA(2)), threshold=0.01).fit(X, y)
    with pytest.raises(adv.SpecError, match="does not predict the class of highest score"):
        adv.audit(model, adv.Ball(RADIUS), X, y)


def test_a_step_whose_width_depends_on_the_rows():
    model = piped(FunctionTransformer(lambda X: X[:, X.max(axis=0) < 10])).fit(X, y)
    with pytest.raises(adv.SpecError, match="number of columns that depends on the rows"):
        adv.audit(model, adv.Ball(RADIUS), X, y)
