"""A user's problem as a conic minimisation that remembers where each constraint went."""

from collections.abc import Sequence
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.duality import reading
from advsvm.errors import SpecError
from advsvm.spec.conic import ConicSet, conic_form


@dataclass(frozen=True)
class Program:
    """Minimise ``cost @ z + offset`` over ``z`` in ``feasible``.

    The leading entries of ``z`` are the problem's variables, each flattened row by row. Column
    ``j`` of ``relax`` is how the rows of ``feasible`` move when entry ``j`` of the constraints'
    slacks is raised, so a dual point ``y`` gives the user's multipliers as ``relax.T @ y``.
    """

    feasible: ConicSet
    cost: np.ndarray
    offset: float
    relax: sp.csr_array


def sign(problem: cp.Problem) -> int:
    """The factor that makes the objective one to minimise."""
    return 1 if isinstance(problem.objective, cp.Minimize) else -1


def program(problem: cp.Problem, tracked: Sequence = (), implicit: Sequence = ()) -> Program:
    """Compile the objective, which is negated if maximised, and the constraints.

    ``relax`` covers the ``tracked`` constraints. They may include ``implicit`` ones, which are
    imposed as well.
    """
    variables = problem.variables()
    columns = [v if reading.is_plain(v) else cp.Variable(v.shape) for v in variables]
    constraints = [column == v for column, v in zip(columns, variables) if column is not v]
    known = set(map(id, tracked))
    constraints += [c for c in (*problem.constraints, *implicit) if id(c) not in known]
    level, shifts = cp.Variable(), []
    for constraint in tracked:
        moves = [(slack, cp.Variable(slack.shape)) for slack in reading.slacks(constraint)]
        constraints.append(reading.with_slacks(constraint, [a + b for a, b in moves]))
        shifts += [shift for _, shift in moves]
    constraints.append(level >= sign(problem) * problem.objective.expr)
    form = conic_form(constraints, [level, *shifts, *columns])
    if sum(cone.rows.size for cone in form.cones) != len(form.h):
        raise SpecError(
            "CVXPY cannot compile this problem, because a cone constraint is hidden inside an "
            "expression such as an indicator. Move it to the problem's constraints."
        )
    return _separate(form, sum(shift.size for shift in shifts))


def split(flat: np.ndarray, expressions: Sequence) -> list[np.ndarray]:
    """Cut the leading entries of ``flat`` into arrays shaped like the expressions."""
    ends = np.cumsum([e.size for e in expressions], dtype=int)
    return [flat[end - e.size : end].reshape(e.shape) for e, end in zip(expressions, ends)]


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
