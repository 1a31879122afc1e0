"""Logistic regression that is trained against an adversary."""

from collections.abc import Mapping
from copy import copy

import numpy as np
from scipy.special import log_softmax

from advsvm.distributed.blocks import is_dask
from advsvm.distributed.predict import by_block
from advsvm.estimators.base import RobustClassifier
from advsvm.estimators.fairness import Criterion
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import MatrixLike


class RobustLogisticRegression(RobustClassifier):
    """Multinomial logistic regression against an adversary, with a proof of optimality.

    It minimises the weighted mean over the rows of the worst-case log-loss. Under
    ``MeanNorm(sigma, p)``, with ``q`` the exponent of the dual norm, that is

        ``mean log-loss + sigma * max_k ‖w_k‖_q``,

    the same penalty as for the hinge (Livni, Crammer and Globerson 2012, Corollary 3.4).

    Parameters
    ----------
    adversary : Adversary, optional
        ``MeanNorm``, ``Wasserstein``, or a spec of the same structure, with or without a scale for
        each column. Two classes also take a ``Ball``, a ``Box``, or an interval for each entry. The
        default is ``MeanNorm("auto")``.
    fit_intercept, fairness, class_weight, tol, max_iter, warm_start, verbose, alpha
        As in `RobustSVC`.

    Attributes
    ----------
    coef_, intercept_, certificate_, history_, adversary_, sigma_, form_, fairness_gap_
        As in `RobustSVC`.
    classes_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import advsvm as adv
    >>> X, y = load_iris(return_X_y=True)
    >>> clf = adv.RobustLogisticRegression(adv.MeanNorm(0.01)).fit(X, y)
    >>> clf.certificate_.ok, clf.predict_proba(X[:1]).round(1)
    (True, array([[1., 0., 0.]]))
    """

    _loss = "log"

    def __init__(
        self,
        adversary: Adversary | None = None,
        fit_intercept: bool = True,
        fairness: Criterion | None = None,
        class_weight: Mapping | str | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        alpha: float = 0.0,
    ) -> None:
        self.adversary = adversary
        self.fit_intercept = fit_intercept
        self.fairness = fairness
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.verbose = verbose
        self.alpha = alpha

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """The probability of each class, with shape ``(n, n_classes)``."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: MatrixLike) -> np.ndarray:
        """The logarithm of `predict_proba`, accurate however small the probability."""
        if is_dask(X):
            return by_block(copy(self).predict_log_proba, X)
        scores = self.decision_function(X)
        return log_softmax(np.outer(scores, [0, 1]) if scores.ndim == 1 else scores, axis=1)
