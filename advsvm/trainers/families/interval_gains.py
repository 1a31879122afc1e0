"""What a unit of room gains the adversary under intervals, as tables that all rows share.

On a row with label ``y``, raising entry ``j`` by one raises the piece of class ``k`` by
``w_kj - w_yj``. Under a pooled budget it also costs ``price * costs[j]``. The difference is the
*slope* ``[y, k, j]``, and lowering the entry has the slope ``[k, y, j]``. The adversary goes all
the way if a slope is positive, and stays if it is not.

A stage smooths that kink: the adversary goes a *share* of the way, which is tied to its last value.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from advsvm.trainers.families.class_slopes import slopes_of

PRICE_ROUNDING = 1e-15
"""A price is worked out to its last digit, since the shares are very stiff in it."""


class Gains(NamedTuple):
    """At one model and ``price``. The tables are ``(K, K, d)``."""

    price: float
    slopes: np.ndarray
    values: np.ndarray
    """The positive parts of the slopes, smoothed."""
    shares: np.ndarray
    """Their derivatives."""
    beyond: np.ndarray
    """How much further each share would go, but for its limits."""


@dataclass(frozen=True, eq=False)
class ShareRule:
    """``max over share of share * slope - (share - anchor)² / (2 stiffness)``.

    A share stays a ``reserve`` away from 0 and from 1, which leaves room to cancel a gradient.
    """

    costs: np.ndarray
    anchor: np.ndarray
    stiffness: np.ndarray
    reserve: float

    def gains(self, W: np.ndarray, price: float) -> Gains:
        slopes = slopes_of(W) - price * self.costs
        target = self.anchor + self.stiffness * slopes
        shares = np.clip(target, self.reserve, 1 - self.reserve)
        values = shares * slopes - (shares - self.anchor) ** 2 / (2 * self.stiffness)
        return Gains(price, slopes, values, shares, target - shares)

    def compliance(self, gains: Gains, blur: float) -> np.ndarray:
        """The derivative of each share in its slope. So that Newton's steps see a kink coming, a
        share that is within about ``blur`` of leaving its limit has some already."""
        return self.stiffness * blur**2 / (blur**2 + gains.beyond**2)

    def spent(self, capacities: np.ndarray, shares: np.ndarray) -> float:
        """The multiple of the pooled budget that is used."""
        return float(np.einsum("ykj,ykj->j", capacities, shares) @ self.costs)

    def clearing_price(
        self, W: np.ndarray, capacities: np.ndarray, price: float, fall: float
    ) -> float:
        """The price at which the budget is spent, or zero if it never is.

        The ``capacities`` were found at ``price``. Their own change is taken to lower the spending
        by ``fall`` for each unit that the price rises.
        """
        free, rates = self.anchor + self.stiffness * slopes_of(W), self.stiffness * self.costs

        def excess(new: float) -> float:
            shares = np.clip(free - new * rates, self.reserve, 1 - self.reserve)
            return self.spent(capacities, shares) - fall * (new - price) - 1

        highest = np.max(free / np.where(rates > 0, rates, np.inf), initial=price)
        if not excess(0.0) > 0:
            return 0.0
        if not excess(highest) < 0:
            return highest
        return brentq(excess, 0.0, highest, xtol=1e-300, rtol=PRICE_ROUNDING, disp=False)
