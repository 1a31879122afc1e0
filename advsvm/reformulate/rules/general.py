"""The general program: one atom for each cell, with its mass and its moments as the variables.

By Jensen's inequality, the mass on a cell may be moved to its mean. With each function replaced by
its epigraph, and each atom's columns multiplied by its mass, every constraint is conic.

Accepts every problem. Exact for convex constraints. What is not convex is made linear, by cutting
the support at its kinks and lifting its monomials. An equation on a convex moment is only relaxed,
unless the program is *tight*.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint, Lifted, Square
from advsvm.certify.room import find_room
from advsvm.errors import AdvsvmError, TooLarge
from advsvm.memory import ALWAYS_FITS
from advsvm.reformulate.assembly import Assembly
from advsvm.reformulate.domains import check_domains
from advsvm.reformulate.exactness import relaxed
from advsvm.reformulate.lowering import Lowering
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.motion import Motion
from advsvm.reformulate.relaxation import Relaxation, matrix_order, relax
from advsvm.reformulate.rule import Higher, Moments, Program, Rule
from advsvm.reformulate.scaling import Scaling, choose_scaling, power_of_two, room_about
from advsvm.reformulate.sizes import BUILDING, CVXPY, Footprint, Size, check_program
from advsvm.reformulate.space import Layout, Level
from advsvm.reformulate.stretching import stretched, template_scaling
from advsvm.spec.epigraphs import conic_epigraph
from advsvm.spec.interval import Array, spread_to
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature

THIN = 2.0**-40
"""A cell that is narrower than this share of its distance from the origin is a single point."""

MANY_ROWS = 16
"""From here on, it adds little to build one row's program first, to learn the size of the whole."""

LARGE_MATRIX = 400
"""Entries. The program for a smaller one is soon built, and is then measured as it is."""


class General(Rule):
    forms: ClassVar[tuple[str, ...]] = ("cone", "auto", "lmi")
    takes_features = takes_templates = True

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
        order: int = 0,
        ignored: Mapping[Constraint, Array] | None = None,
        use: Footprint = CVXPY,
    ) -> "GeneralProgram":
        """It is refused unless there is memory to build it, and then for its ``use``."""
        lmi = self.form == "lmi"
        relaxation = relax(problem, lmi, tight, order)
        size, work = _least_size(problem, relaxation, lmi), BUILDING + use
        size = replace(size, dense=size.dense + problem.n * _least_dense(problem))
        rows_are_small = work.bytes(size.times(1 / problem.n)) < ALWAYS_FITS
        if problem.n >= MANY_ROWS and rows_are_small and work.bytes(size) > ALWAYS_FITS:
            with suppress(AdvsvmError):  # one row alone may fail where all together do not
                one = self.program(problem.take(np.arange(1)), None, tight, None, order).set
                size = Size.of(one).times(problem.n)
        check_program(size, work)
        return GeneralProgram(problem, relaxation, lmi, scaling, anchors, ignored or {})

    def rows_at_once(self) -> int:
        """A solver's time grows faster than its program, so programs are kept small."""
        if self.whole.n == 1:
            return 1
        relaxation, d = relax(self.whole), self.whole.d
        monomials = relaxation.monomials
        matrices = self.form == "lmi" or (monomials and not monomials.separate)
        columns = (
            monomials.count() if monomials and relaxation.localised else d ** (1 + bool(matrices))
        )
        return min(2**13 // (relaxation.cells.count * columns), 256)


def _least_size(problem: Problem, relaxation: Relaxation, lmi: bool) -> Size:
    """What the atoms alone take, if every coordinate can move."""
    monomials, atoms = relaxation.monomials, problem.n * relaxation.cells.count
    if monomials and not monomials.separate:
        return Size.least(atoms, matrix_order(monomials) - 1, lifted=True)
    if lmi and any(node.op == "norm" for c in problem.moments for node in c.slack.walk()):
        return replace(Size.least(atoms, problem.d, lifted=True), dense=0)  # an arrow is sparse
    return Size.least(atoms, problem.d, lifted=False)


def _least_dense(problem: Problem) -> float:
    """The LMIs of the functions of a large matrix, such as ``normNuc``, which each row needs."""

    def is_large(arg: Node) -> bool:
        is_full = arg.size <= 2 * problem.d  # with more entries, it may be sparse, as diag(z) is
        return arg.random and len(arg.shape) == 2 and arg.size > LARGE_MATRIX and is_full

    nodes = {node for c in problem.constraints for node in c.slack.walk() if node.op == "atom"}
    large = [node for node in nodes if any(map(is_large, node.args)) and curvature(node)]
    return sum(Size.of(conic_epigraph(node)).dense for node in large)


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
        relaxation: Relaxation,
        lmi: bool,
        scaling: Scaling | None,
        anchors: Array | None,
        ignored: Mapping[Constraint, Array],
    ) -> None:
        self.problem, self.relaxation, self.cells = problem, relaxation, relaxation.cells
        choose = template_scaling if problem.parametric else choose_scaling
        self.scaling = scaling or choose(problem)
        check_domains(problem, self.scaling.centre)
        self.room = find_room(problem, self.cells, problem.enclose(self.scaling.centre[:, None]))
        self.occupied = ~self.room.empty
        self.layout = (
            self._fitted_layout(anchors) if relaxation.localised else self._layout(anchors)
        )
        self.space = Lowering(
            problem, self.scaling, self.layout, relaxation, self.room, lmi, ignored
        )
        space = self.space
        moving = [row for c in space.held for row in space.rows[c]]
        self.assembly = Assembly(space, self.occupied, space.total_mass, space.features, moving)
        self.set = self.assembly.set

    @cached_property
    def relaxed(self) -> list[str]:
        return relaxed(self.space, self.cells, self.room)

    @property
    def rewrites(self) -> list[str]:
        space, cells = self.space, self.cells.count // self.problem.loss.count
        steps = ["centre and scale each coordinate", "one atom for each piece (Jensen)"]
        if pinned := int((self.scaling.step == 0).sum()):
            steps.append(f"drop {pinned} coordinates that cannot move")
        if cells > 1:
            steps.append(f"split the support into {cells} cells")
        if space.lift and self.relaxation.localised:
            steps.append(f"lift the moments up to degree {space.lift.monomials.degree}")
        elif space.lift:
            steps.append(
                f"lift the second moments to a {'matrix' if space.lift.full else 'diagonal'}"
            )
        if space.bounded:
            squares = any(node.quadratic for node in space.bounded)
            steps.append("bound each moment by its epigraph" + " (Schur complement)" * squares)
        return steps + ["write second-order cones as LMIs"] * (
            space.epigraphs.lmi and bool(space.bounded)
        )

    def motion(self) -> Motion:
        if not self.problem.parametric:  # a part of a sum may have none of the bounds
            return Motion.still(self.set)
        return stretched(self.space, self.assembly)

    def _layout(self, anchors: Array | None) -> Layout:
        """An atom that is expected far away is centred there, in steps as long as that distance."""
        scaling, shape = self.scaling, self.room.low.shape
        centre, step = (spread_to(a[:, None], shape) for a in (scaling.centre, scaling.step))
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

    def _fitted_layout(self, anchors: Array | None) -> Layout:
        """Powers magnify any misfit, so a cell is centred in itself, in steps that fit in it."""
        assert self.relaxation.monomials
        problem, room, centre = self.problem, self.room, self.scaling.centre[:, None]
        layout = self._layout(
            np.zeros((problem.n, problem.loss.count, 1)) if anchors is None else anchors
        )
        low, high = centre + room.low, centre + room.high
        if self.cells.boxes:
            low, high = np.fmax(low, self.cells.boxes.low), np.fmin(high, self.cells.boxes.high)
        with np.errstate(invalid="ignore"):
            middle, half = (low + high) / 2, (high - low) / 2
            narrow = (half < layout.step) & self.occupied[..., None]
            narrow &= self.relaxation.monomials.is_lifted
            step = np.where(half > THIN * np.abs(middle), power_of_two(half), 0)
        return Layout(
            np.where(narrow, middle, layout.centre),
            np.where(narrow, step, layout.step),
            layout.near,
        )

    @cached_property
    def _feature_map(self) -> sp.csr_array:
        """From the features' coefficients ``(n, L, F)`` to what each column earns."""
        form, (n, B), F = self.space.features, self.occupied.shape, self.problem.loss.C.shape[2]
        shape = self.set.G.shape[1], n * self.problem.loss.count * F
        if form is None:
            return sp.csr_array(shape)
        line, feature = np.divmod(form.row, F)
        column = self.assembly.columns.reshape(n * B, -1)[line, form.col]
        piece = line // B * self.problem.loss.count + self.cells.piece[line % B]
        used = column >= 0
        return sp.csr_array((form.data[used], (column[used], (piece * F + feature)[used])), shape)

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        problem, columns, d = self.problem, self.assembly.columns, self.problem.d
        n, L, width = problem.n, problem.loss.count, self.set.G.shape[1]
        weight = (n * problem.shares)[:, None]
        line = np.arange(n)[:, None] * L + self.cells.piece

        def placed(where: Array, index: Array, values: Array, size: int) -> sp.csr_array:
            used = where >= 0
            values = spread_to(values, where.shape)[used]
            return sp.csr_array((values, (where[used], index[used])), (width, size))

        by_mass = placed(columns[..., 0], line, weight, n * L)
        entries = line[..., None] * d + np.arange(d)
        by_move = placed(
            columns[..., 1 : d + 1], entries, weight[..., None] * self.layout.step, n * L * d
        )
        scores, margins = problem.loss.score_map(self.scaling.centre)
        if (shift := self.layout.centre - self.scaling.centre[:, None]).any():
            masses = spread_to(columns[..., :1], shift.shape)
            by_move += placed(masses, entries, weight[..., None] * shift, n * L * d)
        M = by_mass @ scores + by_move @ problem.loss.slope_map(n)
        if problem.loss.features:
            by_row = sp.diags_array(weight[self.assembly.column_line // self.cells.count, 0])
            M += by_row @ self._feature_map @ problem.loss.feature_map(n)
        return M, by_mass @ margins

    def cost(self, heights: Array, slopes: Array) -> Array:
        """What each column earns, for ``heights + slopes @ (xbar - centre)`` plus the features."""
        slopes, shift = (
            slopes[:, self.cells.piece],
            self.layout.centre - self.scaling.centre[:, None],
        )
        cost, columns = np.zeros(self.set.G.shape[1] + 1), self.assembly.columns
        cost[columns[..., 0]] = heights[:, self.cells.piece] + np.vecdot(slopes, shift)
        cost[columns[..., 1 : self.problem.d + 1]] = slopes * self.layout.step
        if self.problem.loss.features is None:
            return cost[:-1]
        C = self.problem.loss.C.mid
        return cost[:-1] + self._feature_map @ spread_to(C, (self.problem.n, *C.shape[1:])).ravel()

    def moments(self, z: Array) -> Moments:
        values, d = np.append(z, 0)[self.assembly.columns], self.problem.d
        step, shift = self.layout.step, self.layout.centre - self.scaling.centre[:, None]
        mass, own = values[..., 0], values[..., 1 : d + 1] * step
        move, second = own + mass[..., None] * shift, None
        higher = None
        if self.space.localisers:
            monomials = self.space.localisers.monomials
            higher = Higher(
                monomials,
                values[..., : monomials.count()],
                self.space.localisers.known,
                self.layout,
            )
        elif self.space.lift and self.space.lift.full:
            second = values[..., self.space.lift.table[1:, 1:]] * _outer(step, step)
            second += _outer(move, shift) + _outer(shift, own)
        elif self.space.lift:
            second = (
                values[..., np.diag(self.space.lift.table)[1:]] * step**2 + (move + own) * shift
            )
        return Moments(
            mass, move, self.cells.piece, second, self.room.low, self.room.high, self.cells, higher
        )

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
            if not c.semidefinite and c in space.rows:
                multipliers[c][assembly.idle[: len(multipliers[c]), None, space.rows[c]]] = np.nan
        return DualPoint(
            self.scaling.centre,
            multipliers,
            {node: price(columns) for node, columns in space.slopes.items()},
            {node: price(columns) for node, columns in space.conic.items()},
            self.cells.cut,
            None if space.secants is None else price(space.secants),
            self._added_curvature(y, weights),
            lifted=self._lifted(price),
        )

    def _lifted(self, price: Callable[[Array], Array]) -> Lifted | None:
        """The checker finds a maximum along one coordinate without the edges' multipliers."""
        if not (localisers := self.space.localisers):
            return None
        monomials, layout = localisers.monomials, self.layout
        squares = [block.square(price(block.columns)) for block in localisers.blocks]
        nothing = Square((), np.zeros(1, int), np.zeros((*self.occupied.shape, 1, 1)))
        gram = next((square for square in squares if not square.faces), nothing)
        needed = (
            square
            for square in squares
            if any(face.constraint or not monomials.separate for face in square.faces)
        )
        return Lifted(monomials, layout.centre, layout.step, tuple(needed), gram)

    def _added_curvature(self, y: Array, weights: Array) -> Array | None:
        """What a solver leaves of the quadratic's coefficients must not make it convex."""
        if not self.space.lift or self.relaxation.localised:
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
