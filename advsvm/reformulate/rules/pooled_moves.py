"""In a type-2 Wasserstein ball, all the mass that earns one slope makes the same move.

By Jensen's inequality, averaging those moves earns as much and costs no more. Let ``P_k`` be the
mass on slope ``a_k`` over all the rows, and ``m_k`` that times its move in radii. The worst case is

    max  mean p·s + radius Σ a_k·m_k    with  Σ ‖m_k‖² / P_k <= 1.

Accepts slopes that all rows share, under a pooled bound on ``E‖δ‖₂²`` and nothing else. Emits a
simplex for each row, and one cone for every slope that occurs. Exact.
"""

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint
from advsvm.reformulate.forms import positive
from advsvm.reformulate.motion import Budget, Motion, first_budget
from advsvm.reformulate.rule import Moments, Program, Rule
from advsvm.reformulate.simplices import earnings_at_x, simplices
from advsvm.reformulate.terms import term_dual, term_scaling
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term


class PooledMoves(Rule):
    forms = ("reduced", "auto")
    takes_templates = True

    def refusal(self) -> str | None:
        loss, terms = self.whole.loss, self.terms or []
        if (
            len(terms) == 1
            and loss.is_max_affine
            and loss.A.shape[0] == 1
            and self.rows_share_terms
        ):
            ball, c = terms[0], terms[0].constraint
            moves = ball.bound.any() or c.bound is not None
            if ball.role == "square" and c.pooled and c.relation == "<=" and moves:
                return None
        return "slopes that all rows share, in a Euclidean Wasserstein ball of order 2"

    def apply(self, problem: Problem) -> Program:
        assert self.terms
        return _PooledMovesProgram(problem, self.terms[0])


class _PooledMovesProgram(Program):
    """The columns are the masses, then ``q`` with ``‖m_k‖² <= P_k q_k``, then ``m``.

    The last two are summed over the rows, as the masses are, so that all multipliers are alike.
    """

    def __init__(self, problem: Problem, ball: Term) -> None:
        n, L, d = problem.n, problem.loss.count, problem.d
        self.problem, self.ball = problem, ball
        self.radius = np.sqrt(first_budget(problem, float(ball.bound[0])))
        self.movers, group = problem.loss.groups(n)
        self.slope = (group[:, None] * L + np.arange(L)).ravel()  # of each row and piece
        count, weights = len(self.movers) * L, np.repeat(n * problem.shares, L)
        self.P = sp.csr_array((weights, (self.slope, np.arange(n * L))), (count, n * L))

        masses, q = simplices(problem), sp.eye_array(count)
        blocks = [
            [masses.G, None, None],
            [self.P, q, None],
            [self.P, -q, None],
            [None, None, 2 * sp.eye_array(count * d)],
            [None, sp.csr_array(-np.ones((1, count))), None],
        ]
        G = sp.block_array(blocks, format="csr")
        heads = np.arange(2 * count).reshape(2, count).T
        tails = 2 * count + np.arange(count * d).reshape(count, d)
        cones = [
            Cone("soc", len(masses.h) + np.hstack([heads, tails])),
            Cone("nonneg", np.array([[G.shape[0] - 1]])),
        ]
        h = np.r_[masses.h, np.zeros(count * (d + 2)), n]
        self.set = ConicSet(G, h, merge([*masses.cones, *cones]))
        self.scaling = term_scaling(problem, self.radius)

    @property
    def rewrites(self) -> list[str]:
        return ["one move for each slope, shared among the rows (Jensen)"]

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        slopes = self.problem.loss.take(self.movers).slope_map(len(self.movers))
        q = sp.csr_array((self.P.shape[0], slopes.shape[1]))
        return earnings_at_x(self.problem, sp.vstack([q, self.radius * slopes], "csr"))

    def motion(self) -> Motion:
        """The moves are in proportion to the radius."""
        square, count = Budget.of(self.ball, self.problem), self.P.shape[0] * self.problem.d
        return Motion.of_last_columns(
            self.set, count, (), lambda values: np.sqrt(square.number(values)) / self.radius
        )

    def moments(self, z: Array) -> Moments:
        (n, d), (count, size) = self.problem.X.shape, self.P.shape
        mass, m = np.maximum(z[:size], 0), z[size + count :].reshape(count, d)
        moves = self.radius * m / positive(self.P @ mass)[:, None]
        own = (mass[:, None] * moves[self.slope]).reshape(n, -1, d)
        return Moments(mass.reshape(n, -1), own, np.arange(self.problem.loss.count))

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        """The last row is the budget, in units of the squared radius."""
        price = np.full((1, 1), y[-1] / self.radius**2)
        slopes = problem.loss.take(self.movers).slopes().mid
        return term_dual(problem.X, [self.ball], np.zeros((1, 1)), [(price, slopes)], by_group=True)
