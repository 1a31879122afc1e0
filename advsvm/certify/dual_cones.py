"""Points that provably lie in a dual cone, rounding included."""

import numpy as np

from advsvm.spec.cones import Cone, unpack
from advsvm.spec.conic import ConicSet
from advsvm.spec.evaluation import LIBRARY_ERROR, norm_interval
from advsvm.spec.interval import EPS, Array, Interval

EIGENVALUE_ERROR = 4
"""LAPACK's eigenvalues are those of a matrix that differs by a modest multiple of ``EPS`` times
its norm. We allow this many times its order."""


def least_eigenvalue(matrix: Interval, unit: Array) -> Interval:
    """That of the symmetric part of each matrix ``(..., k, k)``, scaled by ``unit`` on both sides.

    By Weyl's inequality, an eigenvalue errs by no more than the norm of the matrix's error.
    """
    scaled = matrix / (Interval(unit[..., None]) * unit[..., None, :])
    scaled = (scaled + scaled.map(lambda M: M.swapaxes(-1, -2))) * 0.5
    finite = np.isfinite(scaled.mid).all(axis=(-1, -2))
    values = np.linalg.eigvalsh(np.where(finite[..., None, None], scaled.mid, 0))
    solver_error = EIGENVALUE_ERROR * matrix.shape[-1] * EPS * np.abs(values).max(axis=-1)
    radius = solver_error + scaled.radii.sum(axis=-1).max(axis=-1)
    return Interval(np.where(finite, values[..., 0], -np.inf), radius)


def semidefinite(Y: Array) -> tuple[Array, Array]:
    """A semidefinite matrix near each ``Y``, and how indefinite that was, relative to its diagonal.

    The diagonal is raised until no eigenvalue can be negative. Where it is zero, so is the line.
    """
    Y = (Y + Y.swapaxes(-1, -2)) / 2
    diagonal = np.diagonal(Y, axis1=-2, axis2=-1)
    live = diagonal > 0
    kept = np.where(live[..., None] & live[..., None, :], Y, 0.0)
    least = least_eigenvalue(Interval(kept), np.sqrt(np.where(live, diagonal, 1)))
    rise = np.maximum(-least.low, 0)[..., None] + 2 * EPS
    raised = kept + np.eye(Y.shape[-1]) * (rise * np.where(live, diagonal, 0))[..., None]
    return raised, np.where((kept == Y).all(axis=(-1, -2)), np.maximum(-least.mid, 0), np.inf)


def inside_dual(cones: ConicSet, y: Array) -> Array:
    """Move each line of ``y`` into the dual cones. One that is well inside stays as it is."""
    y = y.copy()
    for cone in cones.cones:
        y[:, cone.rows] = _inside(cone, y[:, cone.rows])
    return y


def _inside(cone: Cone, y: Array) -> Array:
    if cone.kind == "nonneg":
        return np.maximum(y, 0)
    if cone.kind == "soc":
        y[..., 0] = np.maximum(y[..., 0], norm_interval(Interval(y[..., 1:]), 2).high)
    elif cone.kind == "psd":
        k, lines = cone.order, y.reshape(-1, y.shape[-1])
        matrices, _ = semidefinite((lines @ unpack(k).T).reshape(-1, k, k))
        # Packing rounds the entries, which the diagonal pays for.
        matrices = matrices * (1 + 4 * k * EPS * np.eye(k))
        return (matrices.reshape(len(lines), -1) @ unpack(k)).reshape(y.shape)
    elif cone.kind == "exp":
        # The dual cone is v >= u (1 + log(w / -u)) with u < 0 < w, and the face u = 0, v, w >= 0.
        w = np.maximum(y[..., 2], 0)
        u = np.where(w > 0, np.minimum(y[..., 0], 0), 0)
        logarithm = Interval.rounded(np.log(w / -u), LIBRARY_ERROR, EPS)
        least = np.where(u < 0, ((logarithm + 1) * u).high, 0)
        return np.stack([u, np.maximum(y[..., 1], least), w], axis=-1)
    elif cone.kind == "pow":
        # The dual cone is (u / α)^α (v / (1 - α))^(1 - α) >= |w|.
        y[..., :2] = np.maximum(y[..., :2], 0)
        share = np.array([cone.alpha, 1 - cone.alpha])
        most = Interval.rounded(np.prod((y[..., :2] / share) ** share, axis=-1), 4 * LIBRARY_ERROR)
        y[..., 2] = np.clip(y[..., 2], -most.low, most.low)
    return y
