"""Compare what we read from the user's expressions with CVXPY's own values of them.

The bounds are proved for our trees and pieces. That those say what the user wrote is the one thing
that is checked only at points: at some atoms of the distribution, and at random points round them.
"""

from functools import lru_cache

import cvxpy as cp
import numpy as np

from advsvm.certify.budget import READING_ERROR
from advsvm.certify.candidate import Atoms
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import cvxpy_slack, cvxpy_value, expectations, quote

SAMPLED_ROWS = 3
SAMPLED_ATOMS = 3

DISTANCES = (0.3, 3.0, 1e3)
"""Of the random points, in units of the atoms' own moves: among the atoms, and well beyond."""


def misread(problem: Problem, atoms: Atoms | None) -> str | None:
    """The first expression on which we and CVXPY disagree, quoted, or None."""
    rows = _evenly_spaced(problem.n, SAMPLED_ROWS)
    few = problem.take(rows)
    points = sample_points(few.X, None if atoms is None else atoms.take(rows))
    with np.errstate(all="ignore"):
        ours = few.enclose(points)
        for c in (*problem.constraints, *(region.constraint for region in problem.loss.regions)):
            c = c.as_read or c
            if c.symbols and not _reads_constraint(c, few, points, ours.flat(c.slack)):
                return quote(c.written)
        if problem.loss.written is not None:
            expr, symbols = problem.loss.written
            loss = few.pieces_at(points).max(axis=2)[..., None]
            if not _agree(loss, _values(expr, symbols, few, points)):
                return quote(expr)
    return None


def stays_below(longer: Problem, problem: Problem, atoms: Atoms) -> bool:
    """Whether the loss of a ``longer`` point is at most the problem's loss of its first entries.

    The other entries must keep their limits, which are the constraints that the user did not write.
    """
    rows = _evenly_spaced(problem.n, SAMPLED_ROWS)
    few = longer.take(rows)
    points = sample_points(few.X, atoms.take(rows))
    with np.errstate(all="ignore"):
        ours = few.pieces_at(points).max(axis=2)
        theirs = problem.take(rows).pieces_at(points[..., : problem.d]).max(axis=2).mid
        for limit in (c for c in few.constraints if c.written is None):
            theirs = np.where(few.on(points)(limit.slack) < 0, np.inf, theirs)
        return _agree(ours, np.minimum(ours.mid, theirs))


def sample_points(X: Array, atoms: Atoms | None) -> Array:
    own = X[:, None] if atoms is None else atoms.points
    own = own[:, _evenly_spaced(own.shape[1], SAMPLED_ATOMS)]
    reach = np.abs(own - X[:, None]).mean(axis=1, keepdims=True)
    reach = np.where(reach > 0, reach, np.maximum(np.abs(X[:, None]), 1))
    moves = _random_moves(X.shape[1]) * reach
    return np.hstack([own, X[:, None] + moves, X[:, None] - moves])


def _evenly_spaced(n: int, count: int) -> Array:
    """At most ``count`` positions among ``n``, with the first and the last."""
    return np.array(sorted({(n - 1) * k // (count - 1) for k in range(count)}))


@lru_cache(maxsize=1)
def _random_moves(d: int) -> Array:
    """One move at each of the distances. They are the same in every call."""
    return np.array(DISTANCES)[:, None] * np.random.default_rng(0).normal(size=(len(DISTANCES), d))


def _reads_constraint(c: Constraint, problem: Problem, points: Array, slack: Interval) -> bool:
    relation, expr = cvxpy_slack(c.written)
    pooling = {moment.pooled for moment in expectations(expr)}
    if relation != c.relation or pooling != {node.data for node in c.moments}:
        return False
    return _agree(slack, _values(expr, c.symbols, problem, points))


def _values(
    expr: cp.Expression, symbols: dict[str, cp.Expression], problem: Problem, points: Array
) -> Array:
    leaves = problem.leaves(points)
    values = np.empty((*points.shape[:2], expr.size))
    for row, atom in np.ndindex(points.shape[:2]):
        given = {
            id(leaf): leaves[name][row, atom if name == "xbar" else 0]
            for name, leaf in symbols.items()
        }
        values[row, atom] = cvxpy_value(expr, given).ravel()
    return values


def _agree(ours: Interval, theirs: Array) -> bool:
    """Outside a function's domain there is nothing to compare."""
    terms = np.abs(ours.mid) + ours.radius / EPS
    differ = np.abs(ours.mid - theirs) > READING_ERROR * terms
    return not (differ & np.isfinite(ours.mid)).any()
