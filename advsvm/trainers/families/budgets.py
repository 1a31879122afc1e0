"""Training under `Limits`: an interval for each entry, and budgets on sums of costs.

No formula gives a row's worst case, so each row solves its own (``row_solver.py``). A stage anchors
its masses and its moves, and Newton's method runs on the sum.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.certify.families.candidate import Hints, Reply
from advsvm.spec.family import Family
from advsvm.trainers.families import row_queries
from advsvm.trainers.families.balancing import BALANCING_COST, is_due
from advsvm.trainers.families.pooled import PooledPrice
from advsvm.trainers.families.row_balancing import Balancing
from advsvm.trainers.families.row_dual import Stage
from advsvm.trainers.families.row_objective import RowObjective, RowPoint
from advsvm.trainers.families.row_queries import RowQuery
from advsvm.trainers.families.row_solver import FIRST_PRICE
from advsvm.trainers.families.second_moment import SecondMoment
from advsvm.trainers.objective import Setting
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.stages import Stages

PROXY_STEPS, PROXY_GAP, LEAST_PROXY_VARIANCE = 20, 0.01, 1e-4
"""Of the run against round noise. Its variance is at least this share of the rows' own size, since
a weaker adversary would make it slow."""

FIRST_TEMPERATURE, COOLING, MOST_COOLING = 0.4, 0.6, 1e-4
"""The weight on the masses' distance from their anchor: at first, its ratio from stage to stage,
and the least that those ratios come to. A steeper fall costs more steps than it saves stages."""

FIRST_EPS, EPS_RATIO, LEAST_EPS = 0.003, 0.55, 1e-9
"""The same for the moves' distance from their anchor."""

LEAST_ANCHOR, FIRST_FAINT_MASS = 1e-4, 1e-4
"""See `Stage`. The second falls with the temperature."""

ROW_ACCURACY, PRICE_ACCURACY = 1e-5, 0.1
"""Of a row's solution and of a pooled price, as shares of the stage's ``eps``."""

FIRST_BLUR, SHARPENING = 1.0, 0.5
"""See `RowObjective`."""

SETTLED = 0.04
"""A stage ends when a step promises this share of what the smoothing costs."""


class Budgets(RowObjective):
    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.limits is not None

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family, FIRST_BLUR, SHARPENING)
        self.setting, self.family = setting, family
        self.price = PooledPrice(FIRST_PRICE) if family.limits and family.limits.pooled else None
        movable = self.rows.reduce(row_queries.movable)
        self.has_tails = movable["tails"] > 0
        self.frozen = None if movable["columns"].all() else np.flatnonzero(movable["columns"] == 0)

    def first_model(self, V: np.ndarray) -> np.ndarray:
        """A few cheap steps against round noise of about the same size come close."""
        if V.any():
            return V
        variance = self.rows.reduce(row_queries.typical_variance)["variance"] / self.space.total
        least = LEAST_PROXY_VARIANCE * np.sum(self.space.scale[:-1] ** 2)
        frame = replace(self.frame, sigma=max(variance, least))
        proxy = SecondMoment(
            replace(self.setting, frame=frame, log=False), Family("square", frame.sigma)
        )
        stages = Stages(proxy, V)
        for _ in range(PROXY_STEPS):
            stages.step(PROXY_GAP)
        self.stage, self.serial = proxy.stage, proxy.serial
        return stages.point.V

    def barrier_pays(self, iteration: int) -> bool:
        return False

    def smooth(self, smoothing: Smoothing, point: RowPoint | None) -> None:
        super().smooth(smoothing, point)
        cooling = max(COOLING**smoothing.level, MOST_COOLING)
        eps = max(FIRST_EPS * EPS_RATIO**smoothing.level, LEAST_EPS)
        temperature = 1.0 if self.log else FIRST_TEMPERATURE * cooling
        faint = FIRST_FAINT_MASS * cooling
        self.rows_stage = Stage(temperature, eps, LEAST_ANCHOR, faint, 0.0, ROW_ACCURACY * eps)

    def rise(self, point: RowPoint, promise: float, slack: float, steps: int) -> float:
        return 1.0 if promise <= SETTLED * slack else 0.0

    def reply(self, V: np.ndarray) -> RowPoint:
        loss, stage = self.plain_loss(), self.rows_stage

        def at(price: float) -> tuple[RowPoint, float, np.ndarray]:
            self.serial += 1
            point = self.answer(
                RowQuery(self.frame, V, loss, self.stage, self.serial, stage, price)
            )
            return point, point.sums["spent"], point.gradient

        if self.price is None:
            return at(0.0)[0]
        point = self.price.settle(at, PRICE_ACCURACY * stage.eps)
        return replace(point, detail=self.price.coupling)

    def forecast(self, point: RowPoint) -> float:
        """Balancing keeps a pooled price, so then it misses the budget by about the gradient."""
        unsettled = point.promise + (self.space.size(point.gradient) if self.price else 0.0)
        return point.upper - self.slack(point) - BALANCING_COST * unsettled

    def may_prove(self, point: RowPoint, target: float, ceiling: float) -> bool:
        return is_due(self, point, target)

    def replies(self, point: RowPoint) -> Iterator[Reply]:
        origin = cast(RowQuery, point.query)
        balancing = Balancing(self.setting, self.family, origin, self.serial, self.blur)
        reply, self.serial = balancing.balanced_reply(), balancing.serial
        if reply is not None:
            yield reply

    def hints(self, point: RowPoint | None) -> Hints:
        if point is None:
            return Hints()
        allowed = SPARE_BUDGET_SHARE * self.tol
        return Hints(duals=partial(row_queries.duals, cast(RowQuery, point.query), allowed))
