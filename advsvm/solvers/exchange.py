"""Remez's exchange method: the best weights on a pool of points, refined round those that it uses.

A semidefinite solver leaves high moments with too few digits, and cannot follow mass that escapes
on several scales at once. This gives both a distribution and multipliers, for a few linear moments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.certify.cells import Cells
from advsvm.certify.lower import Measurement
from advsvm.reformulate.forms import positive
from advsvm.reformulate.roots import curved_conditions
from advsvm.reformulate.rules.general import General
from advsvm.reformulate.scaling import Scaling, power_of_two
from advsvm.solvers.atoms import mark_limits
from advsvm.solvers.inside import into_cells
from advsvm.solvers.options import Options
from advsvm.solvers.repair import repair
from advsvm.solvers.simplex_method import Basis
from advsvm.solvers.slopes import Prices, complete
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

MOST_MOMENTS, MOST_COORDINATES = 20, 3
"""A pivot costs the cube of the first, and a pool must fill a space of the second."""

REACHES = (1e2, 1e8, 1e16)
"""In steps: no escape; mass that takes a moment away; and mass that makes up for that mass."""

ESCAPED = 1e5
"""In steps. An atom that goes so far would go further still."""

ROUNDS = 12
"""Each finds the atoms several times more closely."""

OFFSETS = 2.0 ** -np.arange(-2, 24, 1 / 2)
"""Of new points from an atom, relative to its distance. The least changes a value by 1e-14."""

LARGEST_POOL = 20_000
"""Points in one round, over all the cells."""

SETTLED = 1e-3
"""Of ``tol``. A round in which no point gains more is the last."""

MARGIN = 1e-6
"""Of ``tol``. Each point earns this much of its largest moment, so that the Lagrangian falls."""

FINE = 1e4
"""In units of the loss, for a point amid an empty cell. Its rounding is still slight."""


def suits(problem: Problem) -> bool:
    scalar = all(c.linear and not c.semidefinite for c in problem.moments)
    few = sum(c.slack.size for c in problem.moments) <= MOST_MOMENTS
    return scalar and few and problem.d <= MOST_COORDINATES


@dataclass(frozen=True)
class Exchange:
    """For a problem of one row. Its loss is measured in ``unit``, and ``start`` seeds the pool."""

    problem: Problem
    scaling: Scaling
    cells: Cells
    start: Atoms
    unit: float
    options: Options

    def distributions(self) -> Iterator[Candidate]:
        """The nearest first."""
        every = np.ones(len(self._sizes), bool)
        basis = Basis(len(every))
        for reach in REACHES:
            self._optimise(basis, every, reach)
            points, weights = _atoms_of(basis, self.problem.d)
            if len(points):
                pieces = Measurement.of_points(self.problem, points).earned().argmax(axis=2)
                atoms = Atoms(points[None], weights[None], pieces, np.zeros(1, bool))
                atoms = repair(self.problem, self.scaling, atoms)
                yield Candidate(mark_limits(self.problem, self.scaling, atoms))

    def dual_points(self) -> Iterator[Candidate]:
        """A moment that escaping mass meets has a multiplier of zero, and so is left out."""
        rows = np.ones(len(self._sizes), bool)
        while True:
            basis = Basis(rows.sum())
            self._optimise(basis, rows, REACHES[1], MARGIN * self.options.tol)
            points = _atoms_of(basis, self.problem.d)[0]
            escaped = points[self._distance(points) > ESCAPED]
            if not len(escaped):
                break
            table = np.abs(self._table(escaped)[0]) * rows[:, None]
            if not (carried := table.argmax(axis=0)).all():
                return
            rows[carried] = False
        prices = np.zeros(len(rows))
        prices[rows] = -basis.prices * self.unit / self._sizes[rows]
        moments = self.problem.moments
        each = np.split(prices[1:], np.cumsum([c.slack.size for c in moments]))
        given = {c: price[None, None] for c, price in zip(moments, each)}
        yield Candidate(dual=self._on_boxes(given))
        for dual in complete(self.problem, given, self.options):
            yield Candidate(dual=dual)

    def _on_boxes(self, prices: Prices) -> DualPoint:
        """Where the cells are boxes, only those that a curved condition empties need more."""
        program = General(self.problem, "cone", None).program(self.problem, self.scaling, True)
        bare, prices = program.dual_point(self.problem, np.zeros(len(program.set.h))), dict(prices)
        if boxes := program.cells.boxes:
            centre, step = self.scaling.centre, self.scaling.step
            low = np.where(np.isinf(boxes.low), np.minimum(boxes.high, centre) - step, boxes.low)
            high = np.where(np.isinf(boxes.high), np.maximum(low, centre) + step, boxes.high)
            at_middle = self.problem.enclose(((low + high) / 2)[None])
            for one in curved_conditions(program.cells):
                slack = at_middle.flat(one.constraint.slack).high
                prices[one.constraint] = np.where(slack < 0, FINE * self.unit / -slack, 0)
        return replace(bare, multipliers=prices)

    def _optimise(self, basis: Basis, rows: Array, reach: float, margin: float = 0.0) -> None:
        """Under the moments of those ``rows``, with points that are within ``reach``."""
        rng = np.random.default_rng(0)
        inequality = [np.full(c.slack.size, c.relation != "==") for c in self.problem.moments]
        slacks = -np.eye(rows.sum())[:, np.concatenate([[False], *inequality])[rows]]
        parents = self.start.points[0, self.start.weights[0] > 0]
        for turn in range(ROUNDS):
            pool = self._pool(parents, reach, rng)
            table, loss = self._table(pool)
            usable = np.isfinite(loss) & np.isfinite(table).all(axis=0)
            if not usable.any():
                break
            table = table[rows][:, usable]
            loss = loss[usable] + margin * np.abs(table).max(axis=0)
            labels = [None] * slacks.shape[1] + list(pool[usable])
            gain = basis.improve(np.hstack([slacks, table]), np.r_[0 * slacks[0], loss], labels)
            parents = _atoms_of(basis, self.problem.d)[0]
            if turn and gain < SETTLED * self.options.tol:
                break

    def _pool(self, parents: Array, reach: float, rng: np.random.Generator) -> Array:
        """Points at every distance from the centre and from the parents, moved into each cell."""
        d, centre, step = self.problem.d, self.scaling.centre, self.scaling.step
        directions = np.vstack([np.eye(d), rng.normal(size=(2 * (d - 1), d))])
        directions = np.vstack([directions, -directions]) * step
        distances = np.r_[np.arange(0, 8, 1 / 8), 2 ** np.arange(3, np.log2(reach), 1 / 2)]
        lengths = np.maximum(self._distance(parents), 1)[:, None] * np.r_[0, OFFSETS]
        near = parents[:, None, None] + lengths[..., None, None] * directions
        around = centre + distances[:, None, None] * directions
        points = np.vstack([around.reshape(-1, d), near.reshape(-1, d)])
        points = points[self._distance(points) <= reach]
        few = rng.permutation(points)[: LARGEST_POOL // self.cells.count]
        in_cells = into_cells(
            self.problem, self.cells, np.tile(few, (1, self.cells.count, 1, 1)), step
        )
        return np.unique(np.vstack([points, in_cells.reshape(-1, d)]), axis=0)

    def _distance(self, points: Array) -> Array:
        moves = self.scaling.in_steps((points - self.scaling.centre)[None])
        return np.abs(moves[0]).max(axis=1)

    def _table(self, points: Array) -> tuple[Array, Array]:
        """A column of slacks for each point under a line of ones, and the loss if it is allowed."""
        measured = Measurement.of_points(self.problem, points)
        allowed = measured.supported()[0] & ~measured.on_an_edge()[0]
        loss = np.where(allowed, measured.earned()[0].max(axis=1), -np.inf)
        return self._slacks(points, measured) / self._sizes[:, None], loss / self.unit

    def _slacks(self, points: Array, measured: Measurement) -> Array:
        each = [measured.at_each_atom(c)[0].T for c in self.problem.moments]
        return np.vstack([np.ones(len(points)), *each])

    @cached_property
    def _sizes(self) -> Array:
        """Of each line over a step. They are powers of two, so that dividing rounds nothing."""
        step = self.scaling.step
        points = self.scaling.centre + np.vstack([step, -step])
        slacks = self._slacks(points, Measurement.of_points(self.problem, points))
        return power_of_two(positive(np.abs(np.nan_to_num(slacks, posinf=0)).max(axis=1)))


def _atoms_of(basis: Basis, d: int) -> tuple[Array, Array]:
    held = [(p, w) for p, w in zip(basis.labels, basis.weights) if p is not None and w > 0]
    return np.reshape([p for p, _ in held], (-1, d)), np.array([w for _, w in held])
