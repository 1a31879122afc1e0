"""Conjugates and perspectives for which CVXPY has no atom, as variables in its cones.

Each function returns a value, and the constraints under which that bounds the quantity.
"""

from dataclasses import replace
from typing import TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.derivation.expression import Value
from advsvm.derivation.programs import auxiliary
from advsvm.spec.epigraphs import conic_epigraph
from advsvm.spec.nodes import Node
from advsvm.spec.trees import curvature

Bounded: TypeAlias = tuple[cp.Expression, list[cp.Constraint]]


def _flat(value: Value) -> cp.Expression:
    return cp.vec(value, order="C")


def power_perspective(q: float, u: Value, t: Value) -> Bounded:
    """``t (u / t)^q`` entry by entry, of ``|u|`` if ``q > 1``."""
    u, t = _flat(u), _flat(t)
    value = auxiliary(u.shape)
    if q == 2:
        return value, [cp.SOC(value + t, cp.vstack([2 * u, value - t]), axis=0)]
    if q > 1:
        return value, [cp.PowCone3D(value, t, u, np.full(u.shape, 1 / q))]
    if q > 0:
        return value, [cp.PowCone3D(u, t, value, np.full(u.shape, q))]
    return value, [cp.PowCone3D(value, u, t, np.full(u.shape, 1 / (1 - q))), t >= 0]


def exp_perspective(u: Value, t: Value) -> Bounded:
    """``t exp(u / t)`` entry by entry."""
    value = auxiliary(_flat(u).shape)
    return value, [cp.ExpCone(_flat(u), _flat(t), value)]


def huber_perspective(u: Value, t: Value, threshold: Value) -> Bounded:
    """Huber's function is the least of ``v² + 2M |u - v|`` over ``v``."""
    inner = auxiliary(_flat(u).shape)
    square, constraints = power_perspective(2, inner, t)
    return square + 2 * threshold * cp.abs(_flat(u) - inner), constraints


def conic_perspective(node: Node, mass: Value, *args: Value) -> Bounded:
    """For any function: its epigraph, with the constant term multiplied by the mass."""
    epigraph, value = conic_epigraph(node).unstacked(), auxiliary((node.size,))
    columns = [value, *map(_flat, args)]
    if hidden := epigraph.G.shape[1] - sum(column.size for column in columns):
        columns.append(auxiliary((hidden,)))
    G = sp.hstack([epigraph.G, sp.csr_array(epigraph.h[:, None])], "csr")
    cone = replace(epigraph, G=G, h=np.zeros_like(epigraph.h))
    return value, cone.constraints(cp.hstack([*columns, _flat(mass)]))


def conic_conjugate(node: Node, scale: Value, *slopes: Value) -> Bounded:
    """For any function, from a dual point of its epigraph, as the checker's `conic_minorant`."""
    epigraph = conic_epigraph(node).unstacked()
    cost = [-curvature(node) * _flat(scale), *map(_flat, slopes)]
    if hidden := epigraph.G.shape[1] - sum(part.size for part in cost):
        cost.append(np.zeros(hidden))
    y, identity = auxiliary(epigraph.h.shape), sp.eye_array(epigraph.h.size, format="csr")
    members = [cone.constrain(identity, y, 0 * epigraph.h, dual=True) for cone in epigraph.cones]
    balance = epigraph.G.T @ y + cp.hstack(cost) == 0
    return epigraph.h @ y, [balance, *(c for c in members if c is not None)]
