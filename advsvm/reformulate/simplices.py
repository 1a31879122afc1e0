"""The part of a reduced program that keeps each row's mass at ``x``, shared among the pieces."""

import numpy as np
import scipy.sparse as sp

from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse, stacked


def simplices(problem: Problem) -> ConicSet:
    """Masses ``(n, L)`` that are not negative, and add up to one on each row."""
    n, L = problem.n, problem.loss.count
    masses = np.arange(n * L)
    sums = Sparse(masses // L, masses, -np.ones(n * L), (n, n * L))
    G = stacked([sums, Sparse.identity(n * L, n * L)]).tocsr()
    cones = Cone("zero", np.arange(n)[:, None]), Cone("nonneg", n + masses[:, None])
    return ConicSet(G, np.concatenate([np.ones(n), np.zeros(n * L)]), cones)


def earnings_at_x(problem: Problem, moves: sp.csr_array) -> tuple[sp.csr_array, Array]:
    """A program's cost map: that of the masses, above that of its other columns, ``moves``."""
    scores, margins = problem.loss.score_map(problem.X)
    weights = np.repeat(problem.n * problem.shares, problem.loss.count)
    # The moves see only the slopes, which come first in θ. Offsets for every row may follow.
    moves = sp.csr_array(moves, copy=True)
    moves.resize(moves.shape[0], scores.shape[1])
    M = sp.vstack([sp.diags_array(weights) @ scores, moves], "csr")
    return M, np.r_[weights * margins, np.zeros(moves.shape[0])]
