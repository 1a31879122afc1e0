"""Read the scores of someone else's classifier as ``W @ x + intercept``, or refuse it.

The last estimator declares its scores in ``coef_`` and ``intercept_``, or else is probed. So are
the steps before it, from last to first. Then the whole model must score and predict as read.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from advsvm.audits.agreement import Agreement
from advsvm.audits.layouts import Layout, as_matrix, stored_per_row
from advsvm.audits.probing import SINGLE, Affine, NotAffine, call, compose, numbers_from
from advsvm.errors import SpecError
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.interval import Array

SAMPLE_ROWS = 8
"""So many rows of the data show each step's container, and the sizes of its columns."""


@dataclass(frozen=True)
class LinearModel:
    """It predicts the class with the highest score. Of two classes, the first scores zero.

    ``covers`` is for the certificate, if the model that was read rounds more than float64 does.
    """

    W: Array
    intercept: Array
    classes: Array
    covers: str | None = None

    def places(self, y: Array) -> Array:
        """Where each label stands among the classes."""
        places = {label: place for place, label in enumerate(self.classes.tolist())}
        try:
            return np.array([places[label] for label in y.tolist()], dtype=int)
        except KeyError as error:
            raise SpecError(
                f"y holds the label {error}, but the model's classes are {list(places)}."
            ) from None


def classes_of(model: BaseEstimator) -> Array:
    """The classes of a fitted classifier. Anything else is refused."""
    if hasattr(model, "fit"):
        check_is_fitted(model)
    if not hasattr(model, "classes_"):
        raise SpecError(
            f"audit needs a fitted classifier, not {model!r:.80}. The order of the arguments is "
            "(model, adversary, X, y)."
        )
    return np.asarray(model.classes_)


def read_model(model: BaseEstimator, rows: Matrix, layout: Layout) -> LinearModel:
    """The linear classifier that ``model`` amounts to, on ``rows`` that it takes in a layout."""
    classes = classes_of(model)
    with suppress(Exception):  # a step may keep notes of its calls, or hold what has no copy
        model = deepcopy(model)
    spaced = np.linspace(0, rows.shape[0] - 1, min(SAMPLE_ROWS, rows.shape[0])).astype(int)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        reader = _Reader()
        scores = reader.scores(model, rows[spaced], layout)
        if len(scores.W) == 1:
            scores = Affine.stacked([Affine.zero(rows.shape[1]), scores])
        if classes.shape != (len(scores.W),):
            raise SpecError(
                f"audit needs one score for each class, and the model has {len(scores.W)}."
            )
        agreement = Agreement(model, layout, scores, classes)
        covers = agreement.check_on(rows, reader.widest)
        agreement.check_beyond(dense(rows[spaced]))
    return LinearModel(scores.W, scores.intercept, classes, covers)


class _Reader:
    """Walks through a model. ``widest`` is the most numbers that a row takes on its way."""

    def __init__(self) -> None:
        self.widest = 1

    def scores(self, model: BaseEstimator, sample: Matrix, layout: Layout) -> Affine:
        model = _unwrapped(model)
        self.widest = max(self.widest, stored_per_row(sample))
        if isinstance(model, OneVsRestClassifier):
            return Affine.stacked([self.scores(one, sample, layout) for one in model.estimators_])
        if isinstance(model, Pipeline):
            *steps, (_, last) = _steps(model)
            return self._through(steps, last, sample, layout)
        return (_declared if hasattr(model, "coef_") else _probed)(model, sample, layout)

    def _through(
        self,
        steps: list[tuple[str, BaseEstimator]],
        last: BaseEstimator,
        sample: Matrix,
        layout: Layout,
    ) -> Affine:
        if not steps:
            return self.scores(last, sample, layout)
        (name, step), *later = steps
        self.widest = max(self.widest, stored_per_row(sample))
        result = _on_given_rows(step.transform, sample, layout)
        try:
            transformed = numbers_from(lambda: result, sample.shape[0])
            scores = self._through(later, last, transformed, Layout.of(result))
            transform = partial(call, step.transform, layout)
            return compose(scores, transform, dense(sample), _settings(step), bool(layout.sparse))
        except NotAffine as reason:
            raise SpecError(
                f"audit sees through affine steps only, and the step {name!r} "
                f"({type(step).__name__}) {reason}. Let the adversary act after it: pass the rest "
                "of the pipeline as the model, and the rows that it gets as X. For the last step "
                "alone, that is audit(model[-1], adversary, model[:-1].transform(X), y)."
            ) from reason.__cause__


def _on_given_rows(method: Callable[[object], object], sample: Matrix, layout: Layout) -> object:
    """These rows are the user's own, so an error says that they do not suit the model."""
    try:
        return method(layout.holding(sample))
    except ValueError as error:
        raise SpecError(
            f"The model does not take this X. Pass the columns that it was fitted on, in that "
            f"order. It says: {error}"
        ) from error


def _unwrapped(model: BaseEstimator) -> BaseEstimator:
    """The estimator that does the work of a frozen one, or of a parameter search."""
    if isinstance(model, FrozenEstimator):
        return _unwrapped(model.estimator)
    return _unwrapped(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _steps(pipeline: Pipeline, prefix: str = "") -> list[tuple[str, BaseEstimator]]:
    """The steps that do something, with those of nested pipelines in their place."""
    steps = []
    for name, step in pipeline.steps:
        if type(inner := _unwrapped(step)) is Pipeline:
            steps += _steps(inner, f"{prefix}{name}__")
        elif hasattr(step, "transform") or hasattr(inner, "classes_"):
            steps.append((prefix + name, step))
    return steps


def _settings(step: BaseEstimator) -> Array:
    """The numbers among a step's parameters. One may be a code, such as -999 for a gap."""
    values = _unwrapped(step).get_params().values() if hasattr(step, "get_params") else ()
    numbers = np.unique([float(value) for value in values if isinstance(value, Real)])
    return numbers[np.abs(numbers) < np.finfo(np.float32).max ** 0.5]  # so that none overflows


def _declared(model: BaseEstimator, sample: Matrix, layout: Layout) -> Affine:
    """The scores that ``coef_`` and ``intercept_`` stand for."""
    name = type(model).__name__
    # With three classes there are three pairs, so the shape of coef_ does not give this away.
    if hasattr(model, "n_support_") and len(model.classes_) > 2:
        raise SpecError(
            f"{name} votes between pairs of classes, so it has no score for each class. Use "
            f"LinearSVC, or OneVsRestClassifier({name}(...))."
        )
    W = np.atleast_2d(dense(model.coef_))
    if sample.shape[1] != W.shape[1]:
        raise SpecError(f"X has {sample.shape[1]} features, but the model takes {W.shape[1]}.")
    if hasattr(model, "decision_function"):
        _on_given_rows(model.decision_function, sample, layout)
    intercept = dense(getattr(model, "intercept_", 0.0)) + np.zeros(len(W))
    # It may work in float32, or add up support vectors that nearly cancel.
    return Affine(W, intercept, SINGLE * np.abs(W), SINGLE * np.abs(intercept))


def _probed(model: BaseEstimator, sample: Matrix, layout: Layout) -> Affine:
    """The scores of a classifier without ``coef_``, such as one that selects features first."""
    if hasattr(model, "decision_function") and hasattr(model, "predict"):
        count = as_matrix(_on_given_rows(model.decision_function, sample, layout)).shape[1]
        same = Affine(np.eye(count), np.zeros(count), np.zeros((count, count)), np.zeros(count))
        score = partial(call, model.decision_function, layout)
        with suppress(NotAffine):
            return compose(same, score, dense(sample), _settings(model), bool(layout.sparse))
    raise SpecError(
        f"audit needs a linear classifier, and this {type(model).__name__} has no coef_, and no "
        "affine decision_function. In place of a kernel, make features with Nystroem, and audit a "
        "linear model on those."
    )
