"""What a user can ask of a classifier's treatment of groups."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from advsvm.errors import SpecError
from advsvm.fitting.fair.rates import Rates
from advsvm.fitting.sample import Sample
from advsvm.spec.arguments import check_number


class Criterion(BaseEstimator):
    """A bound or a weight on the gap between groups."""

    _by_label = False

    def __init__(self, max_gap: float | None = None, *, strength: float | None = None) -> None:
        self.max_gap = max_gap
        self.strength = strength
        self._check()

    def _check(self) -> None:
        name = type(self).__name__
        if (self.max_gap is None) == (self.strength is None):
            raise SpecError(
                f"{name} takes exactly one of max_gap and strength: {name}(0.02) bounds the gap, "
                f"and {name}(strength=0.5) adds 0.5 times the gap to the objective."
            )
        if self.max_gap is None:
            check_number("strength", self.strength, at_least=0)
            return
        check_number("max_gap", self.max_gap, at_least=0)
        if self.max_gap > 1:
            raise SpecError(
                f"max_gap={self.max_gap} is a difference of two rates, so it must lie between "
                "0 and 1. Two percentage points are 0.02."
            )


class Parity(Criterion):
    """Ask that the prediction be independent of the group (demographic parity).

    The gap is the largest difference between two groups in ``P(predict = positive | group)``,
    measured on the training rows with their sample weights. Give exactly one parameter.

    Parameters
    ----------
    max_gap : float, optional
        The hard form: a bound on the gap, between 0 and 1.
    strength : float, optional
        The soft form: ``strength * gap`` is added to the objective.

    Examples
    --------
    >>> import numpy as np
    >>> import advsvm as adv
    >>> rng = np.random.default_rng(0)
    >>> group = rng.integers(2, size=400)
    >>> X = rng.normal(size=(400, 2)) + np.outer(group, [1.5, 0])
    >>> y = X.sum(axis=1) > 0.75
    >>> clf = adv.RobustSVC(fairness=adv.Parity(0.05)).fit(X, y, sensitive_features=group)
    >>> clf.fairness_gap_ <= 0.05
    True
    """


class Separation(Criterion):
    """Ask that the prediction be independent of the group given the label (equalised odds).

    The gap is the largest difference between two groups in the true positive rate or in the false
    positive rate, measured on the training rows with their sample weights. Give exactly one
    parameter.

    Parameters
    ----------
    max_gap : float, optional
        The hard form: a bound on the gap, between 0 and 1.
    strength : float, optional
        The soft form: ``strength * gap`` is added to the objective.

    Examples
    --------
    >>> import numpy as np
    >>> import advsvm as adv
    >>> rng = np.random.default_rng(0)
    >>> group, y = rng.integers(2, size=(2, 400))
    >>> X = rng.normal(size=(400, 2)) + np.outer(group, [1.5, 0]) + y[:, None]
    >>> clf = adv.RobustSVC(fairness=adv.Separation(0.05)).fit(X, y, sensitive_features=group)
    >>> clf.fairness_gap_ <= 0.05
    True
    """

    _by_label = True


def read_groups(
    fairness: Criterion | None, sensitive_features: ArrayLike | None
) -> tuple[list[Any], np.ndarray | None]:
    """Check the criterion, and return the groups' names and each row's place among them.

    Where there are several columns, each combination of values is a group.
    """
    if fairness is None:
        return [], None
    if not isinstance(fairness, Criterion):
        raise SpecError(f"fairness must be None, Parity(...) or Separation(...), not {fairness!r}.")
    fairness._check()  # set_params goes round the constructor
    if sensitive_features is None:
        raise SpecError(
            f"{fairness!r} needs each row's group: call fit(X, y, sensitive_features=group)."
        )
    table = np.asarray(sensitive_features, dtype=object)
    if table.ndim not in (1, 2) or not table.size:
        raise SpecError(
            "sensitive_features must have shape (n,) or (n, columns), with a group for each row, "
            f"not {table.shape}."
        )
    places: dict[Any, int] = {}
    rows = map(tuple, table.reshape(len(table), -1).tolist())
    groups = np.array([places.setdefault(row, len(places)) for row in rows])
    for name, place in places.items():
        if any(map(_is_missing, name)):
            raise SpecError(
                f"sensitive_features has a missing group in row {np.argmax(groups == place)}. "
                "Drop such rows, or give them a group of their own."
            )
    names = sorted(places, key=repr)  # so that the order of the rows does not matter
    groups = np.argsort([places[name] for name in names])[groups]
    return [name[0] if len(name) == 1 else name for name in names], groups


def _is_missing(value: object) -> bool:
    # NaN and NaT differ from themselves, and pandas' NA answers with neither True nor False.
    return value is None or not isinstance(same := value == value, bool | np.bool_) or not same


def group_rates(fairness: Criterion, names: list[Any], sample: Sample) -> Rates:
    """Sort the training rows into the cells whose rates the criterion compares."""
    if len(sample.classes) != 2:
        raise SpecError(
            f"{fairness!r} needs a binary label, but y has {len(sample.classes)} classes."
        )
    present, groups = np.unique(np.asarray(sample.groups), return_inverse=True)
    if len(present) < 2:
        raise SpecError(
            f"sensitive_features holds a single group, {names[present[0]]!r}, among the rows with "
            "positive weight. A gap needs two or more groups."
        )
    cell = sample.y * len(present) + groups
    totals = np.bincount(cell, sample.counts, 2 * len(present)).reshape(2, -1)
    # Parity is defined without positives too, but would hand a group its share of false ones.
    for label in (1, 0) if fairness._by_label else (1,):
        if not totals[label].all():
            raise SpecError(
                f"The group {names[present[totals[label].argmin()]]!r} has no row with the "
                f"{('negative', 'positive')[label]} label {sample.classes.tolist()[label]!r}, "
                f"which {type(fairness).__name__} needs in every group. Merge small groups, and "
                "cut a continuous feature into bins."
            )
    if fairness._by_label:
        return Rates(cell, sample.counts, totals)
    return Rates(groups, sample.counts, totals.sum(axis=0, keepdims=True))
