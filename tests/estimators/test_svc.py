"""RobustSVC against known optima, and its behaviour around a fit."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import advsvm as adv
from advsvm import E


@pytest.mark.parametrize("form", ["direct", "cone"])
@pytest.mark.parametrize(
    "adversary, optimum", [(adv.MeanNorm(0.1), 0.2772127), (adv.MeanSquare(0.5), 0.5283318)]
)
def test_known_optima(iris, adversary, optimum, form):
    clf = adv.RobustSVC(adversary, form=form).fit(*iris)
    assert clf.form_ == form
    assert clf.certificate_.upper == pytest.approx(optimum, abs=2e-6)
    assert (clf.history_[:, 0] <= optimum + 2e-6).all()
    assert (clf.history_[:, 1] >= optimum - 2e-6).all()
    assert clf.history_[-1].tolist() == [clf.certificate_.lower, clf.certificate_.upper]


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_two_classes_hold_the_difference_of_the_weights(overlap, fit_intercept):
    X, y = overlap
    clf = adv.RobustSVC(adv.MeanNorm(0.2), fit_intercept=fit_intercept).fit(X, y)
    (w,), (c,) = clf.coef_, clf.intercept_
    objective = np.maximum(0, 1 - (2 * y - 1) * (X @ w + c)).mean() + 0.1 * np.linalg.norm(w)
    assert clf.certificate_.upper == pytest.approx(objective, abs=1e-9)
    assert (c != 0) == fit_intercept


def test_error_bars_follow_their_rows(overlap):
    X, y = overlap
    X, y = np.r_[X, X[:10]], np.r_[y, y[:10]]  # equal rows with different bars stay apart
    bars = np.random.default_rng(0).uniform(0, 0.5, 70)
    adversary = adv.Adversary(
        lambda xbar, x, row_data: [E(xbar) == x, E(cp.sum_squares(xbar - x)) == row_data]
    )
    clf = adv.RobustSVC(adversary).fit(X, y, row_data=bars)
    h = 1 - (2 * y - 1) * clf.decision_function(X)
    objective = np.mean(np.sqrt(bars * np.sum(clf.coef_**2) + h**2) + h) / 2
    assert (clf.form_, clf.sigma_) == ("direct", None)
    assert clf.certificate_.upper == pytest.approx(objective, abs=1e-6)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_any_spec_trains_through_the_compiler(overlap, container):
    X, y = overlap
    w, c = cp.Variable(3), cp.Variable()
    losses = cp.pos(1 - cp.multiply(2 * y - 1, X @ w + c) + 0.2 * cp.norm1(w))
    optimum = cp.Problem(cp.Minimize(cp.mean(losses))).solve(cp.CLARABEL)
    clf = adv.RobustSVC(adv.Ball(0.2, p=np.inf)).fit(container(X), y)
    assert clf.certificate_.upper == pytest.approx(optimum, abs=2e-6)


@pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.RobustLogisticRegression])
@pytest.mark.parametrize("shift", [0, 1e6])
def test_three_points(Estimator, shift):
    X = np.array([[1.5, 2.5], [2.5, 1.5], [2.5, 2.5]]) + shift
    assert Estimator(adv.MeanNorm(0.01)).fit(X, [1, 1, 0]).predict(X).tolist() == [1, 1, 0]


@pytest.mark.parametrize("options", [{}, {"adversary": adv.MeanSquare(0.1)}, {"kernel": "rbf"}])
@pytest.mark.parametrize("scale, shift", [(1, 1e6), (1e-6, 0), (1e6, 0)])
def test_units_and_origin_change_no_prediction(iris, options, scale, shift):
    X, y = (part[::2] for part in iris)
    expected = adv.RobustSVC(**options).fit(X, y).predict(X)
    if "adversary" in options:
        options = {"adversary": adv.MeanSquare(0.1 * scale**2)}
    moved = X * scale + shift
    np.testing.assert_array_equal(adv.RobustSVC(**options).fit(moved, y).predict(moved), expected)


@pytest.mark.parametrize("form", ["direct", "cone"])
@pytest.mark.parametrize("adversary", [adv.MeanNorm(50), adv.MeanSquare(500)])
def test_an_overwhelming_adversary_is_reported(overlap, adversary, form):
    X, y = overlap
    with pytest.warns(UserWarning, match="W = 0 is optimal") as caught:
        clf = adv.RobustSVC(adversary, form=form).fit(X, y)
    assert caught[0].filename == __file__
    assert not clf.coef_.any()
    assert clf.certificate_.upper == pytest.approx(2 * np.bincount(y).min() / len(y))
    assert (clf.predict(X) == np.bincount(y).argmax()).all()


def test_stopping_early_is_not_certified(iris):
    with pytest.warns(adv.UncertifiedWarning, match="max_iter=1") as caught:
        clf = adv.RobustSVC(adv.MeanNorm(0.1), max_iter=1).fit(*iris)
    assert caught[0].filename == __file__
    assert not clf.certificate_.ok
    assert clf.certificate_.lower <= 0.2772127 <= clf.certificate_.upper


def test_an_error_names_the_users_row(iris):
    X, y = (part[::5].repeat(2, axis=0) for part in iris)
    X[17, 0] = 50
    with pytest.raises(adv.EmptyAdversaryError, match="row 17:"):
        adv.RobustSVC(adv.MeanSquare(0.1) & adv.Box(-9, 9)).fit(X, y)


def test_a_failed_fit_changes_nothing(iris, overlap):
    def interrupt(X, Z):
        raise KeyboardInterrupt

    clf = adv.RobustSVC()
    with pytest.raises(ValueError, match="one class"):
        clf.fit(iris[0], iris[1] * 0)
    with pytest.raises(NotFittedError):
        clf.predict(iris[0])
    scores = clf.fit(*iris).decision_function(iris[0])
    with pytest.raises(KeyboardInterrupt):
        clf.set_params(kernel=interrupt).fit(*overlap)
    np.testing.assert_array_equal(clf.decision_function(iris[0]), scores)
    assert (clf.n_features_in_, len(clf.classes_)) == (4, 3)


def test_a_refit_leaves_no_stale_attribute(overlap):
    clf = adv.RobustSVC().fit(*overlap).set_params(kernel="poly", degree=2).fit(*overlap)
    assert not hasattr(clf, "coef_")


def test_warm_start_saves_iterations_and_survives_other_data(iris, overlap):
    cold = adv.RobustSVC(adv.MeanSquare(0.1)).fit(*iris)
    warm = adv.RobustSVC(adv.MeanSquare(0.11), warm_start=True).fit(*overlap).fit(*iris)
    warm.set_params(adversary__sigma=0.1).fit(*iris)
    assert warm.n_iter_ < cold.n_iter_
    assert warm.certificate_.upper == pytest.approx(cold.certificate_.upper, abs=1e-6)


def test_only_verbose_prints(iris, capfd):
    adv.RobustSVC().fit(*iris)
    assert capfd.readouterr() == ("", "")
    clf = adv.RobustSVC(verbose=True).fit(*iris)
    assert f"gap={clf.certificate_.gap:.1e}" in capfd.readouterr().err
    assert len(set(clf.history_[:, 0])) > 3  # the gap on show is a live one


def test_the_compiled_program_backs_up_a_dedicated_solver_that_gives_up(overlap, monkeypatch):
    from advsvm.fitting import direct

    right, train = adv.RobustSVC(adv.MeanSquare(0.1)).fit(*overlap), direct.train
    monkeypatch.setattr(direct, "train", lambda *a, **k: train(*a, **{**k, "max_iter": 1}))
    clf = adv.RobustSVC(adv.MeanSquare(0.1)).fit(*overlap)
    assert clf.certificate_.ok and (right.form_, clf.form_) == ("direct", "reduced")
    assert clf.certificate_.upper == pytest.approx(right.certificate_.upper, abs=1e-6)
