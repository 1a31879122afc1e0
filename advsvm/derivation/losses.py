"""The loss in symbols: the largest over the pieces of a sum of coefficients times features."""

import re
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.derivation import algebra as al
from advsvm.derivation.decisions import Dependence
from advsvm.derivation.document import Sentence, formula, listed
from advsvm.derivation.events import condition, indicator
from advsvm.derivation.expression import At, Expr, Index, Symbol, Value, named, squeezed
from advsvm.derivation.functions import maximum
from advsvm.derivation.names import name_of
from advsvm.derivation.notation import Notation, data
from advsvm.derivation.relations import relate
from advsvm.derivation.translation import Translator
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node, argument_matrices
from advsvm.spec.pieces import Hinge
from advsvm.spec.problem import Problem
from advsvm.spec.trees import leaves_of, read

_READABLE = 24
"""A loss with more operations than this would not fit a line, and only its pieces are shown."""


@dataclass(frozen=True)
class Term:
    """``⟨coefficient, feature⟩``. With decisions, the coefficient is ``fixed + gradientᵀ θ``."""

    coefficient: Expr
    feature: Expr
    fixed: Expr
    gradient: Expr | None = None


@dataclass(frozen=True)
class Decisions:
    """The vector ``θ``, whose ``limits`` are the matrix and the vector of ``Rᵀθ >= r``, if any."""

    vector: Expr
    variables: list[Expr]
    limits: tuple[Expr, Expr] | None

    @property
    def constraints(self) -> list[Expr]:
        if not self.limits:
            return []
        matrix, least = self.limits
        return [relate(self.image(matrix), ">=", least)]

    def image(self, matrix: Expr) -> Expr:
        """``matrixᵀ θ``, where the matrix may have one row or one column."""
        if not self.vector.shape:
            return al.times(self.vector, matrix)
        if len(matrix.shape) == 2:
            return al.matmul(al.transpose(matrix), self.vector)
        return al.dot(matrix, self.vector)


@dataclass(frozen=True)
class Pieces:
    """``indices`` is that of the pieces, unless there is only one. ``typed`` is the user's form."""

    terms: tuple[Term, ...]
    indices: tuple[Index, ...] = ()
    decisions: Decisions | None = None
    typed: Expr | None = None
    notes: tuple[Sentence, ...] = ()


def pieces_of(problem: Problem, notation: Notation, translate: Translator) -> Pieces:
    loss = problem.loss
    if loss.probability:
        return Pieces((Term(al.ONE, _event(problem, translate), al.ONE),))
    return _Coefficients(problem, notation, translate).pieces()


def _event(problem: Problem, translate: Translator) -> Expr:
    """The first piece of a probability is 0 everywhere, and each other is 1 on a region."""
    loss, at, alternatives = problem.loss, problem.on(problem.X[:, None]), []
    for c in (region.constraint for region in loss.regions):
        if any(np.isinf(at(node)).any() for node in c.slack.walk() if not node.random):
            raise c.error("derive takes no infinite bound in a region. Leave those entries out.")
    for piece in range(1, loss.count):
        own = [region.constraint for region in loss.regions if region.binds[piece].any()]
        sides = [[translate.fitted(side, c.slack.shape) for side in (c.left, c.right)] for c in own]
        alternatives.append([condition(a, c.relation, b) for c, (a, b) in zip(own, sides)])
    return indicator(alternatives)


class _Coefficients:
    def __init__(self, problem: Problem, notation: Notation, translate: Translator) -> None:
        self._problem, self._notation, self._translate = problem, notation, translate
        self._loss, self._dependence = problem.loss, Dependence.of(problem.loss)
        self._decisions = self._named_decisions()
        count = self._loss.count
        self._pieces = (notation.index("pieces", "k l", count, 1),) if count > 1 else ()

    def pieces(self) -> Pieces:
        loss, n, xbar = self._loss, self._problem.n, self._notation.xbar
        offsets, margins = loss.offset_map(n)
        terms = [
            self._term("a", xbar, loss.slope_map(n), 0.0, loss.A.shape[0]),
            self._term("b", al.ONE, offsets, margins, loss.b.shape[0]),
        ]
        for node, matrix in self._features():
            feature = al.reshape(self._translate(node), squeezed((node.size,)))
            terms.append(self._term("c", feature, matrix, 0.0, loss.C.shape[0]))
        notes = (self._hinge(terms),) if isinstance(loss, Hinge) else ()
        used = tuple(term for term in terms if term.gradient or not term.coefficient.zero)
        return Pieces(used, self._pieces, self._decisions, self._typed(), notes)

    def _features(self) -> list[tuple[Node, sp.csr_array]]:
        """Each function in the loss, and the map to the coefficients of all its entries."""
        features, n = self._loss.features, self._problem.n
        if features is None:
            return []
        every, coefficients = sp.eye_array(n * self._loss.count), self._loss.feature_map(n)
        return [
            (node, sp.csr_array(sp.kron(every, picks.T) @ coefficients))
            for node, picks in zip(features.args, argument_matrices(features))
        ]

    def _term(
        self, letter: str, feature: Expr, matrix: sp.csr_array, shift: Array | float, rows: int
    ) -> Term:
        """The ``matrix`` and the ``shift`` give the coefficients of all rows and pieces."""
        notation, count, size = self._notation, self._loss.count, feature.size
        fixed = (matrix @ self._dependence.offset + shift).reshape(-1, count, size)
        gradients = sp.csr_array(matrix @ self._dependence.matrix)
        if not (fixed.any() or gradients.count_nonzero()):
            return Term(al.zeros(feature.shape), feature, al.zeros(feature.shape))

        by_row = notation.rows if rows > 1 or isinstance(self._loss, Hinge) else ()
        indices = by_row + self._pieces
        values = (fixed if by_row else fixed[:1]).reshape(*(i.size for i in indices), size)
        if values.size == 1 and not (indices or gradients.count_nonzero()):
            coefficient = notation.array(values)
            return Term(coefficient, feature, coefficient)
        name = notation.names.of(("coefficient", feature), f"{letter} {letter.upper()} g h")
        if not gradients.count_nonzero():
            coefficient = data(name, values, indices)
            return Term(coefficient, feature, coefficient)

        def gradient(at: At) -> Array:
            line = sum(count * at[i] for i in by_row) + sum(at[k] for k in self._pieces)
            return gradients[line * size : (line + 1) * size].toarray().T

        def value(at: At) -> Value:
            return values[tuple(at[i] for i in indices)] + gradient(at).T @ vector

        vector, shape = self._dependence.vector(), (gradients.shape[1], size)
        capital = notation.names.of(("gradient", feature), f"{letter.upper()} F G H")
        constant = data(replace(name, above="0"), values, indices)
        return Term(
            named(Symbol(name, (size,), indices, value)),
            feature,
            constant if fixed.any() else al.zeros(feature.shape),
            named(Symbol(capital, shape, indices, gradient)),
        )

    def _named_decisions(self) -> Decisions | None:
        dependence, names = self._dependence, self._notation.names
        if not dependence.variables:
            return None
        for variable in dependence.variables:
            # CVXPY numbers the variables that were given no name.
            unnamed = re.fullmatch(r"var\d+", variable.name())
            name = (
                names.of(id(variable), "w v u" if variable.size > 1 else "v u")
                if unnamed
                else names.claim(name_of(variable.name()))
            )
            self._translate.decisions[id(variable)] = named(Symbol(name, variable.shape))

        size, vector = dependence.lower.size, dependence.vector()
        theta = named(Symbol(names.of("decisions", "theta omega"), (size,), (), lambda _: vector))
        variables = list(self._translate.decisions.values())
        bounds = np.r_[dependence.lower, -dependence.upper]
        if not (finite := np.isfinite(bounds)).any():
            return Decisions(theta, variables, None)
        rows = np.vstack([np.eye(size), -np.eye(size)])[finite]
        matrix, vector_name = names.of("limits", "R N"), names.of("least", "r o")
        return Decisions(
            theta, variables, (data(matrix, rows.T), data(vector_name, bounds[finite]))
        )

    def _typed(self) -> Expr | None:
        if self._loss.written is None:
            return None
        expr, symbols = self._loss.written
        leaves = {id(symbol): name for name, symbol in symbols.items()}
        leaves |= {id(variable): "given" for variable in self._dependence.variables}
        tree = read(expr, leaves)
        variables = [leaf for leaf in leaves_of(expr) if isinstance(leaf, cp.Variable)]
        idle = any(id(variable) not in leaves for variable in variables)
        return None if idle or tree.written_size > _READABLE else self._translate(tree)

    def _hinge(self, terms: list[Term]) -> Sentence:
        """The coefficients of a hinge are the weights of all classes, and then their intercepts."""
        count, d = self._loss.count, self._problem.d
        weights, intercepts = np.arange(count * d).reshape(count, d), count * d + np.arange(count)
        label = named(Symbol(self._notation.names.of("label", "y t"), indices=self._notation.rows))
        slope, offset = (term.coefficient for term in terms[:2])
        # `hinge` is that of two classes, of which the first scores zero.
        if count == 2 and self._dependence.is_zero(np.r_[weights[0], intercepts[0]]):
            return self._binary_hinge(label, slope, offset, weights[1], intercepts[1:])
        return self._multiclass_hinge(label, slope, offset, weights, intercepts)

    def _binary_hinge(
        self, label: Expr, slope: Expr, offset: Expr, weights: Array, intercept: Array
    ) -> Sentence:
        w, c = self._given(weights, "weights", "w v u"), al.zeros()
        parts = [Sentence("the label {}", formula("#0 = ±1", r"#0 = \pm 1", label))]
        parts.append(Sentence("the weights {}", w))
        if not self._dependence.is_zero(intercept):
            c = self._given(intercept, "bias", "c d")
            parts.append(Sentence("the intercept {}", c))
        score = al.add(al.dot(w, self._notation.xbar), c)
        return Sentence(
            "It is the hinge {} for {}. One piece is zero, and the other has {} and {}.",
            maximum(al.zeros(), al.minus(al.ONE, al.times(label, score))),
            listed(parts),
            relate(slope, "==", al.scaled(-1, al.times(label, w))),
            relate(offset, "==", al.minus(al.ONE, al.times(label, c))),
        )

    def _multiclass_hinge(
        self, label: Expr, slope: Expr, offset: Expr, weights: Array, intercepts: Array
    ) -> Sentence:
        piece = named(Symbol(self._pieces[0].name)) if self._pieces else label

        def of_class(array: Expr, index: Expr) -> Expr:
            return formula("#0[#1]", "{#0}_{#1}", array, index)

        def lead(array: Expr) -> Expr:
            return al.minus(of_class(array, piece), of_class(array, label))

        W = self._given(weights, "weights", "W V U")
        height = formula("1[#0 ≠ #1]", r"\mathbb{I}[#0 \ne #1]", piece, label)
        parts = [Sentence("the weights {}", of_class(W, piece))]
        if not self._dependence.is_zero(intercepts):
            c = self._given(intercepts, "bias", "c d")
            height = al.add(height, lead(c))
            parts.append(Sentence("the intercept {}", of_class(c, piece)))
        return Sentence(
            "It is the hinge for the label {}: {} and {}, where class {} has {}.",
            label,
            formula("#0 = #1", "#0 = #1", slope, lead(W)),
            formula("#0 = #1", "#0 = #1", offset, height),
            piece,
            listed(parts),
        )

    def _given(self, positions: Array, role: str, letters: str) -> Expr:
        """The user's variable if these coefficients are its entries, and else a new letter."""
        variable = self._dependence.variable_at(positions.ravel())
        if variable is not None and squeezed(variable.shape) == squeezed(positions.shape):
            return self._translate.decisions[id(variable)]
        return self._notation.letter(role, letters, positions.shape)
