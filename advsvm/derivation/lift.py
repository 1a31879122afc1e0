"""What the two finite programs keep of a cell, and the simplest choice: its mass and its mean.

A *lift* names the moments that stand for a distribution on a cell in the primal. The functions
that are linear in those are *kept*, and the others go through their conjugates. In the dual, it
then says in finite terms that a combination of the kept functions is nowhere negative.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from advsvm.derivation import algebra as al
from advsvm.derivation.document import Line, Sentence
from advsvm.derivation.expression import Expr, Index, Shape, Symbol, named
from advsvm.derivation.notation import Notation
from advsvm.derivation.relations import against_zero, relate


class Step(NamedTuple):
    """A named step of the argument. Of those with one ``key``, only the first is shown."""

    title: str
    words: Sentence
    lines: list[Line]
    key: Hashable = None


def lines(*formulas: Expr) -> list[Line]:
    return [Line(formula) for formula in formulas]


class Unknowns:
    """Makes the unknowns of one cell. They have its indices, and its ``label`` above."""

    def __init__(self, notation: Notation, indices: tuple[Index, ...], label: str = "") -> None:
        self.notation, self._indices, self._label = notation, indices, label
        self._made = Counter[Hashable]()

    def __call__(
        self, role: Hashable, letters: str, shape: Shape = (), symmetric: bool = False
    ) -> Expr:
        """Each further unknown in one role has a further letter."""
        self._made[role] += 1
        name = self.notation.names.of((role, self._made[role]), letters)
        name = replace(name, above=self._label)
        return named(Symbol(name, shape, self._indices, symmetric=symmetric))


class Finite(NamedTuple):
    """Constraints, the steps to them, and any unknown that they have ``solved`` for."""

    constraints: list[Expr]
    steps: list[Step]
    solved: dict[Expr, Expr] | None = None


class Lift:
    """One atom, since by Jensen's inequality it pays to collapse a cell's mass onto its mean."""

    def __init__(self, point: Expr, new: Unknowns) -> None:
        self.point, self.new = point, new
        self.mass = new("mass", "p pi q")
        self.mean = new("mean", "m z", point.shape)

    def keeps(self, function: Expr) -> bool:
        return False

    # ---- The primal ----

    def integral(self, function: Expr) -> Expr:
        """Of the point, or of a function that is kept."""
        return self.mean

    def moment_constraints(self) -> list[Expr]:
        return [relate(self.mass, ">=")]

    def localised(self, condition: Expr) -> Expr | None:
        """More than that the integral of a condition's slack is not negative, if more is known."""
        return None

    def meaning(self) -> Sentence:
        words = "{} is the mass, and {} the integral of {}"
        return Sentence(words, self.mass, self.mean, self.point)

    def atoms(self, centre: Expr, curved: bool) -> Sentence:
        """How to read them from the moments, on a cell that is ``curved`` or not."""
        where = al.add(centre, al.divide(self.mean, self.mass))
        return Sentence("Put the mass {} at {}.", self.mass, where)

    # ---- The dual ----

    def nonnegative(
        self, terms: dict[Expr, Expr], level: Expr, slopes: list[Expr], conditions: Sequence[Expr]
    ) -> Finite:
        """That ``Σ ⟨weight, base⟩ >= 0`` wherever the conditions that are `localised` hold.

        ``level`` is the multiplier of the total mass, and ``slopes`` are those of the conjugates.
        """
        height = relate(level, ">=", al.minus(level, terms[al.ONE]))
        slope = terms.get(self.point, al.zeros())
        if slope.zero:
            return Finite([height], [])
        flat = against_zero(slope, "==")
        words = (
            "What is left is affine in {}, so it is nowhere negative if and only if its slope "
            "vanishes and its constant is not negative."
        )
        for unknown in slopes:
            if solution := _solved(slope, unknown):
                sentence = Sentence(words + " The equation removes {}.", self.point, unknown)
                step = Step("Zero slope", sentence, lines(flat, height))
                return Finite([height], [step], {unknown: solution})
        step = Step("Zero slope", Sentence(words, self.point), lines(flat, height))
        return Finite([flat, height], [step])


class PointLift(Lift):
    """A cell that holds one point, where every function is a number."""

    def meaning(self) -> Sentence:
        return Sentence("{} is the mass at {}", self.mass, self.point)

    def atoms(self, centre: Expr, curved: bool) -> Sentence:
        return Sentence("Put the mass {} at {}.", self.mass, self.point)


def _solved(total: Expr, unknown: Expr) -> Expr | None:
    """The unknown, from ``total == 0``, if it stands there alone or divided by something."""
    terms = zip(total.factors, total.args) if total.factors else [(1.0, total)]
    own = [(factor, term) for factor, term in terms if unknown.symbol in term.symbols]
    if len(own) != 1:
        return None
    factor, term = own[0]
    rest = al.minus(term, al.scaled(1 / factor, total))
    if term == unknown:
        return rest
    if term.kind == "divide" and term.args[0] == unknown:
        divisor = term.args[1]
        return al.entrywise(divisor, rest) if divisor.shape else al.times(divisor, rest)
    return None
