"""Noise orthogonal to the slopes of the loss is wasted, so a point needs one coordinate per piece.

Accepts specs that see ``δ`` only through its mean and Euclidean length, or through a bound on its
covariance, which has no preferred direction once it is whitened. The regions of a probability must
be polyhedra, whose normals stand in for slopes. Emits the same spec in fewer dimensions. Exact:
projecting on the span keeps the loss, and lengthens nothing.
"""

from dataclasses import dataclass, replace
from functools import partial

import cvxpy as cp
import numpy as np

from advsvm.certify.candidate import Candidate, DualPoint, known
from advsvm.certify.linear import jacobian
from advsvm.reformulate.rule import Reduction, Rule
from advsvm.reformulate.terms import budget_term, term_dual
from advsvm.spec.adversary import E, outer
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.nodes import Node, constant
from advsvm.spec.pieces import Hinge, Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term, fixes_mean, isotropic, terms
from advsvm.spec.tracing import Condition, Constraint, symbolic

_LEAST_VARIANCE = 4 * EPS  # of a correlation matrix, whose rounding hides anything smaller


class Span(Rule):
    forms = ("reduced", "auto")

    def refusal(self) -> str | None:
        loss, found = self.whole.loss, self.terms or []
        rest = [term.constraint for term in found if term.role != "mean"]
        if self._has_covariance:
            bounded = rest[0].relation == "<<"
        else:
            bounded = isotropic(found) and (
                bool(self.family) or all(c.relation == "<=" for c in rest)
            )
        regions = [region.constraint for region in loss.regions]
        polyhedra = all(c.slack.affine and not c.semidefinite for c in regions)
        pays = self.form == "reduced" or self._has_covariance or self.whole.d >= self._directions
        if rest and bounded and polyhedra and pays and not loss.symbolic:
            return None
        return (
            "numbers in the loss, under an adversary that sees δ only through its mean and its "
            "Euclidean length or covariance"
        )

    def rows_at_once(self) -> int:
        d, L = self.whole.d, self.whole.loss.count
        exponent = 2 if self._has_covariance else 1
        return min(
            2**20 // (L * d**exponent), 2**13 // (L * min(self._directions, d) ** exponent), 256
        )

    @property
    def _has_covariance(self) -> bool:
        return self.family is not None and self.family.kind == "covariance"

    @property
    def _directions(self) -> int:
        loss = self.whole.loss
        return max(loss.count, sum(region.constraint.slack.size for region in loss.regions))

    def apply(self, problem: Problem) -> Reduction:
        found, loss, X = terms(problem) or [], problem.loss, problem.X
        at_x = problem.enclose(X[:, None])
        normals = [jacobian(region.constraint.slack, at_x).mid for region in loss.regions]
        # With the mean fixed, a slope that all pieces share earns nothing.
        reference = loss.A.mid[:, 0] * (fixes_mean(found) and not isinstance(loss, Hinge))
        if normals:
            count = max(map(len, normals))
            spanning = np.hstack([np.broadcast_to(N, (count, *N.shape[1:])) for N in normals])
        else:
            spanning = loss.A.mid - (
                loss.A.mid[:, :1] if isinstance(loss, Hinge) else reference[:, None]
            )
        basis = _Basis.of(spanning, budget_term(found))
        rank = basis.moves.shape[2]

        slopes = (loss.slopes().mid - reference[:, None]) @ basis.slopes
        small = Loss(Interval(slopes), Interval(loss.heights(X)))
        for k, (region, N) in enumerate(zip(loss.regions, normals)):
            offsets = at_x.flat(region.constraint.slack).mid[:, 0]
            small = _with_region(small, f"region {k}", region, N @ basis.slopes, offsets)
        budgets = np.column_stack(
            [np.broadcast_to(t.bound.reshape(len(t.bound), -1)[:, 0], len(X)) for t in found]
        )
        constraints = symbolic(lambda z, x, data: _respell(found, z - x, data), (rank,), budgets)
        smaller = Problem(
            constraints,
            small,
            (rank,),
            np.zeros((len(X), rank)),
            budgets,
            problem.weights,
            problem.names,
        )
        back = partial(_back, problem, found, smaller, basis, reference)
        return Reduction(smaller, back, f"project on the span of the pieces, of dimension {rank}")


@dataclass(frozen=True)
class _Basis:
    """New coordinates ``z = projection @ δ``. A point ``z`` stands for ``δ = moves @ z``.

    A slope ``a`` in the span equals ``(a @ slopes) @ projection``.
    """

    moves: Array
    slopes: Array
    projection: Array

    @classmethod
    def of(cls, spanning: Array, term: Term) -> "_Basis":
        order = np.argsort(~spanning.any(axis=2), axis=1, kind="stable")
        used = order[:, : max(spanning.any(axis=2).sum(axis=1).max(), 1)]
        spanning = np.take_along_axis(spanning, used[..., None], axis=1)
        if term.role != "outer":
            Q = np.linalg.qr(spanning.swapaxes(1, 2))[0]
            return cls(Q, Q, Q.swapaxes(1, 2))
        # Whiten within the span. That needs no inverse of the covariance, which may be singular.
        unit = np.sqrt(np.diag(term.bound[0]))[:, None]
        inverse = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)
        correlation = inverse * term.bound[0] * inverse.T
        Q = np.linalg.qr(unit * spanning.swapaxes(1, 2))[0]
        variances, axes = np.linalg.eigh(Q.swapaxes(1, 2) @ correlation @ Q)
        Q, deviations = Q @ axes, np.sqrt(np.maximum(variances, _LEAST_VARIANCE))[:, None]
        projection = (inverse * Q / deviations).swapaxes(1, 2)
        return cls(unit * (correlation @ Q) / deviations, unit * Q * deviations, projection)


def _with_region(loss: Loss, name: str, region: Condition, normals: Array, offsets: Array) -> Loss:
    """Add the condition ``normals @ z + offsets >= 0``, or ``== 0``."""
    n, (size, rank) = loss.b.shape[0], normals.shape[1:]
    leaves = {
        f"{name} normals": np.broadcast_to(normals, (n, size, rank)),
        f"{name} offsets": np.broadcast_to(offsets, (n, size)),
    }
    matrix, vector = (Node(leaf, value.shape[1:]) for leaf, value in leaves.items())
    slack = Node("add", (size,), (Node("matmul", (size,), (matrix, Node("xbar", (rank,)))), vector))
    relation = "==" if region.constraint.relation == "==" else "<="
    condition = Condition(Constraint(relation, constant(0.0), slack), region.binds)
    return replace(loss, regions=(*loss.regions, condition), leaves=loss.leaves | leaves)


def _respell(found: list[Term], z: cp.Expression, budgets: cp.Expression) -> list[cp.Constraint]:
    constraints = []
    for index, term in enumerate(found):
        c = term.constraint
        if term.role == "mean":
            constraints.append(E(z) == 0)
        elif term.role == "outer":
            constraints.append(E(outer(z)) << np.eye(z.size))
        else:
            length = cp.norm(z, 2) if term.role == "norm" else cp.sum_squares(z)
            left = E(length, c.pooled) if c.moments else length
            right = term.bound[0] if c.pooled else budgets[index]
            constraints.append(left == right if c.relation == "==" else left <= right)
    return constraints


def _back(
    problem: Problem,
    found: list[Term],
    smaller: Problem,
    basis: _Basis,
    reference: Array,
    candidate: Candidate,
    tol: float,
) -> Candidate:
    atoms, dual = candidate.atoms, candidate.dual
    if atoms:
        atoms = replace(
            atoms, points=problem.X[:, None] + atoms.points @ basis.moves.swapaxes(1, 2)
        )
    return Candidate(
        atoms, dual and _dual_back(problem, found, smaller, basis.projection, reference, dual)
    )


def _dual_back(
    problem: Problem,
    found: list[Term],
    smaller: Problem,
    P: Array,
    reference: Array,
    dual: DualPoint,
) -> DualPoint:
    rank, beta = smaller.d, reference
    prices: list[tuple[Array, Array | None]] = []
    for term, small in zip(found, terms(smaller) or []):
        price, slopes = dual.multipliers[small.constraint], dual.slopes.get(small.node)
        if term.role == "mean":
            beta = beta + (known(price) @ P)[:, 0]
        elif term.role == "outer":
            ridge = 0 if dual.ridge is None else dual.ridge.max(axis=1)[..., None] * np.eye(rank)
            matrix = P.swapaxes(1, 2) @ (known(price).reshape(-1, rank, rank) + ridge) @ P
            prices.append((matrix.reshape(len(matrix), -1), None))
        else:
            prices.append((price[..., 0], None if slopes is None else -slopes @ P))
    result = term_dual(problem.X, found, beta, prices)
    for region, small_region in zip(problem.loss.regions, smaller.loss.regions):
        result.multipliers[region.constraint] = dual.multipliers[small_region.constraint]
    return result
