"""What a rule is, and the four things that it may turn a problem into."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import Candidate, DualPoint
from advsvm.certify.cells import Cells
from advsvm.certify.parts import Part
from advsvm.reformulate.motion import Motion
from advsvm.reformulate.scaling import Scaling
from advsvm.reformulate.sizes import TABLE_BYTES
from advsvm.reformulate.space import Layout
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array
from advsvm.spec.monomials import Monomials
from advsvm.spec.problem import Problem
from advsvm.spec.structure import Term, family

NUMBERS_AT_ONCE = 2**19
"""In one array of a batch of rows. More leave the cache, and fewer leave the time to Python."""


@dataclass(frozen=True)
class Higher:
    """Each cell's mass times the means ``(n, cells, ·)`` of its monomials, in its own units.

    Only those that are ``known`` were constrained.
    """

    monomials: Monomials
    values: Array
    known: Array
    layout: Layout


@dataclass(frozen=True)
class Moments:
    """What a program says of the atom of each cell, in the user's units.

    Attributes
    ----------
    mass, piece
        Its mass ``(n, cells)``, and the piece ``(cells,)`` that it earns.
    move
        Its mass times its move from the centre, ``(n, cells, d)``. A move without mass is a limit.
    second
        After a lift, its mass times the squares ``(n, cells, d)`` or products ``(n, cells, d, d)``
        of that move.
    low, high
        The box of its cell, as moves from the centre.
    cells, higher
        The cells themselves if the program has them, and the moments of a localised lift.
    """

    mass: Array
    move: Array
    piece: Array
    second: Array | None = None
    low: Array | float = -np.inf
    high: Array | float = np.inf
    cells: Cells | None = None
    higher: Higher | None = None


class Program(ABC):
    """The worst case is the largest ``(M @ θ + offset) @ z / n`` over a conic ``set``.

    ``θ`` lists the coefficients of the loss, and may be affine in the user's variables.
    """

    set: ConicSet
    scaling: Scaling

    @property
    @abstractmethod
    def rewrites(self) -> list[str]:
        """The steps that led here."""

    @property
    def relaxed(self) -> list[str]:
        """What those steps loosened."""
        return []

    @abstractmethod
    def cost_map(self) -> tuple[sp.csr_array, Array]:
        """``M`` and ``offset``."""

    def motion(self) -> Motion:
        """For a template: how the set and the costs follow its bounds."""
        raise NotImplementedError

    @abstractmethod
    def moments(self, z: Array) -> Moments:
        """The way back from a point of the set."""

    @abstractmethod
    def dual_point(self, problem: Problem, y: Array) -> DualPoint:
        """The way back from a point of its dual, for the problem with numbers in its loss."""


@dataclass(frozen=True)
class Reduction:
    """A smaller ``problem``, whose value plus ``constant`` is that of the larger.

    ``back(candidate, tol)`` turns a candidate for the smaller problem into one for the larger.
    It also gets those of the retries. Their dual points may have a ``cut``, ``secants`` or a lift,
    and then have more cells than pieces. To answer with the atoms alone is always safe.

    If the smaller problem is some rows of a ``whole``, one rule for that serves all its batches.
    """

    problem: Problem
    back: Callable[[Candidate, float], Candidate]
    rewrite: str
    constant: float = 0.0
    whole: Problem | None = None


@dataclass(frozen=True)
class Formula:
    """A closed form. ``answer(tol)`` is a candidate, which comes within ``tol`` of any limit."""

    answer: Callable[[float], Candidate]


@dataclass(frozen=True)
class Partition:
    """The ``parts`` of a long sum, whose values add up to an upper bound.

    Attributes
    ----------
    relaxed
        Why that bound may be loose.
    exact
        Whether any coupling of the parts' distributions meets the spec, and so earns the bound.
    common_mean
        Whether the parts are terms whose adversaries might choose different means.
    choices
        Pieces ``(n, m, d)`` of a separable loss that a good distribution may need.
    dual
        A dual point of the only part, if there is a formula for it.
    """

    parts: list[Part]
    rewrite: str
    relaxed: tuple[str, ...] = ()
    exact: bool = False
    common_mean: bool = False
    choices: Array | None = None
    dual: DualPoint | None = None


class Rule(ABC):
    """One rewrite. It is made for a whole problem, and may then be applied to some of its rows."""

    forms: ClassVar[tuple[str, ...]]
    """The values of ``form=`` that may use it. Under ``auto``, a result reports the first."""

    takes_features: ClassVar[bool] = False
    """Whether it may be offered a loss whose pieces are not affine."""

    takes_sums: ClassVar[bool] = False
    """Whether it is for a sum that is not expanded, and for nothing else."""

    takes_templates: ClassVar[bool] = False
    """Whether it may be offered bounds that move. Its programs must then have a ``motion``."""

    keeps_rows: ClassVar[bool] = False
    """For a `Reduction`: whether each row of the smaller problem stands for one of the larger."""

    allows_formula: ClassVar[bool] = False
    """For a `Reduction`: whether the smaller problem may go to a formula, or needs a program."""

    def __init__(self, problem: Problem, form: str, terms: list[Term] | None) -> None:
        """``terms`` are the problem's constraints as terms, if they all are."""
        self.whole, self.form, self.terms, self.family = problem, form, terms, family(terms)

    @property
    def reported_form(self) -> str:
        return self.forms[0] if self.form == "auto" else self.form

    @property
    def rows_share_terms(self) -> bool:
        """Whether the constraints are the same terms on every row."""
        return all(len(t.bound) == len(t.factor) == 1 for t in self.terms or ())

    @abstractmethod
    def refusal(self) -> str | None:
        """What the rule needs and the problem lacks, or None if it accepts the problem."""

    @abstractmethod
    def apply(self, problem: Problem) -> Program | Reduction | Formula | Partition:
        """A program, a smaller problem, the answer itself, or the parts of a sum."""

    def bytes_for(self, rows: int) -> float:
        """The memory that it takes to answer and check so many rows together, less any program.

        A formula moves each row once, and a program once for each piece.
        """
        pieces, d = self.whole.loss.count, self.whole.d
        entries = rows * (pieces + d) + pieces * d if "direct" in self.forms else rows * pieces * d
        return TABLE_BYTES * entries

    def rows_at_once(self) -> int:
        """How many rows to take together."""
        return NUMBERS_AT_ONCE // (self.whole.loss.count * self.whole.d)
