"""Everything that needs worker processes, in one file so that it shares one cluster."""

import os
import pickle
import signal

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
from distributed import futures_of

import advsvm as adv
from advsvm.distributed.rows import DaskRows

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM too ends a process at once


def classes(n=90):
    rng = np.random.default_rng(0)
    y = np.arange(n) * 3 // n  # sorted, so most chunks lack a class
    return rng.normal(size=(n, 3)) + 2 * np.eye(3)[y], y


def watch_rounds(monkeypatch, watcher):
    """Call ``watcher(rows, args, sums)`` after each round of training."""
    original = DaskRows.reduce

    def reduce(rows, function, *args):
        sums = original(rows, function, *args)
        watcher(rows, args, sums)
        return sums

    monkeypatch.setattr(DaskRows, "reduce", reduce)


def kill(client, worker):
    os.kill(client.run(os.getpid, workers=[worker])[worker], KILL)


def test_sites_are_built_once_on_the_workers(client, tmp_path):
    def site(centre):
        def build(theta):
            with open(tmp_path / "builds", "a") as log:
                print(os.getpid(), file=log)
            return cp.sum_squares(theta - centre), [theta[0] <= 1]

        return build

    held = client.submit(site, 6.0)
    result = adv.consensus([site(0.0), site(3.0), held], 2, client=client)
    assert result.converged
    assert result.theta == pytest.approx([1, 3], abs=1e-5)
    builders = [int(pid) for pid in (tmp_path / "builds").read_text().split()]
    assert len(builders) == 3
    assert set(builders) == set(client.run(os.getpid).values())


def test_a_remote_failure_is_named_and_cvxpy_objects_do_not_travel(client):
    outside = cp.Variable()
    with pytest.raises(adv.SpecError, match="site 'east' raised ZeroDivisionError"):
        adv.consensus({"east": lambda t: 1 / 0}, 2, client=client)
    with pytest.raises(adv.SpecError, match="site 0 cannot be sent.*CVXPY object"):
        adv.consensus([lambda t: (cp.abs(t - outside), [])], (), client=client)


def test_bad_rows_on_a_worker_give_the_usual_error(client):
    X, y = classes()
    X[50, 1] = np.nan
    with pytest.raises(adv.SpecError, match="X contains NaN"):
        adv.RobustSVC().fit(da.from_array(X, (30, 3)), y)


def test_an_audit_leaves_its_values_on_the_workers(client):
    X, y = classes()
    model, adversary = adv.RobustSVC(adv.MeanNorm(0.1)).fit(X, y), adv.Wasserstein(0.1)
    result = adv.audit(model, adversary, da.from_array(X, ((1, 40, 0, 49), 3)), y)
    assert result.value == pytest.approx(adv.audit(model, adversary, X, y).value, abs=1e-6)
    assert len(futures_of(result.values)) == 3
    assert result.values.mean().compute() == pytest.approx(result.value, abs=1e-6)


def test_messages_do_not_grow_with_the_rows_or_the_chunks(client, monkeypatch):
    def largest_round(n):
        X, y = classes(n)
        rounds.clear()
        with pytest.warns(adv.UncertifiedWarning):
            adv.RobustSVC(adv.MeanSquare(0.5), max_iter=1).fit(da.from_array(X, (300, 3)), y)
        return max(rounds)

    rounds = []
    watch_rounds(
        monkeypatch,
        lambda rows, *message: rounds.append(len(rows.bundles) * len(pickle.dumps(message))),
    )
    assert largest_round(6000) <= 1.05 * largest_round(600) < 10_000


def test_a_killed_worker_costs_time_and_not_the_result(client, monkeypatch):
    X, y = classes()
    rounds = []

    def strike(rows, args, sums):
        rounds.append(sums)
        if len(rounds) == 6:
            (holder, *_) = client.who_has(rows.bundles[:1])[rows.bundles[0].key]
            kill(client, holder)

    expected = adv.RobustSVC(adv.MeanSquare(0.5)).fit(X, y)
    before = set(client.nthreads())
    watch_rounds(monkeypatch, strike)
    chunked = da.from_array(X, ((1, 40, 0, 49), (2, 1)))
    model = adv.RobustSVC(adv.MeanSquare(0.5)).fit(chunked, da.from_array(y, 25))
    assert len(rounds) > 6 and not before <= set(client.nthreads())
    assert model.certificate_.ok
    assert model.certificate_.upper == pytest.approx(expected.certificate_.upper, abs=1e-6)
    assert np.array_equal(model.predict(chunked).compute(), expected.predict(X))


def test_a_site_whose_worker_dies_is_built_again(client, tmp_path):
    caller = os.getpid()

    def fragile(theta):
        if not (tmp_path / "died").exists() and os.getpid() != caller:
            (tmp_path / "died").touch()
            os.kill(os.getpid(), KILL)
        return cp.square(theta - 4), []

    result = adv.consensus([fragile, lambda t: (cp.square(t), [])], (), client=client)
    assert (tmp_path / "died").exists()
    assert result.theta == pytest.approx(2, abs=1e-5)
