"""What users type to declare an adversary."""

import copy
import inspect
import pickle
import warnings
from collections.abc import Callable, Hashable
from html import escape
from numbers import Number
from typing import Any

import cloudpickle
import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.atoms import Expectation
from advsvm.spec.frames import Axis, as_table, columns_of, refuse_disguised_numbers
from advsvm.spec.labels import Labels, UnknownLabels, matched_keyword
from advsvm.spec.parameters import is_parametric, parameter_value
from advsvm.spec.symbols import (
    columns_of_symbol,
    named_point,
    new_symbols,
    picks_of,
    warn_of_enclosed_tables,
    warn_of_two_orders,
)
from advsvm.spec.trees import quote


def E(expr: cp.Expression, pooled: bool = False) -> cp.Expression:
    """The expectation of ``expr`` under the adversary's distribution, as a CVXPY expression.

    Parameters
    ----------
    expr : cvxpy.Expression
        A function of ``xbar``, of any shape.
    pooled : bool
        Average over the rows as well, so that they share one budget.

    Examples
    --------
    >>> import cvxpy as cp
    >>> print(E(cp.abs(cp.Variable(name="xbar"))) <= 1)
    E(abs(xbar)) <= 1.0
    """
    if not isinstance(expr, cp.Expression):
        raise SpecError(
            f"E() needs a CVXPY expression of xbar, but got {type(expr).__name__}. Use CVXPY's "
            "functions in a spec (cp.outer, cp.abs, @), not NumPy's."
        )
    return Expectation(expr, bool(pooled))


def outer(v: cp.Expression) -> cp.Expression:
    """The matrix ``v vᵀ``, for ``E(outer(v)) << S`` and ``E(outer(v)) == S``.

    Examples
    --------
    >>> import cvxpy as cp
    >>> outer(cp.Variable(3)).shape
    (3, 3)
    """
    flat = cp.vec(v, order="C")
    return cp.outer(flat, flat)


def call(
    function: Callable, *args: cp.Expression, row_data: cp.Expression | None, **params: object
) -> list:
    """Call a user's function that returns constraints, with ``row_data`` if it asks for that."""
    if wants_row_data(function):
        if row_data is None:
            raise SpecError("This function takes row_data, but none was given. Pass row_data=.")
        params["row_data"] = row_data
    earlier = len(picks_of(args[0]))  # the parts of `a & b` share their symbols
    try:
        result = function(*args, **params)
        many = isinstance(result, list | tuple) or inspect.isgenerator(result)
        results = list(result) if many else [result]
    except SpecError:
        raise
    except RecursionError:
        raise SpecError(
            f"{getattr(function, '__name__', 'The function')}() overflowed Python's stack. CVXPY "
            "checks a chain of affine operations by recursion, which ends after a few hundred "
            "steps. Write the chain as one product with a matrix, or by cp.cumsum."
        ) from None
    except Exception as error:
        hints = ""
        if columns_of_symbol(args[0]):
            hints += ' Only the arguments themselves take names: write xbar["a"] - x["a"].'
        if "row_data" in params and "negative" in str(error):
            hints += " CVXPY does not know the sign of row_data: write cp.abs(row_data)."
        raise SpecError(
            f"{getattr(function, '__name__', 'The function')}() failed on a symbolic xbar of shape "
            f"{args[0].shape}: {error}\nCheck the shapes, use CVXPY's functions and not NumPy's, "
            "give each comparison its own entry, and pass tables as keywords of Adversary, or "
            f"convert them with .to_numpy().{hints}"
        ) from error
    warn_of_enclosed_tables(function, results, args[0])
    warn_of_two_orders(picks_of(args[0])[earlier:], columns_of_symbol(args[0]), params)
    return results


def only_constraints(results: list, function: Callable) -> list:
    """What the ``function`` returned, if all of it is constraints."""
    for position, item in enumerate(results):
        if not isinstance(item, cp.Constraint):
            raise SpecError(
                f"{quote(item)}: the item at index {position} of what "
                f"{getattr(function, '__name__', 'the function')}() returns is a "
                f"{type(item).__name__}, not a constraint. Return one flat list of comparisons "
                "that involve xbar, such as [E(xbar) == x]. Pass pandas objects as keywords of "
                "Adversary, or convert them with .to_numpy()."
            )
    return results


def wants_row_data(function: Callable) -> bool:
    return "row_data" in inspect.signature(function).parameters


class Adversary:
    """What an adversary may do to a data point ``x``: constraints on its random point ``xbar``.

    Parameters
    ----------
    spec : callable
        ``spec(xbar, x, **params)`` returns a list of CVXPY constraints. One with ``E`` bounds a
        moment, and one without holds almost surely. If ``spec`` has a parameter ``row_data``, it
        receives its row's slice of the ``row_data=`` array. If ``x`` has labels, ``xbar["age"]``
        and ``xbar[["age", "income"]]`` are coordinates by name.
    **params
        Passed on to ``spec``, and open to ``get_params`` and ``set_params``. One may be a
        ``cp.Parameter``, or an expression of them. A table arrives as an array, in the order of
        ``x`` along any axis that has the labels of ``x``. That of a Series also takes names.

    Examples
    --------
    >>> import cvxpy as cp
    >>> def noise(xbar, x, sigma):
    ...     return [E(xbar) == x, E(cp.sum_squares(xbar - x)) == sigma]
    >>> print(Adversary(noise, sigma=0.5))
    Adversary(noise, sigma=0.5)
      E(xbar) == x
      E(sum_squares(xbar - x)) == 0.5
    """

    def __init__(self, spec: Callable, /, **params: Any) -> None:
        if not callable(spec):
            raise SpecError(
                f"Adversary needs a function of (xbar, x) that returns constraints, not {spec!r}."
            )
        self._spec = spec
        self._params: dict[str, Any] = {}
        self._update(params)

    def _check(self, params: dict[str, Any]) -> None:
        """Refuse parameters that cannot be right, before they are stored."""
        for name, value in params.items():
            if isinstance(value, cp.Expression) and not is_parametric(value):
                raise SpecError(
                    f"{name} must be numbers or a cp.Parameter, not another CVXPY expression. "
                    "Pass its .value."
                )
            if np.ma.is_masked(value) or as_table(value, name) is not None:
                refuse_disguised_numbers(value, name)

    def _update(self, params: dict[str, Any]) -> None:
        self._check({**self._params, **params})
        self._params = {**self._params, **params}

    def _matched(self, columns: Axis, d: int) -> dict[str, Any]:
        """The parameters for points with ``d`` coordinates, in the order of these ``columns``."""
        return {name: matched_keyword(value, name, columns) for name, value in self._params.items()}

    def _constraints(
        self, xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | None
    ) -> list:
        given = self._matched(columns_of_symbol(xbar), xbar.size)
        params = {name: _as_argument(value, name) for name, value in given.items()}
        return only_constraints(call(self._spec, xbar, x, row_data=row_data, **params), self._spec)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_params"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__.get("_params", ()):
            self._update({name: value})
        else:
            super().__setattr__(name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With ``deep``, those of the parts too, as in ``left__sigma``."""
        params, waiting = {}, [("", self)]
        while waiting:  # no recursion, since `a & b & c & …` nests as deep as it is long
            prefix, owner = waiting.pop()
            own = {prefix + name: value for name, value in owner._params.items()}
            parts = [(f"{key}__", v) for key, v in own.items() if deep and isinstance(v, Adversary)]
            params.update(own)
            waiting += reversed(parts)
        return params

    def set_params(self, **params: Any) -> "Adversary":
        """Change parameters and return ``self``. If one is refused, none is changed."""
        twin = copy.copy(self)
        twin._update({name: value for name, value in params.items() if name in self._params})
        for key in [key for key in params if key not in self._params]:
            owner, rest = twin, key
            while rest not in owner._params:
                name, _, rest = rest.partition("__")
                part = copy.copy(owner._params.get(name))
                if not isinstance(part, Adversary):
                    known = ", ".join(self.get_params())
                    raise SpecError(f"{self!r} has no parameter {key!r}. It has: {known}.")
                owner._params = {**owner._params, name: part}
                owner = part
            owner._update({rest: params[key]})
        self._params = twin._params
        return self

    def __sklearn_clone__(self) -> "Adversary":
        return copy.deepcopy(self)

    def __copy__(self) -> "Adversary":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict) -> "Adversary":
        """The copy follows the same ``cp.Parameter``s, since the user could not reach others."""
        twin = copy.copy(self)
        memo.update({id(value): value for value in self._params.values() if is_parametric(value)})
        twin._params = copy.deepcopy(self._params, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The stored format: ``params``, and for a user's own function a cloudpickle ``spec``.

        A ``cp.Parameter`` is stored as its value, since an unpickled one collides with new ones.
        """
        stored = with_current_values(self)._params
        if hasattr(type(self), "_spec"):
            return {"params": stored}
        functions = {name: v for name, v in stored.items() if inspect.isfunction(v)}
        params = {name: None if name in functions else v for name, v in stored.items()}
        return {"params": params, "spec": cloudpickle.dumps((self._spec, functions))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._params = state["params"]
        if "spec" in state:
            self._spec, functions = pickle.loads(state["spec"])
            self._params = {**self._params, **functions}

    def __and__(self, other: "Adversary") -> "Adversary":
        return Both(self, other) if isinstance(other, Adversary) else NotImplemented

    def __repr__(self) -> str:
        words = [f"{name}={_brief(value)}" for name, value in self._params.items()]
        if not hasattr(type(self), "_spec"):
            words.insert(0, getattr(self._spec, "__name__", "spec"))
        return f"{type(self).__name__}({', '.join(words)})"

    def __str__(self) -> str:
        """The constraints, on the first shape of point that the spec accepts."""
        sizes = {n for v in self.get_params().values() for n in getattr(_plain(v), "shape", ())}
        for shape in [(n,) for n in (*sorted(sizes), 2, 3, 10)] + [()]:
            for data_shape in (shape, ()):
                try:
                    constraints = self._on_any_labels(shape, data_shape)
                except SpecError:
                    continue
                return "\n  ".join([repr(self), *map(quote, constraints)])
        return repr(self)

    def _on_any_labels(self, shape: tuple[int, ...], data_shape: tuple[int, ...]) -> list:
        """The constraints, on symbols that have whatever names the spec asks for."""
        names: list[Hashable] = []
        while True:
            symbols = new_symbols(shape, data_shape, Labels(names or None, data=names or None))
            try:
                with warnings.catch_warnings(action="ignore"):
                    return self._constraints(*symbols.values())
            except UnknownLabels as error:
                names = names + error.labels
                if len(names) > symbols["xbar"].size:
                    raise

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


class Both(Adversary):
    """``left & right``. Pickles name this class, so it stays in this module."""

    _spec: Any = None

    def __init__(self, left: Adversary, right: Adversary) -> None:
        self._params = {"left": left, "right": right}

    def _check(self, params: dict[str, Any]) -> None:
        if not all(isinstance(part, Adversary) for part in params.values()):
            raise SpecError("The parts of `left & right` must be adversaries.")

    def _postfix(self) -> list[Adversary | None]:
        """The parts in postfix notation, with None for each ``&``.

        Whatever visits the parts goes through this, since thousands would overflow a recursion.
        """
        backwards: list[Adversary | None] = []
        waiting: list[Adversary] = [self]
        while waiting:
            part = waiting.pop()
            backwards.append(None if isinstance(part, Both) else part)
            waiting += [part.left, part.right] if isinstance(part, Both) else []
        return backwards[::-1]

    def _constraints(
        self, xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | None
    ) -> list:
        parts = filter(None, self._postfix())
        return [c for part in parts for c in part._constraints(xbar, x, row_data)]

    def __deepcopy__(self, memo: dict) -> Adversary:
        return _joined([copy.deepcopy(part, memo) for part in self._postfix()])

    def __reduce__(self) -> tuple:
        return _joined, (self._postfix(),)

    def __repr__(self) -> str:
        return " & ".join(map(repr, filter(None, self._postfix())))


def _joined(postfix: list[Adversary | None]) -> Adversary:
    """The inverse of `Both._postfix`. Pickles name this function, so it stays in this module."""
    stack: list[Adversary] = []
    for part in postfix:
        if part is None:
            right, left = stack.pop(), stack.pop()
            part = Both(left, right)
        stack.append(part)
    return stack.pop()


def with_current_values(adversary: Adversary) -> Adversary:
    """The adversary with numbers for its keywords that are ``cp.Parameter``s."""

    def numbers(part: Adversary) -> dict[str, object]:
        return {k: parameter_value(v) for k, v in part._params.items() if is_parametric(v)}

    return _with_params(adversary, numbers)


def in_order(adversary: Adversary, columns: Axis, d: int) -> Adversary:
    """The adversary with its keywords as its spec gets them, for points with these ``columns``."""
    with warnings.catch_warnings(action="ignore"):  # tracing gives them
        return _with_params(adversary, lambda part: part._matched(columns, d))


def _with_params(adversary: Adversary, new: Callable[[Adversary], dict[str, Any]]) -> Adversary:
    """The adversary with ``new`` values for the keywords of each part, as a copy if any differs.

    What is no adversary is left as it is, for its reader to refuse.
    """
    if isinstance(adversary, Both):
        old = adversary._postfix()
        parts = [part and _with_params(part, new) for part in old]
        return adversary if all(a is b for a, b in zip(old, parts)) else _joined(parts)
    if not isinstance(adversary, Adversary):
        return adversary
    values = {
        name: _with_params(v, new) for name, v in (adversary._params | new(adversary)).items()
    }
    changed = {name: v for name, v in values.items() if v is not adversary._params[name]}
    return copy.copy(adversary).set_params(**changed) if changed else adversary


def _as_argument(value: object, name: str) -> object:
    """A keyword as its spec gets it. A series becomes an array that still takes names."""
    plain = _plain(value)
    if isinstance(plain, np.ndarray) and plain.ndim == 1 and _is_table(value):
        return named_point(plain, columns_of(value, name), name)
    return plain


def _plain(value: Any) -> Any:
    """Lists and tables as arrays: CVXPY transposes a nested list, and pandas takes over ``<=``."""
    if sp.issparse(value):
        return value.toarray()
    if not (isinstance(value, list) or hasattr(value, "to_numpy") or _is_table(value)):
        return value
    try:
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(entry, Number) for entry in array.flat):
            return array.astype(float)  # fractions, decimals, or columns of mixed types
    except (TypeError, ValueError):
        return value
    return array if array.dtype.kind in "biuf" else value


def _is_table(value: object) -> bool:
    return as_table(value, "A keyword") is not None


def _brief(value: object) -> str:
    if isinstance(value, cp.Expression):
        return quote(value)
    array = _plain(value)
    if isinstance(array, np.ndarray):
        if array.ndim == 1 and array.size <= 9 and (names := columns_of(value, "A keyword")):
            return str(dict(zip(names, array.tolist())))
        return f"<array {array.shape}>" if array.size > 9 else str(array.tolist())
    return repr(value.item() if isinstance(value, np.generic) else value)
