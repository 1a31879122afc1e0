"""The lower bound: the expected loss of any distribution that meets the constraints as written."""

from dataclasses import dataclass

import numpy as np

from advsvm.certify.budget import CANCELLATION, POINT_ROUNDING
from advsvm.certify.candidate import Atoms, known
from advsvm.certify.dual_cones import least_eigenvalue
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.rational import RationalEvaluator, is_rational
from advsvm.spec.tracing import Constraint

EXACT_ATOMS = 64
"""So many atoms at an event's edge are placed in rational arithmetic. The rest stay in doubt."""


@dataclass(frozen=True)
class Lower:
    """Arrays ``(n,)``, of which those of a pooled problem count only together.

    Attributes
    ----------
    value
        At most the expected loss, or ``-inf`` if the distribution does not meet the spec.
    residual
        How far the distribution is from meeting it: zero if it provably does, and infinite if it
        leaves the support.
    change
        The mean change in the loss over the distribution's own moves.
    """

    value: Array
    residual: Array
    change: Array


@dataclass(frozen=True)
class Violation:
    """How far each entry of a slack is from its cone: ``surely``, and ``possibly`` by rounding."""

    surely: Array
    possibly: Array


def violation(c: Constraint, slack: Interval) -> Violation:
    """For a matrix inequality, what its diagonal lacks. Outside a function's domain, infinite."""
    if c.semidefinite:
        k = c.slack.shape[0]
        terms = (np.abs(slack.mid) + slack.radii / EPS)[..., :: k + 1]
        terms = np.where(terms > 0, terms, 1)
        least = least_eigenvalue(slack.reshape(*slack.shape[:2], k, k), np.sqrt(terms))
        # A line of exact zeros, as that of a coordinate with no variance, lacks nothing.
        lines = slack.magnitude.reshape(*slack.shape[:2], k, k) != 0
        terms = terms * (lines.any(axis=-1) | lines.any(axis=-2))
        diagonal = (terms[..., None] * np.eye(k)).reshape(slack.shape)
        surely, possibly = (
            np.maximum(-end, 0)[..., None] * diagonal for end in (least.high, least.low)
        )
    else:
        short = abs(slack) if c.relation == "==" else -slack
        surely, possibly = np.maximum(short.low, 0), np.maximum(short.high, 0)
    unknown = np.isnan(possibly)
    return Violation(np.where(unknown, np.inf, surely), np.where(unknown, np.inf, possibly))


class Measurement:
    """The constraints and the loss as written, on one distribution for each row."""

    def __init__(self, problem: Problem, atoms: Atoms) -> None:
        self.problem, self.points = problem, atoms.points
        self.held = atoms.weights > 0
        given = Interval(atoms.weights)
        self.mass = given.sum(axis=1, keepdims=True)
        self.weights = given / self.mass
        self.improper = ~(atoms.weights >= 0).all(axis=1) | ~np.isfinite(atoms.points).all(
            axis=(1, 2)
        )
        self._events = self._settled_events()
        self._exactly = problem.enclose(self.points, self.weights).knowing(self._events)
        self._roughly: IntervalEvaluator | None = None
        self._violations: dict[Constraint, Violation] = {}

    @classmethod
    def of_points(cls, problem: Problem, points: Array) -> "Measurement":
        """For ``points`` ``(m, d)`` of a problem with one row."""
        each = np.ones((1, len(points)))
        return cls(problem, Atoms(points[None], each, 0 * each, np.zeros(1, bool)))

    def supported(self) -> Array:
        """Which atoms ``(n, m)`` lie in the support."""
        inside = np.ones(self.held.shape, bool)
        for c in self.problem.support:
            inside &= ~self.violation(c).surely.any(axis=2)
        return inside

    def violation(self, c: Constraint) -> Violation:
        """A mean or an equation of the support may also miss by the rounding of the points."""
        if c not in self._violations:
            found = violation(c, self._exactly.flat(c.slack))
            if found.surely.any() and (c.slack.affine if c.moments else c.has_equation):
                if self._roughly is None:
                    points = Interval.rounded(self.points, POINT_ROUNDING)
                    self._roughly = self.problem.enclose(points, self.weights)
                found = Violation(violation(c, self._roughly.flat(c.slack)).surely, found.possibly)
            self._violations[c] = found
        return self._violations[c]

    def residual(self, c: Constraint) -> Array:
        """The second allowance: a moment's violation, relative to how much it varies by atom.

        The support is allowed only the rounding of its own slack, since the loss may jump there.
        """
        found, counted = self.violation(c), True if c.moments else self.held[..., None]
        residual = np.where(found.possibly > 0, CANCELLATION, 0.0)
        if found.surely.any():
            size = self._spread(c) if c.moments else 0.0
            residual = np.where(
                found.surely > 0, np.maximum(found.surely / size, residual), residual
            )
        return np.where(counted, np.where(np.isnan(residual), np.inf, residual), 0).max(axis=(1, 2))

    def worst_residual(self) -> Array:
        worst = np.where(self.improper, np.inf, np.maximum(abs(self.mass - 1).low[:, 0], 0))
        for c in self.problem.constraints:
            worst = np.maximum(worst, self.residual(c))
        return np.where(np.isnan(worst) | self.on_an_edge().any(axis=1), np.inf, worst)

    def on_an_edge(self) -> Array:
        """The atoms ``(n, m)`` that may be on either side of an event in a moment."""
        doubtful = np.zeros(self.held.shape, bool)
        for happens in self._events.values():
            doubtful = doubtful | (happens.radii > 0)
        return doubtful & self.held

    def _settled_events(self) -> dict[Node, Interval]:
        """The events in the moments. Where rounding leaves a doubt, rational arithmetic decides."""
        trees = [c.slack for c in self.problem.moments if "indicator" in c.slack.uses]
        events = {n for tree in trees for n in tree.walk("indicator") if n.op == "indicator"}
        settled = {}
        for event in events:
            found = self.problem.enclose(self.points)(event)
            mid, radius = found.mid.copy(), found.radii.copy()
            doubtful = (radius > 0) & self.held & is_rational(event)
            for row, atom in np.argwhere(doubtful)[:EXACT_ATOMS]:
                mid[row, atom], radius[row, atom] = self._rational(event, row, atom)[0], 0
            settled[event] = Interval(mid, radius)
        return settled

    def _rational(self, node: Node, row: int, atom: int) -> Array:
        one = self.problem.take(np.array([row]))
        return RationalEvaluator(one.leaves(self.points[row, atom][None, None])).flat(node)[0, 0]

    def at_each_atom(self, c: Constraint) -> Array:
        """A constraint's slack ``(n, m, size)``, if all the mass were on one atom."""
        return self.problem.enclose(self.points).knowing(self._events).flat(c.slack).mid

    def discount(self, multipliers: dict[Constraint, Array]) -> Array:
        """What the multipliers say that any violation is worth. It only lowers the bound."""
        worth = np.zeros(self.problem.n)
        for c in self.problem.moments:
            if c in multipliers:
                prices = np.abs(known(multipliers[c]))[:, :1]
                worth = worth + np.vecdot(prices, self.violation(c).possibly)[:, 0]
        return worth

    def earned(self) -> Array:
        """The pieces at each atom ``(n, m, L)`` from below, or ``-inf`` outside their regions."""
        scores = self.problem.pieces_at(self.points)
        if not self.problem.loss.probability:
            return scores.mid - scores.radius
        heights = np.broadcast_to(self.problem.loss.b.low[:, None], scores.shape)
        pays = heights > 0  # a probability is at least zero everywhere
        for region in self.problem.loss.regions:
            outside = self._misses(region.constraint, pays @ region.binds) @ region.binds.T
            heights = np.where(outside & pays, -np.inf, heights)
        return heights

    def _misses(self, edge: Constraint, matters: Array) -> Array:
        """Which entries of a region's constraint each atom is not known to meet.

        A probability jumps at a region's edge, so an inequality gets no allowance for rounding.
        """
        found = self.violation(edge)
        if edge.relation == "==":
            return found.surely > 0
        misses = (found.possibly > 0) & matters
        doubtful = (misses & (found.surely == 0)).any(axis=2) & self.held
        if doubtful.any() and is_rational(edge.slack) and not edge.semidefinite:
            for row, atom in np.argwhere(doubtful)[:EXACT_ATOMS]:
                misses[row, atom] = ~(self._rational(edge.slack, row, atom) >= 0)
        return misses

    def _spread(self, c: Constraint) -> Array:
        weights = self.weights.mid[:, None]
        each = self.problem.on(self.points).flat(c.slack)
        at_mean = self.problem.on(weights @ self.points).flat(c.slack)
        spread = weights @ np.where(self.held[..., None], np.abs(each - at_mean), 0)
        if c.pooled:  # rows that keep their mean may still have moved it from x
            moved = np.abs(at_mean - self.problem.on(self.problem.X[:, None]).flat(c.slack))
            spread = np.tensordot(self.problem.shares, spread + np.nan_to_num(moved), 1)[None]
        return spread


def lower_bound(
    problem: Problem, atoms: Atoms, multipliers: dict[Constraint, Array], tol: float
) -> Lower:
    """A distribution whose residual exceeds ``tol`` proves nothing."""
    with np.errstate(all="ignore"):
        measured = Measurement(problem, atoms)
        residual = measured.worst_residual()
        losses = np.where(measured.held, measured.earned().max(axis=2), 0)
        value = (measured.weights.dot(losses) - measured.discount(multipliers)).low
        if problem.loss.probability:  # a probability is not negative, however it is rounded
            value = np.maximum(value, problem.loss.b.low.min(axis=1))
        met = (residual <= tol) & np.isfinite(value)
        if problem.pooled:
            met = np.full_like(met, met.all())
        change = (
            np.ones(problem.n) if problem.loss.probability else _mean_change(problem, atoms, losses)
        )
        return Lower(np.where(met, value, -np.inf), residual, np.where(met, change, 0))


def _mean_change(problem: Problem, atoms: Atoms, losses: Array) -> Array:
    """Moves start at ``x``, or at the mean if the spec keeps the adversary away from ``x``."""

    def from_start(start: Array) -> Array:
        before = problem.heights(start).max(axis=1, keepdims=True)
        return np.vecdot(atoms.weights, np.abs(losses - before))

    change = from_start(problem.X)
    mean = (atoms.weights[:, None] @ atoms.points)[:, 0]
    spread = from_start(mean)
    doubtful = change > 2 * spread
    if doubtful.any():
        doubtful &= Measurement(problem, Atoms.at(problem.X)).worst_residual() > CANCELLATION
    return np.where(doubtful, spread, change)
