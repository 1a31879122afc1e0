"""The one symbolic type. Each operation holds its plain text, its LaTeX and its CVXPY side by side.

Shapes have no axis of length one, so a value is a scalar, a vector or a matrix. A family such as
``a_k`` is one symbol with an index, and an expression does not grow with the size of the problem.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import TypeAlias

import cvxpy as cp

from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node

Shape: TypeAlias = tuple[int, ...]
Value: TypeAlias = "Array | cp.Expression"


@dataclass(frozen=True)
class Name:
    """A letter or a word in text, in LaTeX and for CVXPY, and any labels below and above it."""

    text: str
    latex: str
    plain: str
    below: str = ""
    above: str = ""


@dataclass(frozen=True, eq=False)
class Index:
    """It runs over ``range(size)``. Indices are written in the order of their ``depth``."""

    name: Name
    size: int
    depth: int


At: TypeAlias = Mapping[Index, int]


@dataclass(frozen=True, eq=False)
class Symbol:
    """Data if it has a ``value`` at each setting of its indices, and otherwise an unknown.

    Attributes
    ----------
    shape
        As the user wrote it, with any axes of length one.
    sign
        1 or -1 if no entry can have the opposite sign.
    random
        Whether this is the adversary's point, which no finite program contains.
    """

    name: Name
    shape: Shape = ()
    indices: tuple[Index, ...] = ()
    value: Callable[[At], Value] | None = None
    sign: int = 0
    symmetric: bool = False
    random: bool = False


class Rank(IntEnum):
    """How tightly an expression holds together when it is written."""

    SUM = 0
    QUOTIENT = 1
    PRODUCT = 2
    POWER = 3
    ATOM = 4


@dataclass(frozen=True)
class Operation:
    """One operation, in its three renderings.

    Attributes
    ----------
    text, latex
        Templates, in which ``#0`` stands for the first argument.
    compute
        The value, from those of the arguments. If that takes variables which are not shown, it
        is a pair: the value, and the constraints on those.
    needs
        For each argument, the least rank that goes without brackets.
    epigraph
        Whether ``compute`` takes only affine arguments. Any other is replaced by a bound on it,
        which is tight wherever the operation is monotone in that argument.
    setting, node
        An exponent or a position, and the user's function that this was read from.
    over
        The index that it sums over.
    """

    kind: str
    text: str = ""
    latex: str = ""
    compute: Callable | None = field(default=None, compare=False)
    rank: Rank = Rank.ATOM
    needs: tuple[Rank, ...] = ()
    epigraph: bool = False
    setting: float = 0.0
    node: Node | None = None
    over: Index | None = None

    def __call__(self, *args: "Expr", shape: Shape = ()) -> "Expr":
        return Expr(self, args, shape)


SYMBOL, SUM = Operation("symbol"), Operation("sum", rank=Rank.SUM)

SHOWN = Operation("shown")
"""Its first argument is written, and its second is computed: the same in cones that CVXPY has."""


@dataclass(frozen=True)
class Expr:
    """An operation on arguments. A sum has a numerical ``factor`` for each."""

    op: Operation
    args: tuple["Expr", ...] = ()
    shape: Shape = ()
    factors: tuple[float, ...] = ()
    symbol: Symbol | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.shape, self.factors, self.symbol))

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def zero(self) -> bool:
        return self.op is SUM and not self.args

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """In the order in which they are written."""
        if self.symbol:
            return (self.symbol,)
        return tuple(dict.fromkeys(symbol for arg in self.args for symbol in arg.symbols))

    @cached_property
    def random(self) -> bool:
        return any(symbol.random for symbol in self.symbols)

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """Those that are not summed over."""
        if self.symbol:
            return self.symbol.indices
        free = dict.fromkeys(i for arg in self.args for i in arg.indices if i is not self.op.over)
        return tuple(sorted(free, key=lambda index: index.depth))

    def walk(self) -> Iterator["Expr"]:
        """This expression and all inside it, from the outside in."""
        yield self
        for arg in self.args:
            yield from arg.walk()


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def named(symbol: Symbol) -> Expr:
    return Expr(SYMBOL, shape=squeezed(symbol.shape), symbol=symbol)
