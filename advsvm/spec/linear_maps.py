"""Linear maps with one pattern for all rows, and the linear parts of a tree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_ENTRY, BY_MATRIX, PRODUCTS, Node, argument_matrices, factor_pairs
from advsvm.spec.walks import parents_first

MAX_VALUES = 10**8
"""A matrix times a factor for each row has a value for every row and entry. More are refused."""


class Unreadable(Exception):
    """A constraint lacks the structure that was looked for. The message says how."""


@dataclass(frozen=True, eq=False)
class LinearMap:
    """Entry ``outputs[t]`` of the result gets ``values[:, t]`` times entry ``inputs[t]``.

    The result has ``size`` entries. ``values`` has a line for each row, or one for all of them.
    """

    size: int
    outputs: Array
    inputs: Array
    values: Array

    @classmethod
    def identity(cls, size: int) -> "LinearMap":
        every = np.arange(size)
        return cls(size, every, every, np.ones((1, size)))

    @classmethod
    def total(cls, maps: list["LinearMap"], size: int) -> "LinearMap":
        """The sum of the maps, with its entries in order, each once, and none that is zero."""
        maps = maps or [cls(size, np.zeros(0, int), np.zeros(0, int), np.zeros((1, 0)))]
        outputs = np.concatenate([part.outputs for part in maps])
        inputs = np.concatenate([part.inputs for part in maps])
        values = maps[0].values
        if len(maps) > 1:
            n = max(len(part.values) for part in maps)
            values = np.hstack([np.broadcast_to(m.values, (n, len(m.inputs))) for m in maps])
        keys = outputs * (inputs.max(initial=0) + 1) + inputs
        if not (keys[1:] > keys[:-1]).all():
            order = np.argsort(keys, kind="stable")
            starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
            values = np.add.reduceat(values[:, order], starts, axis=1)
            outputs, inputs = outputs[order[starts]], inputs[order[starts]]
        return cls(size, outputs, inputs, values).restricted(np.any(values, axis=0))

    def restricted(self, kept: Array) -> "LinearMap":
        """With the marked entries alone."""
        if kept.all():
            return self
        return LinearMap(self.size, self.outputs[kept], self.inputs[kept], self.values[:, kept])

    @property
    def empty(self) -> bool:
        return not len(self.inputs)

    @property
    def selects(self) -> bool:
        """For a map in order: whether each entry of the result has one term at most."""
        return bool((self.outputs[1:] > self.outputs[:-1]).all())

    def multiple_of_identity(self) -> Array | None:
        """For a square map: the ``k`` for which it is ``k I``, on each row or on all."""
        every = np.arange(self.size)
        diagonal = np.array_equal(self.outputs, every) and np.array_equal(self.inputs, every)
        return self.common_value() if diagonal else None

    def common_value(self) -> Array | None:
        """The one value of all its entries, on each row or on all, if finite and never zero."""
        if self.empty:
            return None
        first = self.values[:, 0]
        common = (self.values == first[:, None]).all()
        return first if common and first.all() and np.isfinite(first).all() else None

    def __call__(self, vectors: Array) -> Array:
        """The images of ``vectors``, with a line for each row or one for all."""
        terms = self.values * vectors[:, self.inputs]
        if len(self.outputs) == self.size and self.selects:
            return terms
        images = np.zeros((self.size, len(terms)))
        np.add.at(images, self.outputs, terms.T)
        return images.T

    def matrix(self, width: int) -> Array:
        """For a map in order that all rows share."""
        matrix = np.zeros((self.size, width))
        matrix[self.outputs, self.inputs] = self.values[0]
        return matrix

    def after(self, inner: "LinearMap") -> "LinearMap":
        """This map of the result of ``inner``, whose ``outputs`` must be in order."""
        lengths = np.bincount(inner.outputs, minlength=inner.size)
        starts, counts = (lengths.cumsum() - lengths)[self.inputs], lengths[self.inputs]
        if counts.sum() * max(len(self.values), len(inner.values)) > MAX_VALUES:
            raise Unreadable("mixes the coordinates differently on each row")
        own = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(own)) + np.repeat(starts - (counts.cumsum() - counts), counts)
        values = self.values[:, own] * inner.values[:, theirs]
        return LinearMap(self.size, self.outputs[own], inner.inputs[theirs], values)


def linear_parts(root: Node, at: Evaluator) -> Iterator[tuple[Node, LinearMap]]:
    """Write a node as a sum of linear maps of other nodes, looking through ``E``.

    Those nodes are ``xbar``, ``x``, functions that are not linear, and what depends on neither.
    ``at`` gives the values of fixed factors.
    """
    weights = {root: [LinearMap.identity(root.size)]}
    for node in parents_first([root], _linear_arguments):
        first, *others = weights.pop(node)
        repeats = others or len(first.inputs) > root.size * node.size
        weight = LinearMap.total([first, *others], root.size) if repeats else first
        if not (steps := _one_step(node, weight, at)):
            yield node, weight
        for arg, share in steps:
            weights.setdefault(arg, []).append(share)


def _linear_arguments(node: Node) -> tuple[Node, ...]:
    """Those that `_one_step` goes on to."""
    if not _moves(node):
        return ()
    if node.op in (*BY_ENTRY, *BY_MATRIX):
        return node.args
    side = _linear_side(node)
    return () if side is None else (node.args[side],)


def fixed_value(node: Node, at: Evaluator) -> Array:
    """The entries of a node that does not involve ``xbar``, on each row or on all."""
    if not at.knows(node):
        raise Unreadable("depends on x in a way that needs dense rows")
    return at(node).reshape(-1, node.size)


def _one_step(node: Node, weight: LinearMap, at: Evaluator) -> list[tuple[Node, LinearMap]]:
    """``weight(node)`` as a sum over the node's arguments, or nothing if it is not linear."""
    if not _moves(node):
        return []
    if node.op in BY_ENTRY:
        weight = replace(weight, values=-weight.values) if node.op == "neg" else weight
        return [(arg, _before_broadcast(weight, arg, node)) for arg in node.args]
    if node.op in BY_MATRIX:
        steps = []
        for arg, matrix in zip(node.args, argument_matrices(node)):
            outputs = np.repeat(np.arange(node.size), np.diff(matrix.indptr))
            inner = LinearMap(node.size, outputs, matrix.indices, matrix.data[None])
            steps.append((arg, weight.after(inner)))
        return steps
    side = _linear_side(node)
    if side is None:
        return []
    body, factor = node.args[side], fixed_value(node.args[1 - side], at)
    factor = 1 / factor if node.op == "divide" else factor
    outputs, *entries = factor_pairs(node)
    used = np.any(factor, axis=0)[entries[1 - side]]
    values = factor[:, entries[1 - side][used]]
    return [(body, weight.after(LinearMap(node.size, outputs[used], entries[side][used], values)))]


def _moves(node: Node) -> bool:
    return node.random or "x" in node.uses


def _before_broadcast(weight: LinearMap, arg: Node, node: Node) -> LinearMap:
    if arg.shape == node.shape:
        return weight
    return replace(weight, inputs=arg.entries(node.shape)[weight.inputs])


def _linear_side(node: Node) -> int | None:
    """The argument in which a product is linear: the random one, or else the one that has ``x``."""
    if node.op not in PRODUCTS:
        return None
    varies = [arg.random if node.random else _moves(arg) for arg in node.args]
    if all(varies) or (node.op == "divide" and varies[1]):
        return None
    return varies.index(True)
