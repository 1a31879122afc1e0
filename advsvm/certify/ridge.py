"""The ridge penalty on a linear classifier, and its part in both bounds of training."""

from dataclasses import dataclass

from advsvm.spec.interval import Array, Interval, concatenate


@dataclass(frozen=True)
class Ridge:
    """``alpha / 2`` times the sum of the squares of the coefficients, for ``alpha > 0``.

    Of weights ``W`` ``(n_classes, d)``, the coefficients are all of ``W``, or for two classes the
    one row ``W[1] - W[0]``.
    """

    alpha: float
    n_classes: int
    d: int

    @property
    def size(self) -> int:
        """The number of entries in the differences ``V = W[1:] - W[0]``, all that a hinge sees."""
        return (self.n_classes - 1) * self.d

    def added_to(self, upper: float, W: Array) -> float:
        """An upper bound on the penalised loss of these weights, from one on their loss."""
        weights = Interval(W)
        coefficients = weights[1] - weights[0] if self.n_classes == 2 else weights
        return float((_sum_of_squares(coefficients) * self.alpha / 2 + upper).high)

    def conjugate(self, slope: Interval) -> Interval:
        """The largest ``slope·V - penalty(W)`` over all weights, for a slope of that `size`.

        Write ``slope·V`` as ``G·coefficients``. Completing the square gives ``‖G‖² / (2 alpha)``.
        For two classes ``G`` is the slope. For more, ``W[0]`` has minus the sum of its rows.
        """
        G = slope.reshape(self.n_classes - 1, self.d)
        if self.n_classes > 2:
            G = concatenate([-G.sum(axis=0, keepdims=True), G], 0)
        return _sum_of_squares(G) / self.alpha / 2


def _sum_of_squares(entries: Interval) -> Interval:
    return (entries * entries).reshape(-1).total()
