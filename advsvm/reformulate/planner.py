"""The one planner: the first rule that accepts a problem is applied to it.

Evaluation, compilation and training all come here. They differ only in what they can use: a loss
with variables, or a caller who wants to see a program, rules out the closed forms.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from advsvm.certify.candidate import Candidate
from advsvm.errors import SpecError
from advsvm.reformulate.rule import Program, Reduction, Rule
from advsvm.reformulate.rules.enclosing_ball import EnclosingBall
from advsvm.reformulate.rules.general import General, OnEdge
from advsvm.reformulate.rules.one_direction import OneDirection
from advsvm.reformulate.rules.shared import Shared
from advsvm.reformulate.rules.simplex import Simplex
from advsvm.reformulate.rules.span import Span
from advsvm.reformulate.rules.two_pieces import TwoPieces
from advsvm.reformulate.rules.wasserstein import PooledBall, Steepest
from advsvm.reformulate.sizes import check_size
from advsvm.spec.problem import Problem
from advsvm.spec.structure import terms

RULES: tuple[type[Rule], ...] = (
    Simplex,
    EnclosingBall,
    Steepest,
    TwoPieces,
    Shared,
    PooledBall,
    OneDirection,
    Span,
    OnEdge,
    General,
)
"""From the smallest result to the largest. The last accepts everything."""

FORMS = ("auto", "lmi", "cone", "reduced", "direct")

_SPARSITY = 8  # a reduced program has no moves for most rows, and so may be this many times larger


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
    found, needs = terms(problem), []
    for kind in _rules_for(form, shown, after):
        if problem.loss.features is not None and not kind.takes_features:
            needs += ["a loss whose pieces are affine"] * (not needs)
            continue
        rule = kind(problem, form, found)
        if (refusal := rule.refusal()) is None:
            return rule
        needs.append(refusal)
    raise SpecError(
        f'form="{form}" does not apply. It needs {"; or ".join(needs)}. Use form="auto".'
    )


def _rules_for(form: str, shown: bool, after: Rule | None) -> Iterator[type[Rule]]:
    first = 0 if after is None else RULES.index(type(after)) + 1
    for kind in RULES[first:]:
        if form in kind.forms and not (shown and "direct" in kind.forms):
            yield kind


@dataclass(frozen=True)
class Compiled:
    """A ``program`` for the last ``problem`` of a chain of ``reductions``, which may be empty."""

    program: Program
    problem: Problem
    reductions: tuple[Reduction, ...]
    form: str

    @property
    def constant(self) -> float:
        """What the reductions add to the program's value."""
        return sum(reduction.constant for reduction in self.reductions)

    @property
    def rewrites(self) -> list[str]:
        return [*(reduction.rewrite for reduction in self.reductions), *self.program.rewrites]

    def back(self, candidate: Candidate, tol: float) -> Candidate:
        for reduction in reversed(self.reductions):
            candidate = reduction.back(candidate, tol)
        return candidate


def compile_problem(problem: Problem, form: str, tight: bool = True) -> Compiled:
    """Apply rules until one gives a program. Unless ``tight``, it may relax what it need not."""
    rule = first = plan(problem, form, shown=True)
    check_size(problem.n * problem.loss.count, problem.d // _SPARSITY, False)
    reductions: list[Reduction] = []
    while True:
        result = (
            rule.program(problem)
            if isinstance(rule, General) and not tight
            else rule.apply(problem)
        )
        if isinstance(result, Program):
            return Compiled(result, problem, tuple(reductions), first.reported_form)
        assert isinstance(result, Reduction)
        reductions.append(result)
        problem = result.problem
        rule = plan(problem, "auto", shown=True, after=rule)
