"""Dedicated solvers for scales, balls, intervals and budgets, against the compiled program."""

import pickle
import warnings

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from trainers.programs import blobs

import advsvm as adv
from advsvm import Adversary, Ball, Box, E, MeanNorm, MeanSquare, Wasserstein
from advsvm.fitting import training
from advsvm.trainers.families import balancing, row_queries

D = 3
SCALE, FROZEN = np.array([0.3, 1.0, 2.0]), np.array([0.0, 1.0, 2.0])
MAP = np.array([[1.0, 0.4, 0.0], [-0.3, 0.8, 0.2], [0.1, 0.0, 1.5]])
UNIT = Box(0, 1)


def mapped(z, x):
    return [E(z) == x, E(cp.sum_squares(MAP @ (z - x))) <= 0.004]


def intervals(z, x, row_data):
    return [x - 0.02 * row_data <= z, z <= x + 0.04 * row_data]


def error_bars(z, x, row_data):
    return [E(z) == x, E(cp.square(z - x)) <= 0.002 * row_data]


def huber(z, x):
    return [E(z) == x, E(cp.sum(cp.huber(z - x, 0.1))) <= 0.004]


ADVERSARIES = {
    "scaled norm": MeanNorm(0.03, scale=SCALE),
    "frozen norm": MeanNorm(0.03, scale=FROZEN),
    "frozen square": MeanSquare(0.004, scale=FROZEN),
    "frozen transport": Wasserstein(0.02, scale=FROZEN),
    "mapped square": Adversary(mapped),
    "ball": Ball(0.05),
    "scaled ball": Ball(0.04, scale=SCALE),
    "squared transport": Wasserstein(0.04, order=2),
    "cube": Ball(0.03, np.inf),
    "cube in a box": Ball(0.03, np.inf) & UNIT,
    "intervals": Adversary(intervals),
    "error bars": Adversary(error_bars),
    "square by entry": MeanSquare(0.004, scale="row_data"),
    "square in a box": MeanSquare(0.01) & UNIT,
    "transport in a box": Wasserstein(0.03, 1) & UNIT,
    "huber": Adversary(huber),
    "norm in a box": MeanNorm(0.03) & UNIT,
    "norm and square": MeanNorm(0.03) & MeanSquare(0.004),
    "ball and square": Ball(0.2) & MeanSquare(0.004),
}
BY_ENTRY = ("intervals", "error bars", "square by entry")


def instance(name, K, n=30):
    """Rows in the unit box, labels, and what else ``fit`` takes."""
    rng = np.random.default_rng([K, *name.encode()])
    X, y = blobs(rng, n, D, K, 1.0)
    X = (X - X.min(axis=0)) / np.ptp(X, axis=0)
    extra = {"sample_weight": rng.uniform(0.5, 2, n)}
    if name in BY_ENTRY:
        extra["row_data"] = rng.uniform(0.5, 2, X.shape) * (rng.random(X.shape) < 0.8)
    return X, y, extra


def assert_agree(model, other):
    a, b = model.certificate_, other.certificate_
    assert a.ok and b.ok
    assert max(a.lower, b.lower) <= min(a.upper, b.upper)


@pytest.mark.filterwarnings("ignore:.*Set alpha:UserWarning")
@pytest.mark.parametrize("K, alpha", [(2, 0.0), (3, 0.0), (3, 0.01)])
@pytest.mark.parametrize("name", ADVERSARIES)
def test_a_dedicated_solver_finds_the_compiled_optimum(name, K, alpha):
    X, y, extra = instance(name, K)
    direct, compiled = (
        adv.RobustSVC(ADVERSARIES[name], alpha=alpha, form=form).fit(X, y, **extra)
        for form in ("direct", "cone")
    )
    assert (direct.form_, compiled.form_) == ("direct", "cone")
    assert_agree(direct, compiled)


@pytest.mark.parametrize("layout", ["sparse", "dask"])
@pytest.mark.parametrize(
    "name", ["frozen norm", "scaled ball", "squared transport", "cube", "square in a box"]
)
def test_the_layout_of_the_rows_changes_nothing(name, layout):
    X, y, _ = instance(name, 3)
    X[X < 0.3] = 0.0
    held = sp.csr_array(X) if layout == "sparse" else da.from_array(X, (16, D))
    model = adv.RobustSVC(ADVERSARIES[name], form="direct")
    assert_agree(pickle.loads(pickle.dumps(model.fit(held, y))), model.fit(X, y))


@pytest.mark.parametrize("name", ["scaled ball", "cube", "intervals", "frozen norm"])
def test_the_log_loss_against_its_formula(name):
    X, y, extra = instance(name, 2)
    w, c, signs = cp.Variable(D), cp.Variable(), 2.0 * y - 1
    margins, penalty = cp.multiply(signs, X @ w + c), 0.01 / 2 * cp.sum_squares(w)
    if name == "scaled ball":
        margins -= 0.04 * cp.norm(cp.multiply(SCALE, w))
    elif name == "cube":
        margins -= 0.03 * cp.norm1(w)
    elif name == "intervals":
        bars = extra["row_data"]
        margins += cp.multiply(signs, 0.01 * bars @ w) - 0.03 * bars @ cp.abs(w)
    else:
        penalty += 0.03 / 2 * cp.norm(cp.multiply(FROZEN, w))
    shares = extra["sample_weight"] / extra["sample_weight"].sum()
    best = cp.Problem(cp.Minimize(shares @ cp.logistic(-margins) + penalty)).solve(cp.CLARABEL)
    model = adv.RobustLogisticRegression(ADVERSARIES[name], alpha=0.01).fit(X, y, **extra)
    assert model.certificate_.ok
    assert model.certificate_.lower - 1e-7 <= best <= model.certificate_.upper + 1e-7


def test_the_log_loss_refuses_a_ball_with_three_classes():
    X, y, _ = instance("ball", 3)
    with pytest.raises(adv.SpecError, match="two classes"):
        adv.RobustLogisticRegression(Ball(0.05)).fit(X, y)


@pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.RobustLogisticRegression])
def test_weights_that_diverge_on_a_frozen_column_are_reported(Estimator):
    X, y, _ = instance("frozen", 2)
    X[:, 0] = y * (np.arange(len(y)) % 2)  # it is one on half of a class, and zero elsewhere
    make = MeanSquare if Estimator is adv.RobustSVC else MeanNorm
    with pytest.warns(UserWarning, match="alpha"), warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        Estimator(make(0.01, scale=FROZEN)).fit(X, y)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Estimator(make(0.01, scale=FROZEN), alpha=1e-3).fit(X, y).certificate_.ok


def test_a_slow_conic_fit_says_so_first_and_names_the_constraint(monkeypatch):
    monkeypatch.setattr(training, "_QUICK_VARIABLES", 10)
    X, y, _ = instance("slow", 2)
    fourth = Adversary(lambda z, x: [E(z) == x, E(cp.sum(cp.power(z - x, 4))) <= 1e-4])
    with pytest.warns(UserWarning, match=r"(?i)power.*conic program") as caught:
        adv.RobustSVC(fourth).fit(X, y)
    assert caught[0].filename == __file__


def test_a_pooled_budget_is_shared_even_if_each_row_brings_its_own_part(monkeypatch):
    monkeypatch.setattr(training, "_INSTANT_VARIABLES", 0)
    X, y, _ = instance("pooled", 2)
    parts = np.where(y, 0.004, 0.0)
    shared = Adversary(
        lambda z, x, row_data: [E(cp.sum_squares(z - x) - row_data, pooled=True) <= 0]
    )
    same = Wasserstein(parts.mean() ** 0.5, order=2)
    assert_agree(adv.RobustSVC(shared).fit(X, y, row_data=parts), adv.RobustSVC(same).fit(X, y))


def test_a_huber_cost_that_is_always_zero_freezes_nothing(monkeypatch):
    monkeypatch.setattr(training, "_INSTANT_VARIABLES", 0)
    X, y, _ = instance("idle", 2)
    idle = Adversary(lambda z, x: [E(cp.sum(cp.huber(z - x, 0))) <= 0, cp.abs(z - x) <= 0.03])
    cube = adv.RobustSVC(Ball(0.03, np.inf)).fit(X + 100, y).certificate_
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        bounds = adv.RobustSVC(idle).fit(X + 100, y).certificate_
    assert bounds.lower <= cube.upper and cube.lower <= bounds.upper


@pytest.mark.parametrize("Estimator", [adv.RobustSVC, adv.RobustLogisticRegression])
def test_intervals_that_swamp_the_classes_leave_no_weights(Estimator):
    X, y, _ = instance("swamped", 2)
    model = Estimator(Ball(0.5, np.inf) & Box(-9, 9))
    model.set_params(**{"form": "direct"} if Estimator is adv.RobustSVC else {})
    with pytest.warns(UserWarning, match="W = 0 is optimal"):
        model.fit(X, y)
    assert model.certificate_.ok and not model.coef_.any()


def spoiled(owner, name, change):
    def plant(monkeypatch):
        true = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: change(true(*args)))

    return plant


def other_prices(factor):
    def change(duals):
        return duals and duals._replace(prices=tuple(factor * p for p in duals.prices))

    return spoiled(row_queries, "duals", change)


FAULTS = {
    "long pushes": spoiled(balancing, "_mixed_pushes", lambda pushes: 1.5 * pushes),
    "biased pushes": spoiled(balancing, "_mixed_pushes", lambda pushes: pushes + 0.01),
    "greedy masses": spoiled(balancing, "_mixed_masses", lambda masses: masses + 0.05),
    "low prices": other_prices(0.5),
    "negative prices": other_prices(-1.0),
    "no moves": spoiled(row_queries, "duals", lambda d: d and d._replace(moves=0 * d.moves)),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["error bars", "transport in a box", "ball and square"])
def test_a_fault_in_the_row_solver_gives_no_false_bound(name, fault, monkeypatch):
    X, y, extra = instance(name, 3, n=12)
    adversary, extra = ADVERSARIES[name], {"row_data": extra.get("row_data")}
    truth = adv.RobustSVC(adversary, form="cone").fit(X, y, **extra).certificate_
    FAULTS[fault](monkeypatch)
    model = adv.RobustSVC(adversary, form="direct", max_iter=25).fit(X, y, **extra)
    assert model.certificate_.lower <= truth.upper
    assert model.certificate_.upper >= adv.audit(model, adversary, X, y, **extra).certificate.lower
