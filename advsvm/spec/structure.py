"""The constraints that bound one plain function of ``δ = xbar - x``: its mean, norm or square.

They are the simplest of the slacks that ``slacks.py`` reads. Faster forms are chosen from what is
found here, never from an adversary's class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from advsvm.spec.adversary import Adversary
from advsvm.spec.covariances import ASYMMETRY
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.family import Family
from advsvm.spec.interval import Array
from advsvm.spec.labels import NO_LABELS, Labels
from advsvm.spec.linear_maps import Unreadable
from advsvm.spec.nodes import PRODUCTS, Node, random_arguments
from advsvm.spec.problem import Problem
from advsvm.spec.slacks import Affine, Charge, Slack, read_slack, read_tree
from advsvm.spec.tracing import Constraint, trace
from advsvm.spec.trees import degree, square_root
from advsvm.spec.walks import parents_first

Role = Literal["mean", "norm", "square", "outer"]


@dataclass(frozen=True)
class Term:
    """A constraint whose slack is ``factor * (bound - f(δ))``, with ``f`` inside ``E`` or not.

    ``role`` names ``f``: ``mean`` is ``δ``, ``norm`` is ``‖δ‖_p``, ``square`` is ``‖δ‖₂²`` and
    ``outer`` is ``δδᵀ``. Except for a mean, ``node`` is the function in the user's tree, and its
    argument is ``stretch * δ``. The arrays have a leading axis of length one or ``n``.
    """

    constraint: Constraint
    role: Role
    p: float
    factor: np.ndarray
    bound: np.ndarray
    node: Node
    stretch: np.ndarray


def terms(problem: Problem) -> list[Term] | None:
    """Each constraint as a term, or None unless all of them are."""
    at, found = problem.on(problem.X[:, None]), []
    for c in problem.constraints:
        if (one := _term(c, at, problem.d)) is None:
            return None
        found.append(one)
    return found


def term(c: Constraint, problem: Problem) -> Term | None:
    return _term(c, problem.on(problem.X[:, None]), problem.d)


def rotation_invariant(
    adversary: Adversary, d: int, row_data: Array | None = None, labels: Labels = NO_LABELS
) -> bool:
    """Whether the adversary sees ``δ`` only through its mean and Euclidean length."""
    at = Evaluator({} if row_data is None else {"row_data": row_data[:, None]})

    radial = cache(lambda node: not node.uses & {"xbar", "x"} or _is_euclidean(node, at, d))

    def below(node: Node) -> tuple[Node, ...]:
        return () if radial(node) else node.args

    def invariant(c: Constraint) -> bool:
        if (found := _term(c, at, d)) and found.role == "mean":
            return True
        return all(radial(node) for node in parents_first([c.slack], below) if not below(node))

    return all(map(invariant, trace(adversary, (d,), row_data, labels)))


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

    moves = cache(lambda node: _is_move(node, at, d))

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


def _term(c: Constraint, at: Evaluator, d: int) -> Term | None:
    if "x" not in c.slack.uses:
        return None
    try:
        slack = read_slack(c, at, d)
    except Unreadable:
        return None
    return _bound_term(slack, d) if slack.charges else _mean_term(slack, d)


def _mean_term(slack: Slack, d: int) -> Term | None:
    c, stretch = slack.constraint, slack.affine.stretch(d)
    if stretch is None or c.relation != "==" or not c.moments or c.pooled or c.bound:
        return None
    return Term(c, "mean", 2.0, -stretch, np.zeros(1), c.slack, stretch)


def _bound_term(slack: Slack, d: int) -> Term | None:
    c, found = slack.constraint, _plain_function(slack.affine, slack.charges, d)
    if found is None or len(c.moments) > 1:
        return None
    role, p, factor, node, stretch = found
    if not (factor > 0).all() and not (c.relation == "==" and factor.all()):
        return None
    if role == "outer" and c.relation == "<=" or not c.moments and c.relation == "==":
        return None
    bound = slack.affine.offset / factor[:, None]
    if c.pooled and len(bound) > 1:
        return None
    if role == "outer":
        bound = bound.reshape(-1, d, d)
        valid = len(bound) == 1 and np.allclose(bound[0], bound[0].T, rtol=ASYMMETRY, atol=0)
        valid = valid and square_root(bound[0]) is not None
    else:
        bound = bound[:, 0]
        valid = bool((np.isfinite(bound) & (bound >= 0)).all())
    return Term(c, role, p, factor, bound, node, stretch) if valid else None


class _Plain(NamedTuple):
    """A charge that equals ``factor * f(δ)``. The fields are those of a `Term`."""

    role: Role
    p: float
    factor: Array
    node: Node
    stretch: Array


def _plain_function(affine: Affine, charges: tuple[Charge, ...], d: int) -> _Plain | None:
    """The only part of ``affine - Σ charges`` that depends on δ, if it treats all entries alike."""
    if len(charges) != 1 or not affine.slope.empty:
        return None
    charge = charges[0]
    node, weight, stretch = charge.node, charge.weight, charge.argument.stretch(d)
    if stretch is None or charge.function == "huber":
        return None
    if charge.function == "outer":
        k = weight.multiple_of_identity() if weight.size == node.size else None
        return None if k is None else _Plain("outer", 2.0, k * stretch**2, node, stretch)
    if node.op == "matmul":  # a 1 by 1 outer product, which has no slopes for a rule to price
        return None

    k, entries = weight.common_value(), 1 if charge.function == "norm" else d
    if k is None or weight.size > 1 or len(weight.inputs) != entries:
        return None
    if charge.function == "square":
        return _Plain("square", 2.0, k * stretch**2, node, stretch)
    p = charge.parameter if charge.function == "norm" else 1.0
    p = p if d > 1 else 2.0  # on a line all norms agree
    return _Plain("norm", p, k * np.abs(stretch), node, stretch)


def _is_move(node: Node, at: Evaluator, d: int) -> bool:
    """Whether a tree is a multiple of δ."""
    if not (node.affine and node.size == d and node.uses >= {"xbar", "x"}):
        return False
    try:
        affine, _ = read_tree(node, at, d)
    except Unreadable:
        return False
    return affine.stretch(d) is not None


def _is_euclidean(node: Node, at: Evaluator, d: int) -> bool:
    """Whether a tree is a multiple of ``‖δ‖₂`` or of its square, as one function or its sum."""
    if node.size > 1 or (node.linear and node.op != "sum"):
        return False
    try:
        found = _plain_function(*read_tree(node, at, d), d)
    except Unreadable:
        return False
    return found is not None and found.p == 2
