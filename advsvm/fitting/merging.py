"""Merge equal rows, in an order that depends on their values alone.

A weight of 2 and a repeated row then reach a trainer as the very same arrays, and so do two
shuffles of one data set. The fits agree to the last digit, even where the optimum is not unique.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from advsvm.spec.arrays import Matrix

_BLOCK = 1 << 15  # entries handled at a time, so that temporaries stay in the cache


def distinct_rows(tables: Sequence[Matrix]) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows that are equal in every table.

    Each table is a numeric array, or a CSR matrix without duplicate entries, with ``n`` rows.
    Returns ``first``, the position of one row from each group, and ``group``, of shape ``(n,)``,
    each row's place in ``first``.
    """
    n = tables[0].shape[0]
    tables = [table if sparse.issparse(table) else table.reshape(n, -1) for table in tables]
    keys = np.zeros(n, dtype=np.uint64)
    for table in tables:
        keys = _scramble(keys + _hash(table))
    order = np.argsort(keys)
    keys = keys[order]

    # Equal keys only nominate rows: a collision must not merge rows that differ.
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    for table in tables:
        repeats = repeats[_equal(table, order[repeats], order[repeats - 1])]
    starts = np.ones(n, dtype=bool)
    starts[repeats] = False
    group = np.empty(n, dtype=np.intp)
    group[order] = np.cumsum(starts) - 1
    return np.minimum.reduceat(order, np.flatnonzero(starts)), group


def _hash(table: Matrix) -> np.ndarray:
    """One integer per row. Integer sums are exact, so dense and sparse rows hash alike."""
    n, d = table.shape
    factors = _scramble(np.arange(1, d + 1, dtype=np.uint64)) | np.uint64(1)
    if not isinstance(table, np.ndarray):
        return sparse.csr_array((_bits(table.data), table.indices, table.indptr), (n, d)) @ factors
    step = max(1, _BLOCK // max(d, 1))
    return np.concatenate([_bits(table[i : i + step]) @ factors for i in range(0, n, step)])


def _bits(values: np.ndarray) -> np.ndarray:
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # the sum turns -0.0 into 0.0
    # Round numbers differ in their high bits only, and a product would push those out.
    bits ^= bits >> np.uint64(32)
    return bits


def _scramble(keys: np.ndarray) -> np.ndarray:
    for _ in range(2):
        keys = keys * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def _equal(table: Matrix, these: np.ndarray, those: np.ndarray) -> np.ndarray:
    if not len(these):
        return np.ones(0, dtype=bool)
    if sparse.issparse(table):
        return np.diff((table[these] != table[those]).indptr) == 0
    step = max(1, _BLOCK // max(table.shape[1], 1))
    blocks = (slice(i, i + step) for i in range(0, len(these), step))
    return np.concatenate([(table[these[b]] == table[those[b]]).all(axis=1) for b in blocks])
