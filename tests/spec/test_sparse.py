"""Our light sparse matrices, against dense arithmetic."""

import numpy as np
import pytest
import scipy.sparse as sp

from advsvm.spec.sparse import MANY_TERMS, Sparse, stacked, total


def integers(seed, *shape):
    """Small integers, so that sums are exact and some cancel. The second row is empty."""
    dense = np.random.default_rng(seed).integers(-1, 2, shape).astype(float)
    dense[1] = 0
    return dense


def assert_holds(matrix, dense):
    """The entries are exactly those that are not zero, in order."""
    row, col = dense.nonzero()
    assert matrix.shape == dense.shape
    assert np.array_equal(matrix.row, row) and np.array_equal(matrix.col, col)
    assert np.array_equal(matrix.data, dense[row, col])
    assert np.array_equal(matrix.tocsr().toarray(), dense)


@pytest.mark.parametrize("kind", [np.array, sp.csr_array, sp.csc_array, sp.coo_array])
def test_reading(kind):
    assert_holds(Sparse.read(kind(integers(0, 5, 4))), integers(0, 5, 4))


@pytest.mark.parametrize("copies", [1, MANY_TERMS])
def test_entries_at_one_place_are_added_up(copies):
    row, col, data = np.tile([[1, 0, 1, 0, 0], [0, 1, 0, 0, 0], [1, 2, 3, 4, -4]], copies)
    assert_holds(Sparse.of(row, col, 1.0 * data, (2, 2)), copies * np.array([[0, 2], [4, 0]]))


@pytest.mark.parametrize("size", [4, 30])
def test_products_on_either_side_of_the_switch_to_scipy(size):
    A, B = integers(0, size + 1, size), integers(1, size, size + 2)
    assert ((abs(A) @ abs(B)).sum() > MANY_TERMS) == (size == 30)
    assert_holds(Sparse.read(A) @ Sparse.read(B), A @ B)
    assert_holds(Sparse.zeros(2, size) @ Sparse.read(B), np.zeros((2, size + 2)))


@pytest.mark.parametrize("height", [6, MANY_TERMS])
def test_sums_and_stacks_of_unequal_widths(height):
    A, B = integers(0, height, 3), integers(1, height, 5)
    both, padded = [Sparse.read(A), -Sparse.read(B)], np.pad(A, [(0, 0), (0, 2)])
    assert_holds(total(both), padded - B)
    assert_holds(stacked(both), np.vstack([padded, -B]))


def test_rows():
    A, rows = integers(0, 6, 5), np.array([5, 1, 0, 5])
    assert_holds(Sparse.read(A).take(rows), A[rows])
    assert np.array_equal(Sparse.read(A).row_lengths(), np.linalg.norm(A, axis=1))
