"""The worst case of any fitted linear classifier."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d

from advsvm.audits.auditor import Auditor
from advsvm.audits.layouts import Layout, as_matrix
from advsvm.audits.linear_model import SAMPLE_ROWS, classes_of, read_model
from advsvm.audits.routes import AtOnce, choose_route
from advsvm.certify.certificate import warn_unless_ok
from advsvm.distributed.blocks import is_dask, whole_rows
from advsvm.estimators.inputs import check_by_position, reading_rows
from advsvm.solvers.options import SolverOptions
from advsvm.spec.adversary import Adversary
from advsvm.spec.arguments import check_choice
from advsvm.spec.arrays import Matrix, MatrixLike
from advsvm.spec.frames import as_frame
from advsvm.spec.interval import Array


def audit(
    model: BaseEstimator,
    adversary: Adversary,
    X: MatrixLike,
    y: ArrayLike,
    loss: str = "hinge",
    *,
    row_data: ArrayLike | None = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
    solver_options: SolverOptions = None,
) -> Any:
    """The certified worst-case hinge loss or error rate of a fitted linear classifier.

    Parameters
    ----------
    model : fitted classifier
        One that predicts the highest of its scores ``X @ coef_.T + intercept_``, such as
        ``LinearSVC``, ``LogisticRegression`` or `RobustSVC`. It may be frozen, stand in a
        parameter search, or follow any affine steps in a ``Pipeline``. Those are found by probing,
        which is evidence and no proof.
    adversary : Adversary
        It acts on ``X``, before any step of a pipeline.
    X : array, DataFrame, sparse matrix or Dask array of shape (n, n_features)
    y : array of shape (n,)
        Labels from ``model.classes_``.
    loss : {"hinge", "error"}
        The multiclass hinge of the model's scores, or the probability of a wrong prediction. A
        tie counts as wrong.
    row_data, form, solver, tol, solver_options
        As in `worst_case`.

    Returns
    -------
    WorstCase
        ``value`` is the mean over the rows, ``values`` has each row's, and ``distributions[i]`` is
        the noise that does that damage to row ``i``. ``to_frame()`` has them all, under the index
        of ``X``. For a Dask array, ``values`` stays on the workers, and there are no distributions
        or multipliers.

    Raises
    ------
    SpecError
        If the model is not linear. The message names the step that is not affine.
        Or if ``X`` is sparse, and the adversary needs more of it dense than is feasible.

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
    n_classes = len(classes_of(model))
    options = {"form": form, "solver": solver, "tol": tol, "solver_options": solver_options}
    if is_dask(X):
        from advsvm.distributed.audit import audit_blocks

        stand_ins = np.random.default_rng(0).uniform(size=(SAMPLE_ROWS, whole_rows(X).shape[1]))
        auditor = Auditor(read_model(model, stand_ins, Layout()), loss, options)
        return audit_blocks(auditor, adversary, X, y, row_data)
    rows, y = _read(X, y)
    if as_frame(X, "X") is None:
        route, given = choose_route(adversary, rows, row_data, n_classes), rows
    else:
        route, given = AtOnce(), X  # with its labels
    auditor = Auditor(read_model(model, rows, Layout.of(X)), loss, options)
    result = auditor.along(route, adversary, given, y, row_data)
    warn_unless_ok(result.certificate)
    return result


def _read(X: object, y: object) -> tuple[Matrix, Array]:
    check_by_position(X, y=y)
    with reading_rows(X):
        rows, labels = check_array(X, accept_sparse="csr", dtype=np.float64), column_or_1d(y)
    check_consistent_length(rows, labels)
    return as_matrix(rows), labels
