"""The Lagrange dual of a CVXPY problem, as a CVXPY problem."""

from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.solution import Solution

from advsvm.duality.optimum import Search
from advsvm.duality.program import check_problem, program, sign
from advsvm.spec import slack_cones

_ROUGHLY = 1e-4  # the tolerance of a solve that only sets the dual's units


class DualProblem(cp.Problem):
    """A ``cp.Problem`` whose ``multipliers`` map each primal constraint to its dual variable."""

    multipliers: dict[cp.Constraint, cp.Variable | list[cp.Variable]]
    _unit: cp.Problem  # the same without its constant and its multipliers, over `_size`
    _size: float

    def solve(self, *args: object, **kwargs: object) -> float:
        """As ``cp.Problem.solve``, but the solver sees an objective of about size 1.

        Solvers stop early on a tiny objective, and mistake a huge one for an unbounded one.
        """
        self._unit.solve(*args, **kwargs)
        solution = self._unit.solution
        points = dict(solution.primal_vars)
        prices = {key: np.multiply(self._size, price) for key, price in solution.dual_vars.items()}
        if solution.status in cp.settings.SOLUTION_PRESENT:
            for definition in self.constraints[len(self._unit.constraints) :]:
                multiplier, formula = definition.args
                points[multiplier.id] = formula.value
                prices[definition.id] = np.zeros(definition.shape)
        self.unpack(Solution(solution.status, solution.opt_val, points, prices, solution.attr))
        return self.value

    @property
    def solver_stats(self) -> Any:
        """Those of the last solve."""
        return self._unit.solver_stats


def dual(problem: cp.Problem) -> DualProblem:
    """The Lagrange dual of a DCP problem.

    The dual of ``min c·z`` over ``Gz + h ∈ K``, CVXPY's conic form of the problem, is
    ``max -h·y`` over ``y ∈ K*`` with ``Gᵀy = c``. Its optimal value bounds the problem's, and
    equals it under strong duality. An unbounded problem has an infeasible dual.

    Parameters
    ----------
    problem : cvxpy.Problem
        Real and continuous, minimised or maximised. Its parameters are read now, at their
        current values. Nothing in it is changed, but a copy is solved, to choose units in which
        the dual is well scaled.

    Returns
    -------
    cvxpy.Problem
        Unsolved, and of the opposite sense. Its ``multipliers`` is a dict from each of the
        problem's constraints to a variable with the shape and sign of ``constraint.dual_value``;
        for a cone with several arguments, to a list of variables.

    Examples
    --------
    >>> import cvxpy as cp, advsvm as adv
    >>> v = cp.Variable(2)
    >>> disc = cp.sum_squares(v) <= 1
    >>> bound = adv.dual(cp.Problem(cp.Maximize(6 * v[0] + 8 * v[1]), [disc]))
    >>> print(f"{bound.solve():.3f} {bound.multipliers[disc].value:.2f}")
    10.000 5.00
    """
    check_problem(problem)
    primal = program(problem, problem.constraints)
    search = Search(primal)
    rows, centre, units = search.frame(search.optimum(_ROUGHLY))
    scaling = search.scaling
    feasible = scaling.scaled(rows, centre, units)
    cost = primal.cost * units
    size = np.abs(cost).max() or 1.0
    y, constraints = feasible.unstacked().dual(-cost / size)
    readout = (rows @ scaling.turn @ primal.relax).T.tocsr()
    multipliers, definitions = _multipliers(problem, size * readout, y)

    sense = cp.Maximize if sign(problem) > 0 else cp.Minimize
    bound = (-sign(problem) * feasible.h) @ y
    constant = sign(problem) * (primal.offset + primal.cost @ centre)
    result = DualProblem(sense(size * bound + constant), constraints + definitions)
    result.multipliers, result._size = multipliers, size
    result._unit = cp.Problem(sense(bound), constraints)
    return result


def _multipliers(problem: cp.Problem, readout: sp.csr_array, y: cp.Variable) -> tuple[dict, list]:
    """A variable for each slack of each constraint, and the equalities that tie them to ``y``."""
    multipliers, definitions, start = {}, [], 0
    for constraint in problem.constraints:
        parts = [cp.Variable(slack.shape) for slack in slack_cones.slacks(constraint)]
        for part in parts:
            entries = readout[start : start + part.size] @ y
            definitions.append(part == cp.reshape(entries, part.shape, order="C"))
            start += part.size
        multipliers[constraint] = parts[0] if len(parts) == 1 else parts
    return multipliers, definitions
