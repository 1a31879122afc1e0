"""Let Ctrl-C stop a solver that asks, at each iteration, whether it should stop.

Python handles a signal only while its main thread runs Python code. During a solve that means in
the solver's callback, where the exception would be swallowed.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

_POLL_SECONDS = 0.05  # on Windows, Ctrl-C does not end a wait that has no timeout


@contextmanager
def interruption() -> Iterator[Callable[[object], bool] | None]:
    """A callback that ignores its argument, and is true once a signal's handler has raised.

    That exception is raised again when the block ends. Only the main thread handles signals, so
    any other gets None.
    """
    if threading.current_thread() is not threading.main_thread():
        yield None
        return
    caught: list[BaseException] = []
    watcher = _watch(caught)
    next(watcher)
    yield watcher.send
    if caught:
        raise caught[0]


def run_cancellably(run: Callable[[], object], cancel: Callable[[], object]) -> None:
    """For a solver whose callback is not ours: run it in a thread, and wait in Python."""
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(run)
            while not running.done():
                wait([running], _POLL_SECONDS)
        except BaseException:
            cancel()
            raise
    running.result()


@contextmanager
def through_numba() -> Iterator[None]:
    """Numba wraps a Ctrl-C that comes while it returns an array in a ``SystemError``. Unwrap it."""
    try:
        yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


def _watch(caught: list[BaseException]) -> Generator[bool, object, None]:
    """A function would meet the signal on entry, before its ``try``. This resumes inside one."""
    while True:
        try:
            while True:
                yield bool(caught)
        except GeneratorExit:
            return
        except BaseException as error:
            caught.append(error)
