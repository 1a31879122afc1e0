"""Lower bounds on a problem's value, without advsvm.

An LP chooses weights on a pool of moves, and its multipliers choose the next pool (column
generation). Its solution is only nearly feasible, so it is repaired before it counts: see
``earned``. ``position`` is how far the row is from the origin as posed, which sets the rounding.
"""

import numpy as np
from scipy.optimize import linprog

from random_search.supports import ROUNDING

# After repair an equality holds to ROUNDING. This share of the mean of |loss| pays for that, at
# multipliers of up to 1e5.
PRICE_OF_ROUNDING = 1e5 * ROUNDING
POOL = 250  # the moves that are kept from one round to the next
TRIALS = 120  # new moves round each atom in each round, of which the best few join the pool
FARTHEST = 1e13  # beyond the largest box


def earned(problem, u, weights, position):
    """A value that is truly earned by some distribution near the given one, or ``-inf``.

    The weights are changed until the equalities hold to rounding. Then the reference
    distribution, which has room in every inequality, is mixed in until those hold too.
    """
    points, shares = problem.reference
    starts = [u, u - weights @ u] if problem.mean == "fixed" else [u]
    best = -np.inf
    for start in starts:
        moves = np.vstack([problem.project(start), points])
        equal, less, matrices = problem.lines(moves)
        reference = np.r_[0 * weights, shares]
        room = -_excess(less, matrices, reference)
        for share in (0, 1e-10, 1e-7):  # more atoms give the weights more freedom
            mixed = _meet_equalities(equal, np.r_[weights, share * shares])
            if mixed is not None:
                break
        else:
            continue
        excess = np.maximum(_excess(less, matrices, mixed), 0)
        share = np.max(excess / (excess + room), initial=0)
        mixed = (1 - share) * mixed + share * reference
        losses = problem.loss(moves, -problem.rounding(moves, position))
        best = max(best, mixed @ losses - PRICE_OF_ROUNDING * (mixed @ np.abs(losses)))
    return best


def lower_bound(problem, position, start=None, rounds=25):
    """The best value found by column generation, which may begin with the moves ``start``."""
    rng, d = np.random.default_rng(0), problem.dimension
    always = np.vstack([problem.reference[0], np.zeros((0, d)) if start is None else start])
    always = problem.project(always)
    pool = _admissible(problem, _anywhere(rng, d, 500), position)
    cuts, best = np.vstack([np.eye(d), rng.normal(size=(4 * d, d))]), -np.inf
    if start is not None:  # where the matrix bound is tight for these moves
        cuts = np.vstack([cuts, np.linalg.svd(start)[2]])
    for _ in range(rounds):
        pool = np.vstack([always, pool])
        solution = _solve(problem, pool, cuts, position)
        if solution is None:
            pool = _admissible(problem, _anywhere(rng, d, 200, farthest=100), position)
            continue
        weights, profit = solution
        atoms, weights = pool[weights > 0], weights[weights > 0]
        best = max(best, earned(problem, atoms, weights, position))

        kept = [atoms, _best(pool[len(always) :], profit, POOL)]
        trials = _admissible(problem, _around(rng, atoms), position)
        profits = profit(trials).reshape(len(atoms), TRIALS)
        chosen = np.argsort(-profits, axis=1)[:, :4] + TRIALS * np.arange(len(atoms))[:, None]
        fresh = _admissible(problem, _anywhere(rng, d, 400), position)
        pool = np.unique(
            np.vstack([*kept, trials[chosen.ravel()], _best(fresh, profit, 20)]), axis=0
        )
        for matrix in np.tensordot(weights, problem.lines(atoms)[2], 1):
            values, vectors = np.linalg.eigh(matrix)
            cuts = np.vstack([cuts, vectors.T[values > 0]])
    return best


def _excess(less, matrices, weights):
    """How far each inequality fails, rounded up. It is convex in the weights."""
    scalars = weights @ less + ROUNDING * (weights @ np.abs(less))
    largest = np.linalg.eigvalsh(np.tensordot(weights, matrices, 1))[:, -1]
    return np.r_[scalars, largest + ROUNDING * (weights @ np.abs(matrices).sum(axis=(2, 3)))]


def _meet_equalities(equal, weights):
    """Nearby weights, of sum 1, under which each line has a mean of zero to rounding, or None."""
    for _ in range(4):
        weights = weights / weights.sum()
        terms = weights @ np.abs(equal)
        if (np.abs(weights @ equal) <= ROUNDING * terms).all():
            return weights
        system = np.vstack([(equal / np.where(terms > 0, terms, 1)).T, np.ones(len(weights))])
        system = system * weights
        missing = np.r_[-system[:-1].sum(axis=1), 0]
        weights = weights * np.maximum(1 + np.linalg.lstsq(system, missing)[0], 0)
        if not weights.any():
            break
    return None


def _solve(problem, pool, cuts, position):
    """The LP's weights on the pool, and its reduced profit as a function of moves; or None."""
    points, shares = problem.reference
    base = shares @ problem.loss(points)
    # A fixed mean implies these lines. They show the LP how little room there is beside a face.
    faces = np.zeros((0, problem.dimension))
    if problem.mean == "fixed" and problem.nominal is not None:
        faces = problem.support.faces(problem.nominal)

    def columns(u):
        equal, less, matrices = problem.lines(u)
        along = np.einsum("kj,mbjl,kl->mbk", cuts, matrices, cuts).reshape(len(u), -1)
        return np.column_stack([np.ones(len(u)), equal, u @ faces.T]), np.hstack([less, along])

    # Under a fixed mean a small room really is small, so it is the unit of its line.
    room = np.abs(shares @ columns(points)[1]) if problem.mean == "fixed" else 1.0

    def scaled(u):
        equal, less = columns(u)
        less = less / room
        size = np.abs(np.hstack([equal, less])).max(axis=1)
        gain = problem.loss(u, -problem.rounding(u, position)) - base
        return gain / size, equal / size[:, None], less / size[:, None], size

    gain, equal, less, size = scaled(pool)
    unit = gain.max() if gain.max() > 0 else 1.0
    lp = linprog(
        -np.maximum(gain / unit, -1e9),
        less.T,
        np.zeros(less.shape[1]),
        equal.T,
        np.eye(equal.shape[1])[0],
        options={
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
            "presolve": False,
            "maxiter": 2000,
        },
    )
    if lp.status:
        return None

    def profit(u):
        gain, equal, less, _ = scaled(u)
        return gain / unit + equal @ lp.eqlin.marginals + less @ lp.ineqlin.marginals

    return lp.x / size, profit


def _best(u, profit, count):
    return u[np.argsort(-profit(u))[:count]]


def _anywhere(rng, d, count, farthest=FARTHEST):
    """Moves of all lengths. Half lie along axes and diagonals, where kinks and corners are."""
    u = rng.uniform(-1, 1, (count, d))
    u[::2] = rng.integers(-1, 2, u[::2].shape)
    lengths = np.exp(rng.uniform(np.log(1e-6), np.log(farthest), count))
    return u * np.where(rng.random(count) < 0.6, rng.uniform(0, 3, count), lengths)[:, None]


def _around(rng, atoms):
    """``TRIALS`` moves round each atom: in some coordinates, and along the ray from zero."""
    count, d = atoms.shape
    centres = np.repeat(atoms, TRIALS, axis=0)
    steps = rng.normal(size=centres.shape) * (rng.random(centres.shape) < 0.7)
    reach = np.abs(centres).max(axis=1, keepdims=True) + 1e-3
    reach *= 10 ** rng.uniform(-4, 0, (count * TRIALS, 1))
    moves = centres + reach * steps
    moves[::6] = centres[::6] * np.exp(rng.normal(size=(len(moves[::6]), 1)))
    moves[1::6] *= rng.random((len(moves[1::6]), d)) < 0.7
    return np.clip(moves, -FARTHEST, FARTHEST)


def _admissible(problem, u, position):
    """The moves in the support. For a probability, half are first put just inside a region."""
    if problem.probability:
        u, lengths = u.copy(), np.linalg.norm(problem.A, axis=1)
        depth = u[::2] @ problem.A.T + problem.b - 4 * problem.rounding(u[::2], position)
        nearest = np.abs(depth / lengths).argmin(axis=1)
        steps = depth[np.arange(len(depth)), nearest] / lengths[nearest] ** 2
        u[::2] -= steps[:, None] * problem.A[nearest]
    return problem.project(u)
