"""Take a solver's dual point from its own accuracy to rounding.

The checker charges whatever a dual point leaves of ``G.T @ y + cost``, and where nothing limits a
move it can charge nothing at all. The methods here remove that residual by least squares.
"""

import numpy as np

from advsvm.solvers.least_norm import least_norm
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.sparse import Sparse

NOISE = 1e-7
"""In a program of unit size, a smaller multiplier is taken to be zero at the optimum."""


def corrected(cones: ConicSet, cost: Array, y: Array, movable: Array | None = None) -> Array:
    """The nearest point that solves the dual's equations. Only a margin keeps it in its cones."""
    movable = np.ones(len(y), bool) if movable is None else movable
    G, y = Sparse.read(cones.G[movable].T), y.copy()
    for _ in range(2):  # the second pass leaves only the rounding of the residual itself
        y[movable] += least_norm(G, -(cones.G.T @ y + cost))
    return y


def on_face(cones: ConicSet, cost: Array, y: Array) -> Array:
    """Set the multipliers that are only noise to zero, and correct the others.

    This serves where the dual has no interior, and where the value is exactly zero.
    """
    movable = _above_noise(cones, y)
    return corrected(cones, cost, np.where(movable, y, 0), movable)


def without_noise(cones: ConicSet, y: Array) -> Array:
    """The same, uncorrected, for a moment that a coordinate has no room to use up.

    The noise in its cone is then vast beside its price, and a correction would only move that.
    """
    return np.where(_above_noise(cones, y), y, 0)


def _above_noise(cones: ConicSet, y: Array) -> Array:
    above = np.ones(len(y), bool)
    for cone in cones.cones:
        above[cone.rows] = np.abs(y[cone.rows]).max(axis=1, keepdims=True) > NOISE
    return above
