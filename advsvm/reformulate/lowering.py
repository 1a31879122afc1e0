"""A problem's constraints as cones: on one atom, on a row's moments, and on the pooled moments."""

from typing import NoReturn

import numpy as np
import scipy.sparse as sp

from advsvm.certify.cells import Cells
from advsvm.certify.conjugates import in_table
from advsvm.certify.room import Room
from advsvm.errors import SpecError
from advsvm.reformulate.forms import (
    Form,
    constant,
    constants,
    only,
    positive,
    row_of,
    scaled,
    total,
)
from advsvm.reformulate.functions import Epigraphs
from advsvm.reformulate.lift import Lift, LiftKind, is_diagonal
from advsvm.reformulate.means import states_mean
from advsvm.reformulate.scaling import Scaling
from advsvm.reformulate.space import Layout, Level, Space
from advsvm.spec.cones import unpack
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node, linear_maps
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature, monotonicity

_NOT_CONVEX = (
    "this is not convex by CVXPY's rules. Bound a convex function from above or a concave one "
    "from below; only quadratic moments may go either way. Write a variance about the known mean, "
    "as in E(square(xbar - x)), and square both sides to remove a root."
)


class Lowering(Space):
    """The cones of a whole problem, and the perturbations from which its dual point is read.

    Attributes
    ----------
    multipliers, slopes, conic, secants, mean_slopes
        The columns whose prices are the fields of a ``DualPoint`` with those names. The last are
        the slopes that were left out of the moments, which the stated means have to cancel.
    rows, slack_bends, entry_bends
        For each constraint: its rows, its curvatures, and which way each entry of its slack mostly
        bends.
    bounded
        The functions inside ``E`` that are only bounded, by a column of their own.
    """

    def __init__(
        self,
        problem: Problem,
        scaling: Scaling,
        layout: Layout,
        cells: Cells,
        room: Room,
        lift: LiftKind,
        lmi: bool,
    ) -> None:
        super().__init__(problem, layout)
        self.scaling, self.winners, self.epigraphs = scaling, cells.winners, Epigraphs(self, lmi)
        self.multipliers: dict[Constraint, Array] = {}
        self.slopes: dict[Node, Array] = {}
        self.conic: dict[Node, Array] = {}
        self.secants: Array | None = None
        self.rows: dict[Constraint, Array] = {}
        self.slack_bends: dict[Constraint, set[int]] = {}
        self.entry_bends: dict[Constraint, Array] = {}
        self.bounded: list[Node] = []
        self._forms: dict[Node, Form] = {}
        self._within: list[Node] = []
        self._at_centre = problem.enclose(Interval.rounded(scaling.centre[:, None]))

        mass = constant(np.ones(self.lines))
        self.require(mass, "nonneg")
        self.lift = Lift(self, lift == "full") if lift else None
        self.level = Level.ROW
        self.total_mass = self.require(-mass, "zero")[0]
        self._mean_perturbation, self.mean_slopes = self.perturbed(constant(0 * layout.centre))
        for c in problem.moments:
            self._impose(c, np.ones((cells.count, 1), bool))
        squares = {c.squared for c in problem.support}
        for condition in cells.conditions:
            if condition.constraint not in squares:
                self._impose(condition.constraint, condition.binds)
        self.level, self.binds = Level.ATOM, np.ones((cells.count, 1), bool)
        if self.lift:
            self._cut_lift(self.lift, room)
            self.lift.close()

    def _impose(self, c: Constraint, binds: Array) -> None:
        """Add a constraint, with each entry at unit size."""
        self.level = Level.POOL if c.pooled else Level.ROW if c.moments else Level.ATOM
        self.binds = np.any(binds, axis=1, keepdims=True)
        try:
            slack = self.form(c.slack)
            bends = self.slack_bends[c] = self.curvatures(slack)
            one_way = c.linear or (not c.curved and len(bends) == 1)
            relaxable = c.relation == "==" and bool(c.moments) and one_way
            allowed = set() if c.semidefinite or c.relation == "==" else {-1}
            if c.written is not None and not relaxable and bends - allowed:
                self._refuse()
        except SpecError as error:
            raise c.error(error) from None
        signs = np.sign(slack.data) * self.bends[slack.indices]
        self.entry_bends[c] = np.sign(
            np.bincount(row_of(slack) % c.slack.size, signs, c.slack.size)
        )
        if c.moments and not states_mean(c):
            slack = self._without_means(slack)
        slack, self.multipliers[c] = self.perturbed(self._without_rounding(c, slack))
        size = self.sizes(slack)
        if not c.semidefinite:
            kind = "zero" if c.relation == "==" else "nonneg"
            self.rows[c] = self.require(scaled(slack, 1 / positive(size)), kind, binds)
            return
        order = c.slack.shape[0]
        root = np.sqrt(positive(size[:, :: order + 1]))
        # A zero line and column say nothing, but would leave the cone without an interior.
        idle = np.eye(order) * ~size.reshape(-1, order, order).any(axis=2, keepdims=True)
        slack = total([scaled(slack, 1 / (root[:, :, None] * root[:, None])), constant(idle)])
        self.rows[c] = self.require(self.each(unpack(order).T, slack), "psd")

    def _without_means(self, slack: Form) -> Form:
        """Leave out the multiples of ``E δ`` that are zero. They can dwarf the rest of a moment."""
        size, step = slack.shape[0] // self.lines, self.layout.step.reshape(self.lines, -1)
        home = self.home_lines()
        slopes = slack[(home[:, None] * size + np.arange(size)).ravel()]
        line, axis = row_of(slopes) // size, slopes.indices - 1
        known = (axis >= 0) & (axis < self.d)
        known[known] = self.scaling.means.fixed[line[known] // self.cells, axis[known]]
        if not known.any():
            return slack
        line, axis = line[known], axis[known]
        entries = (
            slopes.data[known] / step[home[line], axis],
            (row_of(slopes)[known], line * self.d + axis),
        )
        matrix = sp.csr_array(entries, (slack.shape[0], self.lines * self.d))
        moves = total([self.point, constant(-np.repeat(self.scaling.centre, self.cells, axis=0))])
        return total([slack, matrix @ total([self._mean_perturbation, -moves])])

    def _without_rounding(self, c: Constraint, slack: Form) -> Form:
        """A mean's constant, or an entry that cannot move, is zero if it is so to rounding."""
        noise = np.broadcast_to(
            self._at_centre.flat(c.slack).radii, (self.n, self.cells, c.slack.size)
        )
        still = (self.sizes(slack, with_constant=False) == 0).ravel() | states_mean(c)
        tiny = still & (np.abs(constants(slack)) <= 2 * noise.ravel()) & np.isfinite(noise.ravel())
        return only(slack, (slack.indices > 0) | ~tiny[row_of(slack)])

    def _cut_lift(self, lift: Lift, room: Room) -> None:
        """A box or a ball bounds the lifted squares as well."""
        shift = self.layout.centre - self.scaling.centre[:, None]
        boxed = np.isfinite(room.low) & np.isfinite(room.high) & (self.layout.step > 0)
        if boxed.any():
            low, high = (np.where(boxed, edge - shift, 0) for edge in (room.low, room.high))
            secants, self.secants = self.perturbed(lift.secants(low, high))
            self.require(
                scaled(secants, boxed.ravel() / positive(self.sizes(secants)).ravel()), "nonneg"
            )
        for ball in filter(None, (c.squared for c in self.problem.support)):
            if lift.full or is_diagonal(ball.left, self.at, self.d):
                arg = self.form(ball.left.args[0])
                self._forms[ball.left] = lift.product(ball.left, arg, arg)
                self._impose(ball, self.binds)

    def form(self, node: Node) -> Form:
        if node not in self._forms:
            self._forms[node] = self._new_form(node)
        return self._forms[node]

    def _new_form(self, node: Node) -> Form:
        if node.op == "E" and node.random:
            return self._expectation(node)
        if not node.random or node.linear:
            return super().form(node)
        if self.lift and node.quadratic and [outer.op for outer in self._within] == ["E"]:
            return self.lift.product(node, self.form(node.args[0]), self.form(node.args[-1]))
        if not curvature(node):
            self._refuse()
        args = self._arguments(node)
        if node in self.winners and node.branches:
            chosen = np.flatnonzero(
                np.broadcast_to(self.winners[node], (self.n, *self.winners[node].shape))
            )
            return self.form(node.branches)[chosen]
        if any(outer.op == "E" for outer in self._within):
            self.bounded.append(node)
        if not in_table(node):
            value, self.conic[node] = self.epigraphs.of_unknown(node, args)
            return value
        arg, self.slopes[node] = self.perturbed(args[0])
        return self.epigraphs.of(node, arg)

    def _expectation(self, node: Node) -> Form:
        level, self.level = self.level, Level.ATOM
        within, self._within = self._within, [node]
        form = self.form(node.args[0])
        self.level, self._within = level, within
        if not node.data:
            return form
        # Only the mean of the rows' constants matters, and they may cancel.
        own = self.offsets(form)
        return total([form, constant(self.problem.shares @ own[:: self.cells] - own)])

    def _arguments(self, node: Node) -> list[Form]:
        self._within.append(node)
        args = [self.form(arg) for arg in node.args]
        self._within.pop()
        for index, (arg, form) in enumerate(zip(node.args, args)):
            bends = set() if arg.affine else self.curvatures(form)
            if bends and bends != {monotonicity(node, index) * curvature(node)}:
                self._refuse()
        if not node.elementwise or all(arg.size == node.size for arg in node.args):
            return args
        maps = linear_maps(Node("add", node.shape, node.args), self.at, self.lines)
        return [M @ form for (_, M), form in zip(maps, args)]

    def _refuse(self) -> NoReturn:
        raise SpecError(_NOT_CONVEX)
