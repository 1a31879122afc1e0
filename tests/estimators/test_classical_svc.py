"""ClassicalSVC and svm_programs, against scikit-learn's SVC and answers worked by hand."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, make_moons
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

import advsvm as adv
from advsvm import ClassicalSVC
from advsvm.fitting.classical import pairs

MOONS = make_moons(80, noise=0.25, random_state=0)
IRIS = load_iris(return_X_y=True)
FORMS = ["auto", "primal", "dual"]
KERNELS = [
    {"kernel": "linear"},
    {"kernel": "rbf", "C": 10},
    {"kernel": "poly", "degree": 2, "coef0": 1.0, "gamma": 0.5},
    {"kernel": laplacian_kernel},
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", KERNELS)
def test_agrees_with_svc_on_two_classes(options, form):
    X, y = MOONS
    ours, theirs = ClassicalSVC(form=form, **options).fit(X, y), SVC(tol=1e-9, **options).fit(X, y)
    assert ours.certificate_.ok
    assert ours.support_.tolist() == theirs.support_.tolist()
    assert ours.n_support_.tolist() == theirs.n_support_.tolist()
    assert (ours.support_vectors_ == X[theirs.support_]).all()
    assert ours.dual_coef_ == pytest.approx(theirs.dual_coef_, abs=1e-3)
    assert ours.intercept_ == pytest.approx(theirs.intercept_, abs=1e-4)
    assert ours.decision_function(X + 0.1) == pytest.approx(
        theirs.decision_function(X + 0.1), abs=1e-4
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_agrees_with_svc_on_several_classes(kernel, form):
    X, y = load_digits(n_class=6, return_X_y=True)
    X, labels, new = X[:90] / 16, np.array(list("fbdeac"))[y[:90]], X[90:400] / 16
    ours = ClassicalSVC(kernel=kernel, form=form).fit(X, labels)
    theirs = SVC(kernel=kernel, tol=1e-9).fit(X, labels)
    assert ours.certificate_.ok and ours.margin_.shape == (15,)
    assert ours.dual_coef_ == pytest.approx(theirs.dual_coef_, abs=1e-4)
    assert ours.decision_function(new) == pytest.approx(theirs.decision_function(new), abs=1e-4)
    assert (ours.predict(new) == theirs.predict(new)).all()
    if kernel == "linear":
        assert ours.coef_ == pytest.approx(theirs.coef_, abs=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_the_certificate_holds_the_fitted_models_objective(form):
    X, y = MOONS
    model = ClassicalSVC(3, form=form).fit(X, y)
    w, alpha = model.coef_[0], np.abs(model.dual_coef_)
    objective = 3 * np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0).sum() + w @ w / 2
    assert model.certificate_.upper == pytest.approx(objective, rel=1e-12)
    assert model.certificate_.lower == pytest.approx(alpha.sum() - w @ w / 2, rel=1e-12)
    assert model.margin_ == pytest.approx(1 / np.linalg.norm(w))


@pytest.mark.parametrize("form", FORMS)
def test_intercept_when_no_multiplier_is_inside_its_box(form):
    X, y = np.array([[0.0], [1], [3], [6]]), [0, 0, 1, 1]
    model = ClassicalSVC(0.01, form=form).fit(X, y)
    assert np.abs(model.dual_coef_).tolist() == [[0.01] * 4]
    # θ = 0.08, so the kinks are -1.08, -1, 0.52 and 0.76.
    assert model.intercept_ == pytest.approx((-1 + 0.52) / 2)


@pytest.mark.parametrize("form", FORMS)
def test_intercept_is_not_the_median_for_unbalanced_classes(form):
    model = ClassicalSVC(form=form).fit(np.ones((7, 2)), [1] * 2 + [0] * 5)
    assert model.intercept_ == pytest.approx(-1)
    assert model.margin_ == np.inf and model.certificate_.upper == pytest.approx(4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("unit, shift", [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_units_and_origin_do_not_matter(unit, shift, form):
    X, y = MOONS
    moved = ClassicalSVC(1 / unit**2, form=form).fit(X * unit + shift, y)
    assert moved.certificate_.ok
    assert moved.coef_ * unit == pytest.approx(ClassicalSVC().fit(X, y).coef_, rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "data, options",
    [((IRIS[0][:100], IRIS[1][:100]), {}), (MOONS, {"kernel": "rbf", "gamma": 2.0})],
)
def test_an_infinite_c_is_the_hard_margin(data, options, form):
    X, y = data
    ours = ClassicalSVC(np.inf, form=form, **options).fit(X, y)
    theirs = SVC(C=np.inf, tol=1e-9, **{"kernel": "linear", **options}).fit(X, y)
    assert ours.certificate_.ok and ours.support_.tolist() == theirs.support_.tolist()
    assert ours.decision_function(X) == pytest.approx(theirs.decision_function(X), rel=1e-3)
    assert ((2 * y - 1) * ours.decision_function(X)).min() >= 1


@pytest.mark.parametrize("gap", [1, 1e-4])
def test_a_hard_margin_is_half_the_gap_between_the_classes(gap):
    X, y = [[-5, 0], [5, 0], [0, gap], [1, 3]], [0, 0, 1, 1]
    bounds = ClassicalSVC(np.inf).fit(X, y).certificate_
    assert bounds.ok and bounds.lower <= 2 / gap**2 <= bounds.upper


def test_the_programs_of_a_hard_margin():
    for program in adv.svm_programs([[0.0], [4], [9]], [0, 1, 1], C=np.inf):
        assert program.solve(solver="CLARABEL") == pytest.approx(2 / 4**2)


@pytest.mark.parametrize("form", FORMS)
def test_classes_that_overlap_have_no_hard_margin(form):
    with pytest.raises(adv.SpecError, match="classes 1 and 2 are not separable.*finite C"):
        ClassicalSVC(np.inf, form=form).fit(*IRIS)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "poly", "degree": 0},
        {"kernel": "poly", "gamma": 0},
        {"kernel": "poly", "gamma": 0, "coef0": 2},
        {"kernel": "rbf", "gamma": 0},
        {"kernel": "linear", "degree": 0, "gamma": 0},
    ],
)
def test_a_degree_or_gamma_of_zero_is_as_in_svc(options, form):
    X, y = MOONS[0][:25], MOONS[1][:25]
    ours, theirs = ClassicalSVC(form=form, **options).fit(X, y), SVC(tol=1e-9, **options).fit(X, y)
    assert ours.certificate_.ok
    assert ours.decision_function(X) == pytest.approx(theirs.decision_function(X), abs=1e-5)


def test_unscaled_features_are_certified():
    X, y = load_breast_cancer(return_X_y=True)
    optimum = adv.svm_programs(X, y).primal.solve(solver="CLARABEL")
    assert ClassicalSVC().fit(X, y).certificate_.upper == pytest.approx(optimum, rel=1e-6)


def test_a_poor_answer_is_not_certified(monkeypatch):
    monkeypatch.setattr("advsvm.fitting.classical.polish._ROUNDS", 0)
    monkeypatch.setattr(pairs, "solve_program", lambda form, features, y, C: C / 2)
    with pytest.warns(adv.UncertifiedWarning, match="do not meet"):
        poor = ClassicalSVC(form="dual").fit(*IRIS).certificate_
    monkeypatch.undo()
    assert not poor.ok and poor.lower < ClassicalSVC().fit(*IRIS).certificate_.upper < poor.upper


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_sparse_rows_and_weights(kernel, form):
    X, y = MOONS
    weights = np.arange(len(y)) % 3
    model = ClassicalSVC(kernel=kernel, form=form).fit(sparse.csr_array(X), y, weights)
    repeated = ClassicalSVC(kernel=kernel).fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert model.decision_function(X) == pytest.approx(repeated.decision_function(X), abs=1e-7)
    assert weights[model.support_].all()


def test_precomputed_kernel_in_cross_validation():
    X, y = IRIS
    given = cross_val_score(ClassicalSVC(kernel="precomputed"), rbf_kernel(X, gamma=0.2), y)
    assert (given == cross_val_score(SVC(gamma=0.2), X, y)).all()


def test_a_kernel_too_large_to_verify_is_named_as_an_assumption():
    X, y = make_moons(1001, noise=0.1, random_state=0)
    assert "semidefinite" in ClassicalSVC(kernel=rbf_kernel).fit(X, y).certificate_.covers


def test_pickles_and_survives_a_failed_fit():
    model = ClassicalSVC(kernel="rbf").fit(*IRIS)
    expected = model.decision_function(IRIS[0])
    with pytest.raises(adv.SpecError, match="one class"):
        model.fit(MOONS[0], np.zeros(80))
    assert (pickle.loads(pickle.dumps(model)).decision_function(IRIS[0]) == expected).all()


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf"}])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator(options):
    results = check_estimator(ClassicalSVC(**options))
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    "options, message",
    [
        ({"C": 0}, "C must be"),
        ({"C": np.nan}, "C must be"),
        ({"degree": -1}, "degree must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"form": "lmi"}, "form must be"),
        ({"kernel": "sigmoid"}, "kernel"),
        ({"kernel": lambda X, Z: -X @ Z.T}, "semidefinite"),
        ({"kernel": "poly", "coef0": -1.0}, "semidefinite"),
        ({"kernel": "precomputed"}, "square"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(adv.SpecError, match=message):
        ClassicalSVC(**options).fit(*MOONS)


@pytest.mark.parametrize("options", KERNELS)
def test_the_two_programs_have_the_estimators_optimum(options):
    primal, dual = adv.svm_programs(*MOONS, **options)
    optimum = ClassicalSVC(**options).fit(*MOONS).certificate_.upper
    assert primal.is_qp() and dual.is_qp()
    assert primal.solve(solver="CLARABEL") == pytest.approx(optimum, rel=1e-6)
    assert dual.solve(solver="CLARABEL") == pytest.approx(optimum, rel=1e-6)


def test_the_programs_need_two_classes_and_known_options():
    with pytest.raises(adv.SpecError, match="two classes"):
        adv.svm_programs(*IRIS)
    with pytest.raises(adv.SpecError, match="gamma"):
        adv.svm_programs(*MOONS, form="dual")
