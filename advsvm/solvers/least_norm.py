"""The shortest step that solves sparse linear equations, which may be redundant."""

import numpy as np
import qdldl
import scipy.sparse as sp

from advsvm.spec.interval import Array

_REGULARISATION = 1e-11  # for rows of length one; with less, the factorisation loses too much
_REFINEMENTS = 4
_MOST_DENSE = 300  # equations, which take some tens of milliseconds
_REDUNDANT = 1e-12  # a smaller singular value, among rows of length one, is rounding


def row_lengths(J: sp.csr_array) -> Array:
    return np.sqrt(J.multiply(J).sum(axis=1))


def least_norm(J: sp.csr_array, target: Array, give: Array | float = 0.0) -> Array:
    """Minimise ``‖step‖² + ‖miss‖²`` subject to ``J @ step + give * miss == target``.

    With each row scaled to length one, a ``give`` of zero makes it an equation.
    """
    lengths = row_lengths(J)
    rows = np.flatnonzero((lengths > 0) & np.isfinite(lengths) & np.isfinite(target))
    if not len(rows):
        return np.zeros(J.shape[1])
    width, softness = J.shape[1], np.broadcast_to(give, len(target))[rows] ** 2
    J, target = sp.diags_array(1 / lengths[rows]) @ J[rows], target[rows] / lengths[rows]
    lower_right = sp.diags_array(-softness - _REGULARISATION)
    upper = sp.block_array([[sp.eye_array(width), J.T], [None, lower_right]], format="csc")
    step, price = np.zeros(width), np.zeros(len(rows))
    try:
        factor = qdldl.Solver(sp.csc_matrix(upper), upper=True)
    except (ValueError, RuntimeError):  # a pivot cancelled to zero
        return step
    for _ in range(_REFINEMENTS):
        change = factor.solve(np.r_[-step - J.T @ price, target - J @ step + softness * price])
        step, price = step + change[:width], price + change[width:]
    return step


def least_norm_densely(J: sp.csr_array, target: Array, give: Array | float = 0.0) -> Array:
    """The same for a small system whose equations are nearly alike, as those of raw moments are."""
    if J.shape[0] > _MOST_DENSE:
        return least_norm(J, target, give)
    lengths = row_lengths(J)
    rows = np.flatnonzero((lengths > 0) & np.isfinite(lengths) & np.isfinite(target))
    softness = np.diag(np.broadcast_to(give, len(target))[rows])
    matrix = np.hstack([J[rows].toarray() / lengths[rows, None], softness])
    return np.linalg.lstsq(matrix, target[rows] / lengths[rows], _REDUNDANT)[0][: J.shape[1]]
