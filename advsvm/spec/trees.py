"""The one file that reads CVXPY's expression trees into nodes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.atom import Atom
from cvxpy.atoms.elementwise.elementwise import Elementwise

from advsvm.errors import SpecError
from advsvm.spec.atoms import Expectation, Indicator, Risk
from advsvm.spec.nodes import Node, difference, linear, selection

# CVXPY's classes by name, so that none but the two base classes has to be imported.
_OPS = {
    "AddExpression": "add", "NegExpression": "neg", "multiply": "multiply",
    "DivExpression": "divide", "MulExpression": "matmul", "Promote": "broadcast",
    "broadcast_to": "broadcast", "abs": "abs", "exp": "exp", "log": "log", "entr": "entr",
}  # fmt: skip
_SELECTIONS = {
    "index", "special_index", "reshape", "transpose", "Hstack", "Vstack", "Concatenate",
    "diag_vec", "diag_mat", "upper_tri",
}  # fmt: skip
_DEGREE_ONE = {
    "Pnorm", "GeoMean", "kl_div", "rel_entr", "quad_over_lin", "lambda_max", "lambda_sum_largest",
    "sigma_max", "normNuc", "sum_largest", "MatrixFrac",
}  # fmt: skip
_EXACT_FRACTION = 1e-15  # an exponent that CVXPY's fraction matches this well is that fraction
_LARGEST_ROOT = 5000  # the order of a matrix whose dense factor takes seconds, and 200 MB
_CLEAR_PIVOT = 1e-3  # of a correlation matrix, whose smaller pivots may be rounding alone
_BALANCED = r"((?:[^()]|\((?:[^()]|\([^()]*\))*\))*?)"
_SPELLINGS = (
    (rf"Promote\({_BALANCED}, \([\d, ]*\)\)", r"\1"),
    (rf"quad_over_lin\({_BALANCED}, 1\.0, None, False\)", r"sum_squares(\1)"),
    (rf"reshape\({_BALANCED}, \(\d+, 1\), F\) @ reshape\(\1, \(1, \d+\), F\)", r"outer(\1)"),
    (rf"reshape\({_BALANCED}, \(\d+,\), C\)", r"\1"),
    (r"Pnorm(Approx)?", "norm"),
    (r"Power(Approx)?", "power"),
    (r"Sum\(", "sum("),
    (r"HuberAtom", "huber"),
    (r", None, False\)", ")"),
    (r"\+ -", "- "),
    (r"1\.0 <= (?=either\(|FiniteSet\()", ""),
)


def read(expr: cp.Expression, leaves: dict[int, str]) -> Node:
    """Turn an expression into nodes. ``leaves`` names ``xbar``, ``x`` and ``row_data`` by id."""
    if expr.is_complex():
        raise SpecError("complex numbers are not supported. Use real and imaginary parts.")
    if id(expr) in leaves:
        return Node(leaves[id(expr)], expr.shape, source=expr)
    inside = [*expr.variables(), *expr.parameters()]
    if inside and not any(id(leaf) in leaves for leaf in inside):
        return Node("given", expr.shape, source=expr)
    if not inside:
        value = expr.value.toarray() if sp.issparse(expr.value) else expr.value
        return Node("const", expr.shape, (), np.array(value, float).reshape(expr.shape), expr)
    for parameter in read_by_value(expr):
        if parameter.value is None or id(parameter) in leaves:
            raise SpecError(
                "an exponent or a Huber threshold must be one number, the same for all rows, but "
                f"{parameter.name()} has no such value. Pass a number."
            )
    return _operation(expr, tuple(read(arg, leaves) for arg in expr.args))


def read_by_value(expr: cp.Expression) -> list[cp.Parameter]:
    """The parameters in an atom's exponent or threshold. They are read by value."""
    setting = getattr(expr, "p" if _kind(expr) == "Power" else "M", None)
    return setting.parameters() if isinstance(setting, cp.Expression) else []


def _kind(expr: object) -> str:
    return type(expr).__name__.removesuffix("Approx")


def _operation(expr: cp.Expression, args: tuple[Node, ...]) -> Node:
    kind, shape, first = _kind(expr), expr.shape, args[0]
    whole = expr.size == 1
    if isinstance(expr, Expectation):
        return Node("E", shape, args, expr.pooled, expr)
    if isinstance(expr, Indicator):
        margins = tuple(map(difference, args[1::2], args[::2]))
        return Node("indicator", shape, margins, expr.alternatives, expr)
    entrywise = kind == "multiply" or (kind == "MulExpression" and first.size == 1)
    if entrywise and first.shape == shape and first.random and first.same(args[1]):
        return Node("power", shape, (first,), 2.0, expr)
    if kind == "MulExpression" and len(first.shape) == 1 and first.random and first.same(args[1]):
        return Node("sum_squares", shape, (first,), None, expr)
    if kind in _OPS:
        return Node(_OPS[kind], shape, args, None, expr)
    if kind == "Power":
        return _power(expr, first, float(expr.p.value))
    if kind in ("huber", "HuberAtom"):  # its name before CVXPY 1.10, and since
        return Node("huber", shape, args, float(expr.M.value), expr)
    if kind in ("maximum", "minimum", "max", "min"):
        return _extremum(expr, args)
    if kind in ("Pnorm", "norm1", "norm_inf") and (norm := _norm(expr, first)):
        return norm
    if kind == "quad_over_lin" and whole and not args[1].random:
        return Node("divide", shape, (Node("sum_squares", shape, (first,)), args[1]), None, expr)
    if kind == "QuadForm":
        return _quadratic_form(expr, first, args[1])
    if kind in _SELECTIONS or (
        isinstance(expr, AffAtom) and expr.is_atom_affine() and not args[1:]
    ):
        op = "sum" if kind == "Sum" and whole else "linear"
        return Node(op, shape, args, _matrix(expr), expr)
    return Node("elementwise" if isinstance(expr, Elementwise) else "atom", shape, args, None, expr)


def _reduced_entries(expr: cp.Expression) -> np.ndarray:
    """For each entry of a reduction, a line with the entries of the argument that it reduces."""
    entries = np.arange(expr.args[0].size).reshape(expr.args[0].shape)
    if expr.size > 1:
        axes = np.atleast_1d(expr.axis).tolist()
        entries = np.moveaxis(entries, axes, range(-len(axes), 0))
    return entries.reshape(expr.size, -1)


def _extremum(expr: cp.Expression, args: tuple[Node, ...]) -> Node:
    """Every maximum is read as that of each line of a table, and a minimum as ``-max(-table)``."""
    kind, first = _kind(expr), args[0]
    if kind == "max" and expr.size == 1 and first.op == "abs":
        return Node("norm", expr.shape, first.args, np.inf, expr)
    if kind in ("max", "min"):
        entries = _reduced_entries(expr)
    else:
        starts = np.cumsum([0, *(arg.size for arg in args)])
        columns = [start + arg.entries(expr.shape) for start, arg in zip(starts, args)]
        entries = np.column_stack(columns)
    if kind in ("max", "maximum"):
        return Node("max", expr.shape, (selection(args, entries, "table"),), None, expr)
    largest = Node("max", expr.shape, (selection(args, entries, "table", -1.0),))
    return Node("neg", expr.shape, (largest,), None, expr)


def largest_entries(node: Node) -> tuple[float, np.ndarray] | None:
    """For a ``sum_largest``: how many entries it adds up, and those that each value is among."""
    if node.op != "atom" or _kind(node.source) != "sum_largest":
        return None
    entries = _reduced_entries(node.source)
    return min(float(node.source.k), entries.shape[1]), entries


def function_name(node: Node) -> tuple[str, list[float]]:
    """CVXPY's name for a function that only it knows, and any count or exponent that it takes."""
    kind, expr = _kind(node.source), node.source
    if kind in ("sum_largest", "lambda_sum_largest"):
        return kind, [float(expr.k)]
    word = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    return word, [float(expr.original_p)] if kind == "Pnorm" else []


def _norm(expr: cp.Expression, v: Node) -> Node | None:
    """A 1-norm is read as a sum of absolute values. Returns None for what is not in our table."""
    p = {"norm1": 1.0, "norm_inf": np.inf}.get(_kind(expr)) or float(expr.original_p)
    if p >= 1 and v.shape == expr.shape:
        return Node("abs", v.shape, (v,), None, expr)
    if p > 1 and expr.size == 1 and v.size > 1:
        return Node("norm", expr.shape, (v,), p, expr)
    sizes, entries = Node("abs", v.shape, (v,)), _reduced_entries(expr)
    if p == 1 or (p > 1 and v.size == 1):
        lines = np.repeat(np.arange(expr.size), entries.shape[1])
        total = sp.csr_array((np.ones(v.size), (lines, entries.ravel())), (expr.size, v.size))
        return Node("sum" if expr.size == 1 else "linear", expr.shape, (sizes,), total, expr)
    if p == np.inf:
        return Node("max", expr.shape, (selection((sizes,), entries, "table"),), None, expr)
    return None


def _power(expr: cp.Expression, base: Node, p: float) -> Node:
    if p == 0:
        return Node("const", expr.shape, (), np.ones(expr.shape), expr)
    if p == 1:
        return base
    if p == 2 and base.op == "norm" and base.data == 2:
        return Node("sum_squares", expr.shape, base.args, None, expr)
    if p > 1 and p % 2 == 1 and base.random and not nonnegative(base):
        return Node("odd_power", expr.shape, (base,), p, expr)
    return Node("power", expr.shape, base.args if p == 2 and base.op == "abs" else (base,), p, expr)


def _quadratic_form(expr: cp.Expression, v: Node, P: Node) -> Node:
    """``vᵀPv`` as a sum of squares where P is known to be semidefinite, and else as a product."""
    v = v if len(v.shape) == 1 else selection((v,), np.arange(v.size))
    root = square_root(P.data.reshape(v.size, v.size)) if P.op == "const" else None
    if root is None:
        return Node("matmul", expr.shape, (v, Node("matmul", v.shape, (P, v))), None, expr)
    image = linear(root.T, v)
    return Node("sum_squares", expr.shape, (image,), None, expr)


def square_root(S: np.ndarray) -> np.ndarray | None:
    """``R`` with ``R @ R.T == S`` and no more columns than needed, or None if there is none."""
    if not np.isfinite(S).all() or (np.diag(S) < 0).any() or S[np.diag(S) == 0].any():
        return None
    unit = np.sqrt(np.diag(S))  # so that small columns keep their accuracy
    safe = np.where(unit > 0, unit, 1)
    correlation = (S + S.T) / 2 / np.outer(safe, safe)
    with suppress(np.linalg.LinAlgError):  # a triangular root is quicker to find, and sparser
        root = np.linalg.cholesky(correlation)
        if np.diag(root).min() > _CLEAR_PIVOT:
            return unit[:, None] * root
    values, vectors = np.linalg.eigh(correlation)
    noise = 8 * len(S) * np.finfo(float).eps * max(values[-1], 1)
    if values[0] < -noise:
        return None
    keep = values > noise
    keep[-1] = True
    return unit[:, None] * vectors[:, keep] * np.sqrt(np.maximum(values[keep], 0))


def _matrix(expr: cp.Expression) -> sp.csr_array:
    """The matrix of a linear atom, on its arguments flattened row by row."""
    sizes = [arg.size for arg in expr.args]

    def image(entries: np.ndarray) -> np.ndarray:
        parts = np.split(entries, np.cumsum(sizes)[:-1])
        value = expr.numeric([part.reshape(arg.shape) for part, arg in zip(parts, expr.args)])
        return np.ravel(value.toarray() if sp.issparse(value) else value)

    total = sum(sizes)
    if _kind(expr) == "Sum" and expr.size == 1:
        return sp.csr_array(np.ones((1, total)))
    if _kind(expr) in _SELECTIONS:
        origin = image(np.arange(1.0, total + 1)).astype(int)
        rows = np.flatnonzero(origin)
        starts = np.r_[0, np.cumsum(origin > 0)]
        return sp.csr_array((np.ones(len(rows)), origin[rows] - 1, starts), (expr.size, total))
    return sp.csr_array(np.column_stack([image(np.eye(1, total, j)[0]) for j in range(total)]))


def read_constraint(constraint: cp.Constraint, leaves: dict[int, str]) -> tuple[str, Node, Node]:
    """Return the relation (``<=``, ``==`` or ``<<``) and its left and right sides."""
    kind = type(constraint).__name__
    if kind in ("Inequality", "Equality"):
        relation, (left, right) = "<=" if kind == "Inequality" else "==", constraint.args
    elif kind in ("NonNeg", "Zero"):
        relation = "<=" if kind == "NonNeg" else "=="
        left, right = cp.Constant(0), constraint.args[0]
    elif kind == "PSD":
        # CVXPY keeps only `right + (-left)`.
        relation, expr = "<<", constraint.args[0]
        terms = expr.args if _kind(expr) == "AddExpression" else [expr, cp.Constant(0)]
        last = terms[-1]
        left = last.args[0] if _kind(last) == "NegExpression" else -last
        right = sum(terms[1:-1], terms[0])
        if expr.size > 1 and any(_stretched(side) for side in (*terms, left)):
            raise SpecError(
                "a scalar or vector is compared with a matrix, and CVXPY would repeat it in every "
                "entry. Pass a full symmetric matrix, such as s * np.eye(d) or np.diag(s)."
            )
    else:
        raise SpecError(f"{kind} constraints are not supported. Write it with <=, >=, == or <<.")
    return relation, read(left, leaves), read(right, leaves)


def sides(constraint: cp.Constraint) -> list[cp.Expression]:
    """The lesser and the greater side of an inequality. An equation is two inequalities."""
    kind, args = type(constraint).__name__, list(constraint.args)
    if kind not in ("Inequality", "Equality", "NonNeg", "Zero"):
        raise SpecError(f"{quote(constraint)}: write an event with <=, >=, == or FiniteSet.")
    left, right = args if len(args) == 2 else (cp.Constant(0), args[0])
    return [left, right, right, left] if kind in ("Equality", "Zero") else [left, right]


def _stretched(expr: cp.Expression) -> bool:
    return _OPS.get(_kind(expr)) == "broadcast" and not expr.is_zero()


def own_shape(node: Node) -> tuple[int, ...]:
    """The shape that an argument had before CVXPY broadcast it."""
    stretched = _OPS.get(_kind(node.source)) == "broadcast"
    return node.source.args[0].shape if stretched else node.shape


def nonnegative(node: Node) -> bool:
    """Whether a node is never negative, by CVXPY's rules of signs."""
    return node.even or (_has_sign(node) and node.source.is_nonneg())


def _has_sign(node: Node) -> bool:
    """CVXPY takes an odd power to be positive, so its signs are wrong wherever there is one."""
    return node.source is not None and "odd_power" not in node.uses


def degree(node: Node) -> float | None:
    """The ``k`` for which scaling all arguments by ``c > 0`` scales a function by ``c**k``."""
    if node.op in ("power", "sum_squares"):
        return node.data or 2.0
    return 1.0 if node.op in ("abs", "max", "norm") or _kind(node.source) in _DEGREE_ONE else None


def curvature(node: Node) -> int:
    """1 for a convex function, -1 for a concave one, and 0 for one that is neither."""
    if node.even or node.op == "max":
        return 1
    if node.op in ("multiply", "matmul", "divide", "odd_power", "indicator"):
        return 0
    return 1 if node.source.is_atom_convex() else -1 if node.source.is_atom_concave() else 0


def monotonicity(node: Node, index: int) -> int:
    """1 if a function grows with that argument, -1 if it falls, and 0 if that is not known."""
    if node.op == "max":
        return 1
    if "odd_power" in node.uses:
        return 0
    if not node.even:
        return 1 if node.source.is_incr(index) else -1 if node.source.is_decr(index) else 0
    argument = node.args[index]
    nonpositive = argument.source is not None and argument.source.is_nonpos()
    return 1 if nonnegative(argument) else -1 if nonpositive else 0


def rebuild(node: Node, args: Sequence[cp.Expression]) -> cp.Expression:
    """The node's function of other CVXPY arguments."""
    if node.op == "abs":
        return cp.abs(args[0])
    if node.op == "sum_squares":
        return cp.sum_squares(args[0])
    if node.op == "power" and node.data == 2:
        return cp.square(args[0])
    if node.op == "norm" and node.data == np.inf:
        return cp.norm_inf(args[0])
    if getattr(node.source, "approx_error", 0) > _EXACT_FRACTION and node.op in ("power", "norm"):
        # CVXPY would round the exponent to a fraction. Power cones keep it as written.
        return (cp.power if node.op == "power" else cp.pnorm)(args[0], node.data, approx=False)
    return node.source.copy(list(args))


def cvxpy_value(expr: cp.Expression, values: dict[int, np.ndarray]) -> np.ndarray:
    """CVXPY's own value of an expression, with ``values`` for the leaves of those ids.

    This is what ``expr.value`` computes, but it stores nothing in the leaves.
    """
    if id(expr) in values:
        return values[id(expr)]
    if expr.args:
        args = [cvxpy_value(arg, values) for arg in expr.args]
        value = _written_norm(expr, args[0]) if _kind(expr) == "Pnorm" else expr.numeric(args)
    else:
        value = expr.value
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value).reshape(expr.shape)
    return np.reshape(value.toarray() if sp.issparse(value) else value, expr.shape)


def with_values(written: cp.Constraint, values: dict[int, np.ndarray]) -> cp.Constraint:
    """A copy of a constraint, with constants in place of the leaves of those ids."""
    copies = {leaf: cp.Constant(value) for leaf, value in values.items()}

    def copied(expr: cp.Expression) -> cp.Expression:
        if id(expr) not in copies:
            args = [copied(arg) for arg in expr.args]
            same = all(new is old for new, old in zip(args, expr.args))
            copies[id(expr)] = expr if same else expr.copy(args)
        return copies[id(expr)]

    return type(written)(*map(copied, written.args))


def _written_norm(expr: cp.Expression, v: np.ndarray) -> np.ndarray:
    """CVXPY rounds ``p`` to a fraction, and lets a high power overflow. We mean the ``p`` given."""
    if expr.original_p <= 1:
        return expr.numeric([v])
    v, unit = np.ravel(v) if expr.axis is None else v, np.abs(v).max() or 1.0
    return unit * np.linalg.norm(v / unit, float(expr.original_p), axis=expr.axis)


def cvxpy_slack(constraint: cp.Constraint) -> tuple[str, cp.Expression]:
    """The relation, and CVXPY's own expression that is non-negative, zero or semidefinite."""
    kind = type(constraint).__name__
    relation = {"Equality": "==", "Zero": "==", "PSD": "<<"}.get(kind, "<=")
    return relation, -constraint.expr if kind in ("Inequality", "Equality") else constraint.expr


def expectations(expr: cp.Expression) -> set[cp.Expression]:
    """The ``E`` atoms in an expression."""
    return {part for part in subexpressions([expr]) if isinstance(part, Expectation)}


def subexpressions(roots: Iterable[cp.Expression | cp.Constraint]) -> Iterator[cp.Expression]:
    """Each expression in the roots, once. What a `Risk` or an indicator holds is its own affair."""
    seen, stack = set(), list(roots)[::-1]
    while stack:
        part = stack.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if not isinstance(part, Risk | cp.transforms.indicator):
            stack += [arg for arg in part.args[::-1] if isinstance(arg, cp.Expression)]
        if isinstance(part, cp.Expression):
            yield part


def substituted(
    part: cp.Expression | cp.Constraint, replacements: dict[int, cp.Expression]
) -> cp.Expression | cp.Constraint:
    """``part`` with others in place of the expressions of those ids. Only what differs is new."""
    done = dict(replacements)

    def rebuilt(old: cp.Expression | cp.Constraint) -> cp.Expression | cp.Constraint:
        if id(old) not in done:
            args = [rebuilt(arg) if isinstance(arg, cp.Expression) else arg for arg in old.args]
            unchanged = all(new is arg for new, arg in zip(args, old.args))
            done[id(old)] = old if unchanged else old.copy(args)
        return done[id(old)]

    return rebuilt(part)


def with_whole_squares(constraint: cp.Constraint) -> cp.Constraint:
    """With each ``quad_form`` as a sum of squares.

    CVXPY's own factor drops every pivot below 2e-10 of the largest, as columns in mixed units have.
    """
    squares = {}
    for form in subexpressions([constraint]):
        if _kind(form) == "QuadForm" and form.args[1].shape[0] <= _LARGEST_ROOT:
            matrix = cvxpy_value(form.args[1], {})
            sign = 1 if np.trace(matrix) >= 0 else -1
            if (root := square_root(sign * matrix)) is not None:
                total = cp.sum_squares(sp.csr_array(root.T) @ cp.vec(form.args[0], order="C"))
                squares[id(form)] = sign * cp.reshape(total, form.shape, order="C")
    return substituted(constraint, squares) if squares else constraint


def approximated(parts: Iterable[cp.Expression | cp.Constraint]) -> list[str]:
    """The atoms whose conic form in CVXPY is not exact, or is too large for us to make so."""
    return [
        quote(part)
        for part in subexpressions(parts)
        if getattr(part, "approx_error", 0) > _EXACT_FRACTION
        or getattr(part, "quad_approx", ())
        or (_kind(part) == "QuadForm" and part.args[1].shape[0] > _LARGEST_ROOT)
    ]


def implied_constraints(problem: cp.Problem) -> list[cp.Constraint]:
    """Those of the variables' attributes, and of the domains of atoms such as ``log``."""
    found = [c for v in problem.variables() for c in v.domain]
    for part in subexpressions([problem.objective, *problem.constraints]):
        if isinstance(part, Atom) and not part.is_atom_affine():
            found += part._domain()
    # Those that are not DCP only repeat a sign that CVXPY has already proved.
    return [c for c in found if c.variables() and c.is_dcp()]


def current_value(expr: cp.Expression) -> np.ndarray | None:
    """The expression's ``value``, as a dense array of its shape.

    Solvers end a hair outside domains, where ``x**1.5`` is NaN. Such an atom is evaluated on the
    edge instead. `implied_constraints` tell how far outside the point is.
    """
    with np.errstate(all="ignore"):
        result = expr.value
        if result is None:
            return None
        result = result.toarray() if sp.issparse(result) else result
        if isinstance(expr, Atom) and not np.isfinite(result).all():
            args: list = [current_value(arg) for arg in expr.args]
            result = expr.numeric(args)
            if not (expr.is_atom_affine() or np.isfinite(result).all()):
                result = expr.numeric([np.maximum(arg, 0) for arg in args])
    return np.asarray(result, dtype=float).reshape(expr.shape)


def quote(written: cp.Expression | cp.Constraint) -> str:
    """Print an expression or constraint on one line, close to how it was typed."""
    if _kind(written) == "PSD" and _kind(written.args[0]) == "AddExpression":
        *right, last = written.args[0].args
        left = last.args[0] if _kind(last) == "NegExpression" else -last
        return f"{quote(left)} << {' + '.join(map(quote, right))}"
    text = " ".join(str(written).split())
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"
