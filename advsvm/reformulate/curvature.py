"""Find the functions that bend the wrong way for Jensen's inequality.

The adversary gains from a large slack and a large loss. A convex function that lowers them, or a
concave one that raises them, can be taken at a cell's mean. Any other must be cut or lifted.
"""

from collections.abc import Iterator
from typing import NamedTuple

from advsvm.spec.cases import event_of
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.nodes import BY_MATRIX, PRODUCTS, Node, argument_matrices
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import curvature, monotonicity

BOTH = frozenset({1, -1})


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
    found: list[Use] = []
    for moment, signs in _reached(c.slack, _slack_signs(c), at, "E"):
        for node, own in _reached(moment.args[0], signs, at):
            if relax and c.relation == "==" and curvature(node):
                own = frozenset({-curvature(node)})
            found += _uses(node, own, at, moment=True)
    return found


def uses_in_condition(c: Constraint, at: Evaluator) -> list[Use]:
    """The outside and the edge of a ball count as constraints on its squared length."""
    c = c.squared if c.squared and not bounds_a_ball(c) else c
    return [use for pair in _reached(c.slack, _slack_signs(c), at) for use in _uses(*pair, at)]


def uses_in_loss(problem: Problem, at: Evaluator) -> list[Use]:
    loss, found, first = problem.loss, [], 0
    for feature in loss.features.args if loss.features else ():
        C, first = loss.C.mid[..., first : first + feature.size], first + feature.size
        signs = BOTH if loss.symbolic else frozenset(s for s in BOTH if (s * C > 0).any())
        found += [use for pair in _reached(feature, signs, at) for use in _uses(*pair, at)]
    return found


def bounds_a_ball(c: Constraint) -> bool:
    return c.relation != "==" and c.left.random


def _slack_signs(c: Constraint) -> frozenset[int]:
    return BOTH if c.relation == "==" else frozenset({1})


def _uses(node: Node, signs: frozenset[int], at: Evaluator, moment: bool = False) -> list[Use]:
    """A function, and all those within it."""
    use = Use(node, signs, moment)
    if node.op == "indicator":
        event = event_of(node)
        conditions = event.inside + event.outside * (-1 in signs)
        return [use] + [inner for c in conditions for inner in uses_in_condition(c, at)]
    found = [use]
    for k, arg in enumerate(node.args):
        if not arg.affine:
            own = BOTH if use.wrong_way else _times(signs, _signs(node, k, at))
            found += [inner for pair in _reached(arg, own, at) for inner in _uses(*pair, at)]
    return found


def _reached(
    node: Node, signs: frozenset[int], at: Evaluator, op: str | None = None
) -> Iterator[tuple[Node, frozenset[int]]]:
    """The first nodes on the way down that are of some ``op``, or else that are not linear."""
    if node.affine:
        return
    if node.op == op or not (op or node.linear):
        yield node, signs
        return
    for k, arg in enumerate(node.args):
        if not arg.affine:
            yield from _reached(arg, _times(signs, _signs(node, k, at)), at, op)


def _times(first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
    return frozenset(a * b for a in first for b in second)


def _signs(node: Node, k: int, at: Evaluator) -> frozenset[int]:
    """The signs that a node's slope in its argument ``k`` may have."""
    if not node.linear:
        direction = monotonicity(node, k) if curvature(node) else 0
        return frozenset({direction}) if direction else BOTH
    if node.op in BY_MATRIX or node.op in PRODUCTS:
        factors = argument_matrices(node)[k].data if node.op in BY_MATRIX else at(node.args[1 - k])
        return frozenset(sign for sign in BOTH if (sign * factors > 0).any())
    return frozenset({-1 if node.op == "neg" else 1})
