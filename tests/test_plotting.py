"""What is drawn is read back from the axes, and compared with closed forms."""

import importlib
import pickle
import sys

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.svm import SVC, LinearSVC

import advsvm as adv
from advsvm import games, plotting

W = np.array([[1, 0], [-1, 1], [0, -2.0]])
X, Y = np.array([[-2.0, 0], [-1, 1], [1, 0], [2, 1]]), np.array(["no", "no", "yes", "yes"])


@pytest.fixture(autouse=True)
def figures():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def drawn(ax):
    """The points of each labelled line and scatter."""
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    return lines | {dots.get_label(): np.array(dots.get_offsets()) for dots in ax.collections}


def short_fall(z):
    return cp.pos(1 - z)


@pytest.mark.parametrize("unit, x", [(1, 0), (1e-6, 0), (1e5, 1e9)])
def test_the_parabola_is_the_known_one(unit, x):
    r = adv.worst_case(lambda z: short_fall((z - x) / unit), adv.MeanSquare(3 * unit**2), x)
    parts = drawn(plotting.distribution(r))
    z = (parts["loss"][:, 0] - x) / unit
    assert parts["loss"][:, 1] == pytest.approx(np.maximum(1 - z, 0), abs=1e-8)
    assert parts["bounding function"][:, 1] == pytest.approx((z - 3) ** 2 / 8, abs=1e-8)
    atoms = (parts["worst-case mass"] - [x, 0]) / [unit, 1]
    assert atoms == pytest.approx(np.array([[-1, 2], [3, 0]]), abs=1e-8)


@pytest.mark.parametrize(
    "loss, adversary, x",
    [
        (adv.probability(lambda z: [z >= 3], lambda z: [z <= -3]), adv.MeanSquare(4), 0),
        (adv.multiclass_hinge(W, 0), adv.MeanSquare(3), [0.5, 0.2]),
        (adv.multiclass_hinge(W, 0), adv.MeanSquare(0.3) & adv.Box(0, 1), [0.8, 0.3]),
        (adv.multiclass_hinge(np.eye(5, 9), 0), adv.Covariance(np.eye(9)), np.zeros(9)),
        (adv.hinge([1, 2], 1), adv.Ball(0.3), [0.5, 0.2]),
        (adv.hinge([2, 1], [1, 1, -1]), adv.Wasserstein(0.3), [[1, 1], [0.5, -1], [-1, 0.5]]),
    ],
)
def test_the_bound_tops_the_loss_and_touches_it_at_the_atoms(loss, adversary, x):
    r = adv.worst_case(loss, adversary, x)
    for row, found in enumerate(r.distributions):
        parts = drawn(plotting.distribution(r, row))
        (grid, below), above = parts["loss"].T, parts["bounding function"][:, 1]
        places, heights = parts["worst-case mass"].T
        assert np.nanmin(above - below) > -1e-5
        assert found.weights @ heights == pytest.approx(r.values[row], abs=1e-5)
        gaps = above[np.searchsorted(grid, places)] - heights
        assert found.weights @ np.abs(gaps) < 1e-5


def test_a_fleeing_atom_is_drawn_just_past_the_kink():
    r = adv.worst_case(short_fall, adv.MeanNorm(0.1), 3)
    assert r.distribution.points.min() < -1e4
    ax = plotting.distribution(r)
    assert -10 < ax.get_xlim()[0] < drawn(ax)["far out this way"][0, 0] < 1


def test_the_bound_stops_at_the_support():
    r = adv.worst_case(lambda z: cp.pos(z - 3), adv.MeanSquare(16) & adv.Box(0, np.inf), 10)
    z, above = drawn(plotting.distribution(r))["bounding function"].T
    assert z.min() < -1 and (np.isnan(above) == (z < 0)).all()


def test_an_unbounded_case_has_no_bounding_function():
    with pytest.warns(adv.UncertifiedWarning):
        r = adv.worst_case(short_fall, adv.Adversary(lambda z, x: [adv.E(z) == x]), 0)
    assert "bounding function" not in drawn(plotting.distribution(r))


@pytest.mark.parametrize("data", [X, pd.DataFrame(X, columns=["width", "height"])])
@pytest.mark.filterwarnings("error:X does not have valid feature names")
def test_the_regions_are_the_models_and_the_moves_the_adversarys(data):
    model = LinearSVC().fit(data, Y)
    r = adv.audit(model, adv.MeanSquare(0.5), data, Y)
    ax = plotting.boundary(model, data, Y, r)
    regions = [c.get_paths()[0] for c in ax.collections if hasattr(c, "levels")]
    assert [region.contains_points(X).tolist() for region in regions] == [
        (label == Y).tolist() for label in ("no", "yes")
    ]
    moves = [[x, point] for x, found in zip(X, r.distributions) for point in found.points]
    assert np.array(ax.collections[-2].get_segments()) == pytest.approx(np.array(moves))


def test_fleeing_moves_are_cut_to_the_mean_distance():
    model = LinearSVC().fit(X, Y)
    ax = plotting.boundary(model, X, Y, adv.audit(model, adv.MeanNorm(0.25), X, Y))
    lengths = np.linalg.norm(np.diff(ax.collections[-2].get_segments(), axis=1), axis=2)
    assert lengths.max() == pytest.approx(0.25, rel=1e-4)


def test_any_classifier_draws_on_the_axes_given():
    ax = plt.subplots()[1]
    assert plotting.boundary(SVC().fit(X, Y), X, Y, ax=ax) is ax
    assert drawn(ax)["yes"].tolist() == X[2:].tolist() and len(plt.get_fignums()) == 1


@pytest.mark.parametrize("adversary", [adv.MeanNorm(0.1), adv.Ball(1.2)])
def test_the_bounds_end_at_the_certificate(adversary):
    model = adv.RobustSVC(adversary).fit(X, Y)
    upper, lower = (line.get_ydata() for line in plotting.bounds(model).lines)
    proof = model.certificate_
    assert (lower[-1], upper[-1]) == pytest.approx((proof.lower, proof.upper), abs=1e-6)
    gaps = plotting.bounds(model, gap=True).lines[0].get_ydata()
    assert gaps == pytest.approx(np.maximum(upper - lower, 0), abs=1e-15)


def test_descent_ascent_spirals_out():
    game = games.solve(lambda x, y: (y, x), [0, 1.0], [0, 0.0], method="gda", step=0.1, steps=9)
    ax = plotting.trajectory(game, 1, 1, label="gda")
    assert np.hypot(*drawn(ax)["gda"].T) == pytest.approx(1.01 ** (np.arange(10) / 2))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x[1]", "y[1]")


def test_bad_input_is_explained_and_opens_no_figure():
    r, model = adv.worst_case(short_fall, adv.MeanSquare(3), 0), LinearSVC().fit(X, Y)
    for call, words in [
        (lambda: plotting.distribution(pickle.loads(pickle.dumps(r))), "pickled"),
        (lambda: plotting.distribution(r.distribution), "result of worst_case"),
        (lambda: plotting.distribution(r, margin=-1), "margin"),
        (lambda: plotting.boundary(model, np.c_[X, X], Y), "plane"),
        (lambda: plotting.boundary(model, X, Y, r), "these 4 rows"),
        (lambda: plotting.boundary(LinearSVC(), X, Y), "fitted"),
        (lambda: plotting.bounds(model), "no history_"),
        (lambda: plotting.trajectory(r), "games.solve"),
    ]:
        with pytest.raises(adv.SpecError, match=words):
            call()
    assert not plt.get_fignums()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        importlib.reload(plotting)


@pytest.mark.parametrize("size", [(4, 3), (6.4, 4.8)])
@pytest.mark.parametrize("region", [lambda z: [z >= 5], lambda z: [cp.abs(z - 2) >= 1.5]])
def test_the_legend_covers_no_curve(region, size):
    result = adv.worst_case(adv.probability(region), adv.MeanSquare(1) & adv.Box(0, 9), 2)
    ax = plotting.distribution(result, ax=plt.subplots(figsize=size, layout="constrained")[1])
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert not any(legend.count_contains(ax.transData.transform(c.get_xydata())) for c in ax.lines)


@pytest.mark.parametrize("library", [pd, pl])
def test_axes_bear_the_names_of_the_columns_as_text(library):
    table = library.DataFrame({"$a_{$": X[:, 0], "b": X[:, 1]})
    model = adv.RobustSVC(adv.MeanSquare(0.1)).fit(table, Y)
    result = adv.audit(model, adv.MeanSquare(0.1, scale={"$a_{$": 1}), table, Y)
    assert plotting.distribution(result).get_xlabel().endswith("in $a_{$")
    ax = plotting.boundary(model, table, Y, result)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$a_{$", "b")
