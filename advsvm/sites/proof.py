"""The bounds that a site proves about its own objective ``f``, on CVXPY's conic form of it."""

import math
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.duality import bounds
from advsvm.duality.optimum import Search
from advsvm.duality.program import Program, program, split
from advsvm.duality.restore import CANCELS
from advsvm.errors import SpecError

ACCURACY = 1e-7  # of the solves that the proofs start from. It sets how tight, not whether true.


@dataclass(frozen=True)
class LowerBound:
    """Asks for a number that ``f(θ) + price·(θ - centre)`` is never below."""

    centre: np.ndarray
    price: np.ndarray


@dataclass(frozen=True)
class UpperBound:
    """Asks for a number that ``f(theta)`` is not above."""

    theta: np.ndarray


Claim = LowerBound | UpperBound


class Prover:
    """Proves claims about one site. A site that has no conic form gets infinite bounds."""

    def __init__(self, theta: cp.Variable, objective: cp.Expression, constraints: list) -> None:
        try:
            self._program: Program | None = _with_theta_first(theta, objective, constraints)
        except SpecError:
            self._program = None

    def prove(self, claim: Claim) -> tuple[np.ndarray | None, float]:
        """A point that the site offers in place of one that it excludes, if any, and the bound."""
        if isinstance(claim, LowerBound):
            return None, -math.inf if self._program is None else _lower(self._program, claim)
        return (None, math.inf) if self._program is None else _upper(self._program, claim.theta)


def _lower(own: Program, claim: LowerBound) -> float:
    cost = own.cost.copy()
    cost[: len(claim.price)] += claim.price
    search = Search(replace(own, cost=cost, offset=own.offset - claim.price @ claim.centre))
    optimum = search.optimum(ACCURACY)
    if optimum is None:
        return -math.inf
    rounding = CANCELS * np.abs(claim.price) @ np.abs(claim.centre)
    return bounds.lower_bound(search, optimum) - float(rounding)


def _upper(own: Program, theta: np.ndarray) -> tuple[np.ndarray | None, float]:
    size = len(theta)
    pinned = own.feasible.with_rows(sp.eye_array(size, len(own.cost), format="csr"), -theta, "zero")
    search = Search(Program(pinned, own.cost, own.offset, sp.csr_array((len(pinned.h), 0))))
    optimum = search.optimum(ACCURACY)
    if optimum is None:
        return None, math.inf
    point = bounds.feasible_point(search, optimum, held=theta)
    if point is not None:
        return None, bounds.value_at(search, point)
    point = bounds.feasible_point(Search(own), optimum)
    return None if point is None else point[:size], math.inf


def _with_theta_first(theta: cp.Variable, objective: cp.Expression, constraints: list) -> Program:
    """The site's conic program, whose leading columns are ``theta``, used or not."""
    problem = cp.Problem(cp.Minimize(objective + 0 * cp.sum(theta)), constraints)
    compiled, variables = program(problem), problem.variables()
    columns = np.arange(len(compiled.cost))
    (leading,) = (
        part.ravel() for v, part in zip(variables, split(columns, variables)) if v is theta
    )
    order = np.r_[leading, np.setdiff1d(columns, leading)]
    feasible = replace(compiled.feasible, G=compiled.feasible.G[:, order])
    return replace(compiled, feasible=feasible, cost=compiled.cost[order])
