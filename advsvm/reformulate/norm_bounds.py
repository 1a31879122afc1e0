"""A family with one bound, on a norm or a covariance, in the coordinates that make it plain."""

from dataclasses import dataclass

import numpy as np

from advsvm.reformulate.coordinates import Coordinates, Mixing, Scales
from advsvm.reformulate.forms import positive
from advsvm.spec.family import Family, Kind, dual_exponent
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.spec.recognition import KINDS, Roles
from advsvm.spec.slacks import Slack


@dataclass(frozen=True)
class NormBound:
    """The family of this ``kind`` holds in the ``coordinates``, by the constraint of the ``slack``.

    ``sigma`` has a number for each row or one for all. For a covariance it is the matrix.
    """

    kind: Kind
    sigma: Array
    p: float
    coordinates: Coordinates
    slack: Slack

    @property
    def q(self) -> float:
        """The exponent of the dual norm."""
        return dual_exponent(self.p)


def norm_bound(family: Family, roles: Roles) -> NormBound | None:
    if len(roles.others) != 1:
        return None
    slack, box, units = roles.others[0], roles.box, family.units
    if family.limits is not None:
        return _with_scales_by_row(family.limits, slack)
    noisy = ((box.low != 0) | (box.high != 0)).any(axis=0)
    if family.kind == "covariance":
        (charge,) = slack.charges
        mixing = Mixing(noisy, charge.argument.slope.matrix(len(noisy))[:, noisy])
        bound = slack.affine.offset.reshape(mixing.matrix.shape) / charge.weight.values[0, 0]
        return NormBound(family.kind, bound, 2.0, mixing, slack)
    if units is None:
        coordinates: Coordinates = Scales(noisy, np.ones((1, len(noisy))))
    elif units.measure.ndim == 1:
        coordinates = Scales(noisy, 1 / np.abs(units.measure[None]))
    else:
        coordinates = Mixing(noisy, units.measure)
    return NormBound(family.kind, np.atleast_1d(family.sigma), family.p, coordinates, slack)


def _with_scales_by_row(limits: Limits, slack: Slack) -> NormBound | None:
    """One budget on a sum of squares or of sizes, with every entry either frozen or unlimited."""
    if len(limits.budgets) != 1 or len(slack.charges) != 1 or slack.constraint.slack.size > 1:
        return None
    (budget,), function = limits.budgets, slack.charges[0].function
    moves = (limits.low != 0) | (limits.high != 0)
    unlimited = (limits.low == -np.inf) & (limits.high == np.inf)
    noisy = moves.any(axis=0)
    unbiased = limits.unbiased[noisy]
    if (moves != unlimited).any() or unbiased.any() != unbiased.all() or not noisy.any():
        return None
    degree = 2 if function == "square" and budget.form != "root" else 1
    kind = KINDS.get((budget.scope, bool(unbiased.all()), degree))
    by_row_and_pooled = budget.scope == "pooled" and len(budget.bound) > 1
    if kind is None or function == "huber" or budget.form == "each" or by_row_and_pooled:
        return None
    factors = budget.weights.absolute if function == "abs" else np.sqrt(budget.weights.square)
    scales = Scales(noisy, (moves / positive(factors))[:, noisy])
    return NormBound(kind, budget.bound[:, 0], 1.0 if function == "abs" else 2.0, scales, slack)
