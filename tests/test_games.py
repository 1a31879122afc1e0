"""Game dynamics, against closed forms, a linear program and the lecture's example."""

import numpy as np
import pytest
from scipy.optimize import linprog

from advsvm import SpecError, games

METHODS = ["gda", "optimistic", "extragradient"]
PAYOFF = np.random.default_rng(0).uniform(-1, 1, size=(5, 7))


def product(x, y):
    return y, x


def onto_simplex(v):
    descending = np.sort(v)[::-1]
    return np.maximum(v - np.max((np.cumsum(descending) - 1) / np.arange(1, len(v) + 1)), 0)


def play_matrix(method, step, steps, noise=0.0):
    rng = np.random.default_rng(1)

    def gradient(x, y):
        seen = PAYOFF + noise * rng.normal(size=PAYOFF.shape)
        return seen @ y, seen.T @ x

    def project(x, y):
        return onto_simplex(x), onto_simplex(y)

    x0, y0 = np.eye(5)[0], np.eye(7)[0]
    result = games.solve(gradient, x0, y0, method=method, step=step, steps=steps, project=project)
    assert not result.diverged
    return (PAYOFF @ result.y_mean).min(), (result.x_mean @ PAYOFF).max()


@pytest.fixture(scope="module")
def value():
    return linprog(
        np.r_[np.zeros(5), 1],
        np.c_[PAYOFF.T, -np.ones(7)],
        np.zeros(7),
        [np.r_[np.ones(5), 0]],
        [1],
        bounds=[(0, None)] * 5 + [(None, None)],
    ).fun


def test_plain_descent_ascent_spirals_away_on_xy():
    result = games.solve(product, 1.0, 0.0, method="gda", step=0.1, steps=200)
    radius = np.hypot(result.history.x, result.history.y)
    assert radius == pytest.approx(1.01 ** (np.arange(201) / 2))
    assert result.diverged and "optimistic" in result.reason and "DIVERGED" in repr(result)


@pytest.mark.parametrize("method", METHODS[1:])
def test_looking_ahead_converges_on_xy(method):
    result = games.solve(product, 1.0, 1.0, method=method, step=0.3, steps=600)
    assert np.hypot(result.x, result.y) < 1e-9
    assert not result.diverged and result.reason is None


@pytest.mark.parametrize(
    "method, path",
    [
        ("gda", [(0.5, 1.5), (-0.25, 1.75)]),
        ("optimistic", [(0.5, 1.5), (-0.5, 1.5)]),
        ("extragradient", [(0.25, 1.25), (-0.4375, 1.0625)]),
    ],
)
def test_two_steps_by_hand(method, path):
    result = games.solve(product, 1, 1, method=method, step=0.5, steps=2)
    assert list(zip(result.history.x, result.history.y)) == [(1, 1), *path]
    assert (result.x_mean, result.y_mean) == pytest.approx(np.mean(path, axis=0))


@pytest.mark.parametrize("steps", [100, 400, 1600])
def test_averages_reach_the_matrix_games_value_at_the_no_regret_rate(value, steps):
    """Regret is at most diameter * gradient * sqrt(steps), and the simplices have diameter 2."""
    speed = np.hypot(np.linalg.norm(PAYOFF, axis=0).max(), np.linalg.norm(PAYOFF, axis=1).max())
    lower, upper = play_matrix("gda", 2 / (speed * steps**0.5), steps)
    assert lower <= value <= upper
    assert upper - lower <= 2 * speed / steps**0.5


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("steps", [100, 1600])
def test_looking_ahead_improves_the_rate_to_one_over_steps(value, method, steps):
    step = 0.45 / np.linalg.norm(PAYOFF, 2)
    lower, upper = play_matrix(method, step, steps)
    assert lower <= value <= upper
    assert upper - lower <= 2 / (step * steps)


@pytest.mark.parametrize("method", METHODS)
def test_stochastic_gradients_with_a_falling_step(value, method):
    lower, upper = play_matrix(method, lambda t: 0.5 / (t + 1) ** 0.5, 3000, noise=0.5)
    assert lower <= value <= upper < lower + 0.05


@pytest.mark.parametrize("method", METHODS)
def test_the_lectures_lagrangian_as_a_game(method):
    def gradient(v, a):  # L = -6x - 8y + a(x² + y² - 1)
        return 2 * a * v - [6, 8], v @ v - 1

    result = games.solve(
        gradient,
        [0, 0],
        0,
        method=method,
        step=0.04,
        steps=1500,
        project=lambda v, a: (v, max(a, 0)),
    )
    assert result.x == pytest.approx([3 / 5, 4 / 5], abs=1e-6)
    assert result.y == pytest.approx(5, abs=1e-5)
    assert not result.diverged


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("error")
def test_a_blow_up_stops_early_with_finite_numbers(method):
    result = games.solve(product, 1.0, 1.0, method=method, step=5.0, steps=10_000)
    assert result.diverged and result.history.steps[-1] < 100
    assert np.isfinite([result.x, result.y, result.x_mean, result.y_mean]).all()
    broken = games.solve(lambda x, y: (1.0 if x > 0 else np.nan, 0.0), 1.0, 0.0, method=method)
    assert broken.diverged and "NaN" in broken.reason and np.isfinite(broken.x)


@pytest.mark.parametrize("step, steps", [(0.001, 1000), (0.01, 1000), (0.1, 20)])
def test_a_slow_spiral_far_from_the_origin_is_divergence(step, steps):
    def gradient(x, y):
        return y - 100, x - 100

    assert games.solve(gradient, 101, 100, method="gda", step=step, steps=steps).diverged
    assert not games.solve(gradient, 101, 100, step=step, steps=steps).diverged


def test_a_game_without_an_equilibrium_diverges():
    assert games.solve(lambda x, y: (1.0, -y), 0.0, 0.0).diverged


@pytest.mark.parametrize("target, step", [(1e15, 0.3), (1e6, 1e-4), (1e-9, 0.3)])
def test_a_journey_to_a_distant_equilibrium_is_not_divergence(target, step):
    assert not games.solve(lambda x, y: (x - target, -y), 0.0, 0.0, step=step).diverged


def test_shapes_are_kept_and_inputs_left_alone():
    def careless(x, y):
        x *= 2
        y *= -2
        return x, y

    x0, y0 = np.ones((2, 3)), np.ones(1)
    result = games.solve(careless, x0, y0, steps=300)
    assert (x0 == 1).all() and (y0 == 1).all()
    assert result.history.x.shape == (301, 2, 3) and result.y.shape == (1,)
    assert np.abs(result.x).max() < 1e-9


def test_a_long_history_is_thinned(monkeypatch):
    whole = games.solve(product, 1.0, 1.0, steps=10)
    monkeypatch.setattr(games, "_KEPT", 5)
    thinned = games.solve(product, 1.0, 1.0, steps=10).history
    assert thinned.steps.tolist() == [0, 4, 8, 10]
    assert (thinned.x == whole.history.x[thinned.steps]).all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"method": "adam"}, "method must be one of"),
        ({"step": 0}, "step must be"),
        ({"step": "fast"}, "step must be"),
        ({"step": lambda t: 1 - t / 2}, "at step 2"),
        ({"steps": 2.5}, "steps must be"),
        ({"x0": np.nan}, "finite"),
        ({"x0": {"w": 1}}, "Flatten"),
        ({"y0": 1j}, "real number"),
        ({"gradient": None}, "functions"),
        ({"gradient": lambda x, y: x}, "pair"),
        ({"gradient": lambda x, y: ([x, x], y)}, "shapes"),
        ({"project": lambda x, y: None}, "project.*pair"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(SpecError, match=message):
        games.solve(**{"gradient": product, "x0": 1.0, "y0": 1.0, **change})
