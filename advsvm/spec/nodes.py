"""The user's expressions as plain trees, and the matrices of their linear operations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array
from advsvm.spec.sparse import Sparse
from advsvm.spec.walks import parents_first

BY_MATRIX = ("sum", "linear", "table")
"""Linear operations whose ``data`` is the sparse matrix that acts on the flattened arguments."""

BY_ENTRY = ("add", "neg", "broadcast", "E")
"""Linear operations that add up their arguments entry by entry."""

PRODUCTS = ("multiply", "divide", "matmul")

UNKNOWN = ("elementwise", "atom")

_LINEAR = frozenset({*BY_MATRIX, *BY_ENTRY, "xbar"})

_ELEMENTWISE = ("abs", "power", "odd_power", "huber", "exp", "log", "entr", "elementwise")


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. ``source`` is the CVXPY expression that it was read from, if any.

    ======================= ======================================================================
    ``op``                  meaning
    ======================= ======================================================================
    ``xbar``, ``x``, ...    a leaf, whose value is supplied by name
    ``const``               the array ``data``
    ``given``               any expression in the user's own variables and parameters
    ``E``                   an expectation, which is pooled over the rows if ``data`` is true
    ``max``                 the largest entry in each line of its argument, a ``table``
    ``power``, ``norm``     with the exponent ``data``
    ``odd_power``           the same for an odd exponent, of a base that may be negative
    ``indicator``           1 if some line of ``data`` marks no negative entry of the arguments
    ``huber``               with the threshold ``data``
    ``elementwise, atom``   a function that only CVXPY knows
    ======================= ======================================================================

    The others are the linear operations and products above, ``abs``, ``sum_squares``, ``exp``,
    ``log`` and ``entr``.

    Attributes
    ----------
    uses
        The operations in this tree, leaves included.
    random, affine
        Whether the value depends on ``xbar``, and whether it is affine in it.
    height, written_size
        The most steps to a leaf, and the count of nodes if each shared one were written out.
    doubtful_sign
        Whether CVXPY's sign for this node may be wrong, since it takes odd powers to be positive.
    """

    op: str
    shape: tuple[int, ...]
    args: tuple["Node", ...] = ()
    data: Any = None
    source: cp.Expression = None
    uses: frozenset[str] = field(init=False, repr=False)
    random: bool = field(init=False, repr=False)
    affine: bool = field(init=False, repr=False)
    height: int = field(init=False, repr=False)
    written_size: int = field(init=False, repr=False)
    doubtful_sign: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """These follow from the arguments' own, so that no question about them needs a walk."""
        uses, affine, height, written_size, doubtful = frozenset([self.op]), True, 0, 1, False
        for arg in self.args:
            uses |= arg.uses
            affine &= arg.affine
            height = max(height, arg.height + 1)
            written_size += arg.written_size
            doubtful |= arg.doubtful_sign
        random = "xbar" in uses
        vars(self).update(
            uses=uses,
            random=random,
            affine=not random or (affine and self.linear),
            height=height,
            written_size=written_size,
            doubtful_sign=self.op == "odd_power" or (doubtful and not self.even),
        )

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def same_shapes(self) -> bool:
        """Whether every argument has this node's shape."""
        return all(arg.shape == self.shape for arg in self.args)

    @property
    def elementwise(self) -> bool:
        return self.op in _ELEMENTWISE

    @property
    def linear(self) -> bool:
        """Whether this one operation is linear in its random arguments."""
        if self.op in ("multiply", "matmul"):
            return not (self.args[0].random and self.args[1].random)
        if self.op == "divide":
            return not self.args[1].random
        return self.op in _LINEAR

    @property
    def quadratic(self) -> bool:
        """Whether this squares or multiplies expressions that are affine in ``xbar``."""
        square = self.op == "sum_squares" or (self.op == "power" and self.data == 2)
        both = self.op in ("multiply", "matmul") and not self.linear
        return (square or both) and self.random and all(arg.affine for arg in self.args)

    @property
    def multiplies(self) -> bool:
        """Whether this one operation is a product of its random arguments, or a whole power."""
        if self.op in ("power", "odd_power"):
            return self.random and self.data > 0 and self.data % 1 == 0
        return self.random and self.op in ("sum_squares", "multiply", "matmul") and not self.linear

    @property
    def squared_distance(self) -> bool:
        """Whether this is the squared Euclidean distance from ``xbar`` to some fixed point."""
        square = self.op == "power" and self.data == 2 and self.size == 1
        if not (square or self.op == "sum_squares"):
            return False
        move = self.args[0]
        terms = move.args if move.op == "add" else (move,)
        return [(term.op, term.size) for term in terms if term.random] == [("xbar", move.size)]

    @property
    def even(self) -> bool:
        """Whether this is a convex function that sees only the sizes of its argument's entries."""
        if self.op == "power":
            return self.data > 0 and self.data % 2 == 0
        return self.op in ("abs", "norm", "sum_squares", "huber")

    @property
    def one_sided(self) -> bool:
        """Whether this function is defined only where its argument is not negative."""
        return self.op in ("log", "entr") or (self.op == "power" and not self.even)

    @cached_property
    def branches(self) -> "Node | None":
        """For a piecewise-linear function, a table ``(size, k)`` whose lines' maxima it equals."""
        if self.op == "max":
            return self.args[0]
        if self.op == "abs" or (self.op == "norm" and self.data == np.inf):
            entries = np.repeat(np.arange(self.args[0].size), 2).reshape(self.size, -1)
            return selection(self.args, entries, "table", np.tile([1.0, -1.0], entries.size // 2))
        return None

    @cached_property
    def outer_factor(self) -> "Node | None":
        """The ``v`` for which this node is ``v vᵀ``."""
        if self.op != "matmul" or not all(arg.reshapes for arg in self.args):
            return None
        column, row = self.args
        k = column.size
        alike = (column.shape, row.shape) == ((k, 1), (1, k)) and column.args[0].same(row.args[0])
        return column.args[0] if alike else None

    @cached_property
    def reshapes(self) -> bool:
        """Whether this only gives its argument another shape, keeping the order of the entries."""
        if self.op not in BY_MATRIX or len(self.args) > 1 or self.args[0].size != self.size:
            return False
        every = np.arange(self.size + 1)
        one_each = np.array_equal(self.data.indptr, every) and (self.data.data == 1).all()
        return bool(one_each) and np.array_equal(self.data.indices, every[:-1])

    def entries(self, shape: tuple[int, ...]) -> Array:
        """For each entry of an array of that shape, the entry of this node broadcast to it."""
        if shape == self.shape:
            return np.arange(self.size)
        index = np.arange(self.size).reshape(self.shape if self.size > 1 else ())
        return np.broadcast_to(index, shape).ravel()

    def walk(self, stop: str = "") -> list["Node"]:
        """This node and all below it, but nothing below a ``stop`` operation."""
        if stop not in self._walks:
            found = parents_first([self], lambda node: () if node.op == stop else node.args)
            self._walks[stop] = found[1:]  # without itself, which would be a cycle
        return [self, *self._walks[stop]]

    @cached_property
    def _walks(self) -> dict[str, list["Node"]]:
        return {}

    def same(self, other: "Node") -> bool:
        """Whether two affine trees are spelled alike."""

        def below(pair: tuple[Node, Node]) -> list[tuple[Node, Node]]:
            first, second = pair
            return [] if _one_source(first, second) else list(zip(first.args, second.args))

        if not _alike(self, other):
            return False
        return all(_alike(*pair) for pair in parents_first([(self, other)], below))


def _one_source(first: Node, second: Node) -> bool:
    return first.source is not None and first.source is second.source


def _alike(first: Node, second: Node) -> bool:
    """Whether two nodes are the same linear operation or leaf, whatever their arguments."""
    if _one_source(first, second):
        return True
    if (first.op, first.shape, len(first.args)) != (second.op, second.shape, len(second.args)):
        return False
    if first.op == "const":
        return np.array_equal(first.data, second.data)
    if first.op == "given" or not first.affine:
        return False
    if first.op in BY_MATRIX:
        return first.data.shape == second.data.shape and not (first.data != second.data).nnz
    return first.linear or not first.args


def arguments_of(node: Node) -> tuple[Node, ...]:
    return node.args


def random_arguments(node: Node) -> list[Node]:
    return [arg for arg in node.args if arg.random]


def rewritten(root: Node, rewrite: Callable[[Node], Node]) -> Node:
    """The tree with ``rewrite`` applied to each node, from the leaves up."""
    new: dict[Node, Node] = {}
    for node in reversed(root.walk()):
        args = tuple(new[arg] for arg in node.args)
        new[node] = rewrite(node if args == node.args else replace(node, args=args))
    return new[root]


def constant(value: Array | float) -> Node:
    return Node("const", np.shape(value), (), np.array(value, float))


def difference(left: Node, right: Node) -> Node:
    """``left - right``."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    return Node("add", shape, (left, Node("neg", right.shape, (right,))))


def linear(matrix: Array | sp.sparray, arg: Node) -> Node:
    """``matrix @ arg``, with the argument flattened."""
    return Node("linear", matrix.shape[:1], (arg,), sp.csr_array(matrix))


def selection(
    args: tuple[Node, ...], entries: Array, op: str = "linear", signs: Array | float = 1.0
) -> Node:
    """The array of those ``entries`` of the arguments, flattened and joined, times ``signs``."""
    shape = entries.size, sum(arg.size for arg in args)
    data = signs * np.ones(entries.size)
    matrix = sp.csr_array((data, entries.ravel(), np.arange(entries.size + 1)), shape)
    return Node(op, entries.shape, args, matrix)


def argument_matrices(node: Node) -> list[sp.csr_array]:
    """The part of a node's matrix that acts on each argument."""
    if len(node.args) == 1:
        return [node.data]
    ends = np.cumsum([arg.size for arg in node.args])
    return [node.data[:, end - arg.size : end] for arg, end in zip(node.args, ends)]


def repeated(rows: Array, columns: Array, data: Array, shape: tuple[int, int], n: int) -> Sparse:
    """The block-diagonal matrix of ``n`` sparse blocks of one ``shape`` and pattern."""
    first = np.arange(n)[:, None]
    data = np.full((n, len(rows)), data, float).ravel()
    where = (first * shape[0] + rows).ravel(), (first * shape[1] + columns).ravel()
    return Sparse.of(*where, data, (n * shape[0], n * shape[1]))


def linear_maps(node: Node, value: Callable[[Node], Array], n: int) -> list[tuple[Node, Sparse]]:
    """Write a linear node at ``n`` points as a sum of matrices times its flattened arguments.

    ``value(arg)`` gives a fixed factor, with a leading axis of length one or ``n``.
    """
    if node.op in BY_MATRIX:
        blocks = [Sparse.read(matrix) for matrix in argument_matrices(node)]
        return [(a, repeated(M.row, M.col, M.data, M.shape, n)) for a, M in zip(node.args, blocks)]
    if node.op in BY_ENTRY:
        every, sign = np.arange(node.size), np.array(-1.0 if node.op == "neg" else 1.0)
        return [
            (arg, repeated(every, arg.entries(node.shape), sign, (node.size, arg.size), n))
            for arg in node.args
        ]
    side = int(node.args[1].random)
    factor = value(node.args[1 - side])
    return [
        (node.args[side], product_map(node, side, 1 / factor if node.op == "divide" else factor, n))
    ]


def product_map(node: Node, side: int, factor: Array, n: int) -> Sparse:
    """The matrix of a product as a function of one ``side``, when the other is ``factor``."""
    factor = factor.reshape(-1, node.args[1 - side].size)
    rows, *picks = factor_pairs(node)
    used = np.any(factor, axis=0)[picks[1 - side]]
    shape = node.size, node.args[side].size
    return repeated(rows[used], picks[side][used], factor[:, picks[1 - side][used]], shape, n)


def factor_pairs(node: Node) -> tuple[Array, Array, Array]:
    """For each term of a product: the entry that it adds to, and the entries that it multiplies."""
    if len(node.args) == 1:  # a power, or a sum of squares
        every = np.arange(node.args[0].size)
        return every if node.elementwise else np.zeros_like(every), every, every
    if node.op != "matmul":
        first, second = (arg.entries(node.shape) for arg in node.args)
        return np.arange(node.size), first, second
    left, right = (np.arange(arg.size).reshape(arg.shape) for arg in node.args)
    inner = left.shape[-1]
    left, right = np.broadcast_arrays(left.reshape(-1, 1, inner), right.reshape(inner, -1).T)
    return np.repeat(np.arange(node.size), inner), left.ravel(), right.ravel()
