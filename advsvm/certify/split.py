"""Split a problem by coordinate: the same trees, with the coordinates as rows.

Let the loss be ``Σ_j f_j(xbar_j)``, and let each entry of each constraint see one coordinate, or be
linear in the moments of single coordinates. Then only the marginals matter. Those of a distribution
that meets the spec meet the split one, and earn as much; and any coupling of marginals that meet
the split spec meets the spec. A budget that ``k`` coordinates share becomes ``k`` times a moment
that is pooled over them.

A norm of several coordinates does not split. Hölder's inequality, ``‖u‖_p >= Σ c_j |u_j|`` for
``‖c‖_q <= 1``, relaxes a budget on one to a budget that does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from advsvm.certify.conjugates import minorant
from advsvm.certify.parts import Link, Part
from advsvm.certify.stacking import Stacking, added
from advsvm.spec.expand import expand
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node, constant
from advsvm.spec.pieces import Sum
from advsvm.spec.problem import Problem
from advsvm.spec.scalars import Entries, NotSeparable, Scalar, number, summands
from advsvm.spec.tracing import Constraint


@dataclass(frozen=True, eq=False)
class _Entry:
    """What ``entry`` of the ``written`` constraint says or implies, as scalar trees."""

    written: Constraint
    entry: int
    relation: str
    left: Scalar
    right: Scalar

    @property
    def coordinates(self) -> frozenset[int]:
        return self.left.coordinates | self.right.coordinates


def by_coordinate(problem: Problem, weights: Array | None = None) -> list[Part]:
    """The parts of a problem with a separable `Sum`. Raises `NotSeparable` if it has none.

    ``weights`` ``(n, d)`` are any ``c`` for Hölder's inequality. Without them the split is exact.
    """
    entries = Entries()
    said = [one for c in problem.constraints for one in _entries(c, entries, weights)]
    if not all(one.coordinates for one in said):
        raise NotSeparable
    pools = problem.n > 1 and problem.pooled
    budgets = [one for one in said if len(one.coordinates) > 1 or (pools and one.written.pooled)]
    if problem.n > 1 and not all(one.written.pooled for one in budgets):
        if pools:  # a problem has one pool, and this would need another for each row
            raise NotSeparable
        return list(_row_by_row(problem, weights))

    owned, shared = _terms(problem, entries), set(budgets)
    block = _blocks(problem.d, budgets)
    parts = []
    for label in np.unique(block):
        inside = [one for one in said if block[min(one.coordinates)] == label]
        own_terms = [(j, term) for j, term in owned if block[j] == label]
        parts.append(_part(problem, np.flatnonzero(block == label), inside, shared, own_terms))
    return parts


def loss_by_coordinate(problem: Problem) -> Part:
    """The loss alone, with all the coordinates in one part."""
    return _part(problem, np.arange(problem.d), [], set(), _terms(problem, Entries()))


def _terms(problem: Problem, entries: Entries) -> list[tuple[int, Scalar]]:
    """The terms of the loss, each after its coordinate. One without ``xbar`` may go to any."""
    assert isinstance(problem.loss, Sum)
    terms = summands(entries(problem.loss.tree, 0))
    return [(min(term.coordinates, default=k % problem.d), term) for k, term in enumerate(terms)]


def _row_by_row(problem: Problem, weights: Array | None) -> Iterator[Part]:
    for row in np.arange(problem.n)[:, None]:
        for part in by_coordinate(problem.take(row), None if weights is None else weights[row]):
            yield replace(part, rows=row)


def _entries(c: Constraint, entries: Entries, weights: Array | None) -> Iterator[_Entry]:
    if c.semidefinite:
        raise NotSeparable
    relation = "==" if c.relation == "==" else "<="
    sides = zip(c.left.entries(c.slack.shape).tolist(), c.right.entries(c.slack.shape).tolist())
    for k, (i, j) in enumerate(sides):
        one = _Entry(c, k, relation, entries(c.left, i), entries(c.right, j))
        if len(one.coordinates) > 1 and relation == "<=":
            yield from _each_branch(one, weights)
        else:
            yield _relaxed(one, weights)


def _each_branch(one: _Entry, weights: Array | None) -> Iterator[_Entry]:
    """A bound on a maximum is a bound on each of its branches."""
    left = one.left
    if unions := _unions(one):
        yield from (_relaxed(replace(one, right=union), None) for union in unions)
        return
    if left.op == "max":
        branches = list(left.args)
    elif left.op == "norm" and left.node and left.node.data == np.inf:
        branches = list(map(_absolute, left.args))
    else:
        yield _relaxed(one, weights)
        return
    for branch in branches:
        yield from _each_branch(replace(one, left=branch), weights)


def _unions(one: _Entry) -> list[Scalar]:
    """If the entry says that several unions all hold, as ``FiniteSet`` does: their indicators."""
    event = one.right
    if not (_is_one(one.left) and event.op == "indicator" and event.node and event.node.data.all()):
        return []
    # Each margin is ``greater + (-lesser)``.
    sides = [(margin.args[1].args[0], margin.args[0]) for margin in event.args]
    if all(_is_one(lesser) and greater.op == "indicator" for lesser, greater in sides):
        return [greater for _, greater in sides]
    return []


def _is_one(tree: Scalar) -> bool:
    return tree.op == "const" and bool(np.all(tree.value == 1))


def _relaxed(one: _Entry, weights: Array | None) -> _Entry:
    if len(one.coordinates) > 1 and not one.written.moments:
        raise NotSeparable
    if weights is None or (left := _without_norms(one.left, weights)) is one.left:
        return one
    return replace(one, relation="<=", left=left)


def _without_norms(tree: Scalar, weights: Array) -> Scalar:
    """A tree that is no larger. It is the same object if it has no norm to replace."""
    if len(tree.coordinates) <= 1:
        return tree
    if tree.op == "norm" and tree.node and all(len(u.coordinates) == 1 for u in tree.args):
        proposed = np.abs(weights[:, None, [min(u.coordinates) for u in tree.args]])
        c = minorant(tree.node, Interval(np.ones((1, 1, 1))), proposed).slope.mid[:, 0]
        products = [(number(c_j), _absolute(u)) for c_j, u in zip(c.T, tree.args)]
        return Scalar("add", tuple(Scalar("multiply", pair) for pair in products))
    positive = [arg.op == "const" and np.min(arg.value) > 0 for arg in tree.args]
    scaled = (tree.op == "multiply" and any(positive)) or (tree.op == "divide" and positive[1])
    if tree.op not in ("E", "add") and not scaled:
        return tree
    args = tuple(_without_norms(arg, weights) for arg in tree.args)
    return tree if args == tree.args else Scalar(tree.op, args)


def _absolute(tree: Scalar) -> Scalar:
    return Scalar("abs", (tree,))


def _blocks(d: int, budgets: list[_Entry]) -> Array:
    """A label for each coordinate. Those that share a budget share one, and so do all the rest."""
    pairs = [(min(one.coordinates), j) for one in budgets for j in one.coordinates]
    first, second = np.array(pairs, int).reshape(-1, 2).T
    graph = sp.csr_array((np.ones(len(pairs)), (first, second)), (d, d))
    labels = connected_components(graph, directed=False)[1]
    return np.where(np.isin(np.arange(d), second), labels, -1)


def _part(
    problem: Problem,
    coordinates: Array,
    said: list[_Entry],
    budgets: set[_Entry],
    terms: list[tuple[int, Scalar]],
) -> Part:
    rows, k = Stacking(problem, coordinates), len(coordinates)
    own = [
        (min(one.coordinates), (one.relation, *map(rows.spelling, (one.left, one.right))), one)
        for one in said
        if one not in budgets
    ]
    drafts: list[tuple[Node, Node, list[tuple[int | None, _Entry]]]] = []
    for alike in rows.alike(own):
        left = rows.tree([one.left if one else None for one in alike])
        right = rows.tree([one.right if one else None for one in alike])
        drafts.append((left, right, [(j, one) for j, one in enumerate(alike) if one]))
    for one in said:
        if one in budgets:
            drafts.append((_pooled(rows, one.left), _pooled(rows, one.right), [(None, one)]))
    tree = rows.total(terms)
    loss = expand(rows.finished(tree), 1, rows.row_data, problem.n * k)
    if loss.given:
        tree = rows.with_shared_givens(tree)
        loss = expand(rows.finished(tree), 1, rows.row_data, problem.n * k)

    constraints, links = [], []
    for left, right, origins in drafts:
        first = origins[0][1]
        left, right = rows.finished(left), rows.finished(right)
        c = Constraint(first.relation, left, right, first.written.written)
        constraints.append(c)
        links += [Link(c, j, one.written, one.entry) for j, one in origins]
    scalar = Problem(
        tuple(constraints),
        loss,
        (),
        problem.X[:, coordinates].reshape(-1, 1),
        rows.row_data,
        np.repeat(problem.weights, k),
        None if problem.names is None else np.repeat(problem.names, k),
    )
    return Part(scalar, np.arange(problem.n), coordinates, links)


def _pooled(rows: Stacking, side: Scalar) -> Node:
    """A side of a budget. The sum over ``k`` coordinates is ``k`` times their mean."""
    terms, k = summands(side), len(rows.coordinates)
    if any(len(term.coordinates) > 1 for term in terms):
        raise NotSeparable
    fixed = [rows.tree([term] * k) for term in terms if not term.coordinates]
    outside = [node for node in fixed if not node.uses & {"x", "column"}]
    inside = [node for node in fixed if node not in outside]
    if random := [(min(term.coordinates), term) for term in terms if term.coordinates]:
        inside.append(Node("multiply", (), (constant(float(k)), rows.total(random))))
    return added(outside + ([Node("E", (), (added(inside),), True)] if inside else []))
