"""The one retry loop: offer candidates to the checker until the bounds meet, or none is left.

It also ends once a solve reaches a limit that the user set. Only what needs no solver follows that.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.errors import NotEnoughMemory, TooLarge
from advsvm.memory import within_memory
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.planner import plan
from advsvm.reformulate.relaxation import relax
from advsvm.reformulate.rules.general import General
from advsvm.reformulate.rules.one_direction import OneDirection
from advsvm.reformulate.rules.span import Span
from advsvm.reformulate.scaling import Scaling, choose_scaling
from advsvm.reformulate.sizes import check_table
from advsvm.solvers.attempts import (
    Attempt,
    careful,
    first,
    of_order,
    rescaled,
    tightened,
    without_idle_moments,
    without_limits,
)
from advsvm.solvers.diagnosis import refuse_empty, unbounded_rows
from advsvm.solvers.exchange import Exchange, suits
from advsvm.solvers.interrupts import through_numba
from advsvm.solvers.route import Route
from advsvm.solvers.search import Search
from advsvm.solvers.tally import Tally
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem

MOST_ALONE = 16
"""So many open rows are solved one by one, where no other row's numbers can disturb them."""

MOST_IN_BACKUP = 256
"""So many rows that a shortcut left open go to the general program."""

MAX_ORDER, PROGRESS = 3, 0.9
"""The degree of a lift is raised by two so many times, while the gap shrinks to this share."""

SEARCH_ROUNDS, FEWEST_ROUNDS, ROUNDS_IN_ALL = 40, 5, 200
"""The rows of a batch share the last, within these limits for each, so that giving up is quick."""


class Loop:
    """The work on one batch of rows. Each retry is a method that is named in ``RETRIES``."""

    def __init__(self, problem: Problem, route: Route) -> None:
        self.problem, self.route, self.options = problem, route, route.options
        check_table(problem.n, problem.loss.count, problem.d, route.rule.bytes_for(problem.n))
        self.tally = Tally(problem, route.options.tol)

    def run(self, seek_attained: bool) -> Tally:
        # A failed solve can leave anything, and is judged by it.
        with np.errstate(all="ignore"), through_numba():
            self._attempt(first, np.arange(self.problem.n))
            hands_over = self.options.form == "auto" and isinstance(self.route.rule, FamilyRule)
            for retry in AFTER_A_FAMILY if hands_over else RETRIES:
                if not len(rows := self.tally.open_rows()):
                    break
                if self.options.solver.stopped:
                    self.no_multipliers(rows)
                    self.stay(rows)
                    break
                with self._if_it_fits():
                    retry(self, rows)
            if seek_attained and not len(self.tally.open_rows()):
                with self._if_it_fits():
                    self.attain()
        return self.tally

    @contextmanager
    def _if_it_fits(self) -> Iterator[None]:
        """A retry that is too large leaves the bounds as they were."""
        try:
            with within_memory():
                yield
        except NotEnoughMemory as error:
            self.tally.left_out = f"A retry was left out. {error}"
        except TooLarge:
            pass

    def _offer(self, rows: Array, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            self.tally.offer(rows, candidate)
            if not np.isin(rows, self.tally.open_rows()).any():
                break

    def _attempt(self, attempt: Attempt, rows: Array) -> None:
        if self.options.solver.stopped and attempt is not first:
            return
        part = self.problem if len(rows) == self.problem.n else self.problem.take(rows)
        self._offer(rows, self.route.candidates(part, attempt))
        self.tally.relaxed = self.route.relaxed

    def _general_route(self) -> Route:
        return Route(General(self.problem, "cone", None), self.options)

    def no_multipliers(self, rows: Array) -> None:
        """The box alone bounds the loss, exactly, and a probability is at most one."""
        self.tally.offer(rows, Candidate(dual=DualPoint(self.problem.X[rows])))

    def stay(self, rows: Array) -> None:
        """Most specs allow the adversary to do nothing."""
        self.tally.offer(rows, Candidate(Atoms.at(self.problem.X[rows])))

    def diagnose(self, rows: Array) -> None:
        """An empty spec is an error. An unbounded row needs only some distribution."""
        bounds = self.tally.bounds
        unmet = rows[np.isneginf(bounds.lower.value[rows])]
        if len(unmet):
            refuse_empty(self.problem.take(rows if self.problem.pooled else unmet))
        rows = rows[np.isposinf(bounds.upper.value[rows])]
        if 0 < len(rows) <= MOST_IN_BACKUP or (len(rows) and self.problem.pooled):
            rows = rows[unbounded_rows(self.problem.take(rows), self.options.solver)]
            self.tally.unbounded[rows], route = True, self._general_route()
            for attempt in (first, tightened) if len(rows) else ():
                indifferent = self.problem.take(rows).with_loss(Loss.flat(self.problem.d))
                found = route.candidates(indifferent, attempt)
                self._offer(rows, (Candidate(candidate.atoms) for candidate in found))

    def take_care(self, rows: Array) -> None:
        self._attempt(careful, rows)

    def drop_idle(self, rows: Array) -> None:
        self._attempt(without_idle_moments, rows)

    def raise_order(self, rows: Array) -> None:
        """Climb the hierarchy for as long as that narrows the gap."""
        if not self.tally.relaxed and len(rows) > MOST_ALONE:
            return
        for order in range(1, MAX_ORDER + 1):
            before = self.tally.gap()
            self._attempt(partial(of_order, order), rows)
            if not len(rows := self.tally.open_rows()) or PROGRESS * before < self.tally.gap():
                break

    def back_up(self, rows: Array) -> None:
        """Under ``form="auto"``, the general program stands behind every shortcut.

        A loss on a line goes to `Span` first, which keeps that program in one dimension.
        """
        rule = self.route.rule
        if self.options.form != "auto" or isinstance(rule, General) or len(rows) > MOST_IN_BACKUP:
            return
        routes = [self._general_route()]
        if isinstance(rule, OneDirection):
            routes.insert(0, Route(Span(self.problem, "auto", None), self.options))
        for route in routes:
            for attempt in (first, careful):
                if len(rows := self.tally.open_rows()) and not self.options.solver.stopped:
                    self.route = route
                    self._attempt(attempt, rows)

    def hand_over(self, rows: Array) -> None:
        """The rows get all the work that they would get without formulas, however many they are."""
        rule = plan(self.problem.take(rows), "auto", shown=True)
        count = len(rows) if self.problem.pooled else max(rule.rows_at_once(), 1)
        route = Route(rule, self.options)
        for start in range(0, len(rows), count):
            part = rows[start : start + count]
            self.tally.merge(part, Loop(self.problem.take(part), route).run(seek_attained=True))

    def rescale(self, rows: Array) -> None:
        if self.tally.relaxed and np.isfinite(self.tally.bounds.upper.value).all():
            return  # the gap is then the relaxation's, in any units
        alone = not self.problem.pooled and len(rows) <= MOST_ALONE
        for part in rows[:, None] if alone else [rows]:
            self._attempt(rescaled, part)

    def exchange(self, rows: Array) -> None:
        """For a few rows with polynomials or cuts, whose gap may be the solver's lack of digits."""
        if not suits(self.problem) or len(rows) > (1 if self.problem.pooled else MOST_ALONE):
            return
        relaxation = relax(self.problem, tight=True)
        if not (relaxation.localised or relaxation.needed or self.problem.loss.features):
            return
        for row in rows[:, None]:
            part, start = self.problem.take(row), self.tally.atoms.take(row)
            scaling = choose_scaling(part)
            unit = self._unit(part, scaling)
            method = Exchange(part, scaling, relaxation.cells, start, unit, self.options)
            self._offer(row, chain(method.distributions(), method.dual_points()))
            if row[0] in self.tally.open_rows():
                break

    def search(self, rows: Array) -> None:
        """Stay at x if that is allowed. Then search row by row, until one has no distribution."""
        self.stay(rows)
        if self.problem.pooled and self.problem.n > 1:
            return
        if np.isfinite(self.tally.bounds.lower.value).all() and self.tally.swamped():
            return  # no distribution can close such a gap
        rounds = int(np.clip(ROUNDS_IN_ALL // len(rows), FEWEST_ROUNDS, SEARCH_ROUNDS))
        for row in rows[:, None]:
            self._offer(row, self._searched(row, rounds))
            if np.isneginf(self.tally.bounds.lower.value[row[0]]):
                break

    def _searched(self, row: Array, rounds: int) -> Iterator[Candidate]:
        part, tally = self.problem.take(row), self.tally
        scaling, goal = choose_scaling(part), tally.bounds.upper.value[row[0]]
        unit = self._unit(part, scaling)
        if found := Search(part, scaling, tally.atoms.take(row), unit, tally.tol).run(goal, rounds):
            yield Candidate(found)

    def _unit(self, part: Problem, scaling: Scaling) -> float:
        """An amount of loss that ``tol`` is relative to."""
        over_a_step = np.abs(part.loss.slopes().mid * scaling.step).max()
        return self.tally.allowed_gap() / self.tally.tol or over_a_step or 1.0

    def attain(self) -> None:
        """Replace limits by real atoms where those do as well. One row that has none settles it."""
        rows = np.flatnonzero(self.tally.atoms.limit & ~self.tally.unbounded)
        if self.options.solver.stopped or not (len(rows) and self.route.solves_each_row):
            return
        parts = [np.arange(self.problem.n)] if self.problem.pooled else [rows[:1], rows[1:]]
        for part in filter(len, parts):
            for candidate in self.route.candidates(self.problem.take(part), without_limits):
                self.tally.offer(part, candidate, real_atoms=True)
                if not self.tally.atoms.limit[part].any():
                    break
            else:
                return


RETRIES = (
    Loop.no_multipliers,
    Loop.diagnose,
    Loop.take_care,
    Loop.drop_idle,
    Loop.exchange,
    Loop.raise_order,
    Loop.back_up,
    Loop.rescale,
    Loop.search,
)

AFTER_A_FAMILY = (Loop.take_care, Loop.hand_over)
"""Under ``form="auto"`` these replace the retries of a `FamilyRule`. The second runs the others."""
