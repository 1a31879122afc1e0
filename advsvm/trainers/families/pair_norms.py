"""The dual norms ``‖(A W)_r‖_q`` of some combinations of the classes' weights, smoothed.

A first moment adds their maximum to the loss, and a ball adds each to some rows' pieces. Either
way the adversary weighs them with multipliers ``lam``, and the derivatives here are those of
``Σ lam_r ‖(A W)_r‖_q``.
"""

import numpy as np
from scipy.linalg import blas

from advsvm.trainers.families import norms
from advsvm.trainers.families.norms import Smoothed
from advsvm.trainers.passes import class_pairs
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space

SUM_STIFFNESS, COLUMN_STIFFNESS, PEAK_STIFFNESS = 0.3, 0.01, 3
"""How hard a stage ties the subgradient of a 1-norm or an ∞-norm to its anchor. The first and the
last are relative to the norm's size, and the second to a column's own. They were tuned."""

BLUR = 0.1
"""The widest margin within which a subgradient at the edge of its ball is given curvature."""


def differences(K: int) -> np.ndarray:
    """``A`` for each pair of classes ``j < k``: ``w_j - w_k``. Two classes have just ``w_1``."""
    if K == 2:
        return -np.ones((1, 1))
    first, second = class_pairs(K)
    return np.eye(K)[first] - np.eye(K)[second]


class PairNorms:
    """``A`` includes the adversary's strength ``sigma``, so the norms are in units of the loss."""

    def __init__(self, A: np.ndarray, sigma: float, q: float, space: Space) -> None:
        self.A, self.sigma, self.q, self.space = sigma * A, sigma, q, space
        self.anchor = np.zeros((len(A), 1))

    def advance(self, smoothing: Smoothing, last: Smoothed | None, size: float) -> None:
        """Start a stage, with the subgradients anchored at the ``last``, for norms of this size."""
        self.smoothing, tau = smoothing, smoothing.tau / smoothing.mass
        self.anchor = self.anchor if last is None else last.z
        columns = (self.space.scale[:-1] / self.sigma) ** 2
        self.stiffness: np.ndarray | float = tau * PEAK_STIFFNESS / len(columns) / size
        if self.q == 1:
            even = SUM_STIFFNESS * len(columns) / size
            self.stiffness = tau * np.maximum(COLUMN_STIFFNESS * columns, even)

    def combinations(self, W: np.ndarray) -> np.ndarray:
        return self.space.exposed(self.A @ W)

    def lengths(self, U: np.ndarray, p: float) -> np.ndarray:
        """The ``p``-norm of each row, not smoothed."""
        return np.sqrt(np.abs(self.space.inner(U, U))) if p == 2 else norms.lengths(U, p)

    def smoothed(self, U: np.ndarray, plain: np.ndarray) -> Smoothed:
        """For the `combinations` ``U``, whose `lengths` are ``plain``."""
        q, smoothing = self.q, self.smoothing
        if q == 2:
            found = norms.euclidean(U, plain, smoothing.eps)
        elif 1 < q < np.inf:
            found = norms.rounded(U, q, smoothing.eps)
        elif smoothing.barrier and q == 1:
            found = norms.soft_sum(U, smoothing.barrier)
        else:
            found = norms.anchored(U, q, self.anchor, self.stiffness, BLUR * smoothing.blur)
        return self.on_noisy_columns(found)

    def on_noisy_columns(self, found: Smoothed) -> Smoothed:
        return found._replace(h=self.space.exposed(found.h))

    def gradient(self, found: Smoothed, lam: np.ndarray) -> np.ndarray:
        return (self.A.T * lam) @ found.z

    def rates(self, directions: np.ndarray, W: np.ndarray) -> np.ndarray:
        """The inner product of ``W`` with each ``A[r] ⊗ directions[r]``."""
        return np.vecdot(self.A, self.space.cross(directions, W))

    def curvature(self, found: Smoothed, lam: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's diagonal part, as a matrix for the classes times a vector of features."""
        columns = np.broadcast_to(lam @ found.h, found.z.shape[1]) + 1e-300
        return (self.A.T * (lam * found.h.mean(axis=1))) @ self.A, columns / columns.mean()

    def product(self, found: Smoothed, lam: np.ndarray, W: np.ndarray) -> np.ndarray:
        """The Hessian times ``W``."""
        weighted, h, u = self.A.T * lam, found.h, found.u
        same_in_each_column = h.shape[1] == 1
        diagonal = (
            (weighted * h.T) @ self.A @ W if same_in_each_column else weighted @ (h * (self.A @ W))
        )
        return diagonal - (weighted * self.rates(u, W)) @ u

    def add_hessian(self, found: Smoothed, lam: np.ndarray, H: np.ndarray) -> None:
        """Add the Hessian to ``H``, of shape ``(k, d + 1, k, d + 1)``."""
        active = lam > 0
        A, lam = self.A[active], lam[active]
        outer = (lam[:, None] * A)[:, :, None] * A[:, None]
        np.einsum("jaka->jka", H)[..., :-1] += outer.T @ found.h[active]
        if found.u.any():
            vectors = as_models(A, found.u[active])
            add_products(H, -lam[:, None] * vectors, vectors)


def as_models(A: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Each ``A[r] ⊗ directions[r]`` as a flat model, with zero intercepts."""
    models = np.zeros((*A.shape, directions.shape[1] + 1))
    models[..., :-1] = A[:, :, None] * directions[:, None]
    return models.reshape(len(A), A.shape[1] * models.shape[2])


def add_products(H: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Add the symmetric ``leftᵀ right`` to ``H``, without a copy of it."""
    if len(left):
        flat = H.reshape(left.shape[1], -1).T
        blas.dgemm(1.0, left.T, right, 1.0, flat, overwrite_c=True)
