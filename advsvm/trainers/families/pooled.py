"""The price of a budget that all rows share, which is minimised out of the objective.

The objective is jointly convex in the model and the price. For each model, the best price is the
one at which the rows spend the budget. Eliminating it takes one rank from the Hessian.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")

MAX_TRIALS = 40

LEAST_PRICE = 1e-14
"""The price of the whole budget, in units of the loss, when the rows cannot spend it."""

MAX_JUMP = 5.0
"""Of the price's logarithm, in one trial."""

SPENT_LIMITS = (1e-9, 1e9)
"""The share of the budget that is spent is clipped to these, so that it has a logarithm."""

FLATTENING = 10
"""Where the spending does not respond to the price, the next jump is so many times as long."""

KEPT_CURVATURE = 1e-3
"""The rank that is taken away comes from a secant, so this share of it stays, to be safe."""


class Trial(NamedTuple):
    """The logarithms of a price and of the share that is spent at it, and the model's gradient."""

    price: float
    spent: float
    gradient: np.ndarray


class Bracket:
    """Safeguards a search for the price by bisection. The spending falls as the price rises."""

    def __init__(self) -> None:
        self.low, self.high = -np.inf, np.inf
        self._miss, self._crawls = np.inf, False

    def narrow(self, price: float, miss: float) -> None:
        """At this price the rows spend too much, if ``miss`` is positive, or else too little."""
        self.low, self.high = (price, self.high) if miss > 0 else (self.low, price)
        self._miss, self._crawls = miss, abs(miss) > abs(self._miss) / 2

    def safeguarded(self, guess: float) -> float:
        """The guess, or the middle if that is outside or the last one did not halve the miss."""
        is_closed = np.isfinite(self.high - self.low)
        if is_closed and (self._crawls or not self.low < guess < self.high):
            return (self.low + self.high) / 2
        return guess


class PooledPrice:
    """Remembers the last price, and how the spending responded to it."""

    def __init__(self, price: float) -> None:
        self.price, self.elasticity = price, -1.0
        self.coupling: np.ndarray | None = None
        """The Hessian in the model loses the outer product of this with itself."""

    def settle(
        self, at: Callable[[float], tuple[Result, float, np.ndarray]], accuracy: float
    ) -> Result:
        """``at(price)`` gives a result, the share that is spent, and the gradient in the model.

        This is the secant method on the logarithms, inside a bracket once there is one.
        """
        bracket, price, last = Bracket(), np.log(self.price), None
        floor = np.log(LEAST_PRICE)
        for _ in range(MAX_TRIALS):
            self.price = float(np.exp(price))
            result, spent, gradient = at(self.price)
            trial = Trial(price, np.log(np.clip(spent, *SPENT_LIMITS)), gradient)
            if last is not None:
                self._learn(last, trial)
            if price <= floor and trial.spent < 0:
                self.coupling = None
                break
            bracket.narrow(price, trial.spent)
            is_narrow = bracket.high - bracket.low <= np.spacing(abs(price) + 1)
            if not abs(trial.spent) > accuracy or is_narrow:
                break
            jump = np.clip(-trial.spent / self.elasticity, -MAX_JUMP, MAX_JUMP)
            price, last = bracket.safeguarded(max(price + jump, floor)), trial
        return result

    def _learn(self, first: Trial, second: Trial) -> None:
        if first.price == second.price:
            return
        elasticity = (second.spent - first.spent) / (second.price - first.price)
        if not elasticity < 0:
            self.elasticity /= FLATTENING
            return
        rise = np.exp(second.price) - np.exp(first.price)
        curvature = (np.exp(first.spent) - np.exp(second.spent)) / rise
        self.elasticity = elasticity
        mixed = (second.gradient - first.gradient) / rise
        self.coupling = mixed * np.sqrt((1 - KEPT_CURVATURE) / curvature)
