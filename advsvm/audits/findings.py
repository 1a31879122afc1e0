"""Chunks of rows are certified one by one, and their bounds add up to those of the mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from advsvm.certify.certificate import Certificate, judge
from advsvm.certify.results import WorstCase
from advsvm.errors import AdvsvmError
from advsvm.spec.interval import EPS, Array, Interval

IN_CHUNK = "In the chunk that starts at row {}: {}"


@dataclass(frozen=True)
class Finding:
    """All that leaves an audited chunk. ``price`` is the multiplier of a pooled budget."""

    bounds: Certificate
    scale: float
    attained: bool
    form: str
    price: float = np.nan

    @classmethod
    def of(cls, result: WorstCase, price: float = np.nan) -> "Finding":
        return cls(result.certificate, result._scale, result.attained, result.form, price)


def combine(found: list[Finding], sizes: Array, tol: float, upper: float | None = None) -> Finding:
    """That of all the rows, from chunks of these ``sizes``.

    Chunks that share a budget might have split it otherwise, and so need an ``upper`` bound.
    """
    shares, starts = sizes / sizes.sum(), sizes.cumsum() - sizes
    if upper is None:
        upper = float(weighted_mean(shares, [f.bounds.upper for f in found]).high)
    lower = float(weighted_mean(shares, [f.bounds.lower for f in found]).low)
    scale = float(shares @ [f.scale for f in found])
    faults = (IN_CHUNK.format(s, f.bounds.reason) for s, f in zip(starts, found) if not f.bounds.ok)
    notes = (f.bounds.covers for f in found if f.bounds.covers)
    residual = max(f.bounds.residual for f in found)
    hint, covers = next(faults, None), next(notes, None)
    bounds = judge(lower, upper, residual, tol=tol, scale=scale, hint=hint, covers=covers)
    form = ", ".join(sorted({f.form for f in found}))
    return Finding(bounds, scale, all(f.attained for f in found), form)


def weighted_mean(shares: Array, values: list[float] | Array) -> Interval:
    """The mean of the chunks' values. The shares were rounded once."""
    rounding = (len(shares) + 1) * EPS * (shares @ np.abs(values))
    return Interval(shares @ values, rounding if np.isfinite(rounding) else 0.0)


@contextmanager
def in_chunk(start: int) -> Iterator[None]:
    """Say where an error arose, since it counts the rows from the start of its chunk."""
    try:
        yield
    except AdvsvmError as error:
        raise type(error)(IN_CHUNK.format(start, error)) from error
