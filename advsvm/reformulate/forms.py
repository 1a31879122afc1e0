"""Affine forms: the entries of an expression on many lines, in terms of shared columns.

A form is a sparse matrix with one row for each line and entry. Column 0 holds the constant.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array

Form: TypeAlias = sp.csr_array


def row_of(form: Form) -> Array:
    """The row of each stored coefficient."""
    return np.repeat(np.arange(form.shape[0]), np.diff(form.indptr))


def constant(values: Array) -> Form:
    values = np.ravel(values)
    used = values != 0
    indptr = np.concatenate([[0], np.cumsum(used)])
    return Form((values[used], np.zeros(indptr[-1], int), indptr), (len(values), 1))


def constants(form: Form) -> Array:
    first = form.indices == 0
    return np.bincount(row_of(form)[first], form.data[first], form.shape[0]).astype(float)


def only(form: Form, keep: Array) -> Form:
    """The form with some of its stored coefficients."""
    indptr = np.concatenate([[0], np.cumsum(keep)])[form.indptr]
    return Form((form.data[keep], form.indices[keep], indptr), form.shape)


def scaled(form: Form, factors: Array) -> Form:
    """Multiply each row by its own factor."""
    factors = np.ravel(factors)[row_of(form)]
    data = np.where(factors == 0, 0, form.data) * factors
    return only(Form((data, form.indices, form.indptr), form.shape), data != 0)


def total(forms: Sequence[Form]) -> Form:
    width = max(form.shape[1] for form in forms)
    return sum((widen(form, width) for form in forms[1:]), widen(forms[0], width))


def widen(form: Form, width: int) -> Form:
    if form.shape[1] == width:
        return form
    return Form((form.data, form.indices, form.indptr), (form.shape[0], width))


def positive(sizes: Array) -> Array:
    """Sizes that are safe to divide by."""
    return np.where(sizes > 0, sizes, 1.0)
