"""Fair fits, judged on the rates of ``predict`` and against brute force."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import scale

import advsvm as adv
from advsvm.fitting.fair.search import FairSearch


def biased(n=400, groups=2, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=n)
    level = group / (groups - 1)
    y = (rng.random(n) < 0.3 + 0.4 * level).astype(int)
    return rng.normal(size=(n, 2)) + np.c_[2 * y + level, 2 * level + y / 2], y, group


def gap(criterion, predicted, y, group, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    strata = [y == 0, y == 1] if isinstance(criterion, adv.Separation) else [y == y]
    cells = [[rows & (group == g) for g in np.unique(group)] for rows in strata]
    rates = [[np.average(predicted[c], weights=weights[c]) for c in row] for row in cells]
    return np.ptp(rates, axis=1).max()


@pytest.mark.parametrize("criterion", [adv.Parity(0.05), adv.Separation(0.08)])
@pytest.mark.parametrize(
    "clf, groups",
    [
        (adv.RobustSVC(), 2),
        (adv.RobustSVC(), 3),
        (adv.RobustSVC(adv.MeanSquare(0.1), class_weight="balanced"), 2),
        (adv.RobustSVC(adv.MeanNorm(0.05, p=1)), 2),
        (adv.RobustSVC(adv.Wasserstein(0.02, p=np.inf)), 2),
        (adv.RobustSVC(adv.Covariance([[0.1, 0.03], [0.03, 0.05]])), 2),
        (adv.RobustSVC(kernel="poly", degree=2, coef0=1), 2),
        (adv.RobustLogisticRegression(), 2),
    ],
)
def test_the_bound_holds_for_predict(clf, groups, criterion):
    X, y, group = biased(groups=groups)
    weights = np.arange(400) % 3
    free = clone(clf).fit(X, y, weights)
    fair = clone(clf).set_params(fairness=criterion).fit(X, y, weights, sensitive_features=group)
    assert gap(criterion, free.predict(X), y, group, weights) > 2 * criterion.max_gap
    assert fair.fairness_gap_ == pytest.approx(gap(criterion, fair.predict(X), y, group, weights))
    assert fair.fairness_gap_ <= criterion.max_gap
    assert fair.score(X, y) > 0.65
    assert fair.certificate_.lower <= free.certificate_.upper < fair.certificate_.upper
    assert not fair.certificate_.ok
    assert "local search" in fair.certificate_.reason
    assert "without fairness" in fair.certificate_.covers


@pytest.mark.parametrize(
    "adversary",
    [
        adv.MeanNorm(0.1, p=1),
        adv.MeanSquare(0.1),
        adv.Wasserstein(0.05),
        adv.Covariance([[0.1, 0.03], [0.03, 0.05]]),
    ],
)
def test_upper_is_the_worst_case_of_the_fitted_model(adversary):
    X, y, group = biased(100)
    clf = adv.RobustSVC(adversary, fairness=adv.Parity(strength=0.5))
    clf.fit(X, y, sensitive_features=group)
    expected = adv.audit(clf, adversary, X, y).value + 0.5 * clf.fairness_gap_
    assert clf.certificate_.upper == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("criterion", [adv.Parity(0.1), adv.Parity(strength=0.5)])
def test_the_search_matches_brute_force(criterion):
    X, y, group = biased(150)
    best = np.inf
    for angle in np.linspace(0, 2 * np.pi, 240):
        along = X @ [np.cos(angle), np.sin(angle)]
        scores = along - np.linspace(along.min(), along.max(), 60)[:, None]
        gaps = abs((scores[:, group == 0] > 0).mean(1) - (scores[:, group == 1] > 0).mean(1))
        charge = 0.5 * gaps if criterion.max_gap is None else np.where(gaps <= 0.1, 0, np.inf)
        for length in np.linspace(0.2, 2.4, 12):
            hinge = np.maximum(0, 1 - length * (2 * y - 1) * scores).mean(axis=1)
            best = min(best, np.min(hinge + 0.025 * length + charge))
    clf = adv.RobustSVC(adv.MeanNorm(0.05), fairness=criterion).fit(X, y, sensitive_features=group)
    assert clf.certificate_.lower <= best
    assert clf.certificate_.upper <= best + 0.01


@pytest.mark.parametrize("criterion", [adv.Parity(0.9), adv.Separation(strength=0)])
def test_fairness_that_costs_nothing_is_certified(criterion):
    X, y, group = biased()
    fair = adv.RobustSVC(fairness=criterion).fit(X, y, sensitive_features=group)
    assert fair.certificate_.ok
    optimum = adv.RobustSVC().fit(X, y).certificate_.upper
    assert fair.certificate_.upper == pytest.approx(optimum, abs=1e-6)


def test_more_strength_gives_a_smaller_gap():
    X, y, group = biased()
    clf = adv.RobustSVC(fairness=adv.Parity(strength=0))
    gaps = [
        clf.set_params(fairness__strength=s).fit(X, y, sensitive_features=group).fairness_gap_
        for s in (0.01, 0.5, 5)
    ]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 0.01


def test_names_order_origin_and_container_do_not_matter():
    X, y, group = biased(groups=4)
    clf = adv.RobustSVC(fairness=adv.Parity(0.1))
    expected = clf.fit(X, y, sensitive_features=group).predict(X)
    table = pd.DataFrame({"age": np.where(group // 2, "young", "old"), "member": group % 2 == 1})
    np.testing.assert_array_equal(
        clf.fit(X[::-1], y[::-1], sensitive_features=table[::-1]).predict(X), expected
    )
    for moved in (X + 1e6, sparse.csr_array(X)):
        clf.fit(moved, y, sensitive_features=group)
        np.testing.assert_array_equal(clf.predict(moved), expected)


def test_standardised_one_hot_columns():
    X, y, group = biased()
    bins = np.searchsorted(np.quantile(X[:, 0], np.arange(1, 12) / 12), X[:, 0])
    X = scale(np.c_[np.eye(12)[bins], X[:, 1]])
    clf = adv.RobustSVC(adv.MeanNorm(0.05), fairness=adv.Parity(0.1))
    clf.fit(X, y, sensitive_features=group)
    hinge = np.maximum(0, 1 - (2 * y - 1) * clf.decision_function(X)).mean()
    assert clf.certificate_.upper == pytest.approx(hinge + 0.025 * np.linalg.norm(clf.coef_))
    assert 0 < gap(clf.fairness, clf.predict(X), y, group) <= 0.1


def test_without_an_intercept():
    X, y, group = biased()
    clf = adv.RobustSVC(fit_intercept=False, fairness=adv.Parity(0.1))
    clf.fit(X - X.mean(axis=0), y, sensitive_features=group)
    assert clf.intercept_ == 0
    assert 0 < clf.fairness_gap_ <= 0.1


def test_a_bound_that_only_a_constant_meets_is_reported():
    X, y, _ = biased(101)  # the sizes of two groups then have no common factor
    clf = adv.RobustSVC(fairness=adv.Parity(0))
    with pytest.warns(UserWarning, match="no better model than W = 0"):
        clf.fit(X, y, sensitive_features=np.arange(101) % 2)
    assert clf.fairness_gap_ == 0
    assert not clf.certificate_.ok


def test_a_missed_bound_is_reported(monkeypatch):
    def run(self, w, intercept, report):
        self.value, self.w, self.intercept = 0.0, w, intercept
        return 1

    monkeypatch.setattr(FairSearch, "run", run)
    X, y, group = biased()
    with pytest.warns(UserWarning, match="bound was not met"):
        clf = adv.RobustSVC(fairness=adv.Parity(0.05)).fit(X, y, sensitive_features=group)
    assert not clf.certificate_.ok


@pytest.mark.parametrize("criterion", [adv.Parity(0.1), adv.Separation(0.1)])
@pytest.mark.parametrize(
    "group, message",
    [
        (None, "sensitive_features=group"),
        ([0, 1, 0, 1, 0], "5 rows"),
        (["a"] * 6, "single group"),
        ([0, 1, 0, 1, 0, np.nan], "missing group in row 5"),
        (["a", None, "a", "b", "a", "b"], "missing group in row 1"),
        (pd.array([0, 1, 0, 1, pd.NA, 1]), "missing group in row 4"),
        (["c", "b", "a", "b", "a", "b"], "'c' has no row with the positive label"),
    ],
)
def test_bad_groups(criterion, group, message):
    X, y = np.arange(6.0)[:, None], [0, 0, 0, 1, 1, 1]
    with pytest.raises(adv.SpecError, match=message):
        adv.RobustSVC(fairness=criterion).fit(X, y, sensitive_features=group)


def test_bad_criteria(iris):
    X, y, group = biased(50)
    for arguments in ({}, {"max_gap": 0.1, "strength": 1}, {"max_gap": 5}, {"strength": -1}):
        with pytest.raises(adv.SpecError, match="max_gap|strength"):
            adv.Parity(**arguments)
    with pytest.raises(adv.SpecError, match="binary"):
        adv.RobustSVC(fairness=adv.Parity(0.1)).fit(*iris, sensitive_features=np.arange(150) % 2)
    with pytest.raises(adv.SpecError, match="dedicated solver"):
        adv.RobustSVC(adv.Ball(0.1), fairness=adv.Parity(0.1)).fit(X, y, sensitive_features=group)
