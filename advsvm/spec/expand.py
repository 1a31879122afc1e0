"""Expand a tree in ``xbar`` into pieces.

The tree is first written as one line of a table, in which each entry of a function that is not
linear has a column. A maximum with a positive weight is then replaced by each of its branches in
turn, from the outside in, and duplicates are dropped at every step. A maximum that occurs twice
has one column, and so takes the same branch in both places. The functions that remain are the
loss's features.
"""

from dataclasses import replace
from functools import cached_property
from itertools import combinations
from math import comb

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import BY_ENTRY, BY_MATRIX, Node, argument_matrices, factor_pairs, selection
from advsvm.spec.pieces import Loss
from advsvm.spec.tables import ONE, MonomialIndex, Table, added, distinct, ragged
from advsvm.spec.trees import largest_entries, nonnegative
from advsvm.spec.walks import bottom_up

MAX_PIECES = 4096

FEW_PIECES = 16
"""A program with so many pieces costs about as much as to set up another program."""

MAX_NUMBERS = 2**25
"""In a table of sums, over all rows. It takes a quarter of a gigabyte, several times over."""

BY_ROW = "by row"
"""The ``data`` of a scalar ``given`` whose source has an entry for each row."""

_PROBED_TERMS, _PROBED_COORDINATES = 16, 4
"""So much of a long sum is expanded first. Unless it has duplicates, that is past the cap."""


class TooManyPieces(SpecError):
    """A sum of maxima is past the cap."""

    def __init__(self) -> None:
        super().__init__(
            f"this sum of maxima expands to more than {MAX_PIECES} pieces, which is the cap. "
            "Use worst_case, sup_expectation or compile, which need not expand it."
        )


def expand(tree: Node, d: int, row_data: Array | None, n: int) -> Loss:
    """The pieces of a scalar tree, on ``n`` rows that have this data."""
    return Expansion(tree, d, row_data, n).whole()


def with_theta(loss: Loss, coefficients: cp.Expression | Array) -> Loss:
    """The loss with a ``theta``, if its coefficients or features hold anything of the user's."""
    if given := [cp.vec(node.source, order="C") for node in loss.given]:
        coefficients = cp.hstack([coefficients, *given])
    if not isinstance(coefficients, cp.Expression):
        return loss
    A, b, C = (Interval(np.zeros(part.shape)) for part in (loss.A, loss.b, loss.C))
    return replace(loss, A=A, b=b, C=C, theta=coefficients)


class Expansion:
    """The table of a tree, ``top``, and what its columns stand for.

    The ``d`` coordinates come first, then the constant, and then the entries of the functions,
    each after those that it is made of.
    """

    def __init__(self, tree: Node, d: int, row_data: Array | None, n: int) -> None:
        self._tree, self.d, self.width = tree, d, d + 1
        self.monomials = MonomialIndex(n)
        self._at = IntervalEvaluator({} if row_data is None else {"row_data": row_data[:, None]})
        self._tables: dict[Node, Table] = {}
        self._first_column: dict[Node, int] = {}
        self._branches: list[Table] = []
        self._branch_counts, self._most_pieces = [0] * self.width, [1.0] * self.width
        with np.errstate(all="ignore"):  # what is not finite is refused later
            self.top = added([self._table(tree)])

    # ---- From the tree to one line ----

    def _table(self, node: Node) -> Table:
        """A line for each entry of the node."""
        return bottom_up(node, self._below, self._new_table, self._tables)

    def _below(self, node: Node) -> tuple[Node, ...]:
        """The nodes from whose tables this one's is made."""
        if not node.uses & {"xbar", "given"}:
            return ()
        if node.op == "divide" and node.linear:
            return node.args[:1]
        is_maximum = node.branches is not None or largest_entries(node) is not None
        return node.args if node.linear or is_maximum else ()

    def _new_table(self, node: Node) -> Table:
        ones = Interval(np.ones((1, node.size)))
        if node.op == "xbar":
            return Table.of(np.arange(self.d), ONE, ones)
        if node.op == "given":
            return Table.of(self.d, self.monomials.add(node.source, node.data == BY_ROW), ones)
        if not node.uses & {"xbar", "given"}:
            return Table.of(self.d, ONE, self._at.flat(node)[:, 0])
        if node.op in BY_ENTRY:
            total = added([self._table(arg).lines(arg.entries(node.shape)) for arg in node.args])
            return replace(total, values=-total.values) if node.op == "neg" else total
        if node.op in BY_MATRIX:
            return added(list(map(self._mapped, argument_matrices(node), node.args)))
        if node.op == "abs" and nonnegative(node.args[0]):
            return self._table(node.args[0])
        return self._product(node) or self._function(node)

    def _mapped(self, M: sp.csr_array, arg: Node) -> Table:
        factors = Table.of(self.d, ONE, Interval(M.data[None]))
        terms = self._table(arg).lines(M.indices).times(factors, self.monomials)
        return terms.moved(ragged(np.diff(M.indptr))[0], M.shape[0])

    def _product(self, node: Node) -> Table | None:
        """The table of a product or a quotient, unless it is not linear in one side."""
        if node.op not in ("multiply", "matmul", "divide") or not node.linear:
            return None
        side = int(node.args[1].random)
        fixed = node.args[1 - side]
        factors = self._reciprocals(fixed) if node.op == "divide" else self._table(fixed)
        if factors is None or (factors.column != self.d).any():
            return None
        line, *picks = factor_pairs(node)
        factors = added([factors])
        used = factors.lengths()[picks[1 - side]] > 0
        terms = self._table(node.args[side]).lines(picks[side][used])
        terms = terms.times(factors.lines(picks[1 - side][used]), self.monomials)
        return added([terms.moved(line[used], node.size)])

    def _reciprocals(self, node: Node) -> Table | None:
        if node.op == "given":
            return self._table(replace(node, source=1 / node.source))
        if "given" in node.uses:
            return None
        return Table.of(self.d, ONE, Interval(np.ones(1)) / self._at.flat(node)[:, 0])

    def _function(self, node: Node) -> Table:
        table = _branches(node)
        branches = None if table is None else self._table(table)
        self._first_column[node] = self.width
        return self._new_columns(node.size, branches)

    def _new_columns(self, count: int, branches: Table | None) -> Table:
        """Columns for maxima that share the lines of ``branches`` equally, or for features."""
        if branches is None:
            self._branch_counts += [0] * count
            self._most_pieces += [1.0] * count
        else:
            most = self.most_pieces(branches).reshape(count, -1).sum(axis=1)
            self._branch_counts += [branches.count // count] * count
            self._most_pieces += most.tolist()
            self._branches.append(branches)
            vars(self).pop("_all_branches", None)
        columns, self.width = np.arange(self.width, self.width + count), self.width + count
        return Table.of(columns, ONE, Interval(np.ones((1, count))))

    def most_pieces(self, table: Table) -> Array:
        """How many pieces each line would have, if none of them were duplicates."""
        line, column = np.divmod(np.unique(table.line * self.width + table.column), self.width)
        most = np.ones(table.count)
        with np.errstate(over="ignore"):
            np.multiply.at(most, line, np.array(self._most_pieces)[column])
        return most

    @property
    def mixes_coordinates(self) -> bool:
        """Whether some branch of a maximum has a slope in several coordinates."""
        for table in self._branches:
            moves = table.only(table.column < self.d)
            if (np.diff(moves.column)[np.diff(moves.line) == 0] != 0).any():
                return True
        return False

    @property
    def has_features(self) -> bool:
        tables = [self.top, *self._branches]
        return any(((table.column > self.d) & ~self.expandable(table)).any() for table in tables)

    @cached_property
    def _all_branches(self) -> Table:
        return _stacked(self._branches)

    def _branch_lines(self) -> tuple[Array, Array]:
        """For each column, its first line in `_all_branches` and how many it has."""
        counts = np.array(self._branch_counts)
        return np.cumsum(counts) - counts, counts

    def branches_of(self, column: int) -> Table:
        first, counts = self._branch_lines()
        return self._all_branches.lines(first[column] + np.arange(counts[column]))

    def maximum(self, branches: Table, weight: Table, flat: bool = False) -> Table:
        """A line that is ``weight`` times the largest of these.

        If it is ``flat``, the outermost maximum of each is first replaced by its own branches.
        """
        if flat:
            branches = self._branched(branches, self.expandable(branches))[0]
        return self._new_columns(1, branches).times(weight, self.monomials)

    # ---- From a line to its pieces ----

    def expandable(self, table: Table) -> Array:
        """Which entries are maxima with a weight that is known not to be negative."""
        maximum = np.array(self._branch_counts)[table.column] > 0
        sign = np.array(self.monomials.sign)[table.monomial]
        positive = (sign != 0) & (sign * table.values.mid >= table.values.radius).all(axis=0)
        pair = table.line * self.width + table.column
        return maximum & ~np.isin(pair, pair[maximum & ~positive])

    def check_finite(self) -> None:
        for table in (self.top, *self._branches):
            _check_finite(table)

    def whole(self) -> Loss:
        with np.errstate(all="ignore"):
            top = self._overlaid(self.top)
        self._probe(top)
        return replace(self.loss(self.pieces(top)), whole=self._tree)

    def _overlaid(self, top: Table) -> Table:
        """Maxima of which no row has more than one become one maximum, branch by branch."""
        if top.values.shape[0] == 1:
            return top
        maxima, weighs = self.expandable(top), top.values.magnitude != 0
        maxima &= ~np.isin(top.column, top.column[weighs.all(axis=0)])
        layers: list[list[int]] = []
        taken = np.zeros((0, len(weighs)), bool)
        for column in np.unique(top.column[maxima]).tolist():
            rows = weighs[:, top.column == column].any(axis=1)
            if (clashes := taken[:, rows].any(axis=1)).all():
                layers.append([column])
                taken = np.vstack([taken, rows])
            else:
                layers[clashes.argmin()].append(column)
                taken[clashes.argmin()] |= rows
        for layer in (layer for layer in layers if len(layer) > 1):
            lines = np.arange(max(self._branch_counts[column] for column in layer))
            weighted = [
                self.branches_of(column)
                .lines(lines % self._branch_counts[column])
                .times(top.only(top.column == column).lines(0 * lines), self.monomials)
                for column in layer
            ]
            joined = self._new_columns(1, added(weighted))
            top = added([top.only(~np.isin(top.column, layer)), joined])
        return top

    def _probe(self, top: Table) -> None:
        """Find out cheaply if a long sum is past the cap. A part of it has no more pieces."""
        maxima = np.flatnonzero(self.expandable(top))
        if len(maxima) > _PROBED_TERMS:
            part = top.only(maxima[-_PROBED_TERMS:])
            self.pieces(part, first_column=self.d - _PROBED_COORDINATES)
            self.pieces(part)

    def pieces(self, table: Table, first_column: int = 0) -> Table:
        """Lines whose largest equals the one line of ``table``. Earlier columns are left out."""
        # The lines of one sum have one number. A single maximum may have any number of branches.
        sums = np.zeros(1, int)
        with np.errstate(all="ignore"):
            while (entries := self.expandable(table)).any():
                alone = np.bincount(sums)[sums] == 1
                alone &= np.bincount(table.line[entries], minlength=table.count) <= 1
                table, parent = self._branched(table, entries)
                table, kept = distinct(table.only(table.column >= first_column), self.d)
                sums = np.where(
                    alone[parent], sums.max() + 1 + np.arange(len(parent)), sums[parent]
                )
                sums = np.unique(sums[kept], return_inverse=True)[1]
                if np.bincount(sums).max() > MAX_PIECES:
                    raise TooManyPieces
        return table

    def _branched(self, table: Table, entries: Array) -> tuple[Table, Array]:
        """Replace the outermost maximum of each line. Also returns the line that each came from."""
        branches, (first, counts) = self._all_branches, self._branch_lines()
        outermost = np.full(table.count, self.d)
        np.maximum.at(outermost, table.line[entries], table.column[entries])
        replaced = entries & (table.column == outermost[table.line])
        copies = np.maximum(counts[outermost], 1)
        rows = max(table.values.shape[0], branches.values.shape[0])
        if table.count > FEW_PIECES and rows * (table.lengths() @ copies) > MAX_NUMBERS:
            raise TooManyPieces
        parent, branch = ragged(copies)
        # A line without a maximum has no weight for the branch that it is given.
        chosen = branches.lines(
            np.where(counts[outermost] > 0, first[outermost], 0)[parent] + branch
        )
        chosen = chosen.times(table.only(replaced).lines(parent), self.monomials)
        return added([table.only(~replaced).lines(parent), chosen]), parent

    # ---- From pieces to a loss ----

    def loss(self, table: Table) -> Loss:
        """The loss whose pieces are these lines."""
        _check_finite(table)
        features, place = self._features(table.column)
        arrays, vectors = [], []
        for side, width in [(-1, self.d), (0, 1), (1, features.size if features else 0)]:
            block = table.only(np.sign(table.column - self.d) == side)
            rows = self.monomials.n if self._differs_by_row(block) else 1
            where = (np.arange(rows)[:, None] * table.count + block.line) * width + place[
                block.column
            ]
            values, numbers = block.values[:rows], block.monomial == ONE
            mid, radius = np.zeros((2, rows * table.count * width))
            mid[where[:, numbers]] = values.mid[:, numbers]
            radius[where[:, numbers]] = values.radii[:, numbers]
            array = Interval(mid, radius if radius.any() else 0.0)
            arrays.append(array.reshape(rows, table.count, width))
            if not numbers.all():
                own = values.mid[:, ~numbers], block.monomial[~numbers], where[:, ~numbers]
                vectors.append(self.monomials.combine(*own, mid.size) + mid)
            elif width:
                vectors.append(mid)
        loss = Loss(arrays[0], arrays[1][..., 0], features=features, C=arrays[2])
        if (table.monomial == ONE).all():
            return with_theta(loss, loss.coefficients())
        if not (theta := cp.hstack(vectors)).is_affine():
            raise SpecError(
                "the loss must be affine in your variables at each xbar and piece. Add other "
                "terms to your objective, beside sup_expectation."
            )
        return with_theta(loss, theta)

    def _differs_by_row(self, table: Table) -> bool:
        mid, radii = table.values.mid, table.values.radii
        by_row = np.array(self.monomials.by_row)[table.monomial]
        return bool((mid != mid[:1]).any() or (radii != radii[:1]).any() or by_row.any())

    def _features(self, columns: Array) -> tuple[Node | None, Array]:
        """The entries of functions among these columns, and each column's place in its block."""
        used = np.zeros(self.width, bool)
        used[columns[columns > self.d]] = True
        place = np.r_[np.arange(self.d), 0, np.cumsum(used)[self.d + 1 :] - 1]
        own = {node: used[first : first + node.size] for node, first in self._first_column.items()}
        if not (found := tuple(node for node in own if own[node].any())):
            return None, place
        return selection(found, np.flatnonzero(np.hstack([own[node] for node in found]))), place


def _check_finite(table: Table) -> None:
    if not np.isfinite(table.values.mid).all():
        what = "NaN" if np.isnan(table.values.mid).any() else "an infinite value"
        raise SpecError(
            f"The loss contains {what}, or divides by zero. Check its numbers and any row_data."
        )


def _stacked(tables: list[Table]) -> Table:
    """The lines of all the tables, one after the other."""
    ends = np.cumsum([table.count for table in tables]).tolist()
    return added([t.moved(np.arange(end - t.count, end), ends[-1]) for t, end in zip(tables, ends)])


def _branches(node: Node) -> Node | None:
    """For a maximum, a table ``(size, k)`` of what it is the largest of."""
    if node.op == "norm" and node.data == np.inf and nonnegative(node.args[0]):
        return node.args[0]
    if (largest := largest_entries(node)) is None:
        return node.branches
    (k, entries), whole = largest, int(largest[0])
    (lines, among), fraction = entries.shape, k - whole
    if comb(among, whole) * (among - whole if fraction else 1) > MAX_PIECES:
        raise SpecError(
            f"the sum of the {k:g} largest of {among} entries has more than {MAX_PIECES} pieces, "
            f"which is the cap. Write {k:g} * t + cp.sum(cp.pos(entries - t)) in its place, which "
            "is an upper bound for any t, and minimise over t."
        )
    subsets = list(combinations(range(among), whole))
    if fraction:  # one more entry counts in part
        subsets = [(*s, extra) for s in subsets for extra in range(among) if extra not in s]
    weights = np.r_[np.ones(whole), [fraction] * bool(fraction)]
    chosen = entries[:, np.array(subsets)].ravel()
    count = lines * len(subsets)
    data = np.tile(weights, count), (np.arange(len(chosen)) // len(weights), chosen)
    matrix = sp.csr_array(data, (count, node.args[0].size))
    return Node("table", (lines, len(subsets)), node.args, matrix)
