"""The worst case of a loss of numbers: plan, work through the rows in batches, and certify."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache, partial

import numpy as np

from advsvm.certify.candidate import known
from advsvm.certify.certificate import Certificate
from advsvm.certify.checker import Bounds, certify, scale_of
from advsvm.certify.lower import Lower, Measurement
from advsvm.certify.results import Distribution, Distributions, WorstCase
from advsvm.certify.upper import Upper
from advsvm.errors import SpecError
from advsvm.reformulate.planner import plan
from advsvm.reformulate.rule import Rule
from advsvm.reformulate.rules.sums import Expand, SumRule
from advsvm.reformulate.scaling import choose_scaling
from advsvm.solvers.options import Options
from advsvm.solvers.retries import Loop
from advsvm.solvers.route import Route
from advsvm.solvers.sums import SumLoop
from advsvm.solvers.tally import Tally
from advsvm.spec.bounds import at_current_values
from advsvm.spec.frames import Axis
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

KEPT = 10_000_000
"""How many numbers a result holds in its distributions. The others are made again on request."""

FAR_OUT = 8
"""In steps. Raw moments of degree eight about a mean this far from zero have lost eight digits."""

NEAR_OVERFLOW = 1e154
"""The square root of the largest float."""


def evaluate(problem: Problem, options: Options) -> WorstCase:
    """Under ``form="auto"``, the expansion of a sum stands behind its split, up to the cap."""
    problem = at_current_values(problem)
    rule = plan(problem, options.form)
    if isinstance(rule, Expand) and rule.expanded:
        return evaluate(rule.expanded, options)
    result = _evaluate(problem, rule, options)
    may_retry = options.form == "auto" and not options.solver.stopped
    if isinstance(rule, SumRule) and may_retry and not result.certificate.ok:
        with suppress(SpecError):
            other = evaluate(problem.expanded(), options)
            if other.certificate.ok or other.certificate.gap < result.certificate.gap:
                return other
    return result


def _evaluate(problem: Problem, rule: Rule, options: Options) -> WorstCase:
    n = problem.n
    count, route = n if problem.pooled else max(rule.rows_at_once(), 1), Route(rule, options)

    def solve(start: int, seek_attained: bool = True) -> Tally:
        batch = problem if count >= n else problem.take(np.arange(start, min(start + count, n)))
        if isinstance(rule, SumRule):
            return SumLoop(batch, rule, options).run(seek_attained)
        return Loop(batch, route).run(seek_attained)

    kept, tallies, room, attained = {}, [], KEPT, True
    for start in range(0, n, count):
        tally = solve(start, attained)
        attained &= not tally.atoms.limit.any()
        room -= tally.atoms.points.size
        if room > 0 or not start:
            kept[start] = tally
        else:
            tally.atoms = tally.atoms.take(np.zeros(0, int))
        tallies.append(tally)
    solve_again = lru_cache(maxsize=1)(solve)

    def locate(row: int) -> tuple[Tally, int]:
        return kept.get(row - row % count) or solve_again(row - row % count), row % count

    certificate, bounds = conclude(problem, tallies)
    values = bounds.upper.value
    if problem.pooled and np.isfinite(certificate.gap):
        values = bounds.lower.value + certificate.gap
    elif np.isinf(certificate.upper) and np.isfinite(values).all():  # the problem was misread
        values = values + np.inf
    if problem.loss.probability and not problem.pooled:
        certain = problem.loss.b.high.max()
        values = np.where(np.isfinite(values), np.minimum(values, certain), values)
    return WorstCase(
        certificate.upper,
        values,
        options.solver.explain(certificate),
        Distributions(n, lambda row: _distribution(*locate(row), problem.labels.columns)),
        bool(attained and certificate.ok),
        _multipliers(problem, tallies),
        rule.reported_form,
        scale_of(problem, bounds, options.tol),
        lambda row, points: _curves(*locate(row), points),
        problem.labels,
    )


def conclude(problem: Problem, tallies: Sequence[Tally]) -> tuple[Certificate, Bounds]:
    """One certificate for the mean over all rows, and each row's bounds."""

    def joined(side: str, kind: type) -> list[Array]:
        return [
            np.concatenate([getattr(getattr(t.bounds, side), f.name) for t in tallies])
            for f in fields(kind)
        ]

    bounds = Bounds(Upper(*joined("upper", Upper)), Lower(*joined("lower", Lower)))
    hint, first = partial(_hint, problem, bounds, tallies), tallies[0]
    return certify(problem, bounds, first.tol, hint, first.atoms), bounds


def _hint(problem: Problem, bounds: Bounds, tallies: Sequence[Tally]) -> str:
    """The likely cause of a gap, and its remedy."""
    hints, where = [], problem.where
    no_upper, no_lower = np.isposinf(bounds.upper.value), np.isneginf(bounds.lower.value)
    if no_upper.any() and any(tally.mismatch for tally in tallies):
        return (
            "advsvm's split of the sum differs from the problem as written, so there is no upper "
            "bound. Spell it another way, and please report this."
        )
    if (largest := _largest_slack(problem)) > NEAR_OVERFLOW:
        return (
            f"The spec holds a number as large as {largest:.0e}, and sums or squares of such "
            "numbers overflow. Measure x in larger units."
        )
    # A program lets vanishing mass into an event even if its probability must be exactly zero.
    events = any("indicator" in c.slack.uses for c in problem.moments)
    unbounded = no_upper & np.concatenate([tally.unbounded for tally in tallies])
    if unbounded.any() and not events:
        hints.append(
            f"The worst case is unbounded{where(unbounded)}: the adversary can move ever "
            "further in a direction that raises the loss. Bound a moment or the support."
        )
    elif no_upper.any():
        hints.append(
            f"No upper bound could be proved{where(no_upper)}, and the worst case may be "
            "unbounded. Bound a moment or the support of every coordinate."
            + " State a probability of zero as a support."
            * events
        )
    if relaxed := list(dict.fromkeys(str(c) for tally in tallies for c in tally.relaxed)):
        hints.append(f"The upper bound relaxes {' and '.join(relaxed)}, and may be loose.")
    if no_lower.any():
        hints.append(f"No distribution was found that meets the spec{where(no_lower)}.")
    if _powers_are_far_out(problem):
        hints.append(
            "Raw moments far from zero lose most of their digits to rounding. Give central "
            "moments instead, as in E((xbar - x) ** 4), with x at the mean."
        )
    elif tallies[0].swamped():
        hints.append(
            "Rounding in the expressions as written swamps the tolerance. Write moments of "
            "xbar - x, centre the data, and avoid matrices that are nearly singular."
        )
    hints += [tally.left_out for tally in tallies if tally.left_out][:1]
    return " ".join(hints) or "The solver was not accurate enough. Try another form or solver."


def _largest_slack(problem: Problem) -> float:
    """The most by which x itself meets or misses a bound on a moment, if that is finite."""
    with np.errstate(all="ignore"):
        at_x = problem.on(problem.X[:, None])
        slacks = [np.abs(at_x(c.slack)) for c in problem.moments]
    return max((s[np.isfinite(s)].max(initial=0) for s in slacks), default=0.0)


def _powers_are_far_out(problem: Problem) -> bool:
    """Whether the base of a high power in a moment is many steps from zero at the centre."""
    nodes = [node for c in problem.moments for node in c.slack.walk()]
    bases = [n.args[0] for n in nodes if n.multiplies and n.elementwise and n.data > 2]
    if not bases:
        return False
    scaling = choose_scaling(problem)
    at, further = (problem.on((scaling.centre + k * scaling.step)[:, None]) for k in (0, 1))
    return any((abs(at(u)) > FAR_OUT * abs(further(u) - at(u))).any() for u in bases)


def _multipliers(problem: Problem, tallies: Sequence[Tally]) -> list[Array | None]:
    result: list[Array | None] = []
    for c in problem.constraints:
        if c.moments:
            prices = c.sign * np.concatenate([tally.multipliers[c] for tally in tallies])
            prices = prices.reshape(-1, *c.slack.shape)
            result.append(prices[0] if problem.names is None or c.pooled else prices)
        else:
            result.append(None)
    return result


def _distribution(tally: Tally, row: int, columns: Axis) -> Distribution | None:
    if np.isneginf(tally.bounds.lower.value[row]):
        return None
    weights = tally.atoms.weights[row]
    points, index = np.unique(tally.atoms.points[row, weights > 0], axis=0, return_inverse=True)
    return Distribution(points, np.bincount(index.ravel(), weights[weights > 0]))._named(columns)


def _curves(tally: Tally, row: int, points: Array) -> tuple[Array, Array]:
    """The loss at the points, and the dual's function that lies above it on the support."""
    problem = tally.problem.take(np.array([row]))
    with np.errstate(all="ignore"):
        measured, on = Measurement.of_points(problem, points), problem.on(points[None])
        above = np.full(len(points), tally.bounds.upper.value[row])
        for c, multiplier in tally.multipliers.items():
            price = known(multiplier[row, 0])
            above = above - np.where(price == 0, 0, price * on.flat(c.slack)[0]).sum(axis=1)
        return measured.earned()[0].max(axis=1), np.where(measured.supported()[0], above, np.nan)
