"""Changes of variables, from a move ``δ`` to the vector ``u`` whose plain norm a spec bounds.

Only the ``noisy`` columns move, and ``u`` has one entry for each of them. The arrays have two
leading axes, of which the first runs over the rows or has length one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from advsvm.reformulate.forms import positive
from advsvm.spec.interval import Array


@dataclass(frozen=True)
class Coordinates(ABC):
    noisy: Array

    @property
    def by_row(self) -> bool:
        """Whether the rows differ."""
        return False

    @abstractmethod
    def slopes(self, slopes: Array) -> Array:
        """The gradients in ``u`` of linear functions of δ."""

    @abstractmethod
    def slopes_back(self, slopes: Array) -> Array:
        """The reverse. What cannot move gets a slope of zero."""

    @abstractmethod
    def moves(self, u: Array) -> Array:
        """δ."""

    @abstractmethod
    def errors(self, errors: Array) -> Array:
        """Bounds on the errors in ``u``, given some on those in δ."""

    def _narrow(self, array: Array) -> Array:
        return array if self.noisy.all() else array.compress(self.noisy, axis=-1)

    def _widen(self, array: Array) -> Array:
        if self.noisy.all():
            return array
        wide = np.zeros((*array.shape[:-1], len(self.noisy)))
        wide[..., self.noisy] = array
        return wide


@dataclass(frozen=True)
class Scales(Coordinates):
    """``δ = scales * u``, with a line of scales for each row or one for all. Zero freezes."""

    scales: Array

    @property
    def by_row(self) -> bool:
        return len(self.scales) > 1

    def slopes(self, slopes: Array) -> Array:
        return self._narrow(slopes) * self.scales[:, None]

    def slopes_back(self, slopes: Array) -> Array:
        return self._widen(slopes * self._inverse[:, None])

    def moves(self, u: Array) -> Array:
        return self._widen(u * self.scales[:, None])

    def errors(self, errors: Array) -> Array:
        return self._narrow(errors) * self._inverse[:, None]

    @cached_property
    def _inverse(self) -> Array:
        return (self.scales > 0) / positive(self.scales)


@dataclass(frozen=True)
class Mixing(Coordinates):
    """``u = matrix @ δ``, for an invertible matrix."""

    matrix: Array

    def slopes(self, slopes: Array) -> Array:
        return times(self._narrow(slopes), self._inverse)

    def slopes_back(self, slopes: Array) -> Array:
        return self._widen(times(slopes, self.matrix))

    def moves(self, u: Array) -> Array:
        return self._widen(times(u, self._inverse.T))

    def errors(self, errors: Array) -> Array:
        return times(self._narrow(errors), np.abs(self.matrix.T))

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.matrix)


def times(vectors: Array, matrix: Array) -> Array:
    """``vectors @ matrix`` as one product, which NumPy would split along the leading axes."""
    return (vectors.reshape(-1, len(matrix)) @ matrix).reshape(*vectors.shape[:-1], -1)
