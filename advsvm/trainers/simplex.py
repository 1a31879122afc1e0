"""One row's problem: the adversary's weights on the pieces of its loss.

Under a second moment the weights maximise ``p·s + r(p)`` over the simplex, with
``r = sqrt(p'Ep / 2)`` and ``E`` the pieces' squared distances times sigma. On a face, measured
from one of its corners, ``r² = g·p - p'Bp`` for a Gram matrix ``B`` with diagonal ``g``, and the
maximiser is ``p = B⁻¹(g/2 + r s)`` with ``r² = g'B⁻¹g / (4 + 4 s'B⁻¹s)``. So an active-set method
ends at the exact answer, and after one face if it starts on the right one.
"""

import numpy as np

from advsvm.trainers.jit import kernel

ROWS_PER_CALL = 2**14  # compiled code cannot be interrupted
NEARLY_ALL = 1 - 1e-5  # beside a weight this large, the others have lost five digits


@kernel
def project(v: np.ndarray, p: np.ndarray) -> None:
    """Write to ``p`` the nearest point of the simplex to ``v`` (Michelot's method)."""
    top = v[0]
    for k in range(len(v)):
        top = max(top, v[k])
    level, size = -1.0, len(v) + 1
    while True:
        total, count = 0.0, 0
        for k in range(len(v)):
            inside = v[k] - top > level
            total += v[k] - top if inside else 0.0
            count += inside
        level = (total - 1.0) / count
        if count >= size or count <= 1:
            break
        size = count
    for k in range(len(v)):
        p[k] = max(v[k] - top - level, 0.0)


def soft_max(S: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the maximum and maximiser of ``p·s + mu sum(log p)`` over the simplex."""
    top = S.max(axis=1, keepdims=True)
    behind, lead = (top - S) / mu, np.ones_like(top)
    for _ in range(50):  # Newton's method on 1 / sum(p), which is concave and nearly linear
        P = 1 / (behind + lead)
        total = P.sum(axis=1, keepdims=True)
        if not np.any(total > 1 + 1e-14):
            break
        lead += total * (total - 1) / np.vecdot(P, P)[:, None]
    P /= total
    return top[:, 0] + mu * np.sum(np.log(P) - P * behind, axis=1), P


@kernel
def find_face(p: np.ndarray, face: np.ndarray) -> int:
    """List the pieces with weight, the heaviest last; return how many others there are."""
    base, size = 0, 0
    for k in range(len(p)):
        if p[k] > p[base]:
            base = k
    for k in range(len(p)):
        face[size] = k
        size += p[k] > 0 and k != base
    face[size] = base
    return size


@kernel
def factor_face(E: np.ndarray, face: np.ndarray, size: int, L: np.ndarray) -> None:
    """Cholesky factor of the face's Gram matrix, with the reciprocal of its diagonal."""
    base = face[size]
    for a in range(size):
        own = E[base, face[a]]
        for b in range(a + 1):
            entry = 0.5 * (own + E[base, face[b]] - E[face[a], face[b]])
            for c in range(b):
                entry -= L[a, c] * L[b, c]
            if b < a:
                L[a, b] = entry * L[b, b]
            else:  # a flat face is bent a little; any less, and rounding would swamp its optimum
                L[a, a] = 1.0 / np.sqrt(max(entry, 1e-9 * own + 1e-100))


@kernel
def _face_optimum(
    s: np.ndarray, E: np.ndarray, face: np.ndarray, size: int, L: np.ndarray, work: np.ndarray
) -> float:
    """Write the maximiser on the face's affine hull to ``work[0]``, and return its ``r``."""
    factor_face(E, face, size, L)
    base, gg, ss = face[size], 0.0, 1.0
    for a in range(size):
        g, t = 0.5 * E[base, face[a]], s[face[a]] - s[base]
        for c in range(a):
            g -= L[a, c] * work[0, c]
            t -= L[a, c] * work[1, c]
        work[0, a], work[1, a] = g * L[a, a], t * L[a, a]
        gg += work[0, a] * work[0, a]
        ss += work[1, a] * work[1, a]
    r, rest = np.sqrt(gg / ss), 1.0
    for a in range(size - 1, -1, -1):
        entry = work[0, a] + r * work[1, a]
        for c in range(a + 1, size):
            entry -= L[c, a] * work[0, c]
        work[0, a] = entry * L[a, a]
        rest -= work[0, a]
    work[0, size] = rest
    return r


@kernel
def _best_piece(
    s: np.ndarray, E: np.ndarray, p: np.ndarray, r: float, face: np.ndarray, size: int
) -> tuple[int, float, float]:
    """The piece that most deserves weight (or -1), the value of ``p``, and a bound on all values.

    For any centre ``β`` and ``r > 0``, no value exceeds ``r/2 + max_k s_k + ‖a_k - β‖² / (2r)``.
    """
    mean, variance = 0.0, 0.0
    inside, outside, best = -np.inf, -np.inf, -1
    half = 0.5 / max(r, 1e-150)
    for k in range(len(s)):
        reach = 0.0
        for a in range(size + 1):
            reach += E[k, face[a]] * p[face[a]]
        mean += p[k] * s[k]
        variance += 0.5 * p[k] * reach
        slope = s[k] + reach * half
        if p[k] > 0:
            inside = max(inside, slope)
        elif slope > outside:
            outside, best = slope, k
    bound = max(inside, outside) - variance * half + 0.5 * r
    enters = outside > inside + 1e-14 * (abs(inside) + r)
    return best if enters else -1, mean + np.sqrt(variance), bound


@kernel
def maximise_rows(
    S: np.ndarray, D: np.ndarray, sigma: np.ndarray, floor: float, P: np.ndarray, out: np.ndarray
) -> None:
    """Improve each row of ``P`` until it is optimal for ``E = sigma D + floor (11' - I)``.

    ``out`` receives each row's value, an upper bound on it, and ``r``.
    """
    n, K = S.shape
    E, L, work, face = np.empty((K, K)), np.empty((K, K)), np.empty((2, K)), np.empty(K, np.intp)
    for i in range(n):
        if i == 0 or len(D) > 1 or sigma[i] != sigma[i - 1]:
            _fill_distances(D[i if len(D) > 1 else 0], sigma[i], floor, E)
        s, p = S[i], P[i]
        size = find_face(p, face)
        for _ in range(20 * K):
            r = _face_optimum(s, E, face, size, L, work)
            step, leaves = 1.0, -1
            for a in range(size + 1):
                now = p[face[a]]
                if work[0, a] < 0 and now < step * (now - work[0, a]):
                    step, leaves = now / (now - work[0, a]), a
            for a in range(size + 1):
                p[face[a]] = max((1 - step) * p[face[a]] + step * work[0, a], 0.0)
            if leaves >= 0 and step > 0:
                p[face[leaves]] = 0.0
                size = find_face(p, face)
                continue
            enters, out[0, i], out[1, i] = _best_piece(s, E, p, r, face, size)
            out[2, i] = r
            if enters < 0 or step == 0 or (size > 0 and p[face[0]] == 0 and face[0] == enters):
                break
            size = find_face(p, face) + 1
            face[size], face[size - 1] = face[size - 1], enters
        else:
            size = find_face(p, face)
            _, out[0, i], out[1, i] = _best_piece(s, E, p, r, face, size)
            out[2, i] = r


@kernel
def _fill_distances(D: np.ndarray, sigma: float, floor: float, E: np.ndarray) -> None:
    """``E = sigma D + floor (11' - I)``."""
    for j in range(len(E)):
        for k in range(len(E)):
            E[j, k] = sigma * D[j, k] + floor
        E[j, j] = 0.0


def worst_weights(scores: np.ndarray, D: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Maximise ``p·s + sqrt(sigma p'Dp / 2)`` over the simplex, for each row ``s`` of ``scores``.

    ``scores`` is ``(n, L)`` and ``sigma`` is ``(n,)``. ``D`` holds the squared distances between
    the pieces' slopes, as ``(1, L, L)`` for all rows or ``(n, L, L)``. Returns ``p``, ``(n, L)``.
    """
    n = len(scores)
    sigma = np.array(np.broadcast_to(sigma, n), dtype=float)
    P = np.zeros(scores.shape)
    for start in range(0, n, ROWS_PER_CALL):
        part = slice(start, start + ROWS_PER_CALL)
        S, distances = np.array(scores[part], dtype=float, order="C"), D[part] if len(D) > 1 else D
        distances, out = np.array(distances, dtype=float, order="C"), np.empty((3, len(S)))
        _start_at_the_top(S, P[part])
        maximise_rows(S, distances, sigma[part], 0.0, P[part], out)
        _rescale_tiny_weights(distances, sigma[part], out[2], P[part])
    return P


@kernel
def _start_at_the_top(S: np.ndarray, P: np.ndarray) -> None:
    """Put all weight on each row's highest piece, and measure the others from it."""
    for i in range(len(S)):
        top = np.argmax(S[i])
        P[i, top], highest = 1.0, S[i, top]
        for k in range(S.shape[1]):
            S[i, k] -= highest


@kernel
def _rescale_tiny_weights(D: np.ndarray, sigma: np.ndarray, r: np.ndarray, P: np.ndarray) -> None:
    """Tiny weights come from a difference that cancels, but ``r`` does not: rescale them to it."""
    n, L = P.shape
    for i in range(n):
        p, top = P[i], np.argmax(P[i])
        if not p[top] > NEARLY_ALL:
            continue
        distances, variance = D[i if len(D) > 1 else 0], 0.0
        for j in range(L):
            for k in range(L):
                variance += 0.5 * sigma[i] * p[j] * distances[j, k] * p[k]
        if variance > 0:
            p[top] = 0.0
            p *= r[i] ** 2 / variance
            p[top] = 1 - p.sum()
