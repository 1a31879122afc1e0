"""What users type to declare an adversary."""

import copy
import inspect
import pickle
from collections.abc import Callable
from html import escape
from typing import Any

import cloudpickle
import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.atoms import Expectation
from advsvm.spec.parameters import is_parametric, parameter_value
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
    try:
        result = function(*args, **params)
    except SpecError:
        raise
    except RecursionError:
        raise SpecError(
            f"{getattr(function, '__name__', 'The function')}() overflowed Python's stack. CVXPY "
            "checks a chain of affine operations by recursion, which ends after a few hundred "
            "steps. Write the chain as one product with a matrix, or by cp.cumsum."
        ) from None
    except Exception as error:
        raise SpecError(
            f"{getattr(function, '__name__', 'The function')}() failed on a symbolic xbar of shape "
            f"{args[0].shape}: {error}\nCheck the shapes, use CVXPY's functions and not NumPy's, "
            "give each comparison its own entry, and convert pandas objects with .to_numpy()."
        ) from error
    return (
        list(result)
        if isinstance(result, list | tuple) or inspect.isgenerator(result)
        else [result]
    )


def wants_row_data(function: Callable) -> bool:
    return "row_data" in inspect.signature(function).parameters


class Adversary:
    """What an adversary may do to a data point ``x``: constraints on its random point ``xbar``.

    Parameters
    ----------
    spec : callable
        ``spec(xbar, x, **params)`` returns a list of CVXPY constraints. One with ``E`` bounds a
        moment, and one without holds almost surely. If ``spec`` has a parameter ``row_data``, it
        receives its row's slice of the ``row_data=`` array.
    **params
        Passed on to ``spec``, and open to ``get_params`` and ``set_params``. One may be a
        ``cp.Parameter``, or an expression of them.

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

    def _update(self, params: dict[str, Any]) -> None:
        self._check({**self._params, **params})
        self._params = {**self._params, **params}

    def _constraints(
        self, xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | None
    ) -> list:
        params = {name: _plain(value) for name, value in self._params.items()}
        return call(self._spec, xbar, x, row_data=row_data, **params)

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
        params = dict(self._params)
        for name, part in self._params.items():
            if deep and isinstance(part, Adversary):
                params.update({f"{name}__{k}": v for k, v in part.get_params().items()})
        return params

    def set_params(self, **params: Any) -> "Adversary":
        """Change parameters and return ``self``. If one is refused, none is changed."""
        changed = {name: value for name, value in params.items() if name in self._params}
        for key in [key for key in params if key not in changed]:
            name, _, rest = key.partition("__")
            part = changed.get(name, self._params.get(name))
            if not isinstance(part, Adversary):
                raise SpecError(
                    f"{self!r} has no parameter {key!r}. It has: {', '.join(self.get_params())}."
                )
            changed[name] = copy.copy(part).set_params(**{rest: params[key]})
        self._update(changed)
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
            x, row_data = (cp.Parameter(shape, name=name) for name in ("x", "row_data"))
            for data in (row_data, cp.Parameter(name="row_data")):
                try:
                    constraints = self._constraints(cp.Variable(shape, name="xbar"), x, data)
                except SpecError:
                    continue
                return "\n  ".join([repr(self), *map(quote, constraints)])
        return repr(self)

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

    def _constraints(
        self, xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | None
    ) -> list:
        return [c for part in self._params.values() for c in part._constraints(xbar, x, row_data)]

    def __repr__(self) -> str:
        return f"{self.left!r} & {self.right!r}"


def with_current_values(adversary: Adversary) -> Adversary:
    """The adversary with numbers for its keywords that are ``cp.Parameter``s, as a copy if any is.

    What is no adversary is left for its reader to refuse.
    """
    if not isinstance(adversary, Adversary):
        return adversary
    changed: dict[str, object] = {}
    for name, value in adversary._params.items():
        if is_parametric(value):
            changed[name] = parameter_value(value)
        elif (part := with_current_values(value)) is not value:
            changed[name] = part
    return copy.copy(adversary).set_params(**changed) if changed else adversary


def _plain(value: Any) -> Any:
    """Lists and tables as arrays: CVXPY transposes a nested list, and pandas takes over ``<=``."""
    if sp.issparse(value):
        return value.toarray()
    if isinstance(value, list) or hasattr(value, "to_numpy"):
        try:
            array = np.asarray(value)
        except (TypeError, ValueError):
            return value
        return array if array.dtype.kind in "biuf" else value
    return value


def _brief(value: object) -> str:
    if isinstance(value, cp.Expression):
        return quote(value)
    array = _plain(value)
    if isinstance(array, np.ndarray):
        return f"<array {array.shape}>" if array.size > 9 else str(array.tolist())
    return repr(value.item() if isinstance(value, np.generic) else value)
