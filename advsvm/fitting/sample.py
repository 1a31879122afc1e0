"""A training set in memory, as the solvers take it."""

from dataclasses import dataclass, field

import numpy as np

from advsvm.certify.families.comparison import disagreement
from advsvm.certify.families.rows import BLOCK_ENTRIES
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Family
from advsvm.spec.labels import NO_LABELS, Labels
from advsvm.spec.recognition import NoFamily, recognise
from advsvm.spec.tracing import Constraint, trace
from advsvm.trainers.rows import MemoryRows, Rows


@dataclass(frozen=True)
class Sample:
    """The distinct training rows that have weight, in an order fixed by their values."""

    X: Matrix  # a copy, never the user's array
    y: np.ndarray  # positions in `classes`
    classes: np.ndarray
    counts: np.ndarray  # the sample weights, summed over equal rows
    weights: np.ndarray  # counts times class weights, scaled to sum to 1
    size: float  # how many observations the rows stand for
    index: np.ndarray  # where each row was in the user's X
    n_given: int  # how many rows that had
    row_data: np.ndarray | None
    groups: np.ndarray | None
    embedded: bool = False  # X holds arbitrary coordinates in a kernel's feature space
    labels: Labels = NO_LABELS  # of the user's X
    _traced: list[tuple[Adversary, tuple[Constraint, ...]]] = field(
        default_factory=list, init=False, repr=False
    )

    def rows(self, family: Family | None = None) -> Rows:
        """The rows as a dedicated solver takes them, with what the family says of each."""
        sigma, limits = (None, None) if family is None else (family.row_sigma, family.limits)
        return MemoryRows(self.X, self.y, len(self.classes), self.weights, sigma, limits)

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    @property
    def names(self) -> np.ndarray:
        """What the user calls each row."""
        return self.labels.rows(self.n_given)[self.index]

    def family(self, adversary: Adversary) -> Family | NoFamily:
        """What the adversary amounts to on these rows, or why it has no dedicated solver."""
        return recognise(adversary, self.X.shape[1], self.row_data, self.X, self._trace(adversary))

    def disagreement(self, adversary: Adversary, family: Family) -> str | None:
        """Why the constraints as written may not be that family, or None."""
        return disagreement(adversary, family, self.X, self.row_data, self._trace(adversary))

    def _trace(self, adversary: Adversary) -> tuple[Constraint, ...]:
        """Tracing takes a tenth of a small fit, so it is done once."""
        if not self._traced or self._traced[0][0] is not adversary:
            constraints = trace(adversary, self.X.shape[1:], self.row_data, self.labels)
            self._traced[:] = [(adversary, constraints)]
        return self._traced[0][1]

    def shares(self) -> np.ndarray:
        """Each class's share of the weight."""
        return np.bincount(self.y, self.weights)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The weighted mean and variance of each column."""
        return column_moments(self.X, self.weights)


def column_moments(X: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column, for weights that sum to 1, however far from 0."""
    mean = weights @ X
    if not isinstance(X, np.ndarray):
        stored = np.repeat(weights, np.diff(X.indptr))
        squares = np.bincount(X.indices, stored * (X.data - mean[X.indices]) ** 2, X.shape[1])
        full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
        zeros = np.where(full, 0, 1 - np.bincount(X.indices, stored, X.shape[1]))
        return mean, squares + np.maximum(zeros, 0) * mean**2
    step = max(1, BLOCK_ENTRIES // X.shape[1])
    blocks = (slice(i, i + step) for i in range(0, len(X), step))
    return mean, np.sum([weights[b] @ (X[b] - mean) ** 2 for b in blocks], axis=0)
