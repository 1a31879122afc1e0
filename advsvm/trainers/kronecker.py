"""An approximate inverse of the Hessian, for models that are too large for the exact one.

The rows' curvature is taken as ``C ⊗ G``, a Laplacian on the classes times a Gram matrix of the
centred features, and the adversary's as ``Λ ⊗ diag(r)``. One change of basis for the classes and
one for the features make both diagonal. The latter is the costly part, and serves many steps.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from advsvm.trainers import passes
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point

Operator = Callable[[np.ndarray], np.ndarray]

LEAST_VARIANCE, LEAST_EIGENVALUE = 1e-3, 1e-13
"""Floors on the features' curvature: of a column's mean square, and of the largest eigenvalue."""

EVENNESS = 0.05
"""This share of the mean is added to every link between classes, since one matrix on the classes
has to serve all the features."""

TINY = 1e-100


class Kronecker:
    """The features' basis at ``point``: eigenvectors if ``full``, and otherwise their own axes."""

    def __init__(self, objective: Objective, point: Point, damping: float, full: bool) -> None:
        self.objective, space = objective, objective.space
        sums = objective.rows.reduce(passes.mean_hessian, point.query, full)
        self.edges, total = sums["edges"], sums["edges"].sum() + TINY**3
        self.mean, gram = sums["sum"][:, :-1] / total * space.bias, sums["gram"] / total
        self.squares, self.ridge = space.scale[:-1] ** 2, objective.ridge.diagonal[:-1]
        self.axes = None
        if not full:
            self.values = np.maximum(gram - space.own_squares(self.mean[0]), LEAST_VARIANCE * gram)
            return
        classes, columns = objective.curvature(point)
        diagonal = classes.diagonal().mean() * columns + damping * self.squares + self.ridge
        self.unit = unit = diagonal**-0.5
        gram = (gram[:-1, :-1] - self.mean.T * self.mean) * unit * unit[:, None]
        values, axes = np.linalg.eigh(gram)
        self.values = np.maximum(values, LEAST_EIGENVALUE * values[-1])
        # Products with the axes are bound by memory, and need little precision.
        self.axes, self.shares = axes.astype(np.float32), (axes * unit[:, None]) ** 2
        self.squares, self.ridge = self.squares @ self.shares, self.ridge @ self.shares

    def inverse(self, point: Point, damping: float) -> Operator:
        """The inverse at ``point``, with the adversary's curvature as it is there."""
        objective, space = self.objective, self.objective.space
        classes, columns = objective.curvature(point)
        columns = columns if self.axes is None else columns @ self.shares
        mixes, by_class = self._class_basis(classes)
        by_feature = np.vstack([self.values, columns, damping * self.squares + self.ridge])
        weights = 1 / (by_class @ by_feature)
        offsets = 1 / (by_class[:, 0] + damping * by_class[:, 2])
        soften = self._soften(point, mixes, weights)

        def inverse(G: np.ndarray) -> np.ndarray:
            G = mixes.T @ G
            W = self._turn(G[:, :-1] - G[:, -1:] * self.mean)
            W = soften(np.multiply(W, weights, out=W))
            G[:, :-1] = W = self._turn_back(W)
            G[:, -1] = G[:, -1] * offsets - space.cross(W, self.mean)[:, 0]
            return objective.unshare(mixes @ G)

        return inverse

    def _turn(self, W: np.ndarray) -> np.ndarray:
        if self.axes is None:
            return W
        return ((W * self.unit).astype(np.float32) @ self.axes).astype(float)

    def _turn_back(self, W: np.ndarray) -> np.ndarray:
        return W if self.axes is None else (self.axes @ W.T.astype(np.float32)).T * self.unit

    def _class_basis(self, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A basis that suits ``C`` and ``Λ``, and the diagonals of ``C``, ``Λ`` and ``I`` in it."""
        k = len(classes)
        if k == 1:
            return np.ones((1, 1)), np.array([[self.edges[0], classes[0, 0], 1.0]])
        C = np.zeros((k, k))
        C[passes.class_pairs(k)] = -(np.abs(self.edges) + EVENNESS * self.edges.mean() + TINY)
        C += C.T - np.diag(C.sum(axis=0) + C.sum(axis=1))
        classes = classes + (EVENNESS * classes.trace() / k + TINY) * np.eye(k)
        mixes = lapack.dsygv(C / C.trace(), classes / classes.trace())[1]
        return mixes, np.abs([np.vecdot(mixes.T, mixes.T @ B) for B in (C, classes, np.eye(k))]).T

    def _soften(self, point: Point, mixes: np.ndarray, weights: np.ndarray) -> Operator:
        """Woodbury's correction for the few directions in which the adversary is very stiff."""
        ties = self.objective.ties(point)
        if ties is None:
            return lambda W: W
        space, (A, z, stiffness) = self.objective.space, ties
        A, z = A @ mixes, self._turn(z)
        overlap = sum(np.outer(a, a) * space.cross(z * row, z) for a, row in zip(A.T, weights))
        response = np.linalg.solve(np.eye(len(A)) + stiffness @ overlap, stiffness)
        return lambda W: W - weights * ((A.T * (response @ np.vecdot(A, space.cross(z, W)))) @ z)
