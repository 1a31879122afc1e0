"""In a type-2 Wasserstein ball, the worst case is ``min_λ λσ + mean max_k (s_k + ‖a_k‖² / 4λ)``.

Here ``s`` are the pieces at ``x``, ``a`` their slopes, and ``σ`` the squared radius. With
``t = 1 / 2λ``, each row moves by ``t a_k`` for its best piece. The mean of the maxima is convex and
piecewise linear in ``t``, so Kelley's cutting planes find the minimum in finitely many steps. At a
kink, the rows that have two best pieces split their mass so as to spend the budget exactly.

Accepts a pooled bound on ``E‖δ‖²`` in any units, and nothing else. Emits the answer. Exact.
"""

from typing import NamedTuple

import numpy as np

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import Atoms, Candidate
from advsvm.reformulate.cutting_planes import MAX_CUTS, mixture, share_beyond
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.prices import dual_point, multiplier_of
from advsvm.reformulate.rule import Formula
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem


class PooledSquare(FamilyRule):
    def refusal(self) -> str | None:
        pooled = self.whole.loss.is_max_affine and self.whole.pooled
        if pooled and self.norm and self.norm.kind == "wasserstein2":
            return None
        return "a maximum of affine pieces in a Wasserstein ball of order 2"

    def apply(self, problem: Problem) -> Formula:
        return Formula(lambda tol: self._answer(problem))

    def _answer(self, problem: Problem) -> Candidate:
        spec, X = self.spec_on(problem), problem.X
        ball, groups = spec.norm, spec.groups(problem)
        assert ball
        slopes = groups.slopes(problem)
        measured = ball.coordinates.slopes(slopes)
        squares = groups.on_rows(np.vecdot(measured, measured))
        t, pieces, weights = _best_step(
            problem.loss.heights(X), squares, problem.shares, ball.sigma[0]
        )
        moves = ball.coordinates.moves(t * measured[groups.of_row[:, None], pieces])
        atoms = Atoms(X[:, None] + moves, weights, pieces, np.zeros(problem.n, bool))
        price = (1 + CURVATURE_MARGIN) / (2 * t) if t else 0.0
        multiplier = multiplier_of(ball.slack, np.full((1, 1, 1), price), ball.sigma)
        multipliers = {ball.slack.constraint: multiplier}
        return Candidate(atoms, dual_point(spec, X, slopes, multipliers, by_group=groups.shared))


class _Choice(NamedTuple):
    """A piece for each row, with the means of their ``s`` and of their ``‖a‖²``."""

    pieces: Array
    score: float
    square: float


def _best_step(
    scores: Array, squares: Array, shares: Array, sigma: float
) -> tuple[float, Array, Array]:
    """The best ``t``, and the pieces and masses ``(n, 2)`` of the atoms."""
    rows = np.arange(len(scores))

    def choose(heights: Array) -> _Choice:
        pieces = heights.argmax(axis=1)
        return _Choice(pieces, shares @ scores[rows, pieces], shares @ squares[rows, pieces])

    # These are best for the least and for the greatest t.
    within = choose(scores)
    beyond = choose(np.where(squares == squares.max(axis=1, keepdims=True), scores, -np.inf))
    if not (sigma > 0 and beyond.square > 0):
        return 0.0, *mixture(within.pieces, within.pieces, 0.0)
    for _ in range(MAX_CUTS):
        t = _least_of_two(within, beyond, sigma)
        best = choose(scores + t / 2 * squares)
        if not within.square < best.square < beyond.square:
            break
        if t**2 * best.square > sigma:
            beyond = best
        else:
            within = best
    share = share_beyond(t**2 * within.square, t**2 * beyond.square, sigma)
    return t, *mixture(within.pieces, beyond.pieces, share)


def _least_of_two(within: _Choice, beyond: _Choice, sigma: float) -> float:
    """The ``t`` that minimises ``σ / 2t`` plus the higher of two lines."""
    shortest, longest = np.sqrt(sigma / beyond.square), np.sqrt(sigma / within.square)
    if not beyond.square > within.square:
        return shortest
    crossing = 2 * (within.score - beyond.score) / (beyond.square - within.square)
    return min(max(crossing, shortest), longest)
