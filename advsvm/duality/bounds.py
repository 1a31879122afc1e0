"""Bounds on a conic program's minimum that rest on weak duality, and on no solver's tolerance.

Each starts from a solver's answer, restores its feasibility to rounding, and evaluates it. One
allowance remains: a sum that cancels to the rounding of its own terms counts as zero.
"""

import math

import numpy as np
import scipy.sparse as sp

from advsvm.duality.optimum import Optimum, Search
from advsvm.duality.restore import CANCELS, restore
from advsvm.spec.cones import Cone

LEAST_ROOM = 1e-12  # how far inside its cone a point of unit size starts, so that it can move
PLAIN_SLOPE = 1e-8  # a slope above this share of its terms is not their rounding, in any basis
UNDERFLOW = 1e-150  # the product of two smaller numbers may be lost


def lower_bound(search: Search, optimum: Optimum, lenient: bool = False) -> float:
    """The value of a feasible point of the dual, or ``-inf`` if none is near the solver's.

    With ``lenient``, a slope also counts as zero if it is a rounding error beside the slope that
    would change the objective by its own size over the optimum's reach.
    """
    program, G, h = search.program, search.scaling.G, search.scaling.h
    rows, z = optimum.rows, optimum.z
    cones, size = program.feasible.cones, np.abs(optimum.y).max() or 1.0
    start = optimum.y + LEAST_ROOM * size * program.feasible.dual_centre()
    other_terms = lenient * optimum.scale / optimum.reach

    A = sp.csr_array((rows @ G).T)
    terms_at_start = other_terms + _terms_for_rounding(search, rows, start)
    y = restore(A, program.cost, cones, start, np.full(len(h), size), terms_at_start)
    if y is None:
        return -math.inf
    for_rounding = _terms_for_rounding(search, rows, y)
    if _hides_a_slope(search, rows, y, other_terms + for_rounding):
        return -math.inf
    # With no slope left, the Lagrangian is the same everywhere. It is least rounded at z.
    lagrangian = program.cost @ z + program.offset - y @ (rows @ (G @ z + h))
    terms = np.abs(y) @ _terms(search, rows, z) + _objective_terms(search, z)
    terms += for_rounding @ np.abs(z)
    return float(lagrangian - 2 * CANCELS * terms)  # for the slope that is left, and for the sum


def feasible_point(
    search: Search, optimum: Optimum, held: np.ndarray | None = None, lenient: bool = False
) -> np.ndarray | None:
    """A point near the solver's that meets every constraint to rounding, or None.

    The leading entries are kept at ``held``. With ``lenient``, a violation also counts as zero
    if it is a rounding error beside the constraint's change over the optimum's reach.
    """
    held = np.zeros(0) if held is None else held
    cones, G, h = search.program.feasible.cones, search.scaling.G, search.scaling.h
    z = np.r_[held, optimum.z[len(held) :]]
    rows = search.scaling.rows(z, optimum.reach)
    mapped = sp.csr_array(rows @ G)
    constant = rows @ (G[:, : len(held)] @ held + h)

    # The unknowns are the slacks, written as points of the dual cones, and the rest of z.
    m, n = len(h), len(z) - len(held)
    to_slacks, from_slacks = search.program.feasible.dual_to_primal()
    room = max(LEAST_ROOM, 2 * optimum.residual) * search.program.feasible.dual_centre()
    start = np.r_[from_slacks @ (rows @ (G @ z + h)) + room, z[len(held) :]]
    A = sp.hstack([to_slacks, -mapped[:, len(held) :]], format="csr")
    free = Cone("zero", m + np.arange(n)[:, None])
    units = np.r_[np.ones(m), optimum.reach[len(held) :]]
    other_terms = _terms(search, rows, np.r_[held, np.zeros(n)]) + lenient
    found = restore(A, constant, (*cones, free), start, units, other_terms)
    return None if found is None else np.r_[held, found[m:]]


def value_at(search: Search, z: np.ndarray) -> float:
    """The objective at ``z``, rounded up."""
    value = search.program.cost @ z + search.program.offset
    return float(value + CANCELS * _objective_terms(search, z))


def _terms_for_rounding(search: Search, rows: sp.csr_array, y: np.ndarray) -> np.ndarray:
    """Terms whose rounding would equal what that of the matrix leaves open in each slope."""
    rounding = search.program.rounding
    if rounding is None:
        return np.zeros(len(search.program.cost))
    return np.abs(rows.T @ y) @ rounding / CANCELS


def _hides_a_slope(
    search: Search, rows: sp.csr_array, y: np.ndarray, other_terms: np.ndarray
) -> bool:
    """Whether a slope passes for zero though no terms cancel in it.

    Where an optimum is not attained, as of ``1 / x`` or ``log(x)``, a multiplier that must be zero
    would pay for a whole bound while it is merely tiny. It can hide in the rounding of the first
    two entries of a second-order cone, or by underflow in an exponential one.
    """
    for cone in search.program.feasible.cones:
        if cone.kind == "exp" and (y[cone.rows[:, 2]] < UNDERFLOW)[y[cone.rows[:, 0]] < 0].any():
            return True
    G, cost, turned = search.scaling.G, search.program.cost, rows.T @ y
    terms = np.abs(turned) @ abs(G) + np.abs(cost)
    return bool((np.abs(cost - turned @ G) > PLAIN_SLOPE * terms + CANCELS * other_terms).any())


def _terms(search: Search, rows: sp.csr_array, z: np.ndarray) -> np.ndarray:
    return abs(rows) @ (abs(search.scaling.G) @ np.abs(z) + np.abs(search.scaling.h))


def _objective_terms(search: Search, z: np.ndarray) -> float:
    return np.abs(search.program.cost) @ np.abs(z) + abs(search.program.offset)
