"""What a release stores besides the models of ``test_storage``, made through its public names.

A release writes its files once: python tests/estimators/stored_objects.py. Add files, and never
replace one. Nothing here holds a function, which would tie a file to one version of Python.
"""

import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path

import cvxpy as cp
import numpy as np

import advsvm as adv

STORED = Path(__file__).with_name("stored")


def data():
    rng = np.random.default_rng(0)
    y = np.arange(24) % 2
    return rng.normal(size=(24, 2)) + np.c_[2 * y, y], y


def adversaries():
    return {
        "MeanNorm": adv.MeanNorm(0.5),
        "MeanNorm, p=1": adv.MeanNorm(0.5, p=1),
        "MeanNorm, auto": adv.MeanNorm("auto"),
        "MeanSquare": adv.MeanSquare(4),
        "Covariance": adv.Covariance(np.array([[2.0, 0.5], [0.5, 0.375]])),
        "Wasserstein": adv.Wasserstein(0.5),
        "Wasserstein, p=inf": adv.Wasserstein(0.5, p=np.inf),
        "Ball": adv.Ball(2),
        "Ball, p=inf": adv.Ball(2, p=np.inf),
        "Box": adv.Box(-1, 2),
        "Box of arrays": adv.Box(np.array([-1.0, -2.0]), np.array([1.0, 0.5])),
        "two": adv.MeanSquare(4) & adv.Ball(1),
        "three": adv.MeanSquare(4) & adv.MeanNorm(0.25) & adv.Box(-9, 9),
    }


def losses():
    return {
        "pieces": adv.MaxAffine([[3, 4], [-3, -4]], [0, 1]),
        "hinge": adv.hinge([3, 4], -1, intercept=0.5),
        "hinge of rows": adv.multiclass_hinge([[3, 4], [0, 0]], [0, 1]),
    }


def results():
    """Each result, with its public attributes as plain values."""
    X, y = data()
    put = adv.MaxAffine([[-1.0], [0.0]], [1.0, 0.0])
    hinge = adv.hinge(np.array([1.0, 0.5]), 2 * y[:3] - 1)
    point = adv.worst_case(put, adv.MeanSquare(3), [0.0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        unbounded = adv.worst_case(put, adv.Box(-np.inf, 1), [0.0])
        unfinished = adv.consensus(_sites(), (), max_rounds=2)
    v, a = cp.Variable(2), cp.Variable()
    disc = cp.Problem(cp.Maximize(6 * v[0] + 8 * v[1]), [cp.sum_squares(v) <= 1])
    reports = []
    for multiplier in (5, 4):
        v.value, disc.constraints[0].dual_variables[0].value = np.array([0.6, 0.8]), multiplier
        reports.append(adv.check_kkt(disc))
    right, wrong = (cp.Problem(cp.Minimize(a + k * cp.inv_pos(a))) for k in (25, 50))
    made = {
        "point": point,
        "rows": adv.worst_case(hinge, adv.MeanSquare(0.5), X[:3]),
        "rows, compiled": adv.worst_case(hinge, adv.MeanSquare(0.5) & adv.Box(-9, 9), X[:3]),
        "rows, pooled": adv.worst_case(hinge, adv.Wasserstein(0.1), X[:3]),
        "probability": adv.worst_case(adv.probability(lambda z: [z >= 2]), adv.MeanSquare(1), 0),
        "not attained": adv.worst_case(put, adv.MeanNorm(0.1), [3.0]),
        "uncertified": unbounded,
        "audit": adv.audit(adv.RobustSVC().fit(X, y), adv.MeanSquare(0.5), X[:4], y[:4]),
        "certificate": point.certificate,
        "distribution": point.distribution,
        "KKT": reports[0],
        "KKT, failed": reports[1],
        "dual": adv.check_dual(disc, right),
        "dual, failed": adv.check_dual(disc, wrong),
        "consensus": adv.consensus(_sites(), ()),
        "consensus, unfinished": unfinished,
        "game": adv.games.solve(lambda x, y: (y, x), 1.0, 1.0, step=0.3, steps=20),
        "game, diverged": adv.games.solve(lambda x, y: (y, x), 1.0, 1.0, method="gda", step=1.0),
    }
    return {name: (result, plain(result)) for name, result in made.items()}


def models():
    """Each fitted model, with its rows, its labels, its scores and its fitted attributes."""
    X, y = data()
    three = np.array(["a", "b", "c"])[np.where(X[:, 1] > 1, 2, y)]
    made = {
        "classical": (adv.ClassicalSVC(), y),
        "classical, kernel": (adv.ClassicalSVC(10, "rbf"), three),
        "classical, dual": (adv.ClassicalSVC(form="dual"), y),
        "kernel": (adv.RobustSVC(adv.MeanSquare(0.01), kernel="rbf"), three),
        "kernel, poly": (adv.RobustSVC(adv.MeanNorm(0.1), kernel="poly", degree=2, coef0=1), y),
        "warm": (adv.RobustSVC(adv.MeanSquare(0.1), warm_start=True).fit(X[:12], y[:12]), y),
        "reduced": (adv.RobustSVC(adv.MeanNorm(0.1), form="reduced"), three),
        "cone": (adv.RobustSVC(adv.MeanNorm(0.1) & adv.Ball(1), form="cone"), y),
        "lmi": (adv.RobustSVC(adv.MeanSquare(0.1), form="lmi"), y),
        "logistic": (adv.RobustLogisticRegression(), three),
    }
    stored = {}
    for name, (model, labels) in made.items():
        model.fit(X, labels)
        fitted = {key: plain(value) for key, value in vars(model).items() if _is_fitted(key)}
        fitted = {key: value for key, value in fitted.items() if key != "adversary_"}
        stored[name] = model, X, labels, model.decision_function(X), fitted
    return stored


def plain(value):
    """A result as dicts of its public attributes, lists, arrays and numbers."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "_repr_html_"):
        return {name: plain(part) for name, part in vars(value).items() if name[0] != "_"}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(part) for part in value]
    return value


def _is_fitted(name):
    return name.endswith("_") and not name.startswith("_")


def _sites():
    return [lambda t: (cp.square(t - 1), []), lambda t: (cp.square(t - 5), [t <= 2])]


if __name__ == "__main__":
    for make in (adversaries, losses, results, models):
        contents = pickle.dumps(make(), protocol=4)
        with open(STORED / f"{adv.__version__}-{make.__name__}.pickle", "xb") as file:
            file.write(contents)
