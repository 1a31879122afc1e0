"""Solve a conic program in units of our choosing, and measure how wrong the answer can be."""

from dataclasses import dataclass
from typing import TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.duality.membership import violation
from advsvm.duality.program import Program
from advsvm.reformulate.equilibration import Equilibration
from advsvm.solvers.backend import maximise, solve
from advsvm.solvers.solver import Solver
from advsvm.spec.interval import EPS

ROUNDING = 4 * EPS  # of a sum, relative to the sizes of its terms
_ROUNDS = 5  # answers, at most. Each sets the units of the next solve
_MARGIN = 100  # an answer this many times better than the tolerance is not improved on
_NEGLIGIBLE = 1e-6  # a value below this share of its natural unit is a solver's zero
_ACCURACY = 1e-11  # about the most that Clarabel reaches on a program of unit size

Frame: TypeAlias = tuple[sp.csr_array, np.ndarray, np.ndarray]
"""A map of the rows, an origin, and units for the columns."""


@dataclass(frozen=True)
class Optimum:
    """A solver's point ``z``, with what we recomputed from it and from its multipliers.

    The minimum is within ``error`` of ``value``. ``residual`` is the point's relative
    infeasibility, ``scale`` the size of the objective, and ``reach`` the move in each entry of
    ``z`` that could change the objective by about ``scale``. ``y`` holds the multipliers of the
    program's rows after the map ``rows``.
    """

    z: np.ndarray
    value: float
    error: float
    residual: float
    scale: float
    reach: np.ndarray
    y: np.ndarray
    rows: sp.csr_array


class Search:
    """Finds a program's optimum, solving again round each answer until it is accurate."""

    def __init__(
        self, program: Program, scaling: Equilibration | None = None, solver: Solver | None = None
    ) -> None:
        self.program, self.solver = program, solver or Solver()
        self.scaling = scaling or Equilibration.fitted(program.feasible, program.cost)

    def scale(self, value: float, z: np.ndarray) -> float:
        """The size of the objective at ``z``, where it has this value.

        That is the usual ``max(1, |value|)``, made smaller in two ways: a constant term does not
        count, and the 1 gives way to the objective's natural unit if that is less. A value of 0
        has no size to go by, so it keeps the unit that the data has about the user's origin.
        """
        slopes = np.abs(self.program.cost)
        size = min(abs(value), slopes @ np.abs(z))
        unit = min(1.0, slopes @ self.scaling.magnitudes) or 1.0
        centred = min(unit, slopes @ self.scaling.units)
        return float(max(size, centred) if size > _NEGLIGIBLE * centred else unit)

    def frame(self, near: Optimum | None = None) -> Frame:
        """From the data alone, or round an answer."""
        if near is None:
            return self.scaling.rows(), self.scaling.centre, self.scaling.units
        return self.scaling.rows(near.z, near.reach), near.z, near.reach

    def users_frame(self) -> Frame:
        """The units in which the program was written."""
        ones = np.ones_like(self.scaling.units)
        return self.scaling.unturn(), 0 * ones, ones

    def optimum(self, tol: float, scale: float | None = None) -> Optimum | None:
        """The best answer found, or None if the solver offers no point.

        It aims for an error well within ``tol * scale``, by default the objective's own scale.
        """
        found: list[Optimum] = []

        def fault(optimum: Optimum) -> float:
            return max(optimum.error / optimum.scale, optimum.residual)

        frames = [self.frame(), self.users_frame()]
        while frames and len(found) < _ROUNDS:
            answer = self.solve(frames.pop(0), scale)
            if answer is not None:
                found.append(answer)
                if fault(answer) <= tol / _MARGIN:
                    break
                frames.insert(0, self.frame(answer))
            if self.solver.stopped:
                break
        return min(found, key=fault, default=None)

    def status(self) -> str:
        """What the solver says of a program that gave no optimum. Nothing checks it."""
        rows, centre, units = self.frame()
        z, cost = cp.Variable(len(units)), self.program.cost * units
        constraints = self.scaling.scaled(rows, centre, units).constraints(z)
        objective = cp.Minimize(cost / (np.abs(cost).max() or 1) @ z)
        return solve(cp.Problem(objective, constraints), self.solver)

    def solve(
        self,
        frame: Frame,
        scale: float | None = None,
        accuracy: float = _ACCURACY,
        weight: float = 1.0,
    ) -> Optimum | None:
        """One solve, in which the largest cost is ``weight``."""
        rows, centre, units = frame
        cost = self.program.cost * units
        size = (np.abs(cost).max() or 1.0) / weight
        local = self.scaling.scaled(rows, centre, units)
        answer = maximise(local, -cost / size, solver=self.solver, accuracy=accuracy)
        if answer is None:
            return None
        return self._measure(
            centre + units * answer[0], size * local.into_dual(answer[1]), rows, scale
        )

    def _measure(
        self, z: np.ndarray, y: np.ndarray, rows: sp.csr_array, scale: float | None
    ) -> Optimum:
        """Judge ``z`` against the dual point ``y`` of the mapped rows.

        For any feasible ``z + step``, the objective is at least its value at ``z``, less
        ``y @ slack``, plus ``imbalance @ step``. The imbalance is charged for a step of ``reach``.
        """
        G, h, cost = self.scaling.G, self.scaling.h, self.program.cost
        value = float(cost @ z + self.program.offset)
        scale = scale or self.scale(value, z)
        mapped, slack = rows @ G, G @ z + h
        force = np.abs(cost) + abs(mapped).T @ np.abs(y)
        extent = np.maximum.reduce([np.abs(z), self.scaling.units, self.scaling.magnitudes])
        reach = extent / np.maximum(1, extent * force / scale)
        imbalance = np.abs(cost - mapped.T @ y) @ reach
        terms = np.abs(rows.T @ y) @ (abs(G) @ np.abs(z) + np.abs(h)) + abs(self.program.offset)

        near = self.scaling.rows(z, reach) @ slack
        residual = max(
            violation(cone.kind, near[cone.rows], np.ones(cone.rows.shape), _exponents(cone.alpha))
            for cone in self.program.feasible.cones
        )
        # Cone by cone, so that a violation in one cannot cancel the slack in another.
        products = y * (rows @ slack)
        gap = sum(np.abs(products[c.rows].sum(axis=1)).sum() for c in self.program.feasible.cones)
        error = gap + imbalance + ROUNDING * terms
        return Optimum(z, value, error, residual, scale, reach, y, rows)


def _exponents(alpha: float) -> np.ndarray:
    return np.array([alpha, 1 - alpha])
