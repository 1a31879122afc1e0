"""How an audit takes its rows: as one dense array, in dense chunks, or through their scores."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import scipy.sparse as sp

from advsvm.certify.families.comparison import disagreement
from advsvm.errors import SpecError, TooLarge
from advsvm.memory import FLOAT_BYTES, check_memory, fits
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.arrays import Matrix, as_floats
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.family import Family
from advsvm.spec.interval import Array
from advsvm.spec.linear_maps import Unreadable
from advsvm.spec.recognition import as_ball, family_in, read_roles
from advsvm.spec.slacks import Slack
from advsvm.spec.tracing import Constraint, trace

MOST_DENSE = 10**7
"""So many entries of a sparse matrix are made dense at a time."""

MOST_IN_CHUNKS = 10**9
"""Entries in all the chunks. Certifying a closed form on so many takes a quarter of an hour."""

COPIES = 32
"""For each class, about so many arrays like the dense rows are held to check a pooled budget."""

_REMEDY = (
    "Ball, Wasserstein, MeanSquare and MeanNorm with p=2 take any number of sparse rows, when "
    "used alone. With this adversary, audit fewer rows. Even one is slow if it needs a solver and "
    "has thousands of columns."
)


@dataclass(frozen=True)
class AtOnce:
    """All the rows make one problem."""


@dataclass(frozen=True)
class InChunks:
    """The rows share nothing, so each ``count`` of them make a problem."""

    count: int
    constraints: tuple[Constraint, ...]


@dataclass(frozen=True)
class ByScores:
    """The ``family`` treats all rows alike, wherever they are, so only their scores matter.

    Its bound is written as ``budget``, unless that is a box.
    """

    family: Family
    budget: Slack | None
    constraints: tuple[Constraint, ...]


Route: TypeAlias = AtOnce | InChunks | ByScores


def choose_route(adversary: Adversary, X: Matrix, row_data: object, n_classes: int) -> Route:
    """The route for these rows. Raises `TooLarge` if there is none."""
    n, d = X.shape
    needed = COPIES * n_classes * n * d * FLOAT_BYTES
    if not sp.issparse(X) or (n * d <= MOST_DENSE and fits(needed)):
        return AtOnce()
    data = None if row_data is None else as_floats(row_data, "row_data", infinite=True)
    if data is not None and data.shape[:1] != (n,):
        raise SpecError(f"row_data has shape {data.shape}, but needs {n} rows, as X has.")
    adversary = with_current_values(adversary)
    constraints = trace(adversary, (d,), data)
    route = _by_scores(constraints, data, d, n_classes)
    if route and not disagreement(adversary, route.family, X, data, constraints):
        return route
    rows = f"the {n:,} × {d:,} entries of X as a dense array"
    if any(c.pooled for c in constraints):
        what = f"{adversary!r} pools a moment over all the rows, so it takes {rows}. That"
        check_memory(needed, what, _REMEDY)
        return AtOnce()
    if n * d > MOST_IN_CHUNKS:
        raise TooLarge(
            f"{adversary!r} takes {rows}, a few rows at a time, and the limit is "
            f"{MOST_IN_CHUNKS:,} entries. {_REMEDY}"
        )
    return InChunks(max(MOST_DENSE // d, 1), constraints)


def _by_scores(
    constraints: tuple[Constraint, ...], row_data: Array | None, d: int, n_classes: int
) -> ByScores | None:
    """That route, if the constraints bound one norm of the move, and need not know ``x``."""
    leaves = {} if row_data is None else {"row_data": row_data[:, None]}
    with suppress(Unreadable):
        roles = read_roles(constraints, Evaluator(leaves), d)
        found = family_in(roles, constraints, by_entry=False)
        family = as_ball(found.limits) if found.limits else found
        budget = roles.others[0] if roles.others else None
        if family is None or family.kind == "covariance":
            return None
        if budget and budget.constraint.relation == "==":  # noise may have to leave the subspace
            return None
        if family.p == 2 or n_classes == 2 or not family.unbiased:
            return ByScores(family, budget, constraints)
    return None
