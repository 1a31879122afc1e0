"""The one place where a user's numbers become float arrays."""

from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.frames import refuse_bad_column, refuse_disguised_numbers


def as_floats(
    value: Any, name: str, *, infinite: bool = False, missing: bool = False
) -> np.ndarray:
    """Return a checked float copy of a number, list, array, sparse matrix or table.

    It may hold infinities only with ``infinite``, and NaN only with ``missing``.
    """
    if isinstance(value, cp.Expression):
        raise SpecError(f"{name} must be numbers, not a CVXPY expression. Pass its .value.")
    refuse_disguised_numbers(value, name)
    try:
        array = np.asarray(value.toarray() if sp.issparse(value) else value)
        if value is None or array.dtype.kind not in "biufO":
            raise TypeError(f"got {value!r:.60}")
        array = array.astype(float, order="C")
    except (TypeError, ValueError) as error:
        refuse_bad_column(value, name, infinite=infinite)
        raise SpecError(f"{name} must be real numbers in a regular array ({error}).") from error
    if array.size == 0:
        raise SpecError(f"{name} is empty (shape {array.shape}). Pass at least one value.")
    bad = np.isnan(array) if infinite else np.isinf(array) if missing else ~np.isfinite(array)
    if bad.any():
        refuse_bad_column(value, name, infinite=infinite)
        what = "NaN" if np.isnan(array[bad]).any() else "an infinite value"
        where = f" at index {tuple(np.argwhere(bad)[0].tolist())}" if array.ndim else ""
        raise SpecError(f"{name} contains {what}{where}. Remove or replace it.")
    return array


def as_tolerance(tol: object) -> float:
    """Check a ``tol=`` argument."""
    value = as_floats(tol, "tol")
    if value.ndim or value <= 0:
        raise SpecError(f"tol must be a positive number, such as 1e-6, but it is {tol!r}.")
    return float(value)
