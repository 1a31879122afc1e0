"""Sparse matrices that cost little to make.

SciPy checks each new matrix, which takes far longer than the arithmetic on a small one, and one
small problem makes hundreds. These are plain lists of entries, with only the operations we need.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array

MANY_TERMS = 2000
"""A sum or a product with more terms is left to SciPy, whose loops then repay its checks."""


@dataclass(slots=True, eq=False)
class Sparse:
    """The entries ``data`` at ``(row, col)``, in order of row and then column, each place once."""

    row: Array
    col: Array
    data: Array
    shape: tuple[int, int]

    __array_ufunc__ = None  # so that `number * matrix` is left to this class

    @classmethod
    def of(cls, row: Array, col: Array, data: Array, shape: tuple[int, int]) -> "Sparse":
        """From entries in any order. Those at one place are added up, and zeros are left out."""
        place = row.astype(np.int64, copy=False) * shape[1] + col
        if not (place[1:] > place[:-1]).all():
            if len(data) > MANY_TERMS:
                return cls.read(sp.csr_array((data, (row, col)), shape))
            order = place.argsort(kind="stable")
            place, first = place[order], np.ones(len(place), bool)
            first[1:] = place[1:] != place[:-1]
            kept = order[first]
            row, col, data = row[kept], col[kept], np.bincount(first.cumsum() - 1, data[order])
        return cls(row, col, data, shape).without_zeros()

    @classmethod
    def read(cls, matrix: Array | sp.sparray) -> "Sparse":
        """From an array, or from any of SciPy's formats."""
        if isinstance(matrix, np.ndarray):
            row, col = matrix.nonzero()
            return cls(row, col, matrix[row, col], matrix.shape)
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        row = np.arange(matrix.shape[0]).repeat(matrix.indptr[1:] - matrix.indptr[:-1])
        col = matrix.indices.astype(int, copy=False)
        return cls(row, col, matrix.data, matrix.shape).without_zeros()

    @classmethod
    def zeros(cls, height: int, width: int) -> "Sparse":
        return cls(np.zeros(0, int), np.zeros(0, int), np.zeros(0), (height, width))

    @classmethod
    def identity(cls, height: int, width: int) -> "Sparse":
        """The identity of that height, with columns of zeros after it."""
        every = np.arange(height)
        return cls(every, every, np.ones(height), (height, width))

    def tocsr(self) -> sp.csr_array:
        return sp.csr_array((self.data, self.col, self.starts()), self.shape)

    def counts(self) -> Array:
        """How many entries each row has."""
        return np.bincount(self.row, minlength=self.shape[0])

    def starts(self) -> Array:
        """The first entry of each row, and then the number of entries."""
        starts = np.zeros(self.shape[0] + 1, int)
        starts[1:] = self.counts().cumsum()
        return starts

    def row_lengths(self) -> Array:
        """The Euclidean norm of each row."""
        return np.sqrt(np.bincount(self.row, self.data**2, self.shape[0]))

    def only(self, keep: Array) -> "Sparse":
        """The matrix with some of its entries."""
        return Sparse(self.row[keep], self.col[keep], self.data[keep], self.shape)

    def without_zeros(self) -> "Sparse":
        return self if self.data.all() else self.only(self.data != 0)

    def with_data(self, data: Array) -> "Sparse":
        """The matrix with other numbers in the same places, less those that are zero."""
        return Sparse(self.row, self.col, data, self.shape).without_zeros()

    def entries_of(self, rows: Array) -> tuple[Array, Array]:
        """The entries of those rows: for each, its row's place among them, and its own number."""
        counts = self.counts()
        ends, counts = counts.cumsum()[rows], counts[rows]
        place = np.arange(len(rows)).repeat(counts)
        return place, np.arange(len(place)) + (ends - counts.cumsum())[place]

    def take(self, rows: Array) -> "Sparse":
        """The rows with those numbers, which may repeat."""
        row, entry = self.entries_of(rows)
        return Sparse(row, self.col[entry], self.data[entry], (len(rows), self.shape[1]))

    def __neg__(self) -> "Sparse":
        return Sparse(self.row, self.col, -self.data, self.shape)

    def __rmul__(self, factor: float) -> "Sparse":
        return self.with_data(factor * self.data)

    @np.errstate(all="ignore")
    def __matmul__(self, other: "Sparse") -> "Sparse":
        if len(self.data) > MANY_TERMS or other.counts()[self.col].sum() > MANY_TERMS:
            product = self.tocsr() @ other.tocsr()
            product.sort_indices()
            return Sparse.read(product)
        left, right = other.entries_of(self.col)
        terms, shape = self.data[left] * other.data[right], (self.shape[0], other.shape[1])
        return Sparse.of(self.row[left], other.col[right], terms, shape)


def total(matrices: Sequence[Sparse]) -> Sparse:
    """The sum of matrices of one height. The narrower ones are filled up with zeros."""
    if len(matrices) == 1:
        return matrices[0]
    shape = matrices[0].shape[0], _width(matrices)
    if sum(len(matrix.data) for matrix in matrices) > MANY_TERMS:
        first, *others = (replace(matrix, shape=shape).tocsr() for matrix in matrices)
        return Sparse.read(sum(others, first))
    row = np.concatenate([matrix.row for matrix in matrices])
    col = np.concatenate([matrix.col for matrix in matrices])
    data = np.concatenate([matrix.data for matrix in matrices])
    return Sparse.of(row, col, data, shape)


def stacked(matrices: Sequence[Sparse]) -> Sparse:
    """The matrices one below the other. The narrower ones are filled up with zeros."""
    rows, height = [], 0
    for matrix in matrices:
        rows.append(height + matrix.row)
        height += matrix.shape[0]
    col = np.concatenate([matrix.col for matrix in matrices])
    data = np.concatenate([matrix.data for matrix in matrices])
    return Sparse(np.concatenate(rows), col, data, (height, _width(matrices)))


def _width(matrices: Sequence[Sparse]) -> int:
    return max(matrix.shape[1] for matrix in matrices)
