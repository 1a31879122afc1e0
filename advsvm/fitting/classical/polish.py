"""Take nearly optimal SVM multipliers to the optimum, by Newton steps on the rows at the margin."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from advsvm.errors import SpecError
from advsvm.fitting.classical.programs import Solution, evaluate

_ROUNDS = 100  # a safeguard; a stall ends the loop long before
_CHEAP = 100  # rows at the margin; with so few, going on to full precision costs nothing
_LARGEST = 10_000  # rows at the margin, whose kernel matrix then takes 0.8 GB

_FULL_PRECISION = 1e-13  # a relative gap that the rounding of the two objectives leaves anyway
_NO_GAIN = 1e-14  # a smaller relative rise of the dual is rounding
_BALANCED = 1e-15  # of Σ α: a smaller ``α·y`` is the rounding of that sum
_ON_MARGIN = 1e-9  # a row this near its margin may be on either side of it, and so takes part
_LEAST_BEND = 1e-12  # over the largest C, for two equal rows, along which the dual is linear

_KEPT_DIGITS = 1e-6
"""A pin or a step that has cancelled to this share of itself calls for a fresh factorisation."""

_RIDGES = (1e-13, 1e-10, 1e-7, 1e-4)
"""Shares of the largest entry, from a float64's rounding to well beyond a float32's."""


def polish(
    alpha: np.ndarray,
    y: np.ndarray,
    C: np.ndarray,
    block: Callable[[np.ndarray], np.ndarray],
    product: Callable[[np.ndarray], np.ndarray],
    tol: float,
    exact: bool,
) -> Solution:
    """Return the solution with the least relative gap on the way from ``alpha``.

    ``block(rows)`` is the kernel matrix of those rows, and ``product(v)`` is the whole kernel
    matrix times ``v``. It stops at a gap of ``tol``, but with ``exact``
    goes on to full precision if few rows are at the margin.
    """
    alpha = _feasible(alpha, y, C)
    best = current = evaluate(alpha, product(alpha * y), y, C)
    for _ in range(_ROUNDS):
        if _gap(best) <= (min(tol, _FULL_PRECISION) if exact else tol):
            break
        rows = _working_set(current, C)
        if not 1 < len(rows) <= (_CHEAP if _gap(best) <= tol else _LARGEST):
            break
        alpha = alpha.copy()
        alpha[rows] = _ascend(block(rows), y[rows], 1 - current.margins[rows], alpha[rows], C[rows])
        alpha = _feasible(alpha, y, C)
        previous, current = current, evaluate(alpha, product(alpha * y), y, C)
        no_gain = current.lower <= previous.lower * (1 + _NO_GAIN)
        stalled = no_gain and _gap(current) > _gap(best) / 2
        best = min(best, current, key=_gap)
        if stalled:
            break
    return best


def _gap(solution: Solution) -> float:
    if not 0 < solution.upper < np.inf:
        return np.inf
    return (solution.upper - solution.lower) / solution.upper


def _feasible(alpha: np.ndarray, y: np.ndarray, C: np.ndarray) -> np.ndarray:
    """Clip to the box, and take any excess off the heavier class, sparing rows at ``C``."""
    alpha = np.minimum(np.maximum(alpha, 0), C)
    excess = alpha @ y
    if abs(excess) > _BALANCED * alpha.sum():
        heavy = np.flatnonzero((y * excess > 0) & (alpha > 0))
        heavy = heavy[np.argsort(alpha[heavy] == C[heavy], kind="stable")]
        before = np.cumsum(alpha[heavy]) - alpha[heavy]
        alpha[heavy] -= np.clip(abs(excess) - before, 0, alpha[heavy])
    return alpha


def _working_set(solution: Solution, C: np.ndarray) -> np.ndarray:
    """The rows strictly inside their box, and those at a bound that most want to leave it."""
    alpha, short = solution.alpha, 1 - solution.margins
    urge = np.where(alpha == 0, short, np.where(alpha == C, -short, np.inf))
    rows = np.flatnonzero(urge > -_ON_MARGIN)
    most = 2 * np.count_nonzero(urge == np.inf) + _CHEAP
    return rows if len(rows) <= most else rows[np.argsort(-urge[rows])[:most]]


def _ascend(
    K: np.ndarray, y: np.ndarray, gradient: np.ndarray, alpha: np.ndarray, C: np.ndarray
) -> np.ndarray:
    """Raise the dual over these rows, until those that are still free are stationary.

    The work is on ``β = y α``, whose sum is fixed and whose Hessian is ``-K``.
    """
    low, high = np.minimum(y * C, 0), np.maximum(y * C, 0)
    start, slope = y * alpha, y * gradient
    beta = start.copy()
    # A step on the best pair always gains, even where Newton's direction is blocked at once.
    up = np.argmax(np.where(beta < high, slope, -np.inf))
    down = np.argmin(np.where(beta > low, slope, np.inf))
    if slope[up] > slope[down]:
        bend = max(K[up, up] + K[down, down] - 2 * K[up, down], _LEAST_BEND / C.max())
        move = min((slope[up] - slope[down]) / bend, high[up] - beta[up], beta[down] - low[down])
        beta[[up, down]] += move, -move
    free = np.arange(len(y))
    while len(free) > 1:
        factor = _factorise(K[np.ix_(free, free)], 1 / C.max())
        now = (slope - K @ (beta - start))[free]
        beta[free], going = _slide(factor, now - now.mean(), beta[free], low[free], high[free])
        free = free[going]
    return y * beta


def _slide(
    factor: np.ndarray, slope: np.ndarray, beta: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Follow Newton's direction with ``Σ β`` fixed, pinning each row that meets a bound.

    A pinned row is one more equality, so one factorisation serves: ``pins`` holds the equalities'
    normals, mapped by the inverse Hessian and made orthonormal. Returns the new ``β``, and the
    rows to go on with if rounding calls for a fresh factorisation.
    """
    n = len(beta)
    step, normal = dpotrs(factor, slope, lower=True)[0], np.ones(n)
    pins, moving, longest = np.empty((n, n)), np.ones(n, bool), np.abs(step).max()
    for count in range(n - 1):
        whole = dpotrs(factor, normal, lower=True)[0]
        pin = whole - (pins[:count] @ normal) @ pins[:count]
        if count and not pin @ normal > _KEPT_DIGITS * (whole @ normal):
            return beta, moving
        pins[count] = pin / np.sqrt(pin @ normal)
        step = moving * (step - pin * (step @ normal) / (pin @ normal))
        if count and np.abs(step).max() < _KEPT_DIGITS * longest:
            return beta, moving
        bound = np.where(step > 0, high, low)
        room = np.divide(bound - beta, step, out=np.full(n, np.inf), where=step != 0)
        row = int(np.argmin(room))
        if room[row] >= 1:
            return beta + step, np.zeros(n, bool)
        beta, step = beta + room[row] * step, (1 - room[row]) * step
        beta[row], moving[row], normal = bound[row], False, np.eye(1, n, row)[0]
    return beta, moving


def _factorise(K: np.ndarray, floor: float) -> np.ndarray:
    """Cholesky's factor of ``K`` plus the least ridge that allows one. It overwrites ``K``."""
    size = max(K.diagonal().max(), floor)
    K += size  # changes nothing while Σ β is fixed, and keeps that direction well conditioned
    diagonal = K.diagonal().copy()
    for ridge in _RIDGES:
        np.fill_diagonal(K, diagonal + ridge * size)
        factor, failed = dpotrf(K.T, lower=True, clean=False)
        if not failed:
            return factor
    raise SpecError(
        "The kernel matrix is not positive semidefinite, so it has no feature space. Use a valid "
        "kernel; a polynomial one needs coef0 >= 0."
    )
