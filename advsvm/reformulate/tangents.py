"""Take decisions out of squares, powers and Huber functions.

A convex function is the largest of its tangents, ``f(u) = max_s f(s) + f'(s) (u - s)``. So let the
adversary choose ``s`` too, as one more coordinate that no moment limits. The worst case is the same
for every decision, and the loss is now affine in ``u``, and so in the decisions. For a square, the
moment matrix of the longer point gives the Schur complement.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from advsvm.errors import SpecError
from advsvm.reformulate.scaling import power_of_two
from advsvm.spec.expand import expand
from advsvm.spec.nodes import PRODUCTS, Node, constant, difference, linear, rewritten, selection
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import cvxpy_value, nonnegative, quote
from advsvm.spec.walks import bottom_up

_NOT_CONVEX = (
    "a CVXPY variable or parameter of yours is inside a function that is subtracted, or is not a "
    "convex piecewise polynomial, so the worst case is not known to be convex in it. Set its "
    ".value and call worst_case, for each value that you want to compare. Write a convex square "
    "as cp.square of what is affine, or of cp.pos or cp.neg of it."
)
_IN_LONG_SUM = (
    "The loss has a CVXPY variable or parameter of yours inside a term that is not piecewise "
    "linear and convex, beside more maxima than can be expanded. Give that term a sup_expectation "
    "of its own and add the two, which is an upper bound."
)


def with_tangents(problem: Problem) -> Problem:
    """A problem with the same worst case, whose features hold nothing of the user's."""
    loss, d = problem.loss, problem.d
    if not loss.given:
        return problem
    if loss.whole is None:
        raise SpecError(_IN_LONG_SUM)
    count = sum(node.args[0].size for node in loss.whole.walk() if _has_tangents(node))
    longer = _LongerPoint(problem, count)
    loss = expand(rewritten(loss.whole, longer.rewrite), d + count, problem.row_data, problem.n)
    if loss.given:
        written = problem.loss.written
        raise SpecError(f"{quote(written[0]) if written else 'The loss'}: {_NOT_CONVEX}")
    constraints = (*map(longer.constraint, problem.constraints), *longer.limits)
    return replace(longer.problem, constraints=constraints, loss=loss)


def _has_tangents(node: Node) -> bool:
    """Whether this is a convex function of something that is affine, or convex and positive."""
    whole_power = node.op == "power" and node.data >= 2 and node.data % 1 == 0
    if "given" not in node.uses or not (whole_power or node.op in ("sum_squares", "huber")):
        return False
    return nonnegative(node.args[0]) or (node.even and _is_linear(node.args[0]))


def _is_linear(node: Node) -> bool:
    """Whether a tree is linear in whatever of the user's it holds."""
    return all(part.linear for part in node.walk() if "given" in part.uses and part.args)


class _LongerPoint:
    """``xbar``, followed by a coordinate for each tangent. ``limits`` are their supports."""

    def __init__(self, problem: Problem, count: int) -> None:
        length, own = problem.d + count, np.arange(problem.d).reshape(problem.shape)
        self.problem = replace(problem, shape=(length,), X=np.pad(problem.X, [(0, 0), (0, count)]))
        self._whole, self._used = Node("xbar", (length,)), own.size
        self._leaves = {
            "xbar": selection((self._whole,), own),
            "x": selection((Node("x", (length,)),), own),
        }
        self.limits: list[Constraint] = []

    def constraint(self, c: Constraint) -> Constraint:
        left, right = (rewritten(side, self.rewrite) for side in (c.left, c.right))
        return Constraint(c.relation, left, right, c.written, bound=c.bound)

    def rewrite(self, node: Node) -> Node:
        if not _has_tangents(node):
            return self._leaves.get(node.op, node)
        tangents = tuple(self._tangent(node, entry) for entry in range(node.args[0].size))
        # As a maximum with one branch, it is expanded only where its weight is positive.
        table = selection(tangents, np.arange(len(tangents))[:, None], "table")
        each = Node("max", (len(tangents),), (table,))
        if node.op == "sum_squares":
            return selection((linear(np.ones((1, each.size)), each),), np.zeros(node.shape, int))
        return selection((each,), np.arange(each.size).reshape(node.shape))

    def _tangent(self, node: Node, entry: int) -> Node:
        """``p s^(p-1) u - (p-1) s^p``. Huber's function is the square, with a bound on ``s``."""
        base = node.args[0]
        s = selection((self._whole,), np.array(self._used), signs=self._unit(node, entry))
        self._used += 1
        p = node.data if node.op == "power" else 2.0
        one_sided = not (node.even and _is_linear(base))
        if one_sided or node.op == "huber":
            self.limits.append(Constraint("<=", constant(0.0 if one_sided else -node.data), s))
        if node.op == "huber":
            self.limits.append(Constraint("<=", s, constant(node.data)))
        rising = selection((_times(base, _power(s, p - 1)),), np.array(entry), signs=p)
        return difference(rising, Node("multiply", (), (constant(p - 1), _power(s, p))))

    def _unit(self, node: Node, entry: int) -> float:
        """A guess at the size of ``s``: that of ``u`` with the decisions at 0, or else at 1."""
        at_x = self.problem.on(self.problem.X[:, None])
        for decision in (0.0, 1.0):
            with np.errstate(all="ignore"):
                base = rewritten(node.args[0], partial(_with_decisions_at, decision))
                size = np.abs(at_x.flat(base)[..., entry]).mean()
            if 0 < size < np.inf:
                return float(power_of_two(min(size, node.data) if node.op == "huber" else size))
        return 1.0


def _with_decisions_at(value: float, node: Node) -> Node:
    """Any parameters count as 1."""
    if node.op != "given":
        return node
    values = {id(v): np.full(v.shape, value) for v in node.source.variables()}
    values |= {id(p): np.ones(p.shape) for p in node.source.parameters()}
    return constant(cvxpy_value(node.source, values))


def _power(s: Node, p: float) -> Node:
    return s if p == 1 else Node("odd_power" if p % 2 else "power", (), (s,), p)


def _times(node: Node, factor: Node) -> Node:
    """The product, with the factor moved inside, past the user's expressions and any maxima."""
    products: dict[Node, Node] = {}

    def below(part: Node) -> tuple[Node, ...]:
        homogeneous = part.linear or part.branches is not None
        if "given" not in part.uses or not homogeneous:
            return ()
        return (part.args[int(part.args[1].random)],) if part.op in PRODUCTS else part.args

    def product(part: Node) -> Node:
        if not below(part):
            return Node("multiply", part.shape, (part, factor))
        args = [products[arg] for arg in below(part)]
        if part.op in PRODUCTS:
            args = [part.args[0], *args] if part.args[1].random else [*args, part.args[1]]
        return replace(part, args=tuple(args), source=None)

    return bottom_up(node, below, product, products)
