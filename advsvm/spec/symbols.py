"""The symbols that a user's function is run on, whose entries can be had by name."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Self

import cvxpy as cp
import numpy as np

from advsvm.errors import warn
from advsvm.spec.frames import Axis, as_axis, as_table, columns_of, index_of
from advsvm.spec.labels import Labels, matched, places
from advsvm.spec.trees import subexpressions


def by_position(key: Any, columns: Axis, symbol: str) -> Any:
    """An index with positions in place of any names. Integers are always positions."""
    several = not isinstance(key, str | tuple) and np.ndim(key) == 1
    names = list(key) if several else [key]
    if not any(_is_name(name, columns) for name in names):
        return key
    found = places(names, columns, f"{symbol}[...]", "x" if symbol == "xbar" else symbol)
    return found if several else found[0]


def _is_name(key: object, columns: Axis) -> bool:
    if isinstance(key, tuple):  # a label of several levels, or else an index of several axes
        return any(_is_name(part, None) for part in key)
    if isinstance(key, int | np.integer | np.bool_ | slice) or not isinstance(key, Hashable):
        return False
    return isinstance(key, str) or key in (columns or ())


class _Named:
    """Lets a leaf of CVXPY's, or an array, take names. ``word`` is what the user calls it.

    ``picks`` records the positions that were asked for by name.
    """

    columns: Axis = None
    word: str = ""
    picks: tuple[Any, ...] = ()

    def named(self, word: str, columns: Axis) -> Self:
        self.word, self.columns = word, columns
        return self

    def _positions(self, key: Any) -> Any:
        positions = by_position(key, self.columns, self.word)
        if positions is not key:
            self.picks += (positions,)
        return positions

    def __getitem__(self, key: Any) -> Any:
        return cp.Expression.__getitem__(self, self._positions(key))


class NamedVariable(_Named, cp.Variable):
    """``xbar``."""


class NamedParameter(_Named, cp.Parameter):
    """``x`` or ``row_data``."""


class NamedConstant(_Named, cp.Constant):
    """The ``row_data`` of one row."""


class NamedPoint(_Named, np.ndarray):
    """A point of numbers, so that a function that was written for the symbols takes it too."""

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[self._positions(key)]


def named_point(values: np.ndarray, columns: Axis, word: str = "xbar") -> np.ndarray:
    """A copy of a point, which takes names if there are any."""
    if columns is None:
        return values.copy()
    return values.copy().view(NamedPoint).named(word, columns)


def new_symbols(
    shape: tuple[int, ...], data_shape: tuple[int, ...] | None, labels: Labels
) -> dict[str, cp.Expression]:
    """Fresh ``xbar`` and ``x``, and ``row_data`` if it has a shape."""
    symbols: dict[str, cp.Expression] = {
        "xbar": NamedVariable(shape, name="xbar").named("xbar", labels.columns),
        "x": NamedParameter(shape, name="x").named("x", labels.columns),
    }
    if data_shape is not None:
        data = NamedParameter(data_shape, name="row_data")
        symbols["row_data"] = data.named("row_data", labels.data)
    return symbols


def columns_of_symbol(symbol: cp.Expression) -> Axis:
    return getattr(symbol, "columns", None)


def picks_of(symbol: object) -> tuple:
    return getattr(symbol, "picks", ())


def warn_of_two_orders(picks: tuple, columns: Axis, given: dict[str, object]) -> None:
    """A spec took these ``picks`` of ``xbar``, and was ``given`` data in the order of ``x``."""
    whole = [pick for pick in picks if np.size(pick) == len(columns or ()) > 1]
    if all(pick == sorted(pick) for pick in whole):
        return
    for name, value in given.items():
        if getattr(value, "columns", None) == columns and not picks_of(value):
            warn(
                f"This function takes xbar by a list of names in another order than x has, but "
                f"{name} arrives in the order of x. Index {name} by the same list."
            )


def warn_of_enclosed_tables(function: Callable, results: list, xbar: cp.Expression) -> None:
    """CVXPY drops the labels of a table that a function takes from its surroundings.

    The function may have meant that table's order, so it is not changed. The warning is for a
    table in another order than ``x`` whose numbers turn up in the ``results`` as they stand.
    """
    if (columns := columns_of_symbol(xbar)) is None:
        return
    for name, table in _misordered_tables(function, columns):
        entries, in_order = np.asarray(table), np.asarray(matched(table, name, columns))
        parts = [part for part in results if isinstance(part, cp.Expression | cp.Constraint)]
        leaves = [part for part in subexpressions(parts) if isinstance(part, cp.Constant)]
        lines = zip([entries, *np.atleast_2d(entries.T)], [in_order, *np.atleast_2d(in_order.T)])
        misread = [line for line, right in lines if not np.array_equal(line, right)]
        if any(np.array_equal(leaf.value, line) for line in misread for leaf in leaves):
            warn(
                f"{name} has the labels of x in another order, but CVXPY reads a table by "
                "position. Put it in the order of x, or pass it as a keyword of Adversary, which "
                f"is matched by label. If its order is meant, use {name}.to_numpy()."
            )


def _misordered_tables(function: Callable, columns: list[Hashable]) -> Iterator[tuple[str, Any]]:
    for name, value in _surroundings(function).items():
        if hasattr(value, "to_numpy") and as_table(value, name) is not None:
            axes = (columns_of(value, name), as_axis(index_of(value, name)))
            if any(axis and axis != columns and set(axis) == set(columns) for axis in axes):
                yield name, value


def _surroundings(function: Callable) -> dict[str, object]:
    """What a function can see beside its arguments, with the entries of any dict among that."""
    if isinstance(function, partial):
        return _surroundings(function.func) | function.keywords
    if not inspect.isfunction(function):
        return {}
    closure = inspect.getclosurevars(function)
    defaults = {k: p.default for k, p in inspect.signature(function).parameters.items()}
    seen = {**closure.globals, **closure.nonlocals, **defaults}
    dicts = {name: value for name, value in seen.items() if isinstance(value, dict)}
    return seen | {f"{name}[{k!r}]": v for name, held in dicts.items() for k, v in held.items()}
