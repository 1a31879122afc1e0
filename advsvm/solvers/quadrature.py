"""From the moments of each cell to atoms that have them.

The nodes of Gauss's quadrature rules, and the cell's edges, are the likely places. Weights that are
not negative are then fitted to the moments by least squares.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy  # which loads scipy.optimize on first use, and so keeps `import advsvm` quick

from advsvm.certify.budget import LIMIT_COST
from advsvm.certify.candidate import Atoms
from advsvm.reformulate.rule import Higher, Moments
from advsvm.reformulate.scaling import Scaling
from advsvm.solvers.inside import into_cells
from advsvm.spec.interval import Array
from advsvm.spec.monomials import Monomials
from advsvm.spec.problem import Problem

RANK = 1e-7
"""An eigenvalue of a moment matrix below this share of the largest is a solver's noise."""

Marginal = tuple[Array, Array]
"""Points ``(m, d)`` and their weights, of which only some coordinates count."""


@dataclass(frozen=True)
class Quadrature:
    """``means`` ``(n, cells, d)`` are the points to keep along coordinates that are not lifted."""

    problem: Problem
    scaling: Scaling
    moments: Moments
    higher: Higher
    means: Array
    noise: Array
    tol: float

    def drafts(self) -> Iterator[Atoms]:
        """First without the mass that escapes, which may only have taken up a moment's slack."""
        monomials, values = self.higher.monomials, self.higher.values
        lifted = np.array(monomials.lifted)
        families = lifted[:, None] if monomials.separate else lifted[None]
        lines = list(zip(*np.nonzero(np.abs(values).max(axis=2) > self.noise)))
        marginals = [self._marginals(coordinates, lines) for coordinates in families]
        layout, found = self.higher.layout, []
        for line, *each in zip(lines, *marginals):
            points, weights = _coupled(self.means[line], families, each)
            far = (np.abs(points - layout.centre[line]) > self._far / 10 * layout.step[line]).any(
                axis=1
            )
            found.append((line, points, weights, far))
        if any(far.any() for *_, far in found):
            yield self._as_atoms([(line, p[~far], w[~far]) for line, p, w, far in found])
        yield self._as_atoms([(line, points, weights) for line, points, weights, _ in found])

    @property
    def _far(self) -> float:
        """In steps. An atom this far out has the top moment, and hardly any of the next."""
        return 1 / (LIMIT_COST * self.tol)

    def _marginals(self, coordinates: Array, lines: list[tuple[int, int]]) -> list[Marginal]:
        higher, layout, moments = self.higher, self.higher.layout, self.moments
        assert moments.cells
        unit = np.where(layout.step > 0, layout.step, np.inf)
        low, high = (self.scaling.centre[:, None] + edge for edge in (moments.low, moments.high))
        ends = [np.nan_to_num((end - layout.centre) / unit, nan=0) for end in (low, high)]
        ends = [np.clip(end, -self._far, self._far)[..., coordinates] for end in ends]
        within = higher.monomials.within(coordinates)
        pools = [
            _places(
                higher.monomials, coordinates, higher.values[line], ends[0][line], ends[1][line]
            )
            for line in lines
        ]
        points = np.repeat(self.means[:, :, None], max(map(len, pools), default=1), axis=2)
        for line, pool in zip(lines, pools):
            places = layout.centre[line][coordinates] + pool * layout.step[line][coordinates]
            points[line][: len(pool), coordinates] = places
        points = into_cells(self.problem, moments.cells, points, self.scaling.step)

        found = []
        for line in lines:
            known = within[higher.known[line][within]]
            table = higher.monomials.at((points[line] - layout.centre[line]) / unit[line])[:, known]
            found.append(_fitted(points[line], table, higher.values[line][known], self.noise[line]))
        return found

    def _as_atoms(self, found: list[tuple[tuple[int, int], Array, Array]]) -> Atoms:
        n, B, d = self.means.shape
        m = max([1, *(len(weights) for *_, weights in found)])
        points = np.repeat(self.means[:, :, None], m, axis=2)
        weights: Array = np.zeros((n, B, m))
        for line, own, masses in found:
            points[line][: len(own)], weights[line][: len(own)] = own, masses
        assert self.moments.cells
        points = into_cells(self.problem, self.moments.cells, points, self.scaling.step)
        points, weights = points.reshape(n, -1, d), weights.reshape(n, -1)
        weights[~weights.any(axis=1), 0] = 1
        held = np.argsort(weights == 0, axis=1, kind="stable")[:, : (weights > 0).sum(axis=1).max()]
        points = np.take_along_axis(points, held[..., None], axis=1)
        weights = np.take_along_axis(weights, held, axis=1)
        weights /= weights.sum(axis=1, keepdims=True)
        return Atoms(points, weights, self.moments.piece[held // m], np.zeros(n, bool))


def _places(monomials: Monomials, coordinates: Array, y: Array, low: Array, high: Array) -> Array:
    """Where the atoms with the moments ``y`` may be, in the cell's units."""
    within, degree = monomials.within(coordinates), monomials.degree
    if len(coordinates) > 1:
        pool = [_sigma_points(monomials, coordinates, y, low, high)]
        measures = [(y, degree)]
    else:
        # Weighting by the distance from an edge hides an atom there, as in Radau's rules.
        pool, m = [low[None], high[None]], y[within]
        weighted = [m, m[1:] - low * m[:-1], high * m[:-1] - m[1:]]
        weighted.append(high * weighted[1][:-1] - weighted[1][1:])
        measures = [(_placed(part, within), len(part) - 1) for part in weighted]
    for moments, top in measures:
        for order in range((top + 1) // 2):
            basis = within[monomials.degrees[within] <= order]
            pool.append(_gauss_nodes(monomials, coordinates, basis, moments))
    return np.clip(np.vstack(pool), low, high)


def _placed(moments: Array, places: Array) -> Array:
    y = np.zeros(places.max() + 1)
    y[places[: len(moments)]] = moments
    return y


def _gauss_nodes(monomials: Monomials, coordinates: Array, basis: Array, y: Array) -> Array:
    """If a measure has no more atoms than the basis can tell apart, these are its atoms.

    Multiplying by a coordinate is then a linear map on the basis. The maps commute, and their
    eigenvalues are the atoms' coordinates (Golub and Welsch; Henrion and Lasserre).
    """
    pairs = monomials.products(basis[:, None], basis)
    values, vectors = np.linalg.eigh(y[pairs])
    kept = values > max(RANK * values[-1], 0)
    whiten = vectors[:, kept] / np.sqrt(values[kept])
    maps = np.array([whiten.T @ y[monomials.products(pairs, j + 1)] @ whiten for j in coordinates])
    mixture = np.tensordot(np.sqrt(np.arange(2, len(coordinates) + 2)), maps, 1)
    common = np.linalg.eigh(mixture)[1]
    return np.einsum("ak,jab,bk->kj", common, maps, common)


def _sigma_points(
    monomials: Monomials, coordinates: Array, y: Array, low: Array, high: Array
) -> Array:
    """The mean, points about it that have the covariance, and far points along the same axes."""
    linear = coordinates + 1
    mass, first, second = max(y[0], 0), y[linear], y[monomials.products(linear[:, None], linear)]
    inverse = 1 / mass if mass > 0 else 0.0
    mean = first * inverse
    values, axes = np.linalg.eigh(second - np.outer(first, mean))
    kept = values > max(RANK * values[-1], 0)
    axes = np.vstack([axes.T[kept], -axes.T[kept]])
    lengths = np.tile(np.sqrt(values[kept] * kept.sum() * inverse), 2)
    furthest = np.maximum(-low, high).max()
    return mean + np.vstack([0 * mean, axes * lengths[:, None], axes * furthest])


def _fitted(points: Array, table: Array, moments: Array, noise: float) -> Marginal:
    sizes = np.abs(table).max(axis=1)
    shares = np.zeros(len(points))
    with suppress(RuntimeError, ValueError):  # NNLS may give up, or meet an overflow
        shares = scipy.optimize.nnls((table / sizes[:, None]).T, moments, maxiter=20 * len(points))[
            0
        ]
    return points[shares > noise], (shares / sizes)[shares > noise]


def _coupled(mean: Array, families: Array, marginals: list[Marginal]) -> Marginal:
    """One measure with those marginals. Light atoms come first, so sums keep their digits."""
    orders = [np.argsort(weights) for _, weights in marginals]
    ends = [np.cumsum(weights[order]) for (_, weights), order in zip(marginals, orders)]
    total = max(end[-1] if len(end) else 0.0 for end in ends)
    cuts = np.unique(np.concatenate([[total], *(end[:-1] for end in ends)]))
    points = np.tile(mean, (len(cuts), 1))
    for coordinates, (own, _), order, end in zip(families, marginals, orders, ends):
        if len(end):
            chosen = order[np.searchsorted(end[:-1], cuts)]
            points[:, coordinates] = own[chosen][:, coordinates]
    return points, np.diff(cuts, prepend=0)
