"""One worst case in a user's problem, and what the checker proves of it at a solver's answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.certificate import Certificate
from advsvm.certify.minorant import minorant
from advsvm.certify.reading import misread, stays_below
from advsvm.certify.results import WorstCase
from advsvm.decisions.epigraphs import Epigraph, of_constant, of_expected_loss, of_minorant
from advsvm.reformulate.planner import Compiled, compile_problem
from advsvm.reformulate.sums import SumProgram
from advsvm.solvers.atoms import Recovery
from advsvm.solvers.evaluation import conclude, evaluate
from advsvm.solvers.options import Options
from advsvm.solvers.repair import Balance
from advsvm.solvers.solution import Solution
from advsvm.solvers.sums import problem_below
from advsvm.solvers.tally import Tally
from advsvm.spec.conic import conic_form
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.trees import substituted

MOST_BALANCED = 5
"""So many distributions are balanced, each on all rows at once."""

FINEST_SHARE = 1e-2
"""Of ``tol``, for a worst case that is evaluated afresh. Less would only use up its retries."""


def variables_of(problem: Problem) -> list[cp.Variable]:
    """The user's variables in the loss."""
    return [] if problem.loss.theta is None else problem.loss.theta.variables()


@dataclass(frozen=True, eq=False)
class Term:
    """``factor`` times the worst case of the ``written`` problem.

    It is a function of ``v``, the entries of the ``variables``, among which are all of its own.
    """

    written: Problem
    form: str
    variables: Sequence[cp.Variable]
    factor: int = 1

    @cached_property
    def compiled(self) -> Compiled:
        problem = self.written if variables_of(self.written) else _at_values(self.written)
        return compile_problem(problem, self.form)

    @cached_property
    def to_theta(self) -> sp.csr_array:
        """The matrix that takes ``(v, 1)`` to the coefficients of the compiled loss."""
        theta = self.compiled.problem.loss.coefficients()
        copy, plain = cp.Variable(theta.size), [cp.Variable(v.shape) for v in self.variables]
        definition = substituted(copy == theta, dict(zip(map(id, self.variables), plain)))
        equations = conic_form([definition], [copy, *plain])
        # Each entry of the copy occurs in one equation, which gives its value in terms of v.
        own = equations.G[:, : copy.size].tocsc()
        rest = sp.hstack([equations.G[:, copy.size :], sp.csr_array(equations.h[:, None])], "csr")
        return sp.csr_array(sp.diags_array(-1 / own.data) @ rest[own.indices])

    @cached_property
    def cost(self) -> tuple[sp.csr_array, Array]:
        """The cost of the compiled program is this matrix times ``v``, plus this constant."""
        M, offset = self.compiled.cost_map
        mapped = sp.csr_array(M @ self.to_theta)
        return mapped[:, :-1], mapped[:, [-1]].toarray()[:, 0] + offset

    @property
    def rows(self) -> int:
        return self.compiled.problem.n

    @property
    def is_sum(self) -> bool:
        """Whether this is a long sum with decisions in it, which has no pieces to credit."""
        return isinstance(self.compiled.program, SumProgram) and bool(variables_of(self.written))

    @property
    def has_tangents(self) -> bool:
        return self.compiled.whole.d > self.written.d

    def below(self, z: Array) -> "Term":
        """For a long sum, an ordinary term below it, if the adversary's point ``z`` shows one."""
        program = self.compiled.program
        if not (self.is_sum and isinstance(program, SumProgram)):
            return self
        found = problem_below(self.written, program, z)
        return self if found is None else Term(found[0], "auto", self.variables, found[1])


@dataclass(frozen=True, eq=False)
class Saddle:
    """A term's part of a solver's answer. Its methods read the variables' current values.

    Attributes
    ----------
    z, y
        The adversary's point in the compiled program, and a dual point.
    goal
        An upper bound on the term that would be good enough.
    size, price, allowed
        The term's usual size, what it costs the objective, and an error in it that the whole
        problem can afford.
    slope
        The slope in ``v`` of the expected loss, with which no decision does better than the answer.
    """

    term: Term
    z: Array
    y: Array
    goal: float
    size: float
    price: float
    allowed: float
    slope: Array

    def upper_bound(self, options: Options) -> Certificate:
        """A certificate of the worst case, from the dual point if that is good enough."""
        term = self.term
        if isinstance(term.compiled.program, SumProgram) or term.has_tangents:
            return self._evaluated(options).certificate
        tally = self._from_dual_point(options)
        found = conclude(tally.problem, [tally])[0]
        if found.upper <= self.goal:
            return found
        afresh = self._evaluated(options).certificate
        return afresh if afresh.upper <= found.upper else found

    def relaxations(self, options: Options) -> Iterator[Epigraph | None]:
        """Functions below the term, each from one distribution, or None where that proves nothing.

        A long sum has no pieces to credit, and the atoms of tangents are hard to recover. For
        those, the worst case at the current decision offers its distribution.
        """
        term = self.term
        if not variables_of(term.written):
            yield of_constant(self._evaluated(options).certificate, len(self.slope))
            return
        if term.is_sum or term.has_tangents:
            yield of_expected_loss(term.written, self._evaluated(options), term.variables)
        if not term.is_sum:
            yield from self._from_adversarys_point(options)

    def _from_adversarys_point(self, options: Options) -> Iterator[Epigraph | None]:
        term, written = self.term, _at_values(self.term.written)
        if misread(written, None):
            return
        above, program = self._from_dual_point(options), term.compiled.program
        problem, share = above.problem, self.allowed / self.size
        recovery = Recovery(
            problem, program.scaling, program.moments(self.z), share, worth=self.size
        )
        slopes = sp.csr_array((problem.loss.credit_map(problem.n) @ term.to_theta[:, :-1]).T)
        own = np.flatnonzero(abs(slopes).sum(axis=1))
        plain = recovery.distributions()
        balanced = recovery.distributions(Balance(slopes[own], self.slope[own]))
        for atoms in chain(islice(plain, 1), islice(balanced, MOST_BALANCED), plain):
            if term.has_tangents and not stays_below(problem, written, atoms):
                return
            found = minorant(problem, term.to_theta, atoms, above.multipliers, options.tol)
            yield of_minorant(found) if found else None

    def _from_dual_point(self, options: Options) -> Tally:
        compiled = self.term.compiled
        solution = Solution(compiled, _at_values(compiled.whole), None, self.y, options.tol)
        return solution.bound_from_above(self.goal)

    def _evaluated(self, options: Options) -> WorstCase:
        tol = max(self.allowed / self.size / 2, FINEST_SHARE * options.tol)
        return evaluate(_at_values(self.term.written), replace(options, tol=tol))


def _at_values(problem: Problem) -> Problem:
    return problem.with_loss(problem.loss.numeric())
