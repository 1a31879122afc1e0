"""Turn a good reply under `Limits` into one whose gradient cancels to rounding.

A support leaves the adversary no room to overspend, so the checker cannot cancel a gradient itself.
Two steps do it here.

1. One more stage, anchored at the reply but smoothed more, is solved to the end. Its reply is no
   worse, and its gradient is a smoother function of the model.
2. What is left is the rounding of the rows' own solutions. A mixture of two feasible replies is
   feasible, so a little is mixed in of a reply whose gradient is far larger, and opposite.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.families.candidate import Reply
from advsvm.certify.families.pushes import feasible
from advsvm.trainers import passes, repairs
from advsvm.trainers.design import Design
from advsvm.trainers.families.row_dual import Stage
from advsvm.trainers.families.row_objective import RowObjective, RowPoint
from advsvm.trainers.families.row_queries import Progress, RowQuery, net_pushes, solver_of
from advsvm.trainers.kronecker import Operator
from advsvm.trainers.losses import RowState
from advsvm.trainers.objective import Setting
from advsvm.trainers.rows import Chunk, Sums
from advsvm.trainers.search import line_search
from advsvm.trainers.steps import exact_inverse

ACCURACY = 1e-20
"""The rows are solved until rounding stops them."""

MAX_STEPS, MAX_MIXTURES = 40, 16
"""Most runs take a tenth as many. A mixture cancels at least four fifths of what is left."""

LEAST_TEMPERATURE, LEAST_EPS, SHARPENING = 0.03, 3e-4, 0.1
"""The smoothing of the extra stage, and how fast its Hessian loses its blur."""

NOISE = 1e-11
"""The pushes on one weight are dropped if they come to this share of its column's size. They are on
their way to zero, and nothing else is there to cancel them."""

SOLVED, MIXED_IN, HOPELESS = 1e-10, 1e-8, 1e-6
"""Sizes of the gradient: where Newton's method stops, that of a reply to mix in, and one that is
too large to cancel so. The second is far above rounding, and far below the nearest kink."""

DAMPING, LEAST_DAMPING = 1e-2, 1e-9
"""The first is relative to the gradient's size. The second keeps rounding from steering a step."""

FADED, SMALL_MASS = 0.01, 1e-4
"""A small mass that has fallen to this share of itself is on its way to zero, and is put there."""


@dataclass(frozen=True)
class BalancingQuery(RowQuery):
    """A stage beside the run's own, anchored at its reply to the query ``origin``.

    A later ``stage`` keeps that anchor, but empties masses that have faded, or are below ``least``.
    """

    origin: RowQuery
    least: float

    key: ClassVar[str] = "balancing"

    def progress(self, chunk: Chunk, rows: RowState) -> Progress:
        if chunk.state.get("origin") is None or chunk.state["origin"][0] != self.origin.serial:
            first = self.origin.progress(chunk, rows).strategy
            chunk.state["origin"] = self.origin.serial, first.masses
            chunk.state[self.key] = Progress(-1, self.as_anchor(first), first)
        last = chunk.state[self.key]
        if last.stage == self.stage:
            return last
        masses = np.where(self._faded(chunk), 0.0, last.anchor.masses)
        return Progress(self.stage, last.anchor._replace(masses=masses), last.strategy)

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        sums = super().reply(chunk, rows, design)
        return {**sums, "faded": np.count_nonzero(self._faded(chunk) & (rows.P > 0))}

    def _faded(self, chunk: Chunk) -> np.ndarray:
        now, first = chunk.state[self.key].strategy.masses, chunk.state["origin"][1]
        return (now < self.least) | ((now < FADED * first) & (now < SMALL_MASS))


class Balancing(RowObjective):
    """The stage of a `BalancingQuery`. Its queries are numbered on from the run's ``serial``."""

    def __init__(self, setting: Setting, origin: RowQuery, serial: int, blur: float) -> None:
        super().__init__(setting, blur, SHARPENING)
        least = repairs.least_mass(self.tol, self.frame.n_classes)
        temperature = max(origin.smoothing.temperature, LEAST_TEMPERATURE)
        eps = max(origin.smoothing.eps, LEAST_EPS)
        stage = Stage(temperature, eps, 0.0, least / 10, 0.0, ACCURACY)
        self.query = BalancingQuery(
            self.frame, origin.V, origin.loss, 0, 0, stage, origin.price, origin, least
        )
        self.serial = serial

    def reply(self, V: np.ndarray) -> RowPoint:
        self.serial += 1
        return self.answer(replace(self.query, V=V, stage=self.stage, serial=self.serial))

    def balanced_reply(self) -> Reply | None:
        point, inverse = self._solve()
        if not self.space.size(point.gradient) < HOPELESS:
            return None
        pushed = np.broadcast_to(self.space.live, point.V[:, :-1].shape)
        terms = self.rows.reduce(_mix_in, point.query, 1.0, pushed)["terms"]
        pushed = pushed & (terms > NOISE * self.space.scale)[:, :-1]
        other, share, ridge = point, 1.0, 0.0
        for _ in range(MAX_MIXTURES + 1):
            sums = self.rows.reduce(_mix_in, other.query, share, pushed)
            ridge = (1 - share) * ridge + share * self.ridge.gradient(other.V)
            error, terms = sums["gradient"] + ridge, sums["terms"]
            if (np.abs(error) <= CANCELLATION * terms).all() or (self.ridge.alpha and share < 1):
                break
            if len(error) > 1:  # it adds up to zero but for rounding, which is the largest class's
                error[terms.argmax(axis=0), np.arange(error.shape[1])] -= error.sum(axis=0)
            share = min(self.space.size(error) / MIXED_IN, 0.5)
            if not share > 0:
                break
            other = self.evaluate(point.V - inverse(point.gradient + error * (1 - share) / share))
        # The checker hands back the trainer's own chunks, which have a state.
        return Reply(cast(Callable, _mixed_masses), pushes=cast(Callable, _mixed_pushes))

    def _solve(self) -> tuple[RowPoint, Operator]:
        """Newton's method. Return its last point, and the last inverse of the Hessian."""
        point, space = self.evaluate(self.query.V), self.space
        for _ in range(MAX_STEPS):
            damping = DAMPING * space.size(point.gradient) + LEAST_DAMPING
            inverse = exact_inverse(self, point, damping * space.scale**2)
            point, length = line_search(self, point, -inverse(point.gradient))
            self.learn(length)
            if point.sums["faded"]:
                self.stage += 1
                point = self.evaluate(point.V)
            if length == 0 or not space.size(point.gradient) > SOLVED:
                break
        return point, inverse


def _mix_in(chunk: Chunk, query: RowQuery, share: float, pushed: np.ndarray) -> Sums:
    """Mix this share of the query's reply into the chunk's. Sum the gradient, and its terms.

    Only pushes between weights that are marked as ``pushed`` are kept.
    """
    rows, design = passes.recall(chunk, query)
    assert chunk.limits is not None
    masses, pushes = rows.P, solver_of(chunk).pushes(chunk.state[query.key].strategy)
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
