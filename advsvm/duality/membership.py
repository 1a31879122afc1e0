"""How far numbers are from a cone, relative to the size of each entry."""

from collections.abc import Callable

import numpy as np

from advsvm.spec.cones import Cone, unpack

_DECADES = 17.0  # a relative violation below 1e-17 is less than rounding, and counts as none
_BISECTIONS = 20  # of the range of its logarithm, which gives four digits


def violation(
    kind: str,
    lines: np.ndarray,
    sizes: np.ndarray,
    exponents: np.ndarray | None = None,
    dual: bool = False,
) -> float:
    """The least ``s`` for which moving each entry by ``s * sizes`` puts every line in the cone.

    Lines are laid out as in ``Cone``. A power cone may be longer: ``Π wᵢ^exponentsᵢ >= |z|`` for
    the line ``(w, z)``. With ``dual``, the cone is the dual one.
    """
    if kind == "zero" and dual:
        return 0.0
    if np.isnan(lines).any():
        return np.inf
    if kind == "zero":
        return float(np.max(np.abs(lines) / sizes, initial=0))
    if kind == "nonneg":
        return float(np.max(np.maximum(-lines, 0) / sizes, initial=0))
    if kind == "soc":
        lack = np.linalg.norm(lines[:, 1:], axis=1) - lines[:, 0]
        return float(np.max(lack / sizes.max(axis=1), initial=0))
    if kind == "psd":
        order = Cone(kind, lines).order
        matrix, size = ((a @ unpack(order).T).reshape(-1, order, order) for a in (lines, sizes))
        root = np.sqrt(np.einsum("kii->ki", size))
        least = np.linalg.eigvalsh(matrix / root[:, :, None] / root[:, None, :])
        return float(np.max(-least, initial=0))
    if kind == "exp":
        if dual:
            lines, sizes = lines[:, [1, 0, 2]] * [-1, -1, np.e], sizes[:, [1, 0, 2]]
        # y·log(z/y) can fall as y grows, so x moves at least as fast as y, or y stays.
        move = np.column_stack([-sizes[:, :2].max(axis=1), sizes[:, 1:]])
        without_y = move * [1, 0, 1]
        return _bisect(lambda s: (_in_exp(lines + s * move) | _in_exp(lines + s * without_y)).all())
    assert exponents is not None  # a power cone
    base, top = lines[:, :-1] / (exponents if dual else 1), np.abs(lines[:, -1])
    return _bisect(lambda s: _in_pow(base + s * sizes[:, :-1], top - s * sizes[:, -1], exponents))


def _in_exp(lines: np.ndarray) -> np.ndarray:
    x, y, z = lines.T
    with np.errstate(divide="ignore", invalid="ignore"):
        return (y > 0) & (z > 0) & (x <= y * (np.log(z) - np.log(y)))


def _in_pow(base: np.ndarray, top: np.ndarray, exponents: np.ndarray) -> bool:
    return bool((base >= 0).all() and (np.prod(base**exponents, axis=1) >= top).all())


def _bisect(inside: Callable[[float], bool]) -> float:
    """The least ``s`` with ``inside(s)``, by bisection of its logarithm."""
    low, high = -_DECADES, _DECADES
    if inside(10**low):
        return 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if inside(10**middle) else (middle, high)
    return 10**high
