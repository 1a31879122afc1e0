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

FORGIVEN_SLOPE = 2.0**-36
"""Such a slope is also at most this share of the loss's own, so that huge multipliers that cancel
each other cannot hide a real one in their rounding."""

POINT_ROUNDING = 2
"""An equation or a moment counts as met to rounding, if moving the atoms by so many ``EPS`` of
their coordinates might meet it. Floating-point numbers can come no closer."""

ZERO_ROUNDING = 64
"""Bounds on either side of zero meet, if they are within so many rounding errors of the loss."""

INDEFINITE = 1e-9
"""A matrix multiplier with an eigenvalue below minus this, relative to its diagonal, is reported
as infeasible. A smaller defect is mended. Either way the bound is true."""

READING_ERROR = 1e-10
"""How far our value of an expression may be from CVXPY's, relative to the size of its terms."""


def cancels(slope: Interval, terms: Array) -> Array:
    """Where a slope is zero to rounding. ``terms`` is the sum of the sizes of what it adds up."""
    return np.isfinite(terms) & (np.abs(slope.mid) <= CANCELLATION * terms + slope.radius)


# ---- What the solvers aim for, as shares of tol ----

ROW_GAP = 1 / 2
"""A row is settled at this share, which leaves room for the sum over the rows."""

SOLVER_ACCURACY = 1e-3
"""What a conic solver is asked for at first. Its errors add up over the entries of a program."""

RETRY_ACCURACY = 1e-6
"""What it is asked for when that was not enough."""

PROGRAM_ACCURACY = 1e-4
"""What it is asked for by ``programs.solve()``, which has no second try."""

DUAL_MARGIN = 1 / 30
"""What it may cost to keep a dual point inside its cones, so that it can be corrected there."""

LIMIT_COST = 1 / 20
"""What it may cost to give a little mass to the atoms that escape in a limit."""

NEGLIGIBLE_ATOM = 1 / 100
"""An atom that holds less than this of the mass and of every move is a solver's noise."""

CURVATURE_MARGIN = 2.0**-43
"""Not a share of ``tol``: a closed form raises its price for a moment by this much of itself. A far
piece then stays below the bound by more than its own rounding error."""

TAIL_DIGITS, TAIL_FLOOR = 1e-3, 1e-12
"""These two are not shares of ``tol``. A probability is ``ok`` at a gap of ``tol``, but work goes
on until the gap is also this share of the probability, or below this floor."""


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

RESERVE_SHARE = 0.15
"""The share of ``tol`` that an adversary gives up by staying inside its support. The room that it
keeps cancels the last of the slope."""
