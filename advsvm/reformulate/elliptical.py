"""Specs that bound or fix ``E δδᵀ`` by a matrix ``M``, with a mean that is just as symmetric.

The mean is fixed, or free, or lies in an ellipsoid of the shape of ``M``, which is Delage and Ye's
set. With ``M = R Rᵀ`` and ``δ = R v``, the spec is ``E vvᵀ ⪯ I`` and ``‖E v‖ <= drift``. It says
the same of any orthogonal projection of ``v``. Where ``M`` is fixed, noise that the loss cannot see
makes up the rest of it.
"""

from dataclasses import dataclass
from functools import cached_property

import cvxpy as cp
import numpy as np
from scipy.linalg import helmert

from advsvm.certify.candidate import Atoms, DualPoint, known
from advsvm.errors import TooLarge
from advsvm.reformulate.ellipsoids import (
    FixedMean,
    MeanEllipsoid,
    SecondMoments,
    fixed_mean,
    mean_ellipsoid,
    second_moments,
)
from advsvm.reformulate.forms import positive
from advsvm.reformulate.projection import Basis, Symmetry, orthonormal
from advsvm.spec.adversary import E, outer
from advsvm.spec.interval import EPS, Array
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import symbolic
from advsvm.spec.trees import square_root

MAX_FIXED_ORDER = 400
"""A fixed matrix of order ``d`` takes ``d`` atoms, and the checker holds ``δδᵀ`` for each."""

_LEAST_VARIANCE = 4 * EPS  # of a correlation matrix, whose rounding hides anything smaller

_STILL = 512 * EPS  # of a coordinate; a constant column's computed deviation is below this
_RESOLVED = 1e9 * EPS  # of a coordinate; a move as long as this keeps nine digits when added to it
_LEAST_DRIFT = 1e-8  # about what a solver leaves of a mean that should be zero
_RIDGE = 1e-11  # of what the mean could earn: far above rounding, and far below any tolerance

_MISMATCH = 1e-7
"""An ellipsoid matches ``M`` if their shapes and centres agree this well. A computed inverse errs
by ``EPS`` times its condition number, and this changes a worst case by less than the usual tol."""


@dataclass(frozen=True, eq=False)
class Elliptical(Symmetry):
    """``matrix`` is ``M``, taken about the ``centre``, and ``R`` is its square root.

    They leave out any variance that is only the rounding of a constant, as that of cash in a table
    of returns may be. The ``whole_root`` has it too.
    """

    problem: Problem
    centre: Array
    matrix: Array
    R: Array
    whole_root: Array
    second: SecondMoments
    mean: FixedMean | MeanEllipsoid | None

    whitened = True

    @classmethod
    def of(cls, problem: Problem) -> "Elliptical | None":
        found = [second_moments(c, problem) for c in problem.constraints]
        others = [c for c, moments in zip(problem.constraints, found) if moments is None]
        if len(found) != len(others) + 1 or len(others) > 1:
            return None
        second, mean = next(filter(None, found)), None
        for c in others:
            if (mean := fixed_mean(c, problem) or mean_ellipsoid(c, problem)) is None:
                return None
        centre = mean.mean if isinstance(mean, FixedMean) else second.origin
        offset = centre - second.origin
        matrix = second.matrix - np.outer(offset[0], offset[0])
        symmetric = np.allclose(second.matrix, second.matrix.T, rtol=1e-9, atol=0)
        if not symmetric or (offset != offset[0]).any() or (root := square_root(matrix)) is None:
            return None
        moves = np.sqrt(np.diag(matrix)) > _STILL * np.abs(centre).min(axis=0)
        matrix = matrix * np.outer(moves, moves)
        R = root if moves.all() else square_root(matrix)
        if R is None:
            return None
        centre = np.broadcast_to(centre, problem.X.shape)
        spec = cls(problem, centre, matrix, R, root, second, mean)
        if isinstance(mean, MeanEllipsoid) and not spec._matches(mean):
            return None
        if spec.fixes_matrix and problem.d > MAX_FIXED_ORDER:
            raise TooLarge(
                f"A distribution with a given matrix of order {problem.d} is too large to check: "
                f"the limit is {MAX_FIXED_ORDER}. Write << for ==, which has the same worst case."
            )
        return spec

    def _matches(self, ellipsoid: MeanEllipsoid) -> bool:
        """Whether the ellipsoid is a ball round zero in ``v``, on all coordinates that can move."""
        rank = self.R.shape[1]
        if not self.stretch > 0 or rank < np.count_nonzero(np.diag(self.matrix)):
            return False
        at_centre = self.problem.on(self.centre[:, None])
        off_centre = at_centre(ellipsoid.node.args[0]) / self.stretch
        distortion = self._gram / self.stretch**2 - np.eye(rank)
        return max(np.abs(off_centre).max(), np.abs(distortion).max()) <= _MISMATCH

    @cached_property
    def _gram(self) -> Array:
        """The ellipsoid's quadratic form in ``v``."""
        assert isinstance(self.mean, MeanEllipsoid)
        image = self.mean.matrix @ self.R
        return image.T @ image

    @property
    def stretch(self) -> float:
        """The length that the ellipsoid gives to a unit vector ``v``."""
        return np.sqrt(np.diag(self._gram).mean())

    @property
    def fixes_mean(self) -> bool:  # type: ignore[override]
        return isinstance(self.mean, FixedMean)

    @property
    def fixes_matrix(self) -> bool:  # type: ignore[override]
        return self.second.constraint.relation == "=="

    @property
    def drift(self) -> float:
        """The bound on ``‖E v‖``. One or more adds nothing to the second moments."""
        if isinstance(self.mean, MeanEllipsoid):
            return self.mean.radius / self.stretch
        return 0.0 if self.fixes_mean else np.inf

    def basis(self, spanning: Array) -> Basis:
        """Whiten within the span. That needs no inverse of ``M``, which may be singular."""
        unit = np.sqrt(np.diag(self.matrix))[:, None]
        inverse = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)
        correlation = inverse * self.matrix * inverse.T
        Q = orthonormal(spanning * unit.T)
        variances, axes = np.linalg.eigh(Q.swapaxes(1, 2) @ correlation @ Q)
        Q, deviations = Q @ axes, np.sqrt(np.maximum(variances, _LEAST_VARIANCE))[:, None]
        projection = (inverse * Q / deviations).swapaxes(1, 2)
        return Basis(unit * (correlation @ Q) / deviations, unit * Q * deviations, projection)

    def projected(self, loss: Loss) -> Problem:
        problem, shape = self.problem, loss.A.shape[2:]
        constraints = symbolic(lambda z, x, _: self._respell(z - x), shape, None)
        origin = np.zeros((problem.n, *shape))
        return Problem(constraints, loss, shape, origin, None, problem.weights, problem.names)

    def _respell(self, v: cp.Expression) -> list[cp.Constraint]:
        moments, identity = E(outer(v)), np.eye(v.size)
        constraints = [moments == identity if self.fixes_matrix else moments << identity]
        if self.fixes_mean:
            constraints.append(E(v) == 0)
        elif self.drift < 1:
            constraints.append(cp.norm(E(v), 2) <= self.drift)
        return constraints

    def atoms_back(self, basis: Basis, atoms: Atoms) -> Atoms:
        atoms = super().atoms_back(basis, atoms)
        if not self.fixes_matrix:
            return atoms
        root = self.whole_root
        return self._with_noise(atoms, root - basis.moves @ (basis.projection @ root))

    def _with_noise(self, atoms: Atoms, root: Array) -> Atoms:
        """Split one atom into the corners of a simplex, which adds ``root @ root.T`` to ``E δδᵀ``.

        If it can be, the atom is one that earns no probability: rounding may cost it a region.
        """
        loss, rows, count = self.problem.loss, np.arange(self.problem.n), root.shape[2] + 1
        heights = np.broadcast_to(loss.b.mid, (len(rows), loss.count))
        safe = loss.is_max_affine | (np.take_along_axis(heights, atoms.pieces, axis=1) == 0)
        host = np.argmax(atoms.weights * np.where(safe, 1, EPS), axis=1)
        mass = atoms.weights[rows, host, None] * self._share_that_moves()
        # Helmert's matrix has orthonormal lines that each add up to zero.
        corners = (root @ helmert(count)).swapaxes(1, 2) * np.sqrt(count / mass)[..., None]
        weights = np.hstack([atoms.weights, np.repeat(mass / count, count, axis=1)])
        weights[rows, host] -= mass[:, 0]
        return Atoms(
            np.hstack([atoms.points, atoms.points[rows, host, None] + corners]),
            weights,
            np.hstack([atoms.pieces, np.repeat(atoms.pieces[rows, host, None], count, axis=1)]),
            atoms.limit,
        )

    def _share_that_moves(self) -> float:
        """One, unless a move would be lost in rounding. Less mass then moves that much further."""
        deviations = np.linalg.norm(self.whole_root, axis=1)
        needed = _RESOLVED * np.abs(self.centre).max(axis=0)
        short = (deviations > 0) & (deviations < needed)
        return np.min(deviations[short] / needed[short], initial=1.0) ** 2

    def dual_back(
        self, smaller: Problem, projection: Array, shared_slope: Array, dual: DualPoint
    ) -> DualPoint:
        rank, (moments, *others) = smaller.d, smaller.constraints
        added = dual.added_curvature
        ridge = 0 if added is None else added.max(axis=1)[..., None] * np.eye(rank)
        price = known(dual.multipliers[moments]).reshape(-1, rank, rank) + ridge
        on_mean = np.zeros((1, 1, rank))
        if self.fixes_mean:
            on_mean = dual.multipliers[others[0]]
        elif others:
            on_mean = -next(dual.slopes[n] for n in others[0].slack.walk() if n in dual.slopes)
        return self.dual(projection, price, shared_slope + (known(on_mean) @ projection)[:, 0])

    def dual(self, projection: Array, price: Array, beta: Array) -> DualPoint:
        """The dual point whose Lagrangian is ``loss - beta·δ - zᵀ price z`` plus a constant.

        Here ``z = projection @ δ``, and ``beta`` has the shape ``(n, d)``.
        """
        matrix = projection.swapaxes(1, 2) @ price @ projection
        dual = DualPoint(self.centre)
        if isinstance(self.mean, FixedMean):
            # Raw moments are central ones, plus a term that is linear in the move.
            offset = self.centre[0] - self.second.origin[0]
            beta = beta - matrix @ offset - offset @ matrix
            dual.multipliers[self.mean.constraint] = beta[:, None] / self.mean.factor
        elif self.mean and self.drift < 1:
            self._price_ellipsoid(self.mean, -beta, dual)
            matrix = matrix + self._ridge(beta)
        entries = matrix.reshape(len(matrix), 1, -1)
        dual.multipliers[self.second.constraint] = entries / self.second.factor
        return dual

    def _ridge(self, beta: Array) -> Array:
        """A little curvature in all directions, for the slopes that a tangent misses by rounding.

        Without it, a loss that needs almost none would have those divided by almost zero.
        """
        variances = np.diag(self.matrix)
        cost = _RIDGE * np.linalg.norm(beta @ self.R, axis=1)
        shape = np.diag(np.where(variances > 0, 1 / positive(variances), 0)) / len(variances)
        return cost[:, None, None] * shape

    def _price_ellipsoid(self, ellipsoid: MeanEllipsoid, slope: Array, dual: DualPoint) -> None:
        """Add the tangent that has this slope ``(n, d)`` in the mean, at its least price."""
        in_v = np.linalg.solve(self._gram, (slope @ self.R).T)
        tangent = (ellipsoid.matrix @ (self.R @ in_v)).T[:, None]
        price = np.linalg.norm(tangent, axis=2, keepdims=True)
        if ellipsoid.node.op == "sum_squares":  # a radius of zero would need an infinite price
            price = price / (2 * max(ellipsoid.radius, _LEAST_DRIFT * self.stretch))
        dual.slopes[ellipsoid.node] = tangent
        dual.multipliers[ellipsoid.constraint] = price / ellipsoid.factor
