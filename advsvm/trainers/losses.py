"""The smoothed loss of each row, as the adversary's best reply to its scores.

Every loss is ``max_p p·s + (a concave function of p)`` over the simplex, where ``s`` is the row's
scores less that of its label, plus the margin. Its gradient in ``s`` is the maximiser ``p``, and
its Hessian is a Laplacian on the classes, given by one weight per pair ``j < k``: the *edges*.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.trainers.jit import kernel
from advsvm.trainers.simplex import project, soft_max
from advsvm.trainers.smoothing import Smoothing

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Of each edge, its row, its pair of classes (a place in ``np.triu_indices``) and its weight."""

FAINT = 0.01
"""Curvature below this share of the largest is left out of the Hessian."""

BLUR = 0.1
"""The widest margin, in mass, within which a class that has none is given curvature already."""


@dataclass
class RowState:
    """For each row: its pieces ``S``, the masses ``P`` on them, and the ``anchor`` of those."""

    S: np.ndarray
    P: np.ndarray
    anchor: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    sigma: np.ndarray

    def __getitem__(self, rows: slice) -> "RowState":
        return RowState(*(array[rows] for array in vars(self).values()))


class Loss:
    """A row's smoothed worst case, as the passes over the rows see it."""

    @property
    def margin(self) -> float:
        """What each wrong class's piece has above the difference of the scores."""
        return 1.0

    def reply(self, rows: RowState) -> np.ndarray:
        """Update ``rows.P``. Sum the smoothed loss, the true one, and the proximal term."""
        raise NotImplementedError

    def edges(self, rows: RowState) -> Edges:
        """The rows' weighted Hessians in their scores."""
        raise NotImplementedError

    def faces(self, rows: RowState) -> tuple[np.ndarray, np.ndarray]:
        """``f`` and weights ``w`` such that a row's Hessian is ``w (diag(f) - ff' / sum(f))``."""
        raise NotImplementedError

    def links(self, rows: RowState) -> np.ndarray | float:
        """A matrix on the classes, from which the objective finds the gradient of the moves."""
        return 0.0


@dataclass
class Hinge(Loss):
    """``max_p p·s - ‖p - anchor‖² / (2 tau)``: the augmented Lagrangian of the hinge.

    Its Hessian jumps when a class gains weight. So that steps see the jump coming, the Hessian
    that we report gives some curvature to classes that are within about ``blur`` of it.
    """

    smoothing: Smoothing

    def reply(self, rows: RowState) -> np.ndarray:
        return _hinge_reply(rows.S, rows.anchor, self.smoothing.tau, rows.weights, rows.P)

    def faces(self, rows: RowState) -> tuple[np.ndarray, np.ndarray]:
        tau, blur = self.smoothing.tau, BLUR * self.smoothing.mass**0.5 * self.smoothing.blur
        return _hinge_faces(rows.S, rows.anchor, tau, rows.P, blur), tau * rows.weights

    def edges(self, rows: RowState) -> Edges:
        return _face_edges(*self.faces(rows), FAINT)


class Barrier(Hinge):
    """``max_p p·s + barrier mean(log p)``: no row is ever flat, so no kink comes as a surprise."""

    def reply(self, rows: RowState) -> np.ndarray:
        values, rows.P[:] = soft_max(rows.S, self.smoothing.barrier / rows.P.shape[1])
        return np.array([values @ rows.weights, rows.S.max(axis=1) @ rows.weights, 0.0])

    def faces(self, rows: RowState) -> tuple[np.ndarray, np.ndarray]:
        return rows.P**2, rows.weights * rows.P.shape[1] / self.smoothing.barrier

    def edges(self, rows: RowState) -> Edges:
        return _face_edges(*self.faces(rows), 0.0)


@dataclass
class Log(Loss):
    """``max_p p·s + entropy(p)``: the log-loss, which is smooth as it is."""

    exact: bool
    """Whether to report even faint curvature."""

    @property
    def margin(self) -> float:
        return 0.0

    def reply(self, rows: RowState) -> np.ndarray:
        value = _softmax(rows.S, rows.weights, rows.P)
        return np.array([value, value, 0.0])

    def faces(self, rows: RowState) -> tuple[np.ndarray, np.ndarray]:
        return rows.P, rows.weights

    def edges(self, rows: RowState) -> Edges:
        doubt = np.mean(1 - np.vecdot(rows.P, rows.P)) / rows.P.shape[1]
        return _face_edges(rows.P, rows.weights, 0.0 if self.exact else FAINT * doubt)


@kernel
def _hinge_reply(
    S: np.ndarray, anchor: np.ndarray, tau: float, weights: np.ndarray, P: np.ndarray
) -> np.ndarray:
    n, K = S.shape
    v, p, sums = np.empty(K), np.empty(K), np.empty(3)
    smooth, true, proximal = 0.0, 0.0, 0.0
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
        proximal += weights[i] * moved
    sums[0], sums[1], sums[2] = smooth - proximal / (2 * tau), true, proximal / (2 * tau)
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
                    rows[count], pairs[count] = i, pair_place(j, k, K)
                    weights[count] = w[i] * faces[i, j] * faces[i, k] / total
                    count += 1
    return rows[:count], pairs[:count], weights[:count]


@kernel
def pair_place(j: int, k: int, K: int) -> int:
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
