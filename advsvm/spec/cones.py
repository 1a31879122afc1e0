"""The cones that CVXPY compiles to: membership as a constraint, and repair in NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import isqrt

import cvxpy as cp
import numpy as np
import scipy.sparse as sp


@dataclass(frozen=True)
class Cone:
    """Many cones of one kind and size. Each line of ``rows`` lists the entries of one cone.

    ``zero`` and ``nonneg`` have size 1. ``soc`` is ``(t, v)`` with ``‖v‖ <= t``. ``psd`` holds the
    upper triangle row by row, off-diagonals times √2. ``exp`` is ``(x, y, z)`` with
    ``y exp(x/y) <= z``, and ``pow`` is ``(x, y, z)`` with ``x^alpha y^(1-alpha) >= |z|``.
    """

    kind: str
    rows: np.ndarray
    alpha: float = 0.0

    @property
    def order(self) -> int:
        """The side of a ``psd`` cone's matrix."""
        return isqrt(2 * self.rows.shape[1])

    def __str__(self) -> str:
        count, size = self.rows.shape
        if self.kind in ("zero", "nonneg"):
            return f"{count} linear {'equalities' if self.kind == 'zero' else 'inequalities'}"
        name = {
            "soc": f"second-order cones of size {size}",
            "psd": f"semidefinite cones (LMI) of size {self.order}x{self.order}",
            "exp": "exponential cones",
            "pow": "power cones",
        }
        return f"{count} {name[self.kind]}"

    def constrain(
        self, G: sp.csr_array, z: cp.Expression, h: np.ndarray, dual: bool = False
    ) -> cp.Constraint:
        """Return one constraint: ``G @ z + h`` is in these cones, or in their duals.

        The dual of the zero cone is everything, and gives None.
        """

        def entries(rows: np.ndarray, mix: sp.csr_array | None = None) -> cp.Expression:
            M, c = G[rows.ravel()], h[rows.ravel()]
            if mix is not None:
                M, c = mix @ M, mix @ c
            return M @ z + c if c.any() else M @ z

        count, size = self.rows.shape
        if self.kind == "zero":
            return None if dual else entries(self.rows) == 0
        if self.kind == "nonneg":
            return entries(self.rows) >= 0
        if self.kind == "soc":
            tail = cp.reshape(entries(self.rows[:, 1:]), (count, size - 1), order="C")
            return cp.SOC(entries(self.rows[:, 0]), tail, axis=1)
        if self.kind == "psd":
            full = entries(self.rows, sp.kron(sp.eye_array(count), unpack(self.order), "csr"))
            # CVXPY's default backend warns about three axes, so a single matrix gets two.
            shape = (count, self.order, self.order)[count == 1 :]
            return cp.reshape(full, shape, order="C") >> 0
        u, v, w = (entries(rows) for rows in self.rows.T)
        if self.kind == "exp":
            return cp.ExpCone(-v, -u, np.e * w) if dual else cp.ExpCone(u, v, w)
        if dual:
            u, v = u / self.alpha, v / (1 - self.alpha)
        return cp.PowCone3D(u, v, w, np.full(count, self.alpha))

    def multipliers(self, constraint: cp.Constraint) -> np.ndarray:
        """Read the dual point of ``constrain(...)`` after a solve, in the shape of ``rows``."""
        count = len(self.rows)
        value = constraint.dual_value
        if self.kind == "psd":
            return np.reshape(value, (count, -1)) @ unpack(self.order)
        if self.kind in ("zero", "nonneg"):
            return np.reshape(value, (count, 1)) * (-1 if self.kind == "zero" else 1)
        return np.hstack([np.reshape(part, (count, -1)) for part in value])

    def dual_centre(self) -> np.ndarray:
        """A point of size one well inside the dual cone. That of the zero cone needs none."""
        size = self.rows.shape[1]
        if self.kind == "psd":
            return np.eye(self.order).ravel() @ unpack(self.order)
        centres = {"zero": [0.0], "exp": [-1.0, 0.0, 1.0], "pow": [1.0, 1.0, 0.0]}
        return np.array(centres[self.kind]) if self.kind in centres else np.eye(1, size)[0]

    def into_dual(self, y: np.ndarray) -> np.ndarray:
        """Move each line of ``y`` into the dual cone. A line that is inside stays as it is.

        It ends on the boundary, to rounding. The checker needs it provably inside, and has its own
        repair in ``certify/dual_cones.py``.
        """
        y = y.copy()
        if self.kind == "nonneg":
            y = np.maximum(y, 0)
        elif self.kind == "soc":
            y[:, 0] = np.maximum(y[:, 0], np.linalg.norm(y[:, 1:], axis=1))
        elif self.kind == "psd":
            square = (y @ unpack(self.order).T).reshape(-1, self.order, self.order)
            lack = np.maximum(-np.linalg.eigvalsh(square)[:, :1], 0)
            y += lack * self.dual_centre()
        elif self.kind == "exp":
            # The dual cone is -u exp(v/u - 1) <= w with u < 0, and its face u = 0, v >= 0.
            u, w = np.minimum(y[:, 0], 0), np.maximum(y[:, 2], 1e-300)
            with np.errstate(divide="ignore", invalid="ignore"):
                least = np.where(u < 0, u * (1 + np.log(w) - np.log(-u)), 0)
            y = np.column_stack([u, np.maximum(y[:, 1], least), w])
        elif self.kind == "pow":
            y[:, :2] = np.maximum(y[:, :2], 0)
            share = np.array([self.alpha, 1 - self.alpha])
            most = np.prod((y[:, :2] / share) ** share, axis=1)
            y[:, 2] = np.clip(y[:, 2], -most, most)
        return y


@cache
def unpack(order: int) -> sp.csr_array:
    """The map from a ``psd`` cone's entries to the flattened matrix. Its transpose packs."""
    i, j = np.triu_indices(order)
    weight = np.tile(np.where(i == j, 0.5, np.sqrt(0.5)), 2)
    where = np.r_[i * order + j, j * order + i], np.tile(np.arange(len(i)), 2)
    return sp.csr_array((weight, where), shape=(order * order, len(i)))


def merge(cones: Iterable[Cone]) -> tuple[Cone, ...]:
    """Join cones of equal kind and size, so that each takes a single CVXPY constraint."""
    alike: dict[tuple, list[Cone]] = {}
    for cone in cones:
        if cone.rows.size:
            kind = "nonneg" if cone.rows.shape[1] == 1 and cone.kind != "zero" else cone.kind
            alike.setdefault((kind, cone.rows.shape[1], cone.alpha), []).append(cone)
    return tuple(
        replace(group[0], kind=key[0], rows=np.vstack([cone.rows for cone in group]))
        for key, group in alike.items()
    )
