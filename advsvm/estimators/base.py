"""What the robust classifiers share: the steps of ``fit``, and prediction from scores."""

import warnings
from collections.abc import Hashable
from copy import copy
from typing import Any, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from advsvm.certify.certificate import warn_unless_ok
from advsvm.certify.families.candidate import Classifier
from advsvm.distributed.blocks import is_dask
from advsvm.distributed.predict import accuracy, by_block
from advsvm.estimators.chunked import read_chunked
from advsvm.estimators.dedicated import dedicated_family
from advsvm.estimators.embedding import Embedding
from advsvm.estimators.fair_training import solve_fairly
from advsvm.estimators.fairness import group_rates, read_groups
from advsvm.estimators.inputs import (
    Sample,
    check_by_position,
    check_choice,
    check_count,
    check_number,
    fresh_fit,
    read_sample,
    rows_to_score,
)
from advsvm.estimators.kernels import dense
from advsvm.estimators.progress import Progress
from advsvm.estimators.rates import Rates
from advsvm.estimators.sigma import resolve_sigma, strength_name
from advsvm.estimators.training import Model, Task, solve
from advsvm.memory import within_memory
from advsvm.reformulate.scaling import room_about
from advsvm.spec.labels import listed
from advsvm.spec.pieces import Loss
from advsvm.spec.presets import MeanNorm
from advsvm.spec.problem import pose

_NO_WEIGHT = 1e-7  # of the largest weight: a conic solver's zero
_CALLER = 4  # the stack level of whoever called fit, seen from _warn


class RobustClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose scores are affine in some features, trained against an adversary."""

    _loss: str
    adversary: Any
    fit_intercept: bool
    fairness: Any
    class_weight: Any
    tol: float
    max_iter: int | None
    warm_start: bool
    verbose: bool
    alpha: float = 0.0  # for models that were pickled before it existed

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        row_data: Any = None,
        sensitive_features: Any = None,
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
                rates = None if groups is None else group_rates(self.fairness, names, sample)
            self.classes_ = sample.classes
            model = self._fit(sample, rates)
            self._warn(model, sample)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores, ``(n, n_classes)``; for two classes ``(n,)``, positive for the second."""
        check_is_fitted(self)
        if is_dask(X):
            return by_block(copy(self).decision_function, X)  # the copy outlives a refit
        scores = self._scores(rows_to_score(self, X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score in each row. A tie goes to the earlier class."""
        if is_dask(X):
            return by_block(copy(self).predict, X)
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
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

    def _fit(self, sample: Sample, rates: Rates | None) -> Model:
        self.adversary_, self.sigma_ = resolve_sigma(self.adversary, sample)
        return self._train(sample, sample, rates, None)

    def _keep(self, model: Classifier, embedding: Embedding | None) -> None:
        self.coef_, self.intercept_ = model.coef, model.intercept

    def _train(
        self, given: Sample, sample: Sample, rates: Rates | None, embedding: Embedding | None
    ) -> Model:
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
            if rates is None:
                model = solve(task, progress)
            else:
                model = solve_fairly(task, self.fairness, rates, progress, gap_of)
            progress.settle(model.certificate)
        self._keep(model.stored, embedding)
        self.certificate_, self.form_, self.n_iter_ = model.certificate, model.form, model.n_iter
        self.history_ = np.array(progress.bounds)
        self._start = model.state if self.warm_start else None
        return model

    def _scores(self, X: Any) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_

    def _unbounded_columns(self, model: Model, sample: Sample) -> list[Hashable]:
        """Those that the model ignores, since any weight on them makes the worst case infinite."""
        ignored = np.abs(model.W).max(axis=0) <= _NO_WEIGHT * np.abs(model.W).max()
        if not (ignored.any() and hasattr(self, "coef_")):  # a kernel's features are no columns
            return []
        loss, X = Loss.flat(sample.shape[1]), dense(sample.X)
        problem = pose(loss, self.adversary_, X, sample.row_data, labels=sample.labels)
        room = room_about(problem, problem.X)
        unbounded = np.isinf(room.up + room.down).any(axis=0)
        names = sample.labels.columns or range(len(ignored))
        return [names[j] for j in np.flatnonzero(ignored & unbounded)]

    def _warn(self, model: Model, sample: Sample) -> None:
        if not model.solved:
            warn_unless_ok(model.certificate, _CALLER)
        max_gap, message = getattr(self.fairness, "max_gap", None), None
        if max_gap is not None and self.fairness_gap_ > max_gap:
            message = (
                f"The fairness bound was not met: the gap on the training rows is "
                f"{self.fairness_gap_:.3g}, and max_gap={max_gap:g}. Scale the features, or "
                "raise max_gap."
            )
        elif model.diverges:
            message = (
                "No finite weights are optimal: columns that the adversary cannot move separate "
                "some rows from a class, so larger weights on them always do a little better. The "
                f"fit stopped with weights of up to {np.abs(model.stored.coef).max():.3g}. Set "
                "alpha, say to 1e-4, or give those columns some noise."
            )
        elif model.form != "direct" and (unused := self._unbounded_columns(model, sample)):
            message = (
                f"The adversary can move these columns without limit, so their weights are zero: "
                f"{listed(unused)}. Bound their moments, or freeze them with xbar[j] == x[j]."
            )
        elif not model.W.any() and model.certificate.ok:
            message = (
                f"W = 0 is optimal against {self.adversary_!r}, so the model ignores X and "
                f"predicts one class. Lower {strength_name(self.adversary_)}; if one class "
                'dominates, try class_weight="balanced".'
            )
        elif not model.W.any() and model.solved:
            message = (
                f"Under {self.fairness!r} the search found no better model than W = 0, which "
                "ignores X and predicts one class. Allow a larger gap."
            )
        if message:
            warnings.warn(message, UserWarning, _CALLER - 1)
