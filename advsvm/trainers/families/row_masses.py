"""Newton's method on a row's masses, for error bars: a fixed mean, and a variance for each entry
that is not frozen.

Given the masses, the columns have nothing in common, and each finds its own two multipliers. Those
are too many for the method of ``row_newton.py``, whose steps must keep every price above zero. The
linear system is the same.
"""

import numpy as np

from advsvm.spec.interval import Array
from advsvm.trainers.families.row_dual import (
    ANCHOR,
    HIGH,
    LOG_OF_NOTHING,
    MASS,
    PRIOR,
    SLOPE,
    SOFT,
    Atoms,
    Row,
    copy,
    fill,
    find_levels,
    set_softness,
)
from advsvm.trainers.families.row_newton import (
    FAINT_MASS,
    LEAST_DAMPING,
    LOG_OF_FAINT,
    MAX_STEPS,
    ROUNDING,
    System,
    linearise,
    solve_in_place,
)
from advsvm.trainers.jit import subroutine

NOTICEABLE = 0.01
"""A piece that takes this share of the budgets has a level like ``1 / sqrt(mass)``. Its steps are
taken in that. The others rise in a straight line, and fall exponentially."""

MAX_RISE = 1.8
"""Of such a piece's relative step, which is a hundredfold rise of its mass."""

STEP, RATE, SHARE = range(3)
"""Of each piece: Newton's step relative to its mass, the same further along the arc, and its share
of the budgets."""

LEVELLED, MAX_HALVINGS = 0.8, 20
"""A step may end where its slope is this share of the first."""


@subroutine
def maximise(row: Row, unknowns: Array, atoms: Atoms, system: System) -> float:
    """Improve the masses in ``atoms``. Return the largest value."""
    logs, L, temperature = atoms.logs, len(atoms.masses), row.stage.temperature
    start, steps, rates = logs[PRIOR], system.mass_steps[STEP], system.mass_steps[RATE]
    for k in range(L):
        logs[MASS, k] = min(logs[MASS, k], 0.0) if logs[ANCHOR, k] > LOG_OF_NOTHING else -np.inf
    value = _primal_value(row, unknowns, atoms)
    for _ in range(MAX_STEPS):
        copy(logs[MASS], start)
        order = linearise(row, unknowns, temperature, atoms, system, LEAST_DAMPING, FAINT_MASS)
        last = _newton_step(row, atoms, system, order) ** 2 <= max(row.stage.accuracy, ROUNDING)
        first_slope, least = _slope(row, atoms, steps), value - ROUNDING * (1 + abs(value))
        # The levels drop steeply where a piece starts to use up a budget. Bisection ends the step
        # on that cliff, so that the next one sees its curvature.
        short, far = 0.0, _longest(row, atoms, system.mass_steps)
        length = longest = far
        for _ in range(MAX_HALVINGS):
            _follow_arc(start, system.mass_steps, length, logs[MASS])
            value = _primal_value(row, unknowns, atoms)
            if last:
                return value
            slope = _slope(row, atoms, rates)
            if value < least or slope < -LEVELLED * abs(first_slope):
                far = length
            elif length < longest and slope > LEVELLED * abs(first_slope):
                short = length
            else:
                break
            length = (short + far) / 2
    return value


@subroutine
def _longest(row: Row, atoms: Atoms, table: Array) -> float:
    """Fill in each piece's `SHARE`. Return the length at which some piece would rise too far."""
    weights, longest = row.weights[0], 1.0
    for k in range(len(atoms.masses)):
        cost = 0.0
        for j in range(len(weights)):
            cost += weights[j] * atoms.moves[k, j] ** 2 / len(weights)
        table[SHARE, k] = share = atoms.masses[k] * cost
        most = MAX_RISE if share > NOTICEABLE else 1 / max(share, atoms.masses[k])
        longest = min(longest, most / table[STEP, k]) if table[STEP, k] > 0 else longest
    return longest


@subroutine
def _follow_arc(start: Array, table: Array, length: float, logs: Array) -> None:
    """The masses' logarithms, and their `RATE`, along an arc whose tangent is Newton's step."""
    for k in range(len(start)):
        step = length * table[STEP, k]
        if table[SHARE, k] > NOTICEABLE:
            change, rate = -2 * np.log(1 - step / 2), 1 / (1 - step / 2)
        elif step > 0 and start[k] > LOG_OF_FAINT:
            change, rate = np.log(1 + step), 1 / (1 + step)
        else:
            change, rate = min(step, max(LOG_OF_FAINT + 1 - start[k], 0.0)), 1.0
        logs[k], table[RATE, k] = start[k] + change, rate * table[STEP, k]


@subroutine
def _slope(row: Row, atoms: Atoms, steps: Array) -> float:
    """The value's derivative along the steps, for each unit of mass that they move."""
    masses, mean, mean_step, slope, moved = atoms.masses, 0.0, 0.0, 0.0, 1e-300
    for k in range(len(masses)):
        if masses[k] > 0:
            mean, mean_step = (
                mean + masses[k] * _excess(row, atoms, k),
                mean_step + masses[k] * steps[k],
            )
    for k in range(len(masses)):
        if masses[k] > 0:
            slope += masses[k] * (steps[k] - mean_step) * (_excess(row, atoms, k) - mean)
            moved += masses[k] * abs(steps[k] - mean_step)
    return slope / moved


@subroutine
def _primal_value(row: Row, unknowns: Array, atoms: Atoms) -> float:
    """Scale the masses to add up to one, and find the best moves for them."""
    logs, masses, d = atoms.logs, atoms.masses, len(row.threshold)
    top, total, value = -np.inf, 0.0, 0.0
    for k in range(len(masses)):
        top = max(top, logs[MASS, k])
    for k in range(len(masses)):
        masses[k] = np.exp(logs[MASS, k] - top) if logs[MASS, k] > top + LOG_OF_NOTHING else 0.0
        total += masses[k]
    for k in range(len(masses)):
        masses[k] /= total
        logs[MASS, k] -= top + np.log(total)
    _solve_columns(row, atoms, unknowns[:d], unknowns[d:])
    find_levels(row, unknowns, atoms)
    for j in range(d):
        value += unknowns[d + j]
    for k in range(len(masses)):
        value += masses[k] * _excess(row, atoms, k) if masses[k] > 0 else 0.0
    return value


@subroutine
def _excess(row: Row, atoms: Atoms, k: int) -> float:
    """A piece's level less the pull of its anchor. At the optimum, all pieces have the same."""
    return atoms.levels[k] - row.stage.temperature * (atoms.logs[MASS, k] - atoms.logs[ANCHOR, k])


@subroutine
def _newton_step(row: Row, atoms: Atoms, system: System, order: int) -> float:
    """Fill in the steps of the masses' logarithms. Return the largest that matters."""
    core, steps, masses = system.core, system.mass_steps[STEP], atoms.masses
    mean, largest, temperature = 0.0, 0.0, row.stage.temperature
    for k in range(len(masses)):
        mean += masses[k] * _excess(row, atoms, k) if masses[k] > 0 else 0.0
    for k in range(len(masses)):  # this is all that a faint piece needs
        is_empty = atoms.logs[MASS, k] == -np.inf
        steps[k] = 0.0 if is_empty else (_excess(row, atoms, k) - mean) / temperature
    core[0, order] = 0.0
    for a in range(1, order):
        core[a, order] = core[a, 0] * temperature * steps[system.spokes[a - 1]]
    solve_in_place(core, order, 1)
    for a in range(1, order):
        k = system.spokes[a - 1]
        steps[k] = -core[a, order] / np.sqrt(masses[k] * temperature)
    for k in range(len(masses)):
        if atoms.logs[MASS, k] + max(steps[k], 0.0) > np.log(FAINT_MASS):
            largest = max(largest, abs(steps[k]))
    return largest


@subroutine
def _solve_columns(row: Row, atoms: Atoms, beta: Array, prices: Array) -> None:
    """Each column's multipliers. A move is ``(target - β) / (2 curvature)``: so
    ``β`` is the mean target, and the curvature is the least that keeps the variance in bounds."""
    masses, weights, columns, targets = (
        atoms.masses,
        row.weights[0],
        atoms.columns,
        atoms.compliance,
    )
    soft, variance = columns[SOFT], columns[SLOPE]
    set_softness(row, 0, soft)
    fill(beta, 0.0)
    fill(variance, 0.0)
    for k in range(len(masses)):
        for j in range(len(beta)):
            targets[k, j] = row.slopes[k, j] + 2 * soft[j] * row.anchors[k, j]
            beta[j] += masses[k] * targets[k, j]
    for k in range(len(masses)):
        for j in range(len(beta) if masses[k] > 0 else 0):
            variance[j] += masses[k] * (targets[k, j] - beta[j]) ** 2
    for j in range(len(beta)):
        curvature, is_frozen = np.sqrt(weights[j] * variance[j]) / 2, columns[HIGH, j] == 0
        prices[j] = (
            0.0 if is_frozen | (curvature <= soft[j]) else (curvature - soft[j]) / weights[j]
        )
