"""Under ``E δ = 0`` and ``E‖δ‖_p = σ``, the worst case is ``loss(x) + σr``.

Here ``r`` is the radius of the smallest ball round the slopes, in the dual norm ``q``. The tests
bound the worst case from above, reach that bound with a family of distributions, and find ``r``.
"""

from itertools import combinations, product

import cvxpy as cp
import numpy as np
import pytest
from derivation.by_hand import cases, close, enclosing_ball, expected_loss, hinge_pieces, optimum
from hypothesis import assume, given
from numpy.linalg import norm
from scipy.optimize import linprog

import advsvm as adv
from advsvm.testing import arrays, check_formula, numbers

each_norm = pytest.mark.parametrize("p, q", [(1, np.inf), (2, 2), (np.inf, 1)])
sigmas = numbers(0.1, 3)


def pushes(A, p):
    """Moves ``Z[k]`` that sum to 0, have total length 1, and gain the most along the slopes."""
    Z = cp.Variable(A.shape)
    constraints = [cp.sum(Z, axis=0) == 0, sum(cp.norm(z, p) for z in Z) <= 1]
    optimum(cp.Problem(cp.Maximize(cp.vdot(A, Z)), constraints))
    return Z.value


def limit_family(A, x, sigma, p, gamma):
    """Mass ``1 - γ`` stays at ``x``, and mass ``γλ_k`` goes a distance ``σ/γ`` along ``Z[k]``."""
    Z = pushes(A, p)
    Z = Z[Z.any(axis=1)]
    shares = norm(Z, p, axis=1)
    points = np.vstack([x, x + sigma / gamma * Z / shares[:, None]])
    return points, np.r_[1 - gamma, gamma * shares / shares.sum()]


@each_norm
@given(cases(dimensions=2), arrays((4, 2)), arrays(2))
def test_step_1_any_centre_bounds_every_distribution(p, q, case, moves, centre):
    """By Hölder, ``a_k·δ <= centre·δ + ‖a_k - centre‖_q ‖δ‖_p``, and the middle has mean 0."""
    A, b, x = case
    moves = moves - moves.mean(axis=0)
    sigma = norm(moves, p, axis=1).mean()
    bound = max(A @ x + b) + sigma * norm(A - centre, q, axis=1).max()
    assert expected_loss(A, b, x + moves, np.full(4, 1 / 4)) <= bound + 1e-9


@each_norm
@given(cases())
def test_step_2_balanced_pushes_gain_exactly_the_radius(p, q, case):
    """The two programs are each other's duals."""
    A = case[0]
    assert np.vdot(A, pushes(A, p)) == close(enclosing_ball(A, q)[1])


@given(cases(pieces=(2, 3, 4)))
def test_step_3_euclidean_pushes_point_from_the_centre_to_the_slopes_on_the_ball(case):
    A = case[0]
    centre, radius, shares = enclosing_ball(A, 2)
    assume(radius > 1e-3)
    Z = shares[:, None] * (A - centre) / radius
    assert Z.sum(axis=0) == close(0, tol=1e-4)
    assert norm(Z, axis=1).sum() == close(1)
    assert np.vdot(A - centre, Z) == close(radius)


@each_norm
@given(cases(pieces=(2, 3, 4)), sigmas, numbers(0.01, 1))
def test_step_4_the_limit_family_is_feasible_for_every_gamma(p, q, case, sigma, gamma):
    A, _, x = case
    assume(np.ptp(A, axis=0).any())
    points, weights = limit_family(A, x, sigma, p, gamma)
    assert weights.min() >= 0 and weights.sum() == close(1)
    assert weights @ points == close(x)
    assert weights @ norm(points - x, p, axis=1) == close(sigma)


@each_norm
@given(cases(pieces=(2, 3, 4)), sigmas)
def test_step_5_its_loss_reaches_the_bound_as_gamma_goes_to_0(p, q, case, sigma):
    """Only the mass ``γ`` that moves gives anything up, and at most the spread of the scores."""
    A, b, x = case
    assume(np.ptp(A, axis=0).any())
    bound = max(A @ x + b) + sigma * enclosing_ball(A, q)[1]
    for gamma in (1e-1, 1e-6):
        loss = expected_loss(A, b, *limit_family(A, x, sigma, p, gamma))
        assert loss == close(np.clip(loss, bound - gamma * np.ptp(A @ x + b), bound))


@given(cases())
def test_step_6_for_p_1_the_radius_is_half_the_widest_coordinate(case):
    A = case[0]
    assert enclosing_ball(A, np.inf)[1] == close(np.ptp(A, axis=0).max() / 2)


@given(cases())
def test_step_6_for_p_2_the_centre_is_the_circumcentre_of_some_slopes(case):
    A = case[0]

    def circumcentre(first, *others):
        edges = np.reshape(others, (-1, len(first))) - first
        return first + np.linalg.pinv(2 * edges) @ (edges**2).sum(axis=1)

    centres = [circumcentre(*some) for n in range(len(A)) for some in combinations(A, n + 1)]
    assert enclosing_ball(A, 2)[1] == close(min(norm(A - c, axis=1).max() for c in centres))


@given(cases())
def test_step_6_for_p_inf_the_radius_is_a_linear_program_over_signs(case):
    A = case[0]
    signs = np.array(list(product([-1, 1], repeat=A.shape[1])))
    rows = np.c_[signs, np.ones(len(signs))]  # s·centre + r >= s·a_k for all s and k
    least = linprog(np.eye(rows.shape[1])[-1], -rows, -(A @ signs.T).max(0), bounds=(None, None))
    assert enclosing_ball(A, 1)[1] == close(least.fun)


@each_norm
@given(arrays((2, 3)))
def test_step_7_with_two_classes_the_adversary_is_the_svms_regulariser(p, q, W):
    assert enclosing_ball(hinge_pieces(W, 0)[0], q)[1] == close(norm(W[0] - W[1], q) / 2)


@each_norm
def test_the_package_agrees(p, q):
    def formula(A, b, x):
        return max(A @ x + b) + 0.3 * enclosing_ball(A, q)[1]

    check_formula(formula, adv.MeanNorm(0.3, p), max_examples=25)
