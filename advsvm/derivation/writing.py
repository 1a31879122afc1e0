"""An expression as plain text or as LaTeX."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

from advsvm.derivation.expression import SHOWN, SUM, Expr, Index, Name, Rank

SHORT = 6
"""A number with at most so many digits is written out. A longer one gets a name."""

_LARGEST_DENOMINATOR = 1000  # of a fraction that is easier to read than its decimals
_RAISED = str.maketrans("0123456789()-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁽⁾⁻")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_TALL = (r"\frac", r"\sum")


def write(expr: Expr, latex: bool, needs: Rank = Rank.SUM) -> str:
    """The expression, in brackets if it holds together less than its place ``needs``."""
    if expr.op is SHOWN:
        return write(expr.args[0], latex, needs)
    if expr.symbol:
        return write_name(expr.symbol.name, latex, expr.symbol.indices)
    written = _sum(expr, latex) if expr.op is SUM else _filled(expr, latex)
    if _rank(expr) >= needs:
        return written
    tall = latex and any(command in written for command in _TALL)
    return rf"\Bigl({written}\Bigr)" if tall else f"({written})"


def visible(expr: Expr) -> Iterator[Expr]:
    """The expression and all that is written inside it. A template may leave an argument out."""
    yield expr
    template = "#0" if expr.op is SHOWN else expr.op.text
    shown = {int(position) for position in re.findall(r"#(\d+)", template)}
    for position, arg in enumerate(expr.args):
        if expr.op is SUM or position in shown:
            yield from visible(arg)


def write_name(name: Name, latex: bool, indices: Sequence[Index] = ()) -> str:
    letters = "".join(write_name(index.name, latex) for index in indices)
    if latex:
        below = ",".join(part for part in (name.below, letters) if part)
        return name.latex + f"_{{{below}}}" * bool(below) + f"^{{{name.above}}}" * bool(name.above)
    return name.text + lowered(name.below) + raised(name.above) + f"_{letters}" * bool(letters)


def raised(digits: str) -> str:
    return digits.translate(_RAISED)


def lowered(digits: str) -> str:
    return digits.translate(_LOWERED)


def is_short(value: float) -> bool:
    """Whether `write_number` gives all the digits of a number, and they are few."""
    return float(f"{value:.{SHORT}g}") == value or _fraction(value) is not None


def write_number(value: float, latex: bool) -> str:
    if abs(value) == float("inf"):
        return "-" * (value < 0) + (r"\infty" if latex else "∞")
    if fraction := _fraction(value):
        return str(fraction)
    digits, _, exponent = f"{value:.12g}".partition("e")
    if not exponent:
        return digits
    if not latex:
        return f"{digits}e{int(exponent)}"
    return rf"{digits} \cdot " * (digits != "1") + f"10^{{{int(exponent)}}}"


def _fraction(value: float) -> Fraction | None:
    """A simple fraction that is the number to rounding, unless its decimals are short."""
    fraction = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
    endless = float(f"{value:.{SHORT}g}") != value and fraction.denominator > 1
    return fraction if endless and f"{float(fraction):.14g}" == f"{value:.14g}" else None


def _rank(expr: Expr) -> Rank:
    if expr.op is not SUM:
        return expr.op.rank
    if len(expr.args) > 1 or any(factor < 0 for factor in expr.factors):
        return Rank.SUM
    if expr.zero:
        return Rank.ATOM
    factor, term = expr.factors[0], expr.args[0]
    if "/" in _multiple(factor, term, latex=False):
        return Rank.QUOTIENT
    return Rank.ATOM if term.kind == "one" else Rank.PRODUCT


def _sum(expr: Expr, latex: bool) -> str:
    terms = list(zip(expr.factors, expr.args))
    if not terms:
        return "0"
    first = next((n for n, (factor, _) in enumerate(terms) if factor > 0), 0)
    terms.insert(0, terms.pop(first))
    minus = "-" if latex else "−"
    written = minus if terms[0][0] < 0 else ""
    for n, (factor, term) in enumerate(terms):
        if n:
            written += f" {minus} " if factor < 0 else " + "
        written += _multiple(abs(factor), term, latex)
    return written


def _multiple(factor: float, term: Expr, latex: bool) -> str:
    if term.kind == "one":
        return write_number(factor, latex)
    if factor == 1:
        return write(term, latex, Rank.QUOTIENT)
    written = write(term, latex, Rank.PRODUCT)
    if factor in (1 / 2, 1 / 4) or _fraction(factor) and (1 / factor).is_integer():
        return f"{written}/{1 / factor:g}"
    digits = write_number(factor, latex)
    digits = f"({digits})" if "/" in digits else digits
    return digits + (r"\," if latex else " ") + written


def _filled(expr: Expr, latex: bool) -> str:
    def argument(match: re.Match) -> str:
        position, script = int(match[1]), match[2]
        needs = expr.op.needs[position] if expr.op.needs else Rank.SUM
        if latex and expr.kind == "fraction":
            needs = Rank.SUM
        written = write(expr.args[position], latex, needs)
        # TeX refuses a second superscript, and a prime is one.
        if latex and script and expr.args[position].symbol and re.search(r"[\^']", written):
            written = f"({written})"
        return written + script

    return re.sub(r"#(\d+)(\^?)", argument, expr.op.latex if latex else expr.op.text)
