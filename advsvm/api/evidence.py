"""``verify``: the checker, for evidence that a user brings."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.certify.certificate import Certificate
from advsvm.certify.checker import certify
from advsvm.certify.lower import Measurement
from advsvm.certify.results import Distribution
from advsvm.certify.upper import dual_feasible
from advsvm.errors import SpecError
from advsvm.reformulate.rules.general import General
from advsvm.solvers.options import Options, checked
from advsvm.solvers.slopes import complete
from advsvm.solvers.tally import Tally
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import as_floats
from advsvm.spec.interval import Array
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
    >>> proof = verify(
    ...     lambda z: cp.pos(1 - z), adv.MeanSquare(3), 0, distribution=guess, multipliers=[-0.75, 0.125]
    ... )
    >>> proof.ok, round(proof.lower, 9), round(proof.upper, 9)
    (True, 1.5, 1.5)
    """
    options, problem = checked("auto", None, tol), pose(loss, adversary, x, row_data)
    problem = problem.with_loss(problem.loss.numeric())
    atoms = None if distribution is None else _read_distribution(distribution, problem)
    prices = None if multipliers is None else _read_multipliers(multipliers, problem)
    tally = Tally(problem, options.tol)
    with np.errstate(all="ignore"):
        wrong_sign = prices and _wrong_sign(problem, prices)
        if prices is not None and not wrong_sign:
            tally.multipliers = {c: price.copy() for c, price in prices.items()}
        if atoms:
            tally.offer(np.arange(problem.n), Candidate(atoms))
        if prices is not None and not wrong_sign:
            _bound_from_above(tally, prices, options)

        def hint() -> str:
            return " ".join(_reasons(tally, atoms, prices, wrong_sign or None))

        return certify(problem, tally.bounds, options.tol, hint, atoms)


def _bound_from_above(tally: Tally, prices: dict[Constraint, Array], options: Options) -> None:
    """A row gets a bound only if a solver finds that its Lagrangian has one.

    The checker would charge for any infeasibility and still give a true bound, but that would be
    the bound of other multipliers than the user's.
    """
    problem = tally.problem
    count = problem.n if problem.pooled else max(General(problem, "cone", None).rows_at_once(), 1)
    batches = np.array_split(np.arange(problem.n), -(-problem.n // count))
    for rows in batches:
        parts = [rows]
        while parts:
            part = parts.pop()
            for dual in complete(
                problem.take(part), {c: p[part] for c, p in prices.items()}, options
            ):
                tally.offer(part, Candidate(dual=dual))
                if not np.isin(part, tally.open_rows()).any():
                    break
            if (
                np.isinf(tally.bounds.upper.value[part]).all()
                and len(part) > 1
                and not problem.pooled
            ):
                parts += np.array_split(part, 2)[::-1]  # find the row that is to blame
            elif np.isinf(tally.bounds.upper.value[part]).any():
                return


def _reasons(
    tally: Tally,
    atoms: Atoms | None,
    prices: dict[Constraint, Array] | None,
    wrong_sign: str | None,
) -> Iterator[str]:
    problem, bounds = tally.problem, tally.bounds
    no_upper, no_lower = np.isposinf(bounds.upper.value), np.isneginf(bounds.lower.value)
    if atoms is None:
        yield "No distribution was given, so there is no lower bound."
    elif no_lower.any():
        yield _why_infeasible(problem, atoms, tally.tol)
    if prices is None:
        yield "No multipliers were given, so there is no upper bound."
    elif wrong_sign:
        yield wrong_sign
    elif no_upper.any():
        yield (
            f"The multipliers are infeasible{problem.where(no_upper)}: no bound was found on the "
            "loss plus the priced slacks, over the support."
        )
    if not (no_upper.any() or no_lower.any()):
        yield "Both bounds hold, but the distribution or the multipliers are not optimal."


def _why_infeasible(problem: Problem, atoms: Atoms, tol: float) -> str:
    totals, negative = atoms.weights.sum(axis=1), (atoms.weights < 0).any(axis=1)
    if (missing := ~atoms.weights.any(axis=1)).any():
        return f"No distribution was given{problem.where(missing)}, so there is no lower bound."
    if negative.any():
        return f"The distribution has a negative weight{problem.where(negative)}."
    if (off := np.abs(totals - 1) > tol).any():
        return f"The distribution's weights add up to {totals[off][0]:.9g}{problem.where(off)}, not to 1."
    measured = Measurement(problem, atoms)
    for c in problem.constraints:
        if (broken := ~(measured.residual(c) <= tol)).any():
            found = measured.violation(c).surely
            amount = (found if c.moments else found * measured.held[..., None])[
                broken.argmax()
            ].max()
            return f"The distribution violates {c} by {amount:.3g}{problem.where(broken) * (not c.pooled)}."
    return "The loss has no finite mean under the distribution."


def _wrong_sign(problem: Problem, prices: dict[Constraint, Array]) -> str | None:
    for c, price in prices.items():
        if (wrong := dual_feasible(c, price)[1][:, 0]).any():
            sign = "positive" if c.sign > 0 else "negative"
            needed = f"{sign} semidefinite" if c.semidefinite else f"{sign} or zero"
            where = problem.where(wrong) * (not c.pooled)
            return f"The multiplier of {c} is infeasible{where}: it must be {needed}."
    return None


def _read_distribution(
    given: Distribution | Sequence[Distribution | None], problem: Problem
) -> Atoms:
    n, d = problem.X.shape
    each = [given] if isinstance(given, Distribution) else given
    if not isinstance(each, Sequence) or not all(
        isinstance(one, Distribution | None) for one in each
    ):
        raise SpecError(
            f"distribution must be a Distribution(points, weights), or a list with one for each "
            f"row, not {given!r:.80}."
        )
    if len(each) != n:
        raise SpecError(
            f"x has {n} rows, but distribution has {len(each)}. Pass a list with one for each row."
        )
    each = list(each)
    count = max((len(one.weights) for one in each if one), default=1)
    points, weights = np.repeat(problem.X[:, None], count, axis=1), np.zeros((n, count))
    for row, one in enumerate(each):
        if one is None:
            continue
        if one.points.shape[1] != d:
            raise SpecError(
                f"The distribution's points have {one.points.shape[1]} coordinates, but x has {d}. "
                f"Give points the shape (m, {d})."
            )
        points[row, : len(one.weights)], weights[row, : len(one.weights)] = one.points, one.weights
    return Atoms(points, weights, np.zeros((n, count), int), np.zeros(n, bool))


def _read_multipliers(
    given: Sequence[ArrayLike | None], problem: Problem
) -> dict[Constraint, Array]:
    """The price of each moment's slack, ``(n, 1, size)``."""
    constraints = problem.constraints
    if not isinstance(given, Sequence | np.ndarray) or len(given) != len(constraints):
        raise SpecError(
            f"multipliers must be a list with {len(constraints)} entries, one for each of: "
            f"{', '.join(map(str, constraints))}. Put None for a constraint without E."
        )
    prices = {}
    for c, entry in zip(constraints, given):
        if (entry is None) == bool(c.moments):
            what = (
                "needs a multiplier, which may be 0"
                if c.moments
                else "takes None, since its multipliers are found for you"
            )
            raise c.error(f"in multipliers, this constraint {what}.")
        if entry is None:
            continue
        value = as_floats(entry, f"The multiplier of {c}", missing=True)
        own = c.slack.shape
        shapes = [own] if c.pooled or problem.names is None else [(problem.n, *own), own]
        if value.shape not in shapes and not (value.size == c.slack.size == 1):
            raise c.error(f"its multiplier has shape {value.shape}, but needs {shapes[0]}.")
        value = c.sign * value.reshape(-1, *own)
        if c.semidefinite:  # only the symmetric part meets the slack
            value = (value + value.swapaxes(1, 2)) / 2
        prices[c] = np.broadcast_to(
            value.reshape(-1, 1, c.slack.size), (problem.n, 1, c.slack.size)
        )
    return prices
