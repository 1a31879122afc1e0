"""The checker of one training problem: minimise the weighted mean worst-case loss under a family.

A trainer may call it as often as it likes, with any candidate. It reads only the rows, and keeps
the best lower bound itself, so no number that a trainer computed reaches a certificate.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from advsvm.certify.families import ridge
from advsvm.certify.families.candidate import Classifier, Hints, Reply
from advsvm.certify.families.kernel import FeatureSpace
from advsvm.certify.families.kinds.table import proofs_for
from advsvm.certify.families.lower import Minorant
from advsvm.certify.families.moves import Moves
from advsvm.certify.families.pushes import Pushes
from advsvm.certify.families.rows import Rows, Survey
from advsvm.certify.families.upper import Loss, Scores
from advsvm.certify.families.whitening import Whitening, slope_in_units, weights_in_units
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Array, Interval


class Checker:
    """Bounds for the hinge or the log-loss, plus ``alpha/2`` times the squares of ``coef``.

    The log-loss needs a first moment or, with two classes, a support alone. With a ``kernel``,
    ``rows`` holds the identity matrix: each row stands for its own feature vector, and the kernel
    gives lengths to their combinations.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        rows: Rows,
        family: Family,
        log: bool = False,
        fit_intercept: bool = True,
        kernel: FeatureSpace | None = None,
        alpha: float = 0.0,
    ) -> None:
        self.whitening = None
        if family.matrix is not None:
            symmetric = (family.matrix + family.matrix.T) / 2
            family, self.whitening = replace(family, matrix=symmetric), Whitening.of(symmetric)
        self.rows, self.family, self.kernel = rows, family, kernel
        self.proofs = proofs_for(family)
        self.log, self.fit_intercept, self.alpha = log, fit_intercept, alpha
        self.survey = Survey.of(rows, family, may_centre=fit_intercept and kernel is None)
        self.lower = 0.0
        """The best bound on every model so far. No loss is negative."""
        self._last: tuple[Classifier, float] | None = None

    def upper(self, model: Classifier, hints: Hints | None = None) -> float:
        """No less than the objective of exactly this model."""
        if self._last is None or not _same(self._last[0], model):
            model = Classifier(model.coef.copy(), model.intercept.copy())
            try:
                bound = self._upper(model, hints or Hints())
            except np.linalg.LinAlgError:
                bound = np.inf
            self._last = model, np.inf if np.isnan(bound) else bound
        return self._last[1]

    def raise_lower(self, reply: Reply) -> float:
        """Keep what this reply proves about every model, if that is better; return the best."""
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            if self.survey.class_weights.all():  # the proofs take every class to have a row
                for bound in self._lower_bounds(reply):
                    self.lower = bound if self.lower < bound < np.inf else self.lower
        return self.lower

    @np.errstate(all="ignore")
    def _upper(self, model: Classifier, hints: Hints) -> float:
        family, (W, intercepts) = self.family, model.by_class()
        allowed = self.fit_intercept or not intercepts.any()
        if self.log and not self.proofs.takes_log_loss(len(W)):
            return np.inf
        if not (allowed and np.isfinite(W).all() and np.isfinite(intercepts).all()):
            return np.inf
        weights = Interval(W)
        exposed = self.proofs.exposed(weights, hints)
        if self.kernel is not None:
            weights, coordinates = self.kernel.values_and_coordinates(weights)
            if not exposed.exact:
                coordinates = self.kernel.values_and_coordinates(exposed)[1]
            exposed = Interval(coordinates)
        elif family.units is not None:
            exposed = weights_in_units(exposed, family.units)
        scores = Scores.of(weights, intercepts, self.survey.layout.centre)
        bound = self._mean_loss(Loss.without_noise(scores, self.log), exposed, hints)
        if self.alpha:
            penalty = ridge.value(self.alpha, Interval(model.coef), self.kernel)
            bound = (bound + penalty) * (1 + EPS)
        return bound

    def _mean_loss(self, loss: Loss, exposed: Interval, hints: Hints) -> float:
        rows, survey = self.rows, self.survey
        if survey.total_sigma > 0 and exposed.magnitude.any():
            total = self.proofs.total_loss(rows, survey, loss, exposed, hints)
        else:  # noise cannot change the loss
            total = loss.total(rows, survey)
        # No term is negative, so the errors of the two sums are relative ones.
        return float(total / survey.total_weight * (1 + 2 * survey.rounding))

    def _lower_bounds(self, reply: Reply) -> Iterator[float]:
        """Along a direction with no noise, nothing limits the weights, and no move can cancel a
        slope. The only allowance is made there: a slope that is zero to rounding counts as zero."""
        survey, family, guide = self.survey, self.family, reply.guide
        if family.limits is not None:
            yield from self._with_pushes(reply)
            return
        frozen = self._frozen()
        noisy = survey.total_sigma > 0 and (self.whitening is None or self.whitening.white.size > 0)
        same_columns = self.whitening is None and family.units is None and not self.alpha
        if survey.occupied is not None and same_columns:
            # An empty column has no slope, so the adversary need not move along it.
            survey = replace(survey, layout=replace(survey.layout, columns=survey.occupied))
            if guide is not None and self.proofs.guide_is_by_pair:
                guide = guide[:, survey.occupied]
        moves = self.proofs.moves(self.rows.n_classes, guide) if noisy else Moves()
        minorant = Minorant.of(self.rows, survey, self.log, reply.masses, moves)
        if self.alpha or not noisy:
            yield self._without_moves(minorant, 1.0)
        if not noisy:
            return
        if self.alpha and reply.model is not None:
            minorant = ridge.with_tangent(
                minorant, survey, self.alpha, reply.model, frozen, self.kernel
            )
        if frozen is not None and not minorant.is_flat(frozen, self.fit_intercept):
            return

        slope, surcharge = minorant.slope, 0.0
        if self.fit_intercept:
            slope, surcharge = minorant.without_intercepts(survey)
        if self.whitening is not None:
            slope = self.whitening.apply(slope)
        elif self.kernel is not None:
            slope = Interval(self.kernel.values_and_coordinates(slope)[1])
        elif family.units is not None:
            slope = slope_in_units(slope, family.units)
        yield minorant.bound(survey, moves.share(slope, minorant.sums, survey), surcharge)

    def _with_pushes(self, reply: Reply) -> Iterator[float]:
        """The reply's own moves are added, and nothing else is left to the adversary."""
        if reply.pushes is not None:
            minorant = Minorant.of(
                self.rows, self.survey, self.log, reply.masses, Pushes(reply.pushes)
            )
            yield self._without_moves(*Pushes.added(minorant, self.survey))

    def _without_moves(self, minorant: Minorant, share: float) -> float:
        """The slope must be zero to rounding, or else be paid for by the ridge."""
        if not self.alpha:
            flat = self.kernel is None and minorant.is_flat(None, self.fit_intercept)
            return minorant.bound(self.survey, share, 0.0) if flat else 0.0
        slope, surcharge = minorant.slope, 0.0
        if self.fit_intercept:
            slope, surcharge = minorant.without_intercepts(self.survey)
        charge = ridge.charge(self.alpha, slope, self.survey, self.kernel)
        value = float((Interval(np.array(minorant.value)) - charge).low)
        return replace(minorant, value=value).bound(self.survey, share, surcharge)

    def _frozen(self) -> Array | None:
        """The directions with no noise, as `Minorant.is_flat` takes them, or None for none."""
        if self.whitening is not None and self.whitening.frozen.size:
            return self.whitening.frozen
        units = self.family.units
        return None if units is None or units.noisy.all() else ~units.noisy


def constant_upper(rows: Rows, model: Classifier) -> float:
    """The mean hinge of a model with ``W = 0``, which is the same under every adversary."""
    return np.inf if model.coef.any() else Checker(rows, Family("norm", 0.0)).upper(model)


def _same(first: Classifier, second: Classifier) -> bool:
    same_weights = np.array_equal(first.coef, second.coef)
    return same_weights and np.array_equal(first.intercept, second.intercept)
