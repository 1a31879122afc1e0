"""Polynomials are linear in their monomials, so each monomial of ``u`` gets a column.

At degree two, a matrix of those columns must be at least ``uuᵀ``: one semidefinite block for each
atom or, when no two coordinates are ever multiplied, a small cone ``U_jj >= u_j²`` for each. That
is exact for upper bounds, and for all bounds without a support. The diagonal lift is also exact on
a box. Other degrees and supports need the matrices of ``localisers.py``.
"""

import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.forms import Form, constant, scaled
from advsvm.reformulate.space import Space
from advsvm.spec.cones import Cone
from advsvm.spec.interval import Array
from advsvm.spec.monomials import Monomials
from advsvm.spec.nodes import Node, factor_pairs
from advsvm.spec.sparse import total


class Lift:
    """The space's first columns are the ``monomials``.

    ``table[j, k]`` is the column of the product of columns ``j`` and ``k``, or -1. ``rows`` are
    those of the cones that `close` adds.
    """

    def __init__(self, space: Space, monomials: Monomials) -> None:
        d = space.d
        self.space, self.monomials, self.full = space, monomials, not monomials.separate
        self.table = np.full((d + 1, d + 1), -1)
        self.table[0] = self.table[:, 0] = np.arange(d + 1)
        quadratic = np.flatnonzero(monomials.degrees == 2)
        j, k = monomials.factors[quadratic, :2].T
        self.table[j + 1, k + 1] = self.table[k + 1, j + 1] = quadratic
        self.U, self.on_diagonal = space.fresh(monomials.count() - d - 1), j == k
        self.rows = np.zeros(0, int)

    def polynomial(self, coefficients: Array) -> Form:
        """The form of polynomials ``(n, cells, size, ·)`` in the move from each line's centre."""
        units = self.monomials.at(self.space.layout.step)[:, :, None, : coefficients.shape[3]]
        return Form.read((coefficients * units).reshape(-1, coefficients.shape[3]))

    def close(self) -> None:
        """Require ``U ⪰ uuᵀ``, once the moments are in.

        A square that no moment bounds from above is left free. Its cone would constrain nothing
        in the limit, and would leave the dual without an interior.
        """
        space, lines, d = self.space, self.space.lines, self.space.d
        bounded = np.zeros(space.width, bool)
        for group in space.groups:
            one_way = group.kinds in ({"nonneg"}, {"psd"})
            bounded[group.form.col[(group.form.data < 0) | (not one_way)]] = True
        j = np.flatnonzero(bounded[np.diag(self.table)[1:]])
        if self.full and len(j):
            weights = np.r_[1, np.full(d, 2**0.5), np.where(self.on_diagonal, 1, 2**0.5)]
            entries = space.stack([constant(np.ones(lines)), space.u, self.U])
            self.rows = space.require(scaled(entries, np.tile(weights, lines)), "psd")
        elif len(j):
            one, pick = constant(np.ones(lines * len(j))), sp.eye_array(d, format="csr")[j]
            U, u = space.each(pick, self.U), space.each(pick, space.u)
            entries = space.stack([total([one, U]), total([one, -U]), 2 * u])
            cones = [Cone("soc", np.arange(3 * len(j)).reshape(3, -1).T)]
            self.rows = space.require(entries, cones)

    def product(self, node: Node, left: Form, right: Form) -> Form:
        """The form of a square, a sum of squares or a product, from those of its factors."""
        target, i, j = factor_pairs(node)
        line = np.arange(self.space.lines)[:, None]
        left = left.take((line * node.args[0].size + i).ravel())
        right = right.take((line * node.args[-1].size + j).ravel())
        # Pair each stored coefficient on the left with each one in the same row on the right.
        a, b = right.entries_of(left.row)
        columns = self.table[left.col[a], right.col[b]]
        rows = (line * node.size + target).ravel()[left.row[a]]
        shape = (self.space.lines * node.size, self.space.width)
        return Form.of(rows, columns, left.data[a] * right.data[b], shape)

    def secants(self, low: Array, high: Array) -> Form:
        """``(xbar - low) * (high - xbar)`` for edges ``(n, cells, d)`` taken from each centre."""
        step = self.space.layout.step
        squares = sp.eye_array(len(self.on_diagonal), format="csr")[self.on_diagonal]
        parts = [scaled(self.space.u, (low + high) * step), constant(-low * high)]
        return total([*parts, scaled(self.space.each(squares, self.U), -(step**2))])
