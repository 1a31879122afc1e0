"""How the numbers in a program move with the bounds on its moments.

The program is the largest ``(gain @ cost) @ z`` over the ``z`` with ``G @ z + h`` in its cones.
Each of ``G``, ``h`` and ``gain`` is a sum of fixed matrices times a few `Factor`s, which CVXPY can
take for parameters. The time that it needs to compile grows with the square of their number, so
they cannot simply be all the entries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import EmptyAdversaryError
from advsvm.spec.bounds import SlackAt
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Values
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term
from advsvm.spec.trees import square_root


@dataclass(frozen=True, eq=False)
class Factor:
    """A number or a matrix that depends on the user's parameters."""

    shape: tuple[int, ...] = ()


Factors: TypeAlias = Mapping[Factor, Array | float]
Symbols: TypeAlias = Mapping[Factor, cp.Expression | Array | float]


class Product(NamedTuple):
    """``left @ factor @ right``. Either of the last two may be absent."""

    left: sp.csr_array
    factor: Factor | None = None
    right: sp.csr_array | None = None


@dataclass(frozen=True)
class MovingMatrix:
    """A sum of products. Their factors may be given as numbers, or as CVXPY's parameters."""

    terms: tuple[Product, ...]

    @classmethod
    def fixed(cls, matrix: Array | sp.sparray) -> "MovingMatrix":
        return cls((Product(sp.csr_array(matrix)),))

    @property
    def shape(self) -> tuple[int, int]:
        left, _, right = self.terms[0]
        return left.shape[0], (left if right is None else right).shape[1]

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(term.factor for term in self.terms if term.factor))

    def times(self, vector: cp.Expression | Array, symbols: Symbols) -> cp.Expression | Array:
        images = []
        for left, factor, right in self.terms:
            inner = vector if right is None else right @ vector
            if factor is None:
                images.append(left @ inner)
            elif factor.shape:
                images.append(left @ (symbols[factor] @ inner))
            else:
                images.append(symbols[factor] * (left @ inner))
        return sum(images[1:], images[0])

    def transpose_times(self, vector: cp.Expression, symbols: Symbols) -> cp.Expression:
        images = []
        for left, factor, right in self.terms:
            image = left.T @ vector
            if factor is not None:
                image = image @ symbols[factor] if factor.shape else symbols[factor] * image
            images.append(image if right is None else right.T @ image)
        return sum(images[1:], images[0])

    def value(self, factors: Factors) -> sp.csr_array:
        """The matrix itself, if all of its factors are numbers."""
        parts = [left if f is None else factors[f] * left for left, f, _ in self.terms]
        return sum(parts[1:], parts[0])

    def scaled(self, number: float) -> "MovingMatrix":
        return MovingMatrix(tuple(term._replace(left=number * term.left) for term in self.terms))

    def with_factor(self, factor: Factor) -> "MovingMatrix":
        """The matrix with this factor in each term that has none."""
        return MovingMatrix(tuple(t._replace(factor=t.factor or factor) for t in self.terms))

    def placed(self, row: int, column: int, shape: tuple[int, int]) -> tuple[Product, ...]:
        """Its terms, as the block at that place of a larger matrix."""
        down = sp.eye_array(shape[0], self.shape[0], k=-row, format="csr")
        across = sp.eye_array(self.shape[1], shape[1], k=column, format="csr")
        return tuple(
            Product(down @ left @ across, factor)
            if right is None
            else Product(down @ left, factor, right @ across)
            for left, factor, right in self.terms
        )


@dataclass(frozen=True)
class Motion:
    """``h`` is one column. ``readings`` give the factors, from the values of the parameters.

    If it ``may_be_empty``, only a solver can tell at which values. Otherwise the readings raise.
    """

    G: MovingMatrix
    h: MovingMatrix
    gain: MovingMatrix
    readings: tuple[Callable[[Values], Factors], ...] = ()
    may_be_empty: bool = False

    @classmethod
    def still(cls, conic: ConicSet) -> "Motion":
        matrices = conic.G, conic.h[:, None], sp.eye_array(conic.G.shape[1])
        G, h, gain = map(MovingMatrix.fixed, matrices)
        return cls(G, h, gain)

    @classmethod
    def of_last_columns(
        cls,
        conic: ConicSet,
        count: int,
        shape: tuple[int, ...],
        read: Callable[[Values], Array | float],
    ) -> "Motion":
        """A fixed set, whose last columns have their costs multiplied by a number or a matrix."""
        identity, factor = sp.eye_array(conic.G.shape[1], format="csr"), Factor(shape)
        first, last = identity[:-count], identity[-count:]
        if shape:
            moving = Product(sp.csr_array(last.T), factor, last)
        else:
            moving = Product(sp.csr_array(last.T @ last), factor)
        gain = MovingMatrix((Product(sp.csr_array(first.T @ first)), moving))
        return replace(cls.still(conic), gain=gain, readings=(lambda v: {factor: read(v)},))

    def read(self, values: Values) -> Factors:
        return {f: value for reading in self.readings for f, value in reading(values).items()}

    def with_mass(self, mass: float) -> "Motion":
        """That of the set multiplied by a number."""
        return replace(self, h=self.h.scaled(mass))

    def with_equations(self, matrix: sp.csr_array) -> "Motion":
        """That of the set with further rows, on the columns in the units of the fixed costs."""
        height, width = self.G.shape
        shape = height + matrix.shape[0], width
        rows = MovingMatrix(tuple(t._replace(left=matrix @ t.left) for t in self.gain.terms))
        G = summed([*self.G.placed(0, 0, shape), *rows.placed(height, 0, shape)])
        return replace(self, G=G, h=MovingMatrix(self.h.placed(0, 0, (shape[0], 1))))


def side_by_side(motions: Sequence[Motion]) -> Motion:
    """That of the product of the sets."""
    height, width = (sum(one.G.shape[axis] for one in motions) for axis in (0, 1))
    G: list[Product] = []
    h: list[Product] = []
    gain: list[Product] = []
    row = column = 0
    for one in motions:
        G += one.G.placed(row, column, (height, width))
        h += one.h.placed(row, 0, (height, 1))
        gain += one.gain.placed(column, column, (width, width))
        row, column = row + one.G.shape[0], column + one.G.shape[1]
    readings = tuple(reading for one in motions for reading in one.readings)
    may_be_empty = any(one.may_be_empty for one in motions)
    return Motion(summed(G), summed(h), summed(gain), readings, may_be_empty)


def summed(terms: Sequence[Product]) -> MovingMatrix:
    """Their sum, with all the fixed ones as one."""
    fixed = [term.left for term in terms if term.factor is None]
    first = [Product(sp.csr_array(sum(fixed[1:], fixed[0])))] if fixed else []
    return MovingMatrix((*first, *(term for term in terms if term.factor)))


def same_on_all_rows(terms: Sequence[Term] | None) -> bool:
    """Whether each bound that moves is one number or matrix, whatever the parameters are."""
    moving = [(term.constraint.bound, term.bound) for term in terms or ()]
    return all(not bound.by_row and len(first) == 1 for bound, first in moving if bound)


def first_budget(problem: Problem, budget: float) -> float:
    """The budget to build a program for. Later ones are its multiples, so a template's is not 0."""
    return (budget or 1.0) if problem.parametric else budget


class Budget:
    """The ``b`` of a constraint whose slack is ``factor * (b - E f)``, with ``f(centre) = 0``."""

    def __init__(self, slack: SlackAt, factor: float) -> None:
        self._slack, self._factor = slack, factor

    @classmethod
    def of(cls, term: Term, problem: Problem) -> "Budget":
        return cls(SlackAt(term.constraint, problem, problem.X), term.factor[0])

    def number(self, values: Values) -> Array:
        budget = self._slack(values)[0, 0] / self._factor
        if budget < 0:
            raise self._empty("negative")
        return budget

    def matrix(self, values: Values) -> Array:
        return self._slack(values)[0].reshape(self._slack.constraint.slack.shape) / self._factor

    def root(self, values: Values) -> Array:
        """A square ``Rᵀ``, where ``R @ Rᵀ`` is the matrix."""
        if (root := square_root(self.matrix(values))) is None:
            raise self._empty("not positive semidefinite")
        return np.vstack([root.T, np.zeros((len(root) - root.shape[1], len(root)))])

    def _empty(self, fault: str) -> EmptyAdversaryError:
        return EmptyAdversaryError(
            f"No distribution meets {self._slack.constraint}, since what the bound now leaves for "
            f"the moment is {fault}. Give the parameter another value."
        )
