"""The worst case of any fitted linear classifier."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d

from advsvm.api.evaluate import quiet_worst_case
from advsvm.certify.certificate import warn_unless_ok
from advsvm.distributed.blocks import is_dask, whole_rows
from advsvm.errors import SpecError
from advsvm.estimators.inputs import check_choice
from advsvm.estimators.kernels import dense
from advsvm.estimators.linear_model import LinearModel, read_model
from advsvm.spec.adversary import Adversary
from advsvm.spec.losses import misclassification, multiclass_hinge


def audit(
    model: Any,
    adversary: Adversary,
    X: Any,
    y: Any,
    loss: str = "hinge",
    *,
    row_data: Any = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
) -> Any:
    """The certified worst-case hinge loss or error rate of a fitted linear classifier.

    Parameters
    ----------
    model : fitted classifier
        One that predicts the highest of its scores ``X @ coef_.T + intercept_``, such as
        ``LinearSVC``, ``LogisticRegression`` or `RobustSVC`. It may stand in a parameter search,
        or after scalers in a ``Pipeline``.
    adversary : Adversary
        It acts on ``X``, before any scaler.
    X : array, DataFrame, sparse matrix or Dask array of shape (n, n_features)
    y : array of shape (n,)
        Labels from ``model.classes_``.
    loss : {"hinge", "error"}
        The multiclass hinge of the model's scores, or the probability of a wrong prediction. A
        tie counts as wrong.
    row_data, form, solver, tol
        As in `worst_case`.

    Returns
    -------
    WorstCase
        ``value`` is the mean over the rows, ``values`` has each row's, and ``distributions[i]`` is
        the noise that does that damage to row ``i``. For a Dask array, ``values`` stays on the
        workers, and there are no distributions or multipliers.

    Examples
    --------
    >>> from sklearn.svm import LinearSVC
    >>> import advsvm as adv
    >>> X, y = [[-2.0], [2.0]], ["no", "yes"]
    >>> result = adv.audit(LinearSVC().fit(X, y), adv.MeanSquare(1), X, y, loss="error")
    >>> round(result.value, 4), result.certificate.ok  # Cantelli: 1 / (1 + 2²)
    (0.2, True)
    """
    check_choice("loss", loss, ("hinge", "error"))
    linear = read_model(model)
    options: dict[str, Any] = {"form": form, "solver": solver, "tol": tol}
    if is_dask(X):
        from advsvm.distributed.audit import audit_blocks

        probes = np.random.default_rng(0).normal(size=(3, whole_rows(X).shape[1]))
        linear.check(model, probes, probes)
        return audit_blocks(partial(_loss, loss, linear), adversary, X, y, row_data, **options)
    rows, y = check_array(X, accept_sparse="csr", dtype=np.float64), column_or_1d(y)
    check_consistent_length(rows, y)
    linear.check(model, X, rows)
    result = quiet_worst_case(_loss(loss, linear, y), adversary, dense(rows), row_data, **options)
    warn_unless_ok(result.certificate)
    return result


def _loss(name: str, model: LinearModel, y: np.ndarray) -> Any:
    places = {label: place for place, label in enumerate(model.classes.tolist())}
    try:
        labels = np.array([places[label] for label in y.tolist()], dtype=int)
    except KeyError as error:
        raise SpecError(
            f"y holds the label {error}, but the model's classes are {list(places)}."
        ) from None
    if name == "error":
        return misclassification(model.W, model.intercept, labels)
    return multiclass_hinge(model.W, labels, intercept=model.intercept)
