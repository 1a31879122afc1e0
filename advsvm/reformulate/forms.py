"""Affine forms: the entries of an expression on many lines, in terms of shared columns.

A form is a sparse matrix with one row for each line and entry. Column 0 holds the constant.
"""

from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array
from advsvm.spec.sparse import Sparse

Form: TypeAlias = Sparse


def row_of(matrix: sp.csr_array) -> Array:
    """The row of each stored coefficient."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def constant(values: Array) -> Form:
    return Form.read(values.reshape(-1, 1))


def constants(form: Form) -> Array:
    first, values = form.col == 0, np.zeros(form.shape[0])
    values[form.row[first]] = form.data[first]
    return values


def scaled(form: Form, factors: Array) -> Form:
    """Multiply each row by its own factor."""
    factors = factors.ravel()[form.row]
    return form.with_data(np.where(factors == 0, 0, form.data) * factors)


def positive(sizes: Array) -> Array:
    """Sizes that are safe to divide by."""
    return np.where(sizes > 0, sizes, 1.0)
