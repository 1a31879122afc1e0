"""Upper bounds on the loss of each row, given its pieces ``s`` of shape ``(K, n)``.

One piece of each row is zero. Under a second moment the loss is ``sup E max_k (s_k + w_k·δ)`` with
``E δ = 0``. Any centre ``β`` may then be taken from all ``w_k``, and the bounds come from
``a·b <= ‖a‖² / (2r) + r‖b‖² / 2``, which holds for any ``r > 0``. The masses that a `Maximiser`
proposes only serve to choose ``β`` and ``r``.
"""

import numpy as np

from advsvm.certify.families.candidate import Maximiser, on_simplex
from advsvm.certify.families.matrices import UNDERFLOW, least_eigenvalue_near_one
from advsvm.spec.interval import EPS, Array, Interval

ROOM = 1 + 2.0**-32
"""``r`` is raised by this factor, lest rounding in a piece far below zero decide the max."""


def hinge(s: Array, sigma: Array) -> Array:
    """With no noise."""
    return s.max(axis=0)


def log_loss(s: Array, sigma: Array) -> Array:
    """With no noise. The sum is between 1 and ``K``, so its logarithm has an absolute error."""
    top = s.max(axis=0)
    rest = np.log(np.exp(s - top).sum(axis=0))
    return (top + rest) * (1 + 4 * EPS) + 4 * len(s) * EPS


def two_pieces(variance: float, s: Array, sigma: Array) -> Array:
    """``(h + sqrt(h² + v)) / 2`` for the other piece ``h`` and the variance ``v`` of its noise.

    It is arranged so that nothing cancels.
    """
    h = s[0] + s[1]
    deviation = np.sqrt(sigma) * np.sqrt(variance)
    ratio = deviation / (np.hypot(h, deviation) + np.abs(h) + UNDERFLOW)
    return (np.maximum(h, 0) + deviation * ratio / 2) * (1 + 8 * EPS)


def under_variance(distances: Interval, maximiser: Maximiser, s: Array, sigma: Array) -> Array:
    """``r/2 + max_k s_k + sigma ‖w_k - β‖² / (2r)``, for ``E‖δ‖² <= sigma``.

    With ``β = Σ p_j w_j`` and the squared distances ``D``, ``‖w_k - β‖² = (D p)_k - pᵀD p / 2``.
    """
    high, low = distances.high, np.maximum(distances.low, 0.0)
    rounding = 4 * (len(s) + 2) * EPS
    p = on_simplex(maximiser(s.T, high, sigma))
    reach = high @ p
    r = ROOM * np.sqrt(sigma * (p * reach).sum(axis=0) / 2) + UNDERFLOW
    variance = (p * (low @ p)).sum(axis=0) / 2
    squares = reach * (1 + rounding) - variance * (1 - rounding)
    bound = _best_piece(s, squares * (sigma / (2 * r))) + r / 2
    # Far from the margin the masses are lost in rounding. There, take the r that levels the pieces.
    behind = s.max(axis=0) - s
    levelling = np.divide(sigma * squares, 2 * behind, out=np.zeros(s.shape), where=behind > 0)
    r = np.maximum(r, levelling.max(axis=0))
    bound = np.fmin(bound, _best_piece(s, squares * (sigma / (2 * r))) + r / 2)
    crude = s.max(axis=0) + np.sqrt(sigma * high.max())  # from Cauchy and Schwarz's inequality
    return np.fmin(bound, crude) * (1 + 4 * EPS)


def under_covariance(positions: Array, maximiser: Maximiser, s: Array, sigma: Array) -> Array:
    """The same along each of some axes ``V``, for weights ``positions`` and ``E δδᵀ ⪯ sigma I``.

    With ``c_k = sqrt(sigma) V (w_k - β)``, the loss is at most
    ``Σ_a r_a / (2 λ_min(V Vᵀ)) + max_k s_k + Σ_a c_ka² / (2 r_a)``.
    """
    p = on_simplex(maximiser(s.T, positions, sigma)).T
    arms = Interval.rounded(positions - (p @ positions)[:, None])  # (n, K, K - 1)
    _, spreads, V = np.linalg.svd(np.sqrt(p)[:, :, None] * arms.mid, full_matrices=False)
    r = ROOM * np.sqrt(sigma)[:, None] * spreads + UNDERFLOW
    rounding = 1 + (len(s) + 4) * EPS
    squares = (arms @ V.mT).magnitude ** 2 * sigma[:, None, None]
    pushes = (squares / (2 * r[:, None])).sum(axis=2) * rounding
    price = r.sum(axis=1) / (2 * least_eigenvalue_near_one(Interval(V) @ V.mT)) * rounding
    return (_best_piece(s, pushes.T) + price) * (1 + EPS)


def _best_piece(s: Array, pushes: Array) -> Array:
    """``max_k s_k + pushes_k``, where the non-negative ``pushes`` took a few roundings."""
    return (s + pushes + 4 * EPS * (np.abs(s) + pushes)).max(axis=0)
