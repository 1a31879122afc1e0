"""The columns and cones of one atom, on every cell of every row at once.

A *line* is one cell of one row. Columns 1 to ``d`` stand for ``u``, where the line's atom is at
``centre + step * u``. The program later multiplies an atom's columns by its mass, so column 0,
the constant, becomes that mass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.forms import Form, constant, constants, scaled
from advsvm.spec.cones import Cone
from advsvm.spec.interval import Array, spread_to
from advsvm.spec.nodes import Node, linear_maps, repeated
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse, stacked, total


class Level(IntEnum):
    """A column or a constraint is repeated for each atom, for each row, or not at all.

    Outside the level of an atom, an atom's column stands for its expectation.
    """

    ATOM = 0
    ROW = 1
    POOL = 2


@dataclass(frozen=True)
class Layout:
    """Where the atoms are expected: a ``centre`` and a ``step`` ``(n, cells, d)`` for each.

    The cells that are ``near`` ``(n, cells)`` keep their row's own units.
    """

    centre: Array
    step: Array
    near: Array


@dataclass(frozen=True)
class Group:
    """Forms from row ``first`` on, which must lie in cones where ``binds`` ``(cells, size)``."""

    form: Form
    first: int
    level: Level
    binds: Array
    kinds: frozenset[str]


class Space:
    """For each column it keeps a ``level``, a ``bend`` and whether it ``perturbs``.

    The bend is 1 if the column only bounds a convex function from above, and -1 if it bounds a
    concave one from below. A column that perturbs is held at zero and never reaches a solver. It
    is added to an expression, so that the Lagrangian's derivative in it is that expression's price.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.n, self.cells, self.d = layout.centre.shape
        self.lines = self.n * self.cells
        self.at = problem.on(layout.centre)
        self.level, self.binds, self.height = Level.ATOM, np.ones((self.cells, 1), bool), 0
        self.levels, self.bends, self.perturbs = (
            np.zeros(1, int),
            np.zeros(1, int),
            np.zeros(1, bool),
        )
        self.groups: list[Group] = []
        self.cones: list[Cone] = []
        self.u = self.fresh(self.d)
        self.point = total([constant(layout.centre), scaled(self.u, layout.step)])

    @property
    def width(self) -> int:
        return len(self.levels)

    def fresh(self, count: int, bend: int = 0, perturbs: bool = False) -> Form:
        """New columns."""
        start, rows = self.width, self.lines * count
        self.levels = np.concatenate([self.levels, np.full(count, int(self.level))])
        self.bends = np.concatenate([self.bends, np.full(count, bend)])
        self.perturbs = np.concatenate([self.perturbs, np.full(count, perturbs)])
        every = np.arange(rows)
        return Form(every, start + every % count, np.ones(rows), (rows, start + count))

    def perturbed(self, form: Form) -> tuple[Form, Array]:
        """The form with a perturbation of each entry, and the columns of those."""
        size = form.shape[0] // self.lines
        columns = self.width + np.arange(size)
        return total([form, self.fresh(size, perturbs=True)]), columns

    def require(self, form: Form, cones: str | Sequence[Cone], binds: Array | None = None) -> Array:
        """Constrain a form to cones, or to one cone named by its kind. Return the new rows."""
        local = np.arange(form.shape[0] // self.lines)
        if isinstance(cones, str):
            cones = [Cone(cones, local[:, None] if cones in ("zero", "nonneg") else local[None])]
        self.cones += [replace(cone, rows=cone.rows + self.height) for cone in cones]
        binds = spread_to(self.binds if binds is None else binds, (self.cells, len(local)))
        self.groups.append(
            Group(form, self.height, self.level, binds, frozenset(c.kind for c in cones))
        )
        self.height += len(local)
        return self.height - len(local) + local

    def form(self, node: Node) -> Form:
        """The form of a node that is linear in its arguments."""
        if not node.random:
            return constant(self.value(node))
        if node.op == "xbar":
            return self.point
        if node.reshapes:
            return self.form(node.args[0])
        if node.op in ("add", "neg") and all(arg.size == node.size for arg in node.args):
            added = total([self.form(arg) for arg in node.args])
            return -added if node.op == "neg" else added
        return total([M @ self.form(arg) for arg, M in linear_maps(node, self._factor, self.lines)])

    def value(self, node: Node) -> Array:
        """A node's value at the centres, as ``(lines, size)``."""
        shape = (self.n, self.cells, node.size)
        return spread_to(self.at.flat(node), shape).reshape(self.lines, -1)

    def _factor(self, node: Node) -> Array:
        return self.at.flat(node) if self.at(node).shape[0] == 1 else self.value(node)

    def sizes(self, form: Form, with_constant: bool = True) -> Array:
        """The largest finite coefficient of each entry, ``(lines, size)``.

        Lines that are added up into one constraint all get the size of the near ones.
        """
        counted = (
            ~self.perturbs[form.col] & np.isfinite(form.data) & (with_constant | (form.col > 0))
        )
        sizes: Array = np.zeros(form.shape[0])
        np.maximum.at(sizes, form.row[counted], np.abs(form.data[counted]))
        sizes = sizes.reshape(self.n, self.cells, -1)
        if self.level != Level.ATOM:
            axes = (0, 1) if self.level == Level.POOL else 1
            near = (sizes * self.layout.near[..., None]).max(axis=axes, keepdims=True)
            sizes = spread_to(near, sizes.shape)
        return sizes.reshape(self.lines, -1)

    def offsets(self, form: Form) -> Array:
        """The constants ``(lines, size)``. Lines that are added up get those of a near one."""
        values = constants(form).reshape(self.lines, -1)
        return values if self.level == Level.ATOM else values[self.home_lines()]

    def home_lines(self) -> Array:
        """For each line, the first near line of its row."""
        home = np.arange(self.n) * self.cells + self.layout.near.argmax(axis=1)
        return np.repeat(home, self.cells)

    def curvatures(self, form: Form) -> set[int]:
        """Holds 1 if the form has a convex part, and -1 if it has a concave one."""
        signs = np.sign(form.data) * self.bends[form.col]
        return {sign for sign in (1, -1) if (signs == sign).any()}

    def each(self, M: Array | sp.sparray, form: Form) -> Form:
        """Apply one matrix to the entries of each line."""
        block = Sparse.read(M)
        return repeated(block.row, block.col, block.data, block.shape, self.lines) @ form

    def stack(self, forms: Sequence[Form]) -> Form:
        """Join the entries of several forms, line by line."""
        line = np.concatenate([np.arange(f.shape[0]) // (f.shape[0] // self.lines) for f in forms])
        return stacked(forms).take(np.argsort(line, kind="stable"))
