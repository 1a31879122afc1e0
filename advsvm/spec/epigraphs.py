"""CVXPY's own conic form of the epigraph of one function."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.conic import ConicSet, conic_form
from advsvm.spec.nodes import Node
from advsvm.spec.trees import curvature, degree, quote, rebuild

_MOST_CACHED = 1000

# Compiling takes milliseconds. The functions that we know are described in full by a key, and the
# others are remembered for as long as their node lives.
_BY_KEY: dict[tuple, ConicSet] = {}
_BY_NODE: WeakKeyDictionary[Node, ConicSet] = WeakKeyDictionary()


def conic_arguments(node: Node) -> list[Node]:
    """The arguments that have columns. CVXPY may accept the others only as numbers."""
    literal = node.op == "atom" and degree(node) is None
    return [arg for arg in node.args if not (literal and arg.op == "const")]


def conic_epigraph(node: Node) -> ConicSet:
    """The epigraph of a convex function, or the hypograph of a concave one.

    Its columns are the value, the `conic_arguments` and CVXPY's auxiliaries, in that order. Each
    argument of an elementwise function has as many entries as its value.
    """
    shapes = tuple((node.size,) if node.elementwise else arg.shape for arg in node.args)
    key = (node.op, node.data, shapes)
    if (known := _BY_KEY.get(key) or _BY_NODE.get(node)) is not None:
        return known
    free = conic_arguments(node)
    args = [cp.Variable(s) if arg in free else arg.source for arg, s in zip(node.args, shapes)]
    try:
        function = rebuild(node, args)
    except ValueError as error:
        raise SpecError(
            f"CVXPY accepts only numbers for some argument of {quote(node.source)} ({error}). "
            "Pass the same numbers for all rows, and not x or row_data."
        ) from None
    value = cp.Variable(function.shape)
    variables = [value, *(arg for arg in args if isinstance(arg, cp.Variable))]
    cones = conic_form([function <= value if curvature(node) > 0 else function >= value], variables)
    cones = _without_copies(cones, value.size, sum(v.size for v in variables))
    if node.op not in ("atom", "elementwise") and len(_BY_KEY) < _MOST_CACHED:
        _BY_KEY[key] = cones
    else:
        _BY_NODE[node] = cones
    return cones


def _without_copies(cones: ConicSet, size: int, named: int) -> ConicSet:
    """CVXPY bounds our value by a value of its own. Where it does, use ours in its place."""
    G = cones.G
    rows = np.flatnonzero(np.diff(G[:, :size].indptr))
    link = G[rows]
    link.sort_indices()
    if len(rows) != size or link.nnz != 2 * size or link.sum(axis=1).any() or cones.h[rows].any():
        return cones
    ours, theirs = link.indices.reshape(-1, 2).T
    if theirs.min() < named or len(set(theirs)) < size:
        return cones
    stay = np.setdiff1d(np.arange(G.shape[1]), theirs)
    target = np.zeros(G.shape[1], int)
    target[stay], target[theirs] = np.arange(len(stay)), ours
    merged = sp.csr_array((np.ones(len(target)), (np.arange(len(target)), target)))
    keep = ~np.isin(np.arange(G.shape[0]), rows)
    number = np.cumsum(keep) - 1
    kept = [replace(c, rows=number[c.rows[keep[c.rows[:, 0]]]]) for c in cones.cones]
    return ConicSet(G[keep] @ merged, cones.h[keep], tuple(kept))
