"""A fault in a rule, the compiler, the scaling or the reader may cost a certificate, but no truth.

Each mutant is a fault and a problem whose value is known. The fault has to bite: without the
retries, which may honestly mend it, the problem certifies before it is planted and not after.
A new rule needs no mutant here, since `tests/reformulate/test_rules.py` plants one in every rule.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from pkgutil import resolve_name

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import E
from advsvm.reformulate.planner import plan
from advsvm.spec.nodes import constant, difference
from advsvm.spec.problem import pose

ROUNDING = 1e-14  # of the closed forms below


@dataclass(frozen=True)
class Case:
    loss: object
    adversary: adv.Adversary
    x: object
    truth: float
    form: str = "auto"

    def under(self, form):
        return replace(self, form=form)

    def evaluate(self):
        return adv.worst_case(self.loss, self.adversary, self.x, form=self.form).certificate

    def solve_programs(self):
        return adv.compile(self.loss, self.adversary, self.x, form=self.form).solve()


@dataclass(frozen=True)
class Fault:
    """``wrong(true, *args)`` is called in place of the function ``true``, which is ``target``."""

    target: str
    wrong: Callable

    def plant(self, patch):
        """Returns a list that grows with each call."""
        true, calls = resolve_name(f"advsvm.{self.target}"), []

        def planted(*args, **options):
            calls.append(args)
            return self.wrong(true, *args, **options)

        patch.setattr(f"advsvm.{self.target}", planted)
        return calls


def result(target, change):
    """A fault in what a function returns."""
    return Fault(target, lambda true, *args, **options: change(true(*args, **options)))


def times(target, factor):
    return result(target, lambda value: value * factor)


def spec(constraints):
    return adv.Adversary(lambda z, x: constraints(z))


# ---- Problems with closed forms ----

W, X = np.array([(1, 0), (-1, 1), (0, -2)]), np.array([(0.5, 0.2), (0, 1)])
HINGE = adv.hinge([1, 2], +1)  # 0.1 on the first row, and -1 before the kink on the second

VARIANCE = Case(HINGE, adv.MeanSquare(0.3), X[0], (0.1 + sqrt(0.3 * 5 + 0.1**2)) / 2)
COVARIANCE = Case(HINGE, adv.Covariance([[2, 1], [1, 3]]), X[0], (0.1 + sqrt(18 + 0.1**2)) / 2)
FIXED_COVARIANCE = replace(
    COVARIANCE,
    adversary=spec(lambda z: [E(z) == X[0], E(adv.outer(z - X[0])) == np.array([[2, 1], [1, 3]])]),
)
# The positive part is half of the sum of the mean and the absolute value, and both are at a bound.
DELAGE_YE = Case(
    lambda z: cp.pos(3 * z[0] + 4 * z[1]),
    spec(lambda z: [cp.norm(E(z)) <= 0.5, E(adv.outer(z)) << np.eye(2)]),
    [0, 0],
    5 * (0.5 + 1) / 2,
)
LENGTH = Case(HINGE, adv.MeanNorm(0.3), X, 0.1 / 2 + 0.3 * sqrt(5) / 2)
THREE_SLOPES = Case(adv.multiclass_hinge(W, 0), adv.MeanNorm(0.3), X[0], 0.2 + 0.3 * sqrt(10) / 2)
TRANSPORT = Case(HINGE, adv.Wasserstein(0.3), X, 0.1 / 2 + 0.3 * sqrt(5))
CANTELLI = Case(
    adv.probability(lambda z: [z[0] + 2 * z[1] >= 3]), adv.MeanSquare(0.2), [0, 0, 0], 1 / 10
)
# The largest of ±z₀ and ±z₁ is at most ‖z‖, with equality on the axes.
CROSS = Case(lambda z: cp.max(cp.abs(z[:2])), adv.MeanSquare(4), np.zeros(5), 2, "reduced")
# The mean holds the second coordinate on the edge, so this is Scarf's bound in the first.
EDGE = Case(HINGE, adv.MeanSquare(0.3) & adv.Box([-9, 0.2], 9), X[0], (0.1 + sqrt(0.31)) / 2)
HALF_SPACE = Case(
    lambda z: cp.pos(z[0] + z[1]), spec(lambda z: [cp.sum(z) <= 1, z >= -3]), [0, 0], 1
)
BALL = Case(HINGE, adv.Ball(0.5), X[0], 0.1 + 0.5 * sqrt(5), "cone")
WITHIN_REACH = Case(adv.probability(lambda z: [z[0] >= 0.9]), adv.Ball(1), [0, 0], 1, "direct")
OUT_OF_REACH = Case(adv.probability(lambda z: [z[0] >= 1.1]), adv.Ball(1), [0, 0], 0, "direct")
SQUARED_TRANSPORT = Case(HINGE, adv.Wasserstein(0.5, order=2), X[0], BALL.truth, "direct")
# Half of the mass goes to the end of the box.
BOXED_TRANSPORT = Case(
    lambda z: cp.pos(z - 2), adv.Wasserstein(2, p=1) & adv.Box(0, 4), 0, 1, "direct"
)
FROZEN = Case(HINGE, adv.MeanSquare(0.3, scale=[2, 0]), X[0], (0.1 + sqrt(1.21)) / 2, "direct")
# A fifth of the mass is at 1, and the rest at -1/4.
BOX = Case(lambda z: cp.pos(z - 0.5), adv.MeanSquare(0.25) & adv.Box(-1, 1), 0, 0.1, "lmi")
# The chord of the loss over the box, where the moment is slack.
CHORD = Case(lambda z: cp.pos(z - 0.5), adv.MeanNorm(5) & adv.Box(-1, 1), 0, 0.25)
CUBE = Case(lambda z: cp.abs(z), spec(lambda z: [E(cp.abs(z) ** 3) <= 1 / 8]), 0, 1 / 2)
LARGE_CUBE = replace(CUBE, adversary=spec(lambda z: [E(cp.abs(z) ** 3) <= 8]), truth=2)
# Zuluaga, Peña and Du's bound, from the first three moments of an exponential.
SKEWED = Case(
    lambda z: cp.pos(z - 2),
    spec(lambda z: [E(z) == 1, E(z**2) == 2, E(z**3) == 6, z >= 0]),
    0,
    (sqrt(2) - 1) / 2,
)
# The third moment is at most the fourth to the power 3/4, with equality at one point.
THIRD = Case(lambda z: z**3, spec(lambda z: [E(z**4) <= 16]), 0, 8)
# The mass is at ±1, where the hole ends.
HOLE = Case(
    lambda z: 3 - cp.abs(z),
    spec(lambda z: [E(z) == 0, z**2 - 1 >= 0, cp.abs(z) <= 5]),
    0,
    2,
)
# A quadratic form on a ball is at most its largest eigenvalue, times the squared radius.
PRODUCT = Case(lambda z: z[0] * z[1], spec(lambda z: [cp.sum_squares(z) <= 2]), [0, 0], 1)

# ---- Faults ----


def budget(module, factor):
    return result(
        f"reformulate.rules.{module}.budget_term",
        lambda term: replace(term, bound=term.bound * factor),
    )


def right_side(kind, factor):
    """The compiler takes the bound of the first constraint of that kind for a multiple of it."""

    def value(true, space, node):
        first = next(c for c in getattr(space.problem, kind) if c.relation == "<=")
        return true(space, node) * (factor if node is first.right else 1)

    return Fault("reformulate.space.Space.value", value)


def inferred_box(factor):
    return result(
        "reformulate.rules.general.find_room",
        lambda room: replace(room, low=room.low * factor, high=room.high * factor),
    )


def scaling(**changes):
    def change(units):
        return replace(units, **{name: f(getattr(units, name)) for name, f in changes.items()})

    return result("reformulate.rules.general.choose_scaling", change)


def radius(factor):
    target = "reformulate.rules.wasserstein.Wasserstein"
    return Fault(target, lambda true, radius, p: true(radius * factor, p))


def further(factor):
    def far_atoms(true, problem, scores, unit, tol):
        return true(problem, scores, replace(unit, points=unit.points * factor), tol)

    return Fault("reformulate.rules.shared.far_atoms", far_atoms)


def span_budget(factor):
    target = "reformulate.isotropic._respell"
    return Fault(target, lambda true, found, z, budgets: true(found, z, budgets * factor))


def ellipsoid(factor):
    return result(
        "reformulate.elliptical.mean_ellipsoid",
        lambda found: replace(found, radius=found.radius * factor),
    )


def misread_relation(change):
    return result("spec.tracing.read_constraint", lambda read: change(*read))


def misread_node(kind, **changes):
    """The reader gets every operation of one kind wrong."""
    return result(
        "spec.trees.reading._operation",
        lambda node: replace(node, **changes) if node.op == kind else node,
    )


def misread_loss(change):
    def changed(loss):
        A, b = change(loss.A, loss.b)
        return replace(loss, A=A, b=b)

    return result("spec.losses.loss_of_tree", changed)


def misplaced_kinks(true, *args):
    """The roots are only where the support is cut, and here the cuts miss them."""
    kinks = true(*args)
    return replace(kinks, args=(difference(kinks.args[0], constant(-0.4)),))


CUBE_FOR_SQUARE = Fault(
    "spec.trees.reading._power", lambda true, expr, base, p: true(expr, base, 2.0 if p == 3 else p)
)
RULE = "reformulate.rules."


def family_sigma(factor):
    target = "reformulate.families.norm_bound"
    return result(target, lambda bound: replace(bound, sigma=bound.sigma * factor))


def row_weights(factor):
    target = "trainers.families.row_solver.terms_of"
    return result(target, lambda terms: terms._replace(weights=terms.weights * factor))


def pooled_budget(factor):
    target = RULE + "boxed_wasserstein._best_price"
    return Fault(target, lambda true, rows, budget: true(rows, budget * factor))


IN_RULES = {
    "FurthestPoint": {
        "a smaller ball": (family_sigma(0.8), BALL.under("direct")),
        "a larger ball": (family_sigma(1.25), BALL.under("direct")),
    },
    "HalfSpaces": {
        "a smaller ball": (family_sigma(0.8), WITHIN_REACH),
        "a larger ball": (family_sigma(1.25), OUT_OF_REACH),
    },
    "PooledSquare": {
        "a smaller budget": (family_sigma(0.8), SQUARED_TRANSPORT),
        "a larger budget": (family_sigma(1.25), SQUARED_TRANSPORT),
    },
    "BoxedWasserstein": {
        "a price for a larger budget": (pooled_budget(10), BOXED_TRANSPORT),
        "too much mass moves": (
            times(RULE + "boxed_wasserstein.share_beyond", 1.25),
            BOXED_TRANSPORT,
        ),
    },
    "ChangeOfUnits": {
        "a smaller budget": (family_sigma(0.8), FROZEN),
        "a larger budget": (family_sigma(1.25), FROZEN),
    },
    "EachRow": {
        "a smaller budget": (row_weights(1.25), BOX.under("direct")),
        "a larger budget": (row_weights(0.8), BOX.under("direct")),
    },
    "Simplex": {
        "a smaller budget": (budget("simplex", 0.8), VARIANCE),
        "a larger budget": (budget("simplex", 1.25), VARIANCE),
        "swapped masses": (result(RULE + "simplex._masses", np.fliplr), VARIANCE),
    },
    "EnclosingBall": {
        "a shorter norm": (times(RULE + "enclosing_ball.norm", 0.8), LENGTH),
        "a larger budget": (budget("enclosing_ball", 1.25), LENGTH),
        "a smaller ball": (times(RULE + "enclosing_ball.norm", 0.8), THREE_SLOPES),
    },
    "Steepest": {
        "a lower price": (times(RULE + "wasserstein.norm", 0.8), TRANSPORT),
        "a longer move": (times(RULE + "wasserstein.steepest_direction", 1.25), TRANSPORT),
    },
    "TwoPieces": {
        "a smaller budget": (budget("two_pieces", 0.8), VARIANCE.under("reduced")),
        "a larger covariance": (budget("two_pieces", 1.25), COVARIANCE),
    },
    "Shared": {
        "longer moves": (further(1.25), THREE_SLOPES.under("reduced")),
        "a penalty without the slopes' size": (
            Fault(RULE + "shared.Loss", lambda true, A, b: true(A * 0.8, b)),
            THREE_SLOPES.under("reduced"),
        ),
    },
    "PooledBall": {
        "a lower price": (times(RULE + "wasserstein.norm", 0.8), TRANSPORT.under("reduced")),
        "a smaller radius": (radius(0.8), TRANSPORT.under("reduced")),
    },
    "PooledMoves": {
        name: (
            times(RULE + "pooled_moves.first_budget", factor),
            SQUARED_TRANSPORT.under("reduced"),
        )
        for name, factor in [("a smaller ball", 0.8), ("a larger ball", 1.25)]
    },
    "OneDirection": {
        "a smaller ellipsoid": (ellipsoid(0.8), DELAGE_YE),
        "a larger ellipsoid": (ellipsoid(1.25), DELAGE_YE),
        "the wrong multiples": (
            result(
                RULE + "one_direction._common_line",
                lambda line: replace(line, multiples=0.8 * line.multiples),
            ),
            DELAGE_YE,
        ),
    },
    "Span": {
        "a lost direction": (
            result("reformulate.isotropic.orthonormal", lambda basis: basis[..., :1]),
            CROSS,
        ),
        "a smaller budget": (span_budget(0.8), CANTELLI),
        "a larger budget": (span_budget(1.25), CANTELLI),
        "too little noise off the span": (
            times("reformulate.elliptical.helmert", 0.8),
            FIXED_COVARIANCE,
        ),
    },
    "OnEdge": {
        "every coordinate pinned": (scaling(step=np.zeros_like), EDGE),
        "a smaller budget": (right_side("moments", 0.8), EDGE),
    },
    "General": {
        "a smaller budget": (right_side("moments", 0.8), VARIANCE.under("cone")),
        "a larger budget": (right_side("moments", 1.25), VARIANCE.under("lmi")),
        "a tighter half-space": (right_side("support", 0.8), HALF_SPACE),
        "a looser half-space": (right_side("support", 1.25), HALF_SPACE),
        "a tighter ball": (right_side("support", 0.8), BALL),
        "a looser ball": (right_side("support", 1.25), BALL),
        "a tighter inferred box": (inferred_box(0.8), BOX),
        "a lost piece": (
            result(
                "reformulate.relaxation.cut_into_cells",
                lambda cells: replace(cells, piece=np.zeros_like(cells.piece)),
            ),
            VARIANCE.under("cone"),
        ),
    },
}

IN_LIFTS = {
    "a smaller moment": (right_side("moments", 0.8), THIRD),
    "a larger moment": (right_side("moments", 1.25), THIRD),
    "narrower cells": (inferred_box(0.8), HOLE),
    "misplaced roots": (Fault("reformulate.relaxation.kinks_at_roots", misplaced_kinks), HOLE),
    "wrong monomials": (
        Fault("reformulate.lift.Lift.polynomial", lambda true, lift, c: true(lift, c + 0.1)),
        THIRD,
    ),
    "a smaller ball": (right_side("support", 0.8), PRODUCT),
    "a lost multiplier of a face": (
        result("reformulate.localisers.Block.square", lambda s: replace(s, matrix=0 * s.matrix)),
        PRODUCT,
    ),
}

IN_SCALING = {
    "steps far too short": (scaling(step=lambda step: step * 2.0**-60), BALL),
    "steps far too long": (scaling(step=lambda step: step * 2.0**60), VARIANCE.under("cone")),
    "a frozen coordinate": (scaling(step=lambda step: step * [1, 0]), BALL),
    "a centre that is not the mean": (scaling(centre=lambda c: c + 0.1), VARIANCE.under("cone")),
}

IN_READER = {
    "a cube for a square, too low": (CUBE_FOR_SQUARE, CUBE),
    "a cube for a square, too high": (CUBE_FOR_SQUARE, LARGE_CUBE),
    "another norm": (misread_node("norm", data=np.inf), BALL),
    "a pooled moment for each row's": (misread_node("E", data=False), TRANSPORT),
    "an inequality for an equation": (
        misread_relation(lambda relation, left, right: ("<=", left, right)),
        CHORD,
    ),
    "the sides of a region swapped": (
        misread_relation(
            lambda relation, left, right: (
                (relation, left, right) if "E" in left.uses else (relation, right, left)
            )
        ),
        CANTELLI,
    ),
    "a lost piece of the loss": (misread_loss(lambda A, b: (A[:, 1:], b[:, 1:])), CHORD),
    "a flatter loss": (misread_loss(lambda A, b: (A * 0.8, b)), CHORD),
    "an even power for an odd one": (misread_node("odd_power", op="power", data=2.0), SKEWED),
}

MUTANTS = {
    f"{place}: {name}": mutant
    for place, mutants in {
        **IN_RULES,
        "lift": IN_LIFTS,
        "scaling": IN_SCALING,
        "reader": IN_READER,
    }.items()
    for name, mutant in mutants.items()
}


def assert_true(certificate, truth):
    assert certificate.upper >= truth * (1 - ROUNDING)
    assert certificate.lower <= truth * (1 + ROUNDING + certificate.residual)


@pytest.fixture(autouse=True)
def _uncertified_is_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        yield


@pytest.mark.parametrize("rule", IN_RULES)
def test_a_mutant_of_a_rule_is_planned_by_it(rule):
    for _, case in IN_RULES[rule].values():
        assert type(plan(pose(case.loss, case.adversary, case.x), case.form)).__name__ == rule


@pytest.mark.parametrize("name", MUTANTS)
def test_a_fault_bites_but_yields_no_false_bound(name, monkeypatch):
    fault, case = MUTANTS[name]
    with monkeypatch.context() as patch:
        patch.setattr("advsvm.solvers.retries.RETRIES", ())
        healthy = case.evaluate()
        calls = fault.plant(patch)
        faulty = case.evaluate()
    assert healthy.ok and calls and not faulty.ok
    fault.plant(monkeypatch)
    monkeypatch.setattr("advsvm.solvers.retries.SEARCH_ROUNDS", 1)  # it cannot close these gaps
    for certificate in (healthy, faulty, case.evaluate()):
        assert_true(certificate, case.truth)


@pytest.mark.parametrize("name", IN_READER)
def test_a_misreading_is_reported_and_proves_nothing(name, monkeypatch):
    fault, case = IN_READER[name]
    fault.plant(monkeypatch)
    for certificate in (case.evaluate(), case.solve_programs()):
        assert (certificate.lower, certificate.upper) == (-np.inf, np.inf)
        assert "differs from CVXPY's value" in certificate.reason


@pytest.mark.parametrize("name", IN_RULES["General"])
def test_programs_make_the_same_check(name, monkeypatch):
    fault, case = IN_RULES["General"][name]
    assert case.solve_programs().ok
    fault.plant(monkeypatch)
    certificate = case.solve_programs()
    assert not certificate.ok
    assert_true(certificate, case.truth)


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_so_do_programs_with_a_decision(factor, monkeypatch):
    """The least ``E|z - q|`` is the standard deviation."""
    q = cp.Variable()
    case = Case(lambda z: cp.abs(z - q), adv.MeanSquare(9), 5, 3, "cone")
    assert case.solve_programs().ok
    right_side("moments", factor).plant(monkeypatch)
    certificate = case.solve_programs()
    assert not certificate.ok
    assert_true(certificate, case.truth)


def test_tangents_that_rise_above_the_loss_give_no_lower_bound(monkeypatch):
    """The least ``E(z - q)²`` is the variance."""
    q = cp.Variable()
    case = Case(lambda z: cp.square(z - q), adv.MeanSquare(9), 5, 9)
    assert case.solve_programs().ok
    lowered = Fault("reformulate.tangents.constant", lambda true, value: true(0.8 * value))
    lowered.plant(monkeypatch)
    certificate = case.solve_programs()
    assert certificate.lower == -np.inf and certificate.upper >= 9
