"""The adversaries that have closed forms and dedicated trainers, as plain numbers."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits

Kind = Literal[
    "norm", "square", "covariance", "wasserstein", "wasserstein2", "ball", "intervals", "budgets"
]


def dual_exponent(p: float) -> float:
    """The ``q`` with ``1/p + 1/q = 1``."""
    return 1.0 if p == math.inf else math.inf if p == 1 else p / (p - 1)


@dataclass(frozen=True, eq=False)
class Units:
    """A change of variables: only the ``noisy`` columns move, and their ``measure`` is bounded.

    That is a factor for each of those columns, or an invertible matrix.
    """

    noisy: Array
    measure: Array

    def measured(self, moves: Array) -> Array:
        """The noisy part of ``moves`` ``(..., d)``, as the bound sees it."""
        part = moves[..., self.noisy]
        return part * self.measure if self.measure.ndim == 1 else part @ self.measure.T

    def moves(self, measured: Array) -> Array:
        """The moves that are measured so."""
        moves = np.zeros((*measured.shape[:-1], len(self.noisy)))
        if self.measure.ndim == 1:
            moves[..., self.noisy] = measured / self.measure
        else:
            moves[..., self.noisy] = measured @ np.linalg.inv(self.measure).T
        return moves

    def weights(self, W: Array) -> Array:
        """The weights ``(k, d)`` on measured columns that give the same scores as ``W``."""
        new, part = W.copy(), W[:, self.noisy]
        diagonal = self.measure.ndim == 1
        new[:, self.noisy] = part / self.measure if diagonal else part @ np.linalg.inv(self.measure)
        return new

    def weights_back(self, W: Array) -> Array:
        """The inverse of `weights`."""
        new, part = W.copy(), W[:, self.noisy]
        new[:, self.noisy] = part * self.measure if self.measure.ndim == 1 else part @ self.measure
        return new

    def same(self, other: "Units | None") -> bool:
        if other is None:
            return False
        return np.array_equal(self.noisy, other.noisy) and np.array_equal(
            self.measure, other.measure
        )


@dataclass(frozen=True)
class Family:
    """What a spec turned out to be, whatever its class or spelling.

    Below, ``δ`` is ``xbar - x`` in the ``units``, if there are any.

    ================ ==================================================================
    ``norm``         ``E δ = 0`` and ``E ‖δ‖_p <= sigma``
    ``square``       ``E δ = 0`` and ``E ‖δ‖₂² <= sigma``
    ``covariance``   ``E δ = 0`` and ``E δδᵀ ⪯ sigma * matrix``
    ``wasserstein``  pooled ``E ‖δ‖_p <= sigma``
    ``wasserstein2`` pooled ``E ‖δ‖₂² <= sigma``
    ``ball``         ``‖δ‖_p <= sigma`` surely
    ``intervals``    finite ``limits``, with no budget or a pooled one on ``Σ_j c_j |δ_j|``
    ``budgets``      any other ``limits``
    ================ ==================================================================

    ``sigma`` is a number or, unless it is pooled, an array with one number per row. The last two
    kinds have no use for it.
    """

    kind: Kind
    sigma: float | Array = 1.0
    p: float = 2.0
    matrix: Array | None = None
    units: Units | None = None
    limits: Limits | None = None

    @property
    def q(self) -> float:
        """The exponent of the dual norm."""
        return dual_exponent(self.p)

    @property
    def unbiased(self) -> bool:
        """For a family without ``limits``: whether ``E δ = 0``."""
        return self.kind in ("norm", "square", "covariance")

    @property
    def row_sigma(self) -> Array | None:
        """Each row's ``sigma``, if that varies."""
        return self.sigma if isinstance(self.sigma, np.ndarray) and self.sigma.ndim else None

    def take(self, rows: Array | slice) -> "Family":
        """The family of some of the rows."""
        sigma = self.sigma if self.row_sigma is None else self.row_sigma[rows]
        return replace(self, sigma=sigma, limits=self.limits and self.limits.take(rows))
