"""Hessians that are small enough to form, and their factors."""

import numpy as np
from scipy.linalg import blas, lapack

from advsvm.trainers.passes import class_pairs

MAX_FACTORED = 4000
"""The order of the largest matrix that is formed if there is another way: a second's work."""

MAX_WEIGHTS = 10_000
"""The same where a certificate needs the factor. It takes 800 MB and ten seconds."""

JITTERS = 10.0 ** np.arange(-14, 3, 2)
"""The shares of its diagonal that are added to a matrix, until it has a factor."""


def rows_hessian(grams: np.ndarray, k: int) -> np.ndarray:
    """The upper blocks of the rows' Hessian ``(k, d + 1, k, d + 1)``, from `passes.hessian`."""
    width = grams.shape[1]
    H = np.zeros((k, width, k, width))
    own = np.einsum("jajb->jab", H)
    if k == 1:
        own += grams
    else:
        first, second = class_pairs(k)
        H[first, :, second] = -grams
        touches = 1.0 * (np.arange(k)[:, None] == first) + (np.arange(k)[:, None] == second)
        own[:] = (touches @ grams.reshape(len(grams), -1)).reshape(own.shape)
    return H


class Cholesky:
    """The factor of the upper triangle of ``H``, whose diagonal is raised as far as needed."""

    def __init__(self, H: np.ndarray) -> None:
        diagonal = np.einsum("ii->i", H)
        sizes = np.abs(diagonal)
        for jitter in JITTERS:
            diagonal += jitter * sizes
            self.triangle, failed = lapack.dpotrf(H.T, lower=True, clean=False)
            if not failed:
                return
        self.triangle = np.diag(np.sqrt(sizes))

    def solve(self, G: np.ndarray) -> np.ndarray:
        """``H⁻¹ G``, in the shape of ``G``."""
        half = blas.dtrsv(self.triangle, G.ravel(), lower=True)
        return blas.dtrsv(self.triangle, half, lower=True, trans=1).reshape(G.shape)
