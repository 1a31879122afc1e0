"""Refuse a program that is too large to build or to solve.

The figures in bytes are fitted to measured peaks of the address space, and err on the high side.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from advsvm.errors import TooLarge
from advsvm.memory import FEWER, check_memory, fits
from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet

MAX_RAISED_ENTRIES = 5_000_000  # dense, in one row's LMIs; a solve then takes a minute
MAX_DEGREE = 16  # even central moments have lost most of their digits by then
MAX_MOMENT_MATRIX = 130  # its order; a solver then takes about a minute for each cell

TABLE_BYTES = 150
"""For each entry of a table, such as rows × pieces × coordinates, that is worked on at once. The
checker and the compiler each hold nearly twenty arrays of that shape."""


@dataclass(frozen=True)
class Size:
    """Of a conic program.

    Attributes
    ----------
    lines, nonzeros
        The rows plus the columns of its matrix, and the entries that are stored.
    dense
        The entries of an interior-point method's Hessian on the LMIs. An LMI of order ``k`` has
        ``k(k + 1) / 2`` rows, and so a dense block of about ``k⁴ / 4``.
    """

    lines: float
    nonzeros: float
    dense: float = 0.0

    @classmethod
    def of(cls, program: ConicSet) -> "Size":
        """A solver splits a sparse LMI into cliques, whose order is taken from its mean degree."""
        G, dense = program.G, 0.0
        if lmis := [cone.rows for cone in program.cones if cone.kind == "psd"]:
            used = (np.diff(G.tocsr().indptr) > 0) | (program.h != 0)
            for rows in lmis:
                dense += (used[rows].sum(axis=1, dtype=float) ** 3).sum() / rows.shape[1]
        return cls(sum(G.shape), G.nnz, dense)

    @classmethod
    def least(cls, atoms: int, d: int, lifted: bool) -> "Size":
        """If each atom has a mass and a move in ``d`` coordinates, and perhaps their products."""
        each = (d + 1) * (d + 2) // 2 if lifted else d + 1
        return cls(2 * atoms * each, 2 * atoms * each, atoms * each**2 * lifted)

    def times(self, count: float) -> "Size":
        return Size(count * self.lines, count * self.nonzeros, count * self.dense)


@dataclass(frozen=True)
class Footprint:
    """The bytes that some work on a program takes, for each unit of its `Size`.

    ``pair`` is for each pair of lines, which a solver with dense matrices holds.
    """

    line: float
    nonzero: float
    dense: float = 0.0
    pair: float = 0.0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.line + other.line,
            self.nonzero + other.nonzero,
            self.dense + other.dense,
            self.pair + other.pair,
        )

    def bytes(self, size: Size) -> float:
        sparse = self.line * size.lines + self.nonzero * size.nonzeros
        return sparse + self.dense * size.dense + self.pair * size.lines**2


BUILDING = Footprint(line=250, nonzero=150)
CVXPY = Footprint(line=300, nonzero=200)
SPARSE_SOLVER = Footprint(line=600, nonzero=300)


def check_program(size: Size, work: Footprint, may_change_solver: bool = True) -> None:
    """Refuse a program on which this work would not fit in memory."""
    if fits(needed := work.bytes(size)):
        return
    by_scs = (BUILDING + CVXPY + SPARSE_SOLVER).bytes(size)
    if not (may_change_solver and fits(by_scs)):
        remedy = FEWER
    elif work.pair:
        remedy = f"{FEWER} Or leave solver=None, since this solver keeps dense matrices."
    else:
        remedy = (
            f'{FEWER} Or pass solver="SCS", which is less accurate than Clarabel, but keeps no '
            "dense matrix for each LMI."
        )
    check_memory(needed, f"A conic program with {size.nonzeros:,.0f} nonzeros", remedy)


def check_table(rows: int, pieces: int, d: int, needed: float) -> None:
    """Refuse work that takes so many rows together, if its ``needed`` bytes are not there."""
    if not fits(needed):
        what = f"Taking {rows:,} rows × {pieces:,} pieces × {d:,} coordinates at once"
        check_memory(needed, what, FEWER)


def check_moments(order: int, coordinates: int, degree: int) -> None:
    if order > MAX_MOMENT_MATRIX:
        raise TooLarge(
            f"Polynomials of degree {degree} that tie {coordinates} coordinates together need a "
            f"moment matrix of order {order:,}, and the limit is {MAX_MOMENT_MATRIX}. Use fewer "
            "coordinates or a lower degree, or powers of one coordinate at a time."
        )


def check_raised_order(cones: Iterable[Cone], rows: int) -> None:
    """A higher order of relaxation only narrows a gap, so it is not worth a long solve."""
    shapes = [cone.rows.shape for cone in cones if cone.kind == "psd"]
    stored = sum(count * entries**2 for count, entries in shapes)
    if stored > MAX_RAISED_ENTRIES * rows:
        raise TooLarge(
            f"At this order a solver would store {stored / rows:.1e} numbers for each row. The "
            f"limit is {MAX_RAISED_ENTRIES:.0e}."
        )
