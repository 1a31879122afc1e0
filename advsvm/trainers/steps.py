"""Search directions: Newton's where it pays, and cheaper ones where it does not.

The choice rests on estimates of cost from the problem's size, never on a clock, so that a fit
can be repeated exactly. Costs are counted in passes over the rows.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from advsvm.trainers import passes
from advsvm.trainers.cholesky import Cholesky
from advsvm.trainers.kronecker import Kronecker, Operator
from advsvm.trainers.objective import Objective
from advsvm.trainers.point import Point

DIAGONAL, KRONECKER, EXACT = range(3)
"""The models of the Hessian, each more costly and better than the last."""

AFFORDABLE, CHEAP = 100, 2
SMALL_MODEL = 300
"""A run starts with the best model that is affordable. The exact one must be cheap, unless it is
for Newton's steps on so few weights, or on two classes."""

PATIENCE = 2
"""A run moves up to the next model once it has spent this many times that model's cost."""

KRONECKER_LIFE = 2.5
"""A basis of the features is kept until the run has spent this many times as much as before."""

MEMORY = 10
"""The steps that L-BFGS remembers."""

MOST_DAMPING, LEAST_DAMPING = 0.03, 1e-6
"""Levenberg and Marquardt's damping, as a share of the gradient's length. It halves after a full
step, and doubles after a short one."""

BARRIER_DAMPING = 1e-6
"""The share of it that is kept behind a barrier, which curves every direction itself."""

DAMPING_FLOOR = 1e-14

CG_RESIDUAL, CG_STEPS, CG_PARTS, CG_COST = 0.2, 50, 3, 0.3
"""Conjugate gradients stop at this share of the squared residual, since the Hessian soon changes.
Their steps are limited to so many, or to one of so many parts of all that was spent. Only tied rows
take part, so one step costs less than a pass."""

LAST_RESIDUAL = 0.02
"""The same share in the last stage, whose Hessian has settled."""

FLOPS = 2e10
"""What one core does in a second. It weighs a cluster's latency against arithmetic."""


class Secant(NamedTuple):
    """A step, the change of the gradient over it, and their inner product."""

    step: np.ndarray
    change: np.ndarray
    curvature: float


class Steps:
    """Directions for one objective, and what has been learnt of its curvature."""

    def __init__(self, objective: Objective, shape: tuple[int, int]) -> None:
        self.objective, self.dot = objective, objective.space.dot
        self.newton = objective.newton
        self.secants: deque[Secant] = deque(maxlen=MEMORY)
        self.caution, self.in_last_stage = MOST_DAMPING, False
        self.costs = _costs(objective, *shape)
        self.spent = self.due = self.last_solve = 0.0
        small = self.newton and (shape[0] == 1 or shape[0] * shape[1] <= SMALL_MODEL)
        limits = [np.inf, AFFORDABLE, AFFORDABLE if small else CHEAP]
        self.model = max(model for model in range(3) if self.costs[model] <= limits[model])
        self.model = self.model if objective.matrix_free else EXACT
        self.inverse: Operator

    def direction(self, point: Point) -> np.ndarray:
        """A descent direction at ``point``, which must be the last one evaluated."""
        objective = self.objective
        damping = self.caution * objective.space.size(point.gradient) + DAMPING_FLOOR
        if objective.smoothing.barrier:
            damping *= BARRIER_DAMPING
        inverse = self._inverse(point, damping)
        self.spent += 1
        if not self.newton:
            return -self._quasi_newton(point.gradient, inverse)
        if self.model == EXACT:
            return -inverse(point.gradient)
        return -self._conjugate_gradients(point, inverse, damping * objective.space.scale**2)

    def learn(self, old: Point, new: Point, length: float) -> None:
        """Take note of a step, which was ``length`` times the direction."""
        caution = self.caution / 2 if length >= 1 else self.caution * 2
        self.caution = min(max(caution, LEAST_DAMPING), MOST_DAMPING)
        if not self.newton:
            step, change = new.V - old.V, new.gradient - old.gradient
            curvature = self.dot(step, change)
            if curvature > 0:
                self.secants.append(Secant(step, change, curvature))

    def turn_exact(self) -> bool:
        """Take Newton steps from now on, where they can be had; tell whether they are exact."""
        if self.costs[EXACT] < np.inf:
            self.model = EXACT
        self.newton |= self.model == EXACT or self.objective.log
        return self.model == EXACT

    def forget(self) -> None:
        """Drop what was learnt, because the objective has changed."""
        self.secants.clear()
        self.due = 0.0

    def _inverse(self, point: Point, damping: float) -> Operator:
        """The inverse of the current model of the Hessian, which is rebuilt when that is due."""
        objective = self.objective
        # Newton's exact steps would each pay the whole cost, where quasi-Newton steps share it.
        spent = self.last_solve if self.newton and self.model == KRONECKER else self.spent
        if self.model < EXACT and spent > PATIENCE * self.costs[self.model + 1]:
            self.model, self.due = self.model + 1, 0.0
        stale = self.spent >= self.due
        if stale:
            life = 1 if self.model == EXACT else KRONECKER_LIFE
            self.due = self.spent * life + self.costs[self.model]
        if self.model == EXACT:
            if stale or self.newton:
                self.inverse = exact_inverse(objective, point, damping * objective.space.scale**2)
            return self.inverse
        if stale:
            self.basis = Kronecker(objective, point, damping, self.model == KRONECKER)
        elif self.newton:
            self.basis.edges = objective.rows.reduce(passes.edge_totals, point.query)["edges"]
        if stale or self.newton or objective.log:
            self.inverse = self.basis.inverse(point, damping)
        return self.inverse

    def _quasi_newton(self, gradient: np.ndarray, inverse: Operator) -> np.ndarray:
        """The two loops of L-BFGS, around ``inverse``."""
        direction, shares = gradient.copy(), []
        for step, change, curvature in reversed(self.secants):
            shares.append(self.dot(step, direction) / curvature)
            direction -= shares[-1] * change
        direction = inverse(direction)
        if self.secants and self.model != EXACT:
            _, change, curvature = self.secants[-1]
            direction *= curvature / self.dot(change, inverse(change))
        for (step, change, curvature), share in zip(self.secants, reversed(shares)):
            direction += (share - self.dot(change, direction) / curvature) * step
        return direction

    def _conjugate_gradients(
        self, point: Point, inverse: Operator, damping: np.ndarray
    ) -> np.ndarray:
        """Solve Newton's equation roughly, with ``inverse`` as the preconditioner."""
        solution, residual = np.zeros_like(point.gradient), point.gradient.copy()
        search = inverse(residual)
        self.last_solve = 0.0
        first = size = self.dot(residual, search)
        for _ in range(max(CG_STEPS, int(self.spent / CG_PARTS))):
            self.last_solve += CG_COST
            image = self.objective.product(point, search) + damping * search
            curvature = self.dot(search, image)
            if not curvature > 0:
                break
            solution += size / curvature * search
            residual -= size / curvature * image
            preconditioned = inverse(residual)
            size, previous = self.dot(residual, preconditioned), size
            if size <= (LAST_RESIDUAL if self.in_last_stage else CG_RESIDUAL) * first:
                break
            search = preconditioned + size / previous * search
        self.spent += self.last_solve
        return solution


def exact_inverse(objective: Objective, point: Point, damping: np.ndarray) -> Operator:
    """Form the Hessian, and factor it."""
    H = objective.hessian(point)
    np.einsum("jaja->ja", H)[:] += damping
    factor = Cholesky(H.reshape(point.V.size, -1))
    return lambda G: objective.unshare(factor.solve(G))


def _costs(objective: Objective, k: int, width: int) -> list[float]:
    """What it takes to build each model of the Hessian.

    The factors are measured, as operations that would take as long at the speed of `FLOPS`.
    """
    space, K = objective.space, objective.frame.n_classes
    n, entries = space.facts["rows"], space.facts["entries"]
    python, per_piece, per_edge, per_sparse_product = 2e-4 * FLOPS, 400, 500, 100
    one_pass = objective.rows.latency * FLOPS + python + 4 * entries * k + per_piece * n * K
    dense = entries == n * (width - 1)
    gram = entries * width if dense else per_sparse_product * entries**2 / n
    edges = min(K * (K - 1) / 2, K if objective.piecewise else 4 * K)
    eigenvectors, exact = gram + 4 * width**3, edges * (gram + per_edge * n) + (k * width) ** 3 / 3
    if not space.has_axes or width > objective.max_factored / 2:
        eigenvectors = np.inf
    if not space.has_axes or k * width > objective.max_factored:
        exact = np.inf
    return [1.0, 1 + min(eigenvectors, exact) / one_pass, 1 + exact / one_pass]
