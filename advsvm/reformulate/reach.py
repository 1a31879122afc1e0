"""How far each coordinate can move on its own before it has spent the slack of a constraint."""

from collections.abc import Callable

import numpy as np

from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

_EXPONENTS = 512  # distances are powers of two, from 2**-512 to 2**512
_ENTRIES_AT_ONCE = 2**16  # so that the temporaries stay in the cache
_STEPS_AT_ONCE, _FEW_ENTRIES = 5, 64
"""For so few entries, an evaluation costs hardly more at all 31 exponents that five steps of a
bisection could try than at one. The steps must divide the ten that it takes in all."""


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
    steps = _STEPS_AT_ONCE if n * d * size <= _FEW_ENTRIES else 1
    found = []
    for part in parts:
        rows, axes = np.divmod(part.repeat(2**steps - 1), d)
        fits = _test(problem.take(rows), centre[rows], start[rows], axes, constraints, signs)
        found.append(_bisect(fits, len(part), steps))
    return np.concatenate(found).reshape(n, d)


def _test(
    problem: Problem,
    centre: Array,
    start: Array,
    axes: Array,
    constraints: list[Constraint],
    signs: tuple[int, ...],
) -> Callable[[Array], Array]:
    """A test of whether each row may move along its axis by two to the power of its exponent."""
    every = np.arange(len(axes))
    points = np.repeat(centre[:, None], len(signs), axis=1)
    weights = np.full(points.shape[:2], 1 / len(signs))
    equation = np.hstack([np.full(_count(c), c.relation == "==") for c in constraints])

    def fits(exponents: Array) -> Array:
        points[every, :, axes] = centre[every, axes, None] + np.outer(2.0**exponents, signs)
        with np.errstate(invalid="ignore"):
            spent = start - _entries(constraints, problem.on(points, weights).flat)
        within = np.where(equation, np.abs(spent), spent) <= np.abs(start)
        return np.all(within | ~np.isfinite(start), axis=1)

    return fits


def _bisect(fits: Callable[[Array], Array], count: int, steps: int) -> Array:
    """The longest of ``count`` distances that fit. One test serves so many ``steps``."""
    every, multiples = np.arange(count), np.arange(1, 2**steps)
    exponent, width = np.full(count, -_EXPONENTS), 2 * _EXPONENTS
    while width > 1:
        width //= 2**steps
        passed = fits((exponent[:, None] + width * multiples).ravel()).reshape(count, -1)
        multiple = np.zeros(count, int)
        for jump in 2 ** np.arange(steps)[::-1]:
            multiple += jump * passed[every, multiple + jump - 1]
        exponent += width * multiple
    # Beyond half of the range, a square overflows before any slack is spent.
    return np.where(np.abs(exponent) < _EXPONENTS // 2, 2.0**exponent, np.inf)


def _count(c: Constraint) -> int:
    return c.slack.shape[0] if c.semidefinite else c.slack.size


def _entries(constraints: list[Constraint], value: Callable[[Node], Array]) -> Array:
    """All the slacks side by side. Of a matrix inequality, only the diagonal counts."""
    slacks = [value(c.slack)[:, 0, :: _count(c) + 1 if c.semidefinite else 1] for c in constraints]
    return np.hstack(slacks)
