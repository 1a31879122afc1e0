"""What a trainer hands to the checker. None of it is trusted: a wrong value only widens the gap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from advsvm.certify.families.rows import Chunk
from advsvm.spec.interval import Array


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model as an estimator stores it: one row of ``coef`` and one ``intercept`` for each class.

    Two classes have a single row, the second class's less the first's. With a kernel, ``coef`` has
    a column for each training row.
    """

    coef: Array
    intercept: Array

    def by_class(self) -> tuple[Array, Array]:
        """Weights ``(K, d)`` and intercepts ``(K,)``. Halving rounds nothing."""
        if len(self.coef) > 1:
            return self.coef, self.intercept
        halves = np.array([-0.5, 0.5])
        return halves[:, None] * self.coef, halves * self.intercept


@dataclass(frozen=True, eq=False)
class Reply:
    """A strategy of the adversary, from which the lower bound is proved.

    ``masses(chunk)`` is ``(n, K)``: for each row, the probability that the adversary plays for
    each class. ``guide`` says how it should move the rows, in terms that each file of
    ``kinds/`` defines for itself.

    Under `Limits` there are ``pushes(chunk)`` instead, ``(n, K, d)``: each mass times its move. A
    ridge is bounded by its tangent at ``model``.
    """

    masses: Callable[[Chunk], Array]
    guide: Array | None = None
    pushes: Callable[[Chunk], Array] | None = None
    model: Classifier | None = None


Maximiser: TypeAlias = Callable[[Array, Array, Array], Array]
"""Proposes the adversary's best masses ``(n, K)`` against one model, under a second moment.

It gets each row's pieces ``(n, K)``, the weights' geometry, and each row's ``sigma``. The geometry
is their squared distances ``(K, K)`` for ``square``, and their positions ``(K, K - 1)`` for
``covariance``.
"""


class RowDuals(NamedTuple):
    """Under `Limits`: the Lagrangian ``loss - beta·δ + Σ prices (bound - cost)`` of each row.

    ``prices`` has an array for each budget, with a line for each row. A piece's Lagrangian should
    be largest at its ``moves`` ``(n, K, d)``, where a norm or a ball has the slopes ``radial``.
    """

    moves: Array
    beta: Array
    prices: tuple[Array, ...]
    radial: Array | None


@dataclass(frozen=True, eq=False)
class Hints:
    """What makes the upper bound on one model tight. Each family reads only its own."""

    maximiser: Maximiser | None = None
    centre: Array | None = None
    """``norm``: that of the smallest ball round the rows of ``coef``, if it is not zero."""
    price: float = 1.0
    """``wasserstein2``: that of the whole budget."""
    duals: Callable[[Chunk], RowDuals | None] | None = None


NEGLIGIBLE_MASS = 1e-60
"""Smaller masses are dropped, so that no product of a few of them underflows."""


def on_simplex(masses: Array) -> Array:
    """Any ``(n, K)`` numbers as ``n`` probability vectors, in the columns of a ``(K, n)`` array.

    The vectors that a proof speaks of are the exact quotients. Each entry here is within a relative
    ``K * EPS`` of its own. A row with no positive entry gives NaN, and so no bound.
    """
    kept = np.array(masses.T, dtype=float, order="C")
    kept[kept < NEGLIGIBLE_MASS] = 0.0
    kept /= kept.sum(axis=0)
    return kept
