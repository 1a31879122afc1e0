"""Audits against closed forms, on other people's classifiers."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import hinge_loss
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC

import advsvm as adv
from advsvm import E

NOISE = adv.MeanSquare(0.3)


def margins(model, X, y):
    """A binary model's signed scores, and the length of their gradient, from its own methods."""
    slopes = model.decision_function(X[:1] + np.eye(X.shape[1])) - model.decision_function(X[:1])
    signs = np.where(y == model.classes_[1], 1, -1)
    return signs * model.decision_function(X), np.linalg.norm(slopes)


@pytest.mark.parametrize(
    "model",
    [
        LinearSVC(),
        LinearSVC(fit_intercept=False),
        LogisticRegression(),
        RidgeClassifier(),
        LinearDiscriminantAnalysis(),
        SVC(kernel="linear"),
        adv.ClassicalSVC(),
        adv.RobustLogisticRegression(),
        make_pipeline(MinMaxScaler(), "passthrough", RobustScaler(), LinearSVC()),
        GridSearchCV(make_pipeline(StandardScaler(), LinearSVC()), {"linearsvc__C": [0.1, 1]}),
    ],
)
def test_the_binary_hinge_is_the_papers_closed_form(model, overlap):
    X, y = overlap[0] * [1, 2, 3] + 1, np.array(["no", "yes"])[overlap[1]]
    margin, length = margins(model.fit(X, y), X, y)
    expected = (np.sqrt(0.3 * length**2 + (1 - margin) ** 2) + 1 - margin) / 2
    result = adv.audit(model, NOISE, X, y)
    np.testing.assert_allclose(result.values, expected, atol=2e-6)
    assert result.certificate.ok


@pytest.mark.parametrize(
    "adversary, chance",
    [
        (NOISE, lambda distance: 0.3 / (0.3 + distance**2)),  # Cantelli
        (adv.MeanNorm(0.2), lambda distance: np.minimum(1, 0.1 / distance)),  # Markov
        (adv.Ball(0.5), lambda distance: 1.0 * (distance <= 0.5)),
    ],
)
def test_the_binary_error_rate_is_a_classical_bound(adversary, chance, overlap):
    X, y = overlap
    model = LogisticRegression().fit(X, y)
    margin, length = margins(model, X, y)
    expected = np.where(margin > 0, chance(np.abs(margin) / length), 1)
    result = adv.audit(model, adversary, X, y, loss="error")
    assert result.value == pytest.approx(expected.mean(), abs=2e-6)
    np.testing.assert_allclose(result.values, expected, atol=1e-5)


@pytest.mark.parametrize("model", [LinearSVC(), OneVsRestClassifier(SVC(kernel="linear"))])
def test_without_noise_it_is_the_plain_loss(model, iris):
    X, y = iris
    model.fit(X, y)
    plain = hinge_loss(y, model.decision_function(X))
    assert adv.audit(model, adv.MeanSquare(0), X, y).value == pytest.approx(plain, abs=1e-6)
    error = adv.audit(model, adv.Ball(1e-6), X, y, "error").value
    assert error == pytest.approx(1 - model.score(X, y), abs=1e-6)


def test_the_distributions_do_the_damage_to_predict(iris):
    model = LinearSVC().fit(*iris)
    X, y = (part[::5] for part in iris)
    result, damage = adv.audit(model, NOISE, X, y, "error"), []
    for x, label, noise in zip(X, y, result.distributions):
        steps = noise.points - x
        np.testing.assert_allclose(noise.weights @ steps, 0, atol=1e-6)
        assert noise.weights @ np.sum(steps**2, axis=1) <= 0.3 + 1e-6
        scores = model.decision_function(noise.points)
        rival = np.delete(scores, label, axis=1).max(axis=1)
        damage.append(noise.weights @ (rival >= scores[:, label] - 1e-9))
    assert np.mean(damage) == pytest.approx(result.value, abs=2e-6)
    assert result.value > 1 - model.score(X, y) + 0.2


@pytest.mark.parametrize("adversary", [NOISE, adv.MeanNorm(0.1), adv.Wasserstein(0.1)])
def test_no_model_does_better_than_the_robust_one(adversary, iris):
    robust = adv.RobustSVC(adversary).fit(*iris)
    value = adv.audit(robust, adversary, *iris).value
    assert value == pytest.approx(robust.certificate_.upper, abs=2e-6)
    assert adv.audit(LinearSVC().fit(*iris), adversary, *iris).value > value + 0.01


@pytest.mark.filterwarnings("error")
def test_containers_and_error_bars(overlap):
    X, y = overlap
    table = pd.DataFrame(X, columns=list("abc"))
    named = make_pipeline(StandardScaler(), LogisticRegression()).fit(table, y == 1)
    bare = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    expected = adv.audit(bare, NOISE, X, y).value
    assert adv.audit(named, NOISE, table, pd.Series(y == 1)).value == pytest.approx(expected)
    with pytest.raises(ValueError, match="feature names"):
        adv.audit(named, NOISE, table[list("cba")], y == 1)

    model = LogisticRegression().fit(X, y)
    expected = adv.audit(model, NOISE, X.tolist(), y.tolist()).value
    assert adv.audit(model.sparsify(), NOISE, sparse.csr_array(X), y).value == expected
    bars = adv.Adversary(lambda z, x, row_data: [E(z) == x, E(cp.sum_squares(z - x)) <= row_data])
    result = adv.audit(model, bars, X, y, row_data=np.full(60, 0.3))
    assert result.value == pytest.approx(expected, abs=2e-6)


class Shifted(LinearSVC):
    def decision_function(self, X):
        return super().decision_function(X) + 0.5


class Saturating(LinearSVC):
    def decision_function(self, X):
        return super().decision_function(X).clip(-1e4, 1e4)


class Cautious(LinearSVC):
    def predict(self, X):
        return self.classes_[(self.decision_function(X) - [0, 0.01, 0]).argmax(axis=1)]


@pytest.mark.parametrize(
    "model, message",
    [
        (SVC(), "no coef_"),
        (adv.RobustSVC(kernel="poly"), "no coef_"),
        (SVC(kernel="linear"), "votes between pairs"),
        (adv.ClassicalSVC(), "votes between pairs"),
        (LinearRegression(), "fitted classifier"),
        (Shifted(), "decision_function is not"),
        (Saturating(), "intercept_ beyond the data"),
        (Cautious(), "does not predict the class of highest score"),
    ],
)
def test_other_models_are_refused(model, message, iris):
    with pytest.raises(adv.SpecError, match=message):
        adv.audit(model.fit(*iris), NOISE, *iris)


def test_bad_arguments(iris):
    X, y = iris
    good = {"model": LinearSVC().fit(X, y), "adversary": NOISE, "X": X, "y": y}
    for change, message in [
        ({"loss": "log"}, "loss must be one of"),
        ({"y": y + 1}, "the label 3"),
        ({"y": y[1:]}, "inconsistent numbers of samples"),
        ({"X": X[:, 1:]}, "3 features"),
        ({"X": X * np.nan}, "NaN"),
        ({"adversary": adv.MeanNorm("auto")}, "sigma_"),
        ({"model": NOISE}, "order of the arguments"),
    ]:
        with pytest.raises(ValueError, match=message):
            adv.audit(**{**good, **change})
    with pytest.raises(NotFittedError):
        adv.audit(**{**good, "model": LinearSVC()})
