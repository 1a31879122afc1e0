"""Random decision problems in random units, against programs whose duals were derived by hand.

``python tests/random_decisions.py COUNT FIRST`` prints a line for each problem that is wrong or
not certified, and then the counts. The programs by hand are solved by CVXPY alone, at unit size.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import advsvm as adv

TRUTH_ERROR = 2e-8  # of the programs by hand, relative to max(1, |value|)
DUAL_NORM = {1: np.inf, 2: 2, np.inf: 1}
KINDS = ("ball", "wasserstein", "boxed", "squared", "mean norm", "mean square", "covariance")


@dataclass
class Units:
    """A point is ``shift + point * z``, a decision ``decision * v``, and a loss ``loss * l``."""

    point: float
    shift: float
    decision: np.ndarray
    loss: float


class Term:
    """The worst case of ``max_k (A_k v + a_k)·z + B_k v + b_k``, about a few rows."""

    def __init__(self, random, size):
        self.kind, self.p = random.choice(KINDS), [1, 2, np.inf][random.integers(3)]
        d, pieces = random.integers(1, 4), random.integers(1, 5)
        self.X = random.normal(size=(random.choice([1, 3, 8]), d))
        self.A = random.normal(size=(pieces, d, size)) * (random.random((pieces, d, size)) < 0.5)
        self.a, self.b = random.normal(size=(pieces, d)), random.normal(size=pieces)
        self.B = random.normal(size=(pieces, size))
        self.radius, self.edge = 10 ** random.uniform(-2, 0), np.abs(self.X).max() + random.random()
        root = random.normal(size=(d, d))
        self.S = self.radius * (root @ root.T + 0.1 * np.eye(d))

    def typed(self, v, units):
        r, c, p = self.radius * units.point, units.shift, self.p
        box = adv.Box(c - self.edge * units.point, c + self.edge * units.point)
        adversary = {
            "ball": lambda: adv.Ball(r, p),
            "wasserstein": lambda: adv.Wasserstein(r, p),
            "boxed": lambda: adv.Wasserstein(r, p) & box,
            "squared": lambda: adv.Wasserstein(r, order=2),
            "mean norm": lambda: adv.MeanNorm(r, p),
            "mean square": lambda: adv.MeanSquare(r**2),
            "covariance": lambda: adv.Covariance(self.S * units.point**2),
        }[self.kind]()

        def loss(z):
            pieces = [a @ ((z - c) / units.point) + b for a, b in self._pieces(v)]
            return units.loss * cp.max(cp.hstack(pieces))

        return adv.sup_expectation(loss, adversary, c + units.point * self.X)

    def _pieces(self, v):
        return [(A @ v + a, B @ v + b) for A, a, B, b in zip(self.A, self.a, self.B, self.b)]

    def by_hand(self, v):
        """An objective, and the constraints on its multipliers."""
        (n, d), r, q = self.X.shape, self.radius, DUAL_NORM[self.p]
        top, price, above = cp.Variable(n), cp.Variable(nonneg=True), []
        # The price of a square is in units of 1 / r, or CVXPY's cone for it would lose digits.
        extra = r if self.kind in ("wasserstein", "boxed", "mean norm", "squared") else 0
        total, centre = cp.sum(top) / n + extra * price, cp.Variable(d)
        for x, height in zip(self.X, top):
            beta, alpha, Q = cp.Variable(d), cp.Variable(), cp.Variable((d, d), symmetric=True)
            if self.kind in ("mean square", "covariance"):
                total += (alpha * r if self.kind == "mean square" else cp.trace(self.S @ Q)) / n
            for a, b in self._pieces(v):
                room = height - a @ x - b
                if self.kind == "ball":
                    above += [room >= r * cp.norm(a, q)]
                elif self.kind == "wasserstein":
                    above += [room >= 0, cp.norm(a, q) <= price]
                elif self.kind == "boxed":
                    g = cp.Variable(d)
                    above += [room >= self.edge * cp.norm1(g) - g @ x, cp.norm(a - g, q) <= price]
                elif self.kind == "squared":
                    above += [room >= r * cp.quad_over_lin(a, 4 * price)]
                elif self.kind == "mean norm":
                    above += [room >= 0, cp.norm(a - centre, q) <= price]
                elif self.kind == "mean square":
                    above += [room >= r * cp.quad_over_lin(a - beta, 4 * alpha)]
                else:
                    edge = cp.reshape(beta - a, (d, 1), order="C") / 2
                    corner = cp.reshape(room, (1, 1), order="C")
                    above += [cp.bmat([[Q, edge], [edge.T, corner]]) >> 0]
        return total, above


class Draw:
    """Worst cases in the objective and in constraints, beside ordinary terms and constraints."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.size = size = random.integers(1, 5)
        self.risks = [Term(random, size) for _ in range(random.choice([0, 1, 1, 1, 2]))]
        self.limited = [Term(random, size) for _ in range(random.choice([0, 0, 1, 1, 2]))]
        self.limits = random.uniform(0.5, 4, len(self.limited))
        self.tilt = random.normal(size=size) * random.choice([0, 0.3, 0.3, 1])
        self.penalty = random.choice(["none", "none", "squares", "norm", "exp"])
        self.region = random.choice(["free", "box", "simplex", "ball", "orthant"])
        self.chance = random.normal(size=size) if random.random() < 0.2 else None
        self.maximise, self.parameter = random.random(2) < 0.3
        point, loss, *decision = 10.0 ** (random.integers(-6, 7, 2 + size) * (seed % 3 > 0))
        shift = point * random.choice([0, 0, 100])
        self.units = Units(point, shift, np.array(decision), loss)

    def _ordinary(self, v, tilt):
        penalty = {"squares": cp.sum_squares, "norm": cp.norm1, "exp": cp.log_sum_exp}
        cost = tilt @ v + (0.2 * penalty[self.penalty](v) if self.penalty in penalty else 0)
        regions = {
            "free": [],
            "box": [cp.abs(v) <= 2],
            "simplex": [v >= 0, cp.sum(v) == 1],
            "ball": [cp.sum_squares(v) <= 4],
            "orthant": [v >= 0],
        }
        return cost, regions[self.region]

    def typed(self):
        """The problem in its units, and the decision at unit size."""
        units = self.units
        v = cp.multiply(1 / units.decision, cp.Variable(self.size))
        tilt = cp.Parameter(self.size, value=self.tilt) if self.parameter else self.tilt
        cost, constraints = self._ordinary(v, tilt)
        cost = units.loss * cost + sum(term.typed(v, units) for term in self.risks)
        for term, limit in zip(self.limited, self.limits):
            constraints.append(term.typed(v, units) <= units.loss * limit)
        if self.chance is not None:
            noise = adv.Covariance(0.04 * units.point**2 * np.eye(self.size))
            mean = units.point * self.chance
            constraints += adv.chance(lambda z: [v @ z <= units.point], noise, mean, 0.1)
        return cp.Problem(
            cp.Maximize(-cost) if self.maximise else cp.Minimize(cost), constraints
        ), v

    def _with_worst_cases(self, v, worst_case):
        cost, constraints = self._ordinary(v, self.tilt)
        constraints += [worst_case(t) <= limit for t, limit in zip(self.limited, self.limits)]
        if self.chance is not None:  # three deviations, by Cantelli's inequality
            constraints.append(self.chance @ v + 3 * 0.2 * cp.norm(v) <= 1)
        return cost + sum(map(worst_case, self.risks)), constraints

    def by_hand(self):
        """The status and the minimum."""
        v = cp.Variable(self.size)
        duals = {term: term.by_hand(v) for term in self.risks + self.limited}
        cost, constraints = self._with_worst_cases(v, lambda term: duals[term][0])
        return _least(cost, constraints + [c for _, own in duals.values() for c in own])

    def at(self, decision):
        """The objective, and the worst violation of a constraint. Each term is solved alone."""
        v = cp.Constant(decision)
        cost, constraints = self._with_worst_cases(
            v, lambda term: cp.Constant(_least(*term.by_hand(v))[1])
        )
        return cost.value, np.nanmax([0, *(np.max(c.violation()) for c in constraints)])


def _least(cost, constraints):
    """The status of the most accurate solve that succeeds, and its value."""
    for accuracy in (1e-10, 1e-9):
        problem = cp.Problem(cp.Minimize(cost), constraints)
        tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), accuracy)
        try:
            problem.solve(solver=cp.CLARABEL, **tolerances)
        except cp.SolverError:
            continue
        if problem.status in (cp.OPTIMAL, cp.INFEASIBLE, cp.UNBOUNDED):
            return problem.status, problem.value
    return "unknown", np.nan


def verdict(seed):
    """What is true of the problem, and what became of it. A false claim is "wrong"."""
    draw = Draw(seed)
    with warnings.catch_warnings(action="ignore"):
        status, truth = draw.by_hand()
        problem, v = draw.typed()
        try:
            found = adv.solve(problem)
        except adv.SolveError as error:
            if "is infeasible" in str(error):
                return status, "proved" if status in (cp.INFEASIBLE, "unknown") else "wrong"
            return status, "reported" if f"seems {status}" in str(error) else "refused"
        reached, miss = draw.at(v.value)
    ends = (-found.upper, -found.lower) if draw.maximise else (found.lower, found.upper)
    lower, upper = (end / draw.units.loss for end in ends)
    error = TRUTH_ERROR * max(1, abs(upper), np.abs(v.value).max())
    if lower > truth + error or np.fmax(truth, reached) > upper + error or miss > error:
        return status, "wrong"
    if found.ok and upper - lower > 1e-6 * max(1, abs(upper)):
        return status, "wrong"
    return status, "certified" if found.ok else "only bounded"


def main(count, first):
    counts = Counter()
    for seed in range(first, first + count):
        found = verdict(seed)
        counts[found] += 1
        if found[1] not in ("certified", "proved", "reported"):
            print(seed, *found, flush=True)
    for (status, outcome), number in sorted(counts.items()):
        print(f"{status}: {number} {outcome}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
