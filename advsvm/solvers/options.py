"""What a user may ask of a solve, and the check of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np

from advsvm.errors import SpecError, warn
from advsvm.reformulate.planner import check_form
from advsvm.solvers.backend import ACCURACY, solution_of
from advsvm.solvers.solver import Solver
from advsvm.spec.arguments import as_tolerance

FINEST, COARSEST = 1e-13, 1e-8
"""No solver reaches more in float64, and less would make its atoms hard to tell from its noise."""

SolverOptions: TypeAlias = Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    form: str
    solver: Solver
    tol: float

    def accuracy(self, share: float) -> float:
        """What to ask of a solver, for a share of ``tol``."""
        return float(np.clip(self.tol * share, FINEST, COARSEST))


def checked(
    form: str,
    solver: str | None,
    tol: float,
    solver_options: SolverOptions = None,
    max_iter: int | None = None,
) -> Options:
    check_form(form)
    return Options(form, checked_solver(solver, solver_options, max_iter), as_tolerance(tol))


def checked_solver(
    solver: str | None, solver_options: SolverOptions = None, max_iter: int | None = None
) -> Solver:
    """Options are checked at once, so that a wrong one is found even if a formula answers."""
    name, options = _name_of(solver), {} if solver_options is None else solver_options
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise SpecError(
            'solver_options must be a dict by name, such as {"max_iter": 50}, but it is '
            f"{solver_options!r}."
        )
    _check_options(name, options)
    limit = None if max_iter is None else int(max_iter)
    chosen = Solver(name, dict(options), limit, is_a_choice=True)
    if max_iter is not None and not chosen.traits.iteration_limits:
        warn(f"max_iter does not reach {name}. Put its own limit in solver_options.")
    return chosen


def _name_of(solver: str | None) -> str:
    name = cp.CLARABEL if solver is None else str(solver).upper()
    if name not in (cp.CLARABEL, cp.SCS) and name not in _installed():
        raise SpecError(
            f"Unknown solver {solver!r}: it is not installed for CVXPY. Leave solver=None for "
            f"Clarabel, or choose one of {', '.join(_installed())}."
        )
    return name


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    """Some options are valid only together, so they are tried alone only to find the wrong one."""
    quiet = {key: value for key, value in options.items() if key != "verbose"}
    if not isinstance(options.get("verbose", False), bool):
        raise SpecError(f"verbose must be True or False, but it is {options['verbose']!r}.")
    if not quiet or (objection := _objection(name, quiet)) is None:
        return
    for key, value in quiet.items():
        if own := _objection(name, {key: value}):
            quiet, objection = {key: value}, own
            break
    raise SpecError(
        f"{name} does not take {quiet!r} in solver_options: {objection.rstrip('.')}. Use the "
        f"options of {name} itself, as CVXPY passes them on. CVXPY's own, such as warm_start, do "
        "not apply."
    )


def _objection(name: str, options: Mapping[str, Any]) -> str | None:
    """What the solver says to these options, on a program of one variable."""
    solver, t = Solver(name, options), cp.Variable()
    if (known := solver.traits.names) and not options.keys() <= {*known}:
        return f"its options are {', '.join(known)}"
    try:
        solution_of(cp.Problem(cp.Minimize(t), [t >= 1]), solver, solver.all_options(ACCURACY, {}))
    except Exception as error:  # each solver has exceptions of its own
        return str(error) or type(error).__name__
    return None


@cache
def _installed() -> list[str]:
    return cp.installed_solvers()
