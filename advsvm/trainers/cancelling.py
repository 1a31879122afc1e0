"""Objectives whose lower bound comes from masses alone, since moves can cancel their slope.

The checker then finds the moves itself, and divides the bound by the share of the budget that they
take (``certify/families/lower.py``). The forecasts here imitate that. None of them is a proof.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.certify.families.candidate import Reply
from advsvm.trainers import repairs
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Detail, Point

NEGLIGIBLE_GRADIENT = 1e-9
"""On features of size one, tilting the masses can cancel so much without any help from moves."""


class Cancelling(Objective[Detail]):
    """A subclass defines `accepts`, `reply`, `moves`, `add_hessian`, `budget` and `guide`."""

    def budget(self, point: Point[Detail], error: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of its budget the adversary needs to cancel ``error`` too, and what remains."""
        return 1.0, error

    def guide(self, point: Point[Detail]) -> np.ndarray | None:
        """How the adversary moves the rows, as the checker's `Reply` describes it."""
        return None

    def forecast(self, point: Point[Detail]) -> float:
        imbalance = point.gradient[:, -1:]
        error = (point.gradient - imbalance * self.space.mean)[:, :-1]
        dual = point.dual - 0.5 * np.abs(imbalance).sum()
        if self._is_negligible(error):
            return float(dual)
        share, rest = self.budget(point, error)
        if self._is_negligible(rest):
            return float(dual / max(share, 1.0))
        if self.ridge.alpha:  # which absorbs a slope for the price of its square
            charge = self.space.inner(rest, rest).sum() / (2 * self.ridge.alpha)
            return float((dual - charge) / max(share, 1.0))
        # Tilting the masses cancels the rest, and leaves an error as large for the moves.
        size = self._size(self.moves(point))
        return float(dual / (max(share, 1.0) + self._size(rest) / size)) if size else 0.0

    def may_prove(self, point: Point[Detail], target: float, ceiling: float) -> bool:
        """Decided by ever closer and more costly guesses at the bound."""
        if not (point.dual >= target and (hoped := self.forecast(point)) >= target):
            return False
        # With axes a check costs only a few passes. But a guess above the ceiling is wrong.
        if self.space.has_axes and hoped <= ceiling:
            return True
        return self._closer_forecast(point) >= target

    def _closer_forecast(self, point: Point[Detail]) -> float:
        """A guess that counts what balancing the classes does to the gradient, in one pass."""
        repair = repairs.balanced(point.sums["flows"], self.frame)
        sums = self.rows.reduce(repairs.repaired_sums, point.query, repair)
        change = 0.0 if self.log else sums["flows"].sum() - point.sums["flows"].sum()
        repaired = replace(point, sums=sums, dual=point.dual + change)
        repaired.gradient = self.whole_gradient(repaired)
        return self.forecast(repaired)

    def replies(self, point: Point[Detail]) -> Iterator[Reply]:
        repair, directions = repairs.balanced(point.sums["flows"], self.frame), self.frozen
        width = point.V.shape[1]
        if directions is None or self.ridge.alpha:
            yield self._proposal(point, repair)
        if directions is None and self._is_negligible(point.gradient[:, :-1]):
            directions = np.arange(width - 1)
        if directions is not None and self.may_tilt(point, directions):
            # The moves go on cancelling what they did, less a part that earns a share of tol.
            others = point.gradient - point.sums["gradient"]
            gain = self.space.dot(self._padded(self.moves(point)), point.V)
            spare = SPARE_BUDGET_SHARE * self.tol
            others[:, :-1] -= self.moves(point) * (spare / max(gain, spare))
            repair = repairs.tilted(self.rows, point.query, repair, directions, others, self.tol)
            yield self._proposal(point, repair)

    def _proposal(self, point: Point[Detail], repair: repairs.Repair) -> Reply:
        masses: Callable = partial(repairs.masses, point.query, repair)
        return Reply(masses, self.guide(point))

    def _size(self, weights: np.ndarray) -> float:
        return self.space.size(self._padded(weights))

    @staticmethod
    def _padded(weights: np.ndarray) -> np.ndarray:
        """As a model, with zero intercepts."""
        padded = np.zeros((len(weights), weights.shape[1] + 1))
        padded[:, :-1] = weights
        return padded

    def _is_negligible(self, gradient: np.ndarray) -> bool:
        return self._size(gradient) <= min(NEGLIGIBLE_GRADIENT, self.tol)
