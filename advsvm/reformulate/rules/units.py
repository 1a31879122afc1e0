"""A bound on ``u = Mδ``, or on ``u = δ / scale``, is a plain bound once the loss is written in u.

Frozen columns drop out. The prices are the same in both problems, and the mean's multiplier and the
moves are carried back by the change of variables.

Accepts a fixed mean with a bound on a norm, a variance or a covariance, or a type-1 Wasserstein
ball, in any units. Emits the plain family round the origin, for the rules that follow. Exact.
"""

from dataclasses import replace
from functools import cached_property, partial

import cvxpy as cp
import numpy as np

from advsvm.certify.candidate import Candidate, DualPoint, known
from advsvm.certify.checker import row_multipliers
from advsvm.reformulate.coordinates import Coordinates
from advsvm.reformulate.families import FamilyRule, Groups, Spec
from advsvm.reformulate.norm_bounds import NormBound
from advsvm.reformulate.prices import dual_point, multiplier_of
from advsvm.reformulate.rule import NUMBERS_AT_ONCE, Formula, Reduction
from advsvm.spec.adversary import E, outer
from advsvm.spec.interval import Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import symbolic

MOST_IN_PROGRAM = 2**13
"""A covariance ends in a program with a matrix for each row and piece: so many entries in all."""

FEW_ROWS = 8
"""Reading a spec costs about as much as one row of a small general program. For fewer rows than
this, it is read only if it looks as if this rule will accept it."""


class ChangeOfUnits(FamilyRule):
    keeps_rows = allows_formula = True

    def refusal(self) -> str | None:
        loss = self.whole.loss
        worth_reading = self.form != "auto" or self.whole.n >= FEW_ROWS or _looks_plain(self.whole)
        bound = self.norm if loss.is_max_affine and self.whole.moments and worth_reading else None
        if bound and bound.kind in ("square", "covariance", "wasserstein"):
            return None
        if bound and bound.kind == "norm":
            shared_slopes = loss.A.shape[0] == 1 and not bound.coordinates.by_row
            if shared_slopes or loss.count <= 2:
                return None
        return (
            "a maximum of affine pieces under a fixed mean and one bound on E‖u‖, E‖u‖² or E uuᵀ, "
            "or under a pooled bound on E‖u‖, where u is δ scaled, mapped or with frozen columns"
        )

    def rows_at_once(self) -> int:
        assert self.norm
        pieces, d = self.whole.loss.count, self.whole.d
        if self.norm.kind != "covariance":
            return super().rows_at_once()
        return min(
            NUMBERS_AT_ONCE // (pieces * d**2), MOST_IN_PROGRAM // (pieces * min(pieces, d) ** 2)
        )

    def apply(self, problem: Problem) -> Reduction | Formula:
        spec = self.spec_on(problem)
        if spec.norm is None:  # these rows alone may read as something else
            return Formula(lambda tol: Candidate())
        whole = self._plain_whole if spec is self.spec and spec.shared else None
        plain = _plain_problem(problem, spec.norm, whole)
        back = partial(_back, problem, spec, plain)
        return Reduction(plain, back, "change the variables", whole=whole)

    @cached_property
    def _plain_whole(self) -> Problem:
        assert self.norm
        return _plain_problem(self.whole, self.norm)


def _plain_problem(problem: Problem, bound: NormBound, whole: Problem | None = None) -> Problem:
    """It shares its constraints with any ``whole`` of which it is a part."""
    loss = _plain_loss(problem, bound.coordinates)
    shape = loss.A.shape[2:]
    by_row = bound.kind != "covariance" and len(bound.sigma) > 1
    data = bound.sigma if by_row else None
    spelled = partial(_plain_constraints, bound)
    constraints = whole.constraints if whole else symbolic(spelled, shape, data)
    origin = np.zeros((problem.n, *shape))
    return Problem(constraints, loss, shape, origin, data, problem.weights, problem.names)


def _plain_loss(problem: Problem, coordinates: Coordinates) -> Loss:
    """A hinge stays one if it can, so that its rows still share the slopes of the classes."""
    loss = problem.loss
    if coordinates.by_row:
        slopes = coordinates.slopes(loss.slopes().mid)
        return Loss(Interval(slopes), Interval(loss.heights(problem.X)))
    slopes, offsets = coordinates.slopes(loss.A.mid), Loss.heights(loss, problem.X)
    return replace(loss, A=Interval(slopes), b=Interval(offsets), written=None, whole=None)


def _plain_constraints(
    bound: NormBound, u: cp.Expression, origin: cp.Expression, sigma: cp.Expression | None
) -> list[cp.Constraint]:
    """The bound comes last. It stays an equation if it was one."""
    written, move = bound.slack.constraint, u - origin
    if bound.kind == "covariance":
        moment, S = E(outer(move)), (bound.sigma + bound.sigma.T) / 2
        return [E(u) == origin, moment == S if written.relation == "==" else moment << S]
    size = cp.sum_squares(move) if bound.kind == "square" else cp.norm(move, bound.p)
    moment, limit = E(size, written.pooled), bound.sigma[0] if sigma is None else sigma
    budget = moment == limit if written.relation == "==" else moment <= limit
    return [budget] if written.pooled else [E(u) == origin, budget]


def _back(problem: Problem, spec: Spec, plain: Problem, found: Candidate, tol: float) -> Candidate:
    assert spec.norm
    atoms, dual = found.atoms, found.dual
    if atoms:
        atoms = replace(
            atoms, points=problem.X[:, None] + spec.norm.coordinates.moves(atoms.points)
        )
    return Candidate(atoms, dual and _dual_back(problem, spec, plain, dual))


def _dual_back(problem: Problem, spec: Spec, plain: Problem, dual: DualPoint) -> DualPoint:
    bound = spec.norm
    assert bound
    groups = spec.groups(problem) if dual.by_group else Groups.each_row(problem.n)
    *mean, price = (prices[groups.first] for prices in row_multipliers(plain, dual).values())
    beta = bound.coordinates.slopes_back(known(mean[0])) if mean else None
    if bound.kind == "covariance":
        multiplier = price / bound.slack.charges[0].weight.values[0, 0]
    else:
        multiplier = multiplier_of(bound.slack, price, bound.sigma[:, None, None])
    multipliers = {bound.slack.constraint: multiplier}
    return dual_point(
        spec, problem.X, groups.slopes(problem), multipliers, beta, by_group=groups.shared
    )


def _looks_plain(problem: Problem) -> bool:
    """Each row's own moments are about ``x``, one is not linear, and no support but equations."""
    own = [c for c in problem.moments if not c.pooled]
    about_x = all("x" in c.slack.uses for c in own)
    one_bound = sum(c.curved for c in own) == 1
    no_box = all(c.relation == "==" for c in problem.support)
    return not own or (about_x and one_bound and no_box)
