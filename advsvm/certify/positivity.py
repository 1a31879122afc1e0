"""Bound a Lagrangian of any degree on each cell.

A polynomial that is not negative on the cell, times a sum of squares, may be added to it. If the
sum falls apart into polynomials in one coordinate each, their maxima on the cell's box are found
directly. Otherwise it must be a constant less a sum of squares, as a Gram matrix shows.
"""

from functools import reduce

import numpy as np

from advsvm.certify.candidate import Face, Lifted, Square, known
from advsvm.certify.cells import Cells
from advsvm.certify.dual_cones import least_eigenvalue, semidefinite
from advsvm.certify.expansion import Expanded, Expansion, collected, padded
from advsvm.certify.lagrangian import Polynomial, total
from advsvm.certify.quadratic import as_matrices
from advsvm.certify.room import Room
from advsvm.certify.univariate import greatest
from advsvm.spec.interval import Array, Interval, where
from advsvm.spec.monomials import Monomials


class Faces:
    """The polynomials that are not negative on each cell, in the move ``t`` from its origin.

    ``low`` and ``high`` ``(n, cells, d)`` are the box of ``t``, and ``shift`` is ``δ - t``.
    """

    def __init__(
        self, expansion: Expansion, cells: Cells, room: Room, centre: Array, origin: Array
    ) -> None:
        self.expansion, self.shift = expansion, Interval(origin) - centre[:, None]
        self.low, self.high = (room.low - self.shift).low, (room.high - self.shift).high
        if cells.boxes:  # these are exact for a cell that is a single point
            self.low = np.maximum(self.low, (Interval(cells.boxes.low) - origin).low)
            self.high = np.minimum(self.high, (Interval(cells.boxes.high) - origin).high)
        self._binds = {one.constraint: one.binds for one in cells.conditions}

    def product(self, faces: tuple[Face, ...]) -> Interval:
        """Coefficients ``(n, cells, ·)``, which are zero on a cell that lacks one of the faces."""
        coefficients, unknown = reduce(self.expansion.times, map(self._face, faces))
        return where(unknown[..., None], 0.0, coefficients)[:, :, 0]

    def _face(self, face: Face) -> Expanded:
        if face.constraint is None:
            edge = (self.low if face.sign > 0 else self.high)[..., face.place, None]
            beyond = np.zeros((*edge.shape, face.place + 2))
            beyond[..., 0], beyond[..., -1] = np.nan_to_num(-edge, posinf=0, neginf=0), 1
            return Expanded(Interval(np.sign(face.sign) * beyond), np.isinf(edge))
        binds = not face.constraint.semidefinite and self._binds.get(face.constraint, False)
        binds = np.broadcast_to(binds, (self.low.shape[1], face.constraint.slack.size))
        coefficients, unknown = self.expansion(face.constraint.slack)
        place = slice(face.place, face.place + 1)
        return Expanded(coefficients[:, :, place], unknown[:, :, place] | ~binds[:, place])


def without_higher_terms(lagrangian: Polynomial, lifted: Lifted, faces: Faces) -> Polynomial:
    """An affine function of ``δ`` that is at least the Lagrangian, which is one in ``t``.

    Its slopes are those along the coordinates where nothing is curved, and they are charged for
    like any others.
    """
    monomials, count = lifted.monomials, lifted.monomials.count()
    parts = [Expanded(part, np.zeros((1, 1), bool)) for part in lagrangian.higher]
    parts += [_of_matrix(M, monomials) for M in _matrices(lagrangian, monomials.d)]
    parts += [_multiple(square, faces) for square in lifted.squares]
    linear = slice(1, monomials.d + 1)
    terms = [padded(part.coefficients, count) for part in parts]
    slopes = lagrangian.slopes + [term[..., linear] for term in terms]
    terms += [_as_coefficients(slope, count) for slope in lagrangian.slopes]
    polynomial = total([Interval(np.zeros((*faces.low.shape[:2], count))), *terms])

    curved = (polynomial.magnitude != 0) & (monomials.degrees > 1)
    in_curved = curved @ (monomials.factors[..., None] == np.arange(monomials.d)).any(axis=1)
    straight = ~monomials.is_lifted | (~in_curved & np.isinf(faces.high - faces.low))
    passed_on = np.zeros(polynomial.shape, bool)
    passed_on[..., linear] = straight
    bound_of = _by_coordinate if monomials.separate else _by_gram_matrix
    bound = bound_of(where(passed_on, 0.0, polynomial), lifted, faces)

    lost = reduce(np.logical_or, (part.unknown for part in parts), np.isnan(bound))
    slopes = [where(straight, slope, 0.0) for slope in slopes]
    constants = [Interval(np.where(lost, np.inf, bound)), -total(slopes).dot(faces.shift)]
    return Polynomial(lagrangian.constants + constants, slopes)


def _matrices(lagrangian: Polynomial, d: int) -> list[Interval]:
    return lagrangian.matrices + as_matrices(lagrangian.curvatures, d)


def _as_coefficients(slope: Interval, count: int) -> Interval:
    widths = [(0, 0), (0, 0), (1, count - 1 - slope.shape[-1])]
    return slope.map(lambda array: np.pad(array, widths))


def _of_matrix(matrix: Interval, monomials: Monomials) -> Expanded:
    """The quadratic form of a matrix ``(n, cells, d, d)``."""
    j, k = np.nonzero((matrix.magnitude != 0).any(axis=(0, 1)))
    terms, places = matrix[..., j, k], monomials.products(j + 1, k + 1)
    return Expanded(collected(terms, places), (terms.magnitude[..., places < 0] != 0).any(axis=-1))


def _multiple(square: Square, faces: Faces) -> Expanded:
    """The product of some faces and their multiplier. That of an equation may have any sign."""
    monomials, basis, matrix = faces.expansion.monomials, square.basis, known(square.matrix)
    if any(face.constraint and face.constraint.relation == "==" for face in square.faces):
        places = np.tile(basis, matrix.shape[-2])
    else:
        matrix, places = semidefinite(matrix)[0], monomials.products(basis[:, None], basis).ravel()
    terms = Interval(matrix.reshape(*matrix.shape[:2], 1, -1))
    multiplier = Expanded(collected(terms, places), (terms.mid[..., places < 0] != 0).any(axis=-1))
    product = Expanded(faces.product(square.faces)[:, :, None], np.zeros((1, 1, 1), bool))
    coefficients, unknown = faces.expansion.times(product, multiplier)
    return Expanded(coefficients[:, :, 0], unknown[:, :, 0])


def _by_coordinate(polynomial: Interval, lifted: Lifted, faces: Faces) -> Array:
    powers, axes = lifted.monomials.powers, list(lifted.monomials.lifted)
    each = where(powers > 0, polynomial[..., powers], 0.0)
    tops = greatest(each, faces.low[..., axes], faces.high[..., axes])
    return (polynomial[..., 0] + Interval(tops).sum(axis=-1)).high


def _by_gram_matrix(polynomial: Interval, lifted: Lifted, faces: Faces) -> Array:
    """Write the polynomial as ``c - bᵀQb + rest``, for the monomials ``b`` of the given matrix.

    What that matrix leaves over is shared out among its entries, and the rest is what has no entry.
    The rest, and any negative eigenvalue of ``Q``, are charged on the box.
    """
    monomials, basis, given = lifted.monomials, lifted.gram.basis, known(lifted.gram.matrix)
    places, lead = monomials.products(basis[:, None], basis), polynomial.shape[:2]
    live = np.diagonal(given, axis1=2, axis2=3) > 0
    pairs = live[..., None] & live[..., None, :] & (places >= 0)

    def by_monomial(entries: Array) -> Interval:
        terms = Interval(np.where(pairs, entries, 0.0).reshape(*lead, -1))
        return padded(collected(terms, places.ravel()), monomials.count())

    over, shares = polynomial + by_monomial(given), by_monomial(np.ones(1)).mid
    shared = where(places > 0, (over / np.maximum(shares, 1))[..., places], 0.0)
    Q = where(pairs, given - shared, 0.0)

    unit = monomials.at(np.where(lifted.step > 0, lifted.step, 1.0))[..., basis]
    largest = np.abs(Q.mid * unit[..., None] * unit[..., None, :]).max(axis=(2, 3))
    idle = np.eye(len(basis)) * np.where(live, 0, largest[..., None] / unit**2)[..., None]
    defect = np.maximum(-least_eigenvalue(Q + idle, 1 / unit).low, 0)
    furthest = _furthest(monomials, faces)
    squares = np.where(live, Interval.rounded((furthest[..., basis] / unit) ** 2, 4).high, 0)
    rest = np.where((shares > 0) | (monomials.degrees == 0), 0, over.magnitude)
    return (over[..., 0] + _charge(defect[..., None], squares) + _charge(rest, furthest)).high


def _furthest(monomials: Monomials, faces: Faces) -> Array:
    """A bound on the size of each monomial on the box."""
    factors = monomials.of_factors(np.maximum(-faces.low, faces.high), 1.0)
    sizes = Interval.rounded(np.abs(factors).prod(axis=-1), monomials.degree).high
    return np.where((factors == 0).any(axis=-1), 0, sizes)


def _charge(prices: Array, sizes: Array) -> Interval:
    """A price of zero costs nothing, however large the size."""
    return Interval.rounded(np.where(prices == 0, 0, prices * sizes)).sum(axis=-1)
