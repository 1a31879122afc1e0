"""The cells of a problem: sets on each of which every function that is cut has one formula.

There is a cell for each piece of the loss, and for each way to choose a case of those functions.
Take any point of the support, the piece that the loss equals there, and the cases that apply there.
The point meets the conditions of that cell, so a bound that holds on every cell holds on the whole
support. A cell is left out only if two of its conditions contradict each other exactly.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from advsvm.certify.lines import Direction, Entry, Lines, Range, allowed, axis
from advsvm.errors import EmptyAdversaryError, TooLarge
from advsvm.spec.cases import cases_of, event_of, table_of
from advsvm.spec.interval import Array
from advsvm.spec.nodes import UNKNOWN, Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition, Constraint
from advsvm.spec.walks import bottom_up

MAX_CELLS = 1024
"""For each piece. A program grows with the cells times the conditions that tell them apart."""


class Cut(NamedTuple):
    """The functions along whose ``kinks`` the support is cut, as it is along every indicator.

    Where an indicator is zero, each alternative has an inequality that fails. A cell says which,
    if the indicator is among the ``complements``. The ``extra`` function is no part of the
    problem, and serves only to cut along its kinks too.
    """

    kinks: frozenset[Node] = frozenset()
    complements: frozenset[Node] = frozenset()
    extra: Node | None = None


@dataclass(frozen=True)
class Boxes:
    """Bounds ``(B, d)`` on ``xbar``: one pair holds each cell, and the ``inner`` lies within."""

    low: Array
    high: Array
    inner_low: Array
    inner_high: Array


@dataclass(frozen=True)
class Cells:
    """``B`` cells.

    Attributes
    ----------
    piece
        The piece of the loss that each earns, ``(B,)``.
    support, regions
        The conditions that points of a cell meet: those of the spec and the cuts, and those of
        the loss.
    winners
        For each function that is cut, which case ``(B, size, k)`` applies on each cell. There is
        none where the cell does not depend on that entry.
    boxes
        What the conditions on single coordinates come to, if anything was cut.
    """

    piece: Array
    support: list[Condition]
    regions: list[Condition]
    winners: dict[Node, Array] = field(default_factory=dict)
    boxes: Boxes | None = None
    cut: Cut = Cut()

    @property
    def count(self) -> int:
        return len(self.piece)

    @property
    def conditions(self) -> list[Condition]:
        return [*self.support, *self.regions]

    @property
    def polynomial_conditions(self) -> list[Condition]:
        """The conditions, in which each ball appears once: by its squared length."""
        balls = {one.constraint.squared for one in self.conditions}
        return [
            one for one in self.conditions if one.constraint in balls or not one.constraint.squared
        ]


_KNOWN: WeakKeyDictionary[Problem, dict[Cut, Cells]] = WeakKeyDictionary()


def cut_into_cells(problem: Problem, cut: Cut | None = None, most: int = MAX_CELLS) -> Cells:
    """Raises `TooLarge` if a piece has more than ``most`` cells."""
    cut = cut or Cut()
    if not (cut.kinks or cut.extra or any("indicator" in tree.uses for tree in problem.trees)):
        return _cells(problem, np.arange(problem.loss.count), [])
    known = _KNOWN.setdefault(problem, {})
    if cut not in known:
        cutter, count = _Cutter(problem, cut, most), problem.loss.count
        if problem.loss.regions:
            each = [cutter.cells(piece) for piece in range(count)]
        else:
            each = [cutter.cells(0)] * count
        if not any(each):
            raise EmptyAdversaryError(
                f"No point meets the constraints: {', '.join(map(str, problem.support))}. Check "
                "that their bounds overlap."
            )
        piece = np.repeat(np.arange(count), [len(cells) for cells in each])
        known[cut] = _described(problem, cut, piece, [cell for cells in each for cell in cells])
    return known[cut]


# ---- Listing the cells ----


class _Fact(NamedTuple):
    """One entry of a constraint holds, with room to spare if ``strict``."""

    constraint: Constraint
    place: int
    strict: bool = False


@dataclass
class _Cell:
    """A cell in the making. A task is a fact, a choice of facts, or an entry that needs a case."""

    tasks: list[_Fact | list[_Fact] | Entry]
    winners: dict[Entry, int] = field(default_factory=dict)
    facts: list[_Fact] = field(default_factory=list)
    ranges: dict[Direction, Range] = field(default_factory=dict)

    def child(self, tasks: list, winners: dict[Entry, int]) -> "_Cell":
        return _Cell(self.tasks + tasks, self.winners | winners, [*self.facts], {**self.ranges})


class _Cutter:
    def __init__(self, problem: Problem, cut: Cut, most: int) -> None:
        self.problem, self.cut, self.most, self.lines = problem, cut, most, Lines(problem)
        self._within: dict[Entry, tuple[Entry, ...]] = {}
        self._parts = cache(self._uncut_inputs)

    def cells(self, piece: int) -> list[_Cell]:
        """Breadth first, so that too many cells show early."""
        pending, done = deque([_Cell(self._first_tasks(piece))]), []
        while pending:
            cell = pending.popleft()
            children = self._settle(cell)
            if children is None:
                done.append(cell)
            pending += [child for child in children or () if self._take_in_facts(child)]
            if len(pending) + len(done) > self.most:
                raise TooLarge(
                    f"The kinks, events and finite sets cut the support into more than {self.most} "
                    "cells, which is the limit. Their counts multiply over the coordinates: use "
                    "fewer of them, or bound convex moments from above, which needs no cut."
                )
        return done

    def _first_tasks(self, piece: int) -> list:
        """Tasks are taken from the end: the support first, since it rules out the most."""
        problem = self.problem
        functions = [moment.args[0] for c in problem.moments for moment in c.moments]
        functions += filter(None, [problem.loss.features, self.cut.extra])
        entries = [Entry(f, place) for f in functions if not f.affine for place in range(f.size)]
        facts = [_Fact(c, place) for c in problem.support for place in range(c.slack.size)]
        for region in problem.loss.regions:
            places = np.flatnonzero(region.binds[piece]).tolist()
            facts += [_Fact(region.constraint, place) for place in places]
        facts.sort(key=lambda fact: fact.constraint.slack.affine)
        return [inner for entry in entries for inner in self._cut_within(entry)] + facts

    def _settle(self, cell: _Cell) -> list[_Cell] | None:
        """Work on until the cell splits, and return its parts. None means that it is finished."""
        while self._take_in_facts(cell):
            if not cell.tasks:
                return None
            task = cell.tasks.pop()
            if isinstance(task, list):
                return [cell.child([fact], {}) for fact in task]
            if waiting := self._undecided(task, cell):
                cell.tasks += [task, *waiting]
            elif isinstance(task, Entry) and task not in cell.winners:
                return [cell.child(tasks, {task: k}) for k, tasks in enumerate(self._cases(task))]
        return []

    def _take_in_facts(self, cell: _Cell) -> bool:
        """Record the next facts that wait for no choice. Returns whether any point may be left."""
        while cell.tasks and isinstance(fact := cell.tasks[-1], _Fact):
            if self._undecided(fact, cell):
                break
            cell.tasks.pop()
            cell.facts.append(fact)
            c = fact.constraint
            form = self.lines.form(Entry(c.slack, fact.place), cell.winners)
            if form is not None and not c.semidefinite:
                direction, values = allowed(form, fact.strict, c.relation == "==")
                cell.ranges[direction] = cell.ranges.get(direction, Range()) & values
                if cell.ranges[direction].empty:
                    return False
        return True

    def _cases(self, entry: Entry) -> Iterator[list]:
        """For each case of an entry, what holds where it applies."""
        node = entry.node
        if node.op != "indicator":
            if table_of(node).shape[1] > self.most:
                raise TooLarge(f"A maximum has more than {self.most} branches, which is the limit.")
            cases = cases_of(node)
            first = entry.place * len(cases.strict)
            for needs in cases.needs:
                places = np.flatnonzero(needs).tolist()
                yield [_Fact(cases.conditions, first + k, bool(cases.strict[k])) for k in places]
            return
        event = event_of(node)
        inside = [_Fact(c, k) for c in event.inside for k in range(c.slack.size)]
        outside = [_Fact(c, k, True) for c in event.outside for k in range(c.slack.size)]
        alternatives = [np.flatnonzero(marks).tolist() for marks in node.data]
        for places in alternatives:
            yield [inside[k] for k in places]
        # Outside the domain of a function, neither an inequality nor its reverse holds.
        spelled_out = node in self.cut.complements and not any(map(_has_domain, node.walk()))
        yield [[outside[k] for k in places] for places in alternatives if spelled_out]

    def _undecided(self, task: _Fact | Entry, cell: _Cell) -> list[Entry]:
        """The entries that need a case before a fact is recorded, or before an entry gets one."""
        if isinstance(task, _Fact):
            parts = [Entry(task.constraint.slack, task.place)]
        elif task.node.op == "indicator":
            parts = []
        else:
            table = table_of(task.node)
            parts = [Entry(table, task.place * table.shape[1] + k) for k in range(table.shape[1])]
        within = [inner for part in parts for inner in self._cut_within(part)]
        return [inner for inner in within if inner not in cell.winners]

    def _cut_within(self, entry: Entry) -> tuple[Entry, ...]:
        """The outermost entries that are cut, in the tree of an entry."""
        return bottom_up(entry, self._parts, self._find_cut_within, self._within)

    def _is_cut(self, node: Node) -> bool:
        cut = node in self.cut.kinks or node is self.cut.extra or node.op == "indicator"
        return cut and not node.affine

    def _uncut_inputs(self, entry: Entry) -> list[Entry]:
        return [] if entry.node.affine or self._is_cut(entry.node) else self.lines.inputs(entry)

    def _find_cut_within(self, entry: Entry) -> tuple[Entry, ...]:
        if self._is_cut(entry.node):
            return (entry,)
        within = (inner for part in self._parts(entry) for inner in self._within[part])
        return tuple(dict.fromkeys(within))


def _has_domain(node: Node) -> bool:
    return node.random and not node.multiplies and (node.one_sided or node.op in UNKNOWN)


# ---- Describing them as arrays ----


def _cells(problem: Problem, piece: Array, cuts: list[Condition]) -> Cells:
    support = [Condition(c, np.ones((len(piece), c.slack.size), bool)) for c in problem.support]
    regions = [Condition(r.constraint, r.binds[piece]) for r in problem.loss.regions]
    return Cells(piece, _with_squares(support + cuts), _with_squares(regions))


def _with_squares(conditions: list[Condition]) -> list[Condition]:
    squares = [(one.constraint.squared, one.binds) for one in conditions]
    return conditions + [Condition(square, binds) for square, binds in squares if square]


def _described(problem: Problem, cut: Cut, piece: Array, cells: list[_Cell]) -> Cells:
    given = {*problem.support, *(region.constraint for region in problem.loss.regions)}
    binds: dict[Constraint, Array] = {}
    winners: dict[Node, Array] = {}
    for b, cell in enumerate(cells):
        for c, place, _ in cell.facts:
            if c not in given:
                if c not in binds:
                    binds[c] = np.zeros((len(cells), c.slack.size), bool)
                binds[c][b, place] = True
        for (node, place), case in cell.winners.items():
            if node not in winners:
                winners[node] = np.zeros((len(cells), *table_of(node).shape), bool)
            winners[node][b, place, case] = True
    plain = _cells(problem, piece, [Condition(c, marks) for c, marks in binds.items()])
    return Cells(piece, plain.support, plain.regions, winners, _boxes(cells, problem.d), cut)


def _boxes(cells: list[_Cell], d: int) -> Boxes:
    ends, axes, everything = np.empty((4, len(cells), d)), [axis(j) for j in range(d)], Range()
    for b, j in np.ndindex(len(cells), d):
        values = cells[b].ranges.get(axes[j], everything)
        ends[0, b, j], ends[2, b, j] = _around(values.low, values.open_low)
        ends[1, b, j], ends[3, b, j] = (-end for end in _around(-values.high, values.open_high))
    return Boxes(*ends)


def _around(low: Fraction | float, is_open: bool) -> tuple[float, float]:
    """The nearest floats that are no greater than a lower end, and that lie within it."""
    near = float(low)
    outer = near if near <= low else np.nextafter(near, -np.inf)
    inner = near if near > low or (near == low and not is_open) else np.nextafter(near, np.inf)
    return outer, inner
