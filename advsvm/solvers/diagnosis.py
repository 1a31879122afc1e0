"""Why a program has no solution: its spec is empty, or its worst case is unbounded."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.candidate import Atoms, DualPoint
from advsvm.certify.lower import Measurement
from advsvm.certify.reading import misread
from advsvm.certify.upper import upper_bound
from advsvm.errors import EmptyAdversaryError, TooLarge
from advsvm.reformulate.elliptical import Elliptical
from advsvm.reformulate.rules.general import General
from advsvm.solvers.backend import maximise
from advsvm.solvers.conic import ScaledProgram
from advsvm.solvers.polish import corrected, on_face
from advsvm.solvers.solver import Solver
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import family, terms

_MARGIN = 1e-3  # as a tolerance: the answer here is 0 or 1, so the dual point can be well inside


def refuse_empty(problem: Problem) -> None:
    """Raise if the checker proves that no distribution meets the spec on some row.

    That is Farkas's lemma: multipliers that bound the loss 0 by a negative number.
    """
    if family(terms(problem)) or Elliptical.of(problem):  # these are never empty
        return
    zero = problem.with_loss(Loss.flat(problem.d))
    with np.errstate(all="ignore"), suppress(TooLarge):  # then there is no proof
        at_x = Measurement(zero, Atoms.at(zero.X)).worst_residual() <= CANCELLATION
        if at_x.all():
            return
        zero = zero if zero.pooled else zero.take(np.flatnonzero(~at_x))
        for dual in _farkas_multipliers(zero):
            upper = upper_bound(zero, dual).value
            empty = np.full(zero.n, zero.mean(upper).high < 0) if zero.pooled else upper < 0
            if empty.any() and not misread(zero, None):
                where = " on all rows at once" if zero.pooled else zero.where(empty)
                raise EmptyAdversaryError(
                    f"No distribution meets the constraints{where}: "
                    f"{', '.join(map(str, zero.constraints))}. Check that the support holds the "
                    "mean and leaves room for the moments, or turn an equality into an inequality."
                )


def _farkas_multipliers(zero: Problem) -> list[DualPoint]:
    """Maximise the total mass, which is at most one. It is zero where the spec is empty."""
    program = General(zero, "cone", None).apply(zero)
    scaled, masses = ScaledProgram(program), program.assembly.mass_rows
    cones = [replace(c, rows=c.rows[~np.isin(c.rows[:, 0], masses)]) for c in scaled.set.cones]
    relaxed = replace(scaled.set, cones=merge([*cones, Cone("nonneg", masses[:, None])]))
    if zero.pooled and zero.n > 1:  # the rows stand or fall together
        equal = relaxed.G[masses[1:]] - relaxed.G[masses[:-1]]
        relaxed = relaxed.with_rows(equal, np.zeros(zero.n - 1), "zero")
    cost, height = -relaxed.G[masses].sum(axis=0), len(scaled.set.h)
    margin = np.append(scaled.margin(_MARGIN), np.zeros(len(relaxed.h) - height))
    found = []
    if solution := maximise(relaxed, cost):
        found += [solution[1], on_face(relaxed, cost, solution[1])]
    if (
        solution
        and solution[0] @ cost < zero.n - 1 / 2
        and (solution := maximise(relaxed, cost + relaxed.G.T @ margin))
    ):
        found.append(corrected(relaxed, cost, solution[1] + margin))
    return [DualPoint(program.scaling.centre), *(scaled.dual_point(y[:height]) for y in found)]


def unbounded_rows(problem: Problem, solver: Solver) -> Array:
    """The rows on which some direction gains loss and spends nothing, in the solver's opinion.

    This only chooses a message. The upper bound is infinite because none was proved.
    """
    scaled = ScaledProgram(General(problem, "cone", None).apply(problem))
    program, (heights, slopes, _) = scaled.program, scaled.relative_loss
    row = program.assembly.column_line // program.cells.count
    cost = program.cost(0 * heights, slopes) * scaled.weights[row]
    gains = sp.csr_array((cost, (row, np.arange(len(cost)))), (problem.n, len(cost)))
    rays = ConicSet(program.set.G, 0 * program.set.h, program.set.cones)
    solution = maximise(rays.with_rows(-gains, np.ones(problem.n), "nonneg"), cost, solver)
    found = np.zeros(problem.n, bool) if solution is None else gains @ solution[0] > 1 / 2
    return found | (found.any() and problem.pooled)
