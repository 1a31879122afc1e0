"""Expand a loss written as a function of ``xbar`` into pieces.

A table has one line ``[slopes, offset, coefficients of the features]`` per piece. It is an
interval, which holds the rounding of the expansion, or a CVXPY expression where the user's
variables enter. A feature is any term that is neither affine nor a maximum with a positive weight.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.adversary import call
from advsvm.spec.arrays import as_floats
from advsvm.spec.flatten import flattened
from advsvm.spec.interval import Array, Interval, concatenate, exact_sum
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node, linear_maps, selection
from advsvm.spec.pieces import Loss
from advsvm.spec.trees import quote, read

MAX_PIECES = 4096

Table: TypeAlias = "Interval | cp.Expression"


def expand(function: Callable, shape: tuple[int, ...], row_data: Array | None) -> Loss:
    """The pieces of a function of ``xbar``, and perhaps of ``row_data``."""
    xbar = cp.Variable(shape, name="xbar")
    data = None if row_data is None else cp.Parameter(row_data.shape[1:], name="row_data")
    symbols = {"xbar": xbar} | ({} if data is None else {"row_data": data})
    results = call(function, xbar, row_data=data)
    expr = results[0] if len(results) == 1 else results
    expr = cp.Constant(expr) if isinstance(expr, int | float) else expr
    if not isinstance(expr, cp.Expression) or expr.size != 1:
        raise SpecError(
            f"{quote(expr)}: a loss must be one scalar CVXPY expression. Combine entries with "
            "cp.sum or cp.max, and use probability(...) for an event."
        )
    try:
        node = read(expr, {id(symbol): name for name, symbol in symbols.items()})
        if "E" in node.uses:
            raise SpecError(
                "a loss is a function of one point. Drop E: the expectation is implied."
            )
        with np.errstate(all="ignore"):  # what is not finite is refused later
            return replace(_pieces(node, xbar.size), written=(expr, symbols))
    except SpecError as error:
        raise SpecError(f"{quote(expr)}: {error}") from None


def _pieces(node: Node, d: int) -> Loss:
    one, expansion = Interval(np.ones((1, 1))), _Expansion(d)
    table = expansion.pieces(node, one)
    if found := tuple(expansion.found):  # now it is known how many columns they need
        table = _Expansion(d, found).pieces(node, one)
    L, F = table.shape[0], table.shape[1] - d - 1
    features = selection(found, np.arange(F)) if found else None
    if isinstance(table, Interval):
        as_floats(table.mid, "The loss")
        A, b, C = table[None, :, :d], table[None, :, d], table[None, :, d + 1 :]
        loss = Loss(A, b, features=features, C=C)
        if not loss.given:
            return loss
    elif not table.is_affine():
        raise SpecError(
            "the loss must be affine in your variables at each xbar and piece. Add other "
            "terms to your objective, beside sup_expectation."
        )
    A, b, C = (Interval(np.zeros(shape)) for shape in [(1, L, d), (1, L), (1, L, F)])
    loss, table = Loss(A, b, features=features, C=C), _plain(table)
    parts = [table[:, :d], table[:, d]] + ([table[:, d + 1 :]] if F else [])
    parts += [given.source for given in loss.given]
    return replace(loss, theta=flattened(cp.hstack([cp.vec(part, order="C") for part in parts])))


class _Expansion:
    """The ``features`` have columns in the tables. Any others that turn up are ``found``."""

    def __init__(self, d: int, features: tuple[Node, ...] = ()) -> None:
        ends = d + 1 + np.cumsum([0, *(node.size for node in features)])
        self.d, self.width = d, int(ends[-1])
        self.found: dict[Node, None] = {}
        self._first_column = dict(zip(features, ends.tolist()))
        self._affine_tables: dict[Node, Table] = {}

    def pieces(self, node: Node, weights: Interval) -> Table:
        """The table of ``weights @ node``, for ``weights`` of shape ``(1, size)``."""
        if not weights.mid.any():
            return Interval(np.zeros((1, self.width)))
        if "row_data" in node.uses:
            return self._feature(node, weights)
        if node.affine:
            table = self.affine(node)
            return _weighted(weights, table) if isinstance(table, Interval) else weights.mid @ table
        if node.linear and (terms := _given_terms(node)):
            arg, rows, columns, factors = terms
            parts = [
                self._multiple(arg, _only(weights, row, column, arg), factors[k])
                for k, (row, column) in enumerate(zip(rows, columns))
                if weights.mid[0, row]
            ]
            return reduce(_sum_of_maxima, parts)
        if node.linear:
            parts = [self.pieces(arg, _rounded(weights @ M, node)) for arg, M in _matrices(node)]
            return reduce(_sum_of_maxima, parts)
        branches = node.branches
        if branches is None or (weights.mid < 0).any():
            return self._feature(node, weights)
        k = branches.shape[1]
        maxima = (
            _stack(
                [self.pieces(branches, _only(weights, e, e * k + j, branches)) for j in range(k)]
            )
            for e in np.flatnonzero(weights.mid).tolist()
        )
        return reduce(_sum_of_maxima, maxima)

    def _feature(self, node: Node, weights: Interval) -> Interval:
        if node not in self._first_column:
            self.found[node] = None
            return Interval(np.zeros((1, self.width)))
        before = self._first_column[node]
        return weights.map(lambda w: np.pad(w, [(0, 0), (before, self.width - before - node.size)]))

    def _multiple(self, node: Node, weights: Interval, factor: cp.Expression) -> Table:
        """The table of ``factor * weights @ node``, for a factor of the user's."""
        if not (factor.is_nonneg() or factor.is_nonpos()):
            return factor * self._feature(node, weights).mid
        if factor.is_nonneg():
            return factor * _plain(self.pieces(node, weights))
        return -factor * _plain(self.pieces(node, -weights))

    def affine(self, node: Node) -> Table:
        """A table with one line per entry of an affine node."""
        if node not in self._affine_tables:
            self._affine_tables[node] = self._affine(node)
        return self._affine_tables[node]

    def _affine(self, node: Node) -> Table:
        d = self.d
        if node.op == "xbar":
            return Interval(np.eye(d, self.width))
        if node.op == "const":
            return Interval(np.where(np.eye(1, self.width, d, bool), node.data.reshape(-1, 1), 0.0))
        if node.op == "given":
            return node.source.reshape((node.size, 1), order="C") @ np.eye(1, self.width, d)
        if node.op == "neg":
            return -self.affine(node.args[0])
        if node.op == "add" and all(arg.size == node.size for arg in node.args):
            return reduce(_add, map(self.affine, node.args))
        if node.op in BY_MATRIX:
            return _times(node.data, _stack([self.affine(arg) for arg in node.args]))
        terms = _given_terms(node)
        if terms is None:
            parts = [_rounded(_times(M, self.affine(arg)), node) for arg, M in _matrices(node)]
            return reduce(_add, parts)
        arg, rows, columns, factors = terms
        spread = factors.reshape((len(rows), 1), order="C") @ np.ones((1, self.width))
        gather = sp.csr_array(
            (np.ones(len(rows)), (rows, np.arange(len(rows)))), (node.size, len(rows))
        )
        return gather @ cp.multiply(spread, _plain(self.affine(arg))[columns])


def _matrices(node: Node) -> list[tuple[Node, sp.csr_array]]:
    return linear_maps(node, lambda arg: arg.data[None], 1)


def _rounded(table: Table, node: Node) -> Table:
    """The matrix of a division holds reciprocals, which are rounded themselves."""
    if node.op == "divide" and isinstance(table, Interval):
        return Interval.rounded(table.mid, 1, table.radius)
    return table


def _only(weights: Interval, source: int, target: int, node: Node) -> Interval:
    """Weights for a node: one of the given weights on one entry, and zero elsewhere."""
    return weights.map(lambda w: w[0, source] * np.eye(1, node.size, target))


def _sum_of_maxima(first: Table, second: Table) -> Table:
    """A sum of two maxima has a piece for every pair of theirs."""
    a, b = first.shape[0], second.shape[0]
    if min(a, b) > 1 and a * b > MAX_PIECES:
        raise SpecError(
            f"this sum of maxima expands to more than {MAX_PIECES} pieces, which is the cap. "
            "Bound each term on its own and add the results, which gives an upper bound."
        )
    i, j = np.divmod(np.arange(a * b), b)
    picks = sp.eye_array(a, format="csr")[i], sp.eye_array(b, format="csr")[j]
    table = _add(_times(picks[0], first), _times(picks[1], second))
    if not isinstance(table, Interval):
        return table
    distinct, place = np.unique(table.mid, axis=0, return_inverse=True)
    radius = np.zeros_like(distinct)
    np.maximum.at(radius, place.ravel(), table.radii)
    return Interval(distinct, radius)


def _given_terms(node: Node) -> tuple[Node, Array, Array, cp.Expression] | None:
    """For a product with the user's expression: the other factor, and the map's entries."""
    given = [arg for arg in node.args if arg.op == "given"]
    if node.op not in PRODUCTS or not given:
        return None
    # The map's entries are entries of the user's expression: number them to see which.
    numbered = Node("multiply" if node.op == "divide" else node.op, node.shape, node.args)
    numbers = np.arange(1.0, given[0].size + 1).reshape(1, *given[0].shape)
    ((arg, M),) = linear_maps(numbered, lambda _: numbers, 1)
    M = M.tocoo()
    factors = cp.vec(given[0].source, order="C")[M.data.astype(int) - 1]
    return arg, M.row, M.col, cp.vec(1 / factors, order="C") if node.op == "divide" else factors


def _times(M: sp.csr_array, table: Table) -> Table:
    if not isinstance(table, Interval):
        return M @ table
    if (np.diff(M.indptr) == 1).all() and (M.data == 1).all():  # it only picks lines
        return table[M.indices]
    return (table.map(np.transpose) @ M.T).map(np.transpose)


def _weighted(weights: Interval, table: Interval) -> Interval:
    """``weights @ table``. To pick one line, or its negative, rounds nothing."""
    (lines,) = np.nonzero(weights.magnitude[0])
    if len(lines) == 1 and weights.exact and abs(weight := weights.mid[0, lines[0]]) == 1:
        return table[lines] if weight > 0 else -table[lines]
    return weights @ table


def _add(first: Table, second: Table) -> Table:
    if isinstance(first, Interval) and isinstance(second, Interval):
        return exact_sum(first, second)
    return _plain(first) + _plain(second)


def _stack(tables: list[Table]) -> Table:
    if all(isinstance(table, Interval) for table in tables):
        return concatenate(tables, 0)
    return cp.vstack([_plain(table) for table in tables])


def _plain(table: Table) -> cp.Expression | Array:
    return table.mid if isinstance(table, Interval) else table
