"""The only way the trainers touch data: run a function on every chunk and add up the results."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp

from advsvm.certify.families.rows import Sums, combine
from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Family
from advsvm.spec.limits import Limits

ENTRIES_PER_CHUNK = 2**20


@dataclass
class Chunk:
    """Some rows, possibly none, and the trainer's notes on them.

    ``X`` is ``(n, d)``, dense or CSR, and ``y`` holds labels in ``0 … K-1``. ``weights`` need not
    sum to one. ``sigma``, if given, replaces the family's, and so do ``limits``. None of them is
    ever written to. ``state`` may be emptied between any two calls, which costs only time.
    Its entries are replaced and never changed in place, so a shallow copy is a snapshot.
    ``first`` is the position of the first row, among rows in memory.
    """

    X: Matrix
    y: np.ndarray
    weights: Any = None
    sigma: np.ndarray | None = None
    limits: Limits | None = None
    state: dict[str, Any] = field(default_factory=dict)
    first: int = 0

    def __post_init__(self) -> None:
        if sp.issparse(self.X):
            self.X = sp.csr_array(self.X, dtype=float)
            if not self.X.has_canonical_format:
                self.X = self.X.copy()
                self.X.sum_duplicates()
        else:
            self.X = np.ascontiguousarray(self.X, dtype=float)
        # Private copies have one type and are writable, so each kernel is compiled once.
        self.y = np.array(self.y, dtype=np.intp)
        given = self.weights is not None
        self.weights = np.array(self.weights, dtype=float) if given else np.ones(len(self.y))
        if self.sigma is not None:
            self.sigma = np.array(self.sigma, dtype=float)


class Rows(Protocol):
    """A data set in chunks, wherever they live."""

    n_classes: int
    latency: float
    """Rough seconds per call of ``reduce`` on no data. The slower, the fewer calls are made."""

    def reduce(self, function: Callable[..., Sums], *args: Any) -> Sums:
        """Fold ``function(chunk, *args)`` over the chunks with `combine`, in a fixed order.

        The function and its arguments pickle, and neither they nor the result grow with the
        rows. Running a call twice on a chunk is harmless.
        """


class MemoryRows:
    """Rows in memory. The cuts depend on the data alone, so threads never change a sum."""

    latency = 0.0

    def __init__(
        self,
        X: Matrix,
        y: np.ndarray,
        n_classes: int,
        weights: np.ndarray | None = None,
        sigma: np.ndarray | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.whole = whole = Chunk(X, y, weights, sigma, limits)
        self.n_classes = n_classes = int(n_classes)
        self.pool: Executor | None = None
        n, d = whole.X.shape
        # A chunk's results have d or d² entries, and must stay small beside the chunk.
        count = min((whole.X.size + 4 * n * n_classes) // ENTRIES_PER_CHUNK, n // (3 * d + 1))
        cuts = np.linspace(0, n, max(count, 1) + 1).astype(int)
        self.chunks = [whole]
        if count > 1:
            self.chunks = [_cut(whole, start, stop) for start, stop in zip(cuts, cuts[1:])]

    def replace(self, **parts: Any) -> "MemoryRows":
        """The same rows with no state, and with another ``X`` or ``sigma`` if given."""
        kept = {
            name: getattr(self.whole, name) for name in ("X", "y", "weights", "sigma", "limits")
        }
        return MemoryRows(n_classes=self.n_classes, **kept | parts)

    def for_family(self, family: Family) -> "MemoryRows":
        """The same rows with no state, and with what the family says of each."""
        own = {"sigma": family.row_sigma, "limits": family.limits}
        return self.replace(**{name: part for name, part in own.items() if part is not None})

    def reduce(self, function: Callable[..., Sums], *args: Any) -> Sums:
        """Fold ``function(chunk, *args)`` over the chunks, on the threads of ``pool`` if set."""
        apply = map if self.pool is None else self.pool.map
        return reduce(combine, apply(lambda chunk: function(chunk, *args), self.chunks))


def _cut(whole: Chunk, start: int, stop: int) -> Chunk:
    span = slice(start, stop)
    sigma = None if whole.sigma is None else whole.sigma[span]
    limits = whole.limits and whole.limits.take(span)
    return Chunk(whole.X[span], whole.y[span], whole.weights[span], sigma, limits, first=start)
