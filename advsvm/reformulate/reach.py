"""How far each coordinate can move on its own before it has spent the slack of a constraint."""

from collections.abc import Callable

import numpy as np

from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

_EXPONENTS = 512  # distances are powers of two, from 2**-512 to 2**512
_ENTRIES_AT_ONCE = 2**16  # so that the temporaries stay in the cache


def reach(
    problem: Problem, centre: Array, constraints: list[Constraint], signs: tuple[int, ...]
) -> Array:
    """The distances ``(n, d)``, for moves that take each of the ``signs`` with equal odds.

    A slack that is zero at the centre sets no distance. Where none does, it is infinite.
    """
    n, d = centre.shape
    if not constraints:
        return np.full((n, d), np.inf)
    at_centre = problem.enclose(Interval.rounded(centre[:, None]))
    start = _entries(constraints, lambda slack: at_centre.flat(slack).mid)
    noise = _entries(constraints, lambda slack: at_centre.flat(slack).radii)
    start = np.where(np.abs(start) > noise, start, np.nan)
    size = max(node.size for c in constraints for node in c.slack.walk() if node.random)
    parts = np.array_split(np.arange(n * d), min(n * d, 1 + n * d * size // _ENTRIES_AT_ONCE))
    found = []
    for rows, axes in (np.divmod(part, d) for part in parts):
        found.append(
            _bisect(problem.take(rows), centre[rows], start[rows], axes, constraints, signs)
        )
    return np.concatenate(found).reshape(n, d)


def _bisect(
    problem: Problem,
    centre: Array,
    start: Array,
    axes: Array,
    constraints: list[Constraint],
    signs: tuple[int, ...],
) -> Array:
    every = np.arange(len(axes))
    points = np.repeat(centre[:, None], len(signs), axis=1)
    weights = np.full(points.shape[:2], 1 / len(signs))
    equation = np.hstack([np.full(_count(c), c.relation == "==") for c in constraints])
    exponent, jump = np.full(len(axes), -_EXPONENTS), _EXPONENTS
    while jump:
        points[every, :, axes] = centre[every, axes, None] + np.outer(
            2.0 ** (exponent + jump), signs
        )
        with np.errstate(invalid="ignore"):
            spent = start - _entries(constraints, problem.on(points, weights).flat)
        fits = (np.where(equation, np.abs(spent), spent) <= np.abs(start)) | ~np.isfinite(start)
        exponent, jump = exponent + jump * fits.all(axis=1), jump // 2
    # Beyond half of the range, a square overflows before any slack is spent.
    return np.where(np.abs(exponent) < _EXPONENTS // 2, 2.0**exponent, np.inf)


def _count(c: Constraint) -> int:
    return c.slack.shape[0] if c.semidefinite else c.slack.size


def _entries(constraints: list[Constraint], value: Callable[[Node], Array]) -> Array:
    """All the slacks side by side. Of a matrix inequality, only the diagonal counts."""
    slacks = [value(c.slack)[:, 0, :: _count(c) + 1 if c.semidefinite else 1] for c in constraints]
    return np.hstack(slacks)
