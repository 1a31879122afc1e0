"""From a program's masses and moments to real distributions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.budget import LIMIT_COST, NEGLIGIBLE_ATOM
from advsvm.certify.candidate import Atoms
from advsvm.reformulate.rule import Higher, Moments
from advsvm.reformulate.scaling import Scaling, room_about
from advsvm.solvers.anchors import anchors
from advsvm.solvers.inside import into_cells
from advsvm.solvers.quadrature import Quadrature
from advsvm.solvers.repair import Balance, repair
from advsvm.solvers.spread import spread_each, spread_one, top_up
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.nodes import constant
from advsvm.spec.problem import Problem

ESCAPING_MASS, ESCAPING_DISTANCE = 1e-5, 30
"""An atom stands for mass that escapes in a limit if it is lighter than this, and lies so many
times further out than where its piece takes over. A true optimum has atoms at about twice that."""

JUST_OUTSIDE = 1e-7
"""In steps. An atom that is nearer to an event than this would be on its edge, if it could."""

_INSIDE = 8 * EPS  # a proved box is a little too large, and adding the centre rounds again


@dataclass(frozen=True)
class Recovery:
    """The ways to turn ``moments`` into distributions.

    A solver's errors on a cell are relative to its ``usual_mass`` ``(n, cells)``. ``worth`` is the
    least amount of loss that ``tol`` is relative to.
    """

    problem: Problem
    scaling: Scaling
    moments: Moments
    tol: float
    usual_mass: Array | float = 1.0
    worth: float = 0.0

    def distributions(self, balance: Balance | None = None) -> Iterator[Atoms]:
        """Repaired distributions, the simplest first."""
        problem, scaling = self.problem, self.scaling
        for turn, atoms in enumerate(filter(None, self._drafts())):
            yield mark_limits(problem, scaling, repair(problem, scaling, atoms, balance))
            if balance and not turn:
                yield mark_limits(problem, scaling, self._balanced_by_light_atoms(balance))

    def _balanced_by_light_atoms(self, balance: Balance) -> Atoms:
        """The mass that a limit borrows may have to be made up on pieces that have none."""
        atoms = self._one_for_each_cell(LIMIT_COST * self.tol, needed=True)
        moves = self.scaling.in_steps(atoms.points - self.scaling.centre[:, None])
        light = (atoms.weights > 0) & (np.abs(moves).max(axis=2) < ESCAPING_DISTANCE)
        leverage = 1 / np.sqrt(np.where(light, atoms.weights, 1))
        return repair(self.problem, self.scaling, atoms, replace(balance, leverage=leverage))

    def balanced_by_credit(self, balance: Balance) -> Atoms:
        """Split off a little of each row's heaviest atom for every piece, and balance with those.

        That changes only which piece is credited, and not the distribution. It serves where each
        row has all its mass on one piece, but for atoms that escape and so cannot give up any.
        """
        problem, atoms = self.problem, self._one_for_each_cell(0.0)
        rows, heaviest, L = np.arange(problem.n), atoms.weights.argmax(axis=1), problem.loss.count
        place = atoms.points[rows, heaviest]
        heights = problem.heights(place)
        gaps = heights.max(axis=1, keepdims=True) - heights
        spare = LIMIT_COST * self.tol / (L * (1 + gaps))
        atoms.weights[rows, heaviest] -= spare.sum(axis=1)
        split = Atoms(
            np.hstack([atoms.points, np.repeat(place[:, None], L, axis=1)]),
            np.hstack([atoms.weights, spare]),
            np.hstack([atoms.pieces, np.tile(np.arange(L), (problem.n, 1))]),
            atoms.limit,
        )
        leverage = np.hstack([np.ones_like(atoms.weights), 1 / np.sqrt(spare)])
        return repair(problem, self.scaling, split, replace(balance, leverage=leverage))

    def _drafts(self) -> Iterator[Atoms | None]:
        problem, scaling, moments = self.problem, self.scaling, self.moments
        if moments.higher:
            yield from self._by_quadrature(moments.higher)
            return
        # A little more mass brings a light atom back inside a cone that it was left just outside.
        for cushion in (0.0, LIMIT_COST * self.tol):
            plain = self._one_for_each_cell(cushion)
            yield plain
            host = plain
            if problem.loss.probability:  # its spread needs an atom that earns nothing
                host = self._one_for_each_cell(cushion, needed=self._gaps() > 0)
            yield spread_one(problem, scaling, host, moments)
            if moments.second is not None:
                spreading = self._one_for_each_cell(cushion, self._holds_variance(moments.second))
                yield spread_each(scaling, spreading, moments, self.tol)
            yield top_up(problem, scaling, host)

    def _by_quadrature(self, higher: Higher) -> Iterator[Atoms]:
        plain = self._one_for_each_cell(0.0)
        if higher.monomials.degree == 2:  # a cell then often holds a single atom
            yield plain
        noise = np.broadcast_to(NEGLIGIBLE_ATOM * self.tol * self.usual_mass, plain.weights.shape)
        yield from Quadrature(
            self.problem, self.scaling, self.moments, higher, plain.points, noise, self.tol
        ).drafts()

    def _holds_variance(self, second: Array) -> Array:
        """The cells to which a lift gave a second moment that is more than noise."""
        squares = second if second.ndim == 3 else np.diagonal(second, axis1=2, axis2=3)
        in_steps = self.scaling.in_steps(self.scaling.in_steps(squares))
        return in_steps.max(axis=2) > NEGLIGIBLE_ATOM * self.tol

    def _gaps(self) -> Array:
        """How far each cell's piece is below the best, at the centre."""
        scores = self.problem.heights(self.scaling.centre)
        return scores.max(axis=1, keepdims=True) - scores[:, self.moments.piece]

    def _one_for_each_cell(self, cushion: float, needed: Array | bool = False) -> Atoms:
        """A cell with a move but no mass is a limit. It gets a little mass, far away."""
        scaling, moments = self.scaling, self.moments
        reach = np.abs(scaling.in_steps(moments.move)).max(axis=2)
        noise = NEGLIGIBLE_ATOM * self.tol * self.usual_mass
        occupied = np.all(np.broadcast_to(moments.low <= moments.high, moments.move.shape), axis=2)
        keep = ((moments.mass > noise) | (reach > NEGLIGIBLE_ATOM * self.tol) | needed) & occupied

        # A move within a box needs the mass that makes it at the box's edge.
        edge = np.where(moments.move > 0, moments.high, moments.low)
        at_edge = np.where(np.abs(edge) > scaling.step[:, None], moments.move / edge, 0)
        within_box = at_edge.max(axis=2)
        mass = np.maximum(moments.mass + cushion * self.usual_mass, within_box)
        mass = np.where(keep, np.maximum(mass, self._least_mass(keep)), 0)
        mass[~keep.any(axis=1), 0] = 1
        mass /= mass.sum(axis=1, keepdims=True)

        # Restore any stated mean, which the cells that were dropped helped to keep.
        move = moments.move * keep[..., None]
        move -= mass[..., None] * (move.sum(axis=1) * scaling.means.fixed)[:, None]
        move /= np.where(keep, mass, np.inf)[..., None]
        points = scaling.centre[:, None] + np.where(keep[..., None], self._clipped(move), 0)
        if moments.cells and (moments.cells.winners or moments.higher):
            points = into_cells(self.problem, moments.cells, points[:, :, None], scaling.step)[
                :, :, 0
            ]
        pieces = np.broadcast_to(moments.piece, mass.shape).copy()
        return Atoms(points, mass, pieces, np.zeros(len(mass), bool))

    def _least_mass(self, keep: Array) -> Array:
        """Mass on a piece costs its gap, and all of that may come to a small share of the gain."""
        share = LIMIT_COST * self.tol / np.maximum(keep.sum(axis=1, keepdims=True), 1)
        if self.problem.loss.probability:
            return share * self.usual_mass
        gaps, slopes = self._gaps(), self.problem.loss.slopes().mid[:, self.moments.piece]
        best = self.problem.loss.slope_of(self.moments.piece[gaps.argmin(axis=1)])
        slopes = slopes - (best * self.scaling.means.fixed)[:, None]
        gain = np.abs(np.vecdot(slopes, self.moments.move)).sum(axis=1, keepdims=True)
        gain = self.worth + (self.problem.shares @ gain if self.problem.pooled else gain)
        return share * np.where(gain > 0, gain / (gain + gaps), 1)

    def _clipped(self, move: Array) -> Array:
        """The moves just inside their cells' boxes, or in the middle of one that is too thin."""
        low, high = self.moments.low, self.moments.high

        def margin(edge: Array | float) -> Array:
            rounding = _INSIDE * (np.abs(self.scaling.centre[:, None]) + np.abs(edge))
            return np.where(np.isfinite(edge) & (edge != 0), rounding, 0)

        inner_low, inner_high = low + margin(low), high - margin(high)
        middle = np.add(low, high) / 2
        return np.where(inner_low <= inner_high, np.clip(move, inner_low, inner_high), middle)


def mark_limits(problem: Problem, scaling: Scaling, atoms: Atoms) -> Atoms:
    """Mark the rows on which a little mass moves very far, in a direction that has no end.

    So are those with an atom that stays only just outside an event, since events are closed.
    """
    moves = scaling.in_steps(atoms.points - scaling.centre[:, None])
    light = (atoms.weights > 0) & (atoms.weights < ESCAPING_MASS)
    escapes = light[..., None] & (np.abs(moves) > ESCAPING_DISTANCE)
    if escapes.any():
        takeovers = np.abs(scaling.in_steps(anchors(problem, scaling))).max(axis=2)
        takeover = np.take_along_axis(takeovers, atoms.pieces, axis=1)
        escapes &= np.abs(moves) > ESCAPING_DISTANCE * takeover[..., None]
        low, high = room_about(problem, scaling.centre).hull
        escapes &= np.isinf(np.where(moves > 0, high, low))
    return replace(atoms, limit=escapes.any(axis=(1, 2)) | _just_outside(problem, scaling, atoms))


def _just_outside(problem: Problem, scaling: Scaling, atoms: Atoms) -> Array:
    outside = np.zeros(atoms.weights.shape, bool)
    trees = [c.slack for c in problem.moments] + [problem.loss.features or constant(0.0)]
    for tree in (tree for tree in trees if "indicator" in tree.uses):
        blur = np.broadcast_to(JUST_OUTSIDE * scaling.step[:, None], atoms.points.shape)
        plainly, roughly = problem.on(atoms.points), problem.enclose(Interval(atoms.points, blur))
        for event in (node for node in tree.walk("indicator") if node.op == "indicator"):
            outside |= plainly(event) < roughly(event).high
    return np.any(outside & (atoms.weights > 0), axis=1)
