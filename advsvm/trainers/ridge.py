"""The ridge ``alpha/2 ‖coef‖²``, in the coordinates of a run."""

import numpy as np

from advsvm.trainers.space import Space


class Ridge:
    """``coef`` is the weights in the user's units, and with several classes less their mean."""

    def __init__(self, alpha: float, space: Space) -> None:
        self.alpha, self.space = alpha, space
        self.diagonal = np.append(np.full(len(space.scale) - 1, alpha), 0.0)
        self.matrix: np.ndarray | None = None
        """The Hessian on one class's weights, if that is more than its ``diagonal``."""
        units = space.units
        if alpha and units is not None:
            noisy, measure = np.flatnonzero(units.noisy), units.measure
            if measure.ndim == 1:
                self.diagonal[noisy] *= measure**2
            else:
                self.matrix = np.diag(self.diagonal)
                self.matrix[np.ix_(noisy, noisy)] = alpha * measure @ measure.T
                self.diagonal = self.matrix.diagonal()

    def gradient(self, V: np.ndarray) -> np.ndarray:
        """This is also the Hessian times ``V``."""
        V = V - V.mean(axis=0) if len(V) > 1 else V
        return V * self.diagonal if self.matrix is None else V @ self.matrix

    def add_hessian(self, H: np.ndarray) -> None:
        """Add to ``H``, of shape ``(k, d + 1, k, d + 1)``."""
        k = len(H)
        centring = np.eye(k) - (1 / k if k > 1 else 0)
        if self.matrix is None:
            np.einsum("jaka->jka", H)[:] += centring[:, :, None] * self.diagonal
        else:
            H += centring[:, None, :, None] * self.matrix[:, None]
