"""The adversary's problem in symbols: as it was typed, and in terms of the move from a centre."""

from dataclasses import dataclass

import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.document import Sentence
from advsvm.derivation.events import condition
from advsvm.derivation.expression import Expr, Operation, Symbol, named
from advsvm.derivation.functions import expectation, fraction, is_even
from advsvm.derivation.keywords import influences, with_zero_keywords
from advsvm.derivation.linearity import (
    EITHER,
    Direction,
    fixed_part,
    is_affine,
    moving_part,
    weights,
)
from advsvm.derivation.losses import Pieces, pieces_of
from advsvm.derivation.notation import Notation, data
from advsvm.derivation.relations import slack
from advsvm.derivation.translation import Translator
from advsvm.errors import TooLarge
from advsvm.reformulate.domains import check_domains
from advsvm.reformulate.scaling import choose_scaling
from advsvm.spec.adversary import Adversary
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

_DIRECTIONS = {
    "<=": Direction(1),
    ">=": Direction(-1),
    "<<": Direction(1, definite=True),
    ">>": Direction(-1, definite=True),
}


def direction_of(relation: str) -> Direction:
    """That of the multiplier on the left side of a relation."""
    return _DIRECTIONS.get(">=" if relation == ">" else relation, EITHER)


MAX_HEIGHT, MAX_WRITTEN_SIZE = 60, 20_000
"""Formulas are built and printed by recursion, with a shared part in full each time it occurs."""


@dataclass(frozen=True)
class Moment:
    """A constraint on expectations, with the side that holds them on the left."""

    number: int
    source: Constraint
    left: Expr
    relation: str
    right: Expr
    pooled: bool

    @property
    def excess(self) -> Expr:
        return al.minus(self.left, self.right)


@dataclass(frozen=True)
class Statement:
    """All but ``typed`` is in terms of the ``point``, which is ``xbar`` less the ``centre``.

    ``typed`` has each constraint by its number, but for those whose bounds are all infinite.
    """

    problem: Problem
    notation: Notation
    typed: dict[int, Expr]
    point: Expr
    centre: Expr
    moments: tuple[Moment, ...]
    support: tuple[Expr, ...]
    loss: Pieces
    features: tuple[Expr, ...]


def _check_size(problem: Problem) -> None:
    for tree in problem.trees:
        if tree.height > MAX_HEIGHT or tree.written_size > MAX_WRITTEN_SIZE:
            raise TooLarge(
                f"An expression is nested {tree.height} deep, or repeats its parts too often, to "
                f"be written out: a derivation takes up to {MAX_HEIGHT} levels and "
                f"{MAX_WRITTEN_SIZE:,} terms. Derive a smaller instance. worst_case and compile "
                "have no such limits."
            )


def state(problem: Problem, adversary: Adversary) -> Statement:
    _check_size(problem)
    if any(node.random and node.one_sided for tree in problem.trees for node in tree.walk()):
        check_domains(problem, choose_scaling(problem).centre)
    adversary, problem = with_zero_keywords(adversary, problem)
    notation = Notation(problem, influences(adversary, problem))
    translate = Translator(problem, notation)
    loss = pieces_of(problem, notation, translate)
    typed, sides = {}, {}
    for number, c in enumerate(problem.constraints, 1):
        if (both := _sides(c, problem, notation, translate)) is None:
            continue
        sides[number] = both
        if c.as_read:
            words = "In ({}), a product of means is replaced by its value and slope at the mean."
            notation.legend.append(Sentence(words.format(number)))
            both = translate(c.as_read.left), translate(c.as_read.right)
        typed[number] = condition(both[0], c.relation, both[1])

    centre = _centre(list(typed.values()), notation)
    point = notation.xbar
    if not centre.zero:
        point = named(Symbol(notation.names.of("move", "delta xi z"), problem.shape, random=True))
    shift = _Shift(notation, centre, point)

    moments, support = [], []
    for number, (left, right) in sides.items():
        c, left, right = problem.constraints[number - 1], shift(left), shift(right)
        if c.moments:
            moments.append(_moment(number, c, left, right, c.pooled and bool(notation.rows)))
        else:
            support.append(condition(left, c.relation, right))
    features = tuple(shift(term.feature) for term in loss.terms)
    return Statement(
        problem, notation, typed, point, centre, tuple(moments), tuple(support), loss, features
    )


def _moment(number: int, c: Constraint, left: Expr, right: Expr, pooled: bool) -> Moment:
    relation = "<=" if c.relation == "<<" and not c.semidefinite else c.relation
    if c.sign < 0:
        left, right, relation = right, left, {"<=": ">=", "<<": ">>"}.get(relation, relation)
    fixed = fixed_part(left)
    if al.minus(right, fixed).zero:  # as in E[δ] + x = x
        left, right = al.minus(left, fixed), al.minus(right, fixed)
    return Moment(number, c, left, relation, right, pooled)


def _sides(
    c: Constraint, problem: Problem, notation: Notation, translate: Translator
) -> tuple[Expr, Expr] | None:
    """Both sides in one shape. An entry whose bound is infinite gets a weight of zero."""
    at, shape = problem.on(problem.X[:, None]), c.slack.shape
    for node in (*c.left.walk(), *c.right.walk()):
        if node.random and any(np.isinf(at(arg)).any() for arg in node.args if not arg.random):
            raise c.error("derive takes an infinite number only as the whole side of a bound.")
    bound, absent = (c.left, -np.inf) if c.right.random else (c.right, np.inf)
    values = np.zeros((1, 1)) if bound.random else at(bound)[:, 0]
    if (values == -absent).any():
        raise c.error("no point meets this infinite bound. Change its sign.")
    if not c.moments and (values == absent).all():
        return None
    left, right = translate.fitted(c.left, shape), translate.fitted(c.right, shape)
    if np.isfinite(values).all():
        return left, right

    name = notation.names.of(("finite", c), "J K L")
    marks = np.array([np.broadcast_to(np.isfinite(row), shape) for row in values])
    finite = notation.by_row(name, marks) if len(marks) > 1 else data(name, marks[0])
    words = "{} is 1 where a bound is finite and 0 elsewhere, where it removes the constraint."
    notation.legend.append(Sentence(words, finite))
    # Against a zero, a bound of ±1 is slack, so that its multiplier vanishes.
    capped = Operation("capped", compute=lambda v: np.where(np.isinf(v), np.sign(v), v))

    def masked(side: Expr) -> Expr:
        written = al.entrywise(finite, side)
        return written if side.random else al.shown(written, capped(side, shape=side.shape))

    return masked(left), masked(right)


def _centre(constraints: list[Expr], notation: Notation) -> Expr:
    """The point that the spec measures moves from: ``x``, some constant, or zero."""
    xbar, x = notation.xbar, notation.x
    inner = [expr for c in constraints for expr in c.walk() if expr.random and is_affine(expr)]
    moves = [expr for expr in inner if expr.kind == "sum"]
    moves += [slack(c) for c in constraints if not any(e.kind == "E" for e in c.walk())]
    if any(x.symbol in move.symbols for move in moves):
        return x
    for function in (expr for c in constraints for expr in c.walk() if expr.random):
        if is_even(function) or function.kind in ("outer", "odd_power"):
            u = function.args[0]
            if is_affine(u) and moving_part(u) == xbar:
                return al.scaled(-1, fixed_part(u))
    return al.zeros(xbar.shape)


@dataclass(frozen=True)
class _Shift:
    """Writes an expression in terms of the move, and takes constants out of expectations."""

    notation: Notation
    centre: Expr
    point: Expr

    def __call__(self, expr: Expr) -> Expr:
        xbar = self.notation.xbar
        if expr.kind == "E":
            integrand, pooled = self(expr.args[0]), bool(expr.op.setting)
            fixed, moving = fixed_part(integrand), moving_part(integrand)
            fixed = mean_over_rows(fixed, self.notation) if pooled else fixed
            return al.add(expectation(moving, pooled), fixed) if moving.random else fixed
        if expr.random and is_affine(expr) and not any(e.kind == "E" for e in expr.walk()):
            expr = self._collected(expr)
            moved = al.substituted(moving_part(expr), {xbar: self.point})
            return al.add(moved, al.substituted(expr, {xbar: self.centre}))
        return al.with_arguments(expr, [self(arg) for arg in expr.args])

    def _collected(self, affine: Expr) -> Expr:
        """A combination of several coordinates as one inner product, which stays one term."""
        if affine.shape:
            return affine
        xbar = self.notation.xbar
        slope = weights(affine).get(xbar, al.zeros())
        if slope.kind != "sum" or len(slope.args) < 2 or any(e.kind != "unit" for e in slope.args):
            return affine
        return al.add(al.dot(self.notation.abbreviation(slope), xbar), fixed_part(affine))


def mean_over_rows(expr: Expr, notation: Notation) -> Expr:
    if not set(notation.rows) & set(expr.indices):
        return expr
    rows = notation.rows[0]
    count = data(notation.names.of("count", "n N"), np.array(rows.size))
    share = fraction(al.ONE, count)
    total = al.summed(rows, expr)
    written = Operation("mean", "(#0) #1", "#0 #1", lambda a, b: a * b, rank=total.op.rank)
    return written(share, total, shape=expr.shape)
