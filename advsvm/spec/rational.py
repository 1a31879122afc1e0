"""Values of trees in rational arithmetic, where an interval cannot tell a sign."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node

_RATIONAL = {
    "add", "neg", "broadcast", *PRODUCTS, *BY_MATRIX,
    "abs", "max", "indicator", "sum_squares", "odd_power",
}  # fmt: skip


class RationalEvaluator(Evaluator):
    """Exact, and slow. It takes one atom of one row."""

    def __init__(self, leaves: Mapping[str, Array]) -> None:
        super().__init__({name: _fractions(value) for name, value in leaves.items()})

    def _apply(self, node: Node) -> Array:
        args = [self._values[arg] for arg in node.args]
        if node.op == "const":
            return _fractions(node.data)[None, None]
        if node.op in BY_MATRIX:
            matrix, entries = node.data.tocoo(), np.concatenate([arg.ravel() for arg in args])
            values = np.zeros(node.size, object)
            np.add.at(values, matrix.row, _fractions(matrix.data) * entries[matrix.col])
            return values.reshape(1, 1, *node.shape)
        if node.op == "sum_squares":
            return (args[0] ** 2).sum(keepdims=True).reshape(1, 1, *node.shape)
        if node.op in ("power", "odd_power"):
            return args[0] ** int(node.data)
        value = super()._apply(node)
        return _fractions(value) if node.op == "indicator" else value


def is_rational(node: Node) -> bool:
    """Whether the tree has only the operations of arithmetic, and comparisons."""
    return all(_keeps_fractions(inner) for inner in node.walk() if inner.args)


def _keeps_fractions(node: Node) -> bool:
    if node.op == "odd_power":
        return node.data > 0
    return node.op in _RATIONAL or (node.op == "power" and node.even)


def _fractions(array: Array) -> Array:
    """An infinite bound stays a float."""
    entries = [Fraction(entry) if np.isfinite(entry) else entry for entry in np.ravel(array)]
    return np.array(entries, object).reshape(np.shape(array))
