"""The checker's bounds are true for any candidate, however near to the optimum or far from it.

The exact values have the form ``a + sqrt(b)`` for rationals, and are compared without rounding.
"""

from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction as F

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import advsvm as adv
from advsvm import E
from advsvm.certify.candidate import Atoms, Candidate
from advsvm.certify.checker import check, mean_bounds
from advsvm.reformulate.planner import plan
from advsvm.solvers.attempts import careful, first
from advsvm.solvers.options import checked
from advsvm.solvers.retries import Loop
from advsvm.solvers.route import Route
from advsvm.spec.problem import pose

TOL = 1e-6
EXAMPLES, CANDIDATES = 6, 24  # problems of each kind, and candidates for each problem
NOISES = (0, 1e-16, 1e-15, 1e-14, 1e-12, 1e-9, 1e-7, 1e-4, 0.1, 10)


@dataclass(frozen=True)
class Exact:
    """The number ``rational + sqrt(radicand)``."""

    rational: F
    radicand: F = F(0)

    def at_most(self, bound):
        excess = F(bound) - self.rational
        return excess >= 0 and excess**2 >= self.radicand

    def at_least(self, bound):
        excess = F(bound) - self.rational
        return excess <= 0 or excess**2 <= self.radicand

    def __float__(self):
        return float(self.rational) + float(self.radicand) ** 0.5


def dot(u, v):
    return sum(F(a) * F(b) for a, b in zip(u, v))


class Numbers:
    """A slope ``w``, a point ``x``, an offset ``b`` and a length ``r``, in random units.

    ``h`` is the exact value of ``w·x + b``, and the hinge is the positive part of ``w·z + b``.
    """

    def __init__(self, rng):
        self.rng, self.d = rng, int(rng.integers(1, 4))
        unit, size = 10.0 ** rng.integers(-5, 6, 2)
        self.r = unit * rng.uniform(0.5, 2)
        self.x = unit * rng.normal(size=self.d) * rng.choice([0, 1, 1e4])
        self.w = size / unit * rng.normal(size=self.d)
        self.b = size * rng.normal() * rng.choice([1e-3, 1, 30]) - self.w @ self.x
        self.h, self.ww = dot(self.w, self.x) + F(self.b), dot(self.w, self.w)
        self.hinge = adv.MaxAffine([0 * self.w, self.w], [0, self.b])


# Each kind returns a loss, an adversary, x and the exact value.


def variance(n, extra=None):
    adversary = adv.MeanSquare(n.r**2) & extra if extra else adv.MeanSquare(n.r**2)
    return n.hinge, adversary, n.x, Exact(n.h / 2, (F(n.r**2) * n.ww + n.h**2) / 4)


def variance_in_a_huge_box(n):
    return variance(n, adv.Box(-1e12 * n.r, 1e12 * n.r))


def variance_as_an_equation(n):
    loss, _, x, value = variance(n)
    equation = adv.Adversary(lambda z, x: [E(z) == x, E(cp.sum_squares(z - x)) == n.r**2])
    return loss, equation, x, value


def covariance(n):
    root = n.r * n.rng.normal(size=(n.d, n.d + 1))
    S = (root @ root.T + (root @ root.T).T) / 2
    spread = dot(n.w, [dot(line, n.w) for line in S])
    return n.hinge, adv.Covariance(S), n.x, Exact(n.h / 2, (spread + n.h**2) / 4)


def mean_length(n):
    return n.hinge, adv.MeanNorm(n.r), n.x, Exact(max(n.h, 0), F(n.r) ** 2 * n.ww / 4)


def mean_taxicab_length(n):
    gain = F(n.r) * F(np.abs(n.w).max()) / 2
    return n.hinge, adv.MeanNorm(n.r, p=1), n.x, Exact(max(n.h, 0) + gain)


def transport(n):
    X = n.x + n.r * n.rng.normal(size=(3, n.d))
    plain = sum(max(dot(n.w, row) + F(n.b), 0) for row in X) / F(3)
    return n.hinge, adv.Wasserstein(n.r), X, Exact(plain, F(n.r) ** 2 * n.ww)


def ball(n):
    loss = adv.MaxAffine([-n.w, n.w], [-n.b, n.b])
    return loss, adv.Ball(n.r), n.x, Exact(abs(n.h), F(n.r) ** 2 * n.ww)


def box(n):
    low, high = n.x - n.r, n.x + n.r * n.rng.choice([1e-9, 1, 1e9], n.d)
    corner = np.where(n.w > 0, high, low)
    return n.hinge, adv.Box(low, high), n.x, Exact(max(dot(n.w, corner) + F(n.b), F(0)))


def fourth_moment(n):
    """With a free mean, ``E|δ| <= (E δ⁴)^(1/4)``. A budget with few digits has an exact root."""
    r, x = float(np.float16(n.rng.uniform(0.5, 2))) * 2.0 ** round(np.log2(n.r)), n.x[0]
    adversary = adv.Adversary(lambda z, x: [E((z - x) ** 4) <= float(F(r) ** 4)])
    return lambda z: cp.abs(z - x), adversary, x, Exact(F(r))


def chord(n):
    """Edmundson and Madansky: with a given mean, the mass goes to the ends of the interval."""
    x, w = n.x[0], n.w[0]
    low, high, b = x - n.r, x + 3 * n.r, -w * x
    share = (F(x) - F(low)) / (F(high) - F(low))
    ends = [max(F(w) * F(end) + F(b), 0) for end in (low, high)]
    adversary = adv.Adversary(lambda z, x: [E(z) == x]) & adv.Box(low, high)
    return adv.MaxAffine([0, w], [0, b]), adversary, x, Exact(dot([1 - share, share], ends))


def cantelli(n):
    edge = n.w @ n.x + np.linalg.norm(n.w) * n.r * n.rng.choice([0.1, 2, 1e3])
    spread, distance = F(n.r**2) * n.ww, F(edge) - dot(n.w, n.x)
    loss = adv.probability(lambda z: [n.w @ z >= edge])
    return loss, adv.MeanSquare(n.r**2), n.x, Exact(spread / (spread + distance**2))


def markov(n):
    edge = n.r * n.rng.choice([1.5, 10, 1e5])
    adversary = adv.Adversary(lambda z, x: [z >= 0, E(z) <= n.r])
    return adv.probability(lambda z: [z >= edge]), adversary, n.r, Exact(F(n.r) / F(edge))


def third_moment(n):
    r = 2.0 ** round(np.log2(n.r))
    adversary = adv.Adversary(lambda z, x: [E(z**4) <= r**4])
    return lambda z: n.w[0] * z**3, adversary, 0, Exact(abs(F(n.w[0])) * F(r) ** 3)


def ring(n):
    adversary = adv.Adversary(lambda z, x: [n.r**2 - z**2 >= 0, z**2 - n.r**2 / 4 >= 0])
    return lambda z: n.w[0] * z, adversary, 0, Exact(F(0), F(n.w[0]) ** 2 * F(n.r**2))


def product_in_a_ball(n):
    weight = abs(n.w[0])
    half = adv.Ball(n.r) & adv.Adversary(lambda z, x: [z[0] + z[1] >= 0])
    return lambda z: weight * (z[0] * z[1]), half, [0, 0], Exact(F(weight) * F(n.r) ** 2 / 2)


def product_under_fourth_moments(n):
    """``E|uv| <= sqrt(E(u⁴ + v⁴) / 2)``, by Cauchy and Schwarz."""
    adversary = adv.Adversary(lambda z, x: [E(cp.sum(z**4)) <= n.r**4])
    value = Exact(F(0), F(n.w[0]) ** 2 * F(n.r**4) / 2)
    return lambda z: n.w[0] * (z[0] * z[1]), adversary, [0, 0], value


KINDS = [
    variance, variance_in_a_huge_box, variance_as_an_equation, covariance, mean_length,
    mean_taxicab_length, transport, ball, box, fourth_moment, chord, cantelli, markov,
    third_moment, ring, product_in_a_ball, product_under_fourth_moments,
]  # fmt: skip


def solved(problem, form):
    """Good candidates, to be spoiled."""
    route = Route(plan(problem, form), checked(form, None, TOL))
    with np.errstate(all="ignore"):
        found = [next(route.candidates(problem, attempt), None) for attempt in (first, careful)]
    found = [candidate for candidate in found if candidate]
    return [*found, replace(found[0], atoms=Loop(problem, route).run(False).atoms)]


def spoiled(candidate, problem, rng):
    """Each array gets its own noise: of any size, in common or entry by entry, or none."""
    level = rng.choice(NOISES)

    def noisy(array):
        if array is None or rng.random() < 0.3:
            return array
        if rng.random() < 0.03:
            special = rng.choice([0, np.nan, np.inf, -np.inf, 1e300, -1e300, 1e-310])
            return np.where(rng.random(array.shape) < 0.5, special, array)
        if rng.random() < 0.5:
            return array * (1 + level * rng.normal())
        return array + level * np.abs(np.nan_to_num(array)).max() * rng.normal(size=array.shape)

    def each(arrays):
        return {key: noisy(array) for key, array in arrays.items() if rng.random() > 0.03}

    def lifted(found):
        squares = [replace(square, matrix=noisy(square.matrix)) for square in found.squares]
        gram = replace(found.gram, matrix=noisy(found.gram.matrix))
        origin = noisy(found.origin) if rng.random() < 0.2 else found.origin
        return replace(found, squares=squares, gram=gram, origin=origin, step=noisy(found.step))

    atoms, dual, X = candidate.atoms, candidate.dual, problem.X[:, None]
    with np.errstate(all="ignore"):
        weights = noisy(atoms.weights)
        weights = weights / weights.sum(axis=1, keepdims=True) if rng.random() < 0.8 else weights
        atoms = replace(atoms, points=X + noisy(atoms.points - X), weights=weights)
        dual = replace(
            dual,
            centre=noisy(dual.centre) if rng.random() < 0.2 else dual.centre,
            multipliers=each(dual.multipliers),
            slopes=each(dual.slopes),
            secants=noisy(dual.secants),
            added_curvature=noisy(dual.added_curvature),
            lifted=dual.lifted and lifted(dual.lifted),
        )
    return Candidate(atoms, dual)


def at_random(candidate, problem, length, rng):
    """Only the shapes and the rough sizes are kept. The atoms lie evenly about ``x``."""

    def drawn(arrays):
        return {
            key: np.abs(np.nan_to_num(array)).max() * rng.normal(0.5, 1, array.shape)
            for key, array in arrays.items()
        }

    moves = length * rng.choice([0.1, 1]) * rng.normal(size=(problem.n, 2, problem.d))
    points = problem.X[:, None] + np.hstack([moves, -moves])
    weights = np.tile(rng.dirichlet([1, 1], problem.n) / 2, 2)
    atoms = Atoms(points, weights, np.zeros(weights.shape, int), np.zeros(problem.n, bool))
    dual = candidate.dual
    return Candidate(
        atoms, replace(dual, multipliers=drawn(dual.multipliers), slopes=drawn(dual.slopes))
    )


def allowance(problem, candidate, bounds):
    """The most that a perturbation of the spec by the residual can be worth.

    A residual is relative to the atoms' moves, and a mean may miss by the rounding of a point.
    """
    residual = bounds.lower.residual.max()
    if not residual:
        return F(0)
    atoms, eps = candidate.atoms, np.finfo(float).eps
    moves = np.abs(atoms.points - problem.X[:, None])
    drift = atoms.weights[:, None] @ (residual * moves + 2 * eps * np.abs(atoms.points))
    if problem.loss.is_max_affine:
        return F(4 * (drift * np.abs(problem.loss.A.mid)).sum(axis=2).max())
    mean_move = (atoms.weights[:, None] @ moves).sum()
    return F(4 * abs(bounds.lower.value[0]) * drift.sum() / mean_move if mean_move else 0)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_both_bounds_hold_for_any_candidate(kind):
    seen = Counter()

    @settings(max_examples=EXAMPLES)
    @given(st.integers(0, 2**32), st.sampled_from(["auto", "cone", "lmi"]))
    def holds(seed, form):
        rng = np.random.default_rng(seed)
        numbers = Numbers(rng)
        loss, adversary, x, exact = kind(numbers)
        problem = pose(loss, adversary, x)
        good = solved(problem, form)
        for index in range(CANDIDATES):
            candidate = good[index % len(good)]
            if index % 6 == 5:
                candidate = at_random(candidate, problem, numbers.r, rng)
            elif index >= len(good):
                candidate = spoiled(candidate, problem, rng)
            bounds = check(problem, candidate, TOL)
            lower, upper = mean_bounds(problem, bounds)
            assert upper == np.inf or exact.at_most(upper), (index, upper, float(exact))
            if lower != -np.inf:
                proved = F(lower) - allowance(problem, candidate, bounds)
                assert exact.at_least(proved), (index, lower, float(exact))
            seen["all"] += 1
            for side, bound in {"lower": lower, "upper": upper}.items():
                seen[f"finite {side}"] += np.isfinite(bound)
                seen[f"near {side}"] += bound == pytest.approx(float(exact), rel=TOL, abs=0)

    holds()
    for side in ("lower", "upper"):  # so that the comparisons above could have failed
        assert seen[f"finite {side}"] >= seen["all"] / 3, seen
        assert seen[f"near {side}"] >= seen["all"] / 10, seen
