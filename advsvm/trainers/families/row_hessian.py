"""The Hessian of the rows' smoothed worst cases in the model, by implicit differentiation.

Put the slopes beside a row's unknowns in the system of ``row_newton.py``, and eliminate the
unknowns. The blocks leave a matrix on the classes for each column. The core leaves a term of rank
one for each of its lines, which touches only the classes that have mass.
"""

from typing import NamedTuple

import numpy as np

from advsvm.spec.interval import Array
from advsvm.trainers.families.row_dual import (
    ABSOLUTE,
    ANCHOR,
    EACH,
    HIGH,
    HUBER,
    LOW,
    PRIOR,
    ROOT,
    SOFT,
    SQUARE,
    SURELY,
    Atoms,
    Row,
    copy,
    dual_value,
    fill,
    find_levels,
    set_softness,
)
from advsvm.trainers.families.row_newton import System, linearise, solve_in_place
from advsvm.trainers.families.row_solver import Batch, RowSolver, Strategy, load_row
from advsvm.trainers.jit import lean_kernel, subroutine

DAMPING = 1e-14

ENTRIES_AT_ONCE = 2**20
"""Of the terms' parts. Their products are formed whenever so many have gathered."""


class RankOnes(NamedTuple):
    """Terms ``left rightᵀ``. The part of term ``t`` on class ``k`` is line ``places[t, k]`` of
    either table, or zero if that is negative. ``counts`` are those of the terms and the lines."""

    left: Array
    right: Array
    places: Array
    counts: Array


class Scratch(NamedTuple):
    unknowns: Array
    active: Array
    """The pieces that have mass, other than the label's."""
    cross: Array
    """``(2, L, d)``: each piece's line of the Hessian against a column's two unknowns."""
    lines: Array
    """``(order, L, width)``: the core's lines against the slopes and the scores."""
    inverse: Array
    kept: Array


def rows_hessian(
    solver: RowSolver, batch: Batch, strategy: Strategy, X: Array, bias: float, k: int
) -> Array:
    """The upper blocks of the weighted sum ``(k, d + 1, k, d + 1)``. The kinds are the labels."""
    (K, _, d), width = batch.pieces.slopes.shape, X.shape[1] + 1
    atoms, system = solver.workspace(strategy)
    order = len(system.core)
    scratch = Scratch(
        np.zeros(strategy.multipliers.shape[1]),
        np.zeros(K, np.intp),
        np.zeros((2, K, d)),
        np.zeros((order, K, width)),
        np.zeros((order, 2 * order)),
        np.zeros(order, np.intp),
    )
    room = max(ENTRIES_AT_ONCE // width, 4 * k * width, 2 * order * K)
    left, right = np.empty((2, room, width))
    terms = RankOnes(left, right, np.empty((room, k), np.intp), np.zeros(2, np.intp))
    H, by_column = np.zeros((k, width, k, width)), np.zeros((K, K, K, d))
    done = 0
    while done < len(batch.rows):
        rest = batch._replace(rows=batch.rows[done:])
        done += _gather(
            rest, strategy, X, bias, solver.columns, atoms, system, scratch, terms, by_column
        )
        _add_terms(terms, H)

    # The slope of class j on a row with label y is w_j - w_y.
    differences = (np.eye(K) - np.eye(K)[:, None])[:, :, K - k :]
    blocks = np.einsum("yja,yjlc,ylb->abc", differences, by_column, differences, optimize=True)
    np.einsum("jaka->jka", H)[..., solver.columns] += blocks
    return H


def _add_terms(terms: RankOnes, H: Array) -> None:
    places = terms.places[: terms.counts[0]]
    for a in range(len(H)):
        own = places[places[:, a] >= 0]
        for b in range(a, len(H)):
            both = own[own[:, b] >= 0]
            if len(both):
                H[a, :, b] += terms.left[both[:, a]].T @ terms.right[both[:, b]]
    terms.counts[:] = 0


@lean_kernel
def _gather(
    batch: Batch,
    strategy: Strategy,
    X: Array,
    bias: float,
    columns: Array,
    atoms: Atoms,
    system: System,
    scratch: Scratch,
    terms: RankOnes,
    by_column: Array,
) -> int:
    """Work through rows until ``terms`` is full, and return how many."""
    K, temperature, faint = strategy.masses.shape[1], batch.stage.temperature, batch.stage.faint
    for place in range(len(batch.rows)):
        if terms.counts[1] + len(system.core) * K > len(terms.left):
            return place
        i = batch.rows[place]
        label, weight, count = batch.pieces.kinds[i], batch.weights[i], 0
        for k in range(K):
            scratch.active[count] = k
            count += k != label and (len(atoms.masses) > K or strategy.masses[i, k] >= faint / 2)
        if count == 0:
            continue
        row = load_row(batch, i, strategy, scratch.unknowns, atoms)
        copy(atoms.logs[ANCHOR], atoms.logs[PRIOR])
        find_levels(row, scratch.unknowns, atoms)
        dual_value(scratch.unknowns, temperature, atoms)
        if batch.stage.blur > 0:
            _blur(row, scratch.unknowns, atoms)
        order = linearise(row, scratch.unknowns, temperature, atoms, system, DAMPING, faint)
        active = scratch.active[:count]
        _add_blocks(atoms, system, active, faint, weight, scratch.cross, by_column[label])
        _core_lines(row, atoms, system, order, active, X[i], bias, columns, scratch)
        _emit(system, order, active, label, weight, scratch, terms)
    return len(batch.rows)


@subroutine
def _blur(row: Row, unknowns: Array, atoms: Atoms) -> None:
    """Let Newton's step see a kink coming: an entry that is held at an end of its interval, or at
    zero, gets the more of its curvature the nearer it is to coming free."""
    (K, d), columns = row.slopes.shape, atoms.columns
    for m in range(len(atoms.masses)):
        if m < K and atoms.masses[m] < row.stage.faint:
            continue
        set_softness(row, m, columns[SOFT])
        for j in range(d):
            move, soft = atoms.moves[m, j], 2 * columns[SOFT, j]
            curvature = soft + 2 * columns[SQUARE, j] + atoms.bend[m] * columns[ROOT, j]
            inner = min(max(move, -row.threshold[j]), row.threshold[j])
            slope = row.slopes[m % K, j] - unknowns[j] + soft * row.anchors[m, j]
            slope -= curvature * move + 2 * columns[HUBER, j] * inner
            excess = abs(slope - np.copysign(columns[ABSOLUTE, j], move if move else slope))
            width = columns[HIGH, j] - columns[LOW, j]
            reach = row.stage.blur * (
                width if width < np.inf else np.sqrt(row.stage.eps / (d * soft))
            )
            near = reach * reach / (reach * reach + (excess / curvature) ** 2 + 1e-300)
            held = (atoms.compliance[m, j] == 0) & (atoms.coupling[m] == 0)
            atoms.compliance[m, j] = near / curvature if held else atoms.compliance[m, j]


@subroutine
def _add_blocks(
    atoms: Atoms,
    system: System,
    active: Array,
    faint: float,
    weight: float,
    cross: Array,
    out: Array,
) -> None:
    """Add each column's matrix on the pieces to ``out``, and fill in `Scratch.cross`."""
    (_, K, d), inverse = cross.shape, system.blocks
    for a in range(len(active)):
        k = active[a]
        fill(cross[0, k], 0.0)
        fill(cross[1, k], 0.0)
        for m in range(k, len(atoms.masses), K):
            for j in range(d if m >= K or atoms.masses[m] >= faint else 0):
                cross[0, k, j] += atoms.masses[m] * atoms.compliance[m, j]
                cross[1, k, j] += (
                    atoms.masses[m] * atoms.compliance[m, j] * system.marginal[m, EACH, j]
                )
    for a in range(len(active)):
        k = active[a]
        for j in range(d):
            out[k, k, j] += weight * cross[0, k, j]
        for b in range(len(active) if system.has_unknowns else 0):
            other = active[b]
            for j in range(d):
                first = inverse[0, j] * cross[0, other, j] + inverse[1, j] * cross[1, other, j]
                second = inverse[1, j] * cross[0, other, j] + inverse[2, j] * cross[1, other, j]
                out[k, other, j] -= weight * (cross[0, k, j] * first + cross[1, k, j] * second)


@subroutine
def _core_lines(
    row: Row,
    atoms: Atoms,
    system: System,
    order: int,
    active: Array,
    x: Array,
    bias: float,
    columns: Array,
    scratch: Scratch,
) -> None:
    """Fill in `Scratch.lines`, with the blocks eliminated."""
    (K, d), count, cross = row.slopes.shape, len(atoms.masses), scratch.cross
    sums, radial = len(row.unknown) - 2 * d, SURELY
    for t in range(len(row.function)):
        radial = row.budget[t] if row.function[t] == ROOT else radial
    part = system.step[:d]
    for a in range(1, order):
        spoke = system.spokes[a - sums - 1] if a > sums else -1
        for place in range(len(active)):
            k = active[place]
            line = scratch.lines[a, k]
            fill(line, 0.0)
            for j in range(d):
                part[j] = (
                    -system.solved[a, j] * cross[0, k, j] - system.solved[a, d + j] * cross[1, k, j]
                )
            for m in range(k, count, K):
                mass = atoms.masses[m]
                if spoke == m:  # of its mass
                    scale = np.sqrt(mass / row.stage.temperature)
                    for j in range(d):
                        part[j] += scale * atoms.moves[m, j]
                    for j in range(len(x)):
                        line[j] = scale * x[j]
                    line[len(x)] = scale * bias
                elif spoke == count + m:  # of its length
                    scale = np.sqrt(mass * abs(atoms.coupling[m]))
                    for j in range(d):
                        part[j] += scale * atoms.compliance[m, j] * system.marginal[m, radial, j]
                elif a <= sums and (m >= K or mass >= row.stage.faint):
                    for j in range(d):
                        part[j] += mass * atoms.compliance[m, j] * system.marginal[m, a - 1, j]
            for j in range(d):
                line[columns[j]] += part[j]


@subroutine
def _emit(
    system: System,
    order: int,
    active: Array,
    label: int,
    weight: float,
    scratch: Scratch,
    terms: RankOnes,
) -> None:
    """Write the terms of ``-linesᵀ core⁻¹ lines``.

    The masses add up to one, so the same vector may be taken from each of their spokes, in
    proportion. Taking the heaviest one's leaves a term fewer.
    """
    core, inverse, lines, kept = system.core, scratch.inverse, scratch.lines, scratch.kept
    K, width = lines.shape[1], lines.shape[2]
    sums, heaviest, count = len(system.costs) - 2, 0, 0
    for a in range(order):
        heaviest = a if core[0, a] > core[0, heaviest] else heaviest
    for a in range(1, order):
        kept[count] = a
        count += a != heaviest and (a > sums or system.free[len(system.free) - sums + a - 1])
    for a in range(order):
        copy(core[a], inverse[a, :order])
        for c in range(count):
            inverse[a, order + c] = -weight if a == kept[c] else 0.0
    solve_in_place(inverse, order, count)

    first = K - terms.places.shape[1]  # with two classes, only the second has weights
    for c in range(count):
        share, own = core[0, kept[c]] / core[0, heaviest], lines[kept[c], label]
        fill(own, 0.0)
        for place in range(len(active)):
            line, top = lines[kept[c], active[place]], lines[heaviest, active[place]]
            for j in range(width):
                line[j] -= share * top[j]
                own[j] -= line[j]
    for c in range(count):
        places = terms.places[terms.counts[0]]
        terms.counts[0] += 1
        for k in range(len(places)):
            places[k] = -1
        for place in range(len(active) + 1):
            k = active[place] if place < len(active) else label
            if k < first:
                continue
            places[k - first] = slot = terms.counts[1]
            terms.counts[1] += 1
            left, right = terms.left[slot], terms.right[slot]
            copy(lines[kept[c], k], left)
            fill(right, 0.0)
            for e in range(count):
                factor, line = inverse[kept[e], order + c], lines[kept[e], k]
                for j in range(width):
                    right[j] += factor * line[j]
