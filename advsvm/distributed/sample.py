"""A training set on Dask workers, known to the caller only through sums over its blocks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from advsvm.certify.families.comparison import disagreement
from advsvm.distributed.blocks import ONE_AT_A_TIME, Block, Workers, read_blocks, size_of
from advsvm.distributed.rows import Bundle, DaskRows, bundle, footprint
from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.spec.structure import recognise
from advsvm.trainers.rows import MemoryRows


class Census:
    """The blocks of ``X`` and ``y``, held on the workers, and what each label amounts to.

    ``totals`` is the sample weight of each of the ``labels``, and ``counts`` its weighted rows.
    """

    def __init__(self, X: Any, y: Any, weights: Any, row_data: Any) -> None:
        self.workers = Workers()
        held = self.workers.hold(read_blocks(X, y, weights, row_data))
        tallies = self.workers.collect(_tally, held)
        self.n_features = X.shape[1]
        self.blocks = [block for block, tally in zip(held, tallies) if tally.rows]
        self.tallies = [tally for tally in tallies if tally.rows]
        if not self.blocks:
            raise SpecError("X has no rows.")
        seen = np.concatenate([tally.labels for tally in self.tallies])
        self.labels, position = np.unique(seen, return_inverse=True)
        self.totals = np.bincount(position, np.concatenate([t.totals for t in self.tallies]))
        self.counts = np.bincount(position, np.concatenate([t.counts for t in self.tallies]))


class DaskSample:
    """What a dedicated trainer needs of the rows, with each label's weight times its factor."""

    embedded = False  # the rows are the user's own, not a kernel's factor

    def __init__(self, census: Census, factors: np.ndarray) -> None:
        self.census, self.factors = census, factors
        present = census.totals * factors > 0
        self.classes = census.labels[present]
        self.size = float(max(census.totals @ factors, census.counts[present].sum()))
        self.per_row: Adversary | None = None  # set when sigma varies over the rows

    def rows(self, family: Family | None = None) -> DaskRows:
        """The rows as a dedicated solver takes them. Each block finds its own ``sigma``."""
        census, K = self.census, len(self.classes)
        encode = partial(_encode, census.labels, self.factors, self.classes, self.per_row)
        sizes = [footprint(tally.size, tally.rows, K) for tally in census.tallies]
        return DaskRows(census.workers, census.workers.map(encode, census.blocks), sizes, K)

    def shares(self) -> np.ndarray:
        """Each class's share of the weight."""
        totals = self.census.totals * self.factors
        return totals[totals > 0] / totals.sum()

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The weighted mean and variance of each column."""
        moments = partial(_moments, self.census.labels, self.factors)
        parts = self.census.workers.collect(moments, self.census.blocks)
        weights, means, variances = (np.array(part) for part in zip(*parts))
        shares = weights / weights.sum()
        return shares @ means, shares @ (variances + (means - shares @ means) ** 2)

    def family(self, adversary: Adversary) -> Family:
        """The adversary's family, which every block must agree on, apart from ``sigma``."""
        census = self.census
        found = census.workers.collect(partial(_family, adversary), census.blocks)
        first = found[0]
        alike = None not in found and all(
            (f.kind, f.p) == (first.kind, first.p) and np.array_equal(f.matrix, first.matrix)
            for f in found
        )
        varies = alike and np.ptp([f.sigma for f in found]) > 0
        if not alike or varies and first.kind == "wasserstein":
            raise SpecError(
                f"{adversary!r} has no dedicated solver, and its compiled program needs every row "
                "in one place. On Dask arrays use MeanNorm, MeanSquare, Covariance, Wasserstein "
                "of order 1 or a spec of the same structure. Otherwise, put sup_expectation in "
                "the sites of consensus, or fit on X.compute()."
            )
        self.per_row = adversary if varies else None
        return replace(first, sigma=float(first.sigma[0]))

    def disagreement(self, adversary: Adversary, family: Family) -> str | None:
        """Why the constraints as written may not be that family on some block, or None."""
        compare = partial(_disagreement, adversary, family, self.per_row)
        return next(filter(None, self.census.workers.collect(compare, self.census.blocks)), None)


@dataclass(frozen=True)
class _Tally:
    rows: int
    size: int
    labels: np.ndarray
    totals: np.ndarray
    counts: np.ndarray


def _tally(block: Block) -> _Tally:
    try:
        labels, y = np.unique(block.y, return_inverse=True)
    except TypeError as error:
        raise SpecError(f"y must hold labels of one type, with none missing ({error}).") from error
    totals, counts = np.bincount(y, block.weights), np.bincount(y, block.weights > 0)
    return _Tally(len(y), size_of(block.X), labels, totals, counts)


def _weights(labels: np.ndarray, factors: np.ndarray, block: Block) -> np.ndarray:
    return block.weights * factors[np.searchsorted(labels, block.y)]


def _moments(labels: np.ndarray, factors: np.ndarray, block: Block) -> tuple:
    """The block's weight, and the mean and variance of its columns."""
    X, weights = block.X, _weights(labels, factors, block)
    shares = weights / (weights.sum() or 1.0)
    mean = shares @ X
    squares = shares @ X.power(2) - mean**2 if sp.issparse(X) else shares @ (X - mean) ** 2
    return weights.sum(), mean, np.maximum(squares, 0.0)


def _recognise(adversary: Adversary, block: Block) -> Family | None:
    with ONE_AT_A_TIME:
        return recognise(adversary, block.X.shape[1], block.row_data, block.X)


def _family(adversary: Adversary, block: Block) -> Family | None:
    """The block's family, with the least and the greatest ``sigma`` in place of them all."""
    found = _recognise(adversary, block)
    return found and replace(found, sigma=(np.min(found.sigma), np.max(found.sigma)))


def _own_sigma(per_row: Adversary | None, block: Block) -> np.ndarray | None:
    """Each row's ``sigma``, if that varies."""
    found = None if per_row is None else _recognise(per_row, block)
    return None if found is None else np.broadcast_to(found.sigma, block.weights.shape)


def _disagreement(
    adversary: Adversary, family: Family, per_row: Adversary | None, block: Block
) -> str | None:
    sigma = _own_sigma(per_row, block)
    family = family if sigma is None else replace(family, sigma=sigma)
    with ONE_AT_A_TIME:
        return disagreement(adversary, family, block.X, block.row_data)


def _encode(
    labels: np.ndarray,
    factors: np.ndarray,
    classes: np.ndarray,
    per_row: Adversary | None,
    block: Block,
) -> Bundle:
    X, weights, sigma = block.X, _weights(labels, factors, block), _own_sigma(per_row, block)
    kept = slice(None) if weights.all() else np.flatnonzero(weights)
    y, sigma = np.searchsorted(classes, block.y[kept]), None if sigma is None else sigma[kept]
    return bundle(MemoryRows(X[kept], y, len(classes), weights[kept], sigma).chunks, len(classes))
