"""Under a first moment, the worst case is ``max_k s_k + σ r``.

Here ``s`` are the pieces at ``x``, and ``r`` is the radius of the smallest dual-norm ball round
their slopes. Its centre and ``r`` are the multipliers (Theorem 3.1 of the paper).

Accepts a fixed mean with a bound on ``E‖δ‖``. Emits the answer for up to two pieces, whose ball is
centred between them, and otherwise the problem on one row that finds the ball. Exact.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import Atoms, Candidate, DualPoint, known
from advsvm.reformulate.rule import Formula, Reduction, Rule
from advsvm.reformulate.rules.shared import far_atoms
from advsvm.reformulate.terms import budget_term, steepest_direction, term_dual
from advsvm.spec.evaluation import norm
from advsvm.spec.interval import Array, Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.presets import MeanNorm
from advsvm.spec.problem import Problem, pose
from advsvm.spec.structure import Term, terms


class EnclosingBall(Rule):
    forms = ("direct", "auto")

    def refusal(self) -> str | None:
        loss = self.whole.loss
        one_ball = loss.A.shape[0] == 1 or loss.count <= 2
        if self.family and self.family.kind == "norm" and loss.is_max_affine and one_ball:
            return None
        return (
            "a maximum of affine pieces under a fixed mean and one bound on E‖δ‖, where rows with "
            "more than two pieces share their slopes"
        )

    def apply(self, problem: Problem) -> Formula | Reduction:
        found = self.terms if self.terms and self.rows_share_terms else terms(problem) or []
        A = problem.loss.A.mid
        if A.shape[1] > 2:
            return Reduction(
                self._unit, partial(self._from_unit, problem, found), "find the smallest ball"
            )
        direction = steepest_direction(A[:, -1] - A[:, 0], budget_term(found).p)
        pieces = np.broadcast_to([0, A.shape[1] - 1], (len(A), 2))
        moves = np.stack([-direction, direction], axis=1)
        unit = Atoms(moves, np.full(pieces.shape, 0.5), pieces, np.zeros(1, bool))
        dual = self._dual(problem, found, (A[:, 0] + A[:, -1]) / 2)
        return Formula(lambda tol: Candidate(_atoms(problem, found, unit, tol), dual))

    @cached_property
    def _unit(self) -> Problem:
        """The worst case of the slopes alone, for ``σ = 1``. All rows share this object."""
        loss = Loss(self.whole.loss.A, Interval(np.zeros((1, self.whole.loss.count))))
        return pose(loss, MeanNorm(1.0, budget_term(self.terms or []).p), np.zeros(self.whole.d))

    def _from_unit(
        self, problem: Problem, found: list[Term], unit: Candidate, tol: float
    ) -> Candidate:
        centre = unit.dual.multipliers.get(self._unit.constraints[0]) if unit.dual else None
        dual = None if centre is None else self._dual(problem, found, known(centre[:, 0]))
        return Candidate(unit.atoms and _atoms(problem, found, unit.atoms, tol), dual)

    def _dual(self, problem: Problem, found: list[Term], centre: Array) -> DualPoint:
        """Any centre gives a ball round the slopes, and so a bound."""
        assert self.family
        loss, by_group = problem.loss, self.rows_share_terms
        away = loss.A.mid - centre[:, None]
        radius = norm(away, self.family.q).max(axis=1, keepdims=True) * (1 + CURVATURE_MARGIN)
        rows = loss.groups(problem.n)[0] if by_group else np.arange(problem.n)
        beta = loss.take(rows).slope_of(np.zeros(len(rows), int)) - away[:, 0]
        return term_dual(problem.X, found, beta, [(radius, away)], by_group)


def _atoms(problem: Problem, found: list[Term], unit: Atoms, tol: float) -> Atoms:
    """Stretch a distribution of mean zero until it spends each row's budget."""
    term = budget_term(found)
    spent = np.vecdot(unit.weights, norm(unit.points, term.p))
    stretch = term.bound / np.where(spent > 0, spent, np.inf)
    scores = problem.loss.heights(problem.X)
    return far_atoms(
        problem, scores, replace(unit, points=unit.points * stretch[:, None, None]), tol
    )
