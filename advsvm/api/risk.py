"""The worst case as a term in the user's own problem."""

import warnings
from functools import lru_cache

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from advsvm.certify.certificate import warn_unless_ok
from advsvm.certify.results import WorstCase
from advsvm.errors import UncertifiedWarning
from advsvm.reformulate.planner import compile_problem
from advsvm.solvers.diagnosis import refuse_empty
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.options import checked
from advsvm.spec.adversary import Adversary
from advsvm.spec.atoms import Risk
from advsvm.spec.problem import pose

_OPTIONS = checked("auto", None, tol=1e-6)
_MOST_UNSTACKED = 256  # matrices that get a constraint each, which spares the user a warning

# CVXPY picks a solver without seeing the cones inside an expression, but it does see these atoms.
_MARKERS = {
    "soc": lambda t: cp.norm(cp.hstack([t, 0])) <= 1,
    "psd": lambda t: cp.lambda_max(t * np.eye(2)) + cp.abs(t) <= 1,
    "exp": lambda t: cp.exp(t) + cp.abs(t) <= 2,
    "pow": lambda t: cp.power(t, 1.5, approx=False) <= 1,
}


def sup_expectation(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
) -> cp.Expression:
    """The worst-case expected loss, as a convex CVXPY expression in the loss's variables.

    The arguments are those of ``compile``. Reading ``.value`` runs ``worst_case`` at the
    variables' current values, as CVXPY does once after each solve. An ``UncertifiedWarning`` says
    when the expression is only an upper bound.

    Examples
    --------
    Scarf's newsvendor, who knows only the mean and variance of the demand:

    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> q = cp.Variable()
    >>> cost = sup_expectation(lambda z: cp.maximum(q - z, 5 * (z - q)), adv.MeanSquare(16), 10)
    >>> round(float(cp.Problem(cp.Minimize(cost)).solve()), 4), round(float(q.value), 2)
    (8.9443, 13.58)
    """
    problem = pose(loss, adversary, x, row_data)
    compiled = compile_problem(problem, form)
    program, theta = compiled.program, problem.loss.theta
    refuse_empty(problem)
    if program.relaxed:
        warnings.warn(
            "This expression is only known to be an upper bound, since it relaxes "
            f"{' and '.join(map(str, program.relaxed))}. After solving, worst_case on the same "
            "loss bounds it from both sides.",
            UncertifiedWarning,
            stacklevel=2,
        )
    M, offset = program.cost_map()
    cost = M @ compiled.problem.loss.coefficients() + offset
    y, constraints = program.set.unstacked(_MOST_UNSTACKED).dual(cost)
    kinds = sorted({cone.kind for cone in program.set.cones} & _MARKERS.keys())
    constraints += [_MARKERS[kind](cp.Variable()) for kind in kinds]
    objective = program.set.h / compiled.problem.n @ y + compiled.constant

    @lru_cache(maxsize=1)
    def at(_: bytes) -> WorstCase:
        return evaluate(problem.with_loss(problem.loss.numeric()), _OPTIONS)

    def value() -> float | None:
        if theta is not None and theta.value is None:
            return None
        result = at(b"" if theta is None else np.asarray(theta.value).tobytes())
        if np.isinf(result.value) and y.value is not None and _nearly(constraints[0], cost):
            warnings.warn(
                "The worst case is not bounded at exactly these values of your variables, but the "
                "solver's multipliers bound it within rounding of them. This value is the "
                "solver's, and is not certified.",
                UncertifiedWarning,
                stacklevel=2,
            )
            return objective.value
        if not program.relaxed:
            warn_unless_ok(result.certificate)
        return np.float64(result.value)

    return Risk.of(objective, constraints, value)


def _nearly(equality: cp.Constraint, cost: cp.Expression | np.ndarray) -> bool:
    size = np.abs(getattr(cost, "value", cost)).max()
    return np.abs(equality.expr.value).max() <= _OPTIONS.tol * size
