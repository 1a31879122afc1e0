"""Choose the cells and their lifts, and note whatever makes the programs only an upper bound."""

from dataclasses import dataclass, replace
from math import inf

from advsvm.derivation.cells import Cell, Part, cut
from advsvm.derivation.expression import Expr
from advsvm.derivation.finite import as_points, has_finite_support
from advsvm.derivation.functions import sign
from advsvm.derivation.lift import Lift, PointLift, Unknowns
from advsvm.derivation.linearity import EITHER, Direction, occurrences
from advsvm.derivation.products import degree, is_quadratic
from advsvm.derivation.quadratics import MatrixLift, TraceLift, is_isotropic
from advsvm.derivation.squares import PolynomialLift
from advsvm.derivation.statement import Moment, Statement, direction_of
from advsvm.derivation.verdict import can_top_up
from advsvm.derivation.writing import write
from advsvm.errors import SpecError


@dataclass(frozen=True)
class Block:
    """A cell with its lift. Its ``label`` tells its unknowns from those of other cells."""

    cell: Cell
    lift: Lift
    label: str


@dataclass(frozen=True)
class Plan:
    """In ``moments``, the equations with the numbers ``relaxed`` have become inequalities."""

    statement: Statement
    moments: list[Moment]
    relaxed: list[int]
    blocks: list[Block]


def planned(statement: Statement, form: str) -> Plan:
    moments = [_relaxed(moment, statement) for moment in statement.moments]
    relaxed = [new.number for new, old in zip(moments, statement.moments) if new is not old]
    features = [
        Part(feature, Direction(-sign(term.coefficient)))
        for feature, term in zip(statement.features, statement.loss.terms)
    ]
    whole = Cell(statement.support, tuple(features), _integrands(moments))
    finite = has_finite_support(statement.problem)
    cells = [as_points(whole, statement)] if finite else cut(whole, statement)

    blocks, notation = [], statement.notation
    for number, cell in enumerate(cells, 1):
        label = f"({number})" if len(cells) > 1 else ""
        new = Unknowns(notation, notation.rows + statement.loss.indices + cell.indices, label)
        lift = _lift(cell, statement.point, new, form)
        for function, _, convex in cell.functions():
            if not (convex or lift.keeps(function)):
                raise SpecError(_refusal(function))
        blocks.append(Block(cell, lift, label))
    return Plan(statement, moments, relaxed, blocks)


def _relaxed(moment: Moment, statement: Statement) -> Moment:
    """An equation on a convex moment as an inequality, if that is harmless or the only way."""
    if moment.relation != "==":
        return moment
    exact = not _outside_fails(moment) and _is_treated_exactly(moment, statement)
    for relation in ("<=", ">="):
        looser = replace(moment, relation=relation)
        if _is_convex(looser) and (can_top_up(moment, statement) or not exact):
            return looser
    return moment


def _parts(moment: Moment) -> list[tuple[Expr, Part]]:
    """Each expectation in a constraint, and its integrand."""
    found = occurrences(moment.excess, direction_of(moment.relation))
    return [(mean, Part(mean.args[0], own)) for mean, own, _ in found if mean.kind == "E"]


def _outside_fails(moment: Moment) -> bool:
    """Whether a function of the expectations bends the wrong way."""
    return not all(one.convex for one in occurrences(moment.excess, direction_of(moment.relation)))


def _is_convex(moment: Moment) -> bool:
    inside = (one for _, part in _parts(moment) for one in occurrences(part.expr, part.direction))
    return not _outside_fails(moment) and all(one.convex for one in inside)


def _is_treated_exactly(moment: Moment, statement: Statement) -> bool:
    if has_finite_support(statement.problem):
        return True
    highest = max(degree(part.expr, piecewise=True) for _, part in _parts(moment))
    return highest <= 2 or (highest < inf and not statement.point.shape)


def _integrands(moments: list[Moment]) -> dict[Expr, Part]:
    integrands: dict[Expr, Part] = {}
    for moment in moments:
        if _outside_fails(moment):
            raise moment.source.error(
                "it is not convex in the expectations, so it has no dual. Bound a convex function "
                "of them from above, or state the mean beside a variance."
            )
        for mean, part in _parts(moment):
            if integrands.setdefault(mean, part).direction != part.direction:
                integrands[mean] = Part(part.expr, EITHER)
    return integrands


def _lift(cell: Cell, point: Expr, new: Unknowns, form: str) -> Lift:
    if cell.point:
        return PointLift(cell.point, new)
    found = cell.functions()
    degrees = [int(degree(one.function)) for one in found if degree(one.function) < inf]
    if cell.curved and not point.shape and max(degrees, default=0) > 2:
        # Under a condition of even degree, an odd polynomial needs the next even degree.
        bent = any(degree(side) > 1 for c in cell.conditions for side in c.args)
        return PolynomialLift(point, new, max(degrees) + (bent and max(degrees) % 2))

    quadratics = [one.function for one in found if is_quadratic(one.function)]
    if not quadratics:
        return Lift(point, new)
    if form == "cone" and all(is_isotropic(function, point) for function in quadratics):
        return TraceLift(point, new)
    if form == "lmi" or cell.curved or any(function.kind == "outer" for function in quadratics):
        return MatrixLift(point, new)
    return Lift(point, new)


def _refusal(function: Expr) -> str:
    written = write(function, latex=False)
    if degree(function) < inf:
        return (
            f"derive cannot treat {written}: it is a polynomial in several coordinates that is "
            "neither quadratic nor convex where it stands. That takes a hierarchy of relaxations, "
            "which worst_case and compile build."
        )
    return (
        f"derive cannot treat {written}: by the rules of composition it is not convex where it "
        "stands, and it is no polynomial, nor a scalar with a few kinks. Bound a convex moment "
        "from above, or write each entry as a term of its own."
    )
