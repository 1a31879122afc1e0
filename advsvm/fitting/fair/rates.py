"""Rates of positive predictions by group, and the gap between them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rates:
    """Rows sorted into cells, one for each group within each stratum.

    Parity has a single stratum, and separation has one for each true label. Groups are compared
    within a stratum only.
    """

    cell: np.ndarray  # (n,), stratum * groups + group
    counts: np.ndarray  # (n,), the weight of each row
    totals: np.ndarray  # (strata, groups), the weight of each cell

    def of(self, positive: np.ndarray) -> np.ndarray:
        """The mean of ``positive`` over each cell, with shape ``(strata, groups)``."""
        sums = np.bincount(self.cell, self.counts * positive, self.totals.size)
        return sums.reshape(self.totals.shape) / self.totals

    def gap(self, positive: np.ndarray) -> float:
        """The largest difference between the rates of two groups in one stratum."""
        return float(np.ptp(self.of(positive), axis=1).max())

    def slopes(self, prices: np.ndarray) -> np.ndarray:
        """The gradient of ``sum(prices * self.of(positive))`` in ``positive``."""
        return self.counts * (prices / self.totals).ravel()[self.cell]

    def by_threshold(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each threshold that splits the scores, clear of rounding, and the gap it gives."""
        order = np.argsort(-scores)
        scores, cell, counts = scores[order], self.cell[order], self.counts[order]
        cuts = np.flatnonzero(-np.diff(scores) > 1e-8 * np.abs(scores).max())
        gaps = np.zeros(len(cuts))
        for stratum, totals in enumerate(self.totals):
            low, high = np.ones(len(cuts)), np.zeros(len(cuts))
            for index, total in enumerate(totals, stratum * len(totals)):
                rate = np.cumsum(counts * (cell == index))[cuts] / total
                low, high = np.minimum(low, rate), np.maximum(high, rate)
            gaps = np.maximum(gaps, high - low)
        return (scores[cuts] + scores[cuts + 1]) / 2, gaps
