"""How the inner loops are compiled."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_LEAN = {"_nrt": False}


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile on first call, release the GIL, and cache on disk if any place is writable."""
    return _cached(function, _OPTIONS)


def lean_kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For one that makes no array. It counts no references to those that it is given, which for
    short loops would take longer than the arithmetic."""
    return _cached(function, _OPTIONS | _LEAN | {"no_cfunc_wrapper": True})


def subroutine(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that only a `lean_kernel` calls. Any other would free what it returns.

    Numba's cache watches only the kernel's own file. After editing a subroutine in another, delete
    the ``__pycache__`` beside the kernel.
    """
    return numba.njit(**_OPTIONS, **_LEAN, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def _cached(function: Callable[Arguments, Result], options: dict) -> Callable[Arguments, Result]:
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # numba found no directory for its cache
        return numba.njit(**options)(function)
