"""An interval round each entry, and perhaps a pooled budget on the sizes of the entries' moves.

If entry ``j`` may rise by ``up_j`` and fall by ``down_j``, the piece of class ``k`` on a row with
label ``y`` is raised by ``Σ_j up_j gain[y, k, j] + down_j gain[k, y, j]``. The gains depend on the
model alone (``interval_gains.py``), so the rest is the plain loss. A pooled budget adds its price
to the objective, and that price is minimised out for each model.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from advsvm.certify.budget import RESERVE_SHARE
from advsvm.certify.families.candidate import Hints, Reply
from advsvm.spec.family import Family
from advsvm.trainers import repairs
from advsvm.trainers.cancelling import Cancelling
from advsvm.trainers.cholesky import MAX_WEIGHTS
from advsvm.trainers.families import interval_passes, interval_ties
from advsvm.trainers.families.class_slopes import net_inflow, slopes_of
from advsvm.trainers.families.interval_gains import Gains, ShareRule
from advsvm.trainers.families.interval_passes import IntervalQuery, Moves
from advsvm.trainers.families.pair_norms import add_products
from advsvm.trainers.families.pooled import Bracket
from advsvm.trainers.laplacians import cancelling_drops, column_laplacians
from advsvm.trainers.objective import Setting
from advsvm.trainers.point import Point
from advsvm.trainers.smoothing import Smoothing

FIRST_SIZE = 0.1
"""A guess at how far a piece is raised, and at the price, before there is a model."""

STIFFNESS, COLUMN_STIFFNESS = 0.5, 0.005
"""How far a slope moves its share: relative to the typical slope, and at least relative to the
column's own size. Like the blur, they took the fewest steps on the benchmark's data."""

FIRST_BLUR, MOST_BLUR, LEAST_BLUR = 0.05, 3.0, 1e-100
SHARPENING, MOST_BLURRING = 0.4, 3
"""The blur of `ShareRule.compliance` acts as a trust region. A full step sharpens it, and a short
step blurs it by as much as that step was cut."""

ALWAYS_FACTORED = 2000
"""With fewer weights, conjugate gradients cost more in steps than they save."""

MOST_RESERVE = 0.01
"""Otherwise the reserve is such that it lowers no piece by more than its share of ``tol``."""

MAX_PRICE_TRIALS, PRICE_ACCURACY, PRICE_LIMITS = 20, 0.03, (1e-12, 1e-3)
"""The budget may be missed by this share of the gradient's size, within those limits."""

FAINT_FLOW = 0.03
"""Two classes that exchange less than this share of the reserve of all mass are taken to be
separated. Their last masses fade too slowly to wait for, and the reserve makes up for them."""

REFINEMENTS = 3
"""Of the shares that cancel a gradient. Each gains most of the digits that are missing."""


@dataclass
class Detail:
    """The gains at a model, and what `_links` and `_coupling` work out once for its direction."""

    gains: Gains
    links: np.ndarray | None = None
    coupling: np.ndarray | None = None


IntervalPoint = Point[Detail]


class Intervals(Cancelling[Detail]):
    """``widths`` has the mean width of each column's intervals, which all hold their rows."""

    max_factored, closes_softly = MAX_WEIGHTS, True

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        if family.kind != "intervals":
            return False
        return not setting.rows.reduce(interval_passes.displaced)["displaced"]

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family)
        widths = self.rows.reduce(interval_passes.widths)["widths"] / self.space.total
        pooled = family.limits.pooled if family.limits else None
        self.newton, self.widths, self.pooled, self.blur = True, widths, pooled, FIRST_BLUR
        self.matrix_free = self.frame.n_classes * len(widths) > ALWAYS_FACTORED
        self.frozen = None if widths.all() else np.flatnonzero(widths == 0)
        self.costs = np.zeros(len(widths))
        if pooled is not None:
            self.costs = pooled.weights.absolute[0] / pooled.bound.item()
        self._last: IntervalPoint | None = None
        self._fall = 0.0  # as `ShareRule.clearing_price` takes it

    def smooth(self, smoothing: Smoothing, point: IntervalPoint | None) -> None:
        super().smooth(smoothing, point)
        radii, K = self.widths / 2, self.frame.n_classes
        # At first each entry goes half way, or as far as a pooled budget allows.
        anchor = np.full((K, K, len(radii)), 1 / max(self.costs @ self.widths, 2))
        size, reserve = FIRST_SIZE, 0.0
        if point is not None:
            anchor, allowed = point.detail.gains.shares, RESERVE_SHARE * self.tol
            size = (np.abs(slopes_of(point.V[:, :-1])) @ radii).max() + smoothing.eps
            if not self.ridge.alpha:  # which leaves no gradient to cancel
                at_stake = (np.abs(point.detail.gains.slopes) @ radii).max()
                reserve = allowed / max(at_stake, allowed / MOST_RESERVE)
        typical = STIFFNESS * len(radii) * radii / size
        own = COLUMN_STIFFNESS * self.space.scale[:-1] ** 2 / np.where(radii > 0, radii, 1.0)
        stiffness = smoothing.tau / smoothing.mass * np.maximum(typical, own)
        self.rule = ShareRule(self.costs, anchor, stiffness, reserve)
        self.blur = max(self.blur, FIRST_BLUR)

    def learn(self, length: float) -> None:
        super().learn(length)
        factor = SHARPENING if length >= 1 else 1 / max(length, 1 / MOST_BLURRING)
        self.blur = min(max(self.blur * factor, LEAST_BLUR), MOST_BLUR)

    def distance(self, point: IntervalPoint, upper: float) -> float:
        """The forecast says nothing until the very end."""
        return abs(self.slack(point)) + min(point.promise, self.tol)

    def barrier_pays(self, iteration: int) -> bool:
        return False

    # ---- Values ----

    def reply(self, V: np.ndarray) -> IntervalPoint:
        return self._at_price(V, 0.0) if self.pooled is None else self._at_best_price(V)

    def moves(self, point: IntervalPoint) -> np.ndarray:
        return net_inflow(point.sums["capacities"] * point.detail.gains.shares)

    def _at_price(self, V: np.ndarray, price: float) -> IntervalPoint:
        gains = self.rule.gains(V[:, :-1], price)
        self.serial += 1
        tables = np.maximum(gains.slopes, 0), gains.values, gains.shares, self.costs
        query = IntervalQuery(self.frame, V, self.plain_loss(), self.stage, self.serial, *tables)
        point = self.pass_over(query, Detail(gains))
        capacities = point.sums["capacities"]
        point.value += price
        point.upper += price
        point.proximal += np.vdot(capacities, gains.shares * gains.slopes - gains.values)
        if self.log:
            point.dual -= np.vdot(capacities, gains.values)
        return point

    def _at_best_price(self, V: np.ndarray) -> IntervalPoint:
        """The shares' answer to a price is known, and the masses' is learnt as a secant's slope.

        `PooledPrice` knows neither, and its logarithms cannot reach a price of zero.
        """
        price = FIRST_SIZE if self._last is None else self._next_price(V, self._last)
        bracket, last = Bracket(), None
        for _ in range(MAX_PRICE_TRIALS):
            self._last = point = self._at_price(V, price)
            capacities, shares = point.sums["capacities"], point.detail.gains.shares
            if last is not None and (rise := price - last.detail.gains.price):
                lost = self.rule.spent(last.sums["capacities"] - capacities, shares)
                self._fall = max(lost / rise, 0.0)
            miss = self.rule.spent(capacities, shares) - 1
            bracket.narrow(price, miss)
            allowed = PRICE_ACCURACY * self.space.size(self.whole_gradient(point))
            is_narrow = bracket.high <= np.nextafter(bracket.low, np.inf)
            if not abs(miss) > np.clip(allowed, *PRICE_LIMITS) or is_narrow:
                break
            if bracket.high == 0:  # the intervals alone keep the adversary within its budget
                break
            price, last = bracket.safeguarded(self._next_price(V, point)), point
        return point

    def _next_price(self, V: np.ndarray, known: IntervalPoint) -> float:
        capacities, price = known.sums["capacities"], known.detail.gains.price
        return self.rule.clearing_price(V[:, :-1], capacities, price, self._fall)

    # ---- Curvature ----

    def rows_hessian(self, point: IntervalPoint) -> np.ndarray:
        return self.rows.reduce(interval_ties.hessian, point.query)["hessian"]

    def add_hessian(self, point: IntervalPoint, H: np.ndarray) -> None:
        np.einsum("jaka->ajk", H)[:-1] += self._column_hessians(point)
        if (coupling := self._coupling(point)) is not None:
            add_products(H, -coupling.reshape(1, -1), coupling.reshape(1, -1))

    def loss_product(self, point: IntervalPoint, U: np.ndarray) -> np.ndarray:
        image = self.rows.reduce(interval_ties.product, point.query, U, 0.0)["model"]
        image[:, :-1] += net_inflow(self._links(point) * slopes_of(U[:, :-1]))
        if (coupling := self._coupling(point)) is not None:
            image -= coupling * np.vdot(coupling, U)
        return image

    def curvature(self, point: IntervalPoint) -> tuple[np.ndarray, np.ndarray]:
        by_column = self._column_hessians(point)
        sizes = np.einsum("jkk->j", by_column) + 1e-300
        return by_column.mean(axis=0), sizes / sizes.mean()

    def _links(self, point: IntervalPoint) -> np.ndarray:
        """The curvature in each slope, at fixed masses."""
        if point.detail.links is None:
            compliance = self.rule.compliance(point.detail.gains, self.blur)
            point.detail.links = point.sums["capacities"] * compliance
        return point.detail.links

    def _column_hessians(self, point: IntervalPoint) -> np.ndarray:
        k = len(point.V)
        return column_laplacians(self._links(point))[:, -k:, -k:]

    def _coupling(self, point: IntervalPoint) -> np.ndarray | None:
        """The vector whose outer product the Hessian loses when a positive price is eliminated."""
        if point.detail.coupling is None and point.detail.gains.price > 0:
            sums = self.rows.reduce(interval_ties.product, point.query, np.zeros_like(point.V), 1.0)
            links = self._links(point) * self.costs
            sums["model"][:, :-1] -= net_inflow(links)
            curvature = sums["price"] + links.sum(axis=(0, 1)) @ self.costs
            point.detail.coupling = sums["model"] / np.sqrt(curvature + 1e-300)
        return point.detail.coupling

    # ---- Bounds ----

    def may_prove(self, point: IntervalPoint, target: float, ceiling: float) -> bool:
        return point.dual >= target and target <= self.forecast(point) <= ceiling

    def budget(self, point: IntervalPoint, error: np.ndarray) -> tuple[float, np.ndarray]:
        capacities, shares = point.sums["capacities"], point.detail.gains.shares
        if self.ridge.alpha:
            return self.rule.spent(capacities, shares), error
        capacities = capacities * self._linked(point)[:, :, None]
        change = _cancelling(capacities, shares, error)
        shares, rest = shares + change, error + net_inflow(capacities * change)
        is_inside = shares.min() >= 0 and shares.max() <= 1
        return self.rule.spent(capacities, shares) if is_inside else np.inf, rest

    def replies(self, point: IntervalPoint) -> Iterator[Reply]:
        """The checker cannot leave a support, so the gradient is cancelled here, to rounding."""
        query, shares = cast(IntervalQuery, point.query), point.detail.gains.shares
        moves = Moves(query, self._repair(point), shares, np.zeros_like(shares))
        if not self.ridge.alpha:
            sums = self.rows.reduce(interval_passes.repaired_sums, query, moves.repair)
            unmoved, capacities = sums["gradient"][:, :-1], sums["capacities"]
            for _ in range(REFINEMENTS):
                error = unmoved + net_inflow(capacities * shares)
                shares = np.clip(shares + _cancelling(capacities, shares, error), 0, 1)
            # Where a rise and a fall nearly cancel, their shares have too few digits to do so.
            moves = moves._replace(shares=shares)
            sums = self.rows.reduce(interval_passes.push_sums, moves)
            error = unmoved + net_inflow(sums["pushes"])
            moves = moves._replace(trim=cancelling_drops(sums["sizes"], error))
        # The checker hands back the trainer's own chunks, which have a state.
        masses: Callable = partial(repairs.masses, query, moves.repair)
        yield Reply(masses, pushes=cast(Callable, partial(interval_passes.pushes, moves)))

    def hints(self, point: IntervalPoint | None) -> Hints:
        if point is None or self.pooled is None:
            return Hints()
        slopes, price = point.detail.gains.slopes, point.detail.gains.price
        duals = partial(interval_passes.duals, slopes, price / self.pooled.bound.item())
        return Hints(duals=cast(Callable, duals))

    def _linked(self, point: IntervalPoint) -> np.ndarray:
        flows = point.sums["flows"]
        return flows + flows.T > FAINT_FLOW * self.rule.reserve * flows.sum()

    def _repair(self, point: IntervalPoint) -> repairs.Repair:
        """Balance the masses, and tilt them in columns where two linked classes have no room."""
        linked, capacities = self._linked(point), point.sums["capacities"]
        repair = repairs.balanced(point.sums["flows"] * linked, self.frame)
        repair = replace(repair, keep=repair.keep * linked)
        room = capacities + capacities.transpose(1, 0, 2)
        tight = np.flatnonzero((room[linked] == 0).any(axis=0))
        if self.ridge.alpha or not self.may_tilt(point, tight):
            tight = tight[:0]
        moved = point.gradient - point.sums["gradient"]
        # Without such columns, the tiny masses that are dropped must fit into the reserve.
        spare = self.tol if len(tight) else self.rule.reserve * point.sums["flows"].sum()
        return repairs.tilted(self.rows, point.query, repair, tight, moved, spare)


def _cancelling(capacities: np.ndarray, shares: np.ndarray, error: np.ndarray) -> np.ndarray:
    """A change of the shares that cancels ``error``. One that is near a limit changes little."""
    room = shares * (1 - shares)
    return room * cancelling_drops(capacities * room, error)
