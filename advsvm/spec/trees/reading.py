"""Read CVXPY's expression trees into nodes, with one node for a part however often it occurs."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise

from advsvm.errors import SpecError
from advsvm.spec.atoms import Expectation, Indicator
from advsvm.spec.nodes import Node, difference, linear, selection
from advsvm.spec.trees.functions import nonnegative
from advsvm.spec.trees.matrices import SELECTIONS, matrix_of, product_terms, square_root
from advsvm.spec.trees.parts import (
    arguments,
    hides_variables,
    kind_of,
    matrix_sides,
    own_leaves,
    read_by_value,
)
from advsvm.spec.trees.quoting import quote
from advsvm.spec.trees.values import cvxpy_value, has_formula, huber_threshold
from advsvm.spec.walks import bottom_up

_OPS = {
    "AddExpression": "add", "NegExpression": "neg", "multiply": "multiply",
    "DivExpression": "divide", "MulExpression": "matmul", "Promote": "broadcast",
    "broadcast_to": "broadcast", "abs": "abs", "exp": "exp", "log": "log", "entr": "entr",
}  # fmt: skip

_SHALLOW = 20
"""CVXPY finds a sign by recursion, and remembers it. Above this height, we ask on the way up."""


def read(expr: cp.Expression, leaves: dict[int, str]) -> Node:
    """Turn an expression into nodes. ``leaves`` names ``xbar``, ``x`` and ``row_data`` by id."""
    return _Reader(leaves)(expr)


class _Reader:
    """A part without any of the named ``leaves`` becomes one node: ``const``, or else ``given``."""

    def __init__(self, leaves: dict[int, str]) -> None:
        self._leaves = leaves
        self._holdings: dict[cp.Expression, frozenset[str]] = {}
        self._nodes: dict[cp.Expression, Node] = {}

    def __call__(self, expr: cp.Expression) -> Node:
        bottom_up(expr, arguments, self._holds, self._holdings)
        return bottom_up(expr, self._below, self._node, self._nodes)

    def _holds(self, expr: cp.Expression) -> frozenset[str]:
        """Any of: ``named`` leaves, ``given`` ones, an ``odd`` power of a negative number."""
        if id(expr) in self._leaves:
            return frozenset({"named"})
        if 0 in expr.shape:  # an empty slice, such as xbar[d:]
            return frozenset()
        own = {"named" if id(leaf) in self._leaves else "given" for leaf in own_leaves(expr)}
        holds = frozenset(own).union(*map(self._holdings.__getitem__, arguments(expr)))
        odd = not holds and kind_of(expr) == "Power" and expr.p.value % 2 == 1
        return frozenset({"odd"}) if odd and not expr.args[0].is_nonneg() else holds

    def _below(self, expr: cp.Expression) -> list[cp.Expression]:
        holds = self._holdings[expr]
        is_operation = "named" in holds or holds == {"odd"}  # a `const` must have its true sign
        return arguments(expr) if is_operation else []

    def _node(self, expr: cp.Expression) -> Node:
        holds = self._holdings[expr]
        if id(expr) in self._leaves:
            return Node(self._leaves[id(expr)], expr.shape, source=expr)
        if not holds:
            value = cvxpy_value(expr, {})
            _check_real(np.iscomplexobj(value))
            return Node("const", expr.shape, (), np.array(value, float), expr)
        if "named" not in holds and "given" in holds:
            _check_real(expr.is_complex())
            return Node("given", expr.shape, source=expr)
        _check_atom(expr)
        node = self._operation(expr, tuple(self._nodes[arg] for arg in expr.args))
        if node.height > _SHALLOW:
            expr.is_nonneg(), expr.is_nonpos(), expr.is_constant()
        return node

    def _operation(self, expr: cp.Expression, args: tuple[Node, ...]) -> Node:
        parameters = read_by_value(expr)
        by_row = any(id(parameter) in self._leaves for parameter in parameters)
        if by_row and (threshold := huber_threshold(expr)) is not None:
            return _huber_by_row(expr, args[0], self(threshold))
        for parameter in parameters:
            if parameter.value is None:
                raise SpecError(
                    "an exponent or a Huber threshold must be one number, the same for all rows, "
                    f"but {parameter.name()} has no such value. Pass a number."
                )
        return _operation(expr, args)


def _check_real(is_complex: bool) -> None:
    if is_complex:
        raise SpecError("complex numbers are not supported. Use real and imaginary parts.")


def _check_atom(expr: cp.Expression) -> None:
    """Refuse a function whose values, or whose conic form, the checker could not rely on."""
    if isinstance(expr, cp.transforms.indicator):
        raise SpecError(
            "CVXPY's indicator is infinite wherever its constraints fail, so it has a meaning "
            "only as a convex term of an adversary's constraint. List those constraints in the "
            "adversary, or use P(...) or probability(...) for an event."
        )
    if not has_formula(expr):
        raise SpecError(
            f"CVXPY has no formula for {kind_of(expr)}, and a certificate cannot rest on the "
            "values that a solver gives it. Write its closed form, such as the dual norm for the "
            "support function of a ball."
        )
    if hides_variables(expr):
        raise SpecError(
            f"{kind_of(expr)} needs a CVXPY variable of yours, and xbar cannot stand in for it. "
            "Write a perspective by quad_over_lin, rel_entr or kl_div."
        )
    if getattr(expr, "quad_approx", ()):
        raise SpecError(
            f"CVXPY's conic form of {kind_of(expr)} is a quadrature, which only approximates it, "
            "so no bound would be proved. Use an exact function, such as von_neumann_entr without "
            "quad_approx, or rel_entr of the eigenvalues if the eigenvectors are fixed."
        )


def _operation(expr: cp.Expression, args: tuple[Node, ...]) -> Node:
    kind, shape, first = kind_of(expr), expr.shape, args[0]
    whole = expr.size == 1
    if isinstance(expr, Expectation):
        return Node("E", shape, args, expr.pooled, expr)
    if isinstance(expr, Indicator):
        margins = tuple(map(difference, args[1::2], args[::2]))
        return Node("indicator", shape, margins, expr.alternatives, expr)
    if (terms := product_terms(expr)) is not None:
        return _sum_of_products(expr, args, *terms)
    entrywise = kind == "multiply" or (kind == "MulExpression" and first.size == 1)
    if entrywise and first.shape == shape and first.random and first.same(args[1]):
        return Node("power", shape, (first,), 2.0, expr)
    if kind == "MulExpression" and len(first.shape) == 1 and first.random and first.same(args[1]):
        return Node("sum_squares", shape, (first,), None, expr)
    if kind in _OPS:
        return Node(_OPS[kind], shape, args, None, expr)
    if kind == "Power":
        return _power(expr, first, float(expr.p.value))
    if (threshold := huber_threshold(expr)) is not None:
        return Node("huber", shape, args, float(threshold.value), expr)
    if kind in ("maximum", "minimum", "max", "min"):
        return _extremum(expr, args)
    if kind in ("Pnorm", "norm1", "norm_inf") and (norm := _norm(expr, first)):
        return norm
    if kind == "quad_over_lin" and whole and not args[1].random:
        return Node("divide", shape, (Node("sum_squares", shape, (first,)), args[1]), None, expr)
    if kind == "QuadForm":
        return _quadratic_form(expr, first, args[1])
    if kind in SELECTIONS or (isinstance(expr, AffAtom) and expr.is_atom_affine() and not args[1:]):
        op = "sum" if kind == "Sum" and whole else "linear"
        return Node(op, shape, tuple(arg for arg in args if arg.size), matrix_of(expr), expr)
    return Node("elementwise" if isinstance(expr, Elementwise) else "atom", shape, args, None, expr)


def _sum_of_products(
    expr: cp.Expression, args: tuple[Node, ...], entry: np.ndarray, *picks: np.ndarray
) -> Node:
    """Any bilinear function, from its `product_terms`."""
    factors = tuple(selection((arg,), pick) for arg, pick in zip(args, picks))
    terms = Node("multiply", entry.shape, factors)
    adds = sp.csr_array(
        (np.ones(terms.size), (entry, np.arange(terms.size))), (expr.size, terms.size)
    )
    return Node("linear", expr.shape, (terms,), adds, expr)


def _huber_by_row(expr: cp.Expression, u: Node, M: Node) -> Node:
    """``huber(u, M) = M² huber(u / M, 1)``."""
    unit = Node("huber", u.shape, (Node("divide", u.shape, (u, M)),), 1.0)
    return Node("multiply", expr.shape, (Node("power", M.shape, (M,), 2.0), unit), None, expr)


def _reduced_entries(expr: cp.Expression) -> np.ndarray:
    """For each entry of a reduction, a line with the entries of the argument that it reduces."""
    entries = np.arange(expr.args[0].size).reshape(expr.args[0].shape)
    if expr.size > 1:
        axes = np.atleast_1d(expr.axis).tolist()
        entries = np.moveaxis(entries, axes, range(-len(axes), 0))
    return entries.reshape(expr.size, -1)


def _extremum(expr: cp.Expression, args: tuple[Node, ...]) -> Node:
    """Every maximum is read as that of each line of a table, and a minimum as ``-max(-table)``."""
    kind, first = kind_of(expr), args[0]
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
    if node.op != "atom" or kind_of(node.source) != "sum_largest":
        return None
    entries = _reduced_entries(node.source)
    return min(float(node.source.k), entries.shape[1]), entries


def _norm(expr: cp.Expression, v: Node) -> Node | None:
    """A 1-norm is read as a sum of absolute values. Returns None for what is not in our table."""
    p = {"norm1": 1.0, "norm_inf": np.inf}.get(kind_of(expr)) or float(expr.original_p)
    if p >= 1 and v.shape == expr.shape:
        return Node("abs", v.shape, (v,), None, expr)
    if p > 1 and expr.size == 1 and v.size > 1:
        return Node("norm", expr.shape, (v,), p, expr)
    sizes = v if v.op == "atom" and nonnegative(v) else Node("abs", v.shape, (v,))
    entries = _reduced_entries(expr)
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
    if p % 2 == 1 and (p > 1 or not base.random) and not nonnegative(base):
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


def read_constraint(constraint: cp.Constraint, leaves: dict[int, str]) -> tuple[str, Node, Node]:
    """Return the relation (``<=``, ``==`` or ``<<``) and its left and right sides."""
    kind = type(constraint).__name__
    if kind in ("Inequality", "Equality"):
        relation, (left, right) = "<=" if kind == "Inequality" else "==", constraint.args
    elif kind in ("NonNeg", "Zero"):
        relation = "<=" if kind == "NonNeg" else "=="
        left, right = cp.Constant(0), constraint.args[0]
    elif kind == "PSD":
        relation, (left, terms) = "<<", matrix_sides(constraint)
        right, expr = sum(terms[1:], terms[0]), constraint.args[0]
        if expr.ndim > 2:
            raise SpecError("this is a stack of matrices. Write a constraint for each of them.")
        if expr.size > 1 and any(_stretched(side) for side in (*terms, left)):
            raise SpecError(
                "a scalar or vector is compared with a matrix, and CVXPY would repeat it in every "
                "entry. Pass a full symmetric matrix, such as s * np.eye(d) or np.diag(s)."
            )
    else:
        raise SpecError(
            f"{kind} constraints are not supported. Write it with <=, >=, == or <<: a rotated cone "
            "by quad_over_lin, and a power cone by geo_mean."
        )
    reader = _Reader(leaves)
    return relation, reader(left), reader(right)


def sides(constraint: cp.Constraint) -> list[cp.Expression]:
    """The lesser and the greater side of an inequality. An equation is two inequalities."""
    kind, args = type(constraint).__name__, list(constraint.args)
    if kind not in ("Inequality", "Equality", "NonNeg", "Zero"):
        raise SpecError(f"{quote(constraint)}: write an event with <=, >=, == or FiniteSet.")
    left, right = args if len(args) == 2 else (cp.Constant(0), args[0])
    return [left, right, right, left] if kind in ("Equality", "Zero") else [left, right]


def _stretched(expr: cp.Expression) -> bool:
    return _OPS.get(kind_of(expr)) == "broadcast" and not expr.is_zero()


def own_shape(node: Node) -> tuple[int, ...]:
    """The shape that an argument had before CVXPY broadcast it."""
    stretched = _OPS.get(kind_of(node.source)) == "broadcast"
    return node.source.args[0].shape if stretched else node.shape
