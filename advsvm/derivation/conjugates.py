"""The checker's table of conjugates, in symbols.

For a convex ``g`` and a scale ``t >= 0``, Fenchel's inequality is ``t g(u) >= s·u - t g*(s / t)``.
The checker bounds that offset for given numbers, and each rule here writes it for unknown ones.
Which functions have a rule is the checker's to say. Any other appears as ``f*``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cvxpy as cp

from advsvm.certify.conjugates import TABLE
from advsvm.derivation import algebra as al
from advsvm.derivation import cones
from advsvm.derivation import functions as fn
from advsvm.derivation.expression import Expr, Operation, Rank, Shape
from advsvm.derivation.linearity import is_affine, weights
from advsvm.derivation.relations import relate, signed
from advsvm.spec.family import dual_exponent


class Conjugate(NamedTuple):
    """``t g*(s / t)``, which is finite where the ``limits`` hold."""

    offset: Expr
    limits: list[Expr]


class Minorant(NamedTuple):
    """``⟨weight, function⟩ >= bound`` for all ``slopes`` within the ``limits``."""

    function: Expr
    weight: Expr
    bound: Expr
    slopes: list[Expr]
    limits: list[Expr]


def computed(compute: Callable, *args: Expr, shape: Shape = ()) -> Expr:
    """An expression that is never written. It is told apart from others by its ``compute``."""
    return Operation("computed", repr(compute), compute=compute, epigraph=True)(*args, shape=shape)


def _at_most(s: Expr, t: Expr) -> Expr:
    """``|s| <= t`` in each entry."""
    scalar = al.uniform(t)
    return (
        relate(fn.norm(s, float("inf")), "<=", scalar)
        if scalar
        else relate(fn.absolute(s), "<=", t)
    )


def _absolute(function: Expr, t: Expr, s: Expr) -> Conjugate:
    return Conjugate(al.zeros(), [_at_most(s, t)])


def _norm(function: Expr, t: Expr, s: Expr) -> Conjugate:
    """Hölder's inequality."""
    return Conjugate(al.zeros(), [relate(fn.norm(s, dual_exponent(function.op.setting)), "<=", t)])


def _square(function: Expr, t: Expr, s: Expr) -> Conjugate:
    """``s² / 4t``, summed over the entries."""
    if scalar := al.uniform(t):
        written = fn.fraction(fn.sum_squares(s), al.scaled(4, scalar))
        return Conjugate(al.shown(written, computed(cp.quad_over_lin, s, al.scaled(4, scalar))), [])
    written = fn.fraction(fn.power(s, 2), al.scaled(4, t))
    each = computed(partial(cones.power_perspective, 2), s, al.scaled(4, t), shape=s.shape)
    return Conjugate(al.total(al.shown(written, each)), [])


def _huber(function: Expr, t: Expr, s: Expr) -> Conjugate:
    steepest = al.scaled(2, al.times(function.args[1], t))
    return Conjugate(_square(function, t, s).offset, [_at_most(s, steepest)])


def _power(function: Expr, t: Expr, s: Expr) -> Conjugate:
    """Young's inequality. Unless ``p`` is even, the argument is not negative."""
    p = function.op.setting
    if p == 2:
        return _square(function, t, s)
    if fn.is_even(function):
        size = fn.absolute(s)
    else:
        size = fn.maximum(s, al.zeros(s.shape)) if p > 1 else al.scaled(-1, s)
    limits = [] if p > 1 else signed(s, -1)
    q, divisor = dual_exponent(p), al.scaled(abs(p), al.uniform(t) or t)
    turn = -1 if al.factored(divisor)[0] < 0 else 1  # so that two minus signs cancel
    ratio = fn.fraction(al.scaled(turn, size), al.scaled(turn, divisor))
    written = al.entrywise(t, fn.power(ratio, q))
    each = computed(
        partial(cones.power_perspective, q), al.scaled(1 / abs(p), size), t, shape=s.shape
    )
    return Conjugate(
        al.scaled(fn.curvature(function) * (p - 1), al.total(al.shown(written, each))), limits
    )


def relative_entropy(a: Expr, b: Expr) -> Expr:
    """``a log(a / b)`` entry by entry."""
    logarithm = fn.ELEMENTARY["log"](al.divide(a, b), shape=a.shape)
    return al.shown(al.entrywise(a, logarithm), computed(cp.rel_entr, a, b, shape=a.shape))


def _exponential(function: Expr, t: Expr, s: Expr) -> Conjugate:
    return Conjugate(al.total(al.minus(relative_entropy(s, t), s)), signed(s, 1))


def _logarithm(function: Expr, t: Expr, s: Expr) -> Conjugate:
    return Conjugate(al.total(al.minus(relative_entropy(t, al.scaled(-1, s)), t)), signed(s, -1))


def _entropy(function: Expr, t: Expr, s: Expr) -> Conjugate:
    exponent = al.minus(al.divide(s, t), al.ones(s.shape))
    written = al.entrywise(t, fn.ELEMENTARY["exp"](exponent, shape=s.shape))
    each = computed(cones.exp_perspective, al.minus(s, t), t, shape=s.shape)
    return Conjugate(al.total(al.shown(written, each)), [])


_WRITTEN = {
    "abs": _absolute,
    "norm": _norm,
    "sum_squares": _square,
    "huber": _huber,
    "power": _power,
    "exp": _exponential,
    "log": _logarithm,
    "entr": _entropy,
}
FORMULAS = {kind: _WRITTEN[kind] for kind in TABLE}


def minorant(function: Expr, weight: Expr, new_slope: Callable[[Shape], Expr]) -> Minorant:
    """The weight must have the sign of the function's curvature."""
    if function.kind in ("max", "largest"):
        return _of_maximum(function, weight, new_slope)
    bend = fn.curvature(function)
    args = function.args if function.kind == "other" else function.args[:1]
    slopes, t = [new_slope(arg.shape) for arg in args], al.scaled(bend, weight)
    if function.kind in FORMULAS:
        offset, limits = FORMULAS[function.kind](function, t, slopes[0])
    else:
        offset, limits = _any_other(function, t, slopes), []
    for position, (arg, slope) in enumerate(zip(args, slopes)):
        if not is_affine(arg):  # the slope becomes the weight of the functions inside
            limits = [*limits, *signed(slope, bend * fn.monotonicity(function, position))]
    bound = al.minus(al.add(*map(al.dot, slopes, args)), offset)
    return Minorant(function, weight, bound, slopes, list(dict.fromkeys(limits)))


def _of_maximum(function: Expr, t: Expr, new_slope: Callable[[Shape], Expr]) -> Minorant:
    """A maximum is at least any average of its branches. The last gets what the others leave."""
    if function.kind == "largest":
        s = new_slope(function.args[0].shape)
        limits = [*signed(s, 1), relate(al.total(s), "==", t)]
        return Minorant(function, t, al.dot(s, function.args[0]), [s], limits)
    branches = sorted(function.args, key=lambda branch: not branch.random)
    slopes = [new_slope(function.shape) for _ in branches[1:]]
    shares = [*slopes, al.minus(t, al.add(*slopes))]
    limits = [*(relate(s, ">=") for s in slopes), relate(al.add(*slopes), "<=", t)]
    return Minorant(function, t, al.add(*map(al.dot, shares, branches)), slopes, limits)


def _any_other(function: Expr, t: Expr, slopes: list[Expr]) -> Expr:
    node = function.op.node
    assert node
    if t.shape:
        written = starred(function, slopes, t)
    else:
        written = al.times(t, starred(function, [al.divide(s, t) for s in slopes]))
    return al.shown(written, computed(partial(cones.conic_conjugate, node), t, *slopes))


def starred(function: Expr, slopes: list[Expr], weight: Expr | None = None) -> Expr:
    """``f*(slopes)``: that of ``-f`` if ``f`` is concave, and of ``weightᵀf`` if it is a vector."""
    places = ", ".join(f"#{position}" for position in range(len(slopes)))
    text, latex = (template.partition("(")[0] for template in (function.op.text, function.op.latex))
    concave = fn.curvature(function) < 0
    if weight:
        text, latex = f"#{len(slopes)}ᵀ{text}", rf"#{len(slopes)}^{{\top}} {latex}"
    if weight or concave:
        text, latex = f"({'−' * concave}{text})", f"({'-' * concave}{latex})"
    templates = f"{text}*({places})", f"{{{latex}}}^{{*}}({places})"
    needs = (Rank.SUM,) * len(slopes) + (Rank.ATOM,)
    return Operation("notation", *templates, needs=needs)(*slopes, *([weight] if weight else []))


def linearised(
    terms: dict[Expr, Expr], keeps: Callable[[Expr], bool], new_slope: Callable[[Shape], Expr]
) -> tuple[dict[Expr, Expr], list[Minorant]]:
    """Replace each function that is not kept by its minorant, from the outside in."""
    terms, used = dict(terms), []
    while function := next((f for f in terms if f.random and not f.symbol and not keeps(f)), None):
        used.append(minorant(function, terms.pop(function), new_slope))
        for base, weight in weights(used[-1].bound).items():
            terms[base] = al.add(terms[base], weight) if base in terms else weight
    return terms, used
