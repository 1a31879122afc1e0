"""Units for a problem: a centre and a typical step for each coordinate of each row.

A solver sees only ``u``, where ``xbar = centre + step * u``. A step is a power of two, so that
the change of units rounds nothing.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.cells import cut_into_cells
from advsvm.certify.room import Room, find_room
from advsvm.reformulate.means import StatedMeans, stated_means
from advsvm.reformulate.reach import reach
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

CRAMPED = 64
"""A move that is this many times shorter than the room for it only shows that a face is near."""

SKEW = 8
"""A mean near an edge bounds the mean move. Rare moves go further, so allow this factor more."""


@dataclass(frozen=True)
class Scaling:
    """Arrays ``(n, d)``. A step of 0 cannot move. The centre is the mean where that is stated."""

    centre: Array
    step: Array
    means: StatedMeans

    def in_steps(self, moves: Array) -> Array:
        """Moves ``(n, m, d)`` in units of the step, and zero where nothing can move."""
        return moves / np.where(self.step > 0, self.step, np.inf)[:, None]


def power_of_two(lengths: Array) -> Array:
    with np.errstate(divide="ignore"):
        return 2 ** np.round(np.log2(lengths))


def room_about(problem: Problem, centre: Array) -> Room:
    return find_room(problem, cut_into_cells(problem), problem.enclose(centre[:, None]))


def choose_scaling(problem: Problem, roomy: bool = False) -> Scaling:
    """If ``roomy``, a face next to the mean does not shorten a step by more than ``CRAMPED``."""
    means = stated_means(problem)
    centre = np.where(means.fixed, means.value, problem.X)
    room = room_about(problem, centre)
    curved = _measures_of_spread(problem)
    if means.fixed.all():
        spread = reach(problem, centre, curved, (1, -1))
    else:
        moved, spread = _free_centre(problem, centre, room, ~means.fixed)
        if (moved != centre).any():
            centre, room = moved, room_about(problem, moved)
    # An equation may demand its spread, however near the edge is.
    roomy |= any(c.relation == "==" for c in curved)
    with np.errstate(all="ignore"):
        steps = _steps(problem, centre, means.fixed, room, spread, roomy)
    return Scaling(centre, power_of_two(steps), means)


def _measures_of_spread(problem: Problem) -> list[Constraint]:
    """The curved moments. A probability only tells where its edge is, so it is a last resort."""
    curved = [c for c in problem.moments if c.curved]
    return [c for c in curved if "indicator" not in c.slack.uses] or curved


def _free_centre(problem: Problem, x: Array, room: Room, free: Array) -> tuple[Array, Array]:
    """The nearest point to ``x`` that may be a mean, or if that is cramped the middle of all such.

    Also returns the spread that the moments allow there.
    """
    curved = _measures_of_spread(problem)

    def allowed(move: Array) -> Array:
        move = np.clip(move, room.low.min(axis=1), room.high.max(axis=1))
        return x + np.where(free & np.isfinite(move), move, 0)

    nearest = allowed(np.clip(0, room.mean_low, room.mean_high))
    spread, width = reach(problem, nearest, curved, (1, -1)), room.mean_high - room.mean_low
    ranged = free & np.isfinite(width)
    cramped = (ranged & ((spread < width / CRAMPED) | np.isinf(spread))).any(axis=1, keepdims=True)
    if not (curved and cramped.any()):
        return nearest, spread
    with np.errstate(invalid="ignore"):
        middle = allowed(np.where(ranged, (room.mean_low + room.mean_high) / 2, nearest - x))
    wider = reach(problem, middle, curved, (1, -1))
    better = cramped & ((wider >= spread) | np.isinf(spread)).all(axis=1, keepdims=True)
    return np.where(better, middle, nearest), np.where(better, wider, spread)


def _steps(
    problem: Problem, centre: Array, fixed: Array, room: Room, spread: Array, roomy: bool
) -> Array:
    """The spread that the moments allow. The support may cut it, and a free mean may add to it."""
    limit = np.maximum(room.up, room.down)
    step = np.minimum(spread, np.maximum(SKEW * limit, spread / CRAMPED if roomy else 0))

    no_moment = np.isinf(spread)
    # The centre is next to the edge of a moment's range, and the mean may go far the other way.
    lopsided = ~fixed & (limit > CRAMPED * spread)
    if (no_moment | lopsided).any():
        wanted = _wanted(problem, centre, fixed)
        known = np.where(no_moment, 0, step)
        step = np.where(lopsided & np.isfinite(wanted), np.maximum(step, wanted), step)
        step = np.where(no_moment, _support_step(problem, centre, wanted, limit, known), step)

    step = np.where(np.isfinite(step), step, 1.0)
    width = room.high.max(axis=1) - room.low.min(axis=1)
    step = np.where(width > 0, np.minimum(step, width / 2), step)
    return np.where(limit > 0, step, 0)


def _support_step(
    problem: Problem, centre: Array, wanted: Array, limit: Array, known: Array
) -> Array:
    """Where no moment sets a scale: as far as is ``wanted``, unless a face next to x cuts it short.

    In that case the step is what it takes to change the loss, within the proved ``limit``.
    """
    natural = np.minimum(_to_next_piece(problem, centre, known), limit)
    if all(c.slack.affine for c in problem.support):  # a flat face has no size of its own
        natural = np.where(natural == limit, np.minimum(limit, CRAMPED**2 * wanted), natural)
    cut_short = np.isfinite(natural) & (CRAMPED**2 * wanted < natural)
    return np.where(np.isinf(wanted) | cut_short, natural, wanted)


def _wanted(problem: Problem, centre: Array, fixed: Array) -> Array:
    """How far a coordinate can move to raise the loss, or both ways if its mean is fixed."""
    walls = [c for c in problem.constraints if c.relation != "==" or (c.moments and c.curved)]
    walls = [c for c in walls if "indicator" not in c.slack.uses]
    up, down = (reach(problem, centre, walls, (sign,)) for sign in (1, -1))
    nearer, further = np.minimum(up, down), np.maximum(up, down)
    if (
        problem.loss.symbolic or problem.loss.features
    ):  # either way may raise it, and the rows' spread is a fair guess
        free = np.where(np.isfinite(further), further, np.maximum(nearer, problem.X.std(axis=0)))
        return np.where(fixed, nearer, free)
    slopes = problem.loss.slopes().mid
    rising, falling = (slopes > 0).any(axis=1), (slopes < 0).any(axis=1)
    wanted = np.maximum(np.where(rising, up, 0), np.where(falling, down, 0))
    return np.where(
        fixed & (not problem.loss.probability), nearer, np.where(wanted > 0, wanted, np.inf)
    )


def _to_next_piece(problem: Problem, centre: Array, known: Array) -> Array:
    """Where the adversary sets no scale: far enough to reach a region, or to change the loss."""
    loss = problem.loss
    if loss.probability:
        edges = [region.constraint for region in loss.regions]
        return np.minimum(*(reach(problem, centre, edges, (sign,)) for sign in (1, -1)))
    if loss.symbolic or loss.features:
        return np.full(centre.shape, np.inf)
    slopes, scores = loss.slopes().mid, loss.heights(centre)
    gaps = scores.max(axis=1, keepdims=True) - scores
    steepest = np.abs(slopes).max(axis=1)
    nearest = np.where(gaps > 0, gaps, np.inf).min(axis=1, keepdims=True)
    others = (steepest * known).max(axis=1, keepdims=True)
    change = np.where(np.isfinite(nearest), np.maximum(nearest, others), others)
    return np.where(change > 0, change / steepest, np.inf)
