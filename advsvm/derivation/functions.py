"""The functions that are not linear, as they occur in a spec or a loss."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np

from advsvm.derivation.algebra import divide, factored, scaled, total
from advsvm.derivation.expression import Expr, Name, Operation, Rank, Value
from advsvm.derivation.writing import lowered, raised, write_name, write_number
from advsvm.spec.epigraphs import conic_arguments
from advsvm.spec.nodes import Node
from advsvm.spec.trees import curvature as curvature_of_node
from advsvm.spec.trees import monotonicity as monotonicity_of_node

_ALONE = (Rank.ATOM,)


def _call(word: str, arity: int = 1) -> tuple[str, str]:
    args = ", ".join(f"#{position}" for position in range(arity))
    return f"{word}({args})", rf"\operatorname{{{word}}}({args})"


_ABS = Operation("abs", "|#0|", r"\lvert #0\rvert", cp.abs, epigraph=True)
_SUM_SQUARES = Operation(
    "sum_squares", "‖#0‖²", r"\lVert #0\rVert^{2}", cp.sum_squares, Rank.POWER, epigraph=True
)
_HUBER = Operation("huber", *_call("huber", 2), cp.huber, epigraph=True)
_LARGEST = Operation("largest", *_call("max"), cp.max, epigraph=True)
OUTER = Operation(
    "outer", "#0 #0ᵀ", r"#0\,#0^{\top}", lambda u: cp.outer(u, u), Rank.PRODUCT, _ALONE
)
ELEMENTARY = {
    word: Operation(word, *_call(word), compute, epigraph=True)
    for word, compute in (("exp", cp.exp), ("log", cp.log), ("entr", cp.entr))
}
_FRACTION = Operation(
    "fraction",
    "#0/#1",
    r"\frac{#0}{#1}",
    lambda top, bottom: top / bottom,
    Rank.QUOTIENT,
    (Rank.PRODUCT, Rank.POWER),
)


def fraction(top: Expr, bottom: Expr) -> Expr:
    """A quotient that is left as it is written."""
    return _FRACTION(top, bottom, shape=top.shape)


def _unsigned(u: Expr) -> Expr:
    return scaled(-1, u) if factored(u)[0] < 0 else u


def absolute(u: Expr) -> Expr:
    return _ABS(_unsigned(u), shape=u.shape)


def norm(u: Expr, p: float) -> Expr:
    if not u.shape:
        return absolute(u)
    text, latex = write_number(p, latex=False), write_number(p, latex=True)
    text = lowered(text) if text.isdigit() else f"_{text}"

    def compute(value: Value) -> Value:
        flat = cp.vec(value, order="C")
        return cp.norm(flat, p) if p in (1, 2, np.inf) else cp.pnorm(flat, p, approx=False)

    templates = f"‖#0‖{text}", rf"\lVert #0\rVert_{{{latex}}}"
    return Operation("norm", *templates, compute, epigraph=True, setting=p)(_unsigned(u))


def power(u: Expr, p: float, odd: bool = False) -> Expr:
    """If it is ``odd``, the base may be negative, and the function is not convex."""
    if p == 1:
        return u
    text = write_number(p, latex=False)
    text = raised(text) if p % 1 == 0 else f"^({text})"

    def compute(value: Value) -> Value:
        if isinstance(value, np.ndarray):
            return value**p
        if p == 2:
            return cp.square(value)
        return cp.power(cp.abs(value) if p > 0 and p % 2 == 0 else value, p, approx=False)

    templates = f"#0{text}", f"#0^{{{write_number(p, latex=True)}}}"
    kind = "odd_power" if odd else "power"
    op = Operation(kind, *templates, compute, Rank.POWER, _ALONE, epigraph=True, setting=p)
    return op(u, shape=u.shape)


def sum_squares(u: Expr) -> Expr:
    return _SUM_SQUARES(_unsigned(u)) if u.shape else power(_unsigned(u), 2)


def huber(u: Expr, threshold: Expr) -> Expr:
    return _HUBER(u, threshold, shape=u.shape)


def maximum(*branches: Expr) -> Expr:
    """Entry by entry."""
    if len(branches) == 1:
        return branches[0]
    op = Operation("max", *_call("max", len(branches)), cp.maximum, epigraph=True)
    return op(*branches, shape=branches[0].shape)


def largest(u: Expr) -> Expr:
    return _LARGEST(u) if u.shape else u


def sum_of_entries(u: Expr) -> Expr:
    """Under its usual name, if it is a norm."""
    if u.kind == "abs":
        return norm(u.args[0], 1)
    if u.kind == "power" and u.op.setting == 2:
        return sum_squares(u.args[0])
    if u.kind == "divide" and not u.args[1].shape:
        return divide(sum_of_entries(u.args[0]), u.args[1])
    return total(u)


def expectation(integrand: Expr, pooled: bool = False) -> Expr:
    if pooled:
        return Operation("E", "Ē[#0]", r"\bar{\mathbb{E}}[#0]", setting=1)(
            integrand, shape=integrand.shape
        )
    return Operation("E", "E[#0]", r"\mathbb{E}[#0]")(integrand, shape=integrand.shape)


def other_function(name: Name, node: Node, compute: Callable, args: list[Expr]) -> Operation:
    """A function that only CVXPY knows."""
    places = ", ".join(f"#{position}" for position in range(len(args)))
    text, latex = (f"{write_name(name, latex)}({places})" for latex in (False, True))
    return Operation("other", text, latex, compute, epigraph=True, node=node)


def is_even(function: Expr) -> bool:
    """Whether it is convex, and sees only the sizes of its argument's entries."""
    p = function.op.setting
    even_power = function.kind == "power" and p > 0 and p % 2 == 0
    return even_power or function.kind in ("abs", "norm", "sum_squares", "huber")


def curvature(function: Expr) -> int:
    """1 for a convex function, -1 for a concave one, and 0 for one that is neither."""
    if function.kind == "other":
        assert function.op.node
        return curvature_of_node(function.op.node)
    if function.kind == "power":
        return -1 if 0 < function.op.setting < 1 else 1
    if function.kind in ("log", "entr"):
        return -1
    return int(is_even(function) or function.kind in ("max", "largest", "exp"))


def monotonicity(function: Expr, position: int) -> int:
    """1 if a function grows with that argument, -1 if it falls, and 0 if that is not known."""
    if function.kind == "other":
        node = function.op.node
        assert node
        return monotonicity_of_node(node, node.args.index(conic_arguments(node)[position]))
    if is_even(function):
        return sign(function.args[0])
    if function.kind == "power":
        return 1 if function.op.setting > 0 else -1
    return int(function.kind in ("max", "largest", "exp", "log"))


def sign(expr: Expr) -> int:
    """1 or -1 if no entry can have the opposite sign, and 0 if that is not known."""
    if expr.symbol:
        return expr.symbol.sign
    signs = [sign(arg) for arg in expr.args]
    if expr.kind == "sum":
        each = {inner * int(np.sign(factor)) for inner, factor in zip(signs, expr.factors)}
        return 1 if expr.zero else each.pop() if len(each) == 1 else 0
    if expr.kind in ("times", "entrywise", "divide", "dot", "matmul", "dyad"):
        return signs[0] * signs[1]
    if expr.kind in ("transpose", "reshape", "diagonal", "E", "largest", "odd_power"):
        return signs[0]
    if expr.kind == "max":
        return max(signs)
    positive = ("one", "ones", "unit", "identity", "power", "exp", "indicator")
    return int(is_even(expr) or expr.kind in positive)
