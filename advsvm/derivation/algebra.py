"""Sums and products. Each is built by a function that drops zeros and ones and joins like terms."""

from collections.abc import Callable, Mapping
from operator import matmul as multiply_matrices

import cvxpy as cp
import numpy as np

from advsvm.derivation.expression import (
    SHOWN,
    SUM,
    Expr,
    Index,
    Name,
    Operation,
    Rank,
    Shape,
    Value,
)
from advsvm.derivation.writing import write_name

_TIGHT = (Rank.PRODUCT, Rank.PRODUCT)
_FIRST_ALONE = (Rank.ATOM, Rank.PRODUCT)

ONE = Operation("one", "1", "1", lambda: 1.0)()
_TIMES = Operation("times", "#0 #1", r"#0\,#1", cp.multiply, Rank.PRODUCT, _TIGHT)
_SQUARED = Operation("times", "#0²", "#0^{2}", cp.multiply, Rank.POWER, (Rank.ATOM, Rank.ATOM))
_ENTRYWISE = Operation("entrywise", "#0 ∘ #1", r"#0 \circ #1", cp.multiply, Rank.QUOTIENT, _TIGHT)
_DIVIDE = Operation(
    "divide", "#0/#1", "#0/#1", lambda a, b: a / b, Rank.QUOTIENT, (Rank.PRODUCT, Rank.POWER)
)
_DOT = Operation("dot", "#0ᵀ#1", r"#0^{\top} #1", multiply_matrices, Rank.PRODUCT, _FIRST_ALONE)
_INNER = Operation(
    "dot", "⟨#0, #1⟩", r"\langle #0, #1\rangle", lambda A, B: cp.sum(cp.multiply(A, B))
)
_TRACE = Operation("dot", "tr(#1)", r"\operatorname{tr}(#1)", lambda _, A: cp.trace(A))
_MATMUL = Operation("matmul", "#0 #1", r"#0\,#1", multiply_matrices, Rank.PRODUCT, _TIGHT)
_DYAD = Operation("dyad", "#0 #1ᵀ", r"#0\,#1^{\top}", cp.outer, Rank.PRODUCT, _FIRST_ALONE[::-1])
_TRANSPOSE = Operation("transpose", "#0ᵀ", r"#0^{\top}", lambda A: A.T, Rank.POWER, (Rank.ATOM,))
_DIAGONAL = Operation("diagonal", "Diag(#0)", r"\operatorname{Diag}(#0)", cp.diag)


def combination(terms: list[tuple[float, Expr]], shape: Shape) -> Expr:
    factors: dict[Expr, float] = {}
    for factor, term in terms:
        for inner, part in zip(term.factors, term.args) if term.op is SUM else [(1.0, term)]:
            factors[part] = factors.get(part, 0.0) + factor * inner
    factors = {term: factor for term, factor in factors.items() if factor}
    if list(factors.values()) == [1.0]:
        return next(iter(factors))
    return Expr(SUM, tuple(factors), shape, tuple(factors.values()))


def zeros(shape: Shape = ()) -> Expr:
    return combination([], shape)


def number(value: float) -> Expr:
    return scaled(value, ONE)


def scaled(factor: float, expr: Expr) -> Expr:
    return combination([(float(factor), expr)], expr.shape)


def add(*terms: Expr) -> Expr:
    """The sum of terms of one shape, or zero."""
    return combination([(1.0, term) for term in terms], terms[0].shape if terms else ())


def minus(left: Expr, right: Expr) -> Expr:
    return add(left, scaled(-1, right))


def factored(expr: Expr) -> tuple[float, Expr]:
    """A number, and what it multiplies."""
    if expr.op is SUM and len(expr.args) == 1:
        return expr.factors[0], expr.args[0]
    if expr.factors and max(expr.factors) < 0:
        return -1.0, scaled(-1, expr)
    return (0.0 if expr.zero else 1.0), expr


def shown(written: Expr, computed: Expr) -> Expr:
    """One quantity: as it is best read, and in functions that CVXPY knows to be convex."""
    if written.op is SUM and len(written.args) == 1:
        factor, core = factored(written)
        return scaled(factor, shown(core, scaled(1 / factor, computed)))
    return SHOWN(written, computed, shape=written.shape)


def _bilinear(op: Operation, left: Expr, right: Expr, shape: Shape) -> Expr:
    (first, left), (second, right) = factored(left), factored(right)
    return scaled(first * second, op(left, right, shape=shape))


def ones(shape: Shape) -> Expr:
    if not shape:
        return ONE
    return Operation("ones", "𝟏", r"\mathbf{1}", lambda: np.ones(shape))(shape=shape)


def identity(size: int, name: Name) -> Expr:
    if size == 1:
        return ONE
    letters = write_name(name, latex=False), write_name(name, latex=True)
    return Operation("identity", *letters, lambda: np.eye(size))(shape=(size, size))


def unit(position: int, size: int, name: Name) -> Expr:
    """The vector that picks one entry."""
    letters = f"{name.text}[{position}]", f"{name.latex}_{{{position}}}"
    op = Operation("unit", *letters, lambda: np.eye(1, size, position)[0], setting=position)
    return op(shape=(size,))


def spread(scalar: Expr, shape: Shape) -> Expr:
    return times(scalar, ones(shape))


def uniform(expr: Expr) -> Expr | None:
    """The scalar that every entry is seen to equal."""
    factor, core = factored(expr)
    if not expr.shape:
        return expr
    if core.kind == "ones" or expr.zero:
        return number(factor)
    if core.kind == "times" and core.args[1].kind == "ones":
        return scaled(factor, core.args[0])
    return None


def times(scalar: Expr, expr: Expr) -> Expr:
    (first, left), (second, right) = factored(scalar), factored(expr)
    if ONE in (left, right):
        return scaled(first * second, right if left == ONE else left)
    if right.kind == "times" and right.args[1].kind == "ones":
        return scaled(first * second, spread(times(left, right.args[0]), expr.shape))
    return _bilinear(_SQUARED if left == right else _TIMES, scalar, expr, expr.shape)


def entrywise(left: Expr, right: Expr) -> Expr:
    for one, other in ((left, right), (right, left)):
        if (scalar := uniform(one)) is not None:
            return times(scalar, other)
    return _bilinear(_ENTRYWISE, left, right, left.shape)


def divide(top: Expr, bottom: Expr) -> Expr:
    """Entry by entry, or by a scalar."""
    (first, above), (second, below) = factored(top), factored(uniform(bottom) or bottom)
    if bottom.zero:
        return _DIVIDE(top, bottom, shape=top.shape)
    if below == ONE:
        return scaled(first / second, above)
    return scaled(first / second, _DIVIDE(above, below, shape=top.shape))


def halved(expr: Expr) -> Expr:
    """Written as one quotient, and not term by term."""
    return _DIVIDE(expr, number(2), shape=expr.shape)


def dot(left: Expr, right: Expr) -> Expr:
    """The inner product of two scalars, vectors or matrices."""
    if not left.shape:
        return times(left, right)
    (first, left), (second, right) = factored(left), factored(right)
    if right.kind in ("ones", "unit", "identity") or right.kind == "times":
        left, right = right, left
    if right.op is SHOWN and left.kind == "ones":
        product = shown(*(dot(left, arg) for arg in right.args))
    elif left.kind == "times":
        product = times(left.args[0], dot(left.args[1], right))
    elif left.kind == "identity":
        product = _TRACE(left, right)
    elif left.kind == "unit":
        product = _entry(left, right)
    else:
        product = (_DOT if len(left.shape) == 1 else _INNER)(left, right)
    return scaled(first * second, product)


def _entry(which: Expr, vector: Expr) -> Expr:
    if vector.kind in ("ones", "unit"):
        return number(vector.kind == "ones" or vector == which)
    written = f"#1[{which.op.setting}]"
    op = Operation("dot", written, written, multiply_matrices, needs=(Rank.ATOM, Rank.ATOM))
    return op(which, vector)


def total(expr: Expr) -> Expr:
    return dot(ones(expr.shape), expr)


def matmul(matrix: Expr, right: Expr) -> Expr:
    """A matrix times a matrix or a vector."""
    if "identity" in (matrix.kind, right.kind):
        return right if matrix.kind == "identity" else matrix
    if matrix.kind == "diagonal" and len(right.shape) == 1:
        return entrywise(matrix.args[0], right)
    return _bilinear(_MATMUL, matrix, right, (matrix.shape[0], *right.shape[1:]))


def dyad(column: Expr, row: Expr) -> Expr:
    return _bilinear(_DYAD, column, row, (column.size, row.size))


def diagonal(vector: Expr) -> Expr:
    factor, core = factored(vector)
    return scaled(factor, _DIAGONAL(core, shape=vector.shape * 2))


def transpose(matrix: Expr) -> Expr:
    if len(matrix.shape) < 2 or matrix.kind in ("identity", "diagonal"):
        return matrix
    if matrix.symbol and matrix.symbol.symmetric:
        return matrix
    shape = matrix.shape[::-1]
    if matrix.op is SUM:
        return combination(list(zip(matrix.factors, map(transpose, matrix.args))), shape)
    if matrix.kind == "transpose":
        return matrix.args[0]
    if matrix.kind == "times":
        return times(matrix.args[0], transpose(matrix.args[1]))
    if matrix.kind == "dyad":
        return dyad(*matrix.args[::-1])
    if matrix.kind == "matmul":
        return product(*map(transpose, matrix.args[::-1]))
    return ones(shape) if matrix.kind == "ones" else _TRANSPOSE(matrix, shape=shape)


def product(*matrices: Expr) -> Expr:
    """Of several matrices, always grouped from the right, so that equal products look alike."""
    first, *rest = matrices
    if first.kind == "matmul":
        return product(*first.args, *rest)
    return matmul(first, product(*rest)) if rest else first


def reshape(expr: Expr, shape: Shape) -> Expr:
    """The same entries, read row by row."""
    if expr.shape == shape:
        return expr
    if expr.kind == "reshape":
        return reshape(expr.args[0], shape)
    if (scalar := uniform(expr)) is not None:
        return spread(scalar, shape)

    def compute(value: Value) -> Value:
        return cp.reshape(value, shape, order="C")

    word = "vec" if len(shape) == 1 else "mat"
    return Operation("reshape", f"{word}(#0)", rf"\operatorname{{{word}}}(#0)", compute)(
        expr, shape=shape
    )


def summed(index: Index, expr: Expr) -> Expr:
    if expr.zero:
        return expr
    text, latex = (write_name(index.name, latex) for latex in (False, True))
    templates = f"Σ_{text} #0", rf"\sum\nolimits_{{{latex}}} #0"
    op = Operation("over", *templates, rank=Rank.QUOTIENT, needs=(Rank.QUOTIENT,), over=index)
    return op(expr, shape=expr.shape)


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "times": times,
    "entrywise": entrywise,
    "divide": divide,
    "dot": dot,
    "matmul": matmul,
    "dyad": dyad,
    "transpose": transpose,
    "diagonal": diagonal,
}


def with_arguments(expr: Expr, args: list[Expr]) -> Expr:
    """The same operation on other arguments."""
    if tuple(args) == expr.args:
        return expr
    if expr.op is SUM:
        return combination(list(zip(expr.factors, args)), expr.shape)
    if expr.kind == "reshape":
        return reshape(args[0], expr.shape)
    if expr.kind in ("power", "odd_power") and expr.op.setting > 0 and args[0].zero:
        return args[0]
    if expr.kind in _BUILDERS:
        return _BUILDERS[expr.kind](*args)
    return expr.op(*args, shape=expr.shape)


def substituted(expr: Expr, new: Mapping[Expr, Expr]) -> Expr:
    if expr in new:
        return new[expr]
    return with_arguments(expr, [substituted(arg, new) for arg in expr.args])
