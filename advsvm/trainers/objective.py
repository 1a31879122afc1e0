"""The training objective, smoothed in stages, as the loop sees it.

A family is a subclass. Most start from `ClosedForm` or `Cancelling`, which supply the bounds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from scipy.special import entr

from advsvm.certify.families.candidate import Hints, Maximiser, Reply
from advsvm.spec.family import Family
from advsvm.trainers import passes, repairs
from advsvm.trainers.cholesky import MAX_FACTORED, rows_hessian
from advsvm.trainers.losses import Barrier, Hinge, Log, Loss
from advsvm.trainers.point import Detail, Point
from advsvm.trainers.ridge import Ridge
from advsvm.trainers.rows import MemoryRows, Rows
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space

State = dict[str, np.ndarray]
"""What one run leaves for a warm start of the next. Its values affect only speed."""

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


@dataclass(frozen=True)
class Setting:
    """A training problem, apart from its adversary."""

    rows: Rows
    space: Space
    frame: passes.Frame
    log: bool
    alpha: float
    tol: float


def has_part(state: State, key: str, shape: tuple[int, ...]) -> bool:
    """Whether ``state`` has this part, and for data of this shape."""
    return key in state and state[key].shape == shape


class Objective(Generic[Detail]):
    """The mean worst-case loss plus the ridge.

    A subclass must define the methods that raise `NotImplementedError`. The others have defaults
    that suit rows which do not move.
    """

    sees_common = False
    """Whether adding one vector to every class's weights changes the objective."""
    has_tails = False
    """Whether the adversary can reach any row's margin, however large, at a cost to the hinge."""
    max_factored = MAX_FACTORED
    estimates_hold = True
    """Whether a point's ``upper`` can be trusted to compare it with those of other stages."""
    passes_are_costly = False
    """Whether a pass over the rows costs about as much as a new direction."""
    closes_softly = False
    """Whether the lower bound comes from a closing stage (see ``stages.py``)."""
    matrix_free = True
    """Whether a step can be found without forming the Hessian."""

    def __init__(self, setting: Setting, family: Family) -> None:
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

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        """Whether it can train this, given that no earlier class of `OBJECTIVES` does."""
        raise NotImplementedError

    # ---- Values and gradients ----

    def reply(self, V: np.ndarray) -> Point[Detail]:
        """The values at ``V``, without the ridge."""
        raise NotImplementedError

    def moves(self, point: Point[Detail]) -> np.ndarray:
        """What the adversary's moves add to the gradient in the weights."""
        return np.zeros_like(point.V[:, :-1])

    def evaluate(self, V: np.ndarray) -> Point[Detail]:
        """The `reply` at ``V``, with the whole gradient and the ridge."""
        point = self.reply(V)
        point.gradient = self.whole_gradient(point)
        if self.ridge.alpha:
            ridge = self.space.dot(self.ridge.gradient(point.V), point.V) / 2
            point.value, point.upper = point.value + ridge, point.upper + ridge
            point.dual -= ridge
        return point

    def whole_gradient(self, point: Point[Detail]) -> np.ndarray:
        """Of the rows, their moves and the ridge."""
        gradient = point.sums["gradient"].copy()
        gradient[:, :-1] += self.moves(point)
        return gradient + self.ridge.gradient(point.V) if self.ridge.alpha else gradient

    def slack(self, point: Point[Detail]) -> float:
        """The part of the gap that is due to smoothing, which no descent in this stage closes."""
        return point.upper - point.dual - self.space.dot(point.gradient, point.V)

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

    # ---- Curvature ----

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

    def unshare(self, step: np.ndarray) -> np.ndarray:
        """Take out of ``step`` what the objective cannot see, lest rounding pile up there."""
        if len(step) > 1:
            mean = step.sum(axis=0) / len(step)
            if self.sees_common:
                mean[:-1] -= self.space.exposed(mean[:-1])
            step -= mean
        return step

    # ---- Stages ----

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
        """Whether a barrier repays its cost, after so many iterations without one."""
        return True

    # ---- Bounds ----

    def forecast(self, point: Point[Detail]) -> float:
        """A guess at what the checker would prove from this point's reply. It takes no pass."""
        raise NotImplementedError

    def may_prove(self, point: Point[Detail], target: float, ceiling: float) -> bool:
        """Whether a check is likely to prove ``target``. No true bound exceeds the ``ceiling``."""
        raise NotImplementedError

    def replies(self, point: Point[Detail]) -> Iterator[Reply]:
        """The reply at ``point`` as the checker takes it, after ever more costly repairs."""
        raise NotImplementedError

    def hints(self, point: Point[Detail] | None) -> Hints:
        """What the checker needs for a tight bound on the model, or on ``W = 0`` for None."""
        return Hints()

    @classmethod
    def maximiser(cls, family: Family) -> Maximiser | None:
        """The hint that serves for any model, if this family's upper bound needs one."""
        return None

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

    # ---- Warm starts ----

    def notes(self) -> State:
        """The multipliers as the run left them. Those of rows held elsewhere stay there."""
        if not (isinstance(self.rows, MemoryRows) and self.piecewise):
            return {}
        return {"replies": np.vstack([chunk.state["rows"].P for chunk in self.rows.chunks])}

    def resume(self, notes: State) -> None:
        """Anchor the multipliers at an earlier run's `notes`."""
        rows = self.rows
        if not isinstance(rows, MemoryRows):
            return
        if has_part(notes, "replies", (len(rows.whole.y), rows.n_classes)):
            cuts = np.cumsum([len(chunk.y) for chunk in rows.chunks])
            for chunk, masses in zip(rows.chunks, np.split(notes["replies"], cuts)):
                chunk.state["masses"] = masses.copy()
