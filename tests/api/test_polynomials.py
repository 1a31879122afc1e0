"""Piecewise polynomials, events, unions and best cases, against published and exact values."""

import math
import pickle
import warnings

import cvxpy as cp
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import linprog

import advsvm as adv
from advsvm import E, P


def spec(constraints):
    return adv.Adversary(lambda z, x: constraints(z))


def raw(*moments):
    return spec(lambda z: [E(z ** (k + 1)) == m for k, m in enumerate(moments)])


def call(strike):
    return lambda z: cp.pos(z - strike)


def tail(edge):
    return adv.probability(lambda z: [z >= edge])


def priced(prices):
    return spec(lambda z: [E(cp.pos(z - strike)) == price for strike, price in prices.items()])


def on_plane(support):
    return spec(
        lambda z: [E(z) == 0, E(cp.sum_squares(z)) == 1.5, E(z[0] * z[1]) == 0.6, *support(z)]
    )


positive, unit = adv.Box(0, np.inf), adv.Box(0, 1)
kurtosis = spec(lambda z: [E(z) == 0, E(z**2) == 1, E(z**4) == 3])
exponential = raw(1, 2, 6) & positive
beta = raw(2 / 5, 1 / 5, 4 / 35, 1 / 14, 1 / 21, 1 / 30) & unit
demand = raw(10, 116)
quotes = priced({95: 12.875, 100: 8.375, 110: 1.875, 115: 0.625, 120: 0.25}) & positive
ring = on_plane(lambda z: [cp.sum_squares(z) >= 1, cp.sum_squares(z) <= 4])
two_intervals = spec(lambda z: [adv.either([z >= -3, z <= -1], [z >= 2, z <= 5])])
hollow = spec(lambda z: [E(z) == 0, E(z**2) <= 1, P(cp.abs(z) <= 0.8) <= 0.3])
integers = spec(lambda z: [cp.FiniteSet(z, np.arange(31))])

# A loss, an adversary, x, the value to the digits of its source, and whether it is attained.
WORST = {
    "He, Zhang and Zhang": (tail(0), kurtosis, 0, 0.8452995, True),
    "Bertsimas and Popescu, far": (tail(4), exponential, 0, 1 / 12, True),
    "Bertsimas and Popescu, near": (tail(1.5), exponential, 0, 0.6111111, True),
    "Zuluaga, Peña and Du": (call(2), exponential, 0, 0.2071068, True),
    "skewness alone": (tail(2), raw(0, 1, 0.5), 0, 0.2, False),
    "six moments": (call(0.5), beta, 0, 0.04954849, True),
    "ring": (lambda z: cp.pos(z[0] - 1), ring, [0, 0], 0.1510854, True),
    "disc": (
        lambda z: cp.pos(z[0] - 1),
        on_plane(lambda z: [cp.norm(z) <= 2]),
        [0, 0],
        0.2151421,
        True,
    ),
    "call prices": (call(105), quotes, 100, 5.125, True),
    "Chen, He and Zhang": (lambda z: cp.pos(z - 12) ** 2, demand, 0, 16, False),
    "the same, bounded": (
        lambda z: cp.square(cp.pos(z - 12)),
        demand & adv.Box(0, 20),
        0,
        8.827586,
        True,
    ),
    "Cox": (lambda z: cp.minimum(cp.pos(z - 12), 3), demand, 0, 48 / 41, True),
    "Cox, as a spread": (lambda z: cp.pos(z - 12) - cp.pos(z - 15), demand, 0, 48 / 41, True),
    "Prékopa": (call(12), demand & integers, 0, 11 / 9, True),
    "two intervals": (call(2), raw(0, 3) & two_intervals, 0, 0.25, True),
    "their hull": (call(2), raw(0, 3) & adv.Box(-3, 5), 0, 0.3228757, True),
    "a hollow middle": (call(2), hollow, 0, 0.07200569, False),
    "Chebyshev": (adv.probability(lambda z: [cp.abs(z) >= 2]), adv.MeanSquare(1), 0, 0.25, True),
    "a variance as textbooks write it": (
        call(12),
        spec(lambda z: [E(z) == 10, E(z**2) - E(z) ** 2 == 16]),
        0,
        (math.sqrt(20) - 2) / 2,
        True,
    ),
    # The second coordinate is 1 - z[0], whose mean and variance make this Scarf's bound.
    "equalities on the simplex": (
        lambda z: cp.pos(z[0] - 0.5),
        spec(lambda z: [z >= 0, cp.sum(z) == 1, E(z) == 0.5, E(cp.sum_squares(z - 0.5)) == 0.08]),
        [0.5, 0.5],
        0.1,
        True,
    ),
    # By Jensen's inequality, a concave loss is largest at the mean.
    "a concave square": (lambda z: -cp.square(z - 0.25), adv.MeanSquare(1), 1, -0.5625, True),
    "a concave exponential": (lambda z: -cp.exp(z), adv.MeanSquare(1), 1, -math.e, True),
    # The least size is where the hole ends.
    "a hole by its square": (lambda z: -cp.abs(z), spec(lambda z: [z**2 >= 2]), 0, -(2**0.5), True),
    "an edge on the lattice": (
        lambda z: z,
        integers & spec(lambda z: [P(z / 8 - 0.125 >= 1.75) <= 0.25, P(z / 8 >= 2) <= 0]),
        0,
        14.25,
        True,
    ),
    # On the two axes, z[0] + z[1] has mean zero and variance 4.
    "a union of lines": (
        lambda z: cp.pos(z[0] + z[1]),
        adv.MeanSquare(4) & spec(lambda z: [adv.either([z[0] == 0], [z[1] == 0])]),
        [0, 0],
        1,
        True,
    ),
    "a union of oblique lines": (
        lambda z: cp.pos(z[0]),
        adv.MeanSquare(4) & spec(lambda z: [adv.either([z[0] == z[1]], [z[0] == -z[1]])]),
        [0, 0],
        math.sqrt(2) / 2,
        True,
    ),
}
BEST = {
    "six moments": (call(0.5), beta, 0, 0.03137361),
    "De Vylder and Goovaerts": (call(5), raw(4, 25) & adv.Box(0, 10), 0, 0.5),
    "Berger": (cp.abs, kurtosis, 0, 0.5773503),
    "call prices": (call(105), quotes, 100, 3.875),
    "Cantelli": (tail(-2), raw(0, 1), 0, 0.8),
    "Jensen": (adv.hinge([1, 2], +1), adv.MeanSquare(1), [0.1, 0.2], 0.5),
}


@pytest.mark.parametrize("name", WORST)
def test_a_worst_case(name):
    *problem, truth, attained = WORST[name]
    result = adv.worst_case(*problem)
    assert result.certificate.ok and result.attained == attained
    assert result.value == pytest.approx(truth, rel=2e-6)


@pytest.mark.parametrize("name", BEST)
def test_a_best_case(name):
    *problem, truth = BEST[name]
    result = pickle.loads(pickle.dumps(adv.best_case(*problem)))
    assert result.certificate.ok and result.value == result.certificate.lower
    assert result.value == pytest.approx(truth, rel=2e-6)


@pytest.mark.parametrize("name", ["He, Zhang and Zhang", "six moments", "Prékopa", "ring"])
def test_a_result_is_evidence_that_verifies(name):
    *problem, truth, _ = WORST[name]
    found = adv.worst_case(*problem)
    proof = adv.verify(*problem, distribution=found.distribution, multipliers=found.multipliers)
    assert proof.ok and proof.upper == pytest.approx(truth, rel=2e-6)


@pytest.mark.parametrize("name", ["Zuluaga, Peña and Du", "six moments", "Cox", "two intervals"])
def test_no_multipliers_prove_less_than_the_truth(name):
    *problem, truth, _ = WORST[name]
    best, rng = adv.worst_case(*problem).multipliers, np.random.default_rng(0)
    uppers = []
    for size in [1e-9, 1e-6, 1e-3, 1]:
        moved = [None if m is None else m * (1 + size * rng.normal()) for m in best]
        uppers.append(adv.verify(*problem, multipliers=moved).upper)
    assert min(uppers) >= truth * (1 - 2e-7) and np.isfinite(uppers[0])


def normal_moments(mean, degree):
    return [stats.norm(mean).moment(k) for k in range(1, degree + 1)]


def gauss_hermite_weight(degree):
    """The most that these moments of a normal allow at zero: Christoffel's function there."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(degree // 2 + 1)
    return weights[np.argmin(np.abs(nodes))] / weights.sum()


@pytest.mark.parametrize("mean, degree", [(0, 4), (0, 8), (2, 8), (5, 4), (5, 8)])
def test_the_bound_of_chebyshev_markov_and_stieltjes_from_raw_moments(mean, degree):
    result = adv.worst_case(tail(mean), raw(*normal_moments(mean, degree)), 0)
    assert result.certificate.ok
    assert result.value == pytest.approx((1 + gauss_hermite_weight(degree)) / 2, abs=2e-6)


@pytest.mark.parametrize("mean", [30, 100])
def test_far_raw_moments_give_true_bounds_and_advice(mean):
    exact = [
        sum(
            math.comb(k, j) * mean ** (k - j) * math.prod(range(1, j, 2))
            for j in range(0, k + 1, 2)
        )
        for k in range(1, 9)
    ]
    with pytest.warns(adv.UncertifiedWarning, match="central moments"):
        proof = adv.worst_case(tail(mean), raw(*map(float, exact)), 0).certificate
    assert proof.upper >= (1 + gauss_hermite_weight(8)) / 2
    central = spec(
        lambda z: [E((z - mean) ** (k + 1)) == m for k, m in enumerate(normal_moments(0, 8))]
    )
    assert adv.worst_case(tail(mean), central, mean).certificate.ok


def test_seven_call_prices_bound_a_digital_option_as_a_linear_program_does():
    strikes, spot = np.arange(85.0, 120, 5), stats.norm(100, 10)
    prices = (100 - strikes) * spot.sf(strikes) + 100 * spot.pdf(strikes)
    points = np.r_[0, strikes, 1e7]
    table = np.vstack([np.ones(len(points)), points, np.maximum(points - strikes[:, None], 0)])
    grid = linprog(-1.0 * (points >= 105), A_eq=table, b_eq=np.r_[1, 100, prices])
    market = priced(dict(zip(strikes, prices))) & raw(100) & positive
    result = adv.worst_case(tail(105), market, 100)
    assert result.certificate.ok and result.value == pytest.approx(-grid.fun, abs=2e-6)


def test_a_bid_and_an_ask_bound_a_price_from_both_sides():
    """A call at 110 is worth no more than one at 100, and at least that less the ten between."""
    market = spec(lambda z: [E(cp.pos(z - 100)) >= 12, E(cp.pos(z - 100)) <= 13, z >= 0])
    assert adv.best_case(call(110), market, 100).value == pytest.approx(2, rel=2e-6)
    assert adv.worst_case(call(110), market, 100).value == pytest.approx(13, rel=2e-6)


def test_an_odd_power_has_no_hidden_domain():
    result = adv.worst_case(lambda z: z**3, adv.Box(-3, -1), -2)
    assert result.value == pytest.approx(-1, rel=2e-6)


def test_a_gap_in_the_hierarchy_is_reported():
    """Motzkin's polynomial is not negative, but is no sum of squares less any constant."""

    def motzkin(z):
        return z[0] ** 4 * z[1] ** 2 + z[0] ** 2 * z[1] ** 4 - 3 * z[0] ** 2 * z[1] ** 2 + 1

    with pytest.warns(adv.UncertifiedWarning):
        proof = adv.best_case(motzkin, spec(lambda z: [E(z) == 0]), [0, 0]).certificate
    assert proof.lower <= 0 <= proof.upper
    assert adv.best_case(motzkin, adv.Ball(2), [0, 0]).value == pytest.approx(0, abs=2e-6)


@pytest.mark.parametrize(
    "loss, constraints, d, cause",
    [
        (cp.sum, lambda z: [E(z) == 0, E(z**17) == 1], 1, "degree 17, and the limit is 16"),
        (cp.sum, lambda z: [E(cp.sum(z) ** 7) == 1], 8, "the limit is 130"),
        (cp.sum, lambda z: [cp.abs(z) >= 1, cp.sum_squares(z) <= 99], 14, "1,?024"),
        (lambda z: cp.exp(z[0]), lambda z: [cp.abs(z) <= 1], 1, "no piecewise polynomial"),
    ],
)
def test_what_is_past_a_limit_is_refused(loss, constraints, d, cause):
    with pytest.raises(adv.SpecError, match=cause):
        adv.worst_case(loss, spec(constraints), np.zeros(d))


# ---- Decisions inside squares ----

POINTS, TARGETS = np.array([(1.0, 0), (0, 1), (1, 1), (2, -1), (-1, 2)]), np.array([1, 2, 2, -1, 4])


def least(loss, adversary, x, row_data=None):
    problem = cp.Problem(cp.Minimize(adv.sup_expectation(loss, adversary, x, row_data)))
    return problem.solve(solver=cp.CLARABEL)


@pytest.mark.parametrize("size", [1, 1e3])
def test_least_squares_in_a_wasserstein_ball(size):
    """Blanchet, Kang and Murthy, 2019."""
    b = cp.Variable(2)
    problem = (
        lambda z, row_data: cp.square(row_data - b @ z),
        adv.Wasserstein(0.3, order=2),
        POINTS,
        size * TARGETS,
    )
    assert least(*problem) == pytest.approx(0.9724420 * size**2, rel=2e-6)
    assert b.value / size == pytest.approx([0.3866, 1.9403], abs=2e-4)
    proof = adv.compile(*problem).solve()
    assert proof.ok and proof.upper == pytest.approx(0.9724420 * size**2, rel=2e-6)


def test_a_squared_hinge_under_a_variance():
    """Each row adds the variance along ``w`` to its squared hinge, in a limit if need be."""
    w, y = cp.Variable(2), np.array([1, -1, 1, 1, -1])
    hinges = cp.pos(1 - cp.multiply(y, POINTS @ w))
    truth = cp.Problem(cp.Minimize(cp.sum_squares(hinges) / 5 + 0.3 * cp.sum_squares(w))).solve()
    problem = (
        lambda z, row_data: cp.pos(1 - row_data * (w @ z)) ** 2,
        adv.MeanSquare(0.3),
        POINTS,
        y,
    )
    assert least(*problem) == pytest.approx(truth, rel=2e-6)
    assert adv.compile(*problem).solve().ok


def test_huber_regression_in_a_ball():
    b = cp.Variable(2)
    residuals = cp.abs(TARGETS - POINTS @ b) + 0.3 * cp.norm(b)
    truth = cp.Problem(cp.Minimize(cp.sum(cp.huber(residuals, 0.5)) / 5)).solve()
    with warnings.catch_warnings(action="ignore", category=adv.UncertifiedWarning):
        found = least(
            lambda z, row_data: cp.huber(row_data - b @ z, 0.5), adv.Ball(0.3), POINTS, TARGETS
        )
    assert found == pytest.approx(truth, rel=2e-6)


def test_a_fourth_power():
    q = cp.Variable()
    truth = min(3 - 2 * t + 6 * t**2 + t**4 for t in np.roots([4, 0, 12, -2]).real)
    assert least(lambda z: (z - q) ** 4, raw(0, 1, 0.5, 3), 0) == pytest.approx(truth, rel=2e-6)


def test_a_parameter_in_a_square_is_followed():
    centre = cp.Parameter()
    risk = adv.sup_expectation(lambda z: cp.square(z - centre), adv.MeanSquare(16), 10)
    problem = cp.Problem(cp.Minimize(risk))
    for centre.value in (3, 12):
        problem.solve(solver=cp.CLARABEL)
        assert problem.solution.opt_val == pytest.approx(16 + (10 - centre.value) ** 2, rel=2e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, q: -cp.square(z - q),
        lambda z, q: cp.pos(z - q) - cp.pos(z - q - 1),
        lambda z, q: (z - q) ** 3,
        lambda z, q: cp.square(cp.abs(z - q) - 1),
        lambda z, q: cp.abs(cp.square(z - q) - 1),
    ],
)
def test_a_loss_that_is_not_convex_in_its_decision_is_refused(loss):
    q, adversary = cp.Variable(), adv.Box(0, 2) & adv.MeanSquare(0.5)
    with pytest.raises(adv.SpecError, match="Set its .value and call worst_case"):
        adv.sup_expectation(lambda z: loss(z, q), adversary, 1)
    q.value = 0.25
    assert adv.worst_case(lambda z: loss(z, q), adversary, 1).certificate.ok


def test_training_against_a_fourth_moment_and_a_lattice():
    X, y = np.array([[0.0], [1], [2], [3]]), [0, 0, 1, 1]
    lattice = adv.MeanSquare(0.5) & spec(lambda z: [cp.FiniteSet(z, np.arange(-2, 6))])
    flat = adv.Adversary(lambda z, x: [E(z) == x, E((z - x) ** 3) == 0, E((z - x) ** 4) <= 0.1])
    for adversary in (lattice, flat):
        model = adv.RobustSVC(adversary).fit(X, y)
        assert model.certificate_.ok and list(model.predict(X)) == y
        assert adv.audit(model, adversary, X, y).value == pytest.approx(
            model.certificate_.upper, abs=2e-6
        )


def regression(unit=1.0):
    random = np.random.default_rng(0)
    X = random.normal(size=(12, 3))
    return X, unit * (X @ [1, -2, 0.5] + 0.5 * random.normal(size=12))


def square_root_ridge(radius):
    X, y = regression()
    w = cp.Variable(3)
    objective = cp.norm(y - X @ w) / np.sqrt(len(y)) + radius * cp.norm(w)
    return cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL) ** 2


def test_without_an_upper_bound_the_lower_one_still_covers_every_decision():
    X, y = regression()
    w = cp.Variable(3)
    lipschitz = cp.mean(cp.huber(y - X @ w)) + 0.1 * 2 * cp.norm(w)
    truth = cp.Problem(cp.Minimize(lipschitz)).solve(solver=cp.CLARABEL)
    programs = adv.compile(
        lambda z, row_data: cp.huber(row_data - w @ z), adv.Wasserstein(0.1), X, y
    )
    with pytest.warns(adv.UncertifiedWarning):
        certificate = programs.solve()
    assert certificate.lower <= truth <= certificate.upper


@pytest.mark.parametrize("unit", [1e-6, 1e-4, 1e-2])
def test_a_tiny_loss_with_decisions_is_ok_only_if_it_is_accurate(unit):
    w, truth = cp.Variable(3), square_root_ridge(0.3) * unit**2
    ball = adv.Wasserstein(0.3, order=2)
    programs = adv.compile(lambda z, row_data: (row_data - w @ z) ** 2, ball, *regression(unit))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        certificate = programs.solve()
    assert certificate.upper == pytest.approx(truth, rel=1e-5)
    assert certificate.ok == (certificate.gap <= 1e-5 * truth)


def test_least_squares_on_large_targets():
    w, ball = cp.Variable(3), adv.Wasserstein(0.3, order=2)
    risk = adv.sup_expectation(lambda z, row_data: (row_data - w @ z) ** 2, ball, *regression(1e5))
    value = cp.Problem(cp.Minimize(risk)).solve(solver=cp.CLARABEL)
    assert value == pytest.approx(square_root_ridge(0.3) * 1e10, rel=1e-6)


@pytest.mark.parametrize(("mean", "deviation"), [(1e5, 2e4), (1e6, 1e5), (1e6, 1)])
def test_an_order_in_large_units(mean, deviation):
    q, demand = cp.Variable(), adv.MeanSquare(deviation**2)
    for loss, least in [
        (lambda z: (z - q) ** 2, deviation**2),
        (lambda z: cp.maximum(q - z, 5 * (z - q)), deviation * np.sqrt(5)),  # Scarf
    ]:
        problem = cp.Problem(cp.Minimize(adv.sup_expectation(loss, demand, mean)))
        assert problem.solve(solver=cp.CLARABEL) == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("build", [adv.compile, adv.sup_expectation])
def test_a_parameter_that_is_read_by_value_says_so(build):
    M, q = cp.Parameter(nonneg=True, value=0.1, name="M"), cp.Variable()
    with pytest.warns(UserWarning, match="M is an exponent or a Huber threshold"):
        build(lambda z: cp.huber(z - q, M), adv.MeanSquare(1), 1)
    with pytest.warns(UserWarning, match="M is an exponent or a Huber threshold"):
        build(lambda z: cp.abs(z - q), spec(lambda z: [E(cp.huber(z, M)) <= 1]), 1)


@pytest.mark.parametrize(
    "loss", [lambda z, row_data: z[0] ** row_data, lambda z: z[0] ** cp.Parameter()]
)
def test_an_exponent_must_be_a_number(loss):
    with pytest.raises(adv.SpecError, match="must be one number"):
        adv.worst_case(loss, adv.Box(0, 2), [[0], [0]], row_data=[1, 2])


@pytest.mark.parametrize("x", [0.2, 0.7, 5.0])
@pytest.mark.parametrize(
    "moves",
    [
        lambda z, x: [cp.FiniteSet(z - x, [-0.1, 0.1])],
        lambda z, x: [adv.either([z - x == -0.1], [z - x == 0.1])],
    ],
)
def test_a_finite_set_whose_points_are_no_floats(moves, x):
    result = adv.worst_case(lambda z: z, adv.Adversary(moves), x)
    assert result.certificate.ok and result.value == pytest.approx(x + 0.1, rel=1e-6)


def test_a_union_of_inequalities_gets_no_allowance_for_its_points():
    union = spec(lambda z: [adv.either([z >= 0, z <= 1], [z >= 5, z <= 6])])
    for point, lower in [(1.0, 1.0), (np.nextafter(1, 2), -np.inf)]:
        found = adv.verify(lambda z: z, union, 0, distribution=adv.Distribution([point], [1]))
        assert found.lower == pytest.approx(lower)


@pytest.mark.parametrize("sure", [lambda p: p == 1, lambda p: p >= 1])
def test_a_sure_event_is_a_support(sure):
    disc = spec(lambda z: [sure(P(cp.norm(z) <= 1, z[1] >= 0))])
    result = adv.worst_case(lambda z: 3 * z[0] + 4 * z[1], disc, [0, 0])
    assert result.certificate.ok and result.value == pytest.approx(5, rel=1e-6)


def test_an_impossible_event_is_not_said_to_be_unbounded():
    with pytest.warns(adv.UncertifiedWarning, match="may be unbounded.*zero as a support"):
        adv.worst_case(lambda z: z, spec(lambda z: [z >= 0, P(z >= 1) <= 0]), 0)


def test_expect_says_how_to_ask_for_a_probability():
    coin = adv.Distribution([-1, 2], [0.25, 0.75])
    with pytest.raises(adv.SpecError, match="true on the event"):
        coin.expect(adv.probability(lambda z: [z >= 1]))
    assert coin.expect(lambda z: z[0] >= 1) == 0.75


def test_an_impossible_event_beside_a_convex_moment():
    """The best move, along the slope, stops short of the event."""
    spec = adv.Adversary(lambda z, x: [E(cp.norm(z - x)) <= 0.3, P(z[0] <= 0) <= 0])
    r = adv.worst_case(adv.hinge([1, 2], 1), spec, np.array([0.5, 0.2]))
    assert r.value == pytest.approx(0.1 + 0.3 * 5**0.5, rel=1e-6)
