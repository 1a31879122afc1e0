"""Polynomials on the line: sums of squares in the dual, and Hankel matrices in the primal."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from math import inf

import cvxpy as cp
import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.document import Sentence, formula, joined
from advsvm.derivation.expression import Expr, Operation, Rank, Value
from advsvm.derivation.functions import power
from advsvm.derivation.lift import Finite, Lift, Step, Unknowns, lines
from advsvm.derivation.linearity import from_weights
from advsvm.derivation.products import coefficients, degree
from advsvm.derivation.relations import identical, relate, slack
from advsvm.derivation.writing import write_name


class PolynomialLift(Lift):
    """The integrals of the powers of a scalar point, up to the ``order``."""

    def __init__(self, point: Expr, new: Unknowns, order: int) -> None:
        super().__init__(point, new)
        self.order, self._names = order, new.notation.names
        self.moments = new("moments", "y z", (order + 1,))
        self.mass, self.mean = self._moment(0), self._moment(1)

    def keeps(self, function: Expr) -> bool:
        return degree(function) < inf

    def _half_degree(self, condition: Expr) -> int | None:
        """That of the squares which multiply a condition, if it is a polynomial inequality."""
        margin = slack(condition)
        if margin.shape or condition.kind == "==" or degree(margin) > self.order:
            return None
        return int(self.order - degree(margin)) // 2

    # ---- The primal ----

    def _moment(self, exponent: int) -> Expr:
        return al.dot(self.new.notation.unit(exponent, self.order + 1), self.moments)

    def integral(self, function: Expr) -> Expr:
        terms = enumerate(coefficients(function))
        return al.add(*(al.times(self._moment(r), term) for r, term in terms))

    def _hankel(self, half: int, shift: int) -> Expr:
        """The moments of ``v vᵀ`` times a power, where ``v`` has the powers up to ``half``."""
        if not half:
            return self._moment(shift)
        name = self._names.of("hankel", "H K")
        name = replace(name, below=f"{half},{shift}")
        text, latex = write_name(name, latex=False), write_name(name, latex=True)
        entries = np.add.outer(np.arange(half + 1), np.arange(half + 1)) + shift
        op = Operation("hankel", f"{text}(#0)", f"{latex}(#0)", lambda y: y[entries.ravel()])
        return op(self.moments, shape=entries.shape)

    def moment_constraints(self) -> list[Expr]:
        return [relate(self._hankel(self.order // 2, 0), ">>")]

    def localised(self, condition: Expr) -> Expr | None:
        if (half := self._half_degree(condition)) is None:
            return None
        terms = enumerate(coefficients(slack(condition)))
        return relate(al.add(*(al.times(c, self._hankel(half, r)) for r, c in terms)), ">>")

    def meaning(self) -> Sentence:
        notation = self.new.notation
        r, h, s = (
            notation.letter(role, f"{role[0]} o") for role in ("r-power", "h-half", "s-shift")
        )
        hankel = notation.letter("hankel", "H K")
        return Sentence(
            "{} is the integral of {}, and {} is the Hankel matrix whose first row runs from {} "
            "to {}",
            formula("#0[#1]", "#0[#1]", self.moments, r),
            formula("#0^#1", "#0^{#1}", self.point, r),
            formula("#0_#1,#2(#3)", "#0_{#1,#2}(#3)", hankel, h, s, self.moments),
            formula("#0[#1]", "#0[#1]", self.moments, s),
            formula("#0[#1]", "#0[#1]", self.moments, al.add(s, h)),
        )

    def atoms(self, centre: Expr, curved: bool) -> Sentence:
        return Sentence(
            "The mass {} is split among the nodes of a quadrature rule in {} for the moments {}. "
            "Where a Hankel matrix is singular, they are the roots of the polynomial whose "
            "coefficients span its kernel.",
            self.mass,
            self.point,
            self.moments,
        )

    # ---- The dual ----

    def _powers(self, half: int) -> Expr:
        name = replace(self._names.of("powers", "v w"), below=str(half))
        return formula(write_name(name, latex=False), write_name(name, latex=True))

    def _sum_of_squares(self, half: int) -> tuple[Expr, Expr, list[Expr]]:
        """A Gram matrix, its polynomial as it is written, and that polynomial's coefficients."""
        if not half:
            weight = self.new("multiplier", "mu nu xi eta rho kappa")
            return weight, weight, [weight]
        gram = self.new("gram", "G Q R T", (half + 1, half + 1), symmetric=True)
        op = Operation("notation", "#0ᵀ#1 #0", r"#0^{\top} #1\,#0", rank=Rank.PRODUCT)
        sums = [
            Operation("antidiagonal", compute=partial(_antidiagonal, r), setting=r)(gram)
            for r in range(2 * half + 1)
        ]
        return gram, op(self._powers(half), gram), sums

    def nonnegative(
        self, terms: dict[Expr, Expr], level: Expr, slopes: list[Expr], conditions: Sequence[Expr]
    ) -> Finite:
        halves = [self.order // 2, *(self._half_degree(c) or 0 for c in conditions)]
        grams, written, expanded = [], [], []
        for half, margin in zip(halves, [al.ONE, *map(slack, conditions)]):
            gram, squares, sums = self._sum_of_squares(half)
            grams.append(relate(gram, ">>"))
            written.append(al.times(margin, squares))
            expanded.append(al.times(margin, self._polynomial(sums)))
        left = from_weights({al.ONE: terms[al.ONE], **terms})
        both = coefficients(left), coefficients(al.add(*expanded))
        differences = [al.minus(a, b) for a, b in zip_longest(*both, fillvalue=al.zeros())]
        constraints = [identical(left, al.add(*written), differences), *grams]

        half = self.order // 2
        powers = ", ".join(["1", "#1"] + ["#2"] * (half == 2) + ["…", "#2"] * (half > 2))
        listing = f"#0 = ({powers})", f"#0 = ({powers})".replace("…", r"\dots")
        words = Sentence(
            "What is left is a polynomial in {}. It is not negative on the cell if it is a sum of "
            "squares, plus such a sum times each condition. Each sum has a semidefinite Gram "
            "matrix, in the powers {} or fewer, and the identity holds coefficient by coefficient:",
            self.point,
            formula(*listing, self._powers(half), self.point, power(self.point, half)),
        )
        display = lines(constraints[0], joined(grams))
        return Finite(constraints, [Step("Sum of squares", words, display)])

    def _polynomial(self, terms: list[Expr]) -> Expr:
        powers = [al.ONE, *(power(self.point, r) for r in range(1, len(terms)))]
        return al.add(*map(al.times, terms, powers))


def _antidiagonal(exponent: int, gram: Value) -> cp.Expression:
    rows, columns = np.indices(gram.shape)
    return cp.sum(cp.multiply(1.0 * (rows + columns == exponent), gram))
