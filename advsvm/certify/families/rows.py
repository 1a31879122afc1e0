"""How the checker reads the training rows: block by block, wherever they live."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeAlias

import numpy as np
import scipy.sparse as sp

from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Family
from advsvm.spec.interval import EPS, Array
from advsvm.spec.limits import Limits

Sums: TypeAlias = dict[str, Any]

BLOCK_ROWS = 2048
"""A sum over the rows is formed in blocks, which bounds its rounding by their length and number."""

BLOCK_ENTRIES = 2**16
"""Of the moves of one block, so that the arrays that are made from them stay in the cache."""

FAR_FROM_ZERO = 0.97
"""A column is centred if its squared mean is this share of its mean square. It is then nearly
full, so sparse rows stay sparse."""

MOSTLY_OCCUPIED = 0.7
"""Below this share of occupied columns, it pays to copy sparse rows without the others."""


class Chunk(Protocol):
    """Rows ``X``, labels in ``0 … K-1``, weights, and what the family says of each row."""

    X: Matrix
    y: Array
    weights: Array
    sigma: Array | None
    limits: Limits | None


class Rows(Protocol):
    """A data set in chunks."""

    n_classes: int

    def reduce(self, function: Callable[..., Sums], *args: Any) -> Sums:
        """Fold ``function(chunk, *args)`` over the chunks with `combine`."""


def combine(left: Sums, right: Sums) -> Sums:
    """Add two results key by key, except that keys that start with ``max_`` take the maximum."""
    return {
        key: np.maximum(value, right[key]) if key.startswith("max_") else value + right[key]
        for key, value in left.items()
    }


@dataclass(frozen=True, eq=False)
class Block:
    """The rows ``span`` of a chunk, less the centre. ``labels`` is one-hot, of shape ``(K, n)``."""

    span: slice
    X: Matrix
    labels: Array
    weights: Array
    sigma: Array
    limits: Limits | None


@dataclass(frozen=True, eq=False)
class Layout:
    """What a pass needs to cut a chunk into blocks. It is small, and travels to the workers."""

    n_classes: int
    sigma: float | None
    """That of every row, or None if each has its own."""
    centre: Array | None = None
    """Taken from every row, so that a large mean does not swamp the rounding of the rest."""
    columns: Array | None = None
    """If given, the only columns that are read."""
    block_rows: int | None = None
    """A limit on a block's rows, where each has a move for every class and column."""

    def fold(self, chunk: Chunk, function: Callable[..., Sums], *args: object) -> Sums:
        """Add up ``function(block, *args)`` over a chunk. Overflow shows in the result."""
        with np.errstate(all="ignore"):
            return reduce(combine, (function(block, *args) for block in self.blocks(chunk)))

    def blocks(self, chunk: Chunk) -> Iterator[Block]:
        """At least one block, which may be empty."""
        n = len(chunk.y)
        # A sparse block's results are as wide as a whole chunk's, so cutting it would not pay.
        size = BLOCK_ROWS if isinstance(chunk.X, np.ndarray) else max(n, 1)
        size = min(size, self.block_rows or size)
        classes = np.arange(self.n_classes)[:, None]
        sigma = np.full(n, self.sigma) if chunk.sigma is None else chunk.sigma
        for start in range(0, max(n, 1), size):
            span = slice(start, start + size)
            X = chunk.X if n <= size else chunk.X[span]
            X = centred(X, self.centre)
            X = X if self.columns is None else X[:, self.columns]
            labels = (chunk.y[span] == classes).astype(float)
            limits = chunk.limits and chunk.limits.take(span)
            yield Block(span, X, labels, chunk.weights[span], sigma[span], limits)


def centred(X: Matrix, centre: Array | None) -> Matrix:
    """The rows less the centre, at the cost of one rounding in each entry."""
    if centre is None:
        return X
    if isinstance(X, np.ndarray):
        return X - centre
    return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(centre[None])


@dataclass(frozen=True, eq=False)
class Survey:
    """The totals that every bound needs."""

    layout: Layout
    class_weights: Array
    total_weight: float
    total_sigma: float
    """The weighted sum of the rows' ``sigma``."""
    rounding: float
    """Bounds the error of a sum over the rows, relative to the sum of its terms' sizes."""
    occupied: Array | None
    """The columns of sparse rows that hold any entry, or None if nearly all do."""

    @classmethod
    def of(cls, rows: Rows, family: Family, may_centre: bool) -> "Survey":
        K = rows.n_classes
        sigma = float(family.sigma) if family.row_sigma is None else None
        most = None
        if family.limits is not None:
            most = max(BLOCK_ENTRIES // (K * len(family.limits.unbiased)), 1)
        sums = rows.reduce(Layout(K, sigma, block_rows=most).fold, _survey)
        total = float(sums["classes"].sum())
        mean = sums["sum"] / total
        far = mean**2 > FAR_FROM_ZERO * sums["squares"] / total
        centre = np.where(far, mean, 0.0) if may_centre and far.any() else None
        # A term has a few factors, of which a mass may be off by K roundings. It then meets one
        # rounding for each other row of its block, and one for each other block.
        operations = 3 * K + 8 + sums["max_rows"] + sums["blocks"]
        rounding = float(operations * EPS)
        filled = np.flatnonzero(sums["entries"])
        occupied = filled if 0 < len(filled) < MOSTLY_OCCUPIED * len(mean) else None
        layout = Layout(K, sigma, centre, block_rows=most)
        return cls(layout, sums["classes"], total, float(sums["sigma"]), rounding, occupied)


def _survey(block: Block) -> Sums:
    X, d = block.X, block.X.shape[1]
    return {
        "entries": np.ones(d) if isinstance(X, np.ndarray) else np.bincount(X.indices, minlength=d),
        "blocks": 1,
        "max_rows": len(block.weights),
        "classes": block.labels @ block.weights,
        "sigma": block.weights @ block.sigma,
        "sum": block.weights @ X,
        "squares": block.weights @ (X * X),
    }
