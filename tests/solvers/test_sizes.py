"""What cannot fit is refused with a remedy that works, and extreme numbers get a true reason."""

import json
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm.errors import TooLarge

RANDOM = np.random.default_rng(0)
BOX = adv.Box(-3, 3)


def pieces(count, d):
    return adv.MaxAffine(RANDOM.normal(size=(count, d)), RANDOM.normal(size=count))


def leave_only(monkeypatch, megabytes):
    monkeypatch.setattr("advsvm.memory.ALWAYS_FITS", 0)
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: megabytes * 10**6)


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce RLIMIT_AS")
def test_under_a_cap_of_4_gb_nothing_aborts_or_runs_out():
    script = Path(__file__).with_name("under_a_cap.py")
    child = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    found = json.loads(child.stdout)
    assert found["ok"] and 0 < found["limit"] < 4 * 10**9
    for name, message in found["refusals"].items():
        assert "the limit" in message and ("fewer" in message or "Nystroem" in message), name
        assert ("would need about" in message) == (name != "unforeseen"), name
        assert ('form="auto"' in message) == (name in ("lmi", "fit")), name


def test_scs_takes_the_lmis_that_clarabel_cannot(monkeypatch):
    problem = pieces(3, 12), adv.Covariance(np.eye(12)) & BOX, np.zeros(12)
    truth = adv.worst_case(*problem).value
    leave_only(monkeypatch, 3)
    with pytest.raises(TooLarge, match='limit is the 3 MB .* solver="SCS"') as caught:
        adv.worst_case(*problem)
    assert "form=" not in str(caught.value)
    assert adv.worst_case(*problem, solver="SCS").value == pytest.approx(truth, rel=2e-6)


def test_the_default_solver_takes_what_cvxopt_cannot(monkeypatch):
    problem = pieces(10, 20), adv.MeanSquare(1) & BOX, np.zeros(20)
    leave_only(monkeypatch, 3)
    with pytest.raises(TooLarge, match="solver=None"):
        adv.worst_case(*problem, solver="CVXOPT")
    assert adv.worst_case(*problem).certificate.ok


@pytest.mark.parametrize("form", ["lmi", "cone"])
def test_the_automatic_form_takes_what_another_cannot(form, monkeypatch):
    problem = pieces(4, 20), adv.Wasserstein(0.1), RANDOM.normal(size=(50, 20))
    leave_only(monkeypatch, 3)
    with pytest.raises(TooLarge, match='form="auto"'):
        adv.worst_case(*problem, form=form)
    assert adv.worst_case(*problem).certificate.ok


def test_frozen_columns_do_not_count(monkeypatch):
    adversary = adv.MeanSquare(0.1, scale=np.r_[1.0, 1, np.zeros(38)])
    loss, X = pieces(8, 40), RANDOM.normal(size=(20, 40))
    leave_only(monkeypatch, 5)
    monkeypatch.setattr("advsvm.reformulate.rules.general.ALWAYS_FITS", 10**6)
    adv.compile(loss, adversary, X, form="cone")
    with pytest.raises(TooLarge):
        adv.compile(loss, adv.MeanSquare(0.1), X, form="cone")


def test_a_sparse_lmi_is_not_counted_as_dense(monkeypatch):
    t, band = cp.Variable(), np.eye(40, k=1) + np.eye(40, k=-1)
    leave_only(monkeypatch, 10)
    found = adv.solve(cp.Problem(cp.Minimize(t), [t * np.eye(40) >> band]))
    assert found.upper == pytest.approx(2 * np.cos(np.pi / 41), rel=2e-6)


def test_a_retry_that_does_not_fit_keeps_the_bounds_and_says_so(monkeypatch):
    def too_large(job):
        raise MemoryError

    monkeypatch.setattr("advsvm.solvers.retries.careful", too_large)
    rough = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 0.1)
    with pytest.warns(adv.UncertifiedWarning, match="A retry was left out"):
        result = adv.worst_case(cp.abs, adv.MeanSquare(1), 0, form="cone", solver_options=rough)
    assert result.certificate.lower <= 1 <= result.value < np.inf


@pytest.mark.parametrize("sigma", [0, 1e-4, 1, 1e4])
def test_a_few_pieces_at_a_time_give_the_value_of_all(sigma, monkeypatch):
    problem = pieces(60, 3), adv.MeanSquare(sigma), RANDOM.normal(size=(5, 3))
    truth = adv.worst_case(*problem, form="direct").values
    monkeypatch.setattr("advsvm.reformulate.rules.simplex.MOST_DISTANCES", 0)
    assert adv.worst_case(*problem, form="direct").values == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize("p", [1.0000001, 5000, 1e7])
def test_a_norm_near_an_end_of_the_range(p):
    """Against a hinge, unbiased noise adds half of the slope's dual norm."""
    slope, q = np.array([0.5, 1.0]), p / (p - 1)
    loss = adv.MaxAffine([0 * slope, slope], [0, 0])
    for form in ("auto", "cone"):
        result = adv.worst_case(loss, adv.MeanNorm(1, p=p), [0, 0], form=form)
        assert result.value == pytest.approx((slope**q).sum() ** (1 / q) / 2, rel=2e-6)


@pytest.mark.parametrize("slopes", [[[-3], [3]], [[-3], [0.5], [3]]])
def test_a_variance_near_the_largest_float(slopes):
    result = adv.worst_case(adv.MaxAffine(slopes, np.zeros(len(slopes))), adv.MeanSquare(1e308), 0)
    assert result.value == pytest.approx(3e154, rel=1e-6)


def test_an_overflow_is_named_and_larger_units_cure_it():
    slopes = np.array([[-3.0], [0.5], [3]])
    with pytest.warns(adv.UncertifiedWarning, match="overflow. Measure x in larger units"):
        adv.worst_case(adv.MaxAffine(slopes, [0, 1, 0]), adv.MeanSquare(1e308), 0, form="cone")
    in_units = adv.MaxAffine(slopes * 1e154, [0, 1, 0])
    result = adv.worst_case(in_units, adv.MeanSquare(1), 0, form="cone")
    assert result.value == pytest.approx(3e154, rel=2e-6)


def test_a_term_too_large_for_clarabel_warns_and_can_be_solved_by_scs(monkeypatch):
    """Inside a wide box, this is Scarf's bound at the kink: half of the standard deviation."""
    d, boxed = 30, adv.Covariance(np.eye(30)) & adv.Box(-9, 9)
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 0)
    with pytest.warns(UserWarning, match="would not fit in memory under Clarabel"):
        term = adv.sup_expectation(lambda z: cp.pos(z[0]), boxed, np.zeros(d))
    problem = cp.Problem(cp.Minimize(term))
    with pytest.warns(adv.UncertifiedWarning, match="it is the solver's"):
        assert problem.solve(solver="SCS") == pytest.approx(0.5, abs=1e-3)
    assert adv.solve(problem, solver="SCS", tol=1e-3).upper == pytest.approx(0.5, abs=1e-3)


def test_the_matrix_of_a_linear_atom_is_estimated(monkeypatch):
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 4 * 10**9)
    with pytest.raises(adv.SpecError, match="matrix of cumsum would need"):
        adv.worst_case(lambda z: cp.max(cp.cumsum(z)), adv.MeanSquare(1), np.zeros(30_000))


def test_a_function_of_a_large_matrix_is_refused_before_units_are_sought(monkeypatch):
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 4 * 10**9)
    monkeypatch.delattr("advsvm.reformulate.rules.general.choose_scaling")
    ball = adv.Adversary(lambda z, x: [cp.normNuc(cp.reshape(z, (80, 80), order="C")) <= 1])
    with pytest.raises(adv.SpecError, match="would need about"):
        adv.worst_case(lambda z: cp.pos(cp.sum(z)), ball, np.zeros(6400))
