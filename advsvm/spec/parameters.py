"""The user's ``cp.Parameter``s in an adversary: their values, and the bounds that they set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import cvxpy as cp
import numpy as np

from advsvm.errors import SpecError
from advsvm.spec.arrays import as_floats
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node, constant, rewritten
from advsvm.spec.trees import cvxpy_value, quote
from advsvm.spec.walks import parents_first

Values: TypeAlias = dict[int, Array]
"""The values of some parameters, by their ``id``."""

STAND_IN = 0.5
"""For a parameter without a value. It is a valid length, variance and probability."""


@dataclass(frozen=True, eq=False)
class Bound:
    """The right side of a constraint on a moment, as a function of some ``parameters``.

    ``at(values)`` has the shape ``(1 or n, size)``, with one line unless it differs ``by_row``.
    """

    parameters: tuple[cp.Parameter, ...]
    at: Callable[[Values], Array]
    by_row: bool

    @property
    def has_value(self) -> bool:
        return all(parameter.value is not None for parameter in self.parameters)


def is_parametric(value: object) -> bool:
    """Whether this is a parameter, or an expression of parameters and numbers."""
    return isinstance(value, cp.Expression) and bool(value.parameters()) and not value.variables()


def current_values(parameters: Iterable[cp.Parameter]) -> Values:
    values = {}
    for parameter in parameters:
        if parameter.value is None:
            raise SpecError(
                f"The adversary depends on {parameter.name()}, which has no value. Set its .value."
            )
        values[id(parameter)] = as_floats(parameter.value, parameter.name(), infinite=True)
    return values


def parameter_value(expr: cp.Expression) -> Array | float:
    """The value of an expression of parameters, as a copy."""
    with np.errstate(all="ignore"):
        value = np.array(cvxpy_value(expr, current_values(expr.parameters())))
    return value if value.ndim else float(value)


def fingerprint(parameters: Sequence[cp.Parameter]) -> bytes | None:
    """What changes whenever their values do, or None if one has no value."""
    if any(parameter.value is None for parameter in parameters):
        return None
    return b"".join(cvxpy_value(parameter, {}).astype(float).tobytes() for parameter in parameters)


def first_values(parameters: Iterable[cp.Parameter], sets_units: bool) -> Values:
    """The current values, with stand-ins for the missing ones, and if they set units for zero."""
    values: Values = {}
    for parameter in parameters:
        if parameter.value is not None and (cvxpy_value(parameter, {}).any() or not sets_units):
            values |= current_values([parameter])
        elif parameter.ndim == 2 and parameter.shape[0] == parameter.shape[1]:
            values[id(parameter)] = STAND_IN * np.eye(parameter.shape[0])
        else:
            values[id(parameter)] = np.full(parameter.shape, STAND_IN)
    return values


def parameters_in(tree: Node) -> tuple[cp.Parameter, ...]:
    given = [node.source for node in tree.walk() if node.op == "given"]
    return tuple({id(p): p for expr in given for p in expr.parameters()}.values())


def with_numbers(tree: Node, values: Values) -> Node:
    """The tree with these values for the parameters in it."""

    def number(node: Node) -> Node:
        if node.op != "given":
            return node
        with np.errstate(all="ignore"):
            return constant(cvxpy_value(node.source, values))

    return rewritten(tree, number)


def moment_and_bound(slack: Node) -> tuple[Node, Node]:
    """The sides of ``moment <= bound``, in the shape of its slack. Only the first is random."""
    terms = _terms(slack).items()
    moment = [_times(term, -factor) for term, factor in terms if term.random]
    bound = [_times(term, factor) for term, factor in terms if not term.random]
    sides = Node("add", slack.shape, tuple(moment)), Node("add", slack.shape, tuple(bound))
    if inside := parameters_in(sides[0]):
        raise SpecError(
            f"the parameter {quote(inside[0])} is inside a moment or multiplies one, and a "
            "program can follow only a bound, as in E(...) <= radius. Move it there, or pass its "
            ".value and build the program again when that changes."
        )
    return sides


def _terms(slack: Node) -> dict[Node, float]:
    """The terms of a sum, each with how often it is added, less how often it is subtracted."""

    def below(node: Node) -> tuple[Node, ...]:
        return node.args if node.op == "neg" or (node.random and node.op == "add") else ()

    factors = {slack: 1.0}
    for node in filter(below, parents_first([slack], below)):
        factor = -factors.pop(node) if node.op == "neg" else factors.pop(node)
        for arg in node.args:
            factors[arg] = factors.get(arg, 0.0) + factor
    return factors


def _times(node: Node, factor: float) -> Node:
    if abs(factor) != 1:
        return Node("multiply", node.shape, (constant(factor), node))
    return node if factor > 0 else Node("neg", node.shape, (node,))
