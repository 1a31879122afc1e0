"""Whether a round has reached the pooled optimum, or shown that there is none."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from advsvm.errors import SolveError
from advsvm.sites.rounds import Coordinator, Round
from advsvm.sites.updates import extrapolate

FAR = 1e12  # a theta beyond this has run away


@dataclass(frozen=True)
class Verdict:
    """The best point of a round, its value, and whether the dual value comes close to that.

    This is the rule for stopping. It takes the sites' solves on trust, so it holds no bound.
    """

    theta: np.ndarray
    value: float
    converged: bool


def weigh(sites: Coordinator, now: Round, tol: float) -> Verdict:
    """Ask the sites for their values at one common point, and for their dual values."""
    theta, values = _common_point(sites, now)
    refused = np.isinf(values)
    # A site that excludes theta by a hair counts at its own proposal, plus the price of the hair.
    hairs = (now.points - theta)[refused]
    fees = now.prices[refused] * hairs
    value = float(np.where(refused, now.values, values).sum() + fees.sum())
    allowed = tol * sites.scale
    agreed = np.abs(hairs).max(initial=0) <= tol * _extent(now)
    if not agreed:
        _refuse_disagreement(sites, now, tol)
    dual = sites.dual_value(theta, now.prices, now.penalty)
    floor = dual if math.isfinite(dual) else _local_floor(sites, now, theta, allowed)
    closed = abs(value - floor) + np.abs(fees).sum() <= allowed
    return Verdict(theta, value, bool(agreed and closed))


def refuse_runaway(now: Round) -> None:
    """Raise if theta has left the range in which a solver means anything."""
    if not np.abs(now.points).max() < FAR:
        raise SolveError(
            f"theta has passed {FAR:g}, so the pooled problem looks unbounded below. Add a "
            "constraint or a penalty at one of the sites, or measure theta in larger units."
        )


def _local_floor(sites: Coordinator, now: Round, theta: np.ndarray, allowed: float) -> float:
    """The dual value under a slight pull to theta, for when a site is unbounded at its prices.

    The pull costs the points within ``reach`` about the tolerance, so the floor holds for those.
    """
    # Where the sites' slopes do not yet cancel, however faint they are, look much further.
    slope = now.penalty * (now.points - now.theta).sum(axis=0)
    penalty = now.penalty * np.where(np.abs(slope) > 1e-3 * np.abs(now.prices).max(axis=0), 1e-8, 1)
    reach = 10 * np.maximum(np.abs(theta), np.sqrt(sites.scale / penalty))
    return sites.dual_value(theta, now.prices, penalty, allowed / np.mean(penalty * reach**2))


def _common_point(sites: Coordinator, now: Round) -> tuple[np.ndarray, np.ndarray]:
    """Theta, or the proposal of a site that excludes it, if all the others accept that."""
    values = sites.values_at(now.theta)
    for proposal in now.points[np.isinf(values)][:2]:
        if np.isfinite(there := sites.values_at(proposal)).all():
            return proposal, there
    return now.theta, values


def _extent(now: Round) -> float:
    return max(float(np.abs(now.points).max()), 1e-3)


def _refuse_disagreement(sites: Coordinator, now: Round, tol: float) -> None:
    """Raise if the sites' feasible sets can be separated (Farkas's lemma).

    Take one direction for each site, summing to zero. At a common point the products with them
    would sum to zero too, so there is none if the sites' least products have a positive sum.
    """
    shape = np.sqrt(now.penalty.min() / now.penalty)
    unit = shape * np.abs((now.points - now.theta) / shape).max()
    centre, history = now.theta, deque[tuple[np.ndarray, np.ndarray]]()
    for _ in range(10):  # the steps to the sets give such directions once their mean is zero
        steps = (sites.nearest(centre, unit) - centre) / unit
        distances = np.abs(steps * unit).max(axis=1)
        apart = distances > max(10 * max(tol, 1e-6) * _extent(now), 1e-3 * distances.max())
        if apart.sum() < 2:
            return
        drift = steps[apart].mean(axis=0)
        if np.abs(drift).max() < 1e-9 * np.abs(steps).max():
            break
        history.append((centre + unit * drift, drift))
        centre = history[-1][0] if (guess := extrapolate(history)) is None else guess
    directions = apart[:, None] * (steps - drift)
    if sites.least(centre, unit, directions) > (steps**2).sum() / 10:
        names = " and ".join(name for name, far in zip(sites.names, apart) if far)
        raise SolveError(
            f"The constraints of {names} cannot agree: each is feasible alone, but the pooled "
            f"problem is infeasible. The best compromise is {distances.max():.3g} away from one "
            "of them. Relax a constraint."
        )
