"""Kernels against explicit features and against the dual in the Gram matrix."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_circles
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score

import advsvm as adv


@pytest.fixture
def circles():
    return make_circles(60, noise=0.15, factor=0.4, random_state=0)


@pytest.mark.parametrize(
    "adversary",
    [
        adv.MeanNorm(0.1),
        adv.MeanSquare(0.05),
        adv.Wasserstein(0.05),
        adv.Ball(0.1),
        adv.Adversary(lambda z, x: [adv.E(z) == x, adv.E(cp.norm(z - x) ** 3) <= 0.01]),
    ],
)
def test_a_polynomial_kernel_equals_its_features(circles, adversary):
    def features(X):
        return np.c_[X**2, np.sqrt(2) * X.prod(axis=1), np.sqrt(2) * X]

    X, y = circles
    kernel = adv.RobustSVC(adversary, kernel="poly", degree=2, gamma=1, coef0=1).fit(X, y)
    linear = adv.RobustSVC(adversary).fit(features(X), y)
    assert kernel.certificate_.upper == pytest.approx(linear.certificate_.upper, abs=2e-6)
    new = np.random.default_rng(0).normal(size=(20, 2))
    np.testing.assert_allclose(
        kernel.decision_function(new), linear.decision_function(features(new)), 0.02, 0.02
    )


def test_rbf_reaches_the_optimum_and_reports_its_own_objective(iris):
    X, y = (part[::4] for part in iris)
    K, Y = rbf_kernel(X, gamma=1 / (4 * X.var())), np.eye(3)[y]
    values, vectors = np.linalg.eigh(K)
    W, c = cp.Variable((len(y), 3)), cp.Variable((1, 3))
    S = (vectors * np.sqrt(values)) @ W + np.ones((len(y), 1)) @ c
    hinge = cp.max(S + 1 - Y, axis=1) - cp.sum(cp.multiply(S, Y), axis=1)
    problem = cp.Problem(cp.Minimize(cp.mean(hinge) + 0.05 * cp.max(cp.norm(W, axis=0))))
    clf = adv.RobustSVC(adv.MeanNorm(0.05), kernel="rbf").fit(X, y)
    assert clf.certificate_.upper == pytest.approx(problem.solve(cp.CLARABEL), abs=2e-6)

    scores, A = clf.decision_function(X), clf.dual_coef_
    lengths = np.sqrt(np.diag(A @ K[np.ix_(clf.support_, clf.support_)] @ A.T))
    loss = np.mean((scores + 1 - Y).max(axis=1) - scores[Y == 1])
    assert loss + 0.05 * lengths.max() == pytest.approx(clf.certificate_.upper, abs=2e-6)


def test_every_way_to_give_a_kernel_agrees(circles):
    X, y = circles
    X, y = np.r_[X, X[:5]], np.r_[y, y[:5]]
    weights, new = np.arange(65) % 4, np.random.default_rng(0).normal(size=(20, 2))
    expected = adv.RobustSVC(kernel="rbf", gamma=0.5).fit(X, y, weights).decision_function(new)
    for options, train, test in [
        ({"kernel": rbf_kernel}, X, new),
        ({"kernel": "precomputed"}, rbf_kernel(X), rbf_kernel(new, X)),
        ({"kernel": "rbf", "gamma": "auto"}, sparse.csr_array(X), sparse.csr_array(new)),
    ]:
        scores = adv.RobustSVC(**options).fit(train, y, weights).decision_function(test)
        np.testing.assert_allclose(scores, expected, atol=0.01)


def test_a_precomputed_kernel_is_split_along_both_axes(circles):
    X, y = circles
    assert cross_val_score(adv.RobustSVC(kernel="precomputed"), rbf_kernel(X), y, cv=2).min() > 0.8


@pytest.mark.parametrize(
    "adversary",
    [
        adv.MeanNorm("auto", p=1),
        adv.Ball(0.1, p=np.inf),
        adv.Covariance(np.diag([1, 2])),
        adv.MeanSquare(0.1) & adv.Box(-2, 2),
    ],
)
def test_adversaries_that_need_coordinates_are_refused(circles, adversary):
    with pytest.raises(adv.SpecError, match="rotation"):
        adv.RobustSVC(adversary, kernel="rbf").fit(*circles)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"kernel": "sigmoid"}, "must be one of"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": "poly", "coef0": -1}, "semidefinite"),
        ({"kernel": lambda X, Z: X @ Z.T + X[:, :1] + 1}, "symmetric"),
        ({"kernel": lambda X, Z: X[:, 0]}, "returned shape"),
        ({"kernel": "rbf", "gamma": -1}, "gamma must be"),
        ({"kernel": "poly", "gamma": 0}, "is zero.*coef0 > 0"),
    ],
)
def test_bad_kernels(circles, options, message):
    with pytest.raises(adv.SpecError, match=message):
        adv.RobustSVC(**options).fit(*circles)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "rbf", "gamma": 0},
        {"kernel": "poly", "degree": 0},
        {"kernel": "poly", "gamma": 0, "coef0": 2},
    ],
)
def test_a_constant_kernel_predicts_the_larger_class(options):
    X, y = np.arange(5.0)[:, None], [0, 1, 1, 0, 1]
    with pytest.warns(UserWarning, match="W = 0 is optimal"):
        model = adv.RobustSVC(adv.MeanNorm(0.1), **options).fit(X, y)
    assert model.predict(X).all() and model.certificate_.upper == pytest.approx(2 * 2 / 5)


def test_large_problems_are_pointed_to_nystroem():
    rows = np.arange(10_001)
    with pytest.raises(adv.SpecError, match="Nystroem"):
        adv.RobustSVC(kernel="rbf").fit(rows[:, None], rows % 2)
