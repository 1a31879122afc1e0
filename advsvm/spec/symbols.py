"""The symbols that a user's function is run on, whose entries can be had by name."""

import inspect
from collections.abc import Callable, Hashable, Iterator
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
    found = places(names, columns, f"{symbol}[...]", "row_data" if symbol == "row_data" else "x")
    return found if several else found[0]


def _is_name(key: object, columns: Axis) -> bool:
    if isinstance(key, tuple):  # a label of several levels, or else an index of several axes
        return any(_is_name(part, None) for part in key)
    if isinstance(key, int | np.integer | np.bool_ | slice) or not isinstance(key, Hashable):
        return False
    return isinstance(key, str) or key in (columns or ())


class _Named:
    """Lets a leaf of CVXPY's take names. ``word`` is what the user calls the leaf."""

    columns: Axis = None
    word: str = ""

    def named(self, word: str, columns: Axis) -> Self:
        self.word, self.columns = word, columns
        return self

    def __getitem__(self, key: Any) -> cp.Expression:
        return cp.Expression.__getitem__(self, by_position(key, self.columns, self.word))


class NamedVariable(_Named, cp.Variable):
    """``xbar``."""


class NamedParameter(_Named, cp.Parameter):
    """``x`` or ``row_data``."""


class NamedConstant(_Named, cp.Constant):
    """The ``row_data`` of one row."""


class NamedPoint(np.ndarray):
    """A point of numbers, so that a function that was written for the symbols takes it too."""

    columns: Axis = None

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[by_position(key, self.columns, "xbar")]


def named_point(values: np.ndarray, columns: Axis) -> np.ndarray:
    """A copy of a point, which takes names if there are any."""
    if columns is None:
        return values.copy()
    point = values.copy().view(NamedPoint)
    point.columns = columns
    return point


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


def warn_of_enclosed_tables(function: Callable, results: list, xbar: cp.Expression) -> None:
    """CVXPY drops the labels of a table that a function takes from its surroundings.

    The function may have meant that table's order, so it is not changed. The warning is for a
    table in another order than ``x`` whose numbers turn up in the ``results`` as they stand.
    """
    if (columns := columns_of_symbol(xbar)) is None:
        return
    for name, table in _misordered_tables(function, columns):
        entries = np.asarray(table)
        parts = [part for part in results if isinstance(part, cp.Expression | cp.Constraint)]
        leaves = [part for part in subexpressions(parts) if isinstance(part, cp.Constant)]
        used = any(np.array_equal(leaf.value, entries) for leaf in leaves)
        if used and not np.array_equal(entries, matched(table, name, columns)):
            warn(
                f"{name} has the labels of x in another order, but CVXPY reads a table by "
                "position. Put it in the order of x, or pass it as a keyword of Adversary, which "
                f"is matched by label. If its order is meant, use {name}.to_numpy()."
            )


def _misordered_tables(function: Callable, columns: list[Hashable]) -> Iterator[tuple[str, Any]]:
    if not inspect.isfunction(function):
        return
    surroundings = inspect.getclosurevars(function)
    defaults = {k: p.default for k, p in inspect.signature(function).parameters.items()}
    for name, value in {**surroundings.globals, **surroundings.nonlocals, **defaults}.items():
        if hasattr(value, "to_numpy") and as_table(value, name) is not None:
            axes = (columns_of(value, name), as_axis(index_of(value, name)))
            if any(axis and axis != columns and set(axis) == set(columns) for axis in axes):
                yield name, value
