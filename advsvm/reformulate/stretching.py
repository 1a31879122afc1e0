"""The general program under bounds that move, in units that move with them.

A bound is the constant ``h`` of its rows, so it alone would do. But a radius that has grown ten
thousand times leaves second moments of 1e8 in the old units, which a solver cannot resolve. So all
the steps are stretched by one number ``s``, to the steps that the new bounds would have been given.

A column of degree ``k`` in the move is then in units of ``s**k``, and each row is divided by its
own lowest power of ``s``. That changes the variables and maps each cone onto itself, so the value
is the same for every ``s``. A poor choice costs only a solver's digits.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from advsvm.errors import UncertifiedWarning, warn
from advsvm.reformulate.assembly import Assembly
from advsvm.reformulate.functions import Homogeneous
from advsvm.reformulate.lowering import Lowering
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.motion import Factor, Factors, Motion, Product, summed
from advsvm.reformulate.scaling import Scaling, choose_scaling, power_of_two, room_about
from advsvm.spec.bounds import SlackAt, parameters_of, shared_line, with_bounds, without_bounds
from advsvm.spec.conic import ConicSet
from advsvm.spec.derivatives import dependence
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Values
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse
from advsvm.spec.tracing import Constraint

SAME_UNITS = 16
"""Bounds within this ratio share their units, which take as long to choose as a small solve."""

LEAST_STRETCH = 2.0**-30
"""Where nothing can move. The dual's optimum is then only a limit, which this brings within a
solver's tolerance."""

MOST_MISFIT = 2.0**15
"""The ratio of a column's unit to its values. Beyond it, Clarabel has erred by 1e-4 and more."""

_REMEMBERED = 16  # choices of units, which is enough to repeat a sweep over sixteen orders

_SPARE = 2.0**-40
"""Of a bound. One that is exactly spent, as a raw moment with no variance, would set no step."""


def template_scaling(template: Problem) -> Scaling:
    """Units for the first bounds, which take nothing for granted that other bounds could undo.

    So a mean that moves is not stated, and only the other constraints can pin a coordinate.
    """
    kept = [c for c in template.constraints if not c.bound or c.curved or c.bound.has_value]
    first = choose_scaling(replace(template, constraints=tuple(kept)))
    room = room_about(without_bounds(template), first.centre)
    step = np.where(first.step > 0, first.step, first.step.max() or 1.0)
    step = np.where((room.up == 0) & (room.down == 0), 0.0, step)
    return Scaling(first.centre, step, stated_means(template, lasting=True))


def stretched(space: Lowering, assembly: Assembly) -> Motion:
    conic, bounded = assembly.set, _bounded_coordinates(space)
    column_degrees, invariant = _degrees(space, bounded)
    degrees, entries = _on_set(assembly.columns, column_degrees), Sparse.read(conic.G)

    moving, G = [], []
    others = np.ones(len(entries.data), bool)
    for c in space.held:
        own = np.isin(entries.row, assembly.rows[..., space.rows[c]])
        moving.append(_BoundRows(c, space, assembly, entries.only(own), degrees))
        G += moving[-1].G
        others &= ~own

    exponents = degrees[entries.col] - _row_degrees(conic, entries, degrees)[entries.row]
    exponents[_on_set(assembly.rows, invariant)[entries.row]] = 0
    powers = {k: Factor() for k in sorted({*exponents[others], *degrees} - {0})}
    G += _by_power(entries.only(others), exponents[others], powers)
    gain = _by_power(Sparse.identity(len(degrees), len(degrees)), degrees, powers)
    h = [Product(sp.csr_array(conic.h[:, None])), *(rows.h for rows in moving)]
    stretch = _Stretch(space.problem, space.scaling, bounded)

    def read(values: Values) -> Factors:
        s, excess = stretch(values)
        factors: dict[Factor, Array | float] = {factor: s**k for k, factor in powers.items()}
        misfit = excess ** degrees.max()
        for rows in moving:
            own_factors, own_misfit = rows.read(values, s)
            factors |= own_factors
            misfit = max(misfit, own_misfit)
        _warn_of_misfit(space.problem, misfit)
        return factors

    return Motion(summed(G), summed(h), summed(gain), (read,), may_be_empty=True)


def _by_power(entries: Sparse, exponents: Array, powers: dict[float, Factor]) -> list[Product]:
    """A matrix whose entries are multiplied by these powers of ``s``."""
    return [
        Product(entries.only(exponents == k).tocsr(), powers.get(k)) for k in np.unique(exponents)
    ]


def _warn_of_misfit(template: Problem, misfit: float) -> None:
    if misfit > MOST_MISFIT:
        names = " and ".join(p.name() for p in parameters_of(template))
        warn(
            f"At this value of {names}, the program's units are off by a factor of {misfit:.0e}, "
            "and a solver may be inaccurate. Build it again, with this value as a number.",
            UncertifiedWarning,
        )


class _BoundRows:
    """The terms of ``G`` and ``h`` in the rows of one constraint whose bound moves.

    They *lag* if its moment is not homogeneous in the move, and so keeps its first units.
    """

    def __init__(
        self, c: Constraint, space: Lowering, assembly: Assembly, entries: Sparse, degrees: Array
    ) -> None:
        assert c.bound
        self._bound, exponents = c.bound, degrees[entries.col]
        self._powers = {k: Factor() for k in np.unique(exponents)}
        self._lag = not np.isin(entries.col[exponents == 0], assembly.columns[..., 0]).all()
        self.G = _by_power(entries, exponents, self._powers)

        places = assembly.perturbations[: 1 if c.pooled else None, 0, space.multipliers[c]]
        copies, size = places.shape
        matrix = assembly.sensitivity[:, places.ravel()]
        self._held = shared_line(space.held[c][:copies])
        if len(self._held) == 1 and not c.bound.by_row:  # one line then serves all the rows
            matrix = matrix @ sp.kron(np.ones((copies, 1)), sp.eye_array(size))
        self._constants = Factor((matrix.shape[1], 1))
        self.h = Product(sp.csr_array(matrix), self._constants, sp.csr_array([[1.0]]))

    def read(self, values: Values, s: float) -> tuple[Factors, float]:
        """Their factors and misfit. A bound that is far from binding sets their unit."""
        constants = (self._bound.at(values) + self._held).reshape(-1, 1)
        unit = max(s ** min(self._powers, default=0), np.abs(self.h.left @ constants).max())
        powers = {factor: s**k / unit for k, factor in self._powers.items()}
        return {self._constants: constants / unit, **powers}, max(unit, 1 / s) if self._lag else 1


class _Stretch:
    """The most by which any step of the ``bounded`` coordinates has grown, which is ``s``.

    A call also returns the most by which ``s`` exceeds the growth of another.
    """

    def __init__(self, template: Problem, scaling: Scaling, bounded: Array) -> None:
        self._template, self._first, self._moves = template, scaling, bounded & (scaling.step > 0)
        self._slacks = [SlackAt(c, template, scaling.centre) for c in template.moments if c.bound]
        self._known: list[tuple[Array, tuple[float, float]]] = []

    def __call__(self, values: Values) -> tuple[float, float]:
        slacks = np.concatenate([slack(values).ravel() for slack in self._slacks])
        for others, chosen in self._known:
            if _are_alike(slacks, others):
                return chosen
        chosen = self._choose(values)
        self._known = [(slacks, chosen), *self._known][:_REMEMBERED]
        return chosen

    def _choose(self, values: Values) -> tuple[float, float]:
        bounds = {c: c.bound.at(values) for c in self._template.constraints if c.bound}
        bounds = {c: bound + _SPARE * c.curved * np.abs(bound) for c, bound in bounds.items()}
        first, now = self._first, choose_scaling(with_bounds(self._template, bounds))
        steps = first.step[self._moves]
        grown = now.step[self._moves] / steps
        shifted = np.abs(now.centre - first.centre)[self._moves] / steps
        s = float(power_of_two(np.maximum(grown, shifted).max(initial=LEAST_STRETCH)))
        return s, s / grown[grown > 0].min(initial=s)


def _are_alike(slacks: Array, others: Array) -> bool:
    sizes = np.abs([slacks, others])
    near = sizes.max(axis=0) <= SAME_UNITS * sizes.min(axis=0)
    return bool((near & (np.sign(slacks) == np.sign(others))).all())


def _bounded_coordinates(space: Lowering) -> Array:
    """Marks on those that some moment with a moving bound depends on. Only they are stretched."""
    seen = [dependence(c.left, space.at, space.d).indices for c in space.held]
    return np.isin(np.arange(space.d), np.concatenate(seen))


def _degrees(space: Lowering, bounded: Array) -> tuple[Array, Array]:
    """The degree of each of the space's columns, and marks on its rows that stay as they are.

    Those are the epigraphs such as ``t >= u²``, which read the same in all units. A mass has degree
    zero, and so has a function that is not homogeneous.
    """
    degrees, invariant = np.zeros(space.width), np.zeros(space.height, bool)
    degrees[1 : space.d + 1] = bounded
    if space.lift:
        monomials = space.lift.monomials
        degrees[: monomials.count()] = monomials.of_factors(1.0 * bounded, 0.0).sum(axis=-1)
        invariant[space.lift.rows] = True
    for function in space.epigraphs.homogeneous:
        lowest, highest = _range_of_degrees(function, degrees, space)
        invariant[function.rows] = pure = (lowest == highest).all()
        degrees[function.columns] = lowest.min()
        degrees[function.columns][: function.size] = lowest * (function.degree if pure else 1)
    return degrees, invariant


def _range_of_degrees(
    function: Homogeneous, degrees: Array, space: Lowering
) -> tuple[Array, Array]:
    """For each of a function's values, the lowest and the highest degree in its argument."""
    form = function.argument
    form = form.only((form.data != 0) & ~space.perturbs[form.col])
    entries = form.shape[0] // space.lines
    value = form.row % entries // (entries // function.size)
    lowest, highest = np.full(function.size, np.inf), np.full(function.size, -np.inf)
    np.minimum.at(lowest, value, degrees[form.col])
    np.maximum.at(highest, value, degrees[form.col])
    return np.nan_to_num(lowest, posinf=0), np.nan_to_num(highest, neginf=0)


def _row_degrees(conic: ConicSet, entries: Sparse, column_degrees: Array) -> Array:
    """The power of ``s`` that divides each row, which is the lowest degree among its columns.

    All the rows of a cone share one. A matrix may instead be scaled by a diagonal on both sides.
    """
    lowest, degrees = np.full(len(conic.h), np.inf), np.zeros(len(conic.h))
    np.minimum.at(lowest, entries.row, column_degrees[entries.col])
    for cone in conic.cones:
        own = lowest[cone.rows]
        if cone.kind == "psd":
            i, j = np.triu_indices(cone.order)
            diagonal = np.nan_to_num(own[:, i == j], posinf=0)
            degrees[cone.rows] = (diagonal[:, i] + diagonal[:, j]) / 2
        else:
            degrees[cone.rows] = np.nan_to_num(own.min(axis=1, keepdims=True), posinf=0)
    return degrees


def _on_set(places: Array, marks: Array) -> Array:
    """Marks on the space's rows or columns, on their copies at these ``places`` of the set."""
    found = np.zeros(places.max() + 1, marks.dtype)
    found[places[places >= 0]] = np.broadcast_to(marks, places.shape)[places >= 0]
    return found
