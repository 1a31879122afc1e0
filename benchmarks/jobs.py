"""The jobs of the training benchmark, in the shape that ``harness.measure`` runs."""

import os
import subprocess
import sys
import tempfile
import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from sklearn.svm import LinearSVC

import advsvm as adv
from benchmarks import classical, datasets, peers
from benchmarks.harness import ONE_THREAD


class Data(NamedTuple):
    """A recipe for data. ``name`` may also be ``"text"`` or ``"gaussian"``, which are generated."""

    name: str
    directory: str | None = None
    raw: bool = False
    held_out: bool = False
    rows: int | None = None

    def make(self):
        """Return ``X, X_test, y, y_test``; the test parts are ``None`` unless ``held_out``."""
        if self.name == "text":  # 25,000 rows leave 20,000 to train on
            X, y = datasets.sparse_text(25_000)
        elif self.name == "gaussian":
            X, y = datasets.gaussian_classes(self.rows)
        else:
            X, y = datasets.load(self.name, self.directory, self.raw)
            X, y = X[: self.rows], y[: self.rows]
        return datasets.split(X, y) if self.held_out else (X, None, y, None)


def robust_svc(data, kind, sigma, tol, box=False):
    """``RobustSVC.fit``, from the arrays to the certificate. In a ``box``, as a conic program."""
    X, X_test, y, y_test = data.make()
    adversary = getattr(adv, kind)(sigma)
    adversary = adversary & adv.Box(0, 1) if box else adversary
    warnings.simplefilter("ignore")  # the table reports the certificate itself
    few = np.concatenate([np.flatnonzero(y == k)[: 1 if box else 5] for k in np.unique(y)])
    form = "cone" if box else "auto"
    adv.RobustSVC(adversary, tol=0.1, max_iter=2, form=form).fit(X[few], y[few])  # loads the code

    def describe(model):
        figures = {**_bounds(model.certificate_), "data_mb": _megabytes(X)}
        return figures if X_test is None else {**figures, "accuracy": model.score(X_test, y_test)}

    return lambda: adv.RobustSVC(adversary, tol=tol, form=form).fit(X, y), describe


def linear_svc(data, multi_class):
    """``LinearSVC``, otherwise at its default settings."""
    X, X_test, y, y_test = data.make()
    warnings.simplefilter("ignore")
    return (
        lambda: LinearSVC(multi_class=multi_class, random_state=0).fit(X, y),
        lambda model: {"accuracy": model.score(X_test, y_test)},
    )


def program(data, peer, *args):
    """Build and solve one of ``peers``."""
    X, _, y, _ = data.make()
    if peer == "rsome":
        import rsome.dro  # noqa: F401  (not to be timed)
    warnings.simplefilter("ignore")
    return lambda: getattr(peers, peer)(X, y, *args), lambda value: {"value": float(value)}


def worst_case(rows, kind, sigma, form):
    """``worst_case`` of the multiclass hinge of the nearest-centre rule, on the first rows."""
    X, y = datasets.gaussian_classes(100_000)
    W = np.stack([X[y == k].mean(axis=0) for k in np.unique(y)])

    def work(n=rows):
        loss = adv.multiclass_hinge(W, y[:n], intercept=-(W**2).sum(axis=1) / 2)
        return adv.worst_case(loss, getattr(adv, kind)(sigma), X[:n], form=form)

    warnings.simplefilter("ignore")
    work(10)
    return work, lambda r: {**_bounds(r.certificate), "head": float(np.mean(r.values[:500]))}


def classical_svc(name, directory, kernel, C):
    """``ClassicalSVC.fit`` on one of the data sets of ``classical``."""
    X, y = classical.rows(name, directory)
    warnings.simplefilter("ignore")
    adv.ClassicalSVC(C, kernel).fit(X[:200], y[:200])  # loads what a first fit loads
    return lambda: adv.ClassicalSVC(C, kernel).fit(X, y), lambda m: _bounds(m.certificate_)


SINGLE_CALLS = {
    "Scarf": lambda: adv.worst_case(lambda z: cp.pos(z - 12), adv.MeanSquare(16), 10),
    "Scarf, z >= 0": lambda: adv.worst_case(
        lambda z: cp.pos(z - 12), adv.MeanSquare(16) & adv.Box(0, np.inf), 10
    ),
    "Cantelli": lambda: adv.worst_case(adv.probability(lambda z: [z >= 2]), adv.MeanSquare(1), 0),
}


def single_call(name):
    """One small ``worst_case``, whose time is nearly all overhead."""
    warnings.simplefilter("ignore")
    SINGLE_CALLS[name]()
    return SINGLE_CALLS[name], lambda result: _bounds(result.certificate)


def fresh_python(setup, statement, **environment):
    """The CPU seconds that ``statement`` takes in a new interpreter."""
    script = (
        f"import time; {setup}; start = time.process_time(); {statement}; "
        "print(time.process_time() - start)"
    )
    environment = {**os.environ, **ONE_THREAD, **environment}
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=environment, timeout=600))


def first_fits(kinds):
    """For each adversary, the seconds of a process's first fit: cache empty, then cache full."""
    setup = (
        "import advsvm as adv, numba; adv.RobustSVC; from benchmarks.datasets import load; "
        "X, y = load('iris')"
    )
    for kind in kinds:
        statement = f"adv.RobustSVC(adv.{kind}(0.1)).fit(X, y)"
        with tempfile.TemporaryDirectory() as cache:
            yield kind, *(fresh_python(setup, statement, NUMBA_CACHE_DIR=cache) for _ in range(2))


def _bounds(certificate):
    return {"lower": certificate.lower, "upper": certificate.upper, "ok": bool(certificate.ok)}


def _megabytes(X):
    parts = [X] if isinstance(X, np.ndarray) else [X.data, X.indices, X.indptr]
    return sum(part.nbytes for part in parts) / 2**20
