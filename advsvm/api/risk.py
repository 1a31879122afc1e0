"""The worst case as a term in the user's own problem."""

from dataclasses import dataclass
from functools import lru_cache

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from advsvm.api.sweeps import Sweep
from advsvm.certify.certificate import warn_unless_ok
from advsvm.certify.results import WorstCase
from advsvm.errors import NotEnoughMemory, UncertifiedWarning, warn
from advsvm.memory import fits, within_memory
from advsvm.reformulate.planner import compile_problem
from advsvm.reformulate.sizes import Size
from advsvm.solvers.catalogue import traits_of
from advsvm.solvers.diagnosis import refuse_empty
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.options import checked
from advsvm.spec.adversary import Adversary
from advsvm.spec.atoms import Risk, solution_is_being_stored
from advsvm.spec.bounds import parameters_of, pose_template
from advsvm.spec.parameters import fingerprint
from advsvm.spec.problem import Problem
from advsvm.spec.trees import read_by_value

_OPTIONS = checked("auto", None, tol=1e-6)
_MOST_UNSTACKED = 256  # matrices that get a constraint each, which spares the user a warning

# CVXPY picks a solver without seeing the cones inside an expression, but it does see these atoms.
# It offers SCS no problem that seems to have no constraint, so linear cones need a marker too.
_MARKERS = {
    "nonneg": lambda t: cp.abs(t) <= 1,
    "soc": lambda t: cp.norm(cp.hstack([t, 0])) <= 1,
    "psd": lambda t: cp.lambda_max(t * np.eye(2)) + cp.abs(t) <= 1,
    "exp": lambda t: cp.exp(t) + cp.abs(t) <= 2,
    "pow": lambda t: cp.power(t, 1.5, approx=False) <= 1,
}


@dataclass(frozen=True)
class DualProgram:
    """The worst case is at most the ``objective``, wherever the ``constraints`` hold.

    The user's variables enter only the first of those, an equation, through the ``cost``. The
    others are in ``cones`` of these kinds. Unless something was ``relaxed``, the bound is tight.
    """

    objective: cp.Expression
    constraints: list[cp.Constraint]
    cost: cp.Expression | np.ndarray
    cones: set[str]
    relaxed: list[str]

    def nearly_holds(self) -> bool:
        """Whether a solver has met the equation, at the variables' current values."""
        if (miss := self.constraints[0].expr.value) is None:
            return False
        size = np.abs(getattr(self.cost, "value", self.cost)).max()
        return np.abs(miss).max() <= _OPTIONS.tol * size


@dataclass(frozen=True)
class Origin:
    """The worst case that an expression stands for, and the ``form`` in which it was compiled.

    ``conservative`` marks a bound that stands in for a chance constraint, and may ask for more.
    """

    problem: Problem
    form: str
    conservative: bool = False


def warn_of_fixed_parameters(problem: Problem) -> None:
    """A program outlives the call that builds it, and follows only the loss's other parameters."""
    nodes = (node for tree in problem.trees for node in tree.walk() if node.source is not None)
    if names := sorted({p.name() for node in nodes for p in read_by_value(node.source)}):
        warn(
            f"The parameter {names[0]} is an exponent or a Huber threshold, and is read now. If "
            "its value changes, build this again. To silence this, pass its .value.",
        )


def dual_program(problem: Problem, form: str) -> DualProgram:
    warn_of_fixed_parameters(problem)
    compiled = compile_problem(problem, form)
    program = compiled.program
    conic = program.set.unstacked(_MOST_UNSTACKED)
    cones = {cone.kind for cone in conic.cones}
    if "psd" in cones and not fits(traits_of(cp.CLARABEL).footprint.bytes(Size.of(program.set))):
        warn(
            "This term's matrix inequalities would not fit in memory under Clarabel, which would "
            'end the process. Solve your problem with solver="SCS".'
        )
    if problem.parametric:
        return DualProgram(*Sweep(problem, compiled, conic).dual(), cones, program.relaxed)
    refuse_empty(problem)
    M, offset = compiled.cost_map
    cost = (M @ compiled.problem.loss.coefficients() + offset) / compiled.unit
    y, constraints = conic.dual(cost)
    objective = program.set.h * compiled.unit / compiled.problem.n @ y + compiled.constant
    return DualProgram(objective, constraints, cost, cones, program.relaxed)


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

    A bound on a moment may be a ``cp.Parameter``. Your problem then stays DPP, and to keep its
    re-solves quick, its ``value`` is the solver's. The expression's ``.value`` is still checked.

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
    with within_memory(form):
        problem = pose_template(loss, adversary, x, row_data)
        dual = dual_program(problem, form)
    if dual.relaxed:
        warn(
            "This expression is only known to be an upper bound, since it relaxes "
            f"{' and '.join(dual.relaxed)}. After solving, worst_case on the same "
            "loss bounds it from both sides.",
            UncertifiedWarning,
        )
    return as_expression(dual, Origin(problem, form))


def as_expression(dual: DualProgram, origin: Origin) -> cp.Expression:
    """The least value of a dual program, whose ``.value`` is the worst case of its origin."""
    problem, theta = origin.problem, origin.problem.loss.theta
    kinds = sorted(dual.cones - {"zero", "nonneg"}) or ["nonneg"]
    markers = [_MARKERS[kind](cp.Variable()) for kind in kinds]

    parameters = parameters_of(problem)
    # For a matrix inequality CVXPY picks SCS, whose value is too rough to pass on.
    trusts_solver = bool(parameters) and "psd" not in dual.cones

    @lru_cache(maxsize=1)
    def at(*_: bytes) -> WorstCase:
        return evaluate(problem.with_loss(problem.loss.numeric()), _OPTIONS)

    def value() -> float | None:
        if trusts_solver and solution_is_being_stored():
            return dual.objective.value
        if (bounds := fingerprint(parameters)) is None:
            return None
        if theta is not None and theta.value is None:
            return None
        try:
            result = at(bounds, b"" if theta is None else np.asarray(theta.value).tobytes())
        except NotEnoughMemory:
            if not dual.nearly_holds():
                raise
            warn(
                "There is not enough memory to check this value, so it is the solver's. "
                'adv.solve(problem, solver="SCS") needs less.',
                UncertifiedWarning,
            )
            return dual.objective.value
        if np.isinf(result.value) and dual.nearly_holds():
            warn(
                "The worst case is not bounded at exactly these values of your variables, but the "
                "solver's multipliers bound it within rounding of them. This value is the "
                "solver's, and is not certified.",
                UncertifiedWarning,
            )
            return dual.objective.value
        if not dual.relaxed:
            warn_unless_ok(result.certificate)
        return np.float64(result.value)

    return Risk.of(dual.objective, dual.constraints + markers, value, origin)
