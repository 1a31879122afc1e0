"""The support vector machine that is trained against an adversary."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from sklearn.utils import Tags

from advsvm.certify.families.candidate import Classifier
from advsvm.errors import SpecError
from advsvm.estimators.base import RobustClassifier
from advsvm.estimators.fairness import Criterion
from advsvm.fitting.embedding import Embedding
from advsvm.fitting.fair.rates import Rates
from advsvm.fitting.kernels import gram_blocks, resolve_kernel
from advsvm.fitting.sample import Sample
from advsvm.fitting.sigma import resolve_sigma
from advsvm.solvers.options import SolverOptions, checked_solver
from advsvm.spec.adversary import Adversary
from advsvm.spec.arguments import check_choice
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.structure import rotation_invariant


class RobustSVC(RobustClassifier):
    """A support vector machine trained against an adversary, with a proof of optimality.

    It minimises the weighted mean over the rows of the worst-case multiclass hinge,

        ``sup E max_k ([k != y] + (w_k - w_y) @ xbar + c_k - c_y)``,

    where the supremum runs over the distributions of ``xbar`` that the adversary allows. With
    ``alpha=0`` there is no other regulariser. The intercepts ``c`` are not perturbed or penalised.

    Parameters
    ----------
    adversary : Adversary, optional
        The default is ``MeanNorm("auto")``. With a kernel it acts in feature space, and must be
        one that rotation leaves unchanged.
    fit_intercept : bool
    kernel : {"linear", "rbf", "poly", "precomputed"} or callable
        A callable takes two matrices of rows and returns their kernel matrix. Kernels take at
        most 10,000 distinct rows; beyond a few thousand, prefer ``Nystroem``.
    gamma, degree, coef0
        The kernel's parameters, as in ``sklearn.svm.SVC``.
    fairness : Parity or Separation, optional
        Needs two classes, and ``sensitive_features`` in ``fit``.
    class_weight : dict or "balanced", optional
        Multiplies the sample weights.
    form : {"auto", "direct", "reduced", "cone", "lmi"}
        ``"direct"`` is a dedicated solver, which ``"auto"`` takes wherever there is one. The
        others are compiled programs.
    solver : str, optional
        The CVXPY solver for a compiled program. The default is Clarabel.
    tol : float
        The gap to certify, relative to ``max(1, objective)``.
    max_iter : int, optional
        A limit on the solver's iterations, in place of its own. Reaching it ends the fit.
    warm_start : bool
        Start a dedicated solver from the last fit that was made with this option.
    verbose : bool
        Show a progress bar with the current gap.
    alpha : float
        Adds ``alpha / 2`` times the sum of the squares of ``coef_`` to the objective, and to its
        certificate. It keeps the weights of frozen columns finite. With a kernel, it is the
        squared norm in feature space.
    solver_options : dict, optional
        For ``solver``, under its own names. They win over ``max_iter`` and advsvm's own choices.
        A dedicated solver ignores them.

    Attributes
    ----------
    coef_ : ndarray of shape (n_classes, n_features)
        With two classes it has one row, the second class's weights less the first's. For the
        linear kernel only.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
    dual_coef_, support_, support_vectors_ : ndarray
        With a kernel, the scores are ``k(X, support_vectors_) @ dual_coef_.T + intercept_``.
        ``support_`` lists the training rows that span the feature space, which is often all.
    certificate_ : Certificate
        ``upper`` is the objective of this model, and ``lower`` bounds that of every model.
    history_ : ndarray of shape (iterations, 2)
        The lower and the upper bound as training went on, none tighter than ``certificate_``.
        Unless ``verbose``, the lower one is computed only near the end.
    adversary_ : Adversary
        The adversary that was used, with a number in place of ``"auto"`` or ``"neighbors"``.
    sigma_ : float or None
        Its ``sigma``; None unless it has exactly one parameter of that name.
    form_ : str
        The form that was used.
    fairness_gap_ : float
        With ``fairness``, the gap of ``predict`` on the training rows.
    classes_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.preprocessing import scale
    >>> import advsvm as adv
    >>> X, y = load_iris(return_X_y=True)
    >>> clf = adv.RobustSVC(adv.MeanNorm(0.1)).fit(scale(X), y)
    >>> clf.certificate_.ok, round(clf.certificate_.upper, 4)
    (True, 0.2772)
    """

    _loss = "hinge"
    solver_options: SolverOptions = None  # for models that were pickled before it existed

    def __init__(
        self,
        adversary: Adversary | None = None,
        fit_intercept: bool = True,
        kernel: str | Callable = "linear",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        fairness: Criterion | None = None,
        class_weight: Mapping | str | None = None,
        form: str = "auto",
        solver: str | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        alpha: float = 0.0,
        solver_options: SolverOptions = None,
    ) -> None:
        self.adversary = adversary
        self.fit_intercept = fit_intercept
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.fairness = fairness
        self.class_weight = class_weight
        self.form = form
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.verbose = verbose
        self.alpha = alpha
        self.solver_options = solver_options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _check_options(self) -> None:
        super()._check_options()
        check_choice("form", self.form, ("auto", "direct", "reduced", "cone", "lmi"))
        checked_solver(self.solver, self.solver_options)

    def _fit(self, sample: Sample, rates: Rates | None) -> None:
        if self.kernel == "linear":
            self._kernel = {"kernel": "linear"}
            super()._fit(sample, rates)
            return
        self._kernel = resolve_kernel(self, sample.X, sample.weights)
        self._check_rotation(sample)
        embedding = Embedding.of(self._kernel, sample)
        labels, basis = replace(sample.labels, columns=None), embedding.basis
        embedded = replace(sample, X=embedding.space.factor, embedded=True, labels=labels)
        self.adversary_, self.sigma_ = resolve_sigma(self.adversary, embedded)
        self.support_ = sample.index[basis]
        self.support_vectors_ = sample.X[basis[:0] if self.kernel == "precomputed" else basis]
        self._train(sample, embedded, rates, embedding)

    def _keep(self, model: Classifier, embedding: Embedding | None) -> None:
        if embedding is None:
            super()._keep(model, embedding)
        else:
            self.dual_coef_, self.intercept_ = model.coef[:, embedding.basis], model.intercept

    def _check_rotation(self, sample: Sample) -> None:
        adversary, _ = resolve_sigma(self.adversary, None)
        d = max(sample.X.shape[1], 2)  # on a line all norms agree
        labels = sample.labels if d == sample.X.shape[1] else replace(sample.labels, columns=None)
        if not rotation_invariant(adversary, d, sample.row_data, labels):
            raise SpecError(
                "A kernel gives inner products but no coordinates, so the adversary must be "
                "unchanged by rotation: it may bound only the mean and the Euclidean length of "
                f"xbar - x, and {adversary!r} does more. Use MeanNorm, MeanSquare, Wasserstein or "
                "Ball with p=2 and no scale, or make explicit features with Nystroem and "
                'kernel="linear".'
            )

    def _scores(self, X: Matrix) -> np.ndarray:
        if self._kernel["kernel"] == "linear":
            return super()._scores(X)
        if self._kernel["kernel"] == "precomputed":
            return dense(X[:, self.support_]) @ self.dual_coef_.T + self.intercept_
        blocks = gram_blocks(self._kernel, X, self.support_vectors_)
        return np.concatenate([K @ self.dual_coef_.T for K in blocks]) + self.intercept_
