"""A few pieces of a sum that is not expanded, and good distributions from them."""

import numpy as np

from advsvm.certify.candidate import Atoms
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.interval import Array, Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.trees import square_root

_ATOMS_PER_DIRECTION = 4
_ROUNDS = 8  # the later ones gain little
_JITTER = 1e-6  # so that a direction that no tangent sees still gets its variance


def tangents(problem: Problem, points: Array) -> Loss:
    """The affine functions that touch the loss at the ``points`` ``(n, m, d)``."""
    assert problem.loss.features
    (n, m, d), at = points.shape, problem.on(points)
    J = Derivatives(at, n, m, d)(problem.loss.features)
    slopes = J.sum(axis=0)[: n * m * d].reshape(n, m, d)
    offsets = at.flat(problem.loss.features)[..., 0] - np.vecdot(slopes, points)
    return Loss(Interval(np.nan_to_num(slopes)), Interval(np.nan_to_num(offsets)))


def spread_by_covariance(problem: Problem, covariance: Array) -> Atoms:
    """Equal masses with the mean ``x`` and this covariance, moved to where the loss is high.

    A few atoms could use only a few directions of the covariance. With the tangents held still,
    the best places for many solve an orthogonal Procrustes problem. Then the tangents follow.
    """
    root = square_root(covariance)
    assert root is not None
    n, m = problem.n, _ATOMS_PER_DIRECTION * root.shape[1]
    noise = np.random.default_rng(0).normal(size=(n, m, root.shape[1]))
    gains = noise
    for _ in range(_ROUNDS):
        U, _, Vt = np.linalg.svd(gains - gains.mean(axis=1, keepdims=True), full_matrices=False)
        moves = U @ Vt
        moves = np.sqrt(m) * (moves - moves.mean(axis=1, keepdims=True))
        points = problem.X[:, None] + moves @ root.T
        gains = tangents(problem, points).A.mid @ root
        gains = gains + _JITTER * (np.abs(gains).max() or 1.0) * noise
    return Atoms(points, np.full((n, m), 1 / m), np.zeros((n, m), int), np.zeros(n, bool))
