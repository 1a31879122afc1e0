"""Bound a weighted sum of slacks by a polynomial in ``δ = xbar - centre``, on each cell.

One walk goes from the roots of the trees to their leaves, carrying each node's weight in the sum.
A linear operation passes its weight on to its arguments. A convex function with a negative weight,
or a concave one with a positive weight, is replaced by the affine bound that its proposed slope
gives. A product or a power without a slope is multiplied out, and a function that was cut is the
case that applies on the cell. Any other term has no bound.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import DualPoint, known
from advsvm.certify.cells import Cells
from advsvm.certify.conjugates import conic_minorant, in_table, minorant
from advsvm.certify.expansion import Expansion
from advsvm.certify.linear import jacobian, pull_back, slope_terms, times_matrix, unbroadcast
from advsvm.spec.cases import table_of
from advsvm.spec.epigraphs import conic_arguments
from advsvm.spec.evaluation import IntervalEvaluator
from advsvm.spec.interval import Array, Interval, where
from advsvm.spec.nodes import Node, factor_pairs, random_arguments
from advsvm.spec.trees import curvature, monotonicity
from advsvm.spec.walks import bottom_up, parents_first


@dataclass
class Polynomial:
    """The sum of the ``constants``, ``slopes·δ``, ``δᵀ matrices δ``, ``curvatures ‖δ‖²``, and the
    polynomials of any degree whose coefficients are ``higher``.

    Each has the leading axes ``(n, cells)``. The terms are kept apart, since whether a slope
    cancels to rounding depends on their sizes.
    """

    constants: list[Interval] = field(default_factory=list)
    slopes: list[Interval] = field(default_factory=list)
    matrices: list[Interval] = field(default_factory=list)
    curvatures: list[Interval] = field(default_factory=list)
    higher: list[Interval] = field(default_factory=list)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values()))
        )


def total(terms: list[Interval]) -> Interval:
    """The sum, with the small arrays added first, which saves time."""
    first, *others = sorted(terms, key=lambda term: np.size(term.mid))
    return sum(others, first)


def majorise(
    weights: dict[Node, Interval],
    dual: DualPoint,
    cells: Cells,
    at_centre: IntervalEvaluator,
    expansion: Expansion | None = None,
) -> Polynomial:
    """A polynomial that is at least ``Σ weight·node`` on each cell.

    Without an ``expansion`` about the same centres, it is at most quadratic.
    """
    return _Walk(dict(weights), dual, cells, at_centre, expansion).polynomial


@dataclass
class _Walk:
    weights: dict[Node, Interval]
    dual: DualPoint
    cells: Cells
    at_centre: IntervalEvaluator
    expansion: Expansion | None
    _exact: dict[Node, bool] = field(default_factory=dict)
    _first_moments: dict[Node, Node] = field(default_factory=dict)

    @cached_property
    def polynomial(self) -> Polynomial:
        self.result = Polynomial()
        for node in parents_first(list(self.weights), self._below):
            if node in self.weights:
                self._visit(node, self.weights.pop(node))
        return self.result

    def _below(self, node: Node) -> tuple[Node, ...]:
        if node in self.cells.winners:
            return (table_of(node),)
        return () if node.affine else node.args

    def _visit(self, node: Node, weight: Interval) -> None:
        multiplied_out = node.multiplies and "E" not in node.uses and node not in self.dual.slopes
        if node.affine:
            self._affine(node, weight)
        elif node.linear:
            for arg, share in pull_back(node, weight, self.at_centre, fixed_too=True):
                self._add(arg, share)
        elif node in self.cells.winners:
            self._by_case(node, weight)
        elif multiplied_out and node.quadratic:
            self._quadratic(node, weight)
        elif multiplied_out and self.expansion:
            coefficients, unknown = self.expansion(node)
            self._unbounded(unknown & (weight.magnitude != 0))
            self.result.higher.append((weight[:, :, None] @ coefficients)[:, :, 0])
        elif curvature(node):
            self._conjugate(node, weight)
        else:
            self._unbounded(weight.magnitude != 0)

    def _add(self, node: Node, weight: Interval) -> None:
        self.weights[node] = self.weights[node] + weight if node in self.weights else weight

    def _unbounded(self, entries: Array) -> None:
        if entries.any():
            self.result.constants.append(Interval(np.where(entries.any(axis=-1), np.inf, 0)))

    def _affine(self, node: Node, weight: Interval) -> None:
        value = self.at_centre.flat(node)
        if value.magnitude.any():
            if not np.isfinite(
                value.mid
            ).all():  # an absent bound costs nothing unless it is priced
                value = where(weight.magnitude == 0, 0.0, value)
            self.result.constants.append(weight.dot(value))
        self.result.slopes += slope_terms(node, weight, self.at_centre)

    def _by_case(self, node: Node, weight: Interval) -> None:
        winners = self.cells.winners[node]
        self._unbounded(~winners.any(axis=2) & (weight.magnitude != 0))
        chosen = where(winners, weight[..., None], 0.0)
        self._add(table_of(node), chosen.reshape(*chosen.shape[:2], -1))

    def _conjugate(self, node: Node, weight: Interval) -> None:
        """``weight·f = -t g <= offset - slope·u``, where ``g`` is whichever of ``±f`` is convex."""
        scale = -weight if curvature(node) > 0 else weight
        self._unbounded(~(scale.low >= 0))
        if in_table(node):
            slope, offset = minorant(node, scale, self._proposed_slope(node))
            self._add(node.args[0], -slope)
        else:
            y = self._shared(node, self.dual.conic.get(node, np.zeros((1, 1, 1))))
            slopes, offset = conic_minorant(node, scale, y)
            for arg, slope in zip(conic_arguments(node), slopes):
                self._add(arg, unbroadcast(-slope, node, arg) if node.elementwise else -slope)
        if offset.any():
            self.result.constants.append(Interval(offset).sum(axis=-1))

    def _proposed_slope(self, node: Node) -> Array:
        arg = node.args[0]
        slope = -self._shared(node, self.dual.slopes.get(node, np.zeros((1, 1, arg.size))))
        # Any slope is allowed, but the functions within have a bound only for one sign of it.
        exact = bottom_up(arg, random_arguments, self._is_exact, self._exact)
        direction = 0 if exact else monotonicity(node, 0) * curvature(node)
        return np.where(slope * direction < 0, 0, slope) if direction else slope

    def _is_exact(self, node: Node) -> bool:
        """Whether the walk passes through the whole tree without a bound."""
        passes = node.linear or not node.random or node in self.cells.winners
        return passes and all(self._exact[arg] for arg in random_arguments(node))

    def _first_moment(self, node: Node) -> Node:
        return node if node.op == "E" else self._first_moments[_towards_moment(node)[0]]

    def _shared(self, node: Node, proposed: Array) -> Array:
        """A function of moments has one tangent for all cells, and for all rows if it is pooled."""
        if "E" in node.uses:
            moment = bottom_up(node, _towards_moment, self._first_moment, self._first_moments)
            proposed = proposed[: 1 if moment.data else None, :1]
        return known(proposed)

    def _quadratic(self, node: Node, weight: Interval) -> None:
        """Write the term as ``uᵀWv``, for its affine factors ``u`` and ``v``, and multiply out.

        With ``u = u₀ + J δ`` and ``v = v₀ + K δ``, it is ``uᵀWv₀ + u₀ᵀWv - u₀ᵀWv₀ + δᵀJᵀWKδ``.
        """
        if not weight.magnitude.any():
            return
        u, v = node.args[0], node.args[-1]
        if node.squared_distance and not self.at_centre(u).magnitude.any():
            self.result.curvatures.append(weight[..., 0])
            return
        entry, i, j = factor_pairs(node)
        pairs = sp.csr_array(
            (np.ones(len(entry)), (entry, i * v.size + j)), (node.size, u.size * v.size)
        )
        W = times_matrix(weight, pairs).reshape(*weight.shape[:2], u.size, v.size)
        u0, v0 = self.at_centre.flat(u), self.at_centre.flat(v)
        on_u, on_v = W.dot(v0[:, :, None]), _transposed(W).dot(u0[:, :, None])
        self._add(u, on_u)
        self._add(v, on_v)
        self.result.constants.append(-on_u.dot(u0))
        for factor in (v, u):
            J = jacobian(factor, self.at_centre)
            identity = J.exact and J.shape[1] == J.shape[2] and (J.mid == np.eye(J.shape[1])).all()
            W = _transposed(W if identity else W @ J[:, None])
        self.result.matrices.append(W)


def _towards_moment(node: Node) -> list[Node]:
    return [arg for arg in node.args if "E" in arg.uses][:1]


def _transposed(matrices: Interval) -> Interval:
    return matrices.map(lambda M: M.swapaxes(-1, -2))
