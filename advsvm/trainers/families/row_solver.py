"""The worst case of many rows under `Limits`, by the proximal point method on each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.trainers.families.row_dual import (
    ANCHOR,
    EACH,
    ESCAPE_MASS,
    HIGH,
    LOW,
    MASS,
    ROOT,
    SOFT,
    SURELY,
    Atoms,
    Row,
    Stage,
    Terms,
    add_cost,
    copy,
    fill,
    set_softness,
)
from advsvm.trainers.families.row_masses import maximise
from advsvm.trainers.families.row_newton import FAINT_MASS, System, minimise
from advsvm.trainers.families.row_terms import budget_numbers, may_escape, movable_columns, terms_of
from advsvm.trainers.jit import lean_kernel, subroutine

ENTRIES_PER_CALL = 2**20
"""Compiled code cannot be interrupted, so it gets the rows in batches."""

FIRST_PRICE = 0.1
"""Of a whole budget, in units of the loss."""

LEAST_TEMPERATURE, LEAST_EPS, LEAST_ACCURACY = 1e-6, 1e-12, 1e-16
"""Rounding in the levels, over the temperature, is noise in the masses."""

LOG_OF_ZERO = -1e4

COOLING, MAX_ROUNDS = 0.05, 20
"""Each round of `RowSolver.refine` multiplies the smoothing by this."""


class Pieces(NamedTuple):
    """Row ``i`` has the pieces ``scores[i] + slopes[kinds[i]] @ δ``, on the movable columns."""

    scores: Array
    slopes: Array
    kinds: Array


class Strategy(NamedTuple):
    """Each row's masses ``(n, L)``, moves ``(n, atoms, d)``, bends ``(n, atoms)`` and multipliers.

    The first ``d`` multipliers are ``β`` less the mean slope, which changes little with the slopes.
    """

    masses: Array
    moves: Array
    bends: Array
    multipliers: Array


class Values(NamedTuple):
    """Of each row, apart from ``pushes``."""

    smoothed: Array
    earned: Array
    """The strategy's expected loss."""
    gap_of_masses: Array
    gap_of_moves: Array
    """About how much more the best masses would earn, and the best moves."""
    leftover: Array
    """The most that the proximal term's slope could gain for a piece, even one with no mass."""
    spent: Array
    """The share of the pooled budget."""
    pushes: Array
    """``(kinds, L, d)``: the weighted sum of mass times move."""


class RowSolutions(NamedTuple):
    """The worst case of each row, on all ``d`` columns.

    The Lagrangian is ``loss - beta·δ + Σ prices (bound - cost)``, with one array of prices for each
    budget, shaped like its bound with a line for each row. A ball has no price. ``radial`` holds,
    for each piece, the slope of the priced norm or of the ball's multiplier.
    """

    masses: Array
    moves: Array
    beta: Array
    prices: tuple[Array, ...]
    radial: Array | None


@dataclass(frozen=True, eq=False)
class RowSolver:
    """The ``terms`` of some limits, on the ``columns`` that can move."""

    limits: Limits
    terms: Terms
    columns: Array
    escapes: bool
    pooled: int
    """The place of the pooled price among a row's multipliers, or -1."""

    @classmethod
    def of(cls, limits: Limits) -> "RowSolver":
        columns, pooled = movable_columns(limits), -1
        for number, budget in zip(budget_numbers(limits), limits.budgets):
            pooled = 2 * len(columns) + number if budget.scope == "pooled" else pooled
        terms = terms_of(limits, columns)
        return cls(limits, terms, columns, may_escape(terms), pooled)

    def start(self, masses: Array) -> Strategy:
        """With no moves."""
        (n, pieces), d = masses.shape, len(self.columns)
        count = pieces * (2 if self.escapes else 1)
        multipliers = np.zeros((n, len(self.terms.unknown)))
        multipliers[:, d : 2 * d], multipliers[:, 2 * d :] = FIRST_PRICE / d, FIRST_PRICE
        moves = np.zeros((n, count, d))
        return Strategy(masses, moves, np.zeros((n, count)), multipliers * self.terms.unknown)

    def workspace(self, strategy: Strategy) -> tuple[Atoms, System]:
        pieces, (_, count, d) = strategy.masses.shape[1], strategy.moves.shape
        return Atoms.empty(pieces, count, d), System.empty(count, d, self.terms.unknown)

    def solve(
        self,
        pieces: Pieces,
        anchor: Strategy,
        guess: Strategy,
        stage: Stage,
        price: float = 0.0,
        weights: Array | None = None,
        rows: Array | None = None,
    ) -> tuple[Strategy, Values]:
        """One proximal step from the ``anchor``, at this pooled ``price``.

        If ``rows`` are given, the others keep the ``guess``, and have no values.
        """
        n = len(pieces.scores)
        moves = np.empty_like(guess.moves) if rows is None else guess.moves.copy()
        new = Strategy(guess.masses.copy(), moves, guess.bends.copy(), guess.multipliers.copy())
        if self.pooled >= 0:
            new.multipliers[:, self.pooled] = price
        by_row = np.zeros((len(Values._fields) - 1, n))
        values = Values._make([*by_row, np.zeros_like(pieces.slopes)])
        weights = np.ones(n) if weights is None else weights
        rows = np.arange(n) if rows is None else rows
        size = max(1, ENTRIES_PER_CALL * n // max(moves.size, 1))
        atoms, system = self.workspace(new)
        for start in range(0, len(rows), size):
            batch = Batch(self.terms, pieces, anchor, stage, weights, rows[start : start + size])
            _solve_batch(batch, self.pooled, new, values, atoms, system)
        return new, values

    def refine(
        self, pieces: Pieces, strategy: Strategy, stage: Stage, allowed: float, price: float = 0.0
    ) -> Strategy:
        """Take ever longer proximal steps, until each row's gap is at most ``allowed``."""
        rows, stage = np.arange(len(pieces.scores)), stage._replace(faint=0.0)
        for _ in range(MAX_ROUNDS):
            strategy, values = self.solve(pieces, strategy, strategy, stage, price, rows=rows)
            rows = np.flatnonzero(
                values.gap_of_masses + values.gap_of_moves + values.leftover > allowed
            )
            if not len(rows):
                break
            stage = cooled(stage)
        return strategy

    def solutions(self, pieces: Pieces, strategy: Strategy) -> RowSolutions:
        """The strategy without its escapes, and its multipliers for the budgets as given."""
        (n, L), d, terms = strategy.masses.shape, len(self.columns), self.terms
        mean_slopes = np.zeros((n, d))
        for k in range(L * terms.unknown[:d].any()):
            mean_slopes += strategy.masses[:, k, None] * pieces.slopes[pieces.kinds, k]
        beta = (strategy.multipliers[:, :d] + mean_slopes) * terms.unknown[:d]
        prices = []
        for number, budget in zip(budget_numbers(self.limits), self.limits.budgets):
            if number == EACH:
                prices.append(self.widened(strategy.multipliers[:, d : 2 * d]) / budget.bound)
            elif number == SURELY:
                prices.append(np.zeros((n, 1)))
            else:
                prices.append(strategy.multipliers[:, [2 * d + number]] / budget.bound)
        moves, radial = strategy.moves[:, :L], None
        for t in np.flatnonzero(terms.function == ROOT):
            radial = self.widened(strategy.bends[:, :L, None] * terms.weights[:, [t]] * moves)
        return RowSolutions(
            strategy.masses, self.widened(moves), self.widened(beta), tuple(prices), radial
        )

    def pushes(self, strategy: Strategy) -> Array:
        """Mass times move ``(n, L, d)``, with the escapes."""
        L = strategy.masses.shape[1]
        pushes = strategy.masses[:, :, None] * strategy.moves[:, :L]
        if self.escapes:
            pushes += ESCAPE_MASS * strategy.moves[:, L:]
        return self.widened(pushes)

    def widened(self, array: Array) -> Array:
        """With zeros in the columns that cannot move."""
        if len(self.columns) == len(self.limits.unbiased):
            return array
        wide = np.zeros((*array.shape[:-1], len(self.limits.unbiased)))
        wide[..., self.columns] = array
        return wide


def cooled(stage: Stage) -> Stage:
    return stage._replace(
        temperature=max(COOLING * stage.temperature, LEAST_TEMPERATURE),
        eps=max(COOLING * stage.eps, LEAST_EPS),
        accuracy=max(COOLING * stage.accuracy, LEAST_ACCURACY),
    )


class Batch(NamedTuple):
    """Some ``rows`` of a proximal step."""

    terms: Terms
    pieces: Pieces
    anchor: Strategy
    stage: Stage
    weights: Array
    rows: Array


@subroutine
def load_row(batch: Batch, i: int, strategy: Strategy, unknowns: Array, atoms: Atoms) -> Row:
    """Row ``i``. ``unknowns`` and ``atoms`` receive what the strategy says of it."""
    terms, pieces, anchor = batch.terms, batch.pieces, batch.anchor
    slopes = pieces.slopes[pieces.kinds[i]]
    copy(strategy.multipliers[i], unknowns)
    copy(strategy.bends[i], atoms.bend)
    _add_mean_slope(terms.unknown, strategy.masses[i], slopes, 1.0, unknowns)
    for k in range(len(slopes)):
        mass = max(anchor.masses[i, k], batch.stage.least_anchor)
        atoms.logs[ANCHOR, k] = np.log(mass) if mass > 0 else LOG_OF_ZERO
        atoms.logs[MASS, k] = np.log(max(strategy.masses[i, k], FAINT_MASS))
    copy(terms.low[_own(terms.low, i)], atoms.columns[LOW])
    copy(terms.high[_own(terms.high, i)], atoms.columns[HIGH])
    return Row(
        pieces.scores[i],
        slopes,
        anchor.masses[i],
        anchor.moves[i],
        terms.threshold[_own(terms.threshold, i)],
        terms.softness[_own(terms.softness, i)],
        terms.weights[_own(terms.weights, i)],
        terms.function,
        terms.budget,
        terms.unknown,
        batch.stage,
    )


@subroutine
def _own(table: Array, i: int) -> int:
    """Row ``i``'s line of a table, which may have one for all rows."""
    return min(i, len(table) - 1)


@subroutine
def _add_mean_slope(unknown: Array, masses: Array, slopes: Array, sign: float, beta: Array) -> None:
    for k in range(len(masses)):
        for j in range(slopes.shape[1] if masses[k] > 0 else 0):
            beta[j] += sign * masses[k] * slopes[k, j] if unknown[j] else 0.0


@lean_kernel
def _solve_batch(
    batch: Batch, pooled: int, out: Strategy, values: Values, atoms: Atoms, system: System
) -> None:
    for place in range(len(batch.rows)):
        i = batch.rows[place]
        unknowns = out.multipliers[i]
        row = load_row(batch, i, out, unknowns, atoms)
        if batch.terms.error_bars:
            values.smoothed[i] = maximise(row, unknowns, atoms, system)
        else:
            values.smoothed[i] = minimise(row, unknowns, atoms, system)
        copy(atoms.masses, out.masses[i])
        copy(atoms.bend, out.bends[i])
        for m in range(len(atoms.moves)):
            copy(atoms.moves[m], out.moves[i, m])
        _add_mean_slope(row.unknown, out.masses[i], row.slopes, -1.0, unknowns)
        _appraise(row, atoms, i, batch.weights[i], values.pushes[batch.pieces.kinds[i]], values)
        if pooled >= 0:
            values.spent[i] = _spent(row, pooled - 2 * len(row.threshold), atoms, system.costs)


@subroutine
def _appraise(row: Row, atoms: Atoms, i: int, weight: float, pushes: Array, values: Values) -> None:
    """The gap has two parts: mass on pieces that are not the highest, and the slope of the
    proximal term, times how far the move might still go."""
    (L, d), columns = row.slopes.shape, atoms.columns
    earned, mean, gap, typical = 0.0, 0.0, 0.0, 0.0
    top, unanchored = -np.inf, -np.inf
    for m in range(len(atoms.moves)):
        mass, k = atoms.masses[m], m % L
        if m < L:
            top, mean = max(top, atoms.levels[m]), mean + mass * atoms.levels[m]
        if m < L and mass < FAINT_MASS and row.stage.faint > 0:
            continue
        set_softness(row, m, columns[SOFT])
        gain, along_move, along_typical = 0.0, 0.0, 0.0
        for j in range(d):
            move, soft = atoms.moves[m, j], columns[SOFT, j]
            pushes[k, j] += weight * mass * move
            gain += row.slopes[k, j] * move
            drift = 2 * abs(move - row.anchors[m, j])
            along_move += drift * soft * abs(move)
            along_typical += drift * np.sqrt(soft * row.stage.eps / d)
        earned += mass * (row.scores[k] + gain)
        gap += mass * (along_move + along_typical)
        if m < L:
            typical = max(typical, along_typical * np.sqrt(d))
            unanchored = max(unanchored, atoms.levels[m] + along_move)
    values.earned[i], values.leftover[i] = earned, typical + max(unanchored - top, 0.0)
    values.gap_of_masses[i], values.gap_of_moves[i] = top - mean, gap


@subroutine
def _spent(row: Row, budget: int, atoms: Atoms, scratch: Array) -> float:
    spent = 0.0
    for m in range(len(atoms.moves)):
        for t in range(len(row.function)):
            if row.budget[t] == budget and atoms.masses[m] > 0:
                fill(scratch[0], 0.0)
                add_cost(row, t, atoms.moves[m], scratch[0], scratch[1])
                for j in range(scratch.shape[1]):
                    spent += atoms.masses[m] * scratch[0, j]
    return spent
