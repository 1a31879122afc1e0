"""Share the radius of a Wasserstein ball among blocks of rows, by cutting planes.

A block's worst case is concave in its own radius, and each of its dual points is a line above that
function. Radii whose mean is within the budget give a lower bound, and the lines an upper one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from advsvm.certify.certificate import Certificate
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Interval
from advsvm.spec.presets import Wasserstein

MAX_ROUNDS = 30


@dataclass(frozen=True)
class Finding:
    """All that leaves an audited block. ``price`` is the multiplier of a pooled budget."""

    bounds: Certificate
    scale: float
    attained: bool
    form: str
    price: float


def weighted_mean(shares: np.ndarray, values: list[float] | np.ndarray) -> Interval:
    """The mean of the blocks' values. The shares were rounded once."""
    rounding = (len(shares) + 1) * EPS * (shares @ np.abs(values))
    return Interval(shares @ values, rounding if np.isfinite(rounding) else 0.0)


def share_budget(
    examine: Callable[[list], list[Finding]], ball: Family, shares: np.ndarray, tol: float
) -> tuple[list[Finding], float]:
    """The findings at the last radii examined, which are within the budget, and an upper bound."""

    def at(radii: np.ndarray) -> tuple[list[Finding], np.ndarray, np.ndarray]:
        """``radii`` are multiples of the ball's. Also returns each line's height and slope."""
        found = examine([Wasserstein(float(r * ball.sigma), ball.p) for r in radii])
        uppers, slopes = np.array([(f.bounds.upper, f.price * ball.sigma) for f in found]).T
        heights = uppers - slopes * radii + 4 * EPS * (np.abs(uppers) + np.abs(slopes) * radii)
        return found, heights, slopes

    radii = least = np.ones(len(shares))
    plain = at(0 * radii)[1]
    found, *line = at(radii)
    lines = np.array([line])
    for _ in range(MAX_ROUNDS):
        if not np.isfinite(lines).all():
            return found, np.inf
        lower, scale = shares @ [(f.bounds.lower, f.scale) for f in found]
        radii, upper = _best_split(lines[:, 0], lines[:, 1], shares)
        if upper - lower <= tol * scale:
            break
        # At a radius of zero no dual point need exist, so there a line comes from nearby.
        loose = (radii == 0) & (lines[:, 0].min(axis=0) > plain + tol * scale / 4)
        least = np.where(loose, least / 8, least)
        for offer in [np.where(loose, least, radii), radii][not loose.any() :]:
            found, *line = at(offer)
            lines = np.append(lines, [np.where(offer > 0, line, lines[0])], axis=0)
    return found, upper


def _best_split(
    heights: np.ndarray, slopes: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, float]:
    """The radii of mean at most 1 that are best under the lines, and a bound on any such radii."""
    rounds, n = heights.shape
    unit = np.abs(heights + slopes).max() or 1.0
    pick = sp.vstack([sp.eye_array(n)] * rounds)
    best = linprog(
        np.r_[-shares / shares.min(), np.zeros(n)],
        sp.block_array([[pick, -slopes.reshape(-1, 1) / unit * pick], [None, shares[None]]]),
        np.r_[heights.ravel() / unit, 1.0],
        bounds=[(None, None)] * n + [(0, None)] * n,
        options={"primal_feasibility_tolerance": 1e-10},
    )
    radii, weights = np.ones(n), np.ones_like(heights)
    if best.success:
        radii = np.where(best.x[n:] > 1e-9, best.x[n:], 0.0)
        weights = np.maximum(-best.ineqlin.marginals[:-1].reshape(rounds, n), 1e-300)
    # Any mixture of a block's lines lies above it, so the bound does not trust the solver.
    height, slope = (np.average(part, 0, weights) for part in (heights, slopes))
    rounding = 2 * (rounds + 2) * EPS * (np.abs(heights).max() + np.abs(slopes).max())
    upper = weighted_mean(shares, height).high + max(slope.max(), 0.0) + rounding
    spent = weighted_mean(shares, radii).high * (1 + 2 * EPS)
    return radii / max(spent, 1.0), float(upper)
