"""The cases of a function with kinks, or of an indicator: where each applies, and its value."""

from typing import NamedTuple

import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.events import alternatives_of, condition, indicator
from advsvm.derivation.expression import Expr, Index
from advsvm.derivation.functions import power
from advsvm.derivation.linearity import Direction
from advsvm.derivation.notation import Notation, data
from advsvm.derivation.relations import relate, slack
from advsvm.errors import SpecError


class Case(NamedTuple):
    """With ``indices``, it is a family of cases."""

    conditions: tuple[Expr, ...]
    value: Expr
    indices: tuple[Index, ...] = ()


class Cases:
    """``taken`` has the indices of the cell that is being cut, which a new index must avoid."""

    def __init__(self, notation: Notation, taken: tuple[Index, ...]) -> None:
        self._notation, self._taken = notation, taken

    def of_kink(self, function: Expr) -> list[Case]:
        u = function.args[0]
        if function.kind in ("abs", "max"):
            branches = function.args if function.kind == "max" else (u, al.scaled(-1, u))
            return [Case(_beats(one, branches), one) for one in branches]
        if function.kind == "huber":
            return _of_huber(*function.args)
        index, entry = self._entry(u)
        if function.kind == "largest":
            return [Case((relate(entry, ">=", u),), entry, (index,))]
        ends = entry, al.scaled(-1, entry)
        rivals = u, al.scaled(-1, u)
        return [Case(tuple(relate(e, ">=", r) for r in rivals), e, (index,)) for e in ends]

    def of_event(self, event: Expr, direction: Direction) -> list[Case]:
        """Where the adversary gains by the event, nothing is lost if it may also forgo it."""
        alternatives = [one for given in alternatives_of(event) for one in self._listed(given)]
        inside = [Case(conditions, al.ONE) for conditions in alternatives]
        if direction == Direction(-1):
            return [Case((), al.zeros()), *inside]
        if len(alternatives) > 1:
            outside = tuple(relate(indicator([one]), "<=") for one in alternatives)
            return [Case(outside, al.zeros()), *inside]
        return [*(case for c in alternatives[0] for case in self._failures(c)), *inside]

    def _listed(self, conditions: tuple[Expr, ...]) -> list[tuple[Expr, ...]]:
        """A finite set is an alternative for each value."""
        if len(conditions) != 1 or conditions[0].kind != "member":
            return [conditions]
        u, values = conditions[0].args
        units = [self._notation.unit(position, values.size) for position in range(values.size)]
        return [(relate(u, "==", al.dot(unit, values)),) for unit in units]

    def _failures(self, c: Expr) -> list[Case]:
        """The ways in which a condition can fail."""
        if c.kind in ("<<", ">>"):
            raise SpecError(
                "derive cannot write the complement of a matrix inequality. Bound that "
                "probability from below only."
            )
        lesser, greater = c.args if c.kind == "<=" else c.args[::-1]
        indices: tuple[Index, ...] = ()
        if slack(c).shape:
            index, unit = self._unit(slack(c).size)
            sides = (al.reshape(s, unit.shape) if s.shape else s for s in (lesser, greater))
            lesser, greater = (al.dot(unit, side) if side.shape else side for side in sides)
            indices = (index,)
        pairs = [(lesser, greater), (greater, lesser)] if c.kind == "==" else [(lesser, greater)]
        return [Case((relate(a, ">", b),), al.zeros(), indices) for a, b in pairs]

    def _entry(self, vector: Expr) -> tuple[Index, Expr]:
        index, unit = self._unit(vector.size)
        return index, al.dot(unit, vector)

    def _unit(self, size: int) -> tuple[Index, Expr]:
        notation, depth = self._notation, 2 + len(self._taken)
        index = notation.index(("entries", depth), "j l h o", size, depth)
        unit = data(notation.names.of("unit", "e"), np.eye(size), (index,))
        return index, unit


def _beats(branch: Expr, branches: tuple[Expr, ...]) -> tuple[Expr, ...]:
    rivals = [rival for rival in branches if rival != branch]
    if rivals == [al.scaled(-1, branch)]:
        return (relate(branch, ">="),)
    return tuple(condition(rival, "<=", branch) for rival in rivals)


def _of_huber(u: Expr, threshold: Expr) -> list[Case]:
    def tail(move: Expr) -> Case:
        line = al.minus(al.scaled(2, al.times(threshold, move)), al.times(threshold, threshold))
        return Case((relate(move, ">=", threshold),), line)

    middle = relate(u, ">=", al.scaled(-1, threshold)), relate(u, "<=", threshold)
    return [tail(al.scaled(-1, u)), Case(middle, power(u, 2)), tail(u)]
