"""A constraint's slack as a function of the move ``δ = xbar - x``, however it is spelled."""

from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import Array
from advsvm.spec.linear_maps import LinearMap, Unreadable, fixed_value, linear_parts
from advsvm.spec.nodes import Node
from advsvm.spec.tracing import Constraint

Function = Literal["abs", "square", "huber", "norm", "outer"]

_OTHER_FUNCTION = "has a function other than a square, a norm, abs and huber"


@dataclass(frozen=True, eq=False)
class Affine:
    """``offset + slope(δ)``. The offset has a line for each row, or one for all.

    It is ``centred`` if it is written in ``xbar - x``, so that no multiple of x is in the offset.
    """

    offset: Array
    slope: LinearMap
    centred: bool

    def stretch(self, d: int) -> Array | None:
        """The non-zero ``k`` for which this is ``k * δ``, on each row or on all."""
        if not self.centred or self.offset.any() or self.slope.size != d:
            return None
        return self.slope.multiple_of_identity()


@dataclass(frozen=True, eq=False)
class Charge:
    """``weight(f(argument))``, for a convex ``f`` that is least at zero.

    ``abs``, ``square`` and ``huber`` act on each entry, and ``norm`` and ``outer`` on the whole.
    ``parameter`` is Huber's threshold, or the norm's exponent. ``node`` is the function in the
    user's tree. A ``sum_squares`` counts as a weighted ``square``.
    """

    node: Node
    function: Function
    parameter: float
    argument: Affine
    weight: LinearMap


@dataclass(frozen=True, eq=False)
class Slack:
    """``affine - Σ charges``, where any ``E`` of the constraint covers all that depends on δ."""

    constraint: Constraint
    affine: Affine
    charges: tuple[Charge, ...]


def read_slack(c: Constraint, at: Evaluator, d: int) -> Slack:
    """Raises `Unreadable`. ``at`` must know ``x`` unless the slack depends on δ alone."""
    with np.errstate(all="ignore"):
        affine, functions = _split(c.slack, at, d)
        if any("E" in node.uses for node, _ in functions):
            raise Unreadable("applies a function to a moment")
        return Slack(c, affine, tuple(_charge(*function, at, d) for function in functions))


def read_tree(root: Node, at: Evaluator, d: int) -> tuple[Affine, tuple[Charge, ...]]:
    """Any tree as ``affine - Σ charges``, wherever its ``E`` stand. Raises `Unreadable`."""
    with np.errstate(all="ignore"):
        affine, functions = _split(root, at, d)
        return affine, tuple(_charge(*function, at, d) for function in functions)


def _split(root: Node, at: Evaluator, d: int) -> tuple[Affine, list[tuple[Node, LinearMap]]]:
    """The affine part of a tree, and its other functions of ``xbar`` with their weights."""
    offset, functions = np.zeros((1, root.size)), []
    on: dict[str, list[LinearMap]] = {"xbar": [], "x": []}
    for node, weight in linear_parts(root, at):
        if node.op in on:
            on[node.op].append(weight)
        elif node.random:
            functions.append((node, weight))
        else:
            offset = offset + weight(fixed_value(node, at))
    slope, on_x = (LinearMap.total(maps, root.size) for maps in on.values())
    centred = _opposite(slope, on_x)
    if not centred:  # xbar = x + δ leaves a multiple of x
        rows = fixed_value(Node("x", (d,)), at)
        offset = offset + LinearMap.total([slope, on_x], root.size)(rows)
    return Affine(offset, slope, centred), functions


def _opposite(first: LinearMap, second: LinearMap) -> bool:
    pairs = [(first.outputs, second.outputs), (first.inputs, second.inputs)]
    return all(np.array_equal(a, b) for a, b in [*pairs, (first.values, -second.values)])


def _charge(node: Node, weight: LinearMap, at: Evaluator, d: int) -> Charge:
    function, argument = _function(node)
    affine = _argument(argument, at, d)
    if function == "outer" and node.outer_factor is None:
        column, row = affine.stretch(d), _argument(node.args[1], at, d).stretch(d)
        if column is None or row is None:
            raise Unreadable(_OTHER_FUNCTION)
        weight = replace(weight, values=weight.values * (row / column)[:, None])
    if node.op == "sum_squares":
        every = np.arange(argument.size)
        weight = weight.after(LinearMap(1, 0 * every, every, np.ones((1, argument.size))))
    weight = LinearMap.total([replace(weight, values=-weight.values)], weight.size)
    return Charge(node, function, node.data or 0.0, affine, weight)


def _argument(node: Node, at: Evaluator, d: int) -> Affine:
    affine, nested = _split(node, at, d)
    if nested:
        raise Unreadable("applies one function to another")
    return affine


def _function(node: Node) -> tuple[Function, Node]:
    """Which function a node is, and of what."""
    if node.op == "sum_squares" or (node.op == "power" and node.data == 2):
        return "square", node.args[0]
    if node.op in ("abs", "huber", "norm"):
        return cast(Function, node.op), node.args[0]
    if node.outer_factor is not None:
        return "outer" if node.size > 1 else "square", node.outer_factor
    if node.op == "matmul" and node.size > 1 and node.args[0].shape[1:] == (1,):
        return "outer", node.args[0]  # if the row proves to be a multiple of the column
    raise Unreadable(_OTHER_FUNCTION)
