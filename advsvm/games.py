"""Two-player zero-sum games, ``min_x max_y L(x, y)``, solved by simultaneous gradient steps."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from advsvm.display import Report
from advsvm.errors import SpecError
from advsvm.spec.arguments import check_choice, check_count

__all__ = ["GameResult", "History", "solve"]

_KEPT = 10_000_000  # numbers in a history, at most
_ESCAPE = 1e12  # growth at which a run is stopped
_PARTS = 4  # of a run, compared to see whether it keeps growing
_GROWTH = 1.1  # a run is leaving if each part goes this much further, which an orbit does not
_SAME_SPEED = 1 - 1e-9  # a constant speed may fall to this share of itself by rounding


class History(NamedTuple):
    """The path of a game: ``x[i]`` and ``y[i]`` are the players after ``steps[i]`` steps."""

    x: np.ndarray
    y: np.ndarray
    steps: np.ndarray


@dataclass(frozen=True, repr=False)
class GameResult(Report):
    """Where a game ended. It is a record of the run, not a certificate.

    Attributes
    ----------
    x, y : ndarray
        The last iterates, shaped like ``x0`` and ``y0``.
    x_mean, y_mean : ndarray
        The averages of the iterates, weighted by step size. In a convex-concave game on bounded
        sets, they approach an equilibrium even where the iterates circle it.
    history : History
        The start and every iterate; evenly spaced ones if that would pass ten million numbers.
    diverged : bool
        Whether the iterates ran away. False does not mean that they converged.
    reason : str or None
        If they diverged, how, and what to try.
    """

    x: np.ndarray
    y: np.ndarray
    x_mean: np.ndarray
    y_mean: np.ndarray
    history: History
    diverged: bool
    reason: str | None

    def _report(self) -> tuple[str, dict[str, object]]:
        fields: dict[str, object] = {
            name: np.array2string(getattr(self, name), precision=6, threshold=12)
            for name in ("x", "y", "x_mean", "y_mean")
        }
        fields.update({"reason": self.reason} if self.reason else {})
        outcome = "DIVERGED" if self.diverged else "stopped"
        return f"Game: {outcome} after {self.history.steps[-1]} steps", fields


class _Game:
    """Both players as one vector ``z``, which moves against the field ``(∂L/∂x, -∂L/∂y)``."""

    def __init__(
        self, gradient: Callable, project: Callable | None, x0: ArrayLike, y0: ArrayLike
    ) -> None:
        self._gradient, self._project = gradient, project
        x, y = _numbers(x0, "x0"), _numbers(y0, "y0")
        self._shapes, self._cut = (x.shape, y.shape), x.size
        self.start = self.project(np.concatenate([x.ravel(), y.ravel()]))
        if not (self.start.size and np.isfinite(self.start).all()):
            raise SpecError("x0 and y0 must hold finite numbers, and still do once projected.")

    def split(self, z: np.ndarray) -> tuple[Any, Any]:
        """New arrays for the two players, after any leading axes of ``z``."""
        x, y = z[..., : self._cut].copy(), z[..., self._cut :].copy()
        lead = z.shape[:-1]
        return x.reshape(lead + self._shapes[0])[()], y.reshape(lead + self._shapes[1])[()]

    def field(self, z: np.ndarray) -> np.ndarray:
        field = self._call(self._gradient, "gradient", z)
        field[self._cut :] *= -1
        return field

    def project(self, z: np.ndarray) -> np.ndarray:
        return z if self._project is None else self._call(self._project, "project", z)

    def _call(self, function: Callable, name: str, z: np.ndarray) -> np.ndarray:
        if not np.isfinite(z).all():  # the caller finds out; the user's function need not cope
            return z.copy()
        pair = function(*self.split(z))
        try:
            first, second = pair
        except (TypeError, ValueError) as error:
            raise SpecError(f"{name}(x, y) must return a pair, one entry per player.") from error
        x, y = (_numbers(part, f"What {name}(x, y) returns") for part in (first, second))
        if (x.shape, y.shape) != self._shapes:
            raise SpecError(
                f"{name}(x, y) returned shapes {x.shape} and {y.shape}, but x0 and y0 have shapes "
                f"{self._shapes[0]} and {self._shapes[1]}."
            )
        return np.concatenate([x.ravel(), y.ravel()])


# A method gives the direction of a step, from the field now and the field one step ago.
_METHODS: dict[str, Callable] = {
    "gda": lambda game, z, step, now, before: now,
    "optimistic": lambda game, z, step, now, before: 2 * now - before,
    "extragradient": lambda game, z, step, now, before: game.field(game.project(z - step * now)),
}


def solve(
    gradient: Callable,
    x0: ArrayLike,
    y0: ArrayLike,
    *,
    method: str = "optimistic",
    step: float | Callable[[int], float] = 0.1,
    steps: int = 1000,
    project: Callable | None = None,
) -> GameResult:
    """Play ``min_x max_y L(x, y)``: ``x`` descends while ``y`` ascends.

    With ``z = (x, y)``, the field ``F = (∂L/∂x, -∂L/∂y)`` and the projection ``P``, a step is

    - ``"gda"``: ``P(z - step·F(z))``, plain descent-ascent;
    - ``"optimistic"``: ``P(z - step·(2F(z) - F(previous z)))``;
    - ``"extragradient"``: ``P(z - step·F(P(z - step·F(z))))``, at two gradients a step.

    In a convex-concave game with an equilibrium, where ``F`` has the Lipschitz constant ``K``,
    the last two converge for ``step < 1/(2K)`` and ``step < 1/K``.

    Parameters
    ----------
    gradient : callable
        ``gradient(x, y)`` returns ``(∂L/∂x, ∂L/∂y)``. It may be random, as on a mini-batch.
    x0, y0 : number or array of any shape
        The start. They are not changed.
    method : {"optimistic", "gda", "extragradient"}
    step : float or callable
        The step size, or a function from the step's number (0, 1, ...) to it.
    steps : int
        How many steps to take. A run that blows up stops early.
    project : callable, optional
        ``project(x, y)`` returns the nearest feasible pair.

    Returns
    -------
    GameResult
        With ``x``, ``y``, ``x_mean``, ``y_mean``, ``history``, ``diverged`` and ``reason``.

    Examples
    --------
    >>> from advsvm import games
    >>> def product(x, y):  # L = xy
    ...     return y, x
    >>> games.solve(product, 1.0, 1.0, method="gda").diverged
    True
    >>> bool(abs(games.solve(product, 1.0, 1.0, step=0.3).x) < 1e-9)
    True
    """
    _check(gradient, project, method, steps)
    game = _Game(gradient, project, x0, y0)
    z, before, mean, elapsed = game.start, None, game.start, 0.0
    stride = -(-steps * z.size // _KEPT)
    path, distances, speeds, reason = {0: z}, [], [], None
    for count in range(steps):
        size, now = _step_size(step, count), game.field(z)
        with np.errstate(over="ignore", invalid="ignore"):
            direction = _METHODS[method](game, z, size, now, now if before is None else before)
            moved = game.project(z - size * direction)
            distances.append(_length(moved - game.start))
            speeds.append(_length(moved - z) / size)
        if not np.isfinite(distances[-1]):
            reason = f"Step {count + 1} gave NaN or infinity."
            break
        z, before, elapsed = moved, now, elapsed + size
        mean = mean + size / elapsed * (z - mean)
        if len(path) > 1 and count % stride:  # the latest iterate is always kept, until the next
            del path[count]
        path[count + 1] = z
        if distances[-1] > _ESCAPE * max(1, distances[0]):
            reason = f"The iterates went {distances[-1]:.1e} from the start in {count + 1} steps."
            break
    reason = reason or _steady_growth(distances, speeds)
    if reason:
        other = ' method="optimistic",' if method == "gda" else ""
        reason += f" Try{other} a smaller step or a projection; or the game has no equilibrium."
    history = History(*game.split(np.array(list(path.values()))), np.array(list(path)))
    return GameResult(*game.split(z), *game.split(mean), history, reason is not None, reason)


def _steady_growth(distances: list[float], speeds: list[float]) -> str | None:
    """Report a run that keeps speeding up, or keeps leaving its start and never slows down.

    A journey to a distant equilibrium also leaves its start, but it slows down.
    """
    if len(speeds) < 2 * _PARTS:
        return None
    far = np.array([part.max() for part in np.array_split(np.array(distances), _PARTS)])
    parts = np.array_split(np.array(speeds), _PARTS)
    fast = np.array([part.mean() for part in parts])
    speeding = all(later.min() > earlier.max() for earlier, later in pairwise(parts))
    leaving = (far[1:] > _GROWTH * far[:-1]).all() and (fast[1:] >= _SAME_SPEED * fast[:-1]).all()
    if speeding or leaving:
        return f"The iterates went {far.max():.3g} from the start, and never slowed down."
    return None


def _check(gradient: object, project: object, method: object, steps: object) -> None:
    if not (callable(gradient) and (project is None or callable(project))):
        raise SpecError("gradient, and project if given, must be functions of (x, y).")
    check_choice("method", method, tuple(_METHODS))
    check_count("steps", steps)


def _step_size(step: float | Callable[[int], float], count: int) -> float:
    size = np.asarray(step(count) if callable(step) else step)[()]
    if not (isinstance(size, Real) and 0 < float(size) < np.inf):
        raise SpecError(f"step must be a positive number, but at step {count} it is {size}.")
    return float(size)


def _numbers(value: ArrayLike, name: str) -> np.ndarray:
    try:
        return np.asarray(value).astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"{name} must be a real number or one array per player. Flatten nested parameters "
            "first, for instance with jax.flatten_util.ravel_pytree."
        ) from error


def _length(z: np.ndarray) -> float:
    return float(np.linalg.norm(z))
