"""Problems with no decision to return: infeasible, unbounded, or beyond the solver."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

from advsvm.decisions.bracket import ROUNDS, Bracket
from advsvm.decisions.joint import Joint
from advsvm.decisions.model import Model
from advsvm.decisions.upper import Decision
from advsvm.duality.program import Program
from advsvm.errors import SolveError
from advsvm.spec.cones import merge

_INFEASIBLE = (
    "The problem is infeasible: multipliers prove that no decision meets its constraints. Loosen "
    "one of them."
)
_CONSERVATIVE = " That is with each chance constraint as a bound on a CVaR, which asks for more."
_SEEMS_INFEASIBLE = (
    "The problem seems infeasible: the solver says so, but that could not be proved. Loosen a "
    "constraint."
)
_INFINITE_TERM = (
    " A worst case may also be infinite for every decision: then bound a moment or the support."
)
_UNBOUNDED = (
    "The problem seems unbounded: the solver finds a direction in which the objective improves "
    "for ever. Look for a missing constraint or a wrong sign."
)
_UNPROVED = (
    "No decision was found that provably meets the constraints. The problem may be barely "
    "infeasible, or have a curved constraint that nothing meets strictly. Loosen one a little, or "
    "call problem.solve() for an answer without a certificate."
)
_RAYS = (cp.UNBOUNDED, cp.UNBOUNDED_INACCURATE)


def decision_or_error(bracket: Bracket) -> Decision:
    """Infeasibility is proved where it can be. The other errors are the solver's opinion."""
    stopped = bracket.options.solver.stopped
    if bracket.decision is None:
        raise SolveError(
            f"No feasible decision was found. {stopped}" if stopped else _why_no_decision(bracket)
        )
    if not stopped and np.isinf(bracket.lower) and bracket.joint.whole.status() in _RAYS:
        raise SolveError(_UNBOUNDED)
    return bracket.decision


def _why_no_decision(bracket: Bracket) -> str:
    model = bracket.joint.model
    caveat = _CONSERVATIVE if model.conservative else ""
    if _is_infeasible(bracket):
        return _INFEASIBLE + caveat
    status = bracket.joint.whole.status()
    if status in _RAYS:
        return _UNBOUNDED
    if status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE):
        return _SEEMS_INFEASIBLE + caveat + (_INFINITE_TERM if model.terms else "")
    if bracket.nearest and bracket.nearest.doubt:
        return (
            f"A worst case has no finite bound at the solver's decision. {bracket.nearest.doubt} "
            "problem.solve() gives that decision without a certificate."
        )
    return _UNPROVED


def _is_infeasible(bracket: Bracket) -> bool:
    """Whether the least shift that makes the constraints feasible is provably more than none."""
    shifts = Bracket(_phase_one(bracket.joint), bracket.options)
    answer = None
    for accuracy, share in ROUNDS[:2]:
        answer = shifts.solve(shifts.joint, accuracy, share, answer)
        if answer is None:
            break
        shifts.raise_lower(answer, accuracy, share)
        if shifts.lower > 0:
            return True
    return False


def _phase_one(joint: Joint) -> Model:
    """Minimise ``s >= 0``, which moves each outer row into its cone by that share of its size.

    An equation first becomes two inequalities.
    """
    feasible, scaling = joint.model.outer.feasible, joint.outer.scaling
    equations = np.ravel([c.rows for c in feasible.cones if c.kind == "zero"]).astype(int)
    cones = merge(replace(c, kind="nonneg") if c.kind == "zero" else c for c in feasible.cones)
    halves = replace(feasible, cones=cones)
    middle = halves.dual_to_primal()[0] @ halves.dual_centre()
    inward = spsolve(sp.csc_array(scaling.rows() @ scaling.turn), middle)

    shift = sp.csr_array(inward[:, None])
    shifted = replace(halves, G=sp.hstack([feasible.G, shift], "csr"))
    opposite = sp.hstack([-feasible.G[equations], shift[equations]], "csr")
    cost = np.r_[np.zeros(feasible.G.shape[1]), 1.0]
    shifted = shifted.with_rows(opposite, -feasible.h[equations], "nonneg")
    shifted = shifted.with_rows(sp.csr_array(cost[None]), np.zeros(1), "nonneg")
    outer = Program(shifted, cost, 0.0, sp.csr_array((len(shifted.h), 0)))
    return replace(joint.model, outer=outer)
