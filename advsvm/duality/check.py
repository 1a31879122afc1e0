"""Check a hand-derived dual against its primal, on one instance."""

import math
from dataclasses import dataclass, replace

import cvxpy as cp

from advsvm.certify.certificate import Certificate, judge
from advsvm.duality import bounds
from advsvm.duality.optimum import Search
from advsvm.duality.program import check_problem, program, sign
from advsvm.errors import SpecError
from advsvm.spec.arguments import as_tolerance

_BROKEN = (
    "Weak duality fails: the maximum exceeds the minimum. Look for a missing constraint, or a "
    "wrong sign or factor."
)
_GAP = (
    "A gap remains. Look for a constraint too many or a wrong factor, unless strong duality fails "
    "for this instance."
)
_INFINITE = "That fits duality, but leaves no finite value to compare."
_INACCURATE = (
    "The problems could not be solved accurately enough to tell. An optimum that is not attained, "
    "a constraint with no strictly feasible point, or a problem that is barely infeasible or "
    "unbounded can cause this; a larger tol may help."
)


@dataclass(frozen=True)
class Outcome:
    """A problem's optimal value, to within ``error``. Without an optimum, ``status`` says why."""

    value: float
    error: float = math.inf
    residual: float = math.inf
    scale: float = 0.0
    status: str | None = None


def check_dual(primal: cp.Problem, dual: cp.Problem, tol: float = 1e-6) -> Certificate:
    """Solve a problem and its supposed dual, and certify that their optimal values agree.

    Weak duality is what is in question, so two feasible points of equal value would prove
    nothing. Each optimum is proved on its own, between a point and multipliers that are both
    feasible to rounding.

    One instance cannot show a missing constraint that happens to be slack in it. To search over
    instances, use ``advsvm.testing.check_duals``.

    Parameters
    ----------
    primal, dual : cvxpy.Problem
        DCP, one minimised and the other maximised. Neither is changed, nor are their variables.
    tol : float
        Relative to the size of the optimal value, which is never more than ``max(1, |value|)``.

    Returns
    -------
    Certificate
        ``lower`` is the maximum and ``upper`` the minimum. ``residual`` is the larger relative
        error of the two solves. A problem without a finite optimum is never ``ok``.

    Examples
    --------
    >>> import cvxpy as cp, advsvm as adv
    >>> v, a = cp.Variable(2), cp.Variable()
    >>> primal = cp.Problem(cp.Maximize(6 * v[0] + 8 * v[1]), [cp.sum_squares(v) <= 1])
    >>> adv.check_dual(primal, cp.Problem(cp.Minimize(a + 25 * cp.inv_pos(a)))).ok
    True
    >>> adv.check_dual(primal, cp.Problem(cp.Minimize(a + 50 * cp.inv_pos(a)))).ok
    False
    """
    return compare(primal, dual, tol)[0]


def compare(primal: cp.Problem, dual: cp.Problem, tol: float) -> tuple[Certificate, str | None]:
    """The certificate of ``check_dual``, and how the two values differ if they were shown to."""
    tol = as_tolerance(tol)
    check_problem(primal)
    check_problem(dual)
    if sign(primal) == sign(dual):
        raise SpecError(
            f"Both problems {primal.objective.NAME}, but a dual has the opposite sense. If you "
            "negated the dual's objective to change its sense, undo that."
        )
    both = {"primal": outcome(primal, tol), "dual": outcome(dual, tol)}
    low, high = list(both.values())[:: -sign(primal)]
    scale = max(low.scale, high.scale) or 1.0
    residual = max(low.residual, high.residual, (low.error + high.error) / scale)
    statuses = [f"The solver reports the {k} as {o.status}." for k, o in both.items() if o.status]
    # Two infeasible problems can be each other's duals, so they do not count as different.
    settled = all(o.residual <= tol or math.isinf(o.value) for o in both.values())
    settled &= (low.value, high.value) != (-math.inf, math.inf)
    margin = 0 if statuses else max(tol * scale, 2 * (low.error + high.error))
    differ = settled and abs(high.value - low.value) > margin
    if differ:
        verdict = _BROKEN if low.value > high.value else _GAP
    else:
        verdict = _INFINITE if math.isinf(low.value) and math.isinf(high.value) else _INACCURATE
    hint = " ".join([*statuses, verdict])
    certificate = judge(low.value, high.value, residual, tol=tol, scale=scale, hint=hint)
    values = f"The primal gives {both['primal'].value:.7g} and the dual {both['dual'].value:.7g}."
    return (
        replace(certificate, reason=hint) if statuses else certificate,
        f"{values} {hint}" if differ else None,
    )


def outcome(problem: cp.Problem, tol: float) -> Outcome:
    """Find the problem's optimal value, leaving its variables alone."""
    search = Search(program(problem))
    best = search.optimum(tol)
    if best is not None:
        lower = bounds.lower_bound(search, best, lenient=True)
        point = bounds.feasible_point(search, best, lenient=True)
        upper = math.inf if point is None else bounds.value_at(search, point)
        error = max(best.error, best.value - lower, upper - best.value)
        residual = best.residual if math.isfinite(error) else math.inf
        return Outcome(sign(problem) * best.value, error, residual, best.scale)
    status = search.status()
    value = {cp.INFEASIBLE: math.inf, cp.UNBOUNDED: -math.inf}.get(status, math.nan)
    return Outcome(sign(problem) * value, status=status.replace("_", " "))
