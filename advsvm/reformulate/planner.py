"""The one planner: the first rule that accepts a problem is applied to it.

Evaluation, compilation and training all come here. They differ only in what they can use: a loss
with variables, or a caller who wants to see a program, rules out the closed forms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import scipy.sparse as sp

from advsvm.certify.candidate import Candidate
from advsvm.errors import SpecError
from advsvm.reformulate.families import FamilyRule, spec_for_rules
from advsvm.reformulate.rule import Program, Reduction, Rule
from advsvm.reformulate.rules.boxed_wasserstein import BoxedWasserstein
from advsvm.reformulate.rules.each_row import EachRow
from advsvm.reformulate.rules.enclosing_ball import EnclosingBall
from advsvm.reformulate.rules.furthest_point import FurthestPoint
from advsvm.reformulate.rules.general import General, OnEdge
from advsvm.reformulate.rules.half_spaces import HalfSpaces
from advsvm.reformulate.rules.one_direction import OneDirection
from advsvm.reformulate.rules.pooled_moves import PooledMoves
from advsvm.reformulate.rules.pooled_square import PooledSquare
from advsvm.reformulate.rules.shared import Shared
from advsvm.reformulate.rules.simplex import Simplex
from advsvm.reformulate.rules.span import Span
from advsvm.reformulate.rules.sums import (
    EachTerm,
    Expand,
    Split,
    SteepestSum,
    SumRule,
    WeightedSplit,
)
from advsvm.reformulate.rules.two_pieces import TwoPieces
from advsvm.reformulate.rules.units import ChangeOfUnits
from advsvm.reformulate.rules.wasserstein import PooledBall, Steepest
from advsvm.reformulate.scaling import power_of_two
from advsvm.reformulate.sizes import CVXPY, TABLE_BYTES, Footprint, check_table
from advsvm.reformulate.tangents import with_tangents
from advsvm.spec.decisions import at_zero
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Sum
from advsvm.spec.problem import Problem
from advsvm.spec.structure import terms

RULES: tuple[type[Rule], ...] = (
    Split,
    SteepestSum,
    Expand,
    WeightedSplit,
    EachTerm,
    FurthestPoint,
    HalfSpaces,
    PooledSquare,
    BoxedWasserstein,
    ChangeOfUnits,
    EachRow,
    Simplex,
    EnclosingBall,
    Steepest,
    TwoPieces,
    Shared,
    PooledBall,
    PooledMoves,
    OneDirection,
    Span,
    OnEdge,
    General,
)
"""From the smallest result to the largest. `EachTerm` accepts every long sum, and the last rule
everything else."""

FORMS = ("auto", "lmi", "cone", "reduced", "direct")


def check_form(form: object) -> None:
    if not isinstance(form, str) or form not in FORMS:
        raise SpecError(f"Unknown form {form!r}. Choose one of {', '.join(map(repr, FORMS))}.")


def plan(problem: Problem, form: str, shown: bool = False, after: Rule | None = None) -> Rule:
    """The rule for a problem. If a program is to be ``shown``, it is no closed form.

    The problem that a rule leaves is planned ``after`` it, among the rules that follow.
    """
    check_form(form)
    if shown and form == "direct":
        raise SpecError('form="direct" has no program to show. Use form="reduced" or "auto".')
    found, parametric = terms(problem), problem.parametric
    read_spec = cache(partial(spec_for_rules, problem, found))
    needs: list[str] = []
    for rule_type in _rules_for(form, shown, after):
        if rule_type.takes_sums != isinstance(problem.loss, Sum):
            continue
        if problem.loss.features is not None and not rule_type.takes_features:
            needs += ["a loss whose pieces are affine"] * (not needs)
            continue
        if parametric and not rule_type.takes_templates:
            continue
        if issubclass(rule_type, FamilyRule):
            rule: Rule = rule_type(problem, form, found, read_spec)
        else:
            rule = rule_type(problem, form, found)
        if (refusal := rule.refusal()) is None:
            return rule
        needs.append(refusal)
    listed = "".join(f"\n  - {need}" for need in dict.fromkeys(needs))
    raise SpecError(f'form="{form}" does not apply. It needs one of:{listed}\nOr use form="auto".')


def _rules_for(form: str, shown: bool, after: Rule | None) -> Iterator[type[Rule]]:
    first = 0 if after is None else RULES.index(type(after)) + 1
    for rule in RULES[first:]:
        if form in rule.forms and not (shown and "direct" in rule.forms and not rule.takes_sums):
            yield rule


@dataclass(frozen=True)
class Compiled:
    """A ``program`` for the last ``problem`` of a chain of ``reductions``, which may be empty.

    ``whole`` is the first problem of that chain, in which a sum is expanded if it has to be, and
    the point is longer by any tangents' coordinates.
    """

    program: Program
    problem: Problem
    reductions: tuple[Reduction, ...]
    form: str
    whole: Problem

    @property
    def constant(self) -> float:
        """What the reductions add to the program's value."""
        return sum(reduction.constant for reduction in self.reductions)

    @cached_property
    def cost_map(self) -> tuple[sp.csr_array, Array]:
        return self.program.cost_map()

    @cached_property
    def size(self) -> float:
        """A power of two near the program's costs, with any decisions at zero."""
        M, offset = self.cost_map
        sizes = np.abs(M @ at_zero(self.problem.loss) + offset)
        return float(power_of_two(np.median(sizes[sizes > 0]))) if sizes.any() else 1.0

    @property
    def unit(self) -> float:
        """The unit of the multipliers, in which a solver sees them.

        The user's decisions cannot be rescaled, and the best ones may cancel most of the size.
        With them, the multipliers and the objective each take a square root of it.
        """
        return self.unit_for(self.size)

    def unit_for(self, size: float) -> float:
        """The same if the costs had another size."""
        return float(power_of_two(size**0.5)) if self.problem.loss.symbolic else size

    @property
    def rewrites(self) -> list[str]:
        return [*(reduction.rewrite for reduction in self.reductions), *self.program.rewrites]

    def back(self, candidate: Candidate, tol: float) -> Candidate:
        for reduction in reversed(self.reductions):
            candidate = reduction.back(candidate, tol)
        return candidate


def compile_problem(
    problem: Problem, form: str, tight: bool = True, use: Footprint = CVXPY
) -> Compiled:
    """Apply rules until one gives a program. Unless ``tight``, it may relax what it need not.

    It is refused unless there is memory to build it, and then for its ``use``.
    """
    if not isinstance(problem.loss, Sum):
        problem = with_tangents(problem)
    rule = first = plan(problem, form, shown=True)
    if isinstance(rule, Expand) and rule.expanded:
        return compile_problem(rule.expanded, form, tight, use)
    if isinstance(rule, SumRule):
        joint = rule.program(program_of)
        return Compiled(
            joint, joint.problem, (), "reduced" if form == "auto" else form, joint.problem
        )
    _check_costs(problem, use)
    reductions: list[Reduction] = []
    while True:
        result = (
            rule.program(problem, use=use)
            if isinstance(rule, General) and not tight
            else rule.apply(problem)
        )
        if isinstance(result, Program):
            return Compiled(result, problem, tuple(reductions), first.reported_form, first.whole)
        assert isinstance(result, Reduction)
        reductions.append(result)
        problem = result.problem
        rule = plan(problem, "auto", shown=True, after=rule)


def _check_costs(problem: Problem, use: Footprint) -> None:
    """In any form, the costs hold each row for each piece.

    Decisions put those in the matrix, for all pieces but the one that the others are measured from.
    """
    n, pieces, d = problem.n, problem.loss.count, problem.d
    nonzeros = (pieces - 1) * np.count_nonzero(problem.X) if problem.loss.symbolic else 0
    check_table(n, pieces, d, TABLE_BYTES * n * pieces * d + use.nonzero * nonzeros)


def program_of(problem: Problem, form: str) -> Program:
    """A program of the problem itself, and not of a smaller one."""
    compiled = compile_problem(problem, form)
    return compile_problem(problem, "cone").program if compiled.reductions else compiled.program
