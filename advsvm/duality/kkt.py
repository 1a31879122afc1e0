"""The KKT conditions of a CVXPY problem, at the values now in its variables and multipliers."""

import math
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from advsvm.display import Report
from advsvm.duality import bounds
from advsvm.duality.membership import violation
from advsvm.duality.optimum import ROUNDING, Optimum, Search
from advsvm.duality.program import by_constraint, check_problem, program, sign, split
from advsvm.duality.restore import CANCELS
from advsvm.errors import SpecError
from advsvm.spec import slack_cones
from advsvm.spec.arguments import as_tolerance
from advsvm.spec.atoms import Risk
from advsvm.spec.trees import current_value, implied_constraints, quote, subexpressions

_SMALL_OBJECTIVE = (
    "The objective's size is only {scale:.1e}, and tol is relative to that, but a solver's own "
    "tolerances are absolute. Solve with advsvm.solve(problem), which allows for it."
)


@dataclass(frozen=True, repr=False)
class KKTReport(Report):
    """How far a point and its multipliers are from the KKT conditions.

    Attributes
    ----------
    primal : float
        The largest violation of a constraint, relative to the size of its terms about the
        data's own centre. Variables' attributes and the domains of atoms count as constraints.
        A size above 1 counts only if the problem is shown to be feasible, and the violation is at
        least the share of ``scale`` by which the point beats the optimum.
    dual : float
        The largest distance of a multiplier from its cone (for ``<=``, its negative part),
        relative to the size at which the multiplier matters.
    complementarity : float
        ``Σ |multiplier · slack| / scale``.
    stationarity : float
        How much the Lagrangian still falls by moving the point, over ``scale``.
    gap : float
        The distance from the objective to the bound that the multipliers prove, in the
        objective's units.
    scale : float
        The size of the objective, never more than ``max(1, |objective|)``.
    ok : bool
        Whether the four residuals and ``|gap| / scale`` are all within ``tol``.
    reason : str or None
        Which conditions fail, and where.
    """

    primal: float
    dual: float
    complementarity: float
    stationarity: float
    gap: float
    scale: float
    ok: bool
    reason: str | None

    def _report(self) -> tuple[str, dict[str, object]]:
        names = ("primal", "dual", "complementarity", "stationarity", "gap")
        fields: dict[str, object] = {name: f"{getattr(self, name):.1e}" for name in names}
        fields.update({"reason": self.reason} if self.reason else {})
        return f"KKT conditions: {'ok' if self.ok else 'NOT ok'}", fields


def check_kkt(problem: cp.Problem, tol: float = 1e-6) -> KKTReport:
    """Check that the values now in a problem's variables and multipliers are optimal.

    Stationarity, ``0 ∈ ∂L(x)`` for the Lagrangian ``L``, says that ``x`` minimises ``L``. It is
    measured as ``L(x) - min L`` over a box round ``x`` that also holds an optimum. That needs no
    gradient, so it is right at kinks and on the edge of a domain. Where ``L`` is smooth it grows
    with the square of the error, so ``tol`` locates the point and multipliers to about ``√tol``.

    Parameters
    ----------
    problem : cvxpy.Problem
        DCP, and either solved or filled in by hand, through ``variable.value`` and
        ``constraint.dual_variables[0].value``. It is not changed.
        The check costs up to ten solves.
    tol : float
        The bound on each relative residual.

    Returns
    -------
    KKTReport
        With ``primal``, ``dual``, ``complementarity``, ``stationarity``, ``gap``, ``ok`` and, if
        not ``ok``, a ``reason``.

    Examples
    --------
    >>> import cvxpy as cp, advsvm as adv
    >>> x = cp.Variable()
    >>> lasso = cp.Problem(cp.Minimize(cp.square(x - 1) + 3 * cp.abs(x)))
    >>> x.value = 0.0
    >>> adv.check_kkt(lasso).ok
    True
    >>> x.value = 0.001
    >>> adv.check_kkt(lasso).ok
    False
    """
    tol = as_tolerance(tol)
    check_problem(problem)
    objective = sign(problem) * float(_value(problem.objective.expr, problem).item())
    implicit = [c for c in implied_constraints(problem) if _has_values(c)]
    search = Search(program(problem, [*problem.constraints, *implicit], implicit))
    best = search.optimum(tol)
    point, radius, scale = _surroundings(problem, search, best, objective)
    constraints, count = [*problem.constraints, *implicit], len(problem.constraints)

    def measured(feasible: bool) -> list[_Term]:
        sizes = _sizes(constraints, search, point, feasible, tol)
        scales = [scale] * count + [None] * len(implicit)
        return [_Term(c, size, problem, s) for c, size, s in zip(constraints, sizes, scales)]

    # A proof costs a factorisation, so each is sought only if the verdict may turn on it.
    every = measured(feasible=False)
    violated = any(term.primal > tol for term in every)
    if violated and best and bounds.feasible_point(search, best, lenient=True) is not None:
        every = measured(feasible=True)
    terms = every[:count]

    lagrangian = sign(problem) * problem.objective.expr - sum(term.expression for term in terms)
    bound, error = _lowest(lagrangian, problem, point, radius, scale, tol)
    fall = objective - sum(term.product for term in terms) - bound
    primal = max((term.primal for term in every), default=0.0)
    if primal > 0 and best and tol * scale < best.value + best.error - objective < math.inf:
        # Only a violation lets a point beat the optimum, and then it is not a small one.
        least = bounds.lower_bound(search, best, lenient=True)
        primal = max(primal, (least - objective) / scale)
    residuals = {
        "primal": primal,
        "dual": max((term.dual for term in terms), default=0.0),
        "complementarity": sum(term.complementarity for term in terms) / scale,
        "stationarity": (abs(fall) + error + ROUNDING * abs(objective)) / scale,
    }
    residuals = {name: math.inf if math.isnan(r) else float(r) for name, r in residuals.items()}
    gap = objective - bound if math.isfinite(objective - bound) else math.inf
    faults = [_fault(name, every) for name, r in residuals.items() if r > tol]
    if residuals["stationarity"] > tol and math.isfinite(objective) and not abs(fall) > 2 * error:
        faults[-1] = (
            "Stationarity could not be confirmed: rounding or the solver's error is larger."
        )
    if not faults and not abs(gap) <= tol * scale:
        faults.append(f"The gap is more than tol={tol:g} times the objective's size, {scale:.3g}.")
    if faults and scale < 1 and max(abs(gap) / scale, *residuals.values()) * scale <= tol:
        faults.append(_SMALL_OBJECTIVE.format(scale=scale))
    return KKTReport(
        **residuals, gap=float(gap), scale=scale, ok=not faults, reason=" ".join(faults) or None
    )


@dataclass(frozen=True)
class _Sizes:
    """The size of each slack's ``terms``, and the size that its ``violation`` is relative to."""

    terms: np.ndarray
    violation: np.ndarray


class _Term:
    """One constraint's residuals, and its term ``<multiplier, slack>`` of the Lagrangian.

    Without a ``scale``, the constraint is an implied one that has no multiplier.
    """

    def __init__(
        self,
        constraint: cp.Constraint,
        sizes: _Sizes,
        problem: cp.Problem,
        scale: float | None = None,
    ) -> None:
        self.constraint, self.dual, self.complementarity = constraint, 0.0, 0.0
        kind, exponents = slack_cones.kind(constraint), slack_cones.exponents(constraint)
        slacks = slack_cones.slacks(constraint)
        values = slack_cones.lines(constraint, [_value(slack, problem) for slack in slacks])
        self.primal = violation(kind, values, sizes.violation, exponents)
        if scale is None:
            return
        parts = slack_cones.multipliers(constraint)
        weights = slack_cones.lines(constraint, parts)
        matters = np.maximum(np.abs(weights), scale / sizes.terms)
        self.dual = violation(kind, weights, matters, exponents, dual=True)
        if kind == "nonneg":  # a negative multiplier would make the Lagrangian non-convex
            weights, parts = np.maximum(weights, 0), [np.maximum(parts[0], 0)]
        products = (weights * np.where(weights == 0, 0, values)).sum(axis=1)
        self.product, self.complementarity = products.sum(), np.abs(products).sum()
        self.expression = sum(_inner(part, slack) for part, slack in zip(parts, slacks))


def _inner(weights: np.ndarray, slack: cp.Expression) -> cp.Expression | float:
    """``<weights, slack>``, without the entries of weight 0, which may be infinite."""
    used = np.flatnonzero(weights)
    return weights.ravel()[used] @ cp.vec(slack, order="C")[used] if len(used) else 0


def _surroundings(
    problem: cp.Problem, search: Search, best: Optimum | None, objective: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The point, the half-widths of a box round it that holds an optimum, and the scale."""
    z = search.scaling.centre if best is None else best.z
    reach = search.scaling.magnitudes if best is None else best.reach
    variables = problem.variables()
    values = [current_value(v) for v in variables]
    # A variable that is hidden inside an expression may have no value, and needs none.
    point = np.concatenate(
        [(a if b is None else b).ravel() for a, b in zip(split(z, variables), values)]
    )
    n = len(point)
    near = np.minimum(np.abs(point), search.scaling.units[:n])
    radius = np.maximum.reduce([near, reach[:n], 2 * np.abs(point - z[:n])])
    if best is not None and best.error <= best.scale:
        return point, radius, best.scale
    return point, radius, search.scale(np.nan_to_num(objective), np.r_[point, z[n:]])


def _sizes(
    constraints: list, search: Search, point: np.ndarray, feasible: bool, tol: float
) -> list[_Sizes]:
    """For each constraint, the sizes of its slacks, with one cone on each line.

    Terms that are large only because the origin is far away excuse their rounding, and no more.
    Nothing excuses more than that unless the problem is known to be ``feasible``.
    """
    G, h = abs(search.program.feasible.G), np.abs(search.program.feasible.h)
    to_slacks = abs(search.program.relax).T
    unit = to_slacks @ (G @ search.scaling.magnitudes + h)
    least = np.where(unit > 0, np.minimum(unit, 1), 1)
    terms = np.maximum(to_slacks @ (G[:, : len(point)] @ np.abs(point) + h), least)

    at_centre = search.program.feasible.G @ search.scaling.centre + search.program.feasible.h
    centred = to_slacks @ (G @ search.scaling.units + np.abs(at_centre))
    excused = np.maximum(centred, least) if feasible else least
    allowed = np.minimum(terms, excused + CANCELS * terms / tol)

    def lines(sizes: np.ndarray) -> list[np.ndarray]:
        return list(map(slack_cones.lines, constraints, by_constraint(sizes, constraints)))

    return [_Sizes(*pair) for pair in zip(lines(terms), lines(allowed))]


def _lowest(
    lagrangian: cp.Expression,
    problem: cp.Problem,
    point: np.ndarray,
    radius: np.ndarray,
    scale: float,
    tol: float,
) -> tuple[float, float]:
    """The least value of the Lagrangian over the box, and its error.

    Hidden variables are left out of the box: their own constraints keep the minimum finite.
    """
    variables, parts = problem.variables(), [problem.objective, *problem.constraints]
    risks = [part for part in subexpressions(parts) if isinstance(part, Risk)]
    hidden = {id(v) for risk in risks for v in risk.hidden_variables()}
    ends = zip(variables, split(point - radius, variables), split(point + radius, variables))
    box = [c for v, low, high in ends if id(v) not in hidden for c in (v >= low, v <= high)]
    best = Search(program(cp.Problem(cp.Minimize(lagrangian), box))).optimum(tol, scale)
    if best is None or best.residual > tol:
        return -math.inf, math.inf
    return best.value, best.error


def _has_values(constraint: cp.Constraint) -> bool:
    return all(current_value(v) is not None for v in constraint.variables())


def _value(expression: cp.Expression, problem: cp.Problem) -> np.ndarray:
    value = current_value(expression)
    if value is None:
        raise SpecError(
            f"There is no point to check: `{quote(expression)}` has no value (the problem's status "
            f"is {problem.status}). Solve the problem to an optimum, or set each variable's .value."
        )
    return value


def _fault(name: str, terms: list[_Term]) -> str:
    if name == "stationarity":
        return "Stationarity fails: the point does not minimise these multipliers' Lagrangian."
    worst = max(terms, key=lambda term: np.nan_to_num(getattr(term, name), nan=np.inf)).constraint
    quoted = f"`{quote(worst)}`"
    return {
        "primal": f"The point violates {quoted}.",
        "dual": f"The multiplier of {quoted} has the wrong sign, or is outside the dual cone.",
        "complementarity": f"Complementarity fails at {quoted}: multiplier times slack is not 0.",
    }[name]
