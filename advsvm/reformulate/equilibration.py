"""Changes of units for a conic program that leave its cones as they are.

Linear rows scale one by one. The rows of other cones are tied: ``4pq >= ‖v‖²`` (a second-order
cone, turned by 45°) lets ``p`` and ``q`` scale freely if ``v`` takes their geometric mean. That
undoes the constant 1 which CVXPY puts beside every square, whatever its size.
"""

from dataclasses import dataclass

import numpy as np
import qdldl
import scipy.sparse as sp

from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet

CANCELLED = 1e-10
"""A row's value at the centre is only the error of least squares, below this share of its size."""

COST_WEIGHT = 0.01
"""Of the cost's entries in the fit, so that they only settle what the constraints leave open."""

COLUMN_RIDGE, ROW_RIDGE = 1e-8, 1e-10
"""They make the fit unique. The first is larger, so that a unit that nothing settles is 1."""

SMALL_ENTRY = 2.0
"""An entry whose logarithm comes out this far below zero keeps a quarter of its weight."""

CENTRE_RIDGE = 1e-10
"""Of the normal equations' diagonal, for a centre that the rows do not determine."""

REWEIGHTINGS, REFINEMENTS = 4, 4
"""Passes for the units, and for the centre. Both need only be roughly right."""

_NONE = np.zeros(0)


@dataclass(frozen=True)
class Equilibration:
    """A conic set's natural origin and units, and maps that bring its rows to unit size.

    Attributes
    ----------
    G, h
        The set's, after the map ``turn`` of its second-order cones. Computing ``1 + t`` would
        round ``t`` off.
    centre, units
        The point that comes closest to making every row 0, and the columns' typical distance
        from it. Neither depends on where the user put the origin.
    magnitudes
        The columns' typical distance from the user's origin.
    sizes
        The rows' typical sizes, within ``units`` of the centre.
    """

    G: sp.csr_array
    h: np.ndarray
    cones: tuple[Cone, ...]
    turn: sp.csr_array
    centre: np.ndarray
    units: np.ndarray
    magnitudes: np.ndarray
    sizes: np.ndarray

    @classmethod
    def fitted(cls, feasible: ConicSet, cost: np.ndarray) -> "Equilibration":
        """The units that the data suggests."""
        cones, n_rows = feasible.cones, len(feasible.h)
        turn, ties = _turn(cones, n_rows), _ties(cones, n_rows)
        G, h = turn @ feasible.G, turn @ feasible.h
        magnitudes, sizes = _equilibrate(G, h, cost, ties)
        scaled = sp.diags_array(1 / sizes) @ G @ sp.diags_array(magnitudes)
        centre = magnitudes * _least_squares(scaled, -h / sizes)
        left = G @ centre + h
        left[np.abs(left) < CANCELLED * sizes] = 0
        units, sizes = _equilibrate(G, left, cost, ties)
        return cls(G, h, cones, turn, centre, units, magnitudes, sizes)

    def carried_to(
        self, feasible: ConicSet, unit: np.ndarray = _NONE, size: np.ndarray = _NONE
    ) -> "Equilibration":
        """The same units, for a set that begins with our columns and with some of our rows.

        Its further columns have the units ``unit`` about zero, and its last rows these sizes.
        """
        turn = _turn(feasible.cones, len(feasible.h))
        return Equilibration(
            turn @ feasible.G,
            turn @ feasible.h,
            feasible.cones,
            turn,
            np.r_[self.centre, np.zeros(len(unit))],
            np.r_[self.units, unit],
            np.r_[self.magnitudes, unit],
            np.r_[self.sizes[: len(feasible.h) - len(size)], size],
        )

    def rows(self, z: np.ndarray | None = None, units: np.ndarray | None = None) -> sp.csr_array:
        """A map from ``G @ z + h`` to the cones, after which each row has about size 1.

        Sizes come from the data alone, or from the points within ``units`` of ``z``.
        """
        sizes = self.sizes
        if z is not None:
            near = np.abs(self.G @ z + self.h) + abs(self.G) @ units
            ties = _ties(self.cones, len(sizes))
            sizes = np.exp(ties @ np.log(np.where(near > 0, near, sizes)))
        scale = sp.diags_array(1 / sizes, format="csr")
        for cone in self.cones:
            if cone.kind == "exp":  # a factor on z alone is paid for by adding its log times y to x
                x, y, top = cone.rows.T
                shear = np.log(sizes[y] / sizes[top]) / sizes[y]
                scale = scale + sp.csr_array((shear, (x, y)), shape=scale.shape)
        return self.unturn() @ scale

    def scaled(self, rows: sp.csr_array, centre: np.ndarray, units: np.ndarray) -> ConicSet:
        """The feasible set, in the coordinates ``(z - centre) / units`` and with rows mapped."""
        matrix = sp.csr_array(rows @ self.G @ sp.diags_array(units))
        return ConicSet(matrix, rows @ (self.G @ centre + self.h), self.cones)

    def unturn(self) -> sp.csr_array:
        """The map from ``G @ z + h`` to the cones that changes no size."""
        return sp.csr_array(sp.diags_array(1 / self.turn.power(2).sum(axis=1)) @ self.turn)


def _turn(cones: tuple[Cone, ...], n_rows: int) -> sp.csr_array:
    """Replace the first two rows of each second-order cone by half their sum and difference."""
    pairs = [cone.rows[:, :2] for cone in cones if cone.kind == "soc"]
    p, q = np.vstack([np.zeros((0, 2), int), *pairs]).T
    diagonal = np.ones(n_rows)
    diagonal[p], diagonal[q] = 0.5, -0.5
    across = sp.csr_array((diagonal[p], (p, q)), shape=(n_rows, n_rows))
    return sp.csr_array(sp.diags_array(diagonal) + across + across.T)


def _ties(cones: tuple[Cone, ...], n_rows: int) -> sp.csr_array:
    """Each row's log-size, as a weighted mean of those of two rows that may scale freely."""
    first, second, share = np.arange(n_rows), np.arange(n_rows), np.full(n_rows, 0.5)
    for cone in cones:
        rows = cone.rows
        if cone.kind in ("soc", "pow"):
            first[rows[:, 2:]], second[rows[:, 2:]] = rows[:, [0]], rows[:, [1]]
            share[rows] = cone.alpha or 0.5
        elif cone.kind == "exp":
            first[rows[:, 0]] = second[rows[:, 0]] = rows[:, 1]
        elif cone.kind == "psd":
            i, j = np.triu_indices(cone.order)
            first[rows], second[rows] = rows[:, i == j][:, i], rows[:, i == j][:, j]
    where = np.tile(np.arange(n_rows), 2), np.r_[first, second]
    return sp.csr_array((np.r_[share, 1 - share], where), shape=(n_rows, n_rows))


def _equilibrate(
    G: sp.csr_array, h: np.ndarray, cost: np.ndarray, ties: sp.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Column units and row sizes that bring the nonzero data closest to 1, in logarithms.

    This is the scaling of Curtis and Reid, reweighted so that stray entries count for little.
    The cost, which has a size of its own, only settles what the constraints leave open, and a
    unit that nothing settles is 1.
    """
    m, n = G.shape
    data = sp.block_array([[G, sp.csr_array(h[:, None])], [sp.csr_array(cost[None]), None]]).tocoo()
    data.eliminate_zeros()
    by_row = sp.block_diag([ties, [[1.0]]], format="csr")[data.row]
    by_column = sp.eye_array(n + 1, n, format="csr")[data.col]
    design, logs = sp.hstack([-by_column, by_row], format="csr"), np.log(np.abs(data.data))
    prior = np.where(data.row == m, COST_WEIGHT, 1.0)
    ridge = np.r_[np.full(n, COLUMN_RIDGE), np.full(m + 1, ROW_RIDGE)]
    excess = _first_impression(data.row, data.col, logs, data.col == n)
    for _ in range(REWEIGHTINGS):
        # An entry that comes out small is harmless, and one that comes out large is not.
        shortfall = np.minimum(excess, 0) / SMALL_ENTRY
        weighted = sp.diags_array(prior / (1 + shortfall**2) ** 2) @ design
        fit = _factorise(design.T @ weighted, ridge).solve(weighted.T @ logs)
        excess = logs - design @ fit
    return np.exp(fit[:n]), np.exp(ties @ fit[n:-1])


def _first_impression(
    row: np.ndarray, column: np.ndarray, logs: np.ndarray, constant: np.ndarray
) -> np.ndarray:
    """The log of how much each entry matters, if the user's own units are taken on trust.

    A coefficient matters if it leads its row or its column. A constant matters if it is like its
    row's coefficients, unlike the 1e9 or 1e-12 of a bound that stands for infinity or zero.
    """
    tops = []
    for index in (row, column):
        top = np.full(index.max() + 1, -np.inf)
        np.maximum.at(top, index[~constant], logs[~constant])
        tops.append(np.where(np.isfinite(top[index]), top[index], logs))
    odd = np.abs(logs - tops[0])
    odd -= odd[constant & (tops[0] != logs)].min(initial=odd.max())
    return np.where(constant, -odd, logs - np.minimum(*tops))


def _least_squares(matrix: sp.csr_array, target: np.ndarray) -> np.ndarray:
    normal = matrix.T @ matrix
    factors = _factorise(normal, CENTRE_RIDGE * np.maximum(normal.diagonal(), 1))
    solution = np.zeros(matrix.shape[1])
    for _ in range(REFINEMENTS):  # each pass removes what the ridge and rounding left
        solution += factors.solve(matrix.T @ (target - matrix @ solution))
    return solution


def _factorise(normal: sp.csr_array, ridge: np.ndarray) -> qdldl.Solver:
    return qdldl.Solver(sp.csc_matrix(normal + sp.diags_array(ridge)))
