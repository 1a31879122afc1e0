"""The classical SVM on arrays: its two quadratic programs, its intercept and its objectives.

Throughout, ``y`` is in {-1, +1}, ``C`` has one entry per row, and ``scores`` holds ``φ(xᵢ)·θ`` for
``θ = Σ αᵢ yᵢ φ(xᵢ)``.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SolveError
from advsvm.solvers.backend import solve


class SVMPrograms(NamedTuple):
    """The SVM's two quadratic programs, as plain ``cp.Problem``s with one optimal value."""

    primal: cp.Problem
    dual: cp.Problem


def programs(features: np.ndarray | sp.sparray, y: np.ndarray, C: np.ndarray) -> SVMPrograms:
    """Both programs, for the rows ``φ(xᵢ)`` of ``features``. An infinite ``C`` allows no loss."""
    n, d = features.shape
    theta, intercept = cp.Variable(d, name="theta"), cp.Variable(name="intercept")
    loss, alpha = cp.Variable(n, name="loss"), cp.Variable(n, name="alpha")
    margins, ridge = cp.multiply(y, features @ theta + intercept), cp.sum_squares(theta) / 2
    gain = cp.Maximize(cp.sum(alpha) - cp.sum_squares(features.T @ cp.multiply(y, alpha)) / 2)
    if np.isinf(C).all():
        primal = cp.Problem(cp.Minimize(ridge), [margins >= 1])
        return SVMPrograms(primal, cp.Problem(gain, [alpha >= 0, y @ alpha == 0]))
    primal = cp.Problem(cp.Minimize(C @ loss + ridge), [loss >= 1 - margins, loss >= 0])
    return SVMPrograms(primal, cp.Problem(gain, [alpha >= 0, alpha <= C, y @ alpha == 0]))


def solve_program(
    form: str, features: np.ndarray | sp.sparray, y: np.ndarray, C: np.ndarray
) -> np.ndarray:
    """``α`` from the "primal" or the "dual" program, with entries near a bound moved onto it."""
    if isinstance(features, np.ndarray):  # the intercept absorbs a shift, so α stays the same
        features = features - features.mean(axis=0)
    size = float(np.sqrt((features * features).sum() / len(y))) or 1.0
    problem = getattr(programs(features / size, y, C * size**2), form)
    status = solve(problem, tol_infeas_rel=0.0)  # both programs always have an optimum
    found = (
        problem.constraints[0].dual_value if form == "primal" else problem.var_dict["alpha"].value
    )
    if found is None or not np.isfinite(found).all():
        raise SolveError(
            f'The solver gave up on the SVM\'s {form} program ({status}). Try form="auto", a '
            "smaller C, or standardised features."
        )
    alpha = found / size**2
    return np.where(alpha < 1e-6 * alpha.max(), 0, np.where(alpha > (1 - 1e-6) * C, C, alpha))


def best_intercept(scores: np.ndarray, y: np.ndarray, C: np.ndarray) -> float:
    """The intercept that minimises the hinge loss, or the middle of the interval that does.

    The loss starts with slope ``-Σ C`` over the positive rows, and each kink ``yᵢ - scoreᵢ`` adds
    its ``Cᵢ``. No multiplier need be strictly inside its box.
    """
    kinks = y - scores
    order = kinks.argsort()
    level = C @ (y > 0)
    ends = C[order].cumsum().searchsorted([level * (1 - 1e-12), level * (1 + 1e-12)])
    first, last = kinks[order.take(ends, mode="clip")]
    return float(first + last) / 2


class Solution(NamedTuple):
    """Multipliers, the model they give, and estimates of the two objectives there.

    The estimates steer the polishing. The bounds of a certificate come from the checker.
    """

    alpha: np.ndarray
    intercept: float
    margins: np.ndarray  # yᵢ (φ(xᵢ)·θ + intercept)
    squared_norm: float  # of θ
    lower: float
    upper: float


def evaluate(alpha: np.ndarray, scores: np.ndarray, y: np.ndarray, C: np.ndarray) -> Solution:
    """The primal objective at ``θ``, and the dual one at ``α``, which must be in its box."""
    intercept = best_intercept(scores, y, C)
    margins = y * (scores + intercept)
    squared_norm = max(float((alpha * y) @ scores), 0.0)
    upper = float(C @ np.maximum(1 - margins, 0)) + squared_norm / 2
    lower = alpha.sum() - squared_norm / 2
    return Solution(alpha, intercept, margins, squared_norm, lower, upper)
