"""The general program: one atom for each cell, with its mass and its moments as the variables.

By Jensen's inequality, the mass on a cell may be moved to its mean. With each function replaced by
its epigraph, and each atom's columns multiplied by its mass, every constraint is conic.

Accepts every problem. Exact for convex constraints. An equation on a curved moment is relaxed,
unless the program is *tight*: it then lifts squares and cuts the support at kinks, which makes
those moments linear.
"""

from functools import cached_property
from math import prod
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint
from advsvm.certify.cells import branch_counts, cut_into_cells, kinks_of
from advsvm.certify.room import find_room
from advsvm.errors import SpecError
from advsvm.reformulate.assembly import Assembly
from advsvm.reformulate.domains import check_domains
from advsvm.reformulate.exactness import relaxed
from advsvm.reformulate.lift import choose_lift
from advsvm.reformulate.lowering import Lowering
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.rule import Moments, Program, Rule
from advsvm.reformulate.scaling import Scaling, choose_scaling, power_of_two, room_about
from advsvm.reformulate.sizes import TooLarge, check_size
from advsvm.reformulate.space import Layout, Level
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

MAX_CELLS = 64  # for each piece; beyond it the support is not cut


class General(Rule):
    forms: ClassVar[tuple[str, ...]] = ("cone", "auto", "lmi")
    takes_features = True

    def refusal(self) -> str | None:
        return None

    def apply(self, problem: Problem) -> "GeneralProgram":
        """The smallest exact program, or failing that the best relaxation that fits."""
        program = self.program(problem)
        try:
            return (
                self.program(problem, program.scaling, tight=True) if program.relaxed else program
            )
        except TooLarge:
            return program

    def program(
        self,
        problem: Problem,
        scaling: Scaling | None = None,
        tight: bool = False,
        anchors: Array | None = None,
    ) -> "GeneralProgram":
        return GeneralProgram(problem, self.form == "lmi", scaling, tight, anchors)

    def rows_at_once(self) -> int:
        """A solver's time grows faster than its program, so programs are kept small."""
        problem = self.whole
        matrices = self.form == "lmi" or choose_lift(problem, lmi=False, tight=False) == "full"
        return min(2**13 // (problem.loss.count * problem.d ** (1 + matrices)), 256)


class OnEdge(General):
    """The general program leaves out what cannot move, so is smaller if a mean is on an edge."""

    forms = ("reduced", "auto")

    def refusal(self) -> str | None:
        problem, means = self.whole, stated_means(self.whole)
        if means.fixed.any():
            room = room_about(problem, np.where(means.fixed, means.value, problem.X))
            if (means.fixed & (room.up == 0) & (room.down == 0)).any():
                return None
        return "a mean on the edge of the support, or a coordinate with no budget"


class GeneralProgram(Program):
    """``anchors`` ``(n, L, d)`` may say how far from the centre each piece's atom is expected."""

    def __init__(
        self,
        problem: Problem,
        lmi: bool,
        scaling: Scaling | None,
        tight: bool,
        anchors: Array | None,
    ) -> None:
        if problem.loss.features is not None:
            raise SpecError("the loss is not a maximum of affine pieces.")
        lift, kinks = choose_lift(problem, lmi, tight), kinks_of(problem) if tight else ()
        kinks = kinks if prod(branch_counts(kinks)) <= MAX_CELLS else ()
        self.problem, self.cells = problem, cut_into_cells(problem, kinks)
        arrows = lmi and any(n.op == "norm" for c in problem.moments for n in c.slack.walk())
        check_size(problem.n * self.cells.count, problem.d, lift == "full" or arrows)
        self.scaling = scaling or choose_scaling(problem)
        check_domains(problem, self.scaling.centre)
        self.room = find_room(problem, self.cells, problem.enclose(self.scaling.centre[:, None]))
        self.occupied = ~self.room.empty
        self.layout = self._layout(anchors)
        self.space = Lowering(problem, self.scaling, self.layout, self.cells, self.room, lift, lmi)
        if lift != "full":
            check_size(problem.n * self.cells.count, int((~self.space.perturbs).sum()), False)
        self.assembly = Assembly(self.space, self.occupied, self.space.total_mass)
        self.set = self.assembly.set

    @cached_property
    def relaxed(self) -> list[Constraint]:
        return relaxed(self.space, self.cells, self.room)

    @property
    def rewrites(self) -> list[str]:
        space, cells = self.space, self.cells.count // self.problem.loss.count
        steps = ["centre and scale each coordinate", "one atom for each piece (Jensen)"]
        if pinned := int((self.scaling.step == 0).sum()):
            steps.append(f"drop {pinned} coordinates that cannot move")
        if cells > 1:
            steps.append(f"split the support into {cells} cells")
        if space.lift:
            steps.append(
                f"lift the second moments to a {'matrix' if space.lift.full else 'diagonal'}"
            )
        if space.bounded:
            squares = any(node.quadratic for node in space.bounded)
            steps.append("bound each moment by its epigraph" + " (Schur complement)" * squares)
        return steps + ["write second-order cones as LMIs"] * (
            space.epigraphs.lmi and bool(space.bounded)
        )

    def _layout(self, anchors: Array | None) -> Layout:
        """An atom that is expected far away is centred there, in steps as long as that distance."""
        scaling, shape = self.scaling, self.room.low.shape
        centre, step = (np.broadcast_to(a[:, None], shape) for a in (scaling.centre, scaling.step))
        if anchors is None:
            return Layout(centre, step, np.ones(shape[:2], bool))
        move = np.where(
            self.occupied[..., None],
            np.clip(anchors[:, self.cells.piece], self.room.low, self.room.high),
            0,
        )
        move = move * (step > 0)
        distance = np.abs(scaling.in_steps(move)).max(axis=2)
        near = distance <= np.maximum(distance.min(axis=1, keepdims=True), 1)
        longer = np.minimum(
            step * np.maximum(distance, 1)[..., None], self.room.high - self.room.low
        )
        longer = power_of_two(np.maximum(longer, step))
        far = ~near[..., None]
        return Layout(np.where(far, centre + move, centre), np.where(far, longer, step), near)

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        problem, columns, d = self.problem, self.assembly.columns, self.problem.d
        n, L, width = problem.n, problem.loss.count, self.set.G.shape[1]
        weight = (n * problem.shares)[:, None]
        line = np.arange(n)[:, None] * L + self.cells.piece

        def placed(where: Array, index: Array, values: Array, size: int) -> sp.csr_array:
            used = where >= 0
            values = np.broadcast_to(values, where.shape)[used]
            return sp.csr_array((values, (where[used], index[used])), (width, size))

        by_mass = placed(columns[..., 0], line, weight, n * L)
        entries = line[..., None] * d + np.arange(d)
        by_move = placed(
            columns[..., 1 : d + 1], entries, weight[..., None] * self.layout.step, n * L * d
        )
        scores, margins = problem.loss.score_map(self.scaling.centre)
        return by_mass @ scores + by_move @ problem.loss.slope_map(n), by_mass @ margins

    def cost(self, heights: Array, slopes: Array) -> Array:
        """What each column earns, for pieces ``heights + slopes @ (xbar - centre)``."""
        slopes, shift = (
            slopes[:, self.cells.piece],
            self.layout.centre - self.scaling.centre[:, None],
        )
        cost, columns = np.zeros(self.set.G.shape[1] + 1), self.assembly.columns
        cost[columns[..., 0]] = heights[:, self.cells.piece] + np.vecdot(slopes, shift)
        cost[columns[..., 1 : self.problem.d + 1]] = slopes * self.layout.step
        return cost[:-1]

    def moments(self, z: Array) -> Moments:
        values, d = np.append(z, 0)[self.assembly.columns], self.problem.d
        step, shift = self.layout.step, self.layout.centre - self.scaling.centre[:, None]
        mass, own = values[..., 0], values[..., 1 : d + 1] * step
        move, second = own + mass[..., None] * shift, None
        if self.space.lift and self.space.lift.full:
            second = values[..., self.space.lift.table[1:, 1:]] * _outer(step, step)
            second += _outer(move, shift) + _outer(shift, own)
        elif self.space.lift:
            second = (
                values[..., np.diag(self.space.lift.table)[1:]] * step**2 + (move + own) * shift
            )
        return Moments(mass, move, self.cells.piece, second, self.room.low, self.room.high)

    def dual_point(
        self,
        problem: Problem,
        y: Array,
        weights: Array | None = None,
        left_out: Array | float = 0.0,
    ) -> DualPoint:
        """``weights`` ``(n,)`` multiplied the losses, whose slopes had ``left_out`` removed."""
        space, assembly = self.space, self.assembly
        weights = problem.n * problem.shares if weights is None else weights
        prices = np.append(assembly.sensitivity.T @ y, 0)

        def price(columns: Array) -> Array:
            return prices[assembly.perturbations[self.copies(columns)]] / self.unit_price(
                columns, weights
            )

        multipliers = {
            c: self._signed(c, price(columns)) for c, columns in space.multipliers.items()
        }
        self.scaling.means.cancel(price(space.mean_slopes)[:, 0] + left_out, problem, multipliers)
        for c in problem.moments:
            if not c.semidefinite:
                multipliers[c][assembly.idle[: len(multipliers[c]), None, space.rows[c]]] = np.nan
        return DualPoint(
            self.scaling.centre,
            multipliers,
            {node: price(columns) for node, columns in space.slopes.items()},
            {node: price(columns) for node, columns in space.conic.items()},
            tuple(self.cells.winners),
            None if space.secants is None else price(space.secants),
            self._ridge(y, weights),
        )

    def _ridge(self, y: Array, weights: Array) -> Array | None:
        """What a solver leaves of the quadratic's coefficients must not make it convex."""
        if not self.space.lift:
            return None
        table = self.space.lift.table[1:, 1:]
        squares = np.where(table >= 0, self.assembly.columns[..., table], -1)
        residual = np.abs(np.append(self.set.G.T @ y, 0))[squares]
        step = np.where(self.layout.step > 0, self.layout.step, np.inf)
        ridge = 2 * residual.sum(axis=3) / (weights[:, None, None] * step**2)
        return ridge if self.space.secants is not None else ridge.max(axis=1, keepdims=True)

    def copies(self, columns: Array) -> tuple[slice, slice, Array]:
        """The index of the distinct copies of some of the space's columns."""
        level = self.space.levels[columns[0]]
        return (
            slice(1 if level == Level.POOL else None),
            slice(None if level == Level.ATOM else 1),
            columns,
        )

    def unit_price(self, columns: Array, weights: Array) -> Array:
        """What the program's Lagrangian gains from a perturbation whose price is one."""
        pooled = self.space.levels[columns[0]] == Level.POOL
        return weights.sum(keepdims=True)[:, None, None] if pooled else weights[:, None, None]

    def _signed(self, c: Constraint, multiplier: Array) -> Array:
        """A relaxed equation acts as an inequality, so only noise can give it the other sign."""
        wrong = multiplier * self.space.entry_bends[c] > 0
        return np.where(wrong, 0, multiplier) if c.relation == "==" else multiplier


def _outer(left: Array, right: Array) -> Array:
    return left[..., None] * right[..., None, :]
