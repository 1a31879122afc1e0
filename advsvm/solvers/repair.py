"""Move a distribution that nearly meets the spec until it meets it to rounding.

This is the Gauss-Newton method on the constraints as written. Each step makes the least relative
change in the atoms' places and weights. An inequality that holds may give up some of its slack, in
proportion to how much it has, so that no active set has to be guessed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.candidate import Atoms
from advsvm.certify.lower import Measurement
from advsvm.reformulate.relaxation import has_high_powers
from advsvm.reformulate.scaling import Scaling
from advsvm.solvers.least_norm import least_norm, least_norm_densely
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.nodes import Node, difference, repeated
from advsvm.spec.problem import Problem
from advsvm.spec.sparse import Sparse, stacked
from advsvm.spec.tracing import Constraint

MAX_STEPS = 10

HOPELESS = 1e-2
"""An equation that misses by this much of its size needs another distribution, not a correction."""

CLEAR = 1e3
"""An inequality whose slack is this many times the worst violation is left out of a step."""

AT_KINK = 1e-6
"""An entry below this share of a 1-norm is zero but for a solver's error."""

AT_FACE = 1e-7
"""A coordinate within this share of a step from its bound is on it but for a solver's error."""

AT_EVENT = 1e-5
"""In steps. An atom that is nearer to the edge of an event could be carried over it by a step."""

OVERSHOOT = 1e-3
"""A violated inequality is aimed this much of its violation inside, since a step is not exact."""

KINK_OVERSHOOT = 1.0
"""The same for a budget in a balance, which moves light atoms far and so across its kinks."""


@dataclass(frozen=True)
class Balance:
    """Further equations: ``matrix @ (moments, masses) == target``.

    The moments ``(n, L, d)`` and masses ``(n, L)`` are those that each piece is credited with. The
    means ``(n, L, F)`` of any features of the loss follow them. A change in an atom's weight is
    measured against ``leverage`` times that weight.
    """

    matrix: sp.csr_array
    target: Array
    leverage: Array | float = 1.0


class _Equations(NamedTuple):
    """Linearised constraints. ``exact`` marks equations, and the others are ``slack >= margin``.

    They are ``curved`` if they are on a moment that is not a mean, and ``strict`` if they are a
    region's, whose margin the checker insists on.
    """

    jacobian: Sparse
    slack: Array
    margin: Array
    exact: Array
    row: Array
    curved: bool = False
    strict: bool = False


def repair(
    problem: Problem, scaling: Scaling, atoms: Atoms, balance: Balance | None = None
) -> Atoms:
    coupled = problem.pooled or balance is not None
    rows = np.arange(problem.n)
    free = off_events = ~_at_an_event(problem, scaling, atoms)
    for turn in range(MAX_STEPS):
        if balance or has_high_powers(problem):
            atoms, off_bounds = _onto_bounds(problem, scaling, atoms)
            free = off_events & off_bounds
        part, few = problem.take(rows), atoms.take(rows)
        unmet = _unmet(part, few)
        if balance and not _is_balanced(part, few, balance):
            unmet[:] = True
        if not unmet.any():
            return atoms
        if not coupled:
            rows, part, few = rows[unmet], part.take(unmet.nonzero()[0]), few.take(unmet)
        # If two inequalities leave no room between them, only a step without a margin meets both.
        units = _point_units(scaling.centre[rows], scaling.step[rows], few, bool(balance))
        units = units * free[rows]
        moved, hopeful = _step(part, units, few, balance, margins=turn % 3 < 2)
        atoms, rows = atoms.replaced(rows, moved), rows[hopeful]
        if not len(rows):
            break
    return _within_bounds(problem, atoms)


def _unmet(problem: Problem, atoms: Atoms) -> Array:
    measured = Measurement(problem, atoms)
    unmet = measured.worst_residual() > CANCELLATION
    if problem.loss.probability:
        earned = np.take_along_axis(measured.earned(), atoms.pieces[..., None], axis=2)[..., 0]
        unmet |= (np.isneginf(earned) & measured.held).any(axis=1)
    return unmet


def _at_an_event(problem: Problem, scaling: Scaling, atoms: Atoms) -> Array:
    """The coordinates that must stay as they are, lest their atoms cross the edge of an event."""
    n, m, d = atoms.points.shape
    held = np.zeros(n * m * d, bool)
    trees = [tree for tree in problem.trees if "indicator" in tree.uses]
    events = {node for tree in trees for node in tree.walk() if node.op == "indicator"}
    at_atoms = problem.on(atoms.points)
    derivatives = Derivatives(at_atoms, n, m, d)
    for margin in (margin for event in events for margin in event.args if margin.random):
        J = abs(derivatives(margin)[:, : n * m * d])
        reach = J @ np.repeat(scaling.step, m, axis=0).ravel()
        held |= (np.abs(at_atoms.flat(margin).ravel()) <= AT_EVENT * reach) @ J > 0
    return held.reshape(n, m, d)


def _bounds(problem: Problem, points: Array) -> Iterator[tuple[Array, Array, Interval]]:
    """The support's bounds on single coordinates: the entry of ``points``, the slope, the slack."""
    derivatives = Derivatives(problem.on(points), *points.shape)
    for c in problem.support:
        if c.relation == "<=" and c.slack.affine:
            J = derivatives.entries(c.slack)
            bounds = J.only(J.counts()[J.row] == 1)
            slack = problem.enclose(points).flat(c.slack).reshape(-1)[bounds.row]
            yield bounds.col, bounds.data, slack


def _onto_bounds(problem: Problem, scaling: Scaling, atoms: Atoms) -> tuple[Atoms, Array]:
    """Put each coordinate that is at or past a bound of the support on it, and mark the others.

    A balance may hold only with atoms exactly on a bound, as when one row alone has some feature.
    A step that merely aims at the bound ends a rounding error to either side of it.
    """
    n, m, d = atoms.points.shape
    points, free = atoms.points.flatten(), np.ones(n * m * d, bool)
    centre, step = (np.repeat(array, m, axis=0).ravel() for array in (scaling.centre, scaling.step))
    for entry, slope, slack in _bounds(problem, atoms.points):
        bound = atoms.points.ravel()[entry] - slack.mid / slope
        # A mean that is very near its bound needs atoms that are just as near.
        room = np.abs(centre[entry] - bound)
        unit = np.minimum(step[entry], np.where(room > 0, room, np.inf))
        on = slack.mid / np.abs(slope) <= AT_FACE * unit
        points[entry[on]], free[entry[on]] = bound[on], False
    return replace(atoms, points=points.reshape(n, m, d)), free.reshape(n, m, d)


def _within_bounds(problem: Problem, atoms: Atoms) -> Atoms:
    """Move each coordinate that is past a bound to the first floating-point number inside it.

    Far from zero, the nearest number to a bound such as ``x + 2`` may lie outside. A moment may
    miss by so little, but the support may not.
    """
    points = atoms.points.flatten()
    for entry, slope, slack in _bounds(problem, atoms.points):
        past = slack.high < 0
        bound = atoms.points.ravel()[entry[past]] - slack.mid[past] / slope[past]
        points[entry[past]] = np.nextafter(bound, slope[past] * np.inf)
    return replace(atoms, points=points.reshape(atoms.points.shape))


def _point_units(centre: Array, step: Array, atoms: Atoms, by_weight: bool) -> Array:
    """What a change in each coordinate is relative to: a step, or the atom's move if longer.

    ``by_weight`` lets a light atom move further. A balance may have no other way to be met, and
    its equations would then be too ill-conditioned to solve.
    """
    moves = np.abs(atoms.points - centre[:, None]) / np.where(step > 0, step, np.inf)[:, None]
    distance = np.maximum(moves.max(axis=2, keepdims=True), 1)
    held = atoms.weights[..., None] > 0
    if by_weight:
        distance = np.maximum(distance, 1 / np.sqrt(np.where(held, atoms.weights[..., None], 1)))
    return step[:, None] * distance * held


def _step(
    problem: Problem, point_unit: Array, atoms: Atoms, balance: Balance | None, margins: bool
) -> tuple[Atoms, Array]:
    """The moved atoms, and the rows on which another step may help."""
    n, m, d = atoms.points.shape
    leverage = balance.leverage if balance else 1.0
    units = np.concatenate([point_unit.ravel(), (leverage * atoms.weights).ravel()])
    parts = _linearise(problem, atoms) + (
        _balance_equations(problem, atoms, balance) if balance else []
    )
    J = stacked([part.jacobian for part in parts])
    J = J.with_data(np.where(units[J.col] == 0, 0, J.data) * units[J.col])
    slack, margin, exact, row = (np.concatenate(field) for field in list(zip(*parts))[1:5])
    sizes = [len(part.slack) for part in parts]
    curved = np.repeat([part.curved for part in parts], sizes)
    strict = np.repeat([part.strict for part in parts], sizes)
    row = 0 * row if problem.pooled or balance else row

    lengths = J.row_lengths()
    # The mean of a coordinate that cannot move is met, and its derivative is only rounding.
    idle = exact & (np.maximum(np.abs(slack), lengths) <= margin)
    lengths[idle] = 0.0
    depth = np.nan_to_num(slack / np.where(lengths > 0, lengths, np.nan), nan=0.0, posinf=np.inf)
    violation = np.where(exact, np.abs(depth), np.maximum(-depth, 0))
    worst, hopeless = np.full(n, EPS), np.zeros(n, bool)
    np.maximum.at(worst, row, violation)
    hopeless[row[exact & curved & (violation > HOPELESS)]] = True
    holds = ~exact & (slack >= margins * strict * margin)
    overshoot = np.where(curved & (balance is not None), KINK_OVERSHOOT, OVERSHOOT)
    aim = margins * (margin + EPS * lengths - overshoot * slack) * ~exact
    used = ~hopeless[row] & ~idle & ~(holds & (depth > CLEAR * worst[row]))
    give = np.where(holds, depth / worst[row], 0) / 10
    solve = least_norm_densely if has_high_powers(problem) else least_norm
    change = solve(J.take(np.flatnonzero(used)), np.where(holds, 0, aim - slack)[used], give[used])

    growth = 1 + leverage * change[n * m * d :].reshape(n, m)
    weights = atoms.weights * np.where(growth > OVERSHOOT, growth, 0)  # else it is meant to vanish
    total = weights.sum(axis=1, keepdims=True)
    weights = np.where(total > 0, weights / np.where(total > 0, total, 1), atoms.weights)
    move = point_unit * change[: n * m * d].reshape(n, m, d)
    if balance:  # it is linear in weight times place, and so is this step
        move /= np.where(growth > OVERSHOOT, growth, 1)[..., None]
    points = atoms.points + move
    # At a coordinate of zero, rounding never absorbs the error of the linear solve.
    points = np.where(np.abs(points) < EPS**2 * point_unit, 0.0, points)
    hopeful = np.full(n, not hopeless[0]) if problem.pooled or balance else ~hopeless
    return replace(atoms, points=points, weights=weights), hopeful


def _linearise(problem: Problem, atoms: Atoms) -> list[_Equations]:
    (n, m, d), held = atoms.points.shape, (atoms.weights > 0)[..., None]
    derivatives = Derivatives(problem.on(atoms.points, atoms.weights, pool=True), n, m, d)
    values = problem.enclose(Interval.rounded(atoms.points), Interval(atoms.weights))
    binding = [(c, np.ones((1, 1, 1), bool) if c.moments else held) for c in problem.constraints]
    heights = np.broadcast_to(problem.loss.b.mid, (n, problem.loss.count))
    paid = held & (np.take_along_axis(heights, atoms.pieces, axis=1) > 0)[..., None]
    binding += [(r.constraint, r.binds[atoms.pieces] & paid) for r in problem.loss.regions]
    parts = []
    for c, binds in binding:
        node = _by_face(c)
        slack, J = values.flat(node), derivatives.entries(node)
        row = np.broadcast_to(np.arange(slack.shape[0])[:, None, None], slack.shape)
        if c.semidefinite:
            parts.append(_near_null_space(c, slack, J, np.any(binds, axis=2)))
        else:
            used = np.flatnonzero(binds & np.isfinite(slack.mid))
            exact = np.full(len(used), c.relation == "==")
            mid, margin, rows = (array.ravel()[used] for array in (slack.mid, slack.radii, row))
            strict = c not in problem.constraints
            parts.append(_Equations(J.take(used), mid, margin, exact, rows, bool(c.curved), strict))
    for c in problem.support:
        for total in c.slack.walk() if c.slack.size == 1 else ():
            if total.op == "sum" and total.args[0].op == "abs" and total.random:
                parts.append(_held_at_zero(c, total.args[0].args[0], values, derivatives, held))
    return parts


def _by_face(c: Constraint) -> Node:
    """The slack; or for a bound on a maximum, that of each branch, since several may bind."""
    faces = c.left.branches if c.relation == "<=" and c.slack.size == 1 else None
    return c.slack if faces is None or not faces.random else difference(c.right, faces)


def _held_at_zero(
    c: Constraint, entries: Node, values: IntervalEvaluator, derivatives: Derivatives, held: Array
) -> _Equations:
    """Keep the zeros of a 1-norm where its constraint binds, or a step would cross their kinks."""
    at_atoms = values.flat(entries).mid
    sizes = np.abs(at_atoms)
    noise = AT_KINK * sizes.sum(axis=2, keepdims=True)
    binds = values.flat(c.slack).mid <= noise
    used = np.flatnonzero(held & binds & (sizes < noise))
    J, slack, row = (
        derivatives.entries(entries).take(used),
        at_atoms.ravel()[used],
        used // sizes[0].size,
    )
    return _Equations(J, slack, 0 * slack, np.ones(len(used), bool), row)


def _near_null_space(c: Constraint, slack: Interval, J: Sparse, binds: Array) -> _Equations:
    """A matrix inequality, in the basis of those eigenvectors whose eigenvalues are about zero."""
    k, lead = c.slack.shape[0], slack.shape[:2]
    matrices = np.nan_to_num(slack.mid.reshape(-1, k, k), posinf=0, neginf=0)
    terms = (np.abs(slack.mid) + slack.radii / EPS).reshape(-1, k * k)[:, :: k + 1]
    inverse = 1 / np.sqrt(np.where(terms > 0, terms, 1))
    values, vectors = np.linalg.eigh(matrices * inverse[:, None] * inverse[..., None])
    near = values <= CLEAR * np.maximum(-values[:, :1], k * EPS)
    near &= np.broadcast_to(binds, lead).reshape(-1, 1)
    i, j = np.triu_indices(max(near.sum(axis=1).max(), 1))
    vectors = (vectors * inverse[..., None]).swapaxes(1, 2)
    rotation = (vectors[:, i, :, None] * vectors[:, j, None, :]).reshape(len(values), -1)
    entries = np.indices((len(i), k * k)).reshape(2, -1)
    J = repeated(entries[0], entries[1], rotation, (len(i), k * k), len(values)) @ J
    used = np.flatnonzero(near[:, j])
    slacks = np.where(
        i == j, values[:, i], np.sqrt(np.maximum(values[:, i], 0) * np.maximum(values[:, j], 0))
    )
    row = used // (len(i) * lead[1])
    return _Equations(
        J.take(used), slacks.ravel()[used], np.full(len(used), EPS), np.zeros(len(used), bool), row
    )


def _credit(problem: Problem, atoms: Atoms) -> tuple[sp.csr_array, sp.csr_array]:
    """The derivatives of the pieces' moments and masses, in the atoms' places and weights."""
    (n, m, d), L = atoms.points.shape, problem.loss.count
    share = np.repeat(problem.shares, m)
    piece, atom = (np.arange(n)[:, None] * L + atoms.pieces).ravel(), np.arange(n * m)
    moment = (piece[:, None] * d + np.arange(d)).ravel()
    by_place = np.repeat(share * atoms.weights.ravel(), d), (moment, np.arange(n * m * d))
    values = np.r_[(share[:, None] * atoms.points.reshape(-1, d)).ravel(), share]
    by_weight = values, (np.r_[moment, n * L * d + piece], np.r_[np.repeat(atom, d), atom])
    height = n * L * (d + 1)
    places, weights = (
        sp.csr_array(by_place, (height, n * m * d)),
        sp.csr_array(by_weight, (height, n * m)),
    )
    if not (features := problem.loss.features):
        return places, weights
    F, at_atoms = features.size, problem.on(atoms.points)
    lines, shares = (piece[:, None] * F + np.arange(F)).ravel(), np.repeat(share, F)
    adds = sp.csr_array((shares, (lines, np.arange(n * m * F))), (n * L * F, n * m * F))
    slopes = Derivatives(at_atoms, n, m, d)(features)[:, : n * m * d]
    weighted = sp.diags_array(np.repeat(atoms.weights.ravel(), F)) @ slopes
    each = sp.csr_array(
        (at_atoms.flat(features).ravel(), (np.arange(n * m * F), np.repeat(atom, F)))
    )
    return sp.vstack([places, adds @ weighted], "csr"), sp.vstack([weights, adds @ each], "csr")


def _is_balanced(problem: Problem, atoms: Atoms, balance: Balance) -> bool:
    credited, weights = _credit(problem, atoms)[1], atoms.weights.ravel()
    terms = abs(balance.matrix) @ (abs(credited) @ weights) + np.abs(balance.target)
    return bool(
        (
            np.abs(balance.matrix @ (credited @ weights) - balance.target)
            <= CANCELLATION / 2 * terms
        ).all()
    )


def _balance_equations(problem: Problem, atoms: Atoms, balance: Balance) -> list[_Equations]:
    n, m, d = atoms.points.shape
    by_place, by_weight = _credit(problem, atoms)
    slack = balance.matrix @ (by_weight @ atoms.weights.ravel()) - balance.target
    J = sp.csr_array(balance.matrix @ sp.hstack([by_place, by_weight], "csr"))
    same_mass = sp.hstack(
        [sp.csr_array((n, n * m * d)), sp.kron(sp.eye_array(n), np.ones((1, m)))], "csr"
    )
    J, slack = sp.vstack([J, same_mass], "csr"), np.r_[slack, np.zeros(n)]
    return [
        _Equations(
            Sparse.read(J), slack, 0 * slack, np.ones(len(slack), bool), np.zeros(len(slack), int)
        )
    ]
