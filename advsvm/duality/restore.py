"""Move a point that nearly solves ``A @ y == b`` inside a product of cones until it does.

A solver's answer meets its equations to the solver's tolerance, which proves nothing. This is
Newton's method on the equations, with steps along the cones' own symmetries (as in affine
scaling), so that a point on a cone's boundary moves along it and not through it.

The cones are the duals of those named, so the entries of a ``zero`` cone are free.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from advsvm.spec.cones import Cone, unpack
from advsvm.spec.interval import EPS

# An equation holds to rounding if its error is at most this share of the sum of its terms' sizes.
CANCELS = 16 * EPS
MAX_STEPS = 12  # Newton's method takes two or three, and a few more to find which entries vanish
VANISHED = 1e-3  # an entry that one step shrinks to this share of itself is bound for zero
DAMPING = 1e-14  # keeps the step finite where equations repeat one another


def restore(
    A: sp.csr_array,
    b: np.ndarray,
    cones: tuple[Cone, ...],
    y: np.ndarray,
    units: np.ndarray,
    other_terms: np.ndarray,
) -> np.ndarray | None:
    """A point near ``y`` in the dual cones that meets each equation to rounding, or None.

    ``units`` is how far each free entry may readily move. ``other_terms`` is the size, in each
    equation, of what rounding is relative to besides ``|A| @ |y|`` and ``|b|``.
    """
    y = y.copy()
    for _ in range(MAX_STEPS):
        for cone in cones:
            y[cone.rows] = cone.into_dual(y[cone.rows])
        error = b - A @ y
        if not np.isfinite(error).all():
            return None
        rounding = CANCELS * (abs(A) @ np.abs(y) + np.abs(b) + other_terms)
        if (np.abs(error) <= rounding).all():
            return y
        moves = sp.hstack([_moves(cone, y, units) for cone in cones], format="csr")
        # Equations that repeat one another differ by their rounding, which no step should chase.
        effects = sp.hstack([A @ moves, sp.diags_array(rounding)], format="csr")
        moved = y + moves @ _shortest_solution(effects, error)[: moves.shape[1]]
        y = np.where(np.abs(moved) < VANISHED * np.abs(y), 0.0, moved)
    return None


def _moves(cone: Cone, y: np.ndarray, units: np.ndarray) -> sp.csr_array:
    """Columns along which ``y`` stays in this cone, to first order, for a step of length 1."""
    lines = y[cone.rows]
    if cone.kind == "zero":
        blocks = sp.diags_array(units[cone.rows].ravel())
    elif cone.kind == "nonneg":
        blocks = sp.diags_array(lines.ravel())
    elif cone.kind == "soc":
        blocks = _arrows(lines)
    elif cone.kind == "psd":
        blocks = sp.block_diag([_symmetric_product(line, cone.order) for line in lines])
    elif cone.kind == "exp":
        blocks = sp.block_diag(list(_exponential_moves(lines)))
    else:
        blocks = sp.block_diag(list(_power_moves(lines, cone.alpha)))
    place = sp.eye_array(len(y), format="csc")[:, cone.rows.ravel()]
    return sp.csr_array(place @ blocks)


def _arrows(lines: np.ndarray) -> sp.sparray:
    """For each line ``(t, v)``, the arrow matrix ``[[t, vᵀ], [v, t I]]``."""
    size = lines.shape[1]
    index = np.arange(lines.size).reshape(lines.shape)
    heads, tails = np.repeat(index[:, 0], size - 1), index[:, 1:].ravel()
    edge = sp.csr_array((lines[:, 1:].ravel(), (heads, tails)), shape=(lines.size, lines.size))
    return sp.diags_array(np.repeat(lines[:, 0], size)) + edge + edge.T


def _symmetric_product(line: np.ndarray, order: int) -> sp.sparray:
    """The map from ``S`` to ``(YS + SY) / 2``, on packed matrices."""
    full = unpack(order)
    matrix = (full @ line).reshape(order, order)
    return full.T @ sp.kron(matrix, sp.eye_array(order), "csr") @ full


def _exponential_moves(lines: np.ndarray) -> np.ndarray:
    """The cone is ``v >= u (1 + log(w / -u))``. Scale all, scale ``w``, or use the room left."""
    u, v, w = lines.T
    with np.errstate(divide="ignore", invalid="ignore"):
        room = v - np.where(u < 0, u * (1 + np.log(w) - np.log(-u)), 0)
    zero = np.zeros_like(u)
    return np.transpose([[u, v, w], [zero, u, w], [zero, room, zero]], (2, 1, 0))


def _power_moves(lines: np.ndarray, alpha: float) -> np.ndarray:
    """``|w|`` is at most a geometric mean of ``u`` and ``v``. Scale either, or use the room."""
    u, v, w = lines.T
    room = (u / alpha) ** alpha * (v / (1 - alpha)) ** (1 - alpha) - np.abs(w)
    zero = np.zeros_like(u)
    columns = [[u, zero, alpha * w], [zero, v, (1 - alpha) * w], [zero, zero, room]]
    return np.transpose(columns, (2, 1, 0))


def _shortest_solution(matrix: sp.csr_array, target: np.ndarray) -> np.ndarray:
    """Damped least squares, by the augmented system, which does not square the conditioning."""
    sizes = abs(matrix).sum(axis=1)
    weights = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > np.finfo(float).tiny)
    matrix = sp.diags_array(weights) @ matrix
    m, n = matrix.shape
    blocks = [[DAMPING * sp.eye_array(n), matrix.T], [matrix, -DAMPING * sp.eye_array(m)]]
    try:
        factors = splu(sp.block_array(blocks, format="csc"))
    except RuntimeError:  # singular to rounding, so there is no step to offer
        return np.full(n, np.nan)
    return factors.solve(np.r_[np.zeros(n), weights * target])[:n]
