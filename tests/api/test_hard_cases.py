"""Kinds of input on which tools like this one go wrong."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.optimize import brentq

import advsvm as adv
from advsvm import Adversary, E
from advsvm.spec.losses import misclassification

forms = pytest.mark.parametrize("form", ["auto", "cone", "lmi"])
B = Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) == 3])
MEAN = Adversary(lambda z, x: [E(z) == x])


def below_one(z):
    return cp.pos(1 - z)


def uncertified(*args, **kwargs):
    with pytest.warns(adv.UncertifiedWarning):
        result = adv.worst_case(*args, **kwargs)
    assert not result.certificate.ok
    return result


@forms
@pytest.mark.parametrize(
    "spelling, rates",
    [
        (lambda z, x: [E(z) == x, E(cp.square(z - x)) == 3], (-0.75, 0.125)),
        (lambda z, x: [x == E(z), cp.Constant(3) == E(cp.square(z - x))], (-0.75, 0.125)),
        (lambda z, x: [E(x - z) == 0, 3 >= E((z - x) * (z - x))], (0.75, 0.125)),  # noqa: SIM300
        (lambda z, x: [E(2 * z) == 2 * x, -E(cp.square(z - x)) >= -3], (-0.375, -0.125)),
        (lambda z, x: [E(z) == x, E(z**2) <= 3 + 2 * x * E(z) - x**2], (-0.75, 0.125)),
    ],
)
def test_case_b_in_any_spelling(spelling, rates, form):
    result = adv.worst_case(lambda z: cp.pos(6 - z), Adversary(spelling), 5, form=form)
    assert result.value == pytest.approx(1.5, abs=1e-7)
    assert result.distribution.points.ravel() == pytest.approx([4, 8], abs=1e-3)
    assert result.distribution.weights == pytest.approx([0.75, 0.25], abs=1e-4)
    assert result.multipliers == pytest.approx(rates, abs=1e-4)


def test_multipliers_are_rates_of_change():
    def value(m=(0.1, 0), S=((1, 0.2), (0.2, 0.5)), r=0.6, least=0.25):
        def spec(z, x):
            moments = [E(z - x) == np.array(m), E(adv.outer(z)) << np.array(S)]
            return [*moments, E(cp.norm(z - x), pooled=True) <= r, E(z[1] ** 2) >= least, z <= 9]

        loss = adv.MaxAffine([[1, 0], [-1, 1], [0, -2]], [0, 0.5, -0.2])
        return adv.worst_case(loss, Adversary(spec), [[0.3, 0.1], [-0.2, 0.2]], tol=1e-7)

    found, h = value(), 1e-3
    m, S, r, _, support = found.multipliers
    assert (m.shape, S.shape, np.shape(r), support) == ((2, 2), (2, 2, 2), (), None)
    for rate, change in [
        (m[:, 0].mean(), lambda h: {"m": (0.1 + h, 0)}),
        (2 * S[:, 0, 1].mean(), lambda h: {"S": ((1, 0.2 + h), (0.2 + h, 0.5))}),
        (r, lambda h: {"r": 0.6 + h}),
    ]:
        slope = (value(**change(h)).value - value(**change(-h)).value) / (2 * h)
        assert rate == pytest.approx(slope, abs=1e-3)
    assert found.values.mean() == pytest.approx(found.value)


@forms
def test_case_b_far_from_the_origin(form):
    def loss(z):
        return cp.pos(1e6 + 1 - z)

    assert adv.worst_case(loss, B, 1e6, form=form).value == pytest.approx(1.5, abs=1e-6)
    raw = Adversary(lambda z, x: [E(z) == x, E(cp.square(z)) == 3 + cp.square(x)])
    result = uncertified(loss, raw, 1e6, form=form)
    assert result.value == pytest.approx(1.5, abs=1e-3) and "Rounding" in result.certificate.reason


def test_a_nominal_point_that_the_spec_ignores():
    adversary = Adversary(lambda z, x: [E(cp.square(z - 1e6)) <= 4])
    assert adv.worst_case(lambda z: cp.pos(z - 1e6), adversary, 0).value == pytest.approx(2)


def test_a_support_far_wider_than_the_adversary_can_use():
    result = adv.worst_case(adv.probability(lambda z: [z >= 7]), MEAN & adv.Box(0, 1e12), 2)
    assert result.value == pytest.approx(2 / 7, abs=1e-6)


@forms
@pytest.mark.parametrize(
    "support", [lambda z, x: [z >= 1], lambda z, x: [z >= 0], lambda z, x: [cp.abs(z) <= 1]]
)
def test_an_empty_adversary(support, form):
    with pytest.raises(adv.EmptyAdversaryError):
        adv.worst_case(below_one, B & Adversary(support), 0, form=form)


def test_an_empty_row_is_named():
    X, adversary = np.zeros((400, 1)), B & adv.Box(-3, 3)
    X[317] = 2.9
    with pytest.raises(adv.EmptyAdversaryError, match="row 317"):
        adv.worst_case(below_one, adversary, X)
    with pytest.raises(adv.EmptyAdversaryError, match="row 317"):
        adv.sup_expectation(adv.hinge(cp.Variable(1), 1), adversary, X)


@pytest.mark.parametrize(
    "loss, x",
    [
        (below_one, 0),
        (lambda z: cp.pos(1 - z) + 1e12, 0),
        (adv.MaxAffine([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 3]], 0), np.zeros(4)),
    ],
)
def test_the_mean_alone_is_unbounded(loss, x):
    result = uncertified(loss, MEAN, x)
    assert result.value == np.inf and "unbounded" in result.certificate.reason


def test_a_tiny_slope_along_a_free_coordinate_is_unbounded():
    adversary = Adversary(lambda z, x: [E(z[0] ** 2) <= 1])
    assert uncertified(adv.MaxAffine([[1, 1e-12]], 0), adversary, [0, 0]).value == np.inf


def test_a_lower_bound_on_a_square_that_nothing_bounds_from_above():
    """It can be met for free, so the value is the first moment's, which is not attained."""
    adversary = adv.MeanNorm(0.5) & Adversary(lambda z, x: [E(cp.square(z - x)) >= 7])
    assert adv.worst_case(below_one, adversary, 0).value == pytest.approx(1.25, abs=1e-6)


@forms
@pytest.mark.parametrize(
    "loss, adversary, x, value",
    [
        (below_one, adv.MeanSquare(0), 1, 0),
        (below_one, adv.MeanNorm(0), 0, 1),
        (below_one, adv.Wasserstein(0), 0, 1),
        (below_one, adv.Ball(0), 0, 1),
        (adv.hinge([1, 2], 1), adv.Covariance(np.diag([3, 0])), [0, 0], 1.5),
        (adv.hinge([1, 2], 1), adv.MeanSquare(1) & adv.Box(0, 1), [1, 0], 0),
        (below_one, B & adv.Box(-np.inf, np.inf), 0, 1.5),
        (adv.MaxAffine([0, -1, -1, 0], [0, 1, 1, 0]), B, 0, 1.5),
        (adv.MaxAffine([0, 0], [2, -1]), B, 0, 2),
        (adv.MaxAffine([0], [0]), B & adv.Box(-2, 2), 0, 0),
        (adv.MaxAffine([3], [1]), MEAN, 2, 7),
        (adv.probability(lambda z: [z >= 1]), MEAN & adv.Box(0, 1), 0.3, 0.3),
        (adv.probability(lambda z: [z >= 2]), MEAN & adv.Box(0, 1), 0.3, 0),
        (adv.probability(lambda z: [z == 1]), B, 0, 0.75),
    ],
)
def test_degenerate_problems_certify(loss, adversary, x, value, form):
    assert adv.worst_case(loss, adversary, x, form=form).value == pytest.approx(value, abs=1e-6)


def test_a_singular_covariance():
    result = adv.worst_case(adv.hinge([1, 0], 1), adv.Covariance([[3, 3], [3, 3]]), [0, 0])
    assert result.value == pytest.approx(1.5, abs=1e-6)


def test_an_exponential_moment_on_many_rows():
    X = np.random.default_rng(0).normal(size=(2000, 1))
    adversary = Adversary(lambda z, x: [E(cp.exp(z - x)) <= 1.5, E(cp.exp(x - z)) <= 1.5])
    result = adv.worst_case(lambda z: cp.abs(z), adversary & MEAN, X)
    assert result.certificate.ok and len(result.distributions) == 2000
    # At the kink, two atoms at ±t with cosh t = 1.5 are best. Far from it, noise hardly matters.
    assert result.values[np.abs(X).argmin()] == pytest.approx(np.arccosh(1.5), abs=1e-3)
    assert (result.values >= np.abs(X[:, 0])).all()


@pytest.mark.parametrize(
    "moment, g",
    [
        (lambda d: d**6, lambda t: t**6),
        (lambda d: cp.abs(d) ** np.e, lambda t: t**np.e),
        (lambda d: cp.huber(d, 100), lambda t: t**2),
        (lambda d: cp.logistic(d) - np.log(2), lambda t: np.log(np.cosh(t / 2))),
    ],
)
def test_any_convex_moment_with_two_symmetric_atoms(moment, g):
    adversary = MEAN & Adversary(lambda z, x: [E(moment(z - x)) <= 0.1])
    result = adv.worst_case(lambda z: cp.abs(z), adversary, 0)
    if g(50) > 50:  # otherwise the moment grows no faster than the loss, and far atoms win
        assert result.value == pytest.approx(brentq(lambda t: g(t) - 0.1, 0, 9), abs=1e-6)
    else:
        assert result.value > brentq(lambda t: g(t) - 0.1, 0, 9) - 1e-6 and result.certificate.ok


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_entropy_and_logarithm_in_any_units(scale):
    """With a linear loss and no fixed mean, the worst case is a point."""
    entropy = Adversary(lambda z, x: [E(cp.entr(z)) >= -2 * scale * np.log(2 * scale) - scale * 99])
    largest = brentq(lambda t: t * np.log(t * scale) - 2 * np.log(2 * scale) - 99, 1, 1e9)
    assert adv.worst_case(lambda z: z / scale, entropy, scale).value == pytest.approx(largest)
    logarithm = Adversary(lambda z, x: [E(cp.log(z)) >= np.log(0.5 * scale)])
    assert adv.worst_case(lambda z: -z / scale, logarithm, scale).value == pytest.approx(-0.5)


def test_equalities_are_topped_up_inside_a_support():
    wanted = np.array([0.1, 0.02, 0.2])
    adversary = MEAN & Adversary(lambda z, x: [E(cp.square(z - x)) == wanted]) & adv.Box(0, 1)
    X = np.array([[0.5, 0.1, 0.6], [0.2, 0.9, 0.4]])
    for x, witness in zip(X, adv.worst_case(adv.hinge([1, 0, 0], 1), adversary, X).distributions):
        assert witness.weights @ (witness.points - x) ** 2 == pytest.approx(wanted, rel=1e-6)
        assert witness.points.min() >= 0 and witness.points.max() <= 1


def test_a_loose_relaxation_gives_both_bounds_and_the_reason():
    """E z⁴ = (E z²)² forces |z| = 1, so the value is 0; the relaxation allows a far atom."""
    adversary = MEAN & Adversary(lambda z, x: [E(z**2) <= 1, E(cp.abs(z) ** 1.5) == 0.99])
    loss = adv.MaxAffine([0, 1], [0, -3])
    certificate = uncertified(loss, adversary, 0).certificate
    assert 0 <= certificate.lower < 0.02 < certificate.upper < 0.09
    assert "relaxes" in certificate.reason and not adv.compile(loss, adversary, 0).exact
    with pytest.warns(adv.UncertifiedWarning, match="upper bound"):
        adv.sup_expectation(loss, adversary, 0)


def test_bounds_that_depend_on_x():
    relative = MEAN & Adversary(lambda z, x: [E(cp.square(cp.multiply(z - x, 1 / x))) <= 0.25])
    X = np.array([[2.0], [-8.0]])
    result = adv.worst_case(adv.MaxAffine([1, -1], np.hstack([-X, X])), relative, X)
    assert result.values == pytest.approx([1, 4])
    once = MEAN & Adversary(lambda z, x: [E(cp.abs(z - x) / x) <= 0.5, E(cp.abs(z - x)) <= 9])
    assert adv.worst_case(lambda z: cp.abs(z - 4), once, 4).value == pytest.approx(2)


@pytest.mark.parametrize("kind", [np.ndarray.tolist, np.copy, sp.csr_array, pd.DataFrame])
def test_any_container_gives_the_same(kind):
    X, S = np.array([[1, 2], [0, -1], [3, 0]]), np.array([[2, 1], [1, 3]])
    adversary = Adversary(lambda z, x, S: [E(z) == x, E(cp.outer(z - x, z - x)) << S], S=kind(S))
    found = adv.worst_case(adv.MaxAffine(kind(S), [0, 1]), adversary, kind(X))
    plain = adv.worst_case(adv.MaxAffine(1.0 * S, [0, 1]), adv.Covariance(1.0 * S), 1.0 * X)
    assert found.values == pytest.approx(plain.values)


@pytest.mark.parametrize("form", ["auto", "cone"])
def test_square_shapes_hide_no_transpose(form):
    rng = np.random.default_rng(0)
    A, (b, X, bars, M) = rng.normal(size=(3, 3, 3)), rng.uniform(0.1, 1, (4, 3, 3))
    adversary = Adversary(lambda z, x, row_data: [E(z) == x, E(cp.abs(M @ (z - x))) <= row_data])
    together = adv.worst_case(adv.MaxAffine(A, b), adversary, X, bars, form)
    for i in range(3):
        alone = adv.worst_case(adv.MaxAffine(A[i], b[i]), adversary, X[i], bars[i])
        radius = np.ptp(A[i] @ np.linalg.inv(M), axis=0) / 2
        assert alone.value == pytest.approx(max(A[i] @ X[i] + b[i]) + radius @ bars[i])
        assert together.values[i] == pytest.approx(alone.value)


@pytest.mark.parametrize("adversary", [adv.MeanSquare(0.25), adv.MeanSquare(0.25) & adv.Box(-9, 9)])
def test_half_spaces_give_cantellis_bound(adversary):
    X = np.array([[1.0, 0, 0], [0.5, 5, 0], [-1, 0, 0]])
    below = adv.probability(lambda z: [z[0] <= 0])
    assert adv.worst_case(below, adversary, X[0]).value == pytest.approx(0.2)
    wrong = misclassification(np.array([[1.0, 0, 0], [-1, 0, 0]]), np.zeros(2), np.zeros(3, int))
    result = adv.worst_case(wrong, adversary, X)
    assert result.values == pytest.approx([0.2, 0.5, 1], abs=1e-6)


def test_threads_and_a_new_process_agree_with_serial():
    adversary = Adversary(lambda z, x, s: [E(z) == x, E(cp.huber(z - x)) <= s + x**2], s=1)

    def value(x):
        return adv.worst_case(below_one, adversary, x).value

    serial = [value(x) for x in np.linspace(-1, 1, 12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, np.linspace(-1, 1, 12))) == serial
    code = "import advsvm as a, pickle, sys\nadversary = pickle.load(sys.stdin.buffer)\n"
    code += "print(a.worst_case(a.MaxAffine([0, -1], [0, 1]), adversary, 1).value)"
    child = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(adversary), stdout=-1)
    assert float(child.stdout) == pytest.approx(serial[-1])


def test_distributions_beyond_the_memory_budget_are_made_on_demand(monkeypatch):
    monkeypatch.setattr("advsvm.solvers.evaluation.KEPT", 0)
    rng = np.random.default_rng(0)
    X, W, y = rng.normal(size=(3000, 40)), rng.normal(size=(4, 40)), rng.integers(4, size=3000)
    result = adv.worst_case(adv.multiclass_hinge(W, y), adv.MeanSquare(0.5), X)
    for row in (0, 1500, -1):
        earned = result.distributions[row].expect(adv.multiclass_hinge(W, y[row]))
        assert earned == pytest.approx(result.values[row])


def test_results_pickle_sample_and_print():
    result = pickle.loads(pickle.dumps(adv.worst_case(below_one, B, 0)))
    draws = result.distribution.sample(4000, np.random.default_rng(0))
    assert draws.shape == (4000, 1) and (draws == 3).mean() == pytest.approx(0.25, abs=0.03)
    assert "1.5" in repr(result) and "0.25" in repr(result.distribution)
    relaxed = MEAN & Adversary(lambda z, x: [E(cp.exp(z)) == 2, z <= 2])
    assert "is relaxed" in adv.compile(below_one, relaxed, 0)._repr_html_()


@pytest.mark.parametrize("slope", [1e-4, 1e-7, 1e-10, 1e-13])
@pytest.mark.parametrize(
    "spec",
    [
        lambda z, x: [E(adv.outer(z - x), pooled=True) << np.eye(2)],
        lambda z, x: [E(cp.norm(z - x), pooled=True) <= 0.3, cp.norm(z - x) <= 1],
        lambda z, x: [E(z) == x, E(cp.square(z - x)) == 1, z <= 9],
        lambda z, x: [E(z) == x, E(cp.huber(z - x)) <= 1],
    ],
)
def test_a_nearly_flat_loss_as_solvers_return_for_zero_weights(spec, slope):
    X = np.random.default_rng(1).normal(size=(6, 2))
    loss = adv.hinge([slope, -slope], [1, 1, 1, 1, -1, -1], intercept=1.5)
    assert adv.worst_case(loss, Adversary(spec), X).value == pytest.approx(
        5 / 6, abs=1e-6 + 9 * slope
    )


def test_a_pooled_budget_made_of_the_rows_own():
    X, budgets, loss = np.eye(3), np.array([0.1, 0.2, 0.9]), adv.hinge([1, 2, 2], 1)
    own = Adversary(lambda z, x, row_data: [E(cp.norm(z - x) - row_data, pooled=True) <= 0])
    assert adv.worst_case(loss, own, X, budgets).value == pytest.approx(0.4 * 3)


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@pytest.mark.parametrize(
    "loss, spec, x, truth",
    [
        (adv.probability(lambda z: [z <= -1e10]), lambda z, x: [E(cp.pos(z)) <= 1], 0, 1),
        (
            lambda z: cp.maximum(z, -5e-10 * z),
            lambda z, x: [E(cp.exp(z)) <= 2, z >= -1e10],
            0,
            5.00496,
        ),
        *[
            (
                adv.MaxAffine([[0, 0], [1, 1 + e]], 0),
                lambda z, x, e=e: [E(z) == x, E(cp.sum(z) ** 2) <= 1, cp.abs(z) <= 1 / e],
                [0, 0],
                1,
            )
            for e in (1e-6, 1e-7)
        ],
    ],
)
def test_the_bounds_stay_true_when_the_worst_case_is_very_far_away(loss, spec, x, truth):
    certificate = adv.worst_case(loss, Adversary(spec), x).certificate
    assert certificate.lower - 1e-4 <= truth <= certificate.upper + 1e-4


def test_a_very_wide_box_changes_nothing():
    for adversary, value in [(adv.MeanNorm(1), 1.5), (B, 1.5), (adv.MeanNorm(2) & B, 1.5)]:
        result = adv.worst_case(below_one, adversary & adv.Box(-1e12, 1e12), 0)
        assert result.value == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("moment", [cp.max, lambda z: cp.maximum(z, z - 1)])
def test_an_equality_on_a_moment_that_only_looks_curved(moment):
    adversary = Adversary(lambda z, x: [E(z) >= -1, E(moment(z)) == 0])
    assert adv.worst_case(lambda z: -z, adversary, [0]).value == pytest.approx(0, abs=1e-6)
    assert adv.compile(lambda z: -z, adversary, [0]).dual.solve() == pytest.approx(0, abs=1e-6)


def test_a_scalar_a_point_and_a_row_agree():
    for x, shape in [(0, ()), ([0], (1,)), ([[0]], (1, 1))]:
        for form in ("auto", "cone"):
            result = adv.worst_case(below_one, B, x, form=form)
            assert result.value == pytest.approx(1.5) and np.shape(result.multipliers[1]) == shape


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@pytest.mark.parametrize(
    ("region", "support", "x"),
    [
        (lambda z: [3 * z[0] - 3 * z[1] >= 1e-3], lambda z, x: [z[0] <= z[1]], [1e12, 1e12]),
        (lambda z: [3 * z >= 0.30000000000000004], lambda z, x: [z >= 0, z <= 0.1], 0.05),
    ],
)
def test_an_atom_within_rounding_of_a_region_earns_nothing(region, support, x):
    assert adv.worst_case(adv.probability(region), Adversary(support), x).certificate.lower == 0


def test_an_atom_exactly_on_a_regions_edge_earns_it():
    result = adv.worst_case(adv.probability(lambda z: [2 * z >= 1]), adv.Box(0, 0.5), 0.05)
    assert result.certificate.ok and result.value == 1


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
def test_a_faint_slope_is_not_forgiven_on_a_long_polytope():
    def strip(z, x):
        return [z[0] <= z[1], z[1] - z[0] <= 1, z[0] + z[1] <= 2e12, z[0] + z[1] >= -1]

    result = adv.worst_case(lambda z: z[0] - (1 - 2**-48) * z[1], Adversary(strip), [0, 0])
    assert result.certificate.lower <= 1e12 * 2**-48 <= result.certificate.upper


def test_a_residual_reports_a_variance_that_only_rounding_explains():
    x = 1e12
    beside = x + np.spacing(x)
    spec = Adversary(lambda z, x: [E(cp.square(z - x)) <= 1e-20])
    found = adv.verify(
        adv.probability(lambda z: [z >= beside]),
        spec,
        x,
        distribution=adv.Distribution([beside], [1]),
    )
    assert found.lower == -np.inf


@pytest.mark.parametrize("form", ["auto", "cone"])
def test_a_steep_piece_out_of_reach_needs_no_box(form):
    def loss(z):
        return cp.abs(z) + 1e9 * cp.pos(z - 1e9)

    result = adv.worst_case(loss, adv.MeanSquare(1), 0, form=form)
    assert result.certificate.ok and result.value == pytest.approx(1, rel=1e-6)


def test_a_covariance_beside_a_box_that_freezes_a_coordinate():
    adversary = adv.Covariance([[1, 0.5], [0.5, 1]]) & adv.Box([0, -50], [1, 50])
    result = adv.worst_case(lambda z: cp.abs(z[0] + z[1]), adversary, [0, 0])
    assert result.certificate.ok and result.value == pytest.approx(np.sqrt(0.75), rel=1e-6)


def test_a_mean_next_to_a_face_leaves_its_fourth_moment_idle():
    adversary = Adversary(lambda z, x: [E(z) == x, E((z - x) ** 4) <= 1, z[0] >= -1e-10])
    result = adv.worst_case(lambda z: cp.abs(z[0] + z[1]), adversary, [0, 0])
    assert result.certificate.ok and result.value == pytest.approx(1, rel=1e-6)


def test_a_pooled_budget_goes_to_the_steepest_coordinate_that_is_not_frozen():
    def spec(z, x, row_data):
        return [cp.multiply(row_data, z - x) == 0, E(cp.norm(z - x), pooled=True) <= 0.2]

    frozen = np.array([[1.0, 0], [0, 1], [1, 1]])
    result = adv.worst_case(lambda z: 3 * z[0] + z[1], Adversary(spec), np.zeros((3, 2)), frozen)
    assert result.certificate.ok and result.value == pytest.approx(0.6, rel=1e-6)


def test_a_coordinate_without_a_budget_makes_a_reduced_program():
    adversary = Adversary(lambda z, x: [E(z) == x, E(cp.square(z - x)) <= [4, 0]])
    result = adv.worst_case(lambda z: cp.abs(cp.sum(z)), adversary, [0, 0], form="reduced")
    assert result.certificate.ok and result.value == pytest.approx(2, rel=1e-6)


@pytest.mark.parametrize("p", [1.2345678, np.pi, 2000])
def test_a_norm_keeps_an_exponent_that_cvxpy_would_round(p):
    result = adv.worst_case(cp.sum, adv.Ball(1, p), np.zeros(3))
    assert result.certificate.ok and result.value == pytest.approx(3 ** (1 - 1 / p), rel=1e-6)


def test_a_zero_that_an_equation_of_the_support_forces():
    spec = Adversary(lambda z, x: [E(z) == x, z[0] == z[1], E(cp.sum_squares(z)) <= 1])
    certificate = adv.worst_case(lambda z: cp.abs(z[0] - z[1]), spec, [0, 0]).certificate
    assert certificate.ok and certificate.lower <= 0 <= certificate.upper < 1e-13


def test_scarfs_bound_at_a_timestamp():
    result = adv.worst_case(lambda z: cp.pos(z - 1.7e9 - 10), adv.MeanSquare(100), 1.7e9)
    assert result.certificate.ok and result.value == pytest.approx(50**0.5 - 5, rel=1e-6)


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
def test_an_exponential_that_underflows_is_not_zero():
    never = adv.probability(lambda z: [cp.exp(z) <= 0])
    spec, far = Adversary(lambda z, x: [E(z) == x]), adv.Distribution([-1e3, 1e3], [0.5, 0.5])
    assert adv.verify(never, spec, 0, distribution=far).lower == 0


def test_far_atoms_hide_no_miss_of_the_mean():
    far = adv.Distribution([-1e9, 1e9 + 1e3], [0.5, 0.5])
    found = adv.verify(lambda z: z, Adversary(lambda z, x: [E(z) == x]), 0, distribution=far)
    assert found.lower == -np.inf and "misses a moment" in found.reason


def test_far_atoms_do_not_widen_the_scale():
    spec = Adversary(lambda z, x: [E(z) == x, E(z[1] ** 2) <= 1])
    far = adv.Distribution([[-1e9, 0], [1e9, 0]], [0.5, 0.5])
    found = adv.verify(
        lambda z: z[0] + cp.pos(z[1]), spec, [0, 0], distribution=far, multipliers=[[1, 0.5], 100]
    )
    assert not found.ok and found.lower <= 0.5 <= found.upper


def test_an_idle_floor_on_the_variance_in_a_huge_box():
    """``pos(z)`` is ``(z + |z|) / 2``, and both means can be at their bounds."""

    def spec(z, x):
        return [cp.abs(E(z)) <= 0.1, E(cp.abs(z)) <= 1, E(z**2) >= 0.15, cp.abs(z) <= 1e12]

    result = adv.worst_case(lambda z: cp.pos(z), Adversary(spec), 0)
    assert result.certificate.ok and result.value == pytest.approx(0.55, rel=1e-6)


def test_a_floor_on_the_variance_alone_bounds_nothing():
    result = uncertified(lambda z: cp.pos(z), Adversary(lambda z, x: [E(z**2) >= 1]), 0)
    assert result.value == np.inf
