"""Inputs on which a solver's own view of its accuracy gives a certificate that is false.

Each has a value that is known in closed form. A bound must hold whether or not it is ``ok``.
"""

import math
import warnings
from fractions import Fraction

import clarabel
import cvxpy as cp
import numpy as np
import pytest
from sklearn.svm import LinearSVC

import advsvm as adv
from advsvm import E

TOL = 1e-6
each_form = pytest.mark.parametrize("form", ["auto", "cone"])


def spec(constraints):
    return adv.Adversary(lambda z, x: constraints(z))


def event(inequality):
    return adv.probability(lambda z: [inequality(z)])


def quietly(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        return adv.worst_case(*args, **options)


def assert_true(certificate, truth):
    """The lower bound is for a spec that is perturbed by the residual, so it alone gets slack."""
    assert certificate.upper >= truth
    assert certificate.lower <= truth + certificate.residual * abs(truth)


def assert_certifies(certificate, truth):
    assert_true(certificate, truth)
    assert certificate.ok, certificate.reason
    assert certificate.gap <= TOL * abs(truth)


def assert_certifies_or_explains(certificate, truth):
    assert_true(certificate, truth)
    if certificate.ok:
        assert_certifies(certificate, truth)
    else:
        assert not certificate.reason.startswith("The bounds"), "The reason gives no cause."


# ---- A point with next to no slack ----

DISC = spec(lambda z: [E(cp.sum_squares(z)) <= 1])
HALF_SPACE = spec(lambda z: [cp.sum(z) <= 1])
FAR_SIDE = event(lambda z: z[0] + z[1] <= -0.5)
NEAR_THE_EDGE = pytest.mark.parametrize(
    "adversary, X",
    [
        (DISC, 0.70710678 * np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])),
        (HALF_SPACE, 0.333333333 * np.array([[1, 1, 1], [0, 0, 3], [3, 0, 0], [0, 3, 0]])),
    ],
    ids=["disc", "half-space"],
)


@each_form
@NEAR_THE_EDGE
def test_a_point_near_a_constraint_can_still_move_far(adversary, X, form):
    assert_certifies(adv.worst_case(FAR_SIDE, adversary, X[0], form=form).certificate, 1)


def test_so_can_a_point_that_a_solver_put_there():
    x = cp.Variable(2)
    cp.Problem(cp.Maximize(cp.sum(x)), [cp.sum_squares(x) <= 1]).solve()
    assert_certifies(adv.worst_case(FAR_SIDE, DISC, x.value).certificate, 1)


@NEAR_THE_EDGE
def test_an_audit_of_such_rows_finds_every_one_misclassified(adversary, X):
    y = X[:, 0] > 0
    model = LinearSVC(C=100).fit(X, y)
    assert model.score(X, y) == 1
    assert_certifies(adv.audit(model, adversary, X, y, loss="error").certificate, 1)


@NEAR_THE_EDGE
def test_no_model_of_such_rows_beats_a_guess(adversary, X):
    """All rows can move to one point, where the hinges of two equal classes average at least 1."""
    with pytest.warns(UserWarning, match="W = 0 is optimal"):
        model = adv.RobustSVC(adversary).fit(X, X[:, 0] > 0)
    assert_certifies(model.certificate_, 1)


# ---- Large numbers that the worst case never touches ----


@each_form
def test_a_huge_box_does_not_widen_the_tolerance(form):
    result = adv.worst_case(lambda z: cp.pos(1 - z), adv.Box(0, 1e12), 5, form=form)
    assert_certifies(result.certificate, 1)


@each_form
def test_nor_does_a_steep_piece_that_is_out_of_reach(form):
    def loss(z):
        return cp.abs(z) + 1e9 * cp.pos(z - 100)

    result = adv.worst_case(loss, adv.MeanSquare(1) & adv.Box(-10, 10), 0, form=form)
    assert_certifies(result.certificate, 1)


@each_form
def test_a_steep_slope_that_the_mean_cancels_leaves_true_bounds(form):
    adversary = adv.MeanSquare(1) & adv.Box(-10, 10)
    assert_true(quietly(lambda z: 1e9 * z + cp.abs(z), adversary, 0, form=form).certificate, 1)


# ---- A tiny slope with a long way to act ----


def test_a_slope_nearly_along_a_moment_is_charged_across_the_box():
    """The sum goes to 1 and the second coordinate to 1e8."""
    slope = 1 + 1e-8
    adversary = spec(lambda z: [E(cp.square(z[0] + z[1])) <= 1, cp.abs(z) <= 1e8])
    result = quietly(lambda z: cp.pos(z[0] + slope * z[1]), adversary, [0, 0])
    assert_certifies_or_explains(result.certificate, 1 + (Fraction(slope) - 1) * 10**8)


@pytest.mark.parametrize("width", [10, 1e8])
@pytest.mark.parametrize("defect", [2.0**-19, 2.0**-25])
def test_a_nearly_singular_covariance_beside_a_box(defect, width):
    """The difference has the variance ``2 * defect``, and two atoms well inside spend it."""
    adversary = adv.Covariance([[1, 1 - defect], [1 - defect, 1]]) & adv.Box(-width, width)
    certificate = quietly(lambda z: cp.abs(z[0] - z[1]), adversary, [0, 0]).certificate
    truth = math.sqrt(2 * defect)
    assert certificate.upper >= truth
    assert certificate.lower <= math.sqrt(2 * defect + 4 * certificate.residual)
    assert certificate.gap <= TOL * truth if certificate.ok else "Rounding" in certificate.reason


UNDER_A_LOGARITHM = spec(lambda z: [z[0] <= cp.log(z[1])])


def test_a_region_that_a_logarithm_reaches_only_at_1e13():
    result = quietly(event(lambda z: z[0] >= 30), UNDER_A_LOGARITHM, [0, 2])
    assert_certifies_or_explains(result.certificate, 1)


def test_a_loss_that_grows_only_as_a_logarithm_is_unbounded():
    with pytest.warns(adv.UncertifiedWarning, match="unbounded"):
        result = adv.worst_case(lambda z: cp.pos(z[0] - 100), UNDER_A_LOGARITHM, [0, 2])
    assert result.value == np.inf


# ---- Rounding, and limits ----


@pytest.mark.parametrize("x", [0, 1e6])
def test_rounding_in_a_raw_moment_widens_the_bounds(x):
    adversary = spec(lambda z: [E(z) >= 1e6, E(cp.square(z)) <= 1e12 + 1])
    certificate = quietly(lambda z: cp.abs(z - 1e6), adversary, x).certificate
    assert_certifies_or_explains(certificate, 1)
    assert certificate.ok or "Rounding" in certificate.reason


@pytest.mark.parametrize("x", [0, 1])
@pytest.mark.parametrize(
    "loss", [lambda z: cp.pos(1 - z), event(lambda z: z >= 1)], ids=["hinge", "probability"]
)
def test_a_spec_that_is_met_only_in_a_limit_has_no_distribution(loss, x):
    try:
        result = quietly(loss, spec(lambda z: [z >= 0, E(z) <= 0, E(z**2) >= 1]), x)
    except adv.EmptyAdversaryError:
        return
    assert result.certificate.lower == -np.inf and result.distribution is None
    assert "No distribution" in result.certificate.reason


def with_second_moment(value):
    return spec(lambda z: [z >= 0, E(z) == 1, E(cp.square(z)) == value])


ATTAINMENT = {
    # Markov's atoms at 0 and 4 have the second moment 4. Any more has to escape.
    "Markov with a moment to spare": (event(lambda z: z >= 4), with_second_moment(10), 0.25, False),
    "Markov with its own moment": (event(lambda z: z >= 4), with_second_moment(4), 0.25, True),
    "Cantelli": (event(lambda z: z >= 4), adv.MeanSquare(3), 0.25, True),
    "Scarf": (lambda z: cp.pos(2 - z), adv.MeanSquare(3), 1.5, True),
    "a first moment off the kink": (lambda z: cp.pos(z - 2), adv.MeanNorm(1), 0.5, False),
    "a first moment on the kink": (lambda z: cp.pos(z - 1), adv.MeanNorm(1), 0.5, True),
    "transport off the slope": (lambda z: cp.pos(z - 2), adv.Wasserstein(1), 1, False),
    "transport on the slope": (lambda z: cp.pos(z), adv.Wasserstein(1), 2, True),
}


@each_form
@pytest.mark.parametrize("name", ATTAINMENT)
def test_attained_says_whether_mass_has_to_escape(name, form):
    loss, adversary, truth, attained = ATTAINMENT[name]
    result = adv.worst_case(loss, adversary, 1, form=form)
    assert_certifies(result.certificate, truth)
    assert result.attained == attained
    if attained:
        assert np.abs(result.distribution.points).max() < 100


# ---- Values at or near zero ----

TAILS = {
    "Cantelli": (event(lambda z: z >= 1e4), adv.MeanSquare(1), 0, Fraction(1, 10**8 + 1)),
    "Markov": (
        event(lambda z: z >= 1e8),
        spec(lambda z: [z >= 0, E(z) == 1]),
        1,
        Fraction(1, 10**8),
    ),
    "Chebyshev": (
        adv.probability(lambda z: [z >= 1e4], lambda z: [z <= -1e4]),
        adv.MeanSquare(1),
        0,
        Fraction(1, 10**8),
    ),
    "Marshall and Olkin": (
        event(lambda z: z[0] + z[1] >= 2e4),
        adv.Covariance([[2, 0.5], [0.5, 1]]),
        [0, 0],
        Fraction(1, 10**8 + 1),
    ),
}


@each_form
@pytest.mark.parametrize("name", TAILS)
def test_a_tail_of_1e_8_has_three_digits(name, form):
    *problem, truth = TAILS[name]
    certificate = adv.worst_case(*problem, form=form).certificate
    assert_true(certificate, truth)
    assert certificate.gap <= 1e-3 * truth


ZEROS = {
    "a piece outside the box": (lambda z: cp.pos(z - 2), adv.MeanSquare(1) & adv.Box(-1, 1), 0),
    "a piece that touches the box": (lambda z: cp.pos(z - 1), adv.Box(-1, 1), 0),
    "a margin beyond the ball": (adv.hinge([3, 4], +1), adv.Ball(0.1), [0.3, 0.3]),
    "no noise": (adv.hinge([3, 4], +1), adv.MeanSquare(0), [0.3, 0.3]),
    "a region outside the box": (event(lambda z: z >= 2), adv.Box(-1, 1), 0),
    "a linear loss": (lambda z: 3 * z, adv.MeanSquare(1), 0),
    "terms that cancel": (lambda z: 3 * z - 6, adv.MeanSquare(1), 2),
    "a gain that cancels the offset": (lambda z: cp.abs(z) - 1, adv.MeanSquare(1), 0),
}


@each_form
@pytest.mark.parametrize("name", ZEROS)
def test_an_exact_zero_certifies(name, form):
    certificate = adv.worst_case(*ZEROS[name], form=form).certificate
    assert certificate.lower <= 0 <= certificate.upper
    assert certificate.gap <= TOL


# ---- What a result stands on ----


def test_a_result_keeps_its_values_when_a_parameter_changes(monkeypatch):
    """Even the distributions that are made only when they are asked for."""
    monkeypatch.setattr("advsvm.solvers.evaluation.KEPT", 0)
    monkeypatch.setattr("advsvm.reformulate.rule.Rule.rows_at_once", lambda self: 1)
    strike = cp.Parameter(value=1.0)
    result = adv.worst_case(lambda z: cp.pos(strike - z), adv.MeanSquare(3), [[0], [2]])
    strike.value = 50.0
    assert result.values == pytest.approx([1.5, 0.5])
    for distribution in result.distributions:  # Scarf's atoms lie evenly about the strike
        assert np.sort(distribution.points.ravel()) == pytest.approx([-1, 3])


@pytest.mark.parametrize("form", ["auto", "cone", "lmi"])
@pytest.mark.parametrize("decide", [False, True], ids=["numbers", "a variable"])
def test_programs_solve_nothing_but_the_two_that_they_show(decide, form, monkeypatch):
    """Scarf's bound on ``E|z - q|`` is ``sqrt(σ + (x - q)²)``."""
    solver, prepare = clarabel.DefaultSolver, cp.Problem.get_problem_data
    solves, prepared = [], []

    def counted(*args):
        solves.append(args)
        return solver(*args)

    def recorded(problem, *args, **options):
        prepared.append(problem)
        return prepare(problem, *args, **options)

    q = cp.Variable() if decide else 1.0
    programs = adv.compile(lambda z: cp.abs(z - q), adv.MeanSquare(9), 5, form=form)
    monkeypatch.setattr(clarabel, "DefaultSolver", counted)
    monkeypatch.setattr(cp.Problem, "get_problem_data", recorded)
    assert_certifies(programs.solve(), 3 if decide else 5)
    assert len(solves) == 2
    assert {id(programs.primal), id(programs.dual)} <= set(map(id, prepared))
