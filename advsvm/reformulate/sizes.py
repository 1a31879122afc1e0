"""Refuse a program that is too large to build or to solve."""

from collections.abc import Iterable

from advsvm.errors import TooLarge
from advsvm.spec.cones import Cone

MAX_VARIABLES = 20_000_000
MAX_LMI_ENTRIES = 1_000_000_000  # a solver keeps a dense matrix of (order² / 2)² for each LMI
MAX_RAISED_ENTRIES = 5_000_000  # the same count for one row, at which a solve takes about a minute
MAX_DEGREE = 16  # even central moments have lost most of their digits by then
MAX_MOMENT_MATRIX = 130  # its order; a solver then takes about a minute for each cell


def check_size(atoms: int, d: int, lmi: bool) -> None:
    """Refuse a program of ``atoms`` atoms in ``d`` dimensions before any of it is built."""
    entries = (d + 1) * (d + 2) // 2
    if lmi and atoms * entries**2 > MAX_LMI_ENTRIES:
        size = (
            f"{atoms:,} LMIs of order {d + 1}, for which a solver stores {atoms * entries**2:.1e}"
        )
        size += f" numbers. The limit is {MAX_LMI_ENTRIES:.0e}"
    elif (count := atoms * (entries if lmi else d + 1)) > MAX_VARIABLES:
        size = f"about {count:.1e} variables. The limit is {MAX_VARIABLES:.0e}"
    else:
        return
    raise TooLarge(
        f'This program would have {size}. form="cone" is smaller than "lmi", and form="auto" finds '
        'the still smaller "reduced" and "direct" where the adversary has them. Otherwise, use '
        "fewer rows or coordinates."
    )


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
