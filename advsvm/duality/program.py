"""A user's problem as a conic minimisation that remembers where each constraint went."""

from collections.abc import Sequence
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec import slack_cones
from advsvm.spec.conic import ConicSet, compiling, conic_form
from advsvm.spec.trees import quote, with_whole_squares, without_indicators


@dataclass(frozen=True)
class Program:
    """Minimise ``cost @ z + offset`` over ``z`` in ``feasible``.

    The leading entries of ``z`` are the problem's variables, each flattened row by row. Column
    ``j`` of ``relax`` is how the rows of ``feasible`` move when entry ``j`` of the constraints'
    slacks is raised, so a dual point ``y`` gives the user's multipliers as ``relax.T @ y``.

    If some linear rows were computed, ``rounding`` bounds the error in each entry of the matrix.
    """

    feasible: ConicSet
    cost: np.ndarray
    offset: float
    relax: sp.csr_array
    rounding: sp.csr_array | None = None


@compiling()
def check_problem(problem: cp.Problem) -> None:
    """Refuse what has no conic dual, naming the part at fault."""
    if not isinstance(problem, cp.Problem):
        raise SpecError(f"Expected a cvxpy.Problem, but got a {type(problem).__name__}.")
    variables = problem.variables()
    if not variables:
        raise SpecError("The problem has no variables, so there is nothing to optimise.")
    for v in variables:
        if v.attributes["integer"] is not False or v.attributes["boolean"] is not False:
            raise SpecError(
                f"The variable {v} is integer or boolean, so the problem is not convex and "
                "duality cannot certify it. Relax it to a continuous variable with bounds. Or "
                "call problem.solve() with a mixed-integer solver, and check each worst case at "
                "its answer by worst_case."
            )
    for leaf in (*variables, *problem.parameters(), *problem.constants()):
        if leaf.is_complex():
            raise SpecError(
                f"{leaf} is complex, which is not supported. Write its real and imaginary parts "
                "separately."
            )
    for parameter in problem.parameters():
        if parameter.value is None:
            raise SpecError(f"The parameter {parameter} has no value. Set its .value first.")
    for constraint in problem.constraints:
        slack_cones.kind(constraint)
    for part in (problem.objective, *problem.constraints):
        if not part.is_dcp():
            raise SpecError(
                f"`{quote(part)}` is not DCP, so CVXPY cannot prove the problem convex. Rewrite it "
                "by the DCP rules."
            )


def sign(problem: cp.Problem) -> int:
    """The factor that makes the objective one to minimise."""
    return 1 if isinstance(problem.objective, cp.Minimize) else -1


@compiling()
def program(
    problem: cp.Problem, tracked: Sequence = (), implicit: Sequence = (), variables: Sequence = ()
) -> Program:
    """Compile the objective, which is negated if maximised, and the constraints.

    ``relax`` covers the ``tracked`` constraints. They may include ``implicit`` ones, which are
    imposed as well. ``variables`` may give the problem's in another order, and further ones.
    """
    variables = variables or problem.variables()
    columns = [v if _is_plain(v) else cp.Variable(v.shape) for v in variables]
    constraints = [column == v for column, v in zip(columns, variables) if column is not v]
    known = set(map(id, tracked))
    constraints += [c for c in (*problem.constraints, *implicit) if id(c) not in known]
    level, shifts = cp.Variable(), []
    for constraint in tracked:
        moves = [(slack, cp.Variable(slack.shape)) for slack in slack_cones.slacks(constraint)]
        constraints.append(slack_cones.with_slacks(constraint, [a + b for a, b in moves]))
        shifts += [shift for _, shift in moves]
    constraints.append(level >= sign(problem) * problem.objective.expr)
    # CVXPY would not see the cones that an indicator holds.
    constraints = [
        c for plain, held in map(without_indicators, constraints) for c in (plain, *held)
    ]
    form = conic_form(list(map(with_whole_squares, constraints)), [level, *shifts, *columns])
    return _separate(form, sum(shift.size for shift in shifts))


def split(flat: np.ndarray, expressions: Sequence) -> list[np.ndarray]:
    """Cut the leading entries of ``flat`` into arrays shaped like the expressions."""
    ends = np.cumsum([e.size for e in expressions], dtype=int)
    return [flat[end - e.size : end].reshape(e.shape) for e, end in zip(expressions, ends)]


def by_constraint(flat: np.ndarray, constraints: Sequence) -> list[list[np.ndarray]]:
    """Cut ``flat`` into arrays shaped like each constraint's slacks."""
    slacks = [slack_cones.slacks(constraint) for constraint in constraints]
    parts = iter(split(flat, [slack for own in slacks for slack in own]))
    return [[next(parts) for _ in own] for own in slacks]


def _is_plain(variable: cp.Variable) -> bool:
    """Whether the variable has no attributes, so that its entries are columns of the conic form."""
    return all(value is None or value is False for value in variable.attributes.values())


def _separate(form: ConicSet, n_shifts: int) -> Program:
    """Take the objective's row, and the columns of the level and the shifts, out of ``form``."""
    G, h = form.G[:, 1 + n_shifts :], form.h
    (row,) = np.flatnonzero(form.G[:, [0]].toarray())
    void = np.zeros(len(h), bool)
    for cone in form.cones:
        void[cone.rows] = (cone.kind == "nonneg") & (h[cone.rows] == np.inf)
    if not (np.isfinite(G.data).all() and np.isfinite(h[~void]).all() and np.isfinite(h[row])):
        raise SpecError(
            "The problem's data holds NaN or infinity. Only a bound that excludes nothing, such "
            "as x <= inf, may be infinite."
        )
    cost, offset = -G[[row]].toarray()[0], -float(h[row])
    void[row] = True
    keep = sp.diags_array(1.0 - void, format="csr")  # a void row reads 0 @ z + 1 >= 0
    feasible = ConicSet(keep @ G, np.where(void, 1.0, h), form.cones)
    return Program(feasible, cost, offset, keep @ form.G[:, 1 : 1 + n_shifts])
