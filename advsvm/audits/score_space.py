"""Under a bound on one norm of the move, an audit in ``d`` columns is one in a few.

A row matters only through its scores, and a move only through its length and what it adds to them.
So each row stands at the origin of a small space, with its scores as the intercepts.

- A Euclidean move is wasted outside the span of the differences between the classes' weights.
  With two classes and any norm, it is wasted off the line along which their difference rises most.
- If the mean is free, then mass that goes to class ``k`` from a row of class ``y`` goes along the
  line on which ``w_k - w_y`` rises most. Only the length of the move is left to choose.

Both are exact. The scores and the new slopes are rounded once more, which no bound counts.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from advsvm.audits.linear_model import LinearModel
from advsvm.reformulate.projection import orthonormal
from advsvm.reformulate.terms import steepest_direction
from advsvm.spec.adversary import Adversary, E
from advsvm.spec.arrays import Matrix
from advsvm.spec.evaluation import norm
from advsvm.spec.family import Family
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node, constant
from advsvm.spec.pieces import Hinge, Loss
from advsvm.spec.tracing import Condition, Constraint

COVERS = "the scores of the rows and the lengths of the weights, as float64 computes them"


@dataclass(frozen=True, eq=False)
class ScoreSpace:
    """Rows with these ``scores`` ``(n, K)`` and ``labels``, under the ``family``.

    ``W`` holds the weights in the family's units, less those of the first class. The columns of
    ``basis`` span the moves. Without one, the only coordinate is the length of the move.
    """

    family: Family
    W: Array
    basis: Array | None
    scores: Array
    labels: Array

    @classmethod
    def of(cls, model: LinearModel, family: Family, X: Matrix, labels: Array) -> "ScoreSpace":
        W, units, basis = model.W - model.W[0], family.units, None
        if units:
            W = units.weights(W)[:, units.noisy]
        if len(W) == 2:
            basis = steepest_direction(W[1:], family.p).T
        elif family.unbiased:
            basis = orthonormal(W[None])[0]
        return cls(family, W, basis, X @ model.W.T + model.intercept, labels)

    @property
    def points(self) -> Array:
        """Where the rows stand."""
        return np.zeros((len(self.labels), 1 if self.basis is None else self.basis.shape[1]))

    @property
    def adversary(self) -> Adversary:
        """The family in this space. Its bound comes last, and is the ``row_data`` if it varies."""
        kind, unbiased = self.family.kind, self.family.unbiased

        def spec(xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | float) -> list:
            squared = kind in ("square", "wasserstein2")
            size = cp.sum_squares(xbar - x) if squared else cp.norm(xbar - x, 2)
            bounded = size if kind == "ball" else E(size, pooled=not unbiased)
            return [*([E(xbar) == x] if unbiased else []), bounded <= row_data]

        if self.family.row_sigma is None:
            return Adversary(lambda xbar, x: spec(xbar, x, float(self.family.sigma)))
        return Adversary(spec)

    def hinge(self) -> Loss:
        if self.basis is None:
            return Loss(Interval(self._slopes()), Interval(self._margins() + self._rivals()))
        slopes = (self.W @ self.basis)[None]
        return Hinge(Interval(slopes), Interval(self.scores), labels=self.labels)

    def error(self) -> Loss:
        """Piece ``k`` counts where class ``k`` scores at least as much as the label."""
        leaves = {"slopes": self._slopes(), "margins": self._margins()}
        _, K, rank = leaves["slopes"].shape
        rises = Node("matmul", (K,), (Node("slopes", (K, rank)), Node("xbar", (rank,))))
        leads = Node("add", (K,), (rises, Node("margins", (K,))))
        beaten = Condition(Constraint("<=", constant(0.0), leads), np.eye(K, dtype=bool))
        return Loss(Interval(np.zeros((1, K, rank))), Interval(self._rivals()), (beaten,), leaves)

    def moves(self, row: int, points: Array) -> Array:
        """The moves ``(m, d)`` of a row that some ``points`` of this space stand for."""
        if self.basis is None:
            label = self.labels[row]
            slopes = self.W - self.W[label]
            scores = self.scores[row] + points * norm(slopes, self.family.q)
            scores[:, label] = -np.inf
            moves = points * steepest_direction(slopes[scores.argmax(axis=1)], self.family.p)
        else:
            moves = points @ self.basis.T
        return self.family.units.moves(moves) if self.family.units else moves

    def _slopes(self) -> Array:
        """Of each class's score less the label's, ``(n, K, rank)``."""
        if self.basis is None:
            by_label = [[norm(w - own, self.family.q) for w in self.W] for own in self.W]
            return np.array(by_label)[self.labels, :, None]
        slopes = self.W @ self.basis
        return slopes - slopes[self.labels, None]

    def _margins(self) -> Array:
        return self.scores - np.take_along_axis(self.scores, self.labels[:, None], axis=1)

    def _rivals(self) -> Array:
        return 1.0 * (np.arange(len(self.W)) != self.labels[:, None])
