"""The training objective, smoothed in stages, as the loop sees it. A family subclasses it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy.special import entr

from advsvm.certify.budget import SPARE_BUDGET_SHARE
from advsvm.certify.families.candidate import Hints, Reply
from advsvm.trainers import passes, repairs
from advsvm.trainers.cholesky import MAX_FACTORED, rows_hessian
from advsvm.trainers.losses import Barrier, Hinge, Log, Loss
from advsvm.trainers.ridge import Ridge
from advsvm.trainers.rows import Rows, Sums
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space

Detail = TypeVar("Detail")

NEGLIGIBLE_GRADIENT = 1e-9
"""On features of size one, tilting the masses can cancel so much without any help from moves."""

LEAST_SHARE = 1e-20
"""Stands in for the weight of a class that has none, whose logarithm would be infinite."""

FIRST_EAGERNESS, EAGERNESS = 0.15, 0.7
"""A stage ends when a step promises less than this share of what the next stage would gain. The
first stage is solved better, since its anchors are arbitrary."""

SHARPENING = 0.3
"""What a full step does to the blur of the Hessian."""

RISE_AFTER = {1: 1.5, 2: 1.0}
LEAST_RISE = 0.5
"""The level rises faster after a stage that took only so many steps."""


class Ties(NamedTuple):
    """Stiff directions ``A[r] ⊗ z[r]``, and the curvature among them."""

    A: np.ndarray
    z: np.ndarray
    stiffness: np.ndarray


@dataclass
class Point(Generic[Detail]):
    """A model, with the smoothed objective there and the adversary's reply."""

    query: passes.Query
    sums: Sums
    detail: Detail
    """What the family keeps of its own part of the reply."""
    gradient: np.ndarray
    value: float
    upper: float
    """An estimate of the true objective."""
    dual: float
    """Against the reply, any model loses at least this plus ``<gradient, model>``."""
    proximal: float
    """What the reply pays for leaving its anchors."""
    promise: float = np.inf
    """Of the step that led here: the fall along it, to first order."""

    @property
    def V(self) -> np.ndarray:
        return self.query.V

    @property
    def lost(self) -> bool:
        """Whether some chunk had lost its state."""
        return self.sums["lost"] > 0


@dataclass(frozen=True)
class Setting:
    """A training problem, apart from its adversary."""

    rows: Rows
    space: Space
    frame: passes.Frame
    log: bool
    alpha: float
    tol: float


class Objective(Generic[Detail]):
    """The mean loss with no adversary, and the ridge.

    A family overrides the methods in the second half. The least it gives is `reply`, `moves`,
    `add_hessian` and `budget`.
    """

    sees_common = False
    """Whether adding one vector to every class's weights changes the objective."""
    has_tails = False
    """Whether the adversary can reach any row's margin, however large, at a cost to the hinge."""
    max_factored = MAX_FACTORED
    estimates_hold = True
    """Whether a point's ``upper`` can be trusted to compare it with those of other stages."""
    passes_are_dear = False
    """Whether a pass over the rows costs about as much as a new direction."""
    closes_softly = False
    """Whether the lower bound comes from a closing stage (see ``stages.py``)."""
    matrix_free = True
    """Whether a step can be found without forming the Hessian."""

    def __init__(self, setting: Setting) -> None:
        self.rows, self.space, self.frame = setting.rows, setting.space, setting.frame
        self.log, self.tol = setting.log, setting.tol
        self.ridge = Ridge(setting.alpha, setting.space)
        self.piecewise = not self.log
        """Whether the loss is the hinge's augmented Lagrangian, which is piecewise quadratic."""
        self.newton = self.piecewise
        """Whether to take Newton's steps, and not quasi-Newton ones."""
        self.frozen = None if self.space.noisy is None else np.flatnonzero(~self.space.noisy)
        """Where there is no noise, if there is some elsewhere: as `repairs.tilted` takes it."""
        self.stage = self.serial = 0
        self.smoothing = Smoothing()

    def evaluate(self, V: np.ndarray) -> Point[Detail]:
        return self.completed(self.reply(V))

    def slack(self, point: Point[Detail]) -> float:
        """The part of the gap that is due to smoothing, which no descent in this stage closes."""
        return point.upper - point.dual - self.space.dot(point.gradient, point.V)

    def completed(self, point: Point[Detail]) -> Point[Detail]:
        """With the whole gradient, and the ridge."""
        point.gradient = self.whole_gradient(point)
        if self.ridge.alpha:
            ridge = self.space.dot(self.ridge.gradient(point.V), point.V) / 2
            point.value, point.upper = point.value + ridge, point.upper + ridge
            point.dual -= ridge
        return point

    def pass_over_rows(self, V: np.ndarray, loss: Loss, detail: Detail) -> Point[Detail]:
        """The rows' own part of a point."""
        self.serial += 1
        return self.pass_over(passes.Query(self.frame, V, loss, self.stage, self.serial), detail)

    def pass_over(self, query: passes.Query, detail: Detail) -> Point[Detail]:
        """The same for a family's own kind of query."""
        sums, V = self.rows.reduce(passes.evaluate, query), query.V
        value, upper, proximal = sums["values"]
        dual = value - self.space.dot(sums["gradient"], V) if self.log else sums["flows"].sum()
        return Point(query, sums, detail, sums["gradient"], value, upper, dual, proximal)

    def plain_loss(self) -> Loss:
        """The loss of a row that does not move, as smoothed in this stage."""
        if self.log:
            return Log(exact=self.smoothing.barrier > 0)
        return (Barrier if self.smoothing.barrier else Hinge)(self.smoothing)

    def constant_model(self) -> tuple[np.ndarray, float]:
        """The best intercepts for ``W = 0``, and their loss, which no adversary can change."""
        shares = self.space.facts["classes"] / self.space.total
        K = len(shares)
        if not self.frame.bias:
            return np.zeros(K), np.log(K) if self.log else 1.0
        if self.log:
            return np.log(np.maximum(shares, LEAST_SHARE)), entr(shares).sum()
        return 1.0 * (shares > 0.5), min(1.0, 2 * (1 - shares.max()))

    def unshare(self, step: np.ndarray) -> np.ndarray:
        """Take out of ``step`` what the objective cannot see, lest rounding pile up there."""
        if len(step) > 1:
            mean = step.sum(axis=0) / len(step)
            if self.sees_common:
                mean[:-1] -= self.space.exposed(mean[:-1])
            step -= mean
        return step

    def hessian(self, point: Point[Detail]) -> np.ndarray:
        """The upper blocks of the Hessian, of shape ``(k, d + 1, k, d + 1)``."""
        H = self.rows_hessian(point)
        self.add_hessian(point, H)
        if self.ridge.alpha:
            self.ridge.add_hessian(H)
        return H

    def product(self, point: Point[Detail], U: np.ndarray) -> np.ndarray:
        """The Hessian times ``U``."""
        image = self.loss_product(point, U)
        return image + self.ridge.gradient(U) if self.ridge.alpha else image

    def forecast(self, point: Point[Detail]) -> float:
        """A guess at what the checker would prove from this point's reply. It takes no pass."""
        imbalance = point.gradient[:, -1:]
        error = (point.gradient - imbalance * self.space.mean)[:, :-1]
        dual = point.dual - 0.5 * np.abs(imbalance).sum()
        if self._is_negligible(error):
            return float(dual)
        share, rest = self.budget(point, error)
        if self._is_negligible(rest):
            return float(dual / max(share, 1.0))
        if self.ridge.alpha:  # which absorbs a slope for the price of its square
            charge = self.space.inner(rest, rest).sum() / (2 * self.ridge.alpha)
            return float((dual - charge) / max(share, 1.0))
        # Tilting the masses cancels the rest, and leaves an error as large for the moves.
        size = self._size(self.moves(point))
        return float(dual / (max(share, 1.0) + self._size(rest) / size)) if size else 0.0

    def may_prove(self, point: Point[Detail], target: float, ceiling: float) -> bool:
        """Whether the reply is worth a check, by ever closer and dearer guesses at its bound."""
        if not (point.dual >= target and (hoped := self.forecast(point)) >= target):
            return False
        # With axes a check costs only a few passes. But a guess above the ceiling is wrong.
        if self.space.has_axes and hoped <= ceiling:
            return True
        return self._closer_forecast(point) >= target

    def _closer_forecast(self, point: Point[Detail]) -> float:
        """A guess that counts what balancing the classes does to the gradient, in one pass."""
        repair = repairs.balanced(point.sums["flows"], self.frame)
        sums = self.rows.reduce(repairs.repaired_sums, point.query, repair)
        change = 0.0 if self.log else sums["flows"].sum() - point.sums["flows"].sum()
        repaired = replace(point, sums=sums, dual=point.dual + change)
        repaired.gradient = self.whole_gradient(repaired)
        return self.forecast(repaired)

    def replies(self, point: Point[Detail]) -> Iterator[Reply]:
        """The reply at ``point`` as the checker takes it, after ever dearer repairs."""
        repair, directions = repairs.balanced(point.sums["flows"], self.frame), self.frozen
        width = point.V.shape[1]
        if directions is None or self.ridge.alpha:
            yield self._proposal(point, repair)
        if directions is None and self._is_negligible(point.gradient[:, :-1]):
            directions = np.arange(width - 1)
        if directions is not None and self.may_tilt(point, directions):
            # The moves go on cancelling what they did, less a part that is worth a share of tol.
            others = point.gradient - point.sums["gradient"]
            worth, spare = (
                self.space.dot(self._padded(self.moves(point)), point.V),
                SPARE_BUDGET_SHARE * self.tol,
            )
            others[:, :-1] -= self.moves(point) * (spare / max(worth, spare))
            repair = repairs.tilted(self.rows, point.query, repair, directions, others, self.tol)
            yield self._proposal(point, repair)

    def diverges(self, point: Point[Detail]) -> bool:
        """Whether larger weights along the frozen directions would always do better.

        If a row's loss falls for ever as its margin grows, each of its masses is positive. A finite
        optimum balances such masses, so there is none if balancing them empties some.
        """
        if self.ridge.alpha or self.frozen is None or not (self.log or self.has_tails):
            return False
        may_tilt = self.may_tilt(point, self.frozen)
        return may_tilt and repairs.empties(self.rows, point.query, self.frozen)

    def may_tilt(self, point: Point[Detail], directions: np.ndarray) -> bool:
        """Whether `repairs.tilted` can afford so many directions."""
        return self.space.has_axes and len(point.V) * (directions.shape[-1] + 1) <= MAX_FACTORED

    def _proposal(self, point: Point[Detail], repair: repairs.Repair) -> Reply:
        masses: Callable = partial(repairs.masses, point.query, repair)
        return Reply(masses, self.guide(point))

    def whole_gradient(self, point: Point[Detail]) -> np.ndarray:
        """Of the rows, their moves and the ridge."""
        gradient = point.sums["gradient"].copy()
        gradient[:, :-1] += self.moves(point)
        return gradient + self.ridge.gradient(point.V) if self.ridge.alpha else gradient

    def _size(self, weights: np.ndarray) -> float:
        return self.space.size(self._padded(weights))

    @staticmethod
    def _padded(weights: np.ndarray) -> np.ndarray:
        """As a model, with zero intercepts."""
        padded = np.zeros((len(weights), weights.shape[1] + 1))
        padded[:, :-1] = weights
        return padded

    def _is_negligible(self, gradient: np.ndarray) -> bool:
        return self._size(gradient) <= min(NEGLIGIBLE_GRADIENT, self.tol)

    # ---- What a family overrides ----

    def first_model(self, V: np.ndarray) -> np.ndarray:
        """Where a run starts that is given ``V``."""
        return V

    def smooth(self, smoothing: Smoothing, point: Point[Detail] | None) -> None:
        """Start a stage, anchored at ``point``."""
        self.stage, self.smoothing = self.stage + 1, smoothing

    def rise(self, point: Point[Detail], promise: float, slack: float, steps: int) -> float:
        """How far the level is to rise, or zero if this stage is not settled yet.

        The last step promised so much, and ``slack`` is the part of the gap that is due to the
        smoothing. The stage has taken so many ``steps``.
        """
        eagerness = EAGERNESS if self.smoothing.level or self.log else FIRST_EAGERNESS
        settled = promise <= eagerness * min(slack, point.proximal)
        return RISE_AFTER.get(steps, LEAST_RISE) if settled else 0.0

    def learn(self, length: float) -> None:
        """Take note of a step, which was ``length`` times its direction."""
        self.smoothing.blur *= SHARPENING if length >= 1 else 1.0

    def distance(self, point: Point[Detail], upper: float) -> float:
        """About how far the run is from its end, by which its progress is judged."""
        return upper - self.forecast(point)

    def barrier_pays(self, iteration: int) -> bool:
        """Whether a barrier is worth its cost, after so many iterations without one."""
        return True

    def reply(self, V: np.ndarray) -> Point[Detail]:
        """The values at ``V``, without the ridge."""
        raise NotImplementedError

    def moves(self, point: Point[Detail]) -> np.ndarray:
        """What the adversary's moves add to the gradient in the weights."""
        return np.zeros_like(point.V[:, :-1])

    def budget(self, point: Point[Detail], error: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of its budget the adversary needs to cancel ``error`` too, and what remains."""
        return 1.0, error

    def guide(self, point: Point[Detail]) -> np.ndarray | None:
        """How the adversary moves the rows, as the checker's `Reply` describes it."""
        return None

    def hints(self, point: Point[Detail] | None) -> Hints:
        """What the checker needs for a tight bound on the model, or on ``W = 0`` for None."""
        return Hints()

    def rows_hessian(self, point: Point[Detail]) -> np.ndarray:
        """The part of `hessian` that comes from the masses, for rows that do not move."""
        return rows_hessian(self.rows.reduce(passes.hessian, point.query)["grams"], len(point.V))

    def add_hessian(self, point: Point[Detail], H: np.ndarray) -> None:
        """Add the part that comes from the moves."""

    def loss_product(self, point: Point[Detail], U: np.ndarray) -> np.ndarray:
        """Both parts times ``U``. Only Newton's steps need it."""
        return self.rows.reduce(passes.product, point.query, U)["product"]

    def curvature(self, point: Point[Detail]) -> tuple[np.ndarray, np.ndarray]:
        """``Λ`` and ``r`` such that the bulk of the moves' part is about ``Λ ⊗ diag(r)``."""
        return np.zeros((len(point.V),) * 2), np.zeros(point.V.shape[1] - 1)

    def ties(self, point: Point[Detail]) -> Ties | None:
        """The few directions in which it is far stiffer than that."""
        return None


class Unopposed(Objective[None]):
    """An adversary that has no budget."""

    def reply(self, V: np.ndarray) -> Point[None]:
        return self.pass_over_rows(V, self.plain_loss(), None)
