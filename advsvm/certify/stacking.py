"""Scalar trees that are spelled alike, one for each coordinate, as one tree with them as rows.

Row ``i * k + j`` of the result stands for row ``i`` of the problem and the ``j``-th of ``k``
coordinates. Every operation is kept as it is, so nothing is rounded. Numbers that differ between
the rows become columns of a new ``row_data``.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias, TypeVar

import cvxpy as cp
import numpy as np

from advsvm.spec.expand import BY_ROW
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node, constant, rewritten, selection
from advsvm.spec.problem import Problem
from advsvm.spec.scalars import NotSeparable, Scalar

Item = TypeVar("Item")
Trees: TypeAlias = list[Scalar | None]


class Stacking:
    """Makes the trees of one part, and collects the ``row_data`` that they share."""

    def __init__(self, problem: Problem, coordinates: Array) -> None:
        self.problem, self.coordinates = problem, coordinates
        self._place = {j: place for place, j in enumerate(coordinates.tolist())}
        self._columns: list[Array] = []
        self._spellings: dict[Scalar, int] = {}
        self._numbers: dict[tuple, int] = {}
        self._stacked: dict[tuple, Node] = {}

    def spelling(self, tree: Scalar) -> int:
        """A number that trees share if they differ only in the values of their leaves."""
        if tree not in self._spellings:
            key = _operation(tree), *map(self.spelling, tree.args)
            self._spellings[tree] = self._numbers.setdefault(key, len(self._numbers))
        return self._spellings[tree]

    def alike(self, items: Iterable[tuple[int, object, Item]]) -> list[list[Item | None]]:
        """Deal ``(coordinate, spelling, item)`` into lists with a place for each coordinate."""
        lists: dict[tuple, list[Item | None]] = {}
        dealt: dict[tuple, int] = {}
        for coordinate, spelling, item in items:
            turn = dealt[coordinate, spelling] = dealt.get((coordinate, spelling), 0) + 1
            if (spelling, turn) not in lists:
                lists[spelling, turn] = [None] * len(self._place)
            lists[spelling, turn][self._place[coordinate]] = item
        return list(lists.values())

    def total(self, terms: Iterable[tuple[int, Scalar]]) -> Node:
        """On each row, the sum of those ``(coordinate, term)`` that belong to its coordinate."""
        lists = self.alike((j, self.spelling(term), term) for j, term in terms)
        return added([self.tree(trees) for trees in lists])

    def tree(self, trees: Trees) -> Node:
        """The coordinates that have no tree get zero times another's."""
        present = np.array([tree is not None for tree in trees])
        model = next(tree for tree in trees if tree is not None)
        node = self._stack([tree or model for tree in trees], present)
        if present.all():
            return node
        if any(inner.one_sided or inner.op == "elementwise" for inner in node.walk()):
            raise NotSeparable  # its domain would bind them
        return Node("multiply", (), (self._column(1.0 * present[None]), node))

    def _stack(self, trees: list[Scalar], present: Array) -> Node:
        key = present.tobytes(), *trees
        if key not in self._stacked:
            if trees[0].args:
                columns = zip(*(tree.args for tree in trees))
                args = tuple(self._stack(list(column), present) for column in columns)
                self._stacked[key] = _applied(trees[0], args)
            else:
                self._stacked[key] = self._leaf(trees, present)
        return self._stacked[key]

    def _leaf(self, leaves: list[Scalar], present: Array) -> Node:
        op, problem = leaves[0].op, self.problem
        if op == "xbar":
            return Node("xbar", ())
        if op == "given":
            return Node("given", (), data=BY_ROW, source=_gathered(leaves, problem.n))
        if op == "x":
            entries = np.array([leaf.value for leaf in leaves])
            if (entries == self.coordinates)[present].all():
                return Node("x", ())
            return self._column(problem.X[:, entries])
        if op == "row_data" and problem.row_data is not None:
            entries = np.array([leaf.value for leaf in leaves])
            values = problem.row_data.reshape(problem.n, -1)[:, entries]
        else:
            values = np.array([leaf.value for leaf in leaves]).T.reshape(-1, len(leaves))
        # An absent bound would give NaN when it is multiplied by zero.
        return self._column(np.where(np.isinf(values) & ~present, np.sign(values), values))

    def _column(self, values: Array) -> Node:
        """A leaf with these values ``(1 or n, k)``."""
        if (values == values.flat[0]).all():
            return constant(values.flat[0])
        shape = self.problem.n, len(self.coordinates)
        self._columns.append(np.broadcast_to(values, shape).ravel())
        return Node("column", (), data=len(self._columns) - 1)

    def with_shared_givens(self, tree: Node) -> Node:
        """Inside a feature, the user's expressions are the same on all rows. Each row picks its
        entry by a product with a unit vector, which takes ``k`` columns."""
        k = len(self.coordinates)
        unit = selection(tuple(self._column(line[None]) for line in np.eye(k)), np.arange(k))

        def picked(node: Node) -> Node:
            if node.op != "given":
                return node
            return Node("matmul", (), (unit, Node("given", (k,), source=node.source[:k])))

        return rewritten(tree, picked)

    @property
    def row_data(self) -> Array | None:
        return np.column_stack(self._columns) if self._columns else None

    def finished(self, tree: Node) -> Node:
        """The tree with its columns taken from ``row_data``, once that has all of them."""
        data = Node("row_data", (len(self._columns),))

        def taken(node: Node) -> Node:
            return selection((data,), np.array(node.data)) if node.op == "column" else node

        return rewritten(tree, taken)


def added(nodes: list[Node]) -> Node:
    return Node("add", (), tuple(nodes)) if len(nodes) > 1 else nodes[0] if nodes else constant(0.0)


def _source(tree: Scalar) -> cp.Expression | None:
    """CVXPY's expression, where its function or its sign will be asked for."""
    function = tree.node is not None and not tree.node.linear and tree.op != "const"
    return tree.node.source if tree.node and (tree.coordinates or function) else None


def _operation(tree: Scalar) -> tuple:
    """All that trees must have in common at their root, for one node to stand for them."""
    node = tree.node
    if node is None or tree.op in ("xbar", "x", "row_data"):
        return tree.op, np.shape(tree.value)
    source = _source(tree)
    sign = () if source is None else (source.is_nonneg(), source.is_nonpos())
    if tree.op == "given":
        return tree.op, sign, node.source.is_constant()
    if tree.op == "indicator":
        return tree.op, node.data.shape, node.data.tobytes()
    if tree.op == "elementwise":  # only CVXPY knows which function it is
        return tree.op, node
    return tree.op, sign, None if tree.op == "E" else node.data


def _applied(tree: Scalar, args: tuple[Node, ...]) -> Node:
    """The tree's own operation, on other arguments. An expectation is not pooled."""
    if tree.node is None:
        return Node(tree.op, (), args)
    node = replace(tree.node, shape=(), args=args, source=_source(tree))
    every = np.arange(len(args))
    if tree.op == "max":
        return replace(node, args=(selection(args, every[None], "table"),))
    if tree.op == "norm":
        return replace(node, args=(selection(args, every),))
    return replace(node, data=False) if tree.op == "E" else node


def _gathered(leaves: list[Scalar], n: int) -> cp.Expression:
    """The entries of the user's expressions that the leaves are, once for each of ``n`` rows."""
    starts: dict[Node, int] = {}
    entries, size = [], 0
    for leaf in leaves:
        assert leaf.node
        if leaf.node not in starts:
            starts[leaf.node], size = size, size + leaf.node.size
        entries.append(starts[leaf.node] + int(leaf.value))
    joined = cp.hstack([cp.vec(node.source, order="C") for node in starts])
    return joined[np.tile(entries, n)]
