"""Second moments. A quadratic is nowhere negative if and only if a matrix is semidefinite."""

from collections.abc import Sequence

import cvxpy as cp
import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation import functions as fn
from advsvm.derivation.document import Sentence
from advsvm.derivation.expression import At, Expr, Index, Operation, Symbol, named
from advsvm.derivation.lift import Finite, Lift, Step, Unknowns, lines
from advsvm.derivation.linearity import fixed_part, mapped, moving_part, weights
from advsvm.derivation.notation import Notation, data
from advsvm.derivation.products import Factors, factors, is_quadratic
from advsvm.derivation.programs import Model
from advsvm.derivation.relations import bordered, relate, rotated_cone
from advsvm.spec.interval import Array

_DIAGONAL_OF = Operation("diagonal_of", "diag(#0)", r"\operatorname{diag}(#0)", cp.diag)


def is_isotropic(function: Expr, point: Expr) -> bool:
    """Whether a quadratic sees only the length of the point, apart from affine terms."""
    if not point.shape:
        return True
    return function.kind == "sum_squares" and moving_part(function.args[0]) in (
        point,
        al.scaled(-1, point),
    )


class MatrixLift(Lift):
    """The mass, the mean and the matrix of second moments."""

    def __init__(self, point: Expr, new: Unknowns) -> None:
        super().__init__(point, new)
        self.second = self._second_moment()

    def _second_moment(self) -> Expr:
        shape = self.point.shape * 2
        return self.new("second", "S M Z" if shape else "t", shape, symmetric=bool(shape))

    def keeps(self, function: Expr) -> bool:
        return is_quadratic(function)

    def integral(self, function: Expr) -> Expr:
        if function == self.point:
            return self.mean
        pair = _factors(function)
        return al.add(self._of_second(pair), mapped(_affine_part(pair), self.integral, self.mass))

    def _of_second(self, pair: Factors) -> Expr:
        """The integral of the part of degree two."""
        if not self.point.shape:
            return al.times(self.second, self._on_the_line(pair))
        if not pair.multiply(pair.left, pair.right).shape:
            return al.dot(self._curvature(pair, al.ONE), self.second)
        left, right = self._jacobians(pair)
        image = al.product(left, self.second, al.transpose(right))
        return image if pair.multiply is al.dyad else _DIAGONAL_OF(image, shape=image.shape[:1])

    def _curvature(self, pair: Factors, weight: Expr) -> Expr:
        """The matrix of the part of degree two in ``⟨weight, product⟩``."""
        if not self.point.shape:
            return al.dot(weight, self._on_the_line(pair))
        if not (pair.left.shape or pair.right.shape):
            gradients = (weights(u)[self.point] for u in (pair.left, pair.right))
            return al.times(weight, al.dyad(*gradients))
        left, right = self._jacobians(pair)
        if scalar := al.uniform(weight) if pair.multiply is not al.dyad else None:
            return al.times(scalar, al.product(al.transpose(left), right))
        middle = weight if pair.multiply is al.dyad else al.diagonal(weight)
        return al.product(al.transpose(left), middle, right)

    def _on_the_line(self, pair: Factors) -> Expr:
        slopes = (al.substituted(moving_part(u), {self.point: al.ONE}) for u in pair[1:])
        return pair.multiply(*slopes)

    def _jacobians(self, pair: Factors) -> tuple[Expr, Expr]:
        left = pair.left if pair.left.shape else al.spread(pair.left, pair.right.shape)
        notation = self.new.notation
        return _jacobian(left, self.point, notation), _jacobian(pair.right, self.point, notation)

    def moment_constraints(self) -> list[Expr]:
        return [relate(bordered(self.second, self.mean, self.mass), ">>")]

    def _square(self) -> Expr:
        shape = self.second.shape
        return fn.OUTER(self.point, shape=shape) if shape else fn.sum_squares(self.point)

    def meaning(self) -> Sentence:
        words = "{} is the mass, and {} and {} are the integrals of {} and {}"
        return Sentence(words, self.mass, self.mean, self.second, self.point, self._square())

    def atoms(self, centre: Expr, curved: bool) -> Sentence:
        if not curved:
            return super().atoms(centre, curved)
        words = "{} If {} exceeds {}, spread it about that mean until its second moment matches."
        square = al.substituted(self._square(), {self.point: self.mean})
        return Sentence(
            words, super().atoms(centre, curved), self.second, al.divide(square, self.mass)
        )

    def _parts(self, terms: dict[Expr, Expr]) -> tuple[Expr, Expr, Expr]:
        """The quadratic's matrix, slope and constant."""
        matrices, affine = [], []
        for base, weight in terms.items():
            if base in (al.ONE, self.point):
                affine.append(al.dot(weight, base))
            else:
                matrices.append(self._curvature(_factors(base), weight))
                affine.append(al.dot(weight, _affine_part(_factors(base))))
        matrix, rest = al.add(al.zeros(self.second.shape), *matrices), weights(al.add(*affine))
        if al.transpose(matrix) != matrix:
            matrix = al.halved(al.add(matrix, al.transpose(matrix)))
        return matrix, rest.get(self.point, al.zeros(self.point.shape)), rest[al.ONE]

    def _inequality(self, matrix: Expr, slope: Expr, constant: Expr) -> Step:
        words = (
            "What is left is a quadratic in {}. It is nowhere negative if and only if its matrix "
            "of coefficients is positive semidefinite:"
        )
        inequality = relate(bordered(matrix, slope, constant, halve=True), ">>")
        return Step("LMI", Sentence(words, self.point), lines(inequality))

    def nonnegative(
        self, terms: dict[Expr, Expr], level: Expr, slopes: list[Expr], conditions: Sequence[Expr]
    ) -> Finite:
        step = self._inequality(*self._parts(terms))
        return Finite([step.lines[0].formula], [step])


class TraceLift(MatrixLift):
    """Where only the squared length occurs, one number stands for the matrix."""

    def _second_moment(self) -> Expr:
        return self.new("trace", "t tau")

    def _of_second(self, pair: Factors) -> Expr:
        return self.second if self.point.shape else super()._of_second(pair)

    def _curvature(self, pair: Factors, weight: Expr) -> Expr:
        return weight if self.point.shape else super()._curvature(pair, weight)

    def moment_constraints(self) -> list[Expr]:
        return rotated_cone(self.mean, self.mass, self.second)

    def nonnegative(
        self, terms: dict[Expr, Expr], level: Expr, slopes: list[Expr], conditions: Sequence[Expr]
    ) -> Finite:
        bend, slope, constant = self._parts(terms)
        matrix = al.times(bend, self.new.notation.identity(self.point.size))
        cone = rotated_cone(slope, bend, constant, factor=4)
        words = Sentence("Taking the Schur complement of {} leaves a rotated cone:", matrix)
        schur = Step("Schur complement", words, lines(*cone))
        return Finite(cone, [self._inequality(matrix, slope, constant), schur])


def _factors(function: Expr) -> Factors:
    pair = factors(function)
    assert pair
    return pair


def _affine_part(pair: Factors) -> Expr:
    """The product without its part of degree two."""
    u, v = moving_part(pair.left), moving_part(pair.right)
    u0, v0 = fixed_part(pair.left), fixed_part(pair.right)
    if pair.multiply in (al.dot, al.entrywise):
        return al.add(pair.multiply(v0, u), pair.multiply(u0, v), pair.multiply(u0, v0))
    return al.add(pair.multiply(u, v0), pair.multiply(u0, v), pair.multiply(u0, v0))


def _jacobian(vector: Expr, point: Expr, notation: Notation) -> Expr:
    """The matrix of an affine vector: in the user's symbols if it is simple, or else by name."""
    factor, core = al.factored(moving_part(vector))
    if core == point:
        return al.scaled(factor, notation.identity(point.size))
    if point in core.args and core.kind in ("matmul", "entrywise", "times", "divide"):
        other = core.args[-1 - core.args.index(point)]
        if core.kind == "divide":
            other = fn.power(other, -1)
        if not other.shape:
            return al.scaled(factor, al.times(other, notation.identity(point.size)))
        return al.scaled(factor, other if core.kind == "matmul" else al.diagonal(other))
    if core not in notation.jacobians:
        notation.jacobians[core] = _numerical_jacobian(core, point, notation)
    return al.scaled(factor, notation.jacobians[core])


def _numerical_jacobian(linear: Expr, point: Expr, notation: Notation) -> Expr:
    name = notation.names.of(("jacobian", linear), "J D F")
    axis = Index(name, point.size, depth=0)
    column = al.substituted(linear, {point: data(name, np.eye(point.size), (axis,))})

    def value(at: At) -> Array:
        model = Model()
        return np.column_stack([model.value(column, {**at, axis: n}) for n in range(axis.size)])

    matrix = named(Symbol(name, (linear.size, point.size), linear.indices, value))
    equation = relate(al.matmul(matrix, point), "==", linear)
    notation.legend.append(Sentence("{} is the matrix with {}.", matrix, equation))
    return matrix
