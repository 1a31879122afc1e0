"""Under a second moment, the worst case is ``max p·s + sqrt(σ Var_p(a))`` over the simplex.

Here ``s`` are the pieces at ``x`` and ``a`` their slopes. With ``β = Σ p_k a_k``, atom ``k`` has
mass ``p_k`` and lies along ``a_k - β``. The multipliers are ``β`` and ``α = sqrt(Var / σ) / 2``.

Accepts a fixed mean with a bound on the total variance. Emits the answer. Exact.
"""

import numpy as np

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import Atoms, Candidate
from advsvm.memory import FLOAT_BYTES
from advsvm.reformulate.forms import positive
from advsvm.reformulate.rule import Formula, Rule
from advsvm.reformulate.rules.two_pieces import two_masses
from advsvm.reformulate.scaling import power_of_two
from advsvm.reformulate.sizes import check_table
from advsvm.reformulate.terms import budget_term, term_dual
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.structure import terms

MOST_DISTANCES = 2**22
"""A larger table of the distances between all pieces takes longer to fill than to do without."""

TIE = 1e-9
"""A share of ``r``. Tangents to one paraboloid all gain the same, but for rounding."""


class Simplex(Rule):
    forms = ("direct", "auto")

    def refusal(self) -> str | None:
        if self.family and self.family.kind == "square" and self.whole.loss.is_max_affine:
            return None
        return "a maximum of affine pieces under a fixed mean and one bound on E‖δ‖²"

    def rows_at_once(self) -> int:
        """Half as many as usual, since the check of a square holds several arrays of atoms."""
        return super().rows_at_once() // 2

    def apply(self, problem: Problem) -> Formula:
        found = self.terms if self.terms and self.rows_share_terms else terms(problem) or []
        term, loss, rows = budget_term(found), problem.loss, np.arange(problem.n)
        sigma, A = np.broadcast_to(term.bound, problem.n), loss.A.mid
        unit = power_of_two(np.sqrt(np.maximum(sigma, 1)))  # so that σ‖a‖² cannot overflow
        p = _masses(A, loss.heights(problem.X) / unit[:, None], sigma / unit / unit)
        # Measure from the heaviest piece, so that a light one's pull on β is not rounded away.
        heaviest = p.argmax(axis=1)
        away = A - A[rows % len(A), heaviest][:, None]
        shift = p[:, None] @ away
        away -= shift
        variance = np.vecdot(p, np.vecdot(away, away))
        alpha = np.sqrt(variance / positive(sigma)) / 2 * (1 + CURVATURE_MARGIN)
        beta = loss.slope_of(heaviest) + shift[:, 0]
        # The checker finds a paraboloid's vertex itself. Anything else needs its tangents.
        paraboloid = term.node.squared_distance and (alpha * sigma > 0).all()
        price = np.where(sigma > 0, alpha, np.nan)[:, None]
        dual = term_dual(problem.X, found, beta, [(price, None if paraboloid else away)])

        used = np.argsort(-p, axis=1)[:, : (p > 0).sum(axis=1).max(initial=1)]
        weights, stretch = (
            p[rows[:, None], used],
            (np.sqrt(sigma) / np.sqrt(positive(variance)))[:, None],
        )
        points = away.reshape(-1, problem.d).take(loss.count * rows[:, None] + used, axis=0)
        points *= (stretch * (weights > 0))[..., None]
        points += problem.X[:, None]
        atoms = Atoms(points, weights, used, np.zeros(problem.n, bool))
        if term.constraint.relation == "==" and len(flat := np.flatnonzero(variance == 0)):
            atoms = atoms.replaced(flat, _any_spread(problem.X[flat], sigma[flat], heaviest[flat]))
        return Formula(lambda tol: Candidate(atoms, dual))


def _masses(A: Array, scores: Array, sigma: Array) -> Array:
    if A.shape[1] <= 2:
        w = A[:, -1] - A[:, 0]
        two = two_masses(scores[:, [0, -1]], sigma * np.vecdot(w, w))
        return two[:, : A.shape[1]]
    if len(A) * A.shape[1] ** 2 > MOST_DISTANCES:
        return _masses_by_column_generation(A, scores, sigma)
    return _masses_from_distances(A, scores, sigma)


def _masses_by_column_generation(A: Array, scores: Array, sigma: Array) -> Array:
    """An optimum uses at most ``d + 2`` pieces, so solve on a few, and add the most promising.

    Moving mass to piece ``k`` gains ``s_k + σ‖a_k - β‖² / (2r)``, where ``r = sqrt(σ Var_p(a))``.
    The masses are optimal when no piece gains more than those that have mass.
    """
    n, count = scores.shape
    A, rows = np.broadcast_to(A, (n, *A.shape[1:])), np.arange(n)[:, None]
    scores = scores - scores.max(axis=1, keepdims=True)
    chosen, p = scores.argmax(axis=1)[:, None], np.zeros(scores.shape)
    while True:
        p[rows, chosen] = _masses_from_distances(A[rows, chosen], scores[rows, chosen], sigma)
        away = A - p[:, None] @ A
        spread = sigma[:, None] * np.vecdot(away, away)
        r = np.sqrt(np.vecdot(p, spread))[:, None]
        gain = 2 * r * scores + spread  # times 2r
        level = np.where(p > 0, gain, -np.inf).max(axis=1, keepdims=True)
        gain[rows, chosen] = -np.inf
        if not (gain > level + TIE * r**2).any():
            return p
        more = min(chosen.shape[1], count - chosen.shape[1])
        chosen = np.hstack([chosen, np.argsort(-gain, axis=1)[:, :more]])


def _masses_from_distances(A: Array, scores: Array, sigma: Array) -> Array:
    from advsvm.trainers.simplex import worst_weights  # loads numba

    n, count, d = A.shape
    check_table(n, count, d, (2 * n + 2) * count**2 * FLOAT_BYTES)
    # From differences, since in a Gram matrix one steep piece would swamp the others.
    distances = np.empty((*A.shape[:2], A.shape[1]))
    for k in range(A.shape[1]):
        away = A - A[:, k, None]
        distances[:, k] = np.vecdot(away, away)
    return worst_weights(scores, distances, sigma)


def _any_spread(X: Array, sigma: Array, piece: Array) -> Atoms:
    """Where noise gains nothing, an equation is met by moving both ways along the first axis."""
    moves = np.sqrt(sigma)[:, None, None] * np.outer([1, -1], np.eye(1, X.shape[1]))
    pieces = np.column_stack([piece, piece])
    return Atoms(X[:, None] + moves, np.full(pieces.shape, 0.5), pieces, np.zeros(len(X), bool))
