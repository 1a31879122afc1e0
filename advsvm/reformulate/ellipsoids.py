"""Recognise a matrix of second moments, and a mean that is fixed or lies in an ellipsoid.

The centre may be spelled as ``x`` or as a constant, and the second moments may be raw ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from advsvm.certify.linear import jacobian
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import Array
from advsvm.spec.linear_maps import LinearMap, Unreadable, fixed_value, linear_parts
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True)
class SecondMoments:
    """The slack is ``factor * (matrix - E (xbar - origin)(xbar - origin)ᵀ)``."""

    constraint: Constraint
    factor: float
    matrix: Array
    origin: Array


@dataclass(frozen=True)
class FixedMean:
    """The slack is ``factor * (mean - E xbar)``."""

    constraint: Constraint
    factor: float
    mean: Array


@dataclass(frozen=True)
class MeanEllipsoid:
    """``‖u‖ <= radius``, where ``u`` is ``matrix @ E xbar`` plus a constant.

    The slack holds ``-factor`` times the ``node``, which is the length of ``u`` or its square.
    """

    constraint: Constraint
    factor: float
    node: Node
    matrix: Array
    radius: float


class _Split(NamedTuple):
    """An expression that equals ``fixed + factor * node``, with ``fixed`` ``(1 or n, size)``."""

    fixed: Array
    factor: float
    node: Node


def second_moments(c: Constraint, problem: Problem) -> SecondMoments | None:
    d, at_zero = problem.d, _at_zero(problem)
    if c.relation == "<=" or c.pooled or c.slack.shape != (d, d):
        return None
    slack = _split(c.slack, at_zero)
    if slack is None or not c.moments or "E" in slack.node.uses or len(slack.fixed) > 1:
        return None
    if slack.node.op != "matmul" or slack.node.args[0].shape != (d, 1):
        return None
    column, row = (_split(arg, at_zero) for arg in slack.node.args)
    if not (column and row and column.node.op == row.node.op == "xbar"):
        return None
    origin, factor = -column.fixed / column.factor, -slack.factor * column.factor * row.factor
    if (origin != -row.fixed / row.factor).any() or (factor < 0 and c.relation == "<<"):
        return None
    return SecondMoments(c, factor, slack.fixed.reshape(d, d) / factor, origin)


def fixed_mean(c: Constraint, problem: Problem) -> FixedMean | None:
    if c.relation != "==" or not c.moments or c.pooled:
        return None
    slack = _split(c.slack, _at_zero(problem))
    if slack is None or slack.node.op != "xbar":
        return None
    return FixedMean(c, -slack.factor, -slack.fixed / slack.factor)


def mean_ellipsoid(c: Constraint, problem: Problem) -> MeanEllipsoid | None:
    if c.relation != "<=" or c.curved or c.pooled or c.slack.size > 1:
        return None
    slack = _split(c.slack, _at_zero(problem))
    if slack is None or slack.factor > 0 or len(slack.fixed) > 1 or slack.fixed < 0:
        return None
    node, bound = slack.node, slack.fixed.item() / -slack.factor
    euclidean = node.op == "sum_squares" or (node.op == "norm" and node.data == 2)
    if not (euclidean and "E" in node.uses and node.args[0].affine):
        return None
    matrix = jacobian(node.args[0], problem.enclose(problem.X[:, None])).mid
    if len(matrix) > 1:
        return None
    radius = bound if node.op == "norm" else np.sqrt(bound)
    return MeanEllipsoid(c, -slack.factor, node, matrix[0], radius)


def _at_zero(problem: Problem) -> Evaluator:
    return problem.on(np.zeros((1, 1, problem.d)))


def _split(expression: Node, at: Evaluator) -> _Split | None:
    """None unless one term alone is random, with the same factor on every row."""
    fixed, random = np.zeros((1, expression.size)), []
    try:
        with np.errstate(all="ignore"):
            for node, weight in linear_parts(expression, at):
                if node.random:
                    random.append((node, weight))
                else:
                    fixed = fixed + weight(fixed_value(node, at))
    except Unreadable:
        return None
    if len(random) != 1:
        return None
    node, weight = random[0]
    factor = LinearMap.total([weight], weight.size).multiple_of_identity()
    if factor is None or len(factor) > 1 or node.size != expression.size:
        return None
    return _Split(fixed, factor.item(), node)
