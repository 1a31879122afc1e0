"""Newton's method on the dual function of each row, and the row's curvature in its slopes.

The Hessian in the unknowns has a 2 × 2 block for each column, a border for the budgets on sums, and
a few *spokes*: terms of rank one, one for each atom's mass and one for each move's length. The
blocks are eliminated first, which leaves one small dense system, the *core*. Its unknowns are the
spokes' coefficients, the prices of the sums, and the common level of the pieces.
"""

from typing import NamedTuple

import numpy as np

from advsvm.spec.interval import Array
from advsvm.trainers.families.row_dual import (
    ANCHOR,
    EACH,
    HUBER,
    MASS,
    PRIOR,
    ROOT,
    SQUARE,
    SURELY,
    Atoms,
    Row,
    add_cost,
    copy,
    dual_value,
    fill,
    find_levels,
)
from advsvm.trainers.jit import subroutine

MAX_STEPS = 100
MAX_CUTS, CUT = 25, 3
"""A step that falls short is divided by this, at most so many times."""

HEAT, COOLING = 0.5, 0.7
"""The temperature is this share of the levels' misfit, so that no mass that matters changes by
more than a factor of ``e²``. It falls to this share of itself at least, after each full step."""

MATTERS = 3.0
"""A mass matters if its logarithm is within this of the second largest's."""

LOG_OF_FAINT = -28.0
"""No mass is tied to a value below that, from which it could not rise in a few steps."""

FAINT_MASS = 1e-16
"""An atom with less than this of the mass changes no sum."""

ARMIJO = 0.1
"""The share of its promise that a step must keep."""

FIRST_DAMPING, LEAST_DAMPING = 1e-6, 1e-12
"""A column whose moves are all clipped has no curvature. It is given this share of what it would
have without its interval. Steps that fail raise the share, as in Levenberg and Marquardt's method.
"""

DECOUPLING = 1e-8
"""A block is singular if only one atom's entry is free to move. Its mixed term is then lessened by
this share, the root of the rounding unit, which errs as little as the cancellation that is left."""

ROUNDING = 1e-13
"""A promise below this share of the value cannot be told from rounding, and is taken on trust."""

MAX_GROWTH = 0.48
"""A price grows by ``1 / sqrt(1 - 2 r)`` where Newton's step says ``1 + r``, which is exact for the
price of a square. This limit on ``r`` is a factor of five."""


class System(NamedTuple):
    """The gradient and Hessian of a row's dual function."""

    has_unknowns: bool
    mass_steps: Array
    start: Array
    step: Array
    gradient: Array
    free: Array
    """The unknowns that the step may change."""
    blocks: Array
    """``(3, d)``: the entries of each column's block, and later of its inverse."""
    lines: Array
    """For each unknown of the core, its line of the Hessian against the columns' unknowns."""
    solved: Array
    """The same times the inverse of the blocks."""
    core: Array
    marginal: Array
    """``(atoms, sums + 2, d)``: the derivative of each cost. The last two are `SURELY`, `EACH`."""
    costs: Array
    spokes: Array
    """The atom of each spoke, plus the number of atoms if it is for a length."""

    @classmethod
    def empty(cls, count: int, d: int, unknown: Array) -> "System":
        sums = len(unknown) - 2 * d
        order = 2 * count + sums + 1
        start, step, gradient = np.zeros((3, 2 * d + sums))
        lines, solved = np.zeros((2, order, 2 * d))
        return cls(
            bool(unknown.any()),
            np.zeros((3, count)),
            start,
            step,
            gradient,
            np.zeros(len(step), bool),
            np.zeros((3, d)),
            lines,
            solved,
            np.zeros((order, order + 1)),
            np.zeros((count, sums + 2, d)),
            np.zeros((sums + 2, d)),
            np.zeros(2 * count, np.intp),
        )


@subroutine
def minimise(row: Row, unknowns: Array, atoms: Atoms, system: System) -> float:
    """Improve ``unknowns``, from a start whose masses are in ``atoms``. Return the least value.

    At a low temperature the dual function is a narrow, curved valley. So a poor start is taken
    at a higher one, whose excess ties the masses to their latest values and not to the anchors.
    That changes no solution, and the temperature falls as the masses settle.
    """
    start, step, damping, stage = system.start, system.step, FIRST_DAMPING, row.stage
    find_levels(row, unknowns, atoms)
    temperature, value = np.inf if system.has_unknowns else 0.0, 0.0
    settled, last_promise = True, np.inf
    for _ in range(MAX_STEPS):
        if settled:
            temperature = _temper(stage.temperature, temperature, atoms)
            value = dual_value(unknowns, temperature, atoms)
        if not system.has_unknowns:
            break
        order = linearise(row, unknowns, temperature, atoms, system, damping, FAINT_MASS)
        promise = _newton_step(system, order, step)
        if not promise > stage.accuracy**2 and temperature == stage.temperature:
            break
        copy(unknowns, start)
        length, trusted = 1.0, promise < ROUNDING * (1 + abs(value))
        for _ in range(MAX_CUTS):
            gain = _advance(row, start, step, length, system.gradient, unknowns)
            find_levels(row, unknowns, atoms)
            new = dual_value(unknowns, temperature, atoms)
            if trusted or (gain > 0 and new <= value - ARMIJO * gain):
                break
            length /= CUT
        value, settled = new, length == 1
        stuck, last_promise = trusted and promise > last_promise / 2, promise
        if settled and temperature == stage.temperature and (promise < stage.accuracy or stuck):
            break
        damping = max(damping / 10, LEAST_DAMPING) if settled else min(damping / length, 1.0)
    if temperature > stage.temperature:
        value = dual_value(unknowns, _temper(stage.temperature, 0.0, atoms), atoms)
    return value


@subroutine
def _temper(own: float, last: float, atoms: Atoms) -> float:
    """A temperature at which no mass that matters changes by much. Sets the softmax's prior."""
    logs, levels = atoms.logs, atoms.levels
    pieces, mean, first, second = logs.shape[1], 0.0, -np.inf, -np.inf
    for k in range(pieces):
        logs[MASS, k] = max(logs[MASS, k], LOG_OF_FAINT)
        mean += np.exp(logs[MASS, k]) * (levels[k] + own * (logs[ANCHOR, k] - logs[MASS, k]))
        first, second = max(first, logs[MASS, k]), max(second, min(first, logs[MASS, k]))
    misfit = 0.0
    for k in range(pieces):
        excess = levels[k] + own * (logs[ANCHOR, k] - logs[MASS, k]) - mean
        room = max(second - MATTERS - logs[MASS, k], 0.0)
        if excess > 0:
            misfit = max(misfit, excess / (1 + room))
        elif room == 0 and logs[MASS, k] > LOG_OF_FAINT:
            misfit = max(misfit, -excess)
    temperature = max(own, min(HEAT * misfit, COOLING * last))
    for k in range(pieces):
        share = own / temperature
        logs[PRIOR, k] = share * logs[ANCHOR, k] + (1 - share) * logs[MASS, k]
    return temperature


@subroutine
def _advance(
    row: Row, start: Array, step: Array, length: float, gradient: Array, out: Array
) -> float:
    """Move along an arc that keeps the prices from being negative. Return the first-order gain."""
    d, gain = len(row.threshold), 0.0
    for j in range(d):
        out[j] = start[j] + length * step[j]
        gain -= gradient[j] * length * step[j]
    for j in range(d, len(out)):
        floor = row.stage.eps / d if j < 2 * d else row.stage.eps
        growth = min(length * step[j] / (start[j] + floor), MAX_GROWTH)
        out[j] = start[j]
        if growth != 0:
            out[j] = max((start[j] + floor) / np.sqrt(1 - 2 * growth) - floor, 0.0)
        gain -= gradient[j] * min(out[j] - start[j], max(length * step[j], 0.0))
    return gain


@subroutine
def linearise(
    row: Row,
    unknowns: Array,
    temperature: float,
    atoms: Atoms,
    system: System,
    damping: float,
    faint: float,
) -> int:
    """Fill in the system, and return the order of its core.

    The level comes first there, then the sums, then the spokes. Masses below ``faint`` drop out.
    """
    (pieces, d), count = row.slopes.shape, len(atoms.masses)
    sums = len(unknowns) - 2 * d
    gradient, blocks, lines, core = system.gradient, system.blocks, system.lines, system.core
    for j in range(len(gradient)):
        gradient[j] = 0.0 if j < d else 1.0
    _clear(blocks, 3)
    _clear(lines, sums + 1)
    _clear(core, sums + 1)
    order = sums + 1
    for m in range(count):
        mass = atoms.masses[m]
        if m < pieces and mass < faint:
            continue
        marginal, costs = system.marginal[m], system.costs
        _clear(marginal, sums + 2)
        _clear(costs, sums + 2)
        radial = SURELY
        for t in range(len(row.function)):
            add_cost(row, t, atoms.moves[m], costs[row.budget[t]], marginal[row.budget[t]])
            radial = row.budget[t] if row.function[t] == ROOT else radial

        for j in range(d):
            compliance, own = mass * atoms.compliance[m, j], marginal[EACH, j]
            gradient[j] -= mass * atoms.moves[m, j]
            gradient[d + j] -= mass * costs[EACH, j]
            blocks[0, j] += compliance
            blocks[1, j] += compliance * own
            blocks[2, j] += compliance * own * own
        for b in range(sums):
            gradient[2 * d + b] -= mass * _total(costs[b])
            for j in range(d):
                compliance = mass * atoms.compliance[m, j] * marginal[b, j]
                lines[1 + b, j] += compliance
                lines[1 + b, d + j] += compliance * marginal[EACH, j]
            for c in range(sums):
                core[1 + b, 1 + c] += mass * _product(atoms.compliance[m], marginal[b], marginal[c])

        if m < pieces:
            # Each spoke is scaled so that its coefficient in the Hessian is 1 or -1.
            scale = np.sqrt(mass / temperature)
            _new_spoke(core, order)
            for j in range(d):
                lines[order, j] = scale * atoms.moves[m, j]
                lines[order, d + j] = scale * costs[EACH, j]
            core[0, order] = core[order, 0] = scale
            for b in range(sums):
                core[1 + b, order] = core[order, 1 + b] = scale * _total(costs[b])
            core[order, order], system.spokes[order - sums - 1] = -1.0, m
            order += 1
        if atoms.coupling[m] != 0:
            scale = np.sqrt(mass * abs(atoms.coupling[m]))
            _new_spoke(core, order)
            for j in range(d):
                lines[order, j] = scale * atoms.compliance[m, j] * marginal[radial, j]
                lines[order, d + j] = lines[order, j] * marginal[EACH, j]
            for b in range(sums):
                along = scale * _product(atoms.compliance[m], marginal[radial], marginal[b])
                core[1 + b, order] = core[order, 1 + b] = along
            core[order, order] = -1.0 if atoms.coupling[m] > 0 else 1.0
            system.spokes[order - sums - 1] = count + m
            order += 1

    for j in range(len(unknowns)):  # a price of zero stays there, if its budget has room to spare
        system.free[j] = row.unknown[j] and (j < d or unknowns[j] > 0 or gradient[j] < 0)
    _invert_blocks(row, unknowns, atoms, system, damping)
    _eliminate_blocks(row, unknowns, system, order, damping)
    return order


@subroutine
def _clear(table: Array, lines: int) -> None:
    for a in range(lines):
        fill(table[a], 0.0)


@subroutine
def _new_spoke(core: Array, place: int) -> None:
    for a in range(place + 1):
        core[a, place] = core[place, a] = 0.0


@subroutine
def _total(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += values[j]
    return total


@subroutine
def _product(first: Array, second: Array, third: Array) -> float:
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j] * third[j]
    return total


@subroutine
def _invert_blocks(row: Row, unknowns: Array, atoms: Atoms, system: System, damping: float) -> None:
    """The inverse on the free unknowns, and zero on the others."""
    d, blocks, prices = len(row.threshold), system.blocks, atoms.columns
    for j in range(d):
        curvature = (
            row.stage.eps * max(row.softness[0, j], row.softness[1, j])
            + prices[SQUARE, j]
            + prices[HUBER, j]
        )
        first = blocks[0, j] + damping / curvature
        second = blocks[2, j] + damping / (unknowns[d + j] + row.stage.eps / d)
        mean_is_free, price_is_free = system.free[j], system.free[d + j]
        mixed = blocks[1, j] if mean_is_free & price_is_free else 0.0
        mixed *= 1 - DECOUPLING
        inverse = 1 / (first * second - mixed * mixed)
        blocks[0, j] = second * inverse if mean_is_free else 0.0
        blocks[1, j] = -mixed * inverse
        blocks[2, j] = first * inverse if price_is_free else 0.0


@subroutine
def _eliminate_blocks(
    row: Row, unknowns: Array, system: System, order: int, damping: float
) -> None:
    """Turn the core into its Schur complement."""
    d, blocks, core = len(row.threshold), system.blocks, system.core
    lines, solved = system.lines, system.solved
    for a in range(1, order):
        for j in range(d):
            solved[a, j] = blocks[0, j] * lines[a, j] + blocks[1, j] * lines[a, d + j]
            solved[a, d + j] = blocks[1, j] * lines[a, j] + blocks[2, j] * lines[a, d + j]
        for b in range(1, a + 1):
            total = 0.0
            for j in range(2 * d):
                total += solved[a, j] * lines[b, j]
            core[a, b] = core[b, a] = core[a, b] - total
    for b in range(len(unknowns) - 2 * d):
        if system.free[2 * d + b]:
            core[1 + b, 1 + b] += damping / (unknowns[2 * d + b] + row.stage.eps)
        else:
            for a in range(order):
                core[1 + b, a] = core[a, 1 + b] = 0.0
            core[1 + b, 1 + b] = 1.0


@subroutine
def _newton_step(system: System, order: int, step: Array) -> float:
    """Write the step, and return what it promises: the square of Newton's decrement."""
    gradient, blocks, core, solved = system.gradient, system.blocks, system.core, system.solved
    d = blocks.shape[1]
    sums = len(step) - 2 * d
    core[0, order] = 0.0  # the masses add up to one already
    for a in range(1, order):
        total = -gradient[2 * d + a - 1] if a <= sums else 0.0
        for j in range(2 * d):
            total += solved[a, j] * gradient[j]
        core[a, order] = total if a > sums or system.free[2 * d + a - 1] else 0.0
    solve_in_place(core, order, 1)
    for j in range(d):
        step[j] = -blocks[0, j] * gradient[j] - blocks[1, j] * gradient[d + j]
        step[d + j] = -blocks[1, j] * gradient[j] - blocks[2, j] * gradient[d + j]
    for a in range(1, order):
        coefficient = core[a, order]
        for j in range(2 * d):
            step[j] -= coefficient * solved[a, j]
    promise = 0.0
    for b in range(sums):
        step[2 * d + b] = core[1 + b, order]
    for j in range(len(step)):
        promise -= gradient[j] * step[j]
    return promise


@subroutine
def solve_in_place(A: Array, order: int, count: int) -> None:
    """Gaussian elimination with partial pivoting. The ``count`` columns after the matrix receive
    the solutions. For systems this small, calling LAPACK would take longer than solving them."""
    width = order + count
    for a in range(order):
        pivot = a
        for b in range(a + 1, order):
            if abs(A[b, a]) > abs(A[pivot, a]):
                pivot = b
        for c in range(a, width):
            A[a, c], A[pivot, c] = A[pivot, c], A[a, c]
        for b in range(a + 1, order):
            factor = A[b, a] / A[a, a]
            for c in range(a + 1, width):
                A[b, c] -= factor * A[a, c]
    for a in range(order - 1, -1, -1):
        for c in range(order, width):
            total = A[a, c]
            for b in range(a + 1, order):
                total -= A[a, b] * A[b, c]
            A[a, c] = total / A[a, a]
