"""One site's own problem: built once where the site runs, then solved again for each question."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np

from advsvm.errors import SolveError, SpecError
from advsvm.sites.proof import Claim, Prover
from advsvm.solvers.backend import solve
from advsvm.spec.lock import ONE_AT_A_TIME

# At its default thresholds, Clarabel calls feasible problems with large numbers infeasible.
_SLOW_TO_DESPAIR: dict[str, Any] = {"tol_infeas_abs": 1e-14, "tol_infeas_rel": 1e-14}
_ACCURACY = 1e-10  # well below any tolerance of the rounds, whose steps add up the errors
_FEASIBLE = 1e-9  # the violation that is allowed to an answer which the solver calls inaccurate
PROVED = "proved"  # the status of the answer to a claim


@dataclass(frozen=True)
class Question:
    """Minimise ``weight * f(θ) + price·u + pull/2 * ‖u‖²``, where ``θ = centre + unit * u``."""

    centre: np.ndarray
    unit: np.ndarray
    price: np.ndarray
    weight: float = 1.0
    pull: float = 1.0


@dataclass(frozen=True)
class Answer:
    """All that leaves a site: the solver's status, the minimiser ``θ`` and ``f(θ)``.

    The answer to a claim holds the bound as its ``value``.
    """

    status: str
    theta: np.ndarray | None = None
    value: float = math.nan


Ask = Callable[[Sequence[Question | Claim]], list[Answer]]  # one for each site


class Site:
    """A user's function from a variable to ``(objective, constraints)``, ready for questions."""

    def __init__(self, name: str, build: Callable, shape: tuple[int, ...]) -> None:
        self.name, self.build, self.shape = name, build, shape
        self._prover: Prover | None = None

    def __reduce__(self) -> tuple:
        # Unpickled CVXPY variables collide with new ones, so only the recipe is ever stored.
        return Site, (self.name, self.build, self.shape)

    def answer(self, question: Question | Claim) -> Answer:
        """Solve the site's problem with the question's numbers, or prove a bound."""
        with ONE_AT_A_TIME:
            problem, _, theta, objective = self.program
            try:
                if self._prover is None:  # before any solve: CVXPY's compiler reads values
                    self._prover = Prover(theta, objective, problem.constraints[:-1])
                if isinstance(question, Question):
                    return self._solve(question)
                return Answer(PROVED, *self._prover.prove(question))
            except Exception as error:
                raise SolveError(f"{self.name} raised {error!r} while being solved.") from error

    def _solve(self, question: Question) -> Answer:
        problem, parameters, theta, objective = self.program
        for name, parameter in parameters.items():
            parameter.value = getattr(question, name)
        status = solve(problem, accuracy=_ACCURACY, **_SLOW_TO_DESPAIR)
        if status not in cp.settings.SOLUTION_PRESENT:
            return Answer(status)
        if status == cp.OPTIMAL_INACCURATE and all(
            np.max(constraint.violation()) <= _FEASIBLE for constraint in problem.constraints
        ):
            status = cp.OPTIMAL  # feasible, so its value is one that the site can have
        point = np.array(theta.value, dtype=float).ravel()
        return Answer(status, point, np.asarray(objective.value, dtype=float).item())

    @cached_property
    def program(self) -> tuple[cp.Problem, dict[str, cp.Parameter], cp.Variable, cp.Expression]:
        """The problem that answers every question, its parameters, ``θ`` and ``f``.

        All its constraints but the last are the site's own.
        """
        theta = cp.Variable(self.shape, name="theta")
        objective, constraints = self._declare(theta)
        u = cp.Variable(theta.size)
        centre, unit, price = (cp.Parameter(theta.size) for _ in range(3))
        weight, pull = cp.Parameter(nonneg=True), cp.Parameter(nonneg=True)
        problem = cp.Problem(
            cp.Minimize(weight * objective + price @ u + pull / 2 * cp.sum_squares(u)),
            [*constraints, cp.vec(theta, order="C") == centre + cp.multiply(unit, u)],
        )
        parameters = {"centre": centre, "unit": unit, "price": price}
        return problem, {**parameters, "weight": weight, "pull": pull}, theta, objective

    def _declare(self, theta: cp.Variable) -> tuple[cp.Expression, list]:
        try:
            declared: Any = self.build(theta)
        except Exception as error:
            raise SpecError(f"{self.name} raised {error!r} while building its problem.") from error
        try:
            objective, constraints = declared if isinstance(declared, tuple | list) else ()
            if not isinstance(objective, cp.Minimize | cp.Maximize):
                objective = cp.Minimize(objective)
            own = cp.Problem(objective, list(constraints or ()))
        except Exception as error:
            raise SpecError(
                f"{self.name} must return (objective, constraints): a scalar to minimise, and a "
                "list of CVXPY constraints, which may be empty."
            ) from error
        if isinstance(objective, cp.Maximize):
            raise SpecError(
                f"{self.name} maximises, but consensus minimises. Negate its objective."
            )
        if not own.is_dcp() or own.is_mixed_integer():
            raise SpecError(
                f"{self.name} is not convex. Its objective and constraints must follow CVXPY's "
                "DCP rules, with no integer variables."
            )
        return cp.sum(objective.expr), own.constraints
