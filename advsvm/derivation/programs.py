"""A finite program in symbols, and the same as a CVXPY problem."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import cvxpy as cp
import numpy as np

from advsvm.derivation.expression import SHOWN, SUM, At, Expr, Index, Symbol, Value
from advsvm.memory import FEWER, check_memory

CONSTRAINT_BYTES = 20_000  # as measured, for one constraint's tree of CVXPY objects


@dataclass(frozen=True)
class Program:
    """Each constraint holds at every setting of the indices that are free in it."""

    maximise: bool
    objective: Expr
    constraints: tuple[Expr, ...]

    @property
    def unknowns(self) -> list[Symbol]:
        symbols = (s for expr in (self.objective, *self.constraints) for s in expr.symbols)
        return [s for s in dict.fromkeys(symbols) if s.value is None and not s.random]


def assignments(indices: Sequence[Index]) -> Iterator[At]:
    for values in product(*(range(index.size) for index in indices)):
        yield dict(zip(indices, values))


def _bytes_for(program: Program) -> int:
    """Each row and piece gets CVXPY constraints of its own, which outweigh their numbers."""
    copies = sum(prod(index.size for index in c.indices) for c in program.constraints)
    return CONSTRAINT_BYTES * copies


class Model:
    """The CVXPY variables for the unknowns, and the values of expressions in terms of them.

    An unknown is one variable, with a leading axis for each index. CVXPY warns about a third
    axis, so there the indices share one, and each matrix of a family is a variable of its own.
    """

    def __init__(self) -> None:
        self._variables: dict[Symbol, list[cp.Variable]] = {}
        self._values: dict[tuple[Expr, tuple[int, ...]], Value] = {}
        self._implied: list[cp.Constraint] = []

    def problem(self, program: Program) -> cp.Problem:
        check_memory(_bytes_for(program), "The derivation's program", FEWER)
        sense = cp.Maximize if program.maximise else cp.Minimize
        # CVXPY would evaluate a quotient or a root at the solution, where it may be 0/0.
        objective = sense(self._affine(self.value(program.objective, {})))
        stated = [self.value(c, at) for c in program.constraints for at in assignments(c.indices)]
        return cp.Problem(objective, stated + self._implied)

    def variable(self, symbol: Symbol) -> cp.Expression:
        """An unknown, with all its indices as leading axes."""
        parts, shape = self._parts(symbol), (*(i.size for i in symbol.indices), *symbol.shape)
        if parts[0].shape == shape:
            return parts[0]
        return cp.reshape(cp.hstack([cp.vec(p, order="C") for p in parts]), shape, order="C")

    def _parts(self, symbol: Symbol) -> list[cp.Variable]:
        if symbol not in self._variables:
            labels = symbol.name.below, symbol.name.above.strip("()")
            name = symbol.name.plain + labels[0] + f"_{labels[1]}" * bool(labels[1])
            sizes = tuple(index.size for index in symbol.indices)
            if len(symbol.shape) > 1:
                names = [name + str(list(at)) * bool(at) for at in np.ndindex(*sizes)]
                parts = [cp.Variable(symbol.shape, n, symmetric=symbol.symmetric) for n in names]
            else:
                sizes = (prod(sizes),) if len(sizes + symbol.shape) > 2 else sizes
                parts = [cp.Variable(sizes + symbol.shape, name)]
            self._variables[symbol] = parts
        return self._variables[symbol]

    def _member(self, symbol: Symbol, at: At) -> Value:
        parts, position = self._parts(symbol), tuple(at[index] for index in symbol.indices)
        if not position:
            return parts[0]
        flat = int(np.ravel_multi_index(position, [index.size for index in symbol.indices]))
        if len(symbol.shape) > 1:
            return parts[flat]
        return parts[0][flat if len(position) + len(symbol.shape) > 2 else position]

    def value(self, expr: Expr, at: At) -> Value:
        """An array if the expression holds no unknown, and otherwise what CVXPY makes of it."""
        key = expr, tuple(at[index] for index in expr.indices)
        if key not in self._values:
            self._values[key] = self._computed(expr, at)
        return self._values[key]

    def _computed(self, expr: Expr, at: At) -> Value:
        if symbol := expr.symbol:
            return _shaped(symbol.value(at) if symbol.value else self._member(symbol, at), expr)
        if expr.op is SHOWN:
            return self.value(expr.args[1], at)
        if index := expr.op.over:
            terms = [self.value(expr.args[0], {**at, index: n}) for n in range(index.size)]
            return _sum(terms, expr)
        values = [self.value(arg, at) for arg in expr.args]
        if expr.op is SUM:
            return _sum([v if f == 1 else f * v for f, v in zip(expr.factors, values)], expr)
        assert expr.op.compute
        result = expr.op.compute(*(map(self._affine, values) if expr.op.epigraph else values))
        if isinstance(result, tuple):
            result, constraints = result
            self._implied += constraints
        return result if isinstance(result, cp.Constraint) else _shaped(result, expr)

    def _affine(self, value: Value) -> Value:
        if not isinstance(value, cp.Expression) or value.is_affine():
            return value
        bound = auxiliary(value.shape)
        self._implied.append(bound >= value if value.is_convex() else bound <= value)
        return bound


def auxiliary(shape: tuple[int, ...]) -> cp.Variable:
    """A variable that is not shown, such as the value of a convex function in its epigraph."""
    return cp.Variable(shape, name="auxiliary")


def _shaped(value: Value, expr: Expr) -> Value:
    if isinstance(value, cp.Expression) and not value.variables():
        value = value.value
    if not isinstance(value, cp.Expression):
        return np.array(value, float).reshape(expr.shape)
    return value if value.shape == expr.shape else cp.reshape(value, expr.shape, order="C")


def _sum(terms: list[Value], expr: Expr) -> Value:
    unknown = [term for term in terms if isinstance(term, cp.Expression)]
    known = sum((t for t in terms if not isinstance(t, cp.Expression)), np.zeros(expr.shape))
    if not unknown:
        return np.asarray(known)
    result = sum(unknown[1:], unknown[0])
    return result + known if np.any(known) else result
