"""Time ``advsvm.solve`` on Wasserstein portfolios, beside CVXPY's own solve of the same problem.

Run ``python -m benchmarks.decisions`` from the repository's root.
"""

import argparse
import time

import cvxpy as cp
import numpy as np

import advsvm as adv
from benchmarks.harness import machine, markdown, measure

EPS, RADIUS, LARGEST_MOVE = 0.05, 0.002, 0.3

SUPPORTS = {
    "returns above −1": adv.Box(-1, np.inf),
    "a box": adv.Box(-LARGEST_MOVE, LARGEST_MOVE),
    "none": None,
}
CASES = [  # samples, assets, norm, support, and whether the CVaR is a constraint
    (1000, 10, 1, "returns above −1", False),
    (1000, 10, 2, "returns above −1", False),
    (1000, 10, 1, "a box", False),
    (1000, 10, 2, "a box", False),
    (1000, 30, 2, "a box", False),
    (1000, 10, 2, "a box", True),
    (100, 10, 2, "a box", False),
    (1000, 10, 2, "none", False),
]


def history(samples, assets):
    """A common factor, and a mean and a noise of each asset's own that grow together."""
    random, rank = np.random.default_rng(0), np.arange(1, assets + 1) / assets
    own = random.normal(0.03 * rank, 0.05 * rank, (samples, assets))
    return np.clip(random.normal(0, 0.02, (samples, 1)) + own, -LARGEST_MOVE, LARGEST_MOVE)


def portfolio(samples, assets, p, support, as_constraint):
    returns, ball = history(samples, assets), adv.Wasserstein(RADIUS, p=p)
    adversary = ball & SUPPORTS[support] if SUPPORTS[support] else ball
    w, t = cp.Variable(assets, nonneg=True), cp.Variable()
    cvar = adv.sup_expectation(lambda z: t + cp.pos(-w @ z - t) / EPS, adversary, returns)
    if as_constraint:
        return cp.Problem(cp.Maximize(returns.mean(axis=0) @ w), [cp.sum(w) == 1, cvar <= 0.05])
    return cp.Problem(cp.Minimize(cvar), [cp.sum(w) == 1])


def plain(problem):
    problem.solve(solver=cp.CLARABEL)


def certified(problem):
    return adv.solve(problem).ok


def then_check_kkt(problem):
    plain(problem)
    return adv.check_kkt(problem).ok


def job(method, case):
    """Each repeat builds its own problem, since CVXPY keeps what it has compiled."""
    method(portfolio(20, *case[1:]))  # so that no import is timed
    times = []

    def work():
        problem, start = portfolio(*case), time.process_time()
        ok = method(problem)
        times.append(time.process_time() - start)
        return {"value": float(problem.value), "ok": ok}

    return work, lambda figures: {**figures, "solving": min(times)}


def compare(case, seconds):
    runs = [measure(job, f, case, seconds=seconds) for f in (plain, certified, then_check_kkt)]

    def shown(figures):
        if "stopped" in figures:
            return figures["stopped"]
        text = f"{figures['solving']:.2f}"
        if figures is not runs[0] and "solving" in runs[0]:
            text += f" ({figures['solving'] / runs[0]['solving']:.1f}×)"
        return text + ", not ok" * (figures["ok"] is False)

    *settings, as_constraint = case
    values = [f"{figures.get('value', np.nan):.7f}" for figures in runs[:2]]
    role = "constraint" if as_constraint else "objective"
    return [*settings, role, " / ".join(dict.fromkeys(values)), *map(shown, runs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="the limit for each run")
    options = parser.parse_args()
    header = ["samples", "assets", "norm", "support", "the CVaR is the", "optimum"]
    header += ["plain solve, s", "`adv.solve`, s", "plain and `check_kkt`, s"]
    print(markdown(header, [compare(case, options.seconds) for case in CASES]))
    print("\n" + machine("cvxpy", "clarabel"))


if __name__ == "__main__":
    main()
