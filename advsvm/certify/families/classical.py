"""Both bounds for the classical SVM, from scores that the checker computes itself.

    primal   min  Σ C_i max(0, 1 - y_i (φ_i·θ + b)) + ‖θ‖²/2
    dual     max  Σ α_i - ‖Σ α_i y_i φ_i‖²/2    over    0 <= α <= C,   Σ α_i y_i = 0

Here ``y`` is in {-1, +1}, and ``C`` has one entry for each row. Where that is infinite, the
row's margin is a constraint. Neither bound is ever NaN.
"""

import math
from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.kernel_matrix import KernelMatrix
from advsvm.certify.families.matrices import UNDERFLOW, gram, lengths
from advsvm.certify.families.rows import centred
from advsvm.certify.families.upper import Scores
from advsvm.spec.arrays import Matrix
from advsvm.spec.interval import EPS, Array, Interval


@dataclass(frozen=True, eq=False)
class Bounds:
    """``upper`` is the objective of one model, and ``lower`` bounds that of every model."""

    lower: float
    upper: float
    margins: Array
    """No more than each ``y_i (φ_i·θ + b)``."""


@np.errstate(all="ignore")
def linear_bounds(
    X: Matrix, y: Array, C: Array, coef: Array, intercept: float, alpha: Array, centre: Array
) -> Bounds:
    """For the model ``(coef, intercept)``. Any ``centre`` will do, and the mean rounds least."""
    origin = centre if centre.any() else None
    X = centred(X, origin)
    theta = Interval(coef[None])
    scores = Scores.of(theta, np.array([intercept]), origin)(X)[0]

    alpha = np.clip(alpha, 0, C)
    used = np.flatnonzero(alpha)
    rows, rounding = X[used], (len(used) + 2) * EPS
    terms = alpha[used] @ abs(rows)
    combination = np.abs((alpha * y)[used] @ rows) + rounding * terms
    length, spread = lengths(np.array([combination, terms * (1 + rounding)]), 2)
    return _bounds(y, C, scores, gram(theta).high.item(), alpha, length, spread)


class KernelScores:
    """The scores ``φ_i·θ`` of ``θ = Σ coef_j φ_j``, for one ``coef`` after another.

    Only the coefficients that changed cost a column of the matrix. The errors of all earlier calls
    stay in the result, so after large changes a new instance is tighter.
    """

    def __init__(self, K: KernelMatrix) -> None:
        self.K = K
        self._coef, self._scores = np.zeros(len(K.lengths)), Interval(np.zeros(len(K.lengths)))

    @np.errstate(all="ignore")
    def __call__(self, coef: Array) -> Interval:
        if (coef != self._coef).any():
            change = self.K.times(Interval.rounded((coef - self._coef)[None]))[0]
            self._coef, self._scores = coef.copy(), self._scores + change
        return self._scores


@np.errstate(all="ignore")
def kernel_bounds(
    scores_of: KernelScores, y: Array, C: Array, coef: Array, intercept: float, alpha: Array
) -> Bounds:
    """For the model ``θ = Σ coef_i φ_i``, under a positive semidefinite kernel."""
    alpha = np.clip(alpha, 0, C)
    length = np.sqrt(_squared_norm(alpha * y, scores_of(alpha * y))) * (1 + EPS)
    spread = alpha @ scores_of.K.lengths * (1 + len(y) * EPS)
    scores = scores_of(coef)
    return _bounds(y, C, scores + intercept, _squared_norm(coef, scores), alpha, length, spread)


def _squared_norm(coef: Array, scores: Interval) -> float:
    """No less than ``‖θ‖² = Σ coef_i φ_i·θ``."""
    errors = scores.radius + (len(coef) + 1) * EPS * np.abs(scores.mid)
    return np.maximum(coef @ scores.mid + np.abs(coef) @ errors, 0.0) + len(coef) * UNDERFLOW


def _bounds(
    y: Array,
    C: Array,
    scores: Interval,
    squared_norm: float,
    alpha: Array,
    length: float,
    spread: float,
) -> Bounds:
    """``length`` is at least ``‖Σ α_i y_i φ_i‖``, and ``spread`` that of either class's part."""
    margins = Interval(y * scores.mid, scores.radius).low
    rounding = (len(y) + 4) * EPS  # of a sum with no negative term
    short = ~(margins >= 1)
    upper = float((C[short] @ (1 - margins[short]) + squared_norm / 2) * (1 + rounding))
    upper = np.inf if np.isnan(upper) else upper

    # Shrink the heavier class's multipliers by the share that makes Σ α_i y_i exactly zero.
    total = alpha.sum()
    if not 0 < total < np.inf:
        return Bounds(0.0, upper, margins)
    imbalance = abs(math.fsum((alpha * y)[alpha > 0].tolist())) * (1 + rounding)
    shrinkage = 2 * imbalance / total  # that class has half of the total, or more
    length = np.float64(length + shrinkage * spread)
    lower = float(total * (1 - rounding) - imbalance - length**2 / 2 * (1 + 8 * EPS))
    return Bounds(lower if lower > 0 else 0.0, upper, margins)
