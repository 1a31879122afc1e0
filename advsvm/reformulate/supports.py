"""Balls and intervals, in which a linear function is largest at a point that has a formula."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import DualPoint
from advsvm.reformulate.families import Spec
from advsvm.reformulate.forms import positive
from advsvm.reformulate.norm_bounds import NormBound
from advsvm.reformulate.prices import dual_point, multiplier_of
from advsvm.reformulate.terms import steepest_direction
from advsvm.spec.evaluation import norm
from advsvm.spec.interval import EPS, Array
from advsvm.spec.limits import Limits
from advsvm.spec.recognition import EDGE_ROUNDING

INSET = EDGE_ROUNDING + 4 * EPS
"""An atom stays inside its support by this share of its coordinates. That covers the rounding of
the edge and of ``x + δ``, and a row that was taken to be on an edge that it has just passed."""


class Support(ABC):
    """The moves that each row may make. The first axis of ``slopes`` runs over the rows."""

    @abstractmethod
    def rise(self, slopes: Array) -> Array:
        """The support function: the largest ``slopes·δ``, for each of ``(n, L, d)``."""

    @abstractmethod
    def furthest(self, slopes: Array) -> Array:
        """A move that earns that, for one slope of each row, ``(n, d)``."""

    @abstractmethod
    def points(self, X: Array, moves: Array) -> Array:
        """``X + moves``, drawn in far enough that rounding leaves them inside."""

    @abstractmethod
    def dual(self, X: Array, slopes: Array, by_group: bool = False) -> DualPoint:
        """The dual point that proves the `rise` of each slope."""


def support_of(spec: Spec | None) -> Support | None:
    """The support, if the spec is a ball or intervals and nothing else."""
    if spec is None:
        return None
    if spec.family.kind == "intervals" and spec.family.limits and not spec.roles.others:
        return Intervals(spec.family.limits)
    return NormBall(spec, spec.norm) if spec.norm and spec.norm.kind == "ball" else None


@dataclass(frozen=True)
class NormBall(Support):
    spec: Spec
    ball: NormBound

    def rise(self, slopes: Array) -> Array:
        return self.ball.sigma[:, None] * self._steepness(slopes)

    def furthest(self, slopes: Array) -> Array:
        coordinates = self.ball.coordinates
        slopes = coordinates.slopes(slopes[:, None])[:, 0]
        lengths = self.ball.sigma * slopes.any(axis=1)
        u = lengths[:, None] * steepest_direction(slopes, self.ball.p)
        return coordinates.moves(u[:, None])[:, 0]

    def points(self, X: Array, moves: Array) -> Array:
        ball, sizes = self.ball, np.abs(X) + np.abs(moves)
        errors = INSET * norm(ball.coordinates.errors(sizes[:, None]), ball.p)
        return X + moves * np.maximum(1 - errors / positive(ball.sigma)[:, None], 0)

    def dual(self, X: Array, slopes: Array, by_group: bool = False) -> DualPoint:
        slack, radius = self.ball.slack, self.ball.sigma[:, None, None]
        price = self._steepness(slopes)[..., None] * (1 + CURVATURE_MARGIN)
        multipliers = {slack.constraint: multiplier_of(slack, price, radius)}
        return dual_point(self.spec, X, slopes, multipliers, by_group=by_group)

    def _steepness(self, slopes: Array) -> Array:
        return norm(self.ball.coordinates.slopes(slopes), self.ball.q)


@dataclass(frozen=True)
class Intervals(Support):
    limits: Limits

    def rise(self, slopes: Array) -> Array:
        low, high = self.limits.low[:, None], self.limits.high[:, None]
        return np.vecdot(np.maximum(slopes, 0), high) + np.vecdot(np.minimum(slopes, 0), low)

    def furthest(self, slopes: Array) -> Array:
        limits = self.limits
        return np.where(slopes > 0, limits.high, np.where(slopes < 0, limits.low, limits.nearest()))

    def points(self, X: Array, moves: Array) -> Array:
        return X + drawn_in(self.limits, X, moves[:, None])[:, 0]

    def dual(self, X: Array, slopes: Array, by_group: bool = False) -> DualPoint:
        """The checker itself maximises over a box, which it widens to hold the centre."""
        nearest = self.limits.nearest()
        return DualPoint(X + nearest) if nearest.any() else DualPoint(X, by_group=by_group)


def drawn_in(limits: Limits, X: Array, moves: Array) -> Array:
    """The moves ``(n, m, d)``, kept so far from the ends that ``X + moves`` rounds to within."""
    low, high, X = limits.low[:, None], limits.high[:, None], X[:, None]
    inset = np.minimum(INSET * (np.abs(X) + np.abs(moves)), (high - low) / 2)
    return np.minimum(np.maximum(moves, low + inset), high - inset)
