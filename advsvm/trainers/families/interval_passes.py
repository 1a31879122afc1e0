"""What a chunk does under intervals, given the tables of ``interval_gains.py``.

The *capacity* ``[y, k, j]`` is the gradient of the mean loss in that entry of a table. It adds up
the room to rise of the mass that goes from label ``y`` to class ``k``, and the room to fall of the
mass that goes the other way.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from advsvm.certify.families.candidate import RowDuals
from advsvm.trainers import passes, repairs
from advsvm.trainers.design import Design
from advsvm.trainers.jit import kernel
from advsvm.trainers.losses import Log, RowState
from advsvm.trainers.rows import Chunk, Sums

CANCELLED = 1e-13
"""A move that is this share of its rise and its fall is their rounding, and counts as none."""


class Room(NamedTuple):
    """How far each entry may rise, and fall. Each is ``(n, d)``, or has one line for all rows."""

    up: np.ndarray
    down: np.ndarray


@dataclass(frozen=True)
class IntervalQuery(passes.Query):
    """With the ``true`` gains, the smoothed ones, their ``shares``, and each column's ``costs``."""

    true: np.ndarray
    gains: np.ndarray
    shares: np.ndarray
    costs: np.ndarray

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        worst = _add_gains(*room_of(chunk), chunk.y, self.gains, self.true, rows.S)
        sums = super().reply(chunk, rows, design)
        worst_loss = np.logaddexp if isinstance(self.loss, Log) else np.maximum
        sums["values"][1] = rows.weights @ reduce(worst_loss, worst.T)
        return {**sums, "capacities": _capacities(chunk, rows)}


class Moves(NamedTuple):
    """The masses against a ``query``, after a ``repair``, with these ``shares``.

    Each move is then lengthened upwards by a share ``trim`` of its own size.
    """

    query: IntervalQuery
    repair: repairs.Repair
    shares: np.ndarray
    trim: np.ndarray


def room_of(chunk: Chunk) -> Room:
    if "room" not in chunk.state:
        assert chunk.limits is not None
        up = np.require(chunk.limits.high, float, ["C", "W"])
        chunk.state["room"] = Room(up, np.negative(chunk.limits.low, order="C"))
    return chunk.state["room"]


def displaced(chunk: Chunk) -> Sums:
    """Whether some interval leaves out its row."""
    up, down = room_of(chunk)
    return {"displaced": int(up.min(initial=0.0) < 0 or down.min(initial=0.0) < 0)}


def widths(chunk: Chunk) -> Sums:
    """The weighted sum of each column's widths."""
    each = np.add(*room_of(chunk))
    return {"widths": chunk.weights.sum() * each[0] if len(each) == 1 else chunk.weights @ each}


def repaired_sums(chunk: Chunk, query: IntervalQuery, repair: repairs.Repair) -> Sums:
    """The gradient of the unmoved rows, and the capacities, for the repaired masses."""
    rows = repairs.repaired(chunk, query, repair)[0]
    sums = passes.linearised(query, rows, chunk.state["design"])
    return {**sums, "capacities": _capacities(chunk, rows)}


def pushes(moves: Moves, chunk: Chunk) -> np.ndarray:
    """Each mass times its move, ``(n, K, d)``."""
    masses = repairs.masses(moves.query, moves.repair, chunk)
    return _pushes(*room_of(chunk), chunk.y, masses, moves.shares, moves.trim)


def push_sums(chunk: Chunk, moves: Moves) -> Sums:
    """By label, class and column: the weighted sums of the `pushes`, and of their sizes."""
    each = pushes(moves, chunk)
    n, K, d = each.shape
    by_label = (chunk.y == np.arange(K)[:, None]) * chunk.state["rows"].weights
    flat = each.reshape(n, K * d)
    totals = (by_label @ flat).reshape(K, K, d)
    return {"pushes": totals, "sizes": (by_label @ np.abs(flat, out=flat)).reshape(K, K, d)}


def duals(slopes: np.ndarray, price: float, chunk: Chunk) -> RowDuals:
    """The best moves for these slopes, with the ``price`` of a unit of the pooled cost."""
    (n, d), K = chunk.X.shape, len(slopes)
    shares = 1.0 * (slopes > 0)
    moves = _pushes(*room_of(chunk), chunk.y, np.ones((n, K)), shares, np.zeros_like(shares))
    return RowDuals(moves, np.broadcast_to(0.0, (n, d)), (np.full((n, 1), price),), None)


def _capacities(chunk: Chunk, rows: RowState) -> np.ndarray:
    K, d = rows.P.shape[1], chunk.X.shape[1]
    capacities = np.zeros((K, K, d))
    _add_capacities(*room_of(chunk), chunk.y, rows.weights, rows.P, capacities)
    return capacities


@kernel
def _add_gains(
    up: np.ndarray,
    down: np.ndarray,
    labels: np.ndarray,
    gains: np.ndarray,
    true: np.ndarray,
    S: np.ndarray,
) -> np.ndarray:
    """Raise the pieces ``S`` by the ``gains``. Return them as raised by the ``true`` ones."""
    worst = np.zeros_like(S)
    for i in range(len(S)):
        y, i_up, i_down = labels[i], min(i, len(up) - 1), min(i, len(down) - 1)
        for k in range(S.shape[1]):
            if k != y:
                smoothed, most = S[i, k], S[i, k]
                for j in range(up.shape[1]):
                    smoothed += up[i_up, j] * gains[y, k, j] + down[i_down, j] * gains[k, y, j]
                    most += up[i_up, j] * true[y, k, j] + down[i_down, j] * true[k, y, j]
                S[i, k], worst[i, k] = smoothed, most
    return worst


@kernel
def _add_capacities(
    up: np.ndarray,
    down: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    P: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(P)):
        y, i_up, i_down = labels[i], min(i, len(up) - 1), min(i, len(down) - 1)
        for k in range(P.shape[1]):
            if k != y and P[i, k] > 0:
                mass = weights[i] * P[i, k]
                for j in range(up.shape[1]):
                    out[y, k, j] += mass * up[i_up, j]
                for j in range(up.shape[1]):
                    out[k, y, j] += mass * down[i_down, j]


@kernel
def _pushes(
    up: np.ndarray,
    down: np.ndarray,
    labels: np.ndarray,
    P: np.ndarray,
    shares: np.ndarray,
    trim: np.ndarray,
) -> np.ndarray:
    out = np.zeros((len(P), P.shape[1], up.shape[1]))
    for i in range(len(P)):
        y, i_up, i_down = labels[i], min(i, len(up) - 1), min(i, len(down) - 1)
        for k in range(P.shape[1]):
            if k != y and P[i, k] > 0:
                for j in range(up.shape[1]):
                    rise, fall = up[i_up, j] * shares[y, k, j], down[i_down, j] * shares[k, y, j]
                    move = rise - fall if abs(rise - fall) > CANCELLED * (rise + fall) else 0.0
                    out[i, k, j] = P[i, k] * (move + abs(move) * trim[y, k, j])
    return out
