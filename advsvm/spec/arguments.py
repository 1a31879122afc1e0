"""Check the options of a call that are single values."""

import math
from numbers import Integral, Real

import numpy as np

from advsvm.errors import SpecError
from advsvm.spec.arrays import as_floats


def check_number(
    name: str, value: object, *, above: float = -math.inf, at_least: float = -math.inf
) -> None:
    """Refuse an option that is not a finite number within its bound."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (above < number < math.inf and number >= at_least):
        bound = f" > {above:g}" if above > -math.inf else ""
        bound += f" >= {at_least:g}" if at_least > -math.inf else ""
        raise SpecError(f"{name} must be a finite number{bound}, not {value!r}.")


def check_count(name: str, value: object) -> None:
    """Refuse an option that is not a positive integer."""
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise SpecError(f"{name} must be an integer >= 1, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse an option that is not one of ``choices``."""
    if not (np.isscalar(value) and value in choices):
        raise SpecError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_tolerance(tol: object) -> float:
    """Check a ``tol=`` argument."""
    value = as_floats(tol, "tol")
    if value.ndim or value <= 0:
        raise SpecError(f"tol must be a positive number, such as 1e-6, but it is {tol!r}.")
    return float(value)
