"""More features than rows: under a Euclidean adversary, the best weights lie in the rows' span.

Dense rows are simply rotated into their span. Sparse rows would fill in, so there the weights of
the light columns, ``w = X'a``, are held as ``(a, Xw)``. That has ``2n`` entries however many
columns there are, can be added and scaled like ``w``, and gives inner products as ``w·v = a·Xv``.
The few heavy columns keep weights of their own: they would make ``XX'`` ill-conditioned.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.spec.arrays import Matrix
from advsvm.trainers.design import Design, column_squares, shifted
from advsvm.trainers.jit import kernel
from advsvm.trainers.rows import MemoryRows
from advsvm.trainers.space import Space


class SpanDesign(Design):
    """The products with sparse rows, for models ``(a, Xw, heavy weights, intercept)``."""

    def __init__(self, heavy: np.ndarray, X: Matrix, bias: float) -> None:
        super().__init__(X[:, heavy], bias)
        light = sp.csc_array(X[:, ~heavy])
        counts = np.diff(light.indptr)
        self.n, self.shared = X.shape[0], light[:, counts > 1]
        self.own = light[:, counts == 1].power(2).sum(axis=1)  # such columns only add to a diagonal
        self.lengths = light.power(2).sum(axis=1)

    def scores(self, V: np.ndarray) -> np.ndarray:
        return super().scores(V[:, 2 * self.n :]) + V[:, self.n : 2 * self.n].T

    def gradient(self, R: np.ndarray, totals: np.ndarray) -> np.ndarray:
        image, columns = self.own[:, None] * R, self.shared
        _gram_product(columns.indptr, columns.indices, columns.data, R, image)
        out = np.empty((len(totals), 2 * self.n + self.X.shape[1] + 1))
        return np.concatenate([R.T, image.T, super().gradient(R, totals)], axis=1, out=out)

    def tied(self, faces: np.ndarray) -> tuple[Design, np.ndarray | slice]:
        return self, slice(None)  # every row holds a part of the model

    def diagonal(self, weights: np.ndarray) -> np.ndarray:
        """The span has no axes, so one typical eigenvalue stands for its diagonal."""
        typical = self.lengths @ weights**2 / (weights.sum() + 1e-300)
        return np.append(np.full(2 * self.n, typical), super().diagonal(weights))


class SpanSpace(Space):
    """The models of `SpanDesign`. The rows must form one chunk."""

    has_axes = False

    def __init__(self, rows: MemoryRows, fit_intercept: bool) -> None:
        super().__init__(rows, fit_intercept)
        self.X = shifted(rows.whole.X, self.shift)
        self.n = n = self.X.shape[0]
        squares = column_squares(self.X, rows.whole.weights / self.total)
        # A column is heavy if it outweighs a typical eigenvalue of the lighter ones' XX'.
        lighter = np.sort(squares)[: -(n // 4 + 1)]
        self.heavy = squares > max(lighter.sum() / n, lighter[-1])
        self.design = partial(SpanDesign, self.heavy)
        light = np.sqrt(squares[~self.heavy].sum() / n) or 1.0
        self.scale = np.concatenate([np.full(2 * n, light), self.scale[:-1][self.heavy], [1.0]])
        self.mean = np.zeros_like(self.scale)
        self.mean[2 * n : -1] = (rows.whole.weights / self.total @ self.X)[self.heavy] * self.bias

    def weights(self, W: np.ndarray) -> np.ndarray:
        """The weights of the features themselves."""
        weights = np.ascontiguousarray(W[:, : self.n] @ self.X)
        weights[:, self.heavy] = W[:, 2 * self.n :]
        return weights

    def model(self, V: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """The model with ``V``'s heavy weights and intercepts, and light weights ``mix @ X``."""
        model = self.design(self.X, self.bias).gradient(
            np.ascontiguousarray(mix.T), np.zeros(len(V))
        )
        model[:, 2 * self.n :] = V[:, np.append(self.heavy, True)]
        return model

    def own_squares(self, w: np.ndarray) -> np.ndarray:
        return np.append(np.zeros(2 * self.n), w[2 * self.n :] ** 2)

    def cross(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        n = self.n
        return U[:, :n] @ V[:, n : 2 * n].T + U[:, 2 * n :] @ V[:, 2 * n :].T

    def inner(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        n = self.n
        return np.vecdot(U[:, :n], V[:, n : 2 * n]) + np.vecdot(U[:, 2 * n :], V[:, 2 * n :])

    def dot(self, U: np.ndarray, V: np.ndarray) -> float:
        return float(self.inner(U, V).sum())


@kernel
def _gram_product(
    starts: np.ndarray, rows: np.ndarray, data: np.ndarray, R: np.ndarray, out: np.ndarray
) -> None:
    """Add ``XX'R`` to ``out`` column by column, so that ``X'R`` is never stored."""
    K = R.shape[1]
    w = np.empty(K)
    for j in range(len(starts) - 1):
        for k in range(K):
            w[k] = 0.0
        for entry in range(starts[j], starts[j + 1]):
            i, x = rows[entry], data[entry]
            for k in range(K):
                w[k] += x * R[i, k]
        for entry in range(starts[j], starts[j + 1]):
            i, x = rows[entry], data[entry]
            for k in range(K):
                out[i, k] += x * w[k]
