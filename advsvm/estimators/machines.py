"""The classical SVM of one pair of classes, in the form that is stored and checked."""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.classical import Bounds, KernelScores, kernel_bounds, linear_bounds
from advsvm.duality.svm import Solution
from advsvm.estimators.kernel_rows import KernelRows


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


def _meets(bounds: Bounds, tol: float) -> bool:
    return bounds.upper - bounds.lower <= tol * bounds.upper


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
