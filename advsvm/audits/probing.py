"""Find the affine map ``x @ J + offset`` that a function of rows amounts to, or refute it.

The offset is the value at the origin, and row ``j`` of ``J`` is a difference quotient along axis
``j``. An affine map has the same quotient for every step, so the step is a huge power of two: the
offset then costs the slope no digit. The map is then compared with the function on rows at every
distance from the data. Agreement is evidence, and no proof.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import scipy.sparse as sp

from advsvm.audits.layouts import Layout, as_matrix, stored_per_row
from advsvm.errors import TooLarge
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.interval import EPS, Array

Function = Callable[[Matrix], Matrix]
Jacobian = Iterable[tuple[slice, Matrix]]
"""Some rows of ``J`` at a time, since all of them may not fit in memory."""

STEP = 2.0**40
"""Of a difference quotient, in sizes of its column. This leaves float32 room to multiply."""

NEAREST, FURTHEST = -40, 64
"""The trial rows are from two to the first to two to the second power sizes away from the data."""

DOUBLE = 1024 * EPS
SINGLE = 64 * float(np.finfo(np.float32).eps)
"""What passes for rounding, as a share of the size of a sum's terms. Sums may be very long."""

RAYS, BEND = 4, 1e-3
"""A function that bends by this share along so many rays is not worth a call for every column."""

ENTRIES_AT_ONCE = 2**22
FEWEST_TRIALS, MOST_TRIALS = 12, 256
"""Pairs of trial rows. Wide rows get fewer, to stay near `ENTRIES_AT_ONCE`."""


class NotAffine(Exception):
    """The message completes a sentence whose subject is the function."""


@dataclass(frozen=True)
class Affine:
    """The scores ``x @ W.T + intercept``.

    The code that they were read from may round them by ``abs(x) @ W_error.T + intercept_error``.
    """

    W: Array
    intercept: Array
    W_error: Array
    intercept_error: Array

    @classmethod
    def zero(cls, d: int) -> "Affine":
        return cls(np.zeros((1, d)), np.zeros(1), np.zeros((1, d)), np.zeros(1))

    @classmethod
    def stacked(cls, parts: list["Affine"]) -> "Affine":
        return cls(*(np.concatenate([vars(p)[f.name] for p in parts]) for f in fields(cls)))

    def __call__(self, rows: Matrix) -> Array:
        return rows @ self.W.T + self.intercept

    def rounding(self, rows: Matrix) -> Array:
        return abs(rows) @ self.W_error.T + self.intercept_error


def call(method: Callable[[object], object], layout: Layout, rows: Matrix) -> Matrix:
    """What a method of an estimator gives for these rows."""
    return numbers_from(lambda: method(layout.holding(rows)), rows.shape[0])


def numbers_from(compute: Callable[[], object], count: int) -> Matrix:
    """The ``count`` rows of numbers that someone else's code should give."""
    try:
        values = as_matrix(compute())
    except MemoryError as error:
        raise TooLarge(
            f"The model ran out of memory on {count:,} rows ({error}). Transform X yourself, and "
            "audit the last step on the result."
        ) from None
    except Exception as error:
        raise NotAffine(f"gives no numbers for some finite rows ({error!r:.200})") from error
    if count == 1 and values.shape[1] == 1:  # some estimators return a single row flat
        values = values.T
    if values.shape[0] != count:
        raise NotAffine("changes the number of rows")
    return values


def trial_rows(sample: Array) -> Array:
    """Pairs of rows on opposite sides of a row of the ``sample``, or of the origin."""
    d, sizes = sample.shape[1], np.abs(sample).max(axis=0)
    count = int(np.clip(ENTRIES_AT_ONCE // (4 * d), FEWEST_TRIALS, MOST_TRIALS))
    rng = np.random.default_rng(0)
    # Cubes crowd the exponents near zero, where a step is most likely to have a kink.
    exponents = np.linspace(np.cbrt(NEAREST), np.cbrt(FURTHEST), count) ** 3
    moves = rng.uniform(0.5, 1, (count, d)) * rng.choice([-1, 1], (count, d))
    moves *= 2 ** exponents[:, None]
    centres = sample[np.arange(count) // 2 % len(sample)]
    centres[1::2] = 0
    moves[::2] *= np.where(sizes > 0, sizes, 1)
    moves[1::2] *= np.maximum(sizes, 1)
    return np.vstack([centres + moves, centres - moves])


def _precision(function: Function, rows: Array, values: Array) -> Array:
    """`SINGLE` for each column of ``values`` that went through float32, and else `DOUBLE`.

    The type of the result does not tell: it may have been converted back, or joined with others.
    """
    ends_single = (values.astype(np.float32) == values).all(axis=0)
    fractions, exponents = np.frexp(rows[-2:])  # the rows themselves may overflow in float32
    shortened = np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents)
    starts_single = (dense(function(shortened)) == values[-2:]).all(axis=0)
    return np.where(ends_single | starts_single, SINGLE, DOUBLE)


def compose(
    scores: Affine, function: Function, sample: Array, special: Array, thin: bool
) -> Affine:
    """The ``scores`` of what the function returns, as scores of what it is given.

    ``sample`` has some rows of the data. The ``special`` numbers are tried in every column, and
    ``thin`` says that the function takes sparse rows. Raises `NotAffine`.
    """
    used = np.flatnonzero(scores.W.any(axis=0))  # the others may be anything

    def f(rows: Matrix) -> Matrix:
        values = function(rows)
        if values.shape[1] != scores.W.shape[1]:
            raise NotAffine("gives a number of columns that depends on the rows")
        return values if len(used) == values.shape[1] else values[:, used]

    d, sizes = sample.shape[1], np.abs(sample).max(axis=0)
    rows = np.vstack([sample, np.outer(special, np.ones(d)), trial_rows(sample)])
    values = dense(f(rows))
    offset = dense(f(np.zeros((1, d))))[0]
    if not (np.isfinite(values).all() and np.isfinite(offset).all()):
        raise NotAffine("gives NaN or infinity at some finite rows")
    share = _precision(f, rows, values)
    # The first row comes again on its own, for a function that looks at the whole batch.
    rows, values = np.vstack([rows, rows[:1]]), np.vstack([values, dense(f(rows[:1]))])

    W, steps = scores.W[:, used], STEP * 2 ** np.ceil(np.log2(np.maximum(sizes, 1)))
    errors = scores.W_error[:, used] + np.abs(W) * share
    for jacobian in _jacobians(f, offset, steps, thin):
        new_W, new_errors = np.zeros((2, len(W), d))
        misses, terms = values - offset, np.tile(np.abs(offset), (len(rows), 1))
        for axes, J in jacobian:
            new_W[:, axes], new_errors[:, axes] = W @ J.T, errors @ abs(J).T
            misses -= rows[:, axes] @ J
            terms += (np.abs(rows[:, axes]) + sizes[axes]) @ abs(J)
        wrong = ~(np.abs(misses) <= share * terms).all(axis=1)
        if not wrong.any():
            rounding = scores.intercept_error + errors @ np.abs(offset) + new_errors @ sizes
            return Affine(new_W, scores.intercept + W @ offset, new_errors, rounding)
    if (np.abs(values[-1] - values[0]) > share * terms[0]).any():
        raise NotAffine("gives a row other values when it comes in another batch")
    raise NotAffine("is not affine" + _where(f, sample))


def _jacobians(f: Function, offset: Array, steps: Array, thin: bool) -> Iterator[Jacobian]:
    """First a cheap guess. Then the whole matrix, unless the function bends along some rays."""
    yield _one_input_each(f, offset, steps)
    rays = steps * np.random.default_rng(0).uniform(-1, 1, (RAYS, len(steps)))
    whole, half = np.split(dense(f(np.vstack([rays, rays / 2]))) - offset, 2)
    if (np.abs(whole - 2 * half) <= BEND * (np.abs(whole).max(axis=0) + np.abs(offset))).all():
        yield _axis_by_axis(f, offset, steps, thin)


def _one_input_each(f: Function, offset: Array, steps: Array) -> Jacobian:
    """A guess from two rows, which is right if no output depends on more than one input.

    The second row steps ``j + 1`` times as far along axis ``j``, so a ratio names that input.
    """
    d, m = len(steps), len(offset)
    first, second = dense(f(np.array([steps, steps * np.arange(1, d + 1)]))) - offset
    inputs = np.nan_to_num(second / first).round().clip(1, d).astype(int) - 1
    yield slice(None), sp.csr_array((first / steps[inputs], (inputs, np.arange(m))), (d, m))


def _axis_by_axis(f: Function, offset: Array, steps: Array, thin: bool) -> Jacobian:
    """One row for each axis, in batches that are sized by the memory that the last one took."""
    d, start, count = len(steps), 0, 1
    while start < d:
        axes = slice(start, min(start + count, d))
        count = axes.stop - start
        rows = sp.diags_array(steps[axes], offsets=start, shape=(count, d), format="csr")
        values = f(rows)
        if sp.issparse(values):
            rises = values - sp.csr_array(np.ones((count, 1))) @ sp.csr_array(offset[None])
        else:
            rises = values - offset
        yield axes, sp.diags_array(1 / steps[axes]) @ rises
        start, count = axes.stop, ENTRIES_AT_ONCE // max(stored_per_row(rises), 1 if thin else d)
        count = max(count, 1)


def _where(f: Function, sample: Array) -> str:
    """More words, if the function does look affine between the rows of the sample."""
    ends = dense(f(sample))
    middles = dense(f((sample[1:] + sample[:-1]) / 2))
    straight = np.abs(2 * middles - ends[1:] - ends[:-1]) <= SINGLE * np.ptp(ends, axis=0)
    hidden = len(sample) > 1 and straight.all()
    return " beyond the data, where the adversary may move a row" if hidden else ""
