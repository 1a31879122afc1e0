"""Under a second moment, the mean worst-case hinge sees the weights through their Gram matrix.

The adversary's moves add ``links @ W`` to the gradient, in the metric of the bound, where ``links``
is a Laplacian on the classes. A stage adds a little noise of its own, which rounds off the kinks.
"""

from typing import cast

import numpy as np
from scipy.linalg import helmert

from advsvm.certify.families.candidate import Hints, Maximiser
from advsvm.certify.families.whitening import Whitening
from advsvm.spec.family import Family
from advsvm.trainers import passes
from advsvm.trainers.cancelling import Cancelling
from advsvm.trainers.families import covariance, variance
from advsvm.trainers.families.covariance import Covariance, Variance
from advsvm.trainers.families.variance import Square
from advsvm.trainers.laplacians import solve_laplacian
from advsvm.trainers.losses import Loss
from advsvm.trainers.objective import Setting
from advsvm.trainers.point import Point
from advsvm.trainers.rows import Chunk, Sums

SETTLED = 0.3
"""A stage ends when a step promises this share of what its extra noise costs."""

LEAST_ITERATIONS, OPERATIONS_PER_ITERATION = 40, 3000
"""Behind a barrier each row costs ``K³``. It pays once quasi-Newton steps have cost as much."""

INNER_BARRIER = 0.01
"""The share of a stage's ``eps`` that keeps each row's masses inside the simplex."""


class SecondMoment(Cancelling[None]):
    """A bound on the variance. With two classes it may be in the ``metric`` of a covariance."""

    has_tails = True

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.kind in ("square", "covariance")

    @classmethod
    def maximiser(cls, family: Family) -> Maximiser | None:
        return variance.best_masses if family.kind == "square" else None

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family)
        self.piecewise = self.newton = False
        self.family, self.metric = family, family.matrix
        self.largest = max(self.space.facts["max_sigma"], self.frame.sigma)
        if self.metric is not None:
            whitening = Whitening.of(self.metric)
            self.root, self.unroot = whitening.root, whitening.white
            self.frozen = whitening.frozen if whitening.frozen.size else None

    def rise(self, point: Point[None], promise: float, slack: float, steps: int) -> float:
        return 1.0 if promise <= SETTLED * slack else 0.0

    def barrier_pays(self, iteration: int) -> bool:
        K, n = self.frame.n_classes, self.space.facts["rows"]
        return K > 2 and iteration >= LEAST_ITERATIONS + n * K**3 / OPERATIONS_PER_ITERATION

    def reply(self, V: np.ndarray) -> Point[None]:
        return self.pass_over_rows(V, self._loss(V), None)

    def _loss(self, V: np.ndarray) -> Loss:
        if self.smoothing.barrier:
            return self._interior(Variance, V)
        return Square(self._distances(self._whiten(V[:, :-1])), self.smoothing.eps)

    def moves(self, point: Point[None]) -> np.ndarray:
        return self._unwhiten(self._links(point) @ self._whiten(point.V[:, :-1]))

    def budget(self, point: Point[None], error: np.ndarray) -> tuple[float, np.ndarray]:
        # The adversary makes the moves that would suit other weights, chosen to cancel the error.
        links = self._links(point)
        change = solve_laplacian(links, self.space.exposed(error))
        if self.metric is not None:
            change = change @ self.unroot
        share = self._stretch(point, self._whiten(point.V[:, :-1]) - change)
        return share, error - self._unwhiten(links @ change)

    def _stretch(self, point: Point[None], U: np.ndarray) -> float:
        """The largest share of any row's budget that moves along ``U`` would take."""
        return np.max(self._distances(U) / self.guide(point))

    def guide(self, point: Point[None]) -> np.ndarray:
        distances = self._distances(self._whiten(point.V[:, :-1]))
        return distances + 2 * self.smoothing.eps**2 / self.largest

    def hints(self, point: Point[None] | None) -> Hints:
        return Hints(self.maximiser(self.family))

    def add_hessian(self, point: Point[None], H: np.ndarray) -> None:
        links, columns = self.curvature(point)
        if self.metric is None:
            np.einsum("jaka->jka", H)[..., :-1] += links[..., None] * columns
        else:
            H[:, :-1, :, :-1] += links[:, None, :, None] * self.metric[:, None]
        if not self.smoothing.barrier:  # the quasi-Newton updates learn the rest, of low rank
            return
        K, W = len(H), np.pad(self._unwhiten(self._whiten(point.V[:, :-1])), ((0, 0), (0, 1)))
        sums = self.rows.reduce(_couplings, point.query)
        mixed = sums["mixed"].reshape(K, K, K, -1).transpose(0, 3, 1, 2) @ W
        H += mixed + mixed.transpose(2, 3, 0, 1)
        H += np.einsum("jkml,ka,lb->jamb", sums["within"].reshape(4 * [K]), W, W, optimize=True)

    def curvature(self, point: Point[None]) -> tuple[np.ndarray, np.ndarray]:
        if self.metric is not None:
            return self._links(point), self.metric.diagonal()
        return self._links(point), self.space.exposed(np.ones(point.V.shape[1] - 1))

    def _links(self, point: Point[None]) -> np.ndarray:
        links = point.sums["links"]
        return links[1:, 1:] if self.frame.n_classes == 2 else links

    def _interior(self, kind: type[Covariance], V: np.ndarray) -> Covariance:
        contrasts, smoothing = helmert(len(V)), self.smoothing
        U = contrasts @ self._whiten(V[:, :-1])
        U = np.pad(U, ((0, 0), (0, max(0, len(U) - U.shape[1]))))
        axes, lengths, _ = np.linalg.svd(U, full_matrices=False)
        mu = smoothing.barrier / len(V) or INNER_BARRIER * smoothing.eps
        return kind(contrasts.T @ axes, lengths**2, smoothing.eps, mu)

    def _whiten(self, W: np.ndarray) -> np.ndarray:
        """The weights as noise of unit covariance meets them."""
        return self.space.exposed(W) if self.metric is None else W @ self.root

    def _unwhiten(self, moves: np.ndarray) -> np.ndarray:
        return moves if self.metric is None else moves @ self.root.T

    def _distances(self, U: np.ndarray) -> np.ndarray:
        """The squared distances between the classes' weights."""
        if len(U) == 1:
            return np.abs(self.space.cross(U, U)) * (1 - np.eye(2))
        U = U - U.sum(axis=0) / len(U)
        gram = self.space.cross(U, U)
        lengths = gram.diagonal()
        return np.maximum(lengths[:, None] + lengths - (gram + gram.T), 0.0)


class MatrixMoment(SecondMoment):
    """A bound on the whole covariance, for three or more classes."""

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.kind == "covariance" and setting.frame.n_classes > 2

    @classmethod
    def maximiser(cls, family: Family) -> Maximiser | None:
        return covariance.best_masses if family.kind == "covariance" else None

    def _loss(self, V: np.ndarray) -> Loss:
        return self._interior(Covariance, V)

    def _stretch(self, point: Point[None], U: np.ndarray) -> float:
        positions = self.guide(point)  # whose columns are orthogonal
        shares = (positions / np.vecdot(positions.T, positions.T)).T @ U
        return np.linalg.eigvalsh(shares @ shares.T)[-1]

    def guide(self, point: Point[None]) -> np.ndarray:
        loss = cast(Covariance, point.query.loss)
        return loss.basis * np.sqrt(loss.eigenvalues + loss.eps**2 / self.largest)


def _couplings(chunk: Chunk, query: passes.Query) -> Sums:
    """What `passes.hessian` leaves out; see `Covariance.couplings`."""
    rows, design = passes.recall(chunk, query)
    mixed, within = cast(Covariance, query.loss).couplings(rows)
    mixed = mixed.reshape(len(rows.P), query.frame.n_classes**3)
    return {"mixed": design.gradient(mixed, mixed.sum(axis=0)), "within": within}
