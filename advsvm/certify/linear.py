"""Carry weights on the entries of a linear operation back to its arguments, rounding included.

Weights have the shape ``(n, cells, size)``, and either leading axis may have length one.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import Interval
from advsvm.spec.nodes import BY_ENTRY, BY_MATRIX, Node, argument_matrices, random_arguments
from advsvm.spec.walks import parents_first


def pull_back(
    node: Node, weight: Interval, at_centre: IntervalEvaluator, fixed_too: bool
) -> Iterator[tuple[Node, Interval]]:
    """Weights on the arguments, whose weighted sums add up to ``weight·node``.

    The terms that do not depend on ``xbar`` are left out, unless ``fixed_too``.
    """
    if node.op in BY_MATRIX:
        for arg, matrix in zip(node.args, argument_matrices(node)):
            if arg.random or fixed_too:
                yield arg, times_matrix(weight, matrix)
    elif node.op in BY_ENTRY:
        for arg in node.args:
            if arg.random or fixed_too:
                yield arg, unbroadcast(-weight if node.op == "neg" else weight, node, arg)
    elif node.op == "matmul":
        yield _through_matmul(node, weight, at_centre)
    else:
        arg, factor = node.args if node.args[0].random else node.args[::-1]
        value = at_centre.flat(factor)[..., factor.entries(node.shape)]
        yield arg, unbroadcast(weight / value if node.op == "divide" else weight * value, node, arg)


def slope_terms(node: Node, weight: Interval, at_centre: IntervalEvaluator) -> Iterator[Interval]:
    """For an affine node, terms ``(n, cells, d)`` that add up to the slope of ``weight·node``."""
    if not node.random:
        return
    shares = {node: [weight]}
    for part in parents_first([node], random_arguments):
        first, *others = shares.pop(part)
        if part.op == "xbar":
            yield from (first, *others)
            continue
        for arg, share in pull_back(part, sum(others, first), at_centre, fixed_too=False):
            shares.setdefault(arg, []).append(share)


def jacobian(node: Node, at_centre: IntervalEvaluator) -> Interval:
    """The matrix ``(n, size, d)`` of an affine node that depends on ``xbar``."""
    first, *others = slope_terms(node, Interval(np.eye(node.size)[None]), at_centre)
    return sum(others, first)


def times_matrix(weight: Interval, matrix: sp.sparray) -> Interval:
    return (weight.reshape(-1, weight.shape[-1]) @ matrix).reshape(*weight.shape[:2], -1)


def unbroadcast(weight: Interval, node: Node, arg: Node) -> Interval:
    """Add up the weights on the entries of a node that repeat one entry of its argument."""
    if arg.size == node.size:
        return weight
    entries = arg.entries(node.shape), np.arange(node.size + 1)
    return times_matrix(weight, sp.csr_array((np.ones(node.size), *entries), (node.size, arg.size)))


def _through_matmul(
    node: Node, weight: Interval, at_centre: IntervalEvaluator
) -> tuple[Node, Interval]:
    """For ``<W, L R>``, the weight on ``L`` is ``W Rᵀ`` and that on ``R`` is ``Lᵀ W``."""
    left, right = node.args
    inner = left.shape[-1]
    rows, columns = left.size // inner, right.size // inner
    W = weight.reshape(*weight.shape[:2], rows, columns)
    if left.random:
        arg, result = left, W @ _transposed(at_centre(right), inner, columns)
    else:
        arg, result = right, _transposed(at_centre(left), rows, inner) @ W
    return arg, result.reshape(*result.shape[:2], -1)


def _transposed(value: Interval, rows: int, columns: int) -> Interval:
    return value.map(lambda M: M.reshape(*M.shape[:2], rows, columns).swapaxes(2, 3))
