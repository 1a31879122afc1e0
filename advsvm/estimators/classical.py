"""The classical soft-margin SVM, with a certificate."""

from collections.abc import Callable
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from advsvm.certify.certificate import warn_unless_ok
from advsvm.errors import SpecError
from advsvm.estimators.inputs import (
    check_by_position,
    check_classes,
    check_sample_weight,
    fresh_fit,
    reading_rows,
    rows_to_score,
)
from advsvm.fitting.classical.machines import Machine
from advsvm.fitting.classical.pairs import fit_pairs
from advsvm.fitting.classical.programs import SVMPrograms, programs
from advsvm.fitting.classical.rows import KernelRows
from advsvm.fitting.kernels import Kernel, gram_blocks, resolve_kernel
from advsvm.memory import within_memory
from advsvm.spec.arguments import check_choice, check_number
from advsvm.spec.arrays import Matrix, MatrixLike
from advsvm.spec.interval import Array


class ClassicalSVC(ClassifierMixin, BaseEstimator):
    """The soft-margin SVM of scikit-learn's ``SVC``, solved to a certified gap.

    Minimises ``C Σ max(0, 1 - yᵢ(φ(xᵢ)·θ + b)) + ‖θ‖²/2``. With more than two classes, one such
    machine is fitted for each pair, and they vote.

    Parameters
    ----------
    C : float
        The weight of the hinge loss. ``np.inf`` asks for a hard margin, and ``fit`` then raises
        `SpecError` if it cannot separate some pair of classes.
    kernel : {"linear", "rbf", "poly", "precomputed"} or callable
    gamma, degree, coef0
        The kernel's parameters, as in ``SVC``. ``gamma="scale"`` respects ``sample_weight``.
    form : {"auto", "primal", "dual"}
        Where the multipliers come from: libsvm, or that program of ``svm_programs``. All are
        then polished and certified alike.
    tol : float
        The largest duality gap, relative to the objective.

    Attributes
    ----------
    classes_, support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_
        As in ``SVC``. ``coef_`` exists for the linear kernel only.
    fit_status_ : int
        0 if the fit is certified, and 1 otherwise.
    n_iter_ : ndarray of shape (n_pairs,)
        libsvm's steps, which are 0 for the other forms.
    margin_ : float, or ndarray of shape (n_pairs,)
        ``1/‖θ‖``, for each pair of classes if there are more than two.
    certificate_ : Certificate
        ``upper`` is the fitted model's objective and ``lower`` the dual's, summed over the pairs.

    Examples
    --------
    >>> import advsvm as adv
    >>> model = adv.ClassicalSVC(C=10).fit([[0, 0], [0, 4], [9, 9]], ["low", "high", "high"])
    >>> round(model.margin_, 6), sorted(model.support_.tolist()), model.certificate_.ok
    (2.0, [0, 1], True)
    """

    classes_: Array
    _kernel_: Kernel

    def __init__(
        self,
        C: float = 1.0,
        kernel: str | Callable = "linear",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        form: str = "auto",
        tol: float = 1e-6,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.form = form
        self.tol = tol

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "ClassicalSVC":
        """Fit to ``X`` of shape ``(n, d)``, dense or sparse. ``sample_weight`` multiplies ``C``."""
        with fresh_fit(self), within_memory():
            rows, labels, C = self._read(X, y, sample_weight)
            pairs = fit_pairs(rows, labels, self.classes_, C, self.form, self.tol)
            self._store(rows, labels, pairs.coef, pairs.machines)
            self.certificate_, self.n_iter_ = pairs.certificate, pairs.n_iter
            self.fit_status_ = int(not self.certificate_.ok)
            warn_unless_ok(self.certificate_)
        return self

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Scores of shape ``(n,)``, positive for ``classes_[1]``, or ``(n, n_classes)``.

        With more than two classes they are the votes, plus less than a third for confidence.
        """
        scores = self._pair_scores(X)
        if len(self.classes_) == 2:
            return scores[:, 0]
        first, second = self._sides()
        confidence = scores @ (first - second)
        return self._votes(scores) + confidence / (3 * (np.abs(confidence) + 1))

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The class with the most votes; in a tie, the first."""
        scores = self._pair_scores(X)
        binary = len(self.classes_) == 2
        return self.classes_[(scores[:, 0] > 0) * 1 if binary else self._votes(scores).argmax(1)]

    def _read(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[KernelRows, Array, Array]:
        """Check everything, and return the rows that have weight, their classes and their C."""
        if not (isinstance(self.C, Real) and float(self.C) > 0):
            raise SpecError(f"C must be a number > 0, or inf for a hard margin, not {self.C!r}.")
        check_number("tol", self.tol, above=0)
        check_choice("form", self.form, ("auto", "primal", "dual"))
        check_by_position(X, y=y, sample_weight=sample_weight)
        with reading_rows(X):
            X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        weights = check_sample_weight(sample_weight, len(y))
        index = np.flatnonzero(weights)
        self.classes_, labels = np.unique(y[index], return_inverse=True)
        check_classes(self.classes_)
        self.shape_fit_ = X.shape
        self._kernel_ = resolve_kernel(self, X, weights / weights.sum())
        return KernelRows.read(self._kernel_, X, index), labels, self.C * weights[index]

    def _store(self, rows: KernelRows, labels: Array, coef: Array, machines: list[Machine]) -> None:
        binary = len(self.classes_) == 2
        sign = -1 if binary else 1  # SVC's two-class scores favour the second class
        support = np.flatnonzero(coef.any(axis=0))
        support = support[np.argsort(labels[support], kind="stable")]
        self.support_ = rows.index[support]
        precomputed = self.kernel == "precomputed"
        self.support_vectors_ = np.empty((0, 0)) if precomputed else rows.given[self.support_]
        self.n_support_ = np.bincount(labels[support], minlength=len(self.classes_))
        self.dual_coef_ = sign * coef[:, support]
        self.intercept_ = sign * np.array([machine.intercept for machine in machines])
        if self.kernel == "linear":
            self.coef_ = sign * np.array([machine.coef for machine in machines])
        with np.errstate(divide="ignore"):
            margins = 1 / np.sqrt([machine.squared_norm for machine in machines])
        self.margin_ = float(margins[0]) if binary else margins

    def _pair_scores(self, X: MatrixLike) -> np.ndarray:
        check_is_fitted(self)
        X = rows_to_score(self, X)
        if self._kernel_["kernel"] == "linear":
            return X @ self.coef_.T + self.intercept_
        if self._kernel_["kernel"] == "precomputed":
            return self._by_pair(X[:, self.support_]) + self.intercept_
        blocks = gram_blocks(self._kernel_, X, self.support_vectors_)
        return np.vstack([self._by_pair(block) for block in blocks]) + self.intercept_

    def _by_pair(self, columns: Matrix) -> np.ndarray:
        """Sum a column per support vector with each pair's coefficients."""
        ends = np.cumsum(self.n_support_)
        spans = map(slice, ends - self.n_support_, ends)
        sums = [columns[:, span] @ self.dual_coef_[:, span].T for span in spans]
        pairs = combinations(range(len(ends)), 2)
        return np.column_stack([sums[i][:, j - 1] + sums[j][:, i] for i, j in pairs])

    def _sides(self) -> np.ndarray:
        """Indicators of each pair's first class, and of its second: ``(2, n_pairs, n_classes)``."""
        n = len(self.classes_)
        return np.eye(n)[np.array(np.triu_indices(n, 1))]

    def _votes(self, scores: np.ndarray) -> np.ndarray:
        first, second = self._sides()
        return (scores > 0) @ first + (scores <= 0) @ second

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def svm_programs(
    X: MatrixLike, y: ArrayLike, C: float = 1.0, kernel: str | Callable = "linear", **options: Any
) -> SVMPrograms:
    """The two quadratic programs of the classical SVM, for two classes.

    ``primal`` minimises ``C Σ lossᵢ + ‖theta‖²/2`` under ``lossᵢ >= 1 - yᵢ(φ(xᵢ)·theta +
    intercept)``, whose multipliers are ``alpha``, and ``loss >= 0``. ``dual`` maximises
    ``Σ alphaᵢ - ‖Σ alphaᵢ yᵢ φ(xᵢ)‖²/2`` under ``alpha >= 0``, ``alpha <= C`` and ``y·alpha == 0``.
    With ``C=np.inf`` the loss is zero, and ``alpha`` has no upper bound.

    Parameters
    ----------
    X : array of shape (n, d)
    y : array of shape (n,)
        Any two labels. The larger counts as +1.
    C, kernel, **options
        As in ``ClassicalSVC``; the options are ``gamma``, ``degree`` and ``coef0``. For a kernel
        other than the linear one, ``φ(xᵢ)`` is row ``i`` of a Cholesky factor of its matrix.

    Returns
    -------
    primal, dual : cvxpy.Problem
        A named tuple. Each problem's ``var_dict`` holds its variables by the names above.

    Examples
    --------
    >>> import advsvm as adv
    >>> primal, dual = adv.svm_programs([[0.0], [4.0]], [-1, 1])
    >>> print(f"{primal.solve():.3f} {dual.solve():.3f}", primal.var_dict["theta"].value.round(3))
    0.125 0.125 [0.5]
    """
    for name in options:
        check_choice("An option of svm_programs", name, ("gamma", "degree", "coef0"))
    rows, labels, costs = ClassicalSVC(C, kernel, **options)._read(X, y, None)
    if labels.max() > 1:
        raise SpecError(
            f"The SVM's programs separate two classes, but y has {labels.max() + 1}. Pass the rows "
            "of one pair, or use ClassicalSVC, which fits every pair."
        )
    features = rows.given if kernel == "linear" else rows.features()
    return programs(features, 2.0 * labels - 1, costs)
