"""Pictures of results. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np

from advsvm.audits.layouts import Layout
from advsvm.errors import SpecError, needs_extra
from advsvm.spec.arrays import as_floats
from advsvm.spec.frames import Axis, columns_of
from advsvm.spec.labels import order_of

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import MaxNLocator

__all__ = ["boundary", "bounds", "distribution", "trajectory"]

_LIGHT = 1e-3  # where a supremum is only approached, the atoms with less mass are those that flee
_BELOW, _ABOVE = 0.13, 0.25  # shares of the height that are kept clear, for masses and the legend
_NAMED = 3  # coordinates in the name of an axis, at most
_STILL = 1e-3  # a coordinate with this share of the atoms' widest spread is not named there
_LABELLED = 12  # atoms, at most
_BELOW_MARKER = (0, -21)  # in points, so that a label clears the largest marker
_LEAST_AREA, _AREA_PER_MASS = 30, 270  # of a marker, so that a light atom is still seen
_LEAST_END_AREA, _END_AREA_PER_MASS = 3, 60  # the same in the plane, where atoms are many
_FRAMED = 0.02  # a lighter atom may lie outside the plane's view, lest it squeeze the rows
_PADDING = 0.08  # of that view, on each side
_PLANE_GRID, _CURVE_GRID = 300, 601  # points along an axis: about one for every pixel or two
_MEAN_MOVES, _PAST = 3, 1.5
"""An atom that flees is drawn at so many mean moves, or so far past any other atom and kink."""

_KINK_GRID, _KINK = 80, 1e-3  # points on its way, and the relative change of slope that is a kink
_LONE_WIDTHS = 4  # typical widths stand in for the distance between the atoms, if there is one atom
_LABEL: dict[str, Any] = {
    "textcoords": "offset points",
    "ha": "center",
    "color": "C3",
    "bbox": {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
}


def distribution(result: Any, row: int = 0, *, margin: float = 0.3, ax: Axes | None = None) -> Axes:
    """Draw a worst-case distribution on its loss, under the dual's bounding function.

    The bounding function lies above the loss on the support, and touches it at the atoms: that is
    the proof of optimality. An atom's area shows its mass. Where the supremum is not attained,
    the light atoms are far out of view, and triangles stand in for them. In more than one
    dimension, the horizontal axis is the distance along straight lines from atom to atom.

    Parameters
    ----------
    result : what `worst_case` or `audit` returned
    row : int
    margin : float
        How far to draw beyond the outer atoms, as a share of the distance between them.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> ax = distribution(adv.worst_case(lambda z: cp.pos(1 - z), adv.MeanSquare(3), 0))
    >>> [text.get_text() for text in ax.texts]
    ['0.75', '0.25']
    """
    points, weights, far = _atoms(result, row)
    if result._curves is None:
        raise SpecError(
            "This result no longer holds its loss, because it was pickled or came from Dask. Call "
            "worst_case or audit again, here, on the row that you want to draw."
        )
    if not 0 <= margin < np.inf:
        raise SpecError(f"margin must be a non-negative number, but it is {margin!r}.")
    row = range(len(result.values))[row]
    shown, width = _in_view(points, weights, far, lambda at: result._curves(row, at)[0])
    places, grid, path = _path(shown, width, margin)
    (loss, above), heights = result._curves(row, path), result._curves(row, shown)[0]

    ax = _axes(ax)
    ax.plot(grid, loss, color="0.15", label="loss")
    if np.isfinite(above).any():
        ax.plot(grid, above, "--", color="C0", label="bounding function")
    if np.isfinite(result.value) and np.isnan(above).any():
        band: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "color": "0.92", "zorder": 0}
        ax.fill_between(grid, 0, 1, where=np.isnan(above), label="outside the support", **band)
    for part, marker, label in ((~far, "o", "worst-case mass"), (far, "^", "far out this way")):
        if part.any():
            sizes = _LEAST_AREA + _AREA_PER_MASS * weights[part]
            ax.scatter(
                places[part], heights[part], sizes, "C3", marker=marker, label=label, zorder=3
            )
    for k in np.argsort(-weights)[:_LABELLED]:
        mass = f"{weights[k]:.0e}" if far[k] else f"{weights[k]:.3g}"
        ax.annotate(mass, (places[k], heights[k]), _BELOW_MARKER, **_LABEL)
    ax.margins(x=0.02)
    low, high = ax.dataLim.intervaly
    span = (high - low or 1.0) / (1 - _BELOW - _ABOVE)
    ax.set_ylim(low - _BELOW * span, low + (1 - _BELOW) * span)
    ax.set_xlabel(_path_name(points, result._labels.columns), parse_math=False)
    ax.legend(loc="upper center", ncols=2, fontsize="small", frameon=False, markerscale=0.6)
    return ax


def boundary(model: Any, X: Any, y: Any, result: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw a classifier's regions in the plane, the rows, and where the adversary moves them.

    Each row is joined to the atoms of its worst-case distribution, whose areas show their masses.
    A move to a light atom far out of view is dotted, and cut to the row's mean distance moved.

    Parameters
    ----------
    model : any fitted classifier of two features
    X : array or DataFrame of shape (n, 2)
    y : array of shape (n,)
    result : what `audit` or `worst_case` returned for these rows, optional
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import advsvm as adv
    >>> X, y, noise = [[0, 0], [1, 0], [2, 2], [3, 1]], list("aabb"), adv.MeanSquare(0.1)
    >>> model = adv.RobustSVC(noise).fit(X, y)
    >>> ax = boundary(model, X, y, adv.audit(model, noise, X, y))
    """
    rows, y, names = as_floats(X, "X"), np.asarray(y), columns_of(X, "X")
    if rows.ndim != 2 or rows.shape[1] != 2 or y.shape != rows.shape[:1]:
        raise SpecError(
            f"boundary draws a plane, so X must be (n, 2) and y (n,), not {rows.shape} and "
            f"{y.shape}. Fit a model on two features, or use distribution(result, row)."
        )
    if not hasattr(model, "classes_"):
        raise SpecError(f"boundary needs a fitted classifier, not {model!r:.80}. Call fit first.")
    classes = np.union1d(y, model.classes_)
    colours = np.array([f"C{k}" for k in np.searchsorted(classes, y)])
    owner, ends, weights, far = _moves(rows, names, result)
    both = np.r_[rows, ends[weights > _FRAMED]]
    pad = _PADDING * np.where(np.ptp(both, axis=0) > 0, np.ptp(both, axis=0), 1)
    low, high = both.min(axis=0) - pad, both.max(axis=0) + pad
    u, v = np.meshgrid(*np.linspace(low, high, _PLANE_GRID).T)
    predicted = model.predict(Layout.of(X).holding(np.c_[u.ravel(), v.ravel()]))

    ax = _axes(ax)
    for k, label in enumerate(classes):
        region = 1.0 * (predicted == label).reshape(u.shape)
        ax.contourf(u, v, region, [0.5, 1.5], colors=f"C{k}", alpha=0.12)
        own = rows[y == label]
        ax.scatter(own[:, 0], own[:, 1], 24, f"C{k}", edgecolors="k", label=str(label), zorder=3)
    if result is not None:
        lines = list(np.stack([rows[owner], ends], axis=1))
        styles: list[Any] = [":" if flees else "-" for flees in far]
        ax.add_collection(LineCollection(lines, colors=colours[owner], linestyles=styles, lw=0.7))
        near, sizes = ends[~far], _LEAST_END_AREA + _END_AREA_PER_MASS * weights[~far]
        ax.scatter(near[:, 0], near[:, 1], sizes, colours[owner[~far]], alpha=0.5, lw=0)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    if names is not None:
        ax.set_xlabel(str(names[0]), parse_math=False)
        ax.set_ylabel(str(names[1]), parse_math=False)
    for text in ax.legend().get_texts():
        text.set_parse_math(False)
    return ax


def bounds(model: Any, *, gap: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the lower and upper bounds of a fit, iteration by iteration.

    Parameters
    ----------
    model : a fitted `RobustSVC` or `RobustLogisticRegression`
        Fit it with ``verbose=True``, or the lower bound is computed only near the end.
    gap : bool
        Draw their difference instead, on a logarithmic scale.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import advsvm as adv
    >>> model = adv.RobustSVC(adv.MeanNorm(0.1)).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> bounds(model, gap=True).get_yscale()
    'log'
    """
    if not hasattr(model, "history_"):
        raise SpecError(
            f"{type(model).__name__} has no history_. Pass a fitted RobustSVC or "
            "RobustLogisticRegression: a search's best_estimator_, or a pipeline's last step."
        )
    final = [[model.certificate_.lower, model.certificate_.upper]]
    lower, upper = np.transpose(model.history_ if len(model.history_) else final)
    steps, ax = np.arange(1, len(lower) + 1), _axes(ax)
    if gap:
        ax.semilogy(steps, np.maximum(upper - lower, np.finfo(float).eps), ".-")
    else:
        ax.fill_between(steps, lower, upper, color="0.92")
        ax.plot(steps, upper, ".-", color="C0", label="upper: this model's objective")
        ax.plot(steps, lower, ".-", color="C3", label="lower: no model does better")
        ax.legend(frameon=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="iteration", ylabel="gap" if gap else "worst-case loss")
    return ax


def trajectory(game: Any, i: int = 0, j: int = 0, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the path of a game, from a ring at its start to a dot at its end.

    Parameters
    ----------
    game : what `advsvm.games.solve` returned
    i, j : int
        Which entry of the flattened ``x``, and which of ``y``.
    ax : matplotlib.axes.Axes, optional
    **style
        Passed to ``ax.plot``, such as ``label`` or ``color``.

    Examples
    --------
    >>> from advsvm import games
    >>> game = games.solve(lambda x, y: (y, x), 1.0, 1.0, step=0.3)
    >>> trajectory(game, label="optimistic").get_xlabel()
    'x'
    """
    if not hasattr(game, "history"):
        raise SpecError(f"trajectory needs the result of games.solve, not {type(game).__name__}.")
    x, y = (path.reshape(len(path), -1) for path in game.history[:2])
    names = [
        f"{name}[{k}]" if p.shape[1] > 1 else name for name, k, p in (("x", i, x), ("y", j, y))
    ]
    x, y, ax = x[:, i], y[:, j], _axes(ax)
    colour = ax.plot(x, y, **style)[0].get_color()
    ax.scatter(x[[0, -1]], y[[0, -1]], facecolors=["white", colour], edgecolors=colour, zorder=3)
    ax.set(xlabel=names[0], ylabel=names[1])
    if "label" in style:
        ax.legend()
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _path_name(points: np.ndarray, columns: Axis) -> str:
    """What the horizontal axis measures, with the coordinates in which the atoms differ most."""
    if points.shape[1] == 1:
        return str(columns[0]) if columns else "xbar"
    spread, name = np.ptp(points, axis=0), "distance along a path through the atoms"
    moved = [j for j in np.argsort(-spread, kind="stable") if spread[j] > _STILL * spread.max()]
    if not (columns and moved):
        return name
    words = [str(columns[j]) for j in moved[:_NAMED]] + ["..."] * (len(moved) > _NAMED)
    return f"{name}, in {', '.join(words)}"


def _atoms(result: Any, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A row's points and weights, and which of them flee."""
    if not hasattr(result, "distributions"):
        raise SpecError(f"Pass the result of worst_case or audit, not {type(result).__name__}.")
    found = result.distributions[row]
    if found is None:
        raise SpecError(f"Row {row} has no distribution to draw. {result.certificate.reason}")
    return found.points, found.weights, (found.weights < _LIGHT) & (not result.attained)


def _moves(rows: np.ndarray, names: Axis, result: Any) -> tuple[np.ndarray, ...]:
    """For every atom of every row: its row, where to draw it, its mass, and whether it flees."""
    parts = [(np.zeros(0, int), np.zeros((0, 2)), np.zeros(0), np.zeros(0, bool))]
    if result is not None and len(getattr(result, "values", ())) != len(rows):
        raise SpecError(f"Pass the result of audit or worst_case for these {len(rows)} rows.")
    for row, x in enumerate(() if result is None else rows):
        points, weights, far = _atoms(result, row)
        points = points[:, order_of(result._labels.columns, names, "The result") or slice(None)]
        ends = _pulled_in(points, far, x, weights @ np.linalg.norm(points - x, axis=1))
        parts.append((np.full(len(far), row), ends, weights, far))
    return tuple(map(np.concatenate, zip(*parts)))


def _pulled_in(points: np.ndarray, far: np.ndarray, home: np.ndarray, reach: float) -> np.ndarray:
    lengths = np.linalg.norm(points - home, axis=1, keepdims=True)
    pulled = home + (points - home) * reach / np.where(lengths > 0, lengths, 1)
    return np.where(far[:, None] & (lengths > reach), pulled, points)


def _in_view(
    points: np.ndarray, weights: np.ndarray, far: np.ndarray, loss: Any
) -> tuple[np.ndarray, float]:
    """The atoms, with those that flee drawn just past the loss's last kink, and a typical width."""
    home = points[weights.argmax()]
    lengths = np.linalg.norm(points - home, axis=1)
    reach = max(_MEAN_MOVES * weights @ lengths, _PAST * lengths[~far].max(initial=0))
    for point, length in zip(points[far], lengths[far]):
        if length > 2 * reach:
            t = np.geomspace(reach / 2, length, _KINK_GRID)
            slopes = np.diff(loss(home + np.outer(t / length, point - home))) / np.diff(t)
            bends = np.abs(slopes - slopes[-1]) > _KINK * np.abs(slopes).max()
            reach = max(reach, _PAST * t[1:][bends].max(initial=0))
    return _pulled_in(points, far, home, reach), reach or np.abs(home).max() or 1.0


def _path(points: np.ndarray, width: float, margin: float) -> tuple[np.ndarray, ...]:
    """Join the points along their main axis. Return their places, a grid, and the grid's points."""
    centred = points - points.mean(axis=0)
    axis = np.linalg.svd(centred, full_matrices=False)[2][0]
    axis = axis * np.sign(axis[np.abs(axis).argmax()])
    order = np.argsort(centred @ axis)
    knots = points[order]
    along = np.r_[0, np.linalg.norm(np.diff(knots, axis=0), axis=1).cumsum()]
    beyond = margin * (along[-1] or _LONE_WIDTHS * width)
    along = along + (knots[0, 0] if len(axis) == 1 else 0)
    ends = np.r_[along[0] - beyond, along, along[-1] + beyond]
    knots = np.vstack([knots[0] - beyond * axis, knots, knots[-1] + beyond * axis])
    grid = np.union1d(np.linspace(ends[0], ends[-1], _CURVE_GRID), along)
    path = np.column_stack([np.interp(grid, ends, column) for column in knots.T])
    return along[np.argsort(order)], grid, path
