"""Second moments whose maximiser gives every class some weight, so that Newton's method finds it.

With the weights ``a_k`` whitened by the bound, a row's loss is the maximum over the simplex of
``p·s + trace(sqrt(B))`` for a bound on the covariance, and of ``p·s + sqrt(trace(B))`` for one on
the variance, where ``B`` is the covariance of ``a_k`` under ``p``. All rows are solved at once.
"""

import math
from dataclasses import dataclass

import numpy as np

from advsvm.trainers.losses import Edges, Loss, RowState

MAX_STEPS = 40
SETTLED = 1e-7
"""A step below this share of every weight is the last, since it squares the error."""

BACKTRACK = 0.25
"""What is left of a step that failed to raise the value."""

MAX_RISE, MAX_FALL = 1.8, 60
"""Limits on a relative step ``r``. A weight is divided by ``(1 - r/2)²``, so it can grow a
hundredfold, or fall a thousandfold."""

SMOOTHINGS = (1e-4, 1e-8, 1e-11)
"""Of `best_masses`, in units of the loss, or of its noise if that is larger. Newton's method needs
a near start, so each stage starts the next."""

DAMPING = 1e-3
"""Classes with equal weights can trade mass freely, and long steps that way upset the others."""


@dataclass
class Covariance(Loss):
    """The weights' Gram matrix, less their mean, has ``eigenvalues`` on ``basis (K, K - 1)``.

    As in `Square`, ``eps²`` is added to them, which smooths the loss and can only raise it.
    ``mu`` weighs a logarithmic barrier. ``damping`` shortens Newton's steps along flat directions.
    """

    basis: np.ndarray
    eigenvalues: np.ndarray
    eps: float
    mu: float
    damping: float = 0.0

    def reply(self, state: RowState) -> np.ndarray:
        S, P, lengths, mu = state.S, state.P, self._lengths(state), self.mu
        cold = P.min(axis=1) <= 0
        size = np.mean(lengths[cold] ** 2, axis=1, keepdims=True)
        guess = size / (size + (S[cold].max(axis=1, keepdims=True) - S[cold]) ** 2)
        P[cold] = guess / guess.sum(axis=1, keepdims=True)
        values, bounds = np.full(len(S), -np.inf), np.full(len(S), np.inf)
        rows, p, steps = np.arange(len(S)), P.copy(), np.zeros_like(P)
        for _ in range(MAX_STEPS):
            roots, C, _ = self._decompose(p, lengths[rows])
            pushes = 0.5 * np.sum(C**2 / roots[:, None], axis=2)
            slopes, price = S[rows] + pushes, self._price(roots)
            value = np.vecdot(p, slopes) + price + mu * np.log(p).sum(axis=1)
            # The quadratic with matrix 1 / (2 roots) lies above every piece, whatever p is.
            bounds[rows] = np.minimum(bounds[rows], price + slopes.max(axis=1))
            rose = value >= values[rows] - 1e-14 * (1 + np.abs(value))
            P[rows[rose]], values[rows[rose]] = p[rose], value[rose]
            steps[rows[~rose]] *= BACKTRACK
            steps[rows[rose]] = self._relative_step(p[rose], slopes[rose], roots[rose], C[rose])
            # A small weight's slope is like 1 / sqrt(p), so this is the coordinate to step in.
            p = P[rows] / (1 - 0.5 * steps[rows]) ** 2
            p /= p.sum(axis=1, keepdims=True)
            done = np.abs(steps[rows]).max(axis=1) < SETTLED
            P[rows[done]] = p[done]
            rows, p = rows[~done], p[~done]
            if not len(rows):
                break
        return np.array([values @ state.weights, bounds @ state.weights, 0.0])

    def edges(self, state: RowState) -> Edges:
        roots, C, _ = self._decompose(state.P, self._lengths(state))
        first, second = np.triu_indices(len(self.basis), 1)
        weights = -self._sensitivity(state.P, roots, C)[:, first, second]
        weights *= state.weights[:, None]
        rows, pairs = np.indices(weights.shape).reshape(2, -1)
        return rows, pairs, weights.ravel()

    def links(self, state: RowState) -> np.ndarray:
        lengths = self._lengths(state)
        roots, _, axes = self._decompose(state.P, lengths)
        scales = np.sqrt(roots * (state.weights * state.sigma)[:, None])
        halves = (scales[:, :, None] * axes / lengths[:, None]).reshape(-1, lengths.shape[1])
        return self.basis @ (halves.T @ halves) @ self.basis.T

    def couplings(self, state: RowState) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's parts that act through ``A``, the weights' change times their transpose.

        These are each row's block between its scores and ``A``, and the total within ``A``.
        """
        roots, C, _ = self._decompose(state.P, self._lengths(state))
        (n, K), weights = state.P.shape, state.weights[:, None, None]
        shifts, concave = (
            part.reshape(n, math.prod(part.shape[1:]) // K**2, K**2) * state.sigma[:, None, None]
            for part in self._responses(state.P, roots, C)
        )
        mixed = self._sensitivity(state.P, roots, C) @ shifts * weights
        within = np.tensordot(shifts, mixed, ((0, 1), (0, 1)))
        return mixed, within - np.tensordot(concave, concave * weights, ((0, 1), (0, 1)))

    def _lengths(self, state: RowState) -> np.ndarray:
        return np.sqrt(state.sigma[:, None] * self.eigenvalues + self.eps**2)

    def _decompose(self, P: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        """The eigenvalues of ``sqrt(B)``, the centred ``a_k`` on its axes, and the axes."""
        centred = (self.basis - (P @ self.basis)[:, None]) * lengths[:, None]
        _, roots, axes = np.linalg.svd(np.sqrt(P)[:, :, None] * centred, full_matrices=False)
        return np.maximum(roots, 1e-20 * roots[:, :1] + 1e-60), centred @ axes.mT, axes

    def _price(self, roots: np.ndarray) -> np.ndarray:
        """The expectation of the quadratic with matrix ``1 / (2 roots)``."""
        return 0.5 * roots.sum(axis=1)

    def _root_curvature(self, roots: np.ndarray, C: np.ndarray) -> np.ndarray:
        """The curvature in ``p`` that comes from the change of ``roots``."""
        total = np.zeros((len(C), C.shape[1], C.shape[1]))
        for a in range(C.shape[2]):
            root, products = roots[:, a, None], C * C[:, :, a, None]
            total += (products / (2 * root * roots * (root + roots))[:, None]) @ products.mT
        return total

    def _responses(self, P: np.ndarray, roots: np.ndarray, C: np.ndarray) -> tuple:
        """At fixed ``p``: how ``A`` moves each slope, and forms whose squares lower the loss."""
        duals = P[:, :, None] * C / roots[:, None] ** 2
        pairs = np.einsum("nja,nkb->nabjk", duals, duals)
        sums = roots[:, :, None] + roots[:, None]
        shifts = np.einsum("nka,nkb,nab->nkab", C, C, 1 / sums).reshape(*P.shape, C.shape[2] ** 2)
        scales = np.sqrt(roots[:, :, None] * roots[:, None] / (2 * sums))
        concave = (pairs + pairs.mT) * scales[..., None, None]
        return shifts @ pairs.reshape(len(P), shifts.shape[2], P.shape[1] ** 2), concave

    def _relative_step(
        self, P: np.ndarray, slopes: np.ndarray, roots: np.ndarray, C: np.ndarray
    ) -> np.ndarray:
        """Newton's step as a share of each weight, shortened where that is large."""
        slopes = slopes + self.mu / P
        slopes -= np.vecdot(P, slopes)[:, None]
        moves = (slopes[:, None] @ self._sensitivity(P, roots, C))[:, 0] / P
        return moves / np.maximum(moves / MAX_RISE, moves / -MAX_FALL).max(
            axis=1, keepdims=True, initial=1.0
        )

    def _sensitivity(self, P: np.ndarray, roots: np.ndarray, C: np.ndarray) -> np.ndarray:
        """How the maximiser moves with the scores: minus the inverse Hessian on the simplex."""
        (n, K), scale = P.shape, np.sqrt(P)
        scales, system = scale[:, :, None] * scale[:, None], np.zeros((n, K + 1, K + 1))
        system[:, :K, :K] = ((C / roots[:, None]) @ C.mT + self._root_curvature(roots, C)) * scales
        system[:, range(K), range(K)] *= 1 + 1e-13
        system[:, range(K), range(K)] += self.mu / P + self.damping
        system[:, K, :K] = system[:, :K, K] = scale
        return np.linalg.inv(system)[:, :K, :K] * scales


class Variance(Covariance):
    """A bound on the trace alone, so that all ``roots`` are the same: `Square` behind a barrier."""

    def links(self, state: RowState) -> np.ndarray:
        roots = self._decompose(state.P, self._lengths(state))[0]
        weighted = state.P * (state.weights * state.sigma / roots[:, 0])[:, None]
        links = weighted.T @ state.P * (1 - np.eye(len(self.basis)))
        return np.diag(links.sum(axis=1)) - links

    def _decompose(self, P: np.ndarray, lengths: np.ndarray) -> tuple:
        C = (self.basis - (P @ self.basis)[:, None]) * lengths[:, None]
        return np.sqrt(np.vecdot(P, np.vecdot(C, C)))[:, None], C, None

    def _root_curvature(self, roots: np.ndarray, C: np.ndarray) -> np.ndarray:
        squares = np.vecdot(C, C) / (2 * roots**1.5)
        return squares[:, :, None] * squares[:, None]

    def _responses(self, P: np.ndarray, roots: np.ndarray, C: np.ndarray) -> tuple:
        arms, r = np.eye(P.shape[1]) - P[:, None], roots[:, :, None, None]
        own = arms[..., None] * arms[:, :, None] / r
        growth = np.einsum("nk,nkij->nij", P, own)[:, None]
        return own - np.vecdot(C, C)[..., None, None] * growth / (2 * r**2), growth / np.sqrt(r)


def best_masses(pieces: np.ndarray, positions: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """The `Maximiser` under a bound on the covariance."""
    basis, lengths, _ = np.linalg.svd(positions - positions.mean(axis=0), full_matrices=False)
    masses = np.zeros(pieces.shape)
    # Dividing a row's pieces and its noise alike changes no mass.
    unit = np.maximum(np.sqrt(sigma) * lengths.max(), 1.0)
    labels, weights = np.zeros(len(pieces), int), np.ones(len(pieces))
    rows = RowState(pieces / unit[:, None], masses, masses, labels, weights, sigma / unit**2)
    for smoothing in SMOOTHINGS:
        Covariance(basis, lengths**2, smoothing, smoothing, DAMPING).reply(rows)
    return rows.P
