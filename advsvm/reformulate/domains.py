"""Refuse a function whose domain would confine the adversary without the user having said so."""

import numpy as np

from advsvm.reformulate.forms import row_of
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import EPS, Array
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import nonnegative

_ROUNDING = 8 * EPS


def check_domains(problem: Problem, centre: Array) -> None:
    regions = [region.constraint for region in problem.loss.regions]
    at = problem.on(centre[:, None])
    for c in (*problem.constraints, *regions):
        for node in c.slack.walk():
            if not (node.random and node.one_sided) or nonnegative(node.args[0]):
                continue
            base, odd = node.args[0], node.op == "power" and node.data > 0 and node.data % 2 == 1
            stated = [*problem.support, *_same_region(problem, c)]
            if (odd or not (at(base) > 0).all()) and not _imposed(problem, base, stated, at):
                raise c.error(
                    "CVXPY would silently confine the argument of this power or logarithm to be "
                    "non-negative. State that bound as a constraint if you mean it, or use cp.abs "
                    "or cp.pos. A signed odd moment is not convex, and is not supported."
                )


def _same_region(problem: Problem, c: Constraint) -> list[Constraint]:
    pieces = {region.constraint: region.binds.any(axis=1) for region in problem.loss.regions}
    return [other for other in pieces if c in pieces and (pieces[other] == pieces[c]).all()]


def _imposed(problem: Problem, base: Node, stated: list[Constraint], at: Evaluator) -> bool:
    """Whether bounds on coordinates, or one affine constraint, keep a node non-negative."""
    if not base.affine:
        return False
    n, d = problem.n, problem.d
    derivatives = Derivatives(at, n, 1, d)

    def values(node: Node) -> Array:
        return np.broadcast_to(at.flat(node), (n, 1, node.size)).ravel()

    slopes = derivatives(base)[:, : n * d]
    low, high = np.full(n * d, -np.inf), np.full(n * d, np.inf)
    for c in stated:
        if not c.slack.affine:
            continue
        J, slack = derivatives(c.slack)[:, : n * d], values(c.slack)
        if J.shape == slopes.shape and not (slopes != J).nnz and (values(base) >= slack).all():
            return True
        alone = np.diff(J.indptr)[row_of(J)] == 1
        edge, slope = -slack[row_of(J)[alone]] / J.data[alone], J.data[alone]
        np.maximum.at(
            low, J.indices[alone], np.where((slope > 0) | (c.relation == "=="), edge, -np.inf)
        )
        np.minimum.at(
            high, J.indices[alone], np.where((slope < 0) | (c.relation == "=="), edge, np.inf)
        )
    slopes.eliminate_zeros()
    worst = slopes.data * np.where(slopes.data > 0, low[slopes.indices], high[slopes.indices])
    least = values(base) + np.bincount(row_of(slopes), worst, slopes.shape[0])
    return bool((least >= -_ROUNDING * np.abs(values(base))).all())
