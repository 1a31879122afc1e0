"""The greatest value of polynomials in one variable on intervals, from above.

On ``[a, a + h]``, a polynomial is at most its value at ``a`` plus the positive terms of its Taylor
series there, taken at ``h``. Intervals are subdivided until that is no more than a value which the
polynomial takes somewhere, to rounding.
"""

import numpy as np
from scipy.special import comb

from advsvm.spec.evaluation import LIBRARY_ERROR
from advsvm.spec.interval import EPS, Array, Interval

PARTS = 16
"""Into which an interval is divided in each round. That gains two digits near a maximum."""

MOST_ROUNDS, MOST_INTERVALS = 40, 2**16
"""Where the work stops. The bound is true after any round."""


def greatest(coefficients: Interval, low: Array, high: Array) -> Array:
    """For ``coefficients`` ``(..., degree + 1)`` from the constant up, and ends ``(...)``."""
    sides = []
    for sign, start, end in [(1.0, low, high), (-1.0, -high, -low)]:
        mirrored = Interval(coefficients.mid * sign ** np.arange(coefficients.shape[-1]))
        c = Interval(mirrored.mid, coefficients.radius).high
        used, values = end >= np.maximum(start, 0), np.full(low.shape, -np.inf)
        values[used] = _on_positive_axis(c[used], np.maximum(start, 0)[used], end[used])
        sides.append(values)
    return np.maximum(*sides)


def _on_positive_axis(c: Array, start: Array, end: Array) -> Array:
    end = np.minimum(end, np.maximum(start, _falls_from(c)))
    finite = np.isfinite(end) & np.isfinite(c).all(axis=1)
    bound, reached = np.where(finite, -np.inf, np.inf), np.full(len(c), -np.inf)
    owner, start, end = np.flatnonzero(finite), start[finite], end[finite]
    for rounds in range(MOST_ROUNDS + 1):
        value, top = _taylor_bound(c[owner], start, end)
        np.fmax.at(reached, owner, value.high)
        settled = (top <= reached[owner] + 2 * value.radius) | (end - start <= PARTS * EPS * end)
        settled |= rounds == MOST_ROUNDS or (~settled).sum() > MOST_INTERVALS
        np.maximum.at(bound, owner[settled], top[settled])
        if settled.all():
            break
        cuts = np.linspace(start[~settled], end[~settled], PARTS + 1, axis=1)
        owner, start, end = (
            np.repeat(owner[~settled], PARTS),
            cuts[:, :-1].ravel(),
            cuts[:, 1:].ravel(),
        )
    return bound


def _falls_from(c: Array) -> Array:
    """A point beyond which each polynomial does not rise: Kioustelidis's bound on its derivative.

    There, the term ``j`` places below a negative leading one is at most ``2⁻ʲ`` of it.
    """
    slope = c[:, 1:] * np.arange(1, c.shape[1])
    places = np.arange(slope.shape[1])
    top = np.where(slope != 0, places, 0).max(axis=1, keepdims=True)
    leading = np.take_along_axis(slope, top, axis=1)
    roots = np.where(slope > 0, (slope / -leading) ** (1 / np.maximum(top - places, 1)), 0)
    return np.where(leading[:, 0] > 0, np.inf, 2 * roots.max(axis=1))


def _taylor_bound(c: Array, start: Array, end: Array) -> tuple[Interval, Array]:
    """The value at ``start``, and a bound on ``[start, end]``, where neither is negative."""
    j = np.arange(c.shape[1])
    shift = comb(j, j[:, None]).round() * (start[:, None] ** j)[:, np.maximum(j - j[:, None], 0)]
    series = Interval.rounded(shift, LIBRARY_ERROR + 1).dot(c[:, None])
    lengths = Interval.rounded((end - start)[:, None] ** j[1:], LIBRARY_ERROR + j[1:])
    top = (series[:, 0] + lengths.dot(np.maximum(series[:, 1:].high, 0))).high
    return series[:, 0], np.where(np.isnan(top) | ~np.isfinite(series.mid).all(axis=1), np.inf, top)
