"""A problem as the user wrote it: constraints, a loss, and the rows that they apply to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import as_floats
from advsvm.spec.covariances import ASYMMETRY
from advsvm.spec.domains import imposed
from advsvm.spec.evaluation import Evaluator, IntervalEvaluator
from advsvm.spec.interval import Array, Interval, where
from advsvm.spec.labels import NO_LABELS, Labels, in_one_order, listed, read_labels
from advsvm.spec.losses import read_loss
from advsvm.spec.nodes import Node, constant, rewritten
from advsvm.spec.pieces import Loss
from advsvm.spec.sums import expanded
from advsvm.spec.tracing import Constraint, trace
from advsvm.spec.trees import nonnegative
from advsvm.spec.variances import with_known_means


@dataclass(frozen=True, eq=False)
class Problem:
    """Maximise the mean over the rows of ``E loss(xbar)``, under the constraints.

    Attributes
    ----------
    shape
        The shape of ``xbar`` in the constraints: ``()`` or ``(d,)``.
    X, row_data
        The rows ``(n, d)``, and what the spec is told about each.
    weights
        Positive, of shape ``(n,)``. The mean over the rows is weighted by them.
    names
        The labels or numbers by which the user knows the rows, or None for a single point.
    labels
        Those of the user's table. Everything here is already in their order.
    """

    constraints: tuple[Constraint, ...]
    loss: Loss
    shape: tuple[int, ...]
    X: Array
    row_data: Array | None
    weights: Array
    names: Array | None = None
    labels: Labels = NO_LABELS

    @property
    def n(self) -> int:
        return len(self.X)

    @property
    def d(self) -> int:
        return self.X.shape[1]

    @property
    def moments(self) -> list[Constraint]:
        return [c for c in self.constraints if c.moments]

    @property
    def support(self) -> list[Constraint]:
        return [c for c in self.constraints if not c.moments]

    @property
    def conditions(self) -> list[Constraint]:
        """The constraints on single points: the support, and the regions of a probability."""
        return [*self.support, *(region.constraint for region in self.loss.regions)]

    @property
    def trees(self) -> list[Node]:
        """All the slacks, and the features of the loss."""
        features = [self.loss.features] if self.loss.features else []
        return [c.slack for c in (*self.moments, *self.conditions)] + features

    @property
    def pooled(self) -> bool:
        """Whether some budget ties the rows together."""
        return any(c.pooled for c in self.constraints)

    @property
    def parametric(self) -> bool:
        """Whether this is a template, with bounds that are to follow the user's parameters."""
        return any(c.bound for c in self.constraints)

    @property
    def shares(self) -> Array:
        """The weights, scaled to add up to one."""
        return self.weights / self.weights.sum()

    def mean(self, values: Array) -> Interval:
        """The weighted mean of one value for each row."""
        with np.errstate(invalid="ignore"):
            if self.n == 1:
                return Interval(values[0])
            return (self.exact_shares() * values).total()

    def take(self, rows: Array) -> "Problem":
        return replace(
            self,
            loss=self.loss.take(rows),
            X=self.X[rows],
            row_data=None if self.row_data is None else self.row_data[rows],
            weights=self.weights[rows],
            names=None if self.names is None else self.names[rows],
        )

    def with_loss(self, loss: Loss) -> "Problem":
        return replace(self, loss=loss)

    def expanded(self) -> "Problem":
        """The problem with all the pieces of its loss, even if that is a long sum."""
        return self.with_loss(expanded(self.loss, self.row_data, self.n))

    def where(self, rows: Array) -> str:
        """Words for the first of the marked rows."""
        return "" if self.names is None else f" on row {listed([self.names[np.argmax(rows)]])}"

    def on(self, points: Array, weights: Array | None = None, pool: bool = False) -> Evaluator:
        """Evaluate on ``points`` ``(n, m, d)``: as distributions with ``weights``, else one by one.

        Pooled moments are averaged over the rows only with ``pool``.
        """
        return Evaluator(self.leaves(points), weights, self.shares if pool else None)

    def enclose(
        self, points: Array | Interval, weights: Interval | None = None
    ) -> IntervalEvaluator:
        """As `on`, with rounding errors. Distributions have their pooled moments averaged."""
        shares = self.exact_shares() if weights is not None and self.pooled else None
        return IntervalEvaluator(self.leaves(points), weights, shares)

    def pieces_at(self, points: Array) -> Interval:
        """Each piece of the loss at each of the ``points`` ``(n, m, d)``, as ``(n, m, L)``."""
        affine, C = self.loss.scores(points), self.loss.C[:, None]
        if self.loss.features is None:
            return affine
        features = self.enclose(points).flat(self.loss.features)[:, :, None]
        return affine + C.dot(where(C.magnitude == 0, 0.0, features))

    def heights(self, points: Array) -> Array:
        """The pieces ``(n, L)`` at one point of each row, ``(n, d)``, without their rounding."""
        if self.loss.features is None:
            return self.loss.heights(points)
        return self.pieces_at(points[:, None]).mid[:, 0]

    @overload
    def leaves(self, points: Array) -> dict[str, Array]: ...
    @overload
    def leaves(self, points: Interval) -> Mapping[str, Array | Interval]: ...
    def leaves(self, points: Array | Interval) -> Mapping[str, Array | Interval]:
        leaves: dict[str, Array | Interval] = {k: v[:, None] for k, v in self.loss.leaves.items()}
        leaves["xbar"] = points.reshape(*points.shape[:2], *self.shape)
        leaves["x"] = self.X.reshape(-1, 1, *self.shape)
        if self.row_data is not None:
            leaves["row_data"] = self.row_data[:, None]
        return leaves

    def exact_shares(self) -> Interval:
        weights = Interval(self.weights)
        return weights / weights.total()


def pose(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    weights: Array | None = None,
    names: Array | None = None,
    labels: Labels | None = None,
) -> Problem:
    """Read and check what a user gives, for a scalar, a point ``(d,)`` or rows ``(n, d)``.

    ``labels`` are for arrays that were taken from a table. By default they are those of ``x``.
    """
    problem = read_problem(trace, loss, adversary, x, row_data, weights, names, labels)
    return checked_constraints(problem)


def read_problem(
    tracer: Callable[[Adversary, tuple[int, ...], Array | None, Labels], tuple[Constraint, ...]],
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    weights: Array | None = None,
    names: Array | None = None,
    labels: Labels | None = None,
) -> Problem:
    """The problem with the constraints that the ``tracer`` finds, whose numbers are unchecked."""
    if isinstance(x, list | tuple):
        x, _ = in_one_order(x, "x")
    X = as_floats(x, "x")
    if X.ndim > 2:
        raise SpecError(f"x has shape {X.shape}. Pass a scalar, a point (d,) or rows (n, d).")
    shape, n = X.shape[-1:], len(X) if X.ndim == 2 else 1
    if labels is None:
        labels, row_data = read_labels(x, row_data)
    data = None
    if row_data is not None:
        data = as_floats(row_data, "row_data", infinite=True)
        data = data if X.ndim == 2 else data[None]
        if data.shape[:1] != (n,):
            raise SpecError(f"row_data has shape {data.shape}, but needs {n} rows, as x has.")
    names = labels.rows(n) if names is None and X.ndim == 2 else names
    weights, X = np.ones(n) if weights is None else weights, X.reshape(n, -1)
    constraints, pieces = (
        tracer(adversary, shape, data, labels),
        read_loss(loss, X, shape, data, labels),
    )
    return Problem(constraints, pieces, shape, X, data, weights, names, labels)


def checked_constraints(problem: Problem) -> Problem:
    """Check the numbers in the constraints, and simplify those. A bound that moves comes later."""
    constraints, at_x = problem.constraints, problem.on(problem.X[:, None])
    for c in (*constraints, *(region.constraint for region in problem.loss.regions)):
        c = replace(c, right=constant(0.0)) if c.bound else c
        _check_numbers(problem, c, at_x)
        _check_budget(c, at_x)
        if c.relation == "<<":
            _check_symmetric(problem, c)
    simplified = (
        with_known_means(_with_convex_powers(problem, c), constraints) for c in constraints
    )
    return replace(problem, constraints=tuple(simplified))


def _with_convex_powers(problem: Problem, c: Constraint) -> Constraint:
    """An odd power is convex where the support or the data keep its base from being negative."""

    def convex(node: Node) -> Node:
        eligible = node.op == "odd_power" and (c.moments or not node.random)
        if eligible and imposed(node.args[0], problem.support, at_x, problem.X.shape):
            return replace(node, op="power")
        return node

    if "odd_power" not in c.slack.uses:
        return c
    at_x = problem.on(problem.X[:, None])
    return replace(c, left=rewritten(c.left, convex), right=rewritten(c.right, convex))


def _check_numbers(problem: Problem, c: Constraint, at_x: Evaluator) -> None:
    """Refuse NaN, a division by zero, and any infinity that is not simply an absent bound."""
    for node in c.slack.walk():
        for fixed in [arg for arg in node.args if node.random and not arg.random]:
            value = at_x(fixed)
            bad = np.isnan(value) | (node.op == "divide") & (value == 0)
            if node.op not in ("add", "table") or c.relation != "<=":
                bad |= np.isinf(value)
            if bad.any():
                where = problem.where(bad.reshape(len(bad), -1).any(axis=1)) * (len(bad) > 1)
                raise c.error(
                    f"it has a NaN, a misplaced infinity or a division by zero{where}. Use "
                    "finite numbers; to hold a coordinate still, bound its moment by zero."
                )


def _check_budget(c: Constraint, at_x: Evaluator) -> None:
    for moment, bound in [(c.left, c.right), (c.right, c.left)][: 1 + (c.relation == "==")]:
        budget = c.relation != "<<" and moment.op == "E" and not bound.random
        if budget and nonnegative(moment) and (at_x(bound) < 0).any():
            raise c.error("this moment cannot be negative. Give it a non-negative bound.")


def _check_symmetric(problem: Problem, c: Constraint) -> None:
    noise = np.random.default_rng(0).uniform(0.5, 1, problem.d)
    few = problem if "row_data" in c.slack.uses else problem.take(np.zeros(1, int))
    at = few.on((few.X + noise)[:, None])
    for side in (c.left, c.right):
        if len(side.shape) == 2 and not is_symmetric(at(side)):
            raise c.error(
                "the matrix is not symmetric, and CVXPY would constrain only its symmetric "
                "part. Pass a symmetric matrix, such as (S + S.T) / 2."
            )


def is_symmetric(M: Array) -> bool:
    """Whether all of a stack of matrices are, to rounding."""
    diagonal = np.sqrt(np.abs(np.diagonal(M, axis1=-2, axis2=-1)))
    size = np.abs(M) + diagonal[..., None] * diagonal[..., None, :]
    return not (np.abs(M - M.swapaxes(-2, -1)) > ASYMMETRY * size).any()
