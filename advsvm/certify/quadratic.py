"""Bound the quadratic part of a Lagrangian, by adding squares that cancel it."""

import numpy as np

from advsvm.certify.budget import cancels
from advsvm.certify.candidate import known
from advsvm.certify.dual_cones import EIGENVALUE_ERROR
from advsvm.certify.lagrangian import Polynomial, total
from advsvm.certify.room import Room
from advsvm.spec.evaluation import norm, norm_interval
from advsvm.spec.interval import EPS, Array, Interval, where


def vertex(polynomial: Polynomial) -> Interval | None:
    """How far ``r·δ - c ‖δ‖²`` rises above its constant: ``‖r‖² / 4c``, for ``c > 0``.

    None if the polynomial is of another kind.
    """
    if polynomial.matrices or not polynomial.curvatures:
        return None
    curvature = -total(polynomial.curvatures)
    if not (curvature.low > 0).all():
        return None
    # The slope of each cell of each row is a large array, so its parts' errors are kept apart.
    zero = [Interval(np.zeros((1, 1, polynomial.slopes[0].shape[-1])))]
    shared = total([term for term in polynomial.slopes if term.shape[1] == 1] or zero)
    own = total([term for term in polynomial.slopes if term.shape[1] > 1] or zero)
    length = norm_interval(Interval(shared.mid + own.mid), 2)
    length = length + (EPS * length.mid + norm(shared.radii, 2) + norm(own.radii, 2))
    return length * length / (4 * curvature)


def as_matrices(curvatures: list[Interval], d: int) -> list[Interval]:
    """``c ‖δ‖²`` is ``δᵀ (c I) δ``."""
    return [where(np.eye(d, dtype=bool), c[..., None, None], 0.0) for c in curvatures]


def secants(prices: Array, room: Room) -> Polynomial:
    """``Σ price (δ - low) (high - δ)``, which is not negative on each cell's box."""
    bounded = np.isfinite(room.low) & np.isfinite(room.high)
    price = Interval(np.where(bounded, np.maximum(known(prices), 0), 0))
    low, high = (Interval(np.where(bounded, edge, 0)) for edge in (room.low, room.high))
    diagonal = Interval(-price.mid[..., None] * np.eye(bounded.shape[-1]))
    return Polynomial([-price.dot(low * high)], [price * (low + high)], [diagonal])


def complete_squares(polynomial: Polynomial, added: Array | None, room: Room) -> Polynomial:
    """``‖Fδ + g‖²``, with ``F`` and ``g`` chosen to cancel the concave part of the polynomial.

    A square is not negative, so the choice needs no proof. What it fails to cancel stays in the
    sum of the two polynomials. A coordinate that cannot move needs no cancelling.
    """
    Q, r = total(polynomial.matrices).mid, total(polynomial.slopes).mid
    d = Q.shape[-1]
    P = -(Q + Q.swapaxes(-1, -2)) / 2
    if added is not None:
        P = P + known(added)[..., None] * np.eye(d)
    if not (moves := room.square[:, None] > 0).all():
        P = P * _pairs(moves)
    P = np.where(np.isfinite(P), P, 0)
    unit = np.sqrt(np.maximum(np.diagonal(P, axis1=-2, axis2=-1), 0))
    inverse = np.where(unit > 0, 1 / unit, 0)
    values, vectors = np.linalg.eigh(P * inverse[..., None] * inverse[..., None, :])
    concave = values > EIGENVALUE_ERROR * d * EPS * values[..., -1:]
    first = d - max(concave.sum(axis=-1).max(), 1)
    roots = np.sqrt(np.where(concave, values, 0))[..., first:]
    vectors = vectors[..., first:].swapaxes(-1, -2)
    F = roots[..., None] * vectors * unit[..., None, :]
    g = np.vecdot(vectors, (r * inverse)[..., None, :]) * np.where(roots > 0, -0.5 / roots, 0)
    transposed = Interval(F.swapaxes(-1, -2))
    return Polynomial([Interval(g).dot(g)], [transposed.dot(2 * g[..., None, :])], [transposed @ F])


def diagonal_bound(matrices: list[Interval], room: Room) -> Array:
    """Numbers ``e`` ``(n, cells, d)`` with ``δᵀQδ <= Σ e_j δ_j²``, for the sum ``Q`` of the terms.

    It uses ``2 |δ_j δ_k| <= δ_j² u_k / u_j + δ_k² u_j / u_k``, which holds for any units ``u``.
    The last term must be the completed squares, by which rounding is judged.
    """
    Q = total(matrices)
    Q = (Q + Q.map(lambda M: M.swapaxes(-1, -2))) * 0.5
    square = room.square[:, None]
    limited, moves = square < np.inf, square > 0
    entries = np.where(np.eye(Q.shape[-1], dtype=bool), Q.high, Q.magnitude)
    if not limited.all():
        sizes = np.sqrt(np.abs(np.diagonal(matrices[-1].mid, axis1=-2, axis2=-1)))
        terms = Q.shape[-1] * sizes[..., None] * sizes[..., None, :]
        negligible = cancels(Interval(Q.magnitude), terms)
        entries = np.where(negligible & ~_pairs(limited), 0, entries)
    unit = np.where(limited & moves, np.sqrt(square), 1)
    return (Interval(np.where(_pairs(moves), entries, 0)).dot(unit[..., None, :]) / unit).high


def _pairs(marked: Array) -> Array:
    return marked[..., None] & marked[..., None, :]
