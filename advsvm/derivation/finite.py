"""A support that is a finite set, as one family of cells that hold a point each."""

from dataclasses import replace
from itertools import product

import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.cells import Cell
from advsvm.derivation.events import is_finite_set
from advsvm.derivation.notation import data
from advsvm.derivation.statement import Statement
from advsvm.errors import SpecError
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

MAX_POINTS = 4096
"""As many as a loss may have pieces. Each is a constraint of its own in CVXPY."""


def has_finite_support(problem: Problem) -> bool:
    return bool(_listings(problem))


def _listings(problem: Problem) -> list[Constraint]:
    return [c for c in problem.support if str(c).startswith("FiniteSet(xbar,")]


def as_points(whole: Cell, statement: Statement) -> Cell:
    problem, notation = statement.problem, statement.notation
    points = _allowed(problem, _grid(problem, _listings(problem)[0]))
    index = notation.index("points", "j l h", len(points), 2)
    point = data(notation.names.of("point", "v z"), points, (index,))
    moved = {statement.point: al.minus(point, statement.centre)}
    return replace(whole.substituted(moved), conditions=(), indices=(index,), point=point)


def _grid(problem: Problem, c: Constraint) -> Array:
    """Every point whose coordinates are among the values."""
    events = [node for node in c.slack.walk() if node.op == "indicator"]
    listed = next((node for node in events if is_finite_set(node)), events[-1]).args[0].args[0]
    if listed.uses & {"x", "row_data"}:
        raise c.error("derive needs the same finite set for all rows. Derive one row at a time.")
    values = np.unique(problem.on(problem.X[:, None])(listed))
    if len(values) ** problem.d > MAX_POINTS:
        raise c.error(f"it has more than {MAX_POINTS} points, too many to list. Use compile.")
    return np.array(list(product(values, repeat=problem.d)))


def _allowed(problem: Problem, grid: Array) -> Array:
    """Those that meet the rest of the support, to rounding."""
    at, keep = problem.on(grid[None]), np.ones(len(grid), bool)
    for c in problem.support:
        if "indicator" in c.slack.uses:
            entries = at.flat(c.slack) >= 0
        elif c.semidefinite:
            raise c.error("derive cannot test a finite set against it. List the allowed values.")
        else:
            slack = problem.enclose(grid[None]).flat(c.slack)
            entries = (slack.high >= 0) & ((slack.low <= 0) | (c.relation != "=="))
        holds = np.asarray(entries.all(axis=2))
        if (holds != holds[0]).any():
            raise c.error(
                "derive needs the same finite set for all rows. Derive one row at a time."
            )
        keep &= holds[0]
    if not keep.any():
        raise SpecError("No point meets the conditions of the support. Loosen one of them.")
    for c in problem.moments:
        if not all(np.isfinite(at(mean.args[0])[:, keep]).all() for mean in c.moments):
            raise c.error("it has no finite value at some point of the set. Remove that point.")
    return grid[keep]
