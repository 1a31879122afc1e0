"""The error budget: every tolerance that a certificate depends on, and who may spend it.

The bounds themselves contain no tolerance. Rounding is bounded as they are computed, and widens
them. What is left is stated here, in two groups: the allowances in the theorem that a certificate
proves, and the shares of the user's ``tol`` that the solvers aim for. A mistake in the second group
can only leave a certificate not ``ok``.
"""

import numpy as np

from advsvm.spec.interval import EPS, Array, Interval

# ---- What the theorem allows ----

CANCELLATION = 32 * EPS
"""A slope that has no proved limit to act on counts as zero, if its terms cancel to this share.

Multipliers are floating-point numbers, so they can cancel a slope to some units in the last place
and no further.
"""


def cancels(slope: Interval, terms: Array) -> Array:
    """Where a slope is zero to rounding. ``terms`` is the sum of the sizes of what it adds up."""
    return np.isfinite(terms) & (np.abs(slope.mid) <= CANCELLATION * terms + slope.radius)
