"""The base of families for two classes under `Limits`, whose worst-case hinge has a formula.

Let ``w`` be the second class's weights less the first's. On one row, the wrong class's piece is
``h + a·δ``, where the *shortfall* ``h`` is one less the margin and the *slope* ``a`` is ``±w``. The
label's piece is zero. Under many adversaries the worst case sees ``w`` only through the *spread*

    t = ‖scales ∘ w‖_q,   with one scale for each entry of the row.

A subclass gives that formula in ``h`` and ``t``. This file does the rest. It rounds off the kinks
of the norm, and takes Newton's steps while the smoothing falls, as a barrier method does. It then
hands the formula's moves and multipliers to the checker, which trusts none of them.

``error_bars.py`` is the example to copy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, cast

import numpy as np

from advsvm.certify.families.candidate import Hints, Reply, RowDuals
from advsvm.spec.family import Family
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.trainers import passes
from advsvm.trainers.cholesky import MAX_WEIGHTS
from advsvm.trainers.design import Design
from advsvm.trainers.families.balancing import BALANCING_COST, Mixing, balanced_reply, is_due
from advsvm.trainers.losses import Loss, RowState
from advsvm.trainers.objective import Objective, Setting
from advsvm.trainers.point import Point
from advsvm.trainers.rows import Chunk, Sums
from advsvm.trainers.smoothing import LEAST_EPS, Smoothing

FIRST_EPS = 0.3
"""The first smoothing is as wide as a good part of the margin, so that most rows have curvature."""

DIFFERENCE_STEP = 1e-3
"""Of the finite differences for a formula's curvature, as a share of the smoothing."""

MIXED_IN = 1e-6
"""See `Mixing`. A smooth formula's gradient is linear much further than this."""


class Worst(NamedTuple):
    """The worst case of ``n`` rows. The adversary plays for the label or for the wrong class."""

    loss: Array
    masses: Array
    """``(n, 2)``: on the label, then on the wrong class. The second is ``∂ loss / ∂h``."""
    push: Array
    """``∂ loss / ∂t``: the wrong class's mass times its move, as a multiple of `Pieces.directions`.
    Where ``E δ = 0``, the label's is taken to be the opposite. A push may stay positive as its mass
    goes to zero, which stands for ever less mass that goes ever further."""


class Pieces(NamedTuple):
    """The wrong class's piece on ``n`` rows. The first two are ``(n,)``, the others ``(n, d)``."""

    shortfall: Array
    spread: Array
    slopes: Array
    scales: Array
    """Both are zero on frozen entries."""
    directions: Array
    """Of the moves for which ``δ / scales`` has a dual norm of 1, the one that gains ``spread``."""


def frozen_entries(limits: Limits) -> Array:
    """Which entries cannot move. That includes any with a bound of zero, whose budget is idle."""
    return (limits.low == 0) & (limits.high == 0)


def soft_hinge(h: Array, width: Array | float) -> Worst:
    """``(h + sqrt(h² + width²)) / 2``, with ``width`` in the place of ``t``.

    The checker divides by both masses, so neither is found by taking the other from one.
    """
    root = np.hypot(h, width)
    excess = width * width / (2 * (root + np.abs(h)))
    small, large = excess / root, 1 - excess / root
    masses = np.column_stack([np.where(h > 0, small, large), np.where(h > 0, large, small)])
    return Worst(np.maximum(h, 0) + excess, masses, width / (2 * root))


def scarf(h: Array, t: Array, eps: float) -> Worst:
    """Scarf's bound, for noise of mean zero and standard deviation ``t``.

    A little more noise rounds off the kink at ``h = t = 0``. The chain rule then shortens the push,
    which keeps it within the budget.
    """
    width = np.hypot(t, eps)
    loss, masses, push = soft_hinge(h, width)
    return Worst(loss, masses, push * t / width)


def scarf_moves(pieces: Pieces, worst: Worst) -> Array:
    """Those of its two atoms, ``(n, 2, d)``. The lighter goes further, for a mean of zero."""
    label, wrong = worst.masses.T[:, :, None]
    root_odds = np.sqrt(wrong / label)
    return np.stack([-pieces.directions * root_odds, pieces.directions / root_odds], axis=1)


class ClosedForm(Objective[None]):
    """A subclass sets ``exponent``, and defines `takes`, `scales`, `worst` and `duals`.

    Each of those sees one chunk of the rows. The arrays in its ``limits`` have a line for each row,
    or one line for all.
    """

    exponent: ClassVar[float]
    """The ``q`` of the spread. It is finite, and at least 1."""

    matrix_free, max_factored = False, MAX_WEIGHTS

    # ---- What a subclass defines ----

    @staticmethod
    def takes(limits: Limits) -> bool:
        """Whether the formula is right under these limits."""
        raise NotImplementedError

    @staticmethod
    def scales(limits: Limits) -> Array:
        """``(n, d)`` or ``(1, d)``. Those of frozen entries are ignored, and may be anything."""
        raise NotImplementedError

    @staticmethod
    def worst(h: Array, t: Array, eps: float) -> Worst:
        """The worst case, smoothed so that it is convex and twice differentiable in ``(h, t)``.

        The smoothing may raise the loss by ``eps`` at most, which is always positive. The masses
        and the push must stay within the limits. `soft_hinge` does this for a hinge.
        """
        raise NotImplementedError

    @staticmethod
    def duals(limits: Limits, pieces: Pieces, worst: Worst) -> RowDuals:
        """The multipliers that prove ``worst``, which has next to no smoothing.

        The two classes of ``moves`` and ``radial`` are the label and then the wrong class.
        """
        raise NotImplementedError

    @classmethod
    def second_derivatives(cls, h: Array, t: Array, eps: float) -> tuple[Array, Array, Array]:
        """Of `worst`, in ``hh``, ``ht`` and ``tt``. By default they are finite differences."""
        step = DIFFERENCE_STEP * eps
        here = cls.worst(h, t, eps)
        more_h, more_t = cls.worst(h + step, t, eps), cls.worst(h, t + step, eps)
        hh = (more_h.masses[:, 1] - here.masses[:, 1]) / step
        return hh, (more_h.push - here.push) / step, (more_t.push - here.push) / step

    # ---- The objective that follows from it ----

    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        """A frozen column needs a ridge. If it separates some rows, the smoothed loss otherwise has
        no minimum, and so no reply that can be balanced."""
        if family.limits is None or setting.frame.n_classes > 2 or setting.log:
            return False
        sums = setting.rows.reduce(_survey, cls)
        frozen = (sums["movable"] == 0) & setting.space.live
        return not sums["refused"] and bool(setting.alpha or not frozen.any())

    def __init__(self, setting: Setting, family: Family) -> None:
        super().__init__(setting, family)
        self.piecewise, self.newton = False, True
        powers = self.rows.reduce(_total_powers, type(self))["powers"] / self.space.total
        self.widths = np.where(powers > 0, len(powers) * powers, 1.0) ** (-1 / self.exponent)
        """Weights of these sizes add about one to the mean spread."""

    def smooth(self, smoothing: Smoothing, point: Point[None] | None) -> None:
        super().smooth(replace(smoothing, barrier=smoothing.barrier or FIRST_EPS), point)

    def reply(self, V: np.ndarray) -> Point[None]:
        self.serial += 1
        eps = self.smoothing.eps
        query = _Query(
            self.frame, V, Loss(), self.stage, self.serial, type(self), eps, eps * self.widths
        )
        return self.pass_over(query, None)

    def moves(self, point: Point[None]) -> np.ndarray:
        return point.sums["pushes"]

    def rows_hessian(self, point: Point[None]) -> np.ndarray:
        return self.rows.reduce(_hessian, point.query)["hessian"][None, :, None]

    def forecast(self, point: Point[None]) -> float:
        return point.upper - self.slack(point) - BALANCING_COST * point.promise

    def may_prove(self, point: Point[None], target: float, ceiling: float) -> bool:
        return is_due(self, point, target)

    def replies(self, point: Point[None]) -> Iterator[Reply]:
        reply = balanced_reply(self, point, Mixing(_pushes, MIXED_IN))
        if reply is not None:
            yield reply

    def hints(self, point: Point[None] | None) -> Hints:
        if point is None:
            return Hints()
        # The checker hands back the trainer's own chunks, which have a state.
        return Hints(duals=cast(Callable, partial(_duals, cast(_Query, point.query))))


class _Spread(NamedTuple):
    """Row ``i`` has the spread ``t[i]``, whose gradient in ``w`` is ``by_row[i] * powers[i] *
    by_column``. ``powers`` holds the scales to the power ``q``."""

    t: Array
    powers: Array
    by_row: Array
    by_column: Array

    @classmethod
    def of(cls, powers: Array, q: float, w: Array, rounding: Array | float) -> "_Spread":
        """With ``sqrt(w² + rounding²)`` in the place of ``|w|``."""
        sizes = np.hypot(w, rounding)
        t = (powers @ sizes**q) ** (1 / q)
        signs = w / np.where(sizes > 0, sizes, 1.0)
        return cls(t, powers, np.where(t > 0, t, 1.0) ** (1 - q), signs * sizes ** (q - 1))

    def gradients(self, factors: Array) -> Array:
        """Each row's, times its factor."""
        gradients = self.powers * self.by_column
        gradients *= (factors * self.by_row)[:, None]
        return gradients


@dataclass(frozen=True)
class _Query(passes.Query):
    """``eps`` smooths the ``formula``, and ``rounding`` the size of each weight."""

    formula: type[ClosedForm]
    eps: float
    rounding: Array

    def spread(self, chunk: Chunk, rounding: Array | float) -> _Spread:
        powers = _powers(chunk, self.formula)
        return _Spread.of(powers, self.formula.exponent, self.V[0, :-1], rounding)

    def reply(self, chunk: Chunk, rows: RowState, design: Design) -> Sums:
        h, spread = _shortfalls(rows), self.spread(chunk, self.rounding)
        smoothed = self.formula.worst(h, spread.t, self.eps)
        true = self.formula.worst(h, self.spread(chunk, 0.0).t, LEAST_EPS)
        chunk.state["worst"], rows.P = (spread, smoothed), _by_class(smoothed.masses, chunk.y)
        pushes = (rows.weights * smoothed.push * spread.by_row) @ spread.powers * spread.by_column
        return {
            "values": np.array([rows.weights @ smoothed.loss, rows.weights @ true.loss, 0.0]),
            "pushes": pushes[None],
            **passes.linearised(self, rows, design),
        }


def _limits(chunk: Chunk) -> Limits:
    assert chunk.limits is not None
    return chunk.limits


def _survey(chunk: Chunk, formula: type[ClosedForm]) -> Sums:
    limits = _limits(chunk)
    movable = np.broadcast_to(~frozen_entries(limits), chunk.X.shape)[chunk.weights > 0]
    return {"refused": int(not formula.takes(limits)), "movable": movable.sum(axis=0)}


def _powers(chunk: Chunk, formula: type[ClosedForm]) -> Array:
    """The scales to the power ``q``, ``(n, d)``."""
    if "powers" not in chunk.state:
        with np.errstate(divide="ignore", invalid="ignore"):
            scales = np.where(frozen_entries(_limits(chunk)), 0.0, formula.scales(_limits(chunk)))
        powers = np.broadcast_to(scales**formula.exponent, chunk.X.shape)
        chunk.state["powers"] = np.require(powers, float, ["C", "W"])
    return chunk.state["powers"]


def _total_powers(chunk: Chunk, formula: type[ClosedForm]) -> Sums:
    return {"powers": chunk.weights @ _powers(chunk, formula)}


def _shortfalls(rows: RowState) -> Array:
    return rows.S[:, 0] + rows.S[:, 1]  # the label's piece is zero


def _signs(labels: Array) -> Array:
    """The wrong class's slope is ``w`` times this."""
    return 1.0 - 2 * labels


def _by_class(array: Array, labels: Array) -> Array:
    """From the order (label, wrong class) on the second axis, to that of the classes."""
    swapped = (labels == 1).reshape(-1, *[1] * (array.ndim - 1))
    return np.where(swapped, array[:, ::-1], array)


def _hessian(chunk: Chunk, query: _Query) -> Sums:
    """The chain rule, through each row's shortfall and spread."""
    rows, design = passes.recall(chunk, query)
    spread, worst = chunk.state["worst"]
    q, w, every = query.formula.exponent, query.V[0, :-1], np.arange(len(chunk.y))
    hh, ht, tt = query.formula.second_derivatives(_shortfalls(rows), spread.t, query.eps)
    H, weights, d = np.zeros((len(w) + 1, len(w) + 1)), rows.weights, len(w)

    # A norm's Hessian is a diagonal, less (q - 1) / t times the outer product of its gradient.
    tt = tt - (q - 1) * worst.push / np.where(spread.t > 0, spread.t, 1.0)
    Design(spread.powers, 0.0).add_gram(every, weights * tt * spread.by_row**2, H)
    H[:d, :d] *= np.outer(spread.by_column, spread.by_column)
    sizes = np.hypot(w, query.rounding)
    diagonal = sizes ** (q - 2) * ((q - 1) * (w / sizes) ** 2 + (query.rounding / sizes) ** 2)
    H[range(d), range(d)] += (weights * worst.push * spread.by_row) @ spread.powers * diagonal

    design.add_gram(every, weights * hh, H)
    R = spread.gradients(weights * ht * _signs(chunk.y))
    mixed = design.gradient(R, R.sum(axis=0))
    H[:d] += mixed
    H[:, :d] += mixed.T
    return {"hessian": H}


def _pushes(chunk: Chunk) -> Array:
    spread, worst = chunk.state["worst"]
    wrong = spread.gradients(worst.push * _signs(chunk.y))
    return _by_class(np.stack([-wrong * _limits(chunk).unbiased, wrong], axis=1), chunk.y)


def _duals(query: _Query, chunk: Chunk) -> RowDuals:
    """Each row's multipliers against the query's model, with no smoothing."""
    h, signs = _shortfalls(passes.recall(chunk, query)[0]), _signs(chunk.y)
    formula, spread = query.formula, query.spread(chunk, 0.0)
    scales = spread.powers ** (1 / formula.exponent)
    slopes = np.outer(signs, query.V[0, :-1]) * (scales > 0)
    pieces = Pieces(h, spread.t, slopes, scales, spread.gradients(signs))
    duals = formula.duals(_limits(chunk), pieces, formula.worst(h, spread.t, LEAST_EPS))
    radial = None if duals.radial is None else _by_class(duals.radial, chunk.y)
    return duals._replace(moves=_by_class(duals.moves, chunk.y), radial=radial)
