"""With a support and no moments, a union of half-spaces has probability one if it can be reached.

Half-space ``k`` is ``m_k + g_k·δ >= 0``. It is within reach if ``m_k + h(g_k) >= 0``, for the
support function ``h`` of the moves. Otherwise a large enough multiplier of its inequality brings
its piece below zero on the whole support. The error rate of a linear classifier is such a loss.

Accepts a ball in any units, or finite intervals. Emits the answer. Exact.
"""

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.certify.linear import jacobian
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.rule import Formula
from advsvm.reformulate.supports import support_of
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem

OVERPRICE = 2
"""Times the least multiplier that would do, so that rounding cannot lift a piece above zero."""


class HalfSpaces(FamilyRule):
    def refusal(self) -> str | None:
        if _has_half_spaces(self.whole.loss) and not self.whole.moments and support_of(self.spec):
            return None
        return "the probability of some half-spaces in a ball or in finite intervals"

    def apply(self, problem: Problem) -> Formula:
        return Formula(lambda tol: self._answer(problem))

    def _answer(self, problem: Problem) -> Candidate:
        if (support := support_of(self.spec_on(problem))) is None:
            return Candidate()  # these rows alone may read as something else
        X, rows = problem.X, np.arange(problem.n)
        margins, normals = _half_spaces(problem)
        depths = margins + support.rise(normals)
        heights = np.broadcast_to(problem.loss.b.mid, depths.shape)
        earned = np.where(depths >= 0, heights, -np.inf)
        value = earned.max(axis=1, keepdims=True)
        best = np.argmax(np.where(earned == value, depths, -np.inf), axis=1)

        normal = normals[rows, best]
        moves = support.furthest(normal)
        points = support.points(X, moves)
        # A half-space that only touches the support is met on the edge itself, or not at all.
        touches = margins[rows, best] + np.vecdot(normal, points - X) < 0
        points[touches] = X[touches] + moves[touches]

        prices = np.where(heights > value, OVERPRICE * (heights - value) / -depths, 0.0)
        dual = support.dual(X, prices[..., None] * normals)
        for region in problem.loss.regions:
            dual.multipliers[region.constraint] = prices[..., None] * region.binds
        return Candidate(Atoms.at(points, best), dual)


def _has_half_spaces(loss: Loss) -> bool:
    """Whether this is a probability, each of whose pieces has one linear inequality at most."""
    conditions = [region.constraint for region in loss.regions]
    linear = all(c.relation == "<=" and c.slack.affine and c.slack.random for c in conditions)
    counts = sum(region.binds.sum(axis=1) for region in loss.regions)
    return loss.probability and linear and bool(np.all(counts <= 1))


def _half_spaces(problem: Problem) -> tuple[Array, Array]:
    """Each piece's ``m`` ``(n, L)`` and ``g`` ``(n, L, d)``. Both are zero if it has no region."""
    shape = problem.n, problem.loss.count
    margins, normals = np.zeros(shape), np.zeros((*shape, problem.d))
    at_x = problem.enclose(problem.X[:, None])
    for region in problem.loss.regions:
        pieces, entries = np.nonzero(region.binds)
        margins[:, pieces] = at_x.flat(region.constraint.slack).mid[:, 0, entries]
        normals[:, pieces] = jacobian(region.constraint.slack, at_x).mid[:, entries]
    return margins, normals
