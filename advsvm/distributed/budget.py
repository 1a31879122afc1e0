"""Share the radius of a Wasserstein ball among blocks of rows.

A block's worst case is concave in its own radius. Cutting planes find radii whose mean is within
the budget, which give the lower bound, and a price for the budget. They prove nothing themselves.

The upper bound rests on what the checker proves of a multiplier ``λ`` for the radius ``R``: every
distribution of cost ``r <= R`` has ``E loss + λ (R - r) <= upper``. That is a line above the
block's worst case, but only as far as ``R``, since the checker charges leftover slopes for that
much room and no more. So each block's line is proved for the radius that takes the whole budget.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from advsvm.audits.findings import Finding, weighted_mean
from advsvm.certify.budget import ROW_GAP
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.presets import Wasserstein

MAX_ROUNDS = 30

NEGLIGIBLE_RADIUS = 1e-9
"""Of the ball's. Anything less is noise in the solution of the linear program."""

APPROACH = 8
"""At a radius of zero no dual point need exist. Radii approach it by this factor in each round."""

PLAIN_GAP = 1 / 4
"""They do so until a line passes within this share of the allowed gap of the value at zero."""


def share_budget(
    examine: Callable[[list[Adversary]], list[Finding]], ball: Family, shares: Array, tol: float
) -> tuple[list[Finding], float]:
    """The findings at the last radii examined, which are within the budget, and its price."""

    def at(radii: Array) -> tuple[list[Finding], Array]:
        """Also returns the heights and the slopes of the blocks' tangents."""
        found = examine(_balls(ball, radii))
        return found, _lines(ball, radii, [(f.bounds.upper, f.price) for f in found])

    plain = cache(lambda: at(np.zeros(len(shares)))[1][0])
    least, price = np.ones(len(shares)), 0.0
    found, first = at(least)
    lines = first[None]
    for _ in range(MAX_ROUNDS):
        if not np.isfinite(lines).all():
            break
        lower, scale = shares @ [(f.bounds.lower, f.scale) for f in found]
        radii, line = _best_split(lines[:, 0], lines[:, 1], shares)
        price = line[1].max() / ball.sigma
        if _highest_mean(line, shares) - lower <= ROW_GAP * tol * scale:
            break
        loose = radii == 0
        if loose.any():
            loose &= lines[:, 0].min(axis=0) > plain() + PLAIN_GAP * tol * scale
        least = np.where(loose, least / APPROACH, least)
        for offer in [np.where(loose, least, radii), radii][not loose.any() :]:
            found, line = at(offer)
            lines = np.append(lines, [np.where(offer > 0, line, first)], axis=0)
    return found, float(price)


def bound_any_split(
    prove: Callable[[list[Adversary]], list[tuple[float, float]]], ball: Family, shares: Array
) -> float:
    """No less than the worst case in the ball.

    ``prove`` gives the checker's upper bound for each block in a ball of its own, and the
    multiplier that earned it.
    """
    radii = (1 + 4 * EPS) / shares
    line = _lines(ball, radii, prove(_balls(ball, radii)))
    return _highest_mean(line, shares) if np.isfinite(line).all() else np.inf


def _balls(ball: Family, radii: Array) -> list[Adversary]:
    """Throughout, ``radii`` are multiples of the ball's."""
    return [Wasserstein(float(r * ball.sigma), ball.p) for r in radii]


def _lines(ball: Family, radii: Array, bounds_and_prices: list[tuple[float, float]]) -> Array:
    """The height at zero, and the slope, of the line through each block's upper bound."""
    uppers, prices = np.array(bounds_and_prices).T
    slopes = np.fmax(prices, 0.0) * ball.sigma  # the checker reads anything else as zero too
    heights = uppers - slopes * radii + 4 * EPS * (np.abs(uppers) + slopes * radii)
    return np.array([heights, slopes])


def _highest_mean(line: Array, shares: Array) -> float:
    """No less than the mean of the blocks' lines, at any radii of mean at most 1."""
    heights, slopes = line
    return float((weighted_mean(shares, heights) + Interval.rounded(slopes.max())).high)


def _best_split(heights: Array, slopes: Array, shares: Array) -> tuple[Array, Array]:
    """The best radii of mean at most 1 under the lines, and each block's binding mixture."""
    rounds, n = heights.shape
    unit = np.abs(heights + slopes).max() or 1.0
    pick = sp.vstack([sp.eye_array(n)] * rounds)
    best = linprog(
        np.r_[-shares / shares.min(), np.zeros(n)],
        sp.block_array([[pick, -slopes.reshape(-1, 1) / unit * pick], [None, shares[None]]]),
        np.r_[heights.ravel() / unit, 1.0],
        bounds=[(None, None)] * n + [(0, None)] * n,
        options={"primal_feasibility_tolerance": NEGLIGIBLE_RADIUS / 10},
    )
    radii, weights = np.ones(n), np.ones_like(heights)
    if best.success:
        radii = np.where(best.x[n:] > NEGLIGIBLE_RADIUS, best.x[n:], 0.0)
        weights = np.maximum(-best.ineqlin.marginals[:-1].reshape(rounds, n), np.finfo(float).tiny)
    spent = weighted_mean(shares, radii).high * (1 + 2 * EPS)
    mixture = np.array([np.average(part, 0, weights) for part in (heights, slopes)])
    return radii / max(spent, 1.0), mixture
