"""Move points into their cells. A solver leaves them a little to either side of a face."""

import numpy as np

from advsvm.certify.cells import Cells
from advsvm.reformulate.forms import row_of
from advsvm.solvers.least_norm import row_lengths
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition

MARGIN = 1e-10
"""In steps. A point is aimed this far inside an oblique face, so that rounding leaves it there."""

SWEEPS = 12
"""Over all the conditions. One or two are enough, except in a sharp corner."""

LAST_SWEEPS = 2
"""These aim at the faces themselves, since two opposite ones may leave no room between them."""


def into_cells(problem: Problem, cells: Cells, points: Array, step: Array) -> Array:
    """For ``points`` ``(n, cells, m, d)``, and the ``step`` ``(n, d)`` that measures a move."""
    (n, B, m, d), boxes = points.shape, cells.boxes
    conditions = [
        Condition(one.constraint, np.repeat(one.binds, m, axis=0))
        for one in cells.conditions
        if not one.constraint.semidefinite and "indicator" not in one.constraint.slack.uses
    ]

    def clipped(points: Array) -> Array:
        if boxes is None:
            return points
        return np.clip(points, boxes.inner_low[:, None], boxes.inner_high[:, None])

    points = clipped(points)
    for sweep in range(SWEEPS + LAST_SWEEPS):
        flat = before = points.reshape(n, B * m, d)
        for condition in conditions:
            flat = _past_worst_face(problem, condition, flat, step, sweep >= SWEEPS)
        if flat is before:
            break
        points = clipped(flat.reshape(points.shape))
    return points


def _past_worst_face(
    problem: Problem, condition: Condition, points: Array, step: Array, onto: bool
) -> Array:
    """One projection of Kaczmarz's method for each point, or the same array if none is needed."""
    (n, m, d), c = points.shape, condition.constraint
    slack = problem.enclose(points).flat(c.slack)
    equation = c.relation == "=="
    missed = condition.binds & (
        abs(slack).low > 0 if equation else (slack.high if onto else slack.low) < 0
    )
    if not missed.any():
        return points
    steps = np.broadcast_to(step[:, None], points.shape).ravel()
    J = Derivatives(problem.on(points), n, m, d)(c.slack)[:, : n * m * d]
    J.data = J.data * steps[J.indices]
    lengths = row_lengths(J).reshape(n, m, -1)
    lengths = np.where(lengths > 0, lengths, np.inf)
    depth = -slack.mid / lengths + (0 if equation or onto else 2 * slack.radii / lengths + MARGIN)
    depth = np.where(missed & np.isfinite(depth), depth, 0)
    worst = np.arange(c.slack.size) == np.abs(depth).argmax(axis=2)[..., None]
    amounts = np.where(worst, depth / lengths, 0).ravel()
    change = np.bincount(J.indices, J.data * amounts[row_of(J)], n * m * d)
    return points + (change * steps).reshape(points.shape)
