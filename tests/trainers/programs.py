"""Training written directly as CVXPY programs, from the definitions, and random instances of it."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from advsvm.spec.family import Family
from advsvm.trainers.rows import MemoryRows
from advsvm.trainers.train import train


class Instance(NamedTuple):
    X: Any
    y: np.ndarray
    family: Family
    weights: np.ndarray | None = None
    loss: str = "hinge"
    fit_intercept: bool = True

    def rows(self):
        return MemoryRows(self.X, self.y, self.y.max() + 1, self.weights)

    def fit(self, rows=None, **options):
        options |= {"loss": self.loss, "fit_intercept": self.fit_intercept}
        return train(rows or self.rows(), self.family, **options)

    def program(self, fit=None):
        return optimum(self, fit)


def assert_certified(fit, tol=1e-6):
    assert 0 <= fit.upper - fit.lower <= tol * max(1, fit.upper), (
        fit.lower,
        fit.upper,
        fit.n_iter,
    )


def assert_same(fit, other):
    """Both are certified, and neither's bounds contradict the other's."""
    assert_certified(fit)
    assert_certified(other)
    assert max(fit.lower, other.lower) <= min(fit.upper, other.upper) + 1e-9


def assert_optimal(instance, *fits):
    """The bounds meet around the program's optimum, and the model is as good as ``upper``."""
    best = instance.program()
    for fit in fits:
        assert_certified(fit)
        assert fit.lower <= best + 1e-7
        assert instance.program(fit) <= fit.upper + 1e-7
    return best


def blobs(rng, n, d, K, spread=1.5):
    """Gaussian classes, each with at least one row."""
    y = np.append(np.arange(K), rng.integers(K, size=n - K))
    return spread * rng.normal(size=(K, d))[y] + rng.normal(size=(n, d)), y


def draw(seed, kind, p=2.0, loss="hinge"):
    """A small instance, with or without weights, intercepts and one sigma for each row."""
    rng = np.random.default_rng(seed)
    d, K = rng.integers(1, 4 if kind == "covariance" else 9), rng.integers(2, 5)
    n = rng.integers(K + 1, 12 if kind == "covariance" else 40)
    X, y = blobs(rng, n, d, K, rng.choice([0.3, 1.0, 3.0]))
    sigma = 10 ** rng.uniform(-3, 0.5)
    if kind != "wasserstein" and rng.random() < 0.3:
        sigma = sigma * rng.exponential(size=n) * (np.arange(n) % 4 < 3)
    root = rng.normal(size=(d, rng.integers(1, d + 2)))  # often singular
    family = Family(kind, sigma, p, root @ root.T if kind == "covariance" else None)
    weights = rng.exponential(size=n) if rng.random() < 0.5 else None
    return Instance(X, y, family, weights, loss, bool(rng.random() < 0.7))


def optimum(instance, fit=None):
    """The least objective, or with ``fit`` the objective of that model."""
    X, y, family, weights, loss, fit_intercept = instance
    (n, d), K = X.shape, y.max() + 1
    W, c = cp.Variable((K, d)), cp.Variable(K)
    shares = np.ones(n) / n if weights is None else weights / weights.sum()
    sigma, labels = np.broadcast_to(family.sigma, n), np.eye(K)[y]
    scores = X @ W.T + (cp.reshape(c, (1, K), order="C") if fit_intercept else 0)
    own = cp.sum(cp.multiply(scores, labels), axis=1)
    pieces = scores + (1 - labels) * (loss == "hinge")
    if family.kind in ("norm", "wasserstein"):
        losses = cp.max(pieces, axis=1) if loss == "hinge" else cp.log_sum_exp(pieces, axis=1)
        total, constraints = shares @ losses + shares @ sigma * _slope(W, family), []
    else:
        losses, constraints = _under_quadratics(W, pieces, sigma, family.matrix)
        total = shares @ losses
    if fit is not None:
        constraints += [fit.W == W, fit.intercept == c]
    problem = cp.Problem(cp.Minimize(total - shares @ own), constraints)
    return problem.solve(solver=cp.CLARABEL, canon_backend="SCIPY")


def _slope(W, family):
    """What a unit of expected distance adds to the loss."""
    K, d = W.shape
    if family.kind == "norm":
        centre = cp.Variable(d)
        arms = [W[k] - centre for k in range(K)]
    else:
        arms = [W[j] - W[k] for j in range(K) for k in range(j)]
    return cp.max(cp.hstack([cp.norm(arm, family.q) for arm in arms]))


def _under_parabolas(W, pieces, sigma):
    """`_under_quadratics` for round ones, which need only a second-order cone."""
    (n, K), d = pieces.shape, W.shape[1]
    bend, height, centre = cp.Variable(n), cp.Variable(n), cp.Variable((n, d))
    constraints = []
    for k in range(K):
        room, tilts = height - pieces[:, k], np.sqrt(sigma)[:, None] @ W[k : k + 1] - centre
        constraints.append(cp.SOC(bend + room, cp.hstack([tilts, (bend - room)[:, None]]), axis=1))
    return bend + height, constraints


def _under_quadratics(W, pieces, sigma, matrix):
    """Each row pays the expectation of a quadratic that lies above all of its pieces."""
    n, K = pieces.shape
    losses, constraints = [], []
    if matrix is None:
        return _under_parabolas(W, pieces, sigma)
    for i in range(n):
        if sigma[i] == 0:
            losses.append(cp.max(pieces[i]))
            continue
        height = cp.Variable()
        room = height - pieces[i]
        values, vectors = np.linalg.eigh(sigma[i] * matrix)
        root = (vectors * np.sqrt(np.abs(values)))[:, values > 1e-12 * values[-1]]
        rank = root.shape[1]
        Q, tilts = cp.Variable((rank, rank), symmetric=True), W @ root - cp.Variable((1, rank))
        for k in range(K):
            edge, corner = tilts[k : k + 1] / 2, cp.reshape(room[k], (1, 1), order="C")
            constraints.append(cp.bmat([[Q, edge.T], [edge, corner]]) >> 0)
        losses.append(cp.trace(Q) + height)
    return cp.hstack(losses), constraints
