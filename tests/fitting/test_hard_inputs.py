"""Inputs whose rounding invites a false certificate, and their neighbours that must certify."""

import warnings
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine, make_moons
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

import advsvm as adv
from advsvm.fitting import compiled

PRESETS = [
    adv.MeanNorm(0.01),
    adv.MeanSquare(0.01),
    adv.Wasserstein(0.01),
    adv.Covariance(np.eye(2) / 100),
]
QUADRATIC = {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1}
INCOMES, YEARS = (2e4, 3.5e4, 5e4, 8e4, 1e5), (1990, 2000, 2010, 2015, 2020)
fractions = np.vectorize(Fraction, otypes=[object])


def separable():
    y = np.arange(20) % 2
    return np.random.default_rng(0).normal(size=(20, 2)) * 0.3 + np.outer(4 * y - 2, [1, 0]), y


def grid(levels):
    """Rows that the quadratic ``8 (f - 1/2)² - 1`` separates with margin 1."""
    X = np.array([(level, f) for level in levels for f in (0, 0.5, 1)])
    return X, X[:, 1] != 0.5


def exact_hinge_and_norm(clf, X, y, gamma, coef0):
    """Each row's hinge and the weights' squared norm under a quadratic kernel, as fractions."""
    X, support = fractions(np.asarray(X, float)), fractions(clf.support_vectors_)
    coef, gamma = fractions(clf.dual_coef_[0]), Fraction(gamma)
    scores = (gamma * X @ support.T + coef0) ** 2 @ coef + Fraction(clf.intercept_[0])
    hinges = [max(1 - (score if label else -score), 0) for score, label in zip(scores, y)]
    return hinges, coef @ (gamma * support @ support.T + coef0) ** 2 @ coef


@pytest.mark.parametrize("adversary", PRESETS, ids=lambda a: type(a).__name__)
def test_a_rightly_placed_outlier(adversary):
    X, y = separable()
    plain = adv.RobustSVC(adversary).fit(X, y)
    X[1, 0] = 999999999
    clf = adv.RobustSVC(adversary).fit(X, y)
    assert clf.certificate_.ok and clf.form_ == "direct"
    assert clf.certificate_.lower <= plain.certificate_.upper < 0.01
    assert clf.score(X, y) == 1


@pytest.mark.parametrize("adversary", PRESETS, ids=lambda a: type(a).__name__)
def test_huge_separable_data(adversary):
    X, y = separable()
    assert adv.RobustSVC(adversary).fit(X * 1e100, y).certificate_.upper < 1e-6
    with pytest.warns(adv.UncertifiedWarning, match="overflow.*Scale the features"):
        bounds = adv.RobustSVC(adversary).fit(X * 1e160, y).certificate_
    assert (bounds.lower, bounds.upper) == (0, np.inf)


@pytest.mark.parametrize("outlier", [1e6, 999999999])
def test_a_rightly_placed_outlier_in_a_compiled_program(outlier):
    X, y = separable()
    adversary = adv.MeanSquare(0.01) & adv.Box(-9, np.inf)
    plain = adv.RobustSVC(adversary).fit(X, y)
    X[1, 0] = outlier
    ceiling = adv.audit(plain, adversary, X, y).value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        clf = adv.RobustSVC(adversary).fit(X, y)
    bounds = clf.certificate_
    assert bounds.lower <= ceiling < 0.005 and bounds.upper < 0.005
    assert bounds.upper >= adv.audit(clf, adversary, X, y).certificate.lower
    assert bounds.ok or (outlier > 1e6 and "clip outliers" in bounds.reason)


@pytest.mark.parametrize(
    "adversary", [adv.MeanSquare(0.01) & adv.Box(-9, np.inf), adv.Ball(0.01)], ids=["box", "ball"]
)
def test_huge_separable_data_in_a_compiled_program(adversary):
    X, y = separable()
    X = (X + 3) * 1e160
    clf = adv.RobustSVC(adversary).fit(X, y)
    assert clf.certificate_.ok and clf.score(X, y) == 1
    assert clf.certificate_.lower == 0 and clf.certificate_.upper < 1e-6


@pytest.mark.parametrize(
    "noise",
    [adv.MeanSquare(0.1), adv.Ball(0.15, np.inf), adv.Ball(0.5, 1)],
    ids=["square", "cube", "diamond"],
)
def test_rows_on_the_edge_of_a_box_certify(noise):
    X, y = load_iris(return_X_y=True)
    X, y = scale(X[::2]), y[::2]
    adversary = noise & adv.Box(X.min(axis=0), X.max(axis=0))
    assert adv.RobustSVC(adversary).fit(X, y).certificate_.ok


def test_indicator_columns_certify_under_a_fixed_mean():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=80)
    X = np.c_[rng.normal(size=(80, 2)) + y[:, None], np.eye(3)[rng.integers(3, size=80)]]
    assert adv.RobustSVC(adv.MeanNorm(0.1) & adv.Ball(0.3, np.inf)).fit(X, y).certificate_.ok


@pytest.mark.parametrize("levels", [INCOMES, YEARS])
@pytest.mark.parametrize("form", ["auto", "cone"])
def test_a_kernel_matrix_that_rounds_a_feature_away(levels, form):
    X, y = grid(levels)
    with pytest.warns(adv.UncertifiedWarning, match="Rounding in the kernel matrix"):
        clf = adv.RobustSVC(adv.MeanNorm(0.01), form=form, **QUADRATIC).fit(X, y)
    assert clf.certificate_.lower <= 0.01 * np.sqrt(96) / 2
    hinges, squared_norm = exact_hinge_and_norm(clf, X, y, 1, 1)
    room = Fraction(clf.certificate_.upper) - sum(hinges) / len(y)
    assert room >= 0 and (2 * room / Fraction(0.01)) ** 2 >= squared_norm


@pytest.mark.parametrize(
    "X, y, gamma, coef0, ceiling",
    [
        (*grid(INCOMES), 1, 1, 48),
        (*grid(YEARS), 1, 1, 48),
        ([[1, 80000], [2, 80000]], [0, 1], 0.5, 0, Fraction(8, 2 * 80000**2 + 9)),
    ],
)
def test_the_classical_svm_on_such_kernels(X, y, gamma, coef0, ceiling):
    with pytest.warns(adv.UncertifiedWarning, match="standardised features"):
        clf = adv.ClassicalSVC(kernel="poly", degree=2, gamma=gamma, coef0=coef0).fit(X, y)
    hinges, squared_norm = exact_hinge_and_norm(clf, X, y, gamma, coef0)
    assert clf.certificate_.lower <= ceiling
    assert clf.certificate_.upper >= sum(hinges) + squared_norm / 2


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_hard_margin_certifies(kernel):
    assert adv.ClassicalSVC(1e10, kernel).fit(*separable()).certificate_.ok


@pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.ClassicalSVC])
@pytest.mark.parametrize("gamma", ["scale", 1e-3, 1e3])
def test_rbf_on_raw_features_certifies(Estimator, gamma):
    assert Estimator(kernel="rbf", gamma=gamma).fit(*load_wine(return_X_y=True)).certificate_.ok


def test_a_matrix_in_single_precision_certifies():
    X, y = make_moons(400, noise=0.25, random_state=0)
    K = rbf_kernel(X).astype(np.float32)
    assert adv.RobustSVC(kernel="precomputed").fit(K, y).certificate_.ok


def test_a_compiled_program_with_a_kernel_of_low_rank(iris, monkeypatch):
    X, y = (part[::5] for part in iris)
    clf = adv.RobustSVC(adv.Ball(0.5), form="cone", **QUADRATIC)
    proved = clf.fit(X[:, :2], y).certificate_
    assert proved.ok
    monkeypatch.setattr(compiled, "_KERNEL_VARIABLES", 0)
    with pytest.warns(adv.UncertifiedWarning, match="explicit features"):
        assert clf.fit(X[:, :2], y).certificate_.upper == pytest.approx(proved.upper, abs=2e-6)


@pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.RobustLogisticRegression])
@pytest.mark.parametrize("sigma", [0, 1e-11, 1e-8])
def test_an_adversary_too_weak_to_absorb_an_imbalance(overlap, Estimator, sigma):
    assert Estimator(adv.MeanNorm(sigma), max_iter=100).fit(*overlap).certificate_.ok


def test_columns_with_no_noise(overlap):
    clf = adv.RobustSVC(adv.Covariance(np.diag([0.1, 0, 0])), form="direct")
    assert clf.fit(*overlap).certificate_.ok


@pytest.mark.parametrize("adversary", [adv.MeanNorm(0.05), adv.MeanSquare(0.05)], ids=["1", "2"])
def test_a_distant_origin(overlap, adversary):
    X, y = overlap
    assert adv.RobustSVC(adversary, form="direct").fit(X + 1e9, y).certificate_.ok


def few_digits(classes):
    """Wide rows in [0, 1]. Some pixels are never lit, and some in one row alone."""
    X, y = load_digits(return_X_y=True)
    rows = np.flatnonzero(y < classes)[:20]
    return X[rows] / 16, y[rows]


@pytest.mark.parametrize("adversary", [adv.MeanSquare(0.5), adv.Wasserstein(0.5, p=1)], ids=repr)
def test_wide_rows_that_touch_their_box(adversary):
    X, y = few_digits(3)
    fits = [
        adv.RobustSVC(adversary & adv.Box(low, low + 1)).fit(rows, y).certificate_
        for rows, low in [(X, 0), (-X, -1), (X + 1, 1)]
    ]
    assert all(fit.ok and fit.lower > 0.05 for fit in fits)
    assert [fit.upper for fit in fits] == pytest.approx(3 * [fits[0].upper], abs=2e-6)


def relative_noise():
    return adv.Adversary(lambda z, x: [adv.E(cp.abs(z - x)) <= x / 2])


def test_wide_rows_with_a_budget_for_each_entry():
    """A vanishing mass takes the whole budget along the hinge's slope."""
    X, y = few_digits(2)
    w, b = cp.Variable(64), cp.Variable()
    worst = cp.pos(1 - cp.multiply(2 * y - 1, X @ w + b)) + X @ cp.abs(w) / 2
    truth = cp.Problem(cp.Minimize(cp.mean(worst))).solve(solver=cp.CLARABEL)
    certificate = adv.RobustSVC(relative_noise()).fit(X, y).certificate_
    assert certificate.ok and certificate.upper == pytest.approx(truth, abs=2e-6)
    assert adv.RobustSVC(relative_noise()).fit(*few_digits(3)).certificate_.ok
