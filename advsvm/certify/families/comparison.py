"""Compare the family that a fast path assumes with the constraints as they are written.

This is a test at points, and not a proof. Any family may pass the test in ``boundary.py``. The four
that bound one plain moment have a sharper and quicker one: on a few rows, each written constraint
is evaluated on a few distributions. Its slack must be a fixed multiple of ``E δ``, or of ``sigma``
less the family's moment. The first distribution leaves the row alone, so it reads off ``sigma``.

A moment that is fixed counts as one that is bounded: more noise of mean zero tops it up, and never
lowers a convex loss.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from advsvm.certify.budget import AGREEMENT
from advsvm.certify.families.boundary import same_boundary
from advsvm.certify.families.kinds.table import PROOFS, proofs_for
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import Matrix
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.family import Family
from advsvm.spec.interval import Array
from advsvm.spec.tracing import Constraint, trace

PLAIN = tuple(kind for kind, proofs in PROOFS.items() if proofs.plain)

MAX_ROWS = 6
MAX_ENTRIES = 2**14
"""Fewer rows are taken if their constraints have more entries than this together."""

STEPS = np.array([0.0, 1.0, 300.0])
"""The size of each distribution's moves, as a multiple of the budget's own."""
MASSES = np.array([0.375, 0.625])
"""Of each distribution's two atoms. With one atom, ``E f(δ)`` and ``f(E δ)`` would look alike."""
LEAST_STEP = 1e-3
"""Of a row's largest entry, so that adding a move to the row keeps most of the move's digits."""
STEEP = 10
"""Beyond this ``p`` the moves are of size 1, since the powers of others may overflow."""


def disagreement(
    adversary: Adversary,
    family: Family,
    X: Matrix,
    row_data: Array | None,
    traced: tuple[Constraint, ...] | None = None,
) -> str | None:
    """Why the adversary may not be ``family`` on these rows, or None if it passes the test.

    ``traced`` holds the adversary's constraints, if the caller has them already.
    """
    constraints = traced or trace(adversary, (X.shape[1],), row_data)
    entries = X.shape[1] if family.matrix is None else family.matrix.size
    index = _sample(np.broadcast_to(family.sigma, X.shape[0]), entries)
    x = X[index] if isinstance(X, np.ndarray) else X[index].toarray()
    family, data = family.take(index), None if row_data is None else row_data[index]
    with np.errstate(all="ignore"):
        if family.kind in PLAIN and family.units is None:
            probes = _Probes.on(family, x, data)
            needed = {"budget", "mean"} if family.unbiased else {"budget"}
            if {probes.role(constraint) for constraint in constraints} == needed:
                return None
            if not np.isfinite(probes.moments).all():
                return "The constraints overflow here, so nothing is proved. Scale the features."
        if same_boundary(constraints, family, x, data):
            return None
    return (
        f"{adversary!r} was taken for the family {family.kind!r}, but its constraints have other "
        'values at the rows, so nothing is proved. Scale the features, or pass form="cone".'
    )


@dataclass(frozen=True, eq=False)
class _Probes:
    """Distributions around some rows. Arrays have the axes (row, distribution, entry)."""

    pooled: bool
    evaluate: Evaluator
    means: Array
    mean_sizes: Array
    moments: Array
    budgets: Array

    @classmethod
    def on(cls, family: Family, x: Array, row_data: Array | None) -> "_Probes":
        (n, d), proofs = x.shape, proofs_for(family)
        matrix = np.ones((1, 1)) if family.matrix is None else family.matrix
        budgets = np.broadcast_to(family.sigma, n)[:, None, None] * matrix.ravel()

        unit = budgets.max(axis=2) ** (1 / proofs.degree)
        unit = np.maximum(unit, LEAST_STEP * np.abs(x).max(axis=1, keepdims=True))
        steps = np.where(unit > 0, unit, 1.0) * STEPS
        if STEEP < family.p < np.inf:
            steps = np.sign(steps)
        atoms = x[:, None, None] + steps[:, :, None, None] * _directions(d)
        moves = atoms - x[:, None, None]
        moments = proofs.written_moments(moves, MASSES)

        count = len(STEPS)
        leaves = {"xbar": atoms.reshape(-1, 2, d), "x": x.repeat(count, axis=0)[:, None]}
        if row_data is not None:
            leaves["row_data"] = row_data.repeat(count, axis=0)[:, None]
        evaluate = Evaluator(leaves, np.broadcast_to(MASSES, (steps.size, 2)), None)
        mean_sizes = (steps + unit)[:, :, None]
        return cls(proofs.pooled, evaluate, MASSES @ moves, mean_sizes, moments, budgets)

    def role(self, constraint: Constraint) -> str | None:
        """``"budget"`` or ``"mean"``, if the constraint's values are those of that one."""
        if not constraint.moments or constraint.pooled != self.pooled:
            return None
        slack = self.evaluate(constraint.slack).reshape(*self.means.shape[:2], -1)
        equality = constraint.relation == "=="
        if equality and slack.shape == self.means.shape:
            factor = _factor(slack, self.means, self.mean_sizes)
            if factor is not None:
                return "mean"
        entrywise = constraint.relation == "<=" and slack.shape[2] > 1
        if slack.shape == self.moments.shape and not entrywise:
            sizes = self._sizes(self.budgets) + self._sizes(self.moments)
            factor = _factor(slack, self.budgets - self.moments, sizes)
            if factor is not None and (equality or (factor > 0).all()):
                return "budget"
        return None

    @staticmethod
    def _sizes(values: Array) -> Array:
        """The size of a number, or ``sqrt(S_jj S_kk)`` for each entry of a flattened matrix."""
        if values.shape[2] == 1:
            return values
        roots = np.sqrt(np.abs(values[:, :, :: round(values.shape[2] ** 0.5) + 1]))
        return (roots[..., None] * roots[:, :, None]).reshape(values.shape)


def _factor(written: Array, assumed: Array, sizes: Array) -> Array | None:
    """Each row's non-zero ratio of ``written`` to ``assumed``, or None if there is none."""
    rows, entry = np.arange(len(written)), np.abs(assumed[:, -1]).argmax(axis=1)
    factor = written[rows, -1, entry] / assumed[rows, -1, entry]
    errors = np.abs(written / factor[:, None, None] - assumed)
    return factor if (errors <= AGREEMENT * sizes).all() and np.isfinite(sizes).all() else None


def _sample(sigma: Array, entries: int) -> Array:
    """The rows with the largest and the least ``sigma``, then some that are evenly spaced."""
    count = min(max(MAX_ENTRIES // entries, 1), MAX_ROWS)
    spaced = [(len(sigma) - 1) * k // 4 for k in (4, 2, 1, 3)]
    return np.array([sigma.argmax(), sigma.argmin(), *spaced][:count])


@lru_cache(maxsize=1)
def _directions(d: int) -> Array:
    """Fixed moves for each distribution and atom. Their entries have sizes from 1/2 to 1."""
    values = np.random.default_rng(0).uniform(-0.5, 0.5, (len(STEPS), len(MASSES), d))
    return values + np.copysign(0.5, values)
