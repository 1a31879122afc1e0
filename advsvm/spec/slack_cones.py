"""Any CVXPY constraint as "these slacks lie in this cone".

The Lagrangian of a minimisation is then ``objective - Σ <multiplier, slack>``, which gives
multipliers CVXPY's own signs.
"""

from collections.abc import Sequence

import cvxpy as cp
import numpy as np
from cvxpy.constraints import PSD, Equality, Inequality, NonNeg, NonPos, Zero

from advsvm.errors import SpecError
from advsvm.spec.cones import unpack
from advsvm.spec.trees import cvxpy_slack, quote

_KINDS = {
    "zero": (Equality, Zero),
    "nonneg": (Inequality, NonNeg, NonPos),
    "soc": cp.SOC,
    "psd": PSD,
    "exp": cp.ExpCone,
    "pow": (cp.PowCone3D, cp.PowConeND),
}


def kind(constraint: cp.Constraint) -> str:
    """The kind of the constraint's cone, as in ``Cone``."""
    for name, classes in _KINDS.items():
        if isinstance(constraint, classes):
            return name
    raise SpecError(
        f"A {type(constraint).__name__} constraint is not supported. Use ==, <=, >=, >>, << or "
        "CVXPY's second-order, exponential and power cones. Write a rotated cone by quad_over_lin."
    )


def slacks(constraint: cp.Constraint) -> list:
    """The expressions that must lie in the cone, one for each part of the multiplier."""
    if isinstance(constraint, Zero | NonPos):  # CVXPY prices these as `expr == 0` and `expr <= 0`
        return [-constraint.expr]
    if isinstance(constraint, Equality | Inequality):
        return [cvxpy_slack(constraint)[1]]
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


def _along_axis(constraint: cp.Constraint, array: np.ndarray) -> np.ndarray:
    if np.ndim(array) < 2:
        return np.reshape(array, (1, -1))
    return array if constraint.axis == 1 else array.T
