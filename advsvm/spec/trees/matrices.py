"""The matrices of CVXPY's linear atoms, and the roots of those in quadratic forms."""

from contextlib import suppress

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.spec.arrays import check_dense
from advsvm.spec.trees.parts import kind_of

SELECTIONS = {
    "index", "special_index", "reshape", "transpose", "Hstack", "Vstack", "Concatenate",
    "diag_vec", "diag_mat", "upper_tri",
}  # fmt: skip
_CLEAR_PIVOT = 1e-3  # of a correlation matrix, whose smaller pivots may be rounding alone


def matrix_of(expr: cp.Expression) -> sp.csr_array:
    """The matrix of a linear atom, on its arguments flattened row by row."""
    sizes = [arg.size for arg in expr.args]

    def image(entries: np.ndarray) -> np.ndarray:
        parts = np.split(entries, np.cumsum(sizes)[:-1])
        value = expr.numeric([part.reshape(arg.shape) for part, arg in zip(parts, expr.args)])
        return np.ravel(value.toarray() if sp.issparse(value) else value)

    total = sum(sizes)
    if kind_of(expr) == "Sum" and expr.size == 1:
        return sp.csr_array(np.ones((1, total)))
    if kind_of(expr) in SELECTIONS:
        origin = image(np.arange(1.0, total + 1)).astype(int)
        rows = np.flatnonzero(origin)
        starts = np.r_[0, np.cumsum(origin > 0)]
        return sp.csr_array((np.ones(len(rows)), origin[rows] - 1, starts), (expr.size, total))
    check_dense(expr.size * total, f"The matrix of {kind_of(expr)}", "Use fewer coordinates.")
    return sp.csr_array(np.column_stack([image(np.eye(1, total, j)[0]) for j in range(total)]))


def product_terms(expr: cp.Expression) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """For each term of a convolution, a Kronecker product or a product of stacks of matrices: the
    entry that it adds to, and the entries that it multiplies. None for any other atom."""
    kind = kind_of(expr)
    stacks = kind == "MulExpression" and max(arg.ndim for arg in expr.args) > 2
    if not (stacks or kind in ("conv", "convolve", "kron")):
        return None
    left, right = (np.arange(arg.size).reshape(arg.shape) for arg in expr.args)
    if stacks:
        right = right[:, None] if right.ndim == 1 else right
        i, j = np.broadcast_arrays(left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :])
        return np.arange(i.size) // left.shape[-1], i.ravel(), j.ravel()
    if kind == "kron":
        i, j = np.kron(left, np.ones_like(right)), np.kron(np.ones_like(left), right)
        return np.arange(expr.size), i.ravel(), j.ravel()
    i, j = np.indices((left.size, right.size)).reshape(2, -1)
    return i + j, i, j


def square_root(S: np.ndarray) -> np.ndarray | None:
    """``R`` with ``R @ R.T == S`` and no more columns than needed, or None if there is none."""
    if not np.isfinite(S).all() or (np.diag(S) < 0).any() or S[np.diag(S) == 0].any():
        return None
    unit = np.sqrt(np.diag(S))  # so that small columns keep their accuracy
    safe = np.where(unit > 0, unit, 1)
    correlation = (S + S.T) / 2 / np.outer(safe, safe)
    with suppress(np.linalg.LinAlgError):  # a triangular root is quicker to find, and sparser
        root = np.linalg.cholesky(correlation)
        if np.diag(root).min() > _CLEAR_PIVOT:
            return unit[:, None] * root
    values, vectors = np.linalg.eigh(correlation)
    noise = 8 * len(S) * np.finfo(float).eps * max(values[-1], 1)
    if values[0] < -noise:
        return None
    keep = values > noise
    keep[-1] = True
    return unit[:, None] * vectors[:, keep] * np.sqrt(np.maximum(values[keep], 0))
