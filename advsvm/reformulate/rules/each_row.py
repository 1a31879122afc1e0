"""Under budgets on sums of costs, each row's small dual is solved by Newton's method."""

from functools import partial

import numpy as np

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.certify.candidate import Candidate
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.row_solutions import candidate_of
from advsvm.reformulate.rule import Formula
from advsvm.spec.problem import Problem

LEAST_VARIABLES = 100_000
"""A conic program of so many takes seconds. Below that it beats compiling the row solver."""

MOST_PIECES = 1_000
"""Newton's system is dense in the pieces, and the conic program is sparse in them."""

TEMPERATURE, EPS, LEAST_ANCHOR, ACCURACY = 0.1, 1e-3, 1e-4, 1e-8
"""Of the first proximal step. Each later one is twenty times as long."""


class EachRow(FamilyRule):
    """For a maximum of affine pieces, and budgets that hold in each row's expectation."""

    def refusal(self) -> str | None:
        whole = self.whole
        large = whole.n * whole.loss.count * whole.d >= LEAST_VARIABLES
        fits = whole.loss.is_max_affine and not whole.pooled and (large or self.form == "direct")
        fits = fits and whole.loss.count <= MOST_PIECES
        limits = self.spec.family.limits if fits and self.spec else None
        if limits and {budget.scope for budget in limits.budgets} == {"row"}:
            return None
        return (
            f"a maximum of at most {MOST_PIECES:,} affine pieces, under budgets on square, "
            "absolute or Huber costs"
        )

    def apply(self, problem: Problem) -> Formula:
        return Formula(partial(self._answer, problem))

    def _answer(self, problem: Problem, tol: float) -> Candidate:
        # Numba is slow to import, and nothing else that evaluates needs it.
        from advsvm.trainers.families.row_dual import ESCAPE_MASS, Stage
        from advsvm.trainers.families.row_solver import Pieces, RowSolver

        spec = self.spec_on(problem)
        assert spec.family.limits
        solver = RowSolver.of(spec.family.limits)
        first, groups = problem.loss.groups(problem.n)
        slopes = problem.loss.take(first).slopes().mid
        scores = np.require(problem.loss.heights(problem.X), float, ["C", "W"])
        movable = np.require(slopes[..., solver.columns], float, ["C", "W"])
        pieces = Pieces(scores, movable, np.array(groups, np.intp))

        start = solver.start(np.full(scores.shape, 1 / scores.shape[1]))
        stage = Stage(TEMPERATURE, EPS, LEAST_ANCHOR, 0.0, 0.0, ACCURACY)
        strategy = solver.refine(pieces, start, stage, SPARE_BUDGET_SHARE * tol)
        found, masses = solver.solutions(pieces, strategy), strategy.masses
        if solver.escapes:
            masses = np.hstack([masses, np.full(masses.shape, ESCAPE_MASS)])
        moves = solver.widened(strategy.moves)
        return candidate_of(problem, spec, masses, moves, found.beta, found.prices)
