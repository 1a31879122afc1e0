"""Time robust portfolios as typed, beside RSOME and beside programs that were reduced by hand.

Run ``python -m benchmarks.portfolios`` from the repository's root.
"""

import argparse
from functools import partial

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm import E
from benchmarks.harness import machine, markdown, measure

GAMMA_1, GAMMA_2 = 0.1, 2.0  # Delage and Ye's radii, for the mean and the second moments
EPS, FLOOR, RADIUS = 0.05, -0.1, 0.01


def market(d):
    """Means and a covariance with five factors."""
    random = np.random.default_rng(0)
    factors = 0.05 * random.normal(size=(d, 5))
    S = factors @ factors.T + np.diag(random.uniform(0.05, 0.2, d) ** 2)
    return random.uniform(0.02, 0.12, d), S


def history(d, days=100):
    return (np.random.default_rng(1).multivariate_normal(*market(d), days),)


def tangents(count):
    """Slopes and offsets of tangents to the disutility ``exp(-5 r) / 5`` of a return ``r``."""
    r = np.linspace(-0.3, 0.3, count)
    return -np.exp(-5 * r), np.exp(-5 * r) * (0.2 + r)


def least(objective, w, constraints=()):
    problem = cp.Problem(cp.Minimize(objective), [cp.sum(w) == 1, *constraints])
    return problem.solve(solver=cp.CLARABEL)


def deviation(w, S):
    return cp.norm(np.linalg.cholesky(S).T @ w)


# ---- As typed ----


def delage_ye(mu, S, pieces):
    def spec(z, x):
        in_ellipsoid = cp.quad_form(E(z) - x, np.linalg.inv(S)) <= GAMMA_1
        return [in_ellipsoid, E(adv.outer(z - x)) << GAMMA_2 * S]

    w, (a, b) = cp.Variable(len(mu), nonneg=True), tangents(pieces)
    return least(adv.sup_expectation(lambda z: cp.max(a * (w @ z) + b), adv.Adversary(spec), mu), w)


def cvar(adversary, x):
    w, t = cp.Variable(x.shape[-1], nonneg=True), cp.Variable()
    return least(adv.sup_expectation(lambda z: t + cp.pos(-w @ z - t) / EPS, adversary, x), w)


def fixed(S):
    return adv.Adversary(lambda z, x: [E(z) == x, E(adv.outer(z - x)) == S])


def bounded_cvar(mu, S):
    return cvar(adv.Covariance(S), mu)


def fixed_cvar(mu, S):
    return cvar(fixed(S), mu)


def wasserstein_cvar(returns, order):
    return cvar(adv.Wasserstein(RADIUS, order=order), returns)


def half_space(mu, S):
    loses = adv.probability(lambda z: [cp.mean(z) <= FLOOR])
    return adv.worst_case(loses, fixed(S), mu).value


def chance(mu, S):
    w = cp.Variable(len(mu), nonneg=True)
    return -least(-mu @ w, w, adv.chance(lambda z: [w @ z >= FLOOR], adv.Covariance(S), mu, EPS))


# ---- Reduced by hand ----


def delage_ye_by_hand(mu, S, pieces):
    """A parabola in the standardised return lies above every piece."""
    w, (a, b) = cp.Variable(len(mu), nonneg=True), tangents(pieces)
    spread, curvature, slope, height = (cp.Variable() for _ in range(4))
    room = height - b - a * (mu @ w)
    above = cp.SOC(curvature + room, cp.vstack([a * spread - slope, curvature - room]), axis=0)
    price = height + GAMMA_2 * curvature + GAMMA_1**0.5 * cp.abs(slope)
    return least(price, w, [above, deviation(w, S) <= spread])


def cvar_by_hand(mu, S):
    w = cp.Variable(len(mu), nonneg=True)
    return least(-mu @ w + np.sqrt(1 / EPS - 1) * deviation(w, S), w)


def wasserstein_by_hand(returns, order):
    w, t = cp.Variable(returns.shape[1], nonneg=True), cp.Variable()
    empirical = t + cp.mean(cp.pos(-returns @ w - t)) / EPS
    return least(empirical + RADIUS * cp.norm(w) / EPS ** (1 / order), w)


def chance_by_hand(mu, S):
    w = cp.Variable(len(mu), nonneg=True)
    return -least(-mu @ w, w, [mu @ w - np.sqrt(1 / EPS - 1) * deviation(w, S) >= FLOOR])


def cantelli(mu, S):
    return 1 / (1 + (mu.mean() - FLOOR) ** 2 / S.mean())


# ---- RSOME ----


def wasserstein_in_rsome(returns, order):
    import rsome as rso
    from rsome import dro, eco_solver

    n, d = returns.shape
    model = dro.Model(n)
    z, cost, w, t = model.rvar(d), model.rvar(), model.dvar(d), model.dvar()
    ball, distance = model.ambiguity(), rso.norm if order == 1 else rso.sumsqr
    for day in range(n):  # in units of the radius, which ECOS needs
        ball[day].suppset(distance((z - returns[day]) * (1 / RADIUS)) <= cost)
    ball.exptset(rso.E(cost) <= 1)
    ball.probset(model.p == 1 / n)
    model.minsup(rso.E(rso.maxof(t, t + (-w @ z - t) * (1 / EPS))), ball)
    model.st(w >= 0, w.sum() == 1)
    model.solve(eco_solver, display=False)
    return model.get()


def with_option(functions, **option):
    return [function and partial(function, **option) for function in functions]


DELAGE_YE = [delage_ye, delage_ye_by_hand, None]
WASSERSTEIN = [wasserstein_cvar, wasserstein_by_hand, wasserstein_in_rsome]
MODELS = [
    ("Delage and Ye, 3 pieces", market, (50, 100, 300), with_option(DELAGE_YE, pieces=3)),
    ("Delage and Ye, 10 pieces", market, (100,), with_option(DELAGE_YE, pieces=10)),
    ("CVaR, `<< S`", market, (40, 100), [bounded_cvar, cvar_by_hand, None]),
    ("CVaR, `== S`", market, (40, 100), [fixed_cvar, cvar_by_hand, None]),
    ("a half-space's probability, `== S`", market, (50,), [half_space, cantelli, None]),
    ("`chance`, `<< S`", market, (100,), [chance, chance_by_hand, None]),
    ("CVaR, Wasserstein of order 1", history, (20, 100), with_option(WASSERSTEIN, order=1)),
    ("CVaR, Wasserstein of order 2", history, (20, 100), with_option(WASSERSTEIN, order=2)),
]


def job(solve, data, d):
    return partial(solve, *data(d)), lambda value: {"value": float(value)}


def compare(name, data, d, solvers, seconds):
    ours, by_hand, rsome = (f and measure(job, f, data, d, seconds=seconds) for f in solvers)

    def shown(figures):
        if figures is None:
            return "–"
        if "stopped" in figures:
            return figures["stopped"]
        error = abs(figures["value"] / by_hand["value"] - 1)
        return f"{figures['seconds']:.3f}" + (f", off by {error:.0e}" if error > 1e-5 else "")

    ratio = "–"
    if "value" in ours and solvers[1] is not cantelli:
        ratio = f"{ours['seconds'] / by_hand['seconds']:.1f}"
    return [name, d, f"{by_hand['value']:.6f}", shown(ours), shown(by_hand), ratio, shown(rsome)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="the limit for each run")
    options = parser.parse_args()
    table = [
        compare(name, data, d, solvers, options.seconds)
        for name, data, sizes, solvers in MODELS
        for d in sizes
    ]
    header = ["model", "assets", "value", "advsvm, s", "by hand, s", "ratio", "RSOME, s"]
    print(markdown(header, table))
    print("\n" + machine("cvxpy", "clarabel", "rsome", "ecos"))


if __name__ == "__main__":
    main()
