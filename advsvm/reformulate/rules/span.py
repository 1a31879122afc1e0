"""Noise orthogonal to the slopes of the loss is wasted, so a point needs only their span.

Accepts numbers in the loss, under a spec that has no preferred direction: an `Isotropic` or an
`Elliptical` one. The regions of a probability must be polyhedra, whose normals stand in for slopes.
Emits the same spec in fewer dimensions: one, if the loss sees only ``w @ xbar``. Exact: projecting
on the span keeps the loss, and lengthens nothing.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from advsvm.certify.candidate import Candidate
from advsvm.certify.linear import jacobian
from advsvm.reformulate.elliptical import Elliptical
from advsvm.reformulate.isotropic import Isotropic
from advsvm.reformulate.projection import Basis, Symmetry
from advsvm.reformulate.rule import Reduction, Rule
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node, constant
from advsvm.spec.pieces import Hinge, Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import terms
from advsvm.spec.tracing import Condition, Constraint


class Span(Rule):
    forms = ("reduced", "auto")
    keeps_rows = True

    @cached_property
    def symmetry(self) -> Symmetry | None:
        return Isotropic.of(self.whole, self.terms) or Elliptical.of(self.whole)

    def symmetry_on(self, problem: Problem) -> Symmetry:
        """That of some rows of a problem that was accepted."""
        if problem is self.whole:
            found = self.symmetry
        else:
            found = Isotropic.of(problem, terms(problem)) or Elliptical.of(problem)
        assert found
        return found

    def refusal(self) -> str | None:
        loss = self.whole.loss
        regions = [region.constraint for region in loss.regions]
        polyhedra = all(c.slack.affine and not c.semidefinite for c in regions)
        pays = self.form == "reduced" or self.whole.d >= self._directions
        if polyhedra and not loss.symbolic and self.symmetry and (pays or self.symmetry.whitened):
            return None
        return (
            "numbers in the loss, under an adversary that sees δ only through its mean and its "
            "Euclidean length or covariance"
        )

    def rows_at_once(self) -> int:
        assert self.symmetry
        d, atoms = self.whole.d, self.whole.loss.count
        exponent = 2 if self.symmetry.whitened else 1
        in_program = atoms * min(self._directions, d) ** exponent
        if self.symmetry.fixes_matrix:
            atoms += d
        return min(2**20 // (atoms * d**exponent), 2**13 // in_program, 256)

    @property
    def _directions(self) -> int:
        loss = self.whole.loss
        return max(loss.count, sum(region.constraint.slack.size for region in loss.regions))

    def apply(self, problem: Problem) -> Reduction:
        symmetry, loss = self.symmetry_on(problem), problem.loss
        at_centre = problem.enclose(symmetry.centre[:, None])
        normals = [jacobian(region.constraint.slack, at_centre).mid for region in loss.regions]
        shared_slope = loss.A.mid[:, 0] * (symmetry.fixes_mean and not isinstance(loss, Hinge))
        if normals:
            count = max(map(len, normals))
            spanning = np.hstack([np.broadcast_to(N, (count, *N.shape[1:])) for N in normals])
        else:
            spanning = loss.A.mid - (
                loss.A.mid[:, :1] if isinstance(loss, Hinge) else shared_slope[:, None]
            )
        basis = symmetry.basis(spanning)

        slopes = (loss.slopes().mid - shared_slope[:, None]) @ basis.slopes
        small = Loss(Interval(slopes), Interval(loss.heights(symmetry.centre)))
        for k, (region, N) in enumerate(zip(loss.regions, normals)):
            offsets = at_centre.flat(region.constraint.slack).mid[:, 0]
            small = _with_region(small, f"region {k}", region, N @ basis.slopes, offsets)
        smaller = symmetry.projected(small)
        back = partial(_back, symmetry, smaller, basis, shared_slope)
        rewrite = f"project on the span of the pieces, of dimension {smaller.d}"
        return Reduction(smaller, back, rewrite)


def _with_region(loss: Loss, name: str, region: Condition, normals: Array, offsets: Array) -> Loss:
    """Add the condition ``normals @ z + offsets >= 0``, or ``== 0``."""
    n, (size, rank) = loss.b.shape[0], normals.shape[1:]
    leaves = {
        f"{name} normals": np.broadcast_to(normals, (n, size, rank)),
        f"{name} offsets": np.broadcast_to(offsets, (n, size)),
    }
    matrix, vector = (Node(leaf, value.shape[1:]) for leaf, value in leaves.items())
    slack = Node("add", (size,), (Node("matmul", (size,), (matrix, Node("xbar", (rank,)))), vector))
    relation = "==" if region.constraint.relation == "==" else "<="
    condition = Condition(Constraint(relation, constant(0.0), slack), region.binds)
    return replace(loss, regions=(*loss.regions, condition), leaves=loss.leaves | leaves)


def _back(
    symmetry: Symmetry,
    smaller: Problem,
    basis: Basis,
    shared_slope: Array,
    candidate: Candidate,
    tol: float,
) -> Candidate:
    atoms = candidate.atoms and symmetry.atoms_back(basis, candidate.atoms)
    if candidate.dual is None:
        return Candidate(atoms)
    dual = symmetry.dual_back(smaller, basis.projection, shared_slope, candidate.dual)
    for region, small in zip(symmetry.problem.loss.regions, smaller.loss.regions):
        dual.multipliers[region.constraint] = candidate.dual.multipliers[small.constraint]
    return Candidate(atoms, dual)
