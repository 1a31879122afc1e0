"""One moment problem, written twice: for advsvm in any units, and in NumPy in plain units."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
from scipy.optimize import linprog

import advsvm as adv
from advsvm import E
from random_search.moments import ONE_SIDED, Moment
from random_search.supports import ROUNDING, Ball, Box, HalfSpace

MEAN_RADIUS = 0.1  # how far a mean that is "near" may move in each coordinate


@dataclass(frozen=True)
class Problem:
    """The largest mean of ``max(A @ u + b)`` over the moves ``u``, or the chance that it is >= 0.

    ``reference`` holds the moves and weights of a distribution that meets the spec, with room in
    every inequality. With a ``nominal`` point, the support and the uncentred moments concern
    ``nominal + u``; without one, they concern ``u``. ``offsets`` makes several rows.
    """

    A: np.ndarray
    b: np.ndarray
    probability: bool
    mean: str  # "fixed", "near" or "free"
    moments: list[Moment]
    support: Box | Ball | HalfSpace
    reference: tuple[np.ndarray, np.ndarray]
    nominal: np.ndarray | None = None
    offsets: np.ndarray | None = None
    note: str = ""

    @staticmethod
    def draw(seed, kind="plain"):
        from random_search.draws import KINDS  # which imports this module

        return KINDS[kind](np.random.default_rng(seed))

    @property
    def dimension(self):
        return self.A.shape[1]

    @property
    def origin(self):
        return 0.0 if self.nominal is None else self.nominal

    def __str__(self):
        parts = [
            f"d={self.dimension}",
            f"{len(self.b)} {'regions' if self.probability else 'pieces'}",
            f"mean {self.mean}",
            *map(str, self.moments),
            str(self.support),
            self.note,
        ]
        return ", ".join(filter(None, parts))

    def posed(self, scale=1.0, shift=0.0, size=1.0, columns=1.0):
        """The loss, adversary and ``x``, for ``xbar = x + scale * columns * u``.

        A nominal point takes the place of the shift, whose rounding could put it outside.
        """
        columns = np.broadcast_to(columns, self.dimension)
        x = (shift if self.nominal is None else self.nominal) * scale * columns
        A = self.A / (scale * columns)

        def per_column(v):
            return v if (columns == 1).all() else cp.multiply(v, 1 / columns)

        def spec(xbar, x):
            move = per_column(xbar - x)
            point = move if self.nominal is None else per_column(xbar)
            constraints = self.support.written(point, scale)
            if self.mean == "fixed":
                constraints.append(E(xbar) == x)
            if self.mean == "near":
                constraints.append(cp.abs(E(move)) <= MEAN_RADIUS * scale)
            for moment in self.moments:
                constraints.append(moment.written(point if moment.uncentred else move, scale))
            return constraints

        if self.probability:
            regions = [lambda z, a=a, b=b: [a @ (z - x) + b >= 0] for a, b in zip(A, self.b)]
            loss = adv.probability(*regions)
        else:
            loss = adv.MaxAffine(size * A, size * (self.b - A @ x))
        rows = x if self.offsets is None else x + self.offsets * scale * columns
        return loss, adv.Adversary(spec), rows

    def rows(self):
        """One problem for each row."""
        if self.offsets is None:
            return [self]
        return [replace(self, b=self.b + self.A @ row, offsets=None) for row in self.offsets]

    def loss(self, u, margin=0.0):
        """The loss at each move, with each piece raised by ``margin``."""
        top = (u @ self.A.T + self.b + margin).max(axis=1)
        return 1.0 * (top >= 0) if self.probability else top

    def rounding(self, u, position):
        """The error of each piece at each move, if the row is ``position`` from the origin."""
        return ROUNDING * ((np.abs(u) + position) @ np.abs(self.A.T) + np.abs(self.b))

    def project(self, u):
        """The moves, with those that leave the support brought back to it."""
        point = u + self.origin
        inside = self.support.project(point)
        return np.where(inside == point, u, inside - self.origin)

    def lines(self, u):
        """The constraints at each move, as three arrays with one entry for each move.

        The mean of the first must be zero, that of the second at most zero, and that of the third,
        a matrix for each matrix bound, negative semidefinite.
        """
        m, d = u.shape
        equal, less, matrices = [np.zeros((m, 0))], [np.zeros((m, 0))], [np.zeros((m, 0, d, d))]
        if self.mean == "fixed":
            equal.append(u)
        if self.mean == "near":
            less += [u - MEAN_RADIUS, -u - MEAN_RADIUS]
        for moment in self.moments:
            if moment.uncentred:
                less.append(self._uncentred(moment, u))
            elif moment.is_matrix_bound:
                matrices.append(moment.excess(u)[:, None])
            elif moment.relation == "==":
                equal.append(moment.excess(u).reshape(m, -1))
            else:
                less.append(moment.excess(u).reshape(m, -1))
        return np.hstack(equal), np.hstack(less), np.hstack(matrices)

    def _uncentred(self, moment, u):
        """The excess, rounded up. A fixed mean lets any linear term go, so the slope goes."""
        excess = moment.excess(self.nominal + u) + ROUNDING * moment.budget
        if self.mean != "fixed":
            return excess
        step = 1e-5  # the best for a central difference
        ahead = moment.excess(self.nominal + step * np.eye(self.dimension))
        behind = moment.excess(self.nominal - step * np.eye(self.dimension))
        return excess - u @ (ahead - behind) / (2 * step)

    def is_unbounded(self):
        """Whether the value is infinite, from the form of the problem alone.

        A bound on a moment that charges for every far move bounds ``E|u|``, and so does a
        one-sided one beside a bounded mean. Otherwise the value is infinite exactly if some piece
        rises along a direction that the support allows and no moment charges for.
        """
        bounded = [moment.name for moment in self.moments if moment.relation != ">="]
        if self.probability or any(name not in ONE_SIDED for name in bounded):
            return False
        if bounded and self.mean != "free":
            return False
        d = self.dimension
        cone = np.vstack([self.support.recession(d), *(ONE_SIDED[n] * np.eye(d) for n in bounded)])
        rises = [-linprog(-a, cone, np.zeros(len(cone)), bounds=(-1, 1)).fun for a in self.A]
        return max(rises) > 0
