"""In a type-1 Wasserstein ball for the 1-norm, within a box, each entry moves to an end or stays.

At a price ``λ`` for ``Σ c_j |δ_j|``, piece ``k`` is worth ``s_k + Σ w_kj (|a_kj| - λc_j)₊``.
Here ``s`` are the pieces at ``x``, ``a`` their slopes, and ``w`` the room in the direction of each
slope. The worst case is the least ``λσ`` plus the mean of the rows' best worths. That is convex and
piecewise linear in ``λ``, so Kelley's cutting planes find it in finitely many steps.

Accepts finite intervals with one pooled budget of that form. Emits the answer. Exact.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.reformulate.cutting_planes import MAX_CUTS, mixture, share_beyond
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.prices import dual_point, multiplier_of
from advsvm.reformulate.rule import Formula
from advsvm.reformulate.sizes import TABLE_BYTES
from advsvm.reformulate.supports import drawn_in
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.spec.problem import Problem


class BoxedWasserstein(FamilyRule):
    def refusal(self) -> str | None:
        whole = self.whole
        spec = self.spec if whole.loss.is_max_affine and whole.pooled else None
        if spec and spec.family.kind == "intervals" and len(spec.roles.others[0].charges) == 1:
            return None
        return "a maximum of affine pieces in a Wasserstein ball with p=1 and a finite box"

    def bytes_for(self, rows: int) -> float:
        """Under a box, the checker prices a move for each piece."""
        return TABLE_BYTES * rows * self.whole.loss.count * self.whole.d

    def apply(self, problem: Problem) -> Formula:
        return Formula(lambda tol: self._answer(problem))

    def _answer(self, problem: Problem) -> Candidate:
        spec = self.spec_on(problem)
        limits, (slack,) = spec.family.limits, spec.roles.others
        assert limits and limits.pooled
        rows, budget = _Rows(problem, limits), limits.pooled.bound[0, 0]
        price, within, beyond = _best_price(rows, budget)
        share = share_beyond(within.cost, beyond.cost, budget)
        pieces, weights = mixture(within.pieces, beyond.pieces, share)
        moves = np.stack([rows.moves(within), rows.moves(beyond)], axis=1)
        points = problem.X[:, None] + drawn_in(limits, problem.X, moves)
        atoms = Atoms(points, weights, pieces, np.zeros(problem.n, bool))
        multipliers = {slack.constraint: multiplier_of(slack, np.full((1, 1, 1), price), budget)}
        return Candidate(atoms, dual_point(spec, problem.X, problem.loss.slopes().mid, multipliers))


class _Reply(NamedTuple):
    """Each row's best piece at a ``price``, and the mean ``loss`` and ``cost`` of its move."""

    price: float
    pieces: Array
    loss: float
    cost: float


class _Rows:
    """The rows' best replies to any price.

    Each entry of δ counts twice, for its way down and then for its way up, as ``room`` does.
    """

    def __init__(self, problem: Problem, limits: Limits) -> None:
        assert limits.pooled
        self.limits, self.shares = limits, problem.shares
        self.scores = problem.loss.heights(problem.X)
        first, self.group = problem.loss.groups(problem.n)
        slopes = problem.loss.take(first).slopes().mid
        self.rates = np.concatenate([-slopes, slopes], axis=-1)
        self.costs = np.tile(limits.pooled.weights.absolute[0], 2)
        self.room = np.hstack(np.broadcast_arrays(-limits.low, limits.high, problem.X)[:2])

    def reply(self, price: float) -> _Reply:
        moved = self._moved(price)
        losses = self.scores + self._over_room(moved * self.rates)
        costs = self._over_room(moved * self.costs)
        pieces = np.argmax(losses - _tolls(price, costs), axis=1)
        chosen = np.arange(len(pieces)), pieces
        return _Reply(price, pieces, self.shares @ losses[chosen], self.shares @ costs[chosen])

    def moves(self, reply: _Reply) -> Array:
        down, up = np.hsplit(self._moved(reply.price)[self.group, reply.pieces], 2)
        return self.limits.low * down + self.limits.high * up

    def _moved(self, price: float) -> Array:
        """Which entries go to their ends, ``(groups, L, 2d)``."""
        return self.rates > _tolls(price, self.costs)

    def _over_room(self, rates: Array) -> Array:
        """The sums ``(n, L)`` of each row's room times its group's ``rates``."""
        if len(rates) == len(self.room):
            return np.vecdot(rates[self.group], self.room[:, None])
        sums = np.empty(self.scores.shape)
        for rate, (rows, room) in zip(rates, self._groups):
            sums[rows] = room @ rate.T
        return sums

    @cached_property
    def _groups(self) -> list[tuple[Array, Array]]:
        """The rows of each group with their room, which one product of matrices then serves."""
        members = (np.flatnonzero(self.group == group) for group in range(len(self.rates)))
        return [(rows, self.room[rows]) for rows in members]


def _tolls(price: float, costs: Array) -> Array:
    """What costs nothing is free even at an infinite price."""
    return np.where(costs > 0, price * costs, 0.0)


def _best_price(rows: _Rows, budget: float) -> tuple[float, _Reply, _Reply]:
    """The price, with best replies to it that are within the budget and beyond it."""
    beyond = rows.reply(0.0)
    if beyond.cost <= budget:
        return 0.0, beyond, beyond
    within = rows.reply(np.inf)
    for _ in range(MAX_CUTS):
        price = max((beyond.loss - within.loss) / (beyond.cost - within.cost), 0.0)
        best = rows.reply(price)
        if not within.cost < best.cost < beyond.cost:
            break
        if best.cost > budget:
            beyond = best
        else:
            within = best
    return price, within, beyond
