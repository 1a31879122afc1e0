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
from advsvm.spec.trees import (
    cvxpy_function,
    cvxpy_slack,
    cvxpy_value,
    expectations,
    leaves_of,
    quote,
)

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
        if (written := problem.loss.written) and not _reads_loss(*written, few, points):
            return quote(written[0])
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


def _reads_loss(
    expr: cp.Expression, symbols: dict[str, cp.Expression], problem: Problem, points: Array
) -> bool:
    ours = problem.pieces_at(points).max(axis=2)[..., None]
    theirs = _values(expr, symbols, problem, points)
    if _agree(ours, theirs):
        return True
    nearby = _values(expr, symbols, problem, points, _nudged(expr, symbols))
    return _agree(ours, theirs, nearby - theirs)


def _values(
    expr: cp.Expression,
    symbols: dict[str, cp.Expression],
    problem: Problem,
    points: Array,
    others: dict[int, Array] | None = None,
) -> Array:
    leaves, function = problem.leaves(points), cvxpy_function(expr)
    values = np.empty((*points.shape[:2], expr.size))
    for row, atom in np.ndindex(points.shape[:2]):
        given = {
            id(leaf): leaves[name][row, atom if name == "xbar" else 0]
            for name, leaf in symbols.items()
        }
        values[row, atom] = function(given | (others or {})).ravel()
    return values


def _nudged(expr: cp.Expression, symbols: dict[str, cp.Expression]) -> dict[int, Array]:
    """The user's own variables and parameters, each entry changed by up to the allowed error.

    That shows the size of terms that cancel within one of our coefficients, as in ``z - v * z`` at
    an optimum with ``v`` near 1.
    """
    random, ours = np.random.default_rng(0), set(map(id, symbols.values()))
    return {
        id(leaf): cvxpy_value(leaf, {}) * (1 + READING_ERROR * random.random(leaf.shape))
        for leaf in leaves_of(expr)
        if id(leaf) not in ours
    }


def _agree(ours: Interval, theirs: Array, leeway: Array | float = 0.0) -> bool:
    """Outside a function's domain there is nothing to compare."""
    terms = np.abs(ours.mid) + ours.radius / EPS
    differ = np.abs(ours.mid - theirs) > READING_ERROR * terms + np.abs(leeway)
    return not (differ & np.isfinite(ours.mid)).any()
