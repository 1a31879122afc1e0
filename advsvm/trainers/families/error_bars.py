"""Two classes under error bars: ``E δ = 0``, and ``E δ_j² <= s_j²`` for each entry of a row.

The noise in the wrong class's piece ``h + a·δ`` has mean zero. Its standard deviation is at most
``t = Σ_j |a_j| s_j``, and reaches that if all entries move together. So by Scarf's bound the
worst-case hinge is

    (h + sqrt(h² + t²)) / 2.

Two atoms attain it. With the masses ``p = ∂ loss / ∂h`` and ``1 - p``, entry ``j`` moves along the
sign of ``a_j`` by ``s_j sqrt((1 - p) / p)``, and against it by ``s_j sqrt(p / (1 - p))``.
"""

import numpy as np

from advsvm.certify.families.candidate import RowDuals
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.trainers.families.closed_form import (
    ClosedForm,
    Pieces,
    Worst,
    frozen_entries,
    scarf,
    scarf_moves,
)


class ErrorBars(ClosedForm):
    exponent = 1  # t is the 1-norm of s ∘ a

    @staticmethod
    def takes(limits: Limits) -> bool:
        """One budget, on the mean square of each entry, and no support."""
        if len(limits.budgets) != 1:
            return False
        (budget,) = limits.budgets
        if (budget.form, budget.scope) != ("each", "row"):
            return False
        if budget.weights.absolute.any() or budget.weights.huber.any():
            return False
        unbounded = (limits.low == -np.inf) & (limits.high == np.inf)
        return bool((frozen_entries(limits) | (unbounded & limits.unbiased)).all())

    @staticmethod
    def scales(limits: Limits) -> Array:
        """The budget reads ``square_j E δ_j² <= bound_j``."""
        (budget,) = limits.budgets
        return np.sqrt(budget.bound / budget.weights.square)

    @staticmethod
    def worst(h: Array, t: Array, eps: float) -> Worst:
        return scarf(h, t, eps)

    @staticmethod
    def duals(limits: Limits, pieces: Pieces, worst: Worst) -> RowDuals:
        """A piece with slope ``b`` has the Lagrangian ``(b - β)·δ - Σ_j price_j square_j δ_j²``.

        It is stationary at both atoms if ``β = p a``, and if the whole of each entry's budget is
        priced at ``|a_j| s_j sqrt(p (1 - p)) / 2``.
        """
        (budget,) = limits.budgets
        label, wrong = worst.masses.T[:, :, None]
        prices = np.abs(pieces.slopes) * pieces.scales * np.sqrt(label * wrong) / 2 / budget.bound
        return RowDuals(scarf_moves(pieces, worst), wrong * pieces.slopes, (prices,), None)
