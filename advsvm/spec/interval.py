"""Arrays that carry a bound on their own rounding error: midpoint-radius interval arithmetic.

A floating-point operation errs by at most half of ``EPS`` times its result, and a sum of ``k``
products, taken in any order, by about ``k`` halves of ``EPS`` times the sum of their sizes (Higham,
*Accuracy and Stability of Numerical Algorithms*, chapters 2 and 3). We charge whole ``EPS``. The
spare half pays for the rounding of the radii themselves, and of ``low`` and ``high``.

A result of exactly zero is charged nothing, so ``x - x`` stays exact. Underflow is not counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

EPS = float(np.finfo(float).eps)

_SMALL = 1000  # entries, which are copied in less time than it takes to make a view

Array: TypeAlias = np.ndarray
Operand: TypeAlias = "Interval | Array | float"
_Axis: TypeAlias = int | slice | Array | EllipsisType | None
Index: TypeAlias = _Axis | tuple[_Axis, ...]


@dataclass(slots=True, eq=False)
class Interval:
    """Numbers that are known to lie within ``radius`` of ``mid``. ``Interval(x)`` is exact."""

    mid: Array
    radius: Array | float = 0.0

    __array_ufunc__ = None  # so that `array * interval` is left to this class

    @classmethod
    def rounded(
        cls, mid: Array, operations: Array | float = 1, inherited: Array | float = 0.0
    ) -> "Interval":
        """The result of so many operations that cancel nothing, on inputs with some error."""
        radius = np.abs(mid) * (operations * EPS)
        return cls(mid, radius if _is_zero(inherited) else radius + inherited)

    @property
    def exact(self) -> bool:
        return _is_zero(self.radius)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.mid, "shape", ())

    @property
    def high(self) -> Array:
        """A number that is no smaller than the true one. An infinite ``mid`` stands for itself."""
        return np.where(np.isinf(self.mid), self.mid, self.mid + self.radius)

    @property
    def low(self) -> Array:
        return np.where(np.isinf(self.mid), self.mid, self.mid - self.radius)

    @property
    def magnitude(self) -> Array:
        """A bound on the absolute value."""
        return np.abs(self.mid) if self.exact else np.abs(self.mid) + self.radius

    def map(self, rearrange: Callable[[Array], Array]) -> "Interval":
        """Apply a function that only moves, repeats or drops entries, or sets some to zero."""
        if self.exact:
            return Interval(rearrange(self.mid))
        return Interval(rearrange(self.mid), rearrange(self.radii))

    def reshape(self, *shape: int) -> "Interval":
        return self if shape == self.shape else self.map(lambda array: array.reshape(shape))

    def __getitem__(self, index: Index) -> "Interval":
        return self.map(lambda array: array[index])

    def __neg__(self) -> "Interval":
        return Interval(-self.mid, self.radius)

    def __abs__(self) -> "Interval":
        return Interval(np.abs(self.mid), self.radius)

    def __add__(self, other: Operand) -> "Interval":
        other = as_interval(other)
        return Interval.rounded(self.mid + other.mid, 1, _plus(self.radius, other.radius))

    def __sub__(self, other: Operand) -> "Interval":
        other = as_interval(other)
        return Interval.rounded(self.mid - other.mid, 1, _plus(self.radius, other.radius))

    def __rsub__(self, other: Operand) -> "Interval":
        return as_interval(other) - self

    def __mul__(self, other: Operand) -> "Interval":
        other = as_interval(other)
        inherited: Array | float = 0.0 if self.exact else self.radius * other.magnitude
        if not other.exact:
            inherited = _plus(inherited, np.abs(self.mid) * other.radius)
        return Interval.rounded(self.mid * other.mid, 1, inherited)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Interval":
        other = as_interval(other)
        mid = self.mid / other.mid
        if self.exact and other.exact:
            return Interval.rounded(mid)
        least = np.maximum(np.abs(other.mid) - other.radius, 0)
        return Interval.rounded(mid, 1, (self.radius + np.abs(mid) * other.radius) / least)

    def __matmul__(self, other: "Interval | Array | sp.sparray") -> "Interval":
        if sp.issparse(other):
            return self._times_sparse(other)
        other = as_interval(other)
        slack = self.shape[-1] * EPS * np.abs(self.mid)
        radius = _plus(slack, self.radius) @ other.magnitude
        if not other.exact:
            radius = radius + np.abs(self.mid) @ other.radii
        return Interval(self.mid @ other.mid, radius)

    def __rmatmul__(self, other: Array) -> "Interval":
        return Interval(other) @ self

    def _times_sparse(self, matrix: sp.sparray) -> "Interval":
        """For two axes. A matrix that only selects entries, or their negatives, rounds nothing."""
        matrix = matrix.tocsc()
        terms = np.diff(matrix.indptr).max()
        if terms <= 1 and (np.abs(matrix.data) == 1).all():
            return Interval(self.mid @ matrix, 0.0 if self.exact else self.radii @ abs(matrix))
        slack = _plus(terms * EPS * np.abs(self.mid), self.radius)
        return Interval(self.mid @ matrix, slack @ abs(matrix))

    def sum(self, axis: int | tuple[int, ...], keepdims: bool = False) -> "Interval":
        mid = self.mid.sum(axis=axis, keepdims=keepdims)
        additions = self.mid.size // max(np.size(mid), 1) - 1
        if additions <= 0:
            return self.map(lambda array: array.sum(axis=axis, keepdims=keepdims))
        slack = Interval.rounded(self.mid, additions, self.radius).radius
        return Interval(mid, np.sum(slack, axis=axis, keepdims=keepdims))

    def dot(self, other: Operand) -> "Interval":
        """The inner products along the last axis."""
        other = as_interval(other)
        size = np.abs(self.mid)
        other_size = size if other is self else np.abs(other.mid)
        radius = self.shape[-1] * EPS * np.vecdot(size, other_size)
        if not self.exact:
            radius = radius + np.vecdot(self.radii, other_size)
        if not other.exact:
            radius = radius + np.vecdot(size, other.radii)
        if not (self.exact or other.exact):
            radius = radius + np.vecdot(self.radii, other.radii)
        return Interval(np.vecdot(self.mid, other.mid), radius)

    def total(self) -> "Interval":
        """The sum over the first axis, by halves, so that its error grows like ``log(n)``."""
        terms, rounds = self.mid, 0
        while (half := len(terms) // 2) > 0:
            terms = np.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
            rounds += 1
        errors = Interval.rounded(self.mid, rounds, self.radius).radii
        return Interval(terms[0], errors.sum(axis=0) * (1 + len(errors) * EPS))

    def max(self, axis: int) -> "Interval":
        """The maximum, whose radius owes nothing to entries that are surely smaller."""
        mid = self.mid.max(axis=axis)
        if self.exact:
            return Interval(mid)
        above, below = self.high.max(axis=axis) - mid, mid - self.low.max(axis=axis)
        return Interval(mid, np.maximum(above, below))

    @property
    def radii(self) -> Array:
        """The radius of every entry."""
        if isinstance(self.radius, np.ndarray) and self.radius.shape == self.shape:
            return self.radius
        return spread_to(self.radius, self.shape)


def spread_to(array: Array | float, shape: tuple[int, ...]) -> Array:
    """``np.broadcast_to``, which takes several times longer than to copy a small array."""
    if isinstance(array, np.ndarray) and array.shape == shape:
        return array
    return np.full(shape, array) if prod(shape) <= _SMALL else np.broadcast_to(array, shape)


def as_interval(value: Operand) -> Interval:
    return value if isinstance(value, Interval) else Interval(np.asarray(value, float))


def exact_sum(first: Interval, second: Interval) -> Interval:
    """The sum, charged nothing where Knuth's two-sum shows that it is exact. It is slower."""
    result = first + second
    second_part = result.mid - first.mid
    error = (first.mid - (result.mid - second_part)) + (second.mid - second_part)
    inexact = (error != 0) | (first.radius != 0) | (second.radius != 0)
    return Interval(result.mid, result.radius * inexact if inexact.any() else 0.0)


def where(condition: Array, first: Operand, second: Operand) -> Interval:
    first, second = as_interval(first), as_interval(second)
    mid = np.where(condition, first.mid, second.mid)
    if first.exact and second.exact:
        return Interval(mid)
    return Interval(mid, np.where(condition, first.radius, second.radius))


def concatenate(parts: Sequence[Interval], axis: int) -> Interval:
    mid = np.concatenate([part.mid for part in parts], axis)
    if all(part.exact for part in parts):
        return Interval(mid)
    return Interval(mid, np.concatenate([part.radii for part in parts], axis))


def _is_zero(radius: Array | float) -> bool:
    return type(radius) is float and radius == 0


def _plus(first: Array | float, second: Array | float) -> Array | float:
    return second if _is_zero(first) else first if _is_zero(second) else first + second
