"""Sparse tables of linear forms, whose coefficients may hold the user's variables and row data.

Each line of a table is a sum of entries ``value * monomial * column``. A column is a coordinate of
``xbar``, the constant 1, or some function of ``xbar``. A monomial is a product of entries of the
user's own expressions, and is known by a number, so that equal lines are seen to be equal whatever
values those take.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array, Interval, concatenate, exact_sum, spread_to

ONE = 0
"""The monomial without factors."""


class MonomialIndex:
    """Numbers the entries of the user's expressions, and their products, for ``n`` rows.

    Monomial ``m`` is the entry ``start[m]`` of ``vectors[vector[m]]``. If it differs ``by_row``,
    the rows have ``n`` entries from there on. Its ``sign`` is 1 or -1, or 0 if that is not known.
    """

    def __init__(self, n: int) -> None:
        self.n = n
        self.vectors: list[cp.Expression] = [cp.Constant(np.ones(1))]
        self.vector, self.start, self.by_row, self.sign = [0], [0], [False], [1]
        self._products: dict[tuple[int, int], int] = {}

    def add(self, expr: cp.Expression, by_row: bool = False) -> Array:
        """The numbers of an expression's entries."""
        first, starts = len(self.start), range(0, expr.size, self.n if by_row else 1)
        self.vector += [len(self.vectors)] * len(starts)
        self.vectors.append(expr if expr.ndim == 1 else cp.vec(expr, order="C"))
        self.start += starts
        self.by_row += [by_row] * len(starts)
        self.sign += [1 if expr.is_nonneg() else -1 if expr.is_nonpos() else 0] * len(starts)
        return np.arange(first, len(self.start))

    def products(self, first: Array, second: Array) -> Array:
        result = np.where(first == ONE, second, first)
        both = np.flatnonzero((first != ONE) & (second != ONE))
        if not len(both):
            return result
        pairs = list(zip(first[both].tolist(), second[both].tolist()))
        new: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for a, b in sorted(set(pairs) - self._products.keys()):
            new.setdefault((self.vector[a], self.vector[b]), []).append((a, b))
        # CVXPY must see each factor on its own, or it could not tell a parameter from a variable.
        for sources, group in new.items():
            by_row = any(self.by_row[m] for m in group[0])
            rows = self.n if by_row else 1
            left, right = (
                self.vectors[source][self._entries(monomials, rows).T.ravel()]
                for source, monomials in zip(sources, np.transpose(group))
            )
            self._products.update(zip(group, self.add(cp.multiply(left, right), by_row).tolist()))
        result[both] = [self._products[pair] for pair in pairs]
        return result

    def _entries(self, monomials: Array, rows: int) -> Array:
        """Where the monomials are in their vectors, ``(rows, k)``."""
        step = np.array(self.by_row)[monomials]
        return np.array(self.start)[monomials] + np.arange(rows)[:, None] * step

    def combine(self, values: Array, monomials: Array, places: Array, size: int) -> cp.Expression:
        """The vector to whose ``places`` ``(rows, k)`` the ``values * monomials`` are added."""
        used, vector = np.unique(np.array(self.vector)[monomials], return_inverse=True)
        vectors = [self.vectors[k] for k in used]
        starts = np.cumsum([0, *(expr.size for expr in vectors)])
        entries = starts[vector] + self._entries(monomials, len(places))
        values = np.broadcast_to(values, places.shape).ravel()
        matrix = sp.csr_array((values, (places.ravel(), entries.ravel())), (size, starts[-1]))
        return matrix @ cp.hstack(vectors)


@dataclass(frozen=True)
class Table:
    """``count`` lines. The entries are in the order of their ``line``.

    ``values`` has the shape ``(1 or n, entries)``, and holds the rounding of every step so far.
    """

    count: int
    line: Array
    column: Array
    monomial: Array
    values: Interval

    @classmethod
    def of(cls, column: Array | int, monomial: Array | int, values: Interval) -> "Table":
        """One entry on each line."""
        line = np.arange(values.shape[1])
        return cls(len(line), line, column + 0 * line, monomial + 0 * line, values)

    def only(self, entries: Array) -> "Table":
        return Table(
            self.count,
            self.line[entries],
            self.column[entries],
            self.monomial[entries],
            self.values[:, entries],
        )

    def lengths(self) -> Array:
        """How many entries each line has."""
        return np.bincount(self.line, minlength=self.count)

    def lines(self, chosen: Array) -> "Table":
        """The table of those lines, which may repeat."""
        lengths = self.lengths()
        line, within = ragged(lengths[chosen])
        entries = (lengths.cumsum() - lengths)[chosen][line] + within
        column, monomial = self.column[entries], self.monomial[entries]
        return Table(len(chosen), line, column, monomial, self.values[:, entries])

    def times(self, factors: "Table", monomials: MonomialIndex) -> "Table":
        """Each line times the same line of ``factors``, whose columns are ignored."""
        mine = self.lines(factors.line)
        theirs = factors.only(mine.line)
        monomial = monomials.products(theirs.monomial, mine.monomial)
        values = _product(theirs.values, mine.values)
        return Table(self.count, theirs.line, mine.column, monomial, values)

    def moved(self, target: Array, count: int) -> "Table":
        """Each line goes to its ``target`` among ``count`` lines. Only `added` restores order."""
        return replace(self, count=count, line=target[self.line])


def ragged(lengths: Array) -> tuple[Array, Array]:
    """For runs of these lengths, laid end to end: the run of each place, and its place in it."""
    run = np.arange(len(lengths)).repeat(lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]


def added(tables: Sequence[Table]) -> Table:
    """The sum of tables with as many lines, with like entries collected and zeros left out."""
    rows = max(table.values.shape[0] for table in tables)
    values = [t.values.map(lambda v: spread_to(v, (rows, v.shape[1]))) for t in tables]
    keys = np.concatenate([[t.line, t.column, t.monomial] for t in tables], axis=1)
    order = np.lexsort(keys[::-1])
    keys, total = keys[:, order], concatenate(values, 1)[:, order]
    # Like entries are now neighbours, and are added in pairs until one of each kind is left.
    while (alike := (keys[:, 1:] == keys[:, :-1]).all(axis=0)).any():
        repeats = np.r_[False, alike]
        place = ragged(np.diff(np.flatnonzero(np.r_[~repeats, True])))[1]
        stays = np.flatnonzero(place % 2 == 0)
        paired = np.r_[repeats[1:], False][stays]
        alone, partner = total[:, stays], total[:, stays + paired]
        keys, total = keys[:, stays], _choose(paired, exact_sum(alone, partner), alone)
    table = Table(tables[0].count, keys[0], keys[1], keys[2], total)
    return table.only((total.magnitude != 0).any(axis=0))


def distinct(table: Table, constant: int) -> tuple[Table, Array]:
    """Keep one of the lines that differ only by a number in the column ``constant``: the highest.

    The largest line stays what it was. Also returns where each line of the result first occurred.
    """
    is_offset = (table.column == constant) & (table.monomial == ONE)
    rest, offsets = table.only(~is_offset), table.only(is_offset)
    entries = np.column_stack([rest.column, rest.monomial, rest.values.mid.T + 0.0])
    lengths = rest.lengths()
    text, ends = entries.tobytes(), (np.cumsum(lengths) * entries.shape[1] * 8).tolist()
    seen: dict[bytes, int] = {}
    kind = np.array([seen.setdefault(text[a:b], len(seen)) for a, b in zip([0, *ends], ends)])
    first = np.unique(kind, return_index=True)[1]
    if len(first) == table.count:
        return table, first

    kept = rest.lines(first)
    if not rest.values.exact:
        place = (np.cumsum(lengths[first]) - lengths[first])[kind[rest.line]] + ragged(lengths)[1]
        radius = _largest(rest.values.radii, place, len(kept.line))
        kept = replace(kept, values=Interval(kept.values.mid, radius))
    mid, radius = np.zeros((2, table.values.shape[0], table.count))
    mid[:, offsets.line], radius[:, offsets.line] = offsets.values.mid, offsets.values.radii
    highest = _largest(mid, kind, len(first))
    radius = _largest(np.where(mid + 2 * radius >= highest[:, kind], radius, 0), kind, len(first))
    highest_offsets = Interval(highest, radius if radius.any() else 0.0)
    return added([kept, Table.of(constant, ONE, highest_offsets)]), first


def _largest(values: Array, group: Array, count: int) -> Array:
    largest = np.full((count, len(values)), -np.inf)
    np.maximum.at(largest, group, values.T)
    return largest.T


def _product(first: Interval, second: Interval) -> Interval:
    """To multiply exact numbers by a power of two, or any number by zero, rounds nothing."""
    product = first * second
    doubles = (np.abs(np.frexp(first.mid)[0]) == 0.5) | (np.abs(np.frexp(second.mid)[0]) == 0.5)
    exact = doubles & (first.radius == 0) & (second.radius == 0)
    exact |= (first.magnitude == 0) | (second.magnitude == 0)
    return _choose(exact, Interval(product.mid), product)


def _choose(condition: Array, first: Interval, second: Interval) -> Interval:
    mid = np.where(condition, first.mid, second.mid)
    radius = np.where(condition, first.radius, second.radius)
    return Interval(mid, np.broadcast_to(radius, mid.shape) if radius.any() else 0.0)
