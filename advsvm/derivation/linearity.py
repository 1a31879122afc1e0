"""An expression in the random point, as a linear combination of that point and of functions of it.

Those are its *bases*. A product of two random factors is a base, although it is the same
operation as a product with a fixed factor, which is linear.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from advsvm.derivation import algebra as al
from advsvm.derivation.expression import SUM, Expr
from advsvm.derivation.functions import curvature, monotonicity, sign

PRODUCTS = ("times", "entrywise", "dot", "matmul", "dyad")


def linear_argument(expr: Expr) -> int | None:
    """The position of its one random argument, if an operation is linear in that."""
    random = [position for position, arg in enumerate(expr.args) if arg.random]
    if expr.kind in (*PRODUCTS, "transpose", "reshape") and len(random) == 1:
        return random[0]
    return 0 if expr.kind == "divide" and random == [0] else None


def _adjoint(expr: Expr, position: int, weight: Expr) -> Expr:
    """The weight on that argument, for which ``⟨weight, expr⟩`` is the same."""
    other = expr.args[-1 - position]
    match expr.kind, position:
        case "times", 0:
            return al.dot(other, weight)
        case "times", 1:
            return al.times(other, weight)
        case "entrywise", _:
            return al.entrywise(other, weight)
        case "divide", _:
            return al.divide(weight, other)
        case "dot", _:
            return al.times(weight, other)
        case "matmul", 0 if len(other.shape) == 1:
            return al.dyad(weight, other)
        case "matmul", 0:
            return al.matmul(weight, al.transpose(other))
        case "matmul", 1:
            return al.matmul(al.transpose(other), weight)
        case "dyad", _:
            return al.matmul(al.transpose(weight) if position else weight, other)
        case "transpose", _:
            return al.transpose(weight)
    return al.reshape(weight, expr.args[0].shape)


def weights(expr: Expr) -> dict[Expr, Expr]:
    """A scalar as the sum of ``⟨weight, base⟩``. What is not random has the base `ONE`."""
    found: dict[Expr, Expr] = {}
    for base, weight in _weighted(al.ONE, expr):
        found[base] = al.add(found[base], weight) if base in found else weight
    return found


def _weighted(weight: Expr, expr: Expr) -> Iterator[tuple[Expr, Expr]]:
    if not expr.random:
        yield al.ONE, al.dot(weight, expr) if expr.shape else al.times(expr, weight)
    elif expr.op is SUM:
        terms = list(zip(expr.factors, expr.args))
        fixed = al.combination([term for term in terms if not term[1].random], expr.shape)
        for factor, term in terms:
            if term.random:
                yield from _weighted(al.scaled(factor, weight), term)
        yield from _weighted(weight, fixed)
    elif (position := linear_argument(expr)) is not None:
        yield from _weighted(_adjoint(expr, position, weight), expr.args[position])
    else:
        yield expr, weight


def from_weights(terms: dict[Expr, Expr]) -> Expr:
    return al.add(*(al.dot(weight, base) for base, weight in terms.items()))


def mapped(expr: Expr, of_base: Callable[[Expr], Expr], of_one: Expr) -> Expr:
    """The image under a linear map, such as an integral, that is given on the bases and on 1."""
    if not expr.random:
        return al.times(of_one, expr)
    if expr.op is SUM:
        terms = list(zip(expr.factors, expr.args))
        fixed = al.combination([term for term in terms if not term[1].random], expr.shape)
        images = [(factor, mapped(arg, of_base, of_one)) for factor, arg in terms if arg.random]
        return al.combination([*images, (1.0, al.times(of_one, fixed))], expr.shape)
    if (position := linear_argument(expr)) is None:
        return of_base(expr)
    args = list(expr.args)
    args[position] = mapped(args[position], of_base, of_one)
    return al.with_arguments(expr, args)


def moving_part(expr: Expr) -> Expr:
    return mapped(expr, lambda base: base, al.zeros())


def fixed_part(expr: Expr) -> Expr:
    return mapped(expr, lambda base: al.zeros(base.shape), al.ONE)


class Direction(NamedTuple):
    """The sign of the weight on an expression, or 0 if it may have either.

    The weight of a matrix inequality has that sign as a ``definite`` matrix, not entry by entry.
    """

    sign: int
    definite: bool = False


EITHER = Direction(0)


def bases(expr: Expr, direction: Direction = EITHER) -> Iterator[tuple[Expr, Direction]]:
    """Each base, with the direction of its weight."""
    if not expr.random:
        return
    if expr.op is SUM:
        for factor, term in zip(expr.factors, expr.args):
            turned = direction.sign if factor > 0 else -direction.sign
            yield from bases(term, Direction(turned, direction.definite))
    elif (position := linear_argument(expr)) is not None:
        others = [arg for arg in expr.args if not arg.random]
        turned = direction.sign * (sign(others[0]) if others else 1)
        if direction.definite and not (others and not others[0].shape):
            turned = 0  # only a multiple of a definite matrix is sure to be one
        yield from bases(expr.args[position], Direction(turned, direction.definite))
    else:
        yield expr, direction


def is_affine(expr: Expr) -> bool:
    """In the random point, whether inside an expectation or not."""
    return all(
        base.symbol or (base.kind == "E" and is_affine(base.args[0])) for base, _ in bases(expr)
    )


class Occurrence(NamedTuple):
    """A function is ``convex`` here if its weight makes it so, as Jensen's inequality needs."""

    function: Expr
    direction: Direction
    convex: bool


def occurrences(expr: Expr, direction: Direction) -> Iterator[Occurrence]:
    """Each function of the random point from the outside in, as far as expectations and events."""
    for base, own in bases(expr, direction):
        if base.symbol:
            continue
        if base.kind == "outer":
            convex = own == Direction(1, definite=True)
        else:
            convex = base.kind == "E" or (not own.definite and own.sign * curvature(base) > 0)
        yield Occurrence(base, own, convex)
        if base.kind not in ("E", "indicator"):
            for position, arg in enumerate(base.args):
                inner = own.sign * monotonicity(base, position) if convex else 0
                yield from occurrences(arg, Direction(inner))
