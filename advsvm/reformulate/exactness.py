"""When the general program is known to have the worst case as its value.

It is always an upper bound, since every distribution that meets the spec gives a feasible point.
"""

import numpy as np

from advsvm.certify.cells import Cells
from advsvm.certify.room import Room
from advsvm.reformulate.curvature import uses_in_moment
from advsvm.reformulate.localisers import Localisers
from advsvm.reformulate.lowering import Lowering
from advsvm.reformulate.relaxation import tied_coordinates
from advsvm.reformulate.roots import curved_conditions
from advsvm.spec.derivatives import dependence
from advsvm.spec.interval import Interval
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature

_WIDE = 1e3  # steps, at which a spread has met the kinks of any moment that sets the scale
_DIGITS = 12  # to which two faces agree, if they are parallel

HIGHER_MOMENTS = "the moments to a finite order of moment matrices"


def relaxed(space: Lowering, cells: Cells, room: Room) -> list[str]:
    """What was relaxed without proof that nothing is lost."""
    if space.localisers:
        return _relaxed_by_localising(space, space.localisers)
    return [str(c) for c in _relaxed_constraints(space, cells, room)]


def _relaxed_by_localising(space: Lowering, localisers: Localisers) -> list[str]:
    """The matrices are those of a measure on an interval, and so on a box if nothing is mixed.

    They are for quartics on the whole plane too (Hilbert), and for quadratics under one condition
    with one or two bounds (the S-lemma) or under two linear ones (Anstreicher and Burer).
    """
    if space.bounded:
        return ["the functions that are no polynomials to their values at a mean"]
    monomials, cells = localisers.monomials, localisers.cells
    conditions = [one.constraint for one in cells.polynomial_conditions]
    if monomials.separate:
        intervals = cells.cut.extra is not None or not curved_conditions(cells)
        tied = tied_coordinates(cells, space.at, space.d)
        exact = intervals and not bool(monomials.is_lifted[tied].any())
    else:
        most, flat = _most_conditions(localisers), all(c.slack.affine for c in conditions)
        plane = len(monomials.lifted) == 2 and monomials.degree == 4 and most == 0
        exact = bool(plane or (monomials.degree == 2 and most <= 1 + flat))
    single_points = not space.layout.step[..., monomials.is_lifted].any()
    return [] if exact or single_points else [HIGHER_MOMENTS]


def _most_conditions(localisers: Localisers) -> int:
    """On any cell. Conditions that differ only in their bounds are one: a slab, or a ring."""
    shapes: list[set[bytes]] = [set() for _ in range(localisers.cells.count)]
    for one in localisers.cells.polynomial_conditions:
        if "indicator" in one.constraint.slack.uses:
            continue
        coefficients, unknown = localisers.faces.expansion(one.constraint.slack)
        if (unknown & one.binds).any():
            return 2
        terms = np.broadcast_to(coefficients.mid[0], (*one.binds.shape, coefficients.shape[3]))
        for cell, entry in np.argwhere(one.binds):
            shape = np.trim_zeros(terms[cell, entry, 1:], "b")
            shapes[cell] |= (
                {(np.round(shape / shape[-1], _DIGITS) + 0).tobytes()} if len(shape) else set()
            )
    return max(map(len, shapes))


def _relaxed_constraints(space: Lowering, cells: Cells, room: Room) -> list[Constraint]:
    problem = space.problem
    doubtful = [c for c in problem.moments if not _keeps_under_jensen(space, c)]
    if not doubtful or any(not c.linear and c.relation == "==" for c in doubtful):
        return doubtful
    whole_space = all(np.isinf(edge).any(axis=1).all() for edge in (room.low, room.high))
    free = not (problem.support or space.relaxation.needed or space.features is not None)
    free = free and whole_space and bool(space.scaling.step.all())
    curved = [c for c in problem.moments if c.curved]
    if free and len(curved) == 1 and _met_by_spreading(space, curved[0]):
        return []
    if space.bounded:
        return doubtful
    # Every moment is now linear in the columns. It remains to realise the lifted ones.
    if not space.lift or (free and not cells.winners):
        return []
    separable = space.d == 1 or not space.lift.full
    return [] if separable and not len(tied_coordinates(cells, space.at, space.d)) else doubtful


def _keeps_under_jensen(space: Lowering, c: Constraint) -> bool:
    """Whether moving a cell's mass to its mean keeps the constraint true."""
    if c.slack.affine or c.relation == "==":
        return c.slack.affine
    squares = [use for use in uses_in_moment(c, space.at) if use.moment and use.node.quadratic]
    return all(
        signs <= {-1} and (node.outer_factor is not None if c.semidefinite else curvature(node) > 0)
        for node, signs, _ in squares
    )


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
