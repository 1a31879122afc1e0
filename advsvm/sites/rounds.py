"""The coordinator's questions to all sites, in the units of the problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from advsvm.errors import SolveError
from advsvm.sites.proof import LowerBound, UpperBound
from advsvm.sites.site import Answer, Ask, Question

TINY = 1e-12  # an objective below this is taken for zero
LEAST_SCALE = 1e-3  # of the largest objective so far, so that one that nears zero keeps a size
LARGEST_OBJECTIVE = 1e3  # that a solver is shown
MAX_OFFERS = 4  # common points that are tried for the upper bound
_GAVE_UP = (
    "could not be solved at the prices offered. Check that the pooled problem is feasible and "
    "bounded, and bring its numbers closer to 1."
)
_FAILURES = {
    "infeasible": "is infeasible: its solver found no point that meets its own constraints.",
    "unbounded": "is unbounded below at the prices offered. Bound its variables, or, since plain "
    "prices need a strictly convex objective, leave method='admm'.",
}


@dataclass(frozen=True)
class Round:
    """What was offered to the sites in one round, and what they proposed."""

    theta: np.ndarray  # (size,)
    prices: np.ndarray  # (sites, size), summing to zero over the sites
    penalty: np.ndarray  # (size,): the rate of exchange between prices and steps
    points: np.ndarray  # (sites, size)
    values: np.ndarray  # (sites,)

    @property
    def misses(self) -> np.ndarray:
        """How far each proposal is from ``theta``, in the units that the penalty sets."""
        return np.sqrt(self.penalty) * (self.points - self.theta)

    @property
    def residual(self) -> float:
        """The size of the misses, relative to that of ``theta`` and the prices."""
        size = self.penalty * (self.theta**2 + self.points**2) + self.prices**2 / self.penalty
        return math.sqrt((self.misses**2).sum() / size.sum()) if size.any() else 0.0


class Coordinator:
    """Puts questions to the sites, and learns the size of their objectives from the answers.

    Below, ``prices`` has one row for each site, and ``f`` is a site's objective.
    """

    def __init__(self, names: Sequence[str], ask: Ask) -> None:
        self.names, self.ask = names, ask
        self.scale = 1.0  # what an error in the pooled objective is relative to
        self._largest, self._answered = 0.0, False

    def propose(
        self, centre: np.ndarray, prices: np.ndarray, penalty: np.ndarray, pull: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each site's minimiser of ``f + price·θ + pull penalty·(θ - centre)²/2``, and its f."""
        answers = self.priced(centre, prices, penalty, pull)
        if any(answer.theta is None for answer in answers):  # try again in the sites' own units
            unit = 1 / np.sqrt(penalty)
            again = self.ask([Question(centre, unit, unit * p, 1.0, pull) for p in prices])
            answers = [b if a.theta is None else a for a, b in zip(answers, again)]
        points, values = self._require(answers, solvable=self._answered and pull > 0)
        self._answered = True
        size = float(np.abs(values).sum())
        self._largest = max(self._largest, size + float(np.abs(prices * points).sum()))
        self.scale = max(size, min(1.0, LEAST_SCALE * self._largest), TINY)
        return points, values

    def priced(
        self, centre: np.ndarray, prices: np.ndarray, penalty: np.ndarray, pull: float = 1.0
    ) -> list[Answer]:
        """The raw answers behind ``propose``. With ``pull=0`` the penalty only sets the units."""
        weight = self._weight()
        unit = 1 / np.sqrt(weight * penalty)
        return self.ask([Question(centre, unit, weight * unit * p, weight, pull) for p in prices])

    def dual_value(
        self, centre: np.ndarray, prices: np.ndarray, penalty: np.ndarray, pull: float = 0.0
    ) -> float:
        """The sum of the minima that the sites' solvers report; ``-inf`` if one has none.

        For prices that sum to zero, it estimates ``lower_bound``.
        """
        total = 0.0
        for price, answer in zip(prices, self.priced(centre, prices, penalty, pull)):
            if answer.theta is None or answer.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
                return -math.inf
            step = answer.theta - centre
            total += answer.value + price @ step + pull / 2 * penalty @ step**2
        return total if math.isfinite(total) else -math.inf

    def lower_bound(self, centre: np.ndarray, prices: np.ndarray) -> float:
        """A proved bound on the pooled minimum from below, for prices that sum to zero."""
        answers = self.ask([LowerBound(centre, price) for price in prices])
        return math.fsum(answer.value for answer in answers)

    def upper_bound(self, theta: np.ndarray) -> float:
        """A proved bound from above: the pooled objective at a point that every site accepts.

        A site that excludes ``theta`` by a solver's error names a nearby point to try instead.
        """
        for _ in range(MAX_OFFERS):
            answers = self.ask([UpperBound(theta)] * len(self.names))
            offers = [answer.theta for answer in answers if answer.theta is not None]
            if not offers:
                return math.fsum(answer.value for answer in answers)
            theta = offers[0]
        return math.inf

    def values_at(self, theta: np.ndarray) -> np.ndarray:
        """Each site's objective at ``theta``, or ``inf`` where its constraints exclude it."""
        zero = np.zeros_like(theta)
        answers = self.ask([Question(theta, zero, zero, self._weight())] * len(self.names))
        values = np.array([a.value if a.status == cp.OPTIMAL else math.inf for a in answers])
        return np.where(np.isnan(values), math.inf, values)

    def nearest(self, centre: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Each site's feasible point nearest to ``centre``, in multiples of ``unit``, or NaN."""
        question = Question(centre, unit, np.zeros_like(centre), weight=0.0)
        answers = self.ask([question] * len(self.names))
        return np.array([centre * math.nan if a.theta is None else a.theta for a in answers])

    def least(self, centre: np.ndarray, unit: np.ndarray, directions: np.ndarray) -> float:
        """The sum of each site's least ``direction·(θ - centre)/unit`` on its feasible set."""
        answers = self.ask([Question(centre, unit, d, weight=0.0, pull=0.0) for d in directions])
        if any(answer.status != cp.OPTIMAL for answer in answers):
            return -math.inf
        return float((directions * (np.array([a.theta for a in answers]) - centre) / unit).sum())

    def _require(self, answers: list[Answer], solvable: bool) -> tuple[np.ndarray, np.ndarray]:
        """The points and values of answers that must all have one."""
        for name, answer in zip(self.names, answers):
            if answer.theta is None:
                status = "" if solvable else answer.status.split("_")[0]
                raise SolveError(f"{name} {_FAILURES.get(status, _GAVE_UP)}")
        return np.array([a.theta for a in answers]), np.array([a.value for a in answers])

    def _weight(self) -> float:
        """Solvers have absolute tolerances, so bring the objective to a size of 1 or a bit more."""
        return min(max(self.scale, 1.0), LARGEST_OBJECTIVE) / self.scale
