"""Sparse derivatives of trees, and which coordinates their entries depend on."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.spec.evaluation import Evaluator, function_value
from advsvm.spec.interval import EPS, Array, spread_to
from advsvm.spec.nodes import PRODUCTS, Node, linear_maps, product_map, random_arguments, repeated
from advsvm.spec.sparse import Sparse, total
from advsvm.spec.walks import bottom_up

_DIFFERENCE = EPS ** (1 / 3)  # the relative step that is best for a central difference


class Derivatives:
    """Jacobians at ``n`` distributions of ``m`` atoms in ``d`` dimensions.

    The columns are the atoms' coordinates ``(n, m, d)``, and then their weights ``(n, m)``, which
    are taken to be rescaled to add up to one. The rows are those of the flattened value: one
    copy for each atom, each row or all rows, as the node lies below, above or above a pooled ``E``.
    """

    def __init__(self, at: Evaluator, n: int, m: int, d: int) -> None:
        self.at, self.n, self.m, self.d = at, n, m, d
        self._known: dict[Node, Sparse] = {}

    def __call__(self, node: Node) -> sp.csr_array:
        return self.entries(node).tocsr()

    def entries(self, node: Node) -> Sparse:
        """The same Jacobian, without the cost of SciPy's format."""
        if node not in self._known:
            with np.errstate(all="ignore"):
                bottom_up(node, random_arguments, self._jacobian, self._known)
        return self._known[node]

    def _jacobian(self, node: Node) -> Sparse:
        atoms = self.n * self.m
        if node.op == "xbar":
            return Sparse.identity(atoms * self.d, atoms * (self.d + 1))
        if node.op == "E":
            return self._expectation(node)
        inner = {arg: self.entries(arg) for arg in node.args if arg.random}
        if node.op in ("add", "neg") and all(arg.size == node.size for arg in inner):
            added = total([inner[arg] for arg in node.args if arg.random])
            return -added if node.op == "neg" else added
        arg, matrix = next(iter(inner.items()))
        count = matrix.shape[0] // arg.size

        def value(arg: Node) -> Array:
            flat = self.at.flat(arg)
            lead = (self.n, self.m) if count == atoms else (count, 1)
            return flat[0] if flat.shape[:2] == (1, 1) else _lines(flat, lead)

        if node.op == "indicator":
            return Sparse.zeros(count, matrix.shape[1])
        if node.linear:
            maps = linear_maps(node, value, count)
        elif node.op in PRODUCTS:
            maps = [
                (node.args[k], product_map(node, k, value(node.args[1 - k]), count)) for k in (0, 1)
            ]
        else:
            values = [spread_to(value(arg), (count, arg.size)) for arg in node.args]
            maps = [(a, _gradient(node, values, k)) for k, a in enumerate(node.args) if a.random]
        return total([M @ inner[arg] for arg, M in maps if arg.random])

    def _expectation(self, node: Node) -> Sparse:
        n, m, size = self.n, self.m, node.size
        weights = np.ones((n, m)) if self.at.weights is None else self.at.weights
        values = _lines(self.at.flat(node.args[0]), (n, m)).reshape(n, m, size)
        values = np.where(weights[..., None] > 0, values, 0)
        shares = self.at.shares if node.data else None
        pooled = shares is not None
        share = np.ones((n, 1, 1)) if shares is None else shares[:, None, None]
        row, atom, entry = np.indices((n, m, size)).reshape(3, -1)
        lines, height = (entry, size) if pooled else (row * size + entry, n * size)
        factors = spread_to(share * weights[..., None], values.shape).ravel()
        mean = Sparse.of(lines, np.arange(len(lines)), factors, (height, len(lines)))
        deviations = (share * (values - weights[:, None] @ values)).ravel()
        columns = n * m * self.d + row * m + atom
        by_weight = Sparse.of(lines, columns, deviations, (height, n * m * (self.d + 1)))
        return total([mean @ self.entries(node.args[0]), by_weight])


def _lines(flat: Array, lead: tuple[int, int]) -> Array:
    return spread_to(flat, (*lead, flat.shape[2])).reshape(-1, flat.shape[2])


def _gradient(node: Node, values: list[Array], k: int) -> Sparse:
    """A function's derivative in its argument ``k``, given its arguments' values on each line."""
    arg, u = node.args[k], values[k]
    every, shape = np.arange(arg.size), (node.size, arg.size)

    def difference(direction: Array) -> Array:
        step = _DIFFERENCE * np.where(u != 0, np.abs(u), _DIFFERENCE) * direction

        def at(moved: Array) -> Array:
            args = [moved if j == k else v for j, v in enumerate(values)]
            shaped = [v.reshape(len(v), 1, *a.shape) for v, a in zip(args, node.args)]
            return function_value(node, shaped).reshape(len(u), -1)

        width = step[:, arg.entries(node.shape)] if node.elementwise else step.sum(1, keepdims=True)
        return (at(u + step) - at(u - step)) / (2 * width)

    if node.multiplies and node.elementwise:
        rows, columns, data = every, every, node.data * u ** (node.data - 1)
    elif node.elementwise:
        rows, columns, data = np.arange(node.size), arg.entries(node.shape), difference(np.ones(1))
    elif node.op == "max":
        table = u.reshape(len(u), node.size, -1)
        rows, columns = every // table.shape[2], every
        data = (np.arange(table.shape[2]) == table.argmax(axis=2)[..., None]).reshape(u.shape)
    elif node.op in ("sum_squares", "norm"):
        rows, columns, data = (
            0 * every,
            every,
            2 * u if node.op == "sum_squares" else _dual_vector(u, node.data),
        )
    else:
        columns, rows = np.indices(shape[::-1]).reshape(2, -1)
        data = np.hstack([difference(direction) for direction in np.eye(arg.size)])
    return repeated(rows, columns, np.where(np.isfinite(data), data, 0.0), shape, len(u))


def _dual_vector(u: Array, p: float) -> Array:
    """A subgradient of the ``p``-norm."""
    sizes = np.abs(u) / np.abs(u).max(axis=1, keepdims=True)
    if p == np.inf:
        return np.sign(u) * (np.arange(u.shape[1]) == sizes.argmax(axis=1)[:, None])
    return np.sign(u) * (sizes / np.linalg.norm(sizes, p, axis=1, keepdims=True)) ** (p - 1)


def dependence(node: Node, at: Evaluator, d: int) -> sp.csr_array:
    """A matrix ``(size, d)`` that is non-zero where an entry may depend on a coordinate."""
    known: dict[Node, Sparse] = {}
    return bottom_up(node, random_arguments, partial(_dependence, at, d, known), known).tocsr()


def _dependence(at: Evaluator, d: int, known: dict[Node, Sparse], node: Node) -> Sparse:
    if node.op == "xbar":
        return Sparse.identity(d, d)
    if not node.random:
        return Sparse.zeros(node.size, d)
    if node.linear:
        maps = linear_maps(node, lambda arg: 1.0 * (at.flat(arg) != 0).any(axis=(0, 1)), 1)
    elif node.op in PRODUCTS:
        maps = [
            (node.args[k], product_map(node, k, np.ones(node.args[1 - k].size), 1)) for k in (0, 1)
        ]
    elif node.elementwise:
        maps = linear_maps(Node("add", node.shape, node.args), at, 1)
    elif node.op == "max":
        table = node.args[0]
        every, shape = np.arange(table.size), (node.size, table.size)
        maps = [(table, Sparse(every // table.shape[1], every, np.ones(table.size), shape))]
    else:
        maps = [(arg, Sparse.read(np.ones((node.size, arg.size)))) for arg in node.args]
    return _pattern(total([_pattern(M) @ known[arg] for arg, M in maps if arg.random]))


def _pattern(matrix: Sparse) -> Sparse:
    return matrix.with_data(np.ones(len(matrix.data)))
