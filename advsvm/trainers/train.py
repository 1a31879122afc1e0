"""Train against an adversary of a known family, and bound the optimum from both sides."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from advsvm.certify.families.checker import Checker
from advsvm.errors import SpecError
from advsvm.spec.family import Family
from advsvm.trainers.descent import Callback, Descent
from advsvm.trainers.design import shifted
from advsvm.trainers.objective import FirstMoment, MatrixMoment, Objective, SecondMoment
from advsvm.trainers.passes import Frame
from advsvm.trainers.proposer import Lift, Proposer, reported
from advsvm.trainers.rows import MemoryRows, Rows
from advsvm.trainers.space import Space
from advsvm.trainers.span import SpanSpace
from advsvm.trainers.steps import MAX_FACTORED
from advsvm.trainers.threads import threaded

MAX_ITER = 1500

State = dict[str, np.ndarray]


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
    tol: float = 1e-6,
    max_iter: int | None = None,
    start: State | None = None,
    callback: Callback | None = None,
    watched: bool = False,
    proposer: Proposer | None = None,
) -> Fit:
    """Minimise the weighted mean worst-case loss, until the gap is ``tol * max(1, upper)``.

    ``callback(iteration, lower, upper)`` follows every step. The lower bound costs a pass over the
    rows, so it stays at zero until the end is near, unless the run is ``watched``. The upper one is
    an estimate. ``proposer`` leads to the checker, by default one that reads ``rows`` themselves.
    """
    if loss not in ("hinge", "log"):
        raise SpecError(f"loss must be 'hinge' or 'log', not {loss!r}.")
    if loss == "log" and family.kind not in ("norm", "wasserstein"):
        raise SpecError("The log-loss needs a first-moment adversary: MeanNorm or Wasserstein.")
    if isinstance(rows, MemoryRows):  # a run has chunks of its own, for its state
        rows = rows.replace(**{"sigma": family.sigma} if np.ndim(family.sigma) else {})
    start, log = start or {}, loss == "log"
    job = _Job(family, log, fit_intercept, tol, max_iter or MAX_ITER, callback, watched, start)
    # Overflow spoils a run, and then its certificate says so.
    with threaded(rows), np.errstate(over="ignore", invalid="ignore"):
        proposer = proposer or Proposer(Checker(rows, family, log, fit_intercept), reported)
        space = Space(rows, fit_intercept)
        proposer = proposer.through(partial(_unshifted, space.shift))
        V = _first_model(start, rows.n_classes, space)
        if isinstance(rows, MemoryRows) and job.is_wide(rows):
            return job.solve_wide(rows, space, V, proposer)
        if isinstance(rows, MemoryRows) and family.matrix is None and space.live.mean() < 0.9:
            return job.solve_live(rows, space, V, proposer)
        return job.solve(rows, space, V, proposer)


def _unshifted(shift: np.ndarray, V: np.ndarray) -> np.ndarray:
    """The model for rows ``x`` that ``V`` is for rows ``x - shift``."""
    return np.column_stack([V[:, :-1], V[:, -1] - V[:, :-1] @ shift]) if shift.any() else V


def _mapped(weights: Lift, V: np.ndarray) -> np.ndarray:
    """``V`` with this map applied to its weights."""
    return np.column_stack([weights(V[:, :-1]), V[:, -1]])


def _fits(start: State, key: str, shape: tuple[int, ...]) -> bool:
    """Whether ``start`` has this part, and for data of this shape. Its values affect only speed."""
    return key in start and start[key].shape == shape


def _first_model(start: State, K: int, space: Space) -> np.ndarray:
    V = np.zeros((K, len(space.scale)))
    if _fits(start, "W", V[:, :-1].shape) and start["W"].any():
        V[:, :-1] = start["W"]
        V[:, -1] = space.bias * (start["intercept"] + start["W"] @ space.shift)
    return V[1:] - V[:1] if K == 2 else V


@dataclass(frozen=True)
class _Job:
    """The options of one call of `train`."""

    family: Family
    log: bool
    fit_intercept: bool
    tol: float
    max_iter: int
    callback: Callback | None
    watched: bool
    start: State

    def objective(self, rows: Rows, space: Space) -> Objective:
        family, per_row = self.family, space.facts["max_sigma"] >= 0
        sigma = float(space.facts["sigma"] / space.total if per_row else family.sigma)
        frame = Frame(rows.n_classes, space.bias, space.shift, space.total, sigma, space.design)
        if sigma == 0:
            return Objective(rows, space, frame, self.log)
        if family.kind in ("norm", "wasserstein"):
            return FirstMoment(rows, space, frame, self.log, family)
        if family.kind == "covariance" and rows.n_classes > 2:
            return MatrixMoment(rows, space, frame, family.matrix)
        return SecondMoment(rows, space, frame, family.matrix)

    def solve(self, rows: Rows, space: Space, V: np.ndarray, proposer: Proposer) -> Fit:
        return self.descend(rows, space, V, proposer)[0]

    def descend(
        self, rows: Rows, space: Space, V: np.ndarray, proposer: Proposer
    ) -> tuple[Fit, np.ndarray]:
        """The fit, and its model in the coordinates of ``space``."""
        objective = self.objective(rows, space)
        self.resume(objective)
        descent = Descent(objective, proposer, V, self.tol, warm=bool(V.any()))
        descent.run(self.max_iter, self.callback, self.watched)
        W, intercept = proposer.weights(objective, descent.best)
        notes = self.notes(objective)
        fit = Fit(W, intercept, descent.lower, descent.proved, descent.iteration, notes)
        return fit, np.zeros_like(V) if descent.best is None else descent.best.V

    def notes(self, objective: Objective) -> State:
        """The multipliers as the run left them. Those of rows held elsewhere stay there."""
        notes, rows = {}, objective.rows
        if isinstance(objective, FirstMoment):
            notes["lam"] = objective.penalty.lam
        if isinstance(rows, MemoryRows) and objective.piecewise:
            notes["replies"] = np.vstack([chunk.state["block"].P for chunk in rows.chunks])
        return notes

    def resume(self, objective: Objective) -> None:
        """Anchor the multipliers at an earlier run's `notes`."""
        rows, start = objective.rows, self.start
        if isinstance(objective, FirstMoment) and _fits(start, "lam", objective.penalty.lam.shape):
            objective.penalty.lam = start["lam"]
        if isinstance(rows, MemoryRows) and _fits(
            start, "replies", (len(rows.whole.y), rows.n_classes)
        ):
            cuts = np.cumsum([len(chunk.y) for chunk in rows.chunks])
            for chunk, replies in zip(rows.chunks, np.split(start["replies"], cuts)):
                chunk.state["replies"] = replies.copy()

    def is_wide(self, rows: MemoryRows) -> bool:
        """Whether to work in the span of the rows."""
        if self.family.p != 2 or self.family.matrix is not None:
            return False
        n, d = rows.whole.X.shape
        if not sp.issparse(rows.whole.X):
            return d > 1.5 * n
        return d > 2 * n and d * rows.n_classes > MAX_FACTORED and bool(np.any(self.family.sigma))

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
        return self.solve(rows, space, V[:, kept], proposer.through(widened))

    def solve_wide(self, rows: MemoryRows, space: Space, V: np.ndarray, proposer: Proposer) -> Fit:
        """Solve in the span of the rows, and answer in the features."""
        if not sp.issparse(rows.whole.X):
            X = shifted(rows.whole.X, space.shift)
            basis, triangle = np.linalg.qr(X.T)
            sizes = np.abs(triangle).max(axis=1)
            real = sizes >= 1e-14 * sizes.max()  # the rest is rounding, which must not be learnt
            rows, basis = rows.replace(X=triangle[real].T), basis[:, real]
            space = Space(rows, self.fit_intercept)
            proposer = proposer.through(partial(_mapped, lambda W: W @ basis.T))
            proposer = proposer.through(partial(_unshifted, space.shift))
            V = _unshifted(-space.shift, _mapped(lambda W: W @ basis, V))
            return self.solve(rows, space, V, proposer)
        span, n = SpanSpace(rows, self.fit_intercept), len(rows.whole.y)
        warm = V.any() and _fits(self.start, "mix", (len(V), n))
        V = span.model(V, self.start["mix"]) if warm else np.zeros((len(V), len(span.scale)))
        fit, V = self.descend(rows, span, V, proposer.through(partial(_mapped, span.weights)))
        return replace(fit, notes={**fit.notes, "mix": V[:, :n].copy()})
