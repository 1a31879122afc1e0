"""Convex functions of the decisions that lie below a worst case, as conic sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.certificate import Certificate
from advsvm.certify.minorant import Minorant
from advsvm.certify.results import WorstCase
from advsvm.duality.program import program
from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet
from advsvm.spec.problem import Problem
from advsvm.spec.trees import substituted

MOST_ATOMS = 500
"""CVXPY takes some milliseconds to compile the loss at each."""


@dataclass(frozen=True)
class Epigraph:
    """The ``points`` ``(v, auxiliaries, t)`` at which ``t`` is at least a function of ``v``.

    ``rounding`` bounds the error in each entry of their matrix, and ``residual`` is how far the
    distribution behind the function is from meeting the spec.
    """

    points: ConicSet
    n_decisions: int
    rounding: sp.csr_array
    residual: float


def of_constant(found: Certificate, n_decisions: int) -> Epigraph | None:
    """The lower bound on a worst case that has no decisions in it."""
    if not np.isfinite(found.lower):
        return None
    G = sp.eye_array(1, n_decisions + 1, k=n_decisions, format="csr")
    return Epigraph(_linear(G, np.array([-found.lower])), n_decisions, 0 * G, found.residual)


def of_minorant(minorant: Minorant) -> Epigraph:
    """For a column ``e`` per atom: ``t >= affine + weights @ e``, ``e >= gains``, ``e >= 0``."""
    affine, count = minorant.affine, len(minorant.weights)
    nothing = sp.csr_array((count, len(affine.mid)))
    pieces = sp.vstack([sp.csr_array(affine.mid[None]), minorant.gains, nothing], "csr")
    errors = sp.vstack([sp.csr_array(affine.radii[None]), minorant.rounding, nothing], "csr")
    each = sp.eye_array(count, count + 1, format="csr")
    total = sp.csr_array(np.r_[-minorant.weights, 1.0][None])
    own = sp.vstack([total, each[minorant.owners], each], "csr")

    G = sp.hstack([-pieces[:, :-1], own], "csr")
    h = (errors - pieces)[:, [-1]].toarray()[:, 0]
    rounding = sp.hstack([errors[:, :-1], 0 * own], "csr")
    return Epigraph(_linear(G, h), len(affine.mid) - 1, rounding, minorant.residual)


def of_expected_loss(
    problem: Problem, found: WorstCase, variables: Sequence[cp.Variable]
) -> Epigraph | None:
    """The mean of the user's own expression, over the atoms of a worst case that was evaluated.

    It is lowered to the checker's bound at the variables' current values, which has paid for the
    rounding of the weights and for any violation.
    """
    certificate = found.certificate
    if not (problem.loss.written and np.isfinite(certificate.lower) and problem.n <= MOST_ATOMS):
        return None
    atoms = [
        (row, point, problem.shares[row] * weight)
        for row, distribution in enumerate(found.distributions)
        if distribution
        for point, weight in zip(distribution.points, distribution.weights)
    ]
    if len(atoms) > MOST_ATOMS:
        return None
    losses = cp.hstack([_loss_at(problem, row, point) for row, point, _ in atoms])
    mean = np.array([weight for _, _, weight in atoms]) @ losses
    if not mean.is_convex():
        return None
    own = program(cp.Problem(cp.Minimize(mean)), variables=variables)
    offset = own.offset - max(float(mean.value) - certificate.lower, 0)

    G = sp.hstack([own.feasible.G, sp.csr_array((len(own.feasible.h), 1))], "csr")
    above = sp.csr_array(np.r_[-own.cost, 1.0][None])
    points = ConicSet(G, own.feasible.h, own.feasible.cones)
    points = points.with_rows(above, np.array([-offset]), "nonneg")
    return Epigraph(points, sum(v.size for v in variables), 0 * points.G, certificate.residual)


def _loss_at(problem: Problem, row: int, point: np.ndarray) -> cp.Expression:
    assert problem.loss.written
    expr, symbols = problem.loss.written
    values = {id(symbols["xbar"]): cp.Constant(point.reshape(problem.shape))}
    if problem.row_data is not None:
        values[id(symbols["row_data"])] = cp.Constant(problem.row_data[row])
    return cp.vec(substituted(expr, values), order="C")


def _linear(G: sp.csr_array, h: np.ndarray) -> ConicSet:
    return ConicSet(G, h, (Cone("nonneg", np.arange(len(h))[:, None]),))
