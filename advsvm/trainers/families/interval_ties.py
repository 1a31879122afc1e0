"""The masses' part of the Hessian under intervals. Only rows on which classes tie have any.

The piece of class ``k`` on a row with label ``y`` has the gradient ``(e_k - e_y) ⊗ point``, where
the *point* is the row as it is moved for that class. The row's Hessian is the scatter of those
gradients about their mean, weighted by its face.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from advsvm.trainers import passes
from advsvm.trainers.families.interval_passes import IntervalQuery, room_of
from advsvm.trainers.jit import kernel
from advsvm.trainers.rows import Chunk, Sums

ENTRIES_AT_ONCE = 2**20
"""Of the vectors whose outer products are added up, unless the Hessian itself is far larger."""


class TiedRows(NamedTuple):
    """Row ``r`` has a label, a weight, and the pieces from ``starts[r]`` to ``starts[r + 1]``.

    Each piece has a class, its entry of the face, its point with the bias last, and what its move
    takes of a pooled budget.
    """

    labels: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    classes: np.ndarray
    faces: np.ndarray
    points: np.ndarray
    spent: np.ndarray


def hessian(chunk: Chunk, query: IntervalQuery) -> Sums:
    """The upper blocks, ``(k, d + 1, k, d + 1)``."""
    tied, (k, width), K = _tied_rows(chunk, query), query.V.shape, query.frame.n_classes
    H, done = np.zeros((k, width, k, width)), 0
    room = min(max(ENTRIES_AT_ONCE // (K * width), 2 * width, K), len(tied.classes))
    while done < len(tied.labels):
        vectors, touched = np.zeros((K, room, width)), np.zeros((K, room), np.bool_)
        done = _scatter_vectors(tied, done, vectors, touched)
        vectors, touched = vectors[-k:], touched[-k:]
        for a, b in combinations_with_replacement(range(k), 2):
            both = np.flatnonzero(touched[a] & touched[b])
            if len(both):
                left = vectors[a, both]
                H[a, :, b] += left.T @ (left if a == b else vectors[b, both])
    return {"hessian": H}


def product(chunk: Chunk, query: IntervalQuery, U: np.ndarray, rise: float) -> Sums:
    """The Hessian in the model and the price, times a change ``U`` and a ``rise`` of those."""
    change = np.zeros((query.frame.n_classes, U.shape[1]))
    change[-len(U) :] = U
    image = np.zeros_like(change)
    in_price = _product(_tied_rows(chunk, query), change, rise, image)
    return {"model": image[-len(U) :], "price": in_price}


def _tied_rows(chunk: Chunk, query: IntervalQuery) -> TiedRows:
    rows, design = passes.recall(chunk, query)
    if chunk.state["tied"] is None:
        faces, weights = query.loss.faces(rows)
        is_tied = np.count_nonzero(faces, axis=1) > 1
        places, classes = (part.copy() for part in np.nonzero(faces * is_tied[:, None]))
        starts = np.append(np.searchsorted(places, np.flatnonzero(is_tied)), len(places))
        X = design.X[places]
        points = np.full((len(places), X.shape[1] + 1), design.bias)
        points[:, :-1] = X if isinstance(X, np.ndarray) else X.toarray()
        spent = _move(*room_of(chunk), places, chunk.y, classes, query.shares, query.costs, points)
        own = chunk.y[is_tied], weights[is_tied], starts
        chunk.state["tied"] = TiedRows(*own, classes, faces[places, classes], points, spent)
    return chunk.state["tied"]


@kernel
def _move(
    up: np.ndarray,
    down: np.ndarray,
    places: np.ndarray,
    labels: np.ndarray,
    classes: np.ndarray,
    shares: np.ndarray,
    costs: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """Add its move to each of the ``points``, and return what the moves cost."""
    spent = np.zeros(len(places))
    for t in range(len(places)):
        i, k, total = places[t], classes[t], 0.0
        y, i_up, i_down = labels[i], min(i, len(up) - 1), min(i, len(down) - 1)
        if k != y:
            for j in range(len(costs)):
                rise, fall = up[i_up, j] * shares[y, k, j], down[i_down, j] * shares[k, y, j]
                points[t, j] += rise - fall
                total += costs[j] * (rise + fall)
        spent[t] = total
    return spent


@kernel
def _scatter_vectors(tied: TiedRows, first: int, out: np.ndarray, touched: np.ndarray) -> int:
    """Write vectors whose outer products add up to the scatter, for rows from ``first`` until
    ``out`` is full. Return the next row.

    As in Welford's running variance, each piece but the first gives one vector: its gradient less
    the mean of those before it.
    """
    count, width = 0, out.shape[2]
    for r in range(first, len(tied.labels)):
        start, end, y = tied.starts[r], tied.starts[r + 1], tied.labels[r]
        if count + end - start - 1 > out.shape[1]:
            return r
        before = tied.faces[start]
        for t in range(start + 1, end):
            scale = np.sqrt(tied.weights[r] * before * tied.faces[t] / (before + tied.faces[t]))
            for piece in range(start, t + 1):
                k, factor = tied.classes[piece], 1.0 if piece == t else -tied.faces[piece] / before
                if k != y:
                    touched[k, count] = touched[y, count] = True
                    for j in range(width):
                        out[k, count, j] += scale * factor * tied.points[piece, j]
                    for j in range(width):
                        out[y, count, j] -= scale * factor * tied.points[piece, j]
            before += tied.faces[t]
            count += 1
    return len(tied.labels)


@kernel
def _product(tied: TiedRows, U: np.ndarray, rise: float, out: np.ndarray) -> float:
    (K, width), in_price = U.shape, 0.0
    changes, points = np.empty(K), tied.points
    for r in range(len(tied.labels)):
        y, total, mean = tied.labels[r], 0.0, 0.0
        for t in range(tied.starts[r], tied.starts[r + 1]):
            k, change = tied.classes[t], -rise * tied.spent[t]
            if k != y:
                for j in range(width):
                    change += points[t, j] * (U[k, j] - U[y, j])
            changes[k] = change
            total += tied.faces[t]
            mean += tied.faces[t] * change
        for t in range(tied.starts[r], tied.starts[r + 1]):
            k = tied.classes[t]
            if k != y:
                mass = tied.weights[r] * tied.faces[t] * (changes[k] - mean / total)
                in_price -= mass * tied.spent[t]
                for j in range(width):
                    out[k, j] += mass * points[t, j]
                for j in range(width):
                    out[y, j] -= mass * points[t, j]
    return in_price
