"""The shortest step that solves sparse linear equations, which may be redundant."""

import numpy as np
import qdldl
import scipy.sparse as sp

from advsvm.spec.interval import Array, spread_to
from advsvm.spec.sparse import Sparse, stacked, total

_REGULARISATION = 1e-11  # for rows of length one; with less, the factorisation loses too much
_REFINEMENTS = 4
_MOST_DENSE = 300  # equations, which take some tens of milliseconds
_REDUNDANT = 1e-12  # a smaller singular value, among rows of length one, is rounding


def row_lengths(J: sp.csr_array) -> Array:
    return np.sqrt(J.multiply(J).sum(axis=1))


def least_norm(J: Sparse, target: Array, give: Array | float = 0.0) -> Array:
    """Minimise ``‖step‖² + ‖miss‖²`` subject to ``J @ step + give * miss == target``.

    With each row scaled to length one, a ``give`` of zero makes it an equation.
    """
    lengths = J.row_lengths()
    rows = np.flatnonzero((lengths > 0) & np.isfinite(lengths) & np.isfinite(target))
    if not len(rows):
        return np.zeros(J.shape[1])
    width, softness = J.shape[1], spread_to(give, target.shape)[rows] ** 2
    J, target = J.take(rows), target[rows] / lengths[rows]
    J = J.with_data((1 / lengths[rows])[J.row] * J.data)
    step, price = np.zeros(width), np.zeros(len(rows))
    try:
        factor = qdldl.Solver(_upper_triangle(J, -softness - _REGULARISATION), upper=True)
    except (ValueError, RuntimeError):  # a pivot cancelled to zero
        return step
    for _ in range(_REFINEMENTS):
        pull = np.bincount(J.col, J.data * price[J.row], width)  # Jᵀ price
        reached = np.bincount(J.row, J.data * step[J.col], len(rows))  # J step
        change = factor.solve(np.concatenate([-step - pull, target - reached + softness * price]))
        step, price = step + change[:width], price + change[width:]
    return step


def _upper_triangle(J: Sparse, diagonal: Array) -> sp.csc_matrix:
    """Of ``[[I, Jᵀ], [J, diag(diagonal)]]``. Its columns are the rows of the lower triangle."""
    (height, width), size = J.shape, sum(J.shape)
    every = np.arange(height)
    corner = Sparse(every, width + every, diagonal, (height, size))
    lower = stacked([Sparse.identity(width, size), total([J, corner])])
    return sp.csc_matrix((lower.data, lower.col, lower.starts()), lower.shape)


def least_norm_densely(J: Sparse, target: Array, give: Array | float = 0.0) -> Array:
    """The same for a small system whose equations are nearly alike, as those of raw moments are."""
    if J.shape[0] > _MOST_DENSE:
        return least_norm(J, target, give)
    lengths = J.row_lengths()
    rows = np.flatnonzero((lengths > 0) & np.isfinite(lengths) & np.isfinite(target))
    softness = np.diag(spread_to(give, target.shape)[rows])
    matrix = np.hstack([J.take(rows).tocsr().toarray() / lengths[rows, None], softness])
    return np.linalg.lstsq(matrix, target[rows] / lengths[rows], _REDUNDANT)[0][: J.shape[1]]
