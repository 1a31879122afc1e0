"""``E δ = 0`` and ``E ‖δ‖₂² <= sigma`` on each row.

A row with the pieces ``s`` loses ``sup E max_k (s_k + w_k·δ)``. Any centre ``β`` may be taken from
all ``w_k``, and the upper bounds come from ``a·b <= ‖a‖² / (2r) + r‖b‖² / 2``, which holds for any
``r > 0``. The masses that a `Maximiser` proposes only serve to choose ``β`` and ``r``.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from advsvm.certify.families.candidate import Hints, Maximiser, on_simplex
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.matrices import (
    UNDERFLOW,
    column_blocks,
    gram,
    solve,
    squared_distances,
)
from advsvm.certify.families.moves import Moves, all_but_one_of_each_group
from advsvm.certify.families.rows import Block, Rows, Sums, Survey
from advsvm.certify.families.upper import Loss, RowLoss
from advsvm.spec.interval import EPS, Array, Interval

ROOM = 1 + 2.0**-32
"""``r`` is raised by this factor, lest rounding in a piece far below zero decide the max."""


class VarianceProofs(Proofs):
    """A reply's guide holds the ``distances`` of `VarianceMoves`."""

    degree, plain = 2, True

    def total_loss(
        self, rows: Rows, survey: Survey, loss: Loss, W: Interval, hints: Hints
    ) -> float:
        """The loss sees the weights only through the Gram matrix of their differences."""
        if W.shape[0] == 2:
            variance = gram(W[1:] - W[:1], self.family.matrix).high.item()
            of_rows: RowLoss = partial(two_pieces, max(variance, 0.0))
        elif hints.maximiser is None:
            raise TypeError("A second moment on more than two classes needs a maximiser.")
        else:
            of_rows = self.row_loss(W, hints.maximiser)
        return replace(loss, of_rows=of_rows).total(rows, survey)

    def row_loss(self, W: Interval, maximiser: Maximiser) -> RowLoss:
        """For more than two classes."""
        return partial(under_variance, squared_distances(gram(W)), maximiser)

    def moves(self, n_classes: int, guide: Array | None) -> Moves:
        distances = np.ones((n_classes, n_classes)) if guide is None else np.abs(guide)
        return VarianceMoves(distances * (1 - np.eye(n_classes)))

    def moment(self, moves: Array, masses: Array) -> Array:
        return np.vecdot(np.vecdot(moves, moves), masses)


def two_pieces(variance: float, s: Array, sigma: Array) -> Array:
    """``(h + sqrt(h² + v)) / 2`` for the other piece ``h`` and the variance ``v`` of its noise.

    It is arranged so that nothing cancels.
    """
    h = s[0] + s[1]
    deviation = np.sqrt(sigma) * np.sqrt(variance)
    ratio = deviation / (np.hypot(h, deviation) + np.abs(h) + UNDERFLOW)
    return (np.maximum(h, 0) + deviation * ratio / 2) * (1 + 8 * EPS)


def under_variance(distances: Interval, maximiser: Maximiser, s: Array, sigma: Array) -> Array:
    """``r/2 + max_k s_k + sigma ‖w_k - β‖² / (2r)``, for ``E‖δ‖² <= sigma``.

    With ``β = Σ p_j w_j`` and the squared distances ``D``, ``‖w_k - β‖² = (D p)_k - pᵀD p / 2``.
    """
    high, low = distances.high, np.maximum(distances.low, 0.0)
    rounding = 4 * (len(s) + 2) * EPS
    p = on_simplex(maximiser(s.T, high, sigma))
    reach = high @ p
    r = ROOM * np.sqrt(sigma * (p * reach).sum(axis=0) / 2) + UNDERFLOW
    variance = (p * (low @ p)).sum(axis=0) / 2
    squares = reach * (1 + rounding) - variance * (1 - rounding)
    bound = best_piece(s, squares * (sigma / (2 * r))) + r / 2
    # Far from the margin the masses are lost in rounding. There, take the r that levels the pieces.
    behind = s.max(axis=0) - s
    levelling = np.divide(sigma * squares, 2 * behind, out=np.zeros(s.shape), where=behind > 0)
    r = np.maximum(r, levelling.max(axis=0))
    bound = np.fmin(bound, best_piece(s, squares * (sigma / (2 * r))) + r / 2)
    crude = s.max(axis=0) + np.sqrt(sigma * high.max())  # from Cauchy and Schwarz's inequality
    return np.fmin(bound, crude) * (1 + 4 * EPS)


def best_piece(s: Array, pushes: Array) -> Array:
    """``max_k s_k + pushes_k``, where the non-negative ``pushes`` took a few roundings."""
    return (s + pushes + 4 * EPS * (np.abs(s) + pushes)).max(axis=0)


@dataclass(frozen=True, eq=False)
class VarianceMoves(Moves):
    """Each row moves by ``δ_k = t (u_k - Σ_j p_j u_j)``, for points ``u_k`` that all rows share.

    That costs ``t² Σ_{j<k} p_j p_k ‖u_j - u_k‖²``, and ``t`` is chosen to spend ``sigma`` if the
    squared distances were ``distances``. The moves add ``L u`` to the slope, where ``L`` is the
    Laplacian of the links ``Σ_i weight_i t_i p_ij p_ik``. So the ``u_k`` solve a linear system.
    """

    distances: Array

    def block_sums(self, block: Block, p: Array) -> Sums:
        variance = (p * (self.distances @ p)).sum(axis=0) / 2
        t = np.where(variance > 0, np.sqrt(block.sigma) / np.sqrt(variance), 0.0)
        return {"links": (p * (block.weights * t)) @ p.T}

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        links = sums["links"] * (1 - np.eye(len(self.distances)))
        degrees = links.sum(axis=1)
        free = all_but_one_of_each_group(sums["flows"], degrees)
        if not free.any():  # no mass leaves any label, so the slope is zero
            return 0.0
        laplacian = (np.diag(degrees) - links)[free][:, free]
        system = Interval(laplacian, survey.rounding * np.abs(laplacian))
        products = reduce(add, (gram(solve(system, part[free])) for part in column_blocks(slope)))
        placed = np.eye(len(free))[:, free]  # the other points are zero
        needed = squared_distances(products.map(lambda G: placed @ G @ placed.T)).high
        linked = links > 0
        return (needed[linked] / self.distances[linked]).max() * (1 + 2 * survey.rounding)
