"""A user's problem as a conic program in which each worst case is one variable, its level.

By the DCP rules, a lower level never hurts the objective or a constraint. So the optimum is that of
this outer program, when each level must be at least its worst case.
"""

from dataclasses import dataclass
from typing import cast

import cvxpy as cp
import numpy as np
from cvxpy.reductions.solution import Solution

from advsvm.api.risk import Origin
from advsvm.decisions.terms import Term, variables_of
from advsvm.duality.program import Program, by_constraint, program, split
from advsvm.errors import SpecError
from advsvm.spec.atoms import Risk
from advsvm.spec.bounds import at_current_values
from advsvm.spec.interval import Array
from advsvm.spec.trees import current_value, subexpressions, substituted


@dataclass(frozen=True)
class Model:
    """The ``outer`` program, and the ``terms`` that its levels stand for.

    Its columns begin with the entries of the ``variables``: first those that are in some loss,
    then a level for each term, then the user's others. ``conservative`` says whether some term
    stands in for a chance constraint that it may overstate.
    """

    outer: Program
    terms: list[Term]
    variables: list[cp.Variable]
    conservative: bool

    @classmethod
    def of(cls, problem: cp.Problem) -> "Model":
        parts = subexpressions([problem.objective, *problem.constraints])
        origins = {id(p): cast(Origin, p.origin) for p in parts if isinstance(p, Risk)}
        levels = {key: cp.Variable() for key in origins}
        outer = cp.Problem(
            substituted(problem.objective, levels),
            [substituted(constraint, levels) for constraint in problem.constraints],
        )
        if Risk in outer.atoms():
            raise SpecError(
                "A worst case is hidden inside an indicator or a partial optimisation, where it "
                "cannot be checked. Move it to the problem's own objective or constraints."
            )
        in_losses = _distinct([v for o in origins.values() for v in variables_of(o.problem)])
        variables = _distinct([*in_losses, *levels.values(), *outer.variables()])
        return cls(
            program(outer, outer.constraints, variables=variables),
            [Term(at_current_values(o.problem), o.form, in_losses) for o in origins.values()],
            variables,
            any(origin.conservative for origin in origins.values()),
        )

    @property
    def n_decisions(self) -> int:
        """How many of the leading columns are in some loss."""
        return sum(v.size for v in self.terms[0].variables) if self.terms else 0

    @property
    def levels(self) -> Array:
        """The columns of the levels."""
        return self.n_decisions + np.arange(len(self.terms))

    @property
    def limited(self) -> Array:
        """Which levels are in some row, and so may not be free to rise."""
        return abs(self.outer.feasible.G[:, self.levels]).sum(axis=0) > 0

    def assign(self, z: Array) -> Array:
        """Set the variables to a point, rounded into their attributes, and return that point."""
        for variable, value in zip(self.variables, split(z, self.variables)):
            variable.save_value(_within_attributes(variable, value.copy()))
        entries = np.concatenate([np.asarray(current_value(v)).ravel() for v in self.variables])
        return np.r_[entries, z[len(entries) :]]

    def publish(self, problem: cp.Problem, z: Array, y: Array, value: float, status: str) -> None:
        """Leave the problem as its own ``solve`` would, for a point and a dual point of ours.

        CVXPY's ``unpack`` would solve each worst case once more, to evaluate the objective.
        """
        self.assign(z)
        multipliers = by_constraint(self.outer.relax.T @ y, problem.constraints)
        for constraint, parts in zip(problem.constraints, multipliers):
            for variable, part in zip(constraint.dual_variables, parts):
                variable.save_value(part.reshape(variable.shape)[()])
        points = {variable.id: variable.value for variable in problem.variables()}
        prices = {constraint.id: constraint.dual_value for constraint in problem.constraints}
        problem._value, problem._status = value, status
        problem._solution = Solution(status, value, points, prices, {})


def _distinct(variables: list[cp.Variable]) -> list[cp.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def _within_attributes(variable: cp.Variable, value: Array) -> Array:
    try:
        return variable.project(value)
    except RuntimeError:  # CVXPY cannot project onto some pairs of attributes
        return value
