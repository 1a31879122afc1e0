"""The trainers against published optima and independent programs."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn import datasets
from sklearn.preprocessing import scale
from trainers.programs import Instance, assert_certified, assert_optimal, blobs, draw

from advsvm.spec.family import Family
from advsvm.trainers import descent, steps
from advsvm.trainers.families.choice import objective_for
from advsvm.trainers.objective import Setting
from advsvm.trainers.passes import Frame
from advsvm.trainers.rows import MemoryRows
from advsvm.trainers.simplex import worst_weights
from advsvm.trainers.smoothing import Smoothing
from advsvm.trainers.space import Space
from advsvm.trainers.steps import exact_inverse

KNOWN = {  # on iris, wine, breast cancer and digits, each good to 2e-6
    ("square", 0.5): (0.5283318, 0.2519173, 0.1894405, 0.7185687),
    ("square", 0.01): (0.0992528, 0.0123362, 0.0524525, 0.1024673),
    ("norm", 0.1): (0.2772127, 0.1062322, 0.1274058, 0.2876764),
    ("norm", 0.01): (0.0844042, 0.0130492, 0.0536630, 0.0604474),
}
FIRST_MOMENTS = [
    (kind, p, loss)
    for kind, powers in [("norm", (1, 4 / 3, 2, 3, np.inf)), ("wasserstein", (1, 2, np.inf))]
    for p in powers
    for loss in ("hinge", "log")
]
FAMILIES = [*FIRST_MOMENTS, ("square", 2, "hinge"), ("covariance", 2, "hinge")]


@pytest.mark.parametrize("key", KNOWN)
def test_known_optima(key):
    for name, value in zip(("iris", "wine", "breast_cancer", "digits"), KNOWN[key]):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        fit = Instance(X / 16 if name == "digits" else scale(X), y, Family(*key)).fit()
        assert_certified(fit)
        assert fit.upper == pytest.approx(value, abs=2e-6)


@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_random_instances(case):
    for seed in range(2 if case in FIRST_MOMENTS else 4):
        instance = draw([seed, FAMILIES.index(case)], *case)
        assert_optimal(instance, instance.fit())


@pytest.mark.parametrize("model", [steps.DIAGONAL, steps.KRONECKER])
@pytest.mark.parametrize("case", [*FAMILIES[::3], *FAMILIES[-2:]], ids=str)
def test_matrix_free_steps(case, model, monkeypatch):
    costs = [1.0, 1.0 if model == steps.KRONECKER else np.inf, np.inf]
    monkeypatch.setattr(steps, "_costs", lambda *_: costs)
    instance = draw([7, FAMILIES.index(case)], *case)
    assert_optimal(instance, instance.fit())


@pytest.mark.parametrize("case", FIRST_MOMENTS[::2] + FIRST_MOMENTS[1::8], ids=str)
def test_barrier(case, monkeypatch):
    monkeypatch.setattr(descent, "PATIENCE", 1)
    instance = draw([8, FAMILIES.index(case)], *case)
    assert_optimal(instance, instance.fit())


@pytest.mark.parametrize("matrix", [None, np.array([[1.0, 0.3], [0.3, 0.5]])])
def test_the_hessian_behind_a_barrier_is_exact(matrix):
    rng = np.random.default_rng(0)
    rows = MemoryRows(*blobs(rng, 15, 2, 4), 4, rng.exponential(size=15), rng.random(15))
    space, V = Space(rows, True), rng.normal(size=(4, 3))
    frame = Frame(4, 1.0, None, space.shift, space.total, 0.5, space.design)
    setting = Setting(rows, space, frame, False, 0.0, 1e-6)
    family = Family("square" if matrix is None else "covariance", 0.5, 2, matrix)
    objective = objective_for(setting, family)
    objective.smooth(Smoothing(barrier=0.1), None)
    point = objective.evaluate(V)
    step = 1e-6 * exact_inverse(objective, point, 1e-10)(point.gradient)
    change = objective.evaluate(V + step).gradient - objective.evaluate(V - step).gradient
    np.testing.assert_allclose(change / 2e-6, point.gradient, atol=1e-6)


@pytest.mark.parametrize("case", FAMILIES[::4] + FAMILIES[-1:], ids=str)
def test_bounds_hold_when_stopped_early(case):
    X, y = blobs(np.random.default_rng(0), 12, 2, 3, spread=1.0)
    family = Family(case[0], 0.1, case[1], np.diag([1.0, 0.3]) if "covariance" in case else None)
    instance, seen = Instance(X, y, family, loss=case[2]), []
    final = instance.fit(callback=lambda *bounds: seen.append(bounds), watched=True)
    best = assert_optimal(instance, final)
    _, lowers, uppers = np.transpose(seen)
    assert np.all(np.diff(lowers) >= 0) and np.all(np.diff(uppers) <= 0)
    assert len(set(lowers)) > 2 and lowers.max() <= best + 1e-8 <= uppers.min() + 2e-8
    early = instance.fit(max_iter=2)
    assert early.n_iter == 2 and early.lower <= best < early.upper - 1e-5
    assert instance.program(early) <= early.upper + 1e-7
    if case[0] != "norm":  # whose bound takes the origin for the centre of the weights
        assert early.upper == pytest.approx(instance.program(early), abs=1e-7)


@pytest.mark.parametrize("pieces, d", [(2, 1), (4, 1), (5, 2), (6, 8)])
def test_worst_weights(pieces, d):
    rng = np.random.default_rng(pieces)
    A, scores = rng.normal(size=(6, pieces, d)), rng.normal(size=(6, pieces))
    D, sigma = np.sum((A[:, :, None] - A[:, None]) ** 2, axis=3), np.geomspace(1e-3, 1e2, 6)
    for p, s, E in zip(worst_weights(scores, D, sigma), scores, sigma[:, None, None] * D):

        def loss(root, s=s, E=E):
            p = root**2 / (root @ root)
            return -(p @ s + np.sqrt(p @ E @ p / 2))

        assert p.min() >= 0 and p.sum() == pytest.approx(1)
        assert loss(np.sqrt(p)) <= minimize(loss, np.ones(pieces), tol=1e-12).fun + 1e-12
