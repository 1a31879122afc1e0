"""The sum of the rows' smoothed worst cases under `Limits`, with its exact Hessian."""

import numpy as np

from advsvm.spec.family import Family
from advsvm.trainers import passes
from advsvm.trainers.cholesky import MAX_WEIGHTS
from advsvm.trainers.families import row_queries
from advsvm.trainers.families.pair_norms import add_products
from advsvm.trainers.families.row_queries import RowQuery
from advsvm.trainers.objective import Objective, Setting
from advsvm.trainers.point import Point

MOST_BLUR = 10.0
"""The Hessian's blur, in widths of an interval, doubles after a short step, up to this."""

RowPoint = Point[np.ndarray | None]
"""Its detail is what a pooled price takes from the Hessian, if there is one."""


class RowObjective(Objective[np.ndarray | None]):
    """A full step multiplies the ``blur`` by ``sharpening``."""

    matrix_free, max_factored = False, MAX_WEIGHTS
    estimates_hold, passes_are_costly = False, True

    def __init__(self, setting: Setting, family: Family, blur: float, sharpening: float) -> None:
        super().__init__(setting, family)
        self.piecewise, self.newton = False, True
        self.blur, self.sharpening = blur, sharpening

    def answer(self, query: RowQuery) -> RowPoint:
        sums = self.rows.reduce(passes.evaluate, query)
        value, upper, proximal = sums["values"]
        dual = sums["entropy"] if self.log else sums["flows"].sum()
        dual += query.price * (1 - sums["spent"])
        gradient = sums["gradient"] + np.pad(sums["pushes"], ((0, 0), (0, 1)))
        return Point(query, sums, None, gradient, value, upper, dual, proximal)

    def learn(self, length: float) -> None:
        self.blur = self.blur * self.sharpening if length >= 1 else min(2 * self.blur, MOST_BLUR)

    def moves(self, point: RowPoint) -> np.ndarray:
        return point.sums["pushes"]

    def rows_hessian(self, point: RowPoint) -> np.ndarray:
        return self.rows.reduce(row_queries.hessian, point.query, self.blur)["hessian"]

    def add_hessian(self, point: RowPoint, H: np.ndarray) -> None:
        if point.detail is not None:
            add_products(H, -point.detail.reshape(1, -1), point.detail.reshape(1, -1))
