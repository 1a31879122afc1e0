"""A conic program as arrays, read from CVXPY and given back to it. The one conic dual is here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import AdvsvmError, SpecError
from advsvm.spec.cones import Cone, merge
from advsvm.spec.trees import without_values

BACKEND = "SCIPY"  # CVXPY's default backend cannot batch semidefinite cones


@dataclass(frozen=True)
class ConicSet:
    """The points ``z`` with ``G @ z + h`` in the cones.

    The largest ``cost @ z`` over the set is the smallest ``h @ y`` over the ``y`` in the dual
    cones with ``G.T @ y + cost == 0``.
    """

    G: sp.csr_array
    h: np.ndarray
    cones: tuple[Cone, ...]

    def constraints(self, z: cp.Expression) -> list:
        """Say that ``z`` is in the set, with one constraint per entry of ``cones``."""
        return [cone.constrain(self.G, z, self.h) for cone in self.cones]

    def multipliers(self, constraints: Sequence[cp.Constraint]) -> np.ndarray | None:
        """The dual point of those constraints after a solve, or None if they have none."""
        if any(constraint.dual_value is None for constraint in constraints):
            return None
        y = np.zeros(len(self.h))
        for cone, constraint in zip(self.cones, constraints):
            y[cone.rows] = cone.multipliers(constraint)
        return y

    def dual(self, cost: cp.Expression | np.ndarray) -> tuple[cp.Variable, list]:
        """Return ``y`` and constraints under which ``h @ y`` bounds ``cost @ z`` from above.

        ``cost`` may be affine in other variables. The first constraint is the equality.
        """
        y, members = self.dual_variable()
        return y, [self.G.T @ y + cost == 0, *members]

    def dual_variable(self) -> tuple[cp.Variable, list]:
        """Return ``y``, and the constraints that keep it in the dual cones."""
        y = cp.Variable(len(self.h), name="multipliers")
        identity, zero = sp.eye_array(y.size, format="csr"), np.zeros(y.size)
        members = [cone.constrain(identity, y, zero, dual=True) for cone in self.cones]
        return y, [c for c in members if c is not None]

    def into_dual(self, y: np.ndarray) -> np.ndarray:
        """Move ``y`` into the dual cones."""
        y = y.copy()
        for cone in self.cones:
            y[cone.rows] = cone.into_dual(y[cone.rows])
        return y

    def dual_centre(self) -> np.ndarray:
        """A point of size one well inside the dual cones."""
        centre = np.zeros(len(self.h))
        for cone in self.cones:
            centre[cone.rows] = cone.dual_centre()
        return centre

    def dual_to_primal(self) -> tuple[sp.csr_array, sp.csr_array]:
        """A linear map from the dual cones onto the cones, and one back."""
        size = len(self.h)
        source, factor = np.arange(size), np.ones(size)
        for cone in self.cones:
            if cone.kind == "zero":
                factor[cone.rows] = 0
            elif cone.kind == "exp":
                source[cone.rows], factor[cone.rows] = cone.rows[:, [1, 0, 2]], [-1, -1, np.e]
            elif cone.kind == "pow":
                factor[cone.rows] = [1 / cone.alpha, 1 / (1 - cone.alpha), 1]
        inverse = np.divide(1, factor, out=np.zeros(size), where=factor != 0)
        target = np.arange(size)
        return sp.csr_array((factor, (target, source))), sp.csr_array((inverse, (source, target)))

    def with_rows(self, G: sp.csr_array, h: np.ndarray, kind: str) -> "ConicSet":
        """The set with further linear constraints, ``zero`` or ``nonneg``."""
        cone = Cone(kind, len(self.h) + np.arange(len(h))[:, None])
        return ConicSet(sp.vstack([self.G, G], "csr"), np.r_[self.h, h], merge([*self.cones, cone]))

    def unstacked(self, most: float = np.inf) -> "ConicSet":
        """A constraint for each matrix, up to ``most``: a plain ``solve()`` warns of a stack."""
        cones = [
            replace(cone, rows=rows)
            for cone in self.cones
            for rows in (
                cone.rows[:, None] if cone.kind == "psd" and len(cone.rows) <= most else [cone.rows]
            )
        ]
        return replace(self, cones=tuple(cones))

    def beside(self, other: "ConicSet") -> "ConicSet":
        """The product of two sets."""
        moved = [replace(cone, rows=cone.rows + len(self.h)) for cone in other.cones]
        G = sp.csr_array(sp.block_diag([self.G, other.G], "csr"))
        return ConicSet(G, np.r_[self.h, other.h], merge([*self.cones, *moved]))


def conic_form(constraints: Sequence, variables: Sequence[cp.Variable]) -> ConicSet:
    """CVXPY's own conic form of DCP constraints.

    The leading columns are the entries of ``variables`` (plain ones, without attributes) in
    order, each flattened row by row. The remaining columns are CVXPY's auxiliaries.
    """
    entries = cp.hstack([cp.vec(v, order="C") for v in variables])
    # The objective numbers our entries, so that the documented key "c" reveals their columns.
    numbered = cp.Minimize(np.arange(1.0, entries.size + 1) @ entries)
    with compiling():
        objective, *copies = without_values([numbered, *constraints])
        data = cp.Problem(objective, copies).get_problem_data(
            cp.SCS, canon_backend=BACKEND, ignore_dpp=True
        )[0]
    columns = np.argsort(np.where(data["c"] > 0, data["c"], np.inf), kind="stable")
    dims = data["dims"]
    layout = [("zero", dims.zero, 1, 0.0), ("nonneg", dims.nonneg, 1, 0.0)]
    layout += [("soc", 1, size, 0.0) for size in dims.soc]
    layout += [("psd", 1, side * (side + 1) // 2, 0.0) for side in dims.psd]
    layout += [("exp", dims.exp, 3, 0.0), *(("pow", 1, 3, float(a)) for a in dims.p3d)]
    cones, start = [], 0
    for kind, count, size, alpha in layout:
        cones.append(Cone(kind, start + np.arange(count * size).reshape(count, size), alpha))
        start += count * size
    if start != len(data["b"]):
        raise SpecError(
            "CVXPY's conic form has rows in no cone that advsvm knows, which are the linear, "
            "second-order, semidefinite, exponential and power cones. If a cone constraint is "
            "hidden inside an expression, move it to the problem's constraints."
        )
    return ConicSet(sp.csr_array(-data["A"][:, columns]), np.asarray(data["b"]), merge(cones))


@contextmanager
def compiling() -> Iterator[None]:
    """Report what CVXPY raises on an expression of the user's as a `SpecError`."""
    try:
        yield
    except (AdvsvmError, MemoryError, Warning):
        raise
    except RecursionError:
        raise SpecError(
            "An expression is nested too deeply for CVXPY, which compiles by recursion. Give each "
            "step a variable and a constraint of its own."
        ) from None
    except Exception as error:
        raise SpecError(
            f"CVXPY itself cannot put this in conic form: it raised {error!r:.200}. Write the "
            "expression with other functions, and drop cp.real and cp.imag of what is real."
        ) from error
