"""Two pieces under a second moment: ``(s₀ + s₁ + sqrt(σ‖a₁ - a₀‖² + (s₁ - s₀)²)) / 2``.

Accepts a fixed mean with a bound on the total variance or the covariance. Emits a cone of size
three for each row, and one cone for the slopes. Exact (Theorem 3.6 of the paper).
"""

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import DualPoint
from advsvm.reformulate.forms import positive
from advsvm.reformulate.motion import Budget, Motion, same_on_all_rows
from advsvm.reformulate.rule import Moments, Program, Rule
from advsvm.reformulate.simplices import earnings_at_x
from advsvm.reformulate.terms import budget_term, term_dual, term_scaling
from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import EPS, Array
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse, stacked, total
from advsvm.spec.structure import Term, terms
from advsvm.spec.trees import square_root


def two_masses(scores: Array, variance: Array) -> Array:
    """The worst masses ``(n, 2)`` on pieces whose difference may have ``variance`` ``(n,)``."""
    lead = np.abs(scores[:, 1] - scores[:, 0])
    root = np.sqrt(variance + lead**2)
    light = variance / positive(2 * root * (root + lead))  # (1 - lead / root) / 2, which cancels
    first = (scores[:, 0] >= scores[:, 1])[:, None]
    return np.where(first, np.column_stack([1 - light, light]), np.column_stack([light, 1 - light]))


class TwoPieces(Rule):
    forms = ("reduced", "auto")
    takes_templates = True

    def refusal(self) -> str | None:
        loss, kind = self.whole.loss, self.family and self.family.kind
        bounded = kind == "square" or (
            kind == "covariance" and budget_term(self.terms or []).constraint.relation == "<<"
        )
        if (
            bounded
            and loss.is_max_affine
            and loss.A.shape[:2] == (1, 2)
            and same_on_all_rows(self.terms)
        ):
            return None
        return "two pieces under a fixed mean and a bound on the variance or covariance"

    def apply(self, problem: Problem) -> Program:
        return _TwoPieceProgram(problem, terms(problem) or [])

    def rows_at_once(self) -> int:
        return min(
            2**17 // self.whole.d ** (1 if self.family and self.family.matrix is None else 2), 2**10
        )


class _TwoPieceProgram(Program):
    """The columns are the masses ``p``, then ``r_i <= 2 sqrt(p₀p₁)``, then the total move."""

    def __init__(self, problem: Problem, found: list[Term]) -> None:
        n, term = problem.n, budget_term(found)
        self.problem, self.terms = problem, found
        self.matrix = term.bound[0] if term.role == "outer" else None
        if self.matrix is None:
            self.lengths, self.root = (
                np.sqrt(np.broadcast_to(term.bound, n)),
                sp.eye_array(problem.d),
            )
            self.scaling = term_scaling(problem, self.lengths[:, None])
        else:
            self.lengths, self.root = np.ones(n), sp.csr_array(square_root(self.matrix))
            self.scaling = term_scaling(problem, np.sqrt(np.diag(self.matrix)))
        if problem.parametric:  # the size of the moves is left to `motion`
            self.lengths = np.full(n, self.lengths.max() or 1.0)
            self.root = sp.eye_array(problem.d)
        self.unit = self.lengths.max() or 1.0
        self.budget = n * problem.shares * self.lengths / self.unit
        rank = self.root.shape[1]
        columns = Sparse.identity(3 * n + rank, 3 * n + rank)
        first, second = columns.take(2 * np.arange(n)), columns.take(2 * np.arange(n) + 1)
        radii, move = columns.take(2 * n + np.arange(n)), columns.take(3 * n + np.arange(rank))
        mass, lead = total([first, second]), total([first, -second])
        by_row = stacked([mass, lead, radii]).take(np.arange(3 * n).reshape(3, n).T.ravel())
        G = stacked([-mass, by_row, Sparse.read(self.budget[None]) @ radii, move]).tocsr()
        cones = (
            Cone("zero", np.arange(n)[:, None]),
            Cone("soc", n + np.arange(3 * n).reshape(n, 3)),
            Cone("soc", 4 * n + np.arange(rank + 1)[None]),
        )
        self.set = ConicSet(G, np.r_[np.ones(n), np.zeros(3 * n + rank + 1)], cones)

    @property
    def rewrites(self) -> list[str]:
        return ["the closed form for two pieces"]

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        d, slopes = self.problem.d, self.problem.loss.take(np.zeros(1, int)).slope_map(1)
        moves = self.unit / 2 * self.root.T @ (slopes[d:] - slopes[:d])
        radii = sp.csr_array((self.problem.n, moves.shape[1]))
        return earnings_at_x(self.problem, sp.vstack([radii, moves], "csr"))

    def motion(self) -> Motion:
        """The total move is in proportion to the root of the variance, or of the matrix."""
        budget, d = Budget.of(budget_term(self.terms), self.problem), self.problem.d
        if self.matrix is not None:
            return Motion.of_last_columns(self.set, d, (d, d), budget.root)
        return Motion.of_last_columns(
            self.set, d, (), lambda values: np.sqrt(budget.number(values)) / self.unit
        )

    def moments(self, z: Array) -> Moments:
        n = self.problem.n
        radii, move = z[2 * n : 3 * n], z[3 * n :]
        move = self.root @ move / (max(self.budget @ radii, np.linalg.norm(move)) or 1)
        moves = np.multiply.outer(np.outer(self.lengths * radii, [-0.5, 0.5]), move)
        return Moments(z[: 2 * n].reshape(n, 2), moves, np.arange(2))

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        """The dual's cones hold only the value, but the coefficients fix the multipliers."""
        slopes, scores = (
            problem.loss.slopes().mid,
            problem.loss.heights(problem.X),
        )
        w = problem.loss.A.mid[0, 1] - problem.loss.A.mid[0, 0]
        if self.matrix is None:
            variance = self.lengths**2 * (w @ w)
        else:  # a variance below the matrix's rounding would need an infinite multiplier
            variance = np.full(
                problem.n, max(w @ self.matrix @ w, EPS * (w**2 @ np.diag(self.matrix)))
            )
        p = two_masses(scores, variance)
        price = (
            np.sqrt(p[:, :1] * p[:, 1:] / positive(variance)[:, None]) / 2 * (1 + CURVATURE_MARGIN)
        )
        beta = np.where(
            p[:, :1] >= p[:, 1:], slopes[:, 0] + p[:, 1:] * w, slopes[:, 1] - p[:, :1] * w
        )
        if self.matrix is None:
            return term_dual(
                problem.X, self.terms, beta, [(price * (w @ w), slopes - beta[:, None])]
            )
        return term_dual(problem.X, self.terms, beta, [(price * np.outer(w, w).ravel(), None)])
