"""The products with a chunk's features. A model is ``(k, d + 1)``, its intercepts last."""

import numpy as np
import scipy.sparse as sp

from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Units
from advsvm.trainers.jit import kernel

SMALL_PRODUCT = 2**19  # up to this many multiplications, BLAS does not copy its operands first
GRAM_ROWS = 1024  # so many rows are copied at a time, which keeps them in the cache


class Design:
    """Features ``X``, dense or CSR, and a last column equal to ``bias`` (1, or 0 for none)."""

    def __init__(self, X: Matrix, bias: float) -> None:
        self.X, self.bias = X, bias

    def scores(self, V: np.ndarray) -> np.ndarray:
        """``(n, k)`` scores, without the intercepts."""
        W = np.ascontiguousarray(V[:, :-1].T)
        if not isinstance(self.X, np.ndarray):
            return self.X @ W
        scores = np.empty((len(self.X), len(V)))
        for rows in self._slabs(len(V)):
            np.matmul(self.X[rows], W, out=scores[rows])
        return scores

    def gradient(self, R: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """The gradient in the model, from that in the scores and its column ``totals``."""
        if isinstance(self.X, np.ndarray):
            parts = (R[rows].T @ self.X[rows] for rows in self._slabs(len(totals), 256))
            product = sum(parts, np.zeros((len(totals), self.X.shape[1])))
        else:
            product = R.T @ self.X
        return np.concatenate([product, self.bias * totals[:, None]], axis=1)

    def tied(self, faces: np.ndarray) -> tuple["Design", np.ndarray | slice]:
        """Shrink to the rows on which classes tie; return the design and the rows."""
        rows = np.flatnonzero(np.count_nonzero(faces, axis=1) > 1)
        return Design(self.X[rows], self.bias), rows

    def face_product(self, U: np.ndarray, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Score with ``U``, centre each row's scores on its face of the simplex, and go back."""
        if isinstance(self.X, np.ndarray) and len(U) > 1:
            product = np.zeros_like(U)
            _face_product(self.X, self.bias, U, faces, weights, product)
            return product
        R = on_faces(self.scores(U) + self.bias * U[:, -1], faces, weights)
        return self.gradient(R, R.sum(axis=0))

    def diagonal(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of squares of each feature."""
        return column_squares(self.X, weights)

    def add_gram(self, rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
        """Add ``weight * xx'`` to ``out`` for each of ``rows``, the last column included."""
        if not isinstance(self.X, np.ndarray):
            X = sp.hstack([self.X[rows], np.full((len(rows), 1), self.bias)], format="csr")
            out += (X.T.multiply(weights) @ X).toarray()
            return
        for start in range(0, len(rows), GRAM_ROWS):
            shares = weights[start : start + GRAM_ROWS]
            A = np.empty((len(shares), len(out)))
            signed = _gather(self.X, self.bias, rows[start : start + GRAM_ROWS], shares, A)
            out += A.T @ (A * np.sign(shares)[:, None] if signed else A)

    def _slabs(self, k: int, least: int = 32) -> list[slice]:
        n, d = self.X.shape
        size = max(least, SMALL_PRODUCT // (k * d + 1))
        return [slice(start, start + size) for start in range(0, n, size)]


def on_faces(scores: np.ndarray, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's Hessian in its scores, times these. One score stands for the second of two."""
    if scores.shape[1] == 1:
        first, second = faces.T
        return scores * (weights * first * second / (first + second))[:, None]
    centred = scores - (np.vecdot(scores, faces) / faces.sum(axis=1))[:, None]
    return centred * (faces * weights[:, None])


@kernel
def _gather(X: np.ndarray, bias: float, rows: np.ndarray, w: np.ndarray, out: np.ndarray) -> bool:
    """Copy ``rows``, each times ``sqrt(|w|)``, and tell whether any ``w`` is negative."""
    d, signed = X.shape[1], False
    for a in range(len(rows)):
        row, root = rows[a], np.sqrt(abs(w[a]))
        for j in range(d):
            out[a, j] = root * X[row, j]
        out[a, d] = root * bias
        signed |= w[a] < 0
    return signed


@kernel
def _face_product(
    X: np.ndarray, bias: float, U: np.ndarray, faces: np.ndarray, w: np.ndarray, out: np.ndarray
) -> None:
    """Most faces hold two or three classes, and only those are scored."""
    (n, d), K = X.shape, len(U)
    scores = np.empty(K)
    for i in range(n):
        total, count = 0.0, 0.0
        for k in range(K):
            if faces[i, k]:
                score = bias * U[k, d]
                for j in range(d):
                    score += X[i, j] * U[k, j]
                scores[k] = score
                total += faces[i, k] * score
                count += faces[i, k]
        for k in range(K):
            if faces[i, k]:
                share = w[i] * faces[i, k] * (scores[k] - total / count)
                for j in range(d):
                    out[k, j] += share * X[i, j]
                out[k, d] += share * bias


def column_squares(X: Matrix, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of squares of each column."""
    if isinstance(X, np.ndarray):
        return np.einsum("i,ij,ij->j", weights, X, X)
    return weights @ X.power(2)


def shifted(X: Matrix, shift: np.ndarray) -> Matrix:
    """``X - shift``. Only columns that are nearly full have a shift, so sparse stays sparse."""
    if not shift.any():
        return X
    if sp.issparse(X):
        return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(shift[None])
    return X - shift


def in_units(X: Matrix, units: Units | None) -> Matrix:
    """The rows with their noisy columns as the adversary measures them, and the others as given."""
    if units is None:
        return X
    if units.measure.ndim == 1:
        factors = np.ones(len(units.noisy))
        factors[units.noisy] = units.measure
        return (
            X * factors if isinstance(X, np.ndarray) else X @ sp.diags_array(factors, format="csr")
        )
    mapped = X.copy() if isinstance(X, np.ndarray) else X.toarray()
    mapped[:, units.noisy] = units.measured(mapped)
    return mapped
