"""The classical SVM of one pair of classes, in the form that is stored and checked."""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.budget import TRAINER_SHARE
from advsvm.certify.families.classical import Bounds, KernelScores, kernel_bounds, linear_bounds
from advsvm.fitting.classical.polish import polish
from advsvm.fitting.classical.programs import Solution
from advsvm.fitting.classical.rows import KernelRows

CAPS = 10.0 ** np.arange(2, 17, 2)
"""A soft margin is the hard one once ``C`` exceeds every multiplier, so these are tried in turn.

They are divided by the squared length of the longest row. The multipliers add up to
``1 / margin²``, and beyond the last cap float64 would keep no digit of the scores.
"""

SPARES = 10.0 ** np.arange(-14, 1, 2)
"""Enlarging a model rounds it anew, so it grows by the least of these shares more that will do."""


@dataclass(frozen=True)
class Machine:
    """``θ = Σ dual_coefᵢ φ(xᵢ)``. For the linear kernel the model is ``coef``, that sum rounded."""

    dual_coef: np.ndarray
    coef: np.ndarray | None
    intercept: float
    squared_norm: float
    bounds: Bounds


def checked_machine(
    rows: KernelRows, y: np.ndarray, C: np.ndarray, solution: Solution, tol: float
) -> Machine:
    """The solution's model, with the checker's bounds."""
    machine = _machine(rows, y, C, solution, 1.0, afresh=False)
    if not rows.linear and not _meets(machine.bounds, tol):
        machine = _machine(rows, y, C, solution, 1.0, afresh=True)
    # Under a large C, rounding in the scores of rows on the margin can cost more than tol. A
    # slightly larger model clears them.
    shortfall = 1 - machine.bounds.margins.min()
    if not _meets(machine.bounds, tol) and 0 < shortfall < tol:
        larger = _machine(rows, y, C, solution, 1 + 2 * shortfall, afresh=True)
        return larger if larger.bounds.upper < machine.bounds.upper else machine
    return machine


def hard_margin_machine(
    rows: KernelRows, y: np.ndarray, C: np.ndarray, alpha: np.ndarray, tol: float
) -> Machine:
    """The best hard margin on the way from ``alpha``, which suits ``C``, the first of the `CAPS`.

    The upper bound is infinite if no model was found that separates the classes.
    """
    tried = []
    for growth in CAPS / CAPS[0]:
        solution = polish(alpha, y, growth * C, rows.block, rows.product, TRAINER_SHARE * tol, True)
        tried.append(_separating(rows, y, solution))
        if _meets(tried[-1].bounds, tol):
            break
        # The dual is largest at the multiple Σα / ‖θ‖², if the next cap allows that.
        total, most = solution.alpha.sum(), CAPS[1] / CAPS[0]
        overlap = total >= most * solution.squared_norm
        alpha = solution.alpha * (most if overlap else total / solution.squared_norm)
    return min(tried, key=lambda machine: (machine.bounds.upper, -machine.bounds.lower))


def _separating(rows: KernelRows, y: np.ndarray, solution: Solution) -> Machine:
    """The solution's model, enlarged until every margin is surely 1, if it separates at all."""
    C = np.full(len(y), np.inf)
    machine = _machine(rows, y, C, solution, 1.0, afresh=True)
    least = machine.bounds.margins.min()
    for spare in SPARES if least > 0 else ():
        machine = _machine(rows, y, C, solution, (1 + spare) / least, afresh=True)
        if machine.bounds.upper < np.inf:
            break
    return machine


def _meets(bounds: Bounds, tol: float) -> bool:
    return bounds.upper - bounds.lower <= tol * bounds.upper < np.inf


def _machine(
    rows: KernelRows, y: np.ndarray, C: np.ndarray, solution: Solution, factor: float, afresh: bool
) -> Machine:
    """The solution times ``factor``. Scores that are computed ``afresh`` carry less rounding."""
    alpha, coef = solution.alpha, None
    dual_coef, intercept = factor * y * alpha, factor * solution.intercept
    if rows.linear:
        coef = factor * (rows.X.T @ (y * alpha))
        intercept -= coef @ rows.centre
        bounds = linear_bounds(rows.originals, y, C, coef, intercept, alpha, rows.centre)
    else:
        scores = KernelScores(rows.matrix) if afresh else rows.scores
        bounds = kernel_bounds(scores, y, C, dual_coef, intercept, alpha)
    return Machine(dual_coef, coef, intercept, factor**2 * solution.squared_norm, bounds)
