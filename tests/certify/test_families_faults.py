"""Faults planted in the trainers and the recogniser must never yield a false bound.

The truth is a CVXPY program written from the definitions, which is good to `SOLVER`.
"""

import ast
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics.pairwise import rbf_kernel
from trainers.programs import Instance, blobs

import advsvm as adv
from advsvm.certify import families
from advsvm.distributed import audit as dask_audit
from advsvm.distributed import sample as dask_sample
from advsvm.fitting import direct, embedding
from advsvm.fitting import sample as samples
from advsvm.fitting.classical import pairs
from advsvm.fitting.classical import rows as kernel_rows
from advsvm.fitting.fair import search as fair_search
from advsvm.spec.family import Family
from advsvm.trainers import descent, design, passes, proposer, repairs, span, train
from advsvm.trainers.families import covariance, first_moment, second_moment, variance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

SOLVER = 1e-7
S = np.array([[0.2, 0.05], [0.05, 0.1]])
ADVERSARIES = {
    "norm": (adv.MeanNorm(0.1), Family("norm", 0.1)),
    "norm 1": (adv.MeanNorm(0.1, p=1), Family("norm", 0.1, 1)),
    "wasserstein": (adv.Wasserstein(0.05), Family("wasserstein", 0.05)),
    "square": (adv.MeanSquare(0.1), Family("square", 0.1)),
    "covariance": (adv.Covariance(S), Family("covariance", 1.0, 2, S)),
}
CASES = [
    *[(name, "hinge", K, "plain") for name in ADVERSARIES for K in (2, 3)],
    ("norm", "log", 2, "plain"),
    ("wasserstein", "log", 3, "plain"),
    ("square", "hinge", 2, "wide"),
    ("wasserstein", "hinge", 3, "span"),
    ("norm", "hinge", 3, "dask"),
]


@cache
def problem(name, loss, K, layout):
    """The instance and its optimum."""
    X, y = blobs(np.random.default_rng(K), 9, 30 if layout in ("wide", "span") else 2, K, 0.8)
    X = X * (np.abs(X) > 1) if layout == "span" else X
    instance = Instance(X, y, ADVERSARIES[name][1], loss=loss)
    return instance, instance.program()


def fitted(name, loss, K, layout, monkeypatch):
    X, y, *_ = problem(name, loss, K, layout)[0]
    if layout == "span":
        monkeypatch.setattr(train, "MAX_FACTORED", 0)
    X = {"span": sp.csr_array, "dask": lambda X: da.from_array(X, (4, -1))}.get(layout, np.array)(X)
    Estimator = adv.RobustSVC if loss == "hinge" else adv.RobustLogisticRegression
    return Estimator(ADVERSARIES[name][0], max_iter=40).fit(X, y)


def by_class(coef, intercept):
    if len(coef) == 1:
        coef, intercept = np.r_[-coef, coef] / 2, np.r_[-intercept, intercept] / 2
    return SimpleNamespace(W=coef, intercept=intercept)


def assert_true(clf, instance, optimum, coef=None):
    model = by_class(clf.coef_ if coef is None else coef, clf.intercept_)
    assert clf.certificate_.lower <= optimum + SOLVER
    assert clf.certificate_.upper >= instance.program(model) - SOLVER
    assert (clf.history_[:, 0] <= optimum + SOLVER).all()
    assert (clf.history_[:, 1] >= optimum - SOLVER).all()


def spoil(monkeypatch, owner, name, change):
    """Pass what a function returns through ``change``."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: change(original(*args, **named)))


def other_sigma(factor):
    def plant(monkeypatch):
        def frame(K, bias, units, shift, total, sigma, design):
            return passes.Frame(K, bias, units, shift, total, factor * sigma, design)

        monkeypatch.setattr(train, "Frame", frame)

    return plant


def stops_at_once(monkeypatch):
    monkeypatch.setattr(descent, "TRAINER_SHARE", 1e6)
    monkeypatch.setattr(descent.Descent, "_check_model", lambda self: True)


def boasts(monkeypatch):
    spoil(monkeypatch, proposer.Proposer, "reply", lambda lower: 1.2 * lower)
    spoil(monkeypatch, direct, "train", lambda fit: replace(fit, lower=9.0, upper=0.0))


def flat_weights(monkeypatch):
    spoil(monkeypatch, design.Design, "gradient", lambda G: G * (np.arange(G.shape[1]) > 0))


TRAINER_FAULTS = {
    "half sigma": other_sigma(0.5),
    "twice sigma": other_sigma(2.0),
    "stops at once": stops_at_once,
    "boasts": boasts,
    "ignores a column": flat_weights,
    "large scores": lambda m: spoil(m, design.Design, "scores", lambda s: 1.3 * s),
    "no balance": lambda m: spoil(m, repairs, "masses", lambda P: P * np.arange(1, P.shape[1] + 1)),
    "greedy masses": lambda m: spoil(m, repairs, "masses", lambda P: P + 0.05),
    "another model": lambda m: spoil(m, direct, "train", lambda fit: replace(fit, W=0.8 * fit.W)),
}
PARTICULAR_FAULTS = {
    "guide": lambda m: [
        spoil(m, kind, "guide", lambda g: g if g is None else 3 * g)
        for kind in (
            first_moment.FirstMoment,
            second_moment.SecondMoment,
            second_moment.MatrixMoment,
        )
    ],
    "maximiser": lambda m: [
        spoil(m, module, "best_masses", lambda P: P[:, ::-1]) for module in (variance, covariance)
    ],
    "span": lambda m: spoil(m, span.SpanSpace, "weights", lambda W: 0.7 * W),
    "basis": lambda m: spoil(m, np.linalg, "qr", lambda qr: (qr[0], 0.7 * qr[1])),
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_with_no_fault_every_case_certifies(case, monkeypatch):
    clf = fitted(*case, monkeypatch)
    assert clf.certificate_.ok
    assert_true(clf, *problem(*case))


@pytest.mark.parametrize("fault", TRAINER_FAULTS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_faults_in_a_trainer(case, fault, monkeypatch):
    truth = problem(*case)
    TRAINER_FAULTS[fault](monkeypatch)
    assert_true(fitted(*case, monkeypatch), *truth)


@pytest.mark.parametrize(
    "fault, case",
    [
        *[
            ("guide", (name, "hinge", 3, "plain"))
            for name in ("wasserstein", "square", "covariance")
        ],
        *[("maximiser", (name, "hinge", 3, "plain")) for name in ("square", "covariance")],
        ("span", ("wasserstein", "hinge", 3, "span")),
        ("basis", ("square", "hinge", 2, "wide")),
    ],
    ids=str,
)
def test_faults_in_one_path(fault, case, monkeypatch):
    truth = problem(*case)
    PARTICULAR_FAULTS[fault](monkeypatch)
    assert_true(fitted(*case, monkeypatch), *truth)


OTHER_KIND = {
    "norm": "wasserstein",
    "wasserstein": "norm",
    "square": "norm",
    "covariance": "square",
}
MISREADINGS = {
    "half sigma": lambda f: replace(f, sigma=f.sigma / 2),
    "twice sigma": lambda f: replace(f, sigma=f.sigma * 2),
    "no sigma": lambda f: replace(f, sigma=0.0),
    "nearly sigma": lambda f: replace(f, sigma=f.sigma * (1 + 1e-8)),
    "kind": lambda f: replace(f, kind=OTHER_KIND[f.kind], matrix=None),
    "shape": lambda f: (
        replace(f, p=f.p + 1)
        if f.kind in ("norm", "wasserstein")
        else replace(f, kind="covariance", matrix=np.eye(2) * (1 if f.matrix is None else S))
    ),
}


@pytest.mark.parametrize("fault", MISREADINGS)
@pytest.mark.parametrize("layout", ["plain", "dask"])
@pytest.mark.parametrize("name", ADVERSARIES)
def test_faults_in_the_recogniser(name, layout, fault, monkeypatch):
    for module in (samples, dask_sample):
        spoil(monkeypatch, module, "recognise", MISREADINGS[fault])
    bounds = fitted(name, "hinge", 2, layout, monkeypatch).certificate_
    assert (bounds.lower, bounds.upper, bounds.ok) == (0, np.inf, False)
    assert "was taken for" in bounds.reason


@pytest.mark.parametrize(
    "adversary",
    [
        adv.MeanNorm(0.1) & adv.Box(-9, 9),
        adv.Ball(0.1),
        adv.Adversary(lambda z, x: [adv.E(cp.norm(z - x)) <= 0.1]),
        adv.Adversary(lambda z, x: [adv.E(z) <= x, adv.E(cp.norm(z - x)) <= 0.1]),
        adv.Adversary(lambda z, x: [adv.E(z) == x, cp.norm(adv.E(z) - x) <= 0.1]),
        adv.Adversary(lambda z, x: [adv.E(z) == x + 1e-3, adv.E(cp.norm(z - x)) <= 0.1]),
    ],
)
def test_a_spec_with_no_family_is_not_taken_for_one(adversary, monkeypatch):
    monkeypatch.setattr(samples, "recognise", lambda *_: Family("norm", 0.1))
    X, y, *_ = problem("norm", "hinge", 2, "plain")[0]
    assert adv.RobustSVC(adversary, form="direct").fit(X, y).certificate_.upper == np.inf


def test_sigmas_given_to_the_wrong_rows_are_noticed(monkeypatch):
    spoil(monkeypatch, samples, "recognise", lambda f: replace(f, sigma=np.roll(f.sigma, 1)))
    X, y, *_ = problem("norm", "hinge", 2, "plain")[0]
    bars = adv.Adversary(
        lambda z, x, row_data: [adv.E(z) == x, adv.E(cp.sum_squares(z - x)) <= row_data]
    )
    clf = adv.RobustSVC(bars, form="direct").fit(X, y, row_data=np.linspace(0.1, 0.9, 9))
    assert clf.certificate_.upper == np.inf


@pytest.mark.parametrize("fault", ["half sigma", "twice sigma", "no sigma", "shape"])
def test_faults_in_the_ball_that_a_dask_audit_shares(fault, monkeypatch):
    X, y, *_ = problem("norm", "hinge", 2, "plain")[0]
    clf, ball = adv.RobustSVC(adv.MeanNorm(0.1)).fit(X, y), adv.Wasserstein(0.1)
    hinge = np.maximum(1 - (2 * y - 1) * clf.decision_function(X), 0).mean()
    spoil(monkeypatch, dask_audit, "recognise", MISREADINGS[fault])
    bounds = adv.audit(clf, ball, da.from_array(X, (4, 2)), y).certificate
    assert bounds.lower <= hinge + 0.1 * np.linalg.norm(clf.coef_) <= bounds.upper
    assert "was taken for" in bounds.reason


def without_last_columns(F, basis):
    return F[:, :3], basis[:3]


@pytest.mark.parametrize(
    "fault",
    [without_last_columns, lambda F, basis: (0.7 * F, basis), lambda F, basis: (1.4 * F, basis)],
)
@pytest.mark.parametrize("form", ["direct", "cone"])
@pytest.mark.parametrize("name, K", [("norm", 2), ("wasserstein", 3), ("square", 3)])
def test_faults_in_a_kernels_factor(name, K, form, fault, monkeypatch):
    X, y, family, *_ = problem(name, "hinge", K, "plain")[0]
    features = np.linalg.cholesky(rbf_kernel(X, gamma=1))
    instance = Instance(features, y, family)
    spoil(monkeypatch, embedding, "factor", lambda found: fault(*found))
    options = {"kernel": "rbf", "gamma": 1, "form": form, "max_iter": 40}
    clf = adv.RobustSVC(ADVERSARIES[name][0], **options).fit(X, y)
    assert_true(clf, instance, instance.program(), clf.dual_coef_ @ features[clf.support_])


def test_a_fault_in_the_fair_search(monkeypatch):
    spoil(monkeypatch, fair_search.BinaryObjective, "__call__", lambda r: (r[0] - 0.2, *r[1:]))
    instance, optimum = problem("square", "hinge", 2, "plain")
    clf = adv.RobustSVC(ADVERSARIES["square"][0], fairness=adv.Parity(strength=0.01))
    clf.fit(instance.X, instance.y, sensitive_features=instance.y.cumsum() % 2)
    assert_true(clf, instance, optimum)


POLISH_FAULTS = {
    "boasts": lambda s: s._replace(alpha=0.5 * s.alpha, lower=s.upper),
    "leaves the box": lambda s: s._replace(alpha=1.5 * s.alpha),
    "is unbalanced": lambda s: s._replace(alpha=s.alpha + 0.3 * (np.arange(len(s.alpha)) % 2)),
    "moves the intercept": lambda s: s._replace(intercept=s.intercept + 0.5),
    "has other scores": None,
}


@pytest.mark.parametrize("fault", POLISH_FAULTS)
@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
def test_faults_in_the_classical_polish(kernel, fault, monkeypatch):
    X, y = blobs(np.random.default_rng(0), 20, 2, 2, 0.5)
    K = X @ X.T if kernel == "linear" else rbf_kernel(X, gamma=1)
    X = K if kernel == "precomputed" else X
    optimum = adv.svm_programs(X, y, kernel=kernel, gamma=1).primal.solve(solver="CLARABEL")
    if POLISH_FAULTS[fault] is None:
        spoil(monkeypatch, kernel_rows.KernelRows, "product", lambda scores: 1.5 * scores)
    else:
        spoil(monkeypatch, pairs, "polish", POLISH_FAULTS[fault])
    clf = adv.ClassicalSVC(kernel=kernel, gamma=1).fit(X, y)
    (coef,), support = clf.dual_coef_, clf.support_
    hinge = np.maximum(1 - (2 * y - 1) * clf.decision_function(X), 0).sum()
    assert clf.certificate_.lower <= optimum + SOLVER
    squared_norm = coef @ K[np.ix_(support, support)] @ coef
    if kernel == "linear":  # which predicts with coef_
        squared_norm = (clf.coef_**2).sum()
    assert clf.certificate_.upper >= hinge + squared_norm / 2 - 1e-12
    assert not clf.certificate_.ok


def test_the_checker_imports_nothing_that_it_checks():
    allowed = ("advsvm.spec", "advsvm.errors", "advsvm.display", "advsvm.certify")
    for path in Path(families.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert not name.startswith(("numba", "cvxpy", "sklearn", "scipy.optimize")), path
                assert not name.startswith("advsvm") or name.startswith(allowed), path
