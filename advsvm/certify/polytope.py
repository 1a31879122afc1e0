"""Proved limits on each coordinate, from constraints that mix the coordinates."""

import numpy as np

from advsvm.certify.linear import jacobian
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import Array, Interval, concatenate
from advsvm.spec.problem import Problem

NEWTON_STEPS = 30
"""For the weights of a polytope's faces. They need about ten, and are checked afterwards."""


def inverted(M: Interval, sizes: Array, leak: Array | None = None) -> Array:
    """Bounds on ``|v|``, given ``|M v| <= sizes + leak |v|``.

    For any matrix ``N``, ``|v| <= |N| sizes + (|I - N M| + |N| leak) |v|``. If ``N`` is nearly a
    left inverse, the last term is a contraction, here in the maximum norm on ``v / unit``.
    """
    unit = 1 / np.linalg.norm(M.mid, axis=0)
    unlimited = np.full((1, 1, len(unit)), np.inf)
    if not np.isfinite(unit).all():
        return unlimited
    N = unit[:, None] * np.linalg.pinv(M.mid * unit)
    error = Interval((np.eye(len(N)) - Interval(N) @ M).magnitude)
    if leak is not None:
        error = error + Interval(np.abs(N)) @ leak
    contraction = (error.dot(unit) / unit).high.max()
    if not contraction <= 1 / 2:
        return unlimited
    first = Interval(sizes) @ np.abs(N.T)
    largest = (first / unit).high.max(axis=-1, keepdims=True)
    return (first + Interval(2 * contraction * unit) * largest).high


def polytope_reach(
    problem: Problem, at_centre: IntervalEvaluator, low: Array, high: Array
) -> Array:
    """Bounds ``(n, 1, d)`` on ``|δ|``, from the support's flat faces and a box ``(n, 1, d)``.

    The slacks are ``s = s₀ + J δ >= 0``. The faces enclose a polytope if ``yᵀJ = 0`` for some
    ``y > 0``. Then ``y·s`` is the constant ``y·s₀``, so that every slack is limited from above too.
    """
    reach = np.full(low.shape, np.inf)
    faces = _oblique_faces(problem, at_centre)
    if not faces:
        return reach
    mixed = np.flatnonzero(np.vstack([J.magnitude for J, _ in faces]).any(axis=0))
    for sign, edge in ((-1, high), (1, low)):
        boxed = mixed[np.isfinite(edge[:, 0, mixed]).all(axis=0)]
        faces.append((Interval(sign * np.eye(problem.d)[boxed]), np.abs(edge[..., boxed])))
    J = concatenate([J[:, mixed] for J, _ in faces], 0)
    at_zero = Interval(np.concatenate([size for _, size in faces], axis=-1))

    y = _balancing_weights(J.mid)
    sizes = at_zero + at_zero.dot(y)[..., None] / y
    imbalance = (Interval(y[None]) @ J).magnitude
    leak = Interval.rounded(imbalance / y[:, None]).high
    reach[..., mixed] = inverted(J, sizes.high, leak)
    return np.where(np.isnan(reach), np.inf, reach)


def _oblique_faces(problem: Problem, at_centre: IntervalEvaluator) -> list[tuple[Interval, Array]]:
    """``J`` and a bound on ``|s₀|``, for the faces whose direction is the same on all rows."""
    faces = []
    for c in problem.support:
        if c.semidefinite or not (c.slack.affine and c.slack.random):
            continue
        J = jacobian(c.slack, at_centre)
        size = np.broadcast_to(at_centre.flat(c.slack).magnitude, (problem.n, 1, c.slack.size))
        oblique = ((J[0].magnitude > 0).sum(axis=1) > 1) & np.isfinite(size).all(axis=(0, 1))
        if J.shape[0] == 1 and oblique.any():
            faces.append((J[0, oblique], size[..., oblique]))
            if c.relation == "==":
                faces.append((-J[0, oblique], size[..., oblique]))
    return faces


def _balancing_weights(J: Array) -> Array:
    """Positive ``y`` with ``yᵀJ = 0`` if there is one: the terms of the least ``Σ exp(J v)``."""
    J = J / np.linalg.norm(J, axis=0)
    lengths = np.linalg.norm(J, axis=1)
    normals, exponents = J / lengths[:, None], np.zeros(len(J))
    for _ in range(NEWTON_STEPS):
        root = np.exp(exponents / 2)
        step = normals @ np.linalg.lstsq(normals * root[:, None], -root)[0]
        exponents += step / max(np.abs(step).max(), 1)
    return np.exp(exponents) / lengths
