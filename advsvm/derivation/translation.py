"""The user's trees as symbolic expressions."""

from functools import partial

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.derivation import algebra as al
from advsvm.derivation import functions as fn
from advsvm.derivation.document import Sentence, joined, listed
from advsvm.derivation.events import conditions_of, indicator
from advsvm.derivation.expression import Expr, Shape, Value, squeezed
from advsvm.derivation.names import name_of
from advsvm.derivation.notation import Notation, data
from advsvm.errors import SpecError
from advsvm.spec.atoms import Frozen
from advsvm.spec.domains import imposed
from advsvm.spec.epigraphs import conic_arguments
from advsvm.spec.nodes import BY_MATRIX, UNKNOWN, Node, argument_matrices
from advsvm.spec.problem import Problem
from advsvm.spec.trees import function_name, nonnegative, rebuild


class Translator:
    """Call it on a node. ``decisions`` has the symbols of the user's variables, by their ids."""

    def __init__(self, problem: Problem, notation: Notation) -> None:
        self._problem, self._notation = problem, notation
        self._done: dict[Node, Expr] = {}
        self._alike: dict[int, Node] = {}  # one node for each expression of the user's
        self._row_data: Expr | None = None
        self.decisions: dict[int, Expr] = {}

    def __call__(self, node: Node) -> Expr:
        if node not in self._done:
            if len(squeezed(node.shape)) > 2:
                raise SpecError("a derivation has no notation for three axes. Flatten the array.")
            self._done[node] = self._operation(node) if node.args else self._leaf(node)
        return self._done[node]

    def fitted(self, node: Node, shape: Shape) -> Expr:
        """A node that is broadcast to a shape."""
        expr, own = self(node), squeezed(shape)
        if not expr.shape:
            return al.spread(expr, own)
        if expr.shape == own:
            return expr
        if node.shape[-1] == 1:
            return al.dyad(expr, al.ones(own[1:]))
        return al.dyad(al.ones(own[:1]), expr)

    def _leaf(self, node: Node) -> Expr:
        notation = self._notation
        if node.op == "const":
            return notation.constant(node)
        if node.op == "given":
            known = self.decisions.get(id(node.source))
            return known or notation.constant(node, node.source.value)
        if node.op == "row_data":
            if self._row_data is None and self._problem.row_data is not None:
                name = notation.names.of("row_data", "r v o")
                self._row_data = notation.by_row(name, self._problem.row_data)
                notation.legend.append(Sentence("{} is the row's data.", self._row_data))
            assert self._row_data
            return self._row_data
        return {"xbar": notation.xbar, "x": notation.x}[node.op]

    def _operation(self, node: Node) -> Expr:
        op, shape = node.op, squeezed(node.shape)
        if op in BY_MATRIX:
            return self._linear(node, node.data, shape)
        if op in ("add", "broadcast"):
            return al.add(*(self.fitted(arg, node.shape) for arg in node.args))
        if op in ("multiply", "divide"):
            left, right = (self.fitted(arg, node.shape) for arg in node.args)
            return al.entrywise(left, right) if op == "multiply" else al.divide(left, right)
        if op == "matmul":
            return self._matrix_product(node)
        if op == "max":
            return self._maximum(node)
        if op == "indicator":
            return self._indicator(node)
        if op in UNKNOWN:
            return self._other_function(node)
        function = self._function(node, self(node.args[0]))
        self._note_domain(node, function)
        return function

    def _note_domain(self, node: Node, function: Expr) -> None:
        """Say so if a logarithm or a root keeps the point where the support does not."""
        problem, base = self._problem, node.args[0]
        if not (node.random and node.one_sided) or node.multiplies or nonnegative(base):
            return
        if not imposed(base, problem.support, problem.on(problem.X[:, None]), problem.X.shape):
            words = "As in CVXPY, {} confines the point to where {} is not negative."
            self._notation.legend.append(Sentence(words, function, self(base)))

    def _function(self, node: Node, u: Expr) -> Expr:
        match node.op:
            case "neg":
                return al.scaled(-1, u)
            case "E":
                return fn.expectation(u, pooled=node.data and bool(self._notation.rows))
            case "abs":
                return fn.absolute(u)
            case "norm":
                return fn.norm(u, node.data)
            case "sum_squares":
                return fn.sum_squares(u)
            case "power" | "odd_power":
                signed = node.op == "odd_power" or not node.random
                return fn.power(u, node.data, odd=signed and node.data % 2 == 1)
            case "huber":
                return fn.huber(u, self._notation.constant(node))
        return fn.ELEMENTARY[node.op](u, shape=u.shape)

    def _matrix_product(self, node: Node) -> Expr:
        shape = squeezed(node.shape)
        left, right = map(self, node.args)
        if left == right and left.random and node.args[0].shape[-1] == 1:
            return fn.OUTER(left, shape=shape) if shape else fn.power(left, 2)
        if not (left.shape and right.shape):
            return al.times(right, left) if left.shape else al.times(left, right)
        if len(left.shape) == 2:
            return al.matmul(left, right)
        if len(right.shape) == 2:
            return al.matmul(al.transpose(right), left)
        return al.dyad(left, right) if shape else al.dot(left, right)

    def _linear(self, node: Node, matrix: sp.csr_array, shape: Shape) -> Expr:
        """The ``matrix`` times the node's arguments, flattened and joined."""
        parts = argument_matrices(Node(node.op, shape, node.args, matrix))
        images = [self._image(node, M, arg, shape) for M, arg in zip(parts, node.args) if M.nnz]
        return al.add(al.zeros(shape), *images)

    def _image(self, node: Node, M: sp.csr_array, arg: Node, shape: Shape) -> Expr:
        u, first = self(arg), M.data[0]
        if M.shape[0] == M.shape[1] and abs(first) == 1:
            if not (M - first * sp.eye_array(u.size)).count_nonzero():
                return al.scaled(first, al.reshape(u, shape))
            if len(shape) == 2 and not (M - _transposition(shape[::-1])).count_nonzero():
                return al.transpose(al.reshape(u, shape[::-1]))
        if not u.shape:
            return al.times(u, self._notation.matrix(node, M, shape))
        if not shape:
            weight = self._notation.matrix(node, M, u.shape)
            return fn.sum_of_entries(u) if weight.kind == "ones" else al.dot(weight, u)
        flat = al.reshape(u, (u.size,))
        return al.reshape(al.matmul(self._notation.matrix(node, M, M.shape), flat), shape)

    def _maximum(self, node: Node) -> Expr:
        table = node.args[0]
        count = table.shape[1]
        if node.size == 1 and len(table.args) == 1:
            return fn.largest(self._linear(table, table.data, squeezed((count,))))
        shape = squeezed(node.shape)
        return fn.maximum(*(self._linear(table, table.data[k::count], shape) for k in range(count)))

    def _indicator(self, node: Node) -> Expr:
        sides = []
        for margin in node.args:
            greater, lesser = margin.args[0], margin.args[1].args[0]
            sides.append((self.fitted(lesser, margin.shape), self.fitted(greater, margin.shape)))
        return indicator(conditions_of(node, sides))

    def _other_function(self, node: Node) -> Expr:
        notation, shape = self._notation, squeezed(node.shape)
        if not node.uses & {"xbar", "given"}:
            return self._evaluated(self._alike.setdefault(id(node.source), node))
        free = conic_arguments(node)
        args = [self.fitted(arg, node.shape) if node.elementwise else self(arg) for arg in free]
        name = notation.names.of(("function", id(node.source)), "f g h phi psi")
        op = fn.other_function(name, node, partial(_applied, node), args)

        every = [args[free.index(arg)] if arg in free else self(arg) for arg in node.args]
        word, settings = function_name(node)
        every += [al.number(setting) for setting in settings]
        written = fn.other_function(name_of(word), node, _applied, [joined(every)])(joined(every))
        expr = op(*args, shape=shape)
        notation.legend.append(Sentence("{} is CVXPY's {}.", expr, written))
        return expr

    def _evaluated(self, node: Node) -> Expr:
        """A function of a row that has no notation here, as data."""
        if node in self._done:
            return self._done[node]
        problem, notation = self._problem, self._notation
        values = problem.on(problem.X[:, None])(node)[:, 0]
        name = notation.names.of(node, "h g c")
        if not node.uses & {"x", "row_data"}:
            return data(name, values[0])
        expr = notation.by_row(name, np.broadcast_to(values, (problem.n, *node.shape)))
        leaves = {leaf.op: leaf for leaf in node.walk() if leaf.op in ("x", "row_data")}
        sources = listed([self(leaf) for leaf in leaves.values()])
        if isinstance(node.source, Frozen):
            notation.legend.append(Sentence("{} is 1 where {} is 0, and else 0.", expr, sources))
        else:
            notation.legend.append(Sentence("{} is what the spec computes from {}.", expr, sources))
        return expr


def _applied(node: Node, *values: Value) -> Value:
    free = conic_arguments(node)
    shapes = [node.shape if node.elementwise else arg.shape for arg in free]
    given = {arg: cp.reshape(v, s, order="C") for arg, v, s in zip(free, values, shapes)}
    return rebuild(node, [given.get(arg, arg.source) for arg in node.args])


def _transposition(shape: Shape) -> sp.csr_array:
    """The matrix that transposes a flattened matrix of this shape."""
    order = np.arange(shape[0] * shape[1]).reshape(shape).T.ravel()
    return sp.eye_array(order.size, format="csr")[order]
