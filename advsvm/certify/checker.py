"""The one check of a candidate against the problem as written, and the certificate that it earns.

Both bounds are true for any candidate, so a fault in a solver or in a reformulation cannot make one
false. It widens the gap, or with arrays of the wrong shape raises an error.

``upper.py`` proves one bound, and ``lower.py`` the other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from advsvm.certify.budget import ZERO_ROUNDING
from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.certify.certificate import Certificate, judge
from advsvm.certify.lower import Lower, lower_bound
from advsvm.certify.reading import misread
from advsvm.certify.upper import Upper, upper_bound
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True)
class Bounds:
    """Both bounds on each row of a problem."""

    upper: Upper
    lower: Lower

    @classmethod
    def unknown(cls, n: int) -> "Bounds":
        upper = Upper(np.full(n, np.inf), np.zeros(n))
        return cls(upper, Lower(np.full(n, -np.inf), np.full(n, np.inf), np.zeros(n)))


def check(
    problem: Problem,
    candidate: Candidate,
    tol: float,
    multipliers: dict[Constraint, Array] | None = None,
) -> Bounds:
    """What a candidate proves. A side that it leaves out has an infinite bound.

    Its multipliers, or failing those the given ones, price any violation by its atoms.
    """
    unknown, (atoms, dual) = Bounds.unknown(problem.n), (candidate.atoms, candidate.dual)
    upper = unknown.upper if dual is None else upper_bound(problem, dual)
    if atoms is None:
        return Bounds(upper, unknown.lower)
    if dual is not None:
        multipliers = row_multipliers(problem, dual)
    return Bounds(upper, lower_bound(problem, atoms, multipliers or {}, tol))


def row_multipliers(problem: Problem, dual: DualPoint) -> dict[Constraint, Array]:
    """The multiplier of each moment on each row, ``(n, 1, size)``."""
    rows = problem.loss.groups(problem.n)[1] if dual.by_group else slice(None)
    multipliers = {}
    for c in problem.moments:
        given = dual.multipliers.get(c, np.zeros((1, 1, 1)))[: 1 if c.pooled else None, :1]
        given = given if len(given) == 1 else given[rows]
        multipliers[c] = np.broadcast_to(given, (problem.n, 1, c.slack.size))
    return multipliers


def mean_bounds(problem: Problem, bounds: Bounds) -> tuple[float, float]:
    """The lower and the upper bound on the mean over the rows, which lies among their values."""
    lower = np.fmax(problem.mean(bounds.lower.value).low, bounds.lower.value.min())
    upper = np.fmin(problem.mean(bounds.upper.value).high, bounds.upper.value.max())
    if problem.loss.probability and np.isfinite(upper):  # a probability is at most one
        upper = min(upper, problem.loss.b.high.max())
    return float(lower), float(upper)


def scale_of(problem: Problem, bounds: Bounds, tol: float) -> float:
    """What the gap is relative to: the value, or the loss's mean change if that is larger.

    Only numbers that the worst case touches enter. A value that may be exactly zero has no size,
    so there the rounding of the loss itself is allowed too.
    """
    if problem.loss.probability or problem.loss.subtracts_probability:
        return 1.0
    shares = problem.shares
    with np.errstate(invalid="ignore"):
        lower, upper = shares @ bounds.lower.value, shares @ bounds.upper.value
    scale = max(abs(upper) if np.isfinite(upper) else 0.0, shares @ bounds.lower.change)
    if lower <= 0 <= upper:
        scale = max(scale, ZERO_ROUNDING * (shares @ bounds.upper.rounding) / tol)
    return float(scale)


def certify(
    problem: Problem,
    bounds: Bounds,
    tol: float,
    hint: Callable[[], str],
    atoms: Atoms | None = None,
) -> Certificate:
    """The certificate of the mean over the rows. ``hint()`` leads its reason if it is not ``ok``.

    ``atoms``, those of the first rows, show where the reading of the problem matters most.
    """
    sample = problem if atoms is None else problem.take(np.arange(len(atoms.points)))
    if expression := misread(sample, atoms):
        reason = (
            f"advsvm's reading of {expression} differs from CVXPY's value of it, so nothing is "
            "proved. Spell it another way, and please report this."
        )
        return judge(-np.inf, np.inf, 0.0, tol=tol, hint=reason)
    (lower, upper), scale = mean_bounds(problem, bounds), scale_of(problem, bounds, tol)
    residual = bounds.lower.residual.max() if np.isfinite(lower) else 0.0
    if lower > upper:  # the distribution met only a perturbed spec, and gained by that
        lower = upper if lower - upper <= tol * scale else -np.inf
    certificate = judge(lower, upper, residual, tol=tol, scale=scale)
    return (
        certificate
        if certificate.ok
        else judge(lower, upper, residual, tol=tol, scale=scale, hint=hint())
    )
