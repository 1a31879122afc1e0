"""Complete given multipliers to a dual point, by finding slopes and the support's multipliers.

This solves the Lagrangian relaxation. The slack of each moment may be perturbed at will, and is
paid for at the given price.

Optimal multipliers are often only just feasible, and rounded ones not quite. So each perturbation
also pays a small toll, which lets the solver's multipliers stray by as much from the given ones.
The given ones are then put back, and the checker charges for the difference.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import DUAL_MARGIN, RETRY_ACCURACY
from advsvm.certify.candidate import DualPoint
from advsvm.certify.upper import upper_bound
from advsvm.reformulate.forms import positive
from advsvm.reformulate.rules.general import General
from advsvm.reformulate.scaling import choose_scaling
from advsvm.solvers.attempts import Job
from advsvm.solvers.backend import maximise
from advsvm.solvers.conic import ScaledProgram
from advsvm.solvers.options import Options
from advsvm.solvers.polish import corrected, on_face
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

Prices: TypeAlias = dict[Constraint, Array]
"""The multiplier of each moment's slack on each row, ``(n, 1, size)``."""

SHORTFALL = 1e-3
"""By this share a bound may lie below the relaxation's value, and still be the multipliers' own.

It decides only whether a true bound is reported or withheld.
"""


def complete(problem: Problem, prices: Prices, options: Options) -> Iterator[DualPoint]:
    """Dual points with exactly these prices on the moments, unless those are infeasible."""
    if problem.loss.probability and not any(price.any() for price in prices.values()):
        yield DualPoint(problem.X, prices)  # a probability is at most one
    scaling = choose_scaling(problem)
    # The program may not take any mean for granted, since that would change its multiplier.
    scaling = replace(scaling, means=replace(scaling.means, value=np.full(problem.X.shape, np.nan)))
    job = Job(General(problem, "cone", None), problem, options)
    for far in (False, True):
        scaled = ScaledProgram(job.program(tight=True, scaling=scaling, far=far))
        for value, y in _solve_relaxation(scaled, prices, options):
            dual = scaled.dual_point(y)
            dual = replace(dual, multipliers=dual.multipliers | prices)
            # Given infeasible multipliers, the checker falls back on the moments. That bound is
            # true, but is not theirs, and lies far below what the relaxation earns.
            if _scaled_bound(scaled, dual) >= value - SHORTFALL * max(abs(value), 1):
                yield dual


def _scaled_bound(scaled: ScaledProgram, dual: DualPoint) -> float:
    """The checker's upper bound, in the units and from the origin of the program's objective."""
    problem, centre = scaled.program.problem, scaled.program.scaling.centre
    origin = problem.loss.scores(centre[:, None]).mid[:, 0] - scaled.relative_loss[0]
    return float(np.sum(scaled.weights * (upper_bound(problem, dual).value - origin[:, 0])))


def _solve_relaxation(
    scaled: ScaledProgram, prices: Prices, options: Options
) -> Iterator[tuple[float, Array]]:
    """Its value, with a dual point of the scaled program: as the solver gives it, then polished."""
    cones, cost = _perturbed(scaled, prices)
    count = len(cost) - len(scaled.cost)
    tolls = np.full(count, DUAL_MARGIN * options.tol / (1 + count / scaled.program.problem.n))
    with_sizes, unit = _with_sizes(cones, count), max(np.abs(cost).max(), 1)
    accuracy = options.accuracy(RETRY_ACCURACY)
    for margin in (np.zeros(len(cones.h)), scaled.margin(options.tol)):
        objective = np.r_[cost + cones.G.T @ margin, -tolls]
        if solution := maximise(with_sizes, objective / unit, options.solver, accuracy):
            value, y = np.r_[cost, -tolls] @ solution[0], solution[1][: len(margin)] * unit + margin
            yield value, y
            yield value, corrected(cones, cost, y)
            yield value, on_face(cones, cost, y)


def _perturbed(scaled: ScaledProgram, prices: Prices) -> tuple[ConicSet, Array]:
    """The program and its cost, with a last column for the perturbation of each priced entry."""
    program, places, costs = scaled.program, [np.zeros(0, int)], [np.zeros(0)]
    for c, price in prices.items():
        columns = program.space.multipliers[c]
        place = program.assembly.perturbations[program.copies(columns)]
        cost = -price[: len(place)] * program.unit_price(columns, scaled.weights)
        places.append(place[place >= 0])
        costs.append(cost[place >= 0])
    perturbations = program.assembly.sensitivity[:, np.concatenate(places)]
    unit = 1 / positive(np.sqrt(perturbations.multiply(perturbations).sum(axis=0)))
    G = sp.hstack([scaled.set.G, perturbations @ sp.diags_array(unit)], "csr")
    return replace(scaled.set, G=G), np.r_[scaled.cost, np.concatenate(costs) * unit]


def _with_sizes(cones: ConicSet, count: int) -> ConicSet:
    """Add a column that bounds the absolute value of each of the last ``count`` columns."""
    if not count:
        return cones
    height, width = cones.G.shape
    wider = replace(cones, G=sp.hstack([cones.G, sp.csr_array((height, count))], "csr"))
    last, sizes = sp.eye_array(count, width, k=width - count), sp.eye_array(count)
    rows = sp.block_array([[last, sizes], [-last, sizes]], format="csr")
    return wider.with_rows(rows, np.zeros(2 * count), "nonneg")
