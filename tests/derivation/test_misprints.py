"""Misprints in the sources, each shown false by a counterexample beside its correction.

The sources are Livni, Crammer and Globerson, "A Simple Geometric Interpretation of SVM using
Stochastic Adversaries" (AISTATS 2012) with its supplement, and Gordon and Ravikumar's lecture
"Duality" (CMU 10-701).
"""

import cvxpy as cp
import numpy as np
from derivation.by_hand import (
    close,
    enclosing_ball,
    expected_loss,
    hinge_pieces,
    lmi_program,
    optimum,
    theorem_3_6,
)
from scipy.optimize import linprog

w, x, sigma = np.array([1.0, 2.0]), np.array([0.5, 0.2]), 0.3


def test_supplement_b2_w_is_the_difference_of_the_two_classes_weights():
    """Printed: ``½w₁ = -½w₋₁ = w``. Right: ``w₁ = -w₋₁ = w/2``."""

    def worst_case(w_1):
        return optimum(lmi_program(*hinge_pieces(np.array([w_1, -w_1]), 0), x, sigma))

    closed_form = theorem_3_6(w, 1 - w @ x, sigma)
    assert worst_case(w / 2) == close(closed_form)
    assert worst_case(2 * w) > closed_form + 0.5


def test_supplement_b2_half_the_squared_norm_is_subtracted():
    """Printed: ``yβ·w = -2α + ½‖w‖²``. Right: ``-2α - ½‖w‖²``. Here ``y = 1``."""
    program = lmi_program(np.array([0 * w, -w]), np.array([0, 1]), x, sigma)
    optimum(program)
    alpha, beta = program.var_dict["alpha"].value, program.var_dict["beta"].value
    assert beta @ w == close(-2 * alpha - w @ w / 2)
    assert beta @ w < -2 * alpha + w @ w / 2 - 4


def test_supplement_a_the_limit_has_the_radius_and_not_the_labels_norm():
    """Printed: ``ℓ + σ‖w_y‖``. Right: ``ℓ + σr``. Here ``w_y = 0`` is the ball's centre."""
    W = np.array([[0.0], [1.0], [-1.0]])
    A, b = hinge_pieces(W, 0)
    reached = expected_loss(A, b, np.array([[-sigma], [sigma]]), np.array([0.5, 0.5]))
    at_x = b.max()
    assert reached == close(at_x + sigma * enclosing_ball(W, 2)[1])
    assert reached > at_x + sigma * np.linalg.norm(W[0]) + 0.2


def test_supplement_a_a_point_on_the_ball_may_have_no_weight():
    """Printed: ``λ_k ≠ 0`` if and only if ``‖w_k‖ = r``. Right: only if."""
    W = np.array([[1.0, 0], [-1, 0], [0, 1]])
    assert np.linalg.norm(W, axis=1) == close(enclosing_ball(W, 2)[1])
    most = linprog([0, 0, -1], A_eq=np.vstack([W.T, np.ones(3)]), b_eq=[0, 0, 1])
    assert most.x == close([0.5, 0.5, 0])


def test_theorem_3_5_each_example_has_its_own_alpha():
    """Printed: one ``α``. That lets the examples pool their budgets, and overstates the loss."""
    X, pieces = np.array([x, 5 * x]), (np.array([0 * w, -w]), np.array([0, 1]))

    def total(alphas):
        first, second = (lmi_program(*pieces, row, sigma, a) for row, a in zip(X, alphas))
        return optimum(first + second)

    truth = theorem_3_6(w, 1 - X @ w, sigma).sum()
    assert total([cp.Variable(), cp.Variable()]) == close(truth)
    assert total([cp.Variable()] * 2) > truth + 0.1


def test_lecture_a_maximisation_is_max_min():
    """Printed: ``min_{x,y} max_a``. Right: ``max_{x,y} min_a``, for 6x + 8y on the unit disc."""
    u, v, a = np.meshgrid(*[np.linspace(-2, 2, 41)] * 2, np.arange(101), indexing="ij")
    lagrangian = 6 * u + 8 * v + a * (1 - u**2 - v**2)
    assert lagrangian.min(axis=2).max() == close(10)
    assert lagrangian.max(axis=2).min() == close(-28)  # a corner of the grid, outside the disc
