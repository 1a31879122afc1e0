"""Check what a user hands to ``fit``, and turn it into clean arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from advsvm.errors import SpecError
from advsvm.fitting.merging import distinct_rows
from advsvm.fitting.sample import Sample
from advsvm.spec.arguments import check_number
from advsvm.spec.arrays import Matrix, MatrixLike, as_floats
from advsvm.spec.frames import index_of, refuse_bad_column, refuse_disguised_numbers
from advsvm.spec.labels import read_labels, warn_if_shuffled


def read_sample(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    class_weight: Mapping | str | None = None,
    row_data: ArrayLike | None = None,
    groups: np.ndarray | None = None,
) -> Sample:
    """Validate, drop rows without weight, and merge equal rows.

    Sets ``n_features_in_`` and ``feature_names_in_`` on the estimator.
    """
    table_labels, row_data = read_labels(X, row_data, "X")
    check_by_position(X, y=y, sample_weight=sample_weight)
    X, y = _validate(estimator, X, y)
    labels, y = np.unique(y, return_inverse=True)
    counts = check_sample_weight(sample_weight, len(y))
    if row_data is not None:
        row_data = per_row("row_data", row_data, len(y), infinite=True)
    if groups is not None and len(groups) != len(y):
        raise SpecError(f"sensitive_features has {len(groups)} rows, but X has {len(y)}.")

    class_totals = np.bincount(y, counts)
    factors = class_factors(class_weight, labels, class_totals)
    present = class_totals * factors > 0
    check_classes(labels[present])
    y, factors = np.where(present, np.cumsum(present) - 1, -1)[y], factors[y]

    counts = counts * (factors > 0)
    first, merged = distinct_rows([t for t in (X, y, row_data, groups) if t is not None])
    totals = np.bincount(merged, counts)
    index = first[totals > 0]
    weights = totals[totals > 0] * factors[index]
    return Sample(
        X=X[index] if sparse.issparse(X) else X.take(index, axis=0),
        y=y[index],
        classes=labels[present],
        counts=totals[totals > 0],
        weights=weights / weights.sum(),
        # Weights that were normalised, say to sum to 1, do not make the rows any fewer.
        size=float(max(weights.sum(), np.count_nonzero(counts))),
        index=index,
        n_given=len(y),
        row_data=None if row_data is None else row_data[index],
        groups=None if groups is None else groups[index],
        labels=table_labels,
    )


def check_by_position(X: object, **columns: object) -> None:
    """Check the ``columns`` that go with the rows of ``X`` by position, as in scikit-learn."""
    for name, column in columns.items():
        if np.ma.is_masked(column):
            refuse_disguised_numbers(column, name)
        warn_if_shuffled(index_of(column, name), index_of(X, "X"), name)


@contextmanager
def reading_rows(X: object) -> Iterator[None]:
    """Around scikit-learn's conversion of ``X``: refuse what it would misread, and name columns."""
    refuse_disguised_numbers(X, "X")
    try:
        yield
    except (TypeError, ValueError):
        refuse_bad_column(X, "X")
        raise


def rows_to_score(estimator: BaseEstimator, X: MatrixLike) -> Matrix:
    """``X`` as a float matrix, if it has the columns that the estimator was fitted on."""
    with reading_rows(X):
        return validate_data(estimator, X, accept_sparse="csr", dtype=np.float64, reset=False)


def _validate(estimator: BaseEstimator, X: MatrixLike, y: ArrayLike) -> tuple[Matrix, np.ndarray]:
    # On small data scikit-learn's conversions take as long as the fit, so clean arrays skip them.
    clean = (
        type(X) is type(y) is np.ndarray
        and (X.dtype, X.ndim, y.shape) == (np.float64, 2, X.shape[:1])
        and y.dtype.kind in "biu"
        and X.size > 0
        and bool(np.isfinite(X).all())
    )
    with reading_rows(X):
        rows, labels = validate_data(
            estimator, X, y, skip_check_array=clean, accept_sparse="csr", dtype=np.float64
        )
    if labels.dtype == object and len({isinstance(label, str) for label in labels}) > 1:
        raise SpecError("y mixes strings with other values. Drop the rows whose label is missing.")
    if not clean:
        check_classification_targets(labels)
    if sparse.issparse(rows):
        rows = sparse.csr_array(rows, copy=not rows.has_canonical_format)
        rows.sum_duplicates()
    return rows, labels


def per_row(name: str, values: object, n: int, infinite: bool = False) -> np.ndarray:
    """Return ``values`` as a float array whose first axis runs over the ``n`` rows."""
    array = as_floats(values, name, infinite=infinite)
    if array.shape[:1] != (n,):
        raise SpecError(f"{name} has shape {array.shape}, but needs one entry per row of X: {n}.")
    return array


def check_sample_weight(sample_weight: ArrayLike | None, n: int) -> np.ndarray:
    """Return ``n`` non-negative weights, not all zero."""
    if sample_weight is None:
        return np.ones(n)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n, sample_weight)
    weights = per_row("sample_weight", sample_weight, n)
    if weights.ndim != 1:
        raise SpecError(f"sample_weight has shape {weights.shape}, but must have shape ({n},).")
    if weights.min() < 0:
        raise SpecError("sample_weight has negative entries. Use 0 to leave a row out.")
    if not weights.any():
        raise SpecError("Every sample_weight is zero, which leaves no row to train on.")
    return weights


def class_factors(
    class_weight: Mapping | str | None, labels: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """The weight of each class, given the total sample weight that each has."""
    if class_weight is None:
        return np.ones(len(labels))
    if isinstance(class_weight, str) and class_weight == "balanced":
        share = totals[totals > 0].mean()
        return np.divide(share, totals, out=np.zeros(len(labels)), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise SpecError(
            f'class_weight must be None, "balanced" or a dict by label, not {class_weight!r}.'
        )
    names = labels.tolist()
    unknown = [label for label in class_weight if label not in names]
    # A fold of a cross-validation may lack a class, so a spare label alone is no mistake.
    if unknown and any(label not in class_weight for label in names):
        raise SpecError(f"class_weight names {unknown}, but the classes of y are {names}.")
    for label, factor in class_weight.items():
        check_number(f"class_weight[{label!r}]", factor, at_least=0)
    return np.array([class_weight.get(label, 1.0) for label in names], dtype=np.float64)


def check_classes(classes: np.ndarray) -> None:
    """Refuse data that leaves nothing to tell apart."""
    if len(classes) < 2:
        found = f"only one class, {classes.tolist()[0]!r}" if len(classes) else "no class"
        raise SpecError(
            f"Training needs at least two classes, but the rows with positive weight hold {found}."
        )


@contextmanager
def fresh_fit(estimator: BaseEstimator) -> Iterator[None]:
    """Forget what was fitted, and bring all of it back if the block fails or is interrupted."""
    before = dict(vars(estimator))
    for name in before:
        if name.endswith("_") and not name.startswith("__"):
            delattr(estimator, name)
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise
