"""Each entry of a tree as a scalar tree of its own, and which coordinates it sees."""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node, factor_pairs

MAX_HEIGHT, MAX_WRITTEN_SIZE = 150, 10**6
"""Scalar trees are taken apart by recursion, and a shared term is listed each time it occurs. So a
larger tree is left whole, which is never wrong."""


class NotSeparable(Exception):
    """Something is not a sum of functions of one coordinate each."""


@dataclass(eq=False, slots=True)
class Scalar:
    """One operation on numbers. Where it is that of a `Node`, that is its ``node``.

    The leaves are ``xbar``, ``x``, ``row_data`` and ``given``, whose ``value`` says which entry,
    and ``const``, whose ``value`` is a number or has one for each row. A ``max``, a ``norm`` and
    an ``indicator`` have an argument for each entry of theirs.
    """

    op: str
    args: tuple["Scalar", ...] = ()
    node: Node | None = None
    value: Array | float = 0
    coordinates: frozenset[int] = field(init=False)
    has_moment: bool = field(init=False)

    def __post_init__(self) -> None:
        own = frozenset([int(self.value)] if self.op == "xbar" else [])
        self.coordinates = own.union(*(arg.coordinates for arg in self.args))
        self.has_moment = self.op == "E" or any(arg.has_moment for arg in self.args)


def number(value: Array | float) -> Scalar:
    return Scalar("const", value=value)


class Entries:
    """``entries(node, k)`` is entry ``k`` of the flattened node. Equal calls give one object."""

    def __init__(self) -> None:
        self._known: dict[tuple[Node, int], Scalar] = {}
        self._indices: dict[Node, list] = {}

    def __call__(self, node: Node, k: int) -> Scalar:
        if node.height > MAX_HEIGHT or node.written_size > MAX_WRITTEN_SIZE:
            raise NotSeparable
        if (node, k) not in self._known:
            self._known[node, k] = self._entry(node, k)
        return self._known[node, k]

    def every(self, node: Node) -> tuple[Scalar, ...]:
        return tuple(self(node, k) for k in range(node.size))

    def _entry(self, node: Node, k: int) -> Scalar:
        if node.op == "const":
            return number(float(node.data.flat[k]))
        if not node.args:
            return Scalar(node.op, (), node, k)
        if node.op in BY_MATRIX:
            return self._line(node, k)
        if node.op == "matmul":
            return self._inner_product(node, k)
        if node.op == "sum_squares":
            square = Node("power", (), data=2.0)
            return _sum([Scalar("power", (entry,), square) for entry in self.every(node.args[0])])
        if node.op == "max":
            width = node.args[0].shape[1]
            return Scalar(
                "max", tuple(self(node.args[0], k * width + j) for j in range(width)), node
            )
        if node.op in ("norm", "indicator"):
            return Scalar(node.op, sum(map(self.every, node.args), ()), node)
        if not (node.elementwise or node.op in ("add", "neg", "broadcast", "E", *PRODUCTS)):
            raise NotSeparable
        if node not in self._indices:
            self._indices[node] = [arg.entries(node.shape).tolist() for arg in node.args]
        args = tuple(self(arg, index[k]) for arg, index in zip(node.args, self._indices[node]))
        return args[0] if node.op == "broadcast" else Scalar(node.op, args, node)

    def _line(self, node: Node, k: int) -> Scalar:
        M = node.data
        if node not in self._indices:
            entries = [(arg, j) for arg in node.args for j in range(arg.size)]
            self._indices[node] = [entries, (np.abs(M.data) == 1).all()]
        (entries, only_signs), terms = self._indices[node], []
        for j in range(M.indptr[k], M.indptr[k + 1]):
            entry, factor = self(*entries[M.indices[j]]), float(M.data[j])
            if only_signs:
                terms.append(entry if factor > 0 else Scalar("neg", (entry,)))
            else:
                terms.append(Scalar("multiply", (number(factor), entry)))
        return _sum(terms)

    def _inner_product(self, node: Node, k: int) -> Scalar:
        """The zeros of a constant matrix are left out, so that a diagonal one separates."""
        if node not in self._indices:
            line, *picks = factor_pairs(node)
            used = np.ones(len(line), bool)
            for arg, pick in zip(node.args, picks):
                used &= arg.data.ravel()[pick] != 0 if arg.op == "const" else True
            ends = sp.csr_array(used.reshape(node.size, -1)).indptr
            self._indices[node] = [ends, np.column_stack(picks)[used]]
        (left, right), (ends, pairs) = node.args, self._indices[node]
        pairs = pairs[ends[k] : ends[k + 1]].tolist()
        return _sum([Scalar("multiply", (self(left, i), self(right, j))) for i, j in pairs])


def _sum(terms: list[Scalar]) -> Scalar:
    return Scalar("add", tuple(terms)) if len(terms) > 1 else terms[0] if terms else number(0.0)


def summands(tree: Scalar) -> list[Scalar]:
    """Terms without ``E`` that add up to a tree. Only those that see several coordinates are
    taken apart, as far as the tree is linear."""
    random = [arg for arg in tree.args if arg.coordinates or arg.has_moment]
    if len(tree.coordinates) <= 1 and not tree.has_moment:
        return [tree]
    if tree.op in ("add", "E"):
        return [term for arg in tree.args for term in summands(arg)]
    scaled = tree.op in ("neg", "multiply") or (tree.op == "divide" and random[0] is tree.args[0])
    if scaled and len(random) == 1:
        return [
            Scalar(tree.op, tuple(term if arg is random[0] else arg for arg in tree.args))
            for term in summands(random[0])
        ]
    if tree.has_moment:
        raise NotSeparable
    return [tree]
