"""Quadratic moments are linear in ``U ⪰ uuᵀ``.

Accepts products of two affine expressions. Emits one semidefinite block per atom or, when no
two coordinates are ever multiplied, a small cone ``U_jj >= u_j²`` for each. Exact for upper
bounds, and for all bounds without a support. The diagonal lift is also exact on a box.
"""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.forms import Form, constant, row_of, scaled, total
from advsvm.reformulate.space import Space
from advsvm.spec.cones import Cone
from advsvm.spec.derivatives import dependence
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node, argument_matrices, factor_pairs
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature, monotonicity

LiftKind: TypeAlias = Literal["diagonal", "full"] | None


def choose_lift(problem: Problem, lmi: bool, tight: bool) -> LiftKind:
    """The smallest lift that can express the moments.

    A square that is bounded from above needs none. Nor does one in an equation, which is then
    relaxed, unless the program is to be ``tight``.
    """
    at = problem.on(problem.X[:, None])
    found = [(c, *square) for c in problem.moments for square in quadratic_moments(c, at)]
    needed = any(
        not curvature(node) or c.semidefinite or (c.relation != "==" and 1 in signs)
        for c, node, signs in found
    )
    if not (found and (needed or tight or lmi)):
        return None
    separate = not lmi and all(is_diagonal(node, at, problem.d) for _, node, _ in found)
    return "diagonal" if separate else "full"


def quadratic_moments(c: Constraint, at: Evaluator) -> Iterator[tuple[Node, set[int]]]:
    """The quadratic functions that are moments, with the signs of the slack's slope in each."""

    def visit(node: Node, signs: set[int], inside: bool) -> Iterator[tuple[Node, set[int]]]:
        if node.quadratic and inside:
            yield node, signs
        elif not node.affine and (node.linear or not inside):
            for k, arg in enumerate(node.args):
                if arg.random:
                    own = {sign * other for sign in signs for other in _signs(node, k, at)}
                    yield from visit(arg, own, inside or node.op == "E")

    return visit(c.slack, {1}, False)


def _signs(node: Node, k: int, at: Evaluator) -> set[int]:
    """The signs that a node's slope in its argument ``k`` may have."""
    if not node.linear:
        direction = monotonicity(node, k) if curvature(node) else 0
        return {direction} if direction else {1, -1}
    if node.op in BY_MATRIX or node.op in PRODUCTS:
        factors = argument_matrices(node)[k].data if node.op in BY_MATRIX else at(node.args[1 - k])
        return {sign for sign in (1, -1) if (sign * factors > 0).any()}
    return {-1 if node.op == "neg" else 1}


def is_diagonal(node: Node, at: Evaluator, d: int) -> bool:
    """Whether a quadratic function never multiplies two different coordinates."""
    _, i, j = factor_pairs(node)
    left, right = dependence(node.args[0], at, d)[i], dependence(node.args[-1], at, d)[j]
    products = (left.T @ right).tocoo()
    return bool((products.row == products.col).all())


class Lift:
    """``table[j, k]`` is the column of the product of columns ``j`` and ``k``, or -1."""

    def __init__(self, space: Space, full: bool) -> None:
        d = space.d
        self.space, self.full = space, full
        self.table = np.full((d + 1, d + 1), -1)
        self.table[0] = self.table[:, 0] = np.arange(d + 1)
        j, k = np.triu_indices(d) if full else np.diag_indices(d)
        self.table[j + 1, k + 1] = self.table[k + 1, j + 1] = space.width + np.arange(len(j))
        self.U, self.on_diagonal = space.fresh(len(j)), j == k
        self.diagonal = space.each(sp.eye_array(len(j), format="csr")[j == k], self.U)

    def close(self) -> None:
        """Require ``U ⪰ uuᵀ``, once the moments are in.

        A square that no moment bounds from above is left free. Its cone would constrain nothing
        in the limit, and would leave the dual without an interior.
        """
        space, lines, d = self.space, self.space.lines, self.space.d
        bounded = np.zeros(space.width, bool)
        for group in space.groups:
            one_way = group.kinds in ({"nonneg"}, {"psd"})
            bounded[group.form.indices[(group.form.data < 0) | (not one_way)]] = True
        j = np.flatnonzero(bounded[np.diag(self.table)[1:]])
        if self.full and len(j):
            weights = np.r_[1, np.full(d, 2**0.5), np.where(self.on_diagonal, 1, 2**0.5)]
            entries = space.stack([constant(np.ones(lines)), space.u, self.U])
            space.require(scaled(entries, np.tile(weights, lines)), "psd")
        elif len(j):
            one, pick = constant(np.ones(lines * len(j))), sp.eye_array(d, format="csr")[j]
            U, u = space.each(pick, self.U), space.each(pick, space.u)
            entries = space.stack([total([one, U]), total([one, -U]), 2 * u])
            space.require(entries, [Cone("soc", np.arange(3 * len(j)).reshape(3, -1).T)])

    def product(self, node: Node, left: Form, right: Form) -> Form:
        """The form of a square, a sum of squares or a product, from those of its factors."""
        target, i, j = factor_pairs(node)
        line = np.arange(self.space.lines)[:, None]
        left = left[(line * node.args[0].size + i).ravel()]
        right = right[(line * node.args[-1].size + j).ravel()]
        # Pair each stored coefficient on the left with each one in the same row on the right.
        row = row_of(left)
        counts = np.diff(right.indptr)[row]
        a = np.repeat(np.arange(left.nnz), counts)
        b = np.arange(len(a)) + np.repeat(right.indptr[row] - np.cumsum(counts) + counts, counts)
        columns = self.table[left.indices[a], right.indices[b]]
        where = (line * node.size + target).ravel()[row[a]], columns
        shape = (self.space.lines * node.size, self.space.width)
        return Form((left.data[a] * right.data[b], where), shape)

    def secants(self, low: Array, high: Array) -> Form:
        """``(xbar - low) * (high - xbar)`` for edges ``(n, cells, d)`` taken from each centre."""
        step = self.space.layout.step
        parts = [scaled(self.space.u, (low + high) * step), constant(-low * high)]
        return total([*parts, scaled(self.diagonal, -(step**2))])
