"""Losses that see only ``w @ z``, under a covariance or Delage and Ye's set."""

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import E

SLOPES, OFFSETS = np.array([0, -0.5, -1, -4]), np.array([-0.1, 0, 0, -0.1])
GAMMA_1, GAMMA_2 = 0.1, 2


def market(d):
    random = np.random.default_rng(d)
    factors = 0.05 * random.normal(size=(d, 3))
    S = factors @ factors.T + np.diag(random.uniform(0.05, 0.2, d) ** 2)
    return random.uniform(0.02, 0.12, d), S


def disutility(w):
    return lambda z: cp.max(SLOPES * (w @ z) + OFFSETS)


def delage_ye(S, gamma_1=GAMMA_1, fixed=False):
    def spec(z, x):
        moments = E(adv.outer(z - x))
        in_ellipsoid = cp.quad_form(E(z) - x, np.linalg.inv(S)) <= gamma_1
        return [in_ellipsoid, moments == GAMMA_2 * S if fixed else moments << GAMMA_2 * S]

    return adv.Adversary(spec)


def fixed_covariance(S):
    return adv.Adversary(lambda z, x: [E(z) == x, E(adv.outer(z - x)) == S])


def semidefinite_program(w, mu, S, gamma_1=GAMMA_1, constraints=()):
    """The dual in all dimensions: a quadratic above each piece, priced at the moments."""
    d = len(mu)
    Q, q, r = cp.Variable((d, d), symmetric=True), cp.Variable(d), cp.Variable()
    above = []
    for slope, offset in zip(SLOPES, OFFSETS):
        edge = cp.reshape(q - slope * w, (d, 1), order="C") / 2
        corner = cp.reshape(r - slope * (w @ mu) - offset, (1, 1), order="C")
        above.append(cp.bmat([[Q, edge], [edge.T, corner]]) >> 0)
    price = r + GAMMA_2 * cp.trace(S @ Q) + gamma_1**0.5 * cp.norm(np.linalg.cholesky(S).T @ q)
    return cp.Problem(cp.Minimize(price), [*above, *constraints]).solve(solver="CLARABEL")


def least(risk, w):
    return cp.Problem(cp.Minimize(risk), [cp.sum(w) == 1]).solve(solver="CLARABEL")


def is_projected(loss, adversary, x):
    return "project on the one direction" in str(adv.compile(loss, adversary, x))


MU, S = market(4)
W, INVERSE = np.array([0.5, -0.2, 0.3, 0.4]), np.linalg.inv(S)
WHITEN = np.linalg.inv(np.linalg.cholesky(S))
ELLIPSOIDS = {
    "quad_form": lambda z, x: cp.quad_form(E(z) - x, INVERSE) <= GAMMA_1,
    "matrix_frac": lambda z, x: cp.matrix_frac(E(z - x), S) <= GAMMA_1,
    "norm": lambda z, x: cp.norm(WHITEN @ (x - E(z))) <= GAMMA_1**0.5,
    "sum_squares": lambda z, x: cp.sum_squares(E(WHITEN @ (z - x))) / GAMMA_1 <= 1,
    "a constant centre": lambda z, x: cp.norm(WHITEN @ E(z) - WHITEN @ MU) ** 2 <= GAMMA_1,
}


@pytest.mark.parametrize("spelling", ELLIPSOIDS)
def test_delage_and_yes_set_in_its_usual_spellings(spelling):
    def spec(z, x):
        column = cp.reshape(z - x, (4, 1), order="C")
        return [E(column @ column.T) / GAMMA_2 << S, ELLIPSOIDS[spelling](z, x)]

    result = adv.worst_case(disutility(W), adv.Adversary(spec), MU, form="reduced")
    assert result.value == pytest.approx(semidefinite_program(W, MU, S), abs=1e-7)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("gamma_1", [0, GAMMA_1, 5])
def test_the_best_portfolio_is_that_of_the_semidefinite_program(gamma_1, fixed):
    w, adversary = cp.Variable(4, nonneg=True), delage_ye(S, gamma_1, fixed)
    truth = semidefinite_program(w, MU, S, gamma_1, [cp.sum(w) == 1])
    risk = adv.sup_expectation(disutility(w), adversary, MU, form="reduced")
    assert least(risk, w) == pytest.approx(truth, abs=1e-7)


@pytest.mark.parametrize("fixed", [False, True])
def test_programs_certify_the_best_portfolio(fixed):
    free = cp.Variable(3)
    w = cp.hstack([free, 1 - cp.sum(free)])
    certificate = adv.compile(disutility(w), delage_ye(S, fixed=fixed), MU, form="reduced").solve()
    assert certificate.ok
    assert certificate.upper == pytest.approx(semidefinite_program(w, MU, S), abs=1e-6)


@pytest.mark.parametrize("name", ["Covariance", "==", "Delage and Ye"])
def test_the_cvar_of_many_assets_has_its_closed_form(name):
    """The tail's mean lies so many deviations out. Only a fixed mean sets the rest against it."""
    (mu, S), w, t = market(60), cp.Variable(60, nonneg=True), cp.Variable()
    adversary, deviations = {
        "Covariance": (adv.Covariance(S), 19**0.5),
        "==": (fixed_covariance(S), 19**0.5),
        "Delage and Ye": (delage_ye(S, 0.05), 0.05**0.5 + (19 * (GAMMA_2 - 0.05)) ** 0.5),
    }[name]
    truth = least(-mu @ w + deviations * cp.norm(np.linalg.cholesky(S).T @ w), w)

    def tail(z):
        return t + 20 * cp.pos(-w @ z - t)

    assert "LMI" not in str(adv.compile(tail, adversary, mu))
    assert least(adv.sup_expectation(tail, adversary, mu), w) == pytest.approx(truth, abs=1e-7)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("loss", ["shortfall", "half-space"])
def test_a_fixed_covariance_gets_a_distribution_that_has_it(loss, raw):
    (mu, S), w = market(40), np.linspace(-1, 2, 40) / 20
    margin, variance = w @ mu + 0.1, w @ S @ w
    loss, truth = {
        "shortfall": (lambda z: cp.pos(-0.1 - w @ z), ((variance + margin**2) ** 0.5 - margin) / 2),
        "half-space": (adv.probability(lambda z: [w @ z <= -0.1]), 1 / (1 + margin**2 / variance)),
    }[loss]
    adversary = fixed_covariance(S)
    if raw:
        adversary = adv.Adversary(
            lambda z, _: [E(z) == mu, E(adv.outer(z)) == S + np.outer(mu, mu)]
        )
    result = adv.worst_case(loss, adversary, np.zeros(40) if raw else mu, form="reduced")
    assert result.value == pytest.approx(truth, rel=1e-6)
    points, weights = result.distribution.points, result.distribution.weights
    np.testing.assert_allclose(weights @ points, mu, atol=1e-12)
    np.testing.assert_allclose(np.cov(points.T, aweights=weights, ddof=0), S, atol=1e-10)


def test_a_half_space_under_delage_and_yes_set():
    """The mean moves towards it as far as it may, and Cantelli's bound has what is left."""
    (mu, S), w = market(50), np.ones(50) / 50
    deviation = (w @ S @ w) ** 0.5
    loses = adv.probability(lambda z: [w @ z <= w @ mu - 3 * deviation])
    variance, distance = GAMMA_2 - GAMMA_1, 3 - GAMMA_1**0.5
    result = adv.worst_case(loses, delage_ye(S), mu, form="reduced")
    assert result.value == pytest.approx(variance / (variance + distance**2), abs=1e-6)


@pytest.mark.parametrize("gamma_1", [0, 1e-8, GAMMA_1])
def test_a_linear_loss_moves_the_mean_to_the_edge(gamma_1):
    (mu, S), w = market(60), np.linspace(-1, 2, 60)
    result = adv.worst_case(lambda z: w @ z, delage_ye(S, gamma_1), mu, form="reduced")
    assert result.value == pytest.approx(w @ mu + (gamma_1 * w @ S @ w) ** 0.5)


def test_each_asset_may_have_its_own_units_and_one_may_be_cash():
    units = np.array([1e-6, 1, 1e3, 1e7, 1e-2])
    covariance, inverse = np.pad(S, (0, 1)), np.pad(INVERSE, (0, 1))

    def spec(z, x):
        return [
            cp.quad_form(E(z) - x, inverse / np.outer(units, units)) <= GAMMA_1,
            E(adv.outer(z - x)) << GAMMA_2 * covariance * np.outer(units, units),
        ]

    loss, x = disutility(np.r_[W, 1] / units), np.r_[MU, 0] * units
    result = adv.worst_case(loss, adv.Adversary(spec), x, form="reduced")
    assert result.value == pytest.approx(semidefinite_program(W, MU, S), abs=1e-7)


@pytest.mark.parametrize("fixed", [False, True])
def test_rows_with_labels_agree_with_the_general_program(fixed):
    X, y = np.random.default_rng(0).normal(size=(6, 4)), [1, -1, -1, 1, 1, -1]
    w, adversary = cp.Variable(4), delage_ye(S, fixed=fixed)
    loss = adv.hinge(w, y, intercept=cp.Variable())
    assert is_projected(loss, adversary, X)
    small, general = (adv.compile(loss, adversary, X, form=f).solve() for f in ("reduced", "cone"))
    assert small.ok and small.upper == pytest.approx(general.upper, abs=1e-6)


def test_only_a_fixed_mean_lets_the_pieces_share_another_slope():
    w = cp.Variable(4, nonneg=True)

    def loss(z):
        return disutility(w)(z) + z[0]

    assert is_projected(loss, adv.Covariance(S), MU) and not is_projected(loss, delage_ye(S), MU)
    without = least(adv.sup_expectation(disutility(w), adv.Covariance(S), MU), w)
    found = least(adv.sup_expectation(loss, adv.Covariance(S), MU), w)
    assert found == pytest.approx(without + MU[0], abs=1e-7)


def test_what_only_looks_like_one_direction_is_not_projected():
    w, v, k = cp.Variable(4), cp.Variable(4), cp.Parameter(value=2.0)
    w.value = v.value = W
    for third in (lambda z: 2 * v @ z, lambda z: k * (w @ z), lambda z: (2 * w + 1e-9 * MU) @ z):
        loss = lambda z, third=third: cp.maximum(0, w @ z, third(z) - 1)  # noqa: E731
        assert not is_projected(loss, adv.Covariance(S), MU)
    assert (w.value == W).all() and k.value == 2


@pytest.mark.parametrize(
    "ellipsoid",
    [
        lambda z, x: cp.norm(E(z) - x) <= 0.02,
        lambda z, x: cp.quad_form(E(z) - x - 0.01, INVERSE) <= GAMMA_1,
        lambda z, x: cp.norm(WHITEN @ (E(z) - x), 1) <= 0.3,
        lambda z, x: E(cp.quad_form(z - x, INVERSE)) <= GAMMA_1,
    ],
    ids=["another shape", "another centre", "another norm", "a moment"],
)
def test_an_ellipsoid_that_does_not_match_is_not_projected(ellipsoid):
    adversary = adv.Adversary(lambda z, x: [ellipsoid(z, x), E(adv.outer(z - x)) << S])
    assert adv.compile(disutility(cp.Variable(4)), adversary, MU).form == "cone"


def test_a_parameter_in_the_direction_keeps_the_problem_dpp():
    w, leverage = cp.Variable(4, nonneg=True), cp.Parameter(nonneg=True)
    risk = adv.sup_expectation(disutility(leverage * w), delage_ye(S), MU, form="reduced")
    problem = cp.Problem(cp.Minimize(risk), [cp.sum(w) == 1])
    for leverage.value in (1, 3):
        truth = semidefinite_program(leverage.value * w, MU, S, constraints=[cp.sum(w) == 1])
        assert problem.solve(solver="CLARABEL", enforce_dpp=True) == pytest.approx(truth, abs=1e-7)


def test_a_far_kink_is_certified_without_the_program_in_all_dimensions(monkeypatch):
    mu, S = market(30)
    w = np.ones(30) / np.sqrt(S.sum())
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 0)
    result = adv.worst_case(lambda z: cp.pos(w @ (z - mu) - 1e5), delage_ye(S), mu)
    assert result.value == pytest.approx(GAMMA_2 / 4e5, rel=1e-5)


def test_a_fixed_matrix_too_large_to_check_is_refused_with_a_remedy():
    with pytest.raises(adv.SpecError, match="Write << for =="):
        adv.worst_case(lambda z: cp.pos(z[0]), fixed_covariance(np.eye(401)), np.zeros(401))


@pytest.mark.parametrize("adversary", [adv.Covariance(np.eye(2)), adv.Wasserstein(0.3)], ids=repr)
def test_rows_may_share_slopes_and_have_their_own_offsets(adversary):
    X, offsets = np.random.default_rng(0).normal(size=(2, 3, 2))
    w = cp.Variable(2)
    loss = adv.MaxAffine([np.ones(2) - w, w], offsets)
    small, general = (adv.compile(loss, adversary, X, form=f).solve() for f in ("reduced", "cone"))
    assert small.ok and small.upper == pytest.approx(general.upper, abs=1e-6)


@pytest.mark.parametrize("fixed", [False, True])
def test_the_variance_of_cash_may_be_rounding(fixed, monkeypatch):
    monkeypatch.setattr("advsvm.solvers.retries.RETRIES", ())
    mu, covariance = np.r_[MU, 0.01], np.pad(S, (0, 1))
    covariance[4, 4] = 1e-35

    def spec(z, x):
        moments, bound = E(adv.outer(z - x)), GAMMA_2 * covariance
        in_ellipsoid = cp.quad_form(E(z) - x, np.pad(INVERSE, (0, 1))) <= GAMMA_1
        return [in_ellipsoid, moments == bound if fixed else moments << bound]

    def worst(w):
        return adv.worst_case(disutility(w), adv.Adversary(spec), mu, form="reduced").value

    assert worst(np.r_[W, 0]) == pytest.approx(semidefinite_program(W, MU, S), abs=1e-7)
    assert worst(np.eye(5)[4]) == pytest.approx(np.max(0.01 * SLOPES + OFFSETS))
