"""Sweep a bound over four orders of magnitude, beside a DPP problem that was written by hand.

Run ``python -m benchmarks.sweeps [--sweeps N]`` from the root.

Each side builds one problem with a ``cp.Parameter``, and solves it once before the clock starts.
Both then take turns at each value, with Clarabel at its defaults. A time is the mean CPU time of a
re-solve over the first sweep, so it includes any new choice of units. That is repeated on new
problems, and the least is kept.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm import Adversary, E
from benchmarks.harness import machine, markdown

AGREEMENT = 1e-5  # of the optimum; neither side is solved more finely than Clarabel's defaults
VALUES = np.logspace(-2, 2, 21)  # times the case's typical value

TAIL, AVERSION = 0.2, 10.0  # of Mohajerin Esfahani and Kuhn's mean-CVaR portfolio
PIECES = [(-1.0, AVERSION), (-1 - AVERSION / TAIL, AVERSION * (1 - 1 / TAIL))]
MEAN, SHORTAGE, RISK = 10.0, 5.0, 0.05


def returns(n, d):
    rank, random = np.arange(1, d + 1) * 10 / d, np.random.default_rng(0)
    samples = random.normal(0, 0.02, (n, 1)) + random.normal(0.03 * rank, 0.025 * rank, (n, d))
    return np.maximum(samples, -0.9)


def least(objective, constraints=()):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def portfolio(adversary, n, bound):
    w, t = cp.Variable(10, nonneg=True), cp.Variable()

    def loss(z):
        return cp.maximum(*(a * (w @ z) + b * t for a, b in PIECES))

    return least(adv.sup_expectation(loss, adversary(bound), returns(n, 10)), [cp.sum(w) == 1])


def type_1_by_hand(n, radius):
    X, w, t, s = returns(n, 10), cp.Variable(10, nonneg=True), cp.Variable(), cp.Variable(n)
    above = [s >= a * (X @ w) + b * t for a, b in PIECES]
    steepest = max(abs(a) for a, _ in PIECES) * cp.norm(w)
    return least(radius * steepest + cp.mean(s), [cp.sum(w) == 1, *above])


def with_floor(radius):
    return adv.Wasserstein(radius, p=1) & adv.Box(-1, np.inf)


def with_floor_by_hand(n, radius):
    X, w, t, s = returns(n, 10), cp.Variable(10, nonneg=True), cp.Variable(), cp.Variable(n)
    price, constraints = cp.Variable(), [cp.sum(w) == 1]
    for a, b in PIECES:
        floor = cp.Variable((n, 10), nonneg=True)
        slopes = floor + a * cp.outer(np.ones(n), w)
        height = a * (X @ w) + b * t + cp.sum(cp.multiply(floor, X + 1), axis=1)
        constraints += [s >= height, slopes <= price, -slopes <= price]
    return least(radius * price + cp.mean(s), constraints)


def type_2_by_hand(n, radius):
    """With the price divided by the radius, which keeps it accurate over the whole sweep."""
    X, w, t, s = returns(n, 10), cp.Variable(10, nonneg=True), cp.Variable(), cp.Variable(n)
    price, gain = cp.Variable(), cp.Variable()
    above = [s >= a * (X @ w) + b * t + radius * a**2 / 4 * gain for a, b in PIECES]
    constraints = [cp.sum(w) == 1, cp.quad_over_lin(w, price) <= gain, *above]
    return least(radius * price + cp.mean(s), constraints)


def labelled(n):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, 10))
    return X, np.sign(X @ random.normal(size=10) + random.normal(size=n))


def svm(adversary, n, sigma):
    (X, y), w, c = labelled(n), cp.Variable(10), cp.Variable()
    return least(adv.sup_expectation(adv.hinge(w, y, intercept=c), adversary(sigma), X))


def mean_norm_by_hand(n, sigma):
    (X, y), w, c = labelled(n), cp.Variable(10), cp.Variable()
    return least(cp.mean(cp.pos(1 - cp.multiply(y, X @ w + c))) + sigma * cp.norm(w) / 2)


def mean_square_by_hand(n, deviation):
    (X, y), w, c, spread = labelled(n), cp.Variable(10), cp.Variable(), cp.Variable()
    h = 1 - cp.multiply(y, X @ w + c)
    roots = cp.norm(cp.vstack([spread * np.ones(n), h]), axis=0)
    return least(cp.mean(roots + h) / 2, [deviation * cp.norm(w) <= spread])


def newsvendor(adversary, variance):
    q = cp.Variable()
    cost = adv.sup_expectation(
        lambda z: cp.maximum(q - z, SHORTAGE * (z - q)), adversary(variance), MEAN
    )
    return least(cost)


def on_half_line(variance):
    return Adversary(lambda z, x: [E(z) == x, E((z - x) ** 2) == variance, z >= 0])


def newsvendor_by_hand(has_floor, variance):
    """``a δ² + b δ + c`` lies above both pieces."""
    q, a, b, c = (cp.Variable() for _ in range(4))
    constraints = []
    for slope in (-1, SHORTAGE):
        floor = cp.Variable(nonneg=True) if has_floor else 0
        height = c - slope * (MEAN - q) - floor * MEAN
        constraints.append(cp.SOC(a + height, cp.hstack([b - slope - floor, a - height])))
    return least(variance * a + c, constraints)


def items(d, multiple):
    """Newsvendors who share a limit on their stock, and know each item's mean and variance."""
    q, means = cp.Variable(d), np.linspace(MEAN, 2 * MEAN, d)
    demand = Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) <= multiple * means])
    cost = adv.sup_expectation(
        lambda z: cp.sum(cp.maximum(q - z, SHORTAGE * (z - q))), demand, means
    )
    return least(cost, [cp.sum(q) <= means.sum()])


def items_by_hand(d, multiple):
    """Scarf's formula for each item."""
    q, means = cp.Variable(d), np.linspace(MEAN, 2 * MEAN, d)
    roots = cp.norm(cp.vstack([multiple * np.sqrt(means), means - q]), axis=0)
    costs = q - means + (1 + SHORTAGE) * (roots + means - q) / 2
    return least(cp.sum(costs), [cp.sum(q) <= means.sum()])


def value_at_risk(d, multiple):
    X, w, limit = returns(500, d), cp.Variable(d, nonneg=True), cp.Variable()
    noise = adv.Covariance(multiple * np.cov(X.T))
    safe = adv.chance(lambda z: [-w @ z <= limit], noise, X.mean(axis=0), RISK)
    return least(limit, [cp.sum(w) == 1, *safe])


def value_at_risk_by_hand(d, multiple):
    X, w, spread = returns(500, d), cp.Variable(d, nonneg=True), cp.Variable()
    deviation = cp.norm(np.linalg.cholesky(np.cov(X.T)).T @ w)
    limit = np.sqrt((1 - RISK) / RISK) * multiple * spread - X.mean(axis=0) @ w
    return least(limit, [cp.sum(w) == 1, deviation <= spread])


class Case(NamedTuple):
    name: str
    typical: float
    ours: Callable
    by_hand: Callable


def cases():
    for name, adversary, by_hand, sizes in [
        ("type 1", adv.Wasserstein, type_1_by_hand, (30, 1000)),
        ("type 1 with a floor", with_floor, with_floor_by_hand, (30, 300)),
        ("type 2", partial(adv.Wasserstein, order=2), type_2_by_hand, (30, 1000)),
    ]:
        for n in sizes:
            ours = partial(portfolio, adversary, n)
            yield Case(f"Wasserstein portfolio, {name}, {n} rows", 0.01, ours, partial(by_hand, n))
    for name, adversary, by_hand in [
        ("MeanNorm", adv.MeanNorm, mean_norm_by_hand),
        ("MeanSquare", lambda deviation: adv.MeanSquare(deviation**2), mean_square_by_hand),
    ]:
        ours = partial(svm, adversary, 200)
        yield Case(f"SVM, `{name}`, 200 rows", 0.1, ours, partial(by_hand, 200))
    for name, adversary in [("", adv.MeanSquare), (", `z >= 0`", on_half_line)]:
        ours, by_hand = partial(newsvendor, adversary), partial(newsvendor_by_hand, bool(name))
        yield Case(f"Scarf's newsvendor{name}", 4.0, ours, by_hand)
    ours, by_hand = lambda root: items(50, root**2), partial(items_by_hand, 50)
    yield Case("50 newsvendors, a variance for each", 0.1, ours, by_hand)
    ours, by_hand = lambda root: value_at_risk(50, root**2), partial(value_at_risk_by_hand, 50)
    yield Case("`chance`, a multiple of a covariance, 50 assets", 1.0, ours, by_hand)


def solved(problem):
    """The optimum, and the CPU time that it took."""
    start = time.process_time()
    value = problem.solve(solver=cp.CLARABEL)
    return value, time.process_time() - start


def sweep(case):
    """Our time and the peer's, that of building our problem anew, and the worst disagreement."""
    bound = cp.Parameter(nonneg=True, value=case.typical * VALUES[0])
    problems = case.ours(bound), case.by_hand(bound)
    for problem in problems:
        problem.solve(solver=cp.CLARABEL, enforce_dpp=True)
    found = []
    for value in case.typical * VALUES[1:]:
        bound.value = value
        found.append([solved(problem) for problem in problems])
    (ours, theirs), times = np.transpose(found, (2, 1, 0))

    start = time.process_time()
    case.ours(case.typical).solve(solver=cp.CLARABEL)
    anew = time.process_time() - start
    return *times.mean(axis=1), anew, np.max(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=3, help="how often each case is built")
    sweeps = parser.parse_args().sweeps
    rows, different = [], []
    for case in cases():
        ours, theirs, anew, error = np.min([sweep(case) for _ in range(sweeps)], axis=0)
        times = f"{1000 * ours:.1f}", f"{1000 * theirs:.1f}"
        ratios = f"{ours / theirs:.1f}", f"{anew / theirs:.0f}"
        rows.append([case.name, *times, *ratios, f"{error:.0e}"])
        if not error <= AGREEMENT:
            different.append(case.name)
    header = ["case", "advsvm, ms", "by hand, ms", "ratio", "ratio if built anew", "difference"]
    print(markdown(header, rows))
    print(f"\nOptima that differ: {'; '.join(different) or 'none'}.")
    print(machine("cvxpy", "clarabel", "numpy", "scipy"))
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
