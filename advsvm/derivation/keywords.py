"""Which of the numbers in a spec come from which of its keywords.

A spec is ordinary Python, and its keywords reach CVXPY as bare numbers. So it is run again with
each keyword changed a little, and the numbers that change with it are that keyword's.
"""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.interval import Array
from advsvm.spec.nodes import BY_MATRIX, UNKNOWN, Node
from advsvm.spec.problem import Problem, checked_constraints
from advsvm.spec.tracing import Constraint, at_values, trace_with_parameters
from advsvm.spec.trees import function_name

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


def with_zero_keywords(adversary: Adversary, problem: Problem) -> tuple[Adversary, Problem]:
    """The same problem, with the terms put back that CVXPY drops because a keyword is zero.

    Each such keyword becomes a parameter, which CVXPY keeps. A spec may branch on its keyword, so
    the new constraints are taken only if they differ by terms of zero alone.
    """
    adversary = with_current_values(adversary)
    for key, given in adversary.get_params().items():
        value = _numbers(given)
        if value is None or value.any() or not value.size:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                zero = cp.Parameter(value.shape, value=value)
                changed = copy.copy(adversary).set_params(**{key: zero})
                constraints = _traced(changed, problem)
                longer = checked_constraints(replace(problem, constraints=constraints))
        except SpecError:  # the spec needs a plain number
            continue
        if len(_nodes(constraints)) > len(_nodes(problem.constraints)) and _alike(longer, problem):
            adversary, problem = changed, longer
    return adversary, problem


def _traced(adversary: Adversary, problem: Problem) -> tuple[Constraint, ...]:
    """Parameters get their values only after the spec has run, so that none is dropped."""
    constraints = trace_with_parameters(adversary, problem.shape, problem.row_data, problem.labels)
    return tuple(at_values(c) if "given" in c.slack.uses else c for c in constraints)


def _alike(one: Problem, other: Problem) -> bool:
    if [c.relation for c in one.constraints] != [c.relation for c in other.constraints]:
        return False
    pairs = zip(one.constraints, other.constraints)
    return all(_same(a.left, b.left) and _same(a.right, b.right) for a, b in pairs)


def _same(node: Node, other: Node) -> bool:
    """Whether two trees are spelled alike, but for terms of zero."""
    node, other = _without_zeros(node), _without_zeros(other)
    if (node.op, node.shape, len(node.args)) != (other.op, other.shape, len(other.args)):
        return False
    if node.op in BY_MATRIX:
        equal = node.data.shape == other.data.shape and not _differs(node, other)
    else:
        equal = np.array_equal(node.data, other.data)
    if node.op in UNKNOWN:
        equal = equal and function_name(node) == function_name(other)
    return equal and all(map(_same, node.args, other.args))


def _without_zeros(node: Node) -> Node:
    if node.op != "add":
        return node
    terms = tuple(arg for arg in node.args if arg.op != "const" or arg.data.any())
    return terms[0] if len(terms) == 1 else replace(node, args=terms)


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
        # From zero, a round step would let its square pass for a round multiple of it.
        nudged = value * (1 + step) if value.any() else value + step / np.e
        try:
            with warnings.catch_warnings(action="ignore"):
                changed = copy.copy(adversary).set_params(**{key: _like(given, nudged)})
                constraints = _traced(changed, problem)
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
