"""Which of the numbers in a spec come from which of its keywords.

A spec is ordinary Python, and its keywords reach CVXPY as bare numbers. So it is run again with
each keyword changed a little, and the numbers that change with it are that keyword's.
"""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_MATRIX, Node
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint, trace

_NUDGE = 2.0**-7
"""Far above rounding, and too small to carry a bound past another."""


@dataclass(frozen=True, eq=False)
class Keyword:
    word: str
    value: Array
    nudged: Array


@dataclass(frozen=True)
class Influence:
    """What a node's numbers become when the keyword is nudged."""

    keyword: Keyword
    numbers: Array


def influences(adversary: Adversary, problem: Problem) -> dict[Node, list[Influence]]:
    """The keywords that each node's own numbers depend on."""
    found: dict[Node, list[Influence]] = {}
    nodes = _nodes(problem.constraints)
    for key, given in adversary.get_params().items():
        for keyword, others in _variants(adversary, problem, key, given):
            if [(n.shape, len(n.args)) for n in nodes] != [(n.shape, len(n.args)) for n in others]:
                continue  # the keyword chooses the form of the spec, as a norm's exponent may
            for node, other in zip(nodes, others):
                if node.op == other.op and _differs(node, other):
                    found.setdefault(node, []).append(Influence(keyword, other.data))
            break
    return found


def _nodes(constraints: Sequence[Constraint]) -> list[Node]:
    written = [c.as_read or c for c in constraints]
    return [node for c in written for side in (c.left, c.right) for node in side.walk()]


def _differs(node: Node, other: Node) -> bool:
    if node.op in BY_MATRIX:
        return bool((node.data != other.data).nnz)
    return node.op in ("const", "huber") and not np.array_equal(node.data, other.data)


def _variants(
    adversary: Adversary, problem: Problem, key: str, given: object
) -> Iterator[tuple[Keyword, list[Node]]]:
    """The spec with the keyword nudged up, and then down, as far as it accepts that."""
    value = _numbers(given)
    if value is None:
        return
    for step in (_NUDGE, -_NUDGE):
        nudged = value * (1 + step) if value.any() else value + step
        try:
            with warnings.catch_warnings(action="ignore"):
                changed = copy.copy(adversary).set_params(**{key: _like(given, nudged)})
                constraints = trace(changed, problem.shape, problem.row_data)
        except SpecError:  # the keyword is a count or a position
            continue
        word = re.sub("^((left|right)__)+", "", key)  # the parts of `left & right`
        yield Keyword(word, value, nudged), _nodes(constraints)


def _numbers(given: object) -> Array | None:
    if isinstance(given, cp.Expression):
        given = given.value
    if sp.issparse(given):
        given = sp.csr_array(given).toarray()
    if isinstance(given, bool | str | Adversary):
        return None
    if not (isinstance(given, Real | list | tuple) or hasattr(given, "__array__")):
        return None
    try:
        return np.array(given, float)
    except (TypeError, ValueError):
        return None


def _like(given: object, nudged: Array) -> object:
    if isinstance(given, tuple):
        return tuple(nudged.tolist())
    return nudged if nudged.ndim else float(nudged)
