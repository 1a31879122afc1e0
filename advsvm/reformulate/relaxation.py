"""Choose where to cut the support into cells, and which monomials to lift.

On a cell, a function that is cut has one formula, and a polynomial is linear in its monomials. Only
what bends the wrong way needs either.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.cells import Cells, Cut, cut_into_cells
from advsvm.errors import TooLarge
from advsvm.reformulate.curvature import Use, uses_in_condition, uses_in_loss, uses_in_moment
from advsvm.reformulate.roots import curved_conditions, kinks_at_roots
from advsvm.reformulate.sizes import MAX_DEGREE, check_moments
from advsvm.spec.cases import has_kinks, table_of
from advsvm.spec.derivatives import dependence
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.monomials import Monomials
from advsvm.spec.nodes import Node, factor_pairs
from advsvm.spec.problem import Problem
from advsvm.spec.walks import bottom_up

FEW_CELLS = 64
"""For each piece. A cut that only tightens the program is made if it leaves no more than these."""

SMALL_MATRIX = 45
"""The order up to which a moment matrix is used where it only tightens the program. A solver takes
about a second for each."""


@dataclass(frozen=True)
class Relaxation:
    """``monomials`` is None if nothing is lifted.

    A lift that serves only quadratic moments needs no more than its moment matrix, and the secants
    of the box. Any other is ``localised``: it takes in every polynomial, and every face of a cell.
    The functions that are ``needed`` had to be cut or lifted, and the others only tighten it.
    """

    cells: Cells
    monomials: Monomials | None = None
    localised: bool = False
    needed: frozenset[Node] = frozenset()


def relax(problem: Problem, lmi: bool = False, tight: bool = False, order: int = 0) -> Relaxation:
    """The smallest that can express the problem.

    An equation on a convex moment is relaxed to an inequality, unless it is to be ``tight``. Each
    further ``order`` of the hierarchy of a localised lift is tighter still.
    """
    at = problem.on(problem.X[:, None])
    conditions = [use for c in problem.conditions for use in uses_in_condition(c, at)]
    others = conditions + uses_in_loss(problem, at)
    relaxed = [use for c in problem.moments for use in uses_in_moment(c, at, relax=True)]
    needed = [use for use in relaxed + others if use.wrong_way and not _is_quadratic_moment(use)]
    if not (needed or tight):
        return Relaxation(cut_into_cells(problem), _quadratic_lift(problem, at, lmi, tight=False))

    uses = [use for c in problem.moments for use in uses_in_moment(c, at)] + others
    curved = [use for use in uses if use.node.multiplies or use.node.op == "huber"]
    lifts = any(use.wrong_way for use in curved)
    if order and not lifts:
        # A lift expands a power about the centre, which keeps the digits of a nearly spent budget.
        # Only digits are at stake, so no coordinates may be mixed.
        powers = [use.node for use in curved if use.node.multiplies]
        lifts = bool(powers) and all(is_diagonal(node, at, problem.d) for node in powers)
        lifts = lifts and not len(tied_coordinates(cut_into_cells(problem), at, problem.d))
    beyond_quadratic = [use for use in curved if not _is_quadratic_moment(use)]
    in_moments = [use for use in beyond_quadratic if use.wrong_way or use not in conditions]
    localised = lifts and bool(needed or in_moments or order)
    wanted = [use for use in uses if use.wrong_way or use not in conditions]
    cells = _cut(problem, needed, [use for use in wanted if localised or use.node.op != "huber"])
    if localised:
        monomials = _monomials(problem, at, cells, uses, order)
        cells = _cut_at_roots(problem, cells, monomials)
        return Relaxation(cells, monomials, True, frozenset(use.node for use in needed))
    quadratic = _quadratic_lift(problem, at, lmi, tight=lifts or not needed)
    return Relaxation(cells, quadratic, False, frozenset(use.node for use in needed))


def is_convex(problem: Problem) -> bool:
    """Whether nothing bends the wrong way, once the equations on moments are relaxed."""
    at = problem.on(problem.X[:, None])
    uses = [use for c in problem.moments for use in uses_in_moment(c, at, relax=True)]
    uses += [use for c in problem.conditions for use in uses_in_condition(c, at)]
    return not any(use.wrong_way for use in uses + uses_in_loss(problem, at))


def convex_part(problem: Problem) -> Problem:
    """The problem without the moments that bend the wrong way, such as a floor on a variance."""
    at = problem.on(problem.X[:, None])
    bent = [
        c
        for c in problem.moments
        if any(use.wrong_way for use in uses_in_moment(c, at, relax=True))
    ]
    return replace(problem, constraints=tuple(c for c in problem.constraints if c not in bent))


def has_high_powers(problem: Problem) -> bool:
    """Whether some equation on a moment is more than quadratic."""
    equations = [c.slack for c in problem.moments if c.relation == "==" and c.curved]
    return any(n.multiplies and not n.quadratic for slack in equations for n in slack.walk())


def _is_quadratic_moment(use: Use) -> bool:
    return use.moment and use.node.quadratic


def _cut(problem: Problem, needed: list[Use], wanted: list[Use]) -> Cells:
    events = frozenset(use.node for use in wanted if use.node.op == "indicator" and -1 in use.signs)
    fewest, most = (
        Cut(frozenset(use.node for use in uses if has_kinks(use.node)), events)
        for uses in (needed, wanted + needed)
    )
    cells = cut_into_cells(problem, fewest)
    if most != fewest:
        with suppress(TooLarge):
            return cut_into_cells(problem, most, FEW_CELLS * cells.count // problem.loss.count)
    return cells


def _cut_at_roots(problem: Problem, cells: Cells, monomials: Monomials) -> Cells:
    if monomials.separate and curved_conditions(cells):
        kinks, most = kinks_at_roots(problem, cells, monomials), FEW_CELLS * cells.count
        with suppress(TooLarge):
            return cut_into_cells(
                problem, cells.cut._replace(extra=kinks), most // problem.loss.count
            )
    return cells


def _quadratic_lift(problem: Problem, at: Evaluator, lmi: bool, tight: bool) -> Monomials | None:
    """A square that is bounded from above needs no lift."""
    found = [
        (c, use)
        for c in problem.moments
        for use in uses_in_moment(c, at, relax=True)
        if _is_quadratic_moment(use)
    ]
    needed = any(use.wrong_way or c.semidefinite for c, use in found)
    if not (found and (needed or tight or lmi)):
        return None
    separate = not lmi and all(is_diagonal(use.node, at, problem.d) for _, use in found)
    return Monomials(problem.d, 2, tuple(range(problem.d)), separate)


def _monomials(
    problem: Problem, at: Evaluator, cells: Cells, uses: list[Use], order: int
) -> Monomials:
    d, degree_of = problem.d, degrees_on(cells)
    balls = [one.constraint.squared for one in cells.conditions if one.constraint.squared]
    nodes = [use.node for use in uses] + [node for c in balls for node in c.slack.walk()]
    nodes = [node for node in nodes if node.multiplies or node.op == "huber"]
    nodes = [node for node in nodes if degree_of(node)]
    if not nodes:  # what bends the wrong way is no polynomial, and will be refused
        return Monomials(d, 2, (0,), True)
    degree = max(2, *(degree_of(node) or 0 for node in nodes))
    if degree > MAX_DEGREE:
        raise TooLarge(
            f"A polynomial has degree {degree}, and the limit is {MAX_DEGREE}: beyond it, rounding "
            "swamps the moments. Leave out the highest moments, which gives a wider adversary."
        )
    lifted = np.unique(np.concatenate([dependence(node, at, d).indices for node in nodes]))
    separate = all(is_diagonal(node, at, d) for node in nodes)

    tied = tied_coordinates(cells, at, d)
    together = Monomials(d, degree + degree % 2, tuple(np.union1d(lifted, tied).tolist()), False)
    small = matrix_order(together) <= SMALL_MATRIX
    if len(together.lifted) == 1 or (separate and not (len(tied) and small)):
        return Monomials(d, degree, tuple(lifted.tolist()), True)
    coordinates = together.lifted if small else tuple(lifted.tolist())
    monomials = Monomials(d, together.degree + 2 * order, coordinates, False)
    if order and matrix_order(monomials) > SMALL_MATRIX:
        return _monomials(problem, at, cells, uses, order - 1)
    check_moments(matrix_order(monomials), len(coordinates), monomials.degree)
    return monomials


def matrix_order(monomials: Monomials) -> int:
    return monomials.count(monomials.degree // 2) - (monomials.d - len(monomials.lifted))


def tied_coordinates(cells: Cells, at: Evaluator, d: int) -> np.ndarray:
    """Those that some condition ties to another."""
    tied = [np.zeros(0, int)]
    for one in cells.conditions:
        c = one.constraint
        cube = c.left.op == "norm" and c.left.data == np.inf and not c.right.random
        if "indicator" not in c.slack.uses:
            entries = dependence(c.left.args[0] if cube else c.slack, at, d)
            tied.append(entries[np.flatnonzero(np.diff(entries.indptr) > 1)].indices)
    return np.unique(np.concatenate(tied))


def degrees_on(cells: Cells) -> Callable[[Node], int | None]:
    """A function that gives a node's greatest degree on any cell, or None for no polynomial."""

    degrees: dict[Node, int | None] = {}

    def below(node: Node) -> tuple[Node, ...]:
        return () if node.affine else (table_of(node),) if node in cells.winners else node.args

    def degree(node: Node) -> int | None:
        if node.affine:
            return int(node.random)
        if node in cells.winners:
            return degrees[table_of(node)]
        inner = [degrees[arg] for arg in node.args]
        known = [k for k in inner if k is not None]
        if len(known) < len(inner) or node.op == "E" or not (node.linear or node.multiplies):
            return None
        if node.linear:
            return max(known)
        return int(node.data) * known[0] if node.elementwise else known[0] + known[-1]

    return lambda node: bottom_up(node, below, degree, degrees)


def is_diagonal(node: Node, at: Evaluator, d: int) -> bool:
    """Whether a product or a power never multiplies two different coordinates."""
    _, i, j = factor_pairs(node)
    left, right = dependence(node.args[0], at, d)[i], dependence(node.args[-1], at, d)[j]
    products = (left.T @ right).tocoo()
    return bool((products.row == products.col).all())
