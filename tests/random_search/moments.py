"""Moment constraints, each in CVXPY and in NumPy."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import advsvm as adv


def huber(d):
    return np.where(np.abs(d) <= 0.5, d**2, np.abs(d) - 0.25)


def column(f):
    return lambda d: f(d)[:, None]


# Each moment in CVXPY, for a move d whose unit is k; in NumPy, for k = 1; and its degree in k.
MOMENTS = {
    "square": (lambda d, k: cp.square(d), np.square, 2),
    "sum_squares": (lambda d, k: cp.sum_squares(d), column(lambda d: (d**2).sum(1)), 2),
    "outer": (lambda d, k: adv.outer(d), lambda d: d[:, None] * d[..., None], 2),
    "abs": (lambda d, k: cp.abs(d), np.abs, 1),
    "norm1": (lambda d, k: cp.norm1(d), column(lambda d: np.abs(d).sum(1)), 1),
    "norm2": (lambda d, k: cp.norm(d), column(lambda d: np.linalg.norm(d, axis=1)), 1),
    "norm_inf": (lambda d, k: cp.norm_inf(d), column(lambda d: np.abs(d).max(1)), 1),
    "pos": (lambda d, k: cp.pos(d - 0.25 * k), lambda d: np.maximum(d - 0.25, 0), 1),
    "semi": (lambda d, k: cp.square(cp.neg(d)), lambda d: np.minimum(d, 0) ** 2, 2),
    "power": (lambda d, k: cp.sum(cp.abs(d) ** 1.5), column(lambda d: (abs(d) ** 1.5).sum(1)), 1.5),
    "fourth": (lambda d, k: d**4, lambda d: d**4, 4),
    "huber": (lambda d, k: cp.huber(d, 0.5 * k), huber, 2),
    "exp": (lambda d, k: cp.exp(cp.abs(d) / k), lambda d: np.exp(np.minimum(abs(d), 200)), 0),
}
# The sign of the moves that a moment charges for. All the others charge for every far move.
ONE_SIDED = {"pos": 1, "semi": -1}


@dataclass(frozen=True)
class Moment:
    """``E(f) relation budget``, where ``f`` is of the move, or of the point if ``uncentred``."""

    name: str
    relation: str
    budget: np.ndarray
    uncentred: bool = False

    @property
    def is_matrix_bound(self):
        return self.name == "outer" and self.relation == "<="

    def written(self, v, k):
        in_cvxpy, _, degree = MOMENTS[self.name]
        moment = adv.E(in_cvxpy(v, k))
        budget = self.budget.reshape(moment.shape) * k**degree
        if self.is_matrix_bound:
            return moment << budget
        return {"<=": moment <= budget, "==": moment == budget, ">=": moment >= budget}[
            self.relation
        ]

    def excess(self, v):
        """For each point, the entries whose mean must be zero, or at most zero."""
        excess = MOMENTS[self.name][1](v) - self.budget
        return -excess if self.relation == ">=" else excess

    def __str__(self):
        return f"{self.name}{'(z)' if self.uncentred else ''} {self.relation}"
