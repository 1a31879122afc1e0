"""One harness for all rules. A new rule adds a row to `CASES`, and gets every check below."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Adversary, Ball, Box, Covariance, E, MeanNorm, MeanSquare, P, Wasserstein
from advsvm.reformulate.planner import RULES, plan
from advsvm.solvers import retries
from advsvm.spec.problem import pose

RNG = np.random.default_rng(0)
ROWS = RNG.uniform(0.2, 0.8, (3, 4))
A, B = RNG.normal(size=(3, 4)), RNG.normal(size=3) / 4
S = np.cov(RNG.normal(size=(4, 9))) / 10
MANY = 13  # absolute values, whose sum has too many pieces to expand
ORIGIN, ROTATION = np.zeros(MANY), np.linalg.qr(RNG.normal(size=(MANY, MANY)))[0]


def three_pieces(unit):
    return adv.MaxAffine(A / unit, B)


def two_pieces(unit):
    return adv.MaxAffine(A[:2] / unit, B[:2])


def on_a_line(unit):
    return adv.MaxAffine(np.outer([0, 1, 3], A[0]) / unit, B)


def half_space(unit):
    return adv.probability(lambda z: [z[0] + z[1] >= 1.2 * unit])


def absolute_values(unit):
    return lambda z: cp.norm1(z) / unit


def rotated_values(unit):
    return lambda z: cp.norm1(ROTATION @ z) / unit


def two_lengths(unit):
    return MeanNorm(0.2 * unit) & MeanNorm(0.3 * unit, 1)


def on_the_edge(unit):
    return MeanSquare(0.1 * unit**2) & Adversary(lambda z, x: [z[0] >= x[0], z[1] <= unit])


def skewed(unit):
    return Adversary(lambda z, x: [E(z) == x, E(cp.exp((z - x) / unit)) <= 1.1, z >= 0])


@dataclass(frozen=True)
class Case:
    """A problem that the planner gives to the ``rule``, which is the name of its class.

    ``loss(unit)`` and ``adversary(unit)`` are for the point ``unit * x``, and have the same worst
    case in every unit. That is ``truth``, or by default the value of the general program. A rule
    that is not ``exact`` need only have it between its bounds.
    """

    rule: str
    loss: Callable
    adversary: Callable
    x: np.ndarray = field(default_factory=lambda: ROWS)
    form: str = "auto"
    truth: float | None = None
    exact: bool = True


CASES = [
    # Under E‖δ‖₂² <= 1, or ‖δ‖₂ <= 1, the mean 1-norm is at most √d by Cauchy and Schwarz.
    Case("Split", absolute_values, lambda u: MeanSquare(u**2), ORIGIN, truth=MANY**0.5),
    Case("SteepestSum", absolute_values, lambda u: Wasserstein(u), ORIGIN, truth=MANY**0.5),
    Case("Expand", absolute_values, lambda u: Ball(u), np.zeros(7), truth=7**0.5),
    Case(
        "WeightedSplit",
        absolute_values,
        lambda u: Wasserstein(u) & Box(-u, u),
        ORIGIN,
        truth=MANY**0.5,
        exact=False,
    ),
    Case("EachTerm", rotated_values, lambda u: Ball(u), ORIGIN, truth=MANY**0.5, exact=False),
    Case("FurthestPoint", three_pieces, lambda u: Ball(0.3 * u, 3), form="direct"),
    Case("HalfSpaces", half_space, lambda u: Ball(0.1 * u), form="direct"),
    Case("PooledSquare", three_pieces, lambda u: Wasserstein(0.3 * u, order=2), form="direct"),
    Case(
        "BoxedWasserstein",
        three_pieces,
        lambda u: Wasserstein(0.3 * u, 1) & Box(0, u),
        form="direct",
    ),
    Case(
        "ChangeOfUnits", three_pieces, lambda u: MeanSquare(u**2, scale=[1, 0, 2, 3]), form="direct"
    ),
    Case("EachRow", three_pieces, lambda u: MeanSquare(0.1 * u**2) & Box(0, u), form="direct"),
    Case("Simplex", three_pieces, lambda u: MeanSquare(0.1 * u**2)),
    Case("EnclosingBall", three_pieces, lambda u: MeanNorm(0.2 * u)),
    Case("Steepest", three_pieces, lambda u: Wasserstein(0.2 * u)),
    Case("TwoPieces", two_pieces, lambda u: Covariance(S * u**2), form="reduced"),
    Case("Shared", three_pieces, two_lengths, form="reduced"),
    Case("PooledBall", three_pieces, lambda u: Wasserstein(0.2 * u, 1), form="reduced"),
    Case("PooledMoves", three_pieces, lambda u: Wasserstein(0.2 * u, order=2), form="reduced"),
    Case("OneDirection", on_a_line, lambda u: Covariance(S * u**2), form="reduced"),
    Case("Span", three_pieces, lambda u: MeanSquare(0.1 * u**2) & Ball(0.5 * u), form="reduced"),
    Case("OnEdge", three_pieces, on_the_edge, form="reduced"),
    Case("General", three_pieces, skewed),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)


def arguments(case, unit=1.0):
    return case.loss(unit), case.adversary(unit), unit * case.x


def truth(case):
    return case.truth or adv.worst_case(*arguments(case), form="cone").value


def without_retries(case, unit, monkeypatch):
    monkeypatch.setattr(retries, "RETRIES", ())
    monkeypatch.setattr(retries, "AFTER_A_FAMILY", ())
    with warnings.catch_warnings(action="ignore", category=adv.UncertifiedWarning):
        return adv.worst_case(*arguments(case, unit), form=case.form).certificate


def assert_brackets(proof, expected):
    assert proof.lower <= expected * (1 + 1e-6) and expected * (1 - 1e-6) <= proof.upper


def test_every_rule_has_a_case():
    assert {case.rule for case in CASES} == {rule.__name__ for rule in RULES}


@every_case
@pytest.mark.parametrize("unit", [1.0, 3e-4])
def test_the_rule_is_chosen_and_certifies_with_no_retry(case, unit, monkeypatch):
    """A retry would hand the problem to the general program, and so hide a fault in the rule."""
    assert type(plan(pose(*arguments(case, unit)), case.form)).__name__ == case.rule
    expected, proof = truth(case), without_retries(case, unit, monkeypatch)
    assert proof.ok or not case.exact, proof.reason
    assert proof.lower > 0 and proof.upper < np.inf
    assert_brackets(proof, expected)


NEVER_APPLIED = {"Expand", "OnEdge", "General"}  # these have faults in `test_planted_faults.py`
AWKWARD = {
    "an event": lambda z, x: [P(z[2] >= x[2] + 0.1) <= 0.05],
    "a lift": lambda z, x: [E((z[2] - x[2]) ** 4) == 1e-4],
    "a kink that bends the wrong way": lambda z, x: [E(cp.abs(z[2] - x[2])) >= 0.01],
    "a pooled budget": lambda z, x: [E(cp.abs(z[2] - x[2]), pooled=True) <= 0.05],
}


@pytest.mark.parametrize("case", [case for case in CASES if not case.truth], ids=lambda c: c.rule)
@pytest.mark.filterwarnings("ignore::advsvm.UncertifiedWarning")
def test_with_an_awkward_constraint_more_the_rule_refuses_or_copes(case):
    """The retries are on, since their candidates go back through the rule too."""
    loss, adversary, x = arguments(case)
    for extra in AWKWARD.values():
        problem = loss, adversary & Adversary(extra), x[:1]
        if type(plan(pose(*problem), "auto")).__name__ == case.rule:
            proof = adv.worst_case(*problem).certificate
            assert_brackets(proof, adv.worst_case(*problem, form="cone").value)
            assert proof.upper <= truth(replace(case, x=x[:1])) * (1 + 1e-6)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.rule not in NEVER_APPLIED], ids=lambda case: case.rule
)
def test_a_rule_that_solves_the_wrong_problem_yields_no_false_bound(case, monkeypatch):
    rule = next(rule for rule in RULES if rule.__name__ == case.rule)
    expected, apply, calls = truth(case), rule.apply, []

    def on_other_rows(self, problem):
        calls.append(problem)
        return apply(self, replace(problem, X=problem.X + np.linspace(0.05, 0.15, problem.d)))

    monkeypatch.setattr(rule, "apply", on_other_rows)
    assert_brackets(without_retries(case, 1.0, monkeypatch), expected)
    assert calls


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.form == "reduced"], ids=lambda case: case.rule
)
def test_both_programs_have_the_worst_case_as_their_value(case):
    programs = adv.compile(*arguments(case), form="reduced")
    values = [program.solve(cp.CLARABEL) for program in (programs.primal, programs.dual)]
    assert programs.exact and values == pytest.approx([truth(case)] * 2, rel=1e-6)
