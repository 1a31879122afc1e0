"""CVXPY's own values of expressions."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.atom import Atom
from scipy.special import huber

from advsvm.errors import SpecError
from advsvm.spec.atoms import Risk
from advsvm.spec.trees.parts import kind_of
from advsvm.spec.walks import bottom_up, parents_first


def has_formula(expr: cp.Expression) -> bool:
    """Whether CVXPY computes the value from those of the arguments. Else it may need a solver."""
    return isinstance(expr, Atom) and hasattr(expr, "numeric")


def atom_value(expr: cp.Expression, args: list[np.ndarray]) -> np.ndarray:
    """An atom's function at these arguments. Where its formula fails, as the inverse of a singular
    matrix does, that is NaN."""
    try:
        return _dense(expr.numeric(args), expr)
    except SpecError:
        raise
    except (ValueError, ArithmeticError, AssertionError):
        return np.full(expr.shape, np.nan)


def cvxpy_value(expr: cp.Expression, values: dict[int, np.ndarray]) -> np.ndarray:
    """CVXPY's own value of an expression, with ``values`` for the leaves of those ids.

    This is what ``expr.value`` computes, but it stores nothing in the leaves.
    """
    if not expr.args and id(expr) not in values:
        return _dense(expr.value, expr)
    return cvxpy_function(expr)(values)


def cvxpy_function(expr: cp.Expression) -> Callable[[dict[int, np.ndarray]], np.ndarray]:
    """`cvxpy_value` as a function of the values, which walks the expression only once."""
    steps = []
    for part in reversed(parents_first([expr], _inputs)):
        inputs = [id(arg) for arg in _inputs(part)]
        steps.append((part, inputs, _formula(part) if inputs else _stored_value))

    def function(values: dict[int, np.ndarray]) -> np.ndarray:
        known = dict(values)
        for part, inputs, formula in steps:
            if id(part) not in known:
                known[id(part)] = formula(part, [known[arg] for arg in inputs])
        return known[id(expr)]

    return function


def _formula(expr: cp.Expression) -> Callable[[cp.Expression, list[np.ndarray]], np.ndarray]:
    """How an expression's value follows from those of its `_inputs`."""
    if kind_of(expr) == "Pnorm" and expr.original_p > 1:
        return _written_norm
    return atom_value if huber_threshold(expr) is None else _huber


def _stored_value(expr: cp.Expression, _: list[np.ndarray]) -> np.ndarray:
    return np.zeros(expr.shape) if 0 in expr.shape else _dense(expr.value, expr)


def _huber(expr: cp.Expression, args: list[np.ndarray]) -> np.ndarray:
    """The threshold is the last input, since it may depend on the row."""
    u, M = args
    return _dense(2 * huber(M, u), expr)


def _inputs(expr: cp.Expression) -> list[cp.Expression]:
    if not expr.args or 0 in expr.shape or not has_formula(expr):
        return []
    threshold = huber_threshold(expr)
    return expr.args if threshold is None else [*expr.args, threshold]


def huber_threshold(expr: cp.Expression) -> cp.Expression | None:
    """The ``M`` of ``huber(u, M)``, whose class was renamed in CVXPY 1.10. Else None."""
    return expr.M if type(expr).__name__ in ("huber", "HuberAtom") else None


def _written_norm(expr: cp.Expression, args: list[np.ndarray]) -> np.ndarray:
    """CVXPY rounds ``p`` to a fraction, and lets a high power overflow. We mean the ``p`` given."""
    v = np.ravel(args[0]) if expr.axis is None else args[0]
    unit = np.abs(v).max() or 1.0
    return _dense(unit * np.linalg.norm(v / unit, float(expr.original_p), axis=expr.axis), expr)


def current_value(expr: cp.Expression) -> np.ndarray | None:
    """The expression's ``value``, as a dense array of its shape.

    Solvers end a hair outside domains, where ``x**1.5`` is NaN. Such an atom is evaluated on the
    edge instead. `implied_constraints` tell how far outside the point is.
    """
    known: dict[cp.Expression, np.ndarray | None] = {}

    def below(part: cp.Expression) -> list[cp.Expression]:
        return part.args if has_formula(part) and not isinstance(part, Risk) else []

    def value(part: cp.Expression) -> np.ndarray | None:
        if not below(part):
            result = part.value
            return None if result is None else _dense(result, part).astype(float)
        args = [arg for arg in map(known.get, part.args) if arg is not None]
        if len(args) < len(part.args):
            return None
        result = atom_value(part, args)
        if not (np.isfinite(result).all() or part.is_atom_affine()):
            result = atom_value(part, [np.maximum(arg, 0) for arg in args])
        return result.astype(float)

    with np.errstate(all="ignore"):
        return bottom_up(expr, below, value, known)


def _dense(value: np.ndarray | sp.sparray | float, expr: cp.Expression) -> np.ndarray:
    dense = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
    return dense.reshape(expr.shape)
