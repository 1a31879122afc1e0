"""The one place that calls a solver. Callers check what comes back; a status proves nothing."""

from functools import cache
from typing import Any

import clarabel
import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.cones import Cone
from advsvm.spec.conic import BACKEND, ConicSet
from advsvm.spec.interval import Array

_SCS_ITERATIONS = 20_000
_DIVERGED = 1e50  # in a program whose numbers are about one


def solver_name(solver: str | None) -> str:
    """Check a ``solver=`` argument, and return CVXPY's name for it."""
    name = cp.CLARABEL if solver is None else str(solver).upper()
    if name not in (cp.CLARABEL, cp.SCS) and name not in _installed():
        raise SpecError(
            f"Unknown solver {solver!r}: it is not installed for CVXPY. Leave solver=None for "
            f"Clarabel, or choose one of {', '.join(_installed())}."
        )
    return name


def solve(
    problem: cp.Problem, solver: str | None = None, accuracy: float = 1e-9, **options: Any
) -> str:
    """Solve in place, silently, and return CVXPY's status, which may be ``solver_error``.

    The solver's last iterate is kept wherever it offers one, since it may well certify.
    """
    name = solver_name(solver)
    if name == cp.CLARABEL:
        options = {**_clarabel_tolerances(accuracy), "accept_unknown": True, **options}
    elif name == cp.SCS:
        options = {
            "eps_abs": accuracy,
            "eps_rel": accuracy,
            "max_iters": _SCS_ITERATIONS,
            **options,
        }
    try:
        data, chain, inverse = problem.get_problem_data(
            name, canon_backend=BACKEND, solver_opts=options
        )
    except cp.SolverError as error:
        raise SpecError(
            f"The solver {name} cannot take this program ({error}) Leave solver=None for Clarabel."
        ) from error
    try:
        # Problem.solve would warn about accuracy, and silencing warnings is not thread-safe.
        raw = chain.solve_via_data(problem, data, warm_start=False, solver_opts=options)
        solution = chain.invert(raw, inverse)
    except cp.SolverError:
        return cp.SOLVER_ERROR
    except BaseException as error:
        if not _panicked(error):
            raise
        return cp.SOLVER_ERROR
    if solution.status not in cp.settings.ERROR:
        problem.unpack(solution)
    return solution.status


def maximise(
    cones: ConicSet,
    cost: Array,
    solver: str | None = None,
    accuracy: float = 1e-9,
    squared: int = 0,
    **options: Any,
) -> tuple[Array, Array] | None:
    """The solver's point ``z`` and dual point ``y``, unchecked, or None if it has none to offer.

    The objective is ``cost @ z``, less half the sum of the squares of the last ``squared`` entries.
    """
    if solver_name(solver) == cp.CLARABEL:
        found = _by_clarabel(cones, cost, squared, _clarabel_tolerances(accuracy) | options)
    else:
        z = cp.Variable(cones.G.shape[1])
        constraints = cones.constraints(z)
        objective = cost @ z - cp.sum_squares(z[-squared:]) / 2 if squared else cost @ z
        solve(cp.Problem(cp.Maximize(objective), constraints), solver, accuracy, **options)
        y = cones.multipliers(constraints)
        found = None if z.value is None or y is None else (z.value, y)
    return found if found and (np.abs(np.concatenate(found)) < _DIVERGED).all() else None


def _by_clarabel(
    cones: ConicSet, cost: Array, squared: int, options: dict[str, Any]
) -> tuple[Array, Array] | None:
    """Our programs are conic already, and CVXPY would take longer over them than Clarabel does."""
    if not (len(cost) and np.isfinite(cost).all() and np.isfinite(cones.G.data).all()):
        return None
    rows, kinds = zip(*map(_clarabel_cones, cones.cones))
    order, settings = np.concatenate(rows), clarabel.DefaultSettings()
    for name, value in {"verbose": False, **options}.items():
        setattr(settings, name, value)
    size, first = len(cost), len(cost) - squared
    starts = np.maximum(np.arange(size + 1) - first, 0)
    quadratic = sp.csc_array((np.ones(squared), np.arange(first, size), starts), (size, size))
    A = cones.G[order].tocsc()
    A.data = -A.data
    try:
        found = clarabel.DefaultSolver(
            quadratic, -cost, A, cones.h[order], sum(kinds, []), settings
        ).solve()
    except BaseException as error:
        if not _panicked(error):
            raise
        return None
    if "Infeasible" in str(found.status):
        return None
    y = np.zeros(len(order))
    y[order] = found.z
    return np.array(found.x), y


def _clarabel_cones(cone: Cone) -> tuple[Array, list]:
    """The rows in Clarabel's order, which for a matrix is column by column, and its cones."""
    count, size = cone.rows.shape
    if cone.kind in ("zero", "nonneg"):
        return cone.rows.ravel(), [
            (clarabel.ZeroConeT if cone.kind == "zero" else clarabel.NonnegativeConeT)(count)
        ]
    if cone.kind == "psd":
        by_column = np.lexsort(np.triu_indices(cone.order))
        return cone.rows[:, by_column].ravel(), [clarabel.PSDTriangleConeT(cone.order)] * count
    if cone.kind == "soc":
        return cone.rows.ravel(), [clarabel.SecondOrderConeT(size)] * count
    one = clarabel.ExponentialConeT() if cone.kind == "exp" else clarabel.PowerConeT(cone.alpha)
    return cone.rows.ravel(), [one] * count


def _clarabel_tolerances(accuracy: float) -> dict[str, float]:
    return dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), accuracy)


def _panicked(error: BaseException) -> bool:
    """This is how Clarabel reports a failed eigensolve. The class cannot be imported."""
    return type(error).__name__ == "PanicException"


@cache
def _installed() -> list[str]:
    return cp.installed_solvers()
