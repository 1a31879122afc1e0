"""What it takes to compile a user's problem faithfully, and to check a point of it."""

from collections.abc import Iterable, Sequence

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.atom import Atom

from advsvm.spec.trees.matrices import square_root
from advsvm.spec.trees.parts import (
    EXACT_FRACTION,
    Part,
    hides_variables,
    kind_of,
    subexpressions,
    substituted,
)
from advsvm.spec.trees.quoting import quote
from advsvm.spec.trees.values import cvxpy_value

_LARGEST_ROOT = 5000  # the order of a matrix whose dense factor takes seconds, and 200 MB


def without_values(parts: Sequence[Part]) -> list[Part]:
    """Copies whose variables have no values.

    CVXPY's compiler derives starting points from those, and fails on some, such as a point outside
    a domain. A variable stays if it is also held where no copy reaches, as in a `Risk`.
    """
    inside = subexpressions(parts)
    fresh = {
        id(v): cp.Variable(v.shape, **v.attributes)
        for v in inside
        if isinstance(v, cp.Variable) and v._value is not None
    }
    if not fresh:
        return list(parts)
    hidden = {id(v) for part in inside if hides_variables(part) for v in part.variables()}
    fresh = {key: v for key, v in fresh.items() if key not in hidden}
    return [substituted(part, fresh) for part in parts]


def without_indicators(part: Part) -> tuple[Part, list[cp.Constraint]]:
    """With 0 for each of CVXPY's indicators, and the constraints that those impose."""
    indicators = [p for p in subexpressions([part]) if isinstance(p, cp.transforms.indicator)]
    if not indicators:
        return part, []
    imposed = []
    for constraint in (c for indicator in indicators for c in indicator.args):
        plain, nested = without_indicators(constraint)
        imposed += [plain, *nested]
    return substituted(part, {id(p): cp.Constant(0.0) for p in indicators}), imposed


def with_whole_squares(constraint: cp.Constraint) -> cp.Constraint:
    """With each ``quad_form`` as a sum of squares.

    CVXPY's own factor drops every pivot below 2e-10 of the largest, as columns in mixed units have.
    """
    squares = {}
    for form in subexpressions([constraint]):
        if kind_of(form) == "QuadForm" and form.args[1].shape[0] <= _LARGEST_ROOT:
            matrix = cvxpy_value(form.args[1], {})
            sign = 1 if np.trace(matrix) >= 0 else -1
            if (root := square_root(sign * matrix)) is not None:
                total = cp.sum_squares(sp.csr_array(root.T) @ cp.vec(form.args[0], order="C"))
                squares[id(form)] = sign * cp.reshape(total, form.shape, order="C")
    return substituted(constraint, squares) if squares else constraint


def approximated(parts: Iterable[Part]) -> list[str]:
    """The atoms whose conic form in CVXPY is not exact, or is too large for us to make so."""
    return [
        quote(part)
        for part in subexpressions(parts)
        if getattr(part, "approx_error", 0) > EXACT_FRACTION
        or getattr(part, "quad_approx", ())
        or (kind_of(part) == "QuadForm" and part.args[1].shape[0] > _LARGEST_ROOT)
    ]


def implied_constraints(problem: cp.Problem) -> list[cp.Constraint]:
    """Those of the variables' attributes, and of the domains of such as ``log`` and indicators."""
    found = [c for v in problem.variables() for c in v.domain]
    for part in subexpressions([problem.objective, *problem.constraints]):
        if isinstance(part, Atom) and not part.is_atom_affine():
            found += part._domain()
        elif isinstance(part, cp.transforms.indicator):
            found += part.args
    # Those that are not DCP only repeat a sign that CVXPY has already proved.
    return [c for c in found if c.variables() and c.is_dcp()]
