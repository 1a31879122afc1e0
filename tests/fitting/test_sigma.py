"""The rules "auto" and "neighbors"."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

import advsvm as adv


def chosen(rule, X, y, weights=None, p=2):
    return adv.RobustSVC(adv.MeanNorm(rule, p), tol=0.01).fit(X, y, weights).sigma_


def test_auto_follows_its_formula(iris):
    X, y = iris
    assert chosen("auto", X, y) == pytest.approx(0.3 * np.sqrt(2 * (2 / 3) * 4 / 150))
    assert chosen("auto", X * [1, 1, 1, 1e4], y) == pytest.approx(chosen("auto", X, y))
    assert chosen("auto", X, y, np.full(150, 1 / 150)) == pytest.approx(chosen("auto", X, y))
    assert chosen("auto", X, y, np.full(150, 4)) == pytest.approx(chosen("auto", X, y) / 2)


@pytest.mark.parametrize("p", [1, 2])
def test_neighbors_is_the_papers_rule(overlap, p):
    X, y = overlap
    distances = cdist(X, X, "minkowski", p=p) + np.diag(np.full(60, np.inf))
    expected = distances.min(axis=1).mean() / np.sqrt(3)
    assert chosen("neighbors", X, y, p=p) == pytest.approx(expected)


@pytest.mark.parametrize("rule", ["auto", "neighbors"])
def test_rules_follow_units_and_ignore_the_origin(rule):
    rng = np.random.default_rng(0)
    y = np.arange(40) % 2
    X = rng.normal(size=(40, 20)) + y[:, None]
    sigma = chosen(rule, X, y)
    assert chosen(rule, 1e-5 * X, y) == pytest.approx(1e-5 * sigma)
    assert chosen(rule, X + 1e6, y) == pytest.approx(sigma)


@pytest.mark.parametrize("rule", ["auto", "neighbors"])
def test_rules_read_sparse_data(rule):
    X = sparse.random_array((100, 3000), density=0.01, random_state=0, format="csr")
    y = np.arange(100) % 2
    assert chosen(rule, X, y) == pytest.approx(chosen(rule, X.toarray(), y))


def test_a_rule_inside_a_combination(overlap):
    clf = adv.RobustSVC(adv.MeanNorm("auto") & adv.Box(-9, 9)).fit(*overlap)
    assert clf.sigma_ == clf.adversary_.left.sigma == chosen("auto", *overlap)


def test_the_default_is_as_accurate_as_linear_svc():
    differences = []
    for load in (datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer):
        X, y = load(return_X_y=True)
        ours, peer = (cross_val_score(m, scale(X), y) for m in (adv.RobustSVC(), LinearSVC()))
        differences.append(ours.mean() - peer.mean())
    assert np.mean(differences) >= 0
