"""Moment and localising matrices: what the lifted monomials of a measure on a cell must satisfy.

If ``g`` is not negative on the cell, then the matrix of the means of ``g·a·b`` is semidefinite, for
the monomials ``a`` and ``b`` of any basis. Here ``g`` is 1, a face of the cell, or a product of two
faces. The dual of each matrix is the sum of squares by which the checker multiplies that ``g``.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from advsvm.certify.candidate import Face, Square
from advsvm.certify.cells import Cells
from advsvm.certify.positivity import Faces
from advsvm.reformulate.forms import Form, constant, positive, scaled
from advsvm.reformulate.space import Space
from advsvm.spec.interval import Array
from advsvm.spec.monomials import Monomials
from advsvm.spec.sparse import total

FAR_EDGE = 1e8
"""In steps. A solver cannot tell an edge that lies further out from none at all."""

MOST_PAIRED = 24
"""Among more faces than these, only the two edges along each coordinate are multiplied."""

_ROUNDING = 1e-9  # in sums of a few fractions


@dataclass(frozen=True)
class Block:
    """One matrix on every line. ``columns`` perturb its upper triangle, or an equation's one line.

    A price times ``units`` ``(n, cells, entries)`` is the multiplier in the user's units.
    """

    faces: tuple[Face, ...]
    basis: Array
    columns: Array
    units: Array
    equation: bool = False

    def square(self, prices: Array) -> Square:
        entries, k = prices * self.units, len(self.basis)
        if self.equation:
            return Square(self.faces, self.basis, entries[:, :, None])
        upper = np.zeros((*entries.shape[:2], k, k))
        upper[:, :, *np.triu_indices(k)] = entries
        return Square(self.faces, self.basis, (upper + upper.swapaxes(2, 3)) / 2)


class Localisers:
    """Adds the ``blocks`` to a space whose other constraints, and whose ``cost``, are complete."""

    def __init__(self, space: Space, cells: Cells, faces: Faces, cost: list[Form]) -> None:
        self.space, self.cells, self.faces = space, cells, faces
        self.monomials: Monomials = faces.expansion.monomials
        self.unit = self.monomials.at(space.layout.step)
        self.blocks: list[Block] = []
        step = space.layout.step
        self._has_edge = {1: -faces.low < FAR_EDGE * step, -1: faces.high < FAR_EDGE * step}
        self.weight = self._weights([group.form for group in space.groups] + cost)
        lifted, conditions = np.array(self.monomials.lifted), self._curved_or_oblique_faces()
        for coordinates in lifted[:, None] if self.monomials.separate else [lifted]:
            self._localise(coordinates, conditions)

    @property
    def known(self) -> Array:
        """The monomials ``(n, cells, ·)`` that have a meaning on each line."""
        return self.weight <= 1 + _ROUNDING

    def _weights(self, forms: list[Form]) -> Array:
        """For each monomial on each line ``(n, cells, ·)``, the share of the degree that it takes.

        Along a coordinate without an end, a power that nothing refers to could grow freely. It
        would constrain nothing, and leave the dual without an interior. So the degree there is that
        of the highest power in use, and a monomial with a weight above one is left out.
        """
        space, monomials = self.space, self.monomials
        used = np.zeros((space.lines, monomials.count()), bool)
        for form in forms:
            own = (form.col < monomials.count()) & (form.data != 0)
            used[form.row[own] // (form.shape[0] // space.lines), form.col[own]] = True
        used = used.reshape(space.n, space.cells, -1)
        degree, lifted = np.zeros(space.layout.step.shape), list(monomials.lifted)
        degree[..., lifted] = (used[..., monomials.powers] * np.arange(monomials.degree + 1)).max(
            -1
        )
        bounded = self._has_edge[1] & self._has_edge[-1] & monomials.is_lifted

        def weights(degree: Array) -> Array:
            return monomials.of_factors(1 / (degree * (space.layout.step > 0)), 0.0).sum(axis=-1)

        with np.errstate(divide="ignore"):
            least = weights(np.where(bounded, monomials.degree, degree))
            mixed = used & (monomials.degrees > 1) & (least > 1 + _ROUNDING)
            even = weights(monomials.degree * monomials.is_lifted)
            return np.where(mixed.any(axis=2, keepdims=True), even, least)

    def _curved_or_oblique_faces(self) -> list[tuple[Face, Array]]:
        """The entries of conditions that are no edge of a box, each with its monomials."""
        found = []
        for one in self.cells.polynomial_conditions:
            c = one.constraint
            if c.semidefinite:
                continue
            coefficients, unknown = self.faces.expansion(c.slack)
            terms = (coefficients.mid != 0) & (one.binds & ~unknown)[..., None]
            linear, curved = terms[..., 1 : self.space.d + 1], terms[..., self.space.d + 1 :]
            for k in np.flatnonzero(
                ((linear.sum(axis=3) > 1) | curved.any(axis=3)).any(axis=(0, 1))
            ):
                found.append((Face(c, int(k)), np.flatnonzero(terms[:, :, k].any(axis=(0, 1)))))
        return found

    def _localise(self, coordinates: Array, conditions: list[tuple[Face, Array]]) -> None:
        within = self.monomials.within(coordinates)
        own = [face for face, terms in conditions if np.isin(terms, within).all()]
        equations = [face for face in own if face.constraint and face.constraint.relation == "=="]
        others = [face for face in own if face not in equations]
        edges = [
            Face(None, int(j), sign)
            for j in coordinates
            for sign in (1, -1)
            if self._has_edge[sign][..., j].any()
        ]
        pairs = list(combinations(edges + others, 2))
        if len(edges + others) > MOST_PAIRED:
            pairs = [(a, b) for a, b in combinations(edges, 2) if a.place == b.place]
        for faces in [(), *((face,) for face in edges + others), *pairs]:
            self._add(faces, within)
        for face in equations:
            self._add((face,), within, equation=True)

    def _add(self, faces: tuple[Face, ...], within: Array, equation: bool = False) -> None:
        space, g = self.space, self._in_steps(faces)
        size = np.abs(g).max(axis=2, keepdims=True)
        spare = 1 + _ROUNDING - np.where(g != 0, self.weight[..., : g.shape[2]], 0).max(axis=2)
        live = (1 if equation else 2) * self.weight[..., within] <= spare[..., None]
        live &= (size > 0) & self.unit[..., within[1:]].any(axis=2, keepdims=True)  # not one point
        if len(faces) < 2:  # its mean is constrained already
            live &= live[..., 1:].any(axis=2, keepdims=True)
            live[..., 0] &= not equation
        basis, live = within[live.any(axis=(0, 1))], live[..., live.any(axis=(0, 1))]
        if not len(basis):
            return
        a, b = np.diag_indices(len(basis)) if equation else np.triu_indices(len(basis))
        products = basis if equation else self.monomials.products(basis[a], basis[b])
        present = live[..., a] & live[..., b]
        entries, columns = space.perturbed(self._means(g / positive(size), products, present))
        # A line and column that are left out get a one on the diagonal.
        idle = constant(1.0 * (~present & (a == b) & (not equation)))
        packed = scaled(total([entries, idle]), present * np.where(a == b, 1, 2**0.5) + ~present)
        space.require(packed, "zero" if equation else "psd", live.any(axis=(0, 2))[:, None])
        units = np.where(present, 1 / positive(size * self.unit[..., products]), 0)
        self.blocks.append(Block(faces, basis, columns, units, equation))

    def _in_steps(self, faces: tuple[Face, ...]) -> Array:
        """The coefficients ``(n, cells, ·)`` of a product of faces."""
        if not faces:
            return np.ones((self.space.n, self.space.cells, 1))
        g = self.faces.product(faces).mid
        for face in faces:
            if face.constraint is None:
                g = np.where(self._has_edge[face.sign][..., face.place, None], g, 0)
        return g * self.unit[..., : g.shape[2]]

    def _means(self, g: Array, products: Array, present: Array) -> Form:
        """The forms of ``g`` times each of some monomials, where that is ``present``."""
        terms = np.flatnonzero(g.any(axis=(0, 1)))
        columns = self.monomials.products(products[:, None], terms)
        values = (present[..., None] * g[:, :, None, terms]).reshape(-1, *columns.shape)
        line, entry, term = np.nonzero(values)
        where = line * len(products) + entry, columns[entry, term]
        shape = self.space.lines * len(products), self.monomials.count()
        return Form.of(*where, values[line, entry, term], shape)
