"""What `derive` writes."""

import re
import shutil
import subprocess
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from derivation.zoo import CASES, HINGE, POINT, Case, unforeseen

import advsvm as adv
from advsvm import E
from advsvm.certify.conjugates import TABLE, minorant
from advsvm.derivation import algebra
from advsvm.derivation.conjugates import FORMULAS
from advsvm.derivation.expression import SHOWN
from advsvm.derivation.names import name_of
from advsvm.derivation.notation import Notation, data
from advsvm.derivation.perspectives import perspective
from advsvm.derivation.programs import Model, Program
from advsvm.derivation.translation import Translator
from advsvm.spec.interval import Interval
from advsvm.spec.problem import pose
from advsvm.spec.trees import curvature

AWKWARD = ["max_move", r"\input{x}", "50% & $#", "<script>", "a^b~'`", "größe", "重量", "a\nb", "}"]


@cache
def text(name, form="cone"):
    return " ".join(str(CASES[name].derive(form)).split())


def part(derivation, number):
    """One of the six, on one line."""
    return " ".join(re.split(r"(?m)^\d\. .*$", str(derivation))[number].split())


def with_name(name):
    """It has a keyword and a decision of that name."""
    bounded = adv.Adversary(lambda z, x, **given: [E(cp.abs(z)) <= given[name] ** 2], **{name: 2})
    return adv.derive(lambda z: cp.pos(1 - cp.Variable(name=name) * z), bounded, 0)


def test_the_lmi_form_is_theorem_3_5():
    assert "minimise γ + βᵀx + (σ + xᵀx) α over" in text("raw second moment", "lmi")
    matrix = "[[α I, (β − a_k)/2], [(β − a_k)ᵀ/2, γ − b_k]] ⪰ 0 for all k"
    assert matrix in text("raw second moment", "lmi")
    assert "Schur" not in text("raw second moment", "lmi")


def test_the_cone_form_is_its_schur_complement():
    assert "Schur complement" in text("raw second moment")
    assert "‖β − a_k‖² ≤ 4 α (γ − b_k) for all k" in text("raw second moment")


def test_the_first_moment_is_the_smallest_enclosing_ball():
    assert "‖a_k − β‖₂ ≤ α for all k" in text("first moment")
    assert "smallest enclosing ball" in text("first moment")
    assert "‖a_k − β‖_∞ ≤ α" in text("1-norm")
    assert "smallest enclosing ball" not in text("pooled") + text("second moment")


@pytest.mark.parametrize(
    "name, phrases",
    [
        ("unforeseen", ["Lagrange multipliers.", "Conjugate.", "Dual norm.", "γ + τ α₁ + ρ α₂"]),
        ("pooled", ["radius α + (1/n) Σ_i γ_i", "(1/n) Σ_i Σ_k ‖m_ik‖₂ ≤ radius"]),
        ("covariance", ["γ + ⟨Λ, S⟩", "LMI."]),
        ("option quotes", ["E[max(x̄ − strikes[1], 0)] = prices[1]"]),
        ("Scarf", ["E[(x̄ − μ)²] = σ²"]),
        ("Delage and Ye", ["⪯ 1.5 S", "A is a matrix that the spec computes from S"]),
        ("fourth moment", ["Sum of squares.", "ℓ(x̄) = 1[x̄ ≥ 0]"]),
        ("outside the table", ["log_sum_exp", "α f*(s_k/α)", "sup over z of (s_kᵀz − f(z))"]),
    ],
)
def test_steps_and_symbols_have_their_names(name, phrases):
    assert [phrase for phrase in phrases if phrase not in text(name)] == []


def test_a_domain_is_mentioned_unless_the_support_states_it():
    rooted = adv.Adversary(lambda z, x: [E(cp.sqrt(z)) >= 1])
    assert "confines the point" in str(adv.derive(cp.neg, rooted, 1))
    assert "confines the point" not in str(adv.derive(cp.neg, rooted & adv.Box(0, 9), 1))


def test_a_number_is_not_mistaken_for_a_keyword_of_the_same_value():
    def constraints(z, x, sigma, rho):
        return [E(cp.abs(z)) <= 1, E(cp.square(z)) <= rho, z <= sigma]

    written = str(adv.derive(cp.pos, adv.Adversary(constraints, sigma=1, rho=1), 0))
    assert all(one in written for one in ("E[|x̄|] ≤ 1 ", "E[x̄²] ≤ ρ ", "x̄ ≤ σ "))


def test_a_keyword_keeps_its_letter_and_the_multiplier_takes_another():
    noise = adv.Adversary(lambda z, x, alpha, k: [E(cp.norm(z)) <= alpha, z <= k], alpha=1, k=2)
    derivation = adv.derive(HINGE, noise, POINT)
    assert "minimise    γ + α λ" in str(derivation) and "a_l" in str(derivation)
    assert derivation.multipliers[0] is derivation.dual.var_dict["lambda"]


@pytest.mark.parametrize(
    "adversary",
    [
        lambda d: adv.Adversary(unforeseen, tau=1, rho=2, g=np.arange(d), h=3),
        lambda d: adv.MeanSquare(1, scale=np.arange(1, d + 1)) & adv.Box(-np.arange(d), 9),
        lambda d: adv.Covariance(np.eye(d)),
    ],
)
def test_the_text_does_not_grow_with_the_problem(adversary):
    def written(size):
        rng = np.random.default_rng(size)
        loss = adv.MaxAffine(rng.normal(size=(size, size)), rng.normal(size=size))
        derivation = adv.derive(loss, adversary(size), rng.normal(size=(size, size)))
        return str(derivation), derivation.latex()

    assert written(2) == written(200)


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text(name):
    derivation = with_name(name)
    assert repr(name)[1:-1].replace("\\\\", "\\").replace("\\'", "'") in str(derivation)
    assert derivation.latex().isascii()
    for source in (derivation.latex(), derivation._repr_markdown_()):
        assert not re.search(r"<[A-Za-z/!]|\\input|`|(?<!\\)[%#]", source)
        plain = re.sub(r"\\[{}$]", "", source)
        assert plain.count("{") == plain.count("}") and plain.count("$") % 2 == 0


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_with_amsmath_and_amssymb(tmp_path):
    derivations = [case.derive() for case in CASES.values()] + list(map(with_name, AWKWARD))
    body = "\n".join(derivation.latex() for derivation in derivations)
    assert body.isascii()
    preamble = r"\documentclass{article}\usepackage{amsmath,amssymb}"
    (tmp_path / "page.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "page.tex"]
    run = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert run.returncode == 0, run.stdout.decode(errors="replace")[-1000:]


@pytest.mark.parametrize(
    "size, attributes, limit",
    [
        (2, {"bounds": [0.2, 0.3]}, "Rᵀ θ ≥ r"),
        (2, {"nonneg": True}, "R θ ≥ r"),
        (2, {"bounds": [np.array([0, -np.inf]), np.full(2, np.inf)]}, "Rᵀθ ≥ r"),
        (1, {"nonpos": True}, "θ R ≥ r"),
        (2, {}, None),
    ],
)
def test_the_printed_dual_has_the_limits_of_the_decisions(size, attributes, limit):
    w = cp.Variable(size, **attributes)
    dual = part(adv.derive(adv.hinge(w, 1), adv.MeanNorm(0.1), np.ones(size)), 4)
    assert limit in dual if limit else "≥ r" not in dual


@pytest.mark.parametrize("values, written", [([0, 1], "{0, 1}"), ([0, -1, 0], "{−1, 0}")])
@pytest.mark.parametrize("x", [0, np.zeros(2)])
def test_a_finite_set_is_not_written_as_a_unit_vector(values, written, x):
    derivation = adv.derive(cp.sum, adv.Adversary(lambda z, x: [cp.FiniteSet(z, values)]), x)
    assert f"∈ {written}" in part(derivation, 1) and "e[" not in str(derivation)
    assert derivation.dual.solve(cp.CLARABEL) == pytest.approx(max(values) * np.size(x), abs=1e-6)


@pytest.mark.parametrize(
    "name, used", [("cross moment", True), ("concave moments", True), ("option quotes", False)]
)
def test_unit_vectors_are_defined_once_if_they_are_shown(name, used):
    assert bool(re.search(r"\be\[\d", text(name))) == used
    assert text(name).count("is the unit vector with a 1 in entry") == used


@pytest.mark.parametrize("x", [0.5, np.ones(2)])
@pytest.mark.parametrize("zero", [0, 0.0, cp.Parameter(value=0)])
def test_a_keyword_of_zero_keeps_its_name(zero, x):
    def constraints(z, x, shift, rho):
        return [E(z) == x + shift, E(cp.norm1(z - x - 2 * rho)) <= 1]

    def derived(shift, rho):
        adversary = adv.Adversary(constraints, shift=shift, rho=rho) & adv.Box(0, 9)
        return adv.derive(cp.sum, adversary, x)

    derivation = derived(zero, zero)
    assert "E[x̄] = x + shift" in str(derivation) and str(derivation) == str(derived(0.1, 0.2))
    assert derivation.dual.solve(cp.CLARABEL) == pytest.approx(np.sum(x), abs=1e-6)


def test_a_spec_that_branches_on_a_zero_keeps_its_branch():
    def constraints(z, x, shift):
        return [E(z) == (x + shift + 1 if shift else x)]

    derivation = adv.derive(cp.sum, adv.Adversary(constraints, shift=0), 3)
    assert derivation.dual.solve(cp.CLARABEL) == pytest.approx(3, abs=1e-6)


def test_a_binary_hinge_has_one_vector_of_weights():
    def described(w, intercept=0):
        return part(
            adv.derive(adv.hinge(w, [1, -1], intercept=intercept), adv.Ball(1), np.eye(2)), 1
        )

    u, bias = cp.Variable(2, name="u"), cp.Variable(name="bias")
    assert "hinge max(0, 1 − y_i uᵀx̄_i) for the label y_i = ±1 and the weights u." in described(u)
    assert "a_ik = −y_i u and b_ik = 1 − y_i bias." in described(u, bias)
    assert "max(0, 1 − y_i (wᵀx̄_i + c))" in described([1, 2], 3)
    assert "the weights w." in described(2 * u)
    assert "class" not in described(u, bias)


def test_a_multiclass_hinge_has_the_users_names():
    def described(W, intercept=0):
        return part(
            adv.derive(adv.multiclass_hinge(W, 0, intercept=intercept), adv.Ball(1), POINT), 1
        )

    W, bias = cp.Variable((3, 2), name="W"), cp.Variable(3, name="bias")
    assert "a_k = W[k] − W[y] and b_k = 1[k ≠ y], where" in described(W)
    assert "the weights W[k] and the intercept bias[k]." in described(W, bias)
    assert "the weights V[k]." in described(-W)
    assert "the weights W[k] and the intercept c[k]." in described(np.eye(2), [1, 2])


def test_a_combination_of_coordinates_stays_one_term():
    case = Case(lambda z: cp.huber(z[0] - z[1], 0.5), adv.Wasserstein(0.2, order=2), np.eye(2))
    derivation = case.derive()
    assert "c stands for e[0] − e[1]." in part(derivation, 1)
    assert not re.search(r"\[[01]\]", part(derivation, 4) + part(derivation, 5))
    values = [program.solve(cp.CLARABEL) for program in (derivation.primal, derivation.dual)]
    assert values == pytest.approx(2 * [0.75 + 0.2 * np.sqrt(2)], abs=1e-6)  # on its linear tails


def test_the_square_of_a_zero_keyword_is_not_taken_for_a_multiple():
    assert "≤ radius² " in part(adv.derive(HINGE, adv.Wasserstein(0, order=2), POINT), 1)


# Each function, with a slope at which its conjugate is finite for the scale 2, and one beyond.
FUNCTIONS = [
    (cp.abs, [1, -2], [1, -2.1]),
    (lambda z: cp.norm(z, 3), [1, -1], [1.5, -1.5]),
    (lambda z: z @ z, [1, -3], None),
    (lambda z: cp.huber(z, 0.5), [1, -2], [1, -2.1]),
    (cp.square, [1, -3], None),
    (lambda z: z**4, [1, -3], None),
    (lambda z: z**1.5, [1, -3], None),
    (cp.sqrt, [-1, -3], [1, -3]),
    (cp.inv_pos, [-1, -3], [1, -3]),
    (cp.exp, [1, 3], [1, -3]),
    (cp.log, [-1, -3], [1, -3]),
    (cp.entr, [1, -3], None),
]


def node_and_expression(function):
    problem = pose(cp.sum, adv.Adversary(lambda z, x: [E(function(z)) <= 1]), np.ones(2))
    node = problem.constraints[0].left.args[0]
    return node, Translator(problem, Notation(problem, {}))(node)


def constant(values):
    return data(name_of("c"), np.array(values, float))


def as_written(expr):
    """Its value by the formula that is shown, whatever CVXPY is given in its place."""

    def formula(part):
        if part.op is SHOWN:
            return formula(part.args[0])
        return algebra.with_arguments(part, list(map(formula, part.args)))

    return Model().value(formula(expr), {})


def as_computed(expr, maximise=False):
    return Model().problem(Program(maximise, expr, ())).solve(cp.CLARABEL)


def test_every_rule_of_the_checker_is_tried_below():
    assert (
        {node_and_expression(row[0])[0].op for row in FUNCTIONS} == TABLE.keys() == FORMULAS.keys()
    )


@pytest.mark.parametrize("function, slope, beyond", FUNCTIONS)
def test_a_conjugate_is_the_checkers_as_written_and_as_computed(function, slope, beyond):
    node, expr = node_and_expression(function)
    t = np.full(node.size, 2.0)

    def conjugate(s):
        offset, limits = FORMULAS[node.op](expr, constant(t), constant(s))
        with np.errstate(all="ignore"):
            theirs = minorant(node, Interval(t[None, None]), np.array(s, float)[None, None])
        allowed = all(Model().value(limit, {}).value() for limit in limits)
        assert allowed == np.allclose(theirs.slope.mid, s)
        return offset, theirs.offset.sum(), allowed

    offset, expected, allowed = conjugate(slope)
    assert allowed and not (beyond and conjugate(beyond)[2])
    assert as_written(offset) == pytest.approx(expected, rel=1e-12)
    assert as_computed(offset) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("function", [row[0] for row in FUNCTIONS] + [cp.log_sum_exp, cp.logistic])
def test_a_perspective_is_the_same_as_written_and_as_computed(function):
    node, expr = node_and_expression(function)
    mass, moment = 0.4, np.array([0.1, 0.9])
    expected = mass * np.sum(function(cp.Constant(moment / mass)).value)
    total = algebra.total(perspective(expr, [constant(moment)], constant(mass)))
    assert as_written(total) == pytest.approx(expected, rel=1e-9)
    assert as_computed(total, maximise=curvature(node) < 0) == pytest.approx(expected, abs=1e-6)
