"""Test that a family and the constraints as written have the same boundary, along a few rays.

On a few rows, distributions of two atoms are stretched as far as the family allows. A little short
of that they must meet every constraint, and a little beyond it they must break one. So must those
that shift a mean that the family fixes, or move an entry that it freezes. This is a test at points,
and not a proof.
"""

from dataclasses import replace

import numpy as np

from advsvm.certify.budget import AGREEMENT
from advsvm.certify.families.kinds.table import proofs_for
from advsvm.certify.lower import violation
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.family import Family
from advsvm.spec.interval import Array, Interval
from advsvm.spec.limits import Limits
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import square_root

FIRST_MASSES = np.array([0.375, 2.0**-10] * 3)
"""Of each distribution's first atom. A light atom goes far, where a support or a tail decides."""

DENSE = 2
"""So many distributions move every entry. Each of the others moves one."""

SECOND_MOVE = 0.25
"""Where the mean is free, the second atom moves this share of the first one's way."""

HALVINGS, WIDEST = 64, 2.0**40
"""The bisection for a stretch works on its logarithm, in this range on either side of one."""

OPERATIONS = 4
"""The roundings that go into a move."""

LOST_IN_ROUNDING = 2.0**-44
"""A move below this share of its entry, as to an edge that is a rounding away, shows nothing."""

STRAY = 2.0**-7
"""Of a typical move: how far a mean is shifted, or a frozen entry moved."""

LEAST_STRAY = 2.0**-36
"""The same where nothing moves, of the largest entry. A longer move might break another limit."""


def same_boundary(
    constraints: tuple[Constraint, ...], family: Family, x: Array, row_data: Array | None
) -> bool:
    """``family`` is that of the rows ``x``. The axes are row, distribution, atom and entry."""
    n, d = x.shape
    # Two atoms have a covariance of rank one, on which a bound on the matrix is one on a trace.
    if d > 1 and any(map(_bounds_a_matrix, constraints)) != (family.matrix is not None):
        return False
    limits = family.limits or _box_of(family, d)
    if any(budget.scope == "pooled" and len(budget.bound) > 1 for budget in limits.budgets):
        return False  # rows are tested one at a time, which cannot show how they would share
    masses = np.column_stack([FIRST_MASSES, 1 - FIRST_MASSES])
    second = np.where(limits.unbiased, -(masses[:, :1] / masses[:, 1:]), SECOND_MOVE)
    shape = np.stack([np.ones_like(second), second], axis=1)
    start = np.broadcast_to(limits.nearest(), (n, d))[:, None, None]
    rays = _directions(family, limits, n)[:, :, None] * shape
    stretch = _stretch(family, limits, start, rays, masses)
    moved = rays.any(axis=(2, 3))
    reach = rays * np.where(moved, stretch, 0.0)[..., None, None]
    written = _Written(constraints, x, row_data, masses, start)
    if written.breaks(reach * (1 - AGREEMENT)).any():
        return False
    lost = (reach != 0) & (np.abs(reach) < LOST_IN_ROUNDING * np.abs(x[:, None, None]))
    outside = written.may_break(reach * (1 + AGREEMENT), reach / 2)
    outside |= lost.any(axis=(2, 3)) | ~reach.any(axis=(2, 3))

    # The stray distributions start halfway, so that nothing else is at stake.
    stuck = (limits.low == limits.high) | ~reach.any(axis=(1, 2))
    typical = np.abs(reach[:, :1, 1:])
    size = np.where(typical > 0, typical, typical.max(axis=3, keepdims=True))
    size = np.where(size > 0, STRAY * size, LEAST_STRAY * np.maximum(np.abs(x).max(), 1.0))
    shifted = limits.unbiased & ~stuck
    for marked, pattern in ((stuck, shape), (shifted, 1.0), (shifted, -1.0)):
        stray = _one_entry_each(np.broadcast_to(marked, (n, d)))[:, :, None] * pattern * size
        if stray.any():
            outside &= written.breaks(reach / 2 + stray) | ~stray.any(axis=(2, 3))
    return bool(outside.all() and np.isfinite(reach).all())


def _bounds_a_matrix(c: Constraint) -> bool:
    return c.slack.size > 1 and any(node.outer_factor for node in c.slack.walk())


def _box_of(family: Family, d: int) -> Limits:
    """Which columns a family without limits can move, and whether it fixes their mean."""
    noisy = np.ones(d, bool) if family.units is None else family.units.noisy
    if family.matrix is not None:
        noisy = family.matrix.diagonal() > 0
    high = np.where(noisy, np.inf, 0.0)[None]
    return Limits(-high, high, noisy & family.unbiased, np.zeros((1, d)))


def _directions(family: Family, limits: Limits, n: int) -> Array:
    """Of the first atoms, ``(n, distributions, d)``. Each entry has about its natural size."""
    d, count = len(limits.unbiased), len(FIRST_MASSES)
    values = np.random.default_rng(0).uniform(-0.5, 0.5, (n, count, d))
    values += np.copysign(0.5, values)
    movable = np.broadcast_to(limits.low < limits.high, (n, d))
    if family.matrix is not None:
        root = square_root(family.matrix)
        return values * np.nan if root is None else values[..., : root.shape[1]] @ root.T
    values[:, DENSE:] *= _one_entry_each(movable)[:, DENSE:]
    if family.units is not None:
        return family.units.moves(values[..., family.units.noisy])
    up, down = (limits.high - limits.nearest())[:, None], (limits.nearest() - limits.low)[:, None]
    values = np.where(up == 0, -np.abs(values), np.where(down == 0, np.abs(values), values))
    sizes = np.where(values > 0, up, down)
    for budget in limits.budgets:
        square, absolute, huber = budget.weights
        bound = budget.bound**2 if budget.form == "root" else budget.bound
        sizes = np.fmin(
            sizes, np.fmin(np.sqrt(bound / (square + huber)), bound / absolute)[:, None]
        )
    return values * np.where(np.isfinite(sizes), sizes, 1.0)


def _one_entry_each(marked: Array) -> Array:
    """For each row and distribution, a random one of the marked entries, if there are any."""
    draws = np.random.default_rng(1).uniform(
        1, 2, (len(marked), len(FIRST_MASSES), marked.shape[1])
    )
    draws *= marked[:, None]
    return (draws == draws.max(axis=2, keepdims=True)) & marked[:, None]


def _stretch(family: Family, limits: Limits, start: Array, rays: Array, masses: Array) -> Array:
    """The largest multiple of each distribution's ``rays`` that the family allows."""
    if family.limits is not None:
        return _stretch_within(limits, start, rays, masses)
    sigma = np.reshape(family.sigma, (-1, 1))
    moves = rays if family.units is None else family.units.measured(rays)
    if family.matrix is not None:
        moves = moves @ np.linalg.pinv(np.asarray(square_root(family.matrix))).T
    proofs = proofs_for(family)
    return (sigma / proofs.moment(moves, masses)) ** (1 / proofs.degree)


def _stretch_within(limits: Limits, start: Array, rays: Array, masses: Array) -> Array:
    n, count, _, d = rays.shape
    ends = np.where(rays > 0, limits.high[:, None, None], limits.low[:, None, None])
    most = np.where(rays == 0, np.inf, (ends - start) / rays).min(axis=(2, 3))
    if not limits.budgets:
        return most
    low, high = np.full((2, n, count), [[[1 / WIDEST]], [[WIDEST]]])
    for _ in range(HALVINGS):
        middle, fits = np.sqrt(low * high), np.ones((n, count), bool)
        moves = (middle[..., None, None] * rays).reshape(n, 2 * count, d)
        for budget in limits.budgets:
            costs = limits.costs(budget, moves).reshape(n, count, 2, -1)
            sure = budget.scope == "surely"
            spent = costs.max(axis=2) if sure else (masses[:, :, None] * costs).sum(axis=2)
            fits &= (spent <= budget.bound[:, None]).all(axis=2)
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    return np.minimum(most, low)


class _Written:
    """The constraints on distributions round the rows. An equation on a cost counts as a bound."""

    def __init__(
        self,
        constraints: tuple[Constraint, ...],
        x: Array,
        row_data: Array | None,
        masses: Array,
        start: Array,
    ) -> None:
        self.constraints, self.x, self.row_data = constraints, x, row_data
        self.masses, self.start = masses, start
        self.at_rest = self._evaluator(np.zeros((len(x), *masses.shape, x.shape[1])))

    def breaks(self, moves: Array) -> Array:
        """Which distributions surely break some constraint."""
        return np.any(self._violations(moves)[0], axis=2)

    def may_break(self, moves: Array, inside: Array) -> Array:
        """Which break one to rounding, other than those that are as tight on moves ``inside``."""
        surely, possibly = self._violations(moves)
        return np.any(surely | (possibly & ~self._violations(inside)[1]), axis=2)

    def _violations(self, moves: Array) -> tuple[Array, Array]:
        """For each row, distribution and inequality: if it surely fails, and if it may."""
        at, shape = self._evaluator(moves), (*moves.shape[:2], -1)
        surely, possibly = [], []
        for c in self.constraints:
            slack = at.flat(c.slack)
            if c.relation == "==" and c.curved:
                c, slack = self._as_bound(c, slack)
            found = violation(c, slack)
            whole = (moves.shape[0] * moves.shape[1], *found.surely.shape[1:])
            surely.append(np.broadcast_to(found.surely != 0, whole).reshape(shape))
            possibly.append(np.broadcast_to(found.possibly != 0, whole).reshape(shape))
        return np.concatenate(surely, axis=2), np.concatenate(possibly, axis=2)

    def _as_bound(self, c: Constraint, slack: Interval) -> tuple[Constraint, Interval]:
        """With the sign that makes the slack positive when nothing moves."""
        is_matrix = _bounds_a_matrix(c)
        step = c.slack.shape[0] + 1 if is_matrix else 1  # along the diagonal
        rest = self.at_rest.flat(c.slack).mid[..., ::step].sum(axis=2, keepdims=True)
        if not rest.any():
            return c, slack
        sign = np.where(rest.sum() < 0, -1.0, 1.0)
        return replace(c, relation="<<" if is_matrix else "<="), slack * sign

    def _evaluator(self, moves: Array) -> IntervalEvaluator:
        n, count, _, d = moves.shape
        rounded = Interval.rounded(self.start + moves, OPERATIONS)
        leaves: dict[str, Array | Interval] = {
            "xbar": (rounded + self.x[:, None, None]).reshape(n * count, 2, d),
            "x": self.x.repeat(count, axis=0)[:, None],
        }
        if self.row_data is not None:
            leaves["row_data"] = self.row_data.repeat(count, axis=0)[:, None]
        return IntervalEvaluator(leaves, Interval(np.tile(self.masses, (n, 1))))
