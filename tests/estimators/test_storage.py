"""Fitted models outlive the process, and the release, that made them."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import joblib
import numpy as np
import pytest
from sklearn.base import clone

import advsvm as adv
from advsvm import E

# Each file holds a release's `examples`, fitted and pickled by that release. Add to them, and
# never replace one: python tests/estimators/test_storage.py
STORED = Path(__file__).with_name("stored")

PREDICT = """
import pickle, sys, joblib, numpy as np
folder = sys.argv[1]
X, y = np.load(f"{folder}/X.npy"), np.load(f"{folder}/y.npy")
first, second = pickle.load(open(f"{folder}/a.pickle", "rb")), joblib.load(f"{folder}/b.joblib")
scores = [m.decision_function(X) for m in (first, second)]
np.save(f"{folder}/scores.npy", [*scores, first.fit(X, y).decision_function(X)])
"""


def examples():
    """Fitted models, each with the rows, labels and groups that it saw, and its scores."""
    rng = np.random.default_rng(0)
    group, y = rng.integers(2, size=40), np.arange(40) % 2
    X = rng.normal(size=(40, 2)) + np.c_[2 * y, group + y]
    for model, labels in [
        (
            adv.RobustSVC(adv.MeanNorm("auto"), warm_start=True),
            np.array(["a", "b", "c"])[y + group],
        ),
        (adv.RobustSVC(adv.MeanSquare(0.1) & adv.Box(-9, 9)), y),
        (adv.RobustSVC(adv.Wasserstein(0.02), kernel="rbf"), y),
        (adv.RobustSVC(adv.Covariance(np.eye(2) / 9), fairness=adv.Parity(0.2)), y),
        (adv.RobustLogisticRegression(fairness=adv.Separation(strength=0.01)), y == 1),
    ]:
        model.fit(X, labels, sensitive_features=group)
        yield model, X, labels, group, model.decision_function(X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_stored_model_still_predicts_and_refits(release):
    stored = pickle.loads((STORED / f"{release}.pickle").read_bytes())
    assert len(stored) >= 5
    for model, X, y, group, scores in stored:
        np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-9)
        assert model.score(X, y) > 0.6
        assert "upper" in repr(model.certificate_)
        before, after = model.certificate_, model.fit(X, y, sensitive_features=group).certificate_
        assert max(before.lower, after.lower) <= min(before.upper, after.upper) + 1e-6


def test_a_model_holds_nothing_private():
    """A pickle names each class that it holds, and that name can then never change."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] not in ("numpy", "builtins"):
                names.add(name)
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(list(examples())))).load()
    assert {name for name in names if not hasattr(adv, name)} == {"_joined"}  # for `&`


def test_a_lambda_spec_predicts_and_refits_in_a_new_process(iris, tmp_path):
    X, y = iris
    budget = 0.1
    adversary = adv.Adversary(lambda z, x: [E(z) == x, E(cp.norm(z - x)) <= budget])
    clf = clone(adv.RobustSVC(adversary)).fit(X, y)
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(clf))
    joblib.dump(clf, tmp_path / "b.joblib")
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    subprocess.run([sys.executable, "-c", PREDICT, tmp_path], check=True, timeout=300)
    for scores in np.load(tmp_path / "scores.npy"):
        np.testing.assert_allclose(scores, clf.decision_function(X), atol=1e-9)


def test_predicting_never_calls_the_spec(iris):
    calls = []
    adversary = adv.Adversary(lambda z, x: calls.append(z) or [E(z) == x, E(cp.norm(z - x)) <= 0.1])
    clf = adv.RobustSVC(adversary).fit(*iris)
    count = len(calls)
    clf.score(*iris)
    assert len(calls) == count > 0


if __name__ == "__main__":
    with open(STORED / f"{adv.__version__}.pickle", "xb") as file:
        pickle.dump(list(examples()), file, protocol=4)
