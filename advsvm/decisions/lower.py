"""The lower bound: the least objective against one feasible distribution for each worst case.

With each level held only above a minorant of its term, the outer program is a relaxation. It holds
nothing of the compiled programs, and a dual point that is feasible to rounding bounds it.
"""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import scipy.sparse as sp

from advsvm.certify.minorant import Minorant
from advsvm.decisions.joint import Answer, Joint
from advsvm.duality.bounds import lower_bound
from advsvm.duality.optimum import Search
from advsvm.duality.program import Program
from advsvm.solvers.options import Options
from advsvm.spec.interval import Interval


def bound_from_below(
    joint: Joint, answer: Answer, goal: float, options: Options
) -> tuple[float, float]:
    """A bound on the optimum, and its residual. Minorants are added until it reaches the goal."""
    model, relaxation = joint.model, joint.model.outer
    if not relaxation.cost.any():
        return relaxation.offset, 0.0
    if not model.terms:
        return lower_bound(joint.outer, answer.outer), 0.0
    model.assign(answer.outer.z)
    best, residual, scale = (-np.inf, 0.0), 0.0, joint.scale(answer.outer.value)
    for found in zip_longest(*(saddle.minorants(options) for saddle in answer.saddles)):
        if not any(found):
            continue
        for minorant, term, level in zip(found, model.terms, model.levels):
            if minorant:
                relaxation = _with_minorant(relaxation, minorant, term.factor, level)
                residual = max(residual, minorant.residual)
        search = Search(relaxation, solver=options.solver)
        if optimum := search.optimum(options.tol, scale):
            bound = lower_bound(search, optimum)
            best = (bound, residual) if bound > best[0] else best
        if best[0] >= goal:
            break
    return best


def _with_minorant(program: Program, minorant: Minorant, factor: int, level: int) -> Program:
    """Hold the level above ``factor`` times the minorant. Each atom's gain gets a column ``e``.

    The new rows are ``level >= affine + weights @ e``, then ``e >= gains``, then ``e >= 0``.
    """
    feasible, count = program.feasible, len(minorant.weights)
    height, width = feasible.G.shape
    affine, weights = minorant.affine * factor, (Interval(minorant.weights) * factor).low

    def stacked(first: np.ndarray, gains: sp.csr_array) -> tuple[sp.csr_array, np.ndarray]:
        """The new rows on the old columns, and their constants."""
        rows = sp.vstack([sp.csr_array(first[None]), gains, sp.csr_array((count, len(first)))])
        rows = sp.csr_array(rows)
        return rows[:, :-1] @ sp.eye_array(len(first) - 1, width), rows[:, [-1]].toarray()[:, 0]

    slopes, constants = stacked(affine.mid, minorant.gains)
    slope_errors, constant_errors = stacked(affine.radii, minorant.rounding)
    on_level = sp.csr_array(([1.0], ([0], [level])), slopes.shape)
    each = sp.eye_array(count, format="csr")
    on_gains = sp.vstack([sp.csr_array(-weights[None]), each[minorant.owners], each])

    wider = replace(feasible, G=sp.hstack([feasible.G, sp.csr_array((height, count))], "csr"))
    G = sp.hstack([on_level - slopes, on_gains], "csr")
    feasible = wider.with_rows(G, constant_errors - constants, "nonneg")
    old_errors = sp.csr_array((height, width)) if program.rounding is None else program.rounding
    rounding = sp.vstack([old_errors, slope_errors]) @ sp.eye_array(width, width + count)
    cost, untracked = np.r_[program.cost, np.zeros(count)], sp.csr_array((len(feasible.h), 0))
    return Program(feasible, cost, program.offset, untracked, sp.csr_array(rounding))
