"""What the rules for a pooled budget share: a mixture of two replies that spends it exactly.

Kelley's cutting planes keep one reply of the rows that is within the budget, and one that goes
beyond it. They end at a price at which both are best, so that any mixture of them is too.
"""

import numpy as np

from advsvm.spec.interval import Array

MAX_CUTS = 200
"""Each cut about halves the range of the price, so rounding ends the search long before this."""


def share_beyond(within: float, beyond: float, budget: float) -> float:
    """The mass of the second reply, given what each costs."""
    if not beyond > within:
        return 0.0
    return min(max((budget - within) / (beyond - within), 0.0), 1.0)


def mixture(within: Array, beyond: Array, share: float) -> tuple[Array, Array]:
    """The pieces and the masses ``(n, 2)``, given each reply's pieces ``(n,)``."""
    return np.column_stack([within, beyond]), np.tile([1 - share, share], (len(within), 1))
