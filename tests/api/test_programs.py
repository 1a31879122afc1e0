"""``compile``, ``sup_expectation`` and training through the compiled program."""

import copy
import warnings

import cvxpy as cp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.preprocessing import minmax_scale, scale

import advsvm as adv
from advsvm import Adversary, E

IRIS, LABELS = load_iris(return_X_y=True)
X, y = scale(IRIS)[::10], np.where(LABELS[::10] == 1, 1, -1)


@pytest.mark.parametrize("form", ["lmi", "cone", "direct"])
@pytest.mark.parametrize(
    "adversary, optimum",
    [(adv.MeanSquare(0.5), 0.5283318), (adv.MeanNorm(0.1), 0.2772127)],
    ids=repr,
)
def test_the_forms_agree_on_iris(adversary, optimum, form):
    certificate = adv.RobustSVC(adversary, form=form).fit(scale(IRIS), LABELS).certificate_
    assert certificate.ok and certificate.upper == pytest.approx(optimum, abs=2e-6)


@pytest.mark.parametrize(
    "adversary, optimum",
    [(adv.MeanSquare(0.01), 0.0524525), (adv.MeanNorm(0.1), 0.1274058)],
    ids=repr,
)
def test_the_reduced_dual_is_the_training_program(adversary, optimum):
    data, labels = load_breast_cancer(return_X_y=True)
    w, c = cp.Variable(30), cp.Variable()
    programs = adv.compile(adv.hinge(w, 2 * labels - 1, intercept=c), adversary, scale(data))
    certificate = programs.solve()
    assert certificate.ok and programs.form == "reduced"
    assert sum(v.size for v in programs.dual.variables()) < 10 * len(data)
    values = certificate.lower, programs.primal.value, programs.dual.value
    assert values == pytest.approx([optimum] * 3, abs=2e-6)
    assert np.mean((scale(data) @ w.value + c.value > 0) == labels) > 0.97


def test_training_in_a_box_ignores_units_and_agrees_with_the_dual():
    data, labels = minmax_scale(IRIS)[::3].clip(0, 1), LABELS[::3]
    W, c = cp.Variable((3, 4)), cp.Variable(3)
    adversary = adv.MeanSquare(0.05) & adv.Box(0, 1)
    loss = adv.multiclass_hinge(W, labels, intercept=c)
    value = adv.compile(loss, adversary, data, form="cone").dual.solve(cp.CLARABEL)
    for k, shift in [(1, 0), (2.0**-20, 0), (2.0**20, 2.0**35)]:
        adversary = adv.MeanSquare(0.05 * k**2) & adv.Box(shift, shift + k)
        certificate = adv.RobustSVC(adversary).fit(shift + k * data, labels).certificate_
        assert certificate.ok and certificate.upper == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("form", ["lmi", "cone", "reduced"])
@pytest.mark.parametrize("adversary", [adv.MeanSquare(0.5), adv.MeanNorm(0.1)], ids=repr)
def test_constraints_do_not_grow_with_the_rows(adversary, form):
    def counts(n):
        loss = adv.hinge(cp.Variable(4), 2 * (LABELS[:n] % 2) - 1)
        programs = adv.compile(loss, adversary, IRIS[:n], form=form)
        return len(programs.primal.constraints), len(programs.dual.constraints)

    assert counts(5) == counts(150)


@pytest.mark.parametrize("form, cones", [("lmi", "(LMI) of size 5x5"), ("cone", "of size 6")])
def test_scs_works_and_printing_shows_the_cones(form, cones):
    programs = adv.compile(adv.hinge([1, 2, 0, 1], y), adv.MeanSquare(0.5), X, form=form)
    margin = 1 - y * (X @ [1, 2, 0, 1])
    certificate = programs.solve("SCS")
    assert certificate.upper == pytest.approx(np.mean(np.sqrt(3 + margin**2) + margin) / 2)
    assert certificate.ok
    assert cones in str(programs) and "30 " in str(programs) and "Jensen" in str(programs)


def test_the_span_makes_a_large_point_as_small_as_its_pieces():
    def size(d):
        W = np.random.default_rng(0).normal(size=(10, d))
        programs = adv.compile(adv.multiclass_hinge(W, 0), adv.MeanSquare(1), np.ones(d))
        return programs.primal.variables()[0].size

    assert size(784) == size(9)


def test_attributes_of_variables_hold_in_both_programs():
    w = cp.Variable(4, nonneg=True)
    programs = adv.compile(adv.hinge(w, y), adv.MeanNorm(0.1), X)
    hand = cp.sum(cp.pos(1 - cp.multiply(y, X @ w))) / len(y) + 0.05 * cp.norm(w)
    value = cp.Problem(cp.Minimize(hand)).solve()
    certificate = programs.solve()
    assert certificate.ok and (certificate.lower, certificate.upper) == pytest.approx([value] * 2)


def test_a_failed_solve_leaves_the_variables_alone():
    t = cp.Variable(value=3.0)
    with pytest.raises(adv.SolveError, match="no finite minimum"):
        adv.compile(lambda z: z + t, adv.MeanNorm(1), 0).solve()
    assert t.value == 3


def exponential(z, x):
    return [E(z) == x, E(cp.exp(cp.abs(z - x))) <= 1.5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "adversary, form",
    [
        (adv.MeanSquare(0.3), "auto"),
        (adv.MeanSquare(0.3), "lmi"),
        (adv.MeanNorm(0.1, 1), "auto"),
        (Adversary(exponential), "auto"),
        (Adversary(lambda z, x: [E(cp.abs(z - x) ** np.e) <= 0.01]), "auto"),
    ],
)
def test_the_risk_inside_a_users_problem(adversary, form):
    w, ridge = cp.Variable(4), cp.Parameter(nonneg=True)
    risk = adv.sup_expectation(adv.hinge(w, y), adversary, X, form=form)
    assert risk.is_convex() and risk.value is None
    problem = cp.Problem(cp.Minimize(risk + ridge * cp.sum_squares(w)))
    for ridge.value in (0.01, 0.1):
        problem.solve()  # no solver is named
        at_w = adv.worst_case(adv.hinge(w, y), adversary, X).value
        assert risk.value == pytest.approx(at_w)
        total = at_w + ridge.value * w.value @ w.value
        assert problem.solution.opt_val == pytest.approx(total, abs=2e-4)
    cp.Problem(cp.Minimize(cp.sum_squares(w)), [risk <= 0.95]).solve(cp.CLARABEL)
    assert risk.value == pytest.approx(0.95, abs=1e-5)
    w.value = np.zeros(4)
    assert (2 * risk).value == pytest.approx(2)


def test_a_parameter_in_the_loss_is_followed():
    q, t = cp.Parameter(value=12.0), cp.Variable()
    risk = adv.sup_expectation(lambda z: cp.pos(z - q), adv.MeanSquare(16), 10)
    programs = adv.compile(lambda z: cp.pos(z - q), adv.MeanSquare(16), 10)
    problem = cp.Problem(cp.Minimize(t), [risk <= t])
    for q.value, scarf in [(12, 1.236068), (3, 7.531129)]:
        assert problem.solve() == pytest.approx(scarf, abs=1e-6)
        assert programs.solve().upper == pytest.approx(scarf, abs=1e-6)


@pytest.mark.parametrize("k", [0.01, 1])
def test_error_bars_on_each_entry_train_certified(k):
    """Light atoms hold the whole variance here, where a solver's small errors weigh most."""
    bars = np.random.default_rng(0).uniform(0.03, 1.5, IRIS.shape)
    each = Adversary(lambda z, x, row_data: [E(z) == x, E((z - x) ** 2) <= k * row_data**2])
    assert adv.RobustSVC(each).fit(scale(IRIS), LABELS, row_data=bars).certificate_.ok


def test_a_wasserstein_ball_needs_one_multiplier():
    W, weights = cp.Variable((3, 4)), np.linspace(1, 2, 15)
    loss, adversary = adv.multiclass_hinge(W, LABELS[::10]), adv.Wasserstein(0.2, p=3)
    reduced, cone = (adv.compile(loss, adversary, X, form=form) for form in ("auto", "cone"))
    assert reduced.form == "reduced" and reduced.solve().upper == pytest.approx(cone.solve().upper)
    fits = [adv.RobustSVC(adversary, form=form) for form in ("reduced", "cone")]
    first, second = (fit.fit(X, LABELS[::10], weights).certificate_.upper for fit in fits)
    assert first == pytest.approx(second, abs=1e-6)


@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
@pytest.mark.parametrize("shift", [1e3, 1e6, 1e9])
def test_a_shift_never_makes_the_bound_on_every_model_untrue(shift):
    def solved(data):
        loss = adv.hinge(cp.Variable(4), y, intercept=cp.Variable())
        return adv.compile(loss, adv.MeanSquare(0.1), data).solve()

    plain, shifted = solved(X), solved(X + shift)
    assert shifted.lower <= plain.upper + 1e-6 and plain.lower <= shifted.upper + 1e-6


@pytest.mark.filterwarnings("ignore:You are solving a parameterized problem")
def test_a_parameter_that_divides():
    t, level = cp.Variable(), cp.Parameter(nonneg=True)
    cvar = adv.sup_expectation(lambda z: t + cp.pos(z - t) / level, adv.MeanSquare(1), 0)
    problem = cp.Problem(cp.Minimize(cvar))
    for level.value, value in [(0.1, 3), (0.5, 1)]:
        assert problem.solve() == pytest.approx(value, abs=1e-6)


def test_an_optimum_that_must_cancel_a_slope_exactly():
    v, first = cp.Variable(2), Adversary(lambda z, x: [E(z) == x, E((z[0] - x[0]) ** 2) <= 0.1])
    risk = adv.sup_expectation(lambda z: cp.abs(v @ z - 1), first, [1, 1])
    with warnings.catch_warnings(action="ignore", category=adv.UncertifiedWarning):
        assert cp.Problem(cp.Minimize(risk)).solve() == pytest.approx(11**-0.5, abs=1e-6)
    v.value = np.ones(2)
    with pytest.warns(adv.UncertifiedWarning, match="unbounded"):
        assert risk.value == np.inf


def test_what_cannot_be_done_with_variables_is_refused():
    q = cp.Variable(integer=True)
    with pytest.raises(adv.SpecError, match="integer"):
        adv.compile(lambda z: cp.abs(z - q), adv.MeanSquare(1), 0).solve()
    with pytest.raises(adv.SpecError, match="deep-copied"):
        copy.deepcopy(adv.sup_expectation(lambda z: cp.abs(z - q), adv.MeanSquare(1), 0))


def test_training_recovers_from_a_solver_that_stalls():
    rng = np.random.default_rng(3)
    data = rng.normal(size=(40, 3))
    labels = np.sign(data @ [1, -2, 0.5] + 0.5 * rng.normal(size=40))
    model = adv.RobustSVC(adv.Wasserstein(0.1) & adv.MeanSquare(0.2)).fit(data, labels)
    assert model.certificate_.ok
