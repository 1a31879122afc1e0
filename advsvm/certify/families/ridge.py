"""The ridge ``alpha/2 ‖coef‖²`` in both bounds. With two classes, ``coef`` is ``w_1 - w_0``.

The ridge is not negative, so the lower bound may use any fraction of it. That is why dividing by
``share`` stays true.
"""

import numpy as np

from advsvm.certify.families.candidate import Classifier
from advsvm.certify.families.kernel import FeatureSpace
from advsvm.certify.families.lower import Minorant
from advsvm.certify.families.matrices import row_lengths
from advsvm.certify.families.rows import Survey
from advsvm.spec.interval import EPS, Array, Interval


def value(alpha: float, coef: Interval, kernel: FeatureSpace | None) -> float:
    """No less than the ridge."""
    if not (alpha and coef.magnitude.any()):
        return 0.0
    if kernel is not None:
        coef = Interval(kernel.values_and_coordinates(coef)[1])
    return float(alpha / 2 * np.sum(row_lengths(coef, 2) ** 2) * (1 + (coef.shape[0] + 4) * EPS))


def charge(alpha: float, slope: Interval, survey: Survey, kernel: FeatureSpace | None) -> float:
    """No less than what the ridge of all the rows lets ``<slope, W>`` fall, by Fenchel's
    inequality. The slope adds up to zero over the classes."""
    on_coef = slope[1:] if slope.shape[0] == 2 else slope
    return value(1 / (alpha * survey.total_weight), on_coef, kernel) * (1 + 2 * survey.rounding)


def with_tangent(
    minorant: Minorant,
    survey: Survey,
    alpha: float,
    model: Classifier,
    frozen: Array | None,
    kernel: FeatureSpace | None,
) -> Minorant:
    """Add the ridge's tangent at a point near the model.

    The point is moved along the ``frozen`` directions until the tangent cancels the slope there.
    """
    strength, K = alpha * survey.total_weight * (1 - 2 * survey.rounding), minorant.slope.shape[0]
    point = model.coef.copy()
    left = (minorant.slope.mid[1:] if K == 2 else minorant.slope.mid) / strength
    if frozen is not None and frozen.ndim == 1:
        point[:, frozen] = -left[:, frozen]
    elif frozen is not None:
        for _ in range(2):  # the second pass takes away the rounding of the first
            point -= np.linalg.solve(frozen.T @ frozen, ((left + point) @ frozen).T).T @ frozen.T
    coef = Interval(point)
    if K > 2:  # so that the slope adds up to exactly zero
        coef = coef - coef.sum(axis=0) / K
    slope = coef * strength
    if K == 2:
        slope = slope * np.array([[-1.0], [1.0]])
    return minorant.plus(-value(strength, coef, kernel), slope, np.abs(slope.mid))
