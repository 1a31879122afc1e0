"""Supports, each in CVXPY for a point ``v`` whose unit is ``k``, and in NumPy for ``k = 1``.

``project`` ends inside by more than rounding, and leaves a point that is well inside as it is.
``recession`` is a matrix ``R`` such that the set is unbounded along ``r`` if ``R @ r <= 0``.
``faces`` is a matrix ``F`` such that a move ``u`` from ``v`` stays inside only if ``F @ u <= 1``.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

# A relative error that covers a sum of five terms, and the change of units in which it is posed.
ROUNDING = 16 * np.finfo(float).eps


@dataclass(frozen=True)
class Box:
    low: float = -np.inf
    high: float = np.inf

    def written(self, v, k):
        constraints = []
        if np.isfinite(self.low):
            constraints.append(v >= self.low * k)
        if np.isfinite(self.high):
            constraints.append(v <= self.high * k)
        return constraints

    def project(self, v):
        low = self.low * (1 + ROUNDING * np.sign(self.low))
        high = self.high * (1 - ROUNDING * np.sign(self.high))
        return np.clip(v, low, high)

    def recession(self, d):
        return np.vstack([-np.eye(d) * np.isfinite(self.low), np.eye(d) * np.isfinite(self.high)])

    def faces(self, v):
        return np.vstack([np.diag(1 / (self.low - v)), np.diag(1 / (self.high - v))])


@dataclass(frozen=True)
class Ball:
    radius: float

    def written(self, v, k):
        return [cp.norm(v) <= self.radius * k]

    def project(self, v):
        radius = self.radius * (1 - ROUNDING)
        return v * (radius / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), radius))

    def recession(self, d):
        return np.vstack([-np.eye(d), np.eye(d)])

    def faces(self, v):
        length = np.linalg.norm(v)
        return v[None] / length / (self.radius - length)


@dataclass(frozen=True)
class HalfSpace:
    """The points whose sum is at most ``total``."""

    total: float

    def written(self, v, k):
        return [cp.sum(v) <= self.total * k]

    def project(self, v):
        excess = v.sum(axis=1) - self.total + ROUNDING * (np.abs(v).sum(axis=1) + abs(self.total))
        return v - np.maximum(excess, 0)[:, None] / v.shape[1]

    def recession(self, d):
        return np.ones((1, d))

    def faces(self, v):
        return np.ones((1, len(v))) / (self.total - v.sum())
