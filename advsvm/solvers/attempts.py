"""The ways to solve the general program, from the cheapest on. Each yields candidates."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from advsvm.certify.candidate import Candidate
from advsvm.certify.cells import Cut, cut_into_cells
from advsvm.errors import TooLarge
from advsvm.reformulate.relaxation import convex_part, has_high_powers, relax
from advsvm.reformulate.rules.general import General, GeneralProgram
from advsvm.reformulate.scaling import Scaling, choose_scaling
from advsvm.reformulate.sizes import check_raised_order
from advsvm.solvers.anchors import anchors
from advsvm.solvers.conic import (
    ScaledProgram,
    idle_moments,
    measured_units,
    solve_plainly,
    solve_with_margin,
    solve_without_limits,
)
from advsvm.solvers.options import Options
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

MAX_RESCALINGS = 3
"""Each corrects the units by up to four orders of magnitude."""


@dataclass
class Job:
    """Some rows of a problem for the general rule. Its last program loosened ``relaxed``."""

    rule: General
    problem: Problem
    options: Options
    relaxed: list[str] = field(default_factory=list)

    def program(
        self, tight: bool, scaling: Scaling | None = None, far: bool = False
    ) -> GeneralProgram:
        """With ``far``, each piece's atom is expected where that piece takes over."""
        places = None
        if far:
            scaling = scaling or choose_scaling(self.problem)
            places = anchors(self.problem, scaling)
        use = self.options.solver.traits.footprint
        program = self.rule.program(self.problem, scaling, False, places, use=use)
        if tight and program.relaxed and not program.relaxation.needed:
            with suppress(TooLarge):
                program = self.rule.program(self.problem, program.scaling, True, places, use=use)
        self.relaxed = program.relaxed
        return program


Attempt: TypeAlias = Callable[[Job], Iterator[Candidate]]


def first(job: Job) -> Iterator[Candidate]:
    """The smallest program, at an ordinary accuracy. Higher moments are seldom met by luck."""
    tight = has_high_powers(job.problem)
    return solve_plainly(ScaledProgram(job.program(tight)), job.options)


def tightened(job: Job) -> Iterator[Candidate]:
    """If an equation was relaxed, the larger program that lifts and cuts to keep it."""
    if job.relaxed and not (has_high_powers(job.problem) or relax(job.problem).needed):
        yield from solve_plainly(ScaledProgram(job.program(tight=True)), job.options)


def careful(job: Job) -> Iterator[Candidate]:
    """For far pieces, faint tails and unlimited room: own units, and a dual point to rounding."""
    return solve_with_margin(ScaledProgram(job.program(tight=True, far=True)), job.options)


def without_idle_moments(job: Job) -> Iterator[Candidate]:
    """A moment that escaping mass can meet for free has a multiplier of exactly zero.

    A solver only approaches that, and slowly. Leaving a moment out can only raise the bound.
    """
    program = job.program(tight=True)
    if not program.relaxation.localised:
        part = convex_part(job.problem)
        # An event that is left out takes its cells along, and a dual point is laid out by cell.
        counts = {cut_into_cells(problem, Cut()).count for problem in (part, job.problem)}
        if len(part.constraints) < len(job.problem.constraints) and len(counts) == 1:
            yield from careful(Job(job.rule, part, job.options))
    elif idle := idle_moments(ScaledProgram(program), job.options):
        program = job.rule.program(job.problem, program.scaling, tight=True, ignored=idle)
        yield from solve_with_margin(ScaledProgram(program), job.options)


def of_order(order: int, job: Job) -> Iterator[Candidate]:
    """A later program in the hierarchy of moment matrices, if it differs from the one before.

    An exact program can only gain digits, which is not worth a lift that mixes coordinates.
    """
    before, now = (relax(job.problem, tight=True, order=k) for k in (order - 1, order))
    if not (job.relaxed or (now.monomials and now.monomials.separate)):
        return
    if now.localised and now.monomials != before.monomials:
        program = job.rule.program(job.problem, tight=True, order=order)
        check_raised_order(program.set.cones, job.problem.n)
        yield from solve_with_margin(ScaledProgram(program), job.options)


def rescaled(job: Job) -> Iterator[Candidate]:
    """Where the guess at the units was wrong: pull in far pieces, take the units from a solution,
    or ignore near faces."""
    scaled = ScaledProgram(job.program(tight=True), pulled_in=True)
    if scaled.has_far_pieces:
        yield from solve_with_margin(scaled, job.options)
    yield from _in_measured_units(job)
    roomy = choose_scaling(job.problem, roomy=True)
    if not job.options.solver.stopped and (roomy.step != choose_scaling(job.problem).step).any():
        program = job.program(tight=True, scaling=roomy)
        yield from solve_with_margin(ScaledProgram(program), job.options)


def _in_measured_units(job: Job) -> Iterator[Candidate]:
    scaling: Scaling | None = None
    unit: Array | None = None
    scaled = ScaledProgram(job.program(tight=True))
    for _ in range(MAX_RESCALINGS):
        if job.options.solver.stopped or not (measured := measured_units(scaled, job.options)):
            return
        scaling, unit = measured
        scaled = ScaledProgram(job.program(tight=True, scaling=scaling), unit)
        yield from solve_with_margin(scaled, job.options)


def without_limits(job: Job) -> Iterator[Candidate]:
    """A distribution that attains the worst case, where the first only approached it."""
    return solve_without_limits(ScaledProgram(job.program(tight=True)), job.options)
