"""How the inner loops are compiled."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile on first call, release the GIL, and cache on disk if any place is writable."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # numba found no directory for its cache
        return numba.njit(**_OPTIONS)(function)


def subroutine(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that only kernels call, and that makes no array.

    It counts no references to its arguments, which would take longer than its arithmetic. So it
    may return arrays only to another subroutine: a kernel would free them.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**_OPTIONS, **options)(function)
