"""What CVXPY knows of a node's function: its sign, curvature and name, and how to build it."""

import re
from collections.abc import Sequence

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.wraps import nonneg_wrap

from advsvm.spec.nodes import Node
from advsvm.spec.trees.parts import EXACT_FRACTION, kind_of

_DEGREE_ONE = {
    "Pnorm", "GeoMean", "kl_div", "rel_entr", "quad_over_lin", "lambda_max", "lambda_sum_largest",
    "sigma_max", "normNuc", "sum_largest", "MatrixFrac",
}  # fmt: skip


def nonnegative(node: Node) -> bool:
    """Whether a node is never negative, by CVXPY's rules of signs."""
    return node.even or (_has_sign(node) and node.source.is_nonneg())


def _has_sign(node: Node) -> bool:
    return node.source is not None and not node.doubtful_sign


def degree(node: Node) -> float | None:
    """The ``k`` for which scaling all arguments by ``c > 0`` scales a function by ``c**k``."""
    if node.op in ("power", "sum_squares"):
        return node.data or 2.0
    return 1.0 if node.op in ("abs", "max", "norm") or kind_of(node.source) in _DEGREE_ONE else None


def curvature(node: Node) -> int:
    """1 for a convex function, -1 for a concave one, and 0 for one that is neither."""
    if node.even or node.op == "max":
        return 1
    if node.op in ("multiply", "matmul", "divide", "odd_power", "indicator"):
        return 0
    atom = _with_true_signs(node)
    return 1 if atom.is_atom_convex() else -1 if atom.is_atom_concave() else 0


def monotonicity(node: Node, index: int) -> int:
    """1 if a function grows with that argument, -1 if it falls, and 0 if that is not known."""
    if node.op == "max":
        return 1
    if not curvature(node):
        return 0
    if node.even:
        argument = node.args[index]
        nonpositive = _has_sign(argument) and argument.source.is_nonpos()
        return 1 if nonnegative(argument) else -1 if nonpositive else 0
    atom = _with_true_signs(node)
    return 1 if atom.is_incr(index) else -1 if atom.is_decr(index) else 0


def _with_true_signs(node: Node) -> cp.Expression:
    """The node's atom, with an argument of no sign in place of each that may have a wrong one."""
    if not any(arg.doubtful_sign for arg in node.args):
        return node.source
    pairs = zip(node.args, node.source.args)
    args = [cp.Variable(old.shape) if arg.doubtful_sign else old for arg, old in pairs]
    return _copied(node.source, args)


def rebuild(node: Node, args: Sequence[cp.Expression]) -> cp.Expression:
    """The node's function of other CVXPY arguments, which stand for its own."""
    if node.op == "abs":
        return cp.abs(args[0])
    if node.op == "sum_squares":
        return cp.sum_squares(args[0])
    if node.op == "power" and node.data == 2:
        return cp.square(args[0])
    if node.op == "norm" and node.data == np.inf:
        return cp.norm_inf(args[0])
    if node.op == "huber":
        return cp.huber(args[0], node.data)
    if getattr(node.source, "approx_error", 0) > EXACT_FRACTION and node.op in ("power", "norm"):
        # CVXPY would round the exponent to a fraction. Power cones keep it as written.
        return (cp.power if node.op == "power" else cp.pnorm)(args[0], node.data, approx=False)
    atom = _copied(node.source, list(args))
    if atom.is_atom_convex() or atom.is_atom_concave():
        return atom
    # Such as xexp, which is convex only for an argument that is known not to be negative.
    signed = [nonneg_wrap(new) if nonnegative(old) else new for new, old in zip(args, node.args)]
    return _copied(node.source, signed)


def _copied(atom: cp.Expression, args: list[cp.Expression]) -> cp.Expression:
    """Some atoms accept a matrix only if it is known to be symmetric, as their own was."""
    try:
        return atom.copy(args)
    except ValueError:
        symmetric = [old.ndim == 2 and old.is_hermitian() for old in atom.args]
        return atom.copy(
            [cp.symmetric_wrap(a) if known else a for a, known in zip(args, symmetric)]
        )


def function_name(node: Node) -> tuple[str, list[float]]:
    """CVXPY's name for a function that only it knows, and any count or exponent that it takes."""
    kind, expr = kind_of(node.source), node.source
    if kind in ("sum_largest", "lambda_sum_largest"):
        return kind, [float(expr.k)]
    word = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    return word, [float(expr.original_p)] if kind == "Pnorm" else []
