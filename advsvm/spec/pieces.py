"""Any loss in the one shape that the rest of the package knows: a maximum of pieces."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Self

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.arrays import as_floats
from advsvm.spec.interval import Array, Interval, where
from advsvm.spec.nodes import Node, constant, rewritten
from advsvm.spec.tracing import Condition


@dataclass(frozen=True, eq=False)
class Loss:
    """On row ``i``, the largest of the pieces ``k`` that count:
    ``A[i, k] @ xbar + b[i, k] + C[i, k] @ features(xbar)``.

    Attributes
    ----------
    A, b
        Of shapes ``(1 or n, L, d)`` and ``(1 or n, L)``. They are intervals, since expanding the
        user's function into pieces rounds.
    regions
        A piece counts only where the conditions that bind it hold. A probability has a piece of
        height 1 for each region, and one of height 0 that counts everywhere.
    leaves
        Values ``(n, ...)`` that the regions refer to by name.
    theta
        The entries of ``A``, ``b``, ``C`` and of what is `given` inside the features, as one CVXPY
        expression, while they depend on the user's variables or parameters. Until `at` gives them
        values, ``A``, ``b`` and ``C`` hold zeros.
    written
        If the user gave a function: its CVXPY expression, and the symbols in it by name.
    features, C
        A vector of whatever is not affine in a piece, such as a square or a maximum that is
        subtracted, and its coefficients ``(1 or n, L, F)``. The methods here that evaluate pieces
        leave these terms out. `Problem.pieces_at` has them.
    whole
        The tree that the pieces were expanded from, if any.
    """

    A: Interval
    b: Interval
    regions: tuple[Condition, ...] = ()
    leaves: dict[str, Array] = field(default_factory=dict)
    theta: cp.Expression | None = None
    written: tuple[cp.Expression, dict[str, cp.Expression]] | None = None
    features: Node | None = None
    C: Interval = field(default_factory=lambda: Interval(np.zeros((1, 1, 0))))
    whole: Node | None = None

    @classmethod
    def flat(cls, d: int, height: float = 0.0) -> "Loss":
        """A constant loss."""
        return Loss(Interval(np.zeros((1, 1, d))), Interval(np.full((1, 1), height)))

    @property
    def count(self) -> int:
        return self.A.shape[1]

    @property
    def is_max_affine(self) -> bool:
        """Whether this is a maximum of affine pieces."""
        return not self.regions and self.features is None

    @property
    def probability(self) -> bool:
        return bool(self.regions)

    @property
    def subtracts_probability(self) -> bool:
        """Whether this is minus an indicator, as in the best case of a probability."""
        return self.features is not None and [f.op for f in self.features.args] == ["indicator"]

    @property
    def given(self) -> list[Node]:
        """The user's own expressions inside the features."""
        return (
            [node for node in self.features.walk() if node.op == "given"] if self.features else []
        )

    @property
    def symbolic(self) -> bool:
        return self.theta is not None

    def take(self, rows: Array) -> Self:
        A, b, C = (c if c.shape[0] == 1 else c[rows] for c in (self.A, self.b, self.C))
        return replace(self, A=A, b=b, C=C, leaves={k: v[rows] for k, v in self.leaves.items()})

    def slopes(self) -> Interval:
        """The pieces' gradients, ``(1 or n, L, d)``."""
        return self.A

    def slope_terms(self, pieces: Array) -> list[Interval]:
        """Terms ``(1 or n, 1 or k, d)`` that add up to the gradients of ``k`` pieces."""
        return [self.A[:, pieces]]

    def slope_of(self, pieces: Array) -> Array:
        """The gradient of one piece of each row, ``(n, d)``."""
        return self.A.mid[np.arange(len(pieces)) % self.A.shape[0], pieces]

    def groups(self, n: int) -> tuple[Array, Array]:
        """Group ``n`` rows by their slopes. Returns a row of each group, and each row's group."""
        if self.A.shape[0] == 1:
            return np.zeros(1, int), np.zeros(n, int)
        return np.arange(n), np.arange(n)

    def scores(self, points: Array) -> Interval:
        """Each piece at each of the ``points`` ``(n, m, d)``, as ``(n, m, L)``."""
        n, m, d = points.shape
        if self.A.shape[0] == 1:
            # This order leaves each piece's values together in memory, so maxima are fast.
            products = (self.A[0] @ points.reshape(n * m, d).T).map(np.transpose).reshape(n, m, -1)
        else:
            products = points @ self.A.map(lambda A: A.swapaxes(1, 2))
        return products + self.b[:, None]

    def heights(self, points: Array) -> Array:
        """The pieces ``(n, L)`` at one point of each row, ``(n, d)``, without their rounding."""
        A = self.A.mid
        return ((A[0] @ points.T).T if len(A) == 1 else np.vecdot(A, points[:, None])) + self.b.mid

    # ---- The loss as a function of its coefficients θ ----

    def coefficients(self) -> cp.Expression | Array:
        """``θ``, as an expression or as numbers."""
        if self.theta is not None:
            return self.theta
        return np.concatenate([part.mid.ravel() for part in (self.A, self.b, self.C)])

    def at(self, theta: Array) -> Self:
        """The loss with these coefficients."""
        shapes = self._shapes
        parts = np.split(as_floats(theta, "The loss"), np.cumsum([prod(s) for s in shapes[:-1]]))
        A, b, C, *given = (part.reshape(shape) for part, shape in zip(parts, shapes))
        numbers = {node: constant(value) for node, value in zip(self.given, given)}
        features = self.features and rewritten(self.features, lambda node: numbers.get(node, node))
        return replace(
            self, A=Interval(A), b=Interval(b), C=Interval(C), features=features, theta=None
        )

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [part.shape for part in (self.A, self.b, self.C)] + [g.shape for g in self.given]

    def numeric(self) -> Self:
        """The loss at the current values of the user's variables and parameters."""
        if self.theta is None:
            return self
        for leaf in (*self.theta.variables(), *self.theta.parameters()):
            if leaf.value is None:
                raise SpecError(
                    f"The loss depends on {leaf.name()}, which has no value. Set its .value, "
                    "or minimise over it with sup_expectation or compile."
                )
        return self.at(self.theta.value)

    def slope_map(self, n: int) -> sp.csr_array:
        """The matrix that takes ``θ`` to the slopes ``(n, L, d)``."""
        return self._pick(0, self.A.shape, n)

    def offset_map(self, n: int) -> tuple[sp.csr_array, Array]:
        """The pieces ``(n, L)`` at the origin are this matrix times ``θ``, plus this constant."""
        return self._pick(prod(self.A.shape), (*self.b.shape, 1), n), np.zeros(n * self.count)

    def feature_map(self, n: int) -> sp.csr_array:
        """The matrix that takes ``θ`` to the features' coefficients ``(n, L, F)``."""
        return self._pick(prod(self.A.shape) + prod(self.b.shape), self.C.shape, n)

    def credit_map(self, n: int) -> sp.csr_array:
        """From ``θ`` to the slopes, the offsets and the features' coefficients, in that order."""
        features = [self.feature_map(n)] if self.features else []
        return sp.vstack([self.slope_map(n), self.offset_map(n)[0], *features], "csr")

    def score_map(self, points: Array) -> tuple[sp.csr_array, Array]:
        """The same for the pieces at one point of each row, ``(n, d)``."""
        (n, d), L = points.shape, self.count
        i, j = (np.tile(index, L) for index in np.nonzero(points))
        line = i * L + np.repeat(np.arange(L), len(i) // L)
        at_points = sp.csr_array((points[i, j], (line, line * d + j)), (n * L, n * L * d))
        offsets, constant = self.offset_map(n)
        return at_points @ self.slope_map(n) + offsets, constant

    def _pick(self, first: int, shape: tuple[int, ...], n: int) -> sp.csr_array:
        return self._selection(_numbered(first, shape, n))

    def _selection(self, index: Array) -> sp.csr_array:
        shape = index.size, sum(map(prod, self._shapes))
        return sp.csr_array((np.ones(index.size), index.ravel(), np.arange(index.size + 1)), shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(Loss):
    """A sum of many terms that is not expanded: its one piece is its one feature, the whole tree.

    It is ``separable`` if each term sees one coordinate. Otherwise its pieces are past the cap.
    """

    separable: bool

    @property
    def tree(self) -> Node:
        assert self.features
        return self.features.args[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Hinge(Loss):
    """Piece ``k`` is ``[k != y] + score[k] - score[y]``, for the row's label ``y``.

    ``A`` and ``b`` give the classes' scores, which all rows share.
    """

    labels: Array

    def take(self, rows: Array) -> Self:
        return replace(super().take(rows), labels=self.labels[rows])

    def slopes(self) -> Interval:
        return self.A - self.A[0, self.labels, None]

    def slope_terms(self, pieces: Array) -> list[Interval]:
        return [self.A[:, pieces], (-self.A)[0, self.labels, None]]

    def slope_of(self, pieces: Array) -> Array:
        return self.A.mid[0, pieces] - self.A.mid[0, self.labels]

    def groups(self, n: int) -> tuple[Array, Array]:
        _, first, group = np.unique(self.labels, return_index=True, return_inverse=True)
        return first, group

    def scores(self, points: Array) -> Interval:
        scores = super().scores(points)
        own = scores[np.arange(len(points)), :, self.labels]
        return where(self._is_label()[:, None], 0.0, scores - (own - 1)[..., None])

    def heights(self, points: Array) -> Array:
        scores = super().heights(points)
        own = scores[np.arange(len(points)), self.labels, None]
        return np.where(self._is_label(), 0.0, scores - (own - 1))

    def offset_map(self, n: int) -> tuple[sp.csr_array, Array]:
        return super().offset_map(n)[0], 1.0 * ~self._is_label().ravel()

    def _is_label(self) -> Array:
        return (np.arange(self.count)[:, None] == self.labels).T  # laid out as the scores are

    def _pick(self, first: int, shape: tuple[int, ...], n: int) -> sp.csr_array:
        index = _numbered(first, shape, n)
        own = np.broadcast_to(index[np.arange(n), self.labels][:, None], index.shape)
        return self._selection(index) - self._selection(own)


def _numbered(first: int, shape: tuple[int, ...], n: int) -> Array:
    return first + np.broadcast_to(np.arange(prod(shape)).reshape(shape), (n, *shape[1:]))
