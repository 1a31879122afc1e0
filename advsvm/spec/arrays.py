"""The one place where a user's numbers become float arrays."""

from math import prod
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from advsvm.errors import SpecError
from advsvm.memory import FEWER, FLOAT_BYTES, check_memory
from advsvm.spec.frames import refuse_bad_column, refuse_disguised_numbers

_COPIES = 3  # an array is made, converted and checked, and each step holds one

MatrixLike: TypeAlias = ArrayLike | sp.sparray | sp.spmatrix
"""Rows as a user holds them. Tables and Dask arrays count as ``ArrayLike``."""

Matrix: TypeAlias = np.ndarray | sp.csr_array
"""Rows of float64, which stay sparse if they were."""


def as_floats(
    value: Any, name: str, *, infinite: bool = False, missing: bool = False
) -> np.ndarray:
    """Return a checked float copy of a number, list, array, sparse matrix or table.

    It may hold infinities only with ``infinite``, and NaN only with ``missing``.
    """
    if isinstance(value, cp.Expression):
        raise SpecError(f"{name} must be numbers, not a CVXPY expression. Pass its .value.")
    refuse_disguised_numbers(value, name)
    if sp.issparse(value):
        check_dense(prod(value.shape), f"{name} as a dense array", FEWER)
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


def dense(matrix: Matrix) -> np.ndarray:
    """A sparse or dense matrix as a float array."""
    if isinstance(matrix, sp.sparray | sp.spmatrix):
        matrix = matrix.toarray()
    return np.asarray(matrix, dtype=np.float64)


def check_dense(entries: int, what: str, remedy: str) -> None:
    """Refuse to make a dense array of so many floats, if it would not fit in memory."""
    check_memory(_COPIES * FLOAT_BYTES * entries, what, remedy)
