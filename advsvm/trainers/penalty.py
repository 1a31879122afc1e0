"""What a first moment adds to the loss: ``max_r ‖(A W)_r‖_q``, with sigma inside ``A``.

The maximum is smoothed like a row's hinge, with weights ``lam`` on the simplex.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from advsvm.spec.family import Family
from advsvm.trainers import norms
from advsvm.trainers.simplex import project, soft_max
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space

Ties = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Stiff directions ``A[r] ⊗ z[r]``, as ``A`` and ``z``, and the curvature among them."""

MAX_TIES = 128  # more would cost a preconditioner more than they save


@dataclass
class Term:
    """The smoothed penalty at one model.

    The maximum's Hessian is ``diag(give) - give give' / sum(give)`` along the directions ``stiff``.
    """

    value: float
    upper: float
    pull: float
    lam: np.ndarray
    give: np.ndarray
    stiff: np.ndarray
    norms: norms.Smoothed


class Penalty:
    """The penalty of a ``norm`` or ``wasserstein`` family, and its multipliers."""

    def __init__(self, family: Family, sigma: float, space: Space) -> None:
        K = len(space.facts["classes"])
        if K == 2:
            A = np.array([[0.5 if family.kind == "norm" else 1.0]])
            inverse = 1 / A
        elif family.kind == "norm":
            A = inverse = np.eye(K)
        else:
            first, second = np.triu_indices(K, 1)
            A = np.eye(K)[first] - np.eye(K)[second]
            inverse = A / K
        self.A, self.inverse = sigma * A, inverse / sigma  # the transposed pseudo-inverse
        self.p, self.q, self.space, self.sigma = family.p, family.q, space, sigma
        self.lam, self.z = np.full(len(A), 1 / len(A)), np.zeros((len(A), 1))

    def advance(self, smoothing: Smoothing, term: Term | None) -> None:
        """Start a stage, with the multipliers anchored at ``term`` and scaled to its size."""
        self.smoothing, tau, size = smoothing, smoothing.tau / smoothing.mass, 0.1
        if term is not None:
            self.lam, self.z, size = term.lam, term.norms.z, term.upper + smoothing.eps
        self.rho = 0.3 * tau**0.5 / size
        units = (self.space.scale[:-1] / self.sigma) ** 2
        if self.q == 1:
            self.stiffness = tau * np.maximum(0.01 * units, 0.3 * len(units) / size)
        else:
            self.stiffness = tau * 3 / len(units) / size

    def evaluate(self, W: np.ndarray) -> Term:
        """The penalty at the weights ``W``."""
        U, mu = self.A @ W, self.smoothing.barrier / len(self.A)
        plain = self._lengths(U, self.q)
        if mu and self.q == np.inf:
            return _soft_peak(U, mu)
        smoothed = self._smooth(U, plain)
        if mu:
            (value,), (lam,) = soft_max(smoothed.values[None], mu)
            return Term(value, plain.max(), 0.0, lam, lam**2 / mu, smoothed.z, smoothed)
        lam = np.empty(len(U))
        project(self.lam + self.rho * smoothed.values, lam)
        pull = np.sum((lam - self.lam) ** 2) / (2 * self.rho)
        value, pull = lam @ smoothed.values - pull, pull + np.sum(lam * smoothed.pulls)
        return Term(value, plain.max(), pull, lam, self.rho * (lam > 0), smoothed.z, smoothed)

    def gradient(self, term: Term) -> np.ndarray:
        """The gradient in the weights."""
        return (self.A.T * term.lam) @ term.norms.z

    def budget(self, term: Term, error: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of its budget the adversary needs to cancel ``error`` too, and what remains."""
        change = self.inverse @ error
        used = self._lengths(term.lam[:, None] * term.norms.z - change, self.p).sum()
        return used, error - self.A.T @ change

    def curvature(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's diagonal part, as a matrix for the classes times a vector of features."""
        h = term.norms.h
        ridge = np.broadcast_to(term.lam @ h, term.norms.z.shape[1]) + 1e-300
        return (self.A.T * (term.lam * h.mean(axis=1))) @ self.A, ridge / ridge.mean()

    def ties(self, term: Term) -> Ties | None:
        """The norms that tie for the maximum, and the curvature that keeps them equal."""
        active = term.lam > 0
        give = term.give[active]
        if not 1 < len(give) <= MAX_TIES:
            return None
        laplacian = np.diag(give) - np.outer(give, give) / give.sum()
        return self.A[active], term.stiff[active], laplacian

    def product(self, term: Term, W: np.ndarray) -> np.ndarray:
        """The Hessian times ``W``."""
        z, h, u = term.stiff, term.norms.h, term.norms.u
        weighted, cross = self.A.T * term.lam, self.space.cross
        rates = np.vecdot(self.A, cross(z, W))
        rates = term.give * (rates - term.give @ rates / term.give.sum())
        product = (self.A.T * rates) @ z
        product -= (weighted * np.vecdot(self.A, cross(u, W))) @ u
        product += (weighted * h.T) @ self.A @ W if self.q == 2 else weighted @ (h * (self.A @ W))
        return product

    def add_hessian(self, term: Term, H: np.ndarray) -> None:
        """Add the Hessian to ``H``, of shape ``(k, d + 1, k, d + 1)``."""
        active, (k, width) = term.lam > 0, H.shape[:2]
        parts = self.A, term.lam, term.give, term.stiff, term.norms.h, term.norms.u
        A, lam, give, z, h, u = (part[active] for part in parts)
        outer = (lam[:, None] * A)[:, :, None] * A[:, None]
        np.einsum("jaka->jka", H)[..., :-1] += outer.T @ h
        blocks = np.zeros((2, len(A), k, width))
        blocks[..., :-1] = A[:, :, None] * np.stack([z, u])[:, :, None]
        low = blocks.reshape(2 * len(A), -1)
        low[: len(A)] -= give @ low[: len(A)] / give.sum()
        flat = H.reshape(k * width, -1).T
        blas.dgemm(1.0, low.T * np.append(give, -lam), low, 1.0, flat, overwrite_c=True)

    def _lengths(self, U: np.ndarray, p: float) -> np.ndarray:
        return np.sqrt(np.abs(self.space.inner(U, U))) if p == 2 else norms.lengths(U, p)

    def _smooth(self, U: np.ndarray, plain: np.ndarray) -> norms.Smoothed:
        q, smoothing = self.q, self.smoothing
        if q == 2:
            return norms.euclidean(U, plain, smoothing.eps)
        if 1 < q < np.inf:
            return norms.rounded(U, q, smoothing.eps)
        if smoothing.barrier:
            return norms.soft_sum(U, smoothing.barrier)
        return norms.anchored(U, q, self.z, self.stiffness, 0.1 * smoothing.blur)


def _soft_peak(U: np.ndarray, barrier: float) -> Term:
    """The largest entry of ``±U`` behind one barrier: nested ones would slow Newton's method."""
    mu = barrier / (2 * U.shape[1])
    (value,), P = soft_max(np.append(U, -U)[None], mu)
    up, down = P.reshape(2, *U.shape)
    lam, h, signed = np.sum(up + down, axis=1), (up**2 + down**2) / mu, (up**2 - down**2) / mu
    give, column = h.sum(axis=1), lam[:, None]
    u = signed / np.sqrt(give * lam)[:, None]
    rows = norms.Smoothed(np.abs(U).max(axis=1), 0.0, (up - down) / column, h / column, u)
    return Term(value, rows.values.max(), 0.0, lam, give, signed / give[:, None], rows)
