"""`Limits` as the arrays that compiled code takes."""

import numpy as np

from advsvm.spec.interval import Array
from advsvm.spec.limits import Budget, Limits
from advsvm.trainers.families.row_dual import ABSOLUTE, EACH, HUBER, ROOT, SQUARE, SURELY, Terms

FREE_MEAN_STIFFNESS, OWN_BUDGET_STIFFNESS, HUBER_STIFFNESS = 1000, 30, 1000
"""Factors on the proximal term of an entry that may shift across its whole interval at no cost, of
one with a variance of its own, and of a push under Huber's cost. They took the fewest steps on the
benchmark's data."""


def movable_columns(limits: Limits) -> Array:
    """There is at least one, so that no array is empty."""
    moves = np.any(limits.low != 0, axis=0) | np.any(limits.high != 0, axis=0)
    return np.flatnonzero(moves) if moves.any() else np.zeros(1, np.intp)


def budget_numbers(limits: Limits) -> list[int]:
    """Each budget's place among those on sums, or `EACH` or `SURELY`."""
    numbers: list[int] = []
    for budget in limits.budgets:
        on_sum = sum(number >= 0 for number in numbers)
        numbers.append(
            EACH if budget.form == "each" else SURELY if budget.scope == "surely" else on_sum
        )
    return numbers


def terms_of(limits: Limits, columns: Array) -> Terms:
    """The limits on these columns, with every budget scaled to one."""
    d, numbers = len(columns), budget_numbers(limits)
    low, high = _on(limits.low, columns), _on(limits.high, columns)
    weights, functions, budgets = [], [], []
    for number, budget in zip(numbers, limits.budgets):
        for function, scaled in _scaled_weights(budget, columns):
            weights.append(scaled)
            functions.append(function)
            budgets.append(number)

    has_own_price = np.zeros(d, bool)
    for scaled, number in zip(weights, budgets):
        has_own_price |= (number == EACH) & np.any(scaled, axis=0)
    row_sums = [b.scope == "row" for b, number in zip(limits.budgets, numbers) if number >= 0]
    unknown = np.concatenate([limits.unbiased[columns], has_own_price, np.array(row_sums, bool)])
    unlimited = ((high == 0) & (low == 0) | (high == np.inf) & (low == -np.inf)).all()
    return Terms(
        low,
        high,
        _on(limits.threshold, columns),
        *_sizes(high - low, limits.unbiased[columns], weights, functions, budgets),
        np.stack(np.broadcast_arrays(*weights), axis=1) if weights else np.zeros((1, 0, d)),
        np.array(functions, np.intp),
        np.array(budgets, np.intp),
        unknown,
        (functions, budgets) == ([SQUARE], [EACH]) and bool(unknown[:d].all() and unlimited),
    )


def may_escape(terms: Terms) -> bool:
    """Whether some entry has no end to its interval, and a cost that grows only linearly."""
    held = np.isfinite(terms.high - terms.low)
    for t, (function, budget) in enumerate(zip(terms.function, terms.budget)):
        if function == SQUARE or budget == SURELY:
            held = held | (terms.weights[:, t] > 0)
    return not held.all()


def _on(array: Array, columns: Array) -> Array:
    whole = len(columns) == array.shape[1]
    return np.require(array if whole else array[:, columns], float, ["C", "W"])


def _scaled_weights(budget: Budget, columns: Array) -> list[tuple[int, Array]]:
    if budget.form == "root":
        return [(ROOT, _on(budget.weights.square, columns) / budget.bound**2)]
    bound = _on(budget.bound, columns) if budget.form == "each" else budget.bound
    parts = zip((SQUARE, ABSOLUTE, HUBER), budget.weights)
    return [(function, _on(part, columns) / bound) for function, part in parts if part.any()]


def _sizes(
    width: Array, unbiased: Array, weights: list[Array], functions: list[int], budgets: list[int]
) -> tuple[Array, Array]:
    """`Terms.softness` and `Terms.variance`.

    A move that uses up its support or its budget has a proximal term of about one, whatever the
    units. Its entries share that, unless each has a budget of its own.
    """
    d = width.shape[1]
    with np.errstate(divide="ignore"):
        inverse_squares = 1 / width**2
    on_move = np.where(unbiased, 1, FREE_MEAN_STIFFNESS) * inverse_squares / d
    on_push = np.zeros((1, d))
    for scaled, function, budget in zip(weights, functions, budgets):
        squares = scaled**2 if function == ABSOLUTE else scaled
        inverse_squares = np.maximum(inverse_squares, squares * (1 if budget == EACH else d))
        if budget == EACH:
            squares = squares * (OWN_BUDGET_STIFFNESS if function == SQUARE else 1) / d
        if function == SQUARE or budget == SURELY:
            on_move = np.maximum(on_move, squares)
        else:
            on_push = np.maximum(on_push, squares * (HUBER_STIFFNESS if function == HUBER else 1))
    on_move = np.where(width == 0, 1.0, np.where(on_move == 0, on_push, on_move))
    return np.stack(np.broadcast_arrays(on_move, on_push), axis=1), (1 / inverse_squares).sum(
        axis=1
    )
