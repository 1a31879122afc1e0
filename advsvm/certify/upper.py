"""The upper bound, from any dual point.

Let each multiplier lie in the dual cone of its constraint. Every distribution that meets the spec
then has, by weak duality,

    E loss  <=  E [ loss + Σ multiplier·slack ].

On each cell, the bracket is at most a polynomial in the move ``δ``. If that is a paraboloid, the
bound is its vertex. Otherwise it is a constant plus what is left over: a slope, and perhaps some
curvature. A good dual point leaves next to nothing over. Whatever it leaves is charged at the
proved room for ``δ``, so a poor one gives a poor bound, but never a false one.
"""

from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.budget import FORGIVEN_SLOPE, INDEFINITE, cancels
from advsvm.certify.candidate import DualPoint, known
from advsvm.certify.cells import Cells, cut_into_cells
from advsvm.certify.dual_cones import semidefinite
from advsvm.certify.lagrangian import Polynomial, majorise, total
from advsvm.certify.quadratic import as_matrices, complete_squares, diagonal_bound, secants, vertex
from advsvm.certify.room import Room, find_room
from advsvm.spec.interval import Array, Interval, where
from advsvm.spec.nodes import Node, parents_first
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition, Constraint


@dataclass(frozen=True)
class Upper:
    """``value`` ``(n,)`` bounds each row's worst case; under a pooled budget, only in the mean.

    ``rounding`` is the rounding error of the piece of the loss that sets each value.
    """

    value: Array
    rounding: Array


@dataclass(frozen=True)
class _Leftover:
    """On each cell, the Lagrangian is at most the piece at the centre, ``constant``, and a sum.

    That sum is ``Σ coefficients·excursions``, over the excursions ``max(δ, 0)``, ``max(-δ, 0)``
    and perhaps ``δ²`` of each coordinate. These are at most ``surely`` on the cell, ``each_row`` in
    expectation, and ``pooled`` in the mean over the rows. The last axis runs over the excursions.
    """

    constant: Interval
    coefficients: Array
    surely: Array
    each_row: Array
    pooled: Array
    empty: Array


def upper_bound(problem: Problem, dual: DualPoint) -> Upper:
    with np.errstate(all="ignore"):
        cells = cut_into_cells(problem, dual.kinks)
        pieces = problem.loss.scores(dual.centre[:, None])[:, 0, cells.piece]
        rows: Array | slice = slice(None)
        if dual.by_kind:
            first, rows = problem.loss.kinds(problem.n)
            if not _rows_are_alike(problem, cells, dual.centre):
                return Upper(np.full(problem.n, np.inf), np.zeros(problem.n))
            problem, dual = problem.take(first), replace(dual, centre=dual.centre[first])
        value, highest = _bound(problem, cells, dual, pieces, rows)
        rounding = np.take_along_axis(pieces.radii, highest[:, None], axis=1)[:, 0]
        return Upper(np.where(np.isnan(value), np.inf, value), rounding)


def _bound(
    problem: Problem, cells: Cells, dual: DualPoint, pieces: Interval, rows: Array | slice
) -> tuple[Array, Array]:
    """Each row's bound, and the cell that sets it. ``rows`` gives each row's place in ``dual``."""
    at_centre = problem.enclose(dual.centre[:, None])
    # The regions of a probability belong to the loss, and the rest to the adversary.
    regions = majorise(_condition_weights(cells.regions, dual), dual, cells, at_centre)
    weights = _moment_weights(problem, dual) | _condition_weights(cells.support, dual)
    adversary = majorise(weights, dual, cells, at_centre)
    zero = Interval(np.zeros((problem.n, cells.count)))

    lagrangian = Polynomial(slopes=problem.loss.slope_terms(cells.piece)) + regions + adversary
    complete = dual.ridge is None and dual.secants is None
    if complete and (rise := vertex(lagrangian)) is not None:
        tops = _or_infinite(pieces + total([zero, rise, *lagrangian.constants])[rows]).high
        return tops.max(axis=1), tops.argmax(axis=1)

    loss = Polynomial(slopes=[problem.loss.slopes()[:, cells.piece]]) + regions
    leftover = _leftover(loss, adversary, dual, find_room(problem, cells, at_centre))
    heights = where(leftover.empty[rows], -np.inf, _or_infinite(pieces + leftover.constant[rows]))
    return _charged(heights, leftover, rows, problem.pooled)


def _or_infinite(heights: Interval) -> Interval:
    """An overflow proves nothing, whichever way it went."""
    return where(np.isfinite(heights.high), heights, np.inf)


def dual_feasible(c: Constraint, multiplier: Array) -> tuple[Array, Array]:
    """The multiplier ``(n, cells, size)`` in its dual cone, and where ``(n, cells)`` it was not."""
    multiplier = known(multiplier)
    if c.relation == "==":
        return multiplier, np.zeros(multiplier.shape[:2], bool)
    if not c.semidefinite:
        return np.maximum(multiplier, 0), np.any(multiplier < 0, axis=-1)
    matrices, defect = semidefinite(multiplier.reshape(*multiplier.shape[:2], *c.slack.shape))
    return matrices.reshape(multiplier.shape), ~(defect <= INDEFINITE)


def _leftover(loss: Polynomial, adversary: Polynomial, dual: DualPoint, room: Room) -> _Leftover:
    n, cells, d = room.low.shape
    lagrangian = loss + adversary
    lagrangian.matrices += as_matrices(lagrangian.curvatures, d)
    if dual.secants is not None:
        lagrangian += secants(dual.secants, room)
    if lagrangian.matrices:
        lagrangian += complete_squares(lagrangian, dual.ridge)

    slope = total(lagrangian.slopes)
    rise, fall = np.maximum(slope.mid + slope.radius, 0), np.maximum(slope.radius - slope.mid, 0)
    no_ceiling, no_floor = np.isinf(room.up)[:, None], np.isinf(room.down)[:, None]
    if no_ceiling.any() or no_floor.any():
        zero = _counts_as_zero(slope, lagrangian, loss)
        rise, fall = np.where(zero & no_ceiling, 0, rise), np.where(zero & no_floor, 0, fall)

    above, below = np.maximum(room.high, 0), np.maximum(-room.low, 0)
    up, down = room.each_row.up, room.each_row.down
    if cells == 1:  # the whole row has one slope, so only its mean move counts
        up = np.minimum(up, np.maximum(room.mean_high, 0))
        down = np.minimum(down, np.maximum(-room.mean_low, 0))
    parts = [(rise, above, up, room.pooled.up), (fall, below, down, room.pooled.down)]
    if lagrangian.matrices:
        bend = np.maximum(diagonal_bound(lagrangian.matrices, room), 0)
        furthest = Interval.rounded(np.maximum(above, below) ** 2).high
        parts.append((bend, furthest, room.each_row.square, room.pooled.square))
    constant = total([Interval(np.zeros((n, cells))), *lagrangian.constants])
    coefficients, surely, each_row, pooled = zip(*parts)
    return _Leftover(
        constant,
        np.concatenate([np.broadcast_to(c, (n, cells, d)) for c in coefficients], axis=-1),
        np.concatenate(surely, axis=-1),
        np.concatenate(each_row, axis=-1),
        np.concatenate(pooled, axis=-1),
        room.empty,
    )


def _moment_weights(problem: Problem, dual: DualPoint) -> dict[Node, Interval]:
    """A moment has one multiplier for all cells, and a pooled moment for all rows too."""
    return {
        c.slack: Interval(dual_feasible(c, dual.multipliers[c][: 1 if c.pooled else None, :1])[0])
        for c in problem.moments
        if c in dual.multipliers
    }


def _condition_weights(conditions: list[Condition], dual: DualPoint) -> dict[Node, Interval]:
    """A condition may be priced only on the cells that it binds."""
    weights = {}
    for condition in conditions:
        c = condition.constraint
        if c in dual.multipliers:
            multiplier = np.where(condition.binds, dual.multipliers[c], 0.0)
            weights[c.slack] = Interval(dual_feasible(c, multiplier)[0])
    return weights


def _counts_as_zero(slope: Interval, lagrangian: Polynomial, loss: Polynomial) -> Array:
    """The first allowance: a slope that cancels to rounding, where nothing limits the move."""
    terms = sum(np.abs(term.mid) for term in lagrangian.slopes)
    own = np.abs(total(loss.slopes).mid).max(axis=1, keepdims=True)
    own = np.where(own > 0, own, own.max(axis=2, keepdims=True))
    return cancels(slope, np.asarray(terms)) & (slope.magnitude <= FORGIVEN_SLOPE * own)


def _charged(
    heights: Interval, leftover: _Leftover, rows: Array | slice, pooled: bool
) -> tuple[Array, Array]:
    """Each row's bound, and the cell that sets it.

    A cell's leftover can be charged on its own box, which raises that cell alone, or in
    expectation, which raises the whole row. Both are true, so we take the cheaper.
    """
    top = heights.high.max(axis=1)
    on_boxes = np.where(np.isneginf(heights.mid), -np.inf, np.inf)
    if np.isfinite(leftover.surely).any() or not leftover.coefficients.all():
        on_boxes = (heights + _charge(leftover.coefficients, leftover.surely)[rows]).high
    # A cell that its box keeps below the highest one needs no further charge.
    unsettled = ~(on_boxes <= top[:, None]) & ~leftover.empty[rows]
    if not isinstance(rows, slice):  # rows of one kind share their charge
        by_kind = np.zeros(leftover.empty.shape, bool)
        by_kind[rows[np.nonzero(unsettled)[0]], np.nonzero(unsettled)[1]] = True
        unsettled = by_kind
    steepest = np.where(unsettled[..., None], leftover.coefficients, 0).max(axis=1)
    shared = leftover.pooled < leftover.each_row.max(axis=0)
    steepest = np.where(shared, steepest.max(axis=0), steepest)
    charge = _charge(steepest, np.where(shared, leftover.pooled, leftover.each_row))[rows]
    in_expectation = np.where(charge.mid == 0, top, (charge + top).high)
    boxed = np.where(leftover.empty[rows], -np.inf, on_boxes).max(axis=1)
    cheaper = boxed < in_expectation
    if pooled:  # a pooled charge covers all rows or none
        cheaper = np.full_like(cheaper, cheaper.all())
    highest = np.where(cheaper, on_boxes.argmax(axis=1), heights.high.argmax(axis=1))
    return np.where(cheaper, boxed, in_expectation), highest


def _charge(coefficients: Array, limits: Array) -> Interval:
    """``Σ coefficients·limits``, where a coefficient of zero costs nothing however far it acts."""
    if not np.isfinite(limits).all():
        limits = np.where(coefficients == 0, 0, limits)
    return Interval.rounded(np.vecdot(coefficients, limits), coefficients.shape[-1])


def _rows_are_alike(problem: Problem, cells: Cells, centre: Array) -> bool:
    """Whether the constraints say the same of ``δ`` on every row, so that a proof carries over.

    The walks down a tree read only the values at the centre of its largest affine parts, and of
    the fixed factors in its products.
    """
    constraints = [*problem.moments, *(condition.constraint for condition in cells.conditions)]
    slacks = [c.slack for c in constraints]
    nodes = parents_first(slacks, lambda node: node.args if node.random else ())
    parts = [slack for slack in slacks if slack.affine]
    parts += [arg for node in nodes if not node.affine for arg in node.args if arg.affine]
    products = [
        node for node in nodes if node.random and node.op in ("multiply", "divide", "matmul")
    ]
    parts += [arg for node in products for arg in node.args if not arg.random]
    at_centre = problem.enclose(centre[:, None])
    values = [at_centre(part) for part in parts]
    return all((v.mid == v.mid[:1]).all() and (v.radii == v.radii[:1]).all() for v in values)
