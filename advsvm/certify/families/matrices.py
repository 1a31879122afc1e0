"""Bounds on norms, eigenvalues and solutions of linear systems, with their rounding included.

Each takes an approximate answer from NumPy, and proves a bound from its residual. Where no bound
can be proved, the result is not finite, or ``LinAlgError`` is raised.
"""

import numpy as np

from advsvm.spec.interval import EPS, Array, Interval

UNDERFLOW = float(np.finfo(float).tiny)
"""Squares can underflow where the data does not. Each then errs by far less than this."""

BLOCK_COLUMNS = 4096
"""Wide matrices are worked through in blocks, whose intermediate results stay in the cache."""


def column_blocks(A: Interval) -> list[Interval]:
    """At least one block, which may be empty."""
    starts = range(0, max(A.shape[1], 1), BLOCK_COLUMNS)
    return [A[:, start : start + BLOCK_COLUMNS] for start in starts]


def row_lengths(A: Interval, p: float) -> Array:
    """No less than the ``p``-norm of each row, which is the norm of its blocks' norms."""
    parts = [lengths(block.magnitude, p) for block in column_blocks(A)]
    return parts[0] if len(parts) == 1 else lengths(np.column_stack(parts), p)


def lengths(sizes: Array, p: float) -> Array:
    """No less than the ``p``-norm of each row of the non-negative ``sizes``."""
    largest = sizes.max(axis=1) + UNDERFLOW
    if p == np.inf:
        return largest
    powers = sizes / largest[:, None]  # at most 1, so no power overflows
    powers **= p
    return largest * powers.sum(axis=1) ** (1 / p) * (1 + (sizes.shape[1] + 8) * EPS)


def transposed(A: Interval) -> Interval:
    return A.map(np.transpose)


def gram(A: Interval, metric: Array | None = None) -> Interval:
    """``A Aᵀ``, or ``A metric Aᵀ``."""
    product = (A if metric is None else A @ metric) @ transposed(A)
    return Interval(product.mid, product.radius + A.shape[1] * UNDERFLOW)


def squared_distances(products: Interval) -> Interval:
    """``‖a_j - a_k‖² = a_j·a_j + a_k·a_k - 2 a_j·a_k``, from the Gram matrix of the ``a_k``."""
    own = products.mid.diagonal()
    errors = products.radius + 2 * EPS * np.abs(products.mid)
    own_errors = errors.diagonal()
    mid = own[:, None] + own - 2 * products.mid
    radius = own_errors[:, None] + own_errors + 2 * errors
    np.fill_diagonal(mid, 0.0)
    np.fill_diagonal(radius, 0.0)
    return Interval(mid, radius)


def row_sums(A: Interval) -> Array:
    """No less than each row's sum of absolute values.

    By Gershgorin's theorem, a symmetric ``A`` lies between ``∓ diag(row_sums(A))``.
    """
    return A.magnitude.sum(axis=-1) * (1 + (A.shape[-1] + 1) * EPS)


def least_eigenvalue_near_one(A: Interval) -> Array:
    """No more than the least eigenvalue of each symmetric ``A ≈ I``, and not negative."""
    distance = row_sums(A - np.eye(A.shape[-1])).max(axis=-1)
    return np.maximum(1 - distance - EPS, 0.0)


def largest_eigenvalue(A: Interval) -> float:
    """No less than that of a positive semidefinite ``A``.

    For any ``V``, it is at most ``λ_max(V A Vᵀ) / λ_min(V Vᵀ)``. Eigenvectors make both diagonal.
    """
    V = Interval(np.linalg.eigh(A.mid)[1].T)
    rotated = V @ A @ transposed(V)
    return float(row_sums(rotated).max() / least_eigenvalue_near_one(gram(V)) * (1 + EPS))


def solve(A: Interval, B: Interval) -> Interval:
    """Enclose ``A⁻¹ B``.

    For any ``R``, the solution is ``X = R B + C X`` with ``C = I - R A``. If ``‖C‖_∞ < 1``, then
    ``A`` is invertible, and no entry of a column of ``X`` exceeds ``max |R B| / (1 - ‖C‖_∞)``.
    """
    R = Interval(np.linalg.inv(A.mid))
    defects = row_sums(np.eye(len(A.mid)) - R @ A)
    if not defects.max() < 0.5:  # which keeps 1 - ‖C‖ clear of cancellation
        raise np.linalg.LinAlgError("The matrix may be singular.")
    guess = R @ B
    largest = guess.magnitude.max(axis=0) / (1 - defects.max())
    return Interval(guess.mid, guess.radius + defects[:, None] * largest * (1 + 4 * EPS))


def padded(factor: Array, products: Interval) -> Array:
    """``factor`` with more columns, such that ``B Bᵀ ⪰ products``.

    Some are a factor of what is missing. A diagonal covers their errors, by Gershgorin's theorem.
    """
    missing = products - gram(Interval(factor))
    values, vectors = np.linalg.eigh(missing.mid)
    extra = vectors * np.sqrt(np.abs(values))
    gained, spare = extra * (values > 0), extra * (values < 0)
    errors = missing - gram(Interval(gained)) + gram(Interval(spare))
    sums = np.maximum(row_sums(errors), row_sums(transposed(errors)))
    return np.hstack([factor, gained, np.diag(np.sqrt(sums) * (1 + EPS))])


def square_factor(products: Interval) -> Array:
    """A square ``B`` with ``B Bᵀ ⪰ products``, and hardly more."""
    values, vectors = np.linalg.eigh(products.mid)
    size = len(values)
    # The ridge outweighs the matrix's uncertainty, and the errors of the decomposition.
    ridge = 2 * (np.max(products.radius) * size + max(-values[0], 0.0))
    ridge += 4 * (size + 2) * EPS * values[-1]
    for _ in range(3):
        factor = vectors * np.sqrt(values + ridge)
        spare = gram(Interval(factor)) - products
        off_diagonal = row_sums(spare.map(lambda A: A * (1 - np.eye(size))))
        if (spare.low.diagonal() >= off_diagonal).all():  # diagonally dominant, so semidefinite
            return factor
        ridge *= 8
    raise np.linalg.LinAlgError("No factor could be proved large enough.")


def pair_distances(W: Interval, q: float) -> Array:
    """No less than ``‖w_j - w_k‖_q`` for each two classes."""
    K = W.shape[0]
    table = np.zeros((K, K))
    for k in range(1, K):  # a class at a time, since the rows may be very long
        table[k - 1, k:] = row_lengths(W[k:] - W[k - 1], q)
    return table + table.T
