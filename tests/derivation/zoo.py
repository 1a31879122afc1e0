"""Problems for `derive`. Their values, where given, are from closed forms or LPs on fine grids."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm import Adversary, E, P

W = np.array([[1.0, 0], [-1, 1], [0, -2]])
HINGE, POINT = adv.multiclass_hinge(W, 0), np.array([0.5, 0.2])
MIXED = adv.multiclass_hinge([[1, 0], [-0.5, 1], [-0.5, -1.5]], 0)
ROWS, LABELS = np.array([[1, 1], [0.5, -1], [-1, 0.5]]), [1, 1, -1]
COVARIANCE = np.array([[0.2, 0.05], [0.05, 0.1]])


@dataclass
class Case:
    loss: object
    adversary: Adversary
    x: object
    value: float | None = None
    row_data: object = None
    exact: bool = True

    def derive(self, form="cone"):
        return adv.derive(self.loss, self.adversary, self.x, self.row_data, form)

    def worst_case(self):
        return adv.worst_case(self.loss, self.adversary, self.x, self.row_data)


def second_moment(xbar, x, sigma):
    return [E(xbar) == x, E(cp.sum_squares(xbar - x)) == sigma]


def first_moment(xbar, x, sigma):
    return [E(xbar) == x, E(cp.norm(xbar - x)) == sigma]


def unforeseen(xbar, x, tau, rho, g, h):
    move = xbar - x
    return [E(cp.sum(cp.huber(move, 0.5))) <= tau, E(cp.norm1(move)) <= rho, g @ xbar <= h]


def scarf(z, x, mu, sigma):
    return [E(z) == mu, E((z - mu) ** 2) == sigma**2]


def delage_ye(z, x, S):
    near = cp.quad_form(E(z) - x, np.linalg.inv(S)) <= 0.1
    return [near, E(adv.outer(z - x)) << 1.5 * S]


def quotes(z, x, strikes, prices):
    return [z >= 0, *(E(cp.pos(z - strike)) == price for strike, price in zip(strikes, prices))]


def moments(*values):
    return Adversary(lambda z, x: [E(z**r) == m for r, m in enumerate(values, 1) if m is not None])


def spec(function):
    """Of the move and the point, with the mean fixed."""
    return Adversary(lambda z, x: [E(z) == x, *function(z - x, z)])


def above(level):
    return adv.probability(lambda z: [z >= level])


def excess(level):
    return lambda z: cp.pos(z - level)


SCARF, POSITIVE = Adversary(scarf, mu=10, sigma=4), adv.Box(0, np.inf)
QUOTES = Adversary(
    quotes, strikes=[95, 100, 110, 115, 120], prices=[12.875, 8.375, 1.875, 0.625, 0.25]
)

CASES = {
    "second moment": Case(HINGE, Adversary(second_moment, sigma=0.3), POINT, 1.017468),
    "first moment": Case(HINGE, Adversary(first_moment, sigma=0.3), POINT, 0.6743416),
    "raw second moment": Case(
        HINGE,
        Adversary(lambda z, x, sigma: [E(z) == x, E(z @ z) == sigma + x @ x], sigma=0.3),
        POINT,
        1.017468,
    ),
    "1-norm": Case(HINGE, adv.MeanNorm(0.3, p=1), POINT, 0.65),
    "sup norm": Case(HINGE, adv.MeanNorm(0.3, p=np.inf), POINT, 0.8),
    "box": Case(MIXED, adv.MeanSquare(0.3) & adv.Box(0, 1), [0.8, 0.3], 0.4488372),
    "covariance": Case(MIXED, adv.Covariance(COVARIANCE), [0.8, 0.3], 0.5241199),
    "pooled": Case(adv.hinge([2, 1], LABELS), adv.Wasserstein(0.3), ROWS, 1.004154),
    "unforeseen": Case(
        HINGE, Adversary(unforeseen, tau=0.2, rho=0.5, g=np.array([-1.0, 2]), h=0.4), POINT
    ),
    "Scarf": Case(excess(3), SCARF, 10, 7.531129),
    "Scarf on a half-line": Case(excess(3), SCARF & POSITIVE, 10, 7.413793),
    "Ben-Tal and Hochman": Case(
        lambda z: cp.maximum(3 - z, z / 2 - 1, 2 * z - 12),
        spec(lambda u, z: [E(cp.abs(u)) == 2]) & adv.Box(0, 11),
        4,
        2.785714,
    ),
    "Markov": Case(above(7), moments(2) & POSITIVE, 0, 2 / 7),
    "Cantelli": Case(above(4), adv.MeanSquare(4), 1, 4 / 13),
    "Chebyshev": Case(adv.probability(lambda z: [cp.abs(z - 1) >= 3]), adv.MeanSquare(4), 1, 4 / 9),
    "outside a ball": Case(
        adv.probability(lambda z: [cp.norm(z) >= 2]), adv.MeanSquare(1), np.zeros(3), 1 / 4
    ),
    "fourth moment": Case(above(0), moments(0, 1, None, 3), 0, 0.8452995),
    "three moments": Case(excess(2), moments(1, 2, 6) & POSITIVE, 0, 0.2071068),
    "six moments": Case(
        excess(0.5),
        moments(2 / 5, 1 / 5, 4 / 35, 1 / 14, 1 / 21, 1 / 30) & adv.Box(0, 1),
        0,
        0.04954849,
    ),
    "option quotes": Case(excess(105), QUOTES, 0, 5.125),
    "squared excess": Case(
        lambda z: cp.square(cp.pos(z - 12)), SCARF & adv.Box(0, 20), 10, 8.827586
    ),
    "capped excess": Case(lambda z: cp.minimum(cp.pos(z - 12), 3), SCARF, 10, 48 / 41),
    "finite set": Case(
        excess(12), SCARF & Adversary(lambda z, x: [cp.FiniteSet(z, np.arange(31))]), 10, 11 / 9
    ),
    "union": Case(
        excess(2),
        moments(0, 3) & Adversary(lambda z, x: [adv.either([z >= -3, z <= -1], [z >= 2, z <= 5])]),
        0,
        0.25,
    ),
    "bounded probability": Case(
        excess(2),
        spec(lambda u, z: [E(z**2) <= 1, P(cp.abs(z) <= 0.8) <= 0.3]),
        0,
        0.07200569,
    ),
    "two equations on the line": Case(
        excess(3), spec(lambda u, z: [E(cp.abs(u)) == 0.9, E(u**2) == 1]), 0
    ),
    "Delage and Ye": Case(HINGE, Adversary(delage_ye, S=COVARIANCE), POINT),
    "mean in a ball": Case(
        HINGE,
        Adversary(lambda z, x: [cp.norm(E(z) - x) <= 0.1, E(cp.square(z - x)) <= [0.2, 0.3]]),
        POINT,
    ),
    "fixed covariance": Case(
        adv.hinge([2, 1], LABELS), spec(lambda u, z: [E(adv.outer(u)) == COVARIANCE]), ROWS
    ),
    "cross moment": Case(
        HINGE, spec(lambda u, z: [E(u @ u) <= 0.5, E(u[0] * u[1]) >= 0.15]), POINT
    ),
    "centred by the mean": Case(
        MIXED,
        spec(lambda u, z: [E(adv.outer(z)) - adv.outer(E(z)) << COVARIANCE]),
        [0.8, 0.3],
        0.5241199,
    ),
    "variance": Case(excess(3), spec(lambda u, z: [E(z**2) - E(z) ** 2 == 16]), 10, 7.531129),
    "error bars": Case(
        adv.hinge([2, 1], LABELS),
        adv.MeanSquare(0.5, scale="row_data"),
        ROWS,
        row_data=np.array([[1, 0.5], [0, 1], [2, 1]]),
    ),
    "frozen column": Case(adv.hinge([1, 2, 3], 1), adv.MeanNorm(0.3, scale=[2, 0, 1]), np.zeros(3)),
    "pooled square": Case(
        adv.hinge([2, 1], LABELS),
        adv.Wasserstein(0.3, order=2) & adv.Box([-1, -np.inf], [np.inf, 1.2]),
        ROWS,
    ),
    "squared 3-norm": Case(adv.hinge([2, 1], LABELS), adv.Wasserstein(0.3, p=3, order=2), ROWS),
    "ball": Case(HINGE, adv.Ball(0.5, p=3), POINT),
    "exponential": Case(HINGE, spec(lambda u, z: [E(cp.exp(u) + cp.exp(-u)) <= 2.2]), POINT),
    "powers": Case(
        HINGE, spec(lambda u, z: [E(cp.sum(u**4)) <= 0.1, E(cp.pos(u) ** 1.5) <= 0.12]), POINT
    ),
    "concave moments": Case(
        HINGE,
        spec(lambda u, z: [z >= 0, E(cp.log(z[0])) >= -0.9, E(cp.sqrt(z[1])) >= 0.4]),
        POINT,
    ),
    "entropy and reciprocal": Case(
        HINGE,
        spec(lambda u, z: [z >= 0, E(cp.entr(z[0])) >= 0.25, E(cp.inv_pos(z[1])) <= 7]),
        POINT,
    ),
    "outside the table": Case(
        HINGE, spec(lambda u, z: [E(cp.log_sum_exp(cp.hstack([u, -u]))) <= 1.5]), POINT
    ),
    "outside the table, by entry": Case(
        HINGE, spec(lambda u, z: [E(cp.logistic(u)) <= 0.75]), POINT
    ),
    "concave outside the table": Case(
        HINGE, spec(lambda u, z: [z >= 0, z <= 1, E(cp.geo_mean(z)) >= 0.3]), POINT
    ),
    "probability of an orthant": Case(
        HINGE, spec(lambda u, z: [E(u @ u) <= 0.3, P(u <= 0.4) <= 0.4]), POINT
    ),
    "quadratic loss": Case(
        lambda z: cp.maximum(z[0] * z[1], 1 - cp.norm(z)),
        adv.Covariance(COVARIANCE),
        POINT,
        exact=False,
    ),
    "two equations in the plane": Case(
        lambda z: cp.pos(z[0] - 3),
        spec(lambda u, z: [E(cp.norm(u)) == 0.9, E(u @ u) == 1]),
        np.zeros(2),
        exact=False,
    ),
    "fixed covariance in a cube": Case(
        HINGE,
        spec(lambda u, z: [E(adv.outer(u)) == COVARIANCE, cp.abs(u) <= 0.6]),
        POINT,
        exact=False,
    ),
}
