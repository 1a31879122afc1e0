"""A ``cp.Parameter`` as the bound on a moment, against closed forms and duals written by hand."""

import copy
import pickle

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import advsvm as adv
from advsvm import Adversary, E

RANDOM = np.random.default_rng(0)
X, W = RANDOM.uniform(-1, 1, (4, 3)), np.array([1.0, -2.0, 2.0])
S = np.array([[2.0, 0.6, 0.0], [0.6, 1.0, -0.3], [0.0, -0.3, 0.5]])
DEMANDS = RANDOM.uniform(1, 3, (2, 14))
LENGTHS = [0.01, 1.0, 100.0, 0.0]


def close(value):
    return pytest.approx(value, rel=2e-6, abs=2e-6)


def solved(problem):
    return problem.solve(solver=cp.CLARABEL, enforce_dpp=True)


def least(*arguments, **options):
    return cp.Problem(cp.Minimize(adv.sup_expectation(*arguments, **options)))


def excess(z):
    return cp.pos(W @ z)


def scarf(mean, deviation):
    """The most that the positive part of a number can be on average."""
    return np.mean((mean + np.hypot(mean, deviation)) / 2)


def newsvendor(z, q):
    """Its least worst case is the root of 5 times the variance."""
    return cp.maximum(q - z, 5 * (z - q))


def steps(z):
    """Three slopes, which at zero earn the deviation of ``W @ z``, or its mean size."""
    return cp.maximum(W @ z, -W @ z, 0.5 * W @ z)


def in_a_box(r):
    """Each row may gain its distance to the corner, and the steepest coordinates move first."""
    room = (2 - X * np.sign(W)).mean(axis=0)
    fast = min(r, room[1:].sum())
    return (X @ W).mean() + 2 * fast + min(r - fast, room[0])


def delage_ye(r):
    def spec(z, x):
        return [E(adv.outer(z - x)) << r**2 * S, cp.quad_form(E(z) - x, np.linalg.inv(S)) <= r]

    return Adversary(spec)


def variances(r):
    return Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) <= r**2 * np.arange(1, 15)])


def stock(z):
    return cp.sum(cp.abs(z - DEMANDS[0]))


PLAIN, SPREAD, ORIGIN = np.maximum(X @ W, 0).mean(), np.sqrt(W @ S @ W), np.zeros(3)
CASES = {
    "type 1": (excess, adv.Wasserstein, X, lambda r: PLAIN + 3 * r),
    "type 1 in a box": (
        lambda z: W @ z,
        lambda r: adv.Wasserstein(r, p=1) & adv.Box(-2, 2),
        X,
        in_a_box,
    ),
    "type 2": (
        lambda z: cp.abs(W @ z),
        lambda r: adv.Wasserstein(r, order=2),
        X,
        lambda r: np.abs(X @ W).mean() + 3 * r,
    ),
    "type 2, scaled": (
        lambda z: cp.abs(W @ z),
        lambda r: adv.Wasserstein(r, order=2, scale=[3, 2, 0]),
        X,
        lambda r: np.abs(X @ W).mean() + 5 * r,
    ),
    "a mean length": (excess, adv.MeanNorm, X, lambda r: PLAIN + 1.5 * r),
    "a variance": (excess, lambda r: adv.MeanSquare(r**2), X, lambda r: scarf(X @ W, 3 * r)),
    "three pieces": (steps, lambda r: adv.MeanSquare(r**2), ORIGIN, lambda r: 3 * r),
    "a covariance": (steps, lambda r: adv.Covariance(r**2 * S), ORIGIN, lambda r: SPREAD * r),
    "Delage and Ye": (lambda z: W @ z, delage_ye, ORIGIN, lambda r: SPREAD * min(r, r**0.5)),
    "a bound by row": (
        excess,
        lambda r: Adversary(lambda z, x: [E(z) == x, E(cp.abs(z - x)) <= r * cp.abs(x)]),
        X,
        lambda r: PLAIN + r * (np.abs(X) @ np.abs(W)).mean() / 2,
    ),
    "a keyword": (
        lambda z: cp.pos(z - 9),
        lambda r: Adversary(lambda z, x, s: [E(z) == 10, E(z**2) - s**2 <= 101], s=r),
        0,
        lambda r: scarf(1, np.hypot(1, r)),
    ),
    "a probability": (
        adv.probability(lambda z: [z >= 2]),
        lambda r: adv.MeanSquare(r**2),
        0,
        lambda r: r**2 / (r**2 + 4),
    ),
    "a sum in a ball": (stock, adv.Wasserstein, DEMANDS[0], lambda r: r * 14**0.5),
    "a sum by coordinate": (
        stock,
        variances,
        DEMANDS[0],
        lambda r: r * np.sqrt(np.arange(1, 15)).sum(),
    ),
}


@pytest.mark.parametrize("name, first", list(zip(CASES, [0.01, None, 100.0, 0.0] * 4)))
def test_a_sweep_meets_the_closed_form_from_any_first_value(name, first):
    loss, adversary, x, truth = CASES[name]
    r = cp.Parameter(nonneg=True, value=first)
    problem = least(loss, adversary(r), x)
    assert r.value == first
    for r.value in LENGTHS:
        assert solved(problem) == close(truth(r.value))


@pytest.mark.filterwarnings("ignore:Not certified. Rounding")  # the checked value, with no noise
@pytest.mark.parametrize("form, first", [("cone", 0.01), ("lmi", 100.0)])
def test_the_general_forms_follow_too(form, first):
    r, q = cp.Parameter(nonneg=True, value=first), cp.Variable()
    problem = least(lambda z: newsvendor(z, q), adv.MeanSquare(r**2), 10, form=form)
    for r.value in LENGTHS:
        assert solved(problem) == close(5**0.5 * r.value)


@settings(max_examples=4)
@given(st.integers(-4, 4), st.floats(-2, 2), st.floats(-2, 2))
def test_units_and_the_first_value_do_not_matter(exponent, first, second):
    """Berger's bound, whose moments of degree two and four stretch at different rates."""
    unit, r = 10.0**exponent, cp.Parameter(nonneg=True)
    spec = Adversary(lambda z, x: [E(z) == 0, E(z**2) == r**2, E(z**4) == 3 * r**4])
    r.value = unit * 10**first
    problem = least(lambda z: -cp.abs(z) / unit, spec, 0)
    r.value = unit * 10**second
    assert solved(problem) == close(-(10**second) / 3**0.5)


@pytest.mark.parametrize("loss, scale", [(excess, 0.5), (steps, 1.0)])
def test_a_matrix_may_change_its_shape_and_rank(loss, scale):
    M = cp.Parameter((3, 3), PSD=True, value=np.diag([1.0, 0, 0]))
    problem = least(loss, adv.Covariance(M), ORIGIN)
    for M.value in (S, 1e4 * np.outer(W, W), np.zeros((3, 3))):
        assert solved(problem) == close(scale * np.sqrt(W @ M.value @ W))


def test_a_vector_of_bounds_with_an_entry_that_starts_at_zero():
    v = cp.Parameter(3, nonneg=True, value=[1.0, 0, 4])
    problem = least(steps, Adversary(lambda z, x: [E(z) == x, E((z - x) ** 2) <= v]), ORIGIN)
    for v.value in ([1.0, 9, 4], [4e4, 1e4, 1e4]):
        assert solved(problem) == close(np.abs(W) @ np.sqrt(v.value))
    v.value = [1e-4, 1e4, 1]
    with pytest.warns(adv.UncertifiedWarning, match="units are off.*Build it again"):
        solved(problem)


def test_the_ellipsoid_of_the_mean_may_move_alone():
    gamma = cp.Parameter(nonneg=True, value=4.0)

    def spec(z, x):
        return [E(adv.outer(z - x)) << S, cp.quad_form(E(z) - x, np.linalg.inv(S)) <= gamma]

    problem = least(lambda z: W @ z, Adversary(spec), X, form="reduced")
    for gamma.value in (1e-4, 0.25, 9.0):
        assert solved(problem) == close((X @ W).mean() + SPREAD * min(gamma.value, 1) ** 0.5)


def test_a_raw_moment_may_leave_no_variance():
    second, q = cp.Parameter(value=116.0), cp.Variable()
    demand = Adversary(lambda z, x: [E(z) == 10, E(z**2) == second, z >= 0])
    problem = least(lambda z: newsvendor(z, q), demand, 10)
    second.value = 100.0
    assert solved(problem) == close(0)


def test_a_moment_that_cannot_change_its_units_warns_when_far_from_them():
    bound = cp.Parameter(value=2.0)
    problem = least(cp.pos, Adversary(lambda z, x: [E(cp.abs(z - 1) ** 3) <= bound]), 0)
    bound.value = 1000.0
    assert solved(problem) == close(11)
    bound.value = 1e6
    with pytest.warns(adv.UncertifiedWarning, match="units are off"):
        problem.get_problem_data(cp.CLARABEL)


def test_a_mean_may_move_off_the_edge_of_the_support():
    """Markov's bound. At its first value, the mean holds the point still."""
    mean = cp.Parameter(value=0.0)
    spec = Adversary(lambda z, x: [E(z) == mean, z >= 0])
    problem = least(adv.probability(lambda z: [z >= 4]), spec, 0)
    for mean.value in (1.0, 3.0):
        assert solved(problem) == close(mean.value / 4)


def test_a_mean_that_starts_at_x_is_not_taken_for_fixed():
    mean, variance = cp.Parameter(value=0.0), cp.Parameter(value=1.0)
    spec = Adversary(lambda z, x: [E(z) == x + mean, E((z - x) ** 2) == variance + mean**2])
    problem = least(cp.pos, spec, 0)
    mean.value, variance.value = -3.0, 16.0
    assert solved(problem) == close(scarf(-3, 4))


def test_terms_that_share_a_mean_follow_the_bound():
    """Fourteen terms are past the cap, and each gets the whole budget for its own bound."""
    r = cp.Parameter(nonneg=True, value=1.0)
    spec = Adversary(lambda z, x: [E(cp.sum_squares(z - x)) <= r**2])
    with pytest.warns(adv.UncertifiedWarning, match="upper bound"):
        problem = least(lambda z: cp.sum(cp.abs(cp.diff(z))), spec, np.zeros(15), form="cone")
    first = solved(problem)
    r.value = 100.0
    assert first >= np.sqrt(4 * 13 + 2) and solved(problem) == close(100 * first)


def test_both_compiled_programs_follow_the_bound_and_the_loss():
    variance, price, q = cp.Parameter(nonneg=True), cp.Parameter(nonneg=True), cp.Variable()
    noise = adv.MeanSquare(variance) & adv.Box(-1e3, 1e3)
    training = adv.compile(lambda z: cp.maximum(q - z, price * (z - q)), noise, 10)
    fixed = adv.compile(lambda z: price * cp.pos(z - 7), noise, 10)
    for variance.value, price.value in [(16.0, 5.0), (0.01, 2.0)]:
        truths = np.sqrt(variance.value * price.value), price.value * scarf(3, variance.value**0.5)
        for programs, truth in zip((training, fixed), truths):
            assert solved(programs.primal) == close(truth) == solved(programs.dual)
    proof = training.solve()
    assert proof.ok and proof.upper == close(0.02**0.5)
    assert q.value == pytest.approx(10 + 0.05 * (2**0.5 - 2**-0.5), abs=1e-4)


def test_a_chance_constraint_follows_the_variance():
    variance, level = cp.Parameter(nonneg=True), cp.Variable()
    enough = adv.chance(lambda z: [z <= level], adv.MeanSquare(variance), 10, eps=0.1)
    problem = cp.Problem(cp.Minimize(level), enough)
    for variance.value in (0.01, 100.0, 0.0):
        assert solved(problem) == close(10 + 3 * variance.value**0.5)


def test_the_value_of_a_term_is_its_worst_case_even_in_a_slack_constraint():
    variance, q = cp.Parameter(nonneg=True), cp.Variable()
    risk = adv.sup_expectation(lambda z: cp.pos(z - q), adv.MeanSquare(variance), 10)
    problem = cp.Problem(cp.Minimize(cp.abs(q - 7)), [risk <= 50])
    q.value = 7.0
    assert risk.value is None
    variance.value = 16.0
    solved(problem)
    assert risk.value == close(4)
    variance.value = 0.0
    assert risk.value == close(3)


def test_a_re_solve_neither_compiles_nor_evaluates(monkeypatch):
    r = cp.Parameter(nonneg=True, value=1.0)
    problem = least(excess, adv.Wasserstein(r), X)
    for name in ("evaluate", "compile_problem"):
        monkeypatch.delattr(f"advsvm.api.risk.{name}")
    assert solved(problem) == close(PLAIN + 3)


def test_the_other_tools_see_the_current_value():
    variance, q = cp.Parameter(nonneg=True, value=1.0), cp.Variable()
    problem = least(lambda z: newsvendor(z, q), adv.MeanSquare(variance), 10)
    variance.value = 16.0
    assert problem.solve(solver=cp.CLARABEL, ignore_dpp=True) == close(80**0.5)
    assert adv.dual(problem).solve(solver=cp.CLARABEL) == close(80**0.5)
    assert adv.check_kkt(problem).ok
    variance.value = 25.0
    assert not adv.check_kkt(problem).ok


@pytest.mark.parametrize(
    "adversary, bad, error, words",
    [
        (adv.MeanSquare, -1.0, adv.EmptyAdversaryError, "negative"),
        (lambda r: adv.Wasserstein(r, order=2), -1.0, adv.EmptyAdversaryError, "negative"),
        (adv.MeanNorm, -1.0, adv.SpecError, "cannot be negative"),
        (adv.MeanSquare, np.inf, adv.SpecError, "not finite"),
        (
            lambda r: Adversary(lambda z, x: [E(z) == 0, E(z**2) == r, cp.abs(z) <= 2]),
            5.0,
            adv.EmptyAdversaryError,
            "No distribution",
        ),
    ],
)
def test_a_bad_value_is_refused_and_the_next_one_solves(adversary, bad, error, words):
    r, level = cp.Parameter(value=1.0), cp.Variable()
    tail = adv.sup_expectation(cp.abs, adversary(r), 0)
    problem = cp.Problem(cp.Minimize(level), [tail <= level])
    r.value = bad
    with pytest.raises(error, match=words):
        solved(problem)
    r.value = 1.0
    assert solved(problem) == close(1)


def test_a_matrix_must_stay_symmetric_and_semidefinite():
    M = cp.Parameter((3, 3), value=S)
    problem = least(excess, adv.Covariance(M), X)
    for M.value, words in [(np.triu(S), "not symmetric"), (S - np.eye(3), "not positive semi")]:
        with pytest.raises(adv.AdvsvmError, match=words):
            solved(problem)


def test_a_parameter_without_a_value_is_named():
    noise = adv.MeanSquare(cp.Parameter(name="variance"))
    with pytest.raises(adv.SpecError, match="variance, which has no value"):
        adv.worst_case(cp.abs, noise, 0)
    with pytest.raises(cp.error.ParameterError, match="variance"):
        solved(least(cp.abs, noise, 0))


@pytest.mark.parametrize(
    "adversary, words",
    [
        (adv.Ball, "shapes the support"),
        (lambda r: Adversary(lambda z, x: [E(cp.abs(z - x) / r) <= 1]), "inside a moment"),
        (lambda r: Adversary(lambda z, x: [E(cp.abs(z)) / r <= 1]), "multiplies one"),
    ],
)
def test_what_a_program_cannot_follow_is_refused_but_counts_elsewhere(adversary, words):
    r = cp.Parameter(nonneg=True, value=2.0)
    for build in (adv.sup_expectation, adv.compile):
        with pytest.raises(adv.SpecError, match=f"{words}.*value"):
            build(cp.abs, adversary(r), 0)
    assert adv.worst_case(cp.abs, adversary(r), 0).value == close(2)


def test_a_result_keeps_the_value_that_it_was_found_for():
    variance = cp.Parameter(value=3.0)
    typed = Adversary(lambda z, x: [E(z) == x, E((z - x) ** 2) <= variance])
    result = adv.worst_case(lambda z: cp.pos(1 - z), typed, 0)
    evidence = {"distribution": result.distribution, "multipliers": result.multipliers}
    assert adv.verify(lambda z: cp.pos(1 - z), typed, 0, **evidence).ok
    variance.value = 8.0
    assert result.value == close(1.5)
    assert not adv.verify(lambda z: cp.pos(1 - z), typed, 0, **evidence).ok
    assert adv.worst_case(lambda z: cp.pos(1 - z), typed, 0).value == close(2)


def test_a_copy_follows_the_parameter_and_a_pickle_stores_its_value():
    sigma = cp.Parameter(value=1.0, name="sigma")
    noise = adv.MeanSquare(sigma) & adv.Box(-9, 9)
    twin, stored = copy.deepcopy(noise), pickle.loads(pickle.dumps(noise))
    sigma.value = 4.0
    assert [adv.worst_case(cp.abs, one, 0).value for one in (twin, stored)] == close([2, 1])
    assert repr(twin.left) == "MeanSquare(sigma=sigma)"


def test_a_fitted_model_keeps_its_sigma():
    sigma, rows, y = cp.Parameter(value=0.1), np.array([[-1.0], [1.0]]), [0, 1]
    model = adv.RobustSVC(adv.MeanNorm(sigma), form="cone").fit(rows, y)
    sigma.value = 0.5
    assert model.sigma_ == model.adversary_.sigma == 0.1
    assert model.certificate_.upper == close(0.05)
    assert adv.audit(model, model.adversary, rows, y).value == close(0.25)


def test_a_sweep_does_not_pass_on_the_value_of_a_rough_solver():
    q, variance = cp.Variable(), cp.Parameter(nonneg=True)
    risk = adv.sup_expectation(lambda z: cp.square(z - q), adv.MeanSquare(variance), 100)
    problem = cp.Problem(cp.Minimize(risk))
    for variance.value in (1, 0.01):
        assert problem.solve() == pytest.approx(variance.value + (q.value - 100) ** 2, rel=1e-5)
