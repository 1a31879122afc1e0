"""How far from the centre each piece of the loss takes over."""

import numpy as np

from advsvm.reformulate.forms import row_of
from advsvm.reformulate.scaling import Scaling, room_about
from advsvm.solvers.least_norm import row_lengths
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

_PROJECTIONS = 12  # an anchor sets only the units, so it need not be exact
_CLOSE = 1e-2  # of the distance moved so far


def anchors(problem: Problem, scaling: Scaling) -> Array:
    """For each piece, about the shortest move ``(n, L, d)`` that makes it the loss."""
    if problem.loss.probability:
        return _into_regions(problem, scaling)
    scores, room = (
        problem.loss.heights(scaling.centre),
        room_about(problem, scaling.centre),
    )
    slopes = problem.loss.slopes().mid - problem.loss.slope_of(scores.argmax(axis=1))[:, None]
    low, high = room.hull
    space = np.where(slopes > 0, high, -low)
    direction = (
        slopes * scaling.step[:, None] * np.minimum(scaling.step[:, None], space).clip(min=0)
    )
    gaps, rate = scores.max(axis=1, keepdims=True) - scores, np.vecdot(direction, slopes)
    return direction * (gaps / np.where(rate > 0, rate, np.inf))[..., None]


def _into_regions(problem: Problem, scaling: Scaling) -> Array:
    """Project on the most violated face of each region in turn (Kaczmarz's method)."""
    n, L, d = problem.n, problem.loss.count, problem.d
    moves, step = np.zeros((n, L, d)), np.broadcast_to(scaling.step[:, None], (n, L, d)).ravel()
    for _ in range(_PROJECTIONS):
        before = moves.copy()
        for region in [
            region for region in problem.loss.regions if not region.constraint.semidefinite
        ]:
            c, at = region.constraint, problem.on(scaling.centre[:, None] + moves)
            J = Derivatives(at, n, L, d)(c.slack)[:, : n * L * d]
            J.data = J.data * step[J.indices]
            lengths = row_lengths(J).reshape(n, L, -1)
            slack = at.flat(c.slack) if c.relation == "==" else np.minimum(at.flat(c.slack), 0)
            depth = np.nan_to_num(
                slack * region.binds / np.where(lengths > 0, lengths, np.inf), posinf=0, neginf=0
            )
            worst = np.arange(c.slack.size) == np.abs(depth).argmax(axis=2)[..., None]
            amounts = np.where(worst & (lengths > 0), -depth / lengths, 0).ravel()
            change = np.bincount(J.indices, J.data * amounts[row_of(J)], n * L * d)
            moves = moves + (change * step).reshape(n, L, d)
        if (
            np.abs(scaling.in_steps(moves - before))
            <= _CLOSE * np.abs(scaling.in_steps(moves)).max(axis=2, keepdims=True)
        ).all():
            break
    return moves
