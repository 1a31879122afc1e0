"""Pay for what a dual point leaves over, at the proved limits on the adversary's moves.

On each cell the Lagrangian is at most a height plus ``Σ coefficients·excursions``. That sum can be
charged in three ways, all of them true:

- on the cell's box, which raises that cell alone;
- as a tail, if the cell lies far below the highest, so that only a rare move brings it up;
- in expectation, which raises the whole row.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.spec.interval import Array, Interval

FAR_BELOW = 1e8
"""A cell is charged as a tail if it lies so many times its leftover below the highest one."""


@dataclass(frozen=True)
class Leftover:
    """The last axis runs over ``max(δ, 0)``, ``max(-δ, 0)`` and perhaps ``δ²``, by coordinate.

    Rows that are alike may share a proof, so the first axis runs over the ``k`` kinds of row.

    Attributes
    ----------
    coefficients
        Of those excursions, ``(k, cells, ·)``. None is negative.
    surely
        Their limits on each cell, ``(k, cells, ·)``.
    mean, root_mean_square
        Their limits under each row's distribution, ``(k, ·)``.
    pooled
        The limit on their mean over the rows, ``(·,)``.
    empty
        The cells ``(k, cells)`` that hold no point.
    kind
        The kind of each of the ``n`` rows.
    """

    coefficients: Array
    surely: Array
    mean: Array
    root_mean_square: Array
    pooled: Array
    empty: Array
    kind: Array


def charged(heights: Interval, leftover: Leftover, pooled: bool) -> tuple[Array, Array]:
    """Each row's bound from the ``heights`` ``(n, cells)``, and the cell that sets it."""
    empty, kind = leftover.empty[leftover.kind], leftover.kind
    alone = np.where(empty, -np.inf, heights.high)
    on_boxes = (heights + _sum(leftover.coefficients, leftover.surely)[kind]).high
    on_boxes = np.where(empty, -np.inf, on_boxes)

    # A cell that its box keeps below the highest one needs no further charge.
    top = alone.max(axis=1)
    unsettled = ~(on_boxes <= top[:, None])
    far, tails = _tails(top[:, None] - alone, leftover, unsettled)
    charge = tails + _in_expectation(leftover, unsettled & ~far)
    in_expectation = np.where(charge.mid == 0, top, (charge + top).high)

    boxes_win = on_boxes.max(axis=1) < in_expectation
    if pooled:  # a pooled charge covers all rows or none
        boxes_win = np.full_like(boxes_win, on_boxes.max(axis=1).sum() < in_expectation.sum())
    bound = np.where(boxes_win, on_boxes.max(axis=1), in_expectation)
    return bound, np.where(boxes_win, on_boxes.argmax(axis=1), alone.argmax(axis=1))


def _tails(depth: Array, leftover: Leftover, unsettled: Array) -> tuple[Array, Interval]:
    """The far cells, and each row's charge for them: ``E max(u - depth, 0) <= E u² / 4 depth``."""
    size = _sum(leftover.coefficients, leftover.root_mean_square[:, None])[leftover.kind]
    far = unsettled & (depth > FAR_BELOW * size.high)
    tails = size * size / (4 * Interval.rounded(depth))
    return far, Interval(np.where(far, tails.high, 0)).sum(axis=1)


def _in_expectation(leftover: Leftover, cells: Array) -> Interval:
    """Each row's charge for the marked cells ``(n, cells)``, at their largest coefficients."""
    marked, (rows, columns) = np.zeros(leftover.empty.shape, bool), np.nonzero(cells)
    marked[leftover.kind[rows], columns] = True
    largest = np.where(marked[..., None], leftover.coefficients, 0).max(axis=1)
    largest = np.where(leftover.mean == 0, 0, largest)
    # A pooled limit holds only for the mean over the rows, so they must all pay the same price.
    by_pool = leftover.pooled < leftover.mean.max(axis=0)
    largest = np.where(by_pool, largest.max(axis=0), largest)
    return _sum(largest, np.where(by_pool, leftover.pooled, leftover.mean))[leftover.kind]


def _sum(coefficients: Array, limits: Array) -> Interval:
    """``Σ coefficients·limits``, where a coefficient of zero costs nothing however far it acts."""
    if not np.isfinite(limits).all():
        limits = np.where(coefficients == 0, 0, limits)
    return Interval.rounded(np.vecdot(coefficients, limits), coefficients.shape[-1])
