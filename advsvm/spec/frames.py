"""The one door for users' tables. narwhals knows their libraries, and we know none of them."""

from collections.abc import Hashable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from advsvm.errors import SpecError, needs_extra

if TYPE_CHECKING:
    import narwhals as nw
    from pandas import DataFrame as PandasFrame

Axis: TypeAlias = list[Hashable] | None
"""The labels along one axis of a table, or None if it has none."""

_NEVER_TABLES = (np.ndarray, Number, str, list, tuple, type(None))
_AS_NUMBERS = "Turn it into numbers in a unit of your choice, such as days since a date."


def as_table(value: Any, name: str) -> "nw.DataFrame | nw.Series | None":
    """``value`` as narwhals sees it, or None if it is no table. A lazy table is refused."""
    if isinstance(value, _NEVER_TABLES):
        return None
    if hasattr(value, "to_dask_array") and value.ndim == 2:
        raise SpecError(
            f"{name} is a Dask DataFrame, which advsvm will not gather for you. Pass "
            f"{name}.compute(), or in fit and audit {name}.to_dask_array(lengths=True), which "
            "stays on the workers."
        )
    import narwhals as nw  # here, so that only those who have tables pay for the import

    try:
        table = nw.from_native(value, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError:  # names that repeat tell no columns apart
        return None
    if isinstance(table, nw.LazyFrame):
        raise SpecError(f"{name} is a lazy table, which has no values yet. Collect it first.")
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def as_frame(value: object, name: str) -> "nw.DataFrame | None":
    """As `as_table`, for a table with columns only."""
    table: Any = as_table(value, name)
    return table if hasattr(table, "columns") else None


def index_of(value: object, name: str) -> Sequence[Hashable] | None:
    """The table's own index of its rows, if its library has such a thing."""
    if (table := as_table(value, name)) is None:
        return None
    import narwhals as nw

    return nw.maybe_get_index(table)


def columns_of(value: object, name: str) -> Axis:
    """The labels of a table's columns, or of the entries of a series."""
    frame = as_frame(value, name)
    return as_axis(index_of(value, name) if frame is None else frame.columns)


def as_axis(labels: Sequence[Hashable] | None) -> Axis:
    """The default index ``0 … n-1`` counts as no labels."""
    found = [] if labels is None else list(labels)
    return None if found == list(range(len(found))) else found


def raw_axis(labels: Sequence[Hashable] | None) -> Axis:
    """The same with the default index kept, to tell when another is a shuffle of it."""
    return None if labels is None else list(labels)


def reordered(table: "nw.DataFrame | nw.Series", orders: Sequence[list[int] | None]) -> Any:
    """The table in its own library, with the positions along each axis in these orders."""
    selected: Any = table
    for axis, order in enumerate(orders):
        if order is not None:
            selected = selected[order] if axis == 0 else selected[:, order]
    return selected.to_native()


def pandas_frame(
    values: np.ndarray, columns: Axis, index: Sequence[Hashable] | None, rows: np.ndarray
) -> "PandasFrame":
    """A table of our own, whose lines are labelled by these ``rows`` of a user's ``index``."""
    with needs_extra("tables"):
        import pandas as pd

    labels = rows if index is None else pd.Series(index=index, dtype=float).index[rows]
    return pd.DataFrame(values, labels, columns)


def refuse_disguised_numbers(value: object, name: str) -> None:
    """Dates, a stored index and masked entries would convert to floats without any error."""
    rows = value if isinstance(value, list) and value and np.ma.isMA(value[0]) else [value]
    if any(map(np.ma.is_masked, rows)):
        raise SpecError(f"{name} has masked entries. Drop their rows, or use {name}.filled(value).")
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        raise SpecError(f"{name} holds dates or durations. {_AS_NUMBERS}")
    if (table := as_table(value, name)) is None:
        return
    kinds = table.schema if hasattr(table, "schema") else {table.name: table.dtype}
    for column, kind in kinds.items():
        if str(column).startswith("__index_level_"):
            raise SpecError(
                f"The column {column!r} of {name} is an index that pandas stored there. Drop it, "
                "or convert with preserve_index=False."
            )
        if kind.is_temporal():
            raise SpecError(
                f"The column {column!r} of {name} has the type {type(kind).__name__}. {_AS_NUMBERS}"
            )


def refuse_bad_column(value: object, name: str, *, infinite: bool = False) -> None:
    """After a conversion has failed: name the column that is to blame, if ``value`` has any."""
    if (table := as_frame(value, name)) is None:
        return
    index = index_of(value, name)
    for column in table.iter_columns():
        where = f"The column {column.name!r} of {name}"
        bad = column.is_null().to_numpy()
        try:
            if not bad.any():
                numbers = column.to_numpy().astype(float).reshape(len(column))
                bad = np.isnan(numbers) if infinite else ~np.isfinite(numbers)
        except (TypeError, ValueError):
            raise SpecError(
                f"{where} does not hold numbers, but entries such as {column[0]!r:.40}. Encode it, "
                "say with OneHotEncoder, or drop it."
            ) from None
        if bad.any():
            row = int(bad.argmax())
            raise SpecError(
                f"{where} contains NaN, a missing value or infinity, first on row "
                f"{row if index is None else list(index)[row]!r}. Fill it in, or drop such rows."
            )
