"""Expressions and constraints in messages."""

import re

import cvxpy as cp

from advsvm.spec.trees.parts import Part, arguments, kind_of, matrix_sides, subexpressions

_MOST_LEVELS, _MOST_PARTS = 40, 5000
"""CVXPY prints by recursion, and a shared part each time it occurs. It is given no more."""

_BALANCED = r"((?:[^()]|\((?:[^()]|\([^()]*\))*\))*?)"
_SPELLINGS = (
    (rf"Promote\({_BALANCED}, \([\d, ]*\)\)", r"\1"),
    (rf"quad_over_lin\({_BALANCED}, 1\.0, None, False\)", r"sum_squares(\1)"),
    (rf"reshape\({_BALANCED}, \(\d+, 1\), F\) @ reshape\(\1, \(1, \d+\), F\)", r"outer(\1)"),
    (rf"reshape\({_BALANCED}, \(\d+,\), C\)", r"\1"),
    (r"Pnorm(Approx)?", "norm"),
    (r"Power(Approx)?", "power"),
    (r"Sum\(", "sum("),
    (r"HuberAtom", "huber"),
    (r", None, False\)", ")"),
    (r"\+ -", "- "),
    (r"1\.0 <= (?=either\(|FiniteSet\()", ""),
)


def quote(written: Part) -> str:
    """Print an expression or constraint on one line, close to how it was typed."""
    if kind_of(written) == "PSD" and kind_of(written.args[0]) == "AddExpression":
        left, right = matrix_sides(written)
        return f"{quote(left)} << {' + '.join(map(quote, right))}"
    if isinstance(written, cp.Expression | cp.Constraint):
        written = _top(written)
    text = " ".join(str(written).split())
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    if isinstance(written, cp.Expression | cp.Constraint):
        text = _with_names(text, written)
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"


def _with_names(text: str, written: Part) -> str:
    """``xbar['age']`` in place of ``xbar[2]``, for the symbols whose entries have names."""
    for symbol in subexpressions([written]):
        if (columns := getattr(symbol, "columns", None)) and symbol.ndim == 1:
            pieces = re.split(rf"(?<=\b{symbol.word}\[)(\d+)(?=\])", text)
            labels = (columns[int(place)] for place in pieces[1::2])
            names = [repr(str(label)) if isinstance(label, str) else None for label in labels]
            pieces[1::2] = [name or place for name, place in zip(names, pieces[1::2])]
            text = "".join(pieces)
    return text


def _top(written: Part) -> Part:
    """As many levels of a tree as can be printed, with an ellipsis for each operation below."""
    level, count = [written], 0
    for levels in range(_MOST_LEVELS):
        level = [arg for part in level for arg in arguments(part)]
        count += len(level)
        if not level:
            return written
        if count > _MOST_PARTS:
            return _cut(written, max(levels, 1))
    return _cut(written, _MOST_LEVELS)


def _cut(part: Part, levels: int) -> Part:
    """A copy that is fit only for printing: CVXPY does not check its arguments."""
    if not arguments(part):
        return part
    if not levels:
        return cp.Variable(part.shape, name="...")
    copy = object.__new__(type(part))
    vars(copy).update(vars(part), args=[_cut(arg, levels - 1) for arg in part.args])
    return copy
