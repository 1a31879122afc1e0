"""Proved limits on how far the adversary can move each coordinate from a centre.

A dual point never cancels a slope exactly, and what is left of it is charged at these limits. They
come from passing each constraint down its tree, from a limit on a node to limits on its arguments.
Where no rule applies the limit is infinite, which is never wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from advsvm.certify.cells import Cells
from advsvm.certify.polytope import inverted, polytope_reach
from advsvm.spec.evaluation import LIBRARY_ERROR, IntervalEvaluator
from advsvm.spec.interval import Array, Interval, as_interval
from advsvm.spec.nodes import BY_MATRIX, Node, argument_matrices, product_map, random_arguments
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import nonnegative
from advsvm.spec.walks import parents_first

SURELY, ON_AVERAGE = np.inf, 0.0
"""Orders of a `Limit`. A sure bound is one on the norm of order ∞. No norm has the order zero."""


class Limit(NamedTuple):
    """Bounds ``(n, cells, size)`` on a node, in a sense that ``order`` gives.

    ``SURELY``: ``-down <= node <= up``. ``ON_AVERAGE``: the same for its mean. Any other order
    ``p >= 1``: the positive part of the node has an ``Lᵖ`` norm of at most ``up``, and the negative
    part of at most ``down``. If ``pooled``, means are taken over the rows too.
    """

    up: Array
    down: Array
    order: float
    pooled: bool = False


@dataclass(frozen=True)
class Excursions:
    """Bounds on ``E max(δ, 0)``, ``E max(-δ, 0)`` and ``E δ²``, for each coordinate."""

    up: Array
    down: Array
    square: Array


@dataclass(frozen=True)
class Room:
    """What the constraints imply for ``δ = xbar - centre``.

    Attributes
    ----------
    low, high
        The box ``(n, cells, d)`` that holds each cell. A cell with ``low > high`` is empty.
    mean_low, mean_high
        The range ``(n, d)`` to which the moments confine the mean.
    each_row, pooled
        Excursions ``(n, d)`` of each row, and ``(d,)`` of the mean over the rows.
    spread
        The limit ``(n, d)`` on ``E |δ|`` that the moments give without the support.
    """

    low: Array
    high: Array
    mean_low: Array
    mean_high: Array
    each_row: Excursions
    pooled: Excursions
    spread: Array

    @property
    def hull(self) -> tuple[Array, Array]:
        """The box ``(n, 1, d)`` that holds all the cells."""
        return self.low.min(axis=1, keepdims=True), self.high.max(axis=1, keepdims=True)

    @property
    def up(self) -> Array:
        """The lesser of the two limits on ``E max(δ, 0)``, which is finite if either is."""
        return np.minimum(self.each_row.up, self.pooled.up)

    @property
    def down(self) -> Array:
        return np.minimum(self.each_row.down, self.pooled.down)

    @property
    def square(self) -> Array:
        return np.minimum(self.each_row.square, self.pooled.square)

    @property
    def empty(self) -> Array:
        """Which cells ``(n, cells)`` hold no point."""
        return np.any(self.low > self.high, axis=-1)


def find_room(
    problem: Problem, cells: Cells, at_centre: IntervalEvaluator, polytopes: bool = False
) -> Room:
    """With ``polytopes``, the faces are also taken together. That box is true, but too loose to
    set a solver's units."""
    with np.errstate(all="ignore"):
        limits = list(_descend(list(_starts(problem, cells)), at_centre))
        if cells.boxes:
            box = Limit(cells.boxes.high[None], -cells.boxes.low[None], SURELY)
            limits.append(_less(box, at_centre.flat(Node("xbar", problem.shape))))
        room = _combine(limits, problem.n, cells.count, problem.d)
        if polytopes and problem.support and np.isinf(room.up + room.down).any():
            reach = polytope_reach(problem, at_centre, *room.hull)
            limits.append(Limit(reach, reach, SURELY))
            room = _combine(limits, problem.n, cells.count, problem.d)
        return room


def _starts(problem: Problem, cells: Cells) -> Iterator[tuple[Node, Limit]]:
    """What each constraint says of its slack, and each function's domain of its argument."""
    for c in problem.moments:
        yield c.slack, _slack_limit(c, np.ones((1, c.slack.size), bool))
    for condition in cells.conditions:
        yield condition.constraint.slack, _slack_limit(condition.constraint, condition.binds)
    for c in problem.constraints:
        for node in c.slack.walk("indicator") if c.slack.uses & {"power", "log", "entr"} else ():
            if node.random and node.one_sided:
                zero = np.zeros((1, 1, node.size))
                yield node.args[0], Limit(zero + np.inf, zero, SURELY)


def _slack_limit(c: Constraint, binds: Array) -> Limit:
    if c.semidefinite:  # its diagonal is not negative
        binds = binds & np.eye(c.slack.shape[0], dtype=bool).ravel()
    binds = binds[:1] if binds.all() else binds  # one limit then serves all cells
    zero = np.where(binds, 0.0, np.inf)[None]
    return Limit(zero if c.relation == "==" else zero + np.inf, zero, SURELY)


def _descend(starts: list[tuple[Node, Limit]], at_centre: IntervalEvaluator) -> Iterator[Limit]:
    """The limits on ``δ`` that follow from those on some nodes.

    At the first affine node, its value at the centre is taken off. From there on ``moves`` is true:
    the limit is on the node's change from the centre, to which fixed terms add nothing.
    """
    waiting: dict[Node, dict[tuple[bool, float, bool], Limit]] = {}

    def note(node: Node, limit: Limit, moves: bool) -> None:
        """Of two limits in the same sense, the lesser holds."""
        if limit.pooled:  # the rows share this limit, so it must be the weakest of theirs
            limit = limit._replace(
                up=limit.up.max(0, keepdims=True), down=limit.down.max(0, keepdims=True)
            )
        if not (node.random and (np.minimum(limit.up, limit.down) < np.inf).any()):
            return
        if node.affine and not moves:
            value = at_centre.flat(node)
            note(node, _less(limit, value), True)
            if limit.order not in (SURELY, ON_AVERAGE):  # a mean is at most the norm of its part
                note(node, _less(limit._replace(order=ON_AVERAGE), value), True)
            return
        limits, sense = waiting.setdefault(node, {}), (moves, limit.order, limit.pooled)
        if (other := limits.get(sense)) is not None:
            limit = limit._replace(
                up=np.fmin(limit.up, other.up), down=np.fmin(limit.down, other.down)
            )
        limits[sense] = limit

    for node, limit in starts:
        note(node, limit, False)
    for node in parents_first(list(waiting), random_arguments):
        for (moves, _, _), limit in waiting.pop(node, {}).items():
            if node.op == "xbar":
                yield limit
                continue
            rule = _through_linear if node.linear else _through_function
            for arg, implied in rule(node, limit, at_centre, moves):
                note(arg, implied, moves)


def _less(limit: Limit, value: Interval) -> Limit:
    """The limit on a node less a fixed value."""
    if value.shape[0] > 1 and not value.magnitude.any():  # one limit may still serve all rows
        value = value[:1]
    if limit.order in (SURELY, ON_AVERAGE):
        return limit._replace(up=(limit.up - value).high, down=(limit.down + value).high)
    up = Interval(limit.up) + np.maximum(-value.low, 0)
    down = Interval(limit.down) + np.maximum(value.high, 0)
    return limit._replace(up=up.high, down=down.high)


def _divided(limit: Limit, factor: Interval) -> Limit:
    """The limit on a node divided by a fixed factor."""
    up, down = ((Interval(cap) / abs(factor)).high for cap in (limit.up, limit.down))
    positive, negative = factor.low > 0, factor.high < 0
    return limit._replace(
        up=np.where(positive, up, np.where(negative, down, np.inf)),
        down=np.where(positive, down, np.where(negative, up, np.inf)),
    )


def _through_linear(
    node: Node, limit: Limit, at_centre: IntervalEvaluator, moves: bool
) -> Iterator[tuple[Node, Limit]]:
    random = [arg for arg in node.args if arg.random]
    fixed = [arg for arg in node.args if not arg.random]
    first = random[0]
    if node.op in BY_MATRIX:
        yield from _through_matrix(node.args, argument_matrices(node), limit, moves)
    elif node.op == "matmul":
        if fixed[0].op == "const":
            matrix = product_map(node, int(node.args[1].random), fixed[0].data, 1).tocsr()
            yield from _through_matrix((first,), [matrix], limit, moves)
    elif any(arg.size != node.size for arg in random):
        return
    elif node.op == "E":
        if limit.order == SURELY:
            yield first, limit._replace(order=ON_AVERAGE, pooled=node.data)
    elif node.op == "neg":
        yield first, limit._replace(up=limit.down, down=limit.up)
    elif node.op in ("multiply", "divide"):
        factor = at_centre.flat(fixed[0])[..., fixed[0].entries(node.shape)]
        # Factors that differ between rows can be taken out of a pooled sum of positive terms only.
        signed = limit.order == ON_AVERAGE and (moves or not nonnegative(first))
        if not (limit.pooled and factor.shape[0] > 1 and (signed or (factor.low <= 0).any())):
            yield (
                first,
                _divided(limit, factor if node.op == "multiply" else as_interval(1.0) / factor),
            )
    else:
        for arg in () if moves else fixed:
            limit = _less(limit, at_centre.flat(arg)[..., arg.entries(node.shape)])
        if len(random) == 1:
            yield first, limit
        elif not moves and all(map(nonnegative, random)):  # no term exceeds the sum
            yield from ((arg, limit._replace(down=limit.down + np.inf)) for arg in random)


def _through_matrix(
    args: tuple[Node, ...], matrices: list[sp.csr_array], limit: Limit, moves: bool
) -> Iterator[tuple[Node, Limit]]:
    """A line of the matrix limits an entry that stands alone in it, or among positive terms."""
    blocks = [(arg, M) for arg, M in zip(args, matrices) if arg.random or not moves]
    alone = np.equal(sum(np.diff(M.indptr) for _, M in blocks), 1)
    for arg, M in blocks:
        summed = len(blocks) == 1 and not moves and nonnegative(arg) and (M.data >= 0).all()
        lines = np.repeat(np.arange(M.shape[0]), np.diff(M.indptr))
        used = alone[lines] | summed
        if arg.random and used.any():
            lines = lines[used]
            down = np.where(alone[lines], limit.down[..., lines], np.inf)
            each = _divided(
                limit._replace(up=limit.up[..., lines], down=down), Interval(M.data[used])
            )
            up, down = (_least(cap, M.indices[used], arg.size) for cap in (each.up, each.down))
            yield arg, limit._replace(up=up, down=down)
        if moves and len(blocks) == 1 and not alone.all() and M.shape[0] >= arg.size:
            sizes = Interval(np.maximum(limit.up, 0)) + np.maximum(limit.down, 0)
            if np.isfinite(sizes.mid).all():
                bound = inverted(Interval(M.toarray()), sizes.high)
                yield arg, limit._replace(up=bound, down=bound)


def _least(caps: Array, entries: Array, size: int) -> Array:
    least = np.full((*caps.shape[:2], size), np.inf)
    np.fmin.at(least, (..., entries), caps)  # type: ignore[arg-type]
    return least


def _through_function(
    node: Node, limit: Limit, at_centre: IntervalEvaluator, moves: bool
) -> Iterator[tuple[Node, Limit]]:
    """Only an upper limit on a convex function says anything about its argument."""
    arg, cap, order = node.args[0], limit.up, limit.order
    if node.op == "max":
        each = np.repeat(cap, arg.shape[1], axis=-1)
        yield arg, limit._replace(up=each, down=each + np.inf)
    if (factor := node.outer_factor) is not None:  # its diagonal holds squares
        arg, cap = factor, cap[..., :: factor.size + 1]
    elif not (nonnegative(node) or node.op == "exp"):
        return
    if order == ON_AVERAGE:  # the mean of what is not negative is its norm of order one
        cap, order = np.maximum(cap, 0), 1.0

    def bound(up: Array, order: float, both_sides: bool) -> tuple[Node, Limit]:
        if up.shape[-1] != arg.size:
            up = np.repeat(up, arg.size // up.shape[-1], axis=-1)
        return arg, Limit(up, up if both_sides else up + np.inf, order, limit.pooled)

    if node.op in ("abs", "norm"):
        yield bound(cap, order, True)
    elif node.op == "max" and order != limit.order:
        yield bound(cap, order, False)
    elif node.op == "sum_squares" or factor is not None:
        yield bound(_root(cap, 2), 2 * order, True)
    elif node.op == "power" and node.data > 1:
        yield bound(_root(cap, node.data), node.data * order, True)
    elif node.op == "huber" and node.data > 0:  # |u| <= sqrt(h) + h / M, where h is its value
        yield bound((Interval(cap) / node.data + _root(cap, 2)).high, order, True)
    elif node.op == "exp":  # by Jensen's inequality, and since max(u, 0)² <= exp(u)
        logarithm = Interval.rounded(np.log(cap), LIBRARY_ERROR).high
        yield bound(logarithm, SURELY if order == SURELY else ON_AVERAGE, False)
        yield bound(_root(cap, 2), 2 * order, False)


def _root(cap: Array, p: float) -> Array:
    """The ``p``-th root from above. A negative limit stays negative, and leaves no room."""
    exponent_error = np.abs(np.log(np.where(cap == 0, 1, np.abs(cap)))) if p != 2 else 0
    root = Interval.rounded(np.abs(cap) ** (1 / p), LIBRARY_ERROR + exponent_error)
    return np.where(cap < 0, -root.low, root.high)


def _combine(limits: list[Limit], n: int, cells: int, d: int) -> Room:
    def least(side: str, chosen: list[Limit], shape: tuple[int, ...]) -> Array:
        bound = np.full(shape, np.inf)
        for limit in chosen:
            bound = np.fmin(bound, getattr(limit, side))
        return bound

    def sides(chosen: list[Limit], shape: tuple[int, ...]) -> tuple[Array, Array]:
        return least("up", chosen, shape), least("down", chosen, shape)

    def excursions(chosen: list[Limit], shape: tuple[int, ...]) -> Excursions:
        up, down = sides([limit for limit in chosen if limit.order >= 1], shape)
        rise, fall = map(Interval, sides([limit for limit in chosen if limit.order >= 2], shape))
        return Excursions(up[:, 0], down[:, 0], (rise * rise + fall * fall).high[:, 0])

    def on_rows(bound: Array) -> Array:
        """Limits that all rows share are worked out once."""
        return bound if len(bound) == n else np.repeat(bound, n, axis=0)

    high, below = sides([limit for limit in limits if limit.order == SURELY], (1, 1, d))
    up, down = (np.maximum(edge.max(axis=1, keepdims=True), 0) for edge in (high, below))
    hull = Limit(up, down, SURELY)
    averaged = [limit for limit in limits if limit.order != SURELY]
    own = [limit for limit in averaged if not limit.pooled]
    means = [limit for limit in own if limit.order == ON_AVERAGE]
    mean_high, mean_below = (side[:, 0] for side in sides(means, (1, 1, d)))
    each = excursions([hull, *own], (1, 1, d))
    # E max(δ, 0) = E δ + E max(-δ, 0), so a limit on the mean carries one side over to the other.
    up = np.fmin(each.up, np.maximum((Interval(each.down) + mean_high).high, 0))
    down = np.fmin(each.down, np.maximum((Interval(each.up) + mean_below).high, 0))
    square = np.where((up == 0) & (down == 0), 0, each.square)
    each = Excursions(on_rows(up), on_rows(down), on_rows(square))
    pooled = excursions([limit for limit in averaged if limit.pooled], (1, 1, d))
    pooled = replace(pooled, **{name: bound[0] for name, bound in vars(pooled).items()})
    low, high = (np.broadcast_to(edge, (n, cells, d)) for edge in (-below, high))
    by_moments = excursions(own, (1, 1, d))
    spread = on_rows(by_moments.up + by_moments.down)
    return Room(low, high, on_rows(-mean_below), on_rows(mean_high), each, pooled, spread)
