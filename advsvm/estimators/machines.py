"""The classical SVM of one pair of classes, in the form that is stored and checked."""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.classical import Bounds, kernel_bounds, linear_bounds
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
    """The solution's model, with the checker's bounds.

    Under a large ``C``, rounding in the scores of rows on the margin can cost more than ``tol``. A
    slightly larger model clears them.
    """
    machine = _machine(rows, y, C, solution, 1.0)
    bounds = machine.bounds
    shortfall = 1 - bounds.margins.min()
    if bounds.upper - bounds.lower > tol * bounds.upper and 0 < shortfall < tol:
        larger = _machine(rows, y, C, solution, 1 + 2 * shortfall)
        return larger if larger.bounds.upper < bounds.upper else machine
    return machine


def _machine(
    rows: KernelRows, y: np.ndarray, C: np.ndarray, solution: Solution, factor: float
) -> Machine:
    dual_coef, intercept = factor * y * solution.alpha, factor * solution.intercept
    if rows.linear:
        coef = rows.X.T @ dual_coef
        intercept -= coef @ rows.centre
        bounds = linear_bounds(rows.originals, y, C, coef, intercept, solution.alpha, rows.centre)
    else:
        coef, bounds = None, kernel_bounds(rows.matrix, y, C, dual_coef, intercept, solution.alpha)
    return Machine(dual_coef, coef, intercept, factor**2 * solution.squared_norm, bounds)
