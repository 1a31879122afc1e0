"""Certify a given solution of a compiled program and of its dual, without solving another."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy.sparse as sp

from advsvm.certify.balance import bound_on_all_decisions
from advsvm.certify.candidate import Atoms, Candidate, DualPoint
from advsvm.certify.checker import mean_bounds
from advsvm.certify.dual_cones import inside_dual
from advsvm.certify.ridge import Ridge
from advsvm.reformulate.planner import Compiled
from advsvm.solvers.atoms import Recovery
from advsvm.solvers.polish import corrected, on_face
from advsvm.solvers.repair import Balance
from advsvm.solvers.tally import Tally
from advsvm.spec.decisions import Decisions
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem


@dataclass(frozen=True)
class Solution:
    """A point ``z`` and a dual point ``y``, for the ``problem`` with numbers in its loss.

    The solver saw the loss in this ``unit``, and so ``y`` is that many times too small.
    """

    compiled: Compiled
    problem: Problem
    z: Array | None
    y: Array | None
    tol: float
    unit: float = 1.0

    @property
    def _inner(self) -> Problem:
        return self.compiled.problem if self.compiled.reductions else self.problem

    def bound_worst_case(self) -> Tally:
        """Both bounds on the worst case of this loss."""
        tally = self.bound_from_above()
        with np.errstate(all="ignore"):
            for atoms in self._recovery(worth=0.0).distributions() if self.z is not None else ():
                tally.offer(
                    np.arange(self.problem.n), self.compiled.back(Candidate(atoms), self.tol)
                )
                if not len(tally.open_rows()):
                    break
        return tally

    def bound_from_above(self, goal: float = -np.inf) -> Tally:
        """The best upper bound that the dual point gives, or the first that reaches the goal."""
        tally, rows = Tally(self.problem, self.tol), np.arange(self.problem.n)
        tally.relaxed = self.compiled.program.relaxed
        with np.errstate(all="ignore"):
            for candidate in self._dual_candidates():
                tally.offer(rows, candidate)
                if mean_bounds(self.problem, tally.bounds)[1] <= goal:
                    break
        return tally

    def bound_all_decisions(
        self,
        decisions: Decisions,
        prices: Array,
        above: Tally,
        goal: float,
        basis: sp.csr_array | None = None,
        target: Array | None = None,
        ridge: Ridge | None = None,
    ) -> tuple[float, float]:
        """A bound on the worst case of every decision, and its residual. It stops at the ``goal``.

        The distribution is balanced along the ``basis`` of coefficients, by default the decisions'.
        Its slopes along them are aimed at the ``target``, by default what the ``prices`` cancel.
        With a ``ridge``, the bound includes that penalty.
        """
        if self.z is None:
            return -np.inf, 0.0
        problem = self.problem
        basis = decisions.matrix if basis is None else basis
        to_theta = problem.loss.credit_map(problem.n)
        best = -np.inf, 0.0
        with np.errstate(all="ignore"):
            prices = inside_dual(decisions.limits, prices[None])[0]
            if target is None:
                target = decisions.limits.G.T @ prices if len(prices) else np.zeros(basis.shape[1])
            balance = Balance(sp.csr_array((to_theta @ basis).T), target)
            for atoms in self._balanced(balance, ridge):
                found = bound_on_all_decisions(
                    problem, decisions, atoms, prices, above.multipliers, self.tol, ridge
                )
                best = max(best, found)
                if best[0] >= goal:
                    break
        return best

    def _balanced(self, balance: Balance, ridge: Ridge | None) -> Iterator[Atoms]:
        """Under a ridge there may be no row on its margin, and so none whose mass is divided."""
        recovery = self._recovery(worth=1.0)
        yield from islice(recovery.distributions(balance), _MOST_DISTRIBUTIONS)
        if ridge:
            yield recovery.balanced_by_credit(balance)

    def atoms(self) -> Atoms:
        """The simplest distribution that the point suggests."""
        if self.z is None:
            return Atoms.at(self.problem.X)
        with np.errstate(all="ignore"):
            return next(self._recovery(worth=1.0).distributions())

    def _recovery(self, worth: float) -> Recovery:
        assert self.z is not None
        program = self.compiled.program
        return Recovery(
            self._inner, program.scaling, program.moments(self.z), self.tol, worth=worth
        )

    def _dual_candidates(self) -> Iterator[Candidate]:
        program, inner = self.compiled.program, self._inner

        def back(y: Array) -> Candidate:
            dual = program.dual_point(inner, program.set.into_dual(y) * self.unit)
            return self.compiled.back(Candidate(dual=dual), self.tol)

        if self.y is not None:
            yield back(self.y)
            M, offset = self.compiled.cost_map
            cost = (M @ inner.loss.coefficients() + offset) / self.unit
            yield back(corrected(program.set, cost, self.y))
            yield back(on_face(program.set, cost, self.y))
        yield Candidate(dual=DualPoint(self.problem.X))


_MOST_DISTRIBUTIONS = 5  # each is repaired on all rows at once
