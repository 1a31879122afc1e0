"""The checker of training on perturbed and random candidates, against exact values.

Exact values have 80 digits, and no comparison has a tolerance.
"""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from advsvm.certify.families import matrices
from advsvm.certify.families.candidate import Classifier, Hints, Reply
from advsvm.certify.families.checker import Checker
from advsvm.certify.families.classical import KernelScores, kernel_bounds, linear_bounds
from advsvm.certify.families.kernel import FeatureSpace
from advsvm.certify.families.kernel_matrix import KernelMatrix
from advsvm.spec.family import Family
from advsvm.spec.interval import Interval
from advsvm.trainers.maximisers import maximiser
from advsvm.trainers.proposer import Proposer, reported
from advsvm.trainers.rows import MemoryRows
from advsvm.trainers.train import train

SEEDS = st.integers(0, 2**32 - 1).map(np.random.default_rng)
KINDS = ["norm", "wasserstein", "square", "covariance"]
ERRORS = [0.0, 1e-16, 1e-14, 1e-11, 1e-7, 1e-3, 1.0]
exact = np.vectorize(lambda x: Decimal(float(x)), otypes=[object])


@pytest.fixture(autouse=True)
def many_digits():
    with localcontext(prec=80, Emin=-(10**9), Emax=10**9):
        yield


def perturbed(rng, values, error):
    return values * (1 + error * rng.normal(size=np.shape(values)))


def length(v, q):
    sizes = [abs(x) for x in v]
    return max(sizes) if q == np.inf else sum(x ** Decimal(q) for x in sizes) ** (1 / Decimal(q))


def second_moment(s, gram, p, family):
    """What the masses ``p`` earn on one row, for weights with this Gram matrix times sigma."""
    p = exact(p) / exact(p).sum()
    spread = (np.diag(p) - np.outer(p, p)) @ gram
    trace = max(spread.trace(), Decimal(0))
    if family.kind == "covariance":  # the sum of the roots of two eigenvalues
        product = max((trace**2 - (spread @ spread).trace()) / 2, Decimal(0))
        trace += 2 * product.sqrt()
    return p @ s + trace.sqrt()


def objective(X, y, weights, family, log, model):
    """The model's objective; for a second moment on three classes, what good masses earn."""
    W, c = (exact(part) for part in model.by_class())
    K, sigma = len(W), np.broadcast_to(family.sigma, len(y))
    gram = W @ W.T if family.matrix is None else W @ exact(family.matrix) @ W.T
    losses = []
    for x, label, budget in zip(exact(X), y, exact(sigma)):
        s = W @ x + c
        s = s - s[label] + (0 if log else 1 * (np.arange(K) != label).astype(object))
        if family.kind in ("norm", "wasserstein"):
            loss = max(s) + (sum((t - max(s)).exp() for t in s).ln() if log else 0)
            pairs = [a - b for a in W for b in W]
            arms = W if family.kind == "norm" else pairs
            losses.append(loss + budget * max(length(arm, family.q) for arm in arms))
        elif K == 2:
            variance = budget * (gram[0, 0] + gram[1, 1] - 2 * gram[0, 1])
            losses.append((sum(s) + (sum(s) ** 2 + variance).sqrt()) / 2)
        else:
            p = good_masses(s.astype(float), gram.astype(float), float(budget), family)
            losses.append(second_moment(s, budget * gram, p, family))
    return exact(weights) @ losses / exact(weights).sum()


def good_masses(s, gram, sigma, family):
    if family.kind == "square":
        geometry = np.maximum(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram, 0)
    else:
        centring = np.eye(len(s)) - 1 / len(s)
        values, vectors = np.linalg.eigh(centring @ gram @ centring)
        geometry = (vectors * np.sqrt(np.abs(values)))[:, 1:]
    return maximiser(family)(s[None], geometry, np.array([sigma]))[0]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(rng=SEEDS)
def test_upper_is_no_less_than_the_objective(kind, rng):
    assert_upper_is_true_and_tight(kind, rng)


@pytest.mark.parametrize("seed", [44, 253, 7926])
def test_upper_is_tight_where_a_covariance_dwarfs_the_margin(seed):
    assert_upper_is_true_and_tight("covariance", np.random.default_rng(seed))


def assert_upper_is_true_and_tight(kind, rng):
    K, n, d = rng.integers(2, 4), 5, rng.integers(1, 4)
    unit, shift = 10.0 ** rng.integers(-8, 9), rng.choice([0, 1e3, 1e9])
    X, y, weights = (rng.normal(size=(n, d)) + shift) * unit, np.arange(n) % K, rng.random(n)
    first_moment = kind in ("norm", "wasserstein")
    sigma = 10 ** rng.uniform(-8, 1) * unit ** (1 if first_moment else 2)
    per_row = (
        sigma * rng.integers(3, size=n) if kind != "wasserstein" and rng.random() < 0.4 else None
    )
    root = rng.integers(-3, 4, size=(d, d)).astype(float)
    p = rng.choice([1, 1.5, 2, np.inf]) if first_moment else 2.0
    matrix = root @ root.T if kind == "covariance" else None
    family = Family(kind, sigma if per_row is None else per_row, p, matrix)
    log = first_moment and rng.random() < 0.5

    coef = rng.normal(size=(1 if K == 2 else K, d)) / unit * 10.0 ** rng.integers(-3, 4)
    model = Classifier(coef, rng.normal(size=len(coef)) - coef @ X.mean(axis=0))
    rows = MemoryRows(sp.csr_array(X) if rng.random() < 0.3 else X, y, K, weights, per_row)
    truth = objective(X, y, weights, family, log, model)
    for error in ERRORS:

        def proposal(*args, error=error):
            return perturbed(rng, maximiser(family)(*args), error)

        upper = Checker(rows, family, log).upper(model, Hints(proposal))
        assert Decimal(upper) >= truth
        assert error or upper <= float(truth) + 1e-4 * max(1, float(truth))


def corners(kind, K, a, sigma):
    """Class ``k`` has one row, ``a e_k``. Returns the optimum and a guide."""
    a, sigma = Decimal(a), Decimal(sigma)
    if kind == "norm":
        value = sigma * (Decimal(K - 1) / K).sqrt() / a
    elif kind == "wasserstein":
        value = sigma * Decimal(2).sqrt() / a
    else:  # two classes, where the weights' length is all that matters: Cantelli's bound
        value = sigma / (sigma + a**2 / 2)
    first, second = np.triu_indices(K, 1)
    transfers = (np.eye(K)[first] - np.eye(K)[second]) * float(sigma) / len(first) / 2**0.5
    return value, transfers if kind == "wasserstein" else None


def spread_masses(K, value):
    return np.where(np.eye(K) > 0, 1 - float(value), float(value) / (K - 1))


@pytest.mark.parametrize(
    "kind, p", [("norm", 1), ("norm", 3), ("norm", np.inf), ("wasserstein", 2), ("square", 2)]
)
def test_blocks_of_columns_give_the_bounds_of_whole_rows(kind, p, monkeypatch):
    rng, d = np.random.default_rng(0), 7
    y = np.arange(30) % 3
    rows = MemoryRows(rng.normal(size=(30, d)) + np.eye(3, d)[y], y, 3)
    family = Family(kind, 0.05, float(p))
    whole = train(rows, family)
    monkeypatch.setattr(matrices, "BLOCK_COLUMNS", 2)
    blocks = train(rows, family)
    assert (blocks.lower, blocks.upper) == pytest.approx((whole.lower, whole.upper), rel=1e-10)
    assert blocks.upper - blocks.lower <= 1e-6


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(rng=SEEDS)
def test_lower_is_no_more_than_the_optimum(kind, rng):
    first_moment = kind in ("norm", "wasserstein")
    K = int(rng.integers(2, 5)) if first_moment else 2
    a, shift = 2.0 ** rng.integers(-30, 31), rng.choice([0, 2**10, 2**40])
    sigma = 10 ** rng.uniform(-6, -0.6) * a ** (1 if first_moment else 2)
    family = Family(kind, sigma, 2.0, np.eye(K) if kind == "covariance" else None)
    X = (np.eye(K) + shift) * a
    rows = MemoryRows(sp.csr_array(X) if rng.random() < 0.3 else X, np.arange(K), K)
    truth, guide = corners(kind, K, a, sigma)
    for error in ERRORS:
        masses = perturbed(rng, spread_masses(K, truth), error)
        near = None if guide is None else perturbed(rng, guide, error)
        lower = Checker(rows, family).raise_lower(Reply(lambda _, masses=masses: masses, near))
        assert Decimal(lower) <= truth
        assert error > 1e-14 or lower >= float(truth) * (1 - 1e-9)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(rng=SEEDS)
def test_no_reply_beats_a_good_model(kind, rng):
    K, n, d = rng.integers(2, 4), 7, rng.integers(2, 4)
    X, y, weights = rng.normal(size=(n, d)), np.arange(n) % K, rng.random(n) + 0.1
    X[0, 0] *= rng.choice([1, 1e9])
    first_moment = kind in ("norm", "wasserstein")
    p = rng.choice([1, 2, 3, np.inf]) if first_moment else 2.0
    matrix = np.diag(rng.random(d) + 0.1) if kind == "covariance" else None
    family, log = Family(kind, 10 ** rng.uniform(-2, 0), p, matrix), first_moment and K == 3
    rows, replies = MemoryRows(X, y, K, weights), []

    class Listener(Checker):
        def raise_lower(self, reply):
            replies.append((reply.masses(rows.whole), reply.guide))
            return super().raise_lower(reply)

    proposer = Proposer(Listener(rows, family, log), reported)
    loss = "log" if log else "hinge"
    fit = train(rows, family, loss=loss, tol=1e-10, max_iter=60, proposer=proposer)
    closed_form = first_moment or K == 2
    model = reported(fit.W, fit.intercept)
    ceiling = objective(X, y, weights, family, log, model) if closed_form else Decimal(fit.upper)
    masses, guide = replies[-1]
    for error in [*ERRORS, 1e30]:
        near = perturbed(rng, masses, error) + error * rng.random(masses.shape)
        hint = None if guide is None else perturbed(rng, guide, rng.choice(ERRORS))
        lower = Checker(rows, family, log).raise_lower(Reply(lambda _, near=near: near, hint))
        assert Decimal(lower) <= ceiling


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0, 0.0])
@pytest.mark.parametrize("kind", KINDS)
def test_candidates_that_are_not_numbers_prove_nothing(kind, bad):
    family = Family(kind, 0.1, 2.0, np.eye(3) if kind == "covariance" else None)
    checker = Checker(MemoryRows(np.eye(3), np.arange(3), 3), family)
    assert checker.raise_lower(Reply(lambda _: np.full((3, 3), bad))) == 0
    assert checker.upper(Classifier(np.eye(3) * np.nan, np.zeros(3))) == np.inf
    model = Classifier(np.eye(3), np.zeros(3))
    truth = objective(np.eye(3), np.arange(3), np.ones(3), family, False, model)
    assert Decimal(checker.upper(model, Hints(lambda s, *_: np.full(s.shape, bad)))) >= truth


@pytest.mark.parametrize(
    "family", [Family("norm", 0.0), Family("covariance", 1, 2, np.diag([1, 0]))]
)
def test_a_small_slope_with_no_noise_is_not_forgiven(family):
    """The second column separates the classes, with weights of 1e10, so the optimum is zero."""
    X = np.array([[0, 1], [0, 1 + 1e-10]])
    checker = Checker(MemoryRows(X, [0, 1], 2), family)
    assert checker.raise_lower(Reply(lambda _: np.full((2, 2), 0.5))) == 0


def two_points(rng):
    """Two rows, the checker's kernel matrix, and the true one."""
    X = rng.normal(size=(2, 2)) + rng.choice([0, 30, 8e4])
    gamma, E = 10 ** rng.uniform(-6, 1), exact(X)
    if rng.random() < 0.5:
        degree = int(rng.integers(1, 4))
        return KernelMatrix.polynomial(X, gamma, degree, 1.0), (
            Decimal(gamma) * E @ E.T + 1
        ) ** degree
    near = (-Decimal(gamma) * ((E[0] - E[1]) ** 2).sum()).exp()
    return KernelMatrix.rbf(X, gamma), np.array([[Decimal(1), near], [near, Decimal(1)]])


@settings(max_examples=100)
@given(rng=SEEDS)
def test_a_kernels_bounds_hold_whatever_the_factor(rng):
    matrix, K = two_points(rng)
    distance = (K[0, 0] + K[1, 1] - 2 * K[0, 1]).sqrt()
    sigma = float(distance) * 10 ** rng.uniform(-4, -0.5)
    truth, rows = Decimal(sigma) / distance, MemoryRows(sp.eye_array(2), [0, 1], 2)
    values, vectors = np.linalg.eigh(matrix.whole())
    for error in ERRORS:
        factor = perturbed(rng, vectors * np.sqrt(np.abs(values)), error)[:, rng.integers(2) :]
        checker = Checker(rows, Family("norm", sigma), kernel=FeatureSpace(matrix, factor))
        masses = perturbed(rng, spread_masses(2, truth), error)
        assert Decimal(checker.raise_lower(Reply(lambda _, masses=masses: masses))) <= truth

        coef = perturbed(rng, np.array([-2.0, 2.0]) / float(distance) ** 2, error)
        scores = K @ exact(coef)
        intercept = -float(scores.sum()) / 2
        hinge = sum(max(1 - t, 0) for t in (scores + Decimal(intercept)) * [-1, 1]) / Decimal(2)
        value = hinge + Decimal(sigma) * (exact(coef) @ scores).sqrt() / 2
        assert Decimal(checker.upper(Classifier(coef[None], np.array([intercept])))) >= value


@settings(max_examples=100)
@given(rng=SEEDS)
def test_the_classical_bounds_hold(rng):
    y, X = np.array([-1.0, 1.0]), rng.normal(size=(2, 2)) + rng.choice([0, 1e9])
    linear = rng.random() < 0.4
    matrix, K = (None, exact(X) @ exact(X).T) if linear else two_points(rng)
    squared = K[0, 0] + K[1, 1] - 2 * K[0, 1]
    C = np.full(2, 10 ** rng.uniform(-1, 6) / float(squared))
    best = min(2 / squared, Decimal(C[0]))
    truth, scores_of = 2 * best - best**2 * squared / 2, linear or KernelScores(matrix)
    for error in ERRORS[::-1]:
        alpha = perturbed(rng, np.full(2, float(best)), error)
        coef = perturbed(rng, y * alpha @ (X - X[0]) if linear else y * alpha, error)
        scores = exact(X) @ exact(coef) if linear else K @ exact(coef)
        intercept = -float(scores.sum()) / 2
        if linear:
            bounds = linear_bounds(X, y, C, coef, intercept, alpha, X.mean(axis=0))
        else:
            bounds = kernel_bounds(scores_of, y, C, coef, intercept, alpha)
        hinge = sum(max(1 - t, 0) for t in (scores + Decimal(intercept)) * [-1, 1])
        value = Decimal(C[0]) * hinge + exact(coef) @ (exact(coef) if linear else scores) / 2
        assert Decimal(bounds.lower) <= min(truth, value)
        assert Decimal(bounds.upper) >= max(truth, value)


@settings(max_examples=60)
@given(rng=SEEDS)
def test_small_matrices(rng):
    A = rng.normal(size=(2, 2)) + rng.choice([0, 1e3, 1e6])
    (a, b), (c, d) = E = exact(A)
    found = matrices.solve(Interval(A), Interval(np.eye(2)))
    inverse = np.array([[d, -b], [-c, a]]) / (a * d - b * c)
    assert (exact(found.low) <= inverse).all() and (inverse <= exact(found.high)).all()

    products, G = matrices.gram(Interval(A)), E @ E.T
    largest = (G.trace() + ((G[0, 0] - G[1, 1]) ** 2 + 4 * G[0, 1] ** 2).sqrt()) / 2
    assert Decimal(matrices.largest_eigenvalue(products)) >= largest
    for B in matrices.square_factor(products), matrices.padded(perturbed(rng, A, 1e-9), products):
        spare = exact(B) @ exact(B).T - G
        assert spare[0, 0] >= 0 and spare[0, 0] * spare[1, 1] >= spare[0, 1] ** 2
