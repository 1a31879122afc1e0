"""What the duality tools read from a CVXPY problem. Their uses of its internals are all here.

Every constraint is read as "these slacks lie in this cone". The Lagrangian of a minimisation is
then ``objective - Σ <multiplier, slack>``, which gives multipliers CVXPY's own signs.
"""

from collections.abc import Iterator, Sequence

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.atom import Atom
from cvxpy.constraints import PSD, Equality, Inequality, NonNeg, NonPos, Zero

from advsvm.errors import SpecError
from advsvm.spec.atoms import Risk
from advsvm.spec.cones import unpack
from advsvm.spec.trees import quote

_KINDS = {
    "zero": (Equality, Zero),
    "nonneg": (Inequality, NonNeg, NonPos),
    "soc": cp.SOC,
    "psd": PSD,
    "exp": cp.ExpCone,
    "pow": (cp.PowCone3D, cp.PowConeND),
}


def check_problem(problem: cp.Problem) -> None:
    """Refuse what has no conic dual, naming the part at fault."""
    if not isinstance(problem, cp.Problem):
        raise SpecError(f"Expected a cvxpy.Problem, but got a {type(problem).__name__}.")
    variables = problem.variables()
    if not variables:
        raise SpecError("The problem has no variables, so there is nothing to optimise.")
    for v in variables:
        if v.attributes["integer"] is not False or v.attributes["boolean"] is not False:
            raise SpecError(
                f"The variable {v} is integer or boolean, so the problem is not convex and these "
                "duality tools do not apply. Relax it to a continuous variable with bounds."
            )
    for leaf in (*variables, *problem.parameters(), *problem.constants()):
        if leaf.is_complex():
            raise SpecError(
                f"{leaf} is complex, which is not supported. Write its real and imaginary parts "
                "separately."
            )
    for parameter in problem.parameters():
        if parameter.value is None:
            raise SpecError(f"The parameter {parameter} has no value. Set its .value first.")
    for constraint in problem.constraints:
        kind(constraint)
    for part in (problem.objective, *problem.constraints):
        if not part.is_dcp():
            raise SpecError(
                f"`{quote(part)}` is not DCP, so CVXPY cannot prove the problem convex. Rewrite it "
                "by the DCP rules."
            )


def kind(constraint: cp.Constraint) -> str:
    """The kind of the constraint's cone, as in ``Cone``."""
    for name, classes in _KINDS.items():
        if isinstance(constraint, classes):
            return name
    raise SpecError(
        f"A {type(constraint).__name__} constraint is not supported. Use ==, <=, >=, >>, << or "
        "CVXPY's second-order, exponential and power cones."
    )


def slacks(constraint: cp.Constraint) -> list:
    """The expressions that must lie in the cone, one for each part of the multiplier."""
    if isinstance(constraint, Equality | Zero | Inequality | NonPos):
        return [-constraint.expr]
    return list(constraint.args)


def multipliers(constraint: cp.Constraint) -> list[np.ndarray]:
    """The constraint's current multiplier, as one array for each slack."""
    parts = [v.value for v in constraint.dual_variables]
    if any(part is None or not np.isfinite(part).all() for part in parts):
        raise SpecError(
            f"`{quote(constraint)}` has no finite multiplier. Solve the problem, or set the .value "
            "of each of the constraint's dual_variables."
        )
    return [np.reshape(a, b.shape).astype(float) for a, b in zip(parts, slacks(constraint))]


def with_slacks(constraint: cp.Constraint, parts: Sequence) -> cp.Constraint:
    """A new constraint that puts ``parts`` in the same cone."""
    if kind(constraint) == "zero":
        return parts[0] == 0
    return parts[0] >= 0 if kind(constraint) == "nonneg" else constraint.copy(list(parts))


def lines(constraint: cp.Constraint, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange numbers shaped like the slacks with one cone on each line, as in ``Cone``."""
    if kind(constraint) == "psd":
        order = parts[0].shape[-1]
        return parts[0].reshape(-1, order * order) @ unpack(order)
    if isinstance(constraint, cp.SOC):
        return np.column_stack([parts[0].ravel(), _along_axis(constraint, parts[1])])
    if isinstance(constraint, cp.PowConeND):
        return np.column_stack([_along_axis(constraint, parts[0]), parts[1].ravel()])
    return np.column_stack([part.ravel() for part in parts])


def exponents(constraint: cp.Constraint) -> np.ndarray | None:
    """For a power cone, the exponents of all entries of each line but the last."""
    if isinstance(constraint, cp.PowConeND):
        return _along_axis(constraint, constraint.alpha.value)
    if isinstance(constraint, cp.PowCone3D):
        alpha = np.ravel(constraint.alpha.value)
        return np.column_stack([alpha, 1 - alpha])
    return None


def domains(problem: cp.Problem) -> list:
    """The constraints implied by variables' attributes and by atoms such as ``log``."""
    found = [c for v in problem.variables() for c in v.domain]
    for node in _nodes(problem):
        if isinstance(node, Atom) and not node.is_atom_affine():
            found += node._domain()
    # Those that are not DCP only repeat a sign that CVXPY has already proved.
    return [c for c in found if c.variables() and c.is_dcp()]


def hidden(problem: cp.Problem) -> set[int]:
    """The ids of the variables that each ``sup_expectation`` minimises out."""
    objectives = [node.args[0].args[0] for node in _nodes(problem) if isinstance(node, Risk)]
    return {id(v) for objective in objectives for v in objective.variables()}


def is_plain(variable: cp.Variable) -> bool:
    """Whether the variable has no attributes, so that its entries are columns of the conic form."""
    return all(value is None or value is False for value in variable.attributes.values())


def value(expression: cp.Expression) -> np.ndarray | None:
    """The expression's value as a dense array of its shape.

    Solvers end a hair outside domains, where ``x**1.5`` is NaN. Such an atom is evaluated on the
    edge instead; ``domains`` tells how far outside the point is.
    """
    with np.errstate(all="ignore"):
        result = expression.value
        if result is None:
            return None
        result = result.toarray() if sp.issparse(result) else result
        if isinstance(expression, Atom) and not np.isfinite(result).all():
            args: list = [value(arg) for arg in expression.args]
            result = expression.numeric(args)
            if not (expression.is_atom_affine() or np.isfinite(result).all()):
                result = expression.numeric([np.maximum(arg, 0) for arg in args])
    return np.asarray(result, dtype=float).reshape(expression.shape)


def _along_axis(constraint: cp.Constraint, array: np.ndarray) -> np.ndarray:
    if np.ndim(array) < 2:
        return np.reshape(array, (1, -1))
    return array if constraint.axis == 1 else array.T


def _nodes(problem: cp.Problem) -> Iterator[cp.Expression | cp.Constraint]:
    """Each subexpression, once. The inside of an indicator is its own affair."""
    seen, stack = set(), [problem.objective, *problem.constraints]
    while stack:
        node = stack.pop()
        if id(node) not in seen and not isinstance(node, cp.transforms.indicator):
            seen.add(id(node))
            stack += [arg for arg in node.args if isinstance(arg, cp.Expression)]
            yield node
