"""An adversary that is described entry by entry: an interval for each, and budgets on sums."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from advsvm.spec.interval import Array

Scope = Literal["surely", "row", "pooled"]
"""A bound holds for every move, for the mean on each row, or for the mean over all rows."""


class Weights(NamedTuple):
    """Entry ``j`` of a move costs ``square δ_j² + absolute |δ_j| + huber H(δ_j)``.

    ``H`` is Huber's function. Each array is ``(n, d)``, or ``(1, d)`` if all rows share it.
    """

    square: Array
    absolute: Array
    huber: Array


@dataclass(frozen=True, eq=False)
class Budget:
    """A bound on the ``sum`` of the entries' costs, on ``each``, or on the ``root`` of their sum.

    A root is of squares alone. ``bound`` is ``(n, 1)``, or ``(n, d)`` for each, or has one line.
    ``entries`` says where each column of it was written, among the entries of the slacks that were
    read as budgets, laid end to end. It is -1 for a column that has no bound.
    """

    form: Literal["sum", "each", "root"]
    scope: Scope
    weights: Weights
    bound: Array
    entries: Array = field(default_factory=lambda: np.zeros(1, int))

    @property
    def priced(self) -> Array:
        """Which entries cost anything."""
        square, absolute, huber = self.weights
        return (square > 0) | (absolute > 0) | (huber > 0)

    def take(self, rows: Array | slice) -> "Budget":
        weights = Weights(*(_take(part, rows) for part in self.weights))
        return replace(self, weights=weights, bound=_take(self.bound, rows))


@dataclass(frozen=True, eq=False)
class Limits:
    """``low <= δ <= high`` surely, ``E δ_j = 0`` on the ``unbiased`` columns, and the ``budgets``.

    ``threshold`` is where Huber's function turns from ``δ²`` into a line. The arrays are ``(n, d)``
    or, if all rows share them, ``(1, d)``.
    """

    low: Array
    high: Array
    unbiased: Array
    threshold: Array
    budgets: tuple[Budget, ...] = ()

    @property
    def pooled(self) -> Budget | None:
        """The budget that the rows share. There is one at most."""
        return next((budget for budget in self.budgets if budget.scope == "pooled"), None)

    def take(self, rows: Array | slice) -> "Limits":
        low, high, threshold = (_take(a, rows) for a in (self.low, self.high, self.threshold))
        budgets = tuple(budget.take(rows) for budget in self.budgets)
        return Limits(low, high, self.unbiased, threshold, budgets)

    def costs(self, budget: Budget, moves: Array) -> Array:
        """What ``moves`` ``(n, m, d)`` take of a budget: ``(n, m, 1)``, or for each entry."""
        sizes, (square, absolute, huber) = np.abs(moves), budget.weights
        costs = square[:, None] * sizes**2
        if absolute.any():
            costs += absolute[:, None] * sizes
        if huber.any():
            inner = np.minimum(sizes, self.threshold[:, None])
            costs += huber[:, None] * inner * (2 * sizes - inner)
        if budget.form == "each":
            return costs
        total = costs.sum(axis=2, keepdims=True)
        return np.sqrt(total) if budget.form == "root" else total

    def nearest(self) -> Array:
        """The move in each interval that is nearest to zero."""
        return np.clip(0.0, self.low, self.high)


def _take(array: Array, rows: Array | slice) -> Array:
    return array if len(array) == 1 else array[rows]
