"""The checker of one training problem: minimise the weighted mean worst-case loss under a family.

A trainer may call it as often as it likes, with any candidate. It reads only the rows, and keeps
the best lower bound itself, so no number that a trainer computed reaches a certificate.
"""

from dataclasses import replace

import numpy as np

from advsvm.certify.families.candidate import Classifier, Maximiser, Reply
from advsvm.certify.families.kernel import FeatureSpace
from advsvm.certify.families.lower import Minorant
from advsvm.certify.families.moves import Moves, moves_of
from advsvm.certify.families.rows import Rows, Survey
from advsvm.certify.families.upper import Scores, upper_bound
from advsvm.certify.families.whitening import Whitening
from advsvm.spec.family import Family
from advsvm.spec.interval import Interval


class Checker:
    """Bounds for the hinge, or for the log-loss under a first moment.

    With a ``kernel``, ``rows`` holds the identity matrix: each row stands for its own feature
    vector, and the kernel gives lengths to their combinations.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        rows: Rows,
        family: Family,
        log: bool = False,
        fit_intercept: bool = True,
        kernel: FeatureSpace | None = None,
    ) -> None:
        self.whitening = None
        if family.matrix is not None:
            symmetric = (family.matrix + family.matrix.T) / 2
            family, self.whitening = replace(family, matrix=symmetric), Whitening.of(symmetric)
        self.rows, self.family, self.kernel = rows, family, kernel
        self.log, self.fit_intercept = log, fit_intercept
        self.survey = Survey.of(rows, family, may_centre=fit_intercept and kernel is None)
        self.lower = 0.0
        """The best bound on every model so far. No loss is negative."""
        self._last: tuple[Classifier, float] | None = None

    def upper(self, model: Classifier, maximiser: Maximiser | None = None) -> float:
        """No less than the objective of exactly this model."""
        if self._last is None or not _same(self._last[0], model):
            model = Classifier(model.coef.copy(), model.intercept.copy())
            try:
                bound = self._upper(model, maximiser)
            except np.linalg.LinAlgError:
                bound = np.inf
            self._last = model, np.inf if np.isnan(bound) else bound
        return self._last[1]

    def raise_lower(self, reply: Reply) -> float:
        """Keep what this reply proves about every model, if that is better; return the best."""
        try:
            bound = self._lower(reply)
        except np.linalg.LinAlgError:
            bound = 0.0
        if self.lower < bound < np.inf:
            self.lower = bound
        return self.lower

    @np.errstate(all="ignore")
    def _upper(self, model: Classifier, maximiser: Maximiser | None) -> float:
        W, intercepts = model.by_class()
        allowed = self.fit_intercept or not intercepts.any()
        if not (allowed and np.isfinite(W).all() and np.isfinite(intercepts).all()):
            return np.inf
        weights = Interval(W)
        if self.kernel is not None:
            weights, W = self.kernel.values_and_coordinates(weights)
        scores = Scores.of(weights, intercepts, self.survey.layout.centre)
        return upper_bound(self.rows, self.survey, self.family, self.log, scores, W, maximiser)

    @np.errstate(all="ignore")
    def _lower(self, reply: Reply) -> float:
        survey, whitening = self.survey, self.whitening
        if not survey.class_weights.all():  # the proofs take every class to have a row
            return 0.0
        noisy = survey.total_sigma > 0 and (whitening is None or whitening.white.size > 0)
        guide = reply.guide
        if survey.occupied is not None and whitening is None:
            # An empty column has no slope, so the adversary need not move along it.
            survey = replace(survey, layout=replace(survey.layout, columns=survey.occupied))
            if guide is not None and self.family.kind == "wasserstein":
                guide = guide[:, survey.occupied]
        moves = moves_of(self.family, self.rows.n_classes, guide) if noisy else Moves()
        minorant = Minorant.of(self.rows, survey, self.log, reply.masses, moves)

        # Along a direction with no noise, nothing limits the weights, and nothing can cancel a
        # slope. The only allowance is made here: a slope that is zero to rounding counts as zero.
        if not noisy:
            flat = self.kernel is None and minorant.is_flat(None, self.fit_intercept)
            return minorant.bound(survey, 1.0, 0.0) if flat else 0.0
        frozen = None if whitening is None else whitening.frozen
        if frozen is not None and frozen.size and not minorant.is_flat(frozen, self.fit_intercept):
            return 0.0

        slope, surcharge = minorant.slope, 0.0
        if self.fit_intercept:
            slope, surcharge = minorant.without_intercepts(survey)
        if whitening is not None:
            slope = whitening.apply(slope)
        if self.kernel is not None:
            slope = Interval(self.kernel.values_and_coordinates(slope)[1])
        return minorant.bound(survey, moves.share(slope, minorant.sums, survey), surcharge)


def constant_upper(rows: Rows, model: Classifier) -> float:
    """The mean hinge of a model with ``W = 0``, which is the same under every adversary."""
    return np.inf if model.coef.any() else Checker(rows, Family("norm", 0.0)).upper(model)


def _same(first: Classifier, second: Classifier) -> bool:
    same_weights = np.array_equal(first.coef, second.coef)
    return same_weights and np.array_equal(first.intercept, second.intercept)
