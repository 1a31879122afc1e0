"""The functions that are defined by cases, and the conditions under which each case applies.

These are maxima, absolute values, Huber's function and indicators. A dual point names the very
constraints that are made here, so each is made once.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node, constant, difference, selection
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True)
class Cases:
    """In its case ``k``, entry ``e`` of a function equals entry ``(e, k)`` of the ``table``.

    That entry has line ``e`` of the ``conditions``. At every point there is a case that meets all
    the conditions which it ``needs`` ``(k, ·)``, and those that are ``strict`` with room to spare.
    """

    table: Node
    conditions: Constraint
    needs: Array
    strict: Array


@dataclass(frozen=True)
class Event:
    """An indicator's inequalities, and the reverse of each.

    Its cases are its alternatives, and last that none of them holds. The ``table`` has its values.
    """

    table: Node
    inside: tuple[Constraint, ...]
    outside: tuple[Constraint, ...]


_CASES: WeakKeyDictionary[Node, Cases] = WeakKeyDictionary()
_EVENTS: WeakKeyDictionary[Node, Event] = WeakKeyDictionary()


def has_kinks(node: Node) -> bool:
    return node.random and (node.op == "huber" or node.branches is not None)


def table_of(node: Node) -> Node:
    """The values ``(size, k)`` of a function with kinks, or of an indicator, in each case."""
    if node.op == "indicator":
        return event_of(node).table
    return node.branches or cases_of(node).table


def cases_of(node: Node) -> Cases:
    if node not in _CASES:
        _CASES[node] = _of_maximum(node.branches) if node.branches else _of_huber(node)
    return _CASES[node]


def event_of(node: Node) -> Event:
    if node not in _EVENTS:
        sides = [(margin.args[1].args[0], margin.args[0]) for margin in node.args]
        _EVENTS[node] = Event(
            constant(np.append(np.ones(len(node.data)), 0)[None]),
            tuple(_inequality(lesser, greater) for lesser, greater in sides),
            tuple(_inequality(greater, lesser) for lesser, greater in sides),
        )
    return _EVENTS[node]


def _inequality(lesser: Node, greater: Node) -> Constraint:
    """It is written out so that an error can quote it."""
    quotable = lesser.source is not None and greater.source is not None
    return Constraint("<=", lesser, greater, lesser.source <= greater.source if quotable else None)


def _of_maximum(table: Node) -> Cases:
    """Each branch is at least each of its rivals. A tie goes to the first."""
    size, k = table.shape
    branch, rival = np.nonzero(~np.eye(k, dtype=bool))
    identity = sp.eye_array(k, format="csr")
    differences = sp.kron(sp.eye_array(size), identity[branch] - identity[rival], "csr")
    leads = Node("linear", (size, len(branch)), table.args, sp.csr_array(differences @ table.data))
    needs = np.arange(k)[:, None] == branch
    return Cases(table, Constraint("<=", constant(0.0), leads), needs, rival < branch)


def _of_huber(node: Node) -> Cases:
    """``-2Mu - M²`` up to ``u = -M``, then ``u²``, and ``2Mu - M²`` from ``u = M``."""
    u, M, shape = node.args[0], constant(node.data), node.shape
    slope, offset = (
        Node("multiply", shape, (constant(2 * node.data), u)),
        Node("multiply", (), (M, M)),
    )
    left, right = difference(Node("neg", shape, (slope,)), offset), difference(slope, offset)
    entries = np.arange(node.size)[:, None]
    values = (left, Node("power", shape, (u,), 2.0), right)
    table = selection(values, entries + node.size * np.arange(3), "table")

    edges = (Node("add", shape, (u, M)), difference(u, M))
    signs = np.tile([-1.0, 1.0, -1.0, 1.0], node.size)
    margins = selection(edges, entries + node.size * np.array([0, 0, 1, 1]), signs=signs)
    needs = np.array([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]], bool)
    return Cases(table, Constraint("<=", constant(0.0), margins), needs, needs[1])
