"""What runs on each chunk. Every pass is told all it needs to rebuild the chunk's state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np

from advsvm.trainers.design import Design, column_squares, shifted
from advsvm.trainers.interior import Covariance
from advsvm.trainers.jit import kernel
from advsvm.trainers.losses import Block, Hinge, Log, Loss
from advsvm.trainers.rows import Chunk, Sums

ENTRIES_PER_BLOCK = 2**21  # bounds the memory of the edges, and the time of a compiled call


@dataclass(frozen=True)
class Frame:
    """What stays the same throughout a fit."""

    n_classes: int
    bias: float
    shift: np.ndarray
    total_weight: float
    sigma: float
    design: Callable[[Any, float], Design]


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


@dataclass(frozen=True)
class Repair:
    """A change to the replies ``p``, in three steps.

    Masses below ``least`` go back to the label ``y``, and so does all but ``keep[y, k]`` of the
    mass on class ``k``. Then ``p_k`` is multiplied by ``1 + z_k - p·z``, for the scores ``z`` of
    the model ``tilt``.
    """

    keep: np.ndarray
    least: float = 0.0
    tilt: np.ndarray | None = None


def survey(chunk: Chunk, n_classes: int) -> Sums:
    """Forget any earlier fit, and sum what the choice of frame needs."""
    chunk.state.clear()
    X, weights = chunk.X, chunk.weights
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


def moments(chunk: Chunk, shift: np.ndarray) -> Sums:
    """The sums of the shifted columns and of their squares."""
    X = shifted(chunk.X, shift)
    return {"sum": chunk.weights @ X, "squares": column_squares(X, chunk.weights)}


def evaluate(chunk: Chunk, query: Query) -> Sums:
    """The loss and its gradient. A new stage anchors the replies where the last one left them."""
    state, frame = chunk.state, query.frame
    lost = "block" not in state
    if lost:
        P = state["replies"] if "replies" in state else np.eye(frame.n_classes)[chunk.y]
        sigma = np.full(len(P), frame.sigma) if chunk.sigma is None else chunk.sigma
        weights = chunk.weights / frame.total_weight
        state["block"] = Block(P, P, P, weights, sigma)
        state["design"] = frame.design(shifted(chunk.X, frame.shift), frame.bias)
    old, design = state["block"], state["design"]
    anchor = old.anchor if state.get("stage") == query.stage else old.P
    block = Block(np.empty_like(old.P), old.P.copy(), anchor, old.weights, old.sigma)
    state.update(block=block, stage=query.stage, serial=query.serial, torn=None)
    scores = np.ascontiguousarray(design.scores(query.V))
    _margins(scores, query.V[:, -1].copy(), chunk.y, query.loss.margin, block.S)
    values = sum((query.loss.reply(part) for _, part in _parts(block)), np.zeros(3))
    spread = sum(query.loss.spread(part) for _, part in _parts(block))
    sums = _linearise(chunk, query, block)
    return {"values": values, "lost": int(lost), "spread": spread, **sums}


def masses(query: Query, repair: Repair, chunk: Chunk) -> np.ndarray:
    """The replies to the query's model, repaired."""
    block, design = _recall(chunk, query)
    P, own = block.P * repair.keep[chunk.y], (np.arange(len(chunk.y)), chunk.y)
    P[own] = 0.0
    if repair.least:
        P[repair.least > P] = 0.0
    P[own] = np.maximum(1 - P @ np.ones(len(repair.keep)), 0.0)
    if repair.tilt is not None:
        z = np.zeros_like(P)
        z[:, -len(repair.tilt) :] = design.scores(repair.tilt) + repair.tilt[:, -1]
        P += P * (z - np.vecdot(P, z)[:, None])
    return P


def repaired_gradient(chunk: Chunk, query: Query, repair: Repair) -> Sums:
    """The gradient against the `masses`."""
    P = masses(query, repair, chunk)
    return {"gradient": _linearise(chunk, query, replace(chunk.state["block"], P=P))["gradient"]}


def repaired_sums(chunk: Chunk, query: Query, repair: Repair) -> Sums:
    """The same with their flows and their spread. With no tilt, no mass is negative."""
    block = replace(_recall(chunk, query)[0], P=masses(query, repair, chunk))
    spread = sum(query.loss.spread(part) for _, part in _parts(block))
    return {"spread": spread, **_linearise(chunk, query, block)}


def tilt_hessian(chunk: Chunk, query: Query, repair: Repair) -> Sums:
    """How that gradient changes with the tilt. This is the log-loss's `hessian` at the masses."""
    P = masses(query, repair, chunk)
    block, design = _recall(chunk, query)
    return _grams(replace(block, P=P), design, replace(query, loss=Log(exact=True)))


def hessian(chunk: Chunk, query: Query) -> Sums:
    """For each pair of classes, the Gram matrix of the rows weighted by their edges."""
    return _grams(*_recall(chunk, query), query)


def _grams(block: Block, design: Design, query: Query) -> Sums:
    K, width = query.frame.n_classes, query.V.shape[1]
    grams = np.zeros((K * (K - 1) // 2, width, width))
    for start, part in _parts(block):
        rows, pairs, weights = query.loss.edges(part)
        order = np.argsort(pairs.astype(np.min_scalar_type(len(grams))), kind="stable")
        rows, weights = rows[order] + start, weights[order]
        ends = np.bincount(pairs, minlength=len(grams)).cumsum().tolist()
        for gram, begin, end in zip(grams, [0, *ends], ends):
            if end > begin:
                design.add_gram(rows[begin:end], weights[begin:end], gram)
    return {"grams": grams}


def couplings(chunk: Chunk, query: Query) -> Sums:
    """What `hessian` leaves out under a second moment; see `Covariance.couplings`."""
    block, design = _recall(chunk, query)
    mixed, within = cast(Covariance, query.loss).couplings(block)
    mixed = mixed.reshape(len(block.P), query.frame.n_classes**3)
    return {"mixed": design.pull(mixed, mixed.sum(axis=0)), "within": within}


def links(chunk: Chunk, query: Query) -> Sums:
    """For each pair of classes, the total weight of its edges."""
    return {"links": _edge_totals(_recall(chunk, query)[0], query.loss)[1]}


def mean_hessian(chunk: Chunk, query: Query, full: bool) -> Sums:
    """The `links`, and the sum of `hessian`'s matrices, or unless ``full`` of their diagonals."""
    block, design = _recall(chunk, query)
    weights, links = _edge_totals(block, query.loss)
    if full:
        gram, rows = np.zeros(2 * query.V.shape[1:]), np.flatnonzero(weights)
        design.add_gram(rows, weights[rows], gram)
    else:
        gram = design.diagonal(weights)
    return {"links": links, "gram": gram, "sum": design.pull(weights[:, None], np.zeros(1))}


def product(chunk: Chunk, query: Query, U: np.ndarray) -> Sums:
    """The rows' Hessian times ``U``, under a first moment. Only torn rows take part."""
    block, design = _recall(chunk, query)
    if chunk.state["torn"] is None:
        faces, weights = cast(Hinge | Log, query.loss).faces(block)
        design, rows = design.torn(faces)
        chunk.state["torn"] = design, faces[rows], weights[rows]
    design, faces, weights = chunk.state["torn"]
    return {"product": design.face_product(U, faces, weights)}


@cache
def class_pairs(K: int) -> tuple[np.ndarray, ...]:
    """The classes ``j < k`` at the two ends of each kind of edge."""
    return np.triu_indices(K, 1)


def _edge_totals(block: Block, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
    n, K = block.P.shape
    by_row, by_pair = np.zeros(n), np.zeros(K * (K - 1) // 2)
    for start, part in _parts(block):
        rows, pairs, weights = loss.edges(part)
        by_row[start : start + len(part.P)] = np.bincount(rows, weights, len(part.P))
        by_pair += np.bincount(pairs, weights, len(by_pair))
    return by_row, by_pair


def _recall(chunk: Chunk, query: Query) -> tuple[Block, Design]:
    if chunk.state.get("serial") != query.serial:
        evaluate(chunk, query)
    return chunk.state["block"], chunk.state["design"]


def _parts(block: Block) -> Iterator[tuple[int, Block]]:
    n, K = block.P.shape
    size = max(1, ENTRIES_PER_BLOCK // K**2)
    for start in range(0, n, size):
        yield start, block if n <= size else block[start : start + size]


def _linearise(chunk: Chunk, query: Query, block: Block) -> Sums:
    """The gradient against the replies ``block.P``, and their flows from label to class."""
    K, k = query.frame.n_classes, len(query.V)
    R, flows = np.empty((len(block.P), k)), np.zeros((K, K))
    _residuals(block.P, chunk.y, block.weights, R, flows)
    totals = (flows.sum(axis=0) - flows.sum(axis=1))[K - k :]
    return {"gradient": chunk.state["design"].pull(R, totals), "flows": flows}


@kernel
def _margins(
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
