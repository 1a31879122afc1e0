"""Break a LaTeX formula into lines that fit the page, which TeX does not do in a display."""

import re
from typing import NamedTuple

WIDTH = 50
"""So many signs fit beside a label and a quantifier, in the text width of LaTeX's article."""

_SHORTEST = 0.4  # of the width: a line is not ended sooner, even at a better place
_MATRIX = r"\\begin\{pmatrix\}(.*?)\\end\{pmatrix\}"
_AFTER_COMMA = r"\; "
_RELATIONS = (" = ", r" \le ", r" \ge ", r" \equiv ", r" \text{ or } ", r" \text{ and } ")
_TOKENS = r"\\begin|\\end|\\[{}]|[{}()]|\\[lr]Vert| [-+] |(?<=,)\\; |" + "|".join(
    map(re.escape, _RELATIONS)
)


class _Break(NamedTuple):
    """A line may end at the ``position``. The ``penalty`` grows with the brackets round it."""

    position: int
    penalty: int


def broken(latex: str) -> list[str]:
    return _lines(re.sub(_MATRIX, _with_stacked_entries, latex), WIDTH)


def _lines(latex: str, width: float) -> list[str]:
    lines, start, breaks = [], 0, _breaks(latex)
    while _width(latex[start:]) > width and (later := [b for b in breaks if b.position > start]):
        lengths = {one: _width(latex[start : one.position]) for one in later}
        fitting = [one for one in later if lengths[one] <= width] or later[:1]
        full = [one for one in fitting if lengths[one] >= _SHORTEST * width] or fitting
        end = min(reversed(full), key=lambda one: one.penalty).position
        lines.append(latex[start:end])
        start = end
    return [*lines, latex[start:]]


def _breaks(latex: str) -> list[_Break]:
    """The signs outside all braces and matrices."""
    found, groups, brackets = [], 0, 0
    for match in re.finditer(_TOKENS, latex):
        token = match[0]
        groups += (token in ("{", r"\begin")) - (token in ("}", r"\end"))
        brackets += (token in ("(", r"\lVert")) - (token in (")", r"\rVert"))
        if token.endswith(" ") and not groups:
            own = 0 if token == _AFTER_COMMA else 1 if token in _RELATIONS else 2
            found.append(_Break(match.start(), 3 * brackets + own))
    return found


def _with_stacked_entries(matrix: re.Match) -> str:
    """Each entry takes several lines, if the matrix would otherwise be too wide."""
    rows = [row.split(" & ") for row in matrix[1].split(r" \\ ")]
    if sum(max(map(_width, column)) for column in zip(*rows)) <= WIDTH:
        return matrix[0]

    def stacked(entry: str) -> str:
        lines = _lines(entry, WIDTH / len(rows[0]))
        return r"\begin{gathered} " + r" \\ {}".join(lines) + r" \end{gathered}"

    body = r" \\[2ex] ".join(" & ".join(map(stacked, row)) for row in rows)
    return rf"\begin{{pmatrix}} {body} \end{{pmatrix}}"


def _width(latex: str) -> float:
    """Roughly how many signs wide it is. Those in scripts count as half."""
    latex = re.sub(r"\\(math[a-z]+|operatorname|text|nolimits|Big[lr]|[,;])", "", latex)
    signs = re.sub(r"\\[A-Za-z]+ ?", "x", latex)
    scripts = sum(map(len, re.findall(r"[_^]\{([^{}]*)\}", signs)))
    return len(re.sub(r"[{}_^]", "", signs)) - scripts / 2
