"""Train against an adversary of a known family, and bound the optimum from both sides."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from advsvm.certify.families.checker import Checker
from advsvm.errors import SpecError
from advsvm.spec.family import Family
from advsvm.trainers.cholesky import MAX_FACTORED
from advsvm.trainers.descent import Callback, Descent
from advsvm.trainers.design import in_units, shifted
from advsvm.trainers.families.choice import objective_for, refusal
from advsvm.trainers.objective import Setting, State, has_part
from advsvm.trainers.passes import Frame
from advsvm.trainers.proposer import Lift, Proposer, reported
from advsvm.trainers.rows import MemoryRows, Rows
from advsvm.trainers.space import Space
from advsvm.trainers.span import SpanSpace
from advsvm.trainers.threads import threaded

MAX_ITER = 1500

WIDE_DENSE, WIDE_SPARSE = 1.5, 2
"""With so many features for each row, it pays to work in the span of the rows."""

MOSTLY_LIVE = 0.9
"""Below this share of columns that are not empty, it pays to copy the rows without the others."""

SPAN_ROUNDING = 1e-14
"""Directions of the rows' span that are this much shorter than the longest are rounding."""


@dataclass(frozen=True)
class Fit:
    """A model, ``W (K, d)`` and ``intercept (K,)``, and what the checker said of it.

    Its objective is at most ``upper``, and that of every model is at least ``lower``.
    """

    W: np.ndarray
    intercept: np.ndarray
    lower: float
    upper: float
    n_iter: int
    notes: State = field(default_factory=dict, repr=False)
    """Multipliers and coordinates, which speed up a run on the same rows."""
    diverges: bool = False
    """Whether larger weights on columns with no noise would always do better."""

    @property
    def state(self) -> State:
        """What ``train`` takes as ``start``."""
        return {"W": self.W.copy(), "intercept": self.intercept.copy(), **self.notes}


def train(
    rows: Rows,
    family: Family,
    *,
    loss: str = "hinge",
    fit_intercept: bool = True,
    alpha: float = 0.0,
    tol: float = 1e-6,
    max_iter: int | None = None,
    start: State | None = None,
    callback: Callback | None = None,
    watched: bool = False,
    proposer: Proposer | None = None,
) -> Fit:
    """Minimise the weighted mean worst-case loss plus a ridge, to a gap of ``tol * max(1, upper)``.

    ``callback(iteration, lower, upper)`` follows every step. The lower bound costs a pass over the
    rows, so it stays at zero until the end is near, unless the run is ``watched``. The upper one is
    an estimate. ``proposer`` leads to the checker, by default one that reads ``rows`` themselves.
    """
    if loss not in ("hinge", "log"):
        raise SpecError(f"loss must be 'hinge' or 'log', not {loss!r}.")
    start, log = start or {}, loss == "log"
    if log and (reason := refusal(family, rows.n_classes)):
        raise SpecError(reason)
    if isinstance(rows, MemoryRows) and not (proposer and family.limits):
        rows = rows.for_family(family)  # a run has chunks of its own, for its state
    job = _Job(
        family, log, fit_intercept, alpha, tol, max_iter or MAX_ITER, callback, watched, start
    )
    # Overflow spoils a run, and then its certificate says so.
    with threaded(rows), np.errstate(over="ignore", invalid="ignore"):
        proposer = proposer or Proposer(
            Checker(rows, family, log, fit_intercept, alpha=alpha), reported
        )
        space = Space(rows, fit_intercept, family.units)
        proposer = proposer.through(partial(_unshifted, space.shift))
        V = _first_model(start, rows.n_classes, space)
        if isinstance(rows, MemoryRows) and job.treats_columns_alike(space):
            if job.is_wide(rows):
                return job.solve_wide(job.converted(rows), space, V, proposer)
            if space.live.mean() < MOSTLY_LIVE:
                return job.solve_live(job.converted(rows), space, V, proposer)
        return job.solve(rows, space, V, proposer)[0]


def _unshifted(shift: np.ndarray, V: np.ndarray) -> np.ndarray:
    """The model for rows ``x`` that ``V`` is for rows ``x - shift``."""
    return np.column_stack([V[:, :-1], V[:, -1] - V[:, :-1] @ shift]) if shift.any() else V


def _mapped(weights: Lift, V: np.ndarray) -> np.ndarray:
    """``V`` with this map applied to its weights."""
    return np.column_stack([weights(V[:, :-1]), V[:, -1]])


def _first_model(start: State, K: int, space: Space) -> np.ndarray:
    V = np.zeros((K, len(space.scale)))
    if has_part(start, "W", V[:, :-1].shape) and start["W"].any():
        V[:, :-1] = start["W"] if space.units is None else space.units.weights(start["W"])
        V[:, -1] = space.bias * (start["intercept"] + V[:, :-1] @ space.shift)
    return V[1:] - V[:1] if K == 2 else V


@dataclass(frozen=True)
class _Job:
    """The options of one call of `train`."""

    family: Family
    log: bool
    fit_intercept: bool
    alpha: float
    tol: float
    max_iter: int
    callback: Callback | None
    watched: bool
    start: State

    def solve(
        self, rows: Rows, space: Space, V: np.ndarray, proposer: Proposer
    ) -> tuple[Fit, np.ndarray]:
        """The fit, and its model in the coordinates of ``space``."""
        per_row = space.facts["max_sigma"] >= 0
        sigma = float(space.facts["sigma"] / space.total if per_row else self.family.sigma)
        frame = Frame(
            rows.n_classes, space.bias, space.units, space.shift, space.total, sigma, space.design
        )
        setting = Setting(rows, space, frame, self.log, self.alpha, self.tol)
        objective = objective_for(setting, self.family)
        objective.resume(self.start)
        descent = Descent(objective, proposer, V)
        descent.run(self.max_iter, self.callback, self.watched)
        best, notes = descent.best, objective.notes()
        W, intercept = proposer.weights(objective, best)
        diverges = best is not None and objective.diverges(best)
        fit = Fit(W, intercept, descent.lower, descent.proved, descent.iteration, notes, diverges)
        return fit, np.zeros_like(V) if best is None else best.V

    def treats_columns_alike(self, space: Space) -> bool:
        """Whether the adversary and the ridge do, in the adversary's units."""
        if self.family.matrix is not None or self.family.limits is not None:
            return False
        return space.units is None or (space.noisy is None and not self.alpha)

    def converted(self, rows: MemoryRows) -> MemoryRows:
        units = self.family.units
        return rows if units is None else rows.replace(X=in_units(rows.whole.X, units))

    def is_wide(self, rows: MemoryRows) -> bool:
        """Whether to work in the span of the rows."""
        (n, d), dense = rows.whole.X.shape, isinstance(rows.whole.X, np.ndarray)
        if self.family.p != 2:
            return False
        if dense:
            return d > WIDE_DENSE * n
        large = d > WIDE_SPARSE * n and d * rows.n_classes > MAX_FACTORED
        return large and bool(np.any(self.family.sigma) or self.alpha)

    def solve_live(self, rows: MemoryRows, space: Space, V: np.ndarray, proposer: Proposer) -> Fit:
        """Solve without the empty columns, whose weights could only help the adversary."""
        kept = np.append(space.live, True)
        kept[0] = True  # there must be one

        def widened(model: np.ndarray) -> np.ndarray:
            wide = np.zeros((len(model), len(kept)))
            wide[:, kept] = model
            return wide

        rows = rows.replace(X=rows.whole.X[:, kept[:-1]])
        space = Space(rows, self.fit_intercept)
        return self.solve(rows, space, V[:, kept], proposer.through(widened))[0]

    def solve_wide(self, rows: MemoryRows, space: Space, V: np.ndarray, proposer: Proposer) -> Fit:
        """Solve in the span of the rows, and answer in the features."""
        if isinstance(rows.whole.X, np.ndarray):
            basis, triangle = np.linalg.qr(shifted(rows.whole.X, space.shift).T)
            sizes = np.abs(triangle).max(axis=1)
            real = sizes >= SPAN_ROUNDING * sizes.max()  # the rest must not be learnt
            rows, basis = rows.replace(X=triangle[real].T), basis[:, real]
            space = Space(rows, self.fit_intercept)
            proposer = proposer.through(partial(_mapped, lambda W: W @ basis.T))
            proposer = proposer.through(partial(_unshifted, space.shift))
            V = _unshifted(-space.shift, _mapped(lambda W: W @ basis, V))
            return self.solve(rows, space, V, proposer)[0]
        span, n = SpanSpace(rows, self.fit_intercept), len(rows.whole.y)
        warm = V.any() and has_part(self.start, "mix", (len(V), n))
        V = span.model(V, self.start["mix"]) if warm else np.zeros((len(V), len(span.scale)))
        fit, V = self.solve(rows, span, V, proposer.through(partial(_mapped, span.weights)))
        return replace(fit, notes={**fit.notes, "mix": V[:, :n].copy()})
