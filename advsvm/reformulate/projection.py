"""Specs that have no preferred direction, and so keep their form when projected on a subspace.

The rule `Span` chooses the subspace. What it needs of the spec is here.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from advsvm.certify.candidate import Atoms, DualPoint
from advsvm.reformulate.forms import positive
from advsvm.spec.interval import EPS, Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem

_DEPENDENT = 64 * EPS  # a singular value of unit vectors that only their rounding keeps from zero


@dataclass(frozen=True)
class Basis:
    """New coordinates ``z = projection @ δ``. A point ``z`` stands for ``δ = moves @ z``.

    A slope ``a`` in the span equals ``(a @ slopes) @ projection``. The arrays have a leading axis
    of length one or ``n``.
    """

    moves: Array
    slopes: Array
    projection: Array


def orthonormal(vectors: Array) -> Array:
    """As few orthonormal columns ``(n, d, rank)`` as span the ``vectors`` ``(n, k, d)``."""
    # At equal lengths, a steep piece cannot hide the direction of a gentle one.
    directions = vectors / positive(np.abs(vectors).max(axis=2, keepdims=True))
    _, values, axes = np.linalg.svd(directions, full_matrices=False)
    rank = (values > _DEPENDENT * values[:, :1]).sum(axis=1).max()
    return axes[:, : max(rank, 1)].swapaxes(1, 2)


class Symmetry(ABC):
    """The spec of a ``problem``, where it sees ``δ = xbar - centre`` alike in all directions.

    Attributes
    ----------
    centre
        Of shape ``(n, d)``.
    fixes_mean
        Whether ``E δ = 0``, so that a slope which all pieces share earns nothing.
    fixes_matrix
        Whether ``E δδᵀ`` is given, so that a distribution needs ``d`` more atoms to meet it.
    whitened
        Whether the directions are alike only after whitening by a matrix.
    """

    problem: Problem
    centre: Array
    fixes_mean: bool
    fixes_matrix: bool
    whitened: bool

    @abstractmethod
    def basis(self, spanning: Array) -> Basis:
        """Coordinates for the span of some slopes ``(1 or n, k, d)``."""

    @abstractmethod
    def projected(self, loss: Loss) -> Problem:
        """The same spec round the origin, for a loss in the coordinates of a `Basis`."""

    @abstractmethod
    def dual_back(
        self, smaller: Problem, projection: Array, shared_slope: Array, dual: DualPoint
    ) -> DualPoint:
        """The way back from a `projected` problem, whose pieces lacked a ``shared_slope``."""

    def atoms_back(self, basis: Basis, atoms: Atoms) -> Atoms:
        points = self.centre[:, None] + atoms.points @ basis.moves.swapaxes(1, 2)
        return Atoms(points, atoms.weights, atoms.pieces, atoms.limit)
