"""The kinds of random problem. Each is a function of a random generator."""

from dataclasses import replace

import numpy as np

from random_search.moments import MOMENTS, Moment
from random_search.problem import Problem
from random_search.supports import Ball, Box, HalfSpace

SUPPORTS = [Box(-1.5, 2), Box(-1.5), Ball(3), HalfSpace(3.5), Box()]
HUGE = 1e12  # a bound that stands for "no bound"


def plain(rng):
    """One or two dimensions."""
    d, pieces = rng.integers(1, 3), rng.integers(1, 5)
    points, weights = rng.uniform(-0.7, 0.7, (5, d)), rng.dirichlet(np.full(5, 3))
    return _around(rng, points - weights @ points, weights, pieces)


def wide(rng):
    """Three to five dimensions."""
    return _in_dimension(rng, rng.integers(3, 6))


def face(rng):
    """The nominal point is just inside a face, an edge or a corner of the support."""
    problem, gap = _near(rng)
    nominal = problem.nominal
    if rng.random() < 0.5:
        return replace(problem, support=HalfSpace(float(nominal.sum() + gap)))
    close = rng.permutation(len(nominal)) < rng.integers(1, len(nominal) + 1)
    low = float(rng.choice([0, -1.3]))
    nominal = low + np.where(close, gap, np.abs(nominal))
    return replace(problem, nominal=nominal, support=Box(low, float(rng.choice([3, np.inf]))))


def ball(rng):
    """The nominal point is just inside a ball."""
    problem, gap = _near(rng)
    return replace(problem, support=Ball(float(np.linalg.norm(problem.nominal) + gap)))


def budget(rng):
    """The nominal point uses up nearly all of the budget of an uncentred moment."""
    problem, gap = _near(rng)
    name = str(rng.choice(["sum_squares", "sum_squares", "square", "norm2", "norm1", "fourth"]))
    used = MOMENTS[name][1](problem.nominal[None])[0]
    moments = [Moment(name, "<=", used + gap, uncentred=True), *problem.moments[: rng.integers(2)]]
    return replace(problem, moments=moments, support=Box(-4, 4) if rng.random() < 0.3 else Box())


def far(rng):
    """One more piece or region, which starts very far away."""
    problem, distance = _any(rng), 10 ** rng.uniform(3, 9)
    return _with_piece(rng, problem, 1.0, distance)


def steep(rng):
    """One more piece or region, which is very steep, and starts outside the support."""
    problem = replace(_any(rng), support=Box(-1.5, 2) if rng.random() < 0.5 else Ball(3))
    return _with_piece(rng, problem, 10 ** rng.uniform(4, 10), rng.uniform(5, 100))


def rows(rng):
    """Several rows, of which one is far from the others."""
    problem, distance = _any(rng), 10 ** rng.uniform(3, 9)
    offsets = 0.3 * rng.normal(size=(rng.integers(2, 5), problem.dimension))
    offsets[rng.integers(len(offsets)), rng.integers(problem.dimension)] = distance
    offsets *= rng.choice([-1, 1])
    return replace(problem, offsets=offsets, note=f"{len(offsets)} rows, one {distance:.0e} away")


def huge(rng):
    """A box with bounds of 1e12. At times it is the only constraint on how far a move goes."""
    problem = _any(rng)
    boxes = [Box(-1.5, HUGE), Box(-HUGE, 2), Box(-HUGE, HUGE)]
    if rng.random() < 0.7:
        return replace(problem, support=boxes[rng.integers(3)])
    A = -np.abs(problem.A) if rng.random() < 0.7 else problem.A  # mostly, far moves do not pay
    return replace(problem, A=A, moments=[], support=boxes[0])


KINDS = {draw.__name__: draw for draw in (plain, wide, face, ball, budget, far, steep, rows, huge)}


def draw_units(seed, d):
    """Keywords for ``Problem.posed``."""
    rng = np.random.default_rng([seed, 1])
    return {
        "scale": 10 ** rng.uniform(-6, 7),
        "shift": rng.choice([0, 1, 1e3, 1e6]) * rng.uniform(-1, 1),
        "size": rng.choice([1e-8, 1, 1e4]),
        "columns": 10 ** rng.uniform(-4, 4, d) if rng.random() < 0.5 else 1.0,
    }


def _around(rng, points, weights, pieces, equalities=True):
    """A problem whose budgets come from a real distribution, so that the spec is never empty."""
    moments = []
    for name in map(str, rng.choice(list(MOMENTS), rng.integers(1, 4), replace=False)):
        relations = ["<=", "<=", "=="] + [">="] * ("square" in name and bool(moments))
        relation = str(rng.choice(relations)) if equalities else "<="
        used = np.tensordot(weights, MOMENTS[name][1](points), 1)
        factor = {"<=": rng.uniform(1.1, 3), "==": 1, ">=": rng.uniform(0.5, 0.9)}[relation]
        room = 0.02 if (name, relation) == ("pos", "<=") else 0  # the points may use none of it
        moments.append(Moment(name, relation, used * factor + room))
    probability = rng.random() < 0.25
    A, b = rng.normal(size=(pieces, points.shape[1])), rng.normal(size=pieces)
    b = -0.3 - np.abs(b) if probability else b * rng.choice([0.1, 1, 1, 10])
    mean = str(rng.choice(["fixed", "fixed", "fixed", "near", "free"]))
    support = SUPPORTS[rng.choice(len(SUPPORTS))]
    return Problem(A, b, probability, mean, moments, support, (points, weights))


def _in_dimension(rng, d, equalities=True):
    count = d + 4  # enough points for a covariance of full rank
    points, weights = rng.uniform(-1, 1, (count, d)), rng.dirichlet(np.full(count, 3))
    points -= weights @ points
    points *= 0.69 / np.abs(points).max()  # inside every support, in up to five dimensions
    return _around(rng, points, weights, rng.integers(1, 5), equalities)


def _any(rng, equalities=True):
    return _in_dimension(rng, rng.choice([1, 1, 2, 2, 3, 4, 5]), equalities)


def _near(rng):
    """A problem that its nominal point meets, and how far inside a constraint to put that point."""
    problem, gap = _any(rng, equalities=False), 10 ** rng.uniform(-12, -9)
    d, b = problem.dimension, problem.b.copy()
    if not problem.probability and rng.random() < 0.3:
        b[:2] = b.max()  # at a kink, a variance of `gap` is worth its square root
    problem = replace(
        problem,
        b=b,
        mean=str(rng.choice(["fixed", "free"])),
        nominal=rng.choice([-1, 1], d) * rng.uniform(0.3, 1, d),
        reference=(np.zeros((1, d)), np.ones(1)),
        note=f"{gap:.0e} inside",
    )
    return problem, gap


def _with_piece(rng, problem, slope, distance):
    direction = rng.normal(size=problem.dimension)
    direction /= np.linalg.norm(direction)
    return replace(
        problem,
        A=np.vstack([problem.A, slope * direction]),
        b=np.r_[problem.b, -slope * distance],
        note=f"the last of slope {slope:.0e} and {distance:.0e} away",
    )
