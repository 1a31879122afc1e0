"""The monomials in which polynomials are written."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from advsvm.spec.interval import Array


@dataclass(frozen=True)
class Monomials:
    """1, then the ``d`` coordinates, then products of the ``lifted`` ones up to some ``degree``.

    If ``separate``, a product is always a power of one coordinate. Lower degrees come first, so a
    polynomial is a list of coefficients that may stop early.
    """

    d: int
    degree: int
    lifted: tuple[int, ...]
    separate: bool

    def count(self, degree: int | None = None) -> int:
        """How many monomials there are up to that degree, by default all."""
        degree, k = self.degree if degree is None else min(degree, self.degree), len(self.lifted)
        if degree < 1:
            return 1
        products = k * (degree - 1) if self.separate else comb(k + degree, degree) - k - 1
        return 1 + self.d + products

    @cached_property
    def _listed(self) -> list[tuple[int, ...]]:
        listed: list[tuple[int, ...]] = [(), *((j,) for j in range(self.d))]
        for degree in range(2, self.degree + 1):
            if self.separate:
                listed += [(j,) * degree for j in self.lifted]
            else:
                listed += combinations_with_replacement(self.lifted, degree)
        return listed

    @cached_property
    def _places(self) -> dict[tuple[int, ...], int]:
        return {monomial: place for place, monomial in enumerate(self._listed)}

    @cached_property
    def factors(self) -> Array:
        """The coordinates ``(count, degree)`` that each one multiplies, padded with ``d``."""
        return np.array([m + (self.d,) * (self.degree - len(m)) for m in self._listed])

    @cached_property
    def degrees(self) -> Array:
        return (self.factors < self.d).sum(axis=1)

    @cached_property
    def is_lifted(self) -> Array:
        """Which of the ``d`` coordinates are."""
        return np.isin(np.arange(self.d), self.lifted)

    @cached_property
    def powers(self) -> Array:
        """The places ``(lifted, degree + 1)`` of each lifted coordinate's powers, from 0 up."""
        exponents = range(self.degree + 1)
        return np.array([[self._places[(j,) * k] for k in exponents] for j in self.lifted])

    def within(self, coordinates: Array) -> Array:
        """The places of the monomials that have no other coordinates."""
        return np.flatnonzero(np.isin(self.factors, [*coordinates, self.d]).all(axis=1))

    def products(self, first: Array, second: Array) -> Array:
        """The places of the products of two arrays of monomials, or -1 where there is none."""
        first, second = np.broadcast_arrays(first, second)
        listed, places = self._listed, self._places
        found = [
            -1 if min(a, b) < 0 else places.get(tuple(sorted(listed[a] + listed[b])), -1)
            for a, b in zip(first.ravel().tolist(), second.ravel().tolist())
        ]
        return np.array(found, int).reshape(first.shape)

    def of_factors(self, values: Array, padding: float) -> Array:
        """From a value for each coordinate, to those ``(..., count, degree)`` of each's factors."""
        extra = np.full((*values.shape[:-1], 1), padding)
        return np.concatenate([values, extra], axis=-1)[..., self.factors]

    def at(self, points: Array) -> Array:
        """Their values ``(..., count)`` at points ``(..., d)``."""
        return self.of_factors(points, 1.0).prod(axis=-1)
