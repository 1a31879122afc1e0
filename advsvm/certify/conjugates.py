"""The table of conjugates: affine bounds on convex functions, for any proposed slope.

For a convex ``g`` and a scale ``t >= 0``, Fenchel's inequality says that

    t g(u) >= s·u - c        for all u, where c = t g*(s / t).

Each rule takes ``t`` and a proposed ``s``, moves ``s`` to where the conjugate ``g*`` is finite, and
returns it with a bound on ``c``. A concave function is served by the rule for its negative.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from advsvm.certify.budget import FORGIVEN_SLOPE, cancels
from advsvm.certify.dual_cones import inside_dual
from advsvm.spec.epigraphs import conic_arguments, conic_epigraph
from advsvm.spec.evaluation import LIBRARY_ERROR, norm_interval
from advsvm.spec.family import dual_exponent
from advsvm.spec.interval import EPS, Array, Interval, where
from advsvm.spec.nodes import Node
from advsvm.spec.trees import curvature


class Minorant(NamedTuple):
    """The function ``slope·u - offset``. ``offset`` has one entry for each entry of ``g``."""

    slope: Interval
    offset: Array


def minorant(node: Node, scale: Interval, slope: Array) -> Minorant:
    """A minorant of ``t g`` for every ``t`` within ``scale``, which must not be negative."""
    if node.op == "max":
        return _maximum(node, scale, slope)
    rule, least = TABLE[node.op], np.maximum(scale.low, 0)
    slope, offset = rule(node, least, slope)
    if not (node.even or node.op == "exp"):
        # The others are not negative, so the least scale is the worst. Here either end may be,
        # since c is convex in t, and the slope that suits the least scale suits the largest.
        offset = np.maximum(offset, rule(node, np.where(least > 0, scale.high, 0), slope)[1])
        offset = np.where((least == 0) & (scale.high > 0), np.inf, offset)
    return Minorant(Interval(slope), offset)


def _absolute(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """``t |u| >= s u`` if ``|s| <= t``."""
    return np.clip(s, -t, t), np.zeros_like(t)


def _norm(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """Hölder's inequality: ``t ‖u‖_p >= s·u`` if ``‖s‖_q <= t``."""
    length = norm_interval(Interval(s), dual_exponent(node.data)).high[..., None]
    shrink = np.where(length <= t, 1.0, t / length * (1 - 4 * EPS))
    return s * shrink, np.zeros_like(t)


def _sum_of_squares(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """``t ‖u‖² >= s·u - ‖s‖² / 4t``."""
    s = s if (t > 0).all() else np.where(t > 0, s, 0)
    ratio = s / np.where(t > 0, 4 * t, 1)
    return s, Interval.rounded(np.vecdot(s, ratio), s.shape[-1] + 1).high[..., None]


def _huber(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """As for a square, but the slope is at most ``2Mt``."""
    steepest = (Interval(t) * (2 * node.data)).low
    return _square(t, np.clip(s, -steepest, steepest))


def _square(t: Array, s: Array) -> tuple[Array, Array]:
    """``t u² >= s u - s² / 4t``."""
    s = np.where(t > 0, s, 0)
    return s, Interval.rounded(s * (s / np.where(t > 0, 4 * t, 1)), 2).high


def _power(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """Young's inequality. The tangent with slope ``s`` touches where ``|u|^(p-1) = |s / pt|``.

    Unless ``p`` is even, ``u`` is not negative, so that a negative slope needs no offset. For
    ``p < 0`` the function falls, and so does the negative of one with ``0 < p < 1``.
    """
    p = node.data
    if p == 2:
        return _square(t, s)
    rises = p > 1
    s = np.where(rises & (t > 0), s, 0 if node.even else np.minimum(s, 0))
    base = np.abs(s if node.even or not rises else np.maximum(s, 0)) / (abs(p) * t)
    q = dual_exponent(p)
    # The rounding of the base and of the exponent is magnified by the exponent.
    operations = LIBRARY_ERROR + abs(q) * (2 + 2 * np.abs(np.log(np.where(base > 0, base, 1))))
    offset = Interval.rounded(curvature(node) * (p - 1) * t * base**q, operations).high
    return s, np.where(t > 0, offset, 0)


def _exponential(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """``t exp(u) >= s u - s (log(s / t) - 1)`` if ``s >= 0``."""
    s = np.where(t > 0, np.maximum(s, 0), 0)
    return s, np.where(s > 0, ((_log(s / t) - 1) * s).high, 0)


def _logarithm(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """``-t log(u) >= s u + t (1 + log(-s / t))`` if ``s < 0``."""
    s = np.minimum(s, 0)
    return s, np.where(t > 0, (-(_log(np.abs(s) / t) + 1) * t).high, 0)


def _entropy(node: Node, t: Array, s: Array) -> tuple[Array, Array]:
    """``t u log(u) >= s u - t exp(s / t - 1)``."""
    s = np.where(t > 0, s, np.minimum(s, 0))
    exponent = (Interval(s) / t - 1).high
    return s, np.where(t > 0, Interval.rounded(t * np.exp(exponent), LIBRARY_ERROR + 1).high, 0)


def _log(ratio: Array) -> Interval:
    """The logarithm of a quotient, which was rounded once."""
    return Interval.rounded(np.log(ratio), LIBRARY_ERROR, EPS)


def _maximum(node: Node, t: Interval, s: Array) -> Minorant:
    """A maximum is at least any average of its branches. The slopes say in what proportions."""
    parts = np.maximum(s, 0).reshape(*s.shape[:2], node.size, -1)
    parts = np.where(parts.any(axis=-1, keepdims=True), parts, 1.0)
    shares = Interval(parts) / Interval(parts).sum(axis=-1, keepdims=True)
    slope = where(parts > 0, t[..., None] * shares, 0.0)
    return Minorant(slope.reshape(*slope.shape[:2], -1), np.zeros(t.shape))


TABLE: dict[str, Callable[[Node, Array, Array], tuple[Array, Array]]] = {
    "abs": _absolute,
    "norm": _norm,
    "sum_squares": _sum_of_squares,
    "huber": _huber,
    "power": _power,
    "exp": _exponential,
    "log": _logarithm,
    "entr": _entropy,
}


def in_table(node: Node) -> bool:
    return node.op == "max" or node.op in TABLE


def conic_minorant(node: Node, scale: Interval, y: Array) -> tuple[list[Interval], Array]:
    """For any other function: the slope for each of its `conic_arguments`, and the offset.

    The epigraph is the set where ``G (value, u, aux) + h`` lies in some cones, so for ``y`` in
    their duals ``yᵀG (value, u, aux) + y·h >= 0``. That is the bound that we want, if the value has
    the coefficient ``t`` and the auxiliaries have none. Nothing limits those, so both must hold
    to rounding.
    """
    cones, lead = conic_epigraph(node), np.broadcast_shapes(y.shape[:2], scale.shape[:2])
    y = inside_dual(cones, np.broadcast_to(y, (*lead, len(cones.h))).reshape(-1, len(cones.h)))
    coefficients = (Interval(y) @ cones.G).reshape(*lead, -1)
    terms = (np.abs(y) @ abs(cones.G)).reshape(*lead, -1)
    sizes = [node.size if node.elementwise else arg.size for arg in conic_arguments(node)]
    ends = np.cumsum([node.size, *sizes])
    value = coefficients[..., : node.size] - curvature(node) * scale
    auxiliary = coefficients[..., ends[-1] :]
    balanced = cancels(value, terms[..., : node.size]).all(axis=-1)
    balanced &= cancels(auxiliary, terms[..., ends[-1] :]).all(axis=-1)
    # Huge multipliers that cancel each other must not hide a real term in their rounding.
    largest = np.concatenate([value.magnitude, auxiliary.magnitude], axis=-1).max(axis=-1)
    balanced &= largest <= FORGIVEN_SLOPE * scale.magnitude.max(axis=-1)
    slopes = [-coefficients[..., start:end] for start, end in zip(ends, ends[1:])]
    offset = Interval(y).dot(cones.h).high.reshape(lead)
    return slopes, np.where(balanced, offset, np.inf)[..., None]
