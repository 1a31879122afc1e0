"""Constraints. Each is an expression, whose value in CVXPY is a constraint."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.expression import Expr, Operation, Rank, Value
from advsvm.derivation.functions import sum_squares


def _cast(value: Value) -> cp.Expression:
    """A comparison of two arrays must be a constraint too."""
    return value if isinstance(value, cp.Expression) else cp.Constant(value)


def _relation(kind: str, text: str, latex: str, compute: Callable | None = None) -> Operation:
    templates = f"#0 {text} #1", f"#0 {latex} #1"
    return Operation(kind, *templates, compute, Rank.SUM)


RELATIONS = {
    op.kind: op
    for op in (
        _relation("<=", "≤", r"\le", lambda a, b: _cast(a) <= b),
        _relation(">=", "≥", r"\ge", lambda a, b: _cast(a) >= b),
        _relation("==", "=", "=", lambda a, b: _cast(a) == b),
        _relation("<<", "⪯", r"\preceq", lambda a, b: _cast(a) << b),
        _relation(">>", "⪰", r"\succeq", lambda a, b: _cast(a) >> b),
        _relation(">", ">", ">", lambda a, b: _cast(a) >= b),  # a program has its closure
        _relation("===", "≡", r"\equiv"),
    )
}


def relate(left: Expr, relation: str, right: Expr | None = None) -> Expr:
    """``left`` against ``right``, or against zero. A uniform vector is written as a scalar."""
    right = al.zeros(left.shape) if right is None else right
    if not left.shape:
        relation = {"<<": "<=", ">>": ">="}.get(relation, relation)
    if relation not in ("<<", ">>"):
        left, right = al.uniform(left) or left, al.uniform(right) or right
    return RELATIONS[relation](left, right)


def against_zero(expr: Expr, relation: str) -> Expr:
    """The same as ``relate(expr, relation)``, with its negative terms moved to the right."""
    terms = list(zip(expr.factors, expr.args)) if expr.factors else [(1.0, expr)]
    left = al.combination([term for term in terms if term[0] > 0], expr.shape)
    return relate(left, relation, al.minus(left, expr))


def slack(condition: Expr) -> Expr:
    """What a relation says is not negative, or is zero."""
    shape = max((side.shape for side in condition.args), key=len)
    left, right = (side if side.shape else al.spread(side, shape) for side in condition.args)
    return al.minus(right, left) if condition.kind in ("<=", "<<") else al.minus(left, right)


def signed(expr: Expr, sign: int, definite: bool = False) -> list[Expr]:
    """The constraint, if any, that gives an expression this sign."""
    relation = {1: ">>" if definite else ">=", -1: "<<" if definite else "<="}.get(sign)
    return [relate(expr, relation)] if relation else []


def _blocks(top: Value, side: Value, corner: Value) -> Value:
    size = side.size
    top, corner = cp.reshape(top, (size, size), order="C"), cp.reshape(corner, (1, 1), order="C")
    column = cp.reshape(side, (size, 1), order="C")
    return cp.bmat([[top, column], [column.T, corner]])


def bordered(top: Expr, side: Expr, corner: Expr, halve: bool = False) -> Expr:
    """The matrix ``[[top, side], [sideᵀ, corner]]``, perhaps with half of the ``side``."""
    row = side
    if side.shape and not side.zero:
        row = Operation("row", "#0ᵀ", r"#0^{\top}", None, Rank.POWER, (Rank.ATOM,))(side)
    if halve and not side.zero:
        side, row = al.halved(side), al.halved(row)
    templates = "[[#0, #1], [#2, #3]]", r"\begin{pmatrix} #0 & #1 \\ #2 & #3 \end{pmatrix}"
    shape = side.size + 1, side.size + 1
    written = Operation("bordered", *templates)(top, side, row, corner, shape=shape)
    matrix = Operation("blocks", compute=_blocks, epigraph=True)(top, side, corner, shape=shape)
    return al.shown(written, matrix)


def _rotated(u: Value, a: Value, b: Value) -> cp.Constraint:
    return cp.SOC(_cast(a + b), cp.hstack([2 * cp.vec(u, order="C"), cp.vec(a - b, order="C")]))


def rotated_cone(u: Expr, a: Expr, b: Expr, factor: float = 1.0) -> list[Expr]:
    """``‖u‖² <= factor·a·b``, where neither ``a`` nor ``b`` is negative."""
    written = relate(sum_squares(u), "<=", al.scaled(factor, al.times(a, b)))
    cone = Operation("cone", compute=_rotated, epigraph=True)(
        al.scaled(1 / np.sqrt(factor), u), a, b
    )
    return [al.shown(written, cone), relate(a, ">="), against_zero(b, ">=")]


def _equal_coefficients(*differences: Value) -> cp.Constraint:
    return cp.hstack(differences) == 0


def identical(left: Expr, right: Expr, differences: list[Expr]) -> Expr:
    """Two polynomials are the same, given the ``differences`` of their coefficients."""
    equations = Operation("coefficients", compute=_equal_coefficients, epigraph=True)
    return al.shown(relate(left, "===", right), equations(*differences))
