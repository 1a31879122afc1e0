"""The programs that `derive` shows have the worst case's value, and its multipliers."""

import cvxpy as cp
import numpy as np
import pytest
from derivation.zoo import CASES, HINGE, LABELS, POINT, ROWS, Case, excess, spec
from hypothesis import given
from hypothesis import strategies as st

import advsvm as adv
from advsvm import E, P

ACCURACY = 2e-6  # of the known values, which are rounded to seven digits, and of a certificate


def optima(derivation):
    return [program.solve(cp.CLARABEL) for program in (derivation.primal, derivation.dual)]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.exact])
def test_both_programs_have_the_value_of_the_worst_case(name):
    case = CASES[name]
    derivation = case.derive()
    assert derivation.exact and "This is exact" in str(derivation)
    assert optima(derivation) == pytest.approx(
        2 * [case.value or case.worst_case().value], abs=ACCURACY
    )


@pytest.mark.parametrize("name", ["second moment", "box", "Scarf on a half-line", "outside a ball"])
def test_the_lmi_form_has_it_too(name):
    derivation = CASES[name].derive("lmi")
    assert any(isinstance(c, cp.constraints.PSD) for c in derivation.dual.constraints)
    assert optima(derivation) == pytest.approx(2 * [CASES[name].value], abs=ACCURACY)


def test_a_relaxation_says_so_and_bounds_from_above():
    derivation = CASES["two equations in the plane"].derive()
    assert not derivation.exact and "This is a relaxation" in str(derivation)
    assert "(2) is relaxed" in " ".join(str(derivation).split())
    assert optima(derivation) == pytest.approx([0.0811, 0.0811], abs=1e-4)  # the truth is 0.0224


@pytest.mark.parametrize("name", ["quadratic loss", "fixed covariance in a cube"])
def test_what_is_not_known_to_be_exact_is_not_called_so(name):
    derivation = CASES[name].derive()
    assert not derivation.exact and "This is exact" not in str(derivation)
    assert min(optima(derivation)) >= CASES[name].worst_case().certificate.lower - ACCURACY


def test_the_edge_of_an_event_is_not_taken_for_its_outside():
    inside = adv.Adversary(lambda z, x: [z >= 0, z <= 1, E(z) == 0.5, P(z >= 0) <= 0.9])
    assert optima(adv.derive(excess(0.5), inside, 0)) == [-np.inf, -np.inf]

    on_one_row = adv.Adversary(lambda z, x: [z >= 0, z <= 1, P(z >= x) <= 0.9])
    assert not adv.derive(cp.sum, on_one_row, [[0.0], [0.5]]).exact


def test_an_unbounded_worst_case_is_infinite_in_both_programs():
    assert optima(adv.derive(HINGE, spec(lambda u, z: []), POINT)) == [np.inf, np.inf]


def test_the_atoms_are_read_as_the_text_says():
    derivation = adv.derive(lambda z: cp.pos(1 - z), adv.MeanSquare(3), 0)
    assert "Put the mass p_k at x + m_k/p_k" in str(derivation)
    derivation.primal.solve(cp.CLARABEL)
    p, m = (derivation.primal.var_dict[name].value for name in "pm")
    assert sorted(zip(p, m / p)) == [
        pytest.approx((0.25, 3), abs=1e-3),
        pytest.approx((0.75, -1), abs=1e-3),
    ]


@pytest.mark.parametrize(
    "name", ["raw second moment", "fixed covariance", "pooled square", "concave moments"]
)
def test_multipliers_are_laid_out_and_signed_as_those_of_worst_case(name):
    derivation, expected = CASES[name].derive(), CASES[name].worst_case().multipliers
    derivation.dual.solve(cp.CLARABEL)
    assert [one is None for one in derivation.multipliers] == [one is None for one in expected]
    for ours, theirs in zip(derivation.multipliers, expected):
        if theirs is not None:  # a gap of 1e-6 locates them to 1e-3
            assert ours.shape == np.shape(theirs)
            assert ours.value == pytest.approx(theirs, abs=1e-3)


FUNCTIONS = {
    "square": cp.sum_squares,
    "squares": cp.square,
    "norm": cp.norm,
    "1-norm": cp.norm1,
    "3-norm": lambda u: cp.norm(u, 3),
    "sizes": cp.abs,
    "Huber": lambda u: cp.sum(cp.huber(u, 0.4)),
    "fourth": lambda u: cp.sum(u**4),
    "nested": lambda u: cp.sum_squares(cp.abs(u) + cp.pos(u)),
}
SUPPORTS = {
    "none": lambda u: [],
    "box": lambda u: [u >= -1, u <= 1.5],
    "half-space": lambda u: [cp.sum(u) >= -0.5],
    "ball": lambda u: [cp.norm(u) <= 1.2],
}


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    d, rows = draw(st.integers(2, 3)), draw(st.sampled_from([(), (2,)]))
    names = draw(st.lists(st.sampled_from(list(FUNCTIONS)), min_size=1, max_size=2, unique=True))
    support = SUPPORTS[draw(st.sampled_from(list(SUPPORTS)))]
    mean, pooled = draw(st.sampled_from(["fixed", "near", "free"])), draw(st.booleans())
    bounds, A, b = rng.uniform(0.1, 0.4, 2), rng.normal(size=(3, d)), rng.normal(size=3)

    def constraints(z, x):
        means = {"fixed": [x == E(z)], "near": [cp.norm(E(z) - x) <= 0.1], "free": []}
        moments = [E(FUNCTIONS[name](z - x), pooled) for name in names]
        flipped = [cp.Constant(bound) >= moment for bound, moment in zip(bounds, moments)]
        return [*support(z - x), *means[mean], *flipped]

    event = adv.probability(lambda z: [A[0] @ z >= 1], lambda z: [A[1] @ z >= 1])
    loss = draw(st.sampled_from([adv.MaxAffine(A, b), event]))
    return Case(loss, adv.Adversary(constraints), rng.normal(size=(*rows, d)) / 4)


@given(problems(), st.sampled_from(["cone", "lmi"]))
def test_random_specs(case, form):
    derivation, result = case.derive(form), case.worst_case()
    assert derivation.exact
    assert optima(derivation) == pytest.approx(2 * [result.value], abs=1e-5)

    # Multipliers need not be unique, so those of worst_case must be among the dual's optima.
    pairs = zip(derivation.multipliers, result.multipliers, strict=True)
    pinned = [cp.abs(ours - theirs) <= 1e-4 for ours, theirs in pairs if theirs is not None]
    dual = cp.Problem(derivation.dual.objective, derivation.dual.constraints + pinned)
    assert dual.solve(cp.CLARABEL) == pytest.approx(result.value, abs=1e-5)


def test_training_reaches_the_optimum_of_the_svm():
    X, y = np.random.default_rng(0).normal(size=(6, 4)), np.arange(6) % 3
    W, c = cp.Variable((3, 4)), cp.Variable(3)
    derivation = adv.derive(adv.multiclass_hinge(W, y, intercept=c), adv.MeanNorm(0.1), X)
    assert W.value is None

    V, b, truth = cp.Variable((3, 4)), cp.Variable((1, 3)), np.eye(3)[y]
    scores = X @ V.T + np.ones((len(X), 1)) @ b
    hinges = cp.max(scores + 1 - truth, axis=1) - cp.sum(cp.multiply(scores, truth), axis=1)
    svm = cp.Problem(cp.Minimize(cp.mean(hinges) + 0.1 * cp.max(cp.norm(V, axis=1))))
    assert optima(derivation) == pytest.approx(2 * [svm.solve(cp.CLARABEL)], abs=ACCURACY)
    trained = adv.multiclass_hinge(W.value, y, intercept=c.value)
    assert adv.worst_case(trained, adv.MeanNorm(0.1), X).value == pytest.approx(svm.value, abs=1e-5)


def scarf_cost(q):
    return q - 10 + 3 * (np.hypot(4, q - 10) - (q - 10))


@pytest.mark.parametrize(
    "attributes, value",
    [({}, 8.944272), ({"bounds": [0, 12]}, scarf_cost(12)), ({"nonpos": True}, scarf_cost(0))],
)
def test_scarfs_order_within_the_limits_of_its_variable(attributes, value):
    q = cp.Variable(**attributes)
    derivation = adv.derive(lambda z: cp.maximum(q - z, 5 * (z - q)), adv.MeanSquare(16), 10)
    assert optima(derivation) == pytest.approx([value, value], abs=1e-5)


@pytest.mark.parametrize(
    "bound, exact",
    [
        (lambda z, x: [P(z >= 2) <= 0], False),
        (lambda z, x: [P(z >= 2) == 0], False),
        (lambda z, x: [P(z <= 1) + P(z >= 3) >= 2], False),
        (lambda z, x: [100 * P(z <= 2) == 100], False),
        (lambda z, x: [P(z <= 2) >= 1], True),  # which is read as a support
        (lambda z, x: [1 - P(z <= 2) <= 0], False),
        (lambda z, x: [P(z >= 2) + 2 * P(z >= 3) <= 0], False),
        (lambda z, x: [P(z >= 2) <= x], False),  # on the second row
        (lambda z, x: [P(z >= 2) <= 0.01], True),
        (lambda z, x: [P(z >= 2) <= 1], True),
        (lambda z, x: [P(z >= 2) - P(z <= 1) <= 0], True),
        (lambda z, x: [cp.abs(P(z >= 2) - 0.5) <= 0.1], True),
        (lambda z, x: [P(z >= 2) <= 0, cp.FiniteSet(z, [0, 1, 5])], True),
    ],
)
def test_a_probability_held_at_0_or_1_makes_a_relaxation(bound, exact):
    adversary = adv.Adversary(lambda z, x: [*bound(z, x), E(z) <= 10, z >= 0])
    derivation = adv.derive(cp.sum, adversary, [[0.5], [0.0]])
    assert derivation.exact == exact
    assert ("(1) holds a probability at 0 or 1" in " ".join(str(derivation).split())) != exact


def test_the_programs_keep_the_values_that_they_were_derived_at():
    x, weights, level = np.array(ROWS), cp.Parameter(2, value=[2, 1]), cp.Parameter(value=2)
    hinge = adv.derive(adv.hinge(weights, LABELS), adv.Wasserstein(0.3), x)
    square = adv.derive(lambda z: cp.square(level - z), adv.MeanSquare(1), 0)
    x *= 5
    weights.value, level.value = np.zeros(2), 0
    assert optima(hinge) == pytest.approx([1.004154, 1.004154], abs=ACCURACY)
    assert optima(square) == pytest.approx([5, 5], abs=ACCURACY)


def test_a_finite_support_is_cut_by_the_other_conditions():
    grid = spec(lambda u, z: [cp.FiniteSet(z, [-1, 0, 1]), z[0] + z[1] <= 1, P(z[1] == 0) >= 0.5])
    expected = adv.worst_case(HINGE, grid, POINT).value
    assert optima(adv.derive(HINGE, grid, POINT)) == pytest.approx(2 * [expected], abs=ACCURACY)


@pytest.mark.parametrize(
    "loss, constraints, reason",
    [
        (HINGE, lambda u, z: [E(cp.norm(u)) >= 0.2], "not convex where it stands"),
        (HINGE, lambda u, z: [E(u[0] ** 3) == 0.1], "polynomial in several coordinates"),
        (HINGE, lambda u, z: [cp.norm(E(u)) >= 0.2], "not convex in the expectations"),
        (HINGE, lambda u, z: [z + np.inf >= 0], "infinite number only as the whole side"),
        (adv.probability(lambda z: [z <= [0, np.inf]]), lambda u, z: [], "bound in a region"),
        (HINGE, lambda u, z: [z >= np.inf], "no point meets"),
        (HINGE, lambda u, z: [cp.FiniteSet(z, np.arange(99))], "too many to list"),
        (lambda z: (1 - cp.Variable(2) @ z) ** 2, lambda u, z: [], "inside a power"),
        (adv.hinge(cp.Variable(2, integer=True), 1), lambda u, z: [], "declared integer"),
        (adv.hinge(cp.Parameter(2), 1), lambda u, z: [], "has no value"),
    ],
)
def test_what_cannot_be_derived_is_refused_with_the_reason(loss, constraints, reason):
    with pytest.raises(adv.SpecError, match=reason):
        adv.derive(loss, spec(constraints), POINT)


def test_an_unknown_form_is_refused():
    with pytest.raises(adv.SpecError, match='"cone" and "lmi"'):
        adv.derive(HINGE, adv.MeanNorm(0.1), POINT, form="auto")
