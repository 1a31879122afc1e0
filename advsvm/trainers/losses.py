"""The smoothed loss of each row, as the adversary's best reply to its scores.

Every loss is ``max_p p·s + (a concave function of p)`` over the simplex, where ``s`` is the row's
scores less that of its label, plus the margin. Its gradient in ``s`` is the maximiser ``p``, and
its Hessian is a Laplacian on the classes, given by one weight per pair ``j < k``: the *edges*.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from advsvm.trainers.jit import kernel
from advsvm.trainers.simplex import factor_face, find_face, maximise_rows, project, soft_max
from advsvm.trainers.smoothing import Smoothing

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Of each edge, its row, its pair of classes (a place in ``np.triu_indices``) and its weight."""

FAINT = 0.01  # curvature below this share of the largest is left out of the Hessian


@dataclass
class Block:
    """Per-row arrays: margins ``S``, replies ``P``, the ``anchor`` that ``P`` is drawn to."""

    S: np.ndarray
    P: np.ndarray
    anchor: np.ndarray
    weights: np.ndarray
    sigma: np.ndarray

    def __getitem__(self, rows: slice) -> "Block":
        return Block(*(array[rows] for array in vars(self).values()))


class Loss:
    """What the passes over the rows ask of a loss."""

    margin: ClassVar[float] = 1.0

    def reply(self, block: Block) -> np.ndarray:
        """Update ``block.P``. Sum the smoothed loss, a bound on the true one, and the pull."""
        raise NotImplementedError

    def edges(self, block: Block) -> Edges:
        """The rows' weighted Hessians in their scores."""
        raise NotImplementedError

    def spread(self, block: Block) -> Any:
        """``M`` such that the adversary's moves add ``M W`` to the gradient, in the metric."""
        return 0.0


@dataclass
class Hinge(Loss):
    """``max_p p·s - ‖p - anchor‖² / (2 tau)``: the augmented Lagrangian of the hinge.

    Its Hessian jumps when a class gains weight. So that steps see the jump coming, the Hessian
    that we report gives some curvature to classes that are within about ``blur`` of it.
    """

    smoothing: Smoothing

    def reply(self, block: Block) -> np.ndarray:
        return _hinge_reply(block.S, block.anchor, self.smoothing.tau, block.weights, block.P)

    def faces(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """``f`` and weights ``w`` such that a row's Hessian is ``w (diag(f) - ff' / sum(f))``."""
        tau, blur = self.smoothing.tau, 0.1 * self.smoothing.mass**0.5 * self.smoothing.blur
        return _hinge_faces(block.S, block.anchor, tau, block.P, blur), tau * block.weights

    def edges(self, block: Block) -> Edges:
        return _face_edges(*self.faces(block), FAINT)


class Barrier(Hinge):
    """``max_p p·s + barrier mean(log p)``: no row is ever flat, so no kink comes as a surprise."""

    def reply(self, block: Block) -> np.ndarray:
        values, block.P[:] = soft_max(block.S, self.smoothing.barrier / block.P.shape[1])
        return np.array([values @ block.weights, block.S.max(axis=1) @ block.weights, 0.0])

    def faces(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        return block.P**2, block.weights * block.P.shape[1] / self.smoothing.barrier

    def edges(self, block: Block) -> Edges:
        return _face_edges(*self.faces(block), 0.0)


@dataclass
class Log(Loss):
    """``max_p p·s + entropy(p)``: the log-loss, which is smooth as it is."""

    exact: bool
    """Whether to report even faint curvature."""
    margin = 0.0

    def reply(self, block: Block) -> np.ndarray:
        value = _softmax(block.S, block.weights, block.P)
        return np.array([value, value, 0.0])

    def faces(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """As in `Hinge`."""
        return block.P, block.weights

    def edges(self, block: Block) -> Edges:
        doubt = np.mean(1 - np.vecdot(block.P, block.P)) / block.P.shape[1]
        return _face_edges(block.P, block.weights, 0.0 if self.exact else FAINT * doubt)


@dataclass
class Square(Loss):
    """``max_p p·s + sqrt(sigma Var_p(w) + eps² (1 - ‖p‖²))``, given the ``distances²`` of ``w``.

    ``eps`` gives every class a direction of its own to be pushed in. That rounds off the kinks,
    and can only raise the loss.
    """

    distances: np.ndarray
    eps: float

    def reply(self, block: Block) -> np.ndarray:
        floor = 2 * self.eps**2
        if len(self.distances) == 2:
            reach = block.sigma * self.distances[0, 1] + floor
            return _binary_reply(block.S, reach, block.weights, block.P)
        out = np.empty((3, len(block.S)))
        maximise_rows(block.S, self.distances[None], block.sigma, floor, block.P, out)
        return np.append(out[:2] @ block.weights, 0.0)

    def edges(self, block: Block) -> Edges:
        floor = 2 * self.eps**2
        return _square_edges(block.S, block.P, self.distances, block.sigma, floor, block.weights)

    def spread(self, block: Block) -> np.ndarray:
        floor = 2 * self.eps**2
        if len(self.distances) == 2:
            both = block.P[:, 0] * block.P[:, 1]
            reach = block.sigma * self.distances[0, 1] + floor
            link = block.weights @ (block.sigma * np.sqrt(both / reach))
            return link * np.array([[1.0, -1.0], [-1.0, 1.0]])
        links = _square_links(block.P, self.distances, block.sigma, floor, block.weights)
        np.fill_diagonal(links, 0.0)
        return np.diag(links.sum(axis=1)) - links


@kernel
def _hinge_reply(
    S: np.ndarray, anchor: np.ndarray, tau: float, weights: np.ndarray, P: np.ndarray
) -> np.ndarray:
    n, K = S.shape
    v, p, sums = np.empty(K), np.empty(K), np.empty(3)
    smooth, true, pull = 0.0, 0.0, 0.0
    for i in range(n):
        for k in range(K):
            v[k] = anchor[i, k] + tau * S[i, k]
        if K == 2:
            p[1] = min(max(0.5 * (1 + v[1] - v[0]), 0.0), 1.0)
            p[0] = 1 - p[1]
        else:
            project(v, p)
        mean, top, moved = 0.0, 0.0, 0.0
        for k in range(K):
            P[i, k] = p[k]
            mean += p[k] * S[i, k]
            top = max(top, S[i, k])
            moved += (p[k] - anchor[i, k]) * (p[k] - anchor[i, k])
        smooth += weights[i] * mean
        true += weights[i] * top
        pull += weights[i] * moved
    sums[0], sums[1], sums[2] = smooth - pull / (2 * tau), true, pull / (2 * tau)
    return sums


@kernel
def _hinge_faces(
    S: np.ndarray, anchor: np.ndarray, tau: float, P: np.ndarray, blur: float
) -> np.ndarray:
    n, K = S.shape
    faces = np.empty((n, K))
    for i in range(n):
        level = -np.inf
        for k in range(K):
            level = max(level, anchor[i, k] + tau * S[i, k] - P[i, k])
        for k in range(K):
            short = anchor[i, k] + tau * S[i, k] - level
            near = blur * blur / (blur * blur + short * short + 1e-300)
            faces[i, k] = 1.0 if P[i, k] > 0 else near if near > FAINT else 0.0
    return faces


@kernel
def _face_edges(faces: np.ndarray, w: np.ndarray, least: float) -> Edges:
    """The edges ``f_j f_k / sum(f)``, where the product exceeds ``least``."""
    n, K = faces.shape
    room, count = n * K * (K - 1) // 2, 0
    rows, pairs, weights = np.empty(room, np.intp), np.empty(room, np.intp), np.empty(room)
    for i in range(n):
        total = 0.0
        for k in range(K):
            total += faces[i, k]
        for j in range(K):
            for k in range(j + 1, K if faces[i, j] > least else 0):
                if faces[i, j] * faces[i, k] > least:
                    rows[count], pairs[count] = i, _pair(j, k, K)
                    weights[count] = w[i] * faces[i, j] * faces[i, k] / total
                    count += 1
    return rows[:count], pairs[:count], weights[:count]


@kernel
def _pair(j: int, k: int, K: int) -> int:
    """The place of a pair of classes in ``np.triu_indices(K, 1)``."""
    j, k = min(j, k), max(j, k)
    return j * (2 * K - j - 3) // 2 + k - 1


@kernel
def _softmax(S: np.ndarray, weights: np.ndarray, P: np.ndarray) -> float:
    n, K = S.shape
    value = 0.0
    for i in range(n):
        top, total = 0.0, 0.0
        for k in range(K):
            top = max(top, S[i, k])
        for k in range(K):
            P[i, k] = np.exp(S[i, k] - top)
            total += P[i, k]
        for k in range(K):
            P[i, k] /= total
        value += weights[i] * (top + np.log(total))
    return value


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
                rows[count], pairs[count] = i, _pair(face[a], face[b], K)
                weights[count] = scale * entry
                count += 1
    return rows[:count], pairs[:count], weights[:count]
