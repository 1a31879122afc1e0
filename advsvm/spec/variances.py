"""A variance written as ``E(z**2) - E(z)**2``, beside a constraint that states the mean.

A product of two means is not convex. But where both are known it equals its own tangent there,
``a₀·b + a·b₀ - a₀·b₀``, which is linear and has the same slopes, and so the same multipliers.
"""

from dataclasses import replace

import numpy as np

from advsvm.spec.nodes import Node, constant, difference, rewritten, selection
from advsvm.spec.tracing import Constraint


def with_known_means(c: Constraint, constraints: tuple[Constraint, ...]) -> Constraint:
    """The constraint with each product of means made linear, if one of the others states them."""
    if not (c.curved and any(map(_multiplies_means, c.slack.walk("E")))):
        return c
    mean = next(filter(None, map(_stated_mean, constraints)), None)
    if mean is None:
        return c

    def linear(node: Node) -> Node:
        return _tangent(node, mean) if _multiplies_means(node) else node

    left, right = rewritten(c.left, linear), rewritten(c.right, linear)
    return replace(c, left=left, right=right, as_read=c)


def _multiplies_means(node: Node) -> bool:
    return node.quadratic and "E" in node.uses and not any(n.data for n in _means(node))


def _means(node: Node) -> list[Node]:
    return [inner for inner in node.walk("E") if inner.op == "E"]


def _stated_mean(c: Constraint) -> Node | None:
    """The ``m`` of ``E(xbar) == m``."""
    for mean, value in ((c.left, c.right), (c.right, c.left)):
        states = c.relation == "==" and mean.op == "E" and mean.args[0].op == "xbar"
        if states and not (c.pooled or c.bound or value.random):
            return Node("add", mean.shape, (value, constant(np.zeros(mean.shape))))
    return None


def _tangent(node: Node, mean: Node) -> Node:
    def at_mean(inner: Node) -> Node:
        return mean if inner.op == "xbar" else inner.args[0] if inner.op == "E" else inner

    a, b = node.args[0], node.args[-1]
    if node.op == "sum_squares":
        a = b = selection((a,), np.arange(a.size))
    op = "multiply" if node.elementwise else "matmul" if node.op == "sum_squares" else node.op
    a0, b0 = rewritten(a, at_mean), rewritten(b, at_mean)
    first, second, both = (Node(op, node.shape, pair) for pair in [(a0, b), (a, b0), (a0, b0)])
    return difference(Node("add", node.shape, (first, second)), both)
