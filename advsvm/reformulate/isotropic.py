"""Specs that see ``δ = xbar - x`` only through its mean and its Euclidean length.

An orthogonal projection keeps a mean of zero and lengthens nothing.
"""

import cvxpy as cp
import numpy as np

from advsvm.certify.candidate import DualPoint, known
from advsvm.reformulate.projection import Basis, Symmetry, orthonormal
from advsvm.reformulate.terms import term_dual
from advsvm.spec.adversary import E
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term, family, fixes_mean, isotropic, terms
from advsvm.spec.tracing import symbolic


class Isotropic(Symmetry):
    fixes_matrix = whitened = False

    def __init__(self, problem: Problem, found: list[Term]) -> None:
        self.problem, self.terms = problem, found
        self.centre, self.fixes_mean = problem.X, fixes_mean(found)

    @classmethod
    def of(cls, problem: Problem, found: list[Term] | None) -> "Isotropic | None":
        """An equation on a length is allowed only where it is as good as a bound."""
        lengths = [term.constraint for term in found or () if term.role != "mean"]
        bounded = family(found) is not None or all(c.relation == "<=" for c in lengths)
        return cls(problem, found) if found and lengths and isotropic(found) and bounded else None

    def basis(self, spanning: Array) -> Basis:
        Q = orthonormal(spanning)
        return Basis(Q, Q, Q.swapaxes(1, 2))

    def projected(self, loss: Loss) -> Problem:
        problem, shape = self.problem, loss.A.shape[2:]
        budgets = np.column_stack([np.broadcast_to(t.bound, problem.n) for t in self.terms])
        constraints = symbolic(lambda z, x, data: _respell(self.terms, z - x, data), shape, budgets)
        origin = np.zeros((problem.n, *shape))
        return Problem(constraints, loss, shape, origin, budgets, problem.weights, problem.names)

    def dual_back(
        self, smaller: Problem, projection: Array, shared_slope: Array, dual: DualPoint
    ) -> DualPoint:
        beta = shared_slope
        prices: list[tuple[Array, Array | None]] = []
        for term, small in zip(self.terms, terms(smaller) or []):
            price, slopes = dual.multipliers[small.constraint], dual.slopes.get(small.node)
            if term.role == "mean":
                beta = beta + (known(price) @ projection)[:, 0]
            else:
                prices.append((price[..., 0], None if slopes is None else -slopes @ projection))
        return term_dual(self.centre, self.terms, beta, prices)


def _respell(found: list[Term], z: cp.Expression, budgets: cp.Expression) -> list[cp.Constraint]:
    constraints = []
    for index, term in enumerate(found):
        c = term.constraint
        if term.role == "mean":
            constraints.append(E(z) == 0)
        else:
            length = cp.norm(z, 2) if term.role == "norm" else cp.sum_squares(z)
            left = E(length, c.pooled) if c.moments else length
            right = term.bound[0] if c.pooled else budgets[index]
            constraints.append(left == right if c.relation == "==" else left <= right)
    return constraints
