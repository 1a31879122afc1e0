"""A loss that sees only ``w @ xbar`` lives on a line, even if ``w`` is a decision.

Let piece ``k`` have the height ``s_k`` and the slope ``c_k w``, for numbers ``c``. Under an
`Elliptical` spec, ``w @ δ`` is ``‖Rᵀw‖`` times any ``v`` with ``E v² <= 1`` and ``|E v| <= drift``.
Give piece ``k`` the mass ``p_k``, and let ``m_k`` be that times its ``v``. The worst case is

    max  p·s + (c·m) ‖Rᵀw‖    with  Σ p_k = 1,  Σ m_k² / p_k <= 1,  |Σ m_k| <= drift,

and its last term is the largest ``u·Rᵀw`` over ``‖u‖ <= c·m``, which is linear in ``w``.

Accepts such a loss and spec. Under a fixed mean, the pieces may share any further slope. Emits a
cone of size three for each row and piece, and one cone for ``u``. Exact.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint
from advsvm.errors import SpecError
from advsvm.reformulate.elliptical import Elliptical
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.motion import Motion
from advsvm.reformulate.moving_ellipsoids import (
    drift_moves,
    first_root,
    line_motion,
    stays_elliptical,
)
from advsvm.reformulate.rule import Moments, Program, Rule
from advsvm.reformulate.scaling import Scaling
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.decisions import probes
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

_PARALLEL = 1e-12  # of each entry of a slope; this much is the rounding of the user's expression


@dataclass(frozen=True)
class Line:
    """The multiples ``c`` ``(1 or n, L)``, of which that of this ``row`` and ``piece`` is one."""

    multiples: Array
    row: int
    piece: int


class OneDirection(Rule):
    forms = ("reduced", "auto")
    takes_templates = True

    @cached_property
    def _spec(self) -> Elliptical | None:
        spec = Elliptical.of(self.whole)
        return spec if spec and stays_elliptical(spec) else None

    @cached_property
    def _line(self) -> Line | None:
        loss, spec = self.whole.loss, self._spec
        # `Span` has the cheaper way back to a fixed matrix, and needs only numbers in the loss.
        has_span = not (loss.symbolic or self.whole.parametric)
        if spec is None or not loss.is_max_affine or (spec.fixes_matrix and has_span):
            return None
        line = _common_line(self.whole, spec.fixes_mean)
        return line if line and line.multiples.any() else None

    def refusal(self) -> str | None:
        if self._line:
            return None
        return "a loss that sees only w @ xbar, under a matrix of second moments"

    def apply(self, problem: Problem) -> Program:
        spec = self._spec if problem is self.whole else Elliptical.of(problem)
        assert spec
        line = self._line if problem is self.whole else _common_line(problem, spec.fixes_mean)
        assert line
        return _LineProgram(spec, line)

    def rows_at_once(self) -> int:
        return min(2**20 // (self.whole.loss.count * self.whole.d**2), 256)


def _common_line(problem: Problem, fixes_mean: bool) -> Line | None:
    """Whether the slopes are fixed multiples of one vector, whatever the variables' values."""
    first, group = problem.loss.groups(problem.n)
    try:
        slopes = np.stack([loss.take(first).slopes().mid for loss in probes(problem.loss)])
    except SpecError:  # a parameter was probed outside the domain of some function of it
        return None
    shared = slopes[:, :, :1] * fixes_mean
    own, terms = slopes - shared, np.abs(slopes) + np.abs(shared)
    probe, row, piece, entry = np.unravel_index(np.abs(own).argmax(), own.shape)
    multiples = own[probe, :, :, entry] / (own[probe, row, piece, entry] or 1.0)
    on_line = multiples[..., None] * own[:, row, piece, None, None]
    if (np.abs(own - on_line) > _PARALLEL * terms).any():
        return None
    return Line(multiples if len(first) == 1 else multiples[group], int(first[row]), int(piece))


class _LineProgram(Program):
    """The columns are ``(p, m, q)`` for each row and piece, with ``m² <= p q``, and then ``u``.

    The rows are the limits on each row's sums of those, then the cones for ``q`` and for ``u``.
    """

    def __init__(self, spec: Elliptical, line: Line) -> None:
        problem = spec.problem
        n, L = problem.n, problem.loss.count
        self.spec, self.line, self.weights = spec, line, n * problem.shares
        self.gains = (self.weights[:, None] * line.multiples).ravel()

        # Each is a kind of cone, the coefficients of the sums of (p, m, q), and a constant.
        limits = [("zero", [-1, 0, 0], 1.0), ("nonneg", [0, 0, -1], 1.0)]
        if spec.fixes_mean:
            limits.append(("zero", [0, -1, 0], 0.0))
        elif drift_moves(spec):  # `motion` gives the constants
            limits += [("nonneg", [0, -1, 0], 0.0), ("nonneg", [0, 1, 0], 0.0)]
        elif spec.drift < 1:
            limits += [("nonneg", [0, -1, 0], spec.drift), ("nonneg", [0, 1, 0], spec.drift)]
        kinds, coefficients, constants = zip(*limits)
        self.on_sums = np.array(coefficients, float)

        self.root = first_root(spec)
        rank, count = self.root.shape[1], n * len(limits)
        atoms = sp.vstack(
            [
                sp.kron(sp.eye_array(n), np.tile(self.on_sums, L)),
                sp.kron(sp.eye_array(n * L), [[1, 0, 1], [1, 0, -1], [0, 2, 0]]),
                sp.csr_array(np.kron(self.gains, [0, 1, 0])[None]),
            ]
        )
        G = sp.csr_array(sp.block_diag([atoms, sp.eye_array(rank)]))
        G.eliminate_zeros()
        h = np.r_[np.tile(constants, n), np.zeros(3 * n * L + 1 + rank)]
        cones = [Cone(k, np.arange(j, count, len(kinds))[:, None]) for j, k in enumerate(kinds)]
        cones.append(Cone("soc", count + np.arange(3 * n * L).reshape(-1, 3)))
        cones.append(Cone("soc", count + 3 * n * L + np.arange(rank + 1)[None]))
        self.set = ConicSet(G, h, merge(cones))

    @cached_property
    def scaling(self) -> Scaling:  # type: ignore[override]
        spec = self.spec
        step = np.broadcast_to(np.sqrt(np.diag(spec.matrix)), spec.centre.shape)
        return Scaling(spec.centre, step, stated_means(spec.problem))

    @property
    def rewrites(self) -> list[str]:
        return ["project on the one direction that the loss sees"]

    @cached_property
    def _direction(self) -> sp.csr_array:
        """The matrix that takes ``θ`` to ``w``."""
        problem, line = self.spec.problem, self.line
        slopes, d = problem.loss.slope_map(problem.n), problem.d
        first = line.row * problem.loss.count * d + np.arange(d)
        own = slopes[first + line.piece * d]
        return own - slopes[first] if self.spec.fixes_mean else own

    def cost_map(self) -> tuple[sp.csr_array, Array]:
        loss, count = self.spec.problem.loss, len(self.gains)
        scores, margins = loss.score_map(self.spec.centre)
        where = 3 * np.arange(count), np.arange(count)
        by_mass = sp.csr_array((np.repeat(self.weights, loss.count), where), (3 * count, count))
        M = sp.vstack([by_mass @ scores, sp.csr_array(self.root.T) @ self._direction], "csr")
        return M, np.r_[by_mass @ margins, np.zeros(self.root.shape[1])]

    def motion(self) -> Motion:
        """The last two limits of each row are those on the mean, if that has an ellipsoid."""
        limits = np.arange(self.spec.problem.n * len(self.on_sums)).reshape(-1, len(self.on_sums))
        return line_motion(self.spec, self.set, limits[:, -2:].ravel())

    def moments(self, z: Array) -> Moments:
        spec, (atoms, u) = self.spec, np.split(z, [3 * len(self.gains)])
        mass, move, _ = atoms.reshape(spec.problem.n, -1, 3).transpose(2, 0, 1)
        mean = move.sum(axis=1, keepdims=True)  # a solver may leave it just outside its range
        move = move - mass * (mean - np.clip(mean, -spec.drift, spec.drift))
        direction = spec.R @ u / (max(self.gains @ move.ravel(), np.linalg.norm(u)) or 1.0)
        second = mass[..., None, None] * spec.matrix if spec.fixes_matrix else None
        return Moments(mass, move[..., None] * direction, np.arange(mass.shape[1]), second)

    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        """The head of the last cone is the bound on ``‖Rᵀw‖`` that the line was priced for."""
        n, rank = problem.n, self.spec.R.shape[1]
        w = self._direction @ problem.loss.coefficients()
        length = max(y[-rank - 1], np.linalg.norm(w @ self.spec.R)) or 1.0
        prices = y[: n * len(self.on_sums)].reshape(n, -1) / self.weights[:, None]
        _, on_mean, on_square = (-prices @ self.on_sums).T
        projection = w[None, None] / length
        shared_slope = problem.loss.slope_of(np.zeros(n, int)) * self.spec.fixes_mean
        mean_price = shared_slope + on_mean[:, None] * projection[0]
        return self.spec.dual(projection, on_square[:, None, None], mean_price)
