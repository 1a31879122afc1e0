"""Complete given multipliers to a dual point, by finding slopes and the support's multipliers.

This solves the Lagrangian relaxation. The slack of each moment may be perturbed at will, and is
paid for at the given price.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import DUAL_MARGIN, RETRY_ACCURACY
from advsvm.certify.candidate import DualPoint, known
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


def complete(
    problem: Problem, multipliers: dict[Constraint, Array], options: Options
) -> Iterator[DualPoint]:
    """Dual points with exactly these multipliers ``(n, 1, size)`` on the moments."""
    scaling = choose_scaling(problem)
    # The program may not take any mean for granted, since that would change its multiplier.
    scaling = replace(scaling, means=replace(scaling.means, value=np.full(problem.X.shape, np.nan)))
    job = Job(General(problem, "cone", None), problem, options)
    for far in (False, True):
        scaled = ScaledProgram(job.program(tight=True, scaling=scaling, far=far))
        cones, cost = _relaxation(scaled, multipliers)
        for y in _dual_points(scaled, cones, cost, options):
            dual = scaled.dual_point(y)
            yield replace(dual, multipliers=dual.multipliers | multipliers)


def _relaxation(
    scaled: ScaledProgram, multipliers: dict[Constraint, Array]
) -> tuple[ConicSet, Array]:
    program, places, prices = scaled.program, [np.zeros(0, int)], [np.zeros(0)]
    for c, multiplier in multipliers.items():
        columns = program.space.multipliers[c]
        place = program.assembly.perturbations[program.copies(columns)]
        price = known(multiplier[: len(place)]) * program.unit_price(columns, scaled.weights)
        places.append(place[place >= 0])
        prices.append(price[place >= 0])
    perturbations = program.assembly.sensitivity[:, np.concatenate(places)]
    unit = 1 / positive(np.sqrt(perturbations.multiply(perturbations).sum(axis=0)))
    G = sp.hstack([scaled.set.G, perturbations @ sp.diags_array(unit)], "csr")
    return replace(scaled.set, G=G), np.r_[scaled.cost, -np.concatenate(prices) * unit]


def _dual_points(
    scaled: ScaledProgram, cones: ConicSet, cost: Array, options: Options
) -> Iterator[Array]:
    """Optimal multipliers are often only just feasible, so each perturbation also costs a little.

    That lets the solver's multipliers stray by as much from the given ones, and the checker then
    charges for the difference.
    """
    height, width = scaled.set.G.shape
    count, size = len(cost) - width, max(np.abs(cost).max(), 1)
    pick, each = sp.eye_array(count, len(cost), k=width), sp.eye_array(count)
    wider = ConicSet(
        sp.hstack([cones.G, sp.csr_array((height, count))], "csr"), cones.h, cones.cones
    )
    if count:
        wider = wider.with_rows(
            sp.block_array([[pick, each], [-pick, each]], format="csr"),
            np.zeros(2 * count),
            "nonneg",
        )
    toll = np.full(count, -DUAL_MARGIN * options.tol / (1 + count / scaled.program.problem.n))
    for margin in (np.zeros(height), scaled.margin(options.tol)):
        perturbed = np.r_[cost + cones.G.T @ margin, toll]
        if solution := maximise(
            wider, perturbed / size, options.solver, options.accuracy(RETRY_ACCURACY)
        ):
            y = solution[1][:height] * size + margin
            yield from (y, corrected(cones, cost, y), on_face(cones, cost, y))
