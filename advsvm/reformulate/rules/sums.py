"""The rules for a sum of many terms, which is split into parts if it can be, and else expanded.

`Split` accepts a loss and a spec that both split by coordinate. It emits the scalar problems of
``certify/split.py``, and is exact. `SteepestSum` accepts such a loss in a type-1 Wasserstein ball,
where only the steepest slope of each coordinate matters, and is exact too. `Expand` accepts what
has no more pieces than the cap.

Past the cap, the last two give an upper bound. `WeightedSplit` relaxes a budget on a norm to
one that splits. `EachTerm` accepts everything, and gives each term an adversary of its own.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from advsvm.certify.budget import CURVATURE_MARGIN
from advsvm.certify.candidate import DualPoint
from advsvm.certify.parts import Part, by_term
from advsvm.certify.split import by_coordinate, loss_by_coordinate
from advsvm.reformulate.means import stated_means
from advsvm.reformulate.motion import same_on_all_rows
from advsvm.reformulate.rule import Partition, Rule
from advsvm.reformulate.sums import Compiler, JointProgram, SteepestProgram, SumProgram
from advsvm.reformulate.terms import budget_term
from advsvm.spec.derivatives import Derivatives
from advsvm.spec.evaluation import norm
from advsvm.spec.expand import FEW_PIECES, MAX_PIECES, TooManyPieces
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Sum
from advsvm.spec.problem import Problem
from advsvm.spec.scalars import NotSeparable

_MANY_PARTS = 64  # with more, an expansion has many rows too, and its size is the greater worry
_ATOM_NUMBERS = 2**21  # in a batch; a coupling has about d atoms of d coordinates on each row

_LEAST_WEIGHT = 2.0**-26
"""Of the largest, so that a budget still limits every coordinate. The bound loses this much, and
rounding errors grow by its inverse, so it is the root of the machine's precision."""


class SumRule(Rule):
    """Its parts are planned from the start. ``relaxed`` says why it gives only a bound, if so."""

    forms: ClassVar[tuple[str, ...]] = ("reduced", "auto", "cone", "lmi")
    takes_features = takes_sums = takes_templates = True
    rewrite = "split by coordinate"
    relaxed: tuple[str, ...] = ()

    @property
    def part_form(self) -> str:
        return self.form if self.form in ("cone", "lmi") else "auto"

    @cached_property
    def expanded(self) -> Problem | None:
        try:
            return self.whole.expanded()
        except TooManyPieces:
            return None

    def apply(self, problem: Problem) -> Partition:
        return self._of_whole if problem is self.whole else self._partition(problem)

    def program(self, compiler: Compiler) -> SumProgram:
        """The parts' programs, side by side."""
        return JointProgram(self.whole, self._of_whole, compiler, self.part_form)

    def rows_at_once(self) -> int:
        return _ATOM_NUMBERS // self.whole.d**2

    @abstractmethod
    def _partition(self, problem: Problem) -> Partition: ...

    @cached_property
    def _of_whole(self) -> Partition:
        return self._partition(self.whole)

    def _splits(self) -> bool:
        """The forms ``cone`` and ``lmi`` ask for the general program, where there is one."""
        assert isinstance(self.whole.loss, Sum)
        if not self.whole.loss.separable or (self.part_form != "auto" and self.expanded):
            return False
        try:
            return bool(self._of_whole.parts)
        except (NotSeparable, TooManyPieces):
            return False


class Split(SumRule):
    def refusal(self) -> str | None:
        if self._splits() and (self.form == "reduced" or self._pays() or not self.expanded):
            return None
        return "a loss and a spec that are sums over the coordinates"

    def _pays(self) -> bool:
        parts = [part.problem for part in self._of_whole.parts]
        if not all(part.loss.is_max_affine for part in parts):
            return True
        doublings = sum(part.n * np.log2(part.loss.count) for part in parts) / self.whole.n
        return doublings > np.log2(FEW_PIECES * min(len(parts), _MANY_PARTS))

    def _partition(self, problem: Problem) -> Partition:
        return Partition(by_coordinate(problem), self.rewrite, exact=True)


class WeightedSplit(SumRule):
    """The weights in Hölder's inequality are those that make it tight along the steepest slopes.

    Without a support, a little mass can follow those as far as the budget allows. So it is exact
    for a Wasserstein ball, and for a fixed mean with a mean length.
    """

    rewrite = "bound the norm by a weighted sum (Hölder), and split by coordinate"
    relaxed = (f"the norm to a weighted sum, since the loss has over {MAX_PIECES} pieces",)

    def refusal(self) -> str | None:
        if self._splits() and same_on_all_rows(self.terms):
            return None
        return "a budget on a norm, and a loss that splits"

    def program(self, compiler: Compiler) -> SumProgram:
        if self.family and self._is_tight:
            rewrite = "split by coordinate, and charge the steepest slopes"
            parts = self._of_whole.parts
            part = parts[0] if len(parts) == 1 else loss_by_coordinate(self.whole)
            return SteepestProgram(self.whole, part, self.family, self.terms or [], rewrite)
        return super().program(compiler)

    @property
    def _is_tight(self) -> bool:
        return self.family is not None and self.family.kind in ("wasserstein", "norm")

    def _partition(self, problem: Problem) -> Partition:
        loss = loss_by_coordinate(_with_numbers(problem)).problem.loss
        if not loss.is_max_affine:
            raise NotSeparable
        n, d = problem.X.shape
        slopes = np.broadcast_to(loss.A.mid[..., 0], (n * d, loss.count)).reshape(n, d, -1)
        half_range = (slopes.max(axis=2) - slopes.min(axis=2)) / 2
        gains = np.where(stated_means(problem).fixed, half_range, np.abs(slopes).max(axis=2))
        at_x = loss.heights(problem.X.reshape(-1, 1)).argmax(axis=1).reshape(n, d)
        extremes = [array.argmax(axis=2) for array in (np.abs(slopes), slopes, -slopes)]
        choices = np.stack([at_x, *extremes], axis=1)
        parts = by_coordinate(problem, _holder_weights(problem, gains))
        return Partition(
            parts, self.rewrite, () if self._is_tight else self.relaxed, choices=choices
        )


class SteepestSum(WeightedSplit):
    """In a Wasserstein ball, the price of the budget is the dual norm of the steepest slopes."""

    forms = ("direct", "auto", "reduced", "cone", "lmi")

    @property
    def reported_form(self) -> str:
        return "direct" if self.form == "auto" else self.form

    def refusal(self) -> str | None:
        if self.family and self.family.kind == "wasserstein" and self._splits():
            return None
        return "a sum over the coordinates in a Wasserstein ball"

    def _partition(self, problem: Problem) -> Partition:
        partition = super()._partition(problem)
        if problem.loss.symbolic:
            return partition
        assert self.family
        (part,), ball = partition.parts, budget_term(self.terms or [])
        (budget,), slopes = part.problem.constraints, part.problem.loss.A.mid
        steepest = np.broadcast_to(np.abs(slopes).max(axis=(1, 2)), part.problem.n)
        steepest = np.maximum(steepest, _LEAST_WEIGHT * steepest.max())  # as the weights are
        price = norm(steepest.reshape(problem.n, -1), self.family.q).max() / ball.factor[0]
        lengths = [node for node in budget.slack.walk() if node.op == "abs"]
        dual = DualPoint(
            part.problem.X,
            {budget: np.full((1, 1, 1), price * (1 + CURVATURE_MARGIN) / problem.d)},
            dict.fromkeys(lengths, slopes / -ball.stretch[0]),
        )
        return replace(partition, dual=dual)


class Expand(SumRule):
    """The problem with all its pieces takes the place of this one."""

    forms = ("auto", "reduced", "cone", "lmi", "direct")

    def refusal(self) -> str | None:
        return None if self.expanded else f"at most {MAX_PIECES} pieces"

    def _partition(self, problem: Problem) -> Partition:
        whole = Part(problem.expanded(), np.arange(problem.n), None, [])
        return Partition([whole], "expand the sum", exact=True)


class EachTerm(SumRule):
    """The terms' adversaries must agree on the mean, so affine functions may pass between terms."""

    rewrite = "bound each term on its own"
    relaxed = (f"the sum of maxima to its terms, since it has over {MAX_PIECES} pieces",)

    def refusal(self) -> str | None:
        return None

    def _partition(self, problem: Problem) -> Partition:
        # Under a matrix moment, two pieces have a closed form, and more need large LMIs.
        matrix = any(len(node.shape) > 1 for c in problem.moments for node in c.moments)
        parts = by_term(problem, 1 if matrix else FEW_PIECES)
        free = len(parts) > 1 and not (matrix or stated_means(problem).fixed.all())
        return Partition(parts, self.rewrite, self.relaxed, common_mean=free)


def _with_numbers(problem: Problem) -> Problem:
    """Any weights are allowed, so 1 may stand in for whatever of the user's has no fixed value."""
    loss = problem.loss
    if not loss.symbolic:
        return problem
    theta = [part.mid.ravel() for part in (loss.A, loss.b)] + [np.ones(1)]
    for node in loss.given:
        known = node.source.is_constant() and node.source.value is not None
        theta.append(np.ravel(node.source.value) if known else np.ones(node.size))
    return problem.with_loss(loss.at(np.concatenate(theta)))


def _holder_weights(problem: Problem, gains: Array) -> Array:
    """For what a move of one earns in each coordinate, ``(n, d)``."""
    n, d = gains.shape
    norms = [node for c in problem.moments for node in c.slack.walk() if node.op == "norm"]
    if not (norms := [node for node in norms if node.random]):
        return gains
    J = Derivatives(problem.on(problem.X[:, None]), n, 1, d)(norms[0].args[0])
    stretch = abs(J).sum(axis=0)[: n * d].reshape(n, d)
    weights = gains / np.where(stretch > 0, stretch, np.inf)
    largest = weights.max(axis=1, keepdims=True)
    weights = np.maximum(weights / np.where(largest > 0, largest, 1), _LEAST_WEIGHT)
    return weights * d  # too long in any norm, so that they are scaled down to a length of one
