"""What the rules for simple constraints on ``δ`` share: their units, and their dual points."""

import numpy as np

from advsvm.certify.candidate import DualPoint
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.scaling import Scaling
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term


def budget_term(terms: list[Term]) -> Term:
    """The one term of a family that is not its mean."""
    return next(term for term in terms if term.role != "mean")


def term_scaling(problem: Problem, step: Array) -> Scaling:
    return Scaling(problem.X, np.broadcast_to(step, problem.X.shape), stated_means(problem))


def term_dual(
    centre: Array,
    terms: list[Term],
    beta: Array,
    prices: list[tuple[Array, Array | None]],
    by_group: bool = False,
) -> DualPoint:
    """The dual point with the Lagrangian ``loss - beta·δ + Σ price (bound - f(δ))``.

    ``prices`` holds a pair for each term that is not a mean: its price ``(n, size)`` or, if it
    holds surely, ``(n, L)``; and for each
    piece a slope ``(n, L, d)`` of ``price * f``, or None if its square is to be completed.
    """
    dual, remaining = DualPoint(centre, by_group=by_group), iter(prices)
    for term in terms:
        price, slopes = (beta, None) if term.role == "mean" else next(remaining)
        beta = 0 * beta if term.role == "mean" else beta  # a mean stated twice is paid for once
        price = price / term.factor[:, None]
        dual.multipliers[term.constraint] = (
            price[:, None] if term.constraint.moments else price[..., None]
        )
        if slopes is not None:
            dual.slopes[term.node] = slopes / -term.stretch[:, None, None]
    return dual


def steepest_direction(slopes: Array, p: float) -> Array:
    """For each slope, the direction of unit ``p``-norm along which it rises most."""
    largest = np.abs(slopes).max(axis=1, keepdims=True)
    sizes = np.where(largest > 0, np.abs(slopes) / np.where(largest > 0, largest, 1), 1)
    exponent = np.inf if p == 1 else 1 / (p - 1)
    direction = np.where(slopes < 0, -1, 1) * sizes**exponent
    return direction / np.linalg.norm(direction, p, axis=1, keepdims=True)
