"""The part of a reduced program that keeps each row's mass at ``x``, shared among the pieces."""

import numpy as np
import scipy.sparse as sp

from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem


def simplices(problem: Problem) -> ConicSet:
    """Masses ``(n, L)`` that are not negative, and add up to one on each row."""
    n, L = problem.n, problem.loss.count
    total = sp.kron(sp.eye_array(n), -np.ones((1, L)), "csr")
    sums = ConicSet(total, np.ones(n), (Cone("zero", np.arange(n)[:, None]),))
    return sums.with_rows(sp.eye_array(n * L, format="csr"), np.zeros(n * L), "nonneg")


def earnings_at_x(problem: Problem, moves: sp.csr_array) -> tuple[sp.csr_array, Array]:
    """A program's cost map: that of the masses, above that of its other columns, ``moves``."""
    scores, margins = problem.loss.score_map(problem.X)
    weights = np.repeat(problem.n * problem.shares, problem.loss.count)
    # The moves see only the slopes, which come first in θ. Offsets for every row may follow.
    moves = sp.csr_array(moves, copy=True)
    moves.resize(moves.shape[0], scores.shape[1])
    M = sp.vstack([sp.diags_array(weights) @ scores, moves], "csr")
    return M, np.r_[weights * margins, np.zeros(moves.shape[0])]
