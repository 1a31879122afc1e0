"""``solve``."""

import cvxpy as cp
import numpy as np

from advsvm.certify.certificate import Certificate, judge, warn_unless_ok
from advsvm.decisions.bracket import Bracket
from advsvm.decisions.failures import decision_or_error
from advsvm.decisions.model import Model
from advsvm.decisions.upper import Decision
from advsvm.duality.program import check_problem, sign
from advsvm.memory import within_memory
from advsvm.solvers.options import SolverOptions, checked
from advsvm.solvers.variables import restored
from advsvm.spec.trees import approximated


def solve(
    problem: cp.Problem,
    *,
    tol: float = 1e-6,
    solver: str | None = None,
    solver_options: SolverOptions = None,
) -> Certificate:
    """Solve a CVXPY problem in good units, set its variables, and certify its optimum.

    One bound is the objective at the decision found, with each worst case bounded by the checker.
    The other is the best that any decision can do against distributions that meet the specs.

    Parameters
    ----------
    problem : cvxpy.Problem
        DCP, real and continuous, minimised or maximised. It may hold ``sup_expectation`` and
        ``chance``. Parameters count at their current values. Its ``value`` becomes the bound that
        the decision is sure to reach, and its ``status`` and multipliers are set too.
    tol : float
        The gap, relative to the optimum, at which the certificate is ``ok``.
    solver : str, optional
        By default Clarabel.
    solver_options : dict, optional
        As in `worst_case`.

    Returns
    -------
    Certificate
        The optimum lies between ``lower`` and ``upper``. If they do not meet, the decision is still
        feasible, and an ``UncertifiedWarning`` is given.

    Raises
    ------
    SolveError
        If the problem is infeasible or unbounded, or no feasible decision was found. After any
        error, the variables keep their old values.
    SpecError
        If it has integer variables, or is not DCP.

    Examples
    --------
    Scarf's newsvendor, who knows only the mean and variance of the demand:

    >>> import cvxpy as cp, advsvm as adv
    >>> q = cp.Variable()
    >>> cost = adv.sup_expectation(lambda z: cp.maximum(q - z, 5 * (z - q)), adv.MeanSquare(16), 10)
    >>> certificate = adv.solve(cp.Problem(cp.Minimize(cost)))
    >>> certificate.ok, round(certificate.upper, 4), round(float(q.value), 2)
    (True, 8.9443, 13.58)
    """
    options = checked("auto", solver, tol, solver_options)
    check_problem(problem)
    # A failed solve can leave any numbers, and is judged by them.
    with (
        restored(problem.variables(), only_on_failure=True),
        np.errstate(all="ignore"),
        within_memory(),
    ):
        for variable in problem.variables():
            variable.save_value(None)  # CVXPY's compiler would read it
        model = Model.of(problem)
        bracket = Bracket(model, options)
        bracket.narrow()
        decision = decision_or_error(bracket)
        certificate = options.solver.explain(_certificate(bracket, decision, problem))
        warn_unless_ok(certificate)
        status = cp.OPTIMAL if certificate.ok else cp.OPTIMAL_INACCURATE
        model.publish(problem, decision.z, decision.y, sign(problem) * decision.value, status)
    return certificate


def _certificate(bracket: Bracket, decision: Decision, problem: cp.Problem) -> Certificate:
    """A bound that passes the decision's value by more than ``tol`` owes that to its residual."""
    tol, reached = bracket.options.tol, decision.value
    scale = bracket.joint.scale(reached)
    least = min(bracket.lower, reached) if bracket.lower - reached <= tol * scale else -np.inf
    lower, upper = (least, reached) if sign(problem) > 0 else (-reached, -least)
    residual = max(bracket.residual, decision.excess)
    hint = _why_apart(bracket.joint.model, least)
    covers = _covers(problem, bracket.joint.model, decision)
    return judge(lower, upper, residual, tol=tol, scale=scale, hint=hint, covers=covers)


def _covers(problem: cp.Problem, model: Model, decision: Decision) -> str | None:
    changes = []
    if atoms := approximated([problem.objective, *problem.constraints]):
        changes.append(f"CVXPY's approximation in place of {atoms[0]}")
    if model.conservative:
        changes.append("a bound on the worst-case CVaR in place of each chance constraint")
    if decision.excess:
        changes.append(f"each worst case allowed {decision.excess:.1e} of its size above its limit")
    return f"the problem with {', and '.join(changes)}" if changes else None


def _why_apart(model: Model, least: float) -> str:
    relaxed = [str(what) for term in model.terms for what in term.compiled.program.relaxed]
    if relaxed:
        return (
            f"The decision is the best for a bound that relaxes {' and '.join(relaxed)}, and "
            "another may do better."
        )
    if any(term.has_tangents or term.is_sum for term in model.terms):
        return (
            "With a decision inside a curved term or a long sum, the bound on all other decisions "
            "may be loose."
        )
    if np.isinf(least):
        return (
            "No bound on all other decisions was proved. The problem may be unbounded, or its "
            "optimum not attained: give the variables bounds."
        )
    return "The solver was not accurate enough. Centre the data, or try another solver or tol."
