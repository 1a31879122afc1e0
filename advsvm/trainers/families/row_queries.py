"""What a chunk does under `Limits`: it keeps a strategy for its rows, and improves it."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import entr

from advsvm.certify.families.candidate import RowDuals
from advsvm.trainers import passes
from advsvm.trainers.design import Design
from advsvm.trainers.families.class_slopes import net_pushes, slopes_of
from advsvm.trainers.families.row_dual import SURELY, Stage
from advsvm.trainers.families.row_hessian import rows_hessian
from advsvm.trainers.families.row_solver import Batch, Pieces, RowSolver, Strategy, cooled
from advsvm.trainers.losses import Log, RowState
from advsvm.trainers.rows import Chunk, Sums

FIRST_MASS = 1e-3
"""Added to each of the masses that a chunk starts from, so that every piece is in play."""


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

    def progress(self, chunk: Chunk, rows: RowState) -> Progress:
        """Where the chunk stands in this query's stage."""
        if RowQuery.key in chunk.state:
            last = chunk.state[RowQuery.key]
        else:
            masses = rows.P + FIRST_MASS
            first = solver_of(chunk).start(masses / masses.sum(axis=1, keepdims=True))
            last = Progress(-1, first, first)
        if last.stage == self.stage:
            return last
        return Progress(self.stage, self.as_anchor(last.strategy), last.strategy)

    def as_anchor(self, strategy: Strategy) -> Strategy:
        """The log-loss is a softmax that weighs all pieces alike."""
        is_log = isinstance(self.loss, Log)
        return strategy._replace(masses=np.ones_like(strategy.masses)) if is_log else strategy

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        solver, progress, weights = solver_of(chunk), self.progress(chunk, rows), rows.weights
        pieces = _pieces(self.V, rows, solver)
        strategy, values = solver.solve(
            pieces, progress.anchor, progress.strategy, self.smoothing, self.price, weights
        )
        chunk.state[self.key], rows.P = progress._replace(strategy=strategy), strategy.masses
        earned, gap = values.earned + self.price * (1 - values.spent), values.gap_of_moves
        entropy = np.zeros(len(weights))
        if isinstance(self.loss, Log):
            entropy = entr(rows.P).sum(axis=1)
        else:
            gap = gap + values.gap_of_masses
        earned += entropy
        return {
            "values": np.array([values.smoothed, earned + gap, earned - values.smoothed]) @ weights,
            "pushes": solver.widened(net_pushes(values.pushes)),
            "spent": values.spent @ weights,
            "entropy": entropy @ weights,
            **passes.linearised(self, rows, design),
        }


def solver_of(chunk: Chunk) -> RowSolver:
    if "solver" not in chunk.state:
        assert chunk.limits is not None
        chunk.state["solver"] = RowSolver.of(chunk.limits)
    return chunk.state["solver"]


def movable(chunk: Chunk) -> Sums:
    """Whether some row can move in each column, and whether a light atom can go any distance."""
    solver = solver_of(chunk)
    terms, columns = solver.terms, np.zeros(chunk.X.shape[1])
    columns[solver.columns] = np.any(terms.low < terms.high, axis=0)
    unlimited = np.isinf(terms.high - terms.low).any() and SURELY not in terms.budget
    return {"columns": columns, "tails": int(unlimited and not solver.escapes)}


def typical_variance(chunk: Chunk) -> Sums:
    """The weighted sum of the squared lengths of the rows' typical moves."""
    return {"variance": np.sum(chunk.weights * solver_of(chunk).terms.variance)}


def hessian(chunk: Chunk, query: RowQuery, blur: float) -> Sums:
    rows, design = passes.recall(chunk, query)
    solver, progress = solver_of(chunk), chunk.state[query.key]
    pieces, every = _pieces(query.V, rows, solver), np.arange(len(rows.S))
    stage = query.smoothing._replace(blur=blur)
    batch = Batch(solver.terms, pieces, progress.anchor, stage, rows.weights, every)
    X = design.X if isinstance(design.X, np.ndarray) else design.X.toarray()
    X = np.require(X, float, ["C", "W"])
    return {"hessian": rows_hessian(solver, batch, progress.strategy, X, design.bias, len(query.V))}


def duals(query: RowQuery, allowed: float, chunk: Chunk) -> RowDuals | None:
    """Each row's multipliers against the query's model, refined from whatever the chunk has."""
    if chunk.limits is None or not (chunk.limits.budgets or chunk.limits.unbiased.any()):
        return None
    if query.key not in chunk.state:
        passes.evaluate(chunk, query)
    state, solver = chunk.state, solver_of(chunk)
    rows = replace(state["rows"], S=passes.pieces(state["design"].scores(query.V), query, chunk.y))
    pieces, strategy = _pieces(query.V, rows, solver), state[query.key].strategy
    strategy = solver.refine(pieces, strategy, cooled(query.smoothing), allowed, query.price)
    found = solver.solutions(pieces, strategy)
    return RowDuals(found.moves, found.beta, found.prices, found.radial)


def _pieces(V: np.ndarray, rows: RowState, solver: RowSolver) -> Pieces:
    return Pieces(rows.S, np.ascontiguousarray(slopes_of(V[:, solver.columns])), rows.labels)
