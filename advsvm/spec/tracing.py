"""Run a spec once on symbols, and check the constraints that it returns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import cvxpy as cp
import numpy as np

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.atoms import Indicator
from advsvm.spec.covariances import as_covariance
from advsvm.spec.events import as_comparison, spelled_out
from advsvm.spec.interval import Array
from advsvm.spec.labels import NO_LABELS, Labels
from advsvm.spec.nodes import Node, difference
from advsvm.spec.parameters import Bound, Values, current_values, parameters_in
from advsvm.spec.symbols import new_symbols
from advsvm.spec.trees import own_shape, quote, read_constraint, substituted, with_values


@dataclass(frozen=True, eq=False)
class Constraint:
    """``left <= right``, ``left == right`` or ``left << right``.

    If a user wrote it, ``written`` is CVXPY's own constraint, and ``symbols`` holds its leaves
    ``xbar``, ``x`` and ``row_data``. If its tree was simplified, ``as_read`` has the one before.
    If ``right`` is to follow the user's parameters, ``bound`` says how.
    """

    relation: str
    left: Node
    right: Node
    written: cp.Constraint = None
    symbols: dict[str, cp.Expression] = field(default_factory=dict)
    as_read: "Constraint | None" = None
    bound: Bound | None = None

    @cached_property
    def slack(self) -> Node:
        """``right - left``: non-negative, zero or semidefinite when the constraint holds."""
        return difference(self.right, self.left)

    @cached_property
    def moments(self) -> list[Node]:
        """Its ``E`` nodes. With none, it holds almost surely."""
        return [node for node in self.slack.walk("E") if node.op == "E"]

    @cached_property
    def pooled(self) -> bool:
        return any(node.data for node in self.moments)

    @property
    def semidefinite(self) -> bool:
        """Whether this is a matrix inequality of order two or more."""
        return self.relation == "<<" and self.slack.size > 1

    @cached_property
    def curved(self) -> bool:
        """Whether some moment is more than a mean."""
        return not all(node.affine for node in self.moments)

    @cached_property
    def linear(self) -> bool:
        """Whether the slack is affine in the moments."""
        return all(node.linear for node in self.slack.walk("E") if node.random)

    @cached_property
    def has_equation(self) -> bool:
        """Whether this is an equation, or a union with one among its conditions."""
        events = (node.source for node in self.slack.walk() if isinstance(node.source, Indicator))
        return self.relation == "==" or any(event.has_equation for event in events)

    @property
    def sign(self) -> int:
        """How the slack changes as the side that holds no ``E`` grows."""
        return 1 if "E" in self.left.uses else -1

    @cached_property
    def squared(self) -> "Constraint | None":
        """For a Euclidean ball, its edge or its outside: the same said of the squared length."""
        length, bound = (self.left, self.right) if self.left.random else (self.right, self.left)
        ball = length.op == "sum_squares" or (length.op == "norm" and length.data == 2)
        if not (ball and length.args[0].affine and bound.size == 1) or bound.random:
            return None
        if length.op == "norm":  # a negative bound keeps its sign
            bound = Node("multiply", bound.shape, (bound, Node("abs", bound.shape, (bound,))))
        square = Node("sum_squares", (), length.args)
        left, right = (square, bound) if self.left.random else (bound, square)
        return Constraint("==" if self.relation == "==" else "<=", left, right)

    def __str__(self) -> str:
        return "The loss" if self.written is None else quote(self.written)

    def error(self, why: object) -> SpecError:
        return SpecError(f"{self}: {why}")


@dataclass(frozen=True, eq=False)
class Condition:
    """A constraint on points, each entry of which binds some of the pieces or cells of a problem.

    ``binds`` has a line for each of those, and a column for each entry of the slack.
    """

    constraint: Constraint
    binds: Array


def trace(
    adversary: Adversary, shape: tuple[int, ...], row_data: Array | None, labels: Labels = NO_LABELS
) -> tuple[Constraint, ...]:
    """The adversary's constraints on points of one shape, at its parameters' current values."""
    constraints = trace_with_parameters(with_current_values(adversary), shape, row_data, labels)
    return tuple(at_values(c) if "given" in c.slack.uses else c for c in constraints)


def trace_with_parameters(
    adversary: Adversary, shape: tuple[int, ...], row_data: Array | None, labels: Labels = NO_LABELS
) -> tuple[Constraint, ...]:
    """The same with the parameters left in. A constraint that has any is checked by `at_values`."""
    if not isinstance(adversary, Adversary):
        raise SpecError(
            f"Expected an adversary, but got {adversary!r:.80}. Wrap a function in Adversary(...), "
            "or use a preset such as MeanNorm(0.1)."
        )

    def constraints(*symbols: cp.Expression) -> list[cp.Constraint]:
        return [c for written in adversary._constraints(*symbols) for c in spelled_out(written)]

    found = _on_symbols(constraints, shape, row_data, labels)
    return tuple(c if _has_only_parameters(c) else _checked(c) for c in found)


def at_values(c: Constraint, values: Values | None = None) -> Constraint:
    """A written constraint as if it held these values, by default the current ones."""
    if values is None:
        values = current_values(c.bound.parameters if c.bound else parameters_in(c.slack))
    return _checked(_constraint(with_values(c.written, values), c.symbols))


def _has_only_parameters(c: Constraint) -> bool:
    """Whether it holds parameters of the user's, and no variable of theirs."""
    if "given" not in c.slack.uses:
        return False
    return not any(node.source.variables() for node in c.slack.walk() if node.op == "given")


def symbolic(
    function: Callable[..., Iterable[object]],
    shape: tuple[int, ...],
    row_data: Array | None,
    labels: Labels = NO_LABELS,
) -> tuple[Constraint, ...]:
    """Read the constraints that ``function(xbar, x, row_data)`` returns on fresh symbols."""
    return tuple(map(_checked, _on_symbols(function, shape, row_data, labels)))


def _on_symbols(
    function: Callable[..., Iterable[object]],
    shape: tuple[int, ...],
    row_data: Array | None,
    labels: Labels,
) -> Iterator[Constraint]:
    symbols = new_symbols(shape, None if row_data is None else row_data.shape[1:], labels)
    written = function(symbols["xbar"], symbols["x"], symbols.get("row_data"))
    return (_constraint(c, symbols) for c in written)


def _constraint(written: cp.Constraint, symbols: dict[str, cp.Expression]) -> Constraint:
    leaves = {id(symbol): name for name, symbol in symbols.items()}
    written = as_comparison(written)
    try:
        return Constraint(*read_constraint(written, leaves), written, symbols)
    except SpecError as error:
        raise SpecError(f"{quote(written)}: {error}") from None


def _checked(c: Constraint) -> Constraint:
    if fault := _fault(c):
        raise c.error(fault)
    return _with_clean_covariance(c)


def _with_clean_covariance(c: Constraint) -> Constraint:
    """In ``E(outer(v)) << S`` or ``== S``, take the rounding out of ``S``, or refuse it."""
    moment, bound = (
        (c.right, c.left) if c.relation == "==" and c.right.random else (c.left, c.right)
    )
    if c.relation == "<=" or bound.op != "const" or not _is_mean_of_outer_square(moment):
        return c
    if bound.shape != moment.shape or not np.isfinite(bound.data).all():
        return c
    clean = as_covariance(bound.data, f"The bound on {quote(moment.source)}")
    if clean is bound.data:
        return c
    return _constraint(substituted(c.written, {id(bound.source): cp.Constant(clean)}), c.symbols)


def _is_mean_of_outer_square(node: Node) -> bool:
    if node.op != "E" or node.args[0].op != "matmul" or node.size == 1:
        return False
    column, row = node.args[0].args
    reshaped = column.op == row.op == "linear" and column.shape == (row.size, 1)
    return reshaped and (column.data != row.data).nnz == 0 and column.args[0].same(row.args[0])


def _fault(c: Constraint) -> str | None:
    outside = c.slack.walk("E")
    if "given" in c.slack.uses:
        return (
            "it holds a CVXPY variable or parameter of yours. An adversary may hold parameters, "
            "but a region takes only their .value. Decisions belong in the loss, or in the region "
            "of chance(...)."
        )
    if not c.slack.random:
        return "it does not involve xbar, so the adversary has no say in it. Remove it."
    if any("E" in node.args[0].uses for node in c.moments):
        return "E is nested in E. Centre at x or at a known mean instead, as in E(abs(xbar - x))."
    if c.moments and any(node.op == "xbar" for node in outside):
        return (
            "xbar appears both inside and outside E. Put every xbar inside E to bound a moment, "
            "or none to constrain the support."
        )
    if c.pooled and not all(node.data for node in c.moments):
        return "it mixes pooled and per-row moments. Write them as separate constraints."
    if c.pooled and any(node.op in ("x", "row_data") for node in outside):
        return "a pooled moment has one bound for all rows. Move x and row_data inside E."
    for matrix, other in ((c.left, c.right), (c.right, c.left)):
        square = matrix.op == "E" and len(matrix.shape) == 2 and matrix.size > 1
        stretched = other.op == "const" and len(own_shape(other)) < 2 and other.data.any()
        if c.relation == "==" and square and matrix.args[0].quadratic and stretched:
            return (
                "a matrix moment is compared with a scalar or vector, which CVXPY would repeat in "
                "every entry. Pass a full symmetric matrix, such as s * np.eye(d)."
            )
    for node in c.slack.walk():
        if node.op == "const" and np.isnan(node.data).any():
            return "it contains NaN. Use a number, or np.inf for no bound."
        shapes = [own_shape(arg) for arg in node.args]
        crossed = node.op in ("add", "multiply") and len({len(s) for s in shapes if s}) > 1
        if crossed and node.random and node.shape not in shapes:
            return (
                f"shapes {shapes[0]} and {shapes[-1]} broadcast to {node.shape}, which compares "
                "every entry with every other. Flatten the column with .ravel()."
            )
    return None
