"""Multipliers shared by all rows: the value is the plain loss plus one penalty.

Accepts a fixed mean with moments of degree one in ``δ``, a support that is a cone in ``δ``, and
slopes that all rows share. A little mass can then move far at no cost in the offsets, so the
penalty is the worst case of the loss with no offsets, on one row. Emits that problem or, if the
loss has variables, its program beside a simplex for each row. Exact.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import LIMIT_COST
from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.reformulate.motion import Motion, side_by_side
from advsvm.reformulate.relaxation import is_convex
from advsvm.reformulate.rule import Moments, Program, Reduction, Rule
from advsvm.reformulate.rules.general import General
from advsvm.reformulate.simplices import earnings_at_x, simplices
from advsvm.reformulate.terms import term_scaling
from advsvm.spec.interval import Array, Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import homogeneous, term

_REWRITE = "share the multipliers among the rows"


class Shared(Rule):
    forms = ("reduced", "auto")
    takes_templates = True

    def refusal(self) -> str | None:
        loss = self.whole.loss
        # One row without offsets is the penalty itself.
        pays = (
            self.form == "reduced"
            or self.whole.n > 1
            or loss.symbolic
            or loss.b.mid.any()
            or self.whole.X.any()
        )
        if (
            pays
            and loss.is_max_affine
            and loss.A.shape[0] == 1
            and homogeneous(self.whole)
            and is_convex(self.whole)
        ):
            return None
        return "slopes that all rows share, under a fixed mean and moments of degree one in δ"

    def apply(self, problem: Problem) -> Program | Reduction:
        if problem.loss.symbolic:
            return _SharedProgram(problem, self._penalty)
        scores = problem.loss.heights(problem.X)
        back = partial(_on_rows, problem, scores)
        return Reduction(self._penalty, back, _REWRITE, problem.shares @ scores.max(axis=1))

    @cached_property
    def _penalty(self) -> Problem:
        """The same object for all rows, so that it is solved once."""
        one, loss = self.whole.take(np.zeros(1, int)), self.whole.loss
        return replace(
            one, X=0 * one.X, names=None, loss=Loss(loss.A, Interval(np.zeros((1, loss.count))))
        )


def _on_rows(problem: Problem, scores: Array, unit: Candidate, tol: float) -> Candidate:
    atoms = unit.atoms and far_atoms(problem, scores, unit.atoms, tol)
    return Candidate(atoms, unit.dual and _dual_on_rows(problem, unit.dual))


def _dual_on_rows(problem: Problem, unit: DualPoint) -> DualPoint:
    """A hinge's slopes are those of the penalty less the label's, which the mean cancels."""
    loss = problem.loss
    mean = next(t for c in problem.moments if (t := term(c, problem)) and t.role == "mean")
    shifts = loss.take(loss.groups(problem.n)[0]).slopes().mid[:, :1] - loss.A.mid[:, :1]
    price = unit.multipliers.get(mean.constraint, 0) + shifts / mean.factor[0]
    return replace(
        unit,
        centre=problem.X,
        multipliers=unit.multipliers | {mean.constraint: price},
        by_group=True,
    )


def far_atoms(problem: Problem, scores: Array, unit: Atoms, tol: float) -> Atoms:
    """Make the moves of a distribution at the origin from each row, and leave the rest at ``x``.

    Taking a share of an atom's mass that many times further keeps every moment of degree one.
    Mass on a piece that is not the row's best costs the difference, so it gets a small share.
    """
    held = (unit.weights > 0).any(axis=0)
    moves, weights, pieces = unit.points[:, held], unit.weights[:, held], unit.pieces[:, held]
    A = problem.loss.A.mid
    slopes = np.take_along_axis(A - A[:, :1], pieces[..., None], axis=1)
    gain = np.vecdot(weights, np.vecdot(slopes, moves))[:, None]
    gaps = scores.max(axis=1, keepdims=True) - np.take_along_axis(scores, pieces, axis=1)
    allowed = LIMIT_COST * tol * gain / 4
    share = np.where((gaps > allowed) & (gain > 0), allowed / gaps, 1.0)
    rest = np.vecdot(weights, 1 - share)[:, None]
    return Atoms(
        np.hstack([problem.X[:, None] + moves / share[..., None], problem.X[:, None]]),
        np.hstack([weights * share, rest]),
        np.hstack([np.broadcast_to(pieces, share.shape), scores.argmax(axis=1)[:, None]]),
        ((share < 1) & moves.any(axis=2)).any(axis=1) | unit.limit,
    )


class _SharedProgram(Program):
    """The moves are summed over the rows, as the masses are, so that all multipliers are alike."""

    def __init__(self, problem: Problem, penalty: Problem) -> None:
        self.problem, self.unit = problem, General(penalty, "cone", None).apply(penalty)
        self.set = simplices(problem).beside(replace(self.unit.set, h=problem.n * self.unit.set.h))
        self.scaling = term_scaling(problem, self.unit.scaling.step)

    @property
    def rewrites(self) -> list[str]:
        return [_REWRITE, *self.unit.rewrites]

    @property
    def relaxed(self) -> list[str]:
        return self.unit.relaxed

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        loss = self.problem.loss
        slopes = Loss(loss.A, loss.b).slope_map(1)
        return earnings_at_x(self.problem, self.unit.cost_map()[0][:, : slopes.shape[0]] @ slopes)

    def motion(self) -> Motion:
        masses = Motion.still(simplices(self.problem))
        return side_by_side([masses, self.unit.motion().with_mass(self.problem.n)])

    def moments(self, z: Array) -> Moments:
        n, L, d = self.problem.n, self.problem.loss.count, self.problem.d
        inner, move = self.unit.moments(z[n * L :] / n), np.zeros((L, d))
        np.add.at(move, inner.piece, inner.move[0])
        return Moments(z[: n * L].reshape(n, L), np.broadcast_to(move, (n, L, d)), np.arange(L))

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        unit = self.unit.dual_point(self.unit.problem, y[-len(self.unit.set.h) :])
        return _dual_on_rows(problem, unit)
