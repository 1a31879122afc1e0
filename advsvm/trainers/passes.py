"""What runs on each chunk. Every pass is told all it needs to rebuild the chunk's state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Units
from advsvm.trainers.design import Design, column_squares, in_units, shifted
from advsvm.trainers.jit import kernel
from advsvm.trainers.losses import Loss, RowState
from advsvm.trainers.rows import Chunk, Sums

ENTRIES_AT_ONCE = 2**21
"""Bounds the memory of the edges, and the time of a compiled call."""


@dataclass(frozen=True)
class Frame:
    """What stays the same throughout a fit."""

    n_classes: int
    bias: float
    units: Units | None
    shift: np.ndarray
    total_weight: float
    sigma: float
    design: Callable[[Matrix, float], Design]


@dataclass(frozen=True)
class Query:
    """A model ``V``, numbered ``serial``, and the loss as smoothed in this ``stage``.

    With two classes ``V`` has one row, the second class's, and the first class scores zero.
    """

    frame: Frame
    V: np.ndarray
    loss: Loss
    stage: int
    serial: int

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        """Work out the adversary's reply, given the pieces. Sum its values and their gradient."""
        values = sum((self.loss.reply(part) for _, part in parts(rows)), np.zeros(3))
        return {"values": values, **linearised(self, rows, design)}


def survey(chunk: Chunk, n_classes: int, units: Units | None) -> Sums:
    """Forget any earlier fit, and sum what the choice of frame needs."""
    chunk.state.clear()
    X, weights = _features(chunk, units), chunk.weights
    sigma = np.zeros(len(weights)) if chunk.sigma is None else chunk.sigma
    return {
        "rows": len(weights),
        "entries": X.size,
        "classes": np.bincount(chunk.y, weights, n_classes),
        "sum": weights @ X,
        "squares": column_squares(X, weights),
        "sigma": weights @ sigma,
        "max_sigma": sigma.max(initial=-1.0) if chunk.sigma is not None else -1.0,
    }


def moments(chunk: Chunk, units: Units | None, shift: np.ndarray) -> Sums:
    """The sums of the shifted columns and of their squares."""
    X = shifted(_features(chunk, units), shift)
    return {"sum": chunk.weights @ X, "squares": column_squares(X, chunk.weights)}


def _features(chunk: Chunk, units: Units | None) -> Matrix:
    if "features" not in chunk.state:
        chunk.state["features"] = in_units(chunk.X, units)
    return chunk.state["features"]


def evaluate(chunk: Chunk, query: Query) -> Sums:
    """The loss and its gradient. A new stage anchors the masses where the last one left them."""
    state, frame = chunk.state, query.frame
    lost = "rows" not in state
    if lost:
        P = state["masses"] if "masses" in state else np.eye(frame.n_classes)[chunk.y]
        sigma = np.full(len(P), frame.sigma) if chunk.sigma is None else chunk.sigma
        state["rows"] = RowState(P, P, P, chunk.y, chunk.weights / frame.total_weight, sigma)
        X = shifted(_features(chunk, frame.units), frame.shift)
        state["design"] = frame.design(X, frame.bias)
        del state["features"]
    old, design = state["rows"], state["design"]
    anchor = old.anchor if state.get("stage") == query.stage else old.P
    if state.get("model") is not query.V:  # a search for a price asks about one model many times
        state.update(model=query.V, scores=design.scores(query.V))
    S = pieces(state["scores"], query, chunk.y)
    rows = RowState(S, old.P.copy(), anchor, chunk.y, old.weights, old.sigma)
    sums = query.reply(chunk, rows, design)
    state.update(rows=rows, stage=query.stage, serial=query.serial, tied=None)
    return {"lost": int(lost), **sums}


def pieces(scores: np.ndarray, query: Query, labels: np.ndarray) -> np.ndarray:
    """``(n, K)``: each class's score less the label's, with the intercepts and the margin."""
    S, intercepts = np.empty((len(labels), query.frame.n_classes)), query.V[:, -1].copy()
    _pieces(np.ascontiguousarray(scores), intercepts, labels, query.loss.margin, S)
    return S


def recall(chunk: Chunk, query: Query) -> tuple[RowState, Design]:
    """The chunk's state at this query, worked out again if it has moved on or was lost."""
    if chunk.state.get("serial") != query.serial:
        evaluate(chunk, query)
    return chunk.state["rows"], chunk.state["design"]


def linearised(query: Query, rows: RowState, design: Design) -> Sums:
    """For the masses ``rows.P``: the gradient of the unmoved rows, the flows of mass from each
    label to each class, and the loss's `links`."""
    K, k = query.frame.n_classes, len(query.V)
    R, flows = np.empty((len(rows.P), k)), np.zeros((K, K))
    _residuals(rows.P, rows.labels, rows.weights, R, flows)
    totals = (flows.sum(axis=0) - flows.sum(axis=1))[K - k :]
    links = sum(query.loss.links(part) for _, part in parts(rows))
    return {"gradient": design.gradient(R, totals), "flows": flows, "links": links}


def hessian(chunk: Chunk, query: Query) -> Sums:
    """For each pair of classes, the Gram matrix of the rows weighted by their edges."""
    return {"grams": grams(*recall(chunk, query), query.loss, query.V.shape[1])}


def grams(rows: RowState, design: Design, loss: Loss, width: int) -> np.ndarray:
    K = rows.P.shape[1]
    totals = np.zeros((K * (K - 1) // 2, width, width))
    for start, part in parts(rows):
        places, pairs, weights = loss.edges(part)
        order = np.argsort(pairs.astype(np.min_scalar_type(len(totals))), kind="stable")
        places, weights = places[order] + start, weights[order]
        ends = np.bincount(pairs, minlength=len(totals)).cumsum().tolist()
        for gram, begin, end in zip(totals, [0, *ends], ends):
            if end > begin:
                design.add_gram(places[begin:end], weights[begin:end], gram)
    return totals


def edge_totals(chunk: Chunk, query: Query) -> Sums:
    """For each pair of classes, the total weight of its edges."""
    return {"edges": _edge_totals(recall(chunk, query)[0], query.loss)[1]}


def mean_hessian(chunk: Chunk, query: Query, full: bool) -> Sums:
    """The `edge_totals`, and the sum of the `grams`, or unless ``full`` of their diagonals."""
    rows, design = recall(chunk, query)
    weights, edges = _edge_totals(rows, query.loss)
    if full:
        gram, places = np.zeros(2 * query.V.shape[1:]), np.flatnonzero(weights)
        design.add_gram(places, weights[places], gram)
    else:
        gram = design.diagonal(weights)
    return {"edges": edges, "gram": gram, "sum": design.gradient(weights[:, None], np.zeros(1))}


def product(chunk: Chunk, query: Query, U: np.ndarray) -> Sums:
    """The Hessian of the unmoved rows times ``U``, for a loss that has `faces`."""
    design, _, faces, weights = tied_rows(chunk, query)
    return {"product": design.face_product(U, faces, weights)}


def tied_rows(
    chunk: Chunk, query: Query
) -> tuple[Design, np.ndarray | slice, np.ndarray, np.ndarray]:
    """Only rows on which classes tie have curvature: their design, places, faces and weights."""
    rows, design = recall(chunk, query)
    if chunk.state["tied"] is None:
        faces, weights = query.loss.faces(rows)
        design, places = design.tied(faces)
        chunk.state["tied"] = design, places, faces[places], weights[places]
    return chunk.state["tied"]


@cache
def class_pairs(K: int) -> tuple[np.ndarray, ...]:
    """The classes ``j < k`` at the two ends of each kind of edge."""
    return np.triu_indices(K, 1)


def parts(rows: RowState) -> Iterator[tuple[int, RowState]]:
    """The rows in parts of a bounded size, each with the place of its first row."""
    n, K = rows.P.shape
    size = max(1, ENTRIES_AT_ONCE // K**2)
    for start in range(0, n, size):
        yield start, rows if n <= size else rows[start : start + size]


def _edge_totals(rows: RowState, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
    n, K = rows.P.shape
    by_row, by_pair = np.zeros(n), np.zeros(K * (K - 1) // 2)
    for start, part in parts(rows):
        places, pairs, weights = loss.edges(part)
        by_row[start : start + len(part.P)] = np.bincount(places, weights, len(part.P))
        by_pair += np.bincount(pairs, weights, len(by_pair))
    return by_row, by_pair


@kernel
def _pieces(
    scores: np.ndarray, intercept: np.ndarray, y: np.ndarray, margin: float, S: np.ndarray
) -> None:
    n, K = S.shape
    for i in range(n):
        if K == 2:
            score = scores[i, 0] + intercept[0]
            S[i, 0], S[i, 1] = margin - score, margin + score
        else:
            offset = margin - scores[i, y[i]] - intercept[y[i]]
            for k in range(K):
                S[i, k] = scores[i, k] + intercept[k] + offset
        S[i, y[i]] = 0.0


@kernel
def _residuals(
    P: np.ndarray, y: np.ndarray, weights: np.ndarray, R: np.ndarray, flows: np.ndarray
) -> None:
    n, K = P.shape
    for i in range(n):
        label, wrong = y[i], 0.0
        if K == 2:
            wrong = weights[i] * P[i, 1 - label]
            flows[label, 1 - label] += wrong
            R[i, 0] = (1 - 2 * label) * wrong
            continue
        for k in range(K):
            mass = weights[i] * P[i, k] if k != label else 0.0
            R[i, k] = mass
            flows[label, k] += mass
            wrong += mass
        R[i, label] = -wrong
