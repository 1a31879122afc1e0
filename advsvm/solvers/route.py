"""Follow a rule from a problem to candidates for it, through any smaller problems."""

from collections.abc import Iterator
from copy import copy
from itertools import tee

import numpy as np

from advsvm.certify.budget import RETRY_ACCURACY, SOLVER_ACCURACY
from advsvm.certify.candidate import Candidate
from advsvm.reformulate.planner import plan
from advsvm.reformulate.rule import Formula, Program, Reduction, Rule
from advsvm.reformulate.rules.general import General
from advsvm.solvers.atoms import Recovery
from advsvm.solvers.attempts import Attempt, Job, careful, first
from advsvm.solvers.backend import maximise
from advsvm.solvers.options import Options
from advsvm.spec.problem import Problem


class Route:
    """One rule, for any rows of its problem. ``relaxed`` is what its last program loosened."""

    def __init__(self, rule: Rule, options: Options) -> None:
        self.rule, self.options = rule, options
        self.relaxed: list[str] = []
        self._smaller: Route | None = None
        self._solved: Problem | None = None
        self._remembered: dict[Attempt, Iterator[Candidate]] = {}

    @property
    def solves_each_row(self) -> bool:
        """Whether the rows' atoms come from the general program, and not from a formula."""
        smaller = self._smaller
        if smaller is None:
            return isinstance(self.rule, General)
        return self.rule.keeps_rows and smaller.solves_each_row

    def candidates(self, problem: Problem, attempt: Attempt) -> Iterator[Candidate]:
        if isinstance(self.rule, General):
            job = Job(self.rule, problem, self.options, self.relaxed)
            for candidate in attempt(job):
                self.relaxed = job.relaxed
                yield candidate
            self.relaxed = job.relaxed
            return
        result = self.rule.apply(problem)
        if isinstance(result, Reduction):
            for candidate in self._through(result, attempt):
                yield result.back(candidate, self.options.tol)
        elif isinstance(result, Formula) and attempt is first:
            yield result.answer(self.options.tol)
        elif isinstance(result, Program) and attempt in (first, careful):
            yield from self._solve(
                result, problem, SOLVER_ACCURACY if attempt is first else RETRY_ACCURACY
            )

    def _through(self, reduction: Reduction, attempt: Attempt) -> Iterator[Candidate]:
        """A smaller problem that serves all rows is solved once."""
        whole = reduction.whole or reduction.problem
        if self._smaller is None or self._smaller.rule.whole is not whole:
            needs_program = not self.rule.allows_formula
            rule = plan(whole, "auto", needs_program, after=self.rule)
            self._smaller = Route(rule, self.options)
            self._smaller.relaxed = self.relaxed
        if self._solved is not reduction.problem:
            self._solved, self._remembered = reduction.problem, {}
        if attempt not in self._remembered:
            self._remembered[attempt] = tee(
                self._smaller.candidates(reduction.problem, attempt), 1
            )[0]
        for candidate in copy(self._remembered[attempt]):
            self.relaxed = self._smaller.relaxed
            yield candidate

    def _solve(self, program: Program, problem: Problem, share: float) -> Iterator[Candidate]:
        M, offset = program.cost_map()
        cost = M @ problem.loss.coefficients() + offset
        unit = np.abs(cost).mean() or 1.0
        solution = maximise(
            program.set, cost / unit, self.options.solver, self.options.accuracy(share)
        )
        if solution:
            recovery = Recovery(
                problem, program.scaling, program.moments(solution[0]), self.options.tol
            )
            distributions = recovery.distributions()
            yield Candidate(next(distributions), program.dual_point(problem, solution[1] * unit))
            yield from map(Candidate, distributions)
