"""The stage that the row solver runs before it balances a reply (``balancing.py``).

It is anchored at the reply, but smoothed more. Its own reply is no worse, and its gradient is a
smoother function of the model, which Newton's method can bring close to zero.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from advsvm.certify.families.candidate import Reply
from advsvm.spec.family import Family
from advsvm.trainers import repairs
from advsvm.trainers.design import Design
from advsvm.trainers.families import balancing
from advsvm.trainers.families.row_dual import Stage
from advsvm.trainers.families.row_objective import RowObjective, RowPoint
from advsvm.trainers.families.row_queries import Progress, RowQuery, solver_of
from advsvm.trainers.losses import RowState
from advsvm.trainers.objective import Setting
from advsvm.trainers.rows import Chunk, Sums

ACCURACY = 1e-20
"""The rows are solved until rounding stops them."""

LEAST_TEMPERATURE, LEAST_EPS, SHARPENING = 0.03, 3e-4, 0.1
"""The smoothing of the extra stage, and how fast its Hessian loses its blur."""

MIXED_IN = 1e-8
"""The size of the gradient of a reply to mix in: far above rounding, far below the nearest kink."""

NOISE = 1e-11
"""See `Mixing`. Such pushes are on their way to zero, and nothing else is there to cancel them."""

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

    def __init__(
        self, setting: Setting, family: Family, origin: RowQuery, serial: int, blur: float
    ) -> None:
        super().__init__(setting, family, blur, SHARPENING)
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
        point, mixing = self.evaluate(self.query.V), balancing.Mixing(_pushes, MIXED_IN, NOISE)
        return balancing.balanced_reply(self, point, mixing, self._without_faded)

    def _without_faded(self, point: RowPoint) -> RowPoint:
        if not point.sums["faded"]:
            return point
        self.stage += 1
        return self.evaluate(point.V)


def _pushes(chunk: Chunk) -> np.ndarray:
    return solver_of(chunk).pushes(chunk.state[BalancingQuery.key].strategy)
