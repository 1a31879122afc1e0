"""What the robust classifiers share: the steps of ``fit``, and prediction from scores."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from advsvm.certify.certificate import warn_unless_ok
from advsvm.certify.families.candidate import Classifier
from advsvm.distributed.blocks import is_dask
from advsvm.distributed.predict import accuracy, by_block
from advsvm.errors import warn
from advsvm.estimators.chunked import read_chunked
from advsvm.estimators.fairness import Criterion, group_rates, read_groups
from advsvm.estimators.inputs import check_by_position, fresh_fit, read_sample, rows_to_score
from advsvm.estimators.progress import Progress
from advsvm.fitting.advice import advice
from advsvm.fitting.dedicated import dedicated_family
from advsvm.fitting.embedding import Embedding
from advsvm.fitting.fair.rates import Rates
from advsvm.fitting.fair.training import solve_fairly
from advsvm.fitting.sample import Sample
from advsvm.fitting.sigma import resolve_sigma
from advsvm.fitting.task import Model, Task
from advsvm.fitting.training import solve
from advsvm.memory import within_memory
from advsvm.spec.adversary import Adversary
from advsvm.spec.arguments import check_choice, check_count, check_number
from advsvm.spec.arrays import Matrix, MatrixLike
from advsvm.spec.presets import MeanNorm


class RobustClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose scores are affine in some features, trained against an adversary."""

    _loss: str
    adversary: Adversary | None
    fit_intercept: bool
    fairness: Criterion | None
    class_weight: Mapping | str | None
    tol: float
    max_iter: int | None
    warm_start: bool
    verbose: bool
    alpha: float = 0.0  # for models that were pickled before it existed

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        row_data: ArrayLike | None = None,
        sensitive_features: ArrayLike | None = None,
    ) -> Self:
        """Train and certify. If this fails, an earlier fit stays as it was.

        Parameters
        ----------
        X : array, DataFrame, sparse matrix or Dask array of shape (n, n_features)
        y : array of shape (n,)
        sample_weight : array of shape (n,), optional
            A weight of 2 equals a repeated row, and 0 a dropped one.
        row_data : array of shape (n, ...), optional
            For an adversary whose function has a parameter of this name, or whose ``scale`` is
            ``"row_data"``. A table is matched to the index and the columns of ``X``.
        sensitive_features : array of shape (n,) or (n, columns), optional
            Each row's group, for ``fairness``. Each combination of values is one group.
        """
        with fresh_fit(self), within_memory(getattr(self, "form", "auto")):
            self._check_options()
            if is_dask(X):
                sample, rates = read_chunked(self, X, y, sample_weight, row_data), None
            else:
                names, groups = read_groups(self.fairness, sensitive_features)
                check_by_position(X, sensitive_features=sensitive_features)
                sample = read_sample(self, X, y, sample_weight, self.class_weight, row_data, groups)
                rates = None if self.fairness is None else group_rates(self.fairness, names, sample)
            self.classes_ = sample.classes
            self._fit(sample, rates)
        return self

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """The scores, ``(n, n_classes)``; for two classes ``(n,)``, positive for the second."""
        check_is_fitted(self)
        if is_dask(X):
            return by_block(copy(self).decision_function, X)  # the copy outlives a refit
        scores = self._scores(rows_to_score(self, X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The class with the highest score in each row. A tie goes to the earlier class."""
        if is_dask(X):
            return by_block(copy(self).predict, X)
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The weighted share of the rows that are classified correctly."""
        if is_dask(X):
            return accuracy(self.predict(X), y, sample_weight)
        check_by_position(X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``adversary__sigma`` works on the default adversary too."""
        nested = any(name.startswith("adversary__") for name in params)
        if nested and params.get("adversary", self.adversary) is None:
            params["adversary"] = MeanNorm("auto")
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = self.fairness is None
        return tags

    def _check_options(self) -> None:
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        check_choice("warm_start", self.warm_start, (True, False))
        check_number("alpha", self.alpha, at_least=0)
        check_number("tol", self.tol, above=0)
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter)

    def _fit(self, sample: Sample, rates: Rates | None) -> None:
        self.adversary_, self.sigma_ = resolve_sigma(self.adversary, sample)
        self._train(sample, sample, rates, None)

    def _keep(self, model: Classifier, embedding: Embedding | None) -> None:
        self.coef_, self.intercept_ = model.coef, model.intercept

    def _train(
        self, given: Sample, sample: Sample, rates: Rates | None, embedding: Embedding | None
    ) -> None:
        """``sample`` holds the ``given`` rows, or with a kernel their coordinates."""

        def gap_of(model: Classifier) -> float:
            self._keep(model, embedding)
            self.fairness_gap_ = cast(Rates, rates).gap(self._scores(given.X)[:, 0] > 0)
            return self.fairness_gap_

        task = Task(
            sample=sample,
            adversary=self.adversary_,
            family=dedicated_family(sample, self.adversary_),
            loss=self._loss,
            fit_intercept=bool(self.fit_intercept),
            form=getattr(self, "form", "auto"),
            solver=getattr(self, "solver", None),
            alpha=float(self.alpha),
            tol=self.tol,
            max_iter=self.max_iter,
            start=getattr(self, "_start", None) if self.warm_start else None,
            watched=bool(self.verbose),
            embedding=embedding,
            solver_options=getattr(self, "solver_options", None),
        )
        with Progress(type(self).__name__, self.verbose) as progress:
            if self.fairness is None or rates is None:
                model = solve(task, progress)
            else:
                model = solve_fairly(task, self.fairness, rates, progress, gap_of)
            progress.settle(model.certificate)
        self._keep(model.stored, embedding)
        self.certificate_, self.form_, self.n_iter_ = model.certificate, model.form, model.n_iter
        self.history_ = np.array(progress.bounds)
        self._start = model.state if self.warm_start else None
        self._warn(task, model)

    def _scores(self, X: Matrix) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_

    def _warn(self, task: Task, model: Model) -> None:
        if not model.solved:
            warn_unless_ok(model.certificate)
        max_gap = getattr(self.fairness, "max_gap", None)
        if max_gap is not None and self.fairness_gap_ > max_gap:
            warn(
                f"The fairness bound was not met: the gap on the training rows is "
                f"{self.fairness_gap_:.3g}, and max_gap={max_gap:g}. Scale the features, or "
                "raise max_gap."
            )
        elif message := advice(task, model):
            warn(message)
        elif not model.W.any() and model.solved:
            warn(
                f"Under {self.fairness!r} the search found no better model than W = 0, which "
                "ignores X and predicts one class. Allow a larger gap."
            )
