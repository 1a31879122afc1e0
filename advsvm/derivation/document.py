"""Sections of sentences and displayed formulas, as plain text, LaTeX and Markdown.

Sentences hold only this package's own words. Whatever a user named is inside a formula.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from advsvm.derivation.expression import Expr, Index, Operation
from advsvm.derivation.layout import broken
from advsvm.derivation.writing import write, write_name

_TEXT_WIDTH = 88
_TIE = "\0"  # a space at which a line of text must not break
_EMPHASIS = {"text": "%s", "latex": r"\emph{%s}", "markdown": "*%s*"}

Medium: TypeAlias = Literal["text", "latex", "markdown"]


class Sentence:
    """Words with ``{}`` wherever a formula, or another sentence, goes."""

    def __init__(self, words: str, *parts: "Expr | Sentence", emphasis: bool = False) -> None:
        self.words, self.parts, self.emphasis = words, parts, emphasis

    def written(self, medium: Medium) -> str:
        words = self.words.format(*(self._part(part, medium) for part in self.parts))
        if medium == "latex":
            words = words.replace("ö", r"\"o").replace("á", r"\'a")
        return _EMPHASIS[medium] % words if self.emphasis else words

    def _part(self, part: "Expr | Sentence", medium: Medium) -> str:
        if isinstance(part, Sentence):
            return part.written(medium)
        if medium == "text":
            return write(part, latex=False).replace(" ", _TIE)
        return f"${write(part, latex=True).strip()}$"


def listed(parts: Sequence[Expr | Sentence], last: str = "and") -> Sentence:
    first = ", ".join(["{}"] * (len(parts) - 1))
    return Sentence(f"{first} {last} {{}}" if first else "{}", *parts)


def paragraph(*sentences: Sentence) -> Sentence:
    return Sentence(" ".join(["{}"] * len(sentences)), *sentences)


def formula(text: str, latex: str, *args: Expr) -> Expr:
    """Notation that is only written, and never computed."""
    return Operation("notation", text, latex)(*args)


def joined(parts: Sequence[Expr], text: str = ", ", latex: str = r",\; ") -> Expr:
    places = [f"#{position}" for position in range(len(parts))]
    return formula(text.join(places), latex.join(places), *parts)


class Line(NamedTuple):
    """A formula with words before it, the indices that it holds for, and a number after it."""

    formula: Expr
    label: str = ""
    every: tuple[Index, ...] = ()
    tag: str = ""


Block: TypeAlias = Sentence | list[Line]


def formulas(block: Block) -> Iterator[Expr]:
    if not isinstance(block, Sentence):
        yield from (line.formula for line in block)
        return
    for part in block.parts:
        yield from formulas(part) if isinstance(part, Sentence) else [part]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


def as_text(sections: Sequence[Section]) -> str:
    parts = []
    for number, section in enumerate(sections, 1):
        parts.append(f"{number}. {section.title}")
        for block in section.blocks:
            if isinstance(block, Sentence):
                wrapped = textwrap.fill(block.written("text"), _TEXT_WIDTH, break_long_words=False)
                parts.append(wrapped.replace(_TIE, " "))
            else:
                parts.append(_text_display(block))
    return "\n\n".join(parts)


def as_latex(sections: Sequence[Section]) -> str:
    parts = []
    for number, section in enumerate(sections, 1):
        parts.append(rf"\par\medskip\noindent\textbf{{{number}. {section.title}.}}")
        for before, block in zip([None, *section.blocks], section.blocks):
            if not isinstance(block, Sentence):
                parts.append(_latex_display(block))
            else:
                opening = r"\par\noindent " if isinstance(before, Sentence) else ""
                parts.append(opening + block.written("latex"))
    return "\n".join(parts) + "\n"


def as_markdown(sections: Sequence[Section]) -> str:
    parts = []
    for number, section in enumerate(sections, 1):
        parts.append(f"**{number}. {section.title}**")
        for block in section.blocks:
            if isinstance(block, Sentence):
                parts.append(block.written("markdown"))
            else:
                parts.append(_latex_display(block))
    return "\n\n".join(parts) + "\n"


def _every(line: Line, latex: bool) -> str:
    return ", ".join(write_name(index.name, latex) for index in line.every)


def _text_display(lines: list[Line]) -> str:
    width = max(len(line.label) for line in lines)
    rows = []
    for line in lines:
        label = line.label.ljust(width) + "  " * bool(width)
        every = f"   for all {_every(line, False)}" if line.every else ""
        tag = f"   ({line.tag})" if line.tag else ""
        rows.append(f"    {label}{write(line.formula, False)}{every}{tag}")
    return "\n".join(rows)


def _latex_display(lines: list[Line]) -> str:
    rows = []
    for line in lines:
        label = rf"\text{{{line.label}}}\quad " if line.label else ""
        every = rf" \qquad \forall\, {_every(line, True)}" if line.every else ""
        tag = rf" \tag{{{line.tag}}}" if line.tag else ""
        body = " \\\\\n& \\qquad {}".join(broken(write(line.formula, latex=True)))
        rows.append(f"{label}& {body}{every}{tag}")
    return "\\begin{align*}\n" + " \\\\\n".join(rows) + "\n\\end{align*}"
