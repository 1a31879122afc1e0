"""Whether the finite programs have the value of the worst case, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.cells import Cell
from advsvm.derivation.document import Sentence
from advsvm.derivation.expression import Expr
from advsvm.derivation.functions import is_even
from advsvm.derivation.lift import Lift
from advsvm.derivation.linearity import bases, is_affine, moving_part
from advsvm.derivation.products import degree, is_quadratic
from advsvm.derivation.programs import Model, assignments
from advsvm.derivation.relations import slack
from advsvm.derivation.statement import Moment, Statement
from advsvm.spec.interval import Array


class Reason(NamedTuple):
    exact: bool
    words: Sentence


def can_top_up(moment: Moment, statement: Statement) -> bool:
    """Whether a distribution that falls short of this equation can always be made to meet it.

    With no support and no other moment but means, spread a little mass far about its mean. That
    raises a norm or a power at will. It does not lower a convex loss, and a probability hardly.
    A quadratic is left out, since its equation is kept as it stands.
    """
    others = [other for other in statement.moments if other is not moment]
    if statement.support or not all(is_affine(other.excess) for other in others):
        return False
    if not (statement.problem.loss.is_max_affine or statement.problem.loss.probability):
        return False
    mean = moving_part(moment.excess)
    function = mean.args[0] if mean.kind == "E" else mean
    if function.kind == "dot" and function.args[0].kind == "ones":
        function = function.args[1]
    if mean.kind != "E" or not is_even(function) or is_quadratic(function):
        return False
    move = function.args[0]
    return is_affine(move) and (not mean.shape or moving_part(move) == statement.point)


def reasons(
    statement: Statement, relaxed: Sequence[int], cells: Sequence[tuple[Cell, Lift]]
) -> list[Reason]:
    """The programs are exact if all of these are."""
    found = [_of_equation(m, statement) for m in statement.moments if m.number in relaxed]
    found += [_of_cell(cell, lift) for cell, lift in cells]
    if any(cell.on_edge for cell, _ in cells):
        words = "On some row, the edge of an event is all that is left of a cell outside it."
        found.append(Reason(False, Sentence(words)))
    if not any(cell.point for cell, _ in cells):  # a linear program needs no strict feasibility
        found += [_of_certainty(m) for m in statement.moments if _forces_certainty(m)]
    if decisions := statement.loss.decisions:
        words = "The pieces are affine in {}, so that it does not matter who plays first."
        found.append(Reason(True, Sentence(words, decisions.vector)))
    return list({reason.words.words: reason for reason in found}.values())


def _of_equation(moment: Moment, statement: Statement) -> Reason:
    words = f"The equation ({moment.number}) is relaxed to an inequality"
    if can_top_up(moment, statement):
        why = ", at no loss: a small mass, spread far about its mean, makes up any shortfall."
        return Reason(True, Sentence(words + why))
    return Reason(False, Sentence(words + ", which admits more distributions."))


def _forces_certainty(moment: Moment) -> bool:
    """Whether a bound on a combination of probabilities leaves no room between 0 and 1."""
    means = [mean for mean, _ in bases(moment.excess)]
    if moment.relation in ("<<", ">>") or any(mean.kind != "E" for mean in means):
        return False
    events = dict.fromkeys(base for mean in means for base, _ in bases(mean.args[0]))
    if not events or any(event.kind != "indicator" for event in events):
        return False
    excess = al.substituted(moment.excess, {mean: mean.args[0] for mean in means})

    def values(sure: Expr | None) -> Array:
        """The excess on each row, if this event is sure and the others are impossible."""
        fixed = al.substituted(excess, {event: al.number(event == sure) for event in events})
        return np.array([Model().value(fixed, at) for at in assignments(excess.indices)])

    start = values(None)
    changes = np.array([values(event) - start for event in events])
    least, most = (start + clip(changes, 0).sum(axis=0) for clip in (np.minimum, np.maximum))
    no_room = {"<=": least >= 0, ">=": most <= 0, "==": (least >= 0) | (most <= 0)}
    return bool((no_room[moment.relation] & changes.any(axis=0)).any())


def _of_certainty(moment: Moment) -> Reason:
    words = (
        f"Constraint ({moment.number}) holds a probability at 0 or 1, so it cannot be met "
        "strictly, and the programs let a vanishing mass break it. State it as a support instead."
    )
    return Reason(False, Sentence(words))


def _of_cell(cell: Cell, lift: Lift) -> Reason:
    if cell.point:
        return Reason(True, Sentence("On a finite support, the problem is a linear program."))
    if not cell.curved:
        words = (
            "Where every function is convex, Jensen's inequality lets the mass on each piece "
            "collapse onto its mean, and Fenchel's inequality is tight at the best slope."
        )
        return Reason(True, Sentence(words))

    scalar = not lift.point.shape
    if others := [one.function for one in cell.functions() if not lift.keeps(one.function)]:
        words = "The adversary may spread its mass to suit a polynomial, but {} sees only its mean."
        return Reason(False, Sentence(words, others[0]))
    if not cell.conditions:
        if scalar:
            words = "A polynomial that is nowhere negative on the line is a sum of squares."
        else:
            words = "Every semidefinite matrix of moments belongs to a distribution, or to a limit."
        return Reason(True, Sentence(words))

    plain = all(c.kind in ("<=", ">=", ">") and not slack(c).shape for c in cell.conditions)
    degrees = [degree(slack(c)) for c in cell.conditions]
    if plain and scalar and (max(degrees) <= 1 or degrees == [2]):
        words = (
            "By the theorem of Markov and Lukács, a polynomial that is not negative on an "
            "interval, or outside one, has the stated form."
        )
    elif plain and len(degrees) == 1 and degrees[0] <= 2:
        words = "Under one quadratic or linear condition, the S-lemma loses nothing."
    elif plain and degrees == [1, 1]:
        words = "Under two linear conditions, their product is all that a quadratic needs."
    else:
        words = (
            "A polynomial that is not convex is bounded through multipliers on the conditions "
            "of its cell, which is sufficient, but for these conditions not known to be necessary."
        )
        return Reason(False, Sentence(words))
    return Reason(True, Sentence(words))
