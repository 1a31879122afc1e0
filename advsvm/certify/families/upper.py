"""The upper bound: the weighted mean worst-case loss of one model.

A row's *pieces* are its scores less that of its label, and for the hinge plus 1 on the wrong
classes. Every worst case grows with each piece, so it is enough to bound those from above.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from advsvm.certify.families import worst_rows
from advsvm.certify.families.candidate import Maximiser
from advsvm.certify.families.matrices import gram, row_lengths, square_factor, squared_distances
from advsvm.certify.families.rows import Block, Matrix, Rows, Sums, Survey
from advsvm.spec.family import Family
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


def upper_bound(
    rows: Rows,
    survey: Survey,
    family: Family,
    log: bool,
    scores: Scores,
    W: Array,
    maximiser: Maximiser | None,
) -> float:
    """The objective of the model with these ``scores``, whose weights ``W`` meet the noise."""
    penalty = 0.0
    row_loss: RowLoss = worst_rows.log_loss if log else worst_rows.hinge
    # Noise cannot change the loss of the model W = 0.
    if survey.total_sigma > 0 and W.any():
        if family.kind in ("norm", "wasserstein"):
            penalty = survey.total_sigma * _steepest_slope(W, family)
        else:
            row_loss = _under_second_moment(W, family, maximiser)
    margin = 0.0 if log else 1.0
    total = rows.reduce(survey.layout.fold, _total_loss, scores, margin, row_loss)["loss"]
    # No term is negative, so the errors of the two sums are relative ones.
    return float((total + penalty) / survey.total_weight * (1 + 2 * survey.rounding))


def _steepest_slope(W: Array, family: Family) -> float:
    """What a unit of ``E‖δ‖_p`` can add to the loss, by Hölder's inequality.

    The loss rises by at most ``max_k (w_k - w_y)·δ``. If ``E δ = 0``, then ``w_y`` drops out.
    """
    if family.kind == "norm":
        return row_lengths(Interval(W), family.q).max()
    steepest = [row_lengths(Interval(W[k:] - W[k - 1]), family.q).max() for k in range(1, len(W))]
    return np.max(steepest) * (1 + EPS)


def _under_second_moment(W: Array, family: Family, maximiser: Maximiser | None) -> RowLoss:
    """The loss sees the weights only through the Gram matrix of their differences."""
    if len(W) == 2:
        variance = gram(Interval.rounded(W[1:] - W[:1]), family.matrix).high.item()
        return partial(worst_rows.two_pieces, max(variance, 0.0))
    if maximiser is None:
        raise TypeError("A second moment on more than two classes needs a maximiser.")
    if family.kind == "square":
        return partial(worst_rows.under_variance, squared_distances(gram(Interval(W))), maximiser)
    positions = square_factor(gram(Interval.rounded(W[1:] - W[:1]), family.matrix))
    positions = np.vstack([np.zeros(len(W) - 1), positions])
    return partial(worst_rows.under_covariance, positions, maximiser)


def _total_loss(block: Block, scores: Scores, margin: float, row_loss: RowLoss) -> Sums:
    values = scores(block.X)
    own = (values.low * block.labels).sum(axis=0)
    leads = values.high - own
    pieces = leads + margin + 2 * EPS * (np.abs(leads) + margin)
    pieces *= 1 - block.labels  # the label's own piece is exactly zero
    return {"loss": block.weights @ row_loss(pieces, block.sigma)}
