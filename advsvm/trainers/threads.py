"""Threads work on whole chunks, while BLAS keeps to one, so their number never changes a sum."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numba
import scipy.linalg  # noqa: F401  (loads the BLAS that the controller must find)
from threadpoolctl import ThreadpoolController

from advsvm.trainers.rows import MemoryRows, Rows

LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
"""The environment variables by which users, and joblib in its workers, ask for fewer threads."""


class _Blas:
    """BLAS's thread limit belongs to the process, so the last fit to finish must restore it."""

    def __init__(self) -> None:
        controller = ThreadpoolController()
        self.libraries = controller.select(user_api="blas")
        self.openmp = controller.select(user_api="openmp")
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def borrow(self) -> Iterator[int]:
        """Hold BLAS to one thread, and yield how many it was allowed (one, if already held)."""
        with self.lock:
            allowed = 1 if self.users else self._allowed()
            if not self.users:
                self.undo.enter_context(self.libraries.limit(limits=1))
            self.users += 1
        try:
            yield allowed
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.undo.close()

    def _allowed(self) -> int:
        if found := self.libraries.info():
            # Some libraries are built for one thread, so the least limit would say nothing.
            return max(info["num_threads"] for info in found)
        # threadpoolctl cannot see every BLAS, such as Apple's, so look for a limit elsewhere.
        settings = [os.environ.get(name, "").partition(",")[0] for name in LIMITS]
        limits = [int(setting) for setting in settings if setting.isdecimal() and int(setting)]
        limits += [info["num_threads"] for info in self.openmp.info()]
        return min(limits, default=numba.config.NUMBA_NUM_THREADS)


_BLAS = _Blas()


@contextmanager
def threaded(rows: Rows) -> Iterator[None]:
    """Give rows in memory as many threads as both BLAS and numba are allowed."""
    with _BLAS.borrow() as allowed:
        chunks = len(rows.chunks) if isinstance(rows, MemoryRows) else 1
        count = min(allowed, numba.config.NUMBA_NUM_THREADS, chunks)
        if count < 2 or not isinstance(rows, MemoryRows):
            yield
            return
        rows.pool = ThreadPoolExecutor(count)
        try:
            yield
        finally:
            rows.pool.shutdown(cancel_futures=True)
            rows.pool = None
