"""The ``q``-norm of each row of a matrix ``U``, smoothed."""

from typing import NamedTuple

import numpy as np

from advsvm.trainers.simplex import project, soft_max


class Smoothed(NamedTuple):
    """Each row's value, its gradient ``z`` in the dual ball, and its Hessian ``diag(h) - uu'``.

    ``proximal`` is what the smoothing costs each row, and shrinks as the stages converge.
    """

    values: np.ndarray
    proximal: np.ndarray | float
    z: np.ndarray
    h: np.ndarray
    u: np.ndarray


def lengths(U: np.ndarray, q: float) -> np.ndarray:
    """The norms themselves."""
    top = np.abs(U).max(axis=1) + 1e-300  # a large power of anything else would overflow
    return top * np.linalg.norm(U / top[:, None], q, axis=1)


def euclidean(U: np.ndarray, plain: np.ndarray, eps: float) -> Smoothed:
    """`rounded` for ``q = 2``, which needs no coordinates, only the ``plain`` norms."""
    values = np.hypot(plain, eps)[:, None]
    z = U / values
    return Smoothed(values[:, 0], eps**2 / values[:, 0], z, 1 / values, z / np.sqrt(values))


def rounded(U: np.ndarray, q: float, eps: float) -> Smoothed:
    """For ``1 < q < ∞``: the norm of ``sqrt(U² + eps²)``, with ``eps`` shared out."""
    sizes = np.hypot(U, eps / U.shape[1] ** (1 / q))
    values = lengths(sizes, q)
    signs, powers = U / sizes, (sizes / values[:, None]) ** (q - 1)
    z, h = signs * powers, powers / sizes * (1 + (q - 2) * signs**2)
    return Smoothed(values, values - np.vecdot(z, U), z, h, z * np.sqrt((q - 1) / values)[:, None])


def anchored(
    U: np.ndarray, q: float, anchor: np.ndarray, stiffness: np.ndarray | float, blur: float
) -> Smoothed:
    """For ``q`` 1 or ∞: ``max_z z·U - ‖z - anchor‖² / (2 stiffness)`` over the dual ball."""
    target = anchor + stiffness * U
    z, sizes, blur = np.clip(target, -1, 1), np.abs(target), blur + 1e-100
    if q == 1:
        free, u = blur**2 / (blur**2 + (target - z) ** 2), np.zeros_like(U)
    else:
        outside = sizes.sum(axis=1) > 1
        for r in np.flatnonzero(outside):
            project(sizes[r], z[r])
        z[outside] *= np.sign(target[outside])
        short = np.maximum(np.max(sizes - np.abs(z), axis=1, keepdims=True) - sizes, 0)
        free = blur**2 / (blur**2 + (short * U.shape[1]) ** 2)
        u = (outside * np.sqrt(stiffness / free.sum(axis=1)))[:, None] * free * np.sign(target)
    proximal = np.sum((z - anchor) ** 2 / (2 * stiffness), axis=1)
    return Smoothed(np.vecdot(z, U) - proximal, proximal, z, stiffness * free, u)


def soft_sum(U: np.ndarray, barrier: float) -> Smoothed:
    """For ``q = 1``: each entry's sign is chosen behind a barrier."""
    mu = barrier / (2 * U.shape[1])
    values, P = soft_max(np.column_stack([U.ravel(), -U.ravel()]), mu)
    up, down = P.T.reshape(2, *U.shape)
    h = (2 * up * down) ** 2 / (mu * (up**2 + down**2))
    return Smoothed(values.reshape(U.shape).sum(axis=1), 0.0, up - down, h, np.zeros_like(U))
