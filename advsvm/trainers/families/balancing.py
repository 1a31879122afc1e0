"""Turn a good reply under `Limits` into one whose gradient cancels to rounding.

A support leaves the adversary no room to overspend, so the checker cannot cancel a gradient itself.
Two steps do it here.

1. Newton's method minimises the smoothed objective to the end.
2. What is left is the rounding of the rows' own solutions. A mixture of two feasible replies is
   feasible, so a little is mixed in of a reply whose gradient is far larger, and opposite.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.families.candidate import Reply
from advsvm.certify.families.pushes import feasible
from advsvm.trainers import passes
from advsvm.trainers.families.class_slopes import net_pushes
from advsvm.trainers.kronecker import Operator
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point
from advsvm.trainers.rows import Chunk, Sums
from advsvm.trainers.search import line_search
from advsvm.trainers.steps import exact_inverse

Pushes = Callable[[Chunk], np.ndarray]
"""Each mass times its move ``(n, K, d)``, in the chunk's reply to the last query."""

MAX_STEPS, MAX_MIXTURES = 40, 16
"""Most runs take a tenth as many. A mixture cancels at least four fifths of what is left."""

SOLVED, HOPELESS = 1e-10, 1e-6
"""Sizes of the gradient: where Newton's method stops, and one that is too large to mix away."""

BALANCING_COST = 5
"""Balancing a reply loses about this many times what the last step promised."""

DAMPING, LEAST_DAMPING = 1e-2, 1e-9
"""The first is relative to the gradient's size. The second keeps rounding from steering a step."""


class Mixing(NamedTuple):
    """What balancing must know of a family's replies."""

    pushes: Pushes
    size: float
    """Of the gradient of a reply to mix in. That is far above rounding, but the gradient must be
    nearly linear in the model so far."""
    noise: float = 0.0
    """The pushes on one weight are dropped if they come to this share of its column's size."""


def is_due(objective: Objective, point: Point, target: float) -> bool:
    """Balancing takes many steps, so it waits until it would end the run."""
    enough = point.upper - objective.tol * max(1, point.upper)
    return objective.forecast(point) >= max(target, enough)


def balanced_reply(
    objective: Objective,
    point: Point,
    mixing: Mixing,
    after_step: Callable[[Point], Point] = lambda point: point,
) -> Reply | None:
    """A reply near that at ``point``, or None if the gradient stays too large."""
    rows, space = objective.rows, objective.space
    point, inverse = _minimised(objective, point, after_step)
    if not space.size(point.gradient) < HOPELESS:
        return None
    pushed = np.broadcast_to(space.live, point.V[:, :-1].shape)
    if mixing.noise:
        terms = rows.reduce(_mix_in, point.query, mixing.pushes, 1.0, pushed)["terms"]
        pushed = pushed & (terms > mixing.noise * space.scale)[:, :-1]
    other, share, ridge = point, 1.0, 0.0
    for _ in range(MAX_MIXTURES + 1):
        sums = rows.reduce(_mix_in, other.query, mixing.pushes, share, pushed)
        ridge = (1 - share) * ridge + share * objective.ridge.gradient(other.V)
        error, terms = sums["gradient"] + ridge, sums["terms"]
        if (np.abs(error) <= CANCELLATION * terms).all() or (objective.ridge.alpha and share < 1):
            break
        if len(error) > 1:  # it adds up to zero but for rounding, which is the largest class's
            error[terms.argmax(axis=0), np.arange(error.shape[1])] -= error.sum(axis=0)
        share = min(space.size(error) / mixing.size, 0.5)
        if not share > 0:
            break
        other = objective.evaluate(point.V - inverse(point.gradient + error * (1 - share) / share))
    # The checker hands back the trainer's own chunks, which have a state.
    return Reply(cast(Callable, _mixed_masses), pushes=cast(Callable, _mixed_pushes))


def _minimised(
    objective: Objective, point: Point, after_step: Callable[[Point], Point]
) -> tuple[Point, Operator]:
    """Newton's method. Return its last point, and the last inverse of the Hessian."""
    space = objective.space
    for _ in range(MAX_STEPS):
        damping = DAMPING * space.size(point.gradient) + LEAST_DAMPING
        inverse = exact_inverse(objective, point, damping * space.scale**2)
        point, length = line_search(objective, point, -inverse(point.gradient))
        objective.learn(length)
        point = after_step(point)
        if length == 0 or not space.size(point.gradient) > SOLVED:
            break
    return point, inverse


def _mix_in(
    chunk: Chunk, query: passes.Query, pushes_of: Pushes, share: float, pushed: np.ndarray
) -> Sums:
    """Mix this share of the query's reply into the chunk's. Sum the gradient, and its terms.

    Only pushes between weights that are marked as ``pushed`` are kept.
    """
    rows, design = passes.recall(chunk, query)
    assert chunk.limits is not None
    masses, pushes = rows.P, pushes_of(chunk)
    pushed = np.broadcast_to(pushed, pushes.shape[1:])
    pushes *= pushed & pushed[rows.labels, None]
    pushes = feasible(chunk.limits, masses[:, :, None], pushes)
    if share < 1 and "mixture" in chunk.state:
        old_masses, old_pushes = chunk.state["mixture"]
        masses = old_masses + share * (masses - old_masses)
        pushes = old_pushes + share * (pushes - old_pushes)
    chunk.state["mixture"] = masses, pushes

    (n, K, d), k = pushes.shape, len(query.V)
    is_label = rows.labels[:, None] == np.arange(K)
    weights, flat = (is_label * rows.weights[:, None]).T, pushes.reshape(n, K * d)
    gradient = passes.linearised(query, replace(rows, P=masses), design)["gradient"]
    gradient[:, :-1] += net_pushes((weights @ flat).reshape(K, K, d))

    wrong = masses * rows.weights[:, None] * ~is_label
    wrong = (wrong + is_label * wrong.sum(axis=1, keepdims=True))[:, -k:]
    terms = np.column_stack([wrong.T @ abs(design.X), wrong.sum(axis=0)])
    sizes = (weights @ np.abs(flat)).reshape(K, K, d) * (1 - np.eye(K))[:, :, None]
    terms[:, :-1] += (sizes.sum(axis=0) + sizes.sum(axis=1))[-k:]
    return {"gradient": gradient, "terms": terms}


def _mixed_masses(chunk: Chunk) -> np.ndarray:
    """A chunk that has lost them offers any masses, which spoil this one bound."""
    return chunk.state["mixture"][0] if "mixture" in chunk.state else np.ones((1, 1))


def _mixed_pushes(chunk: Chunk) -> np.ndarray:
    if "mixture" in chunk.state:
        return chunk.state["mixture"][1]
    return np.zeros((len(chunk.y), 1, chunk.X.shape[1]))
