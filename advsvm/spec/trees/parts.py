"""Walk, copy and take apart CVXPY's own expressions.

CVXPY's methods, such as ``variables``, recurse, and visit a shared part once for each way to it.
"""

from collections.abc import Iterable
from typing import TypeAlias

import cvxpy as cp
import numpy as np
from cvxpy.atoms.atom import Atom

from advsvm.spec.atoms import Expectation, Risk
from advsvm.spec.walks import bottom_up, parents_first

Part: TypeAlias = cp.Expression | cp.Constraint

_OPAQUE = ("perspective", "PerspectiveAtom", "SuppFuncAtom")

EXACT_FRACTION = 1e-15
"""An exponent that CVXPY's fraction matches this well is that fraction."""


def kind_of(part: object) -> str:
    """The name of CVXPY's class, so that few of them have to be imported."""
    return type(part).__name__.removesuffix("Approx")


def arguments(part: Part) -> list[cp.Expression]:
    """The expressions just below. An indicator holds constraints, and so has none."""
    return [arg for arg in part.args if isinstance(arg, cp.Expression)]


def subexpressions(roots: Iterable[Part]) -> list[cp.Expression]:
    """Each expression in the roots, once. What a `Risk` or an indicator holds is its own affair."""
    parts = parents_first(roots, lambda part: () if type(part) is Risk else arguments(part))
    return [part for part in parts if isinstance(part, cp.Expression)]


def hides_variables(expr: cp.Expression) -> bool:
    """Whether it may hold variables where `subexpressions` or its own ``copy`` does not reach."""
    if isinstance(expr, Atom):
        return isinstance(expr, Risk) or kind_of(expr) in _OPAQUE
    return bool(expr.args)


def own_leaves(expr: cp.Expression) -> list[cp.Variable | cp.Parameter]:
    """The variables and parameters that an expression holds other than through `arguments`."""
    if isinstance(expr, cp.Variable | cp.Parameter):
        return [expr]
    if hides_variables(expr):
        return [*expr.variables(), *expr.parameters()]
    return read_by_value(expr)


def read_by_value(expr: cp.Expression) -> list[cp.Parameter]:
    """The parameters in an atom's exponent or threshold. They are read by value."""
    setting = getattr(expr, "p" if kind_of(expr) == "Power" else "M", None)
    return setting.parameters() if isinstance(setting, cp.Expression) else []


def leaves_of(expr: cp.Expression) -> list[cp.Variable | cp.Parameter]:
    """The variables and parameters of an expression, each once."""
    parts = parents_first([expr], arguments)
    return list(dict.fromkeys(leaf for part in parts for leaf in own_leaves(part)))


def expectations(expr: cp.Expression) -> set[cp.Expression]:
    """The ``E`` atoms in an expression."""
    return {part for part in subexpressions([expr]) if isinstance(part, Expectation)}


def substituted(part: Part, replacements: dict[int, cp.Expression]) -> Part:
    """``part`` with others in place of the expressions of those ids. Only what differs is new."""
    new: dict[Part, Part] = {}

    def rebuilt(old: Part) -> Part:
        if id(old) in replacements:
            return replacements[id(old)]
        args = [new[arg] if isinstance(arg, cp.Expression) else arg for arg in old.args]
        unchanged = all(copy is arg for copy, arg in zip(args, old.args))
        return old if unchanged else old.copy(args)

    return bottom_up(
        part, lambda old: () if id(old) in replacements else arguments(old), rebuilt, new
    )


def with_values(written: cp.Constraint, values: dict[int, np.ndarray]) -> cp.Constraint:
    """A copy of a constraint, with constants in place of the leaves of those ids."""
    constants = {leaf: cp.Constant(value) for leaf, value in values.items()}
    return type(written)(*substituted(written, constants).args)


def cvxpy_slack(constraint: cp.Constraint) -> tuple[str, cp.Expression]:
    """The relation, and CVXPY's own expression that is non-negative, zero or semidefinite."""
    kind = type(constraint).__name__
    relation = {"Equality": "==", "Zero": "==", "PSD": "<<"}.get(kind, "<=")
    return relation, -constraint.expr if kind in ("Inequality", "Equality") else constraint.expr


def matrix_sides(constraint: cp.Constraint) -> tuple[cp.Expression, list[cp.Expression]]:
    """The left side of ``left << right``, and the terms of the right. CVXPY keeps only their
    difference."""
    expr = constraint.args[0]
    *terms, last = expr.args if kind_of(expr) == "AddExpression" else [expr, cp.Constant(0)]
    return last.args[0] if kind_of(last) == "NegExpression" else -last, terms
