"""The best bounds so far on each row of a problem, with the evidence for them."""

from dataclasses import fields
from typing import TypeVar

import numpy as np

from advsvm.certify.budget import ROW_GAP, TAIL_DIGITS, TAIL_FLOOR
from advsvm.certify.candidate import Atoms, Candidate, DualPoint, known
from advsvm.certify.checker import Bounds, check, row_multipliers, scale_of
from advsvm.certify.lower import Lower
from advsvm.certify.upper import Upper
from advsvm.memory import FEWER, FLOAT_BYTES, check_memory
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

SWAMPING = 1 / 8
"""Rounding at one point that takes this share of the allowed gap will take all of it in a proof."""

Side = TypeVar("Side", Upper, Lower)


class Tally:
    """Every bound is true, so each side of each row simply keeps its best.

    Attributes
    ----------
    bounds, atoms, multipliers
        Until a row has a lower bound, its atoms are the nearest to meeting the spec so far.
    relaxed, unbounded
        What the solvers noticed, which serves only to explain a gap: the constraints that were
        loosened, and the rows that seem to have no finite worst case.
    mismatch
        Whether the checker rejected the parts of a sum.
    left_out
        Why a retry was not made, if it was for want of memory.
    """

    def __init__(self, problem: Problem, tol: float) -> None:
        n, prices = problem.n, sum(c.slack.size for c in problem.moments)
        check_memory(FLOAT_BYTES * n * prices, f"Keeping {n:,} × {prices:,} multipliers", FEWER)
        self.problem, self.tol = problem, tol
        self.bounds, self.atoms = Bounds.unknown(n), Atoms.at(problem.X)
        self.multipliers = {c: np.full((n, 1, c.slack.size), np.nan) for c in problem.moments}
        self.relaxed: list[str] = []
        self.unbounded = np.zeros(n, bool)
        self.mismatch = False
        self.left_out = ""

    def offer(self, rows: Array, candidate: Candidate, real_atoms: bool = False) -> None:
        """Check a candidate for some rows. With ``real_atoms``, those may displace a limit."""
        part = self.problem if len(rows) == self.problem.n else self.problem.take(rows)
        prices = {} if candidate.dual else {c: m[rows] for c, m in self.multipliers.items()}
        found = check(part, candidate, self.tol, prices)
        if candidate.dual:
            self._keep_upper(part, rows, found.upper, candidate.dual)
        if candidate.atoms:
            self._keep_lower(part, rows, found.lower, candidate.atoms, real_atoms)

    def offer_bound(self, upper: Upper, multipliers: dict[Constraint, Array]) -> None:
        """An upper bound on all rows that the checker has proved through the parts of a sum."""
        dual = DualPoint(self.problem.X, multipliers)
        self._keep_upper(self.problem, np.arange(self.problem.n), upper, dual)

    def adopt(self, rows: Array, batch: "Tally") -> None:
        """Take over all that is known of some rows."""
        every = np.ones(len(rows), bool)
        _copy(self.bounds.upper, batch.bounds.upper, rows, every)
        _copy(self.bounds.lower, batch.bounds.lower, rows, every)
        for c, multiplier in batch.multipliers.items():
            self.multipliers[c][rows] = multiplier
        self.atoms, self.unbounded[rows] = self.atoms.replaced(rows, batch.atoms), batch.unbounded
        self.relaxed = [*self.relaxed, *batch.relaxed]
        self.left_out = self.left_out or batch.left_out

    def merge(self, rows: Array, batch: "Tally") -> None:
        """Take over those bounds on some rows that are better than the ones here."""
        part = batch.problem
        self._keep_upper(part, rows, batch.bounds.upper, DualPoint(part.X, batch.multipliers))
        self._keep_lower(part, rows, batch.bounds.lower, batch.atoms, real_atoms=False)
        self.unbounded[rows] = batch.unbounded
        self.relaxed = [*self.relaxed, *batch.relaxed]
        self.left_out = self.left_out or batch.left_out

    def _keep_upper(self, part: Problem, rows: Array, new: Upper, dual: DualPoint) -> None:
        upper, lower = self.bounds.upper, self.bounds.lower
        wins = self._exceeds(part, upper.value[rows], new.value)
        _copy(upper, new, rows, wins)
        for c, multiplier in row_multipliers(part, dual).items():
            self.multipliers[c][rows[wins]] = multiplier[wins]
        refuted = self._too_high(part, rows, lower.value[rows], lower.change[rows])
        lower.value[rows[refuted]] = -np.inf

    def _keep_lower(
        self, part: Problem, rows: Array, new: Lower, atoms: Atoms, real_atoms: bool
    ) -> None:
        old = self.bounds.lower
        new.value[self._too_high(part, rows, new.value, new.change)] = -np.inf
        to_beat = old.value[rows]
        if real_atoms:
            good_enough = self.bounds.upper.value[rows] - self.allowed_gap()
            to_beat = np.where(atoms.limit, np.inf, good_enough)
        wins = self._exceeds(part, new.value, to_beat)
        if not (part.pooled and np.isfinite(to_beat).any()):
            nearer = self._exceeds(part, old.residual[rows], new.residual)
            wins |= np.isneginf(to_beat) & (nearer | np.isinf(old.residual[rows]))
        _copy(old, new, rows, wins)
        if part is self.problem and wins.all():
            self.atoms = atoms
        elif wins.any():
            self.atoms = self.atoms.replaced(rows[wins], atoms.take(wins))

    def _too_high(self, part: Problem, rows: Array, lower: Array, change: Array) -> Array:
        """A distribution that passes the upper bound gained too much from its residual."""
        upper = self.bounds.upper.value[rows]
        return self._exceeds(part, lower, upper + ROW_GAP * self.tol * (np.abs(upper) + change))

    def allowed_gap(self) -> float:
        gap = ROW_GAP * self.tol * scale_of(self.problem, self.bounds, self.tol)
        if not self.problem.loss.probability:
            return gap
        upper = self.problem.shares @ self.bounds.upper.value
        return min(gap, ROW_GAP * max(TAIL_DIGITS * upper, TAIL_FLOOR))

    def gap(self) -> float:
        return float(self.problem.shares @ (self.bounds.upper.value - self.bounds.lower.value))

    def open_rows(self) -> Array:
        """The rows that are worth more work. There are none once their mean is settled."""
        upper, lower, allowed = self.bounds.upper.value, self.bounds.lower.value, self.allowed_gap()
        with np.errstate(invalid="ignore"):
            gaps = np.where(self.unbounded & np.isfinite(lower), 0, upper - lower)
            if abs(self.problem.shares @ gaps) <= allowed:
                return np.zeros(0, int)
        return np.flatnonzero(~(np.abs(gaps) <= allowed) | self.problem.pooled)

    def swamped(self) -> bool:
        """Whether the rounding of the loss, and of the moments at their prices, fills the gap."""
        problem, atoms = self.problem, self.atoms
        with np.errstate(all="ignore"):
            at_mean = problem.enclose(atoms.weights[:, None] @ atoms.points)
            rounding = problem.loss.scores(problem.X[:, None]).max(axis=2).radii
            for c, multiplier in self.multipliers.items():
                errors = at_mean.flat(c.slack).radii
                rounding = rounding + np.vecdot(np.abs(known(multiplier)), errors)
            return bool(problem.shares @ rounding[:, 0] > SWAMPING * self.allowed_gap() > 0)

    @staticmethod
    def _exceeds(part: Problem, new: Array, old: Array) -> Array:
        """Rows that share a budget stand or fall together."""
        return np.full(part.n, part.shares @ new > part.shares @ old) if part.pooled else new > old


def _copy(old: Side, new: Side, rows: Array, wins: Array) -> None:
    for field in fields(old):
        getattr(old, field.name)[rows[wins]] = getattr(new, field.name)[wins]
