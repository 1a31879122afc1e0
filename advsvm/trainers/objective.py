"""The training objective, smoothed in stages, as the optimiser sees it."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy.linalg import helmert
from scipy.special import entr

from advsvm.certify.families.whitening import Whitening
from advsvm.spec.family import Family
from advsvm.trainers import passes
from advsvm.trainers.interior import Covariance, Variance
from advsvm.trainers.losses import Barrier, Hinge, Log, Loss, Square
from advsvm.trainers.penalty import Penalty, Ties
from advsvm.trainers.rows import Rows, Sums
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space

_RIDGE = 1e-15  # of a Laplacian's trace, for classes that fall into groups with no link between


@dataclass
class Point:
    """A model, with the smoothed objective there and the adversary's reply."""

    query: passes.Query
    sums: Sums
    term: Any
    gradient: np.ndarray
    value: float
    upper: float
    """The true objective, or a little more. Its rounding is not counted."""
    worth: float
    """The reply's expected linearised loss at the zero model: a lower bound, were it balanced."""
    pull: float
    """What the multipliers pay for leaving their anchors."""

    @property
    def V(self) -> np.ndarray:
        return self.query.V

    @property
    def lost(self) -> bool:
        """Whether some chunk had lost its state."""
        return self.sums["lost"] > 0


class Objective:
    """The mean loss with no adversary. Subclasses add one, through the methods at the end."""

    sees_common = False
    """Whether adding one vector to every class's weights changes the objective."""
    frozen: np.ndarray | None = None
    """Columns along which there is no noise, if there is some along others."""

    def __init__(self, rows: Rows, space: Space, frame: passes.Frame, log: bool) -> None:
        self.rows, self.space, self.frame, self.log = rows, space, frame, log
        self.piecewise = not log
        self.stage = self.serial = 0
        self.smooth(Smoothing(), None)

    def barrier_pays(self, iteration: int) -> bool:
        """Whether a barrier is worth its cost, after so many iterations without one."""
        return True

    def smooth(self, smoothing: Smoothing, point: Point | None) -> None:
        """Start a stage, anchored at ``point``."""
        self.stage, self.smoothing = self.stage + 1, smoothing

    def evaluate(self, V: np.ndarray) -> Point:
        """One pass over the rows."""
        self.serial += 1
        query = passes.Query(self.frame, V, self.loss(V), self.stage, self.serial)
        sums = self.rows.reduce(passes.evaluate, query)
        value, upper, pull = sums["values"]
        worth = value - self.space.dot(sums["gradient"], V) if self.log else sums["flows"].sum()
        point = Point(query, sums, None, sums["gradient"], value, upper, worth, pull)
        self.complete(point)
        point.gradient = self.gradient(point, sums)
        return point

    def constant_model(self) -> tuple[np.ndarray, float]:
        """The best intercepts for ``W = 0``, and their loss, which no adversary can change."""
        shares = self.space.facts["classes"] / self.space.total
        K = len(shares)
        if not self.frame.bias:
            return np.zeros(K), np.log(K) if self.log else 1.0
        if self.log:
            return np.log(np.maximum(shares, 1e-20)), entr(shares).sum()
        return 1.0 * (shares > 0.5), min(1.0, 2 * (1 - shares.max()))

    def unshare(self, step: np.ndarray) -> np.ndarray:
        """Take out of ``step`` what the objective cannot see, lest rounding pile up there."""
        if len(step) > 1:
            flat = step[:, -1:] if self.sees_common else step
            flat -= flat.sum(axis=0) / len(step)
        return step

    def loss(self, V: np.ndarray) -> Loss:
        """The rows' loss in this stage."""
        if self.log:
            return Log(exact=self.smoothing.barrier > 0)
        return (Barrier if self.smoothing.barrier else Hinge)(self.smoothing)

    def complete(self, point: Point) -> None:
        """Add what does not come from the rows to the point's values."""

    def gradient(self, point: Point, sums: Sums) -> np.ndarray:
        """The whole gradient, against the reply that ``sums`` describes."""
        return sums["gradient"]

    def budget(self, point: Point, error: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of its budget the adversary needs to cancel ``error`` too, and what remains."""
        return 1.0, error

    def guide(self, point: Point) -> np.ndarray | None:
        """How the adversary moves the rows, as the checker's `Reply` describes it."""
        return None

    def add_hessian(self, point: Point, H: np.ndarray) -> None:
        """Add the adversary's curvature to ``H``, of shape ``(k, d + 1, k, d + 1)``."""

    def curvature(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """``Λ`` and ``r`` such that the bulk of that curvature is about ``Λ ⊗ diag(r)``."""
        return np.zeros((len(point.V),) * 2), np.zeros(point.V.shape[1] - 1)

    def ties(self, point: Point) -> Ties | None:
        """Its stiff part, if any."""
        return None

    def product(self, point: Point, W: np.ndarray) -> Any:
        """That curvature times the weights ``W``."""
        return 0.0


class FirstMoment(Objective):
    """The mean loss plus a penalty."""

    def __init__(
        self, rows: Rows, space: Space, frame: passes.Frame, log: bool, family: Family
    ) -> None:
        self.penalty = Penalty(family, frame.sigma, space)
        self.sees_common = family.kind == "norm"
        super().__init__(rows, space, frame, log)

    def smooth(self, smoothing: Smoothing, point: Point | None) -> None:
        super().smooth(smoothing, point)
        self.penalty.advance(smoothing, None if point is None else point.term)

    def complete(self, point: Point) -> None:
        point.term = term = self.penalty.evaluate(point.V[:, :-1])
        point.value += term.value
        point.upper += term.upper
        point.pull += term.pull

    def gradient(self, point: Point, sums: Sums) -> np.ndarray:
        gradient = sums["gradient"].copy()
        gradient[:, :-1] += self.penalty.gradient(point.term)
        return gradient

    def budget(self, point: Point, error: np.ndarray) -> tuple[float, np.ndarray]:
        return self.penalty.budget(point.term, error)

    def guide(self, point: Point) -> np.ndarray | None:
        if self.sees_common or len(point.V) == 1:
            return None
        return self.frame.sigma * point.term.lam[:, None] * point.term.norms.z

    def add_hessian(self, point: Point, H: np.ndarray) -> None:
        self.penalty.add_hessian(point.term, H)

    def curvature(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        return self.penalty.curvature(point.term)

    def ties(self, point: Point) -> Ties | None:
        return self.penalty.ties(point.term)

    def product(self, point: Point, W: np.ndarray) -> np.ndarray:
        return self.penalty.product(point.term, W)


class SecondMoment(Objective):
    """The mean worst-case hinge, which sees the weights through their Gram matrix in a metric."""

    def __init__(
        self, rows: Rows, space: Space, frame: passes.Frame, metric: np.ndarray | None
    ) -> None:
        super().__init__(rows, space, frame, log=False)
        self.piecewise, self.metric = False, metric
        self.largest = max(space.facts["max_sigma"], frame.sigma)
        if metric is not None:
            whitening = Whitening.of(metric)
            self.unroot, self.frozen = whitening.white, whitening.frozen
            self.root = whitening.root

    def barrier_pays(self, iteration: int) -> bool:
        K = self.frame.n_classes
        return K > 2 and iteration >= 40 + self.space.facts["rows"] * K**3 / 3000

    def loss(self, V: np.ndarray) -> Loss:
        if self.smoothing.barrier:
            return self._interior(Variance, V)
        return Square(self._distances(self._whiten(V[:, :-1])), self.smoothing.eps)

    def gradient(self, point: Point, sums: Sums) -> np.ndarray:
        gradient, W = sums["gradient"].copy(), point.V[:, :-1]
        moves = self._spread(sums) @ W
        gradient[:, :-1] += moves if self.metric is None else moves @ self.root @ self.root.T
        return gradient

    def budget(self, point: Point, error: np.ndarray) -> tuple[float, np.ndarray]:
        # The adversary makes the moves that would suit other weights, chosen to cancel the error.
        M = self._spread(point.sums)
        size = M.trace() + 1e-300
        common = size / len(M) ** 2 * (len(M) > 1)  # fills the null space of M
        change = np.linalg.solve(M + common + _RIDGE * size * np.eye(len(M)), error)
        if self.metric is not None:
            change = change @ self.unroot
        cancelled = M @ change if self.metric is None else M @ change @ self.root.T
        return self.stretch(point, self._whiten(point.V[:, :-1]) - change), error - cancelled

    def stretch(self, point: Point, U: np.ndarray) -> float:
        """The largest share of any row's budget that moves along ``U`` would take."""
        return np.max(self._distances(U) / self.guide(point))

    def guide(self, point: Point) -> np.ndarray:
        distances = self._distances(self._whiten(point.V[:, :-1]))
        return distances + 2 * self.smoothing.eps**2 / self.largest

    def add_hessian(self, point: Point, H: np.ndarray) -> None:
        M = self._spread(point.sums)
        if self.metric is None:
            np.einsum("jaka->jka", H)[..., :-1] += M[..., None]
        else:
            H[:, :-1, :, :-1] += M[:, None, :, None] * self.metric[:, None]
        if not self.smoothing.barrier:  # the quasi-Newton updates learn the rest, of low rank
            return
        K, W = len(H), np.pad(point.V[:, :-1], ((0, 0), (0, 1)))
        if self.metric is not None:
            W[:, :-1] = W[:, :-1] @ self.metric
        sums = self.rows.reduce(passes.couplings, point.query)
        mixed = sums["mixed"].reshape(K, K, K, -1).transpose(0, 3, 1, 2) @ W
        H += mixed + mixed.transpose(2, 3, 0, 1)
        H += np.einsum("jkml,ka,lb->jamb", sums["within"].reshape(4 * [K]), W, W, optimize=True)

    def curvature(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        ridge = np.ones(point.V.shape[1] - 1) if self.metric is None else self.metric.diagonal()
        return self._spread(point.sums), ridge

    def _spread(self, sums: Sums) -> np.ndarray:
        return sums["spread"][1:, 1:] if self.frame.n_classes == 2 else sums["spread"]

    def _interior(self, kind: type[Covariance], V: np.ndarray) -> Covariance:
        contrasts, smoothing = helmert(len(V)), self.smoothing
        U = contrasts @ self._whiten(V[:, :-1])
        U = np.pad(U, ((0, 0), (0, max(0, len(U) - U.shape[1]))))
        axes, lengths, _ = np.linalg.svd(U, full_matrices=False)
        mu = smoothing.barrier / len(V) or 0.01 * smoothing.eps
        return kind(contrasts.T @ axes, lengths**2, smoothing.eps, mu)

    def _whiten(self, W: np.ndarray) -> np.ndarray:
        return W if self.metric is None else W @ self.root

    def _distances(self, U: np.ndarray) -> np.ndarray:
        if len(U) == 1:
            return np.abs(self.space.cross(U, U)) * (1 - np.eye(2))
        U = U - U.sum(axis=0) / len(U)
        gram = self.space.cross(U, U)
        lengths = gram.diagonal()
        return np.maximum(lengths[:, None] + lengths - (gram + gram.T), 0.0)


class MatrixMoment(SecondMoment):
    """A bound on the whole covariance. With two classes it is `SecondMoment` in a metric."""

    def loss(self, V: np.ndarray) -> Loss:
        return self._interior(Covariance, V)

    def stretch(self, point: Point, U: np.ndarray) -> float:
        positions = self.guide(point)  # whose columns are orthogonal
        shares = (positions / np.vecdot(positions.T, positions.T)).T @ U
        return np.linalg.eigvalsh(shares @ shares.T)[-1]

    def guide(self, point: Point) -> np.ndarray:
        loss = cast(Covariance, point.query.loss)
        return loss.basis * np.sqrt(loss.eigenvalues + loss.eps**2 / self.largest)
