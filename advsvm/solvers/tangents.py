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
_JITTER = 1e-6  # so that a direction that no slope sees still gets its variance


def tangents(problem: Problem, points: Array) -> Loss:
    """The affine functions that touch the loss at the ``points`` ``(n, m, d)``."""
    assert problem.loss.features
    (n, m, d), at = points.shape, problem.on(points)
    J = Derivatives(at, n, m, d)(problem.loss.features)
    slopes = J.sum(axis=0)[: n * m * d].reshape(n, m, d)
    offsets = at.flat(problem.loss.features)[..., 0] - np.vecdot(slopes, points)
    return Loss(Interval(np.nan_to_num(slopes)), Interval(np.nan_to_num(offsets)))


def spread_by_covariance(problem: Problem, terms: list[Loss], covariance: Array) -> Atoms:
    """Equal masses with the mean ``x`` and this covariance, moved to where the loss is high.

    A few atoms could use only a few directions of the covariance. With the ``terms``' slopes held
    still, the best places for many solve an orthogonal Procrustes problem. Then the slopes follow.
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
        gains = sum(_slopes_at(term, points) for term in terms) @ root
        gains = gains + _JITTER * (np.abs(gains).max() or 1.0) * noise
    return Atoms(points, np.full((n, m), 1 / m), np.zeros((n, m), int), np.zeros(n, bool))


def _slopes_at(term: Loss, points: Array) -> Array:
    A, b = term.A.mid, term.b.mid
    highest = (points @ A.swapaxes(1, 2) + b[:, None]).argmax(axis=2)
    return A[np.arange(len(points))[:, None] % len(A), highest]
