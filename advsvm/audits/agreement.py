"""Check that a whole model scores and predicts as the linear classifier that it was read as."""

from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator

from advsvm.audits.layouts import Layout
from advsvm.audits.probing import DOUBLE, ENTRIES_AT_ONCE, Affine, NotAffine, call, trial_rows
from advsvm.errors import SpecError
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.interval import Array

MOST_ROUNDING = 1e-3
"""Of the largest score, or of the hinge's margin. A model that rounds by more is a staircase."""

CLEARANCE = 4
"""A class is surely predicted if it leads by so many times the rounding of the scores."""

_REMEDY = (
    "so audit cannot tell what it predicts. Write its loss with MaxAffine, and call worst_case."
)


@dataclass(frozen=True)
class Agreement:
    """The ``model`` takes rows in a ``layout``, and should give its ``classes`` the ``scores``."""

    model: BaseEstimator
    layout: Layout
    scores: Affine
    classes: Array

    def check_on(self, X: Matrix, width: int) -> str | None:
        """Compare on all the data, where a row takes ``width`` numbers inside the model.

        Returns what a certificate covers, if the model rounds more than float64 does.
        """
        W, intercept = np.abs(self.scores.W), np.abs(self.scores.intercept)
        count, coarse, largest = max(ENTRIES_AT_ONCE // width, 1), 0.0, 1.0
        for start in range(0, X.shape[0], count):
            rows = X[start : start + count]
            misses = self._misses(rows, "on every row of X")
            beyond_double = misses > DOUBLE * (abs(rows) @ W.T + intercept)
            coarse = max(coarse, misses[beyond_double].max(initial=0))
            largest = max(largest, np.abs(self.scores(rows)).max())
        if coarse > MOST_ROUNDING * largest:
            raise SpecError(
                f"The model's scores are up to {coarse:.2g} away from an affine map of X, as when "
                "it works in float32 far from zero. Centre the features, or fit it in float64."
            )
        if not coarse:
            return None
        return f"the model without its own rounding, which moves scores by up to {coarse:.0e}"

    def check_beyond(self, sample: Array) -> None:
        """Compare at every distance from some rows of the data, and beside the ties."""
        rows = np.vstack([sample, trial_rows(sample), self._beside_ties(sample[0])])
        self._misses(rows, "beyond the data, where the adversary may move a row")
        if not hasattr(self.model, "predict"):
            return
        scores = self.scores(rows)
        second, first = np.sort(scores, axis=1)[:, -2:].T
        clear = first - second > CLEARANCE * self.scores.rounding(rows).max(axis=1)
        predicted = np.ravel(self.model.predict(self.layout.holding(rows)))
        if (predicted != self.classes[scores.argmax(axis=1)])[clear].any():
            raise SpecError(f"The model does not predict the class of highest score, {_REMEDY}")

    def _misses(self, rows: Matrix, where: str) -> Array:
        """How far the model's own scores are from ours. More than rounding is refused."""
        expected = self.scores(rows)
        if not hasattr(self.model, "decision_function"):
            return np.zeros_like(expected)
        try:
            own = dense(call(self.model.decision_function, self.layout, rows))
        except NotAffine as reason:
            raise SpecError(f"The model's decision_function {reason}, {_REMEDY}") from reason
        if own.shape[1] == 1:
            own = np.c_[np.zeros(len(own)), own]
        misses = np.abs(own - expected) if own.shape == expected.shape else np.array(np.inf)
        if not (misses <= self.scores.rounding(rows)).all():
            raise SpecError(
                f"The model's decision_function is not X @ coef_.T + intercept_ {where}, {_REMEDY}"
            )
        return misses

    def _beside_ties(self, x: Array) -> Array:
        """For each rival of the class that leads at ``x``, a row just on either side of a tie."""
        scores = self.scores(x)
        slopes, leads = self.scores.W - self.scores.W[scores.argmax()], scores.max() - scores
        rivals = slopes.any(axis=1)
        directions = slopes[rivals] / np.vecdot(slopes, slopes)[rivals, None]
        ties = x + leads[rivals, None] * directions
        steps = 2 * CLEARANCE * self.scores.rounding(ties).max(axis=1, keepdims=True) * directions
        rows = np.vstack([ties + steps, ties - steps])
        return rows[np.isfinite(rows).all(axis=1)]
