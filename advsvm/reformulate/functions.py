"""A convex or concave function becomes a new column, and the cones of its epigraph.

The arguments are brought to unit size first, since CVXPY's cones hold fixed constants.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from advsvm.reformulate.forms import Form, constant, positive, scaled
from advsvm.reformulate.lmi import as_lmi
from advsvm.reformulate.space import Level, Space
from advsvm.spec.epigraphs import conic_arguments, conic_epigraph
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node
from advsvm.spec.sparse import total
from advsvm.spec.trees import curvature, degree

_LARGEST_EXPONENT = 700  # beyond it exp overflows


class Homogeneous(NamedTuple):
    """The ``columns`` and ``rows`` of the epigraph of a function of some ``degree``.

    The first ``size`` columns are its values, each of an equal share of the argument's entries.
    A maximum lists no rows, and only the part of its argument that moves.
    """

    degree: float
    size: int
    argument: Form
    columns: slice
    rows: slice


@dataclass(frozen=True)
class Epigraphs:
    """Each method returns a form that can equal a function, and otherwise errs as it bends."""

    space: Space
    lmi: bool
    homogeneous: list[Homogeneous] = field(default_factory=list)

    def of(self, node: Node, arg: Form) -> Form:
        """A function in the table of conjugates."""
        space = self.space
        if node.op == "max":
            return self._maximum(node, arg)
        if node.op == "huber":
            return self._huber(node, arg)
        if node.op == "exp":
            shift = space.value(node.args[0]) if space.level == Level.ATOM else space.offsets(arg)
            shift = np.clip(np.nan_to_num(shift), -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
            return scaled(self._cones(node, [total([arg, constant(-shift)])]), np.exp(shift))
        if node.quadratic:
            return self._square(node, arg)
        if node.op == "power" and node.data > 2 and node.even:
            # For most even exponents, CVXPY would silently demand a non-negative base.
            arg = self.of(Node("abs", node.shape, node.args), arg)
        return self._homogeneous(node, arg)

    def of_unknown(self, node: Node, args: list[Form]) -> tuple[Form, Array]:
        """Any other function. Also returns the columns that perturb the rows of its conic form."""
        space, unit = self.space, np.ones((self.space.lines, 1))
        args = [form for form, arg in zip(args, node.args) if arg in conic_arguments(node)]
        if degree(node) == 1:
            unit = positive(
                np.hstack([space.sizes(arg) for arg in args]).max(axis=1, keepdims=True)
            )
        args = [scaled(arg, np.repeat(1 / unit, arg.shape[0] // space.lines)) for arg in args]
        height = len(conic_epigraph(node).h)
        perturbation, columns = space.perturbed(constant(np.zeros(space.lines * height)))
        value = self._cones(node, args, scaled(perturbation, np.repeat(1 / unit, height)))
        return scaled(value, np.repeat(unit, node.size)), columns

    def _homogeneous(self, node: Node, arg: Form) -> Form:
        sizes = self.space.sizes(arg)
        size = sizes if node.elementwise else sizes.max(axis=1, keepdims=True)
        unit, width, height = positive(size), self.space.width, self.space.height
        value = self._cones(node, [scaled(arg, np.broadcast_to(1 / unit, sizes.shape))])
        if node.op == "log":
            return total([value, constant(np.log(unit))])
        if node.op == "entr":
            return total([scaled(value, size), scaled(arg, -np.log(unit))])
        k = degree(node) or 1.0
        columns, rows = slice(width, self.space.width), slice(height, self.space.height)
        self.homogeneous.append(Homogeneous(k, node.size, arg, columns, rows))
        return scaled(value, (size if k > 0 else unit) ** k)

    def _square(self, node: Node, arg: Form) -> Form:
        """Expand about the centre, so that the cone holds only what moves."""
        offset = self.space.offsets(arg)
        rest = total([arg, constant(-offset)])
        flat = total([constant(offset**2), scaled(rest, 2 * offset)])
        if node.op == "sum_squares":
            flat = self.space.each(np.ones((1, node.args[0].size)), flat)
        return total([flat, self._homogeneous(node, rest)])

    def _maximum(self, node: Node, table: Form) -> Form:
        """Measured from its value at the centre, so that a distant branch sets no unit."""
        space, k = self.space, node.args[0].shape[1]
        top = space.offsets(table).reshape(space.lines, -1, k).max(axis=2)
        unit = space.sizes(table, with_constant=False).reshape(space.lines, -1, k).max(axis=2)
        columns = slice(space.width, space.width + node.size)
        moving = table.only(table.col > 0)
        self.homogeneous.append(Homogeneous(1.0, node.size, moving, columns, slice(0)))
        value = total([constant(top), scaled(space.fresh(node.size, 1), unit)])
        leads = total([value.take(np.repeat(np.arange(value.shape[0]), k)), -table])
        space.require(scaled(leads, 1 / positive(space.sizes(leads))), "nonneg")
        return value

    def _huber(self, node: Node, arg: Form) -> Form:
        """The least ``v² + 2M|w|`` with ``v + w = arg``. The smaller part gets the new column."""
        size, M = self.space.sizes(arg), node.data
        inner = (size < M) & (not self.space.problem.parametric)  # v alone is small at any bound
        shift = scaled(self.space.fresh(node.size), np.where(inner, -(size**2) / (M or 1), M))
        v = total([scaled(arg, inner), shift])
        w = total([scaled(arg, ~inner), -shift])
        square = self._homogeneous(Node("power", node.shape, node.args, 2.0), v)
        return total([square, 2 * M * self._homogeneous(Node("abs", node.shape, node.args), w)])

    def _cones(self, node: Node, args: list[Form], perturbation: Form | None = None) -> Form:
        space, epigraph = self.space, conic_epigraph(node)
        value = space.fresh(node.size, curvature(node))
        spare = epigraph.G.shape[1] - sum(form.shape[0] for form in (value, *args)) // space.lines
        columns = space.stack([value, *args, space.fresh(spare)] if spare else [value, *args])
        parts = [space.each(epigraph.G, columns), constant(np.tile(epigraph.h, space.lines))]
        rows, cones = (
            total(parts if perturbation is None else [*parts, perturbation]),
            epigraph.cones,
        )
        if self.lmi:
            mix, cones = as_lmi(epigraph)
            rows = space.each(mix, rows)
        space.require(rows, cones)
        return value
