"""Find the family of an adversary from its constraints, or say which of them rules one out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import as_floats
from advsvm.spec.budgets import as_limits, scope_of
from advsvm.spec.covariances import ASYMMETRY
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.family import Family, Kind, Units
from advsvm.spec.interval import EPS, Array
from advsvm.spec.limits import Limits
from advsvm.spec.linear_maps import LinearMap, Unreadable
from advsvm.spec.slacks import Charge, Slack, read_slack
from advsvm.spec.tracing import Constraint, trace
from advsvm.spec.trees import square_root

MAX_DENSE = 10**7
"""Sparse rows of at most so many entries are made dense, for a bound that depends on them."""

MAX_CONDITION = 1e8
"""A change of variables loses as many digits as its condition number has, and half is too many."""

EDGE_ROUNDING = 4 * EPS
"""A row that is outside its box by this share of its size is on the edge. Scalers round so."""


@dataclass(frozen=True)
class NoFamily:
    """The ``reason`` quotes the constraint that has no dedicated solver, and says why."""

    reason: str


@dataclass(frozen=True)
class Roles:
    """The slacks that fix ``means``, those that are ``faces`` of a box, and the ``others``.

    The ``box`` holds what the first two kinds say.
    """

    box: Limits
    means: list[Slack]
    faces: list[Slack]
    others: list[Slack]


def recognise(
    adversary: Adversary,
    d: int,
    row_data: object = None,
    X: Array | sp.sparray | None = None,
    traced: tuple[Constraint, ...] | None = None,
    by_entry: bool = False,
) -> Family | NoFamily:
    """The family of an adversary. ``X`` is read only if a bound depends on it.

    ``traced`` holds the adversary's constraints, if the caller has them already. With ``by_entry``
    the family must have ``limits``, whose kind does not depend on which rows are given.
    """
    data = None if row_data is None else as_floats(row_data, "row_data", infinite=True)
    if data is not None and not data.ndim:
        raise SpecError("row_data is a single number, but needs one entry for each row.")
    constraints = traced or trace(adversary, (d,), data)
    leaves = {} if data is None else {"row_data": data[:, None]}
    if X is not None and not isinstance(X, np.ndarray):
        found = family_of(constraints, Evaluator(leaves), d, by_entry)
        if isinstance(found, Family) or X.shape[0] * d > MAX_DENSE:
            return found
        X = X.toarray()
    if X is not None:
        leaves["x"] = X[:, None]
    return family_of(constraints, Evaluator(leaves), d, by_entry)


def family_of(
    constraints: tuple[Constraint, ...], at: Evaluator, d: int, by_entry: bool = False
) -> Family | NoFamily:
    """The same for constraints that are traced. ``at`` has the rows and their data."""
    try:
        with np.errstate(all="ignore"):
            return family_in(read_roles(constraints, at, d), constraints, by_entry)
    except Unreadable as error:
        return NoFamily(str(error))


def read_roles(constraints: tuple[Constraint, ...], at: Evaluator, d: int) -> Roles:
    """The first half of `family_of`. Raises `Unreadable`."""
    box = Limits(
        np.full((1, d), -np.inf), np.full((1, d), np.inf), np.zeros(d, bool), np.zeros((1, d))
    )
    means, faces, others = [], [], []
    for c in constraints:
        with _quoting(c):
            slack = read_slack(c, at, d)
            if c.moments and not slack.charges:
                box = replace(box, unbiased=box.unbiased | _unbiased_columns(slack, d))
                means.append(slack)
            elif not c.moments and (ends := _ends(slack)) is not None:
                box = _narrowed(box, *ends)
                faces.append(slack)
            else:
                others.append(slack)
    if "x" in at.leaves and len(box.low) + len(box.high) > 2:
        box = _on_edges(box, at.leaves["x"].reshape(-1, d))
    return Roles(box, means, faces, others)


def family_in(roles: Roles, constraints: tuple[Constraint, ...], by_entry: bool) -> Family:
    """The second half of `family_of`. Raises `Unreadable`."""
    box, others = roles.box, roles.others
    if len(others) == 1 and not by_entry:
        with suppress(Unreadable):
            return _one_norm(others[0], box)
    limits = as_limits(box, others, constraints)
    return Family("intervals" if _only_intervals(limits) else "budgets", limits=limits)


def as_ball(limits: Limits) -> Family | None:
    """Intervals that all rows share, and that are centred at ``x``, as a ball of the ∞-norm."""
    shared = len(limits.high) == 1 and np.array_equal(limits.low, -limits.high)
    if not shared or limits.budgets or limits.unbiased.any() or not limits.high.any():
        return None
    radii, noisy = limits.high[0], limits.high[0] > 0
    if (radii == radii[0]).all():
        return Family("ball", float(radii[0]), np.inf)
    return Family("ball", 1.0, np.inf, units=Units(noisy, 1 / radii[noisy]))


@contextmanager
def _quoting(c: Constraint) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"{c} {error}") from None


def _unbiased_columns(slack: Slack, d: int) -> Array:
    """The columns whose mean an equation fixes at ``x``."""
    c, slope = slack.constraint, slack.affine.slope
    if c.relation != "==" or c.pooled or slack.affine.offset.any():
        raise Unreadable("bounds a mean, and not by fixing it at x")
    columns = np.bincount(slope.inputs, minlength=d) > 0
    if slope.selects:
        fixes_all = slope.values.all() and np.isfinite(slope.values).all()
    else:
        fixes_all = len(slope.values) == 1 and _invertible(slope.matrix(d)[:, columns])
    if not fixes_all:
        raise Unreadable("fixes only some combinations of the mean")
    return columns


def _invertible(matrix: Array) -> bool:
    """Whether the columns are clearly independent, whatever their units."""
    if len(matrix) < matrix.shape[1] or not np.isfinite(matrix).all():
        return False
    return bool(np.linalg.cond(matrix / np.linalg.norm(matrix, axis=0)) < MAX_CONDITION)


def _ends(slack: Slack) -> tuple[Array, Array, Array] | None:
    """For a support that is a box: some columns, and the least and greatest move along each."""
    c, offset, slope = slack.constraint, slack.affine.offset, slack.affine.slope
    if c.semidefinite:
        return None
    if not slack.charges:
        most = -offset if c.relation == "==" else np.full((1, slope.size), np.inf)
        return _preimage(slope, -offset, most)
    charge, weight = slack.charges[0], slack.charges[0].weight
    every = np.arange(charge.argument.slope.size)
    if (charge.function, charge.parameter) == ("norm", np.inf) and weight.size == 1:
        entries, radii = every, offset / weight.values
    elif charge.function in ("abs", "square") and weight.selects:
        entries, radii = weight.inputs, offset[:, weight.outputs] / weight.values
        radii = radii if charge.function == "abs" else np.sqrt(radii)
    else:
        return None
    alone = len(slack.charges) == 1 and slope.empty and c.relation != "=="
    if not (alone and np.array_equal(entries, every) and (weight.values > 0).all()):
        return None
    centre = -charge.argument.offset
    return _preimage(charge.argument.slope, centre - radii, centre + radii)


def _preimage(slope: LinearMap, least: Array, most: Array) -> tuple[Array, Array, Array] | None:
    """The `_ends` that keep each entry of ``slope(δ)`` between two numbers."""
    if not slope.selects:
        return None
    idle = np.ones(slope.size, bool)
    idle[slope.outputs] = False
    holds = (least[:, idle] <= 0).all() and (most[:, idle] >= 0).all()
    least, most = least.take(slope.outputs, axis=1), most.take(slope.outputs, axis=1)
    low, high = least / slope.values, most / slope.values
    if (slope.values < 0).all():  # an end that all rows share keeps its one line
        low, high = high, low
    elif (slope.values < 0).any():
        low, high = np.minimum(low, high), np.maximum(low, high)
    if not slope.values.all():
        absent = slope.values == 0
        holds = holds & ~(absent & ((least > 0) | (most < 0))).any()
        low, high = np.where(absent, -np.inf, low), np.where(absent, np.inf, high)
    ordered = (least <= most).all() and (low < np.inf).all() and (high > -np.inf).all()
    if not (holds and ordered):
        raise Unreadable("cannot hold on every row")
    return slope.inputs, low, high


def _narrowed(box: Limits, columns: Array, low: Array, high: Array) -> Limits:
    d = len(box.unbiased)
    ends = []
    for old, new, tighter in ((box.low, low, np.maximum), (box.high, high, np.minimum)):
        if np.isinf(new).all():
            ends.append(old)
        elif np.array_equal(columns, np.arange(d)):
            ends.append(tighter(old, new))
        else:
            ends.append(np.array(np.broadcast_to(old, (max(len(old), len(new)), d))))
            tighter.at(ends[-1].T, columns, new.T)
    return replace(box, low=ends[0], high=ends[1])


def _on_edges(box: Limits, X: Array) -> Limits:
    low, high = box.low, box.high
    if (low > 0).any():
        low = np.where((low > 0) & (low <= EDGE_ROUNDING * np.abs(X)), 0.0, low)
    if (high < 0).any():
        high = np.where((high < 0) & (-high <= EDGE_ROUNDING * np.abs(X)), 0.0, high)
    return replace(box, low=low, high=high)


def _only_intervals(limits: Limits) -> bool:
    if limits.unbiased.any() or not np.isfinite(limits.high - limits.low).all():
        return False
    return all(
        (budget.scope, budget.form, len(budget.weights.absolute)) == ("pooled", "sum", 1)
        and not (budget.weights.square.any() or budget.weights.huber.any())
        for budget in limits.budgets
    )


def _one_norm(slack: Slack, box: Limits) -> Family:
    """A single bound on a norm or a matrix, with every column either frozen or unlimited."""
    c, d = slack.constraint, len(box.unbiased)
    noisy = ~((box.low == 0) & (box.high == 0)).all(axis=0)
    unlimited = (box.low[:, noisy] == -np.inf).all() and (box.high[:, noisy] == np.inf).all()
    if not (unlimited and noisy.any() and len(slack.charges) == 1 and slack.affine.slope.empty):
        raise Unreadable
    charge, unbiased = slack.charges[0], box.unbiased[noisy]
    if charge.argument.offset.any() or (unbiased.any() and not unbiased.all()):
        raise Unreadable
    if charge.function == "outer":
        if not unbiased.all() or scope_of(c) != "row" or c.relation == "<=":
            raise Unreadable
        return Family("covariance", matrix=_covariance(slack, charge, noisy))
    if c.slack.size > 1 or charge.function == "huber":
        raise Unreadable

    # An equation is as good as a bound: noise of mean zero tops a moment up, and lowers no loss.
    sign = -1.0 if c.relation == "==" and (charge.weight.values < 0).all() else 1.0
    degree = 2 if charge.function == "square" else 1
    p = charge.parameter if charge.function == "norm" else float(degree)
    measure, factor = _weighted(charge, sign * charge.weight.values, degree, noisy)
    units = _units(measure, noisy, p, d)
    sigma = (sign * slack.affine.offset / factor)[:, 0]
    if not (np.isfinite(sigma) & (sigma >= 0)).all():
        raise Unreadable

    kind = KINDS.get((scope_of(c), bool(unbiased.all()), degree))
    if kind is None or (kind == "ball" and c.relation == "==") or (c.pooled and len(sigma) > 1):
        raise Unreadable
    sigma = np.sqrt(sigma) if (kind, degree) == ("ball", 2) else sigma
    p = p if noisy.sum() > 1 else 2.0  # on a line all norms agree
    return Family(kind, float(sigma[0]) if len(sigma) == 1 else sigma, p, units=units)


KINDS: dict[tuple[str, bool, int], Kind] = {
    ("row", True, 1): "norm",
    ("row", True, 2): "square",
    ("pooled", False, 1): "wasserstein",
    ("pooled", False, 2): "wasserstein2",
    ("surely", False, 1): "ball",
    ("surely", False, 2): "ball",
}
"""By a bound's scope, whether the mean is fixed, and the power of the norm."""


def _weighted(charge: Charge, weights: Array, degree: int, noisy: Array) -> tuple[LinearMap, Array]:
    """A map that all rows share, and each row's factor, with ``charge = factor ‖map δ‖^degree``."""
    slope = charge.argument.slope
    slope = slope.restricted(noisy[slope.inputs])
    if not (weights > 0).all() or slope.empty or charge.weight.empty:
        raise Unreadable
    factor, values = weights[:, :1], slope.values
    if charge.function != "norm":
        of_entry = np.zeros((len(weights), slope.size))
        of_entry[:, charge.weight.inputs] = (weights / factor) ** (1 / degree)
        values = values * of_entry[:, slope.outputs]
    if slope.selects:
        values = np.abs(values)
    if len(values) > 1 or (values == values[:, :1]).all():
        factor, values = factor * np.abs(values[:, :1]) ** degree, values / np.abs(values[:, :1])
    if not (np.isfinite(values).all() and (values == values[:1]).all()):
        raise Unreadable
    return replace(slope, values=values[:1]).restricted(values[0] != 0), factor


def _units(measure: LinearMap, noisy: Array, p: float, d: int) -> Units | None:
    """The change of variables in which ``measure`` is the identity, or None if it is already."""
    order = np.argsort(measure.inputs)
    if measure.selects and np.array_equal(measure.inputs[order], np.flatnonzero(noisy)):
        factors = measure.values[0, order]
        return None if noisy.all() and (factors == 1).all() else Units(noisy, factors)
    matrix = measure.matrix(d)[np.unique(measure.outputs)][:, noisy]
    if not _invertible(matrix) or (p != 2 and len(matrix) > noisy.sum()):
        raise Unreadable
    return Units(noisy, matrix if len(matrix) == noisy.sum() else np.linalg.qr(matrix).R)


def _covariance(slack: Slack, charge: Charge, noisy: Array) -> Array:
    """The bound on the covariance of δ itself, which is zero along the frozen columns."""
    slope, weight, offset = charge.argument.slope, charge.weight, slack.affine.offset
    factor, size, d = weight.values.flat[:1], slope.size, len(noisy)
    in_place = np.array_equal(weight.inputs, np.arange(size**2)) and weight.selects
    shared = len(slope.values) == len(offset) == 1 and (weight.values == factor).all()
    if not (in_place and shared and (factor > 0 or slack.constraint.relation == "==")):
        raise Unreadable
    S = offset.reshape(size, size) / factor
    if not np.allclose(S, S.T, rtol=ASYMMETRY, atol=0) or square_root(S) is None:
        raise Unreadable
    measure = slope.matrix(d)[:, noisy]
    if np.array_equal(measure, np.eye(d)):
        return S
    if size != noisy.sum() or not _invertible(measure):
        raise Unreadable
    back = np.zeros((d, size))
    back[noisy] = np.linalg.inv(measure)
    return back @ S @ back.T
