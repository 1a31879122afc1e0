"""CVXPY's own values of expressions."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.atom import Atom

from advsvm.errors import SpecError
from advsvm.spec.atoms import Risk
from advsvm.spec.trees.parts import kind_of
from advsvm.spec.walks import bottom_up, parents_first

_SPARSE = (sp.sparray, sp.spmatrix)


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
    return cvxpy_function(expr)(values)


def cvxpy_function(expr: cp.Expression) -> Callable[[dict[int, np.ndarray]], np.ndarray]:
    """`cvxpy_value` as a function of the values, which walks the expression only once."""
    parts = reversed(parents_first([expr], _inputs))
    steps = [(id(part), part, [id(arg) for arg in _inputs(part)]) for part in parts]

    def function(values: dict[int, np.ndarray]) -> np.ndarray:
        known = dict(values)
        for key, part, inputs in steps:
            if key not in known:
                known[key] = _step(part, [known[arg] for arg in inputs], values)
        return known[id(expr)]

    return function


def _step(part: cp.Expression, args: list[np.ndarray], values: dict[int, np.ndarray]) -> np.ndarray:
    if not args:
        return np.zeros(part.shape) if 0 in part.shape else _dense(part.value, part)
    if kind_of(part) == "Pnorm" and part.original_p > 1:
        return _dense(_written_norm(part, args[0]), part)
    if (threshold := huber_threshold(part)) is not None and threshold.value is None:
        part = cp.huber(part.args[0], cvxpy_value(threshold, values))
    return atom_value(part, args)


def _inputs(expr: cp.Expression) -> list[cp.Expression]:
    return expr.args if has_formula(expr) and 0 not in expr.shape else []


def huber_threshold(expr: cp.Expression) -> cp.Expression | None:
    """The ``M`` of ``huber(u, M)``, whose class was renamed in CVXPY 1.10. Else None."""
    return expr.M if type(expr).__name__ in ("huber", "HuberAtom") else None


def _written_norm(expr: cp.Expression, v: np.ndarray) -> np.ndarray:
    """CVXPY rounds ``p`` to a fraction, and lets a high power overflow. We mean the ``p`` given."""
    v, unit = np.ravel(v) if expr.axis is None else v, np.abs(v).max() or 1.0
    return unit * np.linalg.norm(v / unit, float(expr.original_p), axis=expr.axis)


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
    if isinstance(value, _SPARSE):
        value = value.toarray()
    return np.asarray(value).reshape(expr.shape)
