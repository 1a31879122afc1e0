"""Both bounds for the classical SVM, from scores that are computed afresh.

    primal   min  Σ C_i max(0, 1 - y_i (φ_i·θ + b)) + ‖θ‖²/2
    dual     max  Σ α_i - ‖Σ α_i y_i φ_i‖²/2    over    0 <= α <= C,   Σ α_i y_i = 0

Here ``y`` is in {-1, +1}, and ``C`` has one entry for each row. Neither bound is ever NaN.
"""

import math
from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.kernel_matrix import KernelMatrix
from advsvm.certify.families.matrices import UNDERFLOW, gram, lengths
from advsvm.certify.families.rows import Matrix, centred
from advsvm.certify.families.upper import Scores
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


@np.errstate(all="ignore")
def kernel_bounds(
    K: KernelMatrix, y: Array, C: Array, coef: Array, intercept: float, alpha: Array
) -> Bounds:
    """For the model ``θ = Σ coef_i φ_i``, under a positive semidefinite kernel."""
    alpha = np.clip(alpha, 0, C)
    combinations = np.vstack([coef, alpha * y])
    values = K.times(Interval(combinations))
    squares = [
        _sum((values[row] * combinations[row]).high) + len(y) * UNDERFLOW for row in range(2)
    ]
    length = np.sqrt(np.maximum(squares[1], 0.0)) * (1 + EPS)
    spread = _sum(alpha * K.lengths) * (1 + EPS)
    return _bounds(y, C, values[0] + intercept, squares[0], alpha, length, spread)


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
    hinge = _sum(C * np.maximum(1 - margins, 0))
    upper = float((hinge + np.maximum(squared_norm, 0.0) / 2) * (1 + 4 * EPS))

    # Shrink the heavier class's multipliers by the share that makes Σ α_i y_i exactly zero.
    total, imbalance = _sum(alpha), abs(_sum(alpha * y)) * (1 + 4 * EPS)
    shrinkage = 2 * imbalance / total if imbalance else 0.0  # that class has half the total or more
    length = np.float64(length + shrinkage * spread)
    lower = float(total * (1 - 4 * EPS) - imbalance - length**2 / 2 * (1 + 8 * EPS))
    return Bounds(lower if lower > 0 else 0.0, np.inf if np.isnan(upper) else upper, margins)


def _sum(terms: Array) -> float:
    """The exact sum, rounded once, and then raised by that rounding."""
    if not np.abs(terms).sum() < np.inf:
        return np.nan
    total = math.fsum(terms[terms != 0].tolist())
    return total + EPS * abs(total)
