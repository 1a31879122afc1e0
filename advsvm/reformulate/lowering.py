"""A problem's constraints as cones: on one atom, on a row's moments, and on the pooled moments."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from advsvm.certify.cells import Cells
from advsvm.certify.conjugates import in_table
from advsvm.certify.expansion import Expansion
from advsvm.certify.positivity import Faces
from advsvm.certify.room import Room
from advsvm.errors import SpecError
from advsvm.reformulate.curvature import bounds_a_ball
from advsvm.reformulate.equations import orthonormal
from advsvm.reformulate.forms import Form, constant, constants, positive, scaled
from advsvm.reformulate.functions import Epigraphs
from advsvm.reformulate.lift import Lift
from advsvm.reformulate.localisers import Localisers
from advsvm.reformulate.means import states_mean
from advsvm.reformulate.relaxation import Relaxation, degrees_on, is_diagonal
from advsvm.reformulate.scaling import Scaling
from advsvm.reformulate.space import Layout, Level, Space
from advsvm.spec.cases import table_of
from advsvm.spec.cones import unpack
from advsvm.spec.interval import Array, Interval, spread_to
from advsvm.spec.nodes import Node, linear_maps, random_arguments
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse, total
from advsvm.spec.tracing import Condition, Constraint
from advsvm.spec.trees import curvature, monotonicity
from advsvm.spec.walks import bottom_up, parents_first

_EDGE_ROUNDING = 16  # operations, by which the edges of a cell that is one point may be off
_NOT_CONVEX = (
    "this is not convex by CVXPY's rules, nor a piecewise polynomial of xbar. Bound a convex "
    "function from above or a concave one from below. Write a variance about the known mean, as in "
    "E(square(xbar - x)), square both sides to remove a root, and put tangents or chords in the "
    "place of any other function."
)
_LOSS_NOT_CONCAVE = (
    "The loss has a term that is no piecewise polynomial of xbar, and it is not concave in a worst "
    "case, or not convex in a best case. For a convex term, put the maximum of some tangents in "
    "its place, which gives a lower bound, or of chords on a bounded support, which gives an upper "
    "one. For a concave term, the minimum of chords gives a lower bound, and of tangents an upper."
)
_CURVED_BESIDE_VARIABLES = (
    "The loss has a term that is no piecewise polynomial of xbar, and also a CVXPY variable or "
    "parameter of yours. Even a concave term is supported only in a loss of numbers. Set their "
    ".value and call worst_case, for each value that you want to compare. Or put a piecewise-"
    "linear function in its place: of a concave term, cp.minimum of tangents is an upper bound."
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
    held
        For each constraint whose bound moves: the constant ``(n, size)`` that is left out of its
        rows along with that bound.
    leading
        Under a localised lift, the size ``(n, 1, size)`` of each moment's terms of highest degree.
    bounded
        The functions inside ``E`` that are only bounded, by a column of their own.
    features, localisers
        The form of the loss's features, and the matrices of a localised lift.
    """

    def __init__(
        self,
        problem: Problem,
        scaling: Scaling,
        layout: Layout,
        relaxation: Relaxation,
        room: Room,
        lmi: bool,
        ignored: Mapping[Constraint, Array],
    ) -> None:
        """The ``ignored`` entries ``(n, 1, size)`` of some moments are left out."""
        super().__init__(problem, layout)
        cells, monomials = relaxation.cells, relaxation.monomials
        self.relaxation, self._ignored, self._degree = relaxation, ignored, degrees_on(cells)
        self.scaling, self.winners, self.epigraphs = scaling, cells.winners, Epigraphs(self, lmi)
        self.multipliers: dict[Constraint, Array] = {}
        self.slopes: dict[Node, Array] = {}
        self.conic: dict[Node, Array] = {}
        self.secants: Array | None = None
        self.rows: dict[Constraint, Array] = {}
        self.slack_bends: dict[Constraint, set[int]] = {}
        self.entry_bends: dict[Constraint, Array] = {}
        self.leading: dict[Constraint, Array] = {}
        self.held: dict[Constraint, Array] = {}
        self.bounded: list[Node] = []
        self._forms: dict[Node, Form] = {}
        self._in_expectation = False  # the features of the loss are in one too
        self._moment_terms: set[Node] = set()  # only linear operations stand between these and E
        self._at_centre = problem.enclose(Interval.rounded(scaling.centre[:, None]))
        self._at_own_centres = problem.enclose(Interval.rounded(layout.centre, _EDGE_ROUNDING))

        mass = constant(np.ones(self.lines))
        self.require(mass, "nonneg")
        self.lift = Lift(self, monomials) if monomials else None
        self._expansion: Expansion | None = None
        if monomials and relaxation.localised:
            self._expansion = Expansion(monomials, cells, problem.enclose(layout.centre))
        self.level = Level.ROW
        self.total_mass = self.require(-mass, "zero")[0]
        self._mean_perturbation, self.mean_slopes = self.perturbed(constant(0 * layout.centre))
        self._equations: list[Form] = []
        for c in problem.moments:
            self._impose(c, np.ones((cells.count, 1), bool))
        if self._equations:
            self.level = Level.ROW
            self.require(orthonormal(self, self.stack(self._equations)), "zero")
        for condition in self._to_impose(cells):
            self._impose(condition.constraint, condition.binds)
        self.level, self.binds = Level.ATOM, np.ones((cells.count, 1), bool)
        self.features = self._features(problem.loss.features) if problem.loss.features else None
        self.localisers: Localisers | None = None
        if self._expansion:
            faces = Faces(self._expansion, cells, room, scaling.centre, layout.centre)
            cost = [] if self.features is None else [self.features]
            self.localisers = Localisers(self, cells, faces, cost)
        elif self.lift:
            self._cut_lift(self.lift, room)
            self.lift.close()

    def _to_impose(self, cells: Cells) -> list[Condition]:
        """A ball is a cone, unless there is a lift for its squared length."""
        if self._expansion:
            return cells.polynomial_conditions
        squares = {one.constraint.squared for one in cells.conditions}
        return [one for one in cells.conditions if one.constraint not in squares]

    def _features(self, node: Node) -> Form:
        """A feature that is only bounded must be bounded on the side that the loss rewards."""
        self._in_expectation = True
        try:
            form = self.form(node)
        except SpecError as error:
            raise SpecError(_LOSS_NOT_CONCAVE if str(error) == _NOT_CONVEX else error) from None
        loss, bends = self.problem.loss, np.sign(form.data) * self.bends[form.col]
        weights = loss.C.mid.reshape(-1, node.size)[:, form.row % node.size]
        if loss.symbolic and bends.any():
            raise SpecError(_CURVED_BESIDE_VARIABLES)
        if (weights * bends > 0).any():
            raise SpecError(_LOSS_NOT_CONCAVE)
        if not self.perturbs[form.col].any():
            return form
        # Prices are read from constraints, so a form that is perturbed must be in one.
        size, own = positive(self.sizes(form, with_constant=False)), self.fresh(node.size)
        offset = constant(constants(form))
        self.require(total([own, scaled(total([offset, -form]), 1 / size)]), "zero")
        return total([scaled(own, size), offset])

    def _impose(self, c: Constraint, binds: Array) -> None:
        """Add a constraint, with each entry at unit size."""
        self.level = Level.POOL if c.pooled else Level.ROW if c.moments else Level.ATOM
        self.binds = np.any(binds, axis=1, keepdims=True)
        slack = self._checked_slack(c)
        signs = np.sign(slack.data) * self.bends[slack.col]
        self.entry_bends[c] = np.sign(np.bincount(slack.row % c.slack.size, signs, c.slack.size))
        if self._expansion and c.curved:
            self.leading[c] = self._leading(slack)
        if c in self._ignored:
            slack = scaled(slack, np.repeat(~self._ignored[c], self.cells, axis=1))
        if c.moments and not states_mean(c):
            slack = self._without_means(slack)
        if c.bound:
            slack, size = self._without_constant(c, slack)
        else:
            slack = self._without_rounding(c, slack)
            size = self.sizes(slack)
        slack, self.multipliers[c] = self.perturbed(slack)
        if self._expansion and self.level == Level.ROW and c.relation == "==" and not c.bound:
            self._equations.append(slack)
            return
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

    def _without_constant(self, c: Constraint, slack: Form) -> tuple[Form, Array]:
        """The slack of a bound that moves, less its constant, and the sizes of its entries."""
        held = self.offsets(slack)
        self.held[c] = held[:: self.cells]
        slack = total([slack, constant(-held)])
        size = self.sizes(slack)
        # No entry is idle, since its bound may grow.
        return slack, np.where(size > 0, size, positive(size.max(axis=1, keepdims=True)))

    def _leading(self, slack: Form) -> Array:
        assert self.lift
        lifted = self.lift.monomials.count()
        degrees = np.append(self.lift.monomials.degrees, 0)[np.minimum(slack.col, lifted)]
        top = np.zeros(slack.shape[0], int)
        np.maximum.at(top, slack.row, degrees)
        sizes = self.sizes(slack.only(degrees == top[slack.row]))
        return sizes.reshape(self.n, self.cells, -1)[:, :1]

    def _checked_slack(self, c: Constraint) -> Form:
        """Refuse a constraint that still bends the wrong way, unless it can be relaxed.

        A bound that moves is left out.
        """
        try:
            slack = -self.form(c.left) if c.bound else self.form(c.slack)
            bends = self.slack_bends[c] = self.curvatures(slack)
            one_way = c.linear or (not c.curved and len(bends) == 1)
            relaxable = c.relation == "==" and bool(c.moments) and one_way
            allowed = set() if c.semidefinite or c.relation == "==" else {-1}
            if c.written is not None and not relaxable and bends - allowed:
                self._refuse()
        except SpecError as error:
            raise c.error(error) from None
        return slack

    def _without_means(self, slack: Form) -> Form:
        """Leave out the multiples of ``E δ`` that are zero. They can dwarf the rest of a moment."""
        size, step = slack.shape[0] // self.lines, self.layout.step.reshape(self.lines, -1)
        home = self.home_lines()
        slopes = slack.take((home[:, None] * size + np.arange(size)).ravel())
        line, axis = slopes.row // size, slopes.col - 1
        known = (axis >= 0) & (axis < self.d)
        known[known] = self.scaling.means.fixed[line[known] // self.cells, axis[known]]
        if not known.any():
            return slack
        line, axis = line[known], axis[known]
        per_move = slopes.data[known] / step[home[line], axis]
        shape = slack.shape[0], self.lines * self.d
        matrix = Sparse.of(slopes.row[known], line * self.d + axis, per_move, shape)
        moves = total([self.point, constant(-np.repeat(self.scaling.centre, self.cells, axis=0))])
        return total([slack, matrix @ total([self._mean_perturbation, -moves])])

    def _without_rounding(self, c: Constraint, slack: Form) -> Form:
        """A mean's constant, or an entry that cannot move, is zero if it is so to rounding."""
        at = self._at_centre if c.moments or not self._expansion else self._at_own_centres
        noise = spread_to(at.flat(c.slack).radii, (self.n, self.cells, c.slack.size))
        still = (self.sizes(slack, with_constant=False) == 0).ravel() | states_mean(c)
        tiny = still & (np.abs(constants(slack)) <= 2 * noise.ravel()) & np.isfinite(noise.ravel())
        return slack.only((slack.col > 0) | ~tiny[slack.row])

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
        for ball in filter(None, (c.squared for c in self.problem.support if bounds_a_ball(c))):
            if lift.full or is_diagonal(ball.left, self.at, self.d):
                arg = self.form(ball.left.args[0])
                self._forms[ball.left] = lift.product(ball.left, arg, arg)
                self._impose(ball, self.binds)

    def form(self, node: Node) -> Form:
        return bottom_up(node, self._below, self._new_form, self._forms)

    def _below(self, node: Node) -> Sequence[Node]:
        """The nodes whose forms come first. An expectation changes the level for its own."""
        if node.op == "E" or not node.random:
            return ()
        if node.linear:
            return random_arguments(node)
        if node in self.winners:
            return (table_of(node),)
        if self.lift and self._lifts(node):
            return node.args if node.quadratic else ()
        return node.args if curvature(node) else ()

    def _new_form(self, node: Node) -> Form:
        if node.op == "E" and node.random:
            return self._expectation(node)
        if not node.random or node.linear:
            return super().form(node)
        if node in self.winners:
            return self._by_case(node)
        if self.lift and self._lifts(node):
            if node.quadratic or self._expansion is None:
                return self.lift.product(node, self.form(node.args[0]), self.form(node.args[-1]))
            return self.lift.polynomial(self._expansion(node).coefficients.mid)
        if not curvature(node):
            self._refuse()
        args = self._arguments(node)
        if self._in_expectation:
            self.bounded.append(node)
        if not in_table(node):
            value, self.conic[node] = self.epigraphs.of_unknown(node, args)
            return value
        arg, self.slopes[node] = self.perturbed(args[0])
        return self.epigraphs.of(node, arg)

    def _lifts(self, node: Node) -> bool:
        if self._expansion:
            return node.multiplies and "E" not in node.uses and self._degree(node) is not None
        return node.quadratic and node in self._moment_terms

    def _by_case(self, node: Node) -> Form:
        """The case that applies on each line. Which one that is must be a convex matter."""
        winners, table = self.winners[node], table_of(node)
        form = self.form(table)
        if node in self.relaxation.needed and self.curvatures(form):
            self._refuse()
        case = np.tile(winners.argmax(axis=2).ravel(), self.n)
        chosen = form.take(np.arange(len(case)) * table.shape[1] + case)
        return scaled(chosen, np.tile(winners.any(axis=2).ravel(), self.n))

    def _expectation(self, node: Node) -> Form:
        level, self.level = self.level, Level.ATOM
        within, self._in_expectation = self._in_expectation, True
        if self.lift:
            self._moment_terms.update(parents_first([node], _linear_in))
        form = self.form(node.args[0])
        self.level, self._in_expectation = level, within
        if not node.data:
            return form
        # Only the mean of the rows' constants matters, and they may cancel.
        own = self.offsets(form)
        return total([form, constant(self.problem.shares @ own[:: self.cells] - own)])

    def _arguments(self, node: Node) -> list[Form]:
        args = [self.form(arg) for arg in node.args]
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


def _linear_in(node: Node) -> tuple[Node, ...]:
    return node.args if node.linear and not node.affine else ()
