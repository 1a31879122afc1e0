"""Both bounds on a sum that is not expanded.

The parts give the upper bound. If they are an exact split, a coupling of their distributions
gives the lower one. Otherwise a distribution comes from the worst case of a few pieces of the loss.
Either way, it is measured on the problem as written.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.certify.parts import Part, as_rows, chosen_pieces, parts_agree, shifted, upper_of_parts
from advsvm.certify.split import loss_by_coordinate
from advsvm.errors import TooLarge
from advsvm.reformulate.planner import plan, program_of
from advsvm.reformulate.rule import Partition
from advsvm.reformulate.rules.sums import SumRule
from advsvm.reformulate.sums import JointProgram, SumProgram
from advsvm.solvers.backend import maximise
from advsvm.solvers.coupling import coupled, pieces_used
from advsvm.solvers.options import Options
from advsvm.solvers.retries import Loop
from advsvm.solvers.route import Route
from advsvm.solvers.tally import Tally
from advsvm.solvers.tangents import spread_by_covariance, tangents
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

PART_SHARES = (1 / 2, 1 / 200)
"""Of ``tol``, for the parts. The second is for those whose values cancel in the sum."""

TANGENTS, TANGENT_ROUNDS = 6, 4
"""So many pieces stand for the loss in the search for a distribution, which moves them so often."""

SHIFT_VARIABLES = 50_000
"""The affine functions that pass between the terms are fitted on rows that take no more."""


class SumLoop:
    """The work on one batch of rows."""

    def __init__(self, problem: Problem, rule: SumRule, options: Options) -> None:
        self.problem, self.rows = problem, np.arange(problem.n)
        self.family = rule.family
        self.options = replace(options, form=rule.part_form)
        self.partition, self.tally = rule.apply(problem), Tally(problem, options.tol)

    def run(self, seek_attained: bool) -> Tally:
        with np.errstate(all="ignore"):
            if self.partition.exact:
                self._couple(seek_attained)
            else:
                self._bound_and_search(seek_attained)
        return self.tally

    def _may_retry(self) -> bool:
        return len(self.tally.open_rows()) > 0 and not self.options.solver.stopped

    def _couple(self, seek_attained: bool) -> None:
        parts = self.partition.parts
        for share in PART_SHARES:
            options = replace(self.options, tol=share * self.options.tol)
            found = [_solved(part.problem, options, seek_attained) for part in parts]
            atoms = coupled(self.problem, parts, [tally.atoms for tally in found])
            self._offer_bound(parts, found, atoms)
            self.tally.offer(self.rows, Candidate(atoms))
            for part, tally in zip(parts, found):
                by_copy = tally.unbounded.reshape(len(part.rows), -1)
                self.tally.unbounded[part.rows] |= by_copy.any(axis=1)
            if not self._may_retry() or any(len(tally.open_rows()) for tally in found):
                break

    def _bound_and_search(self, seek_attained: bool) -> None:
        partition, problem = self.partition, self.problem
        options = replace(self.options, tol=PART_SHARES[0] * self.options.tol)
        parts = _batched(partition.parts)
        if partition.dual:
            found = [Tally(parts[0].problem, options.tol)]
            found[0].offer(np.arange(parts[0].problem.n), Candidate(dual=partition.dual))
        else:
            found = [_solved(part.problem, options) for part in parts]
        if partition.choices is None:
            pieces = tangents(problem, _scattered(problem, parts, found))
        else:
            together = parts if len(parts) == 1 else [loss_by_coordinate(problem)]
            pieces = chosen_pieces(problem, together, partition.choices)
        few = self._worst_case_of(pieces, seek_attained)
        self._offer_bound(parts, found, few.atoms)
        self._search(few, seek_attained)
        if self.family and self.family.matrix is not None and len(self.tally.open_rows()):
            terms = [part.problem.loss for part in partition.parts]
            atoms = spread_by_covariance(problem, terms, self.family.matrix)
            self.tally.offer(self.rows, Candidate(atoms))
        if partition.common_mean and self._may_retry():
            self._share_the_mean(options)

    def _share_the_mean(self, options: Options) -> None:
        with suppress(TooLarge):  # there is a bound already
            if (shifts := _best_shifts(self.problem, self.partition, options)) is not None:
                parts = _batched(shifted(self.partition.parts, shifts))
                found = [_solved(part.problem, options) for part in parts]
                self._offer_bound(parts, found, self.tally.atoms)

    def _worst_case_of(self, pieces: Loss, seek_attained: bool) -> Tally:
        options = replace(self.options, form="auto", tol=PART_SHARES[0] * self.options.tol)
        return _solved(self.problem.with_loss(pieces), options, seek_attained)

    def _search(self, few: Tally, seek_attained: bool) -> None:
        """Alternate between the worst case of some pieces, and the pieces at its atoms."""
        problem, tally = self.problem, self.tally
        for left in reversed(range(TANGENT_ROUNDS)):
            before = problem.shares @ tally.bounds.lower.value
            tally.offer(self.rows, Candidate(replace(few.atoms, pieces=0 * few.atoms.pieces)))
            tally.unbounded |= few.unbounded & np.isposinf(tally.bounds.upper.value)
            gain = problem.shares @ tally.bounds.lower.value - before
            if not (left and self._may_retry() and gain > tally.allowed_gap()):
                break
            heaviest = np.argsort(-few.atoms.weights, axis=1)[:, :TANGENTS, None]
            pieces = tangents(problem, np.take_along_axis(few.atoms.points, heaviest, axis=1))
            few = self._worst_case_of(pieces, seek_attained)

    def _offer_bound(self, parts: list[Part], found: list[Tally], atoms: Atoms) -> None:
        inner = [c for tally in found for c in tally.relaxed]
        self.tally.relaxed = [*self.partition.relaxed, *inner]
        if parts_agree(self.problem, parts, atoms):
            upper = upper_of_parts(self.problem, parts, [tally.bounds.upper for tally in found])
            self.tally.offer_bound(upper, _multipliers(self.problem, parts, found))
        else:
            self.tally.mismatch = True


def problem_below(
    problem: Problem, program: SumProgram, z: Array | None
) -> tuple[Problem, int] | None:
    """An ordinary problem, so many times whose worst case is at most the sum's for all decisions.

    It is the only part of an exact split, or else has the pieces that the solution ``z`` uses.
    """
    parts = program.parts
    if parts[0].coordinates is None or z is None:
        return None
    if program.exact and len(parts) == 1:
        return parts[0].problem, problem.d
    if not all(part.problem.loss.is_max_affine for part in parts):
        return None
    choices = pieces_used(problem, parts, program.moments_of_parts(z))
    return problem.with_loss(chosen_pieces(problem, parts, choices)), 1


def _batched(parts: list[Part]) -> list[Part]:
    """Many terms on few rows are quicker to solve together."""
    first = parts[0]
    convex = all(part.problem.loss.is_max_affine for part in parts)
    together = first.coordinates is None and convex and not first.problem.pooled
    return [as_rows(parts)] if together and first.problem.n < len(parts) else parts


def _solved(problem: Problem, options: Options, seek_attained: bool = False) -> Tally:
    """The ordinary route, with the batches of rows joined."""
    rule = plan(problem, options.form)
    route, count = Route(rule, options), max(rule.rows_at_once(), 1)
    if problem.pooled or count >= problem.n:
        return Loop(problem, route).run(seek_attained)
    whole = Tally(problem, options.tol)
    for rows in np.split(np.arange(problem.n), range(count, problem.n, count)):
        whole.adopt(rows, Loop(problem.take(rows), route).run(seek_attained))
    return whole


def _multipliers(
    problem: Problem, parts: list[Part], found: list[Tally]
) -> dict[Constraint, Array]:
    """A part's value is the mean over its copies, so a shared budget is worth that many times more
    to the sum."""
    prices = {c: np.zeros((problem.n, 1, c.slack.size)) for c in problem.moments}
    for part, tally in zip(parts, found):
        if part.coordinates is None:
            for c, price in prices.items():
                price += tally.multipliers[c].reshape(problem.n, -1, 1, c.slack.size).sum(axis=1)
        for own, copy, written, entry in part.links:
            if own.moments and written.moments:
                each = tally.multipliers[own].reshape(len(part.rows), part.copies)
                prices[written][part.rows, 0, entry] += (
                    each.sum(1) if copy is None else each[:, copy]
                )
    return prices


def _scattered(problem: Problem, terms: list[Part], found: list[Tally]) -> Array:
    """Points ``(n, m, d)`` that make one of the moves of each term's adversary, at random."""
    rng, count = np.random.default_rng(0), TANGENTS // 2
    moves = np.zeros((problem.n, count, problem.d))
    for part, atoms in zip(terms, (tally.atoms for tally in found)):
        draws = (atoms.weights > 0) * rng.random((count, *atoms.weights.shape))
        points = np.take_along_axis(atoms.points, draws.argmax(axis=2).T[..., None], axis=1)
        own = points - part.problem.X[:, None]
        moves += own.reshape(problem.n, -1, count, problem.d).sum(axis=1)
    X = problem.X[:, None]
    return np.hstack([X, X + moves, X - moves])


def _best_shifts(problem: Problem, partition: Partition, options: Options) -> Array | None:
    """The prices of the equations that give all the terms' adversaries one mean."""
    size = problem.d * sum(part.problem.loss.count for part in partition.parts)
    if not (count := min(problem.n, SHIFT_VARIABLES // size)):
        return None
    rows = np.linspace(0, problem.n - 1, count).astype(int)
    few = [Part(p.problem.take(rows), np.arange(count), None, []) for p in partition.parts]
    program = JointProgram(problem.take(rows), replace(partition, parts=few), program_of, "auto")
    M, offset = program.cost_map()
    cost = M @ program.problem.loss.coefficients() + offset
    unit = np.abs(cost).mean() or 1.0
    solution = maximise(program.set, cost / unit, options.solver)
    return None if solution is None else program.shifts(unit * solution[1])
