"""Training under `Limits`: an interval for each entry, and budgets on sums of costs.

No formula gives a row's worst case, so each row solves its own (``row_solver.py``). A stage anchors
its masses and its moves, and Newton's method runs on the sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, cast

import numpy as np
from scipy.special import entr

from advsvm.certify.budget import RESERVE_SHARE, SPARE_BUDGET_SHARE
from advsvm.certify.families.candidate import Hints, Reply, RowDuals
from advsvm.spec.limits import Limits
from advsvm.trainers import passes, repairs
from advsvm.trainers.design import Design
from advsvm.trainers.families import row_hessian
from advsvm.trainers.families.second_moment import SecondMoment
from advsvm.trainers.search import line_search
from advsvm.trainers.stages import Stages
from advsvm.trainers.steps import exact_inverse
from advsvm.trainers.families.pair_norms import add_products
from advsvm.trainers.families.pooled import PooledPrice
from advsvm.trainers.families.row_dual import Stage
from advsvm.trainers.families.row_solver import FIRST_PRICE, Batch, Pieces, RowSolver, Strategy, cooled
from advsvm.trainers.losses import Hinge, Log, RowState
from advsvm.trainers.objective import Objective, Point, Setting
from advsvm.trainers.rows import Chunk, Sums
from advsvm.trainers.smoothing import Smoothing

TUNE = dict(T0=0.3, Tr=0.55, E0=0.003, Er=0.5, Tmin=1e-4, Emin=1e-9, settled=0.05, acc=1e-5, faint=1e-4, PT=0.1, PE=0.001, mix=1e-3, warm=20, rise=1.0, least=1e-4, blur=1.0, up=2.0, down=0.5, bmax=10.0)

MAX_WEIGHTS = 10_000
"""Every step factors the Hessian, which for so many weights takes 800 MB and ten seconds."""

MAX_BALANCING_STEPS = 30


class Progress(NamedTuple):
    """A chunk's ``strategy``, and its ``anchor`` in some ``stage``."""

    stage: int
    anchor: Strategy
    strategy: Strategy


@dataclass(frozen=True)
class RowQuery(passes.Query):
    """``smoothing`` is for each row's problem, and ``price`` is that of the pooled budget."""

    smoothing: Stage
    price: float

    key: ClassVar[str] = "descent"
    """Where a chunk keeps its `Progress`."""

    def start(self, chunk: Chunk, rows: RowState) -> Progress:
        """Where the chunk stands in this query's stage."""
        if self.key not in chunk.state:
            masses = rows.P + TUNE["mix"]
            first = solver_of(chunk).start(masses / masses.sum(axis=1, keepdims=True))
            chunk.state[self.key] = Progress(-1, first, first)
        progress = chunk.state[self.key]
        if progress.stage == self.stage:
            return progress
        return Progress(self.stage, self.as_anchor(progress.strategy), progress.strategy)

    def as_anchor(self, strategy: Strategy) -> Strategy:
        """The log-loss is a softmax that weighs all pieces alike."""
        is_log = isinstance(self.loss, Log)
        return strategy._replace(masses=np.ones_like(strategy.masses)) if is_log else strategy

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        solver, progress, is_log = solver_of(chunk), self.start(chunk, rows), isinstance(self.loss, Log)
        pieces, weights = pieces_of(self.V, rows, solver), rows.weights
        strategy, values = solver.solve(
            pieces, progress.anchor, progress.strategy, self.smoothing, self.price, weights
        )
        chunk.state[self.key], rows.P = progress._replace(strategy=strategy), strategy.masses
        entropy = entr(rows.P).sum(axis=1) if is_log else np.zeros(len(weights))
        earned = values.earned + entropy + self.price * (1 - values.spent)
        upper = earned + (values.gap_of_moves if is_log else values.gap)
        pushes = values.pushes.sum(axis=0) - values.pushes.sum(axis=1)  # to a class, from the label
        return {
            "values": np.array([values.smoothed, upper, earned - values.smoothed]) @ weights,
            "pushes": solver.widened(pushes[-len(self.V) :]),
            "spent": values.spent @ weights,
            "evaluations": values.evaluations @ weights,
            "entropy": entropy @ weights,
            **passes.linearised(self, rows, design),
        }


@dataclass(frozen=True)
class BalancingQuery(RowQuery):
    """A stage to the side of the run, anchored at its reply to the query ``origin``.

    Each new ``stage`` of these keeps that anchor, but empties the masses that are fading.
    """

    origin: RowQuery
    least: float

    key: ClassVar[str] = "balancing"

    def start(self, chunk: Chunk, rows: RowState) -> Progress:
        if RowQuery.key not in chunk.state:
            chunk.state[RowQuery.key] = self.origin.start(chunk, rows)
        first = chunk.state[RowQuery.key].strategy
        if chunk.state.get("origin") != self.origin.serial:
            chunk.state.update(origin=self.origin.serial, balancing=Progress(-1, self.as_anchor(first), first))
        progress = chunk.state[self.key]
        if progress.stage == self.stage:
            return progress
        chunk.state[self.key] = progress
        fading = self.fading(chunk)
        anchor = progress.anchor._replace(masses=np.where(fading, 0.0, progress.anchor.masses))
        return Progress(self.stage, anchor, progress.strategy)

    def reply(self, chunk, rows, design):
        sums = super().reply(chunk, rows, design)
        return {**sums, 'fading': np.count_nonzero(self.fading(chunk) & (rows.P > 0))}

    def fading(self, chunk):
        now, first = chunk.state[self.key].strategy.masses, chunk.state[RowQuery.key].strategy.masses
        return (now < self.least) | ((now < 0.01 * first) & (now < 1e-4))


def solver_of(chunk: Chunk) -> RowSolver:
    if "solver" not in chunk.state:
        assert chunk.limits is not None
        chunk.state["solver"] = RowSolver.of(chunk.limits)
    return chunk.state["solver"]


def pieces_of(V: np.ndarray, rows: RowState, solver: RowSolver) -> Pieces:
    W = V[:, solver.columns]
    W = W if len(W) > 1 else np.vstack([np.zeros_like(W), W])
    return Pieces(rows.S, np.ascontiguousarray(W - W[:, None]), rows.labels)


class Budgets(Objective[np.ndarray | None]):
    """A point's detail is what the pooled price takes from the Hessian, if there is one."""

    matrix_free, max_factored, estimates_hold = False, MAX_WEIGHTS, False

    def __init__(self, setting: Setting, limits: Limits) -> None:
        super().__init__(setting)
        self.piecewise, self.newton, self.setting = False, True, setting
        self.blur = TUNE['blur']
        self.price = PooledPrice(FIRST_PRICE) if limits and limits.pooled else None

    def first_model(self, V: np.ndarray) -> np.ndarray:
        """A few cheap steps against round noise of about the same size come close."""
        if V.any():
            return V
        variance = self.rows.reduce(_variance)["variance"] / self.space.total
        frame = replace(self.frame, sigma=max(variance, 1e-4 * np.sum(self.space.scale[:-1] ** 2)))
        proxy = SecondMoment(replace(self.setting, frame=frame, log=False), None)
        stages = Stages(proxy, V)
        for _ in range(TUNE["warm"]):
            stages.step(0.01)
        self.stage, self.serial = proxy.stage, proxy.serial
        return stages.point.V

    def barrier_pays(self, iteration: int) -> bool:
        return False

    def smooth(self, smoothing: Smoothing, point: Point | None) -> None:
        super().smooth(smoothing, point)
        level = smoothing.level
        temperature = max(TUNE["T0"] * TUNE["Tr"] ** level, TUNE["Tmin"])
        eps = max(TUNE["E0"] * TUNE["Er"] ** level, TUNE["Emin"])
        self.rows_stage = Stage(1.0 if self.log else temperature, eps, TUNE["least"], TUNE["faint"] * temperature / TUNE["T0"], 0.0, TUNE["acc"] * eps)

    def rise(self, point: Point, promise: float, slack: float, steps: int) -> float:
        return TUNE["rise"] if promise <= TUNE["settled"] * slack else 0.0

    def reply(self, V: np.ndarray) -> Point[np.ndarray | None]:
        loss = Log(exact=True) if self.log else Hinge(self.smoothing)

        def at(price: float) -> tuple[Point[np.ndarray | None], float, np.ndarray]:
            point = self._at(RowQuery(self.frame, V, loss, self.stage, 0, self.rows_stage, price))
            return point, point.sums["spent"], point.gradient

        if self.price is None:
            return at(0.0)[0]
        point = self.price.settle(at, self.rows_stage.eps * 0.1)
        return replace(point, detail=self.price.coupling)

    def _at(self, query: RowQuery) -> Point[np.ndarray | None]:
        self.serial += 1
        query = replace(query, serial=self.serial)
        sums = self.rows.reduce(passes.evaluate, query)
        value, upper, proximal = sums["values"]
        dual = sums["entropy"] if self.log else sums["flows"].sum()
        dual += query.price * (1 - sums["spent"])
        gradient = sums["gradient"] + np.pad(sums["pushes"], ((0, 0), (0, 1)))
        return Point(query, sums, None, gradient, value, upper, dual, proximal)

    def moves(self, point: Point) -> np.ndarray:
        return point.sums["pushes"]

    def forecast(self, point: Point) -> float:
        """Balancing the reply costs about what the last step promised."""
        return point.dual + self.space.dot(point.gradient, point.V) - point.promise

    def may_prove(self, point: Point, target: float, ceiling: float) -> bool:
        return self.forecast(point) >= target

    def replies(self, point: Point) -> Iterator[Reply]:
        """One more stage, anchored at the reply, but smoothed far more.

        Its reply is no worse, and its gradient has so little noise that Newton's method brings it
        down to rounding.
        """
        origin = cast(RowQuery, point.query)
        least = repairs.least_mass(self.tol, self.frame.n_classes)
        stage = Stage(1.0 if self.log else TUNE["PT"], TUNE["PE"], 0.0, least / 10, 0.0, 1e-20)
        query = BalancingQuery(self.frame, point.V, origin.loss, 0, 0, stage, origin.price, origin, least)
        side = Balancing(self.setting, query)
        side.serial, last = self.serial, np.inf
        point = side.evaluate(point.V)
        for _ in range(MAX_BALANCING_STEPS):
            size = self.space.size(point.gradient)
            if TUNE.get("v"): print("     bal", size, point.dual, point.sums["evaluations"], side.serial, point.sums['fading'])
            if size < 1e-15 or 1e-12 > size > last / 4:
                break
            last, damping = size, (1e-2 * size + 1e-9) * self.space.scale**2
            point, length = line_search(side, point, -exact_inverse(side, point, damping)(point.gradient))
            if point.sums['fading']:
                side.stage += 1
                point = side.evaluate(point.V)
        self.serial = side.serial
        final = cast(RowQuery, point.query)
        yield Reply(partial(_masses, final), pushes=partial(_pushes, final))

    def hints(self, point: Point | None) -> Hints:
        if point is None:
            return Hints()
        return Hints(duals=partial(_duals, cast(RowQuery, point.query), SPARE_BUDGET_SHARE * self.tol))

    def rows_hessian(self, point: Point) -> np.ndarray:
        query = cast(RowQuery, point.query)
        query = replace(query, smoothing=query.smoothing._replace(blur=self.blur))
        return self.rows.reduce(_hessian, query)["hessian"]

    def learn(self, length: float) -> None:
        self.blur = self.blur * TUNE["down"] if length >= 1 else min(self.blur * TUNE["up"], TUNE["bmax"])

    def add_hessian(self, point: Point, H: np.ndarray) -> None:
        if point.detail is not None:
            add_products(H, -point.detail.reshape(1, -1), point.detail.reshape(1, -1))


class Balancing(Budgets):
    def __init__(self, setting: Setting, query: BalancingQuery) -> None:
        super().__init__(setting, None)
        self.query, self.blur = query, 0.0

    def reply(self, V):
        return self._at(replace(self.query, V=V, stage=self.stage))


def _variance(chunk: Chunk) -> Sums:
    terms = solver_of(chunk).terms
    d, width = terms.low.shape[1], terms.high - terms.low
    squares = np.minimum(1 / (d * terms.softness.max(axis=1)) * np.where(terms.unknown[:d], 1, 100), width**2)
    return {"variance": np.sum(chunk.weights * squares.sum(axis=1))}


def _masses(query: RowQuery, chunk: Chunk) -> np.ndarray:
    return passes.recall(chunk, query)[0].P


def _pushes(query: RowQuery, chunk: Chunk) -> np.ndarray:
    passes.recall(chunk, query)
    return solver_of(chunk).pushes(chunk.state[query.key].strategy)


def _hessian(chunk: Chunk, query: RowQuery) -> Sums:
    rows, design = passes.recall(chunk, query)
    solver, progress = solver_of(chunk), chunk.state[query.key]
    pieces, every = pieces_of(query.V, rows, solver), np.arange(len(rows.S))
    batch = Batch(solver.terms, pieces, progress.anchor, query.smoothing, rows.weights, every)
    X = design.X if isinstance(design.X, np.ndarray) else design.X.toarray()
    X = np.require(X, float, ["C", "W"])
    return {"hessian": row_hessian.rows_hessian(solver, batch, progress.strategy, X, design.bias, len(query.V))}


def _duals(query: RowQuery, allowed: float, chunk: Chunk) -> RowDuals | None:
    """Each row's multipliers against the query's model, refined from whatever the chunk has."""
    if chunk.limits is None or not (chunk.limits.budgets or chunk.limits.unbiased.any()):
        return None
    if query.key not in chunk.state:
        passes.evaluate(chunk, query)
    state, solver = chunk.state, solver_of(chunk)
    rows = replace(state["rows"], S=passes.pieces(state["design"].scores(query.V), query, chunk.y))
    pieces = pieces_of(query.V, rows, solver)
    strategy = solver.refine(pieces, state[query.key].strategy, cooled(query.smoothing), allowed / 10, query.price)
    found = solver.solutions(pieces, strategy)
    return RowDuals(found.moves, found.beta, found.prices, found.radial)
