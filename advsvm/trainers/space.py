"""Where the model lives: the data's scale and centre, and the inner product of weights."""

from collections.abc import Callable

import numpy as np

from advsvm.certify.families.rows import FAR_FROM_ZERO
from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Units
from advsvm.trainers import passes
from advsvm.trainers.design import Design
from advsvm.trainers.rows import Rows


class Space:
    """Models ``(k, d + 1)`` for the features in the adversary's ``units``, less a ``shift``.

    ``scale²`` is each column's mean square, by which steps are damped and imbalance is judged.
    ``noisy`` marks the columns that the adversary can move, or is None if that is all of them.
    """

    has_axes = True
    """Whether each weight belongs to one feature."""

    def __init__(self, rows: Rows, fit_intercept: bool, units: Units | None = None) -> None:
        self.facts = facts = rows.reduce(passes.survey, rows.n_classes, units)
        self.bias, self.units = float(fit_intercept), units
        self.noisy = None if units is None or units.noisy.all() else units.noisy
        self.design: Callable[[Matrix, float], Design] = Design
        self.total = total = facts["classes"].sum()
        mean, squares = facts["sum"] / total, facts["squares"] / total
        # Shifting costs a copy, so it is for columns whose mean would drown their spread.
        self.shift = np.where(fit_intercept & (mean**2 > FAR_FROM_ZERO * squares), mean, 0.0)
        if self.shift.any():
            # The corrected mean of a constant column is exact, so that the column vanishes.
            rest = rows.reduce(passes.moments, units, self.shift)["sum"] / total
            self.shift += (self.shift != 0) * rest
            sums = rows.reduce(passes.moments, units, self.shift)
            mean, squares = sums["sum"] / total, sums["squares"] / total
        self.mean = np.append(mean * fit_intercept, 0.0)
        self.live = squares > 0
        typical = squares[squares > 0].min() if squares.any() else 1.0
        self.scale = np.sqrt(np.append(np.where(squares > 0, squares, typical), 1.0))

    def exposed(self, W: np.ndarray) -> np.ndarray:
        """The weights that meet noise, with zeros for the others."""
        return W if self.noisy is None else W * self.noisy

    def own_squares(self, w: np.ndarray) -> np.ndarray:
        """The square of each weight that belongs to one feature."""
        return w**2

    def cross(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        """The inner product of each row of weights ``U`` with each of ``V``."""
        return U @ V.T

    def inner(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        """The inner product of each row of weights with its counterpart."""
        return np.vecdot(U, V)

    def dot(self, U: np.ndarray, V: np.ndarray) -> float:
        """The inner product of two models."""
        return float(np.vdot(U, V))

    def size(self, gradient: np.ndarray) -> float:
        """The length of a gradient, with each feature scaled to size one."""
        scaled = gradient / self.scale
        return abs(self.dot(scaled, scaled)) ** 0.5
