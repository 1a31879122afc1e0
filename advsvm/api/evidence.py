"""``verify``: the checker, for evidence that a user brings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.candidate import Atoms, Candidate, known
from advsvm.certify.certificate import Certificate
from advsvm.certify.checker import certify, mean_bounds
from advsvm.certify.lower import Measurement
from advsvm.certify.results import Distribution
from advsvm.certify.upper import dual_feasible
from advsvm.errors import SpecError
from advsvm.memory import within_memory
from advsvm.reformulate.rules.general import General
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.options import Options, checked
from advsvm.solvers.slopes import Prices, complete
from advsvm.solvers.tally import Tally
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import as_floats
from advsvm.spec.frames import as_axis
from advsvm.spec.interval import Array
from advsvm.spec.labels import matched_axes, order_of
from advsvm.spec.problem import Problem, pose
from advsvm.spec.tracing import Constraint


def verify(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    *,
    distribution: Distribution | Sequence[Distribution | None] | None = None,
    multipliers: Sequence[ArrayLike | None] | None = None,
    row_data: ArrayLike | None = None,
    tol: float = 1e-6,
) -> Certificate:
    """What a conjectured distribution and conjectured multipliers prove about a worst case.

    Both are used as given. The distribution earns the lower bound, if it meets the constraints. The
    multipliers earn the upper bound ``sup loss + Σ multiplier * slack`` over the support, for which
    the slopes and the support's own multipliers are found here.

    Parameters
    ----------
    loss, adversary, x, row_data, tol
        As in `worst_case`.
    distribution : Distribution, or one for each row, optional
    multipliers : list, optional
        One entry for each constraint, with the shapes and signs of a result's ``multipliers``.
        The entry of a constraint without ``E`` is None.

    Returns
    -------
    Certificate
        Evidence that is missing or infeasible gives an infinite bound on its side, and ``reason``
        says why. There is no warning, since that is an answer too.

    Examples
    --------
    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> guess = adv.Distribution([-1, 3], [0.75, 0.25])
    >>> loss, adversary = lambda z: cp.pos(1 - z), adv.MeanSquare(3)
    >>> proof = verify(loss, adversary, 0, distribution=guess, multipliers=[-0.75, 0.125])
    >>> proof.ok, round(proof.lower, 6), round(proof.upper, 6)
    (True, 1.5, 1.5)
    """
    with within_memory():
        options, problem = checked("auto", None, tol), pose(loss, adversary, x, row_data)
        problem = problem.with_loss(problem.loss.numeric())
        problem = problem if multipliers is None else problem.expanded()
        atoms = None if distribution is None else _read_distributions(distribution, problem)
        prices = None if multipliers is None else _read_multipliers(multipliers, problem)
        tally = Tally(problem, options.tol)
        with np.errstate(all="ignore"):
            usable = None if prices is None or _wrong_sign(problem, prices) else prices
            if usable is not None:  # they also price any violation by the atoms
                tally.multipliers = {c: price.copy() for c, price in usable.items()}
            if atoms is not None:
                tally.offer(np.arange(problem.n), Candidate(atoms))
            if usable is not None:
                _bound_from_above(tally, usable, options)
            _hold_to_the_optimum(tally, options)
            hint = partial(_why_apart, tally, atoms, prices)
            return certify(problem, tally.bounds, options.tol, hint, atoms)


def _hold_to_the_optimum(tally: Tally, options: Options) -> None:
    """Needless far atoms widen both ``scale`` and what a ``residual`` allows.

    Where either matters, the real worst case is consulted. That can only make the verdict harsher.
    """
    found = tally.bounds.lower
    lower, upper = mean_bounds(tally.problem, tally.bounds)
    inexact = np.isfinite(lower) and found.residual.max() > CANCELLATION
    lenient = options.tol * abs(upper) < upper - lower <= options.tol * found.change.max()
    if not (inexact or lenient):
        return
    try:
        optimum = evaluate(tally.problem, options)
    except SpecError:  # there is evidence to check, but no program to solve
        return
    if optimum.certificate.ok:
        np.minimum(found.change, optimum._scale, out=found.change)
    if lower > optimum.value + options.tol * optimum._scale:
        found.value[:] = -np.inf


def _bound_from_above(tally: Tally, prices: Prices, options: Options) -> None:
    """Work through the rows in batches, and stop at the first whose multipliers are infeasible."""
    problem = tally.problem
    size = problem.n if problem.pooled else max(General(problem, "cone", None).rows_at_once(), 1)

    def bounded(rows: Array) -> bool:
        own = {c: price[rows] for c, price in prices.items()}
        for dual in complete(problem.take(rows), own, options):
            tally.offer(rows, Candidate(dual=dual))
            if not np.isin(rows, tally.open_rows()).any():
                break
        if np.isfinite(tally.bounds.upper.value[rows]).all():
            return True
        # One bad row spoils the program of its whole batch.
        return len(rows) > 1 and not problem.pooled and all(map(bounded, np.array_split(rows, 2)))

    for start in range(0, problem.n, size):
        if not bounded(np.arange(start, min(start + size, problem.n))):
            break


# ---- Saying what is wrong with the evidence ----


def _why_apart(tally: Tally, atoms: Atoms | None, prices: Prices | None) -> str:
    problem, bounds, reasons = tally.problem, tally.bounds, []
    if atoms is None:
        reasons.append("No distribution was given, so there is no lower bound.")
    elif np.isneginf(bounds.lower.value).any():
        reasons.append(_bad_weights(problem, atoms, tally.tol) or _violated(tally, atoms))
    if prices is None:
        reasons.append("No multipliers were given, so there is no upper bound.")
    elif wrong_sign := _wrong_sign(problem, prices):
        reasons.append(wrong_sign)
    elif (no_bound := np.isposinf(bounds.upper.value)).any():
        where = "" if problem.pooled else problem.where(no_bound)
        reasons.append(
            f"The multipliers seem infeasible{where}: no bound was found on the loss plus the "
            "priced slacks, over the support."
        )
    not_optimal = "Both bounds hold, but the distribution or the multipliers are not optimal."
    return " ".join(reasons) or not_optimal


def _bad_weights(problem: Problem, atoms: Atoms, tol: float) -> str | None:
    totals = atoms.weights.sum(axis=1)
    missing, off = np.isnan(totals), np.abs(totals - 1) > tol
    negative = atoms.weights.min(axis=1) < 0
    if missing.any():
        return f"No distribution was given{problem.where(missing)}, so there is no lower bound."
    if negative.any():
        return f"The distribution has a negative weight{problem.where(negative)}."
    if off.any():
        return f"The weights add up to {totals[off][0]:.9g}{problem.where(off)}, not to 1."
    return None


def _violated(tally: Tally, atoms: Atoms) -> str:
    measured = Measurement(tally.problem, atoms)
    for c in tally.problem.constraints:
        broken = ~(measured.residual(c) <= tally.tol)
        if broken.any():
            row = broken.argmax()
            amounts = measured.violation(c).surely[row]
            amount = amounts.max() if c.moments else amounts[measured.held[row]].max()
            by = "" if c.semidefinite else f" by {amount:.3g}"
            where = "" if c.pooled else tally.problem.where(broken)
            return f"The distribution violates {c}{by}{where}."
    if measured.worst_residual().max() > CANCELLATION:
        return "The distribution misses a moment by a little, and so beats the worst case."
    return "The loss has no finite mean under the distribution."


def _wrong_sign(problem: Problem, prices: Prices) -> str | None:
    for c, price in prices.items():
        wrong = dual_feasible(c, price)[1][:, 0]
        if wrong.any():
            sign = "positive" if c.sign > 0 else "negative"
            needed = f"{sign} semidefinite" if c.semidefinite else f"{sign} or zero"
            where = "" if c.pooled else problem.where(wrong)
            return f"The multiplier of {c} is infeasible{where}: it must be {needed}."
    return None


# ---- Reading the evidence ----


def _read_distributions(given: object, problem: Problem) -> Atoms:
    """Shorter ones are padded with atoms of no weight. A row without one has weights of NaN."""
    each: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if not all(one is None or isinstance(one, Distribution) for one in each):
        raise SpecError(
            "distribution must be a Distribution(points, weights), or a list with one for each "
            f"row, not {given!r:.80}."
        )
    if len(each) != problem.n:
        raise SpecError(
            f"distribution must be a list with one Distribution for each row of x: {problem.n}, "
            f"not {len(each)}."
        )
    count = max((len(one.weights) for one in each if one is not None), default=1)
    points, weights = np.repeat(problem.X[:, None], count, axis=1), np.zeros((problem.n, count))
    for row, one in enumerate(each):
        if one is None:
            weights[row] = np.nan
            continue
        m, d = one.points.shape
        if d != problem.d:
            raise SpecError(
                f"The distribution's points have shape {(m, d)}, but a point has {problem.d} "
                f"coordinates. Give them the shape (m, {problem.d})."
            )
        order = order_of(one._columns, problem.labels.columns, "The distribution") or slice(None)
        points[row, :m], weights[row, :m] = one.points[:, order], one.weights
    return Atoms(points, weights, np.zeros(weights.shape, int), np.zeros(problem.n, bool))


def _read_multipliers(given: object, problem: Problem) -> Prices:
    constraints = problem.constraints
    entries = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(entries, list | tuple) or len(entries) != len(constraints):
        raise SpecError(
            f"multipliers must be a list with {len(constraints)} entries, one for each of: "
            f"{', '.join(map(str, constraints))}. Put None for a constraint without E."
        )
    prices = {}
    for c, entry in zip(constraints, entries):
        if c.moments and entry is None:
            raise c.error("this constraint needs a multiplier, which may be 0.")
        if c.moments:
            prices[c] = _read_price(c, entry, problem)
        elif entry is not None:
            raise c.error("the support's multipliers are found for you. Put None in its place.")
    return prices


def _read_price(c: Constraint, entry: ArrayLike, problem: Problem) -> Array:
    """One multiplier may serve all rows. NaN, which a result has for idle entries, counts as 0."""
    name, own = f"The multiplier of {c}", c.slack.shape
    by_row = problem.names is not None and np.ndim(entry) > len(own)
    rows = as_axis(problem.labels.index) if by_row else problem.labels.columns
    value = as_floats(matched_axes(entry, name, rows, problem.labels.columns), name, missing=True)
    expected = own if c.pooled or problem.names is None else (problem.n, *own)
    if value.shape not in (expected, own) and not value.size == c.slack.size == 1:
        raise c.error(f"its multiplier has shape {value.shape}, but needs {expected}.")
    price = c.sign * known(value).reshape(-1, *own)
    if c.semidefinite:  # only the symmetric part meets the slack
        price = (price + price.swapaxes(1, 2)) / 2
    return np.broadcast_to(price.reshape(-1, 1, c.slack.size), (problem.n, 1, c.slack.size))
