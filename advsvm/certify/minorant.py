"""A convex function of the decisions that lies below their worst case, from any distribution.

The worst case is at least the expected loss under one distribution that meets the spec. Credit each
atom with one piece, and that is at least an affine function of the decisions. A solver's
distribution leaves this function a slope of about its own accuracy, which would cost everything
along a direction that nothing limits. So the nearest kinks are kept too: an atom also earns what
another piece has over its credited one, and that ends the descent.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from advsvm.certify.balance import credited_loss
from advsvm.certify.candidate import Atoms
from advsvm.certify.lower import Measurement
from advsvm.spec.interval import EPS, Array, Interval
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint

FEWEST_KINKS, KINKS_PER_DECISION = 64, 3
"""How many are kept, if there are more. To stop a descent in every direction takes one more than
there are decisions, if they are well placed."""

LIGHT = 1e-3
"""An atom with less than this share of the heaviest one's mass has its kinks left out. Their
multipliers would be about as small as a solver's error in them."""


@dataclass(frozen=True)
class Minorant:
    """With ``u = (v, 1)``: ``affine @ u``, plus each atom's weight times its largest gain, or zero.

    Attributes
    ----------
    gains, rounding
        Each line of ``gains @ u`` is one piece less the credited one, at the atom that ``owners``
        names. ``rounding`` bounds the error in each entry.
    residual
        How far the distribution is from meeting the spec.
    """

    affine: Interval
    weights: Array
    owners: Array
    gains: sp.csr_array
    rounding: sp.csr_array
    residual: float


def minorant(
    problem: Problem,
    to_theta: sp.csr_array,
    atoms: Atoms,
    multipliers: dict[Constraint, Array],
    tol: float,
) -> Minorant | None:
    """For the coefficients ``θ = to_theta @ (v, 1)``, or None if the atoms miss the spec.

    The numbers in the problem's loss only decide which kinks are nearest. The multipliers price
    any violation by the atoms.
    """
    with np.errstate(all="ignore"):
        measured = Measurement(problem, atoms)
        residual = float(measured.worst_residual().max())
        if not residual <= tol:
            return None
        slope, margin, _ = credited_loss(measured, atoms)
        constant = margin - problem.mean(measured.discount(multipliers))
        affine = (slope @ to_theta)[0] + constant * _last(to_theta.shape[1])

        weights = np.maximum((measured.weights * problem.exact_shares()[:, None]).low, 0)
        most = FEWEST_KINKS + KINKS_PER_DECISION * to_theta.shape[1]
        row, atom, piece = _nearest_kinks(problem, atoms, weights, most)
        gains, rounding = _gains(problem, to_theta, atoms, row, atom, piece)
    if not all(np.isfinite(a).all() for a in (affine.magnitude, gains.data, rounding.data)):
        return None
    kept, owners = np.unique(row * weights.shape[1] + atom, return_inverse=True)
    return Minorant(affine, weights.ravel()[kept], owners, gains, rounding, residual)


def _last(size: int) -> Array:
    return np.eye(1, size, size - 1)[0]


def _nearest_kinks(problem: Problem, atoms: Atoms, weights: Array, most: int) -> tuple[Array, ...]:
    """Rows, atoms and other pieces. A heavy atom stops more of a slope, so may be further."""
    heights = problem.pieces_at(atoms.points).mid
    credited = np.take_along_axis(heights, atoms.pieces[..., None], axis=2)
    distances = np.maximum(credited - heights, 0) / weights[..., None]
    np.put_along_axis(distances, atoms.pieces[..., None], np.inf, axis=2)
    heavy = weights >= LIGHT * weights.max()
    usable = np.flatnonzero(np.isfinite(distances) & heavy[..., None])
    nearest = usable[np.argsort(distances.ravel()[usable], kind="stable")[:most]]
    return np.unravel_index(nearest, distances.shape)


def _gains(
    problem: Problem, to_theta: sp.csr_array, atoms: Atoms, row: Array, atom: Array, piece: Array
) -> tuple[sp.csr_array, sp.csr_array]:
    """Those pieces less the credited ones, as affine functions, and a bound on their rounding."""
    loss, count = problem.loss, len(row)
    # A piece is linear in these, which are in the order of the loss's `credit_map`.
    factors = [Interval(atoms.points[row, atom]), Interval(np.ones((count, 1)))]
    if loss.features:
        factors.append(problem.enclose(atoms.points).flat(loss.features)[row, atom])

    def placed(blocks: list[Array], lines: Array) -> sp.csr_array:
        return sp.hstack([_at_lines(b, lines, problem.n * loss.count) for b in blocks], "csr")

    other, own = row * loss.count + piece, row * loss.count + atoms.pieces[row, atom]
    values = [factor.mid for factor in factors]
    # An entry adds up the products of two pieces, each of which may be a difference of two scores.
    operations = 4 * sum(factor.shape[1] for factor in factors) + 2
    errors = [factor.radii + operations * EPS * factor.magnitude for factor in factors]

    credit_map, margins = loss.credit_map(problem.n), loss.offset_map(problem.n)[1]
    lead = sp.csr_array(np.outer(margins[other] - margins[own], _last(to_theta.shape[1])))
    gains = (placed(values, other) - placed(values, own)) @ credit_map @ to_theta + lead
    rounding = (placed(errors, other) + placed(errors, own)) @ abs(credit_map) @ abs(to_theta)
    return sp.csr_array(gains), sp.csr_array(rounding + EPS * abs(lead))


def _at_lines(block: Array, lines: Array, n_lines: int) -> sp.csr_array:
    """Each row of the block, at its own place among so many of its width."""
    count, width = block.shape
    columns = lines[:, None] * width + np.arange(width)
    starts = width * np.arange(count + 1)
    return sp.csr_array((block.ravel(), columns.ravel(), starts), (count, n_lines * width))
