"""Compiled training with a ridge penalty, against CVXPY programs written from the definitions."""

from fractions import Fraction
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import E
from advsvm.certify.ridge import Ridge
from advsvm.solvers import atoms, training
from advsvm.solvers.training import train_compiled
from advsvm.spec.interval import Interval

NOISE = 0.2
ACCURACY = 1e-7  # of the programs that the bounds are compared with


class Instance(NamedTuple):
    """The first ``frozen`` columns cannot move. Noise is measured in the columns' ``units``."""

    X: np.ndarray
    y: np.ndarray
    kind: str
    alpha: float
    weights: np.ndarray | None = None
    fit_intercept: bool = True
    frozen: int = 0
    units: np.ndarray | float = 1.0

    def adversary(self):
        def spec(z, x):
            move = z - x if np.all(self.units == 1) else (z - x) / self.units
            noise = {
                "ball": [cp.norm(move) <= NOISE],
                "norm": [E(z) == x, E(cp.norm(move)) <= NOISE],
                "square": [E(z) == x, E(cp.sum_squares(move)) <= NOISE],
            }
            return noise[self.kind] + [z[j] == x[j] for j in range(self.frozen)]

        return adv.Adversary(spec)

    def fit(self, **options):
        options |= {"weights": self.weights, "fit_intercept": self.fit_intercept}
        X, K = self.X * self.units, self.y.max() + 1
        return train_compiled(self.adversary(), X, self.y, K, alpha=self.alpha, **options)[:3]

    def program(self, model=None):
        """The least objective, or that of a model. ``W`` is in units that suit the solver."""
        (n, d), K = self.X.shape, self.y.max() + 1
        unit = np.broadcast_to(np.maximum(self.units, np.sqrt(self.alpha)), d)
        whitening = np.linalg.inv(np.linalg.qr(self.X / np.sqrt(n), mode="r"))
        V = cp.Variable((K, d)) @ (np.eye(d) if self.fit_intercept else whitening.T)
        c = cp.Variable((1, K))
        W, slopes = V @ np.diag(1 / unit), V @ np.diag(self.units / unit)
        labels = np.eye(K)[self.y]
        scores = self.X @ slopes.T + c * self.fit_intercept
        own = cp.sum(cp.multiply(scores, labels), axis=1)
        worst, constraints = self._worst(slopes[:, self.frozen :], scores + 1 - labels)
        shares = np.ones(n) / n if self.weights is None else self.weights / self.weights.sum()
        ridge = cp.sum_squares(np.sqrt(self.alpha) * (W[1] - W[0] if K == 2 else W)) / 2
        if model is not None:
            constraints += [model[0] * unit == V, model[1] == c[0]]
        problem = cp.Problem(cp.Minimize(shares @ (worst - own) + ridge), constraints)
        return problem.solve(solver=cp.CLARABEL, canon_backend="SCIPY")

    def _worst(self, W, pieces):
        """Each row's worst expected maximum of the pieces, with its own score held still."""
        (n, K), d = pieces.shape, W.shape[1]
        if self.kind == "ball":
            gaps = cp.bmat([[cp.norm(W[k] - W[j]) for k in range(K)] for j in range(K)])
            return cp.max(pieces + NOISE * gaps[self.y], axis=1), []
        if self.kind == "norm":  # the radius of the least ball that holds the weights
            radius = cp.max(cp.norm(W - cp.Variable((1, d)), axis=1))
            return cp.max(pieces, axis=1) + NOISE * radius, []
        bend, height, centre = cp.Variable(n), cp.Variable(n), cp.Variable((n, d))
        above = []  # a paraboloid lies above each piece
        for k in range(K):
            room, tilts = height - pieces[:, k], np.sqrt(NOISE) * W[k : k + 1] - centre
            above.append(cp.SOC(bend + room, cp.hstack([tilts, (bend - room)[:, None]]), axis=1))
        return bend + height, above


def blobs(K, n=12, d=3, spread=1.0):
    rng, y = np.random.default_rng(0), np.arange(n) % K
    return spread * rng.normal(size=(K, d))[y] + rng.normal(size=(n, d)), y


def assert_true_bounds(instance, W, intercept, certificate):
    assert certificate.lower <= instance.program() + ACCURACY
    assert instance.program((W, intercept)) <= certificate.upper + ACCURACY


def assert_certified(instance, **options):
    W, intercept, certificate = instance.fit(**options)
    assert certificate.ok, certificate.reason
    assert_true_bounds(instance, W, intercept, certificate)
    assert instance.fit_intercept or not intercept.any()


@pytest.mark.parametrize(("K", "alpha"), [(2, 1e-8), (3, 1e-8), (2, 1e-3), (3, 1e-1), (3, 1e2)])
@pytest.mark.parametrize("kind", ["ball", "norm", "square"])
def test_the_bounds_meet_at_the_optimum(kind, K, alpha):
    assert_certified(Instance(*blobs(K), kind, alpha))


@pytest.mark.parametrize(
    ("form", "fit_intercept"),
    [("reduced", True), ("reduced", False), ("cone", False), ("lmi", True)],
)
def test_every_form_with_sample_weights(form, fit_intercept):
    weights = np.random.default_rng(1).exponential(size=12)
    K = 2 if form == "reduced" else 3
    assert_certified(Instance(*blobs(K), "square", 0.05, weights, fit_intercept), form=form)


def test_another_solver():
    assert_certified(Instance(*blobs(2), "ball", 0.1), solver="SCS")


@pytest.mark.parametrize("alpha", [1e-8, 1e-2, 1e2])
def test_a_frozen_column_that_separates_the_classes(alpha):
    X, y = blobs(3)
    X[:, 0] = y
    assert_certified(Instance(X, y, "square", alpha, frozen=1))


@pytest.mark.parametrize("alpha", [1e-8, 1e2])
@pytest.mark.parametrize("units", [1e-8, 1e8, np.array([1e-5, 1.0, 1e6])], ids=str)
def test_odd_units(units, alpha):
    assert_certified(Instance(*blobs(3), "square", alpha, units=units))


def test_columns_far_from_zero_without_an_intercept():
    X, y = blobs(4, n=16, d=4, spread=3.0)
    assert_certified(Instance(X + 1e4, y, "ball", 1e-5, fit_intercept=False))


def test_a_far_column_without_any_limit_gets_no_weight():
    """Such a column changes nothing, so the optimum is that of the others."""
    X, y = blobs(2)
    rest = Instance(X[:, 1:] + 1e3, y, "ball", 1e-3, fit_intercept=False)
    adversary = adv.Adversary(lambda z, x: [cp.norm(z[1:] - x[1:]) <= NOISE])
    X = np.column_stack([X[:, 0] + 1e4, rest.X])
    W, intercept, certificate, _ = train_compiled(
        adversary, X, y, 2, fit_intercept=False, alpha=1e-3
    )
    assert certificate.ok and not W[:, 0].any()
    assert_true_bounds(rest, W[:, 1:], intercept, certificate)


def test_no_row_on_its_margin():
    """The intercept is then not unique, and each row has one piece, but for mass that escapes."""
    X, y = blobs(2, spread=6.0)
    rows = (y == 1) | (np.arange(12) < 4)
    assert_certified(Instance(X[rows], y[rows], "norm", 1e2))


@pytest.mark.parametrize("alpha", [-1.0, np.nan, np.inf, "big", [1.0, 2.0]])
def test_a_bad_alpha_is_refused(alpha):
    with pytest.raises(adv.SpecError, match="alpha"):
        Instance(*blobs(2), "ball", alpha).fit()


@pytest.mark.parametrize("K", [2, 4])
def test_the_penalty_and_its_conjugate_in_rational_arithmetic(K):
    rng, exact = np.random.default_rng(K), np.vectorize(Fraction)
    for _ in range(20):
        ridge = Ridge(rng.exponential(), K, 3)
        W, slope, alpha = rng.normal(size=(K, 3)), rng.normal(size=(K - 1, 3)), exact(ridge.alpha)
        coefficients = exact(W[1]) - exact(W[0]) if K == 2 else exact(W)
        excess = Fraction(ridge.added_to(0.5, W)) - alpha / 2 * (coefficients**2).sum()
        assert Fraction(1, 2) <= excess <= 0.5 + 1e-12

        # The conjugate is reached where the penalty's gradient equals the slope.
        G = exact(slope)
        best = np.vstack([0 * G if K == 2 else -G.sum(axis=0), G]) / alpha
        reached = (G * (best[1:] - best[0])).sum() - alpha / 2 * (best**2).sum()
        found = ridge.conjugate(Interval(slope.ravel()))
        assert float(found.low) <= reached <= float(found.high) <= reached * (1 + 1e-12)


@pytest.mark.parametrize(("K", "factor"), [(2, 2.0), (3, 0.5)])
def test_a_solver_that_is_given_the_wrong_penalty_earns_true_bounds(monkeypatch, factor, K):
    right = training._ridge_factor
    monkeypatch.setattr(training, "_ridge_factor", lambda *given: factor * right(*given))
    instance = Instance(*blobs(K), "ball", 0.3)
    W, intercept, certificate = instance.fit()
    assert not certificate.ok and certificate.lower > 0
    assert_true_bounds(instance, W, intercept, certificate)


def test_a_distribution_that_leaves_the_intercepts_unbalanced_proves_nothing(monkeypatch):
    """A solver that forgets the intercept finds a value above the optimum, and balances nothing."""
    X, y = blobs(2)
    y[:8] = 0
    instance, basis, repair = Instance(X, y, "ball", 10.0), training._standardised, atoms.repair
    monkeypatch.setattr(training, "_standardised", lambda c, _, *rest: basis(c, False, *rest))
    monkeypatch.setattr(atoms, "repair", lambda *given: repair(*given[:3]))
    W, intercept, certificate = instance.fit()
    assert certificate.lower == 0 and certificate.upper > instance.program() + 0.1
    assert_true_bounds(instance, W, intercept, certificate)
