"""The coordinates whose mean the spec states."""

from dataclasses import dataclass

import numpy as np

from advsvm.spec.derivatives import Derivatives
from advsvm.spec.interval import Array, spread_to
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

_SAME_POINT = 4  # units in the last place, within which a stated mean is taken to be x


@dataclass(frozen=True)
class StatedMeans:
    """Arrays ``(n, d)``. ``value`` is the mean of a coordinate, or NaN if the spec leaves it free.

    It is stated by this ``entry`` of this ``constraint``, whose slack has this ``slope`` in it.
    """

    value: Array
    constraint: Array
    entry: Array
    slope: Array

    @property
    def fixed(self) -> Array:
        return ~np.isnan(self.value)

    def cancel(self, slope: Array, problem: Problem, multipliers: dict[Constraint, Array]) -> None:
        """Change the multipliers of the means, so that they also cancel ``slope`` ``(n, d)``."""
        for index in np.unique(self.constraint[self.fixed]):
            rows, axes = np.nonzero(self.fixed & (self.constraint == index))
            multiplier = multipliers[problem.constraints[index]]
            multiplier[rows, 0, self.entry[rows, axes]] -= (
                slope[rows, axes] / self.slope[rows, axes]
            )


def states_mean(c: Constraint) -> bool:
    return c.relation == "==" and bool(c.moments) and c.slack.affine and not c.pooled


def stated_means(problem: Problem, lasting: bool = False) -> StatedMeans:
    """If they are to be ``lasting``, the means that a parameter sets do not count."""
    X, (n, d) = problem.X, problem.X.shape
    constraint, entry = np.zeros((2, n, d), int)
    means = StatedMeans(np.full((n, d), np.nan), constraint, entry, np.ones((n, d)))
    at_x = problem.on(X[:, None])
    for index, c in enumerate(problem.constraints):
        if states_mean(c) and not (lasting and c.bound):
            J = Derivatives(at_x, n, 1, d).entries(c.slack)
            J = J.only(J.col < n * d)
            alone = J.counts()[J.row] == 1
            lines, slope = J.row[alone], J.data[alone]
            where = np.divmod(J.col[alone], d)
            slack = spread_to(at_x.flat(c.slack), (n, 1, c.slack.size)).ravel()[lines]
            move = -slack / slope
            means.value[where] = X[where] + move * (
                np.abs(move) > _SAME_POINT * np.spacing(np.abs(X[where]))
            )
            means.constraint[where], means.entry[where] = index, lines % c.slack.size
            means.slope[where] = slope
    return means
