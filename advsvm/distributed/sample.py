"""A training set on Dask workers, known to the caller only through sums over its blocks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from advsvm.certify.families.comparison import disagreement
from advsvm.distributed.blocks import Block, Workers, read_blocks, size_of
from advsvm.distributed.rows import Bundle, DaskRows, bundle, footprint
from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.spec.labels import NO_LABELS
from advsvm.spec.lock import ONE_AT_A_TIME
from advsvm.spec.recognition import NoFamily, recognise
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
    labels = NO_LABELS

    def __init__(self, census: Census, factors: np.ndarray) -> None:
        self.census, self.factors = census, factors
        present = census.totals * factors > 0
        self.classes = census.labels[present]
        self.size = float(max(census.totals @ factors, census.counts[present].sum()))
        self.shape = sum(tally.rows for tally in census.tallies), census.n_features
        self.reader: _Reader | None = None

    def rows(self, family: Family | None = None) -> DaskRows:
        """The rows as a dedicated solver takes them. Each block finds its part of the family."""
        census, K = self.census, len(self.classes)
        encode = partial(_encode, census.labels, self.factors, self.classes, self.reader)
        moves = self.shape[1] if family is not None and family.limits else 0
        sizes = [footprint(tally.size, tally.rows, K, moves) for tally in census.tallies]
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
        """The adversary's family. The blocks must agree on what is not said row by row."""
        census = self.census
        for reader in (_Reader(adversary, by_entry=False), _Reader(adversary, by_entry=True)):
            found = census.workers.collect(reader.outline, census.blocks)
            first = found[0]
            if isinstance(first, Family) and all(_alike(first, other) for other in found):
                varies = np.ptp([f.sigma for f in found]) > 0
                self.reader = reader if varies or first.limits else None
                return replace(first, sigma=float(np.min(first.sigma)))
            if not reader.by_entry and all(isinstance(other, NoFamily) for other in found):
                break
        reason = next((f.reason for f in found if isinstance(f, NoFamily)), "Its blocks differ")
        raise SpecError(
            f"{adversary!r} has no dedicated solver, and its compiled program needs every row in "
            f"one place. {reason}. Put sup_expectation in the sites of consensus, or fit on "
            "X.compute()."
        )

    def disagreement(self, adversary: Adversary, family: Family) -> str | None:
        """Why the constraints as written may not be that family on some block, or None."""
        compare = partial(_disagreement, adversary, family, self.reader)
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


@dataclass(frozen=True)
class _Reader:
    """Finds a block's own family."""

    adversary: Adversary
    by_entry: bool

    def __call__(self, block: Block) -> Family | NoFamily:
        with ONE_AT_A_TIME:
            return recognise(
                self.adversary, block.X.shape[1], block.row_data, block.X, by_entry=self.by_entry
            )

    def outline(self, block: Block) -> Family | NoFamily:
        """With the limits of one row, and the least and the greatest ``sigma``."""
        found = self(block)
        if isinstance(found, NoFamily):
            return found
        return replace(
            found.take(slice(1)), sigma=np.array([np.min(found.sigma), np.max(found.sigma)])
        )


def _alike(first: Family, other: Family | NoFamily) -> bool:
    if isinstance(other, NoFamily):
        return False
    if first.limits is not None:
        return other.limits is not None and bool(first.limits.pooled) == bool(other.limits.pooled)
    same_units = other.units is None if first.units is None else first.units.same(other.units)
    same_shape = (first.kind, first.p) == (other.kind, other.p) and same_units
    pooled = first.kind in ("wasserstein", "wasserstein2")
    same_budget = not pooled or np.ptp([first.sigma, other.sigma]) == 0
    return (
        same_shape
        and same_budget
        and np.array_equal(np.asarray(first.matrix), np.asarray(other.matrix))
    )


def _own(reader: _Reader | None, block: Block) -> Family | None:
    """The block's family, with a ``sigma`` for each row; or None if all blocks have the same."""
    found = None if reader is None else reader(block)
    if not isinstance(found, Family):
        return None
    return (
        found
        if found.limits
        else replace(found, sigma=np.broadcast_to(found.sigma, block.weights.shape))
    )


def _disagreement(
    adversary: Adversary, family: Family, reader: _Reader | None, block: Block
) -> str | None:
    family = _own(reader, block) or family
    with ONE_AT_A_TIME:
        return disagreement(adversary, family, block.X, block.row_data)


def _encode(
    labels: np.ndarray,
    factors: np.ndarray,
    classes: np.ndarray,
    reader: _Reader | None,
    block: Block,
) -> Bundle:
    X, weights, own = block.X, _weights(labels, factors, block), _own(reader, block)
    kept = slice(None) if weights.all() else np.flatnonzero(weights)
    rows = MemoryRows(X[kept], np.searchsorted(classes, block.y[kept]), len(classes), weights[kept])
    rows = rows if own is None else rows.for_family(own.take(kept))
    return bundle(rows.chunks, len(classes))
