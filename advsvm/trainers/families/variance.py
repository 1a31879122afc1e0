"""A row's worst-case hinge under a bound on the variance, with its derivatives."""

from dataclasses import dataclass

import numpy as np

from advsvm.trainers.jit import kernel
from advsvm.trainers.losses import Edges, Loss, RowState, pair_place
from advsvm.trainers.simplex import factor_face, find_face, maximise_rows, worst_weights


@dataclass
class Square(Loss):
    """``max_p p·s + sqrt(sigma Var_p(w) + eps² (1 - ‖p‖²))``, given the ``distances²`` of ``w``.

    ``eps`` gives every class a direction of its own to be pushed in. That rounds off the kinks,
    and can only raise the loss.
    """

    distances: np.ndarray
    eps: float

    def reply(self, rows: RowState) -> np.ndarray:
        floor = 2 * self.eps**2
        if len(self.distances) == 2:
            reach = rows.sigma * self.distances[0, 1] + floor
            return _binary_reply(rows.S, reach, rows.weights, rows.P)
        out = np.empty((3, len(rows.S)))
        maximise_rows(rows.S, self.distances[None], rows.sigma, floor, rows.P, out)
        return np.append(out[:2] @ rows.weights, 0.0)

    def edges(self, rows: RowState) -> Edges:
        floor = 2 * self.eps**2
        return _square_edges(rows.S, rows.P, self.distances, rows.sigma, floor, rows.weights)

    def links(self, rows: RowState) -> np.ndarray:
        floor = 2 * self.eps**2
        if len(self.distances) == 2:
            both = rows.P[:, 0] * rows.P[:, 1]
            reach = rows.sigma * self.distances[0, 1] + floor
            link = rows.weights @ (rows.sigma * np.sqrt(both / reach))
            return link * np.array([[1.0, -1.0], [-1.0, 1.0]])
        links = _square_links(rows.P, self.distances, rows.sigma, floor, rows.weights)
        np.fill_diagonal(links, 0.0)
        return np.diag(links.sum(axis=1)) - links


def best_masses(pieces: np.ndarray, distances: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """The `Maximiser` under a bound on the variance."""
    return worst_weights(pieces, distances[None], sigma)


@kernel
def _binary_reply(
    S: np.ndarray, reach: np.ndarray, weights: np.ndarray, P: np.ndarray
) -> np.ndarray:
    """The closed form ``(sqrt(reach + h²) + h) / 2``, arranged so that nothing cancels."""
    value, sums = 0.0, np.zeros(3)
    for i in range(len(S)):
        h = S[i, 1] - S[i, 0]
        root = np.sqrt(reach[i] + h * h)
        excess = 0.5 * reach[i] / (root + abs(h))
        P[i, 0] = excess / root if h > 0 else 1 - excess / root
        P[i, 1] = 1 - excess / root if h > 0 else excess / root
        value += weights[i] * (max(S[i, 0], S[i, 1]) + excess)
    sums[0], sums[1] = value, value
    return sums


@kernel
def _square_links(
    P: np.ndarray, D: np.ndarray, sigma: np.ndarray, floor: float, weights: np.ndarray
) -> np.ndarray:
    """The weighted sum of ``sigma pp' / r``."""
    n, K = P.shape
    links, face = np.zeros((K, K)), np.empty(K, np.intp)
    for i in range(n):
        size = find_face(P[i], face)
        variance = 1e-300
        for a in range(size + 1):
            for b in range(a):
                j, k = face[a], face[b]
                variance += P[i, j] * P[i, k] * (sigma[i] * D[j, k] + floor)
        scale = weights[i] * sigma[i] / np.sqrt(variance)
        for a in range(size + 1):
            for b in range(a):
                j, k = face[a], face[b]
                links[j, k] += scale * P[i, j] * P[i, k]
    for j in range(K):
        for k in range(j):
            links[j, k] = links[k, j] = links[j, k] + links[k, j]
    return links


@kernel
def _square_edges(
    S: np.ndarray, P: np.ndarray, D: np.ndarray, sigma: np.ndarray, floor: float, w: np.ndarray
) -> Edges:
    """On the row's face the Hessian is ``r (B + ss')⁻¹``, and ``B + ss'`` is a Gram matrix too."""
    n, K = P.shape
    room, count, face = n * K * (K - 1) // 2, 0, np.empty(K, np.intp)
    rows, pairs, weights = np.empty(room, np.intp), np.empty(room, np.intp), np.empty(room)
    E, L, root = np.empty((K, K)), np.empty((K, K)), np.empty((K, K))
    for i in range(n):
        size = find_face(P[i], face)
        variance = 0.0
        for a in range(size + 1):
            for b in range(a + 1):
                j, k = face[a], face[b]
                distance = sigma[i] * D[j, k] + floor if b < a else 0.0
                variance += P[i, j] * P[i, k] * distance
                E[j, k] = E[k, j] = distance + (S[i, j] - S[i, k]) * (S[i, j] - S[i, k])
        factor_face(E, face, size, L)
        for a in range(size):  # the inverse of L, then a column that makes each row sum to zero
            root[size, a] = 0.0
            for b in range(size):
                entry = 1.0 if a == b else 0.0
                for c in range(b, a):
                    entry -= L[a, c] * root[b, c]
                root[b, a] = entry * L[a, a]
                root[size, a] -= root[b, a]
        scale = w[i] * np.sqrt(variance)
        for a in range(size + 1):
            for b in range(a):
                entry = 0.0
                for c in range(b, size):
                    entry -= root[a, c] * root[b, c]
                rows[count], pairs[count] = i, pair_place(face[a], face[b], K)
                weights[count] = scale * entry
                count += 1
    return rows[:count], pairs[:count], weights[:count]
