"""Read constraints as budgets on the entries of a move."""

from dataclasses import replace

import numpy as np

from advsvm.spec.interval import Array
from advsvm.spec.limits import Budget, Limits, Scope, Weights
from advsvm.spec.linear_maps import LinearMap, Unreadable
from advsvm.spec.slacks import Charge, Slack
from advsvm.spec.tracing import Constraint

MAX_BUDGETS = 12
"""Each budget on a sum adds an unknown to every row's dense system of equations."""

_OTHER_NORM = (
    "is a norm other than the Euclidean one, beside other constraints or with a scale for each row"
)
_WEIGHTS = {"square": "square", "norm": "square", "abs": "absolute", "huber": "huber"}


def scope_of(c: Constraint) -> Scope:
    return "pooled" if c.pooled else "row" if c.moments else "surely"


def as_limits(box: Limits, slacks: list[Slack], constraints: tuple[Constraint, ...]) -> Limits:
    """The box with the slacks as its budgets. Raises `Unreadable`, and quotes a constraint."""
    limits, equations, first = box, [], 0
    for slack in slacks:
        try:
            limits = _with_budgets(limits, slack, first)
        except Unreadable as error:
            raise Unreadable(f"{slack.constraint} {error}") from None
        first += slack.constraint.slack.size
        equations += [slack.constraint] * (slack.constraint.relation == "==")
    if equations and not _can_top_up(limits):
        raise Unreadable(f"{equations[0]} is an equation that may say more than <= would")
    limits = _without_idle_budgets(limits)

    everything = " and ".join(map(str, constraints)) or "An adversary with no constraints"
    stays = (limits.low <= 0) & (limits.high >= 0)
    if not (limits.low <= limits.high).all():
        raise Unreadable(f"{everything} cannot hold on every row")
    if (limits.budgets or limits.unbiased.any()) and not stays.all():
        raise Unreadable(f"{everything}: some row lies outside its own support")
    bounded = np.isfinite(limits.high - limits.low)
    for budget in limits.budgets:
        bounded = bounded | budget.priced
    if not bounded.all():
        raise Unreadable(f"{everything}: some coordinate may move without limit")
    return limits


def _with_budgets(limits: Limits, slack: Slack, first: int) -> Limits:
    """``first`` counts the entries of the slacks before this one."""
    c, d = slack.constraint, len(limits.unbiased)
    if not slack.charges or c.semidefinite or any(ch.function == "outer" for ch in slack.charges):
        raise Unreadable("ties coordinates together, other than by one norm or matrix alone")
    if not slack.affine.slope.empty or any(ch.argument.offset.any() for ch in slack.charges):
        raise Unreadable("is not centred at x")
    sign = -1.0 if c.relation == "==" and (slack.charges[0].weight.values < 0).all() else 1.0
    bound = sign * slack.affine.offset
    if not (bound >= 0).all():
        raise Unreadable("has a negative bound")
    if c.pooled and len(bound) > 1:
        raise Unreadable("is a pooled budget with a constant of its own on each row")

    terms: dict[str, list[LinearMap]] = {"square": [], "absolute": [], "huber": []}
    for charge in slack.charges:
        terms[_WEIGHTS[charge.function]].append(_column_weights(charge, sign))
        if charge.function == "huber":
            limits = _with_thresholds(limits, charge)
    weights = [LinearMap.total(maps, c.slack.size) for maps in terms.values()]
    if not all((np.isfinite(part.values) & (part.values >= 0)).all() for part in weights):
        raise Unreadable("bounds a convex function from below")

    scope, is_norm = scope_of(c), any(charge.function == "norm" for charge in slack.charges)
    if is_norm or scope == "surely":
        squares_alone = weights[1].empty and weights[2].empty and c.slack.size == 1
        if not squares_alone or (is_norm and len(slack.charges) > 1):
            raise Unreadable(_OTHER_NORM)
        bound = bound if is_norm else np.sqrt(bound)
        new = [Budget("root", scope, _by_column(weights, d), bound)]
    elif scope == "row" and (each := _on_each_entry(weights, bound, d)):
        new = [each]
    else:
        new = [
            Budget("sum", scope, _by_column([_entry(w, k) for w in weights], d), bound[:, [k]])
            for k in range(min(c.slack.size, MAX_BUDGETS + 1))
        ]
    for k, budget in enumerate(new):
        entries = np.where(budget.entries < 0, -1, first + k + budget.entries)
        budget = replace(budget, entries=entries)
        limits = replace(limits, budgets=_joined(limits.budgets, budget))
    return limits


def _column_weights(charge: Charge, sign: float) -> LinearMap:
    """For each entry of the slack, the weight of the charge's function of each column of δ."""
    slope, weight = charge.argument.slope, charge.weight
    if not slope.selects:
        raise Unreadable("mixes the coordinates, and is not one invertible map for all rows")
    weight = replace(weight, values=sign * weight.values)
    if charge.function == "norm":
        if charge.parameter != 2 or weight.size > 1:
            raise Unreadable(_OTHER_NORM)
        squares = np.sign(weight.values) * (weight.values * slope.values) ** 2
        return LinearMap(1, 0 * slope.outputs, slope.inputs, squares)
    # huber(t δ, M) = t² huber(δ, M / |t|)
    factors = np.abs(slope.values) if charge.function == "abs" else slope.values**2
    return weight.after(replace(slope, values=factors))


def _with_thresholds(limits: Limits, charge: Charge) -> Limits:
    slope = charge.argument.slope
    if not 0 < charge.parameter < np.inf:
        raise Unreadable("has a Huber threshold that is zero or infinite")
    own = np.where(slope.values == 0, 0.0, charge.parameter / np.abs(slope.values))
    new = _spread(replace(slope, values=own), len(limits.unbiased))
    clash = (limits.threshold > 0) & (new > 0) & (limits.threshold != new)
    if clash.any() or len(np.unique(slope.inputs)) < len(slope.inputs):
        raise Unreadable("gives a coordinate a second Huber threshold")
    return replace(limits, threshold=np.maximum(limits.threshold, new))


def _entry(weights: LinearMap, k: int) -> LinearMap:
    return weights.restricted(weights.outputs == k)


def _by_column(weights: list[LinearMap], d: int) -> Weights:
    return Weights(*(_spread(part, d) for part in weights))


def _spread(weights: LinearMap, d: int) -> Array:
    """The values by column, for a map that reads each column once at most."""
    if np.array_equal(weights.inputs, np.arange(d)):
        return weights.values
    table = np.zeros((1 if weights.empty else len(weights.values), d))
    table[:, weights.inputs] = weights.values[: len(table)]
    return table


def _on_each_entry(weights: list[LinearMap], bound: Array, d: int) -> Budget | None:
    """The budget, if the entries of the slack and the columns that they price pair off."""
    pattern = LinearMap.total([replace(w, values=np.ones((1, len(w.inputs)))) for w in weights], 1)
    if not pattern.selects or len(np.unique(pattern.inputs)) < len(pattern.inputs):
        return None
    by_column = _spread(replace(pattern, values=bound[:, pattern.outputs]), d)
    entries = np.full(d, -1)
    entries[pattern.inputs] = pattern.outputs
    return Budget("each", "row", _by_column(weights, d), by_column, entries)


def _joined(budgets: tuple[Budget, ...], new: Budget) -> tuple[Budget, ...]:
    """Budgets on each entry become one. Refuse what a row's solver has no place for."""
    old = next((budget for budget in budgets if budget.form == new.form == "each"), None)
    if old is not None:
        if (old.priced.any(axis=0) & new.priced.any(axis=0)).any():
            return _joined(budgets, _as_sum(new))
        weights = Weights(*map(np.add, old.weights, new.weights))
        entries = np.maximum(old.entries, new.entries)
        merged = replace(old, weights=weights, bound=old.bound + new.bound, entries=entries)
        return tuple(merged if budget is old else budget for budget in budgets)
    if new.form == "root" and any(budget.form == "root" for budget in budgets):
        raise Unreadable("is a second bound on a Euclidean length")
    if new.scope == "pooled" and any(budget.scope == "pooled" for budget in budgets):
        raise Unreadable("is a second pooled budget")
    if len(budgets) >= MAX_BUDGETS:
        raise Unreadable(f"makes more than {MAX_BUDGETS} budgets")
    return (*budgets, new)


def _as_sum(budget: Budget) -> Budget:
    (columns,) = np.nonzero(budget.priced.any(axis=0))
    if len(columns) > 1:
        raise Unreadable("is a second budget on each coordinate")
    bound, entries = budget.bound[:, columns], budget.entries[columns]
    return replace(budget, form="sum", bound=bound, entries=entries)


def _can_top_up(limits: Limits) -> bool:
    """Whether more noise of mean zero, which lowers no convex loss, can spend any budget in full.

    With one budget it can if there is room: the most variance in an interval is ``-low * high``.
    """
    budget = limits.budgets[0]
    if len(limits.budgets) > 1 or budget.scope == "surely":
        return False
    unlimited = (limits.low == -np.inf) & (limits.high == np.inf)
    variance = np.nan_to_num(-limits.low * limits.high, nan=0.0, posinf=np.inf)
    squares = np.where(budget.weights.square > 0, budget.weights.square * variance, 0.0)
    squares = squares * (limits.unbiased & (budget.form != "root"))
    most = np.where(unlimited & budget.priced, np.inf, squares)
    most = most if budget.form == "each" else most.sum(axis=1, keepdims=True)
    return bool((budget.bound <= most).all() and np.isfinite(budget.bound).all())


def _without_idle_budgets(limits: Limits) -> Limits:
    """An entry that cannot move gets the interval zero, and every bound is finite and positive."""
    stuck = limits.unbiased & ((limits.low == 0) | (limits.high == 0))
    stuck = stuck & (limits.low <= 0) & (limits.high >= 0) if limits.unbiased.any() else False
    budgets = []
    for budget in limits.budgets:
        useful = (budget.bound > 0) & (budget.bound < np.inf)
        if not useful.all():
            stuck = stuck | (budget.priced & (budget.bound == 0))
            weights = Weights(*(part * useful for part in budget.weights))
            budget = replace(budget, weights=weights, bound=np.where(useful, budget.bound, 1))
        budgets.append(budget)
    low, high = limits.low, limits.high
    if np.any(stuck):
        low, high = (
            np.where(stuck, np.maximum(low, 0), low),
            np.where(stuck, np.minimum(high, 0), high),
        )
    return replace(limits, low=low, high=high, budgets=tuple(budgets))
