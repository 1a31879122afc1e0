"""An `Elliptical` spec whose matrix, or the radius of whose mean's ellipsoid, is a parameter.

The matrix enters a program only by its root ``R``, and the ellipsoid only by the drift. Beside an
ellipsoid the matrix must keep its shape, and so may only be multiplied by a number.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.ellipsoids import FixedMean, MeanEllipsoid
from advsvm.reformulate.elliptical import Elliptical
from advsvm.reformulate.motion import Budget, Factor, Motion, MovingMatrix, Product
from advsvm.spec.bounds import SlackAt
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Values

_SAME_SHAPE = 1e-12  # of a matrix's entries; this much is the rounding of the user's expression


def stays_elliptical(spec: Elliptical) -> bool:
    """Whether the spec has the same centre and symmetry at all values of its parameters."""
    bounds = [c.bound for c in spec.problem.constraints if c.bound]
    if any(bound.by_row for bound in bounds):
        return False
    if isinstance(spec.mean, FixedMean):
        return not spec.mean.constraint.bound
    return not (spec.mean and spec.second.constraint.bound) or _keeps_its_shape(spec)


def drift_moves(spec: Elliptical) -> bool:
    return isinstance(spec.mean, MeanEllipsoid) and spec.problem.parametric


def first_root(spec: Elliptical) -> Array:
    """The root to build into the costs. If the matrix may change its shape, that comes later."""
    if spec.second.constraint.bound and not _keeps_its_shape(spec):
        return np.eye(spec.problem.d)
    return spec.R


def line_motion(spec: Elliptical, conic: ConicSet, drift_rows: Array) -> Motion:
    """For a set whose last columns earn ``Rᵀw``, and in which these rows bound the drift."""
    count = first_root(spec).shape[1]
    matrix = _matrix(spec) if spec.second.constraint.bound else None
    if matrix and not _keeps_its_shape(spec):
        return Motion.of_last_columns(conic, count, (count, count), matrix.root)
    growth = partial(_growth, spec, matrix)
    motion = Motion.of_last_columns(conic, count, (), growth)
    if not isinstance(spec.mean, MeanEllipsoid):
        return motion

    ellipsoid, drift = spec.mean, Factor()
    c = ellipsoid.constraint
    budget = Budget(SlackAt(c, spec.problem, spec.centre), ellipsoid.factor) if c.bound else None

    def read(values: Values) -> dict[Factor, float]:
        """A drift of one adds nothing to the second moments."""
        radius = ellipsoid.radius
        if budget:
            radius = float(budget.number(values)) ** (1 if ellipsoid.node.op == "norm" else 0.5)
        widest = spec.stretch * growth(values)
        return {drift: radius / widest if radius < widest else 1.0}

    marks = sp.csr_array(1.0 * np.isin(np.arange(len(conic.h)), drift_rows)[:, None])
    h = MovingMatrix((*motion.h.terms, Product(marks, drift)))
    return replace(motion, h=h, readings=(*motion.readings, read))


def _matrix(spec: Elliptical) -> Budget:
    return Budget(SlackAt(spec.second.constraint, spec.problem, spec.centre), spec.second.factor)


def _keeps_its_shape(spec: Elliptical) -> bool:
    """An identity that holds at random values of the parameters holds at all."""
    bound, random = spec.second.constraint.bound, np.random.default_rng(0)
    assert bound
    values = {id(p): np.array(random.uniform(0.25, 0.75, p.shape)) for p in bound.parameters}
    return _multiple(spec, _matrix(spec).matrix(values)) is not None


def _multiple(spec: Elliptical, matrix: Array) -> float | None:
    """How many times the spec's own matrix this is, if it is a multiple of it."""
    if not spec.matrix.any():
        return None
    multiple = np.trace(matrix) / np.trace(spec.matrix)
    deviations = np.sqrt(np.abs(multiple) * np.diag(spec.matrix))
    misses = np.abs(matrix - multiple * spec.matrix)
    return multiple if (misses <= _SAME_SHAPE * np.outer(deviations, deviations)).all() else None


def _growth(spec: Elliptical, matrix: Budget | None, values: Values) -> float:
    """By how much the root of a matrix that keeps its shape has grown."""
    if matrix is None:
        return 1.0
    multiple = _multiple(spec, matrix.matrix(values))
    if multiple is not None and multiple >= 0:
        return multiple**0.5
    matrix.root(values)  # which refuses what is not semidefinite
    raise spec.second.constraint.error(
        "the bound is no longer a multiple of its first value. Build the program again."
    )
