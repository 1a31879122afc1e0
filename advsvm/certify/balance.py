"""A lower bound on the worst case of every decision at once, from any distribution.

Credit each atom with one piece of the loss. The expected loss is then affine in the coefficients
``θ``, and no more than the true one. If the distribution is balanced, so that no allowed change of
``θ`` lowers that affine function, its value bounds them all. Under a ridge penalty the
weights need no balance, since the penalty limits what a slope in them can gain.
"""

import numpy as np

from advsvm.certify.budget import cancels
from advsvm.certify.candidate import Atoms
from advsvm.certify.dual_cones import inside_dual
from advsvm.certify.lower import Measurement
from advsvm.certify.ridge import Ridge
from advsvm.spec.decisions import Decisions
from advsvm.spec.interval import Array, Interval, concatenate, where
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint


def bound_on_all_decisions(
    problem: Problem,
    decisions: Decisions,
    atoms: Atoms,
    prices: Array,
    multipliers: dict[Constraint, Array],
    tol: float,
    ridge: Ridge | None = None,
) -> tuple[float, float]:
    """The bound and its residual. ``prices`` are multipliers for the limits on the decisions.

    With ``θ = T v + θ₀``, the expected loss is at least ``gain + slope·θ``. For ``y`` in the dual
    cones, every allowed ``v`` has ``y·(G v + h) >= 0``. So if ``Tᵀ slope = Gᵀ y``, the loss is at
    least ``gain + slope·θ₀ - h·y``. Nothing else limits ``v``, so that must hold to rounding.

    With a ``ridge`` the bound is on the loss plus that penalty, and ``v`` must begin with the
    differences ``W[1:] - W[0]``. Their imbalance ``g`` is paid for by Fenchel's inequality,
    ``g·v + penalty >= -conjugate(-g)``. The other decisions must still balance.
    """
    with np.errstate(all="ignore"):
        measured = Measurement(problem, atoms)
        residual = float(measured.worst_residual().max())
        slope, margin, sizes = credited_loss(measured, atoms)
        limits = decisions.limits
        y = inside_dual(limits, prices[None])
        imbalance = slope @ decisions.matrix - Interval(y) @ limits.G
        terms = sizes @ abs(decisions.matrix) + np.abs(y) @ abs(limits.G)

        value = margin + slope.dot(decisions.offset) - Interval(y).dot(limits.h)
        balanced = cancels(imbalance, terms)[0]
        if ridge:
            left_over = where(balanced, 0.0, imbalance[0])[: ridge.size]
            value, balanced = value - ridge.conjugate(-left_over), balanced[ridge.size :]
        lower = float((value - problem.mean(measured.discount(multipliers))).low[0])
        proved = residual <= tol and balanced.all() and np.isfinite(lower)
        return (lower, residual) if proved else (-np.inf, 0.0)


def credited_loss(measured: Measurement, atoms: Atoms) -> tuple[Interval, Interval, Array]:
    """The mean of the credited pieces, as its slope in ``θ`` and its value at zero.

    Also returns the sum of the sizes of the terms in each entry of that slope.
    """
    problem = measured.problem
    credited = atoms.pieces[:, None] == np.arange(problem.loss.count)[:, None]
    weights = (measured.weights * problem.exact_shares()[:, None])[:, None] * credited
    masses, moments = (
        weights.sum(axis=2).reshape(1, -1),
        (weights @ atoms.points).reshape(1, -1),
    )
    sizes = np.r_[(weights.mid @ np.abs(atoms.points)).ravel(), masses.mid.ravel()]

    credits = [moments, masses]
    if problem.loss.features:
        features = problem.enclose(atoms.points).flat(problem.loss.features)
        credits.append((weights @ features).reshape(1, -1))
        sizes = np.r_[sizes, (weights.mid @ np.abs(features.mid)).ravel()]

    to_theta, margins = problem.loss.credit_map(problem.n), problem.loss.offset_map(problem.n)[1]
    slope = concatenate(credits, 1) @ to_theta
    return slope, masses.dot(margins), sizes @ abs(to_theta)
