"""Audits of sparse rows that are too many to make dense, against those of the dense rows."""

import pickle
import subprocess
import sys

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import RidgeClassifier

import advsvm as adv
from advsvm import E
from advsvm.audits import auditor, routes

X = sparse.random_array((12, 6), density=0.5, rng=0, format="csr")
SCALE = [1, 0, 2, 0.5, 1, 3]
BOXED = adv.Ball(0.1, np.inf) & adv.Box(0, 1)


@pytest.fixture(autouse=True)
def five_rows_at_most(monkeypatch):
    monkeypatch.setattr(routes, "MOST_DENSE", 30)
    monkeypatch.setattr(auditor, "MOST_DENSE", 30)


def fitted(K):
    y = np.arange(12) % K
    return RidgeClassifier(alpha=0.1).fit(X.toarray(), y), y


def earned(model, y, distributions, loss):
    """The mean loss that the model itself suffers under the distributions."""
    total = 0
    for label, noise in zip(y, distributions):
        scores = model.decision_function(noise.points)
        scores = np.c_[0 * scores, scores] if scores.ndim == 1 else scores
        lead = np.delete(scores, label, axis=1).max(axis=1) - scores[:, label]
        total += noise.weights @ (lead >= -1e-9 if loss == "error" else np.maximum(1 + lead, 0))
    return total / len(y)


@pytest.mark.parametrize("loss", ["hinge", "error"])
@pytest.mark.parametrize(
    "adversary, K",
    [
        (adv.MeanNorm(0.05), 3),
        (adv.MeanNorm(0.05, p=1), 2),
        (adv.MeanSquare(0.01, scale=SCALE), 3),
        (adv.Ball(0.1, p=3), 3),
        (adv.Ball(0.05, p=np.inf, scale=SCALE), 3),
        (adv.Wasserstein(0.02), 2),
        (adv.Wasserstein(0.02, p=1), 3),
        (adv.Wasserstein(0.05, order=2), 3),
        (BOXED, 3),
    ],
    ids=repr,
)
def test_sparse_rows_have_the_worst_case_of_dense_ones(adversary, K, loss):
    model, y = fitted(K)
    expected = adv.audit(model, adversary, X.toarray(), y, loss)
    result = adv.audit(model, adversary, X, y, loss)
    assert (result.certificate.covers is None) == (adversary is BOXED)
    assert result.value == pytest.approx(expected.value, abs=2e-6)
    assert result.values.mean() == pytest.approx(result.value, abs=2e-6)

    distributions = list(pickle.loads(pickle.dumps(result)).distributions)
    assert earned(model, y, distributions, loss) == pytest.approx(result.value, abs=2e-6)
    nothing = adv.MaxAffine(np.zeros((1, 6)), [0])
    shrunk = [
        adv.Distribution(x + (1 - 1e-9) * (noise.points - x), noise.weights)
        for x, noise in zip(X.toarray(), distributions)
    ]
    assert adv.verify(nothing, adversary, X.toarray(), distribution=shrunk).lower > -np.inf


@pytest.mark.parametrize("adversary", [adv.MeanSquare(0.01), BOXED], ids=repr)
def test_a_pickle_holds_no_dense_rows(adversary, monkeypatch):
    monkeypatch.setattr(routes, "MOST_DENSE", 10_000)
    wide, y = sparse.hstack([X] * 5 + [sparse.csr_array((12, 970))], "csr"), np.arange(12) % 2
    result = adv.audit(RidgeClassifier().fit(wide, y), adversary, wide, y)
    assert len(pickle.dumps(result)) < wide.toarray().nbytes


def error_bars(xbar, x, row_data):
    return [2 * row_data >= 2 * E(cp.sum_squares(xbar - x)), E(xbar) == x]


def exact_error_bars(xbar, x, row_data):
    return [E(cp.sum_squares(xbar - x)) == row_data, E(xbar) == x]


def pooled(xbar, x):
    return [3 * E(cp.norm(xbar - x, 2), pooled=True) <= 0.1]


@pytest.mark.parametrize("spec", [error_bars, exact_error_bars, pooled])
def test_multipliers_are_those_of_the_constraints_as_written(spec):
    (model, y), adversary, bars = fitted(2), adv.Adversary(spec), np.linspace(0.01, 0.1, 12)
    expected = adv.audit(model, adversary, X.toarray(), y, row_data=bars)
    result = adv.audit(model, adversary, X, y, row_data=bars)
    np.testing.assert_allclose(result.values, expected.values, atol=1e-6)
    for found, wanted in zip(result.multipliers, expected.multipliers, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_pooled_budget_is_never_cut_into_chunks():
    (model, y), adversary = fitted(2), adv.Wasserstein(0.02, p=1) & adv.Box(0, 1)
    expected = adv.audit(model, adversary, X.toarray(), y)
    assert adv.audit(model, adversary, X, y).value == expected.value


@pytest.mark.parametrize("loss", ["hinge", "error"])
def test_sparse_dask_chunks_share_a_budget(loss):
    (model, y), ball = fitted(3), adv.Wasserstein(0.02)
    chunked = da.from_array(X.toarray(), (6, 6)).map_blocks(sparse.csr_array)
    result = adv.audit(model, ball, chunked, y, loss)
    expected = adv.audit(model, ball, X.toarray(), y, loss)
    assert result.certificate.covers and result.value == pytest.approx(expected.value, abs=2e-6)


@pytest.mark.parametrize(
    "rows, adversary",
    [
        (X.toarray(), adv.MeanSquare(0.01)),
        (da.from_array(X.toarray(), (6, 6)), adv.MeanSquare(0.01)),
        (X, adv.MeanSquare(0.01)),
        (X, adv.MeanSquare(0.01) & adv.Box(-1, 2)),
    ],
    ids=["dense", "dask", "by scores", "in chunks"],
)
def test_solver_options_reach_the_solver_on_every_route(rows, adversary):
    model, y = fitted(2)
    with pytest.warns(adv.UncertifiedWarning, match="max_iter"):
        adv.audit(model, adversary, rows, y, "error", solver_options={"max_iter": 1})


UNDER_A_CAP = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import numpy as np, pytest, scipy.sparse as sp
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
import advsvm as adv
from advsvm.errors import TooLarge

X = sp.random_array((20_000, 250_000), density=4e-5, rng=0, format="csr")
y = np.arange(20_000) % 2
model = make_pipeline(MaxAbsScaler(), RidgeClassifier(tol=0.1)).fit(X, y)
length = np.linalg.norm(model[-1].coef_ / model[0].scale_)
hinge = np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0).mean()

result = adv.audit(model, adv.Wasserstein(1e-4), X, y)
assert result.certificate.ok and result.value == pytest.approx(hinge + 1e-4 * length)
assert result.distributions[-1].points.shape[1] == 250_000
for adversary in (adv.MeanSquare(0.1) & adv.Box(0, 1), adv.Wasserstein(0.1) & adv.Box(0, 1)):
    with pytest.raises(TooLarge, match="the limit is .* audit fewer rows"):
        adv.audit(model, adversary, X, y)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_matrix_of_40_gigabytes_under_a_cap_of_4():
    child = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
