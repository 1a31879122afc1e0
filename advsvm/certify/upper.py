"""The upper bound, from any dual point.

Let each multiplier lie in the dual cone of its constraint. Every distribution that meets the spec
then has, by weak duality,

    E loss  <=  E [ loss + Σ multiplier·slack ].

On each cell, the bracket is at most a polynomial in the move ``δ``. If that is a paraboloid, the
bound is its vertex. Otherwise squares are added to it, until it is a constant plus what is left
over: a slope, and perhaps some curvature. A good dual point leaves next to nothing over. Whatever
it leaves is charged at the proved room for ``δ``, so a poor one gives a poor bound, but never a
false one.
"""

from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.budget import FORGIVEN_SLOPE, INDEFINITE, cancels
from advsvm.certify.candidate import DualPoint, known
from advsvm.certify.cells import Cells, cut_into_cells
from advsvm.certify.charges import Leftover, charged
from advsvm.certify.dual_cones import semidefinite
from advsvm.certify.expansion import Expansion
from advsvm.certify.lagrangian import Polynomial, majorise, total
from advsvm.certify.positivity import Faces, without_higher_terms
from advsvm.certify.quadratic import as_matrices, complete_squares, diagonal_bound, secants, vertex
from advsvm.certify.room import Room, find_room
from advsvm.spec.interval import EPS, Array, Interval, where
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition, Constraint
from advsvm.spec.walks import parents_first


@dataclass(frozen=True)
class Upper:
    """``value`` ``(n,)`` bounds each row's worst case; under a pooled budget, only in the mean.

    ``rounding`` is the rounding error of the piece of the loss that sets each value, at the centre
    and over the moves that the moments allow. A box, which may dwarf them, is left out.
    """

    value: Array
    rounding: Array


def upper_bound(problem: Problem, dual: DualPoint) -> Upper:
    with np.errstate(all="ignore"):
        cells = cut_into_cells(problem, dual.cut)
        pieces = _pieces_at_origins(problem, cells, dual)
        group = np.arange(problem.n)
        if dual.by_group:
            first, group = problem.loss.groups(problem.n)
            plain = not (dual.lifted or problem.loss.features)
            if not (plain and rows_are_alike(problem, cells, dual.centre)):
                return Upper(np.full(problem.n, np.inf), np.zeros(problem.n))
            problem, dual = problem.take(first), replace(dual, centre=dual.centre[first])
        value, rounding = _bound(problem, cells, dual, pieces, group)
        return Upper(np.where(np.isnan(value), np.inf, value), rounding)


def _pieces_at_origins(problem: Problem, cells: Cells, dual: DualPoint) -> Interval:
    """The affine part of each cell's piece, at the point from which its moves are measured."""
    if dual.lifted:
        return problem.loss.scores(dual.lifted.origin)[:, np.arange(cells.count), cells.piece]
    return problem.loss.scores(dual.centre[:, None])[:, 0, cells.piece]


def _bound(
    problem: Problem, cells: Cells, dual: DualPoint, pieces: Interval, group: Array
) -> tuple[Array, Array]:
    """The two fields of `Upper`. ``group`` gives each row's place in ``dual``."""
    at_centre = problem.enclose(dual.centre[:, None])
    at_origin = problem.enclose(dual.lifted.origin) if dual.lifted else at_centre
    expansion = Expansion(dual.lifted.monomials, cells, at_origin) if dual.lifted else None
    # The features, and the regions of a probability, belong to the loss.
    weights = _feature_weights(problem, cells) | _condition_weights(cells.regions, dual)
    own = majorise(weights, dual, cells, at_origin, expansion)
    weights = _moment_weights(problem, dual) | _condition_weights(cells.support, dual)
    adversary = majorise(weights, dual, cells, at_origin, expansion)
    zero = Interval(np.zeros((problem.n, cells.count)))

    lagrangian = Polynomial(slopes=problem.loss.slope_terms(cells.piece)) + own + adversary
    complete = dual.added_curvature is None and dual.secants is None and dual.lifted is None
    if complete and (rise := vertex(lagrangian)) is not None:
        tops = _or_infinite(pieces + total([zero, rise, *lagrangian.constants])[group]).high
        return tops.max(axis=1), _of_cell(pieces.radii, tops.argmax(axis=1))

    loss = Polynomial(slopes=[problem.loss.slopes()[:, cells.piece]]) + own
    room = find_room(problem, cells, at_centre, polytopes=True)
    if dual.lifted and expansion:
        faces = Faces(expansion, cells, room, dual.centre, dual.lifted.origin)
        lagrangian = without_higher_terms(loss + adversary, dual.lifted, faces)
    else:
        lagrangian = _without_concave_part(loss + adversary, dual, room)
    heights = _or_infinite(pieces + total([zero, *lagrangian.constants])[group])
    value, highest = charged(heights, _leftover(lagrangian, loss, room, group), problem.pooled)
    spread = np.where(np.isfinite(room.spread), room.spread, 0)[:, None]
    over_moves = EPS * np.vecdot(np.abs(loss.slopes[0].mid), spread)[group]
    rounding = pieces.radii + over_moves
    if problem.loss.features:
        rounding = rounding + np.nan_to_num(total([zero, *own.constants]).radii, posinf=0)
    return value, _of_cell(rounding, highest)


def _of_cell(values: Array, cell: Array) -> Array:
    return values[np.arange(len(cell)), cell]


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


def _without_concave_part(lagrangian: Polynomial, dual: DualPoint, room: Room) -> Polynomial:
    """Add terms that are not negative, and that cancel the quadratic part as far as they can."""
    matrices = lagrangian.matrices + as_matrices(lagrangian.curvatures, room.low.shape[-1])
    lagrangian = Polynomial(lagrangian.constants, lagrangian.slopes, matrices)
    if dual.secants is not None:
        lagrangian += secants(dual.secants, room)
    if lagrangian.matrices:
        lagrangian += complete_squares(lagrangian, dual.added_curvature, room)
    return lagrangian


def _leftover(lagrangian: Polynomial, loss: Polynomial, room: Room, group: Array) -> Leftover:
    """The slopes and the curvature that remain, and the limits on what they multiply."""
    slope = total(lagrangian.slopes)
    rise, fall = np.maximum(slope.mid + slope.radius, 0), np.maximum(slope.radius - slope.mid, 0)
    no_ceiling, no_floor = np.isinf(room.up)[:, None], np.isinf(room.down)[:, None]
    if no_ceiling.any() or no_floor.any():
        zero = _counts_as_zero(slope, lagrangian, loss)
        rise, fall = np.where(zero & no_ceiling, 0, rise), np.where(zero & no_floor, 0, fall)

    above, below = np.maximum(room.high, 0), np.maximum(-room.low, 0)
    up, down, square = room.each_row.up, room.each_row.down, room.each_row.square
    if room.low.shape[1] == 1:  # one cell has one slope, so only the mean move counts
        up = np.minimum(up, np.maximum(room.mean_high, 0))
        down = np.minimum(down, np.maximum(-room.mean_low, 0))
    deviation = Interval.rounded(np.sqrt(square)).high
    excursions = [
        (rise, above, up, deviation, room.pooled.up),
        (fall, below, down, deviation, room.pooled.down),
    ]
    if lagrangian.matrices:
        bend = np.maximum(diagonal_bound(lagrangian.matrices, room), 0)
        furthest = Interval.rounded(np.maximum(above, below) ** 2).high
        excursions.append((bend, furthest, square, square + np.inf, room.pooled.square))
    coefficients, surely, mean, root_mean_square, pooled = zip(*excursions)
    return Leftover(
        np.concatenate([np.broadcast_to(c, room.low.shape) for c in coefficients], axis=-1),
        np.concatenate(surely, axis=-1),
        np.concatenate(mean, axis=-1),
        np.concatenate(root_mean_square, axis=-1),
        np.concatenate(pooled, axis=-1),
        room.empty,
        group,
    )


def _feature_weights(problem: Problem, cells: Cells) -> dict[Node, Interval]:
    loss = problem.loss
    return {loss.features: loss.C[:, cells.piece]} if loss.features else {}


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


def rows_are_alike(problem: Problem, cells: Cells, centre: Array) -> bool:
    """Whether the constraints say the same of ``δ`` on every row, so that a proof carries over.

    A slack is a function of its largest affine parts, and of the fixed factors in its products.
    Each affine part is its value at the centre plus a linear map of ``δ``, and that map too depends
    only on those factors. So rows on which all these values agree have the same slacks.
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
