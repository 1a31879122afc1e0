"""Mean-preserving spreads, which raise convex moments until they meet their equations."""

from dataclasses import replace

import numpy as np

from advsvm.certify.candidate import Atoms
from advsvm.reformulate.rule import Moments
from advsvm.reformulate.scaling import Scaling, room_about
from advsvm.spec.derivatives import dependence
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

_SHORTEST, _LONGEST = -32.0, 48.0  # a spread is between these powers of two, in steps
_BISECTIONS = 30
_SHORT = 1e-6  # a moment that lacks less of its size than this is left to the repair
_FUTILE = 1e6  # steps of mean move, beyond which rounding would hide that a spread does not help
_NUDGE = 1e-3  # of tol, in standard deviations


def top_up(problem: Problem, scaling: Scaling, atoms: Atoms) -> Atoms | None:
    """Spread each coordinate within the box, as far as the equations that it enters allow."""
    wanted = [c for c in problem.moments if c.relation == "==" and not c.slack.affine]
    if not wanted:
        return None
    (low, high), centre = room_about(problem, scaling.centre).hull, scaling.centre[:, None]
    above, below = high - (atoms.points - centre), (atoms.points - centre) - low

    def slack(candidate: Atoms) -> Array:
        on = problem.on(candidate.points, candidate.weights, pool=True)
        return np.hstack(
            [np.broadcast_to(on.flat(c.slack)[:, 0], (problem.n, c.slack.size)) for c in wanted]
        )

    def spread(exponent: Array) -> Atoms:
        reach = (free * scaling.step * 2.0**exponent)[:, None] * movable[..., None]
        return _two_point(atoms, np.clip(above, 0, reach), np.clip(below, 0, reach))

    at_centre = problem.on(centre)
    depends = [dependence(c.slack, at_centre, problem.d).toarray() for c in wanted]
    enters = 1.0 * (np.vstack(depends).T > 0)  # for each coordinate and each equation
    start, still = slack(atoms), slack(Atoms.at(scaling.centre))
    short = np.abs(start) > _SHORT * np.abs(start - still)
    # Prefer the coordinates that enter no equation which is already met, if they reach all others.
    useful = short @ enters.T > 0
    harmless = useful & (~short @ enters.T == 0)
    enough = (harmless @ enters > 0).sum(axis=1) >= short.sum(axis=1)
    free = np.where(enough[:, None], harmless, useful)
    movable = (atoms.weights > 0) & _may_spread(problem, atoms)
    exponent, jump = np.full(scaling.step.shape, _SHORTEST), (_LONGEST - _SHORTEST) / 2
    for _ in range(_BISECTIONS):
        overshoots = short & ~(slack(spread(exponent + jump)) * start > 0)
        exponent, jump = exponent + jump * (overshoots @ enters.T == 0), jump / 2
    result = spread(exponent)
    mean_move = result.weights[:, None] @ np.abs(scaling.in_steps(result.points - centre))
    futile = mean_move[:, 0] > _FUTILE
    return spread(np.where(futile, -np.inf, exponent)) if futile.any() else result


def spread_each(scaling: Scaling, atoms: Atoms, moments: Moments, tol: float) -> Atoms | None:
    """Give each atom the variances that a diagonal lift gave it, within its own box."""
    if moments.second is None or moments.second.size != moments.move.size:
        return None
    moves, mass = atoms.points - scaling.centre[:, None], atoms.weights[..., None]
    square = moments.second.reshape(moves.shape) / np.where(mass > 0, mass, np.inf)
    variance = np.maximum(square - moves**2, 0)
    above, below = np.maximum(moments.high - moves, 0), np.maximum(moves - moments.low, 0)
    # An atom on the end of a half-line has to step inside before it can spread.
    inwards = np.isinf(above) * 1.0 - np.isinf(below)
    room = _NUDGE * tol * np.maximum(np.sqrt(variance), scaling.step[:, None] * (variance > 0))
    nudge = inwards * np.maximum(room - np.minimum(above, below), 0)
    above, below = above - nudge, below + nudge
    up = np.fmin(np.fmax(np.sqrt(variance), variance / below), above)
    down = np.fmin(variance / up, below)
    spreads = (variance > 0) & (up > 0) & (down > 0)
    return _two_point(
        replace(atoms, points=atoms.points + nudge),
        np.where(spreads, up, 0),
        np.where(spreads, down, 0),
    )


def spread_one(problem: Problem, scaling: Scaling, atoms: Atoms, moments: Moments) -> Atoms | None:
    """Split one atom into sigma points that hold all of a lift's second moment that is missing."""
    if moments.second is None:
        return None
    (n, _, d), points, weights = atoms.points.shape, atoms.points, atoms.weights
    rows, inverse = np.arange(n), 1 / np.where(scaling.step > 0, scaling.step, np.inf)
    moves = points - scaling.centre[:, None]
    wanted, have = moments.second.sum(axis=1), (weights[..., None] * moves).swapaxes(1, 2) @ moves
    lack = wanted - have if wanted.ndim == 3 else np.eye(d) * (wanted[:, None] - have)
    values, vectors = np.linalg.eigh(np.nan_to_num(lack * inverse[:, None] * inverse[..., None]))
    host = np.argmax(weights * _may_spread(problem, atoms), axis=1)
    mass = weights[rows, host][:, None]
    length = np.sqrt(np.maximum(values, 0) * d / np.where(mass > 0, mass, np.inf))
    arms = (vectors * length[:, None]).swapaxes(1, 2) * scaling.step[:, None]
    weights = np.hstack([weights, np.repeat(mass / (2 * d), 2 * d, axis=1)])
    weights[rows, host] = 0
    points = np.hstack([points, points[rows, host][:, None] + np.hstack([arms, -arms])])
    pieces = np.hstack([atoms.pieces, np.repeat(atoms.pieces[rows, host][:, None], 2 * d, 1)])
    return Atoms(points, weights, pieces, atoms.limit)


def _may_spread(problem: Problem, atoms: Atoms) -> Array:
    """A spread cannot lower a convex loss, nor take anything from an atom that earns nothing."""
    heights = np.broadcast_to(problem.loss.b.mid, (problem.n, problem.loss.count))
    return (not problem.loss.probability) | (np.take_along_axis(heights, atoms.pieces, axis=1) == 0)


def _two_point(atoms: Atoms, up: Array, down: Array) -> Atoms:
    """Move each coordinate up or down, keeping its mean. One coin decides for all of them."""
    n, m, d = up.shape
    far, near = np.where(up >= down, up, -down), np.where(up >= down, -down, up)
    odds = np.where(near != 0, np.abs(near) / np.where(near != 0, up + down, 1), 0)
    cuts = np.concatenate([np.sort(odds, axis=2), np.ones((n, m, 1))], axis=2)
    shares = np.diff(cuts, axis=2, prepend=0)
    used = np.argsort(shares == 0, axis=2, kind="stable")[..., : (shares > 0).sum(axis=2).max()]
    cuts, shares = (np.take_along_axis(a, used, axis=2) for a in (cuts, shares))
    moves = np.where(cuts[..., None] <= odds[:, :, None], far[:, :, None], near[:, :, None])
    points = (atoms.points[:, :, None] + moves * (shares > 0)[..., None]).reshape(n, -1, d)
    weights = (atoms.weights[..., None] * shares).reshape(n, -1)
    return Atoms(points, weights, np.repeat(atoms.pieces, used.shape[2], 1), atoms.limit)
