"""Where the conditions that are polynomials in one coordinate change their sign.

Cut there, and each cell is an interval again, on which moment matrices are exact. Any cut is a
valid one, so the roots need not be accurate for the bounds to be true.
"""

import numpy as np

from advsvm.certify.cells import Cells
from advsvm.certify.expansion import Expansion
from advsvm.reformulate.curvature import bounds_a_ball
from advsvm.spec.monomials import Monomials
from advsvm.spec.nodes import Node, constant, difference, selection
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition

NEARLY_REAL = 1e-7
"""Of a root's size. Rounding gives a double root an imaginary part of about 1e-8."""


def curved_conditions(cells: Cells) -> list[Condition]:
    """A ball is left out, since on a line the box that is inferred from it says the same."""
    return [
        one
        for one in cells.polynomial_conditions
        if any(node.multiplies for node in one.constraint.slack.walk("indicator"))
        and not (one.constraint.squared and bounds_a_ball(one.constraint))
    ]


def kinks_at_roots(problem: Problem, cells: Cells, monomials: Monomials) -> Node | None:
    """A function with a kink at each root, or None if the roots differ between the rows."""
    conditions, first = curved_conditions(cells), problem.take(np.zeros(1, int))
    if problem.n > 1 and any(c.constraint.slack.uses & {"x", "row_data"} for c in conditions):
        return None
    expansion, found = Expansion(monomials, cells, first.enclose(first.X[:, None])), set()
    for one in conditions:
        coefficients, unknown = expansion(one.constraint.slack)
        terms = np.zeros((*one.binds.shape, monomials.count()))
        terms[..., : coefficients.shape[3]] = coefficients.mid[0]
        for polynomial in np.unique(terms[one.binds & ~unknown[0]], axis=0):
            for j, powers in zip(monomials.lifted, monomials.powers):
                roots = np.roots(polynomial[powers][::-1])
                real = roots.real[np.abs(roots.imag) <= NEARLY_REAL * np.abs(roots)]
                found |= {(j, first.X[0, j] + root) for root in real}
    coordinates, places = np.reshape(sorted(found), (-1, 2)).T
    point = selection((Node("xbar", problem.shape),), coordinates.astype(int))
    return Node("abs", point.shape, (difference(point, constant(places)),))
