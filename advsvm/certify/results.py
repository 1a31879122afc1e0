"""What ``worst_case`` and ``best_case`` return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from advsvm.certify.certificate import Certificate
from advsvm.display import Report
from advsvm.errors import SpecError
from advsvm.spec.arrays import as_floats, check_dense
from advsvm.spec.frames import Axis, as_axis, as_table, columns_of, index_of, pandas_frame
from advsvm.spec.labels import NO_LABELS, Labels, matched_axes
from advsvm.spec.symbols import named_point

if TYPE_CHECKING:
    from advsvm.spec.frames import PandasFrame

_MOST_SHOWN = 8  # atoms, and coordinates of each

Item = TypeVar("Item")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Distribution(Report):
    """Finitely many points with their masses, as `worst_case` returns and `verify` takes.

    Parameters
    ----------
    points : array of shape (m, d), or (m,) for a scalar ``xbar``
        The columns of a table keep their names, and `verify` matches them to those of ``x``.
    weights : array of shape (m,)
        To be a distribution they must not be negative, and must add up to one. `verify` says so
        if they are not.

    Examples
    --------
    >>> Distribution([-1, 3], [0.75, 0.25]).expect(lambda z: z**2)
    3.0
    """

    points: np.ndarray
    weights: np.ndarray
    _columns: Axis = None

    def __init__(self, points: ArrayLike, weights: ArrayLike) -> None:
        if as_table(weights, "weights") is not None:
            weights = matched_axes(weights, "weights", as_axis(index_of(points, "points")), None)
        places, masses = as_floats(points, "points"), as_floats(weights, "weights")
        if masses.ndim != 1 or places.ndim not in (1, 2) or len(places) != len(masses):
            raise SpecError(
                f"points has shape {places.shape} and weights {masses.shape}, but they must be "
                "(m, d) and (m,): one row and one mass for each point."
            )
        object.__setattr__(self, "points", places.reshape(len(masses), -1))
        object.__setattr__(self, "weights", masses)
        if places.ndim == 2:
            object.__setattr__(self, "_columns", columns_of(points, "points"))

    def _named(self, columns: Axis) -> "Distribution":
        object.__setattr__(self, "_columns", columns)
        return self

    def expect(self, f: Callable) -> float | np.ndarray:
        """The mean of ``f`` over the ``points``. ``f`` may use CVXPY's functions, and names."""
        if not callable(f):
            raise SpecError(
                "expect needs a function of a point. For a probability, pass one that is true on "
                "the event, such as lambda z: z[0] >= 1, or call verify."
            )
        values = [f(named_point(point, self._columns)) for point in self.points]
        arrays = [np.asarray(getattr(value, "value", value), float) for value in values]
        if all(array.size == 1 for array in arrays):
            return float(self.weights @ np.array([array.item() for array in arrays]))
        return np.tensordot(self.weights, np.array(arrays), 1)

    def sample(
        self, size: int, rng: np.random.Generator | np.random.RandomState | int | None = None
    ) -> np.ndarray:
        """Draw ``(size, d)`` points. ``rng`` is a NumPy generator or a seed."""
        rng = rng if isinstance(rng, np.random.RandomState) else np.random.default_rng(rng)
        return self.points[rng.choice(len(self.weights), size, p=self.weights)]

    def _report(self) -> tuple[str, dict[str, object]]:
        lines = [
            f"{weight:<10.4g} at {self._written(point)}"
            for weight, point in zip(self.weights[:_MOST_SHOWN], self.points)
        ]
        more = ["..."] * (len(self.weights) > _MOST_SHOWN)
        count = "1 point" if len(self.weights) == 1 else f"{len(self.weights)} points"
        return f"Distribution on {count}", {"mass": "\n".join(lines + more)}

    def _written(self, point: np.ndarray) -> str:
        if self._columns is None:
            return np.array2string(point, precision=4, threshold=_MOST_SHOWN, edgeitems=3)
        shown = np.arange(len(point))
        if len(point) > _MOST_SHOWN:  # those in which the atoms differ most
            shown = np.sort(np.argsort(-np.ptp(self.points, axis=0), kind="stable")[:_MOST_SHOWN])
        entries = [f"{self._columns[j]}={point[j]:.5g}" for j in shown]
        return ", ".join(entries + ["..."] * (len(point) > _MOST_SHOWN))


class ByRow(Sequence[Item]):
    """An item for each row, made when it is asked for. A pickle holds the means to make them."""

    def __init__(self, count: int, make: Callable[[int], Item]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        rows = range(self._count)[index]
        return [self._make(row) for row in rows] if isinstance(rows, range) else self._make(rows)

    def __repr__(self) -> str:
        return f"<{self._count} rows, each made on request>"


class Distributions(ByRow[Distribution | None]):
    """These pickle as a list, since the means to make them hold CVXPY objects."""

    def __reduce__(self) -> tuple:
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<{self._count} distributions>"


@dataclass(frozen=True, repr=False, eq=False)
class WorstCase(Report):
    """The largest expected loss that an adversary can cause, with the evidence for it.

    Attributes
    ----------
    value : float
        The upper bound, averaged over the rows. It is ``inf`` when there is none.
    values : array of shape (n,)
        The same for each row. Under a pooled budget, each row's share at the optimum.
    certificate : Certificate
    distributions : sequence of Distribution or None
        For each row, a distribution that meets the spec as written and earns the lower bound.
    attained : bool
        False when the supremum is only approached, by a little mass that moves far.
    multipliers : list
        For each constraint, how fast a row's value grows with its side that holds no ``E``, or
        with its slack if both do. None for a constraint that holds almost surely, and NaN for an
        entry that concerns only coordinates that cannot move.
    form : str
    """

    value: float
    values: np.ndarray
    certificate: Certificate
    distributions: Sequence[Distribution | None]
    attained: bool
    multipliers: list[Any]
    form: str
    _scale: float = 1.0
    # For a row and points (m, d): the loss, and the dual's function that lies above it.
    _curves: Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = field(default=None)
    _labels: Labels = NO_LABELS

    @property
    def distribution(self) -> Distribution | None:
        """The distribution, when ``x`` is one point."""
        if len(self.values) > 1:
            raise AttributeError(f"x has {len(self.values)} rows. Use .distributions[row].")
        return self.distributions[0]

    def to_frame(self) -> "PandasFrame":
        """The distributions as a pandas table, with one line for each atom.

        A line is indexed by the label of its row. The column ``mass`` adds up to 1 for each row,
        and the coordinates follow under their own names. A row with no distribution has no line.

        Examples
        --------
        >>> import cvxpy as cp
        >>> import pandas as pd
        >>> import advsvm as adv
        >>> x = pd.DataFrame({"age": [30.0]}, index=["first"])
        >>> adv.worst_case(lambda z: cp.pos(31 - z["age"]), adv.MeanSquare(3), x).to_frame()
               mass   age
        first  0.75  29.0
        first  0.25  33.0
        """
        columns = self._labels.columns
        if "mass" in (columns or ()):
            raise SpecError(
                "A feature is called 'mass', and so is the table's column of probabilities. Rename "
                'the feature, as in X.rename(columns={"mass": "body_mass"}).'
            )
        found = self._all_distributions()
        if not found:
            raise SpecError(
                "This result holds no distribution, since none was found or its rows are on Dask "
                f"workers. Call worst_case or audit on rows in memory. {self.certificate.reason}"
            )
        rows = np.repeat(list(found), [len(atoms.weights) for atoms in found.values()])
        points = np.concatenate([atoms.points for atoms in found.values()])
        frame = pandas_frame(points, columns, self._labels.index, rows)
        frame.insert(0, "mass", np.concatenate([atoms.weights for atoms in found.values()]))
        return frame

    def _all_distributions(self) -> dict[int, Distribution]:
        """By row. Those of sparse rows are dense, so the first one tells whether all will fit."""
        found: dict[int, Distribution] = {}
        for row, atoms in enumerate(self.distributions):
            if atoms is None:
                continue
            if not found:
                entries = atoms.points.size * len(self.values)
                check_dense(entries, "This table", "Take .distributions[row], one at a time.")
            found[row] = atoms
        return found

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_curves": None}  # it holds CVXPY objects, which must not travel

    def _report(self) -> tuple[str, dict[str, object]]:
        return self._summary("Worst case", {"lower bound": self.certificate.lower})

    def _summary(self, title: str, other_side: dict[str, float]) -> tuple[str, dict[str, object]]:
        certificate = self.certificate
        verdict = f"ok, gap {certificate.gap:.1e}" if certificate.ok else "NOT ok"
        fields: dict[str, object] = {"value": self.value, "certificate": verdict}
        if not certificate.ok:
            fields |= {**other_side, "reason": certificate.reason}
        fields |= {"attained": self.attained, "form": self.form}
        rows = len(self.values)
        return title + f", mean of {rows} rows" * (rows > 1), fields


class BestCase(WorstCase):
    """The smallest expected loss. Its attributes are those of a worst case, with the sides swapped:
    ``value`` is the lower bound, and the distributions earn the upper one."""

    def _report(self) -> tuple[str, dict[str, object]]:
        return self._summary("Best case", {"upper bound": self.certificate.upper})
