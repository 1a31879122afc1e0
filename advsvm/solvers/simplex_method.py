"""The best weights on a pool of points, by the simplex method in rational arithmetic.

High moments of near and far points differ by hundreds of orders of magnitude, and the best points
come in close pairs. No floating-point solver can tell such columns apart. There are few rows, so
exact pivots are cheap.
"""

from fractions import Fraction

import numpy as np

from advsvm.spec.interval import EPS, Array

PENALTY = 1e60
"""What an artificial column loses: more than any point could earn for meeting the moments."""

NOISE = 8 * EPS
"""A gain below this share of its terms is the rounding of the table, and not worth a pivot."""

MOST_PIVOTS = 200
"""For one pool. Ten or so for each row are usual, and the limit also ends any cycling."""


class Basis:
    """Maximises ``loss @ weights``, for columns whose first entries add up to 1 and the rest to 0.

    It starts from artificial columns that surround zero. Each column has a label, which is None for
    those.
    """

    def __init__(self, rows: int) -> None:
        self._inverse = _exact(np.eye(rows))
        self._losses = _exact(np.zeros(rows))
        self.labels: list[Array | None] = [None] * rows
        corners = np.eye(rows)
        corners[1:, 0], corners[0] = -1, 1
        for place in range(rows):
            self._pivot(place, self._inverse @ _exact(corners[:, place]), -PENALTY, None)

    @property
    def weights(self) -> Array:
        return self._inverse[:, 0].astype(float)

    @property
    def prices(self) -> Array:
        """Of the rows. The first is the value."""
        return (self._losses @ self._inverse).astype(float)

    def improve(self, table: Array, loss: Array, labels: list[Array | None]) -> float:
        """Pivot until no column gains. Returns the largest gain that there was at the start."""
        magnitudes, first = np.abs(table), None
        lengths = magnitudes.max(axis=0)
        for _ in range(MOST_PIVOTS):
            prices = self.prices
            gain = loss - prices @ table - NOISE * (np.abs(loss) + np.abs(prices) @ magnitudes)
            gain = np.where(np.isfinite(gain), gain, 0)
            first = gain.max() if first is None else first
            best = int((gain / lengths).argmax())
            if gain[best] <= 0:
                break
            direction = self._inverse @ _exact(table[:, best])
            if not len(falling := np.flatnonzero(direction > 0)):
                break
            place = falling[(self._inverse[falling, 0] / direction[falling]).argmin()]
            self._pivot(place, direction, loss[best], labels[best])
        return float(first or 0)

    def _pivot(self, place: int, direction: Array, loss: float, label: Array | None) -> None:
        row = self._inverse[place] / direction[place]
        self._inverse = self._inverse - np.outer(direction, row)
        self._inverse[place], self._losses[place], self.labels[place] = row, Fraction(loss), label


def _exact(array: Array) -> Array:
    return np.vectorize(Fraction, otypes=[object])(array)
