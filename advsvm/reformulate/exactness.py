"""When the general program is known to have the worst case as its value.

It is always an upper bound, since every distribution that meets the spec gives a feasible point.
"""

import numpy as np

from advsvm.certify.cells import Cells
from advsvm.certify.room import Room
from advsvm.reformulate.lift import quadratic_moments
from advsvm.reformulate.lowering import Lowering
from advsvm.spec.derivatives import dependence
from advsvm.spec.interval import Interval
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature

_WIDE = 1e3  # steps, at which a spread has met the kinks of any moment that sets the scale


def relaxed(space: Lowering, cells: Cells, room: Room) -> list[Constraint]:
    """The constraints that were relaxed without proof that nothing is lost."""
    problem = space.problem
    doubtful = [c for c in problem.moments if not _keeps_under_jensen(space, c)]
    if not doubtful or any(not c.linear and c.relation == "==" for c in doubtful):
        return doubtful
    whole_space = np.isinf(room.low).any(axis=1).all() and np.isinf(room.high).any(axis=1).all()
    free = not problem.support and whole_space and space.scaling.step.all()
    curved = [c for c in problem.moments if c.curved]
    if free and len(curved) == 1 and _met_by_spreading(space, curved[0]):
        return []
    if space.bounded:
        return doubtful
    # Every moment is now linear in the columns. It remains to realise the lifted ones.
    if not space.lift or (free and not cells.winners):
        return []
    separable = space.d == 1 or not space.lift.full
    implied = {c.squared for c in problem.support}
    faces = [c.constraint for c in cells.conditions if c.constraint not in implied]
    return [] if separable and all(_is_box(space, c) for c in faces) else doubtful


def _keeps_under_jensen(space: Lowering, c: Constraint) -> bool:
    """Whether moving a cell's mass to its mean keeps the constraint true."""
    if c.slack.affine or c.relation == "==":
        return c.slack.affine
    squares = quadratic_moments(c, space.at)
    return all(
        signs <= {-1} and (node.outer_factor is not None if c.semidefinite else curvature(node) > 0)
        for node, signs in squares
    )


def _is_box(space: Lowering, c: Constraint) -> bool:
    cube = c.left.op == "norm" and c.left.data == np.inf and not c.right.random
    coordinates = dependence(c.left.args[0] if cube else c.slack, space.at, space.d)
    return bool((np.diff(coordinates.indptr) <= 1).all())


def _met_by_spreading(space: Lowering, c: Constraint) -> bool:
    """A lone equation is met by a mean-preserving spread, which loses nothing."""
    one_way = len(space.slack_bends[c]) == 1 and not space.lift
    whole_line = not c.slack.uses & {"atom", "elementwise"}
    entries = np.diff(dependence(c.slack, space.at, space.d).tocsc().indptr)
    return (
        c.relation == "==" and one_way and whole_line and (entries <= 1).all() and _grows(space, c)
    )


def _grows(space: Lowering, c: Constraint) -> bool:
    """Whether a wide spread changes the moment, unlike ``maximum(z, z - 1)``."""
    scaling, direction = space.scaling, np.sqrt(np.arange(2, space.d + 2))
    centre = scaling.centre[:, None]
    points = centre + np.outer([_WIDE, -_WIDE], direction) * scaling.step[:, None]
    spread = space.problem.enclose(Interval.rounded(points), Interval(np.full((space.n, 2), 0.5)))
    still = space.problem.enclose(centre, Interval(np.ones((space.n, 1))))
    with np.errstate(invalid="ignore"):
        return not (abs(spread(c.slack) - still(c.slack)).low <= 0).any()
