"""The negative of any loss. Its worst case is the negative of the loss's best case."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np

from advsvm.spec.adversary import call
from advsvm.spec.events import indicator_of_union
from advsvm.spec.interval import Array, Interval
from advsvm.spec.losses import MaxAffine, _Probability
from advsvm.spec.nodes import Node, constant, difference, selection
from advsvm.spec.pieces import Hinge, Loss
from advsvm.spec.problem import Problem


def negated(loss: object, problem: Problem) -> Loss | Callable:
    """For a ``loss`` as the user gave it, and the ``problem`` that was posed with it."""
    if isinstance(loss, MaxAffine):
        return _negated_maximum(problem.loss.numeric(), problem.shape)

    def negative(xbar: cp.Expression, row_data: cp.Expression | None = None) -> cp.Expression:
        if isinstance(loss, _Probability):
            return -indicator_of_union([call(f, xbar, row_data=row_data) for f in loss.regions])
        assert callable(loss)
        return -call(loss, xbar, row_data=row_data)[0]

    return (lambda xbar: negative(xbar)) if problem.row_data is None else negative


def _negated_maximum(loss: Loss, shape: tuple[int, ...]) -> Loss:
    """One piece, which subtracts the maximum of the loss's own."""
    (_, L, d), leaves = loss.A.shape, {}

    def by_row(name: str, values: Array) -> Node:
        if len(values) == 1:
            return constant(values[0])
        leaves[name] = values
        return Node(name, values.shape[1:])

    point = selection((Node("xbar", shape),), np.arange(d))
    products = Node("matmul", (L,), (by_row("slopes", loss.A.mid), point))
    scores = Node("add", (L,), (products, by_row("offsets", loss.b.mid)))
    if isinstance(loss, Hinge):
        label = 1.0 * (np.arange(L) == loss.labels[:, None])
        own = Node("matmul", (), (by_row("label", label), scores))
        scores = Node("add", (L,), (difference(scores, own), by_row("margin", 1 - label)))
    largest = Node("max", (1,), (selection((scores,), np.arange(L)[None], "table"),))
    flat, features = Loss.flat(d), selection((largest,), np.arange(1))
    return Loss(flat.A, flat.b, leaves=leaves, features=features, C=Interval(-np.ones((1, 1, 1))))
