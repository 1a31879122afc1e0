"""How much of its budget the adversary needs to cancel a slope, for each family.

If the adversary moves row ``i`` by ``δ_ik`` when it plays for class ``k``, with mean zero, it adds
``Σ_i weight_i p_ik δ_ik`` to row ``k`` of the slope. Each class below shows that moves exist which
cancel the slope *exactly*, and bounds their cost from above. It never has to write them down.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from advsvm.certify.families.matrices import (
    column_blocks,
    gram,
    largest_eigenvalue,
    row_lengths,
    row_sums,
    solve,
    squared_distances,
)
from advsvm.certify.families.rows import Block, Chunk, Sums, Survey
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Array, Interval


class Moves:
    """The moves of one family."""

    def on(self, chunk: Chunk) -> "Moves":
        """The moves of one chunk's rows."""
        return self

    def block_sums(self, block: Block, p: Array) -> Sums:
        """What `share` needs to know of these rows and their masses ``(K, n)``."""
        return {}

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        """No less than the multiple of the budget that cancels ``slope``, in white coordinates."""
        raise NotImplementedError


def moves_of(family: Family, n_classes: int, guide: Array | None) -> Moves:
    if family.kind == "norm":
        return NormMoves(family.p)
    if family.kind == "wasserstein":
        return WassersteinMoves(family.p, guide)
    if family.kind in ("ball", "wasserstein2"):
        return PairMoves(family.p, family.kind == "ball", guide)
    K = n_classes
    if family.kind == "square" or K == 2:
        distances = np.ones((K, K)) if guide is None else np.abs(guide)
        return VarianceMoves(distances * (1 - np.eye(K)))
    return CovarianceMoves(np.eye(K, K - 1) if guide is None else guide.reshape(K, K - 1))


@dataclass(frozen=True, eq=False)
class NormMoves(Moves):
    """The noise adds ``total_sigma * min_β max_k ‖w_k - β‖_q`` to the total loss.

    The slope's rows add up to zero, so ``|<slope, W>| <= Σ_k ‖slope_k‖_p max_k ‖w_k - β‖_q``.
    """

    p: float

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        cost = row_lengths(slope, self.p).sum()
        return cost / survey.total_sigma * (1 + 2 * survey.rounding)


@dataclass(frozen=True, eq=False)
class WassersteinMoves(Moves):
    """The noise adds ``total_sigma * max_jk ‖w_j - w_k‖_q`` to the total loss.

    Let ``A`` have a row ``e_j - e_k`` for each ``j < k``. If ``slope + AᵀT = 0``, then
    ``|<slope, W>| <= Σ_r ‖T_r‖_p max_jk ‖w_j - w_k‖_q``. Any ``transfers`` are made into such a
    ``T``, since ``AᵀA / K`` is the identity on rows that add up to zero. They are given for a total
    weight of 1, and columns that are left out are zero.
    """

    p: float
    transfers: Array | None

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        K, d = slope.shape
        first, second = np.nonzero(np.arange(K)[:, None] < np.arange(K))
        T = np.zeros((len(first), d))
        if self.transfers is not None:
            T[:, : self.transfers.shape[1]] = self.transfers * survey.total_weight
        A = np.eye(K)[first] - np.eye(K)[second]
        leftover = (slope + Interval(A.T) @ T) / K
        cost = 0.0
        for j in range(K - 1):  # a class at a time, since the rows may be very long
            repaired = leftover[j + 1 :] - leftover[j] + T[first == j]
            cost += row_lengths(repaired, self.p).sum()
        return cost / survey.total_sigma * (1 + 2 * survey.rounding)


@dataclass(frozen=True, eq=False)
class PairMoves(Moves):
    """With no bound on the mean, all rows with label ``k`` that play for class ``j < k`` move by
    ``sigma z_jk``, and those that play the other way by its negative.

    That adds ``Aᵀ (links z)`` to the slope, for ``A`` as above, where a pair's link is the weighted
    ``sigma`` of that mass. The ``directions`` are a guess at ``z``. Differences of potentials, from
    a system in the links' Laplacian, cancel what they leave. A ball needs ``‖z‖_p <= 1``, and
    playing less is no help. A pooled square spends the mean of ``links ‖z‖²`` times its budget.
    """

    p: float
    is_ball: bool
    directions: Array | None

    def block_sums(self, block: Block, p: Array) -> Sums:
        return {"links": block.labels @ (p * (block.weights * block.sigma)).T}

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        (K, d), links = slope.shape, sums["links"] + sums["links"].T
        first, second = np.nonzero(np.arange(K)[:, None] < np.arange(K))
        A, by_pair = np.eye(K)[first] - np.eye(K)[second], links[first, second]
        z = np.zeros((len(first), d))
        if self.directions is not None:
            z[:, : self.directions.shape[1]] = self.directions
        laplacian = (A.T * by_pair) @ A
        free = _all_but_one_of_each_group(sums["flows"], laplacian.diagonal())
        if not free.any():  # no mass leaves any label, so the slope is zero
            return 0.0
        rounding = survey.rounding + K * EPS
        system = Interval(laplacian, rounding * np.abs(laplacian))[free][:, free]
        leftover = slope + Interval(A.T * by_pair, rounding * np.abs(A.T) * by_pair) @ z
        potentials, linked = solve(system, leftover[free]), by_pair > 0
        sizes = row_lengths(z[linked] - A[linked][:, free] @ potentials, self.p)
        if self.is_ball:
            return 1.0 if sizes.max() <= 1 else np.inf
        return by_pair[linked] @ sizes**2 / survey.total_weight * (1 + 3 * rounding)


@dataclass(frozen=True, eq=False)
class VarianceMoves(Moves):
    """Each row moves by ``δ_k = t (u_k - Σ_j p_j u_j)``, for points ``u_k`` that all rows share.

    That costs ``t² Σ_{j<k} p_j p_k ‖u_j - u_k‖²``, and ``t`` is chosen to spend ``sigma`` if the
    squared distances were ``distances``. The moves add ``L u`` to the slope, where ``L`` is the
    Laplacian of the links ``Σ_i weight_i t_i p_ij p_ik``. So the ``u_k`` solve a linear system.
    """

    distances: Array

    def block_sums(self, block: Block, p: Array) -> Sums:
        variance = (p * (self.distances @ p)).sum(axis=0) / 2
        t = np.where(variance > 0, np.sqrt(block.sigma) / np.sqrt(variance), 0.0)
        return {"links": (p * (block.weights * t)) @ p.T}

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        links = sums["links"] * (1 - np.eye(len(self.distances)))
        degrees = links.sum(axis=1)
        free = _all_but_one_of_each_group(sums["flows"], degrees)
        if not free.any():  # no mass leaves any label, so the slope is zero
            return 0.0
        laplacian = (np.diag(degrees) - links)[free][:, free]
        system = Interval(laplacian, survey.rounding * np.abs(laplacian))
        products = reduce(add, (gram(solve(system, part[free])) for part in column_blocks(slope)))
        placed = np.eye(len(free))[:, free]  # the other points are zero
        needed = squared_distances(products.map(lambda G: placed @ G @ placed.T)).high
        linked = links > 0
        return (needed[linked] / self.distances[linked]).max() * (1 + 2 * survey.rounding)


def _all_but_one_of_each_group(flows: Array, degrees: Array) -> Array:
    """Mark the classes whose equations imply the others'.

    Both the slope and ``L u`` add up to zero over each group of classes that exchange mass. The
    class with the largest degree is left out, and its ``u_k`` is zero.
    """
    K = len(flows)
    joined = flows + flows.T + np.eye(K) > 0
    for _ in range((K - 2).bit_length()):  # each squaring doubles the length of the paths
        joined = joined @ joined
    return np.where(joined, degrees, -1.0).argmax(axis=1) != np.arange(K)


@dataclass(frozen=True, eq=False)
class CovarianceMoves(Moves):
    """Each row moves by ``δ_k = Qᵀ m_k``, for a matrix ``Q`` that all rows share.

    The row's ``m_k`` have ``K - 1`` entries, mean zero and a covariance of at most ``sigma I``.
    They would be its best moves if the weights were ``positions``. The moves add ``H Q`` to the
    slope, with ``H_k = Σ_i weight_i p_ik m_ik``, and take ``λ_max(Q Qᵀ)`` times the budget.
    """

    positions: Array

    def block_sums(self, block: Block, p: Array) -> Sums:
        p = p.T[:, :, None]  # (n, K, 1)
        arms = self.positions - p.mT @ self.positions
        left, _, right = np.linalg.svd(np.sqrt(p) * arms, full_matrices=False)
        m = np.where(p > 0, left @ right / np.sqrt(p), 0.0)
        # Centring m can only lower its second moment, which is about the identity.
        moment = Interval.rounded(p * m, len(self.positions) + 1).map(np.matrix_transpose) @ m
        t = np.sqrt(block.sigma / row_sums(moment).max(axis=1)) * (1 - 2 * EPS)
        weighted = (block.weights * t)[:, None, None] * p
        return {
            "pushes": (weighted * (m - p.mT @ m)).sum(axis=0),
            "push_terms": (weighted * (np.abs(m) + p.mT @ np.abs(m))).sum(axis=0),
        }

    def share(self, slope: Interval, sums: Sums, survey: Survey) -> float:
        pushes = Interval(sums["pushes"], survey.rounding * sums["push_terms"])
        # Both sides add up to zero over the classes, so the first equation follows from the rest.
        return largest_eigenvalue(gram(solve(pushes[1:], slope[1:])))
