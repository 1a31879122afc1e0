"""Named adversaries. Each is an ordinary spec, and gets its speed from its structure alone."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary, E, outer
from advsvm.spec.arrays import as_floats
from advsvm.spec.atoms import Frozen
from advsvm.spec.covariances import as_covariance
from advsvm.spec.frames import Axis, columns_of
from advsvm.spec.labels import by_name, matched, matched_square
from advsvm.spec.parameters import is_parametric
from advsvm.spec.symbols import columns_of_symbol

_RULES = ("auto", "neighbors")
_FOR_MANY_SIZES = (
    " For one per column, set it to 1 and pass {} as scale=. For one per row, write an Adversary "
    "whose function takes row_data."
)

Scale = ArrayLike | Mapping | str | None
Size: TypeAlias = float | cp.Expression

_LARGEST_FRACTION = 1024  # for a larger p, CVXPY's nearest fraction to 1 / p may be zero


class _Preset(Adversary):
    def __init__(self, **params: Any) -> None:
        self._params = {}
        self._update(params)

    def _check(self, params: dict[str, Any]) -> None:
        for name in params.keys() & {"sigma", "radius", "p"}:
            value, least = params[name], int(name == "p")
            if isinstance(value, str) and (value == "inf" if least else value in _RULES):
                continue
            if name != "p" and is_parametric(value):  # its value is checked when it is read
                value = np.zeros(value.shape)
            number = as_floats(value, name, infinite=name == "p")
            if number.ndim:
                lengths = "their square roots" if isinstance(self, MeanSquare) else "them"
                remedy = "" if name == "p" else _FOR_MANY_SIZES.format(lengths)
                raise SpecError(f"{name} must be one number, but has shape {number.shape}.{remedy}")
            if number < least:
                what = "at least 1" if least else "non-negative"
                raise SpecError(f"{name} must be {what}, but it is {value!r}.")


class _Scaled(_Preset):
    """A bound on the size of ``δ / scale``. A subclass states it for any vector, in `_bound`."""

    _DEFAULTS: ClassVar[dict[str, object]] = {"scale": None}
    """Of parameters that version 0.1.0 lacked. Its pickles get them, and ``repr`` omits them."""

    _spec: Any = None  # so that pickles store the parameters alone
    _unbiased: ClassVar[bool] = False

    def _bound(self, move: cp.Expression) -> cp.Constraint:
        raise NotImplementedError

    def _check(self, params: dict[str, Any]) -> None:
        super()._check(params)
        scale = params["scale"]
        if isinstance(scale, str) and scale != "row_data":
            raise SpecError(
                'scale must be an array of shape (d,), a mapping by column or "row_data", not '
                f"{scale!r}."
            )
        if scale is None or isinstance(scale, str):
            return
        scale = as_floats(_entries(scale), "scale")
        if scale.ndim != 1:
            raise SpecError(
                f"scale has shape {scale.shape}, but needs one number for each column: a flat "
                "array, or a dict by name. For one "
                'for each entry, use scale="row_data", and pass the table as row_data.'
            )
        if (scale < 0).any():
            raise SpecError("scale has negative entries. Use 0 to freeze a column.")

    def _matched(self, columns: Axis, d: int) -> dict[str, Any]:
        if self.scale is None or isinstance(self.scale, str):
            return self._params
        return {**self._params, "scale": column_scales(self.scale, columns, d)}

    def _constraints(
        self, xbar: cp.Expression, x: cp.Expression, row_data: cp.Expression | None
    ) -> list:
        mean = [E(xbar) == x] if self._unbiased else []
        if self.scale is None:
            return [*mean, self._bound(xbar - x)]
        if isinstance(self.scale, str):
            scale, frozen = _scale_of_each_entry(row_data, xbar.shape)
            return [*mean, self._bound((xbar - x) / scale), cp.multiply(frozen, xbar - x) == 0]
        scale = column_scales(self.scale, columns_of_symbol(xbar), xbar.size)
        if scale.all():
            return [*mean, self._bound((xbar - x) / scale.reshape(xbar.shape))]
        if not scale.any():
            return [*mean, self._bound(xbar - x), xbar == x]
        noisy, frozen = np.flatnonzero(scale), np.flatnonzero(scale == 0)
        move = (xbar[noisy] - x[noisy]) / scale[noisy]
        return [*mean, self._bound(move), xbar[frozen] == x[frozen]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, default in self._DEFAULTS.items():
            self._params.setdefault(name, default)

    def __repr__(self) -> str:
        text = super().__repr__()
        for name, default in self._DEFAULTS.items():
            text = text.replace(f", {name}={default}", "")
        return text


def _entries(value: Any) -> Any:
    return [*value.values()] if isinstance(value, Mapping) else value


def column_scales(scale: ArrayLike | Mapping, columns: Axis, d: int) -> np.ndarray:
    """A scale for each of ``d`` coordinates. One that goes by name freezes those that it omits."""
    if isinstance(scale, Mapping):
        return by_name(scale, "scale", columns, d, fill=0.0)
    numbers, names = as_floats(scale, "scale"), columns_of(scale, "scale")
    if names and names != columns and (columns or len(numbers) != d):
        if len(set(names)) < len(names):
            raise SpecError("scale names a column twice. Give each one number.")
        return by_name(dict(zip(names, numbers)), "scale", columns, d, fill=0.0)
    if len(numbers) != d:
        raise SpecError(
            f"scale has {len(numbers)} entries, but a point has {d} coordinates. Give one for "
            "each, with 0 for a column that is exact."
        )
    return numbers


def _scale_of_each_entry(
    row_data: cp.Expression | None, shape: tuple[int, ...]
) -> tuple[cp.Expression, cp.Expression]:
    """The scales with 1 in place of 0, which cannot divide, and the marks of those entries."""
    if row_data is None:
        raise SpecError('scale="row_data" needs the scales. Pass row_data=, shaped like the rows.')
    if row_data.shape != shape:
        raise SpecError(
            f'With scale="row_data", each row needs one scale for each coordinate: shape {shape}, '
            f"not {row_data.shape}. np.broadcast_to(scales, X.shape) repeats them."
        )
    frozen = Frozen(row_data)
    return row_data + frozen, frozen


def _number(value: Size | str) -> Size:
    if isinstance(value, str):
        raise SpecError(
            f"{value!r} is chosen from the training data, so only an estimator can use it. "
            "Pass a number, such as a fitted model's sigma_."
        )
    return value if is_parametric(value) else float(value)


def _norm(v: cp.Expression, p: float) -> cp.Expression:
    if v.size == 1:
        return cp.norm1(v)
    if _LARGEST_FRACTION < float(p) < np.inf:
        return cp.pnorm(v, float(p), approx=False)
    return cp.norm(v, int(p) if p in (1, 2) else float(p))


class MeanNorm(_Scaled):
    """Unbiased noise of bounded mean length: ``E δ = 0`` and ``E ‖δ‖_p <= sigma``.

    Parameters
    ----------
    sigma : float, cvxpy.Parameter, "auto" or "neighbors"
        In the units of the data. The two rules work only in an estimator.
    p : float
        From 1 to ``np.inf``.
    scale : array of shape (d,), mapping or "row_data", optional
        The bound is on ``δ / scale``, and 0 freezes a column. A mapping or Series goes by the
        columns' names, and freezes those that it omits. With ``"row_data"``, the array that is
        passed as ``row_data`` holds a scale for each entry.

    Examples
    --------
    >>> print(MeanNorm(0.1))
    MeanNorm(sigma=0.1, p=2)
      E(xbar) == x
      E(norm(xbar - x, 2)) <= 0.1
    """

    _unbiased = True

    def __init__(self, sigma: Size | str, p: float = 2, scale: Scale = None) -> None:
        super().__init__(sigma=sigma, p=p, scale=scale)

    def _bound(self, move: cp.Expression) -> cp.Constraint:
        return E(_norm(move, self.p)) <= _number(self.sigma)


class MeanSquare(_Scaled):
    """Unbiased noise of bounded total variance: ``E δ = 0`` and ``E ‖δ‖₂² <= sigma``.

    Parameters
    ----------
    sigma : float or cvxpy.Parameter
        A variance summed over the coordinates, not a standard deviation.
    scale : array of shape (d,), mapping or "row_data", optional
        As in `MeanNorm`.

    Examples
    --------
    >>> print(MeanSquare(0.5))
    MeanSquare(sigma=0.5)
      E(xbar) == x
      E(sum_squares(xbar - x)) <= 0.5
    """

    _unbiased = True

    def __init__(self, sigma: Size, scale: Scale = None) -> None:
        super().__init__(sigma=sigma, scale=scale)

    def _bound(self, move: cp.Expression) -> cp.Constraint:
        return E(cp.sum_squares(move)) <= _number(self.sigma)


class Covariance(_Preset):
    """Unbiased noise of bounded covariance: ``E δ = 0`` and ``E δδᵀ ⪯ S``.

    Parameters
    ----------
    S : array, DataFrame or cvxpy.Parameter of shape (d, d)
        Symmetric and positive semidefinite, to within its own rounding.

    Examples
    --------
    >>> Covariance([[2, 1], [1, 2]])
    Covariance(S=[[2, 1], [1, 2]])
    """

    def __init__(self, S: ArrayLike | cp.Expression) -> None:
        super().__init__(S=S)

    def _check(self, params: dict[str, Any]) -> None:
        S = matched_square(params["S"], "S", None)
        S = np.zeros(S.shape) if is_parametric(S) else as_floats(S, "S")
        S = S.reshape(1, 1) if S.size == 1 else S
        if S.ndim != 2 or len(S) != S.shape[1]:
            raise SpecError(f"S must be a (d, d) matrix, but has shape {S.shape}. Try np.diag(S).")
        as_covariance(S, "S")

    def _matched(self, columns: Axis, d: int) -> dict[str, Any]:
        return {"S": matched_square(self.S, "S", columns)}

    @staticmethod
    def _spec(xbar: cp.Expression, x: cp.Expression, S: cp.Expression) -> list:
        if not is_parametric(S):
            S = np.atleast_2d(as_floats(S, "S"))
        elif S.ndim < 2:
            S = cp.reshape(S, (1, 1), order="C")
        if S.shape[0] != xbar.size:
            raise SpecError(
                f"S has shape {S.shape}, but a point has {xbar.size} coordinates. Pass a full "
                f"symmetric matrix, such as s * np.eye({xbar.size})."
            )
        return [E(xbar) == x, E(outer(xbar - x)) << S]


class Wasserstein(_Scaled):
    """The Wasserstein ball around the rows: ``E ‖δ‖_p <= radius``, pooled over them.

    Parameters
    ----------
    radius : float or cvxpy.Parameter
        A length, whatever the order.
    p : float
        The norm that measures a move, from 1 to ``np.inf``.
    order : 1 or 2
        The type of the ball. With 2, the constraint is ``E ‖δ‖_p² <= radius²``.
    scale : array of shape (d,), mapping or "row_data", optional
        As in `MeanNorm`.

    Examples
    --------
    >>> print(Wasserstein(0.3))
    Wasserstein(radius=0.3, p=2)
      E(norm(xbar - x, 2), pooled=True) <= 0.3
    >>> print(Wasserstein(0.5, order=2))
    Wasserstein(radius=0.5, p=2, order=2)
      E(sum_squares(xbar - x), pooled=True) <= 0.25
    """

    _DEFAULTS: ClassVar[dict[str, object]] = {"order": 1, "scale": None}

    def __init__(self, radius: Size, p: float = 2, order: int = 1, scale: Scale = None) -> None:
        super().__init__(radius=radius, p=p, order=order, scale=scale)

    def _check(self, params: dict[str, Any]) -> None:
        super()._check(params)
        order = params["order"]
        if not isinstance(order, Real) or order not in (1, 2):
            raise SpecError(
                f"order must be 1 or 2, but it is {order!r}. For order ∞, use Ball(radius, p). For "
                "another order k, write E(cp.norm(xbar - x, p) ** k, pooled=True) <= radius**k in "
                "an Adversary."
            )

    def _bound(self, move: cp.Expression) -> cp.Constraint:
        if self.order == 1:
            cost = _norm(move, self.p)
        elif self.p == 2 or move.size == 1:
            cost = cp.sum_squares(move)
        else:
            cost = cp.square(_norm(move, self.p))
        radius = _number(self.radius)
        if self.order == 1:
            return E(cost, pooled=True) <= radius
        if isinstance(radius, cp.Expression) and not radius.is_nonneg():
            return E(cost, pooled=True) <= radius * cp.abs(radius)  # a square would hide its sign
        return E(cost, pooled=True) <= radius**2


class Ball(_Scaled):
    """Any move of bounded length: ``‖δ‖_p <= radius`` almost surely.

    Parameters
    ----------
    radius : float or cvxpy.Parameter
        A parameter counts at its current value, and so cannot enter a program.
    p : float
        From 1 to ``np.inf``.
    scale : array of shape (d,), mapping or "row_data", optional
        As in `MeanNorm`.

    Examples
    --------
    >>> print(Ball(1.0))
    Ball(radius=1.0, p=2)
      norm(xbar - x, 2) <= 1.0
    """

    def __init__(self, radius: Size, p: float = 2, scale: Scale = None) -> None:
        super().__init__(radius=radius, p=p, scale=scale)

    def _bound(self, move: cp.Expression) -> cp.Constraint:
        return _norm(move, self.p) <= _number(self.radius)


class Box(_Preset):
    """The support ``lower <= xbar <= upper``.

    Parameters
    ----------
    lower, upper : float, array of shape (d,), or mapping with every column's name
        Entries may be infinite.

    Examples
    --------
    >>> MeanSquare(0.5) & Box(0, 1)
    MeanSquare(sigma=0.5) & Box(lower=0, upper=1)
    """

    def __init__(self, lower: ArrayLike | Mapping, upper: ArrayLike | Mapping) -> None:
        super().__init__(lower=lower, upper=upper)

    def _check(self, params: dict[str, Any]) -> None:
        lower, upper = (as_floats(_entries(v), k, infinite=True) for k, v in params.items())
        if lower.ndim > 1 or upper.ndim > 1 or len({lower.size, upper.size} - {1}) > 1:
            raise SpecError(
                f"lower and upper have shapes {lower.shape} and {upper.shape}. Each must be a "
                "number, or hold one number per coordinate."
            )
        # Which entries face each other may depend on the labels of x.
        if not any(isinstance(v, Mapping) or columns_of(v, k) for k, v in params.items()):
            _refuse_empty_box(lower, upper)

    def _matched(self, columns: Axis, d: int) -> dict[str, Any]:
        return {
            name: by_name(v, name, columns, d)
            if isinstance(v, Mapping)
            else matched(v, name, columns)
            for name, v in self._params.items()
        }

    @staticmethod
    def _spec(xbar: cp.Expression, x: cp.Expression, lower: ArrayLike, upper: ArrayLike) -> list:
        lower, upper = (np.squeeze(as_floats(b, "bound", infinite=True)) for b in (lower, upper))
        if {lower.size, upper.size} - {1, xbar.size}:
            raise SpecError(
                f"The box has {max(lower.size, upper.size)} bounds, but a point has {xbar.size} "
                "coordinates. Give one bound for each, or a single number."
            )
        _refuse_empty_box(lower, upper)
        return [lower <= xbar, xbar <= upper]


def _refuse_empty_box(lower: np.ndarray, upper: np.ndarray) -> None:
    if (lower > upper).any():
        raise SpecError("The box is empty, since lower exceeds upper. Swap or widen them.")
