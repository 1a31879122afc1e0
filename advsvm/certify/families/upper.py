"""The upper bound: the weighted mean worst-case loss of one model.

A row's *pieces* are its scores less that of its label, and for the hinge plus 1 on the wrong
classes. Every worst case grows with each piece, so it is enough to bound those from above. What the
adversary adds is bounded in ``kinds/``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.rows import Block, Rows, Sums, Survey
from advsvm.spec.arrays import Matrix
from advsvm.spec.interval import EPS, Array, Interval

RowLoss = Callable[[Array, Array], Array]
"""From the pieces ``(K, n)`` and each row's ``sigma`` to a bound on each row's loss."""


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores ``weights @ x + offsets`` of a centred row ``x``."""

    weights: Interval
    offsets: Interval

    @classmethod
    def of(cls, weights: Interval, intercepts: Array, centre: Array | None) -> "Scores":
        if centre is None:
            return cls(weights, Interval(intercepts))
        # These terms cancel, so the products are formed exactly, and their sum is rounded once.
        columns = np.flatnonzero(centre)
        terms = [intercepts[:, None]]
        for weight_part in _halves(weights.mid[:, columns]):
            terms += [weight_part * centre_part for centre_part in _halves(centre[columns])]
        parts = np.hstack(terms)
        if not np.abs(parts).sum() < np.inf:
            return cls(weights, Interval(np.full(len(parts), np.nan)))
        offsets = [math.fsum(row) for row in parts.tolist()]
        return cls(weights, Interval.rounded(np.array(offsets)))

    def __call__(self, X: Matrix) -> Interval:
        """Of shape ``(K, n)``."""
        W, offsets = self.weights, self.offsets
        products = X.shape[1] if isinstance(X, np.ndarray) else np.diff(X.indptr).max(initial=0)
        rounding = (products + 2) * EPS  # the centre and the offset each add an operation
        mid = np.add(W.mid @ X.T, offsets.mid[:, None], order="C")
        offset_errors = rounding * np.abs(offsets.mid) + offsets.radius
        errors = (rounding * np.abs(W.mid) + W.radius) @ abs(X).T
        return Interval(mid, np.add(errors, offset_errors[:, None], order="C"))


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits that add up to ``values``, whose products are exact (Veltkamp)."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def hinge(s: Array, sigma: Array) -> Array:
    """With no noise."""
    return s.max(axis=0)


def log_loss(s: Array, sigma: Array) -> Array:
    """With no noise. The sum is between 1 and ``K``, so its logarithm has an absolute error."""
    top = s.max(axis=0)
    rest = np.log(np.exp(s - top).sum(axis=0))
    return (top + rest) * (1 + 4 * EPS) + 4 * len(s) * EPS


@dataclass(frozen=True, eq=False)
class Loss:
    """The loss of a model with these ``scores``, given a bound ``of_rows`` on that of each row."""

    scores: Scores
    margin: float
    of_rows: RowLoss

    @classmethod
    def without_noise(cls, scores: Scores, log: bool) -> "Loss":
        return cls(scores, 0.0, log_loss) if log else cls(scores, 1.0, hinge)

    def pieces(self, block: Block) -> Array:
        """No less than the pieces, ``(K, n)``."""
        values = self.scores(block.X)
        own = (values.low * block.labels).sum(axis=0)
        leads = values.high - own
        pieces = leads + self.margin + 2 * EPS * (np.abs(leads) + self.margin)
        return pieces * (1 - block.labels)  # the label's own piece is exactly zero

    def total(self, rows: Rows, survey: Survey, shifts: Array | None = None) -> float:
        """The weighted sum. A row's pieces are raised by its ``sigma`` times ``shifts[label]``."""
        return rows.reduce(survey.layout.fold, self._block_total, shifts)["loss"]

    def _block_total(self, block: Block, shifts: Array | None) -> Sums:
        pieces = self.pieces(block)
        if shifts is not None:
            raised = shifts @ block.labels * block.sigma
            pieces += raised + 2 * EPS * (np.abs(pieces) + raised)
        return {"loss": block.weights @ self.of_rows(pieces, block.sigma)}
