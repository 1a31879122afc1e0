"""What a solver hands to the checker, in the user's units. None of it is trusted."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from advsvm.certify.cells import Cut
from advsvm.spec.interval import Array
from advsvm.spec.monomials import Monomials
from advsvm.spec.nodes import Node
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True)
class Atoms:
    """A distribution for each row: ``weights`` ``(n, m)`` on ``points`` ``(n, m, d)``.

    ``pieces`` ``(n, m)`` names the piece of the loss that each atom is meant to earn. ``limit``
    ``(n,)`` marks the distributions that stand in for a limit, in which some mass escapes.
    """

    points: Array
    weights: Array
    pieces: Array
    limit: Array

    @classmethod
    def at(cls, points: Array, pieces: Array | int = 0) -> "Atoms":
        """All mass at one point of each row, ``(n, d)``."""
        n = len(points)
        pieces = np.broadcast_to(pieces, n)[:, None]
        return cls(points[:, None], np.ones((n, 1)), pieces, np.zeros(n, bool))

    def take(self, rows: Array) -> "Atoms":
        return Atoms(self.points[rows], self.weights[rows], self.pieces[rows], self.limit[rows])

    def replaced(self, rows: Array, new: "Atoms") -> "Atoms":
        """These distributions, with the ``new`` ones on those rows."""
        count = max(self.weights.shape[1], new.weights.shape[1])
        result, new = self._padded(count), new._padded(count)
        for name, array in vars(result).items():
            array[rows] = getattr(new, name)
        return result

    def _padded(self, count: int) -> "Atoms":
        """A copy with so many atoms. The new ones have no weight."""
        m = self.weights.shape[1]
        atoms = np.minimum(np.arange(count), m - 1)
        weights = self.weights[:, atoms] * (np.arange(count) < m)
        return Atoms(self.points[:, atoms], weights, self.pieces[:, atoms], self.limit.copy())


class Face(NamedTuple):
    """One entry of a condition on the cells.

    Without a constraint, it is an edge of their boxes along the coordinate ``place``: the lower one
    if the ``sign`` is positive.
    """

    constraint: Constraint | None
    place: int
    sign: int = 1


@dataclass(frozen=True)
class Square:
    """The multiplier ``bᵀ matrix b`` of a product of ``faces``, for the monomials ``b`` of a basis.

    The matrix is ``(n, cells, k, k)``. For an equation it has one line, and stands for
    ``matrix @ b``.
    """

    faces: tuple[Face, ...]
    basis: Array
    matrix: Array


@dataclass(frozen=True)
class Lifted:
    """Polynomials in the move from each cell's ``origin`` ``(n, cells, d)``.

    With the ``squares``, the Lagrangian should be a constant less the sum of squares ``gram``,
    which is not needed if the monomials are separate. ``step`` is the usual size of a move.
    """

    monomials: Monomials
    origin: Array
    step: Array
    squares: tuple[Square, ...]
    gram: Square


@dataclass(frozen=True)
class DualPoint:
    """Multipliers, and what it takes to bound their Lagrangian on each cell.

    Arrays have the shape ``(n, cells, size)``, and either leading axis may have length one. What
    is missing or NaN counts as zero.

    Attributes
    ----------
    centre
        The point of each row, ``(n, d)``, from which moves are measured.
    multipliers
        The price of each constraint's slack. That of a moment is the same on all cells, and that
        of a pooled moment on all rows too.
    slopes
        For a function in the table of conjugates, the slope in its argument of an affine bound on
        its term of the Lagrangian. A quadratic function without slopes is kept as it is.
    conic
        For a function outside the table of conjugates, a dual point of its conic form.
    cut
        Where the support is cut into cells.
    secants
        The price of ``(δ - low) * (high - δ) >= 0``, for each coordinate of each cell's box.
    added_curvature
        Curvature along each coordinate that is added before squares are completed, and paid for.
    by_group
        Whether the arrays hold one row for each of the loss's `groups`, and not for every row.
    lifted
        What it takes to bound a Lagrangian that is more than a concave quadratic.
    """

    centre: Array
    multipliers: dict[Constraint, Array] = field(default_factory=dict)
    slopes: dict[Node, Array] = field(default_factory=dict)
    conic: dict[Node, Array] = field(default_factory=dict)
    cut: Cut = Cut()
    secants: Array | None = None
    added_curvature: Array | None = None
    by_group: bool = False
    lifted: Lifted | None = None


@dataclass(frozen=True)
class Candidate:
    """An answer to be checked. ``atoms`` earn the lower bound, and ``dual`` the upper one."""

    atoms: Atoms | None = None
    dual: DualPoint | None = None


def known(array: Array) -> Array:
    """The array with zero for NaN, which marks a multiplier that has nothing to price."""
    missing = np.isnan(array)
    return np.where(missing, 0.0, array) if missing.any() else array
