"""The general program under bounds that move, in units that move with them.

A bound is the constant ``h`` of its rows, so it alone would do. But a radius that has grown ten
thousand times leaves second moments of 1e8 in the old units, which a solver cannot resolve. So all
the steps are stretched by one number ``s``, to the steps that the new bounds would have been given.

A column of degree ``k`` in the move is then in units of ``s**k``, and each row is divided by its
own lowest power of ``s``. That changes the variables and maps each cone onto itself, so the value
is the same for every ``s``. A poor choice costs only a solver's digits.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from advsvm.errors import UncertifiedWarning
from advsvm.reformulate.assembly import Assembly
from advsvm.reformulate.functions import Homogeneous
from advsvm.reformulate.lowering import Lowering
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.motion import Factor, Factors, Motion, MovingMatrix, Product
from advsvm.reformulate.scaling import Scaling, choose_scaling, power_of_two, room_about
from advsvm.spec.bounds import SlackAt, parameters_of, shared_line, with_bounds, without_bounds
from advsvm.spec.derivatives import dependence
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Bound, Values
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

SAME_UNITS = 16
"""Bounds within this ratio share their units, which take as long to choose as a small solve."""

LEAST_STRETCH = 2.0**-30
"""Where nothing can move. The dual's optimum is then only a limit, which this brings within a
solver's tolerance."""

MOST_MISFIT = 2.0**15
"""The ratio of a column's unit to its values. Beyond it, Clarabel has erred by 1e-4 and more."""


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
    conic = assembly.set
    bounded = _bounded_coordinates(space)
    column_degrees, invariant = _degrees(space, bounded)
    degrees = _on_set(assembly.columns, column_degrees)
    entries = conic.G.tocoo()
    lowest = np.full(len(conic.h), np.inf)
    np.minimum.at(lowest, entries.row, degrees[entries.col])
    exponents = degrees[entries.col] - _row_degrees(assembly, lowest)[entries.row]
    exponents[_on_set(assembly.rows, invariant)[entries.row]] = 0

    def part(chosen: Array) -> sp.csr_array:
        where = entries.row[chosen], entries.col[chosen]
        return sp.csr_array((entries.data[chosen], where), conic.G.shape)

    G, h, moving = [], [Product(sp.csr_array(conic.h[:, None]))], []
    other = np.ones(entries.nnz, bool)
    for c, held in space.held.items():
        assert c.bound
        own = np.isin(entries.row, assembly.rows[..., space.rows[c]])
        other &= ~own
        powers = {k: Factor() for k in np.unique(degrees[entries.col[own]]).tolist()}
        G += [Product(part(own & (degrees[entries.col] == k)), f) for k, f in powers.items()]
        rows = _BoundRows.of(c.bound, held, _sensitivity(space, assembly, c), powers)
        h.append(Product(rows.matrix, rows.constants, sp.csr_array(np.ones((1, 1)))))
        moving.append(rows)

    powers = {k: Factor() for k in {*exponents[other].tolist(), *degrees.tolist()} - {0}}
    for k in np.unique(exponents[other]).tolist():
        G.append(Product(part(other & (exponents == k)), powers.get(k)))
    gain = [
        Product(sp.diags_array(1.0 * (degrees == k), format="csr"), powers.get(k))
        for k in np.unique(degrees).tolist()
    ]
    masses = assembly.columns[..., 0]
    unstretched = (degrees[entries.col] == 0) & ~np.isin(entries.col, masses)
    stretch = _Stretch(space, bounded, degrees.max(), lags=(unstretched & ~other).any())

    def read(values: Values) -> Factors:
        s = stretch(values)
        factors: dict[Factor, Array | float] = {factor: s**k for k, factor in powers.items()}
        for rows in moving:
            factors |= rows.read(values, s)
        return factors

    matrices = (MovingMatrix(tuple(terms)) for terms in (G, h, gain))
    return Motion(next(matrices), next(matrices), next(matrices), (read,), may_be_empty=True)


@dataclass(frozen=True)
class _BoundRows:
    """The rows of one constraint. Their ``h`` is ``matrix`` times the bound plus what was ``held``.

    Their columns of each degree have a factor among the ``powers``.
    """

    bound: Bound
    held: Array
    matrix: sp.csr_array
    powers: dict[float, Factor]
    constants: Factor

    @classmethod
    def of(
        cls,
        bound: Bound,
        held: Array,
        sensitivity: sp.csr_array,
        powers: dict[float, Factor],
    ) -> "_BoundRows":
        size = held.shape[1]
        copies = sensitivity.shape[1] // size
        held = shared_line(held[:copies])
        if len(held) == 1 and not bound.by_row:  # one line then serves all the copies
            sensitivity = sensitivity @ sp.kron(np.ones((copies, 1)), sp.eye_array(size))
        return cls(
            bound, held, sp.csr_array(sensitivity), powers, Factor((sensitivity.shape[1], 1))
        )

    def read(self, values: Values, s: float) -> Factors:
        """A bound that is far from binding would dwarf the program, so it sets its rows' unit."""
        constants = (self.bound.at(values) + self.held).ravel()[: self.matrix.shape[1]]
        unit = max(s ** min(self.powers, default=0), np.abs(self.matrix @ constants).max())
        factors: dict[Factor, Array | float] = {self.constants: constants[:, None] / unit}
        return factors | {factor: s**k / unit for k, factor in self.powers.items()}


class _Stretch:
    """The ``s`` for some values of the parameters: the most by which any step has grown."""

    def __init__(self, space: Lowering, bounded: Array, degree: float, lags: bool) -> None:
        """The coordinates that are ``bounded`` are stretched, in columns up to this ``degree``.

        It ``lags`` if a bound is on a function that is not homogeneous, and so keeps its units.
        """
        template, scaling = space.problem, space.scaling
        self.template, self.scaling = template, scaling
        self.bounded, self.degree, self.lags = bounded, degree, lags
        self.slacks = [SlackAt(c, template, scaling.centre) for c in template.moments if c.bound]
        self.known: dict[bytes, tuple[float, float]] = {}

    def __call__(self, values: Values) -> float:
        slacks = np.concatenate([slack(values).ravel() for slack in self.slacks])
        with np.errstate(divide="ignore"):
            sizes = np.round(np.log(np.abs(slacks)) / np.log(SAME_UNITS)) + 0
        key = sizes.tobytes() + np.sign(slacks).tobytes()
        if key not in self.known:
            self.known[key] = self._choose(values)
        s, misfit = self.known[key]
        if misfit > MOST_MISFIT:
            names = " and ".join(p.name() for p in parameters_of(self.template))
            warnings.warn(
                f"At this value of {names}, the program's units are off by a factor of "
                f"{misfit:.0e}, and a solver may be inaccurate. Build it again at this value.",
                UncertifiedWarning,
                stacklevel=2,
            )
        return s

    def _choose(self, values: Values) -> tuple[float, float]:
        """The stretch, and by how much it overshoots the column that has grown least."""
        first, now = self.scaling, choose_scaling(with_bounds(self.template, values))
        moves = (first.step > 0) & self.bounded
        grown = now.step[moves] / first.step[moves]
        shifted = np.abs(now.centre - first.centre)[moves] / first.step[moves]
        s = float(power_of_two(np.maximum(grown, shifted).max(initial=LEAST_STRETCH)))
        misfit = (s / grown[grown > 0].min(initial=s)) ** self.degree
        return s, max(misfit, s, 1 / s) if self.lags else misfit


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


def _row_degrees(assembly: Assembly, lowest: Array) -> Array:
    """The power of ``s`` that divides each row, from the ``lowest`` degree among its columns.

    All the rows of a cone share one. A matrix may instead be scaled by a diagonal on both sides.
    """
    degrees = np.zeros(len(lowest))
    for cone in assembly.set.cones:
        own = lowest[cone.rows]
        if cone.kind == "psd":
            i, j = np.triu_indices(cone.order)
            diagonal = np.nan_to_num(own[:, i == j], posinf=0)
            degrees[cone.rows] = (diagonal[:, i] + diagonal[:, j]) / 2
        else:
            degrees[cone.rows] = np.nan_to_num(own.min(axis=1, keepdims=True), posinf=0)
    return degrees


def _sensitivity(space: Lowering, assembly: Assembly, c: Constraint) -> sp.csr_array:
    """How the set's rows change with each entry of a slack, on each row or in the pool."""
    columns = assembly.perturbations[: 1 if c.pooled else None, 0, space.multipliers[c]]
    return assembly.sensitivity[:, columns.ravel()]


def _on_set(places: Array, marks: Array) -> Array:
    """Marks on the space's rows or columns, on their copies at these ``places`` of the set."""
    found = np.zeros(places.max() + 1, marks.dtype)
    found[places[places >= 0]] = np.broadcast_to(marks, places.shape)[places >= 0]
    return found
