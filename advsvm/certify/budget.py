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


# ---- Training under a family ----

AGREEMENT = 1e-10
"""A written constraint passes for a family's, if their values at points agree to this share.

The points lie a thousandth of a row's size or more from the row, so evaluating ``xbar - x`` in
any spelling loses about three digits, and a long sum loses a few more.
"""

RANK_CUTOFF = 16 * EPS
"""A bound on the covariance has no noise along a direction, if the part of a coordinate's variance
that the others do not explain is below this share, times the dimension. So much is rounding."""

TRAINER_SHARE = 0.99
"""The share of ``tol`` that a trainer aims for. The rest is for the checker's rounding."""

ROUNDING_SHARE = 0.9
"""If the checker's rounding takes more than this share of ``tol``, a trainer stops trying."""

SPARE_BUDGET_SHARE = 0.1
"""The share of ``tol`` that a weak adversary gives up, to keep some budget for rounding."""
