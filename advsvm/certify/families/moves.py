"""How much of its budget the adversary needs to cancel a slope.

If the adversary moves row ``i`` by ``δ_ik`` when it plays for class ``k``, with mean zero, it adds
``Σ_i weight_i p_ik δ_ik`` to row ``k`` of the slope. Each kind's `Moves` shows that moves exist
which cancel the slope *exactly*, and bounds their cost from above. It never has to write them down.
"""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.families.matrices import (
    row_lengths,
    solve,
)
from advsvm.certify.families.rows import Block, Chunk, Sums, Survey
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


@dataclass(frozen=True, eq=False)
class PairMoves(Moves):
    """With no bound on the mean, all rows with label ``k`` that play for class ``j < k`` move by
    ``sigma z_jk``, and those that play the other way by its negative.

    That adds ``Aᵀ (links z)`` to the slope, where ``A`` has a row ``e_j - e_k`` for each pair, and
    a pair's link is the weighted ``sigma`` of that mass. The ``directions`` are a guess at ``z``.
    Differences of potentials, from a system in the links' Laplacian, cancel what they leave.
    """

    p: float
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
        free = all_but_one_of_each_group(sums["flows"], laplacian.diagonal())
        if not free.any():  # no mass leaves any label, so the slope is zero
            return 0.0
        rounding = survey.rounding + K * EPS
        system = Interval(laplacian, rounding * np.abs(laplacian))[free][:, free]
        leftover = slope + Interval(A.T * by_pair, rounding * np.abs(A.T) * by_pair) @ z
        potentials, linked = solve(system, leftover[free]), by_pair > 0
        sizes = row_lengths(z[linked] - A[linked][:, free] @ potentials, self.p)
        return self.spent(sizes, by_pair[linked], survey.total_weight, rounding)

    def spent(self, sizes: Array, links: Array, total_weight: float, rounding: float) -> float:
        """The share, from each linked pair's ``‖z‖_p`` and its link, which has this rounding."""
        raise NotImplementedError


def all_but_one_of_each_group(flows: Array, degrees: Array) -> Array:
    """Mark the classes whose equations imply the others'.

    Both the slope and ``L u`` add up to zero over each group of classes that exchange mass. The
    class with the largest degree is left out, and its ``u_k`` is zero.
    """
    K = len(flows)
    joined = flows + flows.T + np.eye(K) > 0
    for _ in range((K - 2).bit_length()):  # each squaring doubles the length of the paths
        joined = joined @ joined
    return np.where(joined, degrees, -1.0).argmax(axis=1) != np.arange(K)
