"""The training objective of a two-class model in closed form, with its gradient.

With ``h = 1 - y * score``, and ``w`` the difference of the two classes' weights in the family's
units, it is the ridge plus:

=============== =========================================
``norm``        ``loss + sigma * ‖w‖_q / 2``
``wasserstein`` ``loss + sigma * ‖w‖_q``
``square``      ``(sqrt(sigma * ‖w‖² + h²) + h) / 2``
``covariance``  ``(sqrt(sigma * wᵀ matrix w + h²) + h) / 2``
=============== =========================================
"""

import math
from dataclasses import dataclass

import numpy as np

from advsvm.spec.family import Family

KINDS = ("norm", "wasserstein", "square", "covariance")


@dataclass(frozen=True)
class BinaryObjective:
    """The weighted mean worst-case loss, for labels ``signs`` in {-1, +1}."""

    family: Family
    loss: str
    signs: np.ndarray
    weights: np.ndarray
    alpha: float

    def __call__(
        self, w: np.ndarray, scores: np.ndarray, blur: float = 0.0
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the value and its partial derivatives in ``w`` and in ``scores``.

        ``blur`` rounds the hinge's corner, over a width of about that many margins.
        """
        units, ridge = self.family.units, self.alpha / 2 * w @ w
        exposed = w if units is None else units.weights(w[None])[0] * units.noisy
        value, pull, slopes = self._loss(exposed, scores, blur)
        pull = pull if units is None else units.moves(pull[units.noisy])
        return value + ridge, pull + self.alpha * w, slopes

    def _loss(
        self, w: np.ndarray, scores: np.ndarray, blur: float
    ) -> tuple[float, np.ndarray, np.ndarray]:
        family, margins = self.family, self.signs * scores
        variance, penalty, pull = 0.0, 0.0, np.zeros_like(w)
        if family.kind in ("norm", "wasserstein"):
            strength = np.sum(self.weights * family.sigma) / (2 if family.kind == "norm" else 1)
            length, direction = _norm(w, family.q)
            penalty, pull = strength * length, strength * direction
        else:
            stretched = w if family.matrix is None else family.matrix @ w
            variance = family.sigma * max(w @ stretched, 0.0)
        if self.loss == "log":
            odds = np.exp(-np.abs(margins))  # three times as fast as logaddexp and expit
            losses = np.log1p(odds) - np.minimum(margins, 0)
            slopes = 0.5 - np.copysign(1 / (1 + odds) - 0.5, margins)
        else:
            root = np.sqrt(variance + blur**2 + (1 - margins) ** 2)
            losses = (root + 1 - margins) / 2
            root = np.maximum(root, 1e-150)
            slopes = losses / root
            if family.kind in ("square", "covariance"):
                pull = self.weights @ (family.sigma / root) / 2 * stretched
        return float(self.weights @ losses + penalty), pull, -self.weights * self.signs * slopes


def _norm(w: np.ndarray, q: float) -> tuple[float, np.ndarray]:
    """The q-norm and a subgradient."""
    largest = np.abs(w).max()
    if not largest:
        return 0.0, np.zeros_like(w)
    length = float(largest * np.linalg.norm(w / largest, q))
    if q == math.inf:
        return length, np.sign(w) * (np.abs(w) == largest) / np.sum(np.abs(w) == largest)
    return length, np.sign(w) * (np.abs(w) / length) ** (q - 1)
