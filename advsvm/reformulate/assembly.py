"""Repeat a space's cones over the rows and cells, as one conic set.

The columns of a cell are its atom's columns times its mass, so the set is conic: this is the
perspective transform. A constraint on a row adds up the forms of its cells.
"""

import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.forms import Form
from advsvm.reformulate.space import Level, Space
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array


class Assembly:
    """The set, and where the space's rows and columns went.

    Attributes
    ----------
    rows, columns, perturbations
        Arrays ``(n, cells, height or width)`` of places in the set, or in ``sensitivity``. They
        hold -1 for what was left out, and what is not repeated has its place on the first line.
    row_line, column_line
        The line of each row and column of the set, and ``row_own``, ``column_own``: whether it
        belongs to that line's atom alone.
    sensitivity
        The derivative of ``G @ z`` in the perturbations.
    idle
        Which of the space's rows ``(n, height)`` on a row's moments are zero whatever it does.
    """

    def __init__(
        self, space: Space, occupied: Array, total_mass: int, cost: Form | None, kept: list[int]
    ) -> None:
        """Only ``occupied`` ``(n, cells)`` get an atom. Row ``total_mass`` gains a constant 1.

        The columns of the ``cost`` are kept, even if nothing constrains them. So are the ``kept``
        rows, even if they cannot fail as they stand.
        """
        n, B, height, width = space.n, space.cells, space.height, space.width
        line, r, c, v = _coefficients(space)
        level = np.concatenate([np.full(g.binds.shape[1], g.level) for g in space.groups])
        exists = np.ones((n * B, width), bool)
        exists[:, 1 : space.d + 1] = space.layout.step.reshape(n * B, -1) > 0
        exists[:, space.levels == Level.ATOM] &= occupied.reshape(-1, 1)
        exists[np.arange(n * B) % B > 0] &= space.levels == Level.ATOM
        line, r, c, v = (array[exists[line, c]] for array in (line, r, c, v))

        needed, self.idle = _needed(space, level, line, r, c, v)
        needed[..., [total_mass, *kept]] = True
        needed &= np.hstack([group.binds for group in space.groups])
        needed[..., level == Level.ATOM] &= occupied[..., None]
        needed = _first_copies(needed, level)
        row = _first_line(line, level[r], B) * height + r
        line, r, c, v, row = (array[needed.ravel()[row]] for array in (line, r, c, v, row))
        column = _first_line(line, space.levels[c], B) * width + c
        v = np.where(np.isinf(v), np.sign(v), v)
        v = v * np.where(level[r] == Level.POOL, n * space.problem.shares[line // B], 1)

        used = np.zeros((n, B, width), bool)
        used.ravel()[column] = True
        if cost is not None:
            earning = cost.row // (cost.shape[0] // space.lines), cost.col
            used.reshape(n * B, -1)[earning] |= exists[earning]
        used[..., : space.d + 1] = exists.reshape(n, B, -1)[..., : space.d + 1]
        self.rows = _numbered(needed)
        self.columns, self.perturbations = (
            _numbered(used & ~space.perturbs),
            _numbered(used & space.perturbs),
        )
        self.row_line, local = np.nonzero(needed.reshape(n * B, -1))
        self.row_own = level[local] == Level.ATOM
        self.column_line, local = np.nonzero(self.columns.reshape(n * B, -1) >= 0)
        self.column_own = space.levels[local] == Level.ATOM

        def matrix(places: Array) -> sp.csr_array:
            place = places.ravel()[column]
            where = self.rows.ravel()[row[place >= 0]], place[place >= 0]
            return sp.csr_array((v[place >= 0], where), (len(self.row_line), places.max() + 1))

        self.mass_rows = self.rows[:, 0, total_mass]
        h = np.zeros(len(self.row_line))
        h[self.mass_rows] = 1
        cones = merge(copy for cone in space.cones for copy in self._copies(cone))
        self.set, self.sensitivity = (
            ConicSet(matrix(self.columns), h, cones),
            matrix(self.perturbations),
        )

    def _copies(self, cone: Cone) -> list[Cone]:
        rows = self.rows[:, :, cone.rows].reshape(-1, cone.rows.shape[1])
        rows = rows[rows[:, 0] >= 0]
        sizes = (rows >= 0).sum(axis=1)
        parts = [(size, rows[sizes == size]) for size in sorted(set(sizes.tolist()))]
        return [Cone(cone.kind, p[p >= 0].reshape(-1, size), cone.alpha) for size, p in parts]


def _coefficients(space: Space) -> tuple[Array, ...]:
    """Every coefficient's line, row, column and value."""
    parts = []
    for group in space.groups:
        form = group.form.without_zeros()
        line, r = np.divmod(form.row, form.shape[0] // space.lines)
        parts.append([line, group.first + r, form.col, form.data])
    return tuple(map(np.concatenate, zip(*parts)))


def _needed(
    space: Space, level: Array, line: Array, r: Array, c: Array, v: Array
) -> tuple[Array, Array]:
    """Which rows ``(n, cells, height)`` can fail, and which ``(n, height)`` are zero throughout."""
    by_row, pooled = level == Level.ROW, level == Level.POOL

    def anywhere(chosen: Array) -> Array:
        found = np.zeros((space.n, space.cells, space.height), bool)
        found.reshape(space.lines, -1)[line[chosen], r[chosen]] = True
        found[..., by_row] = found[..., by_row].any(axis=1, keepdims=True)
        found[..., pooled] = found[..., pooled].any(axis=(0, 1))
        return found

    moves = anywhere((c > 0) & ~space.perturbs[c])
    negative, absent = anywhere((c == 0) & (v < 0)), anywhere((c == 0) & (v == np.inf))
    idle = ~(moves | anywhere(c == 0))
    needed = np.ones_like(moves)
    for cone in space.cones:
        if cone.kind == "nonneg":
            rows = cone.rows.ravel()
            needed[..., rows] = ((moves | negative) & ~absent)[..., rows]
        elif cone.kind in ("zero", "soc"):
            rows = cone.rows[:, int(cone.kind == "soc") :].ravel()
            needed[..., rows] = ~idle[..., rows]
    needed[..., 0] = True  # that each mass is not negative
    return needed, idle[:, 0]


def _first_copies(marked: Array, level: Array) -> Array:
    marked[:, 1:, level != Level.ATOM] = False
    marked[1:, :, level == Level.POOL] = False
    return marked


def _first_line(line: Array, level: Array, cells: int) -> Array:
    return np.where(level == Level.ATOM, line, np.where(level == Level.ROW, line - line % cells, 0))


def _numbered(present: Array) -> Array:
    return np.where(present, np.cumsum(present).reshape(present.shape) - 1, -1)
