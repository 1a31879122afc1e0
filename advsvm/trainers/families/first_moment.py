"""A first moment adds a penalty to the mean loss: ``max_r ‖(A W)_r‖_q``, with sigma inside ``A``.

Under `MeanNorm` the rows of ``A W`` are the classes' weights, and in a Wasserstein ball their
differences. The maximum is smoothed like a row's hinge, with weights ``lam`` on the simplex.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.spec.family import Family
from advsvm.trainers.cancelling import Cancelling
from advsvm.trainers.families.norms import Smoothed
from advsvm.trainers.families.pair_norms import PairNorms, add_products, as_models, differences
from advsvm.trainers.objective import Setting, State, Ties, has_part
from advsvm.trainers.point import Point
from advsvm.trainers.simplex import project, soft_max
from advsvm.trainers.smoothing import Smoothing

MAX_TIES = 128
"""More would cost a preconditioner more than they save."""

FIRST_SIZE = 0.1
"""A guess at the penalty, before there is a model."""

STIFFNESS = 0.3
"""How hard a stage ties ``lam`` to its anchor, relative to the penalty. It was tuned."""


@dataclass
class Penalty:
    """The smoothed penalty at one model.

    The maximum's Hessian is ``diag(c) - cc' / sum(c)`` along the directions ``stiff``. The
    ``compliance`` ``c`` says how fast each ``lam`` would follow its norm, if their sum were free.
    """

    value: float
    upper: float
    proximal: float
    lam: np.ndarray
    compliance: np.ndarray
    stiff: np.ndarray
    norms: Smoothed


class FirstMoment(Cancelling[Penalty]):
    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.kind in ("norm", "wasserstein")

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family)
        K, sigma = self.frame.n_classes, self.frame.sigma
        self.sees_common, self.p = family.kind == "norm", family.p
        if K == 2:
            A = np.array([[0.5 if self.sees_common else 1.0]])
            inverse = 1 / A
        elif self.sees_common:
            A = inverse = np.eye(K)
        else:
            A = differences(K)
            inverse = A / K
        self.norms = PairNorms(A, sigma, family.q, self.space)
        self.inverse = inverse / sigma  # the transposed pseudo-inverse
        self.lam = np.full(len(A), 1 / len(A))

    def notes(self) -> State:
        return {**super().notes(), "lam": self.lam}

    def resume(self, notes: State) -> None:
        super().resume(notes)
        if has_part(notes, "lam", self.lam.shape):
            self.lam = notes["lam"]

    def smooth(self, smoothing: Smoothing, point: Point[Penalty] | None) -> None:
        super().smooth(smoothing, point)
        size, last = FIRST_SIZE, None
        if point is not None:
            self.lam, last = point.detail.lam, point.detail.norms
            size = point.detail.upper + smoothing.eps
        self.rho = STIFFNESS * (smoothing.tau / smoothing.mass) ** 0.5 / size
        self.norms.advance(smoothing, last, size)

    def reply(self, V: np.ndarray) -> Point[Penalty]:
        penalty = self._penalty(V[:, :-1])
        point = self.pass_over_rows(V, self.plain_loss(), penalty)
        point.value += penalty.value
        point.upper += penalty.upper
        point.proximal += penalty.proximal
        return point

    def _penalty(self, W: np.ndarray) -> Penalty:
        U, mu = self.norms.combinations(W), self.smoothing.barrier / len(self.lam)
        if mu and self.norms.q == np.inf:
            peak = _soft_peak(U, mu)
            peak.norms = self.norms.on_noisy_columns(peak.norms)
            return peak
        plain = self.norms.lengths(U, self.norms.q)
        found = self.norms.smoothed(U, plain)
        if mu:
            (value,), (lam,) = soft_max(found.values[None], mu)
            return Penalty(value, plain.max(), 0.0, lam, lam**2 / mu, found.z, found)
        lam = np.empty(len(U))
        project(self.lam + self.rho * found.values, lam)
        own = np.sum((lam - self.lam) ** 2) / (2 * self.rho)
        value, proximal = lam @ found.values - own, own + np.sum(lam * found.proximal)
        return Penalty(value, plain.max(), proximal, lam, self.rho * (lam > 0), found.z, found)

    def moves(self, point: Point[Penalty]) -> np.ndarray:
        return self.norms.gradient(point.detail.norms, point.detail.lam)

    def budget(self, point: Point[Penalty], error: np.ndarray) -> tuple[float, np.ndarray]:
        change = self.inverse @ self.space.exposed(error)
        transfers = point.detail.lam[:, None] * point.detail.norms.z - change
        return self.norms.lengths(transfers, self.p).sum(), error - self.norms.A.T @ change

    def guide(self, point: Point[Penalty]) -> np.ndarray | None:
        if self.sees_common or len(point.V) == 1:
            return None
        return self.frame.sigma * point.detail.lam[:, None] * point.detail.norms.z

    def add_hessian(self, point: Point[Penalty], H: np.ndarray) -> None:
        penalty, active = point.detail, point.detail.lam > 0
        self.norms.add_hessian(penalty.norms, penalty.lam, H)
        compliance = penalty.compliance[active]
        if len(compliance) > 1:
            vectors = as_models(self.norms.A[active], penalty.stiff[active])
            vectors -= compliance @ vectors / compliance.sum()
            add_products(H, compliance[:, None] * vectors, vectors)

    def loss_product(self, point: Point[Penalty], U: np.ndarray) -> np.ndarray:
        penalty, W, compliance = point.detail, U[:, :-1], point.detail.compliance
        rates = self.norms.rates(penalty.stiff, W)
        rates = compliance * (rates - compliance @ rates / compliance.sum())
        image = super().loss_product(point, U)
        image[:, :-1] += (self.norms.A.T * rates) @ penalty.stiff
        image[:, :-1] += self.norms.product(penalty.norms, penalty.lam, W)
        return image

    def curvature(self, point: Point[Penalty]) -> tuple[np.ndarray, np.ndarray]:
        return self.norms.curvature(point.detail.norms, point.detail.lam)

    def ties(self, point: Point[Penalty]) -> Ties | None:
        """The norms that tie for the maximum, and the curvature that keeps them equal."""
        active = point.detail.lam > 0
        compliance = point.detail.compliance[active]
        if not 1 < len(compliance) <= MAX_TIES:
            return None
        laplacian = np.diag(compliance) - np.outer(compliance, compliance) / compliance.sum()
        return Ties(self.norms.A[active], point.detail.stiff[active], laplacian)


def _soft_peak(U: np.ndarray, barrier: float) -> Penalty:
    """The largest entry of ``±U`` behind one barrier: nested ones would slow Newton's method."""
    mu = barrier / (2 * U.shape[1])
    (value,), P = soft_max(np.append(U, -U)[None], mu)
    up, down = P.reshape(2, *U.shape)
    lam, h, signed = np.sum(up + down, axis=1), (up**2 + down**2) / mu, (up**2 - down**2) / mu
    compliance, column = h.sum(axis=1), lam[:, None]
    u = signed / np.sqrt(compliance * lam)[:, None]
    rows = Smoothed(np.abs(U).max(axis=1), 0.0, (up - down) / column, h / column, u)
    return Penalty(
        value, rows.values.max(), 0.0, lam, compliance, signed / compliance[:, None], rows
    )
