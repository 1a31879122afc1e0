"""The upper bound on a sum, from upper bounds on its parts.

A part is an ordinary problem with one or more rows, its *copies*, for each row of the whole. A
distribution that meets the spec gives every copy one that meets the part's: its marginal, if the
copy is a coordinate (``split.py``), and itself, if the copy is a term. The copies' losses add up to
no less than the loss. So their worst cases add up to no less than the worst case.

The parts are compared with the problem as written at points, as its reading is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import READING_ERROR
from advsvm.certify.candidate import Atoms
from advsvm.certify.reading import sample_points
from advsvm.certify.upper import Upper
from advsvm.spec.interval import EPS, Array, Interval, concatenate
from advsvm.spec.pieces import Loss, Sum
from advsvm.spec.problem import Problem
from advsvm.spec.sums import terms_of
from advsvm.spec.tracing import Constraint


class Link(NamedTuple):
    """On this ``copy``, or in the mean over all copies if that is None, a part's ``own``
    constraint follows from this ``entry`` of the ``written`` one."""

    own: Constraint
    copy: int | None
    written: Constraint
    entry: int


@dataclass(frozen=True)
class Part:
    """A ``problem`` with the same number of copies for each of some ``rows`` of the whole.

    The copies are the ``coordinates``. If that is None they are terms, under the spec as written.
    """

    problem: Problem
    rows: Array
    coordinates: Array | None
    links: list[Link]

    @property
    def copies(self) -> int:
        return self.problem.n // len(self.rows)

    def by_row(self, values: Interval) -> Interval:
        """Values ``(1 or n, ...)`` on the part's rows, with an axis for the copies."""
        shape = self.problem.n, *values.shape[1:]
        values = values.map(lambda array: np.broadcast_to(array, shape))
        return values.reshape(len(self.rows), self.copies, *shape[1:])

    def points(self, points: Array) -> Array:
        """What the part's rows see of the whole's ``points`` ``(n, m, d)``."""
        own = points[self.rows]
        if self.coordinates is None:
            return np.repeat(own, self.copies, axis=0)
        return own[..., self.coordinates].swapaxes(1, 2).reshape(self.problem.n, -1, 1)


def by_term(problem: Problem, pieces: int) -> list[Part]:
    """A part for each term of a `Sum`. Neighbours that have so many ``pieces`` count as one."""
    assert isinstance(problem.loss, Sum)
    terms = terms_of(problem.loss, problem.row_data, problem.n, pieces)
    return [Part(problem.with_loss(term), np.arange(problem.n), None, []) for term in terms]


def shifted(terms: list[Part], shifts: Array) -> list[Part]:
    """Each term takes one of these affine functions ``(T - 1, d + 1)`` from the next."""
    taken, given = np.pad(shifts, [(0, 1), (0, 0)]), np.pad(shifts, [(1, 0), (0, 0)])
    gains, parts = Interval(taken) - given, []
    for t, part in enumerate(terms):
        loss = part.problem.loss
        loss = replace(loss, A=loss.A + gains[t, :-1], b=loss.b + gains[t, -1:])
        parts.append(replace(part, problem=part.problem.with_loss(loss)))
    return parts


def as_rows(terms: list[Part]) -> Part:
    """Convex terms with numbers in them as the copies of one part, if no budget is pooled."""
    problem, T = terms[0].problem, len(terms)
    losses = [term.problem.loss for term in terms]
    assert not problem.pooled and all(loss.is_max_affine and not loss.symbolic for loss in losses)
    rows, pieces = np.arange(problem.n)[:, None], np.arange(max(loss.count for loss in losses))

    def joined(arrays: list[Interval]) -> Interval:
        padded = [a[rows % a.shape[0], pieces % a.shape[1]][:, None] for a in arrays]
        return concatenate(padded, 1).reshape(problem.n * T, *padded[0].shape[2:])

    loss = Loss(joined([loss.A for loss in losses]), joined([loss.b for loss in losses]))
    return replace(terms[0], problem=problem.take(np.repeat(rows, T)).with_loss(loss))


def upper_of_parts(problem: Problem, parts: list[Part], uppers: list[Upper]) -> Upper:
    """The bound on each row. Under a pooled budget it holds in the mean, as the parts' do."""
    with np.errstate(invalid="ignore"):
        value = _total(problem, parts, [Interval(upper.value) for upper in uppers]).high
        rounding = _total(problem, parts, [Interval(upper.rounding) for upper in uppers]).mid
    return Upper(np.where(np.isnan(value), np.inf, value), rounding)


def _total(problem: Problem, parts: list[Part], values: list[Interval]) -> Interval:
    """For each row of the whole, the sum over its copies in all the parts."""
    mid, radius = np.zeros((2, problem.n, *values[0].shape[1:]))
    for part, value in zip(parts, values):
        total = Interval(mid[part.rows], radius[part.rows]) + part.by_row(value).sum(axis=1)
        mid[part.rows], radius[part.rows] = total.mid, total.radius
    return Interval(mid, radius)


def parts_agree(problem: Problem, parts: list[Part], atoms: Atoms) -> bool:
    """Whether, at some points, the parts earn no less than the whole and are allowed no less.

    A relaxation has room to spare at random points, and least where the ``atoms`` spend the budget.
    """
    spent = atoms.weights * np.abs(atoms.points - problem.X[:, None]).sum(axis=2)
    dearest = np.take_along_axis(atoms.points, spent.argmax(axis=1)[:, None, None], axis=1)
    points = np.hstack([sample_points(problem.X, atoms), dearest])
    with np.errstate(all="ignore"):
        losses = [part.problem.pieces_at(part.points(points)).max(axis=2) for part in parts]
        if _less(_total(problem, parts, losses), problem.pieces_at(points).max(axis=2)):
            return False
        whole = problem.enclose(points)
        written = {c: whole.flat(c.slack) for c in problem.constraints}
        return all(_implied(part, points, written) for part in parts)


def _implied(part: Part, points: Array, written: dict[Constraint, Interval]) -> bool:
    if part.coordinates is None:
        return part.problem.constraints == tuple(written)
    at, k = part.problem.enclose(part.points(points)), part.copies
    for c in part.problem.constraints:
        links = [link for link in part.links if link.own is c]
        ours = part.by_row(at(c.slack))
        if c.pooled:
            ours = ours.sum(axis=1, keepdims=True) / k
        mid, radius = np.zeros((2, *ours.shape))  # a copy without a link is told 0 == 0
        for _, copy, origin, entry in links:
            if c.relation == "==" and origin.relation != "==":
                return False
            slack = written[origin][..., entry]
            slack = slack[part.rows] if slack.shape[0] > 1 else slack
            mid[:, copy or 0], radius[:, copy or 0] = slack.mid, slack.radius
        theirs = Interval(mid, radius)
        if _less(ours, theirs) or (c.relation == "==" and _less(theirs, ours)):
            return False
    return True


def _less(first: Interval, second: Interval) -> bool:
    """Outside a function's domain there is nothing to compare."""
    terms = np.abs(first.mid) + (first.radius + second.radius) / EPS
    return bool((second.mid - first.mid > READING_ERROR * terms).any())


def chosen_pieces(problem: Problem, parts: list[Part], choices: Array) -> Loss:
    """Some ``m`` pieces of a convex separable loss, whose maximum is therefore below it.

    ``choices`` ``(n, m, d)`` names the piece that each of them takes from each coordinate.
    """
    n, m, d = choices.shape
    slopes, offsets = [], []
    for part in parts:
        own, L, k = part.problem, part.problem.loss.count, part.copies
        assert part.coordinates is not None
        line = (np.arange(own.n)[:, None] * L + part.points(choices)[..., 0]).ravel()
        piece = (np.repeat(part.rows, k)[:, None] * m + np.arange(m)).ravel()
        entry = piece * d + np.repeat(np.tile(part.coordinates, len(part.rows)), m)
        ones = np.ones(len(line))
        to_slope = sp.csr_array((ones, (entry, line)), (n * m * d, own.n * L))
        to_offset = sp.csr_array((ones, (piece, line)), (n * m, own.n * L))
        slopes.append(to_slope @ own.loss.slope_map(own.n))
        offsets.append(to_offset @ own.loss.offset_map(own.n)[0])
    matrix = sp.csr_array(sp.block_array([slopes, offsets]))
    coefficients = [part.problem.loss.coefficients() for part in parts]
    loss = Loss(Interval(np.zeros((n, m, d))), Interval(np.zeros((n, m))))
    if problem.loss.symbolic:
        return replace(loss, theta=matrix @ cp.hstack(coefficients))
    return loss.at(matrix @ np.concatenate(coefficients))
