"""Single entries of trees as affine forms in rational arithmetic, to tell which cells are empty.

Two conditions can contradict each other only if they are parallel. With ``k`` kinks on one line,
that leaves ``k + 1`` cells out of ``2ᵏ``. Since nothing is rounded, it also settles which cell owns
a boundary.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from math import inf
from typing import NamedTuple, TypeAlias

import numpy as np

from advsvm.spec.cases import table_of
from advsvm.spec.nodes import BY_ENTRY, BY_MATRIX, PRODUCTS, Node, factor_pairs
from advsvm.spec.problem import Problem
from advsvm.spec.walks import bottom_up

ONE = "one"

Form: TypeAlias = dict[Hashable, Fraction]
"""Coefficients of ``ONE``, of the coordinates by number, and of the entries that vary by row."""

Direction: TypeAlias = frozenset[tuple[Hashable, Fraction]]


class Entry(NamedTuple):
    node: Node
    place: int


@dataclass(frozen=True)
class Range:
    """The values that are left along one direction. An end that is ``open`` is not among them."""

    low: Fraction | float = -inf
    open_low: bool = False
    high: Fraction | float = inf
    open_high: bool = False

    def __and__(self, other: "Range") -> "Range":
        low, open_low = max((self.low, self.open_low), (other.low, other.open_low))
        depth, open_high = max((-self.high, self.open_high), (-other.high, other.open_high))
        return Range(low, open_low, -depth, open_high)

    @property
    def empty(self) -> bool:
        return self.low > self.high or (self.low == self.high and (self.open_low or self.open_high))


def axis(coordinate: int) -> Direction:
    return frozenset({(coordinate, Fraction(1))})


def allowed(form: Form, strict: bool, equation: bool) -> tuple[Direction, Range]:
    """Where a form is not negative, or positive, or zero. A constant has no direction."""
    offset, slopes = form.get(ONE, Fraction(0)), {k: v for k, v in form.items() if k != ONE}
    if not slopes:
        holds = offset == 0 if equation else offset > 0 if strict else offset >= 0
        return frozenset(), Range() if holds else Range(inf, False, -inf)
    coordinates = [key for key in slopes if isinstance(key, int)]
    lead = slopes[min(coordinates) if coordinates else next(iter(slopes))]
    direction, edge = (
        frozenset((key, slope / lead) for key, slope in slopes.items()),
        -offset / lead,
    )
    if equation:
        return direction, Range(edge, False, edge)
    return direction, Range(edge, strict) if lead > 0 else Range(high=edge, open_high=strict)


class Lines:
    """The forms of a problem's entries. The data of a single row count as numbers."""

    def __init__(self, problem: Problem) -> None:
        self._numbers = problem.leaves(problem.X[:, None]) if problem.n == 1 else {}
        self._affine: dict[Entry, Form | None] = {}
        self._pairs, self._broadcast = cache(factor_pairs), cache(Node.entries)
        self._terms = cache(self._linear_inputs)

    def inputs(self, entry: Entry) -> list[Entry]:
        """The entries of its arguments that an entry is computed from."""
        node, place = entry
        if node.op in BY_MATRIX:
            matrix, ends = node.data, np.cumsum([arg.size for arg in node.args])
            columns = matrix.indices[matrix.indptr[place] : matrix.indptr[place + 1]]
            owners = np.searchsorted(ends, columns, side="right")
            return [
                Entry(node.args[k], int(column - ends[k] + node.args[k].size))
                for k, column in zip(owners, columns)
            ]
        if node.elementwise or node.op in (*BY_ENTRY, "multiply", "divide"):
            return [Entry(arg, int(self._broadcast(arg, node.shape)[place])) for arg in node.args]
        if node.op == "matmul":  # the factors of each term in turn
            terms = node.args[0].shape[-1]
            pairs = zip(
                *(side[place * terms : (place + 1) * terms] for side in self._pairs(node)[1:])
            )
            return [Entry(arg, int(k)) for pair in pairs for arg, k in zip(node.args, pair)]
        return [Entry(arg, k) for arg in node.args for k in range(arg.size)]

    def form(self, entry: Entry, winners: Mapping[Entry, int]) -> Form | None:
        """The form where these cases apply, or None if the entry is not affine there."""
        forms: dict[Entry, Form | None] = {}

        def below(part: Entry) -> list[Entry]:
            if part in winners:
                table = table_of(part.node)
                return [Entry(table, part.place * table.shape[1] + winners[part])]
            return [] if part.node.affine else self._terms(part)

        def on_cell(part: Entry) -> Form | None:
            if part in winners:
                return forms[below(part)[0]]
            if part.node.affine:
                return bottom_up(part, self._terms, self._affine_form, self._affine)
            return self._combined(part, forms) if part.node.linear else None

        return bottom_up(entry, below, on_cell, forms)

    def _linear_inputs(self, entry: Entry) -> list[Entry]:
        return self.inputs(entry) if entry.node.linear else []

    def _affine_form(self, entry: Entry) -> Form | None:
        node, place = entry
        if node.op == "xbar":
            return {place: Fraction(1)}
        if node.op == "const" or node.op in self._numbers:
            value = (node.data if node.op == "const" else self._numbers[node.op]).flat[place]
            return {ONE: Fraction(value)} if np.isfinite(value) else None
        if not node.args:
            return {(node.op, place): Fraction(1)}
        form = self._combined(entry, self._affine) if node.linear else None
        return {entry: Fraction(1)} if form is None and not node.random else form

    def _combined(self, entry: Entry, known: Mapping[Entry, Form | None]) -> Form | None:
        node, place = entry
        found = [known[part] for part in self._terms(entry)]
        forms = [form for form in found if form is not None]
        if len(forms) < len(found):
            return None
        if node.op in PRODUCTS:
            terms = [_product(a, b, node.op == "divide") for a, b in zip(forms[::2], forms[1::2])]
        elif node.op in BY_MATRIX:
            factors = node.data.data[node.data.indptr[place] : node.data.indptr[place + 1]]
            terms = [(Fraction(factor), form) for factor, form in zip(factors, forms)]
        else:
            terms = [(Fraction(-1 if node.op == "neg" else 1), form) for form in forms]
        total: Form = {}
        for term in terms:
            if term is None:
                return None
            for key, value in term[1].items():
                total[key] = total.get(key, 0) + term[0] * value
        return {key: value for key, value in total.items() if value}


def _product(first: Form, second: Form, divide: bool) -> tuple[Fraction, Form] | None:
    """A product or a quotient as a number times a form, if it is one."""
    if second.keys() <= {ONE}:
        number = second.get(ONE, Fraction(0))
        return None if divide and not number else (1 / number if divide else number, first)
    if first.keys() <= {ONE} and not divide:
        return first.get(ONE, Fraction(0)), second
    return None
