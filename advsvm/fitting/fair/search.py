"""A local search for the best two-class model whose predictions have a small gap.

The rate of positive predictions is a step function of the model. Each round replaces the step by
a sigmoid, corrected so that it gives the real rates where the round starts, and runs L-BFGS on the
augmented Lagrangian of the differences between groups. The sigmoid sharpens from round to round.
The smoothing only proposes: every model met is judged on its real rates and its exact objective.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize, minimize_scalar

from advsvm.fitting.fair.objective import BinaryObjective
from advsvm.fitting.fair.rates import Rates
from advsvm.fitting.sample import column_moments
from advsvm.spec.arrays import Matrix, dense

_WIDTHS = (0.4, 0.2, 0.1, 0.1, 0.05, 0.05, 0.03, 0.02, 0.02, 0.01)
"""Of the sigmoid in each round, in mean absolute scores. These and the next were found by trial."""

_STIFFNESS = 20.0  # the augmented Lagrangian's penalty on a difference of rates
_STEPS = 15  # of L-BFGS in a round; the correction of the rates is stale after more
_BLUR = 0.05  # in margins: the hinge's corner is rounded off by this much, for L-BFGS
_EXTRA_ROUNDS, _TIGHTENING = 10, 0.85  # each aims further inside the bound, until one ends within
_FEW_ROWS = 5000  # up to here the rates are rough enough to be worth further descents
_THRESHOLDS = 4  # about so many new intercepts are tried on each side, at a pass each
_MOST_WHITENED = 1000  # columns; for more, factoring their covariance costs more than it saves
_BLOCK_ROWS = 4096  # so that sparse rows are never dense all at once
_RIDGE, _LEAST_RIDGE = 1e-6, 1e-12  # of a column's variance and of the largest, so Cholesky works


class FairSearch:
    """Minimise ``objective + strength * gap`` subject to ``gap <= max_gap``.

    One of the two is idle: ``max_gap`` is infinite, or ``strength`` is zero. After ``run``, the
    best model is ``(w, intercept)``, and ``value`` is the minimised sum.
    """

    def __init__(
        self,
        X: Matrix,
        objective: BinaryObjective,
        rates: Rates,
        max_gap: float,
        strength: float,
        fit_intercept: bool,
    ) -> None:
        self.X, self.objective, self.rates = X, objective, rates
        self.max_gap, self.strength, self.fit_intercept = max_gap, strength, fit_intercept
        self.mean, self.variance = column_moments(X, objective.weights)
        if not fit_intercept:
            self.mean, self.variance = np.zeros_like(self.mean), self.variance + self.mean**2
        self.value, self.w, self.intercept = math.inf, np.zeros(X.shape[1]), 0.0
        self.offer(self.w, self._best_constant())  # no gap, so there always is an answer

    def offer(self, w: np.ndarray, intercept: float, scores: np.ndarray | None = None) -> bool:
        """Keep this model if it is the best so far. Return whether it meets the bound."""
        scores = self.X @ w + intercept if scores is None else scores
        gap = self.rates.gap(scores > 0)
        if gap <= self.max_gap:
            value = self.objective(w, scores)[0] + self.strength * gap
            if value < self.value:
                self.value, self.w, self.intercept = value, w, float(intercept)
        return gap <= self.max_gap

    def run(self, w: np.ndarray, intercept: float, report: Callable[[int, float], object]) -> int:
        """Search from a model with ``w != 0``, and return the number of rounds.

        ``report`` gets the number of each round, and the best value so far.
        """
        basis = self._basis(w, self.X @ w + intercept)

        def rounds() -> Iterator[None]:
            yield from self._descend(w, intercept, basis, _WIDTHS, _STIFFNESS)
            if self.X.shape[0] <= _FEW_ROWS:
                yield from self._descend(w, intercept, basis, _WIDTHS[2:], _STIFFNESS / 4)
                if self.w.any():
                    yield from self._descend(self.w, self.intercept, basis, _WIDTHS[4:], _STIFFNESS)

        count = 0
        for count, _ in enumerate(rounds(), 1):
            report(count, self.value)
        return count

    def _descend(
        self,
        w: np.ndarray,
        intercept: float,
        basis: Matrix,
        widths: tuple[float, ...],
        stiffness: float,
    ) -> Iterator[None]:
        """Run one round for each width, and more until a round ends within the bound."""
        strata, groups = self.rates.totals.shape
        prices = np.zeros((strata, groups, groups))
        target = 0.0 if self.max_gap == math.inf else self.max_gap
        for count, width in enumerate(widths + widths[-2:-1] * _EXTRA_ROUNDS, 1):
            w, intercept, prices = self._round(
                w, intercept, prices, basis, width, target, stiffness
            )
            within = self.offer(w, intercept)
            if self.fit_intercept:
                self._move_threshold(w, intercept)
            self._rescale()
            yield
            if count >= len(widths):
                if within:
                    return
                target, stiffness = _TIGHTENING * target, 2 * stiffness

    def _round(
        self,
        w: np.ndarray,
        intercept: float,
        prices: np.ndarray,
        basis: Matrix,
        width: float,
        target: float,
        stiffness: float,
    ) -> tuple[np.ndarray, float, np.ndarray]:
        X, rates, weights = self.X, self.rates, self.objective.weights

        def soften(scores: np.ndarray) -> tuple[np.ndarray, float]:
            # Measured against the scores' own size, so that shrinking them hides no gap.
            size = max(float(weights @ np.abs(scores)), 1e-100)
            return (1 + np.tanh(scores / (2 * width * size))) / 2, size

        def model(step: np.ndarray) -> tuple[np.ndarray, float]:
            change = basis @ step[1:]
            return w + change, intercept + self.fit_intercept * step[0] - self.mean @ change

        def charge(soft: np.ndarray) -> tuple[float, np.ndarray]:
            estimate = rates.of(soft) + correction
            excess = estimate[:, :, None] - estimate[:, None, :] - target
            new = _capped(prices + stiffness * excess, self.strength or math.inf)
            return np.sum(new * excess - (new - prices) ** 2 / (2 * stiffness)), new

        def lagrangian(step: np.ndarray) -> tuple[float, np.ndarray]:
            w, intercept = model(step)
            scores = X @ w + intercept
            self.offer(w, intercept, scores)
            value, pull, slopes = self.objective(w, scores, _BLUR)
            soft, size = soften(scores)
            cost, new = charge(soft)
            push = rates.slopes(new.sum(axis=2) - new.sum(axis=1)) * soft * (1 - soft)
            slopes += (push - push @ scores / size * weights * np.sign(scores)) / (width * size)
            gradient = (pull + slopes @ X - slopes.sum() * self.mean) @ basis
            return value + cost, np.append(self.fit_intercept * slopes.sum(), gradient)

        scores = X @ w + intercept
        correction = rates.of(scores > 0) - rates.of(soften(scores)[0])
        start, options = np.zeros(len(w) + 1), {"maxiter": _STEPS}
        step = minimize(lagrangian, start, jac=True, method="L-BFGS-B", options=options).x
        end, offset = model(step)
        return end, offset, charge(soften(X @ end + offset)[0])[1]

    def _move_threshold(self, w: np.ndarray, intercept: float) -> None:
        """Try the intercepts nearest to this one, on either side, that give a smaller gap."""
        scores = self.X @ w + intercept
        shifts, gaps = self.rates.by_threshold(scores)
        for side in (np.flatnonzero(shifts > 0)[::-1], np.flatnonzero(shifts <= 0)):
            side = side[gaps[side] <= self.max_gap]
            records = side[np.diff(np.minimum.accumulate(gaps[side]), prepend=2) < 0]
            for shift in shifts[records[:: 1 + len(records) // _THRESHOLDS]]:
                self.offer(w, intercept - shift, scores - shift)

    def _rescale(self) -> None:
        """A positive multiple of the best model predicts the same, and may cost less."""
        w, scores = self.w, self.X @ self.w + self.intercept
        factor = minimize_scalar(
            lambda t: self.objective(t * w, t * scores)[0],
            bounds=(0.1, 10),
            options={"xatol": 1e-3},
        ).x
        self.offer(factor * w, factor * self.intercept, factor * scores)

    def _best_constant(self) -> float:
        if not self.fit_intercept:
            return 0.0
        balance = float(self.objective.weights @ self.objective.signs)
        return 2 * math.atanh(balance) if self.objective.loss == "log" else float(np.sign(balance))

    def _basis(self, w: np.ndarray, scores: np.ndarray) -> Matrix:
        """Directions for ``w`` along which the objective curves about equally."""
        X, weights = self.X, self.objective.weights
        ridge = 4 * (self.objective(w, scores, _BLUR)[1] @ w) / (w @ w)  # the adversary's share
        ridge += _RIDGE * self.variance + _LEAST_RIDGE * (self.variance.max() or 1)
        if len(w) > _MOST_WHITENED:
            return sparse.diags_array(1 / np.sqrt(self.variance + ridge))
        covariance, step = np.diag(ridge), _BLOCK_ROWS
        for i in range(0, len(weights), step):
            block = (dense(X[i : i + step]) - self.mean) * np.sqrt(weights[i : i + step, None])
            covariance += block.T @ block
        return solve_triangular(cholesky(covariance), np.eye(len(w)))


def _capped(values: np.ndarray, cap: float) -> np.ndarray:
    """The nearest array that is non-negative and sums to at most ``cap``."""
    descending = np.sort(values, axis=None)[::-1]
    level = np.max((np.cumsum(descending) - cap) / np.arange(1, values.size + 1))
    return np.maximum(values - max(level, 0.0), 0)
