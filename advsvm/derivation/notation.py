"""The symbols for what the user gave: the points, the keywords and the arrays in a spec."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from advsvm.derivation import algebra as al
from advsvm.derivation.document import Sentence, listed
from advsvm.derivation.expression import Expr, Index, Name, Shape, Symbol, named, squeezed
from advsvm.derivation.functions import power
from advsvm.derivation.keywords import Influence, Keyword
from advsvm.derivation.names import Names, name_of
from advsvm.derivation.programs import Model
from advsvm.derivation.writing import SHORT, is_short, write_name
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node
from advsvm.spec.problem import Problem
from advsvm.spec.trees import quote

_ROUNDING = 1e-14  # relative, between a spec's own arithmetic on a keyword and ours
_EXPONENTS = (1.0, 2.0, -1.0, 0.5, -2.0, 3.0, 4.0)
_LETTERS = {0: "c", 1: "c h g", 2: "A B C D F M N"}  # for constants with so many axes


class Notation:
    """Names things as they come up, and keeps a ``legend`` of those that need explaining."""

    def __init__(self, problem: Problem, influences: dict[Node, list[Influence]]) -> None:
        self.names, self.legend = Names(), list[Sentence]()
        self.jacobians: dict[Expr, Expr] = {}
        self._influences = influences
        self._constants: list[tuple[Array, Expr]] = []
        self._abbreviations: list[tuple[Array, Expr]] = []
        keywords = dict.fromkeys(one.keyword for some in influences.values() for one in some)
        self._keywords = {k: data(self.names.claim(name_of(k.word)), k.value) for k in keywords}

        self.rows: tuple[Index, ...] = ()
        if problem.names is not None:
            self.rows = (self.index("rows", "i", problem.n, 0),)
        xbar = self.names.of("xbar", "xbar")
        # Only its name has the row's index. The programs treat each row's point as the same dummy.
        text, latex = (write_name(xbar, latex, self.rows) for latex in (False, True))
        self.xbar = named(Symbol(Name(text, latex, xbar.plain), problem.shape, random=True))
        self.x = self.by_row(self.names.of("x", "x"), problem.X)

    def index(self, role: Hashable, letters: str, size: int, depth: int) -> Index:
        return Index(self.names.of(role, letters), size, depth)

    def letter(self, role: str, letters: str, shape: Shape = ()) -> Expr:
        """A symbol that is only written about."""
        return named(Symbol(self.names.of(role, letters), shape))

    def identity(self, size: int) -> Expr:
        return al.identity(size, self.names.of("identity", "I"))

    def unit(self, position: int, size: int) -> Expr:
        return al.unit(position, size, self.names.of("unit", "e"))

    def by_row(self, name: Name, values: Array) -> Expr:
        """Data with a leading axis for the rows, which has length one for a single point."""
        return data(name, values if self.rows else values[0], self.rows)

    def constant(self, node: Node, values: Array | None = None) -> Expr:
        """The numbers of a node: in terms of a keyword, or written out, or under a new letter."""
        values = np.asarray(node.data if values is None else values, float)
        influences = self._influences.get(node, [])
        if len(influences) == 1 and (formula := self._formula(values, influences[0])):
            return formula
        # CVXPY stores `a - c` as `a + (-c)`, and the user's own array is c.
        if node.op == "const" and values.size > 1 and _is_negation(node):
            return al.scaled(-1, self.array(-values, influences))
        return self.array(values, influences)

    def matrix(self, node: Node, values: sp.csr_array, shape: Shape) -> Expr:
        """A part of the matrix of a linear node."""
        return self.array(values.toarray().reshape(shape), self._influences.get(node, []))

    def array(self, values: Array, influences: Sequence[Influence] = ()) -> Expr:
        values = values.reshape(squeezed(values.shape))
        first, shape = float(values.flat[0]), values.shape
        uniform = (values == first).all()
        if not influences and (plain := self._plain(values)):
            return plain
        if uniform and shape:
            return al.spread(self.array(np.array(first), influences), shape)
        for known, expr in self._constants:
            for factor in (1, -1):
                if np.array_equal(factor * known, values):
                    return al.scaled(factor, expr)
        if first < 0 and not shape:
            return al.scaled(-1, self.array(-values, influences))
        letters = _LETTERS[min(len(shape), 2)]
        expr = data(self.names.of(("constant", len(self._constants)), letters), values)
        self._constants.append((values, expr))
        self.legend.append(self._description(expr, first, influences))
        return expr

    def abbreviation(self, vector: Expr) -> Expr:
        """A letter for a constant vector that is a long sum. Its negative shares the letter."""
        values = Model().value(vector, {})
        for known, expr in self._abbreviations:
            for factor in (1, -1):
                if np.array_equal(factor * known, values):
                    return al.scaled(factor, expr)
        expr = data(self.names.of(("abbreviation", vector), _LETTERS[1]), values)
        self._abbreviations.append((values, expr))
        self.legend.append(Sentence("Below, {} stands for {}.", expr, vector))
        return expr

    def _plain(self, values: Array) -> Expr | None:
        """Numbers that need no name."""
        first, shape = float(values.flat[0]), values.shape
        if (values == first).all() and np.isfinite(first) and is_short(first):
            return al.spread(al.number(first), shape)
        if len(shape) == 1 and np.count_nonzero(values) == 1 and abs(values.sum()) == 1:
            return al.scaled(values.sum(), self.unit(int(np.flatnonzero(values)[0]), values.size))
        square = len(shape) == 2 and shape[0] == shape[1] and np.isfinite(first)
        if square and is_short(first) and np.array_equal(values, first * np.eye(shape[0])):
            return al.scaled(first, self.identity(shape[0]))
        return None

    def _description(self, expr: Expr, first: float, influences: Sequence[Influence]) -> Sentence:
        noun = ("number", "vector", "matrix")[min(len(expr.shape), 2)]
        if influences:
            keywords = listed([self._keywords[one.keyword] for one in influences])
            return Sentence(f"{{}} is a {noun} that the spec computes from {{}}.", expr, keywords)
        if expr.shape:
            return Sentence(f"{{}} is a constant {noun}.", expr)
        if np.isinf(first):
            return Sentence("{} is infinite.", expr)
        return Sentence("{} is about {}.", expr, al.number(float(f"{first:.{SHORT}g}")))

    def _formula(self, values: Array, influence: Influence) -> Expr | None:
        """A multiple of a simple function of the keyword that gives the numbers, nudged or not."""
        keyword, shape = influence.keyword, squeezed(values.shape)
        for function, expr in self._functions(keyword, values):
            with np.errstate(all="ignore"):
                before, after = function(keyword.value), function(keyword.nudged)
                if np.size(before) > 1 and squeezed(before.shape) != shape:
                    continue
                ratios = np.ravel(influence.numbers) / np.ravel(after)
                ratios = ratios[np.isfinite(ratios)]
                factor = float(f"{ratios[0]:.{SHORT}g}") if ratios.size else 0.0
                pairs = (before, values), (after, influence.numbers)
                if factor and all(_agree(factor * ours, theirs) for ours, theirs in pairs):
                    return al.scaled(factor, expr if expr.shape else al.spread(expr, shape))
        return None

    def _functions(
        self, keyword: Keyword, values: Array
    ) -> list[tuple[Callable[[Array], Array], Expr]]:
        def raised(p: float) -> Callable[[Array], Array]:
            return lambda value: value**p

        def entry(position: int) -> Callable[[Array], Array]:
            return lambda value: value.ravel()[position]

        expr, shape = self._keywords[keyword], values.shape
        functions = [(raised(p), power(expr, p, odd=p % 2 == 1)) for p in _EXPONENTS]
        if len(expr.shape) == 1:
            for j in np.flatnonzero(np.abs(keyword.value) == np.abs(values.flat[0]))[:1].tolist():
                functions.append((entry(j), al.dot(self.unit(j, expr.size), expr)))
        if len(expr.shape) == 2:
            functions.append((np.transpose, al.transpose(expr)))
        if len(shape) == 2 and shape[0] == shape[1] and not expr.shape:
            eye, unit = np.eye(shape[0]), self.identity(shape[0])
            functions.append((lambda value: value * eye, al.times(expr, unit)))
            functions.append((lambda value: value**2 * eye, al.times(power(expr, 2), unit)))
        return functions


def _agree(ours: Array, theirs: Array) -> bool:
    return np.allclose(np.ravel(ours), np.ravel(theirs), rtol=_ROUNDING, atol=0)


def _is_negation(node: Node) -> bool:
    return node.source is not None and quote(node.source).startswith("-")


def data(name: Name, values: Array, indices: tuple[Index, ...] = ()) -> Expr:
    """A symbol for a copy of an array, whose leading axes are those of the indices."""
    values = np.array(values, float)
    shape = values.shape[len(indices) :]
    sign = 1 if (values >= 0).all() else -1 if (values <= 0).all() else 0
    square = len(shape) == 2 and np.array_equal(values, values.swapaxes(-1, -2))
    symbol = Symbol(name, shape, indices, lambda at: values[tuple(at[i] for i in indices)], sign)
    return named(replace(symbol, symmetric=square))
