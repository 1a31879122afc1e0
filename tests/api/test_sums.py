"""Sums of many maxima: split by coordinate, expanded without duplicates, or bounded past the cap.

The truth is a published value, a closed form, a program written by hand, or the full expansion.
"""

import pickle
import warnings
from dataclasses import replace
from itertools import product
from math import sqrt
from pkgutil import resolve_name

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import linprog

import advsvm as adv
from advsvm import E
from advsvm.reformulate.planner import plan
from advsvm.spec.problem import pose
from advsvm.spec.scalars import Scalar, number

TOL = 1e-6
D = 16  # so many absolute values are past the cap
ORIGIN = np.zeros(D)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(D, D)))[0]


def moments(variance=1.0):
    return adv.Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) <= variance])


def rule_of(loss, adversary, x, form="auto"):
    return type(plan(pose(loss, adversary, x), form)).__name__


def assert_true(certificate, truth):
    """The lower bound may gain from the residual of its distribution."""
    rounding = 1e-13 * abs(truth)
    assert certificate.upper >= truth - rounding
    assert certificate.lower <= truth + rounding + certificate.residual * abs(truth)


def assert_certified(certificate, truth):
    assert certificate.ok, certificate.reason
    assert_true(certificate, truth)
    assert certificate.upper == pytest.approx(truth, rel=TOL, abs=0)


def least(loss, adversary, x, constraints=(), **options):
    """The value of the program itself, and not of the evaluation that follows it."""
    risk = adv.sup_expectation(loss, adversary, x, **options)
    problem = cp.Problem(cp.Minimize(risk), list(constraints))
    problem.solve(solver=cp.CLARABEL)
    return problem.solution.opt_val


@pytest.fixture
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        yield


# ---- Fifty newsvendors ----

ITEM, SAMPLE = np.arange(1, 51), np.arange(1, 11)[:, None]
MEAN, DEVIATION, HOLDING, BACKLOG = 20.0 + ITEM, 2.0 + ITEM % 7, 1.0 + ITEM % 3, 4.0 + ITEM % 5
ORDER = MEAN + ITEM % 4 - 1
SAMPLES = MEAN + DEVIATION * ((ITEM * SAMPLE + ITEM // 11) % 11 - 5) / 3
BOXED = adv.Wasserstein(150, p=1) & adv.Box(MEAN - 2 * DEVIATION, MEAN + 2 * DEVIATION)


def newsvendors(q):
    return lambda z: cp.sum(cp.maximum(cp.multiply(HOLDING, q - z), cp.multiply(BACKLOG, z - q)))


def scarf(q):
    short = MEAN - q
    return ((BACKLOG - HOLDING) @ short + (BACKLOG + HOLDING) @ np.hypot(short, DEVIATION)) / 2


@pytest.mark.parametrize(
    ("adversary", "x", "value"),
    [
        (moments(DEVIATION**2), MEAN, "975.5108"),
        (adv.Wasserstein(5), SAMPLES, "1086.312"),
        (adv.Wasserstein(5, order=2), SAMPLES, "1030.821"),
        (BOXED, SAMPLES, "1831.167"),
    ],
)
def test_fifty_newsvendors(adversary, x, value):
    r = adv.worst_case(newsvendors(ORDER), adversary, x)
    programs = adv.compile(newsvendors(ORDER), adversary, x)
    assert r.certificate.ok and programs.exact and programs.solve().ok
    for found in (r.value, programs.dual.value):
        assert found == pytest.approx(float(value), rel=TOL)


def test_fifty_newsvendors_share_a_stock():
    q = cp.Variable(50)
    value = least(newsvendors(q), moments(DEVIATION**2), MEAN, [cp.sum(q) <= 2300])
    assert value == pytest.approx(921.4063, rel=TOL)
    assert scarf(q.value) == pytest.approx(921.4063, rel=TOL)


def test_without_a_limit_each_orders_scarfs_quantity():
    certificate = adv.compile(newsvendors(cp.Variable(50)), moments(DEVIATION**2), MEAN).solve()
    assert_certified(certificate, DEVIATION @ np.sqrt(HOLDING * BACKLOG))


def test_in_a_euclidean_ball_they_order_as_for_the_sample():
    shortage = SAMPLES[None] - SAMPLES[:, None]  # a sample is a best order
    costs = np.maximum(-HOLDING * shortage, BACKLOG * shortage).mean(axis=1).min(axis=0)
    certificate = adv.compile(newsvendors(cp.Variable(50)), adv.Wasserstein(5), SAMPLES).solve()
    assert_certified(certificate, costs.sum() + 5 * np.linalg.norm(BACKLOG))


def test_the_distribution_has_the_moments_and_earns_the_value():
    r = adv.worst_case(newsvendors(ORDER), moments(DEVIATION**2), MEAN)
    z, p = r.distribution.points, r.distribution.weights
    assert r.attained and p.min() > 0 and p.sum() == pytest.approx(1)
    assert p @ z == pytest.approx(MEAN, rel=TOL)
    assert p @ (z - MEAN) ** 2 == pytest.approx(DEVIATION**2, rel=TOL)
    costs = np.maximum(HOLDING * (ORDER - z), BACKLOG * (z - ORDER)).sum(axis=1)
    assert p @ costs == pytest.approx(scarf(ORDER), rel=TOL)


@pytest.mark.parametrize(
    "adversary",
    [moments(), adv.Wasserstein(1), adv.Wasserstein(1, order=2)]
    + [adv.Wasserstein(1, p=1) & adv.Box(-1, 1)],
)
def test_the_program_grows_linearly_with_the_items(adversary):
    def size(d):
        q = cp.Variable(d)
        dual = adv.compile(lambda z: cp.norm1(z - q), adversary, np.eye(3, d)).dual
        return dual.size_metrics.num_scalar_variables

    assert size(200) <= 10 * size(20)


# ---- Multipliers and results ----


def test_multipliers_are_the_derivatives_of_scarfs_formula():
    """They are as accurate as the square root of the gap."""
    r = adv.worst_case(newsvendors(ORDER), moments(DEVIATION**2), MEAN, tol=1e-9)
    root, total = np.hypot(MEAN - ORDER, DEVIATION), BACKLOG + HOLDING
    by_mean = (BACKLOG - HOLDING + total * (MEAN - ORDER) / root) / 2
    assert r.multipliers[0] == pytest.approx(by_mean, abs=1e-4)
    assert r.multipliers[1] == pytest.approx(total / (4 * root), rel=1e-4)


@pytest.mark.parametrize(
    ("budget", "price"),
    [
        (lambda move: E(cp.sum_squares(move), pooled=True) <= 9, sqrt(D) / 6),
        (lambda move: E(cp.sum_squares(move)) <= 9, [sqrt(D) / 6] * 2),
        (lambda move: E(cp.norm1(move), pooled=True) <= 9, 1),
        (lambda move: E(cp.norm(move), pooled=True) <= 9, sqrt(D)),
        (lambda move: 2 * E(cp.norm(3 * move), pooled=True) <= 9, sqrt(D) / 6),
    ],
)
def test_the_price_of_a_shared_budget(budget, price):
    r = adv.worst_case(cp.norm1, adv.Adversary(lambda z, x: [budget(z - x)]), [ORIGIN, ORIGIN + 1])
    assert r.certificate.ok
    assert r.multipliers[0] == pytest.approx(np.array(price), rel=1e-4)


def test_a_result_prints_and_pickles():
    r = adv.worst_case(cp.norm1, moments() & adv.Box(-2, 2), [ORIGIN, ORIGIN + 0.75])
    copy = pickle.loads(pickle.dumps(r))
    assert copy.values == pytest.approx([D, 1.25 * D], rel=TOL)
    assert copy.certificate == r.certificate and copy.multipliers[1].shape == (2, D)
    assert np.array_equal(copy.distributions[1].points, r.distributions[1].points)
    assert "mean of 2 rows" in str(copy) and "ok" in str(copy)
    assert "split by coordinate" in str(adv.compile(cp.norm1, moments(), ORIGIN))


def test_verify_takes_a_distribution_at_any_size():
    signs = adv.Distribution([ORIGIN - 1, ORIGIN + 1], [0.5, 0.5])
    assert adv.verify(cp.norm1, moments(), ORIGIN, distribution=signs).lower == pytest.approx(D)
    assert adv.verify(cp.norm1, moments(0.9), ORIGIN, distribution=signs).lower == -np.inf


def test_verify_takes_multipliers_up_to_the_cap():
    r = adv.worst_case(cp.norm1, moments(), ORIGIN[:6])
    evidence = {"distribution": r.distribution, "multipliers": r.multipliers}
    assert_certified(adv.verify(cp.norm1, moments(), ORIGIN[:6], **evidence), 6)
    poor = adv.verify(cp.norm1, moments(), ORIGIN[:6], multipliers=[np.zeros(6), np.ones(6)])
    assert poor.upper == pytest.approx(6 * 1.25, rel=TOL)
    with pytest.raises(adv.SpecError, match="4096 pieces"):
        adv.verify(cp.norm1, moments(), ORIGIN, multipliers=[ORIGIN, ORIGIN + 0.5])


# ---- Sums that are expanded ----


def test_correlations_are_worth_knowing():
    i = np.arange(1, 7)

    def loss(z):
        return cp.sum(cp.pos(z - i % 3 / 2))

    joint = adv.worst_case(loss, adv.Covariance((-0.9) ** np.abs(i[:, None] - i)), np.zeros(6))
    apart = adv.worst_case(loss, moments(), np.zeros(6))
    assert joint.certificate.ok and apart.certificate.ok
    assert (joint.value, apart.value) == pytest.approx((1.844822, 2.032248), rel=TOL)


def waiting(slots):
    def total(z):
        w, waits = 0, []
        for j in range(z.size):
            w = cp.pos(w + z[j] - slots[j])
            waits.append(w)
        return sum(waits)

    return total


def test_six_waiting_times_have_64_pieces():
    assert pose(waiting(np.ones(6)), moments(), np.ones(6)).loss.count == 64
    assert pose(waiting(cp.Variable(6)), moments(), np.ones(6)).loss.count <= 64


def test_waiting_times_against_a_linear_program_on_the_corners():
    """With only means and a box, a convex loss is worst on the corners."""
    slots, corners = np.linspace(1.4, 0.9, 6), np.array(list(product([0.0, 3.0], repeat=6)))
    w = total = np.zeros(64)
    for j in range(6):
        w = np.maximum(w + corners[:, j] - slots[j], 0)
        total = total + w
    truth = -linprog(-total, A_eq=np.vstack([corners.T, np.ones(64)]), b_eq=np.ones(7)).fun
    adversary = adv.Adversary(lambda z, x: [E(z) == x, z >= 0, z <= 3])
    assert_certified(adv.worst_case(waiting(slots), adversary, np.ones(6)).certificate, truth)


@pytest.mark.parametrize(("d", "k"), [(4, 2), (12, 2), (7, 3), (5, 1.5)])
def test_sum_largest_meets_the_bound_on_order_statistics(d, k):
    """It is the mean of the weighted sum, plus ``d`` times both standard deviations."""
    r = adv.worst_case(lambda z: cp.sum_largest(z, k), moments(4), np.ones(d))
    weights = np.clip(k - np.arange(d), 0, 1)
    assert_certified(r.certificate, k + 2 * d * weights.std())


def test_sum_largest_past_the_cap_names_a_remedy_that_works():
    with pytest.raises(adv.SpecError, match=r"8 \* t \+ cp.sum\(cp.pos\(entries - t\)\)"):
        adv.worst_case(lambda z: cp.sum_largest(z, 8), moments(), ORIGIN)
    t = cp.Variable()
    programs = adv.compile(lambda z: 8 * t + cp.sum(cp.pos(z - t)), moments(), ORIGIN)
    assert_certified(programs.solve(), 8)


@pytest.mark.parametrize("d", [3, 40])
def test_the_norm_of_the_positive_part(d):
    r = adv.worst_case(lambda z: cp.norm1(cp.pos(z)), moments(), np.full(d, 0.75))
    assert_certified(r.certificate, d)


def test_many_kinks_on_one_line_make_few_pieces():
    kinks = np.linspace(-1, 1, 15)
    r = adv.worst_case(lambda z: cp.sum(cp.abs(z - kinks)), adv.Box(-0.5, 0.3), 0)
    assert_certified(r.certificate, np.abs(0.5 + kinks).sum())


# ---- Row data ----


@pytest.mark.parametrize(
    ("adversary", "d"),
    [(moments(), 2), (moments(), D), (adv.MeanSquare(2), D), (adv.MeanNorm(1), D)],
)
def test_row_data_in_a_loss_acts_row_by_row(adversary, d):
    rng = np.random.default_rng(d)
    X, data = rng.normal(size=(3, d)), rng.uniform(0.5, 2, (3, 2, d))
    data[0, 0, 0] = data[1, 0, 1:] = 0

    def loss(z, row_data):
        return row_data[0] @ cp.abs(z - row_data[1])

    r = adv.worst_case(loss, adversary, X, row_data=data)
    each = [adv.worst_case(lambda z, v=v: loss(z, v), adversary, x) for x, v in zip(X, data)]
    assert r.certificate.ok
    assert r.values == pytest.approx([one.value for one in each], rel=3 * TOL)


def test_maxima_on_different_rows_do_not_multiply():
    def loss(z, row_data):
        return row_data @ cp.abs(ROTATION @ z)

    r = adv.worst_case(loss, adv.MeanSquare(4), np.zeros((D, D)), np.diag(np.arange(1.0, D + 1)))
    assert r.certificate.ok
    assert r.values == pytest.approx(2 * np.arange(1, D + 1), rel=TOL)


# ---- The split against the full expansion ----

SCALES = np.array([0.5, 2, 1, 0.1, 30])
SPECS = {
    "variances in a box": lambda u: [E(u) == 0, E(u**2) <= 1, u >= -1.2, u[1:3] <= 1],
    "fixed variances": lambda u: [E(u) == 0, E(u**2) == 1],
    "mean deviations": lambda u: [E(u) <= 0, E(cp.abs(u)) <= 0.5, cp.norm(u, "inf") <= 2],
    "a budget on each row": lambda u: [E(u) == 0, E(cp.sum_squares(u)) <= 2],
    "two budgets": lambda u: [E(cp.sum_squares(u[:2])) <= 2, 2 * E(cp.norm1(u[2:])) + 1 <= 2],
    "a sum of means": lambda u: [cp.sum(E(u)) == 0, E(u**2) <= 1],
    "pooled in a box": lambda u: [E(cp.norm1(u), pooled=True) <= 2, cp.abs(u) <= 1.5],
    "pooled squares": lambda u: [E(u) == 0, E(cp.sum_squares(u), pooled=True) <= 2],
    "a pool for each item": lambda u: [E(u, pooled=True) == 0, E(u**2, pooled=True) <= 1],
}
ADVERSARIES = {
    **{name: adv.Adversary(lambda z, x, f=f: f((z - x) / SCALES)) for name, f in SPECS.items()},
    **{f"Wasserstein, p={p}": adv.Wasserstein(0.4, p=p) for p in (2, 3, np.inf)},
}


def random_instance(name):
    """Returns the loss for some order, the rows, and an order."""
    rng = np.random.default_rng(list(ADVERSARIES).index(name))
    (h, b), tilt = rng.uniform(1, 3, (2, 5)), rng.uniform(-0.5, 0.5, 5)

    def loss(q):
        return lambda z: (
            cp.sum(cp.maximum(cp.multiply(h, q - z), cp.multiply(b, z - q)))
            + tilt @ z
            + cp.pos(z[1] - q[1] - 1)
            + 3
        )

    return loss, rng.normal(size=(2, 5)) * SCALES, rng.normal(size=5) * SCALES


@pytest.mark.parametrize("name", ADVERSARIES)
def test_the_split_agrees_with_the_expansion(name):
    (loss, X, q), adversary = random_instance(name), ADVERSARIES[name]
    assert rule_of(loss(q), adversary, X, "reduced") in ("Split", "SteepestSum")
    split, full = (adv.worst_case(loss(q), adversary, X, form=f) for f in ("reduced", "cone"))
    assert split.certificate.ok and full.certificate.ok
    assert split.value == pytest.approx(full.value, rel=TOL)


@pytest.mark.parametrize(
    "name",
    [
        "variances in a box",
        "a budget on each row",
        "two budgets",
        "pooled in a box",
        "pooled squares",
    ]
    + ["Wasserstein, p=2", "Wasserstein, p=inf"],
)
def test_and_so_it_does_with_decisions(name):
    (loss, X, _), adversary, q = random_instance(name), ADVERSARIES[name], cp.Variable(5)
    certificate = adv.compile(loss(q), adversary, X, form="reduced").solve()
    assert certificate.ok, certificate.reason
    assert certificate.upper == pytest.approx(least(loss(q), adversary, X, form="cone"), rel=TOL)
    limited = [
        least(loss(q), adversary, X, [cp.sum(q) <= -40], form=f) for f in ("reduced", "cone")
    ]
    assert limited[0] == pytest.approx(limited[1], rel=TOL)
    assert limited[0] > certificate.upper


def test_decisions_are_bounded_when_the_worst_case_is_only_approached():
    """Each order is at its only sample, and the budget goes along the steepest slopes."""
    q, tilt = cp.Variable(D), np.resize([0.1, -0.2, 0.3], D)
    programs = adv.compile(lambda z: cp.norm1(z - q) + tilt @ z, adv.Wasserstein(2), ORIGIN)
    assert_certified(programs.solve(), 2 * np.linalg.norm(1 + np.abs(tilt)))


@pytest.mark.parametrize("adversary", [adv.MeanSquare(1), adv.Wasserstein(1), adv.MeanNorm(1)])
def test_decisions_in_the_slopes(adversary):
    w = cp.Variable(D)
    value = least(lambda z: cp.norm1(cp.multiply(w, z)), adversary, ORIGIN, [cp.sum(w) == 1])
    assert value == pytest.approx(1 / sqrt(D), rel=TOL)


def test_decisions_inside_squares():
    """The root of the loss grows by the radius."""
    q, X = cp.Variable(D), [STEPS, STEPS + 2]
    programs = adv.compile(lambda z: cp.sum_squares(z - q), adv.Wasserstein(1, order=2), X)
    assert_certified(programs.solve(), (sqrt(D) + 1) ** 2)
    value = least(lambda z: cp.sum_squares(z - q), moments(), STEPS, [q <= STEPS - 1])
    assert value == pytest.approx(2 * D, rel=TOL)


# ---- What else splits ----

STEPS, UNITS = np.arange(1.0, D + 1), np.logspace(-6, 6, D)
SIGNS = np.where(STEPS % 5 == 0, -1.0, 1.0)
PREKOPA = adv.Adversary(
    lambda z, x: [cp.FiniteSet(z, np.arange(31)), E(z) == 10, E((z - 10) ** 2) == 16]
)
CLOSED_FORMS = {
    "a finite set": (lambda z: cp.sum(cp.pos(z - 12)), PREKOPA, np.full(6, 10), 6 * 11 / 9),
    "a matrix": (
        lambda z: cp.sum(cp.abs(cp.reshape(z, (2, 8), order="F") - STEPS.reshape(2, 8))),
        moments(),
        ORIGIN,
        np.hypot(STEPS, 1).sum(),
    ),
    "negative weights": (lambda z: SIGNS @ cp.abs(z), moments(), ORIGIN, 13),
    "squared hinges": (
        lambda z: cp.sum_squares(cp.pos(z)),
        moments() & adv.Box(-2, 2),
        ORIGIN,
        12.8,
    ),
    "mixed units": (lambda z: cp.norm1(z / UNITS), moments(UNITS**2), UNITS, D * sqrt(2)),
    "mixed weights": (lambda z: UNITS @ cp.abs(z), adv.Wasserstein(1), ORIGIN, sqrt(UNITS @ UNITS)),
    "a weight of zero": (
        lambda z: (STEPS - 1) @ cp.abs(z),
        adv.Wasserstein(1, p=np.inf),
        ORIGIN,
        STEPS.sum() - D,
    ),
    "a tiny loss": (lambda z: 1e-12 * cp.norm1(z), moments(), ORIGIN, 1e-12 * D),
    "far from zero": (lambda z: cp.norm1(z - 1e6), moments(), ORIGIN + 1e6, D),
    "no budget": (cp.norm1, adv.Wasserstein(0), ORIGIN + 1, D),
    "only a box": (cp.norm1, adv.Box(-STEPS, 2), ORIGIN, np.maximum(STEPS, 2).sum()),
    "a mean length": (lambda z: STEPS @ cp.abs(z), adv.MeanNorm(1), ORIGIN, sqrt(STEPS @ STEPS)),
    "an item that is free and unseen": (
        lambda z: cp.norm1(z[1:]),
        adv.Adversary(lambda z, x: [E(z[1:] ** 2) <= 1]),
        ORIGIN,
        D - 1,
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name):
    *problem, truth = CLOSED_FORMS[name]
    assert_certified(adv.worst_case(*problem).certificate, truth)


def test_items_of_many_kinds_under_one_budget():
    """Each is the largest of ``k z`` for ``k`` up to its own steepest slope."""
    steepest = 1 + np.arange(D) % 8

    def loss(z):
        return sum(
            cp.maximum(*(k * z[j] for k in range(top + 1))) for j, top in enumerate(steepest)
        )

    r = adv.worst_case(loss, adv.MeanSquare(4), ORIGIN)
    assert_certified(r.certificate, np.linalg.norm(steepest))


def test_a_norm_over_some_items_beside_others_of_another_kind():
    adversary = adv.Adversary(lambda z, x: [E(cp.norm(z[:-1])) <= 1, cp.abs(z[-1]) <= 1])
    r = adv.worst_case(
        lambda z: cp.norm1(z[:-1]) + cp.maximum(*(k * z[-1] for k in range(5))), adversary, ORIGIN
    )
    assert_certified(r.certificate, sqrt(D - 1) + 4)


def test_best_cases():
    berger = adv.Adversary(lambda z, x: [E(z) == 0, E(z**2) == 1, E(z**4) == 3])
    for r, truth in [
        (adv.best_case(cp.norm1, berger, ORIGIN), D / sqrt(3)),
        (adv.best_case(cp.norm1, moments(), STEPS), STEPS.sum()),
        (adv.best_case(cp.norm1, adv.Wasserstein(1), ORIGIN + 1), D - sqrt(D)),
    ]:
        assert r.certificate.ok and r.value <= truth
        assert r.value == pytest.approx(truth, rel=TOL)


@pytest.mark.parametrize(
    ("adversary", "truth"), [(moments(), np.sum), (adv.Wasserstein(1), np.linalg.norm)]
)
def test_programs_follow_their_parameters(adversary, truth):
    weights = cp.Parameter(D, nonneg=True)
    programs = adv.compile(lambda z: weights @ cp.abs(z), adversary, ORIGIN)
    for weights.value in (np.ones(D), STEPS):
        assert_certified(programs.solve(), truth(weights.value))


def test_the_weights_for_a_norm_take_the_parameters_values(quiet):
    weights = cp.Parameter(D, nonneg=True, value=STEPS)
    value = least(lambda z: weights @ cp.abs(z), adv.Wasserstein(1) & adv.Box(-9, 9), ORIGIN)
    assert value == pytest.approx(np.linalg.norm(STEPS), rel=TOL)


def test_an_empty_spec_is_refused_by_row():
    with pytest.raises(adv.EmptyAdversaryError, match="on row 1"):
        adv.worst_case(cp.norm1, moments() & adv.Box(-1, STEPS), [ORIGIN, ORIGIN + 1.5])


def test_an_unlimited_item_leaves_no_upper_bound():
    adversary = adv.Adversary(lambda z, x: [E(z) == x, E(z[1:] ** 2) <= 1])
    with pytest.warns(adv.UncertifiedWarning, match="unbounded"):
        assert adv.worst_case(cp.norm1, adversary, ORIGIN).value == np.inf


# ---- Past the cap ----


def rotated(z):
    return cp.norm1(ROTATION @ z)


def lengths(z):
    return np.linalg.norm(z, axis=1)


def top_variance(z, p):
    return np.linalg.eigvalsh(z.T * p @ z)[-1]


# The loss, the adversary, the truth, and how much of its budget a distribution uses.
PAST_THE_CAP = {
    "covariance": (rotated, adv.Covariance(np.eye(D)), D, top_variance),
    "mean length": (rotated, adv.MeanNorm(1), 4, lambda z, p: p @ lengths(z)),
    "Wasserstein": (rotated, adv.Wasserstein(1), 4, lambda z, p: p @ lengths(z)),
    "ball": (cp.norm1, adv.Ball(1), 4, lambda z, p: lengths(z).max()),
    "within three maxima": (
        lambda z: cp.pos(cp.pos(cp.pos(cp.norm1(z) - 1) - 1) - 1),
        adv.Ball(1),
        1,
        lambda z, p: lengths(z).max(),
    ),
}


@pytest.mark.parametrize("name", PAST_THE_CAP)
def test_past_the_cap_there_is_a_bound_a_distribution_and_a_warning(name):
    loss, adversary, truth, used = PAST_THE_CAP[name]
    with pytest.warns(adv.UncertifiedWarning, match="over 4096 pieces"):
        r = adv.worst_case(loss, adversary, ORIGIN)
    assert_true(r.certificate, truth)
    z, p = r.distribution.points, r.distribution.weights
    assert p.min() > 0 and p.sum() == pytest.approx(1) and used(z, p) <= 1 + TOL
    if isinstance(adversary, adv.Covariance | adv.MeanNorm):
        assert np.abs(p @ z).max() <= TOL
    assert r.distribution.expect(loss) == pytest.approx(r.certificate.lower, rel=TOL)
    assert np.isfinite(r.value) and r.certificate.lower >= 0.95 * truth


def test_past_the_cap_a_decision_gets_an_upper_bound():
    q = cp.Variable(D)
    with pytest.warns(adv.UncertifiedWarning, match="only known to be an upper bound"):
        value = least(lambda z: rotated(z - q), adv.Covariance(np.eye(D)), STEPS)
    assert value == pytest.approx(D, rel=TOL)


def test_a_few_concave_terms_are_no_obstacle(quiet):
    problem = lambda z: SIGNS @ cp.abs(z), adv.Wasserstein(1), ORIGIN
    r, programs = adv.worst_case(*problem), adv.compile(*problem)
    z, p = r.distribution.points, r.distribution.weights
    assert p @ lengths(z) <= 1 + TOL and not programs.exact
    assert_true(r.certificate, sqrt(13))
    assert sqrt(13) <= programs.dual.solve(solver=cp.CLARABEL) < np.inf


@pytest.mark.parametrize(
    "adversary",
    [moments(), adv.Ball(0.5), adv.Wasserstein(0.5) & adv.Box(-2, 2), adv.Covariance(np.eye(5))],
)
@pytest.mark.parametrize("shape", ["separable", "mixed", "nested"])
def test_under_a_lower_cap_the_bounds_enclose_the_expansion(shape, adversary, monkeypatch, quiet):
    rng = np.random.default_rng(1)
    A, X = rng.normal(size=(5, 5)), rng.uniform(-1, 1, (2, 5))
    loss = {
        "separable": lambda z: np.abs(A[0]) @ cp.abs(z - A[1]) + A[2] @ z,
        "mixed": lambda z: cp.sum(cp.pos(A @ z + 0.3)) - A[0] @ z,
        "nested": lambda z: 2 * cp.maximum(cp.norm1(A @ z) - 4, z[0]) + 1,
    }[shape]
    exact = adv.worst_case(loss, adversary, X, form="cone").certificate
    monkeypatch.setattr("advsvm.spec.expand.MAX_PIECES", 16)
    found = adv.worst_case(loss, adversary, X).certificate
    assert exact.ok and np.isfinite(found.gap)
    assert found.upper >= exact.lower * (1 - exact.residual)
    assert found.lower <= exact.upper * (1 + found.residual)


# ---- Planted faults ----


def result(change):
    return lambda true, *args: change(true(*args))


def scaled(tree, factor):
    return Scalar("multiply", (number(factor), tree))


def other_right_sides(factor):
    return result(lambda said: [replace(one, right=scaled(one.right, factor)) for one in said])


def with_losses(change):
    return result(lambda parts: [replace(p, problem=change(p.problem)) for p in parts])


def lowered(problem):
    return problem.with_loss(replace(problem.loss, b=problem.loss.b - 0.1))


def weighted(z):
    return STEPS @ cp.abs(z)


LENGTH = sqrt(STEPS @ STEPS)
APART = weighted, moments(STEPS[::-1] ** 2), ORIGIN, STEPS @ STEPS[::-1]
SHARED = weighted, adv.MeanSquare(1), ORIGIN, LENGTH
TRANSPORT = weighted, adv.Wasserstein(1), [ORIGIN, ORIGIN], LENGTH
IN_A_BOX = weighted, adv.Wasserstein(1) & adv.Box(-9, 9), ORIGIN, LENGTH
EXPANDED = cp.norm1, adv.Ball(1), ORIGIN[:5], sqrt(5)
# Every term is largest in the same corner.
CORNER = lambda z: cp.norm1(np.tri(D) @ z), adv.Box(0, 1), ORIGIN, STEPS.sum()
NESTED = lambda z: cp.pos(cp.norm1(z) + 8), adv.Box(0, 1), ORIGIN, D + 8

TOO_LONG = result(lambda line: line._replace(slope=line.slope * 1.001))

# For each rule: the function at fault, what is called in its place, and a problem with its value.
MUTANTS = {
    "Split": {
        "a term is lost": ("certify.split._terms", result(lambda terms: terms[1:]), APART),
        "smaller variances": ("certify.split._entries", other_right_sides(0.8), APART),
        "larger variances": ("certify.split._entries", other_right_sides(1.25), APART),
        "a smaller budget": ("certify.split._entries", other_right_sides(0.8), SHARED),
        "an inequality becomes an equation": (
            "certify.split._entries",
            result(lambda said: [replace(one, relation="==") for one in said]),
            APART,
        ),
        "columns are in the wrong order": (
            "certify.stacking.Stacking._column",
            lambda true, self, values: true(self, np.sort(values)[:, ::-1]),
            APART,
        ),
        "an item gets another's term": (
            "certify.stacking.Stacking.tree",
            lambda true, self, trees: true(self, [t or next(filter(None, trees)) for t in trees]),
            (lambda z: cp.norm1(z) + cp.minimum(z[0], -1), adv.Box(0, 1), ORIGIN, D - 1),
        ),
        "the marginals' atoms are mixed up": (
            "solvers.coupling.coupling",
            result(lambda found: (found[0], 0 * found[1])),
            APART,
        ),
    },
    "SteepestSum": {
        "the weights are too long": ("certify.split.minorant", TOO_LONG, TRANSPORT),
        "too low a price": ("reformulate.rules.sums.norm", result(lambda v: 0.9 * v), TRANSPORT),
    },
    "WeightedSplit": {
        "the weights are too long": ("certify.split.minorant", TOO_LONG, IN_A_BOX),
        "poor weights": ("reformulate.rules.sums._holder_weights", result(np.fliplr), IN_A_BOX),
    },
    "Expand": {
        "pieces are lost": (
            "spec.expand.Expansion.pieces",
            result(lambda table: table.lines(np.arange(2))),
            EXPANDED,
        ),
    },
    "EachTerm": {
        "a term is lost": ("certify.parts.terms_of", result(lambda terms: terms[1:]), CORNER),
        "the terms are too low": ("reformulate.rules.sums.by_term", with_losses(lowered), CORNER),
        "the terms face another spec": (
            "reformulate.rules.sums.by_term",
            with_losses(lambda problem: replace(problem, constraints=problem.constraints[::-1])),
            CORNER,
        ),
        "a share of a maximum is lost": (
            "spec.sums._subadditive",
            result(lambda terms: terms[1:]),
            NESTED,
        ),
    },
}


@pytest.mark.parametrize(("rule", "name"), [(r, name) for r in MUTANTS for name in MUTANTS[r]])
def test_a_fault_bites_but_yields_no_false_bound(rule, name, monkeypatch, quiet):
    target, wrong, (*problem, truth) = MUTANTS[rule][name]
    monkeypatch.setattr("advsvm.spec.expand.MAX_PIECES", 64)  # which is sooner seen to be passed
    assert rule_of(*problem) == rule
    assert_certified(adv.worst_case(*problem).certificate, truth)
    true = resolve_name(f"advsvm.{target}")
    monkeypatch.setattr(f"advsvm.{target}", lambda *args: wrong(true, *args))
    faulty = adv.worst_case(*problem).certificate
    assert not faulty.ok
    assert_true(faulty, truth)
