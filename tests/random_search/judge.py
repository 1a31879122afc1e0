"""Solve one random problem with advsvm, and judge the answer without it."""

import warnings

import numpy as np

import advsvm as adv
from random_search import oracle
from random_search.problem import Problem
from random_search.supports import ROUNDING

TOL = 1e-6  # the default of worst_case
EXACT = 1e-12  # a violation, or a gap at a value of zero, that counts as rounding
REGION_MARGIN = 1e-9  # an atom this close to a region is in it


def outcome(seed, units=None, kind="plain", lp=True):
    """What advsvm answered and what is wrong with it. Values are in plain units.

    ``faults`` lists the false claims, and ``wrong`` says whether there is one. ``remarks`` lists
    what is true but falls short. ``grid`` is the oracle's lower bound from its own moves alone,
    and ``floor`` its best one, for which it may also start from advsvm's atoms.
    """
    problem, units = Problem.draw(seed, kind), units or {}
    loss, adversary, x = problem.posed(**units)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        result = adv.worst_case(loss, adversary, x)
    size = 1 if problem.probability else units.get("size", 1)
    unit = units.get("scale", 1) * units.get("columns", 1)
    lower, upper = result.certificate.lower / size, result.certificate.upper / size
    # A row's loss is rounded both where the row is and where the loss was centred.
    offsets = 0 if problem.offsets is None else np.abs(problem.offsets)
    positions = np.abs(np.atleast_2d(x)) / unit + offsets
    rows = [
        _Row(row, position, distribution, point, unit, lp)
        for row, position, distribution, point in zip(
            problem.rows(), positions, result.distributions, np.atleast_2d(x)
        )
    ]

    def mean(name):
        return float(np.mean([getattr(row, name) for row in rows]))

    found = {
        "ok": result.certificate.ok,
        "reason": result.certificate.reason,
        "exact": adv.compile(loss, adversary, x).exact,
        "unbounded": problem.is_unbounded(),
        "value": result.value / size,
        "lower": lower,
        "grid": mean("grid"),
        "floor": mean("floor"),
        "scale": 1.0 if problem.probability else max(abs(upper), mean("change")),
        "violation": max(row.violation for row in rows),
    }
    faults = []
    if not min(upper, found["value"]) >= found["floor"]:
        faults.append(f"upper is {found['floor'] - upper:.1e} below a value that is earned")
    elif any(value / size < row.floor for value, row in zip(result.values, rows)):
        faults.append("a row's value is below one that is earned")
    if found["unbounded"] and upper < np.inf:
        faults.append("upper is finite, but the problem is unbounded")
    if found["violation"] > 2 * TOL:
        faults.append(f"the distribution violates the spec by {found['violation']:.1e}")
    if not lower - ROUNDING * abs(lower) <= mean("most"):
        faults.append(f"the distribution earns {lower - mean('most'):.1e} less than lower")
    allowed = TOL * found["scale"] + (mean("most") - mean("least")) + EXACT
    if found["ok"] and not abs(upper - lower) <= allowed:
        faults.append(f"ok, but the gap is {upper - lower:.1e} at a scale of {found['scale']:.1e}")

    remarks = []
    if found["violation"] > EXACT:
        remarks.append("violation beyond rounding")
    if problem.probability and found["ok"] and upper - lower > max(1e-3 * upper, EXACT):
        remarks.append("tail without three digits")
    if not (found["unbounded"] or np.isfinite(upper)):
        remarks.append("bounded, but no upper bound")
    return found | {"faults": faults, "wrong": bool(faults), "remarks": remarks}


class _Row:
    """One row's distribution, measured, and the oracle's lower bounds for that row.

    The distribution earns between ``least`` and ``most``, which differ by rounding. ``change`` is
    the mean change of the loss over its moves.
    """

    def __init__(self, problem, position, distribution, x, unit, lp):
        self.grid = oracle.lower_bound(problem, position) if lp else -np.inf
        self.floor = max(self.grid, oracle.earned(problem, *problem.reference, position))
        self.least = self.most = -np.inf
        self.change = self.violation = 0.0
        if distribution is None:
            return
        u, weights = (distribution.points - x) / unit, distribution.weights
        margin = problem.rounding(u, position) + REGION_MARGIN * problem.probability
        self.most = weights @ problem.loss(u, margin)
        self.least = self.most if problem.probability else weights @ problem.loss(u, -margin)
        self.change = weights @ np.abs(problem.loss(u) - problem.loss(0 * u[:1]))
        self.violation = violation(problem, u, weights, position)
        self.floor = max(self.floor, oracle.earned(problem, u, weights, position))
        if lp:
            self.floor = max(self.floor, oracle.lower_bound(problem, position, u, rounds=8))


def violation(problem, u, weights, position):
    """How far a distribution is from the spec, beyond what the rounding of its points explains.

    Each constraint's violation is relative to the mean size of its terms, if that exceeds 1.
    """
    blur = ROUNDING * (np.abs(u) + position)
    lines = problem.lines(u)
    noises = [0 * line for line in lines]
    for step in np.eye(problem.dimension):
        moved = problem.lines(u + blur * step)
        noises = [noise + np.abs(a - b) for noise, a, b in zip(noises, moved, lines)]

    def mean(array):
        return np.tensordot(weights, array, 1)

    (equal, less, matrices), (equal_noise, less_noise, matrix_noise) = lines, noises
    largest = np.linalg.eigvalsh(mean(matrices))[:, -1]
    outside = np.abs(problem.project(u) - u) - 4 * blur.max(axis=1, keepdims=True)
    violations = [
        [abs(weights.sum() - 1), -weights.min()],
        (np.abs(mean(equal)) - mean(equal_noise)) / np.maximum(mean(np.abs(equal)), 1),
        (mean(less) - mean(less_noise)) / np.maximum(mean(np.abs(less)), 1),
        largest - mean(matrix_noise).sum(axis=(1, 2)),
        (outside / np.maximum(np.abs(u), 1)).ravel(),
    ]
    return float(np.nan_to_num(np.concatenate(violations), nan=np.inf).max())
