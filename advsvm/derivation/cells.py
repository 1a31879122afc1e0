"""Cut the support into cells, on each of which every function is convex or a polynomial.

A function that Jensen's inequality cannot serve is replaced by each of its cases in turn. What then
still bends the wrong way must be a polynomial, and the cell is called *curved*.
"""

from dataclasses import dataclass, replace
from itertools import combinations

from advsvm.derivation import algebra as al
from advsvm.derivation import functions as fn
from advsvm.derivation.cases import Case, Cases
from advsvm.derivation.expression import Expr, Index
from advsvm.derivation.linearity import Direction, Occurrence, is_affine, occurrences
from advsvm.derivation.products import has_cases
from advsvm.derivation.pruning import pruned
from advsvm.derivation.relations import relate, slack
from advsvm.derivation.statement import Statement, direction_of
from advsvm.errors import SpecError

MAX_CELLS = 24
"""Each takes a few lines of each program, so that more would be past reading."""


@dataclass(frozen=True)
class Part:
    """A feature of the loss or the integrand of an expectation, and the direction of its weight."""

    expr: Expr
    direction: Direction


@dataclass(frozen=True)
class Cell:
    """A set of points, and what the loss's features and each expectation's integrand are on it.

    Attributes
    ----------
    indices
        Any that make it a family of sets.
    implied
        Products of its conditions. They add nothing to the set, but tighten the programs.
    on_edge
        Whether on some row it is empty while its closure is not.
    point
        The one point that it holds, in a finite support.
    """

    conditions: tuple[Expr, ...]
    features: tuple[Part, ...]
    integrands: dict[Expr, Part]
    indices: tuple[Index, ...] = ()
    implied: tuple[Expr, ...] = ()
    on_edge: bool = False
    point: Expr | None = None

    def functions(self) -> list[Occurrence]:
        parts = [*self.features, *self.integrands.values()]
        for c in (*self.conditions, *self.implied):
            parts += [Part(side, own) for side, own in zip(c.args, _side_directions(c))]
        return [found for part in parts for found in occurrences(part.expr, part.direction)]

    @property
    def curved(self) -> bool:
        return not all(found.convex for found in self.functions())

    def substituted(self, new: dict[Expr, Expr]) -> "Cell":
        def changed(part: Part) -> Part:
            return replace(part, expr=al.substituted(part.expr, new))

        return replace(
            self,
            conditions=tuple(al.substituted(c, new) for c in self.conditions),
            features=tuple(map(changed, self.features)),
            integrands={mean: changed(part) for mean, part in self.integrands.items()},
        )


def _side_directions(condition: Expr) -> tuple[Direction, Direction]:
    left = direction_of(condition.kind)
    return left, Direction(-left.sign, left.definite)


def cut(whole: Cell, statement: Statement) -> list[Cell]:
    """Cells that cover the whole support."""
    if not whole.curved:
        return [whole]
    done, waiting = [], [whole]
    while waiting:
        cell = _simplified(waiting.pop(0), statement.point)
        if cell is None:
            continue
        if (found := _next_cut(cell, statement)) is None:
            done.append(_with_products(cell, statement.point))
        else:
            function, cases = found
            waiting[:0] = [_in_case(cell, function, case) for case in cases]
        if len(done) > MAX_CELLS:
            raise SpecError(
                f"The kinks and events of this problem cut its support into more than {MAX_CELLS} "
                "cells, and derive writes each one out. Use fewer, or compile for the programs."
            )
    if not done:
        raise SpecError("No point meets the conditions of the support. Loosen one of them.")
    return done


def _next_cut(cell: Cell, statement: Statement) -> tuple[Expr, list[Case]] | None:
    """In a curved cell even a convex kink is cut, since polynomials alone are treated exactly."""
    found, cases = cell.functions(), Cases(statement.notation, cell.indices)
    for function, direction, _ in found:
        if function.kind == "indicator":
            alike = all(one.direction == direction for one in found if one.function == function)
            return function, cases.of_event(function, direction if alike else Direction(0))
    kinks = [one for one in found if has_cases(one.function)]
    for function, _, convex in sorted(kinks, key=lambda one: one.convex):
        if not convex or (cell.curved and not function.args[0].shape):
            return function, cases.of_kink(function)
    return None


def _in_case(cell: Cell, function: Expr, case: Case) -> Cell:
    cell = cell.substituted({function: case.value})
    conditions = cell.conditions + case.conditions
    return replace(cell, conditions=conditions, indices=cell.indices + case.indices)


def _simplified(cell: Cell, point: Expr) -> Cell | None:
    """The cell without idle conditions, or None if it is empty."""
    conditions = list(cell.conditions)
    if any(not one.convex and one.function.kind != "indicator" for one in cell.functions()):
        conditions = [one for c in conditions for one in _as_polynomials(c, point)]
    if (rest := pruned(conditions, point)) is None:
        return None
    return replace(cell, conditions=rest.conditions, on_edge=rest.on_edge)


def _as_polynomials(c: Expr, point: Expr) -> list[Expr]:
    """The same set, without a Euclidean norm or a convex absolute value. On the line, as edges."""
    left, right = c.args
    if c.kind == "==" and not point.shape and is_affine(slack(c)):
        return [relate(left, ">=", right), relate(left, "<=", right)]
    size, bound = (left, right) if left.random else (right, left)
    if bound.random or size.kind not in ("abs", "norm") or not is_affine(size.args[0]):
        return [c]
    u = size.args[0]
    if size.kind == "abs" and c.kind == "<=" and size == left:
        return [relate(u, ">=", al.scaled(-1, bound)), relate(u, "<=", bound)]
    if size.kind != "norm" or size.op.setting != 2 or bound.shape:
        return [c]
    # A negative bound keeps its sign.
    square = fn.power(bound, 2) if fn.sign(bound) > 0 else al.times(bound, fn.absolute(bound))
    return [al.substituted(c, {size: fn.sum_squares(u), bound: square})]


def _with_products(cell: Cell, point: Expr) -> Cell:
    """A curved cell between two faces also gets their product, as an interval needs."""
    faces = [slack(c) for c in cell.conditions if c.kind in ("<=", ">=", ">")]
    faces = [face for face in faces if face.random and is_affine(face)]
    if not cell.curved or (point.shape and len(faces) > 2):
        return cell
    pairs = [(a, b) for a, b in combinations(faces, 2) if a.shape == b.shape]
    return replace(cell, implied=tuple(relate(al.entrywise(a, b), ">=") for a, b in pairs))
