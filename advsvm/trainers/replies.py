"""Repair the adversary's last reply until the checker can prove a good lower bound from it.

Against a fixed reply, the loss of any model is at least ``worth + <gradient, model>``. The checker
charges for whatever gradient is left, so the repair makes it small. The intercepts' part vanishes
when the flows between classes cancel. The weights' part is left to the adversary's moves, where it
has any. Nothing here is a proof.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.trainers import passes
from advsvm.trainers.newton import factor, rows_hessian
from advsvm.trainers.objective import Objective, Point
from advsvm.trainers.passes import Repair
from advsvm.trainers.steps import MAX_FACTORED

NEGLIGIBLE = 1e-9
"""A gradient this small, on features of size one, is within the reach of `_tilted`."""

REFINEMENTS = 3
"""Each solve of the balancing equations gains several digits, and at most seven are missing."""


def forecast(objective: Objective, point: Point, tol: float) -> float:
    """A guess at what the checker would prove from this point's reply. It takes no pass."""
    imbalance = point.gradient[:, -1:]
    gradient = (point.gradient - imbalance * objective.space.mean)[:, :-1]
    worth = point.worth - 0.5 * np.abs(imbalance).sum()
    share, rest = objective.budget(point, gradient)
    if _negligible(objective, gradient, tol):
        return float(worth)
    return float(worth / max(share, 1.0)) if _negligible(objective, rest, tol) else 0.0


def repaired_forecast(objective: Objective, point: Point, repair: Repair, tol: float) -> float:
    """A closer guess, which counts what the repair does to the gradient. It takes one pass."""
    sums = objective.rows.reduce(passes.repaired_sums, point.query, repair)
    worth = point.worth if objective.log else sums["flows"].sum()
    repaired = replace(point, sums=sums, gradient=objective.gradient(point, sums), worth=worth)
    return forecast(objective, repaired, tol)


def repairs(objective: Objective, point: Point, tol: float) -> Iterator[Repair]:
    """Repairs of the reply at ``point`` that are worth a check, the cheapest first."""
    flows = point.sums["flows"]
    keep = np.ones_like(flows)
    if objective.frame.bias:
        np.divide(circulation(flows), flows, out=keep, where=flows > 0)
    yield Repair(keep)

    k, width = point.V.shape
    if not objective.space.has_axes or k * width > MAX_FACTORED:
        return
    if objective.frozen is not None and objective.frozen.size:
        yield _tilted(objective, point, keep, objective.frozen, tol)
    elif _negligible(objective, point.gradient[:, :-1], tol):
        yield _tilted(objective, point, keep, np.eye(width - 1), tol)


def _negligible(objective: Objective, gradient: np.ndarray, tol: float) -> bool:
    padded = np.zeros((len(gradient), gradient.shape[1] + 1))
    padded[:, :-1] = gradient
    return objective.space.size(padded) <= min(NEGLIGIBLE, tol)


def _tilted(
    objective: Objective, point: Point, keep: np.ndarray, directions: np.ndarray, tol: float
) -> Repair:
    """Balance the reply to rounding along these columns, where moves are too weak to do it.

    The gradient is linear in `Repair.tilt`, so that is the solution of a linear system.
    """
    rows, query, (k, width) = objective.rows, point.query, point.V.shape
    basis = np.zeros((width, directions.shape[1] + 1))
    basis[:-1, :-1], basis[-1, -1] = directions, objective.frame.bias

    # The moves go on cancelling what they did, less a part that is worth only a share of tol.
    moves = point.gradient - point.sums["gradient"]
    worth, spare = objective.space.dot(moves, point.V), SPARE_BUDGET_SHARE * tol
    moves = moves * (1 - spare / max(worth, spare))

    # Tiny masses cannot cancel each other to rounding, and are worth too little to keep.
    repair = Repair(keep, least=spare / (20 * objective.frame.n_classes), tilt=0 * point.V)
    H = rows_hessian(rows.reduce(passes.tilt_hessian, query, repair)["grams"], k)
    H = np.einsum("jakb,ac,bd->jckd", H, basis, basis, optimize=True)
    H = H.reshape(k * basis.shape[1], -1)
    H[np.diag_indices(len(H))] += H.diagonal() == 0
    triangle, tilt = factor(H), np.zeros_like(point.V)
    for _ in range(REFINEMENTS):
        error = rows.reduce(passes.repaired_gradient, query, repair)["gradient"] + moves
        step = lapack.dpotrs(triangle, (error @ basis).ravel(), lower=True)[0]
        tilt = tilt - step.reshape(k, -1) @ basis.T
        repair = replace(repair, tilt=tilt)
    return repair


def circulation(flows: np.ndarray) -> np.ndarray:
    """Reduce flows between classes, along short paths, until each class gets what it gives."""
    flows = np.maximum(flows, 0.0)
    surplus = flows.sum(axis=1) - flows.sum(axis=0)
    rounding = 1e-16 * flows.sum()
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
