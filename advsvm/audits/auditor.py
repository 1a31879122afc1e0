"""The worst case of a linear model on rows in memory, along each of the routes."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from advsvm.api.evaluate import quiet_worst_case
from advsvm.audits.findings import Finding, combine, in_chunk
from advsvm.audits.linear_model import LinearModel
from advsvm.audits.routes import MOST_DENSE, ByScores, InChunks, Route, choose_route
from advsvm.audits.score_space import COVERS, ScoreSpace
from advsvm.certify.results import ByRow, Distribution, WorstCase
from advsvm.reformulate.prices import multiplier_of
from advsvm.solvers.options import Options, checked
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.arrays import Matrix, dense
from advsvm.spec.interval import Array
from advsvm.spec.losses import MaxAffine, misclassification, multiclass_hinge
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem, pose
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True)
class Auditor:
    """The ``model``'s "hinge" or "error" ``loss``, and the ``keywords`` for ``worst_case``."""

    model: LinearModel
    loss: str
    keywords: dict[str, Any]

    @property
    def options(self) -> Options:
        return checked(**self.keywords)

    def worst_case(
        self, adversary: Adversary, X: Matrix, y: Array, row_data: Array | None
    ) -> WorstCase:
        route = choose_route(adversary, X, row_data, len(self.model.classes))
        return self.along(route, adversary, X, y, row_data)

    def problem(self, adversary: Adversary, X: Matrix, y: Array) -> Problem:
        """One problem for all the rows, under a pooled budget."""
        route = choose_route(adversary, X, None, len(self.model.classes))
        if isinstance(route, ByScores):
            space = ScoreSpace.of(self.model, route.family, X, self.model.places(y))
            return pose(self._loss_in(space), space.adversary, space.points)
        return pose(self._loss_on(y), adversary, X)

    def along(
        self, route: Route, adversary: Adversary, X: Matrix, y: Array, row_data: ArrayLike | None
    ) -> WorstCase:
        """The worst case, by a route that was chosen for these rows."""
        notes = [self.model.covers]
        if isinstance(route, ByScores):
            result = self._by_scores(route, _Rows.kept(self, adversary, X, y, row_data))
            notes.append(COVERS)
        elif isinstance(route, InChunks):
            result = self._in_chunks(route, _Rows.kept(self, adversary, X, y, row_data))
        else:
            result = self.at_once(adversary, X, y, row_data)
        covers = "; ".join(filter(None, [result.certificate.covers, *notes])) or None
        return replace(result, certificate=replace(result.certificate, covers=covers))

    def at_once(
        self, adversary: Adversary, X: Matrix, y: Array, row_data: ArrayLike | None
    ) -> WorstCase:
        return quiet_worst_case(self._loss_on(y), adversary, X, row_data, **self.keywords)

    def _by_scores(self, route: ByScores, rows: "_Rows") -> WorstCase:
        family = route.family
        space = ScoreSpace.of(self.model, family, rows.X, self.model.places(rows.y))
        loss, adversary = self._loss_in(space), space.adversary
        small = quiet_worst_case(loss, adversary, space.points, family.row_sigma, **self.keywords)
        multipliers = rows.multipliers(route.constraints)
        if route.budget and (c := route.budget.constraint).moments:
            price, sigma = (
                np.reshape(v, (-1, 1, 1)) for v in (small.multipliers[-1], family.sigma)
            )
            prices = c.sign * multiplier_of(route.budget, price, sigma).reshape(-1, *c.slack.shape)
            multipliers[route.constraints.index(c)] = prices[0] if c.pooled else prices
        distributions = ByRow(len(rows.y), partial(_lifted, space, rows.X, small.distributions))
        return replace(small, distributions=distributions, multipliers=multipliers, _curves=None)

    def _in_chunks(self, route: InChunks, rows: "_Rows") -> WorstCase:
        found, values, n = [], [], len(rows.y)
        prices: dict[int, list[Array]] = {
            place: []
            for place, c in enumerate(route.constraints)
            if c.moments and n * c.slack.size <= MOST_DENSE
        }
        for start in range(0, n, route.count):
            with in_chunk(start):
                result = rows.worst_case(slice(start, start + route.count))
            found.append(Finding.of(result))
            values.append(result.values)
            for place, parts in prices.items():
                parts.append(result.multipliers[place])
        multipliers = rows.multipliers(route.constraints)
        for place, parts in prices.items():
            multipliers[place] = np.concatenate(parts)
        whole = combine(found, np.array([len(part) for part in values]), self.options.tol)
        return WorstCase(
            whole.bounds.upper,
            np.concatenate(values),
            whole.bounds,
            ByRow(n, rows.distribution),
            whole.attained,
            multipliers,
            whole.form,
            whole.scale,
        )

    def _loss_on(self, y: Array) -> Loss | MaxAffine:
        W, intercept, labels = self.model.W, self.model.intercept, self.model.places(y)
        if self.loss == "error":
            return misclassification(W, intercept, labels)
        return multiclass_hinge(W, labels, intercept=intercept)

    def _loss_in(self, space: ScoreSpace) -> Loss:
        return space.error() if self.loss == "error" else space.hinge()


@dataclass(frozen=True, eq=False)
class _Rows:
    """Sparse rows under an adversary. Unless it is pooled, any of them can be audited alone."""

    auditor: Auditor
    adversary: Adversary
    X: Matrix
    y: Array
    row_data: Array | None

    @classmethod
    def kept(
        cls, auditor: Auditor, adversary: Adversary, X: Matrix, y: Array, row_data: ArrayLike | None
    ) -> "_Rows":
        """With copies, since the user may change the originals before asking for a row."""
        data = None if row_data is None else np.array(row_data, float)
        return cls(auditor, deepcopy(with_current_values(adversary)), X.copy(), y.copy(), data)

    def worst_case(self, rows: slice) -> WorstCase:
        data = None if self.row_data is None else self.row_data[rows]
        return self.auditor.at_once(self.adversary, self.X[rows], self.y[rows], data)

    def distribution(self, row: int) -> Distribution | None:
        return self.worst_case(slice(row, row + 1)).distribution

    def multipliers(self, constraints: tuple[Constraint, ...]) -> list[ByRow[Array] | Array | None]:
        """Those of a mean are as large as the dense rows, so they too are made on request."""
        return [
            ByRow(len(self.y), partial(self._multiplier, place)) if c.moments else None
            for place, c in enumerate(constraints)
        ]

    def _multiplier(self, place: int, row: int) -> Array:
        return self.worst_case(slice(row, row + 1)).multipliers[place][0]


def _lifted(
    space: ScoreSpace, X: Matrix, small: Sequence[Distribution | None], row: int
) -> Distribution | None:
    if (found := small[row]) is None:
        return None
    return Distribution(dense(X[[row]]) + space.moves(row, found.points), found.weights)
