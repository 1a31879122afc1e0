"""Join distributions of single coordinates into one distribution of them all."""

import numpy as np

from advsvm.certify.candidate import Atoms
from advsvm.certify.parts import Part
from advsvm.reformulate.rule import Moments
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem
from advsvm.spec.tables import ragged

_NOISE = 1e-7  # a smaller share of a coordinate's mass or moves is a solver's error


def coupling(weights: Array) -> tuple[Array, Array]:
    """The north-west corner rule, for marginals ``(n, d, m)`` that add up to one.

    Returns the masses ``(n, M)`` of the joint atoms, and the atom ``(n, M, d)`` that each takes
    from each marginal. Light atoms go first, since a sum near one would round their masses away.
    """
    n, d, m = weights.shape
    order = np.argsort(weights, axis=2)
    ends = np.cumsum(np.take_along_axis(weights, order, axis=2), axis=2)
    ends = ends[..., :-1] / ends[..., -1:]
    cuts = np.sort(np.hstack([np.zeros((n, 1)), ends.reshape(n, -1), np.ones((n, 1))]))
    masses = np.diff(cuts)
    held = np.argsort(masses <= 0, axis=1, kind="stable")[:, : (masses > 0).sum(axis=1).max()]
    starts, masses = (np.take_along_axis(array, held, axis=1) for array in (cuts, masses))
    passed = (ends[:, None] <= starts[:, :, None, None]).sum(axis=3)
    return masses, order[np.arange(n)[:, None, None], np.arange(d), passed]


def coupled(problem: Problem, parts: list[Part], marginals: list[Atoms]) -> Atoms:
    """Distributions of the whole that have these marginals."""
    weights = _by_coordinate(problem, parts, [atoms.weights for atoms in marginals])
    places = _by_coordinate(problem, parts, [atoms.points[..., 0] for atoms in marginals])
    limits = _by_coordinate(problem, parts, [atoms.limit[:, None] for atoms in marginals])
    masses, chosen = coupling(weights)
    points = np.take_along_axis(places.swapaxes(1, 2), chosen, axis=1)
    return Atoms(points, masses, np.zeros(masses.shape, int), limits.max(axis=(1, 2)) > 0)


def pieces_used(problem: Problem, parts: list[Part], moments: list[Moments]) -> Array:
    """The pieces ``(n, m, d)`` of the whole that the parts' masses, and their moves, add up to."""

    def by_piece(amounts: list[Array]) -> Array:
        sums = [
            np.maximum(amount, 0) @ (m.piece[:, None] == np.arange(part.problem.loss.count))
            for amount, m, part in zip(amounts, moments, parts)
        ]
        return _by_coordinate(problem, parts, sums)

    masses, moves = (
        by_piece([m.mass for m in moments]),
        by_piece([np.abs(m.move[..., 0]) for m in moments]),
    )
    counts = by_piece([np.ones(m.mass.shape) for m in moments])
    return np.hstack(
        [coupling(_denoised(masses))[1], coupling(_denoised(moves))[1], _neighbours(masses, counts)]
    )


def _denoised(amounts: Array) -> Array:
    shares = np.where(amounts > _NOISE * amounts.max(axis=(0, 2), keepdims=True), amounts, 0)
    shares[~shares.any(axis=2), 0] = 1
    return shares


def _neighbours(masses: Array, counts: Array) -> Array:
    """Pieces that differ from a row's heaviest in one coordinate.

    With them each marginal can be corrected on its own, for a solver's error or for mass in a
    limit. A row gets those that it uses. A piece that it does not use, but whose ``counts`` are
    positive, goes to the row on which it comes nearest to being used.
    """
    shares = _denoised(masses)
    main, wanted = np.argsort(shares, axis=2)[..., -1], shares > 0
    unused = np.where(wanted | (counts == 0), -1, masses)
    coordinate, piece = np.nonzero(unused.max(axis=0) >= 0)
    wanted[unused.argmax(axis=0)[coordinate, piece], coordinate, piece] = True
    row, coordinate, piece = np.nonzero(wanted & (np.arange(masses.shape[2]) != main[..., None]))
    lengths = np.bincount(row, minlength=len(main))
    choices = np.repeat(main[:, None], lengths.max(), axis=1)
    choices[row, ragged(lengths)[1], coordinate] = piece
    return choices


def _by_coordinate(problem: Problem, parts: list[Part], arrays: list[Array]) -> Array:
    """The parts' arrays ``(rows, m)`` as one ``(n, d, m)``, with zeros after the shorter ones."""
    joined = np.zeros((problem.n, problem.d, max(array.shape[1] for array in arrays)))
    for part, array in zip(parts, arrays):
        own = array.reshape(len(part.rows), part.copies, -1)
        joined[part.rows[:, None], part.coordinates, : array.shape[1]] = own
    return joined
