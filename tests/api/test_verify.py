"""``verify`` says what a user's own distribution and multipliers prove, and no more."""

import copy

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Distribution, E

W = np.array([(1.0, 0), (-1, 1), (0, -2)])
X = np.array([(0.5, 0.2), (0, 1), (-1, 0.3)])
TAIL = adv.probability(lambda z: [z[0] + z[1] >= 1.5])

# Scarf's bound at x = 0 is 1.5. It has the atoms GUESS, and the multipliers PRICES.
SCARF = (lambda z: cp.pos(1 - z), adv.MeanSquare(3))
GUESS, PRICES = Distribution([-1, 3], [0.75, 0.25]), [-0.75, 0.125]


def exactly(value):
    return pytest.approx(value, rel=1e-7)


# ---- A result's own evidence ----

ADVERSARIES = {
    "variance": adv.MeanSquare(0.3),
    "mean length": adv.MeanNorm(0.3, p=1),
    "covariance": adv.Covariance([[0.2, 0.05], [0.05, 0.1]]),
    "variance in a box": adv.MeanSquare(0.3) & adv.Box(-1, 1),
    "Wasserstein": adv.Wasserstein(0.3),
    "ball": adv.Ball(0.6),
    "raw moments, reversed": adv.Adversary(
        lambda z, x: [x == E(z), cp.sum_squares(x) + 0.3 >= E(cp.sum_squares(z))]
    ),
    "a frozen coordinate": adv.Adversary(
        lambda z, x: [E(z) == x, E(cp.square(z - x)) <= np.array([0.3, 0])]
    ),
    "an uncertain mean": adv.Adversary(
        lambda z, x: [cp.norm(E(z) - x) <= 0.1, E(cp.sum_squares(z - x)) <= 0.3]
    ),
    "exponential": adv.Adversary(lambda z, x: [E(z) == x, E(cp.exp(cp.abs(z - x))) <= 1.5]),
}
LOSSES = {
    "a point": (adv.multiclass_hinge(W, 0), X[0]),
    "rows": (adv.multiclass_hinge(W, [0, 1, 2]), X),
    "a probability on rows": (TAIL, X),
}


@pytest.mark.parametrize("adversary", ADVERSARIES)
@pytest.mark.parametrize("case", LOSSES)
def test_the_evidence_of_a_result_proves_its_value(case, adversary):
    loss, x = LOSSES[case]
    problem = loss, ADVERSARIES[adversary], x
    result = adv.worst_case(*problem)
    distribution = result.distribution if x.ndim == 1 else result.distributions
    proof = adv.verify(*problem, distribution=distribution, multipliers=result.multipliers)
    assert proof.ok, proof.reason
    assert proof.upper >= result.certificate.lower and proof.lower <= result.value
    assert proof.upper == pytest.approx(result.value, abs=2e-6)


def test_row_data_and_one_multiplier_for_all_rows():
    """``|δ| <= (δ²/s + s) / 2`` for any ``s``, and ``s = 2`` gives ``σ/4 + 1``."""
    adversary = adv.Adversary(lambda z, x, row_data: [E(cp.sum_squares(z - x)) <= row_data])
    proof = adv.verify(
        lambda z: cp.abs(z[0]),
        adversary,
        np.zeros((2, 1)),
        distribution=[Distribution([2], [1]), Distribution([-4, 4], [0.5, 0.5])],
        multipliers=[0.25],
        row_data=[4, 16],
    )
    assert (proof.lower, proof.upper) == (exactly((2 + 4) / 2), exactly((2 + 5) / 2))


def test_a_probability_with_no_price_on_the_moments_is_at_most_one():
    adversary = adv.Adversary(lambda z, x: [E(cp.log_sum_exp(cp.hstack([z, -z]))) <= 3])
    proof = adv.verify(
        TAIL, adversary, [0, 0], distribution=Distribution([(1, 1)], [1]), multipliers=[0]
    )
    assert proof.ok and proof.upper == exactly(1)


# ---- Evidence is used as given ----


def test_poor_evidence_earns_its_own_bounds_and_is_not_improved():
    """The multipliers earn ``3α + max_k [b_k + (a_k - β)² / 4α]``, which is 0.75 + 1.25."""
    poor = Distribution([-1.5, 1.5], [0.5, 0.5])
    proof = adv.verify(*SCARF, 0, distribution=poor, multipliers=[-0.5, 0.25])
    assert (proof.lower, proof.upper) == (exactly(1.25), exactly(2))
    assert not proof.ok and "not optimal" in proof.reason


@pytest.mark.parametrize("beta, alpha", [(0, 1), (-0.5, 1e-9), (1e8, 1e8), (3, 0.01)])
def test_any_feasible_multipliers_earn_their_lagrangian(beta, alpha):
    bound = 3 * alpha + max(beta**2 / (4 * alpha), 1 + (1 + beta) ** 2 / (4 * alpha))
    assert adv.verify(*SCARF, 0, multipliers=[beta, alpha]).upper == exactly(bound)


def test_the_multipliers_of_the_support_are_found():
    """With no price on the moments, the bound is the largest loss in the box."""
    loss, adversary = SCARF
    proof = adv.verify(loss, adversary & adv.Box(-2, 2), 0, multipliers=[0, 0, None, None])
    assert proof.upper == exactly(3)


def test_the_evidence_is_left_as_it_was():
    problem = adv.multiclass_hinge(W, 0), ADVERSARIES["covariance"], X[0]
    distribution = Distribution(X[0] + [(0.1, 0), (-0.1, 0), (9, 9)], [0.5, 0.5, 0])
    multipliers = [np.array([np.nan, 1]), np.array([[2.0, 1], [0, 2]])]
    before = copy.deepcopy([distribution.points, distribution.weights, *multipliers])
    proof = adv.verify(*problem, distribution=distribution, multipliers=multipliers)
    assert np.isfinite(proof.gap)
    np.testing.assert_equal([distribution.points, distribution.weights, *multipliers], before)


# ---- Missing and infeasible evidence ----


def test_missing_evidence_leaves_its_side_infinite():
    below = adv.verify(*SCARF, 0, distribution=GUESS)
    assert (below.lower, below.upper, below.ok) == (exactly(1.5), np.inf, False)
    assert "No multipliers" in below.reason and "No distribution" not in below.reason
    above = adv.verify(*SCARF, 0, multipliers=PRICES)
    assert (above.lower, above.upper, above.ok) == (-np.inf, exactly(1.5), False)
    assert "No distribution" in above.reason and "No multipliers" not in above.reason


@pytest.mark.parametrize(
    "points, weights, reason",
    [
        ([-1, 2], [0.75, 0.25], "violates E(xbar) == x by 0.25"),
        ([-1.5, 4.5], [0.75, 0.25], "violates E(sum_squares(xbar - x)) <= 3.0 by 3.75"),
        ([-1, 3], [0.7, 0.25], "add up to 0.95"),
        ([-1, 3], [0, 0], "add up to 0,"),
        ([-1, 0, 1], [-0.5, 2, -0.5], "negative weight"),
        ([-2 - 1e-12, 1 + 5e-13], [1 / 3, 2 / 3], "violates -2.0 <= xbar by 1e-12"),
    ],
)
def test_an_infeasible_distribution_proves_nothing(points, weights, reason):
    loss, adversary = SCARF
    proof = adv.verify(
        loss,
        adversary & adv.Box(-2, 5),
        0,
        distribution=Distribution(points, weights),
        multipliers=[*PRICES, None, None],
    )
    assert (proof.lower, proof.upper, proof.ok) == (-np.inf, exactly(1.5), False)
    assert reason in proof.reason


@pytest.mark.parametrize(
    "adversary, multipliers, reason",
    [
        (adv.MeanSquare(3), [-0.75, -0.125], "must be positive or zero"),
        (adv.MeanSquare(3), [0, 0], "infeasible"),
        (adv.MeanSquare(3), [-0.5, 0], "infeasible"),
        (adv.MeanNorm(3), [-0.5, 0.4999], "infeasible"),
        (adv.Wasserstein(3), [0.9], "infeasible"),
        (adv.Adversary(lambda z, x: [E(z) >= 0, E(z**2) <= 3]), [1, 1], "negative or zero"),
    ],
)
def test_infeasible_multipliers_prove_nothing(adversary, multipliers, reason):
    """The moments alone would give a finite bound, but it would not be that of the evidence."""
    proof = adv.verify(SCARF[0], adversary, 0, distribution=GUESS, multipliers=multipliers)
    assert (proof.lower, proof.upper, proof.ok) == (exactly(1.5), np.inf, False)
    assert reason in proof.reason


def test_a_matrix_multiplier_must_be_semidefinite():
    problem = adv.hinge([1, 2], +1), adv.Covariance(np.eye(2)), X[0]
    proof = adv.verify(*problem, multipliers=[[0, 0], [[1, 2], [2, 1]]])
    assert proof.upper == np.inf and "positive semidefinite" in proof.reason


def test_the_row_at_fault_is_named():
    proof = adv.verify(
        *SCARF,
        np.zeros((4, 1)),
        distribution=[GUESS, None, GUESS, GUESS],
        multipliers=[[-0.75], [0.125, 0.125, 0, 0.125]],
    )
    assert (proof.lower, proof.upper) == (-np.inf, np.inf)
    assert "No distribution was given on row 1" in proof.reason
    assert "infeasible on row 2" in proof.reason


# ---- Layouts ----


@pytest.mark.parametrize(
    "evidence, message",
    [
        ({"multipliers": [[0, 0], 1]}, "a list with 4 entries, one for each of: E"),
        ({"multipliers": np.array(1.0)}, "a list with 4 entries"),
        ({"multipliers": [None, 1, None, None]}, "needs a multiplier"),
        ({"multipliers": [[0, 0], 1, 0, None]}, "Put None in its place"),
        ({"multipliers": [[0, 0, 0], 1, None, None]}, r"shape \(3,\), but needs \(3, 2\)"),
        ({"multipliers": [[0, 0], np.inf, None, None]}, "an infinite value"),
        ({"distribution": ([0, 0], [1])}, r"must be a Distribution\(points, weights\)"),
        ({"distribution": Distribution([(0, 0)], [1])}, "for each row of x: 3, not 1"),
        ({"distribution": [GUESS] * 3}, r"Give them the shape \(m, 2\)"),
    ],
)
def test_a_bad_layout_is_explained(evidence, message):
    with pytest.raises(adv.SpecError, match=message):
        adv.verify(TAIL, ADVERSARIES["variance in a box"], X, **evidence)


@pytest.mark.parametrize(
    "points, weights, message",
    [
        ([1, 2, 3], [0.5, 0.5], "one row and one mass for each point"),
        ([1, 2], [[0.5, 0.5]], "one row and one mass for each point"),
        ([1, np.nan], [0.5, 0.5], "points contains NaN"),
        ([], [], "points is empty"),
    ],
)
def test_a_distribution_checks_its_arrays(points, weights, message):
    with pytest.raises(adv.SpecError, match=message):
        Distribution(points, weights)


def test_a_distribution_keeps_a_copy_and_is_the_type_of_a_result():
    points = np.array([-1.0, 3])
    distribution = Distribution(points, [0.75, 0.25])
    points[:] = 0
    assert distribution.points.tolist() == [[-1], [3]]
    assert type(adv.worst_case(*SCARF, 0).distribution) is Distribution


# ---- The paper's own evidence, at x = (0.5, 0.2) with σ = 0.3 ----

SIGMA, x = 0.3, X[0]
MULTICLASS = adv.multiclass_hinge(W, 0)


def limit_family(gamma):
    """The smallest ball round the rows of W has the last two as a diameter."""
    direction = (W[1] - W[2]) / np.linalg.norm(W[1] - W[2])
    points = x + SIGMA / gamma * np.outer([0, 1, -1], direction)
    return Distribution(points, [1 - gamma, gamma / 2, gamma / 2])


@pytest.mark.parametrize("gamma", [1e-2, 1e-4, 1e-7])
def test_the_limit_family_closes_on_the_enclosing_ball(gamma):
    """Theorem 3.1: the pieces at x are 0, 0.2 and 0.1, and the worst case is ``0.2 + σr``."""
    centre, radius = (W[1] + W[2]) / 2, np.sqrt(10) / 2
    proof = adv.verify(
        MULTICLASS,
        adv.MeanNorm(SIGMA),
        x,
        distribution=limit_family(gamma),
        multipliers=[centre - W[0], radius],
    )
    assert proof.upper == exactly(0.6743416)
    assert proof.lower == pytest.approx(0.2 + SIGMA * radius - gamma * (0.2 - 0.1) / 2, rel=1e-12)
    assert proof.ok == (gamma == 1e-7)


def test_alpha_and_beta_prove_the_closed_form_for_two_classes():
    """Theorems 3.5 and 3.6. The quadratic ``α‖z‖² + β·z + γ`` touches the hinge at both atoms."""
    w = np.array([1.0, 2])
    h = 1 - w @ x
    root = np.sqrt(SIGMA * w @ w + h**2)
    p = (1 + h / root) / 2
    alpha = w @ w / (4 * root)
    beta = -p * w - 2 * alpha * x
    gamma = beta @ beta / (4 * alpha)
    atoms = np.array([-beta - w, -beta]) / (2 * alpha)
    adversary = adv.Adversary(
        lambda z, x: [E(z) == x, E(cp.sum_squares(z)) == SIGMA + cp.sum_squares(x)]
    )
    proof = adv.verify(
        adv.hinge(w, +1),
        adversary,
        x,
        distribution=Distribution(atoms, [p, 1 - p]),
        multipliers=[beta, alpha],
    )
    assert proof.ok
    assert proof.lower == exactly(0.6644103)
    assert proof.upper == exactly(alpha * (SIGMA + x @ x) + beta @ x + gamma)
