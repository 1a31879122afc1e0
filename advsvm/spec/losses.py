"""What users type to declare a loss: maxima of affine pieces, hinges and probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from advsvm.errors import SpecError
from advsvm.spec.adversary import call, only_constraints
from advsvm.spec.arrays import as_floats
from advsvm.spec.frames import Axis, as_axis, as_frame, columns_of, index_of, raw_axis
from advsvm.spec.interval import Array, Interval
from advsvm.spec.labels import (
    NO_LABELS,
    Labels,
    in_one_order,
    matched_axes,
    order_of,
    warn_if_shuffled,
)
from advsvm.spec.nodes import Node, constant, difference, linear
from advsvm.spec.pieces import Hinge, Loss
from advsvm.spec.sums import loss_of_tree
from advsvm.spec.symbols import new_symbols
from advsvm.spec.tracing import Condition, Constraint, symbolic
from advsvm.spec.trees import quote, read

Coefficients: TypeAlias = "ArrayLike | cp.Expression"


@dataclass(frozen=True, eq=False)
class Symbolic:
    """An array of affine expressions, kept ``flat`` since CVXPY warns about a third axis."""

    flat: cp.Expression
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.flat.size

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Pieces:
    """What a ``MaxAffine`` that version 0.1.0 pickled holds, beside any ``Symbolic``."""

    A: Array | Symbolic
    b: Array | Symbolic
    labels: Array | None


class MaxAffine:
    """The loss ``max_k A[k] @ xbar + b[k]``.

    Parameters
    ----------
    A : array of shape (L, d), or (n, L, d) for one loss per row
        For a scalar ``xbar``, also ``(L,)``. The columns of a table are matched to those of ``x``.
    b : array of shape (L,) or (n, L)
        Both may be numbers, or affine in CVXPY variables.

    Examples
    --------
    >>> MaxAffine([[0, 0], [1, 2]], [0, -1])([1, 1])
    2.0
    """

    # The labels of the slopes' coordinates, and the index of `y` or `b`. Old pickles have none.
    _columns: Axis = None
    _index: Axis = None

    def __init__(self, A: Coefficients, b: Coefficients) -> None:
        if as_frame(A, "A") is not None and as_frame(b, "b") is None:
            b = matched_axes(b, "b", as_axis(index_of(A, "A")), None)
        self._index = None if as_frame(b, "b") is None else raw_axis(index_of(b, "b"))
        A, columns = in_one_order(A, "A")
        A, b = _coefficients(A, "A"), _coefficients(b, "b")
        if not 1 <= A.ndim <= 3:
            raise SpecError(f"A has shape {A.shape}, but must be (L, d), or (n, L, d).")
        self._columns = columns if A.ndim > 1 else None
        if A.ndim == 1:  # the slopes for a scalar xbar
            A = _reshape(A, (*A.shape, 1))
        if A.ndim == 2:  # one loss for all rows
            A = _reshape(A, (1, *A.shape))
        L = A.shape[1]
        b = _mapped(np.ones((L, 1)), b, (L,)) if b.ndim == 0 else b
        if b.ndim > 2 or b.shape[-1] != L:
            raise SpecError(
                f"b has shape {b.shape}, but A has {L} pieces. Pass ({L},) or (n, {L})."
            )
        b = _reshape(b, (b.size // L, L))
        if isinstance(A, Symbolic) or isinstance(b, Symbolic):
            theta = cp.hstack([_flatten(A), _flatten(b)])
            self._loss = Loss(Interval(np.zeros(A.shape)), Interval(np.zeros(b.shape)), theta=theta)
        else:
            self._loss = Loss(Interval(A), Interval(b))

    def __call__(self, xbar: ArrayLike) -> Array | float:
        """The loss at a point, or at one point per row."""
        points, loss = as_floats(xbar, "xbar"), self._matched(columns_of(xbar, "xbar")).numeric()
        rows = np.atleast_2d(points)
        values = _fitted(loss, *rows.shape).scores(rows[:, None]).mid.max(axis=2)[:, 0]
        return values if points.ndim == 2 else float(values[0])

    def _matched(self, columns: Axis) -> Loss:
        """The pieces, with their slopes in the order of these ``columns``."""
        loss, order = self._loss, order_of(self._columns, columns, "The loss")
        if order is None:
            return loss
        if loss.theta is None:
            return replace(loss, A=loss.A[:, :, np.array(order)])
        slopes = np.arange(loss.A.mid.size).reshape(loss.A.shape)[:, :, order].ravel()
        return replace(loss, theta=loss.theta[np.r_[slopes, len(slopes) : loss.theta.size]])

    def __setstate__(self, state: dict) -> None:
        if old := state.get("_pieces"):
            loss = MaxAffine(old.A, old.b)._loss
            state = {
                "_loss": loss if old.labels is None else Hinge(**vars(loss), labels=old.labels)
            }
        vars(self).update(state)

    def __repr__(self) -> str:
        _, L, d = self._loss.A.shape
        return f"<MaxAffine: {L} pieces in {d} dimensions>"


def hinge(w: Coefficients, y: ArrayLike, *, intercept: Coefficients = 0) -> MaxAffine:
    """The loss ``max(0, 1 - y (w @ xbar + intercept))``.

    Parameters
    ----------
    w : array of shape (d,)
    y : -1 or +1, or one such label per row
    intercept : scalar
        It and ``w`` may be affine in CVXPY variables.

    Examples
    --------
    >>> hinge([1, 2], +1)([0.25, 0.25])
    0.25
    """
    columns, index = columns_of(w, "w"), raw_axis(index_of(y, "y"))
    w, c, y = _coefficients(w, "w"), _coefficients(intercept, "intercept"), as_floats(y, "y")
    if w.ndim > 2 or (w.ndim == 2 and w.shape[0] != 1) or c.size != 1:
        raise SpecError(
            f"w has shape {w.shape} and intercept {c.shape}, but they must be (d,) and a scalar. "
            "For several classes, use multiclass_hinge."
        )
    if not np.isin(y, (-1, 1)).all():
        raise SpecError("y must be -1 or +1 in hinge. For labels 0 and 1, pass 2 * y - 1.")
    W = _mapped(sp.eye_array(2 * w.size, w.size, k=-w.size), w, (2, w.size))
    b = _mapped(np.array([[0.0], [1.0]]), c, (2,))
    loss = multiclass_hinge(W, y > 0, intercept=b)
    loss._columns, loss._index = columns, index
    return loss


def multiclass_hinge(W: Coefficients, y: ArrayLike, *, intercept: Coefficients = 0) -> MaxAffine:
    """The loss ``max_k [k != y] + score[k] - score[y]``, with ``score = W @ xbar + intercept``.

    Parameters
    ----------
    W : array of shape (L, d)
    y : an integer from 0 to ``L - 1``, or one such label per row
    intercept : scalar or array of shape (L,)
        It and ``W`` may be affine in CVXPY variables.

    Examples
    --------
    >>> multiclass_hinge([[1, 0], [-1, 1], [0, -2]], 0)([0.5, 0.25])
    0.25
    """
    (W, columns), index = in_one_order(W, "W"), raw_axis(index_of(y, "y"))
    W, c, y = _coefficients(W, "W"), _coefficients(intercept, "intercept"), as_floats(y, "y")
    if W.ndim != 2 or c.shape not in ((), W.shape[:1]):
        raise SpecError(
            f"W has shape {W.shape} and intercept {c.shape}, but they must be (L, d) and (L,)."
        )
    if y.ndim > 1 or not np.isin(y, np.arange(W.shape[0])).all():
        raise SpecError(
            f"y must be a label, or a flat array of labels, from 0 to {W.shape[0] - 1}: one for "
            "each row of W. np.unique(y, return_inverse=True)[1] numbers other labels."
        )
    loss = MaxAffine(W, c)
    loss._loss = Hinge(**vars(loss._loss), labels=y.astype(int))
    loss._columns, loss._index = columns, index
    return loss


@dataclass(frozen=True)
class _Probability:
    regions: tuple[Callable, ...]


def probability(*regions: Callable) -> _Probability:
    """The loss that is 1 on the union of closed regions, and 0 elsewhere.

    Parameters
    ----------
    *regions : callable
        Each maps ``xbar`` to a list of constraints. Like a spec, it may also take ``row_data``.

    Examples
    --------
    >>> import advsvm as adv
    >>> tails = probability(lambda z: [z >= 3], lambda z: [z <= -3])
    >>> round(adv.worst_case(tails, adv.MeanSquare(4), 0).value, 6)  # Chebyshev: 4/9
    0.444444
    """
    if not regions or not all(map(callable, regions)):
        raise SpecError("probability needs one or more functions, such as lambda z: [z >= 1].")
    return _Probability(regions)


def misclassification(W: Array, intercept: Array, labels: Array) -> Loss:
    """The loss that is 1 where another class scores at least as much as the row's label.

    Piece ``k`` counts where ``score[k] >= score[y]``, and has height 1 unless ``k`` is ``y``.
    """
    (L, d), label = W.shape, 1.0 * (np.arange(len(W)) == labels[:, None])
    scores = Node("add", (L,), (linear(W, Node("xbar", (d,))), constant(intercept)))
    own = Node("matmul", (), (Node("label", (L,)), scores))
    beaten = Condition(
        Constraint("<=", constant(0.0), difference(scores, own)), np.eye(L, dtype=bool)
    )
    return Loss(Interval(np.zeros((1, L, d))), Interval(1 - label), (beaten,), {"label": label})


def read_loss(
    loss: object,
    X: Array,
    shape: tuple[int, ...],
    row_data: Array | None,
    labels: Labels = NO_LABELS,
) -> Loss:
    """Any loss that a user may give, as pieces that fit the rows ``X``."""
    n, d = X.shape
    if isinstance(loss, Loss):
        return _fitted(loss, n, d)
    if isinstance(loss, MaxAffine):
        warn_if_shuffled(loss._index, labels.index, "y" if isinstance(loss._loss, Hinge) else "b")
        return _fitted(loss._matched(labels.columns), n, d)
    if isinstance(loss, _Probability):
        pieces = np.arange(len(loss.regions) + 1)[:, None]
        regions = tuple(
            Condition(c, np.broadcast_to(pieces == k, (len(pieces), c.slack.size)))
            for k, function in enumerate(loss.regions, 1)
            for c in _region(function, shape, row_data, labels)
        )
        return Loss(
            Interval(np.zeros((1, len(pieces), d))), Interval(1.0 * (pieces.T > 0)), regions
        )
    if not callable(loss):
        raise SpecError(
            f"The loss must be MaxAffine, a hinge, probability(...) or a function of xbar, not "
            f"{loss!r:.80}. The order of the arguments is (loss, adversary, x)."
        )
    return _read_function(loss, shape, row_data, n, labels)


def _read_function(
    function: Callable, shape: tuple[int, ...], row_data: Array | None, n: int, labels: Labels
) -> Loss:
    """The loss that a function of ``xbar``, and perhaps of ``row_data``, returns on symbols."""
    symbols = new_symbols(shape, None if row_data is None else row_data.shape[1:], labels)
    del symbols["x"]
    xbar = symbols["xbar"]
    results = call(function, xbar, row_data=symbols.get("row_data"))
    expr = results[0] if len(results) == 1 else results
    expr = cp.Constant(expr) if isinstance(expr, int | float) else expr
    if isinstance(expr, cp.Expression) and expr.size > 1 and expr.shape == shape and n == 1:
        raise SpecError(
            f"{quote(expr)}: a loss must be one scalar, and x is read as one point with "
            f"{xbar.size} coordinates. If they are {xbar.size} samples of one number, pass them as "
            "rows: x[:, None], for an array x. If they are coordinates, combine their losses."
        )
    if not isinstance(expr, cp.Expression) or expr.size != 1:
        raise SpecError(
            f"{quote(expr)}: a loss must be one scalar CVXPY expression. Combine entries with "
            "cp.sum or cp.max, and use probability(...) for an event."
        )
    try:
        tree = read(expr, {id(symbol): name for name, symbol in symbols.items()})
        if "E" in tree.uses:
            raise SpecError(
                "a loss is a function of one point. Drop E: the expectation is implied."
            )
        return replace(loss_of_tree(tree, xbar.size, row_data, n), written=(expr, symbols))
    except SpecError as error:
        raise SpecError(f"{quote(expr)}: {error}") from None


def _region(
    function: Callable, shape: tuple[int, ...], row_data: Array | None, labels: Labels
) -> tuple[Constraint, ...]:
    def constraints(xbar: cp.Expression, _: cp.Expression, data: cp.Expression | None) -> list:
        return only_constraints(call(function, xbar, row_data=data), function)

    region = symbolic(constraints, shape, row_data, labels)
    for c in region:
        if c.moments:
            raise c.error("a region is a set of points. Move E(...) to the adversary.")
    return region


def _fitted(loss: Loss, n: int, d: int) -> Loss:
    if loss.A.shape[2] != d:
        raise SpecError(
            f"The loss is for points with {loss.A.shape[2]} coordinates, but x has {d}. Pass x "
            "as a point (d,) or as rows (n, d); n scalars are rows of shape (n, 1)."
        )
    counts = {loss.A.shape[0], loss.b.shape[0]} - {1}
    counts |= set(loss.labels.shape) if isinstance(loss, Hinge) else set()
    if counts - {n}:
        raise SpecError(
            f"The loss has {max(counts - {n})} rows or labels, but x has {n}. Give one per row."
        )
    return (
        replace(loss, labels=np.broadcast_to(loss.labels, n)) if isinstance(loss, Hinge) else loss
    )


def _coefficients(value: Coefficients, name: str) -> "Array | Symbolic":
    if isinstance(value, list | tuple) and _holds_expression(value):
        parts = [_coefficients(part, name) for part in value]
        if len({part.shape for part in parts}) > 1:
            raise SpecError(f"The entries of {name} differ in shape. Give every piece the same.")
        return Symbolic(
            cp.hstack([_flatten(part) for part in parts]), (len(parts), *parts[0].shape)
        )
    if isinstance(value, Symbolic):
        return value
    if not isinstance(value, cp.Expression):
        return as_floats(value, name)
    if not value.is_affine() or value.is_complex():
        raise SpecError(
            f"{name} must be real and affine in your variables, but is {value}. Add other terms "
            "to your objective beside sup_expectation."
        )
    if value.variables() or value.parameters():
        return Symbolic(cp.vec(value, order="C"), value.shape)
    return as_floats(value.value, name)


def _holds_expression(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_expression, value))
    return isinstance(value, cp.Expression)


def _reshape(value: Array | Symbolic, shape: tuple[int, ...]) -> Array | Symbolic:
    return Symbolic(value.flat, shape) if isinstance(value, Symbolic) else value.reshape(shape)


def _mapped(
    M: Array | sp.sparray, value: Array | Symbolic, shape: tuple[int, ...]
) -> Array | Symbolic:
    image = M @ _flatten(value)
    return Symbolic(image, shape) if isinstance(value, Symbolic) else image.reshape(shape)


def _flatten(value: Array | Symbolic) -> Array | cp.Expression:
    return value.flat if isinstance(value, Symbolic) else value.ravel()
