"""The lower bound: the least objective against one feasible distribution for each worst case.

With each level held only above a function below its term, the outer program is a relaxation.
It holds nothing of the compiled programs, and a dual point that is feasible to rounding bounds it.
"""

from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
import scipy.sparse as sp

from advsvm.decisions.epigraphs import Epigraph
from advsvm.decisions.joint import Answer, Joint
from advsvm.duality.bounds import lower_bound
from advsvm.duality.optimum import Search
from advsvm.duality.program import Program
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet


def bound_from_below(joint: Joint, answer: Answer, goal: float) -> tuple[float, float]:
    """The bound and its residual. Distributions are added until it meets the goal."""
    model, options, relaxation = joint.model, joint.options, joint.model.outer
    if not relaxation.cost.any():
        return relaxation.offset, 0.0
    if not model.terms:
        return lower_bound(joint.outer, answer.outer), 0.0
    model.assign(answer.outer.z)
    best, residual, scale = (-np.inf, 0.0), 0.0, joint.scale(answer.outer.value)
    offers = zip_longest(*(saddle.relaxations(options) for saddle in answer.saddles))
    # A term that does not bind may have no distribution to offer, and needs none.
    for found in chain([next(offers, ())], filter(any, offers)):
        for epigraph, term, level in zip(found, model.terms, model.levels):
            if epigraph:
                relaxation = _with_epigraph(relaxation, epigraph, level, term.factor)
                residual = max(residual, epigraph.residual)
        search = Search(relaxation, solver=options.solver)
        if optimum := search.optimum(options.tol, scale):
            bound = lower_bound(search, optimum)
            best = (bound, residual) if bound > best[0] else best
        if best[0] >= goal or options.solver.stopped:
            break
    return best


def _with_epigraph(program: Program, epigraph: Epigraph, level: int, factor: int) -> Program:
    """Hold the level above ``factor`` times the function, whose own columns go last.

    Scaling the level down would round, so a further column stands for the function's value.
    """
    feasible, own = program.feasible, epigraph.points
    (height, width), n_decisions = feasible.G.shape, epigraph.n_decisions
    added = own.G.shape[1] - n_decisions
    place = sp.eye_array(width + added, format="csr")
    moved = place[np.r_[:n_decisions, width : width + added]]

    above = place[[level]] - factor * place[[width + added - 1]]
    G = sp.vstack([feasible.G @ place[:width], own.G @ moved, above], "csr")
    cones = [replace(cone, rows=cone.rows + height) for cone in own.cones]
    last = Cone("nonneg", np.array([[G.shape[0] - 1]]))
    joined = ConicSet(G, np.r_[feasible.h, own.h, 0], merge([*feasible.cones, *cones, last]))

    before = 0 * feasible.G if program.rounding is None else program.rounding
    rounding = sp.vstack([before @ place[:width], epigraph.rounding @ moved, 0 * above], "csr")
    untracked = sp.csr_array((G.shape[0], 0))
    return Program(joined, program.cost @ place[:width], program.offset, untracked, rounding)
