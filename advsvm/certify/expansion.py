"""Multiply out the entries of a tree on each cell, as polynomials in the move from an origin."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from advsvm.certify.cells import Cells
from advsvm.certify.linear import jacobian, pull_back
from advsvm.spec.cases import table_of
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import Array, Interval, concatenate, where
from advsvm.spec.monomials import Monomials
from advsvm.spec.nodes import Node, factor_pairs, random_arguments
from advsvm.spec.walks import bottom_up


class Expanded(NamedTuple):
    """``coefficients`` ``(n, cells, size, ·)``, which say nothing where an entry is ``unknown``.

    That is where it is no polynomial, or needs other monomials. Leading axes may have length one.
    """

    coefficients: Interval
    unknown: Array


class Expansion:
    """``at_origin`` evaluates at one point of each cell of each row."""

    def __init__(self, monomials: Monomials, cells: Cells, at_origin: IntervalEvaluator) -> None:
        self.monomials, self._winners, self._at = monomials, cells.winners, at_origin
        self._known: dict[Node, Expanded] = {}

    def __call__(self, node: Node) -> Expanded:
        return bottom_up(node, self._below, self._expand, self._known)

    def _below(self, node: Node) -> Sequence[Node]:
        if node.affine or node.op == "E":
            return ()
        if node in self._winners:
            return (table_of(node),)
        if node.linear:
            return random_arguments(node)
        return node.args if node.multiplies else ()

    def _expand(self, node: Node) -> Expanded:
        if node.affine:
            return self._affine(node)
        if node.linear and node.op != "E":
            shares = pull_back(node, Interval(np.eye(node.size)[None]), self._at, fixed_too=True)
            return reduce(_sum, (_mapped(M[:, None], self(arg)) for arg, M in shares))
        if node in self._winners:
            return self._chosen(node)
        if node.multiplies:
            return self._product(node)
        return Expanded(Interval(np.zeros((1, 1, node.size, 1))), np.ones((1, 1, node.size), bool))

    def _affine(self, node: Node) -> Expanded:
        value = self._at.flat(node)
        unknown = ~np.isfinite(value.mid)
        constant = where(unknown, 0.0, value)[..., None]
        if not node.random:
            return Expanded(constant, unknown)
        slopes = jacobian(node, self._at)[:, None]
        lead = np.broadcast_shapes(value.shape, slopes.shape[:3])
        return Expanded(concatenate([_spread(constant, lead), _spread(slopes, lead)], 3), unknown)

    def _chosen(self, node: Node) -> Expanded:
        winners, table = self._winners[node], self(table_of(node))
        cells, size, k = winners.shape
        cell, place = np.arange(cells)[:, None], np.arange(size) * k + winners.argmax(axis=2)

        def pick(array: Array) -> Array:
            return array[:, cell % array.shape[1], place]

        return Expanded(table.coefficients.map(pick), pick(table.unknown) | ~winners.any(axis=2))

    def _product(self, node: Node) -> Expanded:
        entry, i, j = factor_pairs(node)
        left, right = _entries(self(node.args[0]), i), _entries(self(node.args[-1]), j)
        if node.elementwise:
            return reduce(self.times, [left] * int(node.data))
        adds = 1.0 * (np.arange(node.size)[:, None] == entry)
        return _mapped(Interval(adds), self.times(left, right))

    def times(self, left: Expanded, right: Expanded) -> Expanded:
        """Entry by entry. Only the monomials that meet in some entry are paired."""
        p, q = left.coefficients, right.coefficients
        in_p, in_q = ((part.magnitude != 0).any(axis=(0, 1)) for part in (p, q))
        a, b = np.nonzero(in_p.T @ in_q)
        terms, places = p[..., a] * q[..., b], self.monomials.products(a, b)
        lost = (terms.magnitude[..., places < 0] != 0).any(axis=-1)
        return Expanded(collected(terms, places), left.unknown | right.unknown | lost)


def collected(terms: Interval, places: Array) -> Interval:
    """The polynomials with these ``terms`` on the last axis. A place of -1 drops its term."""
    kept, lead = np.flatnonzero(places >= 0), terms.shape[:-1]
    if not len(kept):
        return Interval(np.zeros((*lead, 1)))
    adds = sp.csr_array((np.ones(len(kept)), (kept, places[kept])), (len(places), places.max() + 1))
    return (terms.reshape(-1, len(places)) @ adds).reshape(*lead, -1)


def padded(polynomials: Interval, length: int) -> Interval:
    """The same polynomials, with so many coefficients."""
    widths = [(0, 0)] * (len(polynomials.shape) - 1) + [(0, length - polynomials.shape[-1])]
    return polynomials.map(lambda array: np.pad(array, widths))


def _sum(first: Expanded, second: Expanded) -> Expanded:
    length = max(first.coefficients.shape[-1], second.coefficients.shape[-1])
    total = padded(first.coefficients, length) + padded(second.coefficients, length)
    return Expanded(total, first.unknown | second.unknown)


def _mapped(matrix: Interval, entries: Expanded) -> Expanded:
    unknown = (matrix.magnitude != 0) @ entries.unknown[..., None]
    return Expanded(matrix @ entries.coefficients, unknown[..., 0])


def _entries(expanded: Expanded, places: Array) -> Expanded:
    return Expanded(expanded.coefficients[:, :, places], expanded.unknown[:, :, places])


def _spread(part: Interval, lead: tuple[int, ...]) -> Interval:
    return part.map(lambda array: np.broadcast_to(array, (*lead, array.shape[-1])))
