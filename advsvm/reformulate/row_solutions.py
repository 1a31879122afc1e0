"""From a solution of each row's worst case under `Limits` to a candidate for the spec as written.

A numerical solution meets its constraints only nearly. Every cost is convex and zero at ``δ = 0``,
which every interval holds, so shortening moves mends one constraint and breaks none before it.
"""

from collections.abc import Sequence

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.reformulate.families import Spec
from advsvm.reformulate.forms import positive
from advsvm.reformulate.prices import dual_point, multiplier_of
from advsvm.reformulate.supports import INSET, drawn_in
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint


def candidate_of(
    problem: Problem, spec: Spec, masses: Array, moves: Array, beta: Array, prices: Sequence[Array]
) -> Candidate:
    """For the Lagrangian ``loss - beta·δ + Σ price (bound - cost(δ))``, with no pooled budget.

    Parameters
    ----------
    masses, moves
        ``(n, m)`` and ``(n, m, d)``. The first ``L`` moves are the best for the pieces, even for
        those without mass. Any further ``L`` stand for mass that escapes along the pieces.
    beta
        ``(n, d)``, and zero where the mean is free.
    prices
        For each of the limits' budgets, ``(n, 1)``, or ``(n, d)`` if it is on each entry. One that
        holds surely has a price for each piece, ``(n, L)``.
    """
    limits, count = spec.family.limits, problem.loss.count
    assert limits
    masses = masses / masses.sum(axis=1, keepdims=True)
    met = _meeting(limits, problem.X, masses, moves)
    pieces = np.broadcast_to(np.arange(masses.shape[1]) % count, masses.shape)
    escapes = np.any(met[:, count:].any(axis=2) & (masses[:, count:] > 0), axis=1)
    atoms = Atoms(problem.X[:, None] + met, masses, pieces, escapes)
    slopes, multipliers = problem.loss.slopes().mid, _multipliers(spec, limits, prices)
    beta = _on_edges(spec.roles.box, slopes, beta)
    dual = dual_point(spec, problem.X, slopes, multipliers, beta[:, None], moves[:, :count])
    return Candidate(atoms, dual)


def _on_edges(box: Limits, slopes: Array, beta: Array) -> Array:
    """A mean on an edge holds its entry still. The proof is a ``beta`` that no slope can beat."""
    beta = np.where(box.unbiased & (box.low == 0), slopes.max(axis=1), beta)
    return np.where(box.unbiased & (box.high == 0), slopes.min(axis=1), beta)


def _meeting(limits: Limits, X: Array, masses: Array, moves: Array) -> Array:
    """The moves, shortened to meet the support, then the mean, and then the budgets."""
    moves = drawn_in(limits, X, moves)
    for ball in (budget for budget in limits.budgets if budget.scope == "surely"):
        rounding = limits.costs(ball, INSET * (np.abs(X[:, None]) + np.abs(moves)))
        room = np.maximum(ball.bound[:, None] - rounding, 0)
        moves = moves * _share(room, limits.costs(ball, moves))
    masses = masses[:, None]
    if limits.unbiased.any():
        up, down = np.maximum(moves, 0), np.maximum(-moves, 0)
        rise, fall = masses @ up, masses @ down
        up *= np.where(limits.unbiased, _share(fall, rise), 1)
        down *= np.where(limits.unbiased, _share(rise, fall), 1)
        moves = up - down
    for budget in (budget for budget in limits.budgets if budget.scope == "row"):
        shares = _share(budget.bound[:, None], masses @ limits.costs(budget, moves))
        moves = moves * np.where(budget.priced[:, None], shares, 1)
    return moves


def _share(allowed: Array, taken: Array) -> Array:
    return np.where(taken > allowed, allowed / positive(taken), 1.0)


def _multipliers(spec: Spec, limits: Limits, prices: Sequence[Array]) -> dict[Constraint, Array]:
    multipliers, first = {}, 0
    for slack in spec.roles.others:
        c, n = slack.constraint, len(prices[0])
        products = np.zeros((n, 1, c.slack.size))  # of each entry's price and its bound
        for budget, price in zip(limits.budgets, prices, strict=True):
            own = (first <= budget.entries) & (budget.entries < first + c.slack.size)
            if own.any() and budget.scope == "surely":
                products = (price * budget.bound)[..., None]
            elif own.any():
                products[:, 0, budget.entries[own] - first] = (price * budget.bound)[:, own]
        multipliers[c] = multiplier_of(slack, products, np.ones(1))
        first += c.slack.size
    return multipliers
