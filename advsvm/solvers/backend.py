"""The one door to the solvers. Callers check what comes back; a status proves nothing.

Ctrl-C leaves here as ``KeyboardInterrupt``, and a limit that ends a solve is noted in the `Solver`.
A program that would not fit is refused, since Clarabel ends the process when an allocation fails.
"""

from time import perf_counter
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.reductions.solution import Solution

from advsvm.errors import SpecError
from advsvm.reformulate.sizes import Size
from advsvm.solvers.direct import run_clarabel, run_clarabel_on_set, run_highs, size_of
from advsvm.solvers.solver import Solver
from advsvm.spec.conic import BACKEND, ConicSet
from advsvm.spec.interval import Array

ACCURACY = 1e-9
_DIVERGED = 1e50  # in a program whose numbers are about one
_VERDICTS = (cp.OPTIMAL, cp.INFEASIBLE, cp.UNBOUNDED)
_CLARABELS_VERDICTS = ("Solved", "PrimalInfeasible", "DualInfeasible")


def solve(
    problem: cp.Problem,
    solver: Solver | None = None,
    accuracy: float = ACCURACY,
    **for_clarabel: float,
) -> str:
    """Solve in place, silently, and return CVXPY's status, which may be ``solver_error``.

    The solver's last iterate is kept wherever it offers one, since it may well certify.
    """
    solver = solver or Solver()
    try:
        solution = solution_of(problem, solver, solver.all_options(accuracy, for_clarabel))
    except (cp.SolverError, ArithmeticError):  # the second is how CVXOPT breaks down
        return cp.SOLVER_ERROR
    if solution.status not in cp.settings.ERROR:
        problem.unpack(solution)
    return solution.status


def solution_of(problem: cp.Problem, solver: Solver, options: dict[str, Any]) -> Solution:
    """``Problem.solve`` would warn about accuracy, and silencing warnings is not thread-safe."""
    if not solver.traits.stacks_matrices and any(map(_is_stack, problem.constraints)):
        return _matrix_by_matrix(problem, solver, options)
    try:
        data, chain, inverse = problem.get_problem_data(
            solver.name, canon_backend=BACKEND, solver_opts=options
        )
    except cp.SolverError as error:
        raise SpecError(
            f"The solver {solver.name} cannot take this program ({error}) Leave solver=None for "
            "Clarabel."
        ) from error
    start = perf_counter()
    if solver.name == cp.CLARABEL and _is_plain(data):
        solver.check_memory(size_of(data))
        raw = run_clarabel(data, options)
    elif solver.name == cp.HIGHS and _is_plain(data) and _is_linear(data):
        raw = run_highs(data, options)
    else:
        verbose = options.pop("verbose", False)
        raw = chain.solve_via_data(problem, data, False, verbose, options)
        if isinstance(data, dict) and solver.traits.trapped_interrupt(raw):
            raise KeyboardInterrupt
    seconds = perf_counter() - start
    solution = chain.invert(raw, inverse)
    if solution.status not in _VERDICTS:
        solver.note_early_end(solution.attr.get("num_iters"), seconds)
    return solution


def _is_plain(data: object) -> bool:
    """Whether CVXPY has made a conic program of proper numbers. It explains any others itself."""
    if not (isinstance(data, dict) and "c" in data):
        return False
    matrices = [data[name].data for name in ("A", "P") if name in data]
    finite = all(np.isfinite(numbers).all() for numbers in [data["c"], *matrices])
    return finite and not np.isnan(data["b"]).any()


def _is_linear(data: dict[str, Any]) -> bool:
    return not ("P" in data or data["bool_vars_idx"] or data["int_vars_idx"])


def _is_stack(constraint: cp.Constraint) -> bool:
    return isinstance(constraint, cp.constraints.PSD) and constraint.expr.ndim == 3


def _matrix_by_matrix(problem: cp.Problem, solver: Solver, options: dict[str, Any]) -> Solution:
    """CVXPY interleaves a stack's entries for CVXOPT, so each matrix gets its own constraint."""
    stacks = {
        c.id: [c.expr[k] >> 0 for k in range(c.expr.shape[0])]
        for c in problem.constraints
        if _is_stack(c)
    }
    constraints = [part for c in problem.constraints for part in stacks.get(c.id, [c])]
    solution = solution_of(cp.Problem(problem.objective, constraints), solver, options)
    if prices := solution.dual_vars:
        for key, parts in stacks.items():
            matrices = [np.reshape(prices.pop(part.id), part.shape) for part in parts]
            prices[key] = np.stack(matrices)
    return solution


def maximise(
    cones: ConicSet,
    cost: Array,
    solver: Solver | None = None,
    accuracy: float = ACCURACY,
    squared: int = 0,
    **for_clarabel: float,
) -> tuple[Array, Array] | None:
    """The solver's point ``z`` and dual point ``y``, unchecked, or None if it has none to offer.

    The objective is ``cost @ z``, less half the sum of the squares of the last ``squared`` entries.
    """
    solver = solver or Solver()
    if not (len(cost) and np.isfinite(cost).all() and np.isfinite(cones.G.data).all()):
        return None
    solver.check_memory(Size.of(cones))
    if solver.name == cp.CLARABEL:
        options = solver.all_options(accuracy, for_clarabel)
        found = _by_clarabel(cones, cost, squared, solver, options)
    else:
        z = cp.Variable(cones.G.shape[1])
        constraints = cones.constraints(z)
        objective = cost @ z - cp.sum_squares(z[-squared:]) / 2 if squared else cost @ z
        solve(cp.Problem(cp.Maximize(objective), constraints), solver, accuracy)
        y = cones.multipliers(constraints)
        found = None if z.value is None or y is None else (z.value, y)
    return found if found and (np.abs(np.concatenate(found)) < _DIVERGED).all() else None


def _by_clarabel(
    cones: ConicSet, cost: Array, squared: int, solver: Solver, options: dict[str, Any]
) -> tuple[Array, Array] | None:
    start = perf_counter()
    try:
        found, y = run_clarabel_on_set(cones, cost, squared, options)
    except cp.SolverError:
        return None
    if str(found.status) not in _CLARABELS_VERDICTS:
        solver.note_early_end(found.iterations, perf_counter() - start)
    return None if "Infeasible" in str(found.status) else (np.array(found.x), y)
