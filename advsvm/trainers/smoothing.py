"""How far the objective's kinks are rounded off. The numbers were tuned on the benchmarks."""

from dataclasses import dataclass

MAX_LEVEL = 17
"""Beyond ``2**17``, a stiffer augmented Lagrangian would lose more to rounding than it gains."""

FIRST_EPS, EPS_RATIO, LEAST_EPS = 0.03, 0.3, 1e-12
"""The rounding of a norm starts at a small share of the margin, and falls with each level."""


@dataclass
class Smoothing:
    """One stage of a run. The higher its ``level``, the less the objective is smoothed.

    Each maximum is smoothed by tying its multipliers to their last values (an augmented
    Lagrangian), or, if ``barrier`` is positive, by a logarithmic barrier that costs about as much.
    """

    level: float = 0.0
    barrier: float = 0.0
    mass: float = 1.0
    """How much weight the adversary typically moves off a row's label."""
    blur: float = 1.0
    """Falls as steps succeed. Multipliers this close to waking up are given curvature already."""

    @property
    def tau(self) -> float:
        """How far a unit of score moves a multiplier from its anchor."""
        return self.mass * 2 ** min(self.level, MAX_LEVEL)

    @property
    def eps(self) -> float:
        """What is added in quadrature to a norm, in units of the loss."""
        return self.barrier or max(FIRST_EPS * EPS_RATIO**self.level, LEAST_EPS)
