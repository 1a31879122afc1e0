"""In a type-1 Wasserstein ball, the worst case is the mean loss plus the radius times a price.

The price is the largest dual norm of a slope on any row, since a little mass can follow the
steepest piece as far as the whole budget allows.

Accepts a pooled bound on ``E‖δ‖``, and nothing else. `Steepest` emits the answer. `PooledBall`
emits a program: a simplex for each row, and one row's cones for every slope that occurs. Exact.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import CURVATURE_MARGIN, LIMIT_COST
from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.reformulate.motion import Budget, Motion, first_budget
from advsvm.reformulate.rule import Formula, Moments, Program, Rule
from advsvm.reformulate.rules.general import General
from advsvm.reformulate.simplices import earnings_at_x, simplices
from advsvm.reformulate.terms import steepest_direction, term_dual, term_scaling
from advsvm.spec.evaluation import norm
from advsvm.spec.family import Family
from advsvm.spec.interval import Array, Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.presets import Wasserstein
from advsvm.spec.problem import Problem, pose
from advsvm.spec.structure import Term


class Steepest(Rule):
    forms = ("direct", "auto")

    def refusal(self) -> str | None:
        if self.family and self.family.kind == "wasserstein" and self.whole.loss.is_max_affine:
            return None
        return "a maximum of affine pieces in a Wasserstein ball"

    def apply(self, problem: Problem) -> Formula | Program:
        assert self.family
        return Formula(partial(_answer, problem, self.terms or [], self.family))


class PooledBall(Steepest):
    forms = ("reduced", "auto")
    takes_templates = True

    def refusal(self) -> str | None:
        if super().refusal() or self.whole.loss.A.shape[0] > 1:
            return "slopes that all rows share, in a Wasserstein ball"
        return None

    def apply(self, problem: Problem) -> Program:
        assert self.family
        return _PooledProgram(problem, self.terms or [], self.family)


def _dual(problem: Problem, terms: list[Term], ball: Family) -> DualPoint:
    by_group = len(terms[0].factor) == 1
    rows = problem.loss.groups(problem.n)[0] if by_group else np.arange(problem.n)
    slopes = problem.loss.take(rows).slopes().mid
    price = norm(slopes, ball.q).max() * (1 + CURVATURE_MARGIN)
    return term_dual(
        problem.X, terms, np.zeros((1, 1)), [(np.full((1, 1), price), slopes)], by_group
    )


def _answer(problem: Problem, terms: list[Term], ball: Family, tol: float) -> Candidate:
    """The row that is nearest to a steepest piece spends the whole budget."""
    n, loss, X = problem.n, problem.loss, problem.X
    first, group = loss.groups(n)
    slopes, scores = loss.take(first).slopes().mid, loss.heights(X)
    steepness, best = norm(slopes, ball.q), scores.argmax(axis=1)
    steepest = steepness >= steepness.max() * (1 - CURVATURE_MARGIN)
    gaps = np.where(steepest[group], scores[np.arange(n), best, None] - scores, np.inf)
    row, piece = np.unravel_index(gaps.argmin(), gaps.shape)
    share, gain = problem.shares[row], ball.sigma * steepness.max()
    cost, allowed = share * gaps[row, piece], LIMIT_COST * tol * gain
    mass = allowed / cost if cost > allowed > 0 else 1.0
    points, weights = np.repeat(X[:, None], 2, axis=1), np.tile([1.0, 0.0], (n, 1))
    direction = steepest_direction(slopes[group[row], piece][None], ball.p)[0]
    points[row, 1] += direction * ball.sigma / (share * mass)
    weights[row] = 1 - mass, mass
    atoms = Atoms(points, weights, np.column_stack([best, np.full(n, piece)]), np.full(n, mass < 1))
    return Candidate(atoms, _dual(problem, terms, ball))


class _PooledProgram(Program):
    """The first row of each group makes the moves of that group."""

    def __init__(self, problem: Problem, terms: list[Term], ball: Family) -> None:
        self.problem, self.terms, self.ball = problem, terms, ball
        self.movers = problem.loss.groups(problem.n)[0]
        pieces = len(self.movers) * problem.loss.count
        flat = Loss(Interval(np.zeros((1, pieces, problem.d))), Interval(np.zeros((1, pieces))))
        self.radius = first_budget(problem, float(ball.sigma))
        one = pose(flat, Wasserstein(self.radius, ball.p), np.zeros(problem.d))
        self.unit = General(one, "cone", None).apply(one)
        self.set = simplices(problem).beside(replace(self.unit.set, h=problem.n * self.unit.set.h))
        self.scaling = term_scaling(problem, self.unit.scaling.step)

    @property
    def rewrites(self) -> list[str]:
        return ["share the multipliers among the rows", *self.unit.rewrites]

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        loss = self.problem.loss
        slopes = loss.take(self.movers).slope_map(len(self.movers))
        slopes.resize((slopes.shape[0], loss.coefficients().size))  # θ has every row's offsets
        return earnings_at_x(self.problem, self.unit.cost_map()[0][:, : slopes.shape[0]] @ slopes)

    def motion(self) -> Motion:
        """The moves are in proportion to the radius."""
        radius, count = Budget.of(self.terms[0], self.problem), self.unit.set.G.shape[1]
        return Motion.of_last_columns(self.set, count, (), lambda v: radius.number(v) / self.radius)

    def moments(self, z: Array) -> Moments:
        n, L, d = self.problem.n, self.problem.loss.count, self.problem.d
        moves = np.zeros((n, L, d))
        moves[self.movers] = self.unit.moments(z[n * L :] / n).move.reshape(-1, L, d)
        moves /= self.problem.shares[:, None, None]
        return Moments(z[: n * L].reshape(n, L), moves, np.arange(L))

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        return _dual(problem, self.terms, self.ball)
