"""Values of trees on many distributions at once, plainly or with their rounding errors.

There are ``n`` distributions of ``m`` atoms each. Every value has two leading axes for those, each
of which may have length one. Nothing is stored in CVXPY's leaves.
"""

from collections.abc import Mapping
from functools import reduce
from math import prod
from operator import add, mul, truediv
from typing import TypeVar

import numpy as np
from scipy.special import entr

from advsvm.spec.interval import EPS, Array, Interval, as_interval, concatenate, spread_to, where
from advsvm.spec.nodes import BY_MATRIX, Node, arguments_of
from advsvm.spec.trees import atom_value, nonnegative
from advsvm.spec.walks import bottom_up

LIBRARY_ERROR = 8
"""How many operations a call of ``exp``, ``log`` or ``**`` counts as. NumPy's err by 1 to 4."""

_ARITHMETIC = {"add": add, "multiply": mul, "divide": truediv}
_OPERATORS = {*_ARITHMETIC, "neg", "broadcast", "matmul"}
_FUNCTIONS: dict[str, np.ufunc] = {"abs": np.abs, "exp": np.exp, "log": np.log, "entr": entr}

Value = TypeVar("Value", Array, Interval)


class Evaluator:
    """Plain values.

    Without ``weights`` ``(n, m)``, each atom is a distribution of its own. Without the rows'
    ``shares`` ``(n,)``, a pooled moment is left as each row's contribution.
    """

    def __init__(
        self, leaves: Mapping[str, Array], weights: Array | None = None, shares: Array | None = None
    ) -> None:
        self.leaves, self.weights, self.shares = leaves, weights, shares
        self._values: dict[Node, Array] = {}

    def __call__(self, node: Node) -> Array:
        if node not in self._values:
            with np.errstate(all="ignore"):
                bottom_up(node, arguments_of, self._apply, self._values)
        return self._values[node]

    def flat(self, node: Node) -> Array:
        """The value with its entries on one axis."""
        return _flat(self(node))

    def knows(self, node: Node) -> bool:
        """Whether every leaf of the node has a value here."""
        return node.uses & {"xbar", "x", "row_data"} <= self.leaves.keys()

    def _apply(self, node: Node) -> Array:
        args = [self._values[arg] for arg in node.args]
        if not args:
            return node.data[None, None] if node.op == "const" else self.leaves[node.op]
        if node.op == "E":
            return _shaped(self._expect(_flat(args[0]), node.data), node)
        if node.op in BY_MATRIX:
            lead = _lead(args)
            lines = np.hstack([_lines(arg, lead) for arg in args])
            return (lines @ node.data.T).reshape(lead + node.shape)
        if node.op in _OPERATORS:
            return _arithmetic(node, args)
        return function_value(node, args)

    def _expect(self, values: Array, pooled: bool) -> Array:
        if self.weights is not None:
            held = np.where(self.weights[..., None] > 0, values, 0)  # the others may have no value
            values = self.weights[:, None] @ held
        if pooled and self.shares is not None:
            values = (self.shares[:, None, None] * values).sum(axis=0, keepdims=True)
        return values


class IntervalEvaluator:
    """The same values as intervals. ``weights`` and ``shares`` are intervals too."""

    def __init__(
        self,
        leaves: Mapping[str, Array | Interval],
        weights: Interval | None = None,
        shares: Interval | None = None,
    ) -> None:
        self._leaves, self._weights, self._shares = leaves, weights, shares
        self._values: dict[Node, Interval] = {}

    def __call__(self, node: Node) -> Interval:
        if node not in self._values:
            with np.errstate(all="ignore"):
                bottom_up(node, arguments_of, self._apply, self._values)
        return self._values[node]

    def flat(self, node: Node) -> Interval:
        return _flat(self(node))

    def knowing(self, values: Mapping[Node, Interval]) -> "IntervalEvaluator":
        """This evaluator, once it has taken on the values of some nodes."""
        self._values.update(values)
        return self

    def _apply(self, node: Node) -> Interval:
        args = [self._values[arg] for arg in node.args]
        if not args:
            return as_interval(
                node.data[None, None] if node.op == "const" else self._leaves[node.op]
            )
        if node.op == "E":
            return _shaped(self._expect(_flat(args[0]), node.data), node)
        if node.reshapes:
            return _shaped(args[0], node)
        if node.op in BY_MATRIX:
            lead = _lead(args)
            lines = concatenate([arg.map(lambda array: _lines(array, lead)) for arg in args], 1)
            return (lines @ node.data.T).reshape(*lead, *node.shape)
        if node.op in _OPERATORS:
            return _arithmetic(node, args)
        return _function_interval(node, args)

    def _expect(self, values: Interval, pooled: bool) -> Interval:
        if self._weights is not None:
            shape = self._weights.shape + values.shape[2:]
            values = _broadcast(values, shape)
            mean = self._weights[:, None] @ values
            if not np.isfinite(mean.radius).all():  # an atom without weight may have no value
                mean = self._weights[:, None] @ where(self._weights.mid[..., None] > 0, values, 0.0)
            values = mean
        if pooled and self._shares is not None:
            values = (self._shares[:, None, None] * values).total()[None]
        return values


def function_value(node: Node, args: list[Array]) -> Array:
    """The value of a function that is not linear. Outside its domain that is NaN."""
    lead = _lead(args)
    if node.elementwise:
        return _broadcast(_entry_by_entry(node, _aligned(node, args)), lead + node.shape)
    if node.op == "max":
        return _shaped(args[0].max(axis=-1), node)
    if node.op == "indicator":
        return _indicator(node, args)
    v = _flat(args[0])
    if node.op == "sum_squares":
        return _shaped(np.vecdot(v, v), node)
    if node.op == "norm":
        return _shaped(norm(v, node.data), node)
    args = [spread_to(arg, lead + arg.shape[2:]) for arg in args]
    values = np.full(lead + node.shape, np.nan)
    for index in np.ndindex(lead):
        if all(np.isfinite(arg[index]).all() for arg in args):
            values[index] = atom_value(node.source, [np.array(arg[index]) for arg in args])
    # A formula may give a number outside its domain, as quad_over_lin does. Its sign shows that.
    return np.where(values < 0, np.nan, values) if nonnegative(node) else values


def norm(v: Array, p: float) -> Array:
    """The ``p``-norms along the last axis."""
    if p == 2:
        return np.sqrt(np.vecdot(v, v))
    if p in (1, np.inf):
        return np.linalg.norm(v, p, axis=-1)
    largest = np.abs(v).max(axis=-1, keepdims=True)  # a high power of anything else would overflow
    return largest[..., 0] * np.linalg.norm(v / np.where(largest > 0, largest, 1), p, axis=-1)


def norm_interval(v: Interval, p: float) -> Interval:
    """By the triangle inequality, a norm errs by no more than the norm of the errors."""
    inherited = 0.0 if v.exact else norm(v.radii, p)
    operations = 0 if p == np.inf else v.shape[-1] + (1 if p in (1, 2) else 4 * LIBRARY_ERROR)
    return Interval.rounded(norm(v.mid, p), operations, inherited)


def _indicator(node: Node, margins: list[Array]) -> Array:
    lead = _lead(margins)
    fails = ~(np.hstack([_lines(margin, lead) for margin in margins]) >= 0)
    return 1.0 * (1.0 * fails @ node.data.T == 0).any(axis=1).reshape(lead)


def _entry_by_entry(node: Node, args: list[Array]) -> Array:
    u = args[0]
    if node.op == "elementwise":
        return np.asarray(node.source.numeric(list(np.broadcast_arrays(*args))), float)
    if node.op == "huber":
        M, size = node.data, np.abs(u)
        return np.where(size <= M, size**2, M * (2 * size - M))
    if node.op in ("power", "odd_power"):
        confined = node.random and node.one_sided  # as in CVXPY
        return (np.where(u < 0, np.nan, u) if confined else u) ** node.data
    return _FUNCTIONS[node.op](u)


def _function_interval(node: Node, args: list[Interval]) -> Interval:
    u = args[0]
    if node.op == "abs":
        return abs(u)
    if node.op == "power" and node.data == 2:
        return _shaped(u * u, node)
    if node.op == "max":
        return _shaped(u.max(axis=-1), node)
    if node.op == "sum_squares":
        v = _flat(u)
        return _shaped(v.dot(v), node)
    if node.op == "norm":
        return _shaped(norm_interval(_flat(u), node.data), node)
    if node.op == "indicator":
        surely = _indicator(node, [margin.low for margin in args])
        possibly = _indicator(node, [margin.high for margin in args])
        return Interval((surely + possibly) / 2, (possibly - surely) / 2)
    # Over an interval, a convex, concave or monotone function of one number strays furthest from
    # its value at the middle at one of the ends. For CVXPY's functions of several, that is an
    # estimate.
    least = np.where(u.high >= 0, 0, np.nan) if node.one_sided and node.random else -np.inf
    points = [[arg.mid for arg in args], [arg.low for arg in args], [arg.high for arg in args]]
    mid, low, high = (function_value(node, [np.maximum(a[0], least), *a[1:]]) for a in points)
    inherited = np.fmax(np.abs(low - mid), np.abs(high - mid))
    if node.op == "exp":  # it underflows at ordinary arguments
        inherited = inherited + np.finfo(float).tiny
    operations = LIBRARY_ERROR * (1 if node.elementwise else sum(arg.size for arg in node.args))
    return Interval.rounded(mid, operations, inherited * (1 + LIBRARY_ERROR * EPS))


def _arithmetic(node: Node, args: list[Value]) -> Value:
    if node.op == "matmul":
        left, right = args
        left = left[:, :, None] if len(left.shape) == 3 else left
        return _shaped(left @ (right[..., None] if len(right.shape) == 3 else right), node)
    args = _aligned(node, args)
    value = reduce(_ARITHMETIC[node.op], args) if node.op in _ARITHMETIC else args[0]
    return _broadcast(-value if node.op == "neg" else value, value.shape[:2] + node.shape)


def _aligned(node: Node, args: list[Value]) -> list[Value]:
    """Give the arguments as many axes as the result. CVXPY may drop those of size one."""
    if node.same_shapes:
        return args
    ones = (1,) * len(node.shape)
    return [a.reshape(*a.shape[:2], *(ones + a.shape[2:])[len(a.shape) - 2 :]) for a in args]


def _broadcast(value: Value, shape: tuple[int, ...]) -> Value:
    if value.shape == shape:
        return value
    if isinstance(value, Interval):
        return value.map(lambda array: spread_to(array, shape))
    return spread_to(value, shape)


def _lead(args: list[Value]) -> tuple[int, ...]:
    rows, atoms = zip(*[arg.shape[:2] for arg in args])
    return max(rows), max(atoms)


def _lines(array: Array, lead: tuple[int, ...]) -> Array:
    return _broadcast(array, lead + array.shape[2:]).reshape(prod(lead), -1)


def _flat(value: Value) -> Value:
    return value if len(value.shape) == 3 else value.reshape(*value.shape[:2], -1)


def _shaped(value: Value, node: Node) -> Value:
    return value.reshape(*value.shape[:2], *node.shape)
