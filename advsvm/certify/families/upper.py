"""The upper bound: the weighted mean worst-case loss of one model.

A row's *pieces* are its scores less that of its label, and for the hinge plus 1 on the wrong
classes. Every worst case grows with each piece, so it is enough to bound those from above.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from advsvm.certify.families import worst_rows
from advsvm.certify.families.candidate import Hints, Maximiser, RowDuals
from advsvm.certify.families.matrices import (
    UNDERFLOW,
    gram,
    row_lengths,
    square_factor,
    squared_distances,
)
from advsvm.certify.families.row_duals import bound_rows
from advsvm.certify.families.rows import Block, Chunk, Layout, Matrix, Rows, Sums, Survey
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
    W: Interval,
    hints: Hints,
) -> float:
    """The objective of the model with these ``scores``, whose weights ``W`` meet the noise."""
    penalty, shifts = 0.0, None
    row_loss: RowLoss = worst_rows.log_loss if log else worst_rows.hinge
    loss = _Loss(scores, 0.0 if log else 1.0, row_loss)
    if not (survey.total_sigma > 0 and W.magnitude.any()):  # noise cannot change the loss
        sums = rows.reduce(survey.layout.fold, loss.total, None)
    elif family.limits is not None:
        sums = rows.reduce(_under_limits, survey.layout, loss, W, hints.duals)
        penalty = survey.total_weight * sums["max_pooled"]
    else:
        if family.kind == "norm":  # if E δ = 0, then any centre may be taken from the weights
            penalty = survey.total_sigma * row_lengths(W, family.q).max()
        elif family.kind == "wasserstein":  # by Hölder's inequality
            penalty = survey.total_sigma * _distances(W, family.q).max()
        elif family.kind == "ball":
            shifts = _distances(W, family.q)
        elif family.kind == "wasserstein2":  # a·δ <= sigma ‖a‖² / (4 price) + price ‖δ‖² / sigma
            price = hints.price if hints.price > 0 else 1.0
            shifts = _distances(W, 2) ** 2 / (4 * price) * (1 + 2 * EPS) + UNDERFLOW
            penalty = survey.total_weight * price
        else:
            loss = replace(loss, of_rows=_under_second_moment(W, family, hints.maximiser))
        sums = rows.reduce(survey.layout.fold, loss.total, shifts)
    # No term is negative, so the errors of the two sums are relative ones.
    return float((sums["loss"] + penalty) / survey.total_weight * (1 + 2 * survey.rounding))


def _distances(W: Interval, q: float) -> Array:
    """No less than ``‖w_j - w_k‖_q`` for each two classes."""
    K = W.shape[0]
    table = np.zeros((K, K))
    for k in range(1, K):  # a class at a time, since the rows may be very long
        table[k - 1, k:] = row_lengths(W[k:] - W[k - 1], q)
    return table + table.T


def _under_second_moment(W: Interval, family: Family, maximiser: Maximiser | None) -> RowLoss:
    """The loss sees the weights only through the Gram matrix of their differences."""
    if W.shape[0] == 2:
        variance = gram(W[1:] - W[:1], family.matrix).high.item()
        return partial(worst_rows.two_pieces, max(variance, 0.0))
    if maximiser is None:
        raise TypeError("A second moment on more than two classes needs a maximiser.")
    if family.kind == "square":
        return partial(worst_rows.under_variance, squared_distances(gram(W)), maximiser)
    positions = square_factor(gram(W[1:] - W[:1], family.matrix))
    positions = np.vstack([np.zeros(W.shape[0] - 1), positions])
    return partial(worst_rows.under_covariance, positions, maximiser)


@dataclass(frozen=True, eq=False)
class _Loss:
    scores: Scores
    margin: float
    of_rows: RowLoss

    def pieces(self, block: Block) -> Array:
        values = self.scores(block.X)
        own = (values.low * block.labels).sum(axis=0)
        leads = values.high - own
        pieces = leads + self.margin + 2 * EPS * (np.abs(leads) + self.margin)
        return pieces * (1 - block.labels)  # the label's own piece is exactly zero

    def total(self, block: Block, shifts: Array | None) -> Sums:
        """A row's pieces are raised by its ``sigma`` times the ``shifts`` of its label."""
        pieces = self.pieces(block)
        if shifts is not None:
            raised = shifts @ block.labels * block.sigma
            pieces += raised + 2 * EPS * (np.abs(pieces) + raised)
        return {"loss": block.weights @ self.of_rows(pieces, block.sigma)}

    def total_under_limits(self, block: Block, W: Interval, duals: RowDuals | None) -> Sums:
        found = bound_rows(block, W, duals)
        pieces = self.pieces(block)
        pieces += found.gains + 2 * EPS * (np.abs(pieces) + np.abs(found.gains))
        losses = self.of_rows(pieces, block.sigma)
        losses = losses + found.prices + EPS * (np.abs(losses) + found.prices)
        return {"loss": block.weights @ np.maximum(losses, 0.0), "max_pooled": found.pooled}


def _under_limits(
    chunk: Chunk,
    layout: Layout,
    loss: _Loss,
    W: Interval,
    duals: Callable[[Chunk], RowDuals | None] | None,
) -> Sums:
    return layout.fold(chunk, loss.total_under_limits, W, duals and duals(chunk))
