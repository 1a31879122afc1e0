"""The coefficients of a loss that its user is free to choose."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.cones import merge
from advsvm.spec.conic import ConicSet, conic_form
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.trees import cvxpy_value


@dataclass(frozen=True)
class Decisions:
    """The coefficients ``θ = matrix @ v + offset``, for any ``v`` in the set ``limits``."""

    matrix: sp.csr_array
    offset: Array
    limits: ConicSet

    @classmethod
    def free(cls, matrix: sp.csr_array) -> "Decisions":
        unlimited = ConicSet(sp.csr_array((0, matrix.shape[1])), np.zeros(0), ())
        return cls(matrix, np.zeros(matrix.shape[0]), unlimited)

    @classmethod
    def of(cls, theta: cp.Expression) -> "Decisions":
        """All values of an affine expression, within the attributes of its variables."""
        if any(v.attributes["integer"] or v.attributes["boolean"] for v in theta.variables()):
            raise SpecError(
                "With integer variables there is no primal program, and no certificate. Solve "
                "programs.dual with a mixed-integer solver, then call worst_case."
            )
        copy = cp.Variable(theta.size)
        whole = conic_form([copy == theta], [copy])
        # Each entry of the copy occurs in one equation, which gives its value in terms of v.
        own, G = whole.G[:, : theta.size].tocsc(), whole.G[:, theta.size :]
        matrix = sp.diags_array(-1 / own.data) @ G[own.indices]
        kept = ~np.isin(np.arange(len(whole.h)), own.indices)
        number = np.cumsum(kept) - 1
        cones = [replace(c, rows=number[c.rows[kept[c.rows[:, 0]]]]) for c in whole.cones]
        limits = ConicSet(G[kept], whole.h[kept], merge(cones))
        return cls(sp.csr_array(matrix), -whole.h[own.indices] / own.data, limits)


def at_zero(loss: Loss) -> Array:
    """The coefficients with the user's variables at zero, and any unset parameters at 1."""
    if loss.theta is None:
        return loss.coefficients()
    values = {id(v): np.zeros(v.shape) for v in loss.theta.variables()}
    values |= {id(p): np.ones(p.shape) for p in loss.theta.parameters() if p.value is None}
    with np.errstate(all="ignore"):
        return np.nan_to_num(cvxpy_value(loss.theta, values), posinf=0, neginf=0)


def probes(loss: Loss) -> list[Loss]:
    """The loss at random values of the user's parameters and variables.

    An identity between polynomials that holds at random values holds at all. In the first probe
    the variables are zero, so that they cannot drown a constant that is in other units.
    """
    if loss.theta is None:
        return [loss]
    random, found = np.random.default_rng(0), []
    for size in (0, 1, 1):
        values = {id(v): size * random.normal(size=v.shape) for v in loss.theta.variables()}
        values |= {id(p): random.uniform(0.25, 0.75, p.shape) for p in loss.theta.parameters()}
        with np.errstate(all="ignore"):  # `at` refuses what is not finite
            found.append(loss.at(cvxpy_value(loss.theta, values)))
    return found
