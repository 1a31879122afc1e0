"""The one program that a solver is given: the outer program, with each level above its term's dual.

A term's program is already in the adversary's own units, so its multipliers need only a unit of
loss. The outer program is equilibrated, together with a sample of the terms' costs, which is what
tells the size of the decisions.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from advsvm.decisions.model import Model
from advsvm.decisions.terms import Saddle, Term
from advsvm.duality.optimum import Frame, Optimum, Search
from advsvm.duality.program import Program
from advsvm.reformulate.equilibration import Equilibration
from advsvm.reformulate.sizes import Size
from advsvm.solvers.options import Options
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array

SAMPLED_COSTS = 64
"""So many of a term's costs help to choose the units, beside one for each decision."""

ZERO_SCALE = 1e-2
"""A value that may be zero has no size, so its error is relative to this share of the objective's
unit."""


@dataclass(frozen=True)
class Answer:
    """A solver's answer to the joint program, none of which is trusted.

    Attributes
    ----------
    whole, outer
        The answer, and its part that concerns the outer program.
    y
        The multipliers of the outer program's rows.
    """

    whole: Optimum
    outer: Optimum
    y: Array
    saddles: list[Saddle]


class Joint:
    """After the outer program's columns come each term's multipliers. Its rows follow likewise:
    the bound on the level, an equation for each cost, and the dual cones."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        outer, solver = model.outer, options.solver
        solver.check_memory(Size.of(outer.feasible))  # before the slow steps
        sketch = Equilibration.fitted(_sketch(model), outer.cost)
        self.outer = Search(outer, sketch.carried_to(outer.feasible), solver)
        self.units = [_unit_of_loss(term, sketch) for term in model.terms]

        feasible, self._starts = outer.feasible, []
        for term, level in zip(model.terms, model.levels):
            self._starts.append(feasible.G.shape)
            feasible = _with_dual(feasible, term, level)
        heights, widths = np.diff([*self._starts, feasible.G.shape], axis=0).T
        cost = np.r_[outer.cost, np.zeros(widths.sum())]
        whole = Program(feasible, cost, outer.offset, sp.csr_array((len(feasible.h), 0)))
        units, sizes = np.repeat(self.units, widths), np.repeat(self.units, heights)
        self.whole = Search(whole, sketch.carried_to(feasible, units, sizes), solver)

    def scale(self, value: float) -> float:
        """What an error in this value of the objective is relative to."""
        unit = np.abs(self.model.outer.cost) @ self.outer.scaling.units
        of_zero = float(ZERO_SCALE * unit) or 1.0
        return of_zero if abs(value) <= self.options.tol * of_zero else abs(value)

    def solve(self, frame: Frame, accuracy: float, share: float, margins: Array) -> Answer | None:
        """Keep each level its margin above its term. The terms may err by a ``share`` of the scale.

        The objective is weighted so that each row of a term has a mass of about one.
        """
        search, terms = self.whole, self.model.terms
        shift = np.zeros(len(search.scaling.h))
        for (row, _), term, margin in zip(self._starts, terms, margins):
            shift[row] = term.rows * margin
        scaling = replace(search.scaling, h=search.scaling.h - shift)
        weight = max((term.rows for term in terms), default=1)
        found = Search(search.program, scaling, search.solver).solve(frame, None, accuracy, weight)
        return None if found is None else self._answer(found, share, margins)

    def _answer(self, found: Optimum, share: float, margins: Array) -> Answer:
        model, (height, width) = self.model, self.model.outer.feasible.G.shape
        y = self.whole.scaling.turn.T @ (found.rows.T @ found.y)
        outer = replace(found, z=found.z[:width], reach=found.reach[:width])
        outer = replace(outer, y=found.y[:height], rows=found.rows[:height, :height])

        # What is left of the outer program's cost is the levels' prices, and the decisions' slopes.
        left = model.outer.cost - model.outer.feasible.G.T @ y[:height]
        prices = np.maximum(left[model.levels], np.finfo(float).tiny)
        points = [
            -y[row + 1 : row + 1 + len(term.cost[1])] / (term.factor * y[row] or 1.0)
            for (row, _), term in zip(self._starts, model.terms)
        ]
        slopes = _balanced_slopes(model.terms, points, prices, -left[: model.n_decisions])
        saddles = []
        for k, (term, (_, column)) in enumerate(zip(model.terms, self._starts)):
            multipliers = found.z[column : column + len(term.compiled.program.set.h)]
            value = found.z[model.levels[k]]
            size = max(abs(value), term.factor * self.units[k])
            allowed = share * min(self.scale(found.value) / prices[k], size) / len(prices)
            goal = value if margins[k] else value + allowed / 2
            saddles.append(
                Saddle(term, points[k], multipliers, goal, size, prices[k], allowed, slopes[k])
            )
        return Answer(found, outer, y[:height], saddles)


def _sketch(model: Model) -> ConicSet:
    """The outer set, with rows that compare each level with some of its term's costs."""
    sketch = model.outer.feasible
    for term, level in zip(model.terms, model.levels):
        slopes, constants = term.cost
        used = np.flatnonzero(abs(slopes).sum(axis=1) + np.abs(constants))
        spread = used[:: len(used) // SAMPLED_COSTS + 1]
        steepest = abs(slopes).argmax(axis=0) if slopes.nnz else []
        rows = np.intersect1d(used, np.r_[spread, steepest]).astype(int)
        G = _on_level(len(rows), level, sketch) - _widened(slopes[rows], sketch)
        sketch = sketch.with_rows(G, -constants[rows], "nonneg")
    return sketch


def _unit_of_loss(term: Term, scaling: Equilibration) -> float:
    """The typical size of the term's costs, for decisions within a unit of the centre."""
    slopes, constants = term.cost
    centre, units = scaling.centre[: slopes.shape[1]], scaling.units[: slopes.shape[1]]
    sizes = np.abs(slopes @ centre + constants) + abs(slopes) @ units
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _with_dual(outer: ConicSet, term: Term, level: int) -> ConicSet:
    """Add ``y`` in the dual cones, with ``Gᵀy + cost == 0`` and ``h·y / n <= level``."""
    inner, (slopes, constants) = term.compiled.program.set, term.cost
    cones = [cone for cone in inner.cones if cone.kind != "zero"]
    limited = np.concatenate([np.zeros(0, int), *(cone.rows.ravel() for cone in cones)])
    blocks = [
        [outer.G, None],
        [term.rows * _on_level(1, level, outer), sp.csr_array(-term.factor * inner.h[None])],
        [_widened(slopes, outer), inner.G.T],
        [None, inner.dual_to_primal()[0][limited]],
    ]
    known = term.rows * term.factor * term.compiled.constant
    h = np.r_[outer.h, -known, constants, np.zeros(len(limited))]

    first, place = len(outer.h), np.zeros(len(inner.h), int)
    place[limited] = first + 1 + len(constants) + np.arange(len(limited))
    added = [
        Cone("nonneg", np.array([[first]])),
        Cone("zero", first + 1 + np.arange(len(constants))[:, None]),
        *(replace(cone, rows=place[cone.rows]) for cone in cones),
    ]
    return ConicSet(sp.block_array(blocks, format="csr"), h, merge([*outer.cones, *added]))


def _balanced_slopes(terms: list[Term], points: list[Array], prices: Array, total: Array) -> Array:
    """Each term's slope at its point, changed a little so that at their prices they add up to
    ``total``. A term takes its share of the change by how much it depends on each decision."""
    shape = len(terms), len(total)
    worth = np.reshape([term.factor * price for term, price in zip(terms, prices)], (-1, 1))
    slopes = np.reshape([z @ t.cost[0] / t.rows for t, z in zip(terms, points)], shape)
    reach = np.reshape([abs(term.cost[0]).sum(axis=0) / term.rows for term in terms], shape)
    missing, all_reach = total - (worth * slopes).sum(axis=0), (worth * reach).sum(axis=0)
    return slopes + reach * missing / np.where(all_reach > 0, all_reach, 1)


def _on_level(count: int, level: int, where: ConicSet) -> sp.csr_array:
    """So many rows that read the level."""
    return sp.eye_array(where.G.shape[1], format="csr")[np.full(count, level)]


def _widened(rows: sp.csr_array, where: ConicSet) -> sp.csr_array:
    """Rows on the leading columns, as rows on all."""
    return sp.csr_array(rows @ sp.eye_array(rows.shape[1], where.G.shape[1]))
