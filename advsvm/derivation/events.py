"""Indicators of events. An event is a union of alternatives, each a list of relations."""

from collections.abc import Sequence
from dataclasses import replace

import cvxpy as cp
import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.document import formula, joined
from advsvm.derivation.expression import Expr, Operation
from advsvm.derivation.programs import Model
from advsvm.derivation.relations import relate
from advsvm.derivation.writing import write
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node

_MEMBER = Operation("member", "#0 ∈ #1", r"#0 \in #1", lambda u, values: 1.0 * (u in values))


def _all_hold(*conditions: cp.Constraint | Array) -> float:
    truths = (c.value(tolerance=0) if isinstance(c, cp.Constraint) else c for c in conditions)
    return float(all(truths))


def _all_of(conditions: Sequence[Expr], bracketed: bool) -> Expr:
    written = joined(conditions, " and ", r" \text{ and } ")
    if not (bracketed and len(conditions) > 1):
        return written
    return formula(f"({written.op.text})", f"({written.op.latex})", *conditions)


def indicator(alternatives: Sequence[Sequence[Expr]]) -> Expr:
    """The function that is 1 where all the conditions of some alternative hold, and else 0."""
    each = []
    for conditions in alternatives:
        written = _all_of(conditions, bracketed=len(alternatives) > 1).op
        each.append(replace(written, kind="all", compute=_all_hold)(*conditions))
    union = joined(each, " or ", r" \text{ or } ").op
    templates = f"1[{union.text}]", rf"\mathbb{{I}}[{union.latex}]"
    return Operation("indicator", *templates, lambda *truths: max(truths))(*each)


def alternatives_of(event: Expr) -> list[tuple[Expr, ...]]:
    return [alternative.args for alternative in event.args]


def is_finite_set(node: Node) -> bool:
    """Whether an indicator says that a scalar is one of several values."""
    lines = len(node.data)
    return lines > 1 and np.array_equal(node.data, np.tile(np.eye(lines, dtype=bool), 2))


def member(u: Expr, values: Expr) -> Expr:
    """Values that have no name are written as a set, and not as the vector that they may form."""
    if values.symbols:
        return _MEMBER(u, values)
    numbers = joined([al.number(value) for value in np.unique(Model().value(values, {}))])
    text, latex = write(numbers, latex=False), write(numbers, latex=True)
    return replace(_MEMBER, text=f"#0 ∈ {{{text}}}", latex=rf"#0 \in \{{{latex}\}}")(u, values)


def conditions_of(node: Node, sides: list[tuple[Expr, Expr]]) -> list[list[Expr]]:
    """The alternatives of an indicator, from the lesser and the greater side of each inequality."""
    if is_finite_set(node):
        u, values = sides[0]
        return [[member(al.uniform(u) or u, values)]]
    firsts = np.cumsum([0, *(margin.size for margin in node.args)])[:-1]
    alternatives = []
    for marks in node.data:
        own = [pair for pair, first in zip(sides, firsts) if marks[first]]
        conditions = []
        while own:
            lesser, greater = own.pop(0)
            equation = bool(own) and own[0] == (greater, lesser)
            own = own[equation:]
            conditions.append(condition(lesser, "==" if equation else "<=", greater))
        alternatives.append(conditions)
    return alternatives


def condition(left: Expr, relation: str, right: Expr) -> Expr:
    """A relation with its random side first, as it would be read aloud."""
    if left.random or not right.random:
        return relate(left, relation, right)
    return relate(right, {"<=": ">=", "<<": ">>"}.get(relation, relation), left)


def spelled_out(written: Expr, nested: bool = False) -> Expr:
    """For display: a condition which says that an indicator is 1, as that event itself."""
    if written.kind == "all":
        return written.op(*(spelled_out(c, nested=True) for c in written.args))
    if written.kind != ">=" or written.args[0].kind != "indicator" or written.args[1] != al.ONE:
        return written
    union = joined([spelled_out(one) for one in written.args[0].args], " or ", r" \text{ or } ")
    return formula("(#0)", "(#0)", union) if nested and len(union.args) > 1 else union
