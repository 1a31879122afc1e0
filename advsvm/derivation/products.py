"""Products of random factors: their degrees, and their coefficients as polynomials."""

from collections.abc import Callable
from itertools import zip_longest
from math import comb, inf
from typing import NamedTuple

from advsvm.derivation import algebra as al
from advsvm.derivation.expression import SUM, Expr
from advsvm.derivation.functions import power
from advsvm.derivation.linearity import bases, is_affine, linear_argument

_PRODUCTS = {"times": al.times, "entrywise": al.entrywise, "dot": al.dot, "dyad": al.dyad}


class Factors(NamedTuple):
    """A function that is ``multiply(left, right)``."""

    multiply: Callable[[Expr, Expr], Expr]
    left: Expr
    right: Expr


def factors(function: Expr) -> Factors | None:
    first = function.args[0] if function.args else function
    if function.kind in _PRODUCTS:
        return Factors(_PRODUCTS[function.kind], *function.args)
    if function.kind in ("sum_squares", "outer"):
        return Factors(al.dot if function.kind == "sum_squares" else al.dyad, first, first)
    if function.kind == "power" and function.op.setting == 2:
        return Factors(al.entrywise, first, first)
    return None


def is_quadratic(function: Expr) -> bool:
    """Whether it multiplies two affine scalars or vectors."""
    pair = factors(function)
    return bool(pair) and all(is_affine(u) and len(u.shape) < 2 for u in function.args)


def has_cases(function: Expr) -> bool:
    """Whether it is a scalar with one kink or a few, or with one for each entry of a vector."""
    steepest = function.kind == "norm" and function.op.setting == inf
    kinked = steepest or function.kind in ("abs", "max", "huber", "largest")
    return kinked and not function.shape and len(function.args[0].shape) < 2


def degree(expr: Expr, piecewise: bool = False) -> float:
    """As a polynomial in the point, or infinity. If ``piecewise``, it may be defined by cases."""
    return max((_degree(base, piecewise) for base, _ in bases(expr)), default=0)


def _degree(base: Expr, piecewise: bool) -> float:
    if base.symbol:
        return 1
    if base.kind == "indicator":
        return 0 if piecewise else inf
    if pair := factors(base):
        return degree(pair.left, piecewise) + degree(pair.right, piecewise)
    inner, p = max(degree(arg, piecewise) for arg in base.args), base.op.setting
    if base.kind in ("power", "odd_power") and p > 0 and p % 1 == 0:
        return p * inner
    if piecewise and has_cases(base):
        return 2 * inner if base.kind == "huber" else inner
    return inf


def coefficients(expr: Expr) -> list[Expr]:
    """Those of a polynomial in a scalar point, from the constant upwards."""
    if not expr.random:
        return [expr]
    if expr.symbol:
        return [al.zeros(), al.ONE]
    if expr.op is SUM:
        each = zip_longest(*map(coefficients, expr.args), fillvalue=al.zeros(expr.shape))
        return [al.combination(list(zip(expr.factors, terms)), expr.shape) for terms in each]
    if (position := linear_argument(expr)) is not None:
        before, after = list(expr.args[:position]), list(expr.args[position + 1 :])
        inner = coefficients(expr.args[position])
        return [al.with_arguments(expr, [*before, term, *after]) for term in inner]
    if pair := factors(expr):
        return _convolved(pair.multiply, coefficients(pair.left), coefficients(pair.right))
    return _raised(coefficients(expr.args[0]), int(expr.op.setting))


def _convolved(
    multiply: Callable[[Expr, Expr], Expr], left: list[Expr], right: list[Expr]
) -> list[Expr]:
    terms: list[list[Expr]] = [[] for _ in range(len(left) + len(right) - 1)]
    for r, first in enumerate(left):
        for s, second in enumerate(right):
            terms[r + s].append(multiply(first, second))
    return [al.add(*same_degree) for same_degree in terms]


def _raised(base: list[Expr], p: int) -> list[Expr]:
    if len(base) == 2:  # the binomial theorem keeps like terms together
        terms = [al.entrywise(_power(base[0], p - r), _power(base[1], r)) for r in range(p + 1)]
        return [al.scaled(comb(p, r), term) for r, term in enumerate(terms)]
    result = base
    for _ in range(p - 1):
        result = _convolved(al.entrywise, result, base)
    return result


def _power(expr: Expr, p: int) -> Expr:
    factor, core = al.factored(expr)
    if p == 0 or expr.zero or core == al.ONE:
        return al.scaled(factor**p, al.ones(expr.shape))
    return al.scaled(factor**p, power(core, p, odd=p % 2 == 1))
