"""Letters for symbols, no two alike, and users' names made safe to typeset."""

import re
import unicodedata
from collections.abc import Hashable
from dataclasses import replace

from advsvm.derivation.expression import Name

_GREEK_WORDS = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""
_GREEK = dict(zip(_GREEK_WORDS.split(), "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", strict=True))
_WORDS = {letter: word for word, letter in _GREEK.items()}
_ALIASES = {"lam": "lambda", "lambda_": "lambda", "eps": "epsilon"}
_SPECIAL = {"xbar": Name("x̄", r"\bar{x}", "xbar"), "ell": Name("ℓ", r"\ell", "loss")}

# Names are set in math mode, since LaTeX and MathJax escape differently inside \text.
_ESCAPES = {
    **{sign: "\\" + sign for sign in "_%&#${}"},
    **{sign: f"{{{sign}}}" for sign in "<>=+-*/|.,:;!?()[]@"},
    **{letter: f"{{\\{word}}}" for word, letter in _GREEK.items()},
    "\\": r"{\backslash}", "^": r"{\wedge}", "~": r"{\sim}", " ": r"\;", "'": "{'}", '"': "{''}",
}  # fmt: skip
_ACCENTS = {
    "\u0300": "grave", "\u0301": "acute", "\u0302": "hat", "\u0303": "tilde", "\u0304": "bar",
    "\u0306": "breve", "\u0307": "dot", "\u0308": "ddot", "\u030c": "check",
}  # fmt: skip


def name_of(word: str) -> Name:
    """A Greek letter for its own name, with any digits as a subscript. Other words stay text."""
    numbered = re.fullmatch(r"(.+?)_?([0-9]+)", word)
    head, digits = numbered.groups() if numbered else (word, "")
    head = _ALIASES.get(head) or _WORDS.get(head) or head
    if head in _GREEK:
        return Name(_GREEK[head], "\\" + head + " ", head, digits)
    if re.fullmatch("[A-Za-z]", head):
        return Name(head, head, head, digits)
    text = "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in word)
    return Name(text, rf"\mathrm{{{''.join(map(_escaped, word))}}}", word)


def _escaped(sign: str) -> str:
    """What the standard fonts lack is written as its code point."""
    base, *marks = list(unicodedata.normalize("NFD", sign))
    if not (base.isascii() and base.isalnum()) or not all(mark in _ACCENTS for mark in marks):
        return _ESCAPES.get(sign, rf"{{\langle U{{+}}{ord(sign):04X}\rangle}}")
    for mark in marks:
        base = rf"\{_ACCENTS[mark]}{{{base}}}"
    return base


class Names:
    """Hands out names. The first to ask for one gets it, so users' names are asked for first."""

    def __init__(self) -> None:
        self._taken: set[tuple[str, str]] = set()
        self._given: dict[Hashable, Name] = {}

    def claim(self, *choices: Name) -> Name:
        """The first of these that is free, or else the first with enough primes to be new."""
        name = next((name for name in choices if self._is_free(name)), choices[0])
        while not self._is_free(name):
            name = replace(
                name, text=name.text + "′", latex=name.latex + "'", plain=name.plain + "'"
            )
        self._taken.add((name.text, name.below))
        return name

    def _is_free(self, name: Name) -> bool:
        return (name.text, name.below) not in self._taken

    def of(self, role: Hashable, letters: str, below: str = "") -> Name:
        """The name for a role, from the ``letters`` in order of preference. It never changes."""
        if role not in self._given:
            choices = [replace(_SPECIAL.get(w) or name_of(w), below=below) for w in letters.split()]
            numbered = (replace(choices[0], below=str(n)) for n in range(2, 2 + len(self._taken)))
            self._given[role] = self.claim(*choices, *numbered)
        return self._given[role]
