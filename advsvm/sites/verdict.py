"""Whether a round has reached the pooled optimum, or shown that there is none."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from advsvm.errors import SolveError
from advsvm.sites.rounds import Coordinator, Round
from advsvm.sites.updates import extrapolate

FAR = 1e12  # a theta beyond this has run away
LEAST_EXTENT = 1e-3  # the size that agreement is relative to, where theta is about zero
MAX_PROPOSALS = 2  # that are tried as the common point, since each costs a solve at every site

UNCANCELLED = 1e-3  # a sum of the sites' slopes above this share of the prices is not zero
FAINT_PENALTY = 1e-8  # scales the penalty there, and so the reach by its inverse root
REACH = 10  # a local floor holds within so many times the size of theta, or of a natural step

MAX_PROJECTIONS = 10  # rounds in search of directions that separate the feasible sets
SOLVER_ERROR, APART = 1e-6, 10
"""A set is apart from a point if it is so many times further than the tolerance, or than a
solver's error."""
BYSTANDER = 1e-3  # a set at this share of the greatest distance has no part in the conflict
NO_DRIFT = 1e-9  # a mean step below this share of the steps is zero
SEPARATION = 10
"""Exact projections would separate by the sum of the squared steps. One part in so many of that
is still far above the solvers' errors."""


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
    uncancelled = np.abs(slope) > UNCANCELLED * np.abs(now.prices).max(axis=0)
    penalty = now.penalty * np.where(uncancelled, FAINT_PENALTY, 1)
    reach = REACH * np.maximum(np.abs(theta), np.sqrt(sites.scale / penalty))
    return sites.dual_value(theta, now.prices, penalty, allowed / np.mean(penalty * reach**2))


def _common_point(sites: Coordinator, now: Round) -> tuple[np.ndarray, np.ndarray]:
    """Theta, or the proposal of a site that excludes it, if all the others accept that."""
    values = sites.values_at(now.theta)
    for proposal in now.points[np.isinf(values)][:MAX_PROPOSALS]:
        if np.isfinite(there := sites.values_at(proposal)).all():
            return proposal, there
    return now.theta, values


def _extent(now: Round) -> float:
    return max(float(np.abs(now.points).max()), LEAST_EXTENT)


def _refuse_disagreement(sites: Coordinator, now: Round, tol: float) -> None:
    """Raise if the sites' feasible sets can be separated (Farkas's lemma).

    Take one direction for each site, summing to zero. At a common point the products with them
    would sum to zero too, so there is none if the sites' least products have a positive sum.
    """
    shape = np.sqrt(now.penalty.min() / now.penalty)
    unit = shape * np.abs((now.points - now.theta) / shape).max()
    centre, history = now.theta, deque[tuple[np.ndarray, np.ndarray]]()
    noise = APART * max(tol, SOLVER_ERROR) * _extent(now)
    # The steps to the sets give such directions once their mean is zero.
    for _ in range(MAX_PROJECTIONS):
        steps = (sites.nearest(centre, unit) - centre) / unit
        distances = np.abs(steps * unit).max(axis=1)
        apart = distances > max(noise, BYSTANDER * distances.max())
        if apart.sum() < 2:
            return
        drift = steps[apart].mean(axis=0)
        if np.abs(drift).max() < NO_DRIFT * np.abs(steps).max():
            break
        history.append((centre + unit * drift, drift))
        centre = history[-1][0] if (guess := extrapolate(history)) is None else guess
    directions = apart[:, None] * (steps - drift)
    if sites.least(centre, unit, directions) > (steps**2).sum() / SEPARATION:
        names = " and ".join(name for name, far in zip(sites.names, apart) if far)
        raise SolveError(
            f"The constraints of {names} cannot agree: each is feasible alone, but the pooled "
            f"problem is infeasible. The best compromise is {distances.max():.3g} away from one "
            "of them. Relax a constraint."
        )
