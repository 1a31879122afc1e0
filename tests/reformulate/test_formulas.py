"""The formulas for scaled norms, balls and intervals, against values from elsewhere."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import advsvm as adv
from advsvm import Adversary, Ball, Box, E, MeanNorm, MeanSquare, Wasserstein
from advsvm.certify.candidate import Candidate
from advsvm.reformulate.rules.furthest_point import FurthestPoint
from advsvm.solvers import retries
from advsvm.spec.losses import misclassification

N, D, L = 9, 4, 3
SCALE = np.array([0.5, 0.0, 2.0, 1.0])
MIXING = np.array([[1, 0.3, 0, -0.2], [0, 2, 0.5, 0], [0.1, 0, 0.7, 0.3], [0.4, -0.3, 0, 1.5]])
TALL = np.vstack([MIXING, [1, 1, -1, 0]])
ENTRIES = np.random.default_rng(1).uniform(0.5, 2, (N, D)) * (np.arange(N * D) % 5 > 0).reshape(
    N, D
)


def instance(seed=0, n=N, pieces=L):
    """Rows in the unit box, some on its edges, with a model and labels."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-0.2, 1.2, (n, D)).clip(0, 1)
    return X, rng.normal(size=(pieces, D)), rng.normal(size=pieces), rng.integers(pieces, size=n)


def typed(*parts):
    """An adversary whose constraints are functions of the move."""
    return Adversary(lambda z, x: [part(z - x) for part in parts])


def unbiased(move):
    return E(move) == 0


def intervals(z, x, row_data):
    return [x - 0.1 * row_data <= z, z <= x + 0.2 * row_data]


def radius_by_row(z, x, row_data):
    return [(1 + row_data[0]) * cp.norm(MIXING @ (z - x)) <= 0.1 * row_data[1]]


def variance_by_row(z, x, row_data):
    return [E(z) == x, E(cp.sum_squares((z - x) / (1 + SCALE))) <= row_data[0]]


SUPPORTS = {
    "ball": Ball(0.3),
    "1-ball, frozen": Ball(0.3, 1, scale=SCALE),
    "3-ball, scaled": Ball(0.3, 3, scale=1 + SCALE),
    "ball by entry": Ball(0.3, scale="row_data"),
    "squared ball, mapped": typed(lambda v: 3 * cp.sum_squares(MIXING @ v) <= 0.3),
    "max-norm, mapped": typed(lambda v: cp.norm(MIXING @ v, "inf") <= 0.2),
    "radius by row": Adversary(radius_by_row),
    "cube": Ball(0.2, np.inf),
    "cube in a box": Ball(0.2, np.inf) & Box(0, 1),
    "cube by entry": Ball(0.2, np.inf, scale="row_data"),
    "intervals": Adversary(intervals),
    "a box that misses rows": Box(0.3, 0.6),
}
MOMENTS = {
    "norm, frozen": MeanNorm(0.2, scale=SCALE),
    "1-norm, scaled": MeanNorm(0.2, 1, scale=1 + SCALE),
    "norm, tall": typed(unbiased, lambda v: 2 * E(cp.norm(TALL @ v)) <= 0.4),
    "square, frozen": MeanSquare(0.2, scale=SCALE),
    "square by entry": MeanSquare(0.2, scale="row_data"),
    "square, an equation": typed(
        lambda v: E(MIXING @ v) == 0, lambda v: -E(cp.sum_squares(MIXING @ v)) == -0.2
    ),
    "squares, weighted": typed(unbiased, lambda v: E(np.arange(1, 6) @ cp.square(TALL @ v)) <= 1),
    "variance by row": Adversary(variance_by_row),
    "covariance, mapped": typed(unbiased, lambda v: E(adv.outer(MIXING @ v)) << 0.1 * np.eye(D)),
    "covariance, frozen": typed(
        unbiased, lambda v: 2 * E(adv.outer(v[:2])) << np.diag([0.1, 0.3]), lambda v: v[2:] == 0
    ),
    "wasserstein, frozen": Wasserstein(0.2, scale=SCALE),
    "wasserstein by entry": Wasserstein(0.2, 1, scale="row_data"),
    "order 2": Wasserstein(0.4, order=2),
    "order 2, frozen": Wasserstein(0.4, order=2, scale=SCALE),
    "order 2, mapped": typed(lambda v: E(cp.sum_squares(MIXING @ v), pooled=True) / 4 <= 0.1),
    "in a box": Wasserstein(0.4, 1) & Box(0, 1),
    "in a box, frozen": Wasserstein(0.4, 1, scale=SCALE) & Box(0, 1),
    "in a box that binds first": Wasserstein(9.0, 1) & Box(0, 1),
}


def certified(loss, adversary, X, form="direct", row_data=None):
    result = adv.worst_case(loss, adversary, X, row_data, form=form)
    assert result.certificate.ok
    assert result.form == ("direct" if form == "auto" else form)
    return result


@pytest.mark.parametrize("name", [*SUPPORTS, *MOMENTS])
def test_the_hinge_agrees_with_the_general_program(name):
    adversary = (SUPPORTS | MOMENTS)[name]
    X, W, b, y = instance(seed=len(name))
    loss = adv.multiclass_hinge(W, y, intercept=b)
    ours, general = (certified(loss, adversary, X, form, ENTRIES) for form in ("direct", "cone"))
    assert ours.value == pytest.approx(general.value, rel=2e-6)
    for mine, theirs in zip(ours.multipliers, general.multipliers, strict=True):
        assert np.shape(mine) == np.shape(theirs)
    curved = [k for k, price in enumerate(ours.multipliers) if price is not None][-1:]
    for k in curved * ("covariance" not in name):  # a matrix's multiplier need not be unique
        np.testing.assert_allclose(ours.multipliers[k], general.multipliers[k], 1e-2, 1e-4)
    earned = [
        dist.weights @ adv.multiclass_hinge(W, [label] * len(dist.points), intercept=b)(dist.points)
        for dist, label in zip(ours.distributions, y)
    ]
    assert np.mean(earned) == pytest.approx(ours.value, rel=1e-6)


@pytest.mark.parametrize(
    "name", ["3-ball, scaled", "intervals", "order 2", "in a box", "square, frozen"]
)
def test_each_row_may_have_pieces_of_its_own(name):
    rng, adversary = np.random.default_rng(2), (SUPPORTS | MOMENTS)[name]
    loss, X = adv.MaxAffine(rng.normal(size=(N, L, D)), rng.normal(size=(N, L))), instance()[0]
    ours, general = (certified(loss, adversary, X, form, ENTRIES) for form in ("direct", "cone"))
    assert ours.value == pytest.approx(general.value, rel=2e-6)


@pytest.mark.parametrize("name", ["norm, frozen", "square, an equation", "covariance, mapped"])
def test_the_multipliers_prove_the_bound_by_themselves(name):
    X, W, b, y = instance()
    loss = adv.multiclass_hinge(W, y[0], intercept=b)
    result = certified(loss, MOMENTS[name], X[0], "auto")
    proof = adv.verify(
        loss, MOMENTS[name], X[0], distribution=result.distribution, multipliers=result.multipliers
    )
    assert proof.ok
    assert proof.upper == pytest.approx(result.value, rel=1e-6)


def test_intervals_match_a_search_of_the_corners():
    X, W, b, y = instance(n=200)
    low, high = np.maximum(X - 0.1, 0), np.minimum(X + 0.1, 1)
    corners = [np.where(up, high, low) for up in itertools.product([False, True], repeat=D)]
    loss, cube = adv.multiclass_hinge(W, y, intercept=b), Ball(0.1, np.inf) & Box(0, 1)
    result = certified(loss, cube, X, "auto")
    np.testing.assert_allclose(result.values, np.max([loss(c) for c in corners], 0), atol=1e-12)
    assert result.attained

    wrong = np.any([(c @ W.T + b).argmax(axis=1) != y for c in corners], axis=0)
    errors = certified(misclassification(W, b, y), cube, X, "auto")
    np.testing.assert_allclose(errors.values, wrong, atol=1e-12)
    assert 0 < wrong.mean() < 1


@pytest.mark.parametrize("name", SUPPORTS)
def test_a_row_can_be_misclassified_if_its_worst_margin_is_negative(name):
    X, W, b, _ = instance(seed=4)
    y = (X @ W.T + b).argmax(axis=1)
    others = np.array([np.delete(np.arange(L), label) for label in y])
    margin = adv.MaxAffine(W[others] - W[y, None], b[others] - b[y, None])
    worst = certified(margin, SUPPORTS[name], X, "cone", ENTRIES).values
    errors = certified(misclassification(W, b, y), SUPPORTS[name], X, "direct", ENTRIES)
    np.testing.assert_allclose(errors.values, worst >= 0, atol=1e-12)


@pytest.mark.parametrize(("radius", "expected"), [(0.99, 0), (1.0, 1), (1.01, 1)])
@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_a_half_space_that_touches_the_ball_counts(radius, expected, p):
    tails = adv.probability(lambda z: [z[0] >= 3], lambda z: [z[1] + z[0] <= -5])
    assert certified(tails, Ball(radius, p), [2.0, 0.0]).value == pytest.approx(expected, abs=1e-12)


def test_order_two_matches_a_search_for_the_price():
    X, W, b, y = instance(n=300)
    scores = X @ W.T + b
    scores = scores - scores[np.arange(300), y, None] + (np.arange(L) != y[:, None])
    squares = np.square(W - W[y, None]).sum(axis=2)
    for radius in (0.01, 0.3, 30):
        best = minimize_scalar(
            lambda t, r=radius: np.exp(t) * r**2 + (scores + squares / 4 / np.exp(t)).max(1).mean(),
            bounds=(-10, 10),
            options={"xatol": 1e-10},
        )
        result = certified(adv.multiclass_hinge(W, y, intercept=b), Wasserstein(radius, order=2), X)
        assert result.value == pytest.approx(best.fun, rel=1e-7)
        assert result.multipliers[0] == pytest.approx(np.exp(best.x), rel=1e-4)
        assert result.attained


def test_tied_rows_split_their_mass_to_spend_the_budget():
    """At the best price, 1/8, staying at a loss of 0 ties with a move of 4 to a loss of 2."""
    result = certified(lambda z: cp.pos(z[0] - 2), Wasserstein(1, order=2), np.zeros((5, 1)))
    assert result.value == pytest.approx(1 / 8)
    np.testing.assert_allclose(result.distributions[3].points, [[0], [4]])
    np.testing.assert_allclose(result.distributions[3].weights, [15 / 16, 1 / 16])

    boxed = certified(lambda z: cp.pos(z[0] - 2), Wasserstein(1, 1) & Box(0, 4), np.zeros((5, 1)))
    assert boxed.value == pytest.approx(1 / 2)
    np.testing.assert_allclose(boxed.distributions[3].weights, [3 / 4, 1 / 4])


PRESETS = {
    "norm": lambda size, scale: MeanNorm(size, scale=scale),
    "square": lambda size, scale: MeanSquare(size, scale=scale),
    "wasserstein": lambda size, scale: Wasserstein(size, scale=scale),
    "order 2": lambda size, scale: Wasserstein(size, order=2, scale=scale),
    "ball": lambda size, scale: Ball(size, scale=scale),
    "cube": lambda size, scale: Ball(size, np.inf, scale=scale),
}


@pytest.mark.parametrize("name", PRESETS)
def test_odd_units_change_nothing(name):
    X, W, b, y = instance()
    plain = certified(adv.multiclass_hinge(W, y, intercept=b), PRESETS[name](0.2, None), X)
    units, shift = np.array([1e-9, 3.0, 1e7, 0.1]), np.array([5, -1e3, 40, 0])
    loss = adv.multiclass_hinge(W / units, y, intercept=b - W @ shift)
    odd = certified(loss, PRESETS[name](0.2, units), (X + shift) * units)
    assert odd.value == pytest.approx(plain.value, rel=1e-6)
    assert odd.attained == plain.attained


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    ("size", "scale", "form"), [(0.0, SCALE, "direct"), (0.2, 0 * SCALE, "auto")]
)
def test_no_room_leaves_the_plain_loss(name, size, scale, form):
    X, W, b, y = instance()
    loss = adv.multiclass_hinge(W, y, intercept=b)
    result = adv.worst_case(loss, PRESETS[name](size, scale), X, form=form)
    assert result.certificate.ok
    assert result.value == pytest.approx(loss(X).mean(), rel=1e-6)


def test_rows_that_rounding_put_outside_the_box_are_on_its_edge():
    X, W, b, y = instance()
    loss, cube = adv.multiclass_hinge(W, y, intercept=b), Ball(0.1, np.inf) & Box(0, 1)
    outside = np.where(X == 1, np.nextafter(1, 2), X)
    assert (outside > 1).any()
    assert certified(loss, cube, outside).value == pytest.approx(certified(loss, cube, X).value)


def test_a_cube_that_misses_the_box_is_still_an_error():
    with pytest.raises(adv.EmptyAdversaryError, match="row 1"):
        adv.worst_case(adv.hinge([1.0], 1), Ball(0.1, np.inf) & Box(0, 1), [[0.5], [2.0]])


def test_programs_take_any_number_of_rows_that_a_formula_leaves_open(monkeypatch):
    X, W, b, y = instance(n=20)
    loss = adv.multiclass_hinge(W, y, intercept=b)
    expected = certified(loss, Ball(0.2, 3), X).values
    monkeypatch.setattr(FurthestPoint, "_answer", lambda *_: Candidate())
    monkeypatch.setattr(retries, "MOST_IN_BACKUP", 4)
    np.testing.assert_allclose(
        certified(loss, Ball(0.2, 3), X, "auto").values, expected, 1e-6, 1e-6
    )


def test_batches_of_rows_give_the_same_values(monkeypatch):
    X, W, b, y = instance()
    loss = adv.multiclass_hinge(W, y, intercept=b)
    names = ["norm, frozen", "square by entry", "variance by row", "ball by entry", "intervals"]
    adversaries = [(SUPPORTS | MOMENTS)[name] for name in names]
    together = [certified(loss, a, X, "direct", ENTRIES).values for a in adversaries]
    monkeypatch.setattr("advsvm.reformulate.rule.NUMBERS_AT_ONCE", 2 * 4 * L * D)  # 4, 4 and 1
    for adversary, expected in zip(adversaries, together):
        values = certified(loss, adversary, X, "direct", ENTRIES).values
        np.testing.assert_allclose(values, expected, rtol=1e-9)


def test_frozen_columns_that_the_loss_leans_on_need_no_program():
    """Scarf's formula, in the few columns that are noisy."""
    rng = np.random.default_rng(0)
    X, w, y = 1.0 * (rng.random((10, 102)) < 0.1), rng.normal(size=102), rng.choice([-1, 1], 10)
    spec = Adversary(
        lambda z, x: [E(z) == x, E(cp.sum_squares((z - x)[:6])) <= 0.05, z[6:] == x[6:]]
    )
    h = 1 - y * (X @ w)
    expected = (h + np.sqrt(h**2 + 0.05 * w[:6] @ w[:6])) / 2
    np.testing.assert_allclose(certified(adv.hinge(w, y), spec, X, "auto").values, expected, 1e-9)
