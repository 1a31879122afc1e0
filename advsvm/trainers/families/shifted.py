"""Adversaries with no bound on the mean, which raise each piece by a norm of its slope.

For a row with label ``y``, the piece of class ``k`` has the slope ``a = w_k - w_y``. A ball of
radius ``r`` raises it by ``r ‖a‖_q``. A type-2 Wasserstein ball raises it by ``r² ‖a‖² / (4 λ)``,
and adds the price ``λ``. So all rows share one *shift* for each pair of classes, and the rest is
the plain loss. The shift's multiplier is the mass that flows between the two classes.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import RESERVE_SHARE
from advsvm.certify.families.candidate import Hints
from advsvm.spec.family import Family
from advsvm.trainers import passes
from advsvm.trainers.cancelling import Cancelling
from advsvm.trainers.design import on_faces
from advsvm.trainers.families.norms import Smoothed
from advsvm.trainers.families.pair_norms import PairNorms, add_products, as_models, differences
from advsvm.trainers.families.pooled import PooledPrice
from advsvm.trainers.jit import kernel
from advsvm.trainers.laplacians import solve_laplacian
from advsvm.trainers.losses import Edges, Loss, RowState
from advsvm.trainers.objective import Setting
from advsvm.trainers.point import Point
from advsvm.trainers.rows import Chunk, Sums
from advsvm.trainers.smoothing import Smoothing

FIRST_SIZE = 0.1
"""A guess at the shifts, and at the price, before there is a model."""

MOST_RESERVE = 0.01
"""Of a ball's radius. Below this, the reserve is such that it costs its share of ``tol``."""

PRICE_ACCURACY = 1e-3
"""The share of the budget that may be missed, relative to a stage's ``eps``."""


@dataclass
class ShiftedLoss(Loss):
    """The ``plain`` loss, with a row's pieces raised by its ``sigma`` times ``shifts[label]``."""

    plain: Loss
    shifts: np.ndarray

    @property
    def margin(self) -> float:
        return self.plain.margin

    def reply(self, rows: RowState) -> np.ndarray:
        _shift(rows.S, rows.labels, rows.sigma, self.shifts)
        return self.plain.reply(rows)

    def edges(self, rows: RowState) -> Edges:
        return self.plain.edges(rows)

    def faces(self, rows: RowState) -> tuple[np.ndarray, np.ndarray]:
        return self.plain.faces(rows)

    def links(self, rows: RowState) -> np.ndarray:
        """The gradient in the shifts."""
        return _by_label(rows.P, rows.labels, rows.weights * rows.sigma)


@dataclass
class Shifts:
    """The smoothed shifts at one model, with their derivatives."""

    norms: Smoothed
    price: float = 0.0
    coupling: np.ndarray | None = None


class Shifted(Cancelling[Shifts]):
    """What the two adversaries share. ``radius`` is that of a typical row."""

    def __init__(self, setting: Setting, family: Family, radius: float) -> None:
        super().__init__(setting, family)
        self.newton, self.radius = True, radius
        self.pairs = passes.class_pairs(self.frame.n_classes)
        self.norms = PairNorms(differences(self.frame.n_classes), radius, family.q, self.space)

    def smooth(self, smoothing: Smoothing, point: Point[Shifts] | None) -> None:
        super().smooth(smoothing, point)
        self.norms.advance(smoothing, None, FIRST_SIZE)

    def _with_shifts(self, V: np.ndarray, shifts: Shifts, true: np.ndarray) -> Point[Shifts]:
        """The point for these smoothed shifts, which stand for the ``true`` ones."""
        smoothed = shifts.norms.values
        loss = ShiftedLoss(self.plain_loss(), self._table(smoothed))
        point = self.pass_over_rows(V, loss, shifts)
        lam = self._flows(point)
        point.upper += lam @ (true - smoothed)
        point.proximal += np.sum(lam * shifts.norms.proximal)
        if self.log:
            point.dual -= lam @ smoothed
        return point

    def _table(self, by_pair: np.ndarray) -> np.ndarray:
        """By label and class, and for a ``sigma`` of one."""
        table = np.zeros((self.frame.n_classes,) * 2)
        table[self.pairs] = by_pair / self.frame.sigma
        return table + table.T

    def _by_pair(self, table: np.ndarray) -> np.ndarray:
        return (table + table.T)[self.pairs] / self.frame.sigma

    def _flows(self, point: Point[Shifts]) -> np.ndarray:
        return self._by_pair(point.sums["links"] + np.zeros((self.frame.n_classes,) * 2))

    def moves(self, point: Point[Shifts]) -> np.ndarray:
        return self.norms.gradient(point.detail.norms, self._flows(point))

    def _cancelling(self, point: Point[Shifts], error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's move, in radii, once it cancels ``error`` too; and what remains of that."""
        A = self.norms.A
        laplacian = (A.T * self._flows(point)) @ A
        potentials = solve_laplacian(laplacian, self.space.exposed(error))
        return point.detail.norms.z - A @ potentials, error - laplacian @ potentials

    def add_hessian(self, point: Point[Shifts], H: np.ndarray) -> None:
        """The chain rule, through the Jacobian ``J`` of the shifts."""
        found, K, k = point.detail.norms, self.frame.n_classes, len(H)
        self.norms.add_hessian(found, self._flows(point), H)
        sums = self.rows.reduce(_couplings, point.query)

        # An edge between classes i < j raises j's piece and lowers i's, on a row of any label.
        first, second = self.pairs
        ends = np.eye(K)[second] - np.eye(K)[first]
        mixed = np.einsum("ea,eb,yew->yabw", ends, ends[:, K - k :], sums["mixed"], optimize=True)
        mixed = (mixed[first, second] + mixed[second, first]).reshape(len(first), -1)
        place = np.zeros((K, K, len(first)))
        place[first, second] = place[second, first] = np.eye(len(first))
        within = np.einsum("ea,eb,ye->yab", ends, ends, sums["within"], optimize=True) @ place
        within = np.tensordot(place, within, ((0, 1), (0, 1)))

        J = as_models(self.norms.A, found.z) / self.frame.sigma
        half = mixed + within @ J / 2
        add_products(H, np.vstack([J, half]), np.vstack([half, J]))
        if (coupling := point.detail.coupling) is not None:
            add_products(H, -coupling.reshape(1, -1), coupling.reshape(1, -1))

    def loss_product(self, point: Point[Shifts], U: np.ndarray) -> np.ndarray:
        found, W = point.detail.norms, U[:, :-1]
        rates = self._table(self.norms.rates(found.z, W))
        sums = self.rows.reduce(_product, point.query, U, rates)
        image = sums["product"]
        image[:, :-1] += self.norms.gradient(found, self._by_pair(sums["links"]))
        image[:, :-1] += self.norms.product(found, self._flows(point), W)
        if (coupling := point.detail.coupling) is not None:
            image -= coupling * self.space.dot(coupling, U)
        return image

    def curvature(self, point: Point[Shifts]) -> tuple[np.ndarray, np.ndarray]:
        return self.norms.curvature(point.detail.norms, self._flows(point))


class Ball(Shifted):
    """The adversary keeps a ``reserve`` of its radius, with which the checker cancels the gradient.

    A moment can overspend, and play less often. A support cannot.
    """

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.kind == "ball"

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family, setting.frame.sigma)
        self.p, self.reserve = family.p, 0.0

    def distance(self, point: Point[Shifts], upper: float) -> float:
        """The forecast says nothing until the very end."""
        return abs(self.slack(point)) + min(point.promise, self.tol)

    def barrier_pays(self, iteration: int) -> bool:
        return self.norms.q < np.inf

    def smooth(self, smoothing: Smoothing, point: Point[Shifts] | None) -> None:
        super().smooth(smoothing, point)
        self.reserve = RESERVE_SHARE * self.tol
        if point is not None:
            found = point.detail.norms
            size = max(found.values.max(), 0.0) + smoothing.eps
            self.norms.advance(smoothing, found, size)
            gain = np.abs(found.values) @ self._flows(point)
            self.reserve /= max(gain, self.reserve / MOST_RESERVE)

    def reply(self, V: np.ndarray) -> Point[Shifts]:
        U, kept = self.norms.combinations(V[:, :-1]), 1 - self.reserve
        true = self.norms.lengths(U, self.norms.q)
        values, proximal, z, h, u = self.norms.smoothed(U, true)
        found = Smoothed(kept * values, proximal, kept * z, kept * h, np.sqrt(kept) * u)
        return self._with_shifts(V, Shifts(found), true)

    def budget(self, point: Point[Shifts], error: np.ndarray) -> tuple[float, np.ndarray]:
        moves, rest = self._cancelling(point, error)
        longest = self.norms.lengths(moves[self._flows(point) > 0], self.p).max(initial=0.0)
        return 1.0 if longest <= 1 else np.inf, rest

    def guide(self, point: Point[Shifts]) -> np.ndarray:
        return point.detail.norms.z


class Transport(Shifted):
    """The type-2 Wasserstein ball. The frame's ``sigma`` is the square of its radius."""

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.kind == "wasserstein2"

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family, np.sqrt(setting.frame.sigma))
        self.price = PooledPrice(FIRST_SIZE)

    def reply(self, V: np.ndarray) -> Point[Shifts]:
        U, eps = self.norms.combinations(V[:, :-1]), self.smoothing.eps
        squares = self.norms.lengths(U, 2) ** 2

        def at(price: float) -> tuple[Point[Shifts], float, np.ndarray]:
            # eps lets the adversary spend its budget even on weights that are all zero.
            values, h = (squares + eps**2) / (4 * price), np.full((len(U), 1), 0.5 / price)
            found = Smoothed(values, eps**2 / (4 * price), U * h, h, np.zeros_like(U))
            shifts = Shifts(self.norms.on_noisy_columns(found), price)
            point = self._with_shifts(V, shifts, squares / (4 * price))
            gradient = point.sums["gradient"].copy()
            gradient[:, :-1] += self.moves(point)
            return point, self._flows(point) @ values / price, gradient

        point = self.price.settle(at, PRICE_ACCURACY * eps)
        point.value += point.detail.price
        point.upper += point.detail.price
        point.detail = replace(point.detail, coupling=self.price.coupling)
        return point

    def budget(self, point: Point[Shifts], error: np.ndarray) -> tuple[float, np.ndarray]:
        moves, rest = self._cancelling(point, error)
        return self._flows(point) @ self.norms.lengths(moves, 2) ** 2, rest

    def guide(self, point: Point[Shifts]) -> np.ndarray:
        return point.detail.norms.z / self.radius

    def hints(self, point: Point[Shifts] | None) -> Hints:
        return Hints() if point is None else Hints(price=point.detail.price)


def _product(chunk: Chunk, query: passes.Query, U: np.ndarray, rates: np.ndarray) -> Sums:
    """The rows' Hessian, times a change ``U`` of the model and ``rates`` of the shifts."""
    design, places, faces, weights = passes.tied_rows(chunk, query)
    labels, sigma = chunk.y[places], chunk.state["rows"].sigma[places]
    changes = sigma[:, None] * rates[labels]
    changes[:, -len(U) :] += design.scores(U) + design.bias * U[:, -1]
    masses = on_faces(changes, faces, weights)
    R = np.ascontiguousarray(masses[:, -len(U) :])
    return {"product": design.gradient(R, R.sum(axis=0)), "links": _by_label(masses, labels, sigma)}


def _couplings(chunk: Chunk, query: passes.Query) -> Sums:
    """By label and pair of classes: the sums over the edges of ``sigma x`` and of ``sigma²``."""
    rows, design = passes.recall(chunk, query)
    K, width = query.frame.n_classes, query.V.shape[1]
    count = K * (K - 1) // 2
    mixed, within = np.zeros((K * count, width)), np.zeros(K * count)
    for start, part in passes.parts(rows):
        places, pairs, weights = query.loss.edges(part)
        groups, weights = part.labels[places] * count + pairs, weights * part.sigma[places]
        table = sp.csr_array((weights, (groups, places + start)), (K * count, len(rows.P)))
        mixed[:, :-1] += table @ design.X
        mixed[:, -1] += design.bias * np.bincount(groups, weights, K * count)
        within += np.bincount(groups, weights * part.sigma[places], K * count)
    return {"mixed": mixed.reshape(K, count, width), "within": within.reshape(K, count)}


@kernel
def _shift(S: np.ndarray, labels: np.ndarray, sigma: np.ndarray, shifts: np.ndarray) -> None:
    for i in range(len(S)):
        for k in range(S.shape[1]):
            S[i, k] += sigma[i] * shifts[labels[i], k]


@kernel
def _by_label(P: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of the rows of each label."""
    totals = np.zeros((P.shape[1], P.shape[1]))
    for i in range(len(P)):
        for k in range(P.shape[1]):
            totals[labels[i], k] += weights[i] * P[i, k]
    return totals
