"""Match what a user gives to the labels of ``x``.

An axis that carries the same labels as ``x`` is put in the order of ``x``. Any other is read by
position, with a warning if it shares only some of them.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from advsvm.errors import SpecError, warn
from advsvm.spec.arrays import as_floats
from advsvm.spec.covariances import COARSEST_ROUNDING
from advsvm.spec.frames import Axis, as_axis, as_frame, as_table, columns_of, index_of, reordered

_MOST_LISTED = 8  # labels in one message


@dataclass(frozen=True, eq=False)
class Labels:
    """What the user calls the coordinates, the rows, and the entries of a row's ``row_data``.

    ``index`` is the table's own object, so that a table of results can be given the same kind.
    """

    columns: Axis = None
    index: Sequence[Hashable] | None = None
    data: Axis = None

    def rows(self, n: int) -> np.ndarray:
        """The name of each row, which is its number if there are no labels."""
        labels = as_axis(self.index)
        return np.arange(n) if labels is None else np.fromiter(labels, object, n)


NO_LABELS = Labels()


class UnknownLabels(SpecError):
    """Some names are not among the columns. They are in ``labels``."""

    labels: list[Hashable]


def read_labels(x: object, row_data: object, name: str = "x") -> tuple[Labels, Any]:
    """The labels of a point or of rows, and ``row_data`` in their order."""
    columns, table = columns_of(x, name), as_table(x, name)
    if table is None:
        index = None
    elif hasattr(table, "columns"):
        index = index_of(x, name)
        if isinstance(row_data, list | tuple):  # a table for each row
            row_data = matched(row_data, "row_data", columns)
        else:
            row_data = matched_axes(row_data, "row_data", as_axis(index), columns)
            own = index_of(row_data, "row_data")
            if as_axis(index) is None or as_axis(own) is None:  # a default index is not matched
                warn_if_shuffled(own, index, "row_data")
    else:  # a point that was taken from a table keeps the label of its row as its name
        index = None if table.name in (None, "") else [table.name]
        row_data = matched(row_data, "row_data", columns)
    return Labels(columns, index, columns_of(row_data, "row_data")), row_data


def in_one_order(points: Any, name: str) -> tuple[Any, Axis]:
    """A table, or a list of points in the order of the first that has labels; and those labels."""
    if not isinstance(points, list | tuple):
        return points, columns_of(points, name)
    columns = next(filter(None, (columns_of(point, name) for point in points)), None)
    return matched(points, name, columns), columns


def matched(value: Any, name: str, columns: Axis) -> Any:
    """``value``, with each table in it following ``columns`` along any axis that has those labels.

    Tables stay of their own type, and the user's own are not changed.
    """
    if columns is None:
        return value
    if type(value) in (list, tuple):
        return type(value)(matched(part, name, columns) for part in value)
    if type(value) is dict:
        return {key: matched(part, name, columns) for key, part in value.items()}
    return matched_axes(value, name, columns, columns)


def matched_keyword(value: Any, name: str, columns: Axis) -> Any:
    """As `matched`. A symmetric table with labels on one axis is taken to mean them on both."""
    if not _is_symmetric_with_one_axis(value, name):
        return matched(value, name, columns)
    result = matched_square(value, name, columns)
    if result is not value:
        warn(
            f"{name} is symmetric and has labels on one axis only, so both were put in the order "
            "of x, as for a covariance. If its rows are not coordinates, or to silence this, give "
            "its columns in the order of x."
        )
    return result


def matched_square(value: Any, name: str, columns: Axis) -> Any:
    """A matrix over the coordinates, whose axes are in one order unless their labels differ."""
    table = as_frame(value, name)
    if table is None or len(set(table.shape)) > 1:
        return value
    across, down = columns_of(value, name), as_axis(index_of(value, name))
    if across and down and across != down:
        wanted = columns if columns and set(columns) & set(across) else across
        return matched_axes(value, name, wanted, wanted)
    order = order_of(across or down, columns, name)
    return value if order is None else reordered(table, [order, order])


def _is_symmetric_with_one_axis(value: object, name: str) -> bool:
    table = as_frame(value, name)
    if table is None or len(set(table.shape)) > 1:
        return False
    if (columns_of(value, name) is None) == (as_axis(index_of(value, name)) is None):
        return False
    entries = table.to_numpy()
    if entries.dtype.kind not in "iuf":
        return False
    deviations = np.sqrt(np.abs(np.diag(entries)))
    allowed = COARSEST_ROUNDING * (np.abs(entries) + np.outer(deviations, deviations))
    return bool(((entries == entries.T) | (np.abs(entries - entries.T) <= allowed)).all())


def matched_axes(value: Any, name: str, down: Axis, across: Axis) -> Any:
    """A table with its index in the order ``down``, and its columns in the order ``across``."""
    table = as_table(value, name)
    if table is None:
        return value
    orders = [order_of(as_axis(index_of(value, name)), down, name)]
    if hasattr(table, "columns"):
        orders.append(order_of(columns_of(value, name), across, name))
    return reordered(table, orders) if any(orders) else value


def order_of(labels: Axis, wanted: Axis, name: str) -> list[int] | None:
    """Where each wanted label is among the ``labels``, or None if positions are to be kept."""
    if labels is None or wanted is None or labels == wanted:
        return None
    own, others = set(labels), set(wanted)
    if own == others and len(labels) == len(wanted) == len(own):
        place = {label: k for k, label in enumerate(labels)}
        return [place[label] for label in wanted]
    if own == others:
        repeated = [label for label, count in Counter(labels + wanted).items() if count > 2]
        warn(
            f"{name} has the labels of x in another order, but is read by position, since some "
            f"repeat: {listed(repeated)}. Make the labels unique, or put them in one order."
        )
    elif own & others:
        extra, missing = [k for k in labels if k not in others], [k for k in wanted if k not in own]
        faults = [f"lacks {listed(missing)}"] * bool(missing)
        faults += [f"has {listed(extra)}, which x lacks"] * bool(extra)
        warn(
            f"{name} shares only some labels with x, so it is read by position: it "
            f"{' and '.join(faults)}. Give it the same labels, or pass a plain array."
        )
    return None


def warn_if_shuffled(
    index: Sequence[Hashable] | None, rows: Sequence[Hashable] | None, name: str
) -> None:
    """Labels, weights and groups go by position, as in scikit-learn, whatever their ``index``."""
    if index is None or rows is None or len(index) != len(rows):
        return
    if list(index) != list(rows) and set(index) == set(rows):
        warn(
            f"The index of {name} is that of the rows in another order. {name} is read by "
            f"position. To match by label pass {name}.loc[X.index], and to "
            f"silence this pass {name}.to_numpy()."
        )


def places(names: Iterable[Hashable], columns: Axis, asked: str, owner: str = "x") -> list[int]:
    """The position of each name among the ``columns`` of the ``owner``."""
    names, known = list(names), columns or []
    place = {label: k for k, label in enumerate(known)}
    if unknown := [name for name in names if name not in place]:
        error = UnknownLabels(f"{asked} names {listed(unknown)}, {_why_not(unknown, known, owner)}")
        error.labels = unknown
        raise error
    if repeated := [name for name in names if len(place) < len(known) and known.count(name) > 1]:
        raise SpecError(f"{asked} names {listed(repeated)}, which {owner} has twice. Rename one.")
    return [place[name] for name in names]


def _why_not(unknown: list[Hashable], columns: list[Hashable], owner: str) -> str:
    if not columns:
        return (
            f"but {owner} has no labels. Pass it as a DataFrame or Series with distinct names. In "
            'a Pipeline, set_output(transform="pandas") keeps them.'
        )
    close = get_close_matches(str(unknown[0]), map(str, columns), n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"but the labels of {owner} are {listed(columns)}.{guess}"


def by_name(
    numbers: Mapping, name: str, columns: Axis, d: int, fill: float | None = None
) -> np.ndarray:
    """One number for each of ``d`` coordinates. Those that are not listed get ``fill``, if any."""
    if columns is None and all(isinstance(key, int | np.integer) for key in numbers):
        columns = list(range(d))
    result = np.full(d, np.nan if fill is None else fill)
    result[places(numbers, columns, name)] = as_floats([*numbers.values()], name, infinite=True)
    if missing := [label for label, value in zip(columns or [], result) if np.isnan(value)]:
        raise SpecError(f"{name} lacks {listed(missing)}. List every column; np.inf is no bound.")
    return result


def listed(labels: Sequence[Hashable]) -> str:
    """Labels for a message."""
    shown = [repr(k.item() if isinstance(k, np.number | np.str_) else k) for k in labels]
    more = f" and {len(shown) - _MOST_LISTED} more" * (len(shown) > _MOST_LISTED)
    return ", ".join(shown[:_MOST_LISTED]) + more
