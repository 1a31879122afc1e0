"""Programs for a sum that is not expanded."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint
from advsvm.certify.parts import Part
from advsvm.reformulate.forms import positive
from advsvm.reformulate.linked_bounds import with_linked_bounds
from advsvm.reformulate.motion import Budget, Motion, first_budget, side_by_side
from advsvm.reformulate.rule import Moments, Partition, Program
from advsvm.reformulate.scaling import power_of_two
from advsvm.reformulate.simplices import earnings_at_x, simplices
from advsvm.reformulate.tangents import with_tangents
from advsvm.reformulate.terms import budget_term
from advsvm.spec.cones import merge
from advsvm.spec.conic import ConicSet, conic_form
from advsvm.spec.family import Family
from advsvm.spec.interval import Array, Interval
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term

Compiler: TypeAlias = Callable[[Problem, str], Program]
"""The program of a problem in some form, without a reduction."""


class SumProgram(Program):
    """Its ``θ`` has the coefficients of the ``losses`` that stand for the ``parts``.

    The loss of its ``problem`` only lists those. ``exact`` says whether the parts' values add up to
    the worst case.
    """

    def __init__(self, whole: Problem, parts: list[Part], losses: list[Loss], exact: bool) -> None:
        self.parts, self.exact = parts, exact
        theta = cp.hstack([loss.coefficients() for loss in losses])
        offsets = Interval(np.zeros((1, theta.size)))
        listed = Loss(Interval(np.zeros((1, theta.size, 0))), offsets, theta=theta)
        self.problem = whole.with_loss(listed if whole.loss.symbolic else listed.at(theta.value))

    @abstractmethod
    def moments_of_parts(self, z: Array) -> list[Moments]: ...

    def moments(self, z: Array) -> Moments:
        """Those of the first part."""
        return self.moments_of_parts(z)[0]

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        """The whole has no multipliers of its own. It is bounded through its parts."""
        return DualPoint(problem.X)


class JointProgram(SumProgram):
    """The parts' programs side by side. Each one's masses add up to its weight in the sum."""

    def __init__(self, whole: Problem, partition: Partition, compiler: Compiler, form: str) -> None:
        problems = [with_tangents(with_linked_bounds(part)) for part in partition.parts]
        super().__init__(whole, partition.parts, [p.loss for p in problems], partition.exact)
        self.partition = partition
        self.programs = [compiler(_symbolic(problem), form) for problem in problems]
        self._weights = [whole.n * whole.shares[p.rows].sum() / len(p.rows) for p in self.parts]
        self.scaling = self.programs[0].scaling
        maps = [program.cost_map() for program in self.programs]
        self._M = sp.block_diag([M for M, _ in maps], "csr")
        self._offset = np.concatenate([offset for _, offset in maps])
        self.set = _product([program.set for program in self.programs], self._weights)
        if partition.common_mean:
            self._centre = whole.shares @ whole.X
            means = sp.csr_array((self._M @ self._shift_map()).T)
            self._sizes = power_of_two(positive(abs(means).max(axis=1).toarray()))
            means = sp.diags_array(1 / self._sizes) @ means
            self.set = self.set.with_rows(means, np.zeros(len(self._sizes)), "zero")

    def _shift_map(self) -> sp.csr_array:
        """What ``θ`` gains if each term takes a function ``u @ (xbar - centre)`` from the next."""
        blocks = []
        for loss in (part.problem.loss for part in self.parts):
            slopes = sp.kron(np.ones((prod(loss.A.shape[:2]), 1)), sp.eye_array(len(self._centre)))
            offsets = sp.csr_array(np.tile(-self._centre, (prod(loss.b.shape), 1)))
            blocks.append(sp.vstack([slopes, offsets], "csr"))
            blocks[-1].resize((loss.coefficients().size, len(self._centre)))
        T, d = len(blocks), len(self._centre)
        passed = sp.eye_array(T, T - 1) - sp.eye_array(T, T - 1, k=-1)
        return sp.csr_array(sp.block_diag(blocks) @ sp.kron(passed, sp.eye_array(d)))

    def shifts(self, y: Array) -> Array:
        """The affine functions ``(T - 1, d + 1)`` that each term takes from the next."""
        slopes = (y[-len(self._sizes) :] / self._sizes).reshape(len(self.parts) - 1, -1)
        return np.column_stack([slopes, -slopes @ self._centre])

    @property
    def rewrites(self) -> list[str]:
        own = [self.partition.rewrite] + ["share the mean among them"] * self.partition.common_mean
        return list(dict.fromkeys(own + [step for p in self.programs for step in p.rewrites]))

    @property
    def relaxed(self) -> list[str]:
        inner = [what for program in self.programs for what in program.relaxed]
        return list(dict.fromkeys([*self.partition.relaxed, *inner]))

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        return sp.csr_array(self._M), self._offset

    def motion(self) -> Motion:
        parts = [one.motion().with_mass(w) for one, w in zip(self.programs, self._weights)]
        motion = side_by_side(parts)
        if not self.partition.common_mean:
            return motion
        return motion.with_equations(self.set.G[-len(self._sizes) :])

    def moments_of_parts(self, z: Array) -> list[Moments]:
        each = np.split(z, np.cumsum([program.set.G.shape[1] for program in self.programs]))
        return [p.moments(own / w) for p, own, w in zip(self.programs, each, self._weights)]


class SteepestProgram(SumProgram):
    """A simplex for each row and coordinate, beside moves without mass along each piece.

    The moves of a coordinate add up to its length, and the budget bounds the norm of the lengths.
    Under a fixed mean, they also cancel. The columns are those moves in units of the budget.
    """

    def __init__(
        self, whole: Problem, part: Part, ball: Family, terms: list[Term], rewrite: str
    ) -> None:
        super().__init__(whole, [part], [part.problem.loss], exact=False)
        self._rewrite, (n, d), L = rewrite, whole.X.shape, part.problem.loss.count
        moves, lengths = cp.Variable(n * d * L), cp.Variable((n, d))
        total = sp.kron(sp.eye_array(n * d), np.ones((1, L)), "csr")
        constraints = [total @ cp.abs(moves) <= cp.vec(lengths, order="C")]
        self._whole, self._budget = whole, budget_term(terms)
        if whole.parametric:
            ball = replace(ball, sigma=first_budget(whole, float(ball.sigma)))
        self._sigma = ball.sigma
        if ball.kind == "wasserstein":
            constraints.append(cp.sum(_norms(lengths, ball.p)) <= n)
            worth = np.full(n, ball.sigma)
        else:
            constraints += [_norms(lengths, ball.p) <= 1, total @ moves == 0]
            worth = n * whole.shares * np.ravel(ball.sigma)
        self._worth = np.repeat(worth, d * L)
        self.set = simplices(part.problem).beside(conic_form(constraints, [moves]))

    @property
    def rewrites(self) -> list[str]:
        return [self._rewrite]

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        scalar = self.parts[0].problem
        gains = sp.csr_array(sp.diags_array(self._worth) @ scalar.loss.slope_map(scalar.n))
        gains.resize((self.set.G.shape[1] - len(self._worth), gains.shape[1]))
        return earnings_at_x(scalar, gains)

    def motion(self) -> Motion:
        """The moves, which come after as many masses, are in proportion to the budget."""
        budget, count = Budget.of(self._budget, self._whole), self.set.G.shape[1] - len(self._worth)
        return Motion.of_last_columns(self.set, count, (), lambda v: budget.number(v) / self._sigma)

    def moments_of_parts(self, z: Array) -> list[Moments]:
        n, L = self.parts[0].problem.n, self.parts[0].problem.loss.count
        moves = self._worth * z[n * L : 2 * n * L]
        return [Moments(z[: n * L].reshape(n, L), moves.reshape(n, L, 1), np.arange(L))]


def _norms(rows: cp.Variable, p: float) -> cp.Expression:
    if p in (1, 2, np.inf):
        return cp.norm(rows, p, axis=1)
    return cp.hstack([cp.pnorm(rows[i], p, approx=False) for i in range(rows.shape[0])])


def _symbolic(problem: Problem) -> Problem:
    """A program for numbers may have them built in, and then ``θ`` could not change."""
    loss = problem.loss
    if loss.symbolic:
        return problem
    return problem.with_loss(replace(loss, theta=cp.Constant(loss.coefficients())))


def _product(sets: list[ConicSet], scales: list[float]) -> ConicSet:
    starts = np.cumsum([0, *(len(one.h) for one in sets)])
    cones = [replace(c, rows=c.rows + start) for one, start in zip(sets, starts) for c in one.cones]
    G = sp.csr_array(sp.block_diag([one.G for one in sets], "csr"))
    return ConicSet(G, np.concatenate([s * one.h for one, s in zip(sets, scales)]), merge(cones))
