"""Chunks, lost state, threads, interrupts, warm starts, and an install that cannot be written."""

import pickle
import signal
import threading
from dataclasses import replace
from functools import reduce

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from threadpoolctl import threadpool_info, threadpool_limits
from trainers.programs import Instance, assert_same, blobs

from advsvm.spec.family import Family
from advsvm.trainers import rows as rows_module
from advsvm.trainers import threads, train
from advsvm.trainers.jit import kernel
from advsvm.trainers.rows import Chunk, combine

FAMILIES = [Family("norm", 0.05), Family("norm", 0.05, 1), Family("square", 0.05)]


class FarRows:
    """Uneven chunks that are reached by pickles alone. One forgets its state at call ``crash``."""

    latency = 0.0

    def __init__(self, instance, crash=None):
        order = np.argsort(instance.y)  # so that chunks lack classes
        parts = np.split(order, [0, 1, len(order) // 3])
        self.chunks = [Chunk(instance.X[part], instance.y[part]) for part in parts]
        self.n_classes, self.crash, self.sizes = instance.y.max() + 1, crash, []

    def reduce(self, function, *args):
        if len(self.sizes) == self.crash:
            self.chunks[-1].state.clear()
        message = pickle.dumps((function, args))
        function, args = pickle.loads(message)
        before = [(dict(chunk.state), pickle.dumps(chunk.state)) for chunk in self.chunks]
        sums = reduce(combine, (function(chunk, *args) for chunk in self.chunks))
        assert all(pickle.dumps(state) == frozen for state, frozen in before)
        self.sizes.append(len(message) + len(pickle.dumps(sums)))
        return sums


def make(family, n=150, K=3):
    return Instance(*blobs(np.random.default_rng(0), n, 4, K, 1.0), family)


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize("family", [*FAMILIES, Family("covariance", 0.05, 2, np.eye(4))], ids=str)
def test_any_chunking_gives_the_same_optimum(family, K):
    instance = make(family, 60, K)
    assert_same(instance.fit(FarRows(instance)), instance.fit())


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_lost_state_costs_only_time(family):
    instance = make(family)
    whole = instance.fit()
    for crash in range(1, 40, 3):
        assert_same(instance.fit(FarRows(instance, crash)), whole)


def test_messages_do_not_grow_with_the_rows():
    sizes = []
    for n in (300, 3000):
        instance = make(FAMILIES[0], n)
        instance.fit(rows := FarRows(instance))
        sizes.append(max(rows.sizes))
    assert sizes[1] <= sizes[0] + 8


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(rows_module, "ENTRIES_PER_CHUNK", 500)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_threads_obey_the_limit_and_change_no_bit(family, small_chunks):
    fits, extra, alone = [], {1: [], 2: []}, threading.active_count()
    for limit, counts in extra.items():
        with threadpool_limits(limit):
            note = lambda *_, counts=counts: counts.append(threading.active_count() - alone)  # noqa: E731
            fits.append(make(family).fit(callback=note))
    assert max(extra[1]) == 0 and max(extra[2]) in (1, 2)
    assert np.array_equal(fits[0].W, fits[1].W) and fits[0].lower == fits[1].lower


@pytest.mark.parametrize("limit", [None, "threadpoolctl", *threads.LIMITS])
def test_threads_where_no_blas_is_found(limit, small_chunks, monkeypatch):
    monkeypatch.setattr(threads._BLAS, "libraries", threads._BLAS.libraries.select(prefix="none"))
    openmp = [{"num_threads": 1}] if limit == "threadpoolctl" else []
    monkeypatch.setattr(threads._BLAS.openmp, "info", lambda: openmp)
    for name in threads.LIMITS:
        monkeypatch.setenv(name, "1" if name == limit else "")
    counts, alone = [], threading.active_count()
    make(FAMILIES[0]).fit(callback=lambda *_: counts.append(threading.active_count()))
    assert (max(counts) > alone) == (limit is None)


def test_an_interrupt_leaves_nothing_behind(small_chunks):
    with threadpool_limits(2):
        before = threading.active_count(), threadpool_info()
        with pytest.raises(KeyboardInterrupt):
            make(FAMILIES[0]).fit(callback=lambda *_: signal.default_int_handler(2, None))
        assert (threading.active_count(), threadpool_info()) == before


@pytest.mark.parametrize("loss, kind", [("hinge", "norm"), ("log", "norm"), ("hinge", "square")])
def test_warm_starts_save_steps_along_a_path(loss, kind):
    instance, start, cold, warm = make(Family(kind, 0.1), 400, 4)._replace(loss=loss), None, 0, 0
    for sigma in np.geomspace(0.1, 0.05, 5):
        instance = instance._replace(family=replace(instance.family, sigma=sigma))
        fresh, resumed = instance.fit(), instance.fit(start=start)
        assert_same(resumed, fresh)
        start, cold, warm = resumed.state, cold + fresh.n_iter, warm + resumed.n_iter
    assert warm < 0.9 * cold


@pytest.mark.parametrize("W", [np.zeros((3, 4)), 1e4 * np.eye(3, 4), np.ones((2, 9))])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_a_useless_start_does_no_harm(family, W):
    instance = make(family)
    assert_same(instance.fit(start={"W": W, "intercept": np.zeros(len(W))}), instance.fit())


def test_a_start_from_other_sparse_rows_does_no_harm(monkeypatch):
    monkeypatch.setattr(train, "MAX_FACTORED", 0)
    first, second = (
        Instance(
            sp.random_array((20, 60), density=0.1, random_state=seed),
            np.arange(20) % 3,
            FAMILIES[0],
        )
        for seed in (0, 1)
    )
    cold = first.fit()
    assert_same(second.fit(start=cold.state), second.fit())
    assert first.fit(start=cold.state).n_iter < cold.n_iter


def test_read_only_arrays():
    instance = make(FAMILIES[2])
    expected = instance.fit()
    instance.X.flags.writeable = instance.y.flags.writeable = False
    assert instance.fit().upper == expected.upper


def test_kernels_compile_with_nowhere_to_cache():
    scope = {}
    exec("def double(x): return 2 * x", scope)  # no source file, hence no cache beside it
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(scope["double"])
    assert kernel(scope["double"])(2) == 4
