"""The primal and the dual as plain CVXPY problems."""

from dataclasses import dataclass, replace
from functools import cached_property

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from advsvm.api.risk import warn_of_fixed_parameters
from advsvm.api.sweeps import Sweep
from advsvm.certify.budget import NEGLIGIBLE_ATOM, PROGRAM_ACCURACY, ROW_GAP
from advsvm.certify.certificate import Certificate, cause, judge, warn_unless_ok
from advsvm.certify.checker import scale_of
from advsvm.certify.reading import stays_below
from advsvm.display import Report
from advsvm.errors import SolveError, TooLarge
from advsvm.memory import within_memory
from advsvm.reformulate.planner import compile_problem
from advsvm.reformulate.sizes import CVXPY, Size, check_program
from advsvm.reformulate.sums import SumProgram
from advsvm.solvers.backend import solve
from advsvm.solvers.diagnosis import refuse_empty, unbounded_rows
from advsvm.solvers.evaluation import conclude, evaluate
from advsvm.solvers.options import FINEST, Options, SolverOptions, checked
from advsvm.solvers.solution import Solution
from advsvm.solvers.sums import problem_below
from advsvm.solvers.tally import Tally
from advsvm.solvers.variables import restored
from advsvm.spec.adversary import Adversary
from advsvm.spec.bounds import at_current_values, pose_template
from advsvm.spec.cones import merge
from advsvm.spec.decisions import Decisions
from advsvm.spec.interval import Interval
from advsvm.spec.problem import Problem

_FOUND = (cp.OPTIMAL, cp.OPTIMAL_INACCURATE, cp.USER_LIMIT)
_WRONG_TANGENTS = "advsvm's tangents rise above the loss as written. Please report this."


def compile(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
) -> "Programs":
    """The adversary's maximum and the multipliers' minimum, as CVXPY problems.

    The arguments are those of ``worst_case``, but ``form`` cannot be ``"direct"``. With CVXPY
    variables in the loss, the dual minimises over them too: it is the training program. A bound on
    a moment may be a ``cp.Parameter``, which both programs then follow as DPP problems.

    Examples
    --------
    >>> import advsvm as adv
    >>> programs = compile(adv.hinge([1, 2], +1), adv.MeanSquare(0.3), [0.5, 0.2], form="lmi")
    >>> programs.solve().ok, round(float(programs.dual.value), 6)
    (True, 0.66441)
    """
    with within_memory(form):
        problem = pose_template(loss, adversary, x, row_data)
        return (_SweptPrograms if problem.parametric else Programs)(problem, form)


@dataclass(frozen=True)
class _Primal:
    """The adversary's program. Against ``decisions``, it has ``prices`` for the limits on them."""

    problem: cp.Problem
    decisions: Decisions | None = None
    prices: cp.Variable | None = None


class Programs(Report):
    """What ``compile`` returns. Printing it lists the rewrites, the cones and their sizes.

    Attributes
    ----------
    primal, dual : cvxpy.Problem
        Their variables are in centred and scaled units; their values are in the user's.
    exact : bool
        Whether their value is known to be the worst case. If not, it is an upper bound.
    form : str
    """

    def __init__(self, problem: Problem, form: str) -> None:
        warn_of_fixed_parameters(problem)
        self._written, self._compiled = problem, compile_problem(problem, form)
        self._problem = self._compiled.whole
        program, loss = self._compiled.program, self._compiled.problem.loss
        self._rows = self._compiled.problem.n
        self._set = program.set.unstacked() if self._rows == 1 else program.set
        self._M, self._offset = self._compiled.cost_map
        self._cost, self._unit = self._M @ loss.coefficients() + self._offset, self._compiled.unit
        self._variables = [] if loss.theta is None else loss.theta.variables()
        self._z = cp.Variable(program.set.G.shape[1], name="atoms")
        self._built: dict[bytes, _Primal] = {}
        self._allowed = 0.0  # by which the programs' values could miss the last certificate
        self.form, self.exact = self._compiled.form, not program.relaxed

    @cached_property
    def _dual(self) -> tuple[cp.Problem, cp.Variable]:
        y, constraints = self._set.dual(self._cost / self._unit)
        objective = self._set.h * self._unit / self._rows @ y + self._compiled.constant
        return cp.Problem(cp.Minimize(objective), constraints), y

    @property
    def dual(self) -> cp.Problem:
        return self._dual[0]

    @property
    def primal(self) -> cp.Problem:
        return self._primal().problem

    def _primal(self) -> _Primal:
        # With variables, the parameters' values are built into it, so it must follow them.
        parameters = self._cost.parameters() if self._variables else []
        key = b"".join(np.asarray(p.value, float).tobytes() for p in parameters)
        if key not in self._built:
            self._built = {
                key: self._against_decisions() if self._variables else self._against_numbers()
            }
        return self._built[key]

    def _in_set(self) -> tuple[cp.Expression, list[cp.Constraint]]:
        """The adversary's point, and the constraints on it."""
        return self._z, self._set.constraints(self._z)

    def _against_numbers(self) -> _Primal:
        z, constraints = self._in_set()
        gain = self._cost @ z / self._rows + self._compiled.constant
        return _Primal(cp.Problem(cp.Maximize(gain), constraints))

    def _against_decisions(self) -> _Primal:
        """The adversary's least gain over all decisions, through the dual of that minimum."""
        decisions, (z, constraints) = Decisions.of(self._problem.loss.theta), self._in_set()
        gain, slope = (
            (self._M @ decisions.offset + self._offset) @ z,
            sp.csr_array(self._M @ decisions.matrix).T,
        )
        prices, balance = None, [slope @ z == 0] * bool(slope.shape[0])
        if len(decisions.limits.h):
            prices, balance = decisions.limits.dual(-slope @ z)
            gain = gain - decisions.limits.h @ prices
        problem = cp.Problem(cp.Maximize(gain / self._rows), constraints + balance)
        return _Primal(problem, decisions, prices)

    def solve(
        self, solver: str | None = None, tol: float = 1e-6, solver_options: SolverOptions = None
    ) -> Certificate:
        """Solve both programs, and check their solutions against the problem as written.

        With variables in the loss, those are set to the minimiser. ``upper`` is then the worst
        case at their values, and ``lower`` bounds it for all values. After an error or Ctrl-C they
        keep their old values. The arguments are those of ``worst_case``.
        """
        options = checked(self.form, solver, tol, solver_options)
        with restored(self._variables, only_on_failure=True), within_memory():
            certificate = options.solver.explain(self._solve(options))
        warn_unless_ok(certificate)
        return certificate

    def _solve(self, options: Options) -> Certificate:
        solver, tol, accuracy = options.solver, options.tol, self._accuracy(options)
        if not self._variables:
            self._problem.loss.numeric()
        check_program(Size.of(self._compiled.program.set), CVXPY + solver.traits.footprint)
        primal_status = solve(self.primal, solver, accuracy)
        status = solve(self.dual, solver, accuracy)
        if not (solver.stopped or (status in _FOUND and primal_status in _FOUND)):
            refuse_empty(self._problem)
        if self._variables and status not in _FOUND:
            raise SolveError(
                solver.stopped
                or f"The solver's status is {status}: the loss may have no finite minimum over "
                "your variables. To constrain them, use sup_expectation in your own problem. "
                "If its values are far from 1, measure it in other units."
            )
        certificate = self._certify(options)
        if self._variables and np.isinf(certificate.upper):
            self._round_to_zero(tol)
            certificate = self._certify(options)
        return certificate

    def _accuracy(self, options: Options) -> float:
        """A solver's errors add up over the rows, and its tolerances are absolute below one."""
        accuracy = max(options.accuracy(PROGRAM_ACCURACY) / self._rows, FINEST)
        return accuracy * min(self._compiled.size, 1)

    def _round_to_zero(self, tol: float) -> None:
        """Against an unlimited adversary, only a slope of exactly zero has a finite worst case."""
        noise = (
            NEGLIGIBLE_ATOM
            * tol
            * max(np.abs(variable.value).max() for variable in self._variables)
        )
        for variable in self._variables:
            variable.save_value(np.where(np.abs(variable.value) > noise, variable.value, 0.0))

    def _certify(self, options: Options) -> Certificate:
        program, tol = self._compiled.program, options.tol
        if isinstance(program, SumProgram):
            found, scale = self._check_sum(program, options)
        elif self._problem.d > self._written.d:
            found, scale = self._check_tangents(options)
        else:
            found, scale = self._check_solutions(options)
        if self._variables and not np.isfinite(found.upper):  # its lower bound is for one decision
            return judge(-np.inf, np.inf, 0.0, tol=tol, hint=cause(found))
        self._allowed = tol * (scale if self._variables else max(scale, self._compiled.size))
        return self._with_values_checked(found, self._allowed)

    def _with_values_checked(self, found: Certificate, allowed: float) -> Certificate:
        """The certificate, which is not ok if the programs' own values miss it by more."""
        values = [np.inf if p.value is None else p.value for p in (self.primal, self.dual)]
        if found.ok and max(abs(value - found.upper) for value in values) > allowed:
            both = f"{values[0]:.9g} and {values[1]:.9g}"
            reason = f"The bounds meet, but the programs' values, {both}, are off."
            return replace(found, ok=False, reason=reason)
        return found

    def _check_sum(self, program: SumProgram, options: Options) -> tuple[Certificate, float]:
        """A sum that is not expanded is evaluated afresh, at the decisions that were found."""
        problem, tol = self._written, options.tol
        result = evaluate(problem.with_loss(problem.loss.numeric()), replace(options, form="auto"))
        if not (self._variables and np.isfinite(result.value)):
            return result.certificate, result._scale
        scale, lower, residual = self._scale(result.value), -np.inf, 0.0
        if below := problem_below(problem, program, self._z.value):
            smaller, factor = below
            own_tol = tol * scale / max(factor, scale) / 2
            found = self._least(smaller, replace(options, tol=own_tol))
            lower, residual = float((Interval(np.array(found.lower)) * factor).low), found.residual
        return self._judged(lower, result.value, residual, tol), scale

    def _check_tangents(self, options: Options) -> tuple[Certificate, float]:
        """A loss with tangents in the place of its squares gives only the lower bound."""
        problem, tol = self._written.with_loss(self._written.loss.numeric()), options.tol
        result = evaluate(problem, replace(options, form="auto"))
        if not (self._variables and np.isfinite(result.value)):
            return result.certificate, result._scale
        solution = self._solution(tol)
        if stays_below(solution.problem, problem, solution.atoms()):
            return self._for_all_decisions(solution, solution.bound_from_above(), result.value)
        return judge(-np.inf, result.value, 0.0, tol=tol, hint=_WRONG_TANGENTS), np.inf

    def _least(self, problem: Problem, options: Options) -> Certificate:
        """The least worst case of another loss in our variables, which keep their values."""
        try:
            with restored(self._variables):
                return Programs(problem, "auto")._solve(options)
        except (SolveError, TooLarge):
            return judge(-np.inf, np.inf, 0.0, tol=options.tol)

    def _solution(self, tol: float) -> Solution:
        problem = self._problem.with_loss(self._problem.loss.numeric())
        return Solution(
            self._compiled, problem, self._z.value, self._dual[1].value, tol, self._unit
        )

    def _check_solutions(self, options: Options) -> tuple[Certificate, float]:
        solution = self._solution(options.tol)
        problem = solution.problem
        if not self._variables:
            tally = solution.bound_worst_case()
            failed = self.dual.status not in _FOUND and not options.solver.stopped
            if failed and np.isposinf(tally.bounds.upper.value).any():
                tally.unbounded = unbounded_rows(problem, options.solver)
            return conclude(problem, [tally])[0], scale_of(problem, tally.bounds, options.tol)
        above = solution.bound_from_above()
        found = conclude(problem, [above])[0]
        if not np.isfinite(found.upper):
            return found, np.inf
        return self._for_all_decisions(solution, above, found.upper)

    def _for_all_decisions(
        self, solution: Solution, above: Tally, upper: float
    ) -> tuple[Certificate, float]:
        primal = self._primal()
        assert primal.decisions
        prices = np.zeros(0) if primal.prices is None else primal.prices.value / self._rows
        goal = upper - ROW_GAP * solution.tol * self._scale(upper)
        lower, residual = solution.bound_all_decisions(primal.decisions, prices, above, goal)
        return self._judged(lower, upper, residual, solution.tol), self._scale(upper)

    def _scale(self, upper: float) -> float:
        """With decisions, what the gap is relative to. The best may bring the loss down to zero.

        So it is at least a hinge's margin of 1, or the loss's own size if that is smaller.
        """
        return max(min(self._compiled.size, 1.0), abs(upper))

    def _judged(self, lower: float, upper: float, residual: float, tol: float) -> Certificate:
        """A lower bound above the upper one by more than ``tol`` owes that to its residual."""
        scale = self._scale(upper)
        lower = min(lower, upper) if lower - upper <= tol * scale else -np.inf
        return judge(lower, upper, residual, tol=tol, scale=scale, hint=self._why_apart())

    def _why_apart(self) -> str:
        if relaxed := self._compiled.program.relaxed:
            return f"The upper bound relaxes {' and '.join(map(str, relaxed))}, and may be loose."
        if self._problem.d > self._written.d:
            return (
                "With a decision inside a curved term, the lower bound may be loose. The upper one "
                "is the worst case of the decisions found."
            )
        return (
            "The solver was not accurate enough. Centre and scale the data, or try another form or "
            "solver."
        )

    def _report(self) -> tuple[str, dict[str, object]]:
        program = self._compiled.program
        relaxed = " and ".join(map(str, program.relaxed))
        rows, columns = program.set.G.shape
        return f"Programs in the {self.form} form", {
            "exact": "yes" if self.exact else f"only an upper bound: {relaxed} is relaxed",
            "rewrites": "\n".join(self._compiled.rewrites),
            "cones": "\n".join(map(str, merge(program.set.cones))),
            "size": f"{columns} primal variables, {rows} multipliers",
        }


class _SweptPrograms(Programs):
    """Those of a template. Their certificate comes from programs for the current values alone."""

    def __init__(self, template: Problem, form: str) -> None:
        super().__init__(template, form)
        self._sweep, self._asked_form = Sweep(template, self._compiled, self._set), form

    @cached_property
    def _swept_dual(self) -> cp.Problem:
        objective, constraints, _ = self._sweep.dual()
        return cp.Problem(cp.Minimize(objective), constraints)

    @property
    def dual(self) -> cp.Problem:
        return self._swept_dual

    def _in_set(self) -> tuple[cp.Expression, list[cp.Constraint]]:
        return self._sweep.primal(self._z)

    def _solve(self, options: Options) -> Certificate:
        current = Programs(at_current_values(self._written), self._asked_form)
        certificate = current._solve(options)
        with restored(self._variables):
            for program in (self.primal, self.dual):
                solve(program, options.solver, current._accuracy(options))
        return self._with_values_checked(certificate, current._allowed)
