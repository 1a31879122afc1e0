"""Estimators and audits on pandas and polars tables."""

import datetime
import pickle

import cvxpy as cp
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import advsvm as adv
from advsvm import Adversary, E, SpecError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES, SHUFFLED = ["age", "income", "debt"], ["debt", "age", "income"]
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(30, 3)), [f"row {i}" for i in range(30)], NAMES)
y = pd.Series(X @ [1, 1, -1] + RNG.normal(size=30) > 0)
S = pd.DataFrame(np.diag([0.01, 0.2, 0.05]), NAMES, NAMES)
SCALES = abs(X) + 0.1


def by_name(xbar, x):
    return [
        cp.abs(xbar[["age", "debt"]] - x[["age", "debt"]]) <= 0.1,
        xbar["income"] == x["income"],
    ]


@pytest.mark.parametrize("form", ["auto", "cone"])
@pytest.mark.parametrize(
    ("labelled", "plain", "row_data"),
    [
        (adv.Covariance(S.loc[SHUFFLED, SHUFFLED]), adv.Covariance(S.to_numpy()), None),
        (
            adv.MeanNorm("auto", scale={"debt": 2, "age": 1}),
            adv.MeanNorm("auto", scale=[1, 0, 2]),
            None,
        ),
        (Adversary(by_name), adv.Ball(0.1, p=np.inf, scale=[1, 0, 1]), None),
        (adv.Ball(0.1, np.inf, "row_data"), adv.Ball(0.1, np.inf, "row_data"), SCALES),
    ],
)
def test_fit_and_audit_match_by_label(labelled, plain, row_data, form):
    shuffled = None if row_data is None else row_data[SHUFFLED][::-1]
    data = None if row_data is None else row_data.to_numpy()
    model = adv.RobustSVC(labelled, form=form).fit(X, y, row_data=shuffled)
    clean = adv.RobustSVC(plain, form=form).fit(X.to_numpy(), y.to_numpy(), row_data=data)
    assert model.certificate_.upper == pytest.approx(clean.certificate_.upper, abs=2e-6)
    model = pickle.loads(pickle.dumps(model))
    again = adv.audit(model, model.adversary_, X, y, row_data=shuffled)
    assert again.value == pytest.approx(clean.certificate_.upper, abs=2e-6)


def test_a_scale_by_name_in_a_search_over_a_pipeline():
    scaler = StandardScaler().set_output(transform="pandas")
    pipeline = make_pipeline(scaler, adv.RobustSVC(adv.MeanNorm(0.1)))
    grid = {"robustsvc__adversary__scale": [{"age": 1, "debt": 1, "income": 2}]}
    found = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y).best_estimator_[-1]
    clean = adv.RobustSVC(adv.MeanNorm(0.1, scale=[1, 2, 1])).fit(scaler.fit_transform(X).values, y)
    assert found.coef_ == pytest.approx(clean.coef_)


def test_row_data_by_name_with_a_kernel():
    spec = Adversary(lambda z, x, row_data: [E(z) == x, E(cp.norm(z - x)) <= row_data["noise"]])
    noise = pd.DataFrame({"other": 5.0, "noise": 0.05}, X.index)
    named = adv.RobustSVC(spec, kernel="rbf").fit(X, y, row_data=noise)
    plain = adv.RobustSVC(adv.MeanNorm(0.05), kernel="rbf").fit(X, y)
    assert named.certificate_.upper == pytest.approx(plain.certificate_.upper, abs=2e-6)


@pytest.mark.parametrize("name", ["y", "sample_weight", "sensitive_features"])
@pytest.mark.parametrize("index", [X.index, pd.RangeIndex(30)])
def test_a_shuffled_series_goes_by_position_with_a_warning(name, index):
    given = {"y": y, "sample_weight": SCALES["age"], "sensitive_features": X["debt"] > 0}
    given = {key: column.set_axis(index) for key, column in given.items()}
    model = adv.RobustSVC(adv.MeanNorm(0.1), fairness=adv.Parity(1.0))
    expected = model.fit(X.set_axis(index), **given).coef_
    given[name] = given[name].set_axis(index[::-1])
    with pytest.warns(UserWarning, match=f"The index of {name} is that of the rows in another"):
        assert (model.fit(X.set_axis(index), **given).coef_ == expected).all()


@pytest.mark.parametrize("table", [X, pl.DataFrame(X.to_dict("list"))], ids=["pandas", "polars"])
def test_an_audits_table_holds_the_damaging_examples(table):
    model = LogisticRegression().fit(table, y)
    r = adv.audit(model, adv.Ball(0.3), table, y.to_numpy(), loss="hinge")
    frame = r.to_frame()
    assert list(frame.index) == list(getattr(table, "index", range(30)))
    harmed = model.predict(frame[table.columns]) != y.to_numpy()
    margins = np.where(y, 1, -1) * model.decision_function(table) / np.linalg.norm(model.coef_)
    assert (harmed == (margins < 0.3)).all() and harmed.any()


DAYS = [datetime.date(2020, 1, day) for day in range(1, 31)]
ENTRY_POINTS = {
    "fit": lambda X: adv.RobustSVC().fit(X, y.to_numpy()),
    "logistic": lambda X: adv.RobustLogisticRegression().fit(X, y.to_numpy()),
    "classical": lambda X: adv.ClassicalSVC().fit(X, y.to_numpy()),
    "programs": lambda X: adv.svm_programs(X, np.where(y, 1, -1)),
    "predict": lambda rows: adv.RobustSVC().fit(X, y).predict(rows),
    "classical predict": lambda rows: adv.ClassicalSVC().fit(X, y).predict(rows),
    "audit": lambda rows: adv.audit(LogisticRegression().fit(X, y), adv.Ball(1), rows, y),
    "worst_case": lambda X: adv.worst_case(cp.sum, adv.Ball(1), X),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize(
    ("table", "words"),
    [
        (pl.DataFrame(X.to_dict("list") | {"debt": DAYS}), "column 'debt' of . has the type Date"),
        (X.assign(debt=pd.to_timedelta(range(30), "D")), "column 'debt' of . has the type Dur"),
        (X.assign(debt="high"), "column 'debt' of . does not hold numbers"),
        (X.assign(debt=X["debt"].drop("row 4")), "column 'debt' of . contains NaN.*'row 4'"),
        (np.ma.masked_greater(X.to_numpy(), 1), "masked entries"),
        (dd.from_pandas(X, 2), "is a Dask DataFrame"),
    ],
    ids=["date", "duration", "text", "missing", "masked", "dask"],
)
def test_what_is_not_numbers_is_refused_by_name(entry, table, words):
    with pytest.raises(SpecError, match=words):
        entry(table)


def test_columns_that_the_adversary_may_move_without_limit_are_named():
    def spec(xbar, x):
        return [E(xbar) == x, E(cp.square(xbar["age"] - x["age"])) <= 0.01]

    with pytest.warns(UserWarning, match="without limit.*: 'income', 'debt'.") as caught:
        adv.RobustSVC(Adversary(spec)).fit(X, y)
    assert caught[0].filename == __file__
    frozen = Adversary(spec) & Adversary(lambda z, x: [z[1:] == x[1:]])
    assert adv.RobustSVC(frozen, alpha=1e-3).fit(X, y).coef_.all()


def test_advice_names_the_adversarys_own_parameter():
    with pytest.warns(UserWarning, match="Lower S;"):
        adv.RobustSVC(adv.Covariance(1e4 * np.eye(3)), fit_intercept=False).fit(
            np.r_[X, X], np.r_[y, ~y]
        )


def test_a_default_index_beside_shuffled_rows_is_warned_of(overlap):
    X, y = pd.DataFrame(overlap[0], columns=list("abc")), pd.Series(overlap[1])
    shuffled = X.sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="index of sample_weight"):
        model = adv.RobustSVC().fit(shuffled, y.loc[shuffled.index], sample_weight=y + 1)
    with pytest.warns(UserWarning, match="index of y"):
        adv.audit(model, adv.Ball(0.1), shuffled, y)
    with pytest.raises(adv.SpecError, match="columns that it was fitted on"):
        adv.audit(model, adv.Ball(0.1), X[list("cba")], y)
