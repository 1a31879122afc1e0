"""Solve the general program, in units in which the solver can see what matters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import DUAL_MARGIN, RETRY_ACCURACY, SOLVER_ACCURACY
from advsvm.certify.candidate import Candidate, DualPoint, known
from advsvm.reformulate.forms import positive, row_of
from advsvm.reformulate.rules.general import GeneralProgram
from advsvm.reformulate.scaling import CRAMPED, Scaling, power_of_two
from advsvm.solvers.atoms import ESCAPING_MASS, Recovery
from advsvm.solvers.backend import maximise
from advsvm.solvers.options import Options
from advsvm.solvers.polish import corrected, on_face, without_noise
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.tracing import Constraint

LARGEST_COST = 1e4
"""In units of the loss. A cell that costs more is scaled down, since it would swamp the solver."""

TILT = 1e-13
"""Where one side of a coordinate has far more room, what is left of its slope is aimed this far to
the other side. That is well above rounding, and well below the margin of the dual point."""

RESCALE = 1e-4
"""One solve tells nothing of what is smaller than this share of its units."""

IDLE = 1e-4
"""Where a multiplier must be zero, a solver leaves about the square root of its accuracy."""

STILL = 1 / 8
"""In steps. A mean that moves less than this keeps its centre."""


@dataclass(frozen=True)
class ScaledProgram:
    """The general program of a loss of numbers, with costs and coefficients of about one.

    Each row's loss is measured from its best piece at the centre, in a ``unit`` ``(n,)`` that is
    guessed unless it is given. Each cell's columns are divided by the mass that it can hold.
    If ``pulled_in``, a piece far below the best is raised until the solver can see it. That can
    only raise the worst case, and does not where the piece is reached only in a limit.
    """

    program: GeneralProgram
    given_unit: Array | None = None
    pulled_in: bool = False

    @cached_property
    def relative_loss(self) -> tuple[Array, Array, Array]:
        """Heights and slopes, and the slope that was left out because the mean is fixed."""
        problem, scaling = self.program.problem, self.program.scaling
        loss, scores = problem.loss, problem.loss.heights(scaling.centre)
        if loss.probability:
            return (
                scores,
                np.zeros((*scores.shape, scaling.step.shape[1])),
                np.zeros(scaling.step.shape),
            )
        in_full = np.nan_to_num(problem.heights(scaling.centre), posinf=0, neginf=0)
        left_out = loss.slope_of(in_full.argmax(axis=1)) * scaling.means.fixed
        return (
            scores - in_full.max(axis=1, keepdims=True),
            loss.slopes().mid - left_out[:, None],
            left_out,
        )

    @cached_property
    def _raw_cost(self) -> Array:
        heights, slopes, _ = self.relative_loss
        if self.pulled_in and self.program.problem.loss.features is None:
            heights = np.maximum(heights, -LARGEST_COST * self.unit[:, None])
        return self.program.cost(heights, slopes)

    @property
    def has_far_pieces(self) -> bool:
        return bool((self.relative_loss[0] < -LARGEST_COST * self.unit[:, None]).any())

    def _largest_by_cell(self, values: Array, columns: Array) -> Array:
        assembly, largest = self.program.assembly, np.zeros(self.program.occupied.size)
        np.maximum.at(
            largest, assembly.column_line[columns], np.abs(values) * assembly.column_own[columns]
        )
        return largest.reshape(self.program.occupied.shape)

    @cached_property
    def _mass_allowed(self) -> Array:
        """A far cell's mass is limited by the moments that it uses up."""
        G = self.program.set.G
        coupling = ~self.program.assembly.row_own[row_of(G)]
        use = self._largest_by_cell(G.data[coupling], G.indices[coupling])
        return np.where(self.program.layout.near, 1, 1 / np.maximum(use, 1))

    @cached_property
    def unit(self) -> Array:
        """The most that a cell earns with a step, leaving out the pieces that the box rules out."""
        program, (heights, slopes, _) = self.program, self.relative_loss
        problem, piece = program.problem, program.cells.piece
        if self.given_unit is not None:
            unit = self.given_unit
        elif problem.loss.features:
            cost = program.cost(heights, slopes)
            earned = self._largest_by_cell(cost, np.arange(len(cost)))
            unit = (earned * self._mass_allowed).max(axis=1)
        elif not problem.loss.probability:
            lead = (slopes - slopes[np.arange(problem.n), heights.argmax(axis=1), None])[:, piece]
            gain = np.where(
                lead == 0, 0, lead * np.where(lead > 0, program.room.high, program.room.low)
            )
            reachable = program.occupied & (heights[:, piece] + gain.sum(axis=2) >= 0)
            earned = np.abs(slopes[:, piece] * program.layout.step).max(axis=2)
            unit = (earned * self._mass_allowed * reachable).max(axis=1)
            unit = np.where(unit > 0, unit, np.abs(heights).max(axis=1))
        else:
            unit = (heights[:, piece] * self._mass_allowed * program.occupied).max(axis=1)
        return positive(np.full(problem.n, problem.shares @ unit) if problem.pooled else unit)

    @cached_property
    def weights(self) -> Array:
        """What each row's loss is multiplied by."""
        problem = self.program.problem
        return (problem.n * problem.shares if problem.pooled else 1) / self.unit

    @cached_property
    def usual_mass(self) -> Array:
        cost = (
            self._largest_by_cell(self._raw_cost, np.arange(len(self._raw_cost)))
            / self.unit[:, None]
        )
        return power_of_two(
            np.minimum(self._mass_allowed, LARGEST_COST / np.maximum(cost, LARGEST_COST))
        )

    @cached_property
    def column_scale(self) -> Array:
        assembly = self.program.assembly
        return np.where(assembly.column_own, self.usual_mass.ravel()[assembly.column_line], 1)

    @cached_property
    def row_scale(self) -> Array:
        assembly = self.program.assembly
        return np.where(assembly.row_own, 1 / self.usual_mass.ravel()[assembly.row_line], 1)

    @cached_property
    def set(self) -> ConicSet:
        G = self.program.set.G.copy()
        G.data = G.data * self.row_scale[row_of(G)] * self.column_scale[G.indices]
        return replace(self.program.set, G=G)

    @cached_property
    def cost(self) -> Array:
        row = self.program.assembly.column_line // self.program.cells.count
        return self._raw_cost * self.weights[row] * self.column_scale

    def margin(self, tol: float) -> Array:
        """A small point inside the dual cones. Each cone's slack then adds to the bound."""
        centre, assembly = self.set.dual_centre(), self.program.assembly
        row = assembly.row_line // self.program.cells.count
        slacks = np.bincount(row, np.abs(centre), self.program.problem.n) / self.program.cells.count
        return centre * DUAL_MARGIN * tol / (4 + slacks[row])

    def tilted_cost(self) -> Array:
        room, d = self.program.room, self.program.problem.d
        lopsided = 1.0 * (room.up > room.down / RESCALE) - 1.0 * (room.down > room.up / RESCALE)
        tilt = np.zeros(len(self.cost) + 1)
        tilt[self.program.assembly.columns[..., 1 : d + 1]] = TILT * lopsided[:, None]
        return self.cost + tilt[:-1]

    def dual_point(self, y: Array) -> DualPoint:
        program, y = self.program, self.set.into_dual(y)
        left_out = self.relative_loss[2]
        return program.dual_point(program.problem, y * self.row_scale, self.weights, left_out)

    def recovery(self, z: Array, tol: float) -> Recovery:
        program = self.program
        return Recovery(
            program.problem,
            program.scaling,
            program.moments(z * self.column_scale),
            tol,
            self.usual_mass,
        )


def solve_plainly(scaled: ScaledProgram, options: Options) -> Iterator[Candidate]:
    """A sum of squares proves nothing unless it is strictly inside its cone, so needs a margin."""
    if scaled.program.relaxation.localised:
        yield from solve_with_margin(scaled, options)
        return
    solution = maximise(scaled.set, scaled.cost, options.solver, options.accuracy(SOLVER_ACCURACY))
    if solution:
        z, y = solution
        yield from _candidates(scaled, z, y, y, options.tol)


def solve_with_margin(scaled: ScaledProgram, options: Options) -> Iterator[Candidate]:
    """Keep the dual point inside its cones, so that it can be corrected to rounding.

    Requiring ``y - margin`` to lie in the cones is the same as adding ``G.T @ margin`` to the cost.
    If the dual has no interior that program is unbounded, so the plain one follows.
    """
    accuracy, margin = options.accuracy(RETRY_ACCURACY), scaled.margin(options.tol)
    solution = maximise(scaled.set, scaled.cost + scaled.set.G.T @ margin, options.solver, accuracy)
    if solution:
        z, y = solution
        yield from _candidates(
            scaled, z, corrected(scaled.set, scaled.tilted_cost(), y + margin), y, options.tol
        )
    if options.solver.stopped:
        return
    if solution := maximise(scaled.set, scaled.cost, options.solver, accuracy):
        z, y = solution
        yield from _candidates(scaled, z, y, y, options.tol)


def _candidates(
    scaled: ScaledProgram, z: Array, y: Array, raw: Array, tol: float
) -> Iterator[Candidate]:
    distributions = scaled.recovery(z, tol).distributions()
    yield Candidate(next(distributions), scaled.dual_point(y))
    yield Candidate(dual=scaled.dual_point(on_face(scaled.set, scaled.cost, raw)))
    yield from map(Candidate, distributions)
    yield Candidate(dual=scaled.dual_point(without_noise(scaled.set, raw)))


def solve_without_limits(scaled: ScaledProgram, options: Options) -> Iterator[Candidate]:
    """A solver mixes all optima, limits included. See what real atoms alone can earn."""
    accuracy, program = options.accuracy(SOLVER_ACCURACY), scaled.program
    if solution := maximise(scaled.set, scaled.cost, options.solver, accuracy):
        light = np.append(solution[0], 0)[program.assembly.columns[..., 0]] < ESCAPING_MASS
        columns = program.assembly.columns[light]
        held = sp.eye_array(len(scaled.cost), format="csr")[columns[columns >= 0]]
        cones = scaled.set.with_rows(held, np.zeros(held.shape[0]), "zero")
        if solution := maximise(cones, scaled.cost, options.solver, accuracy):
            yield from map(Candidate, scaled.recovery(solution[0], options.tol).distributions())


def measured_units(scaled: ScaledProgram, options: Options) -> tuple[Scaling, Array] | None:
    """The centre, steps and unit of the loss that a solution shows to be the right ones."""
    solution = maximise(scaled.set, scaled.cost, options.solver, options.accuracy(SOLVER_ACCURACY))
    if solution is None:
        return None
    program, z = scaled.program, solution[0]
    problem, scaling = program.problem, program.scaling
    moments = program.moments(z * scaled.column_scale)
    mean = np.where(scaling.means.fixed, 0, moments.move.sum(axis=1))
    spread = np.abs(moments.move - moments.mass[..., None] * mean[:, None]).sum(axis=1)
    # A mean that has hardly moved keeps its centre, and its move then counts towards the step.
    far = np.abs(mean) > STILL * scaling.step
    moved = scaling.in_steps((spread + np.abs(mean) * ~far)[:, None]).max(axis=2)
    if problem.pooled:  # the rows share one budget, and so one step
        each_row = scaling.in_steps(np.abs(moments.move)).sum(axis=1).max(axis=1)
        far, moved = np.zeros_like(far), np.full_like(moved, problem.shares @ each_row)
    zoom = np.where((moved > 1) | (moved < 1 / CRAMPED), np.maximum(moved, RESCALE), 1)
    centre, step = scaling.centre + mean * far, power_of_two(scaling.step * zoom)
    rescaled = replace(scaling, centre=centre, step=step)
    row = program.assembly.column_line // program.cells.count
    earned = np.bincount(row, np.abs(scaled.cost * z), problem.n) / scaled.weights
    return rescaled, np.maximum(earned, RESCALE * scaled.unit)


def idle_moments(scaled: ScaledProgram, options: Options) -> dict[Constraint, Array]:
    """The entries ``(n, 1, size)`` of moments whose price for a step seems to be zero."""
    solution = maximise(scaled.set, scaled.cost, options.solver, options.accuracy(SOLVER_ACCURACY))
    if solution is None:
        return {}
    program, dual, idle = scaled.program, scaled.dual_point(solution[1]), {}
    for c, size in program.space.leading.items():
        worth = np.abs(known(dual.multipliers[c])) * size / scaled.unit[:, None, None]
        if (worth < IDLE).any() and not (c.semidefinite or c.pooled):
            idle[c] = worth < IDLE
    return idle
