"""Coordinates in which the noise is round: a family's units, or a covariance's."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from advsvm.certify.budget import RANK_CUTOFF
from advsvm.certify.families.matrices import gram, least_eigenvalue_near_one, solve, transposed
from advsvm.spec.family import Units
from advsvm.spec.interval import EPS, Array, Interval


@dataclass(frozen=True, eq=False)
class Whitening:
    """Noise of covariance ``S`` spans the vectors ``v`` with ``v @ frozen == 0``.

    Among those, noise has a covariance of at most ``S`` if `apply` gives it at most ``I``.
    """

    white: Array
    frozen: Array
    root: Array
    """``S`` is about ``root @ root.T``. No proof relies on that."""
    inflation: float = 1.0
    """Makes up for the errors of ``white``."""

    @classmethod
    def of(cls, S: Array) -> "Whitening":
        """Cholesky's method with pivoting picks free coordinates, which determine the others."""
        d = len(S)
        units = np.sqrt(np.where(S.diagonal() > 0, S.diagonal(), 1.0))
        correlation = S / np.outer(units, units)
        triangle, pivots, rank, _ = lapack.dpstrf(correlation, tol=d * RANK_CUTOFF, lower=True)
        if not rank:
            return cls(np.zeros((d, 0)), np.eye(d), np.zeros((d, 0)))
        free, tied = pivots[:rank] - 1, pivots[rank:] - 1
        factor = np.tril(triangle[:, :rank]) * units[pivots - 1, None]
        inverse = solve_triangular(factor[:rank], np.eye(rank), lower=True, check_finite=False)

        # R S Rᵀ ⪰ λ I on the free coordinates gives S⁻¹ ⪯ Rᵀ R / λ there, whatever R is.
        least = least_eigenvalue_near_one(gram(Interval(inverse), S[np.ix_(free, free)]))
        white, frozen = np.zeros((d, rank)), np.zeros((d, d - rank))
        white[free] = inverse.T
        frozen[tied] = np.eye(d - rank)
        frozen[free] = -(factor[rank:] @ inverse).T
        root = factor[np.argsort(pivots)]
        return cls(white, frozen, root, float((1 + 2 * EPS) / np.sqrt(least)))

    def apply(self, vectors: Interval) -> Interval:
        """The rows of ``vectors`` in the white coordinates."""
        return (vectors @ self.white) * self.inflation


def slope_in_units(slope: Interval, units: Units) -> Interval:
    """A slope is a sum of rows, so it is measured like a move."""
    noisy = slope[:, units.noisy]
    return noisy * units.measure if units.measure.ndim == 1 else noisy @ units.measure.T


def weights_in_units(W: Interval, units: Units) -> Interval:
    """The weights that a measured move meets."""
    noisy = W[:, units.noisy]
    if units.measure.ndim == 1:
        return noisy / units.measure
    sizes = 2.0 ** np.round(np.log2(np.abs(units.measure).max(axis=0)))  # which divide exactly
    return transposed(solve(Interval((units.measure / sizes).T), transposed(noisy / sizes)))
