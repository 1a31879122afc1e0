"""Repair the adversary's masses until the checker can prove a good lower bound from them.

Against a fixed reply, the loss of any model is at least ``dual + <gradient, model>``. The checker
charges for whatever gradient is left, so a repair makes it small. The intercepts' part vanishes
when the flows between classes cancel. The weights' part is left to the adversary's moves, and where
it has none the masses are tilted. Nothing here is a proof.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.spec.arrays import Matrix
from advsvm.trainers import passes
from advsvm.trainers.cholesky import Cholesky, rows_hessian
from advsvm.trainers.design import Design
from advsvm.trainers.losses import Log, RowState
from advsvm.trainers.rows import Chunk, Rows, Sums

REFINEMENTS = 3
"""Each solve of the balancing equations gains several digits, and at most seven are missing."""

MAX_TILTS = 6
"""A tilt that empties some masses is followed by another, among those that are left."""

EMPTIED = 0.1
"""A mass that a tilt would cut to this share is set to zero. No more can be balanced, since a
column that the adversary cannot move separates the row's label from that class."""

FLOW_ROUNDING = 1e-16


@dataclass(frozen=True)
class Repair:
    """A change to the masses ``p``, in three steps.

    Masses below ``least`` go back to the label ``y``, and so does all but ``keep[y, k]`` of the
    mass on class ``k``. Then for each of the ``tilts`` in turn, ``p_k`` is multiplied by
    ``1 + z_k - p·z``, where ``z`` holds the row's scores under that model.
    """

    keep: np.ndarray
    least: float = 0.0
    tilts: tuple[np.ndarray, ...] = ()


def balanced(flows: np.ndarray, frame: passes.Frame) -> Repair:
    """The repair after which each class gets as much mass as it gives, if there are intercepts."""
    keep = np.ones_like(flows)
    if frame.bias:
        np.divide(circulation(flows), flows, out=keep, where=flows > 0)
    return Repair(keep)


def least_mass(tol: float, n_classes: int) -> float:
    """Masses this tiny cannot cancel each other to rounding, and earn too little to keep."""
    return SPARE_BUDGET_SHARE * tol / (20 * n_classes)


def tilted(
    rows: Rows,
    query: passes.Query,
    repair: Repair,
    directions: np.ndarray,
    others: np.ndarray,
    tol: float,
) -> Repair:
    """Make the masses' gradient cancel ``others`` to rounding, along some directions and in the
    intercepts. The ``directions`` are the places of some columns, or the columns of a matrix."""

    def gradient(repair: Repair) -> tuple[np.ndarray, int]:
        sums = rows.reduce(_repaired_gradient, query, repair)
        return sums["gradient"] + others, sums["emptied"]

    repair = replace(repair, least=least_mass(tol, query.frame.n_classes))
    for _ in range(MAX_TILTS):
        cancel = _tilt_solver(rows, query, repair, directions)
        earlier, tilt = repair.tilts, np.zeros_like(query.V)
        error, before = gradient(repair)
        for step in range(REFINEMENTS):
            tilt = tilt + cancel(error)
            repair = replace(repair, tilts=(*earlier, tilt))
            if step == REFINEMENTS - 1:
                return repair
            error, emptied = gradient(repair)
            if emptied > before:
                break
    return repair


def empties(rows: Rows, query: passes.Query, directions: np.ndarray) -> bool:
    """Whether the tilt that balances the masses along these directions would empty some."""
    repair = Repair(np.ones((query.frame.n_classes,) * 2))
    gradient = rows.reduce(_repaired_gradient, query, repair)["gradient"]
    repair = replace(repair, tilts=(_tilt_solver(rows, query, repair, directions)(gradient),))
    return rows.reduce(_repaired_gradient, query, repair)["emptied"] > 0


def _tilt_solver(
    rows: Rows,
    query: passes.Query,
    repair: Repair,
    directions: np.ndarray,
) -> Callable[[np.ndarray], np.ndarray]:
    """From a gradient to the tilt that cancels it, in which it is linear."""
    k = len(query.V)
    H = rows_hessian(rows.reduce(_tilt_grams, query, repair, directions)["grams"], k)
    H = H.reshape(k * H.shape[1], -1)
    H[np.diag_indices(len(H))] += H.diagonal() == 0
    factor = Cholesky(H)

    def cancel(gradient: np.ndarray) -> np.ndarray:
        step = factor.solve(
            np.column_stack([_along(gradient[:, :-1], directions), gradient[:, -1]])
        )
        tilt = np.zeros_like(gradient)
        if directions.ndim == 1:
            tilt[:, directions] = step[:, :-1]
        else:
            tilt[:, :-1] = step[:, :-1] @ directions.T
        tilt[:, -1] = step[:, -1] * query.frame.bias
        return -tilt

    return cancel


def masses(query: passes.Query, repair: Repair, chunk: Chunk) -> np.ndarray:
    """The masses against the query's model, repaired."""
    return repaired(chunk, query, repair)[0].P


def repaired(chunk: Chunk, query: passes.Query, repair: Repair) -> tuple[RowState, int]:
    """The rows with those masses, and how many masses the tilts emptied."""
    rows, design = passes.recall(chunk, query)
    P, own, emptied = rows.P * repair.keep[chunk.y], (np.arange(len(chunk.y)), chunk.y), 0
    P[own] = 0.0
    if repair.least:
        P[repair.least > P] = 0.0
    P[own] = np.maximum(1 - P @ np.ones(len(repair.keep)), 0.0)
    for tilt in repair.tilts:
        z = np.zeros_like(P)
        z[:, -len(tilt) :] = design.scores(tilt) + tilt[:, -1]
        change = z - np.vecdot(P, z)[:, None]
        P += P * change
        gone = (change < EMPTIED - 1) & (P != 0)
        if gone.any():
            emptied += int(np.count_nonzero(gone))
            P[gone] = 0.0
            P /= P.sum(axis=1, keepdims=True)
    return replace(rows, P=P), emptied


def repaired_sums(chunk: Chunk, query: passes.Query, repair: Repair) -> Sums:
    """What `passes.linearised` gives for those masses."""
    return passes.linearised(query, repaired(chunk, query, repair)[0], chunk.state["design"])


def _repaired_gradient(chunk: Chunk, query: passes.Query, repair: Repair) -> Sums:
    rows, emptied = repaired(chunk, query, repair)
    plain = replace(query, loss=Log(exact=True))  # which has no links to work out
    return {
        "gradient": passes.linearised(plain, rows, chunk.state["design"])["gradient"],
        "emptied": emptied,
    }


def _tilt_grams(chunk: Chunk, query: passes.Query, repair: Repair, directions: np.ndarray) -> Sums:
    """The gradient changes with a tilt as it would under the log-loss, at the same masses."""
    rows = repaired(chunk, query, repair)[0]
    X = _along(chunk.state["design"].X, directions)
    design = Design(np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X, query.frame.bias)
    return {"grams": passes.grams(rows, design, Log(exact=True), X.shape[1] + 1)}


def _along(X: Matrix, directions: np.ndarray) -> Matrix:
    return X[:, directions] if directions.ndim == 1 else X @ directions


def circulation(flows: np.ndarray) -> np.ndarray:
    """Reduce flows between classes, along short paths, until each class gets what it gives."""
    flows = np.maximum(flows, 0.0)
    surplus = flows.sum(axis=1) - flows.sum(axis=0)
    rounding = FLOW_ROUNDING * flows.sum()
    while surplus.max() > rounding:
        source = int(surplus.argmax())
        path = _path_to_deficit(flows, source, surplus)
        if not path:  # only rounding leaves a surplus with nowhere to go
            surplus[source] = 0.0
            continue
        edges = path[:-1], path[1:]
        amount = min(surplus[source], -surplus[path[-1]], flows[edges].min())
        flows[edges] -= amount
        surplus[source] -= amount
        surplus[path[-1]] += amount
    return flows


def _path_to_deficit(flows: np.ndarray, source: int, surplus: np.ndarray) -> list[int]:
    paths, seen = [[source]], {source}
    for path in paths:
        row = flows[path[-1]]
        for node in np.argsort(-row)[: np.count_nonzero(row)].tolist():
            if surplus[node] < 0:
                return [*path, node]
            if node not in seen:
                seen.add(node)
                paths.append([*path, node])
    return []
