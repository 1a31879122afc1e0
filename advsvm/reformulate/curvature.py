"""Find the functions that bend the wrong way for Jensen's inequality.

The adversary gains from a large slack and a large loss. A convex function that lowers them, or a
concave one that raises them, can be taken at a cell's mean. Any other must be cut or lifted.
"""

from typing import NamedTuple, TypeAlias

from advsvm.spec.cases import event_of
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node, argument_matrices
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature, monotonicity
from advsvm.spec.walks import parents_first

BOTH = frozenset({1, -1})

Signed: TypeAlias = tuple[Node, frozenset[int]]


class Use(NamedTuple):
    """A function that is not linear, and the ``signs`` of the adversary's gain from its growth.

    It is a ``moment`` if only linear operations stand between it and an ``E``.
    """

    node: Node
    signs: frozenset[int]
    moment: bool

    @property
    def wrong_way(self) -> bool:
        return not (curvature(self.node) and self.signs <= {-curvature(self.node)})


def uses_in_moment(c: Constraint, at: Evaluator, relax: bool = False) -> list[Use]:
    """Those inside ``E``. With ``relax``, an equation counts as the inequality that is convex."""
    outermost = []
    for moment, signs in _reached(c.slack, _slack_signs(c), at, "E"):
        for node, own in _reached(moment.args[0], signs, at):
            if relax and c.relation == "==" and curvature(node):
                own = frozenset({-curvature(node)})
            outermost.append(Use(node, own, moment=True))
    return _uses(outermost, at)


def uses_in_condition(c: Constraint, at: Evaluator) -> list[Use]:
    """The outside and the edge of a ball count as constraints on its squared length."""
    return _uses([_whole_slack(c)], at)


def uses_in_loss(problem: Problem, at: Evaluator) -> list[Use]:
    loss, outermost, first = problem.loss, [], 0
    for feature in loss.features.args if loss.features else ():
        C, first = loss.C.mid[..., first : first + feature.size], first + feature.size
        signs = BOTH if loss.symbolic else frozenset(s for s in BOTH if (s * C > 0).any())
        outermost.append(Use(feature, signs, moment=False))
    return _uses(outermost, at)


def bounds_a_ball(c: Constraint) -> bool:
    return c.relation != "==" and c.left.random


def _slack_signs(c: Constraint) -> frozenset[int]:
    return BOTH if c.relation == "==" else frozenset({1})


def _whole_slack(c: Constraint) -> Use:
    c = c.squared if c.squared and not bounds_a_ball(c) else c
    return Use(c.slack, _slack_signs(c), moment=False)


def _uses(outermost: list[Use], at: Evaluator) -> list[Use]:
    """The functions among these nodes and within them, once for each way that they are used."""

    def below(use: Use) -> list[Use]:
        node = use.node
        if node.affine:
            return []
        if node.op == "indicator":
            event = event_of(node)
            return list(map(_whole_slack, event.inside + event.outside * (-1 in use.signs)))
        if not node.linear and use.wrong_way:
            return [Use(arg, BOTH, moment=False) for arg in node.args]
        return [Use(arg, signs, moment=False) for arg, signs in _passed_on(node, use.signs, at)]

    found = parents_first(outermost, below)
    return [use for use in found if not (use.node.affine or use.node.linear)]


def _reached(
    root: Node, signs: frozenset[int], at: Evaluator, op: str | None = None
) -> list[Signed]:
    """The first nodes on the way down that are of some ``op``, or else that are not linear."""

    def is_end(node: Node) -> bool:
        return node.op == op if op else not node.linear

    found = parents_first(
        [(root, signs)], lambda pair: () if is_end(pair[0]) else _passed_on(*pair, at)
    )
    return [(node, own) for node, own in found if is_end(node) and not node.affine]


def _passed_on(node: Node, signs: frozenset[int], at: Evaluator) -> list[Signed]:
    """The signs of the adversary's gain from each argument that is not affine."""
    curved = [(k, arg) for k, arg in enumerate(node.args) if not arg.affine]
    return [(arg, _times(signs, _signs(node, k, at))) for k, arg in curved]


def _times(first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
    return frozenset(a * b for a in first for b in second)


def _signs(node: Node, k: int, at: Evaluator) -> frozenset[int]:
    """The signs that a node's slope in its argument ``k`` may have."""
    if not node.linear:
        direction = monotonicity(node, k)
        return frozenset({direction}) if direction else BOTH
    if node.op in BY_MATRIX or node.op in PRODUCTS:
        factors = argument_matrices(node)[k].data if node.op in BY_MATRIX else at(node.args[1 - k])
        return frozenset(sign for sign in BOTH if (sign * factors > 0).any())
    return frozenset({-1 if node.op == "neg" else 1})
