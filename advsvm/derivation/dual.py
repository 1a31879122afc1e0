"""From the multipliers, through the semi-infinite dual, to a finite program."""

from dataclasses import dataclass
from functools import partial

from advsvm.derivation import algebra as al
from advsvm.derivation.conjugates import Minorant, linearised, starred
from advsvm.derivation.document import Line, Sentence, formula, joined
from advsvm.derivation.expression import Expr, Symbol, named
from advsvm.derivation.functions import curvature
from advsvm.derivation.lift import Step, Unknowns, lines
from advsvm.derivation.linearity import is_affine, weights
from advsvm.derivation.notation import Notation
from advsvm.derivation.plan import Block, Plan
from advsvm.derivation.programs import Program
from advsvm.derivation.relations import relate, signed, slack
from advsvm.derivation.statement import Moment, direction_of, mean_over_rows


@dataclass(frozen=True)
class Dual:
    """The finite ``program``, and the way there.

    Attributes
    ----------
    multipliers
        By the number of their constraint. ``level`` is that of the total mass.
    limits
        The constraints that do not concern a point.
    outer_steps
        Those that make functions of expectations linear, before there is a semi-infinite dual.
    majorants
        For each cell, the inequality that must hold at all its points.
    """

    program: Program
    multipliers: dict[int, Expr]
    level: Expr
    limits: list[Expr]
    outer_steps: list[Step]
    majorants: list[Expr]
    steps: list[Step]


def dual_of(plan: Plan) -> Dual:
    statement, notation = plan.statement, plan.statement.notation
    multipliers = _multipliers(plan.moments, notation)
    level = named(Symbol(notation.names.of("level", "gamma nu tau"), (), notation.rows))

    limits, outer_steps, prices = [], [], list[tuple[Expr, Expr]]()
    shared, own = [al.zeros()], [level]
    for moment in plan.moments:
        multiplier = multipliers[moment.number]
        new = Unknowns(notation, () if moment.pooled else notation.rows)
        terms, minorants = linearised(
            weights(al.dot(multiplier, moment.excess)),
            lambda function: function.kind == "E",
            partial(new, ("outer slope", moment.number), "zeta omega chi"),
        )
        limits += signed(multiplier, *direction_of(moment.relation))
        limits += [limit for one in minorants for limit in one.limits]
        outer_steps += [_fenchel(one, notation) for one in minorants]
        cost = al.scaled(-1, terms.pop(al.ONE, al.zeros()))
        (shared if moment.pooled else own).append(cost)
        prices += terms.items()
    objective = al.add(*shared, mean_over_rows(al.add(*own), notation))

    majorants, steps, constraints = [], [], []
    for block in plan.blocks:
        cell = block.cell
        above = al.add(level, *(al.dot(w, cell.integrands[mean].expr) for mean, w in prices))
        terms_of_loss = zip(statement.loss.terms, cell.features)
        piece = al.add(*(al.dot(term.coefficient, part.expr) for term, part in terms_of_loss))
        majorants.append(relate(above, ">=", piece))
        own_constraints, own_steps = _finite(block, al.minus(above, piece), level, notation)
        constraints += own_constraints
        steps += own_steps
    if statement.loss.decisions:
        constraints += statement.loss.decisions.constraints
    program = Program(False, objective, tuple(dict.fromkeys([*constraints, *limits])))
    return Dual(program, multipliers, level, limits, outer_steps, majorants, steps)


def _multipliers(moments: list[Moment], notation: Notation) -> dict[int, Expr]:
    """β for a mean, Λ for a matrix and α for the rest, numbered if a letter serves twice."""

    def letters(moment: Moment) -> str:
        if len(moment.left.shape) == 2:
            return "Lambda Omega Psi"
        return "beta zeta omega" if is_affine(moment.excess) else "alpha lambda kappa"

    every, multipliers = [letters(moment) for moment in moments], {}
    for moment, choices in zip(moments, every):
        below = str(moment.number) if every.count(choices) > 1 else ""
        name = notation.names.of(("multiplier of", moment.number), choices, below)
        indices = () if moment.pooled else notation.rows
        shape = moment.source.slack.shape
        symbol = Symbol(name, shape, indices, symmetric=_is_symmetric(moment))
        multipliers[moment.number] = named(symbol)
    return multipliers


def _is_symmetric(moment: Moment) -> bool:
    if moment.relation in ("<<", ">>"):
        return True
    mean = moment.left.args[0] if moment.left.kind == "E" else moment.left
    return mean.kind == "outer" and al.transpose(moment.right) == moment.right


def _finite(
    block: Block, margin: Expr, level: Expr, notation: Notation
) -> tuple[list[Expr], list[Step]]:
    """Constraints under which the ``margin`` is not negative on a cell."""
    cell, lift = block.cell, block.lift
    conditions = (*cell.conditions, *cell.implied)
    localised = [c for c in conditions if lift.localised(c)]
    signs, priced = [], []
    for c in (c for c in conditions if c not in localised):
        direction, shape = direction_of(c.kind), slack(c).shape
        definite = direction.definite
        letters = "M N Psi" if len(shape) == 2 else "mu nu xi eta rho kappa"
        role = "matrix multiplier" if len(shape) == 2 else "multiplier"
        multiplier = lift.new(role, letters, shape, symmetric=definite)
        margin = al.minus(margin, al.dot(multiplier, slack(c)))
        own = signed(multiplier, abs(direction.sign), definite)
        signs += own
        priced.append(
            Line(formula("#0   for   #1", r"#0 \quad\text{for}\quad #1", [*own, multiplier][0], c))
        )

    steps = []
    if priced:
        words = Sentence(
            "Subtract the slack of each condition on {}, times a multiplier of its own. The "
            "inequality must then hold everywhere:",
            lift.point,
        )
        steps.append(Step("Lagrange multipliers", words, priced))

    new_slope = partial(lift.new, "slope", "s u v w")
    terms, minorants = linearised(weights(margin), lift.keeps, new_slope)
    steps += [_fenchel(one, notation) for one in minorants]
    slopes = [slope for one in minorants for slope in one.slopes]
    finite = lift.nonnegative(terms, level, slopes, localised)
    limits = [limit for one in minorants for limit in one.limits]
    constraints = [
        al.substituted(c, finite.solved or {}) for c in (*finite.constraints, *limits, *signs)
    ]
    return constraints, steps + finite.steps


def _fenchel(minorant: Minorant, notation: Notation) -> Step:
    function = minorant.function
    inequality = relate(al.dot(minorant.weight, function), ">=", minorant.bound)
    display = lines(inequality)
    if minorant.limits:
        display.append(Line(joined(minorant.limits), "if"))
    slopes = joined(minorant.slopes)
    if function.kind in ("abs", "norm"):
        words = "By Hölder's inequality, which is tight for the best {},"
        return Step("Dual norm", Sentence(words, slopes), display, function)
    if function.kind in ("max", "largest"):
        words = "A maximum is the largest average of its branches, with the weights {}:"
        return Step("Conjugate", Sentence(words, slopes), display, function)
    sentence = Sentence("By Fenchel's inequality, which is tight for the best {},", slopes)
    if function.kind == "other":
        display.append(Line(_definition(minorant, notation), "where"))
    return Step("Conjugate", sentence, display, function)


def _definition(minorant: Minorant, notation: Notation) -> Expr:
    """That of the conjugate of a function outside the table."""
    function, slopes = minorant.function, minorant.slopes
    points = [
        notation.letter(f"argument {position}", "z omega zeta", arg.shape)
        for position, arg in enumerate(function.args)
    ]
    value = al.scaled(curvature(function), al.with_arguments(function, points))
    weight = al.scaled(curvature(function), minorant.weight) if function.shape else None
    gain = al.minus(
        al.add(*map(al.dot, slopes, points)), al.dot(weight, value) if weight else value
    )
    templates = "#0 = sup over #1 of (#2)", r"#0 = \sup_{#1}\, \bigl(#2\bigr)"
    return formula(*templates, starred(function, slopes, weight), joined(points), gain)
