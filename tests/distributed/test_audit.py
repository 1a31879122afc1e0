"""Audits of Dask arrays against those in memory, and against closed forms."""

from dataclasses import replace

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import advsvm as adv
from advsvm import E
from advsvm.distributed import audit, budget

X, y = load_iris(return_X_y=True)
X, y = scale(X)[::5], y[::5]
chunked = da.from_array(X, ((1, 8, 0, 13, 8), (3, 1)))  # iris is sorted, so each lacks a class
model = LogisticRegression().fit(X, y)


def error_bars(xbar, x, row_data):
    return [E(xbar) == x, E(cp.sum_squares(xbar - x)) <= row_data]


@pytest.mark.parametrize(
    "adversary, loss",
    [
        (adv.MeanNorm(0.1), "hinge"),
        (adv.MeanSquare(0.5), "hinge"),
        (adv.MeanSquare(0.5), "error"),
        (adv.Covariance(np.diag([0.1, 0.2, 0.05, 0.1])), "hinge"),
        (adv.MeanSquare(0.5) & adv.Box(-4, 4), "hinge"),
        (adv.Wasserstein(0.1), "hinge"),
        (adv.Wasserstein(0.1, p=1), "error"),
        (adv.Wasserstein(0.0), "hinge"),
    ],
)
def test_the_audit_is_the_one_in_memory(adversary, loss):
    expected = adv.audit(model, adversary, X, y, loss)
    result = adv.audit(model, adversary, chunked, da.from_array(y, 7), loss)
    assert result.certificate.ok and "ok, gap" in repr(result)
    assert result.value == pytest.approx(expected.value, abs=2e-6)
    assert result.values.compute().mean() == pytest.approx(result.value, abs=2e-6)


def test_each_row_keeps_its_value_with_row_data_and_sparse_chunks():
    adversary, sigma = adv.Adversary(error_bars), np.linspace(0.01, 0.5, len(X))
    sparse = chunked.rechunk({1: 4}).map_blocks(sp.csr_array)
    values = adv.audit(model, adversary, sparse, y, row_data=sigma).values
    assert isinstance(values, da.Array)
    expected = adv.audit(model, adversary, X, y, row_data=sigma).values
    assert values.compute() == pytest.approx(expected, abs=1e-6)


def wasserstein_error(radius):
    """Move the rows that are nearest to the boundary first, for as long as the budget lasts."""
    binary = LogisticRegression().fit(X, y == 2)
    margins = np.where(y == 2, 1, -1) * binary.decision_function(X)
    costs = np.sort(np.maximum(margins, 0)) / np.linalg.norm(binary.coef_)
    truth = np.interp(radius * len(X), np.r_[0, costs.cumsum()], np.linspace(0, 1, len(X) + 1))
    return adv.audit(binary, adv.Wasserstein(radius), chunked, y == 2, "error"), truth


@pytest.mark.parametrize("radius", [0.01, 0.3, 10])
def test_chunks_share_a_wasserstein_budget(radius):
    result, truth = wasserstein_error(radius)
    assert result.certificate.ok
    assert result.value == pytest.approx(truth, abs=1e-6)


def test_a_budget_shared_badly_is_not_certified_and_still_bounds(monkeypatch):
    monkeypatch.setattr(budget, "MAX_ROUNDS", 1)
    with pytest.warns(adv.UncertifiedWarning):
        result, truth = wasserstein_error(0.3)
    assert result.certificate.lower < truth < result.certificate.upper


@pytest.mark.parametrize("factor", [0.0, 0.5, 2.0])
def test_a_wrong_price_for_the_budget_still_bounds(factor, monkeypatch):
    """A tangent with the wrong slope passes below a block's worst case at other radii."""
    monkeypatch.setattr(audit, "_finding", lambda r: replace(r[0], price=factor * r[0].price))
    with pytest.warns(adv.UncertifiedWarning):
        result, truth = wasserstein_error(0.3)
    assert result.certificate.lower <= truth <= result.certificate.upper


def test_the_hinge_is_bounded_whatever_the_tangents(monkeypatch):
    monkeypatch.setattr(audit, "_finding", lambda r: replace(r[0], price=0.0))
    ball = adv.Wasserstein(0.1)
    upper = adv.audit(model, ball, chunked, y).value
    assert upper >= adv.audit(model, ball, X, y).certificate.lower


def test_an_unbounded_worst_case_is_infinite_and_not_certified():
    with pytest.warns(adv.UncertifiedWarning, match="unbounded"):
        result = adv.audit(model, adv.Box(-9, np.inf), chunked, y)
    assert result.value == np.inf


def test_refusals_name_their_cause():
    with pytest.raises(adv.SpecError, match="pools a moment"):
        adv.audit(model, adv.Wasserstein(0.1) & adv.Box(-9, 9), chunked, y)
    with pytest.raises(adv.SpecError, match="starts at row 22.*label 7"):
        adv.audit(model, adv.MeanNorm(0.1), chunked, np.r_[y[:-1], 7])
