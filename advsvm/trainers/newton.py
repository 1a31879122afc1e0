"""The exact inverse of the Hessian, for models that are small enough to form it."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, lapack

from advsvm.trainers import passes
from advsvm.trainers.objective import Objective, Point

Operator = Callable[[np.ndarray], np.ndarray]


def exact_inverse(objective: Objective, point: Point, damping: np.ndarray) -> Operator:
    """Form the upper triangle of the Hessian, and factor it."""
    k, width = point.V.shape
    H = rows_hessian(objective.rows.reduce(passes.hessian, point.query)["grams"], k)
    objective.add_hessian(point, H)
    np.einsum("jaja->ja", H)[:] += damping
    triangle = factor(H.reshape(k * width, -1))

    def inverse(G: np.ndarray) -> np.ndarray:
        half = blas.dtrsv(triangle, G.ravel(), lower=True)
        return objective.unshare(blas.dtrsv(triangle, half, lower=True, trans=1).reshape(G.shape))

    return inverse


def rows_hessian(grams: np.ndarray, k: int) -> np.ndarray:
    """The upper blocks of the rows' Hessian ``(k, d + 1, k, d + 1)``, from `passes.hessian`."""
    width = grams.shape[1]
    H = np.zeros((k, width, k, width))
    own = np.einsum("jajb->jab", H)
    if k == 1:
        own += grams
    else:
        first, second = passes.class_pairs(k)
        H[first, :, second] = -grams
        touches = 1.0 * (np.arange(k)[:, None] == first) + (np.arange(k)[:, None] == second)
        own[:] = (touches @ grams.reshape(len(grams), -1)).reshape(own.shape)
    return H


def factor(H: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the upper triangle of ``H``, its diagonal raised as far as needed."""
    diagonal = np.einsum("ii->i", H)
    sizes = np.abs(diagonal)
    for jitter in 10.0 ** np.arange(-14, 3, 2):
        diagonal += jitter * sizes
        triangle, failed = lapack.dpotrf(H.T, lower=True, clean=False)
        if not failed:
            return triangle
    return np.diag(np.sqrt(sizes))
