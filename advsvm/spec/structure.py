"""Recognise simple constraints on ``δ = xbar - x``, however they are spelled.

Faster forms are chosen from what is found here, never from an adversary's class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from advsvm.spec.adversary import Adversary
from advsvm.spec.covariances import ASYMMETRY
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.family import Family
from advsvm.spec.labels import NO_LABELS, Labels
from advsvm.spec.nodes import PRODUCTS, Node, random_arguments
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint, trace
from advsvm.spec.trees import degree, square_root
from advsvm.spec.walks import parents_first

Sum = list[tuple[np.ndarray, Node]]  # coefficients, one for all rows or one for each


@dataclass(frozen=True)
class Term:
    """A constraint whose slack is ``factor * (bound - f(δ))``, with ``f`` inside ``E`` or not.

    ``role`` names ``f``: ``mean`` is ``δ``, ``norm`` is ``‖δ‖_p``, ``square`` is ``‖δ‖₂²`` and
    ``outer`` is ``δδᵀ``. Except for a mean, ``node`` is the function in the user's tree, and its
    argument is ``stretch * δ``. The arrays have a leading axis of length one or ``n``.
    """

    constraint: Constraint
    role: str
    p: float
    factor: np.ndarray
    bound: np.ndarray
    node: Node
    stretch: np.ndarray


def terms(problem: Problem) -> list[Term] | None:
    """Each constraint as a term, or None unless all of them are."""
    return _terms(problem.constraints, problem.on(problem.X[:, None]), problem.d)


def term(c: Constraint, problem: Problem) -> Term | None:
    return _term(c, problem.on(problem.X[:, None]), problem.d)


def rotation_invariant(
    adversary: Adversary, d: int, row_data: Any = None, labels: Labels = NO_LABELS
) -> bool:
    """Whether the adversary sees ``δ`` only through its mean and Euclidean length."""
    at = Evaluator({} if row_data is None else {"row_data": row_data[:, None]})

    def below(node: Node) -> tuple[Node, ...]:
        return node.args if node.uses & {"xbar", "x"} and not _role(node, at, d) else ()

    def radial(end: Node) -> bool:
        if found := _role(end, at, d):
            return found.role != "outer" and found.p == 2
        return not end.uses & {"xbar", "x"}

    return all(
        all(radial(node) for node in parents_first([c.slack], below) if not below(node))
        or getattr(_term(c, at, d), "role", None) == "mean"
        for c in trace(adversary, (d,), row_data, labels)
    )


def isotropic(found: list[Term] | None) -> bool:
    return bool(found) and all(t.role != "outer" and t.p == 2 for t in found or ())


def fixes_mean(found: list[Term] | None) -> bool:
    return any(term.role == "mean" for term in found or ())


def family(found: list[Term] | None) -> Family | None:
    rest = [term for term in found or () if term.role != "mean"]
    if len(rest) != 1 or not rest[0].constraint.moments:
        return None
    term = rest[0]
    sigma = float(term.bound.flat[0]) if len(term.bound) == 1 else term.bound
    if term.constraint.pooled:
        plain = term.role == "norm" and not fixes_mean(found)
        return Family("wasserstein", sigma, term.p) if plain else None
    if not fixes_mean(found):
        return None
    if term.role == "outer":
        return Family("covariance", 1.0, matrix=term.bound[0]) if len(term.bound) == 1 else None
    return Family("norm", sigma, term.p) if term.role == "norm" else Family("square", sigma)


def homogeneous(problem: Problem) -> bool:
    """Whether the mean is ``x`` and every other moment is of degree one in ``δ`` on every row.

    The support may be a cone in ``δ``.
    """
    at, d = Evaluator({}), problem.d

    moves = cache(lambda node: _displacement(node, at) is not None)

    def below(node: Node) -> Sequence[Node]:
        if not node.random or moves(node):
            return ()
        return random_arguments(node) if node.op in PRODUCTS else node.args

    def keeps_degree(node: Node) -> bool:
        if moves(node):
            return True
        if not node.random:
            return node.op == "const" and not node.data.any()
        if node.op in PRODUCTS and node.linear:
            return all(arg.random or arg.op == "const" for arg in node.args)
        return bool(node.args) and (node.linear or degree(node) == 1)

    def scales(root: Node) -> bool:
        return all(map(keeps_degree, parents_first([root], below)))

    found = [_term(c, at, d) for c in problem.constraints]
    others = [
        c for c, term in zip(problem.constraints, found) if not (term and term.role == "mean")
    ]
    return len(others) < len(found) and all(
        not any(node.op in ("x", "row_data") for node in c.slack.walk("E"))
        and all(scales(node) and not node.data for node in c.moments)
        if c.moments
        else scales(c.left) and scales(c.right) or scales(c.slack)
        for c in others
    )


def _terms(constraints: tuple[Constraint, ...], at: Evaluator, d: int) -> list[Term] | None:
    found = [_term(c, at, d) for c in constraints]
    return None if None in found else [term for term in found if term]


def _term(c: Constraint, at: Evaluator, d: int) -> Term | None:
    if c.relation == "==" and c.moments and not (c.pooled or c.bound) and c.slack.size == d:
        factor = _displacement(c.slack, at)
        if factor is not None:
            return Term(c, "mean", 2.0, -factor, np.zeros(1), c.slack, factor)
    parts = summands(c.slack, at)
    random = [(k, node) for k, node in parts if node.random]
    fixed = [(k, node) for k, node in parts if not node.random]
    if len(random) != 1 or len(c.moments) > 1 or not all(at.knows(node) for _, node in fixed):
        return None
    (k, node), inside = random[0], c.moments[0].args[0].walk() if c.moments else None
    if node.op == "sum" and node.args[0].op == "E":  # the same as E of the sum
        node, inside = Node("sum", node.shape, node.args[0].args), None
    found = _role(node, at, d) if inside is None or node in inside else None
    if found is None or c.slack.size != node.size:
        return None
    role, p, scale, function, stretch = found
    factor = -k * scale
    if not (factor > 0).all() and not (c.relation == "==" and factor.all()):
        return None
    if role == "outer" and c.relation == "<=" or not c.moments and c.relation == "==":
        return None
    bound = np.zeros((1, node.size))
    for k, part in fixed:
        bound = bound + k[:, None] * at(part).reshape(-1, part.size)
    bound = bound / factor[:, None]
    if c.pooled and len(bound) > 1:
        return None
    if role == "outer":
        bound = bound.reshape(-1, d, d)
        valid = len(bound) == 1 and np.allclose(bound[0], bound[0].T, rtol=ASYMMETRY, atol=0)
        valid = valid and square_root(bound[0]) is not None
    else:
        bound = bound[:, 0]
        valid = bool((np.isfinite(bound) & (bound >= 0)).all())
    return Term(c, role, p, factor, bound, function, stretch) if valid else None


class _Role(NamedTuple):
    """A node that equals ``scale * f(δ)``. The other fields are those of a `Term`."""

    role: str
    p: float
    scale: np.ndarray
    node: Node
    stretch: np.ndarray


def _role(node: Node, at: Evaluator, d: int) -> _Role | None:
    summed = node.op == "sum" and node.args[0].elementwise
    function = node.args[0] if summed else node
    entrywise = summed or d == 1
    if function.op == "norm":
        role, p = "norm", function.data if d > 1 else 2.0
    elif entrywise and function.op == "abs":
        role, p = "norm", 1.0 if d > 1 else 2.0
    elif function.op == "sum_squares" or (
        entrywise and function.op == "power" and function.data == 2
    ):
        role, p = "square", 2.0
    elif d > 1 and node.op == "matmul" and [arg.shape for arg in node.args] == [(d, 1), (1, d)]:
        role, p = "outer", 2.0
    else:
        return None
    factors = [_displacement(arg, at) if arg.size == d else None for arg in function.args]
    first, last = factors[0], factors[-1]
    if first is None or last is None:
        return None
    return _Role(role, p, np.abs(first) if role == "norm" else first * last, function, first)


def _displacement(node: Node, at: Evaluator) -> np.ndarray | None:
    """The non-zero ``k`` for which a node, in its order of entries, is ``k * (xbar - x)``."""
    if not (node.affine and node.uses >= {"xbar", "x"}):
        return None
    total = {"xbar": np.zeros(1), "x": np.zeros(1)}
    for k, part in summands(node, at):
        if part.op in total and part.size == node.size:
            total[part.op] = total[part.op] + k
        elif part.op != "const" or part.data.any():
            return None
    k = total["xbar"]
    return k if k.all() and np.isfinite(k).all() and (k == -total["x"]).all() else None


def summands(node: Node, at: Evaluator) -> Sum:
    """Write a node as a sum of multiples of other nodes, looking through ``E`` and reshapes."""
    steps: dict[Node, Sum] = {}

    def below(part: Node) -> list[Node]:
        steps[part] = _one_step(part, at)
        return [arg for _, arg in steps[part]]

    factors = {node: np.ones(1)}
    for part in parents_first([node], below):
        if steps[part]:
            factor = factors.pop(part)
            for k, arg in steps[part]:
                factors[arg] = factors[arg] + k * factor if arg in factors else k * factor
    return [(k, part) for part, k in factors.items()]


def _one_step(node: Node, at: Evaluator) -> Sum:
    """A node as a sum of multiples of its arguments, or nothing if it is none."""
    if node.op in ("add", "E", "neg") or node.reshapes:
        return [(np.array([-1.0 if node.op == "neg" else 1.0]), arg) for arg in node.args]
    if node.op in ("multiply", "divide"):
        for body, other in (node.args, node.args[::-1])[: 1 + (node.op == "multiply")]:
            if other.random or not at.knows(other) or not body.uses & {"xbar", "x"}:
                continue
            value = at(other).reshape(-1, other.size)
            if body.size == node.size and value.all() and (value == value[:, :1]).all():
                return [(value[:, 0] if node.op == "multiply" else 1 / value[:, 0], body)]
    return []
