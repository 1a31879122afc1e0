"""A last resort for equations: the best weights on a pool of points, which its prices refine.

This is column generation, with random proposals. Meeting several equations is NP-hard in general,
so the search may find nothing.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # which loads scipy.optimize on first use, and so keeps `import advsvm` quick
import scipy.sparse as sp

from advsvm.certify.candidate import Atoms
from advsvm.certify.lower import Measurement
from advsvm.certify.room import Room
from advsvm.reformulate.forms import positive
from advsvm.reformulate.scaling import Scaling, room_about
from advsvm.solvers.atoms import mark_limits
from advsvm.solvers.backend import maximise
from advsvm.solvers.repair import repair
from advsvm.spec.cones import Cone, merge, unpack
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

_PENALTY = 1e3  # for each unit of violation, while the pool cannot meet the constraints
_PROPOSALS = 600  # random moves in each round
_BEST, _EVERY = 40, 25  # the pool takes so many of the best, and one in so many of the rest
_REMEMBERED = 200  # points of earlier rounds
_MEAN_SIZE, _SIZE_DEVIATION = -0.7, 1.8  # of the decimal logarithm of a move's length, in steps
_SIZE_RANGE = (-7, 4)  # of the same
_HALVINGS = 30  # that bring a move which leaves the support back to its edge
_PATIENCE = 6  # rounds without a gain
_LARGEST = 1e25  # of a column that the solver is given
_NO_WEIGHT = 1e-11  # a smaller weight is the solver's noise
_SAME_MOMENTS = 1e-10  # how closely fewer points must reproduce the moments of all


@dataclass(frozen=True)
class Search:
    """For a problem of one row. Its loss is measured in ``unit``, and ``start`` seeds the pool."""

    problem: Problem
    scaling: Scaling
    start: Atoms
    unit: float
    tol: float

    def run(self, goal: float, rounds: int) -> Atoms | None:
        """Look for a distribution whose loss is near ``goal``."""
        rng, centre = np.random.default_rng(0), self.scaling.centre
        pool = np.vstack([self.start.points[0, self.start.weights[0] > 0], centre])
        parents = pool = pool[self._inside(pool)]
        base = self._earned(centre).max()
        prices, found, history = None, None, []
        for _ in range(rounds if len(pool) else 0):
            children = self._children(parents, rng)
            table, loss, _ = self._table(children, base)
            merit = rng.random(len(loss)) if prices is None else loss + prices @ table
            ranked = np.argsort(-merit / np.abs(table).max(axis=0))[: np.isfinite(merit).sum()]
            chosen = np.r_[ranked[:_BEST], ranked[_BEST::_EVERY]]
            pool = np.vstack([pool[-_REMEMBERED:], parents, children[chosen]])
            table, loss, cones = self._table(pool, base)
            usable = np.isfinite(loss) & (np.abs(table) < _LARGEST).all(axis=0)
            pool, table, loss = pool[usable], table[:, usable], loss[usable]
            if (solution := _best_weights(table, loss, cones)) is None:
                break
            weights, prices, violation = solution
            parents = pool[weights > 0]
            if violation < self.tol / 10:
                pieces = self._earned(parents).argmax(axis=1)
                found = Atoms(
                    parents[None], weights[None, weights > 0], pieces[None], np.zeros(1, bool)
                )
                history.append(loss @ weights)
                stalled = (
                    len(history) > _PATIENCE and history[-1] - history[-_PATIENCE] < self.tol / 10
                )
                if stalled or history[-1] >= (goal - base) / self.unit - self.tol / 10:
                    break
        return found and mark_limits(
            self.problem, self.scaling, repair(self.problem, self.scaling, found)
        )

    @cached_property
    def _room(self) -> Room:
        return room_about(self.problem, self.scaling.centre)

    def _earned(self, points: Array) -> Array:
        return Measurement.of_points(self.problem, points).earned()[0]

    def _inside(self, points: Array) -> Array:
        return Measurement.of_points(self.problem, points).supported()[0]

    def _children(self, parents: Array, rng: np.random.Generator) -> Array:
        """Random moves of every size, along some of the axes. They stop on the support's edge."""
        shape = _PROPOSALS, parents.shape[1]
        moves = rng.normal(size=shape)
        moves *= rng.random(shape) < rng.uniform(1 / 3, 3 / 2, (_PROPOSALS, 1))
        sizes = rng.normal(_MEAN_SIZE, _SIZE_DEVIATION, (_PROPOSALS, 1))
        moves *= 10.0 ** np.clip(sizes, *_SIZE_RANGE)
        origins = np.tile(parents[rng.integers(len(parents), size=shape[0])], (2, 1))
        low, high = self._room.low.min(axis=1), self._room.high.max(axis=1)
        ends = origins + np.vstack([moves, -moves]) * self.scaling.step
        moves = np.clip(ends, self.scaling.centre + low, self.scaling.centre + high) - origins
        part, jump = 1.0 * self._inside(origins + moves), 0.5
        stopped = np.flatnonzero(part == 0)
        for _ in range(_HALVINGS if len(stopped) else 0):
            part[stopped] += jump * self._inside(
                origins[stopped] + (part[stopped, None] + jump) * moves[stopped]
            )
            jump /= 2
        return origins + part[:, None] * moves

    @cached_property
    def _sizes(self) -> list[Array]:
        """How much each entry of each moment's slack changes over a step."""
        centre, step = self.scaling.centre, np.diag(self.scaling.step[0])
        on = self.problem.on(
            np.vstack([centre, centre + step, centre - step, centre + step.sum(0)])[None]
        )
        return [
            positive(np.nan_to_num(np.abs(on.flat(c.slack)[0]), posinf=0).max(axis=0))
            for c in self.problem.moments
        ]

    def _table(self, points: Array, base: float) -> tuple[Array, Array, list[Cone]]:
        """A column of slacks for each point, under a first line of ones, and the points' losses.

        A constraint that is not linear in its moments has them held at their values on ``start``.
        """
        on, m = self.problem.on(points[None]), len(points)
        at_start = self.problem.on(self.start.points, self.start.weights)
        parts, cones = [np.ones((1, m))], [Cone("zero", np.zeros((1, 1), int))]
        for c, size in zip(self.problem.moments, self._sizes):
            kind = {"==": "zero", "<=": "nonneg", "<<": "psd"}[c.relation] if c.linear else "zero"
            if not c.linear:
                part = np.hstack([on.flat(e)[0] - at_start.flat(e)[0] for e in c.moments])
                part = part / positive(np.median(np.abs(part), axis=0))
            elif kind == "psd":
                root = np.sqrt(size[:: int(len(size) ** 0.5) + 1])
                part = np.nan_to_num(
                    on.flat(c.slack)[0] / np.outer(root, root).ravel(), nan=-np.inf
                ) @ unpack(len(root))
            else:
                part = np.nan_to_num(on.flat(c.slack)[0] / size, nan=-np.inf, posinf=1)
            rows = sum(map(len, parts)) + np.arange(part.shape[1])
            parts.append(part.T)
            cones.append(Cone(kind, rows[None] if kind == "psd" else rows[:, None]))
        return np.vstack(parts), (self._earned(points).max(axis=1) - base) / self.unit, cones


def _best_weights(
    table: Array, loss: Array, cones: list[Cone]
) -> tuple[Array, Array, float] | None:
    """Weights on few points, the prices of the table's lines, and the violation that is left."""
    (k, m), size = table.shape, np.abs(table).max(axis=0)
    elastic, h = sp.eye_array(k).tocsr()[:, 1:], -np.eye(1, k)[0]
    G = sp.hstack([sp.csr_array(table / size), elastic, -elastic], "csr")
    program = ConicSet(G, h, merge(cones))
    program = program.with_rows(sp.eye_array(G.shape[1]), np.zeros(G.shape[1]), "nonneg")
    solution = maximise(program, np.r_[loss / size, np.full(2 * k - 2, -_PENALTY)])
    if solution is None:
        return None
    z = np.maximum(solution[0], 0)
    # Carathéodory: the same moments and loss need no more points than there are lines.
    lines = np.vstack([table, loss]) / size
    weights = z[:m] * (z[:m] > _NO_WEIGHT)
    with suppress(RuntimeError):  # NNLS may give up, or return a poor fit: then keep the points
        few = scipy.optimize.nnls(lines, lines @ weights, maxiter=10 * m)[0]
        weights = few if np.abs(lines @ (few - weights)).max() < _SAME_MOMENTS else weights
    weights = weights / size
    return (weights / weights.sum(), solution[1][:k], z[m:].sum()) if weights.any() else None
