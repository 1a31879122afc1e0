"""Theorems 3.5 and 3.6: the worst case under ``E δ = 0`` and ``E‖δ‖² = σ``.

A quadratic ``α‖z‖² + β·z + γ`` has the same mean under every such distribution, so one that lies
above the loss bounds the worst case. Each test takes one step from there to a closed form.
"""

import cvxpy as cp
import numpy as np
import pytest
from derivation.by_hand import (
    block,
    cases,
    close,
    expected_loss,
    lmi_program,
    optimum,
    theorem_3_6,
)
from hypothesis import assume, example, given
from hypothesis import strategies as st

import advsvm as adv
from advsvm.testing import arrays, check_formula, numbers

sigmas, labels = numbers(0.1, 3), st.sampled_from([-1, 1])


def cone_program(A, b, x, sigma):
    """After the Schur complement, with the origin moved to ``x``."""
    alpha, beta, gamma = cp.Variable(), cp.Variable(len(x)), cp.Variable()
    above = [cp.quad_over_lin(beta - a, 4 * alpha) <= gamma - s for a, s in zip(A, A @ x + b)]
    return cp.Problem(cp.Minimize(alpha * sigma + gamma), above)


def block_program(A, b, x, sigma):
    """The LMI's dual: the mass ``p``, first moment ``m`` and second moment ``S`` on each piece."""
    p, m = cp.Variable(len(A), name="p"), cp.Variable(A.shape, name="m")
    S = [cp.Variable((len(x), len(x)), symmetric=True) for _ in A]
    moments = [cp.sum(p) == 1, cp.sum(m, axis=0) == x, cp.trace(sum(S)) == sigma + x @ x]
    blocks = [block(S[k], m[k], p[k]) >> 0 for k in range(len(A))]
    return cp.Problem(cp.Maximize(cp.vdot(A, m) + b @ p), moments + blocks)


def simplex_program(A, b, x, sigma):
    """The largest ``p·s + sqrt(σV)``, where ``V`` is the variance of the slopes under ``p``."""
    p, root = cp.Variable(len(A), nonneg=True, name="p"), cp.Variable()
    unit = np.ptp(A, axis=0).max()
    slopes = (A - A[0]) / (unit or 1)
    variance = p @ (slopes**2).sum(axis=1) - cp.sum_squares(p @ slopes)
    objective = cp.Maximize(p @ (A @ x + b) + np.sqrt(sigma) * unit * root)
    return cp.Problem(objective, [cp.sum(p) == 1, cp.square(root) <= variance])


def lmi(alpha, slope, height):
    """The matrix for one piece, where ``slope = β - a_k`` and ``height = γ - b_k``."""
    return block(alpha * np.eye(len(slope)), slope / 2, height).value


@given(cases(dimensions=2), arrays((4, 2)), numbers(0.1, 3), arrays(2))
def test_step_1_a_quadratic_above_every_piece_bounds_every_distribution(case, moves, alpha, beta):
    A, b, x = case
    moves = moves - moves.mean(axis=0)
    sigma = (moves**2).sum(axis=1).mean()
    gamma = max(b + ((A - beta) ** 2).sum(axis=1) / (4 * alpha))
    bound = alpha * (sigma + x @ x) + beta @ x + gamma
    assert expected_loss(A, b, x + moves, np.full(4, 1 / 4)) <= bound + 1e-9


@given(numbers(0, 3), arrays(2), numbers(), arrays(2))
@example(1, np.array([2, 0]), 1, np.array([-1, 0]))  # touching
def test_step_2_the_semi_infinite_constraint_is_the_lmi(alpha, slope, height, z):
    """The quadratic less the piece is ``(z, 1)ᵀ M (z, 1)``, so an eigenvector finds any dip."""

    def excess(z):
        return alpha * (z @ z) + slope @ z + height

    M = lmi(alpha, slope, height)
    assert excess(z) == close(np.r_[z, 1] @ M @ np.r_[z, 1])
    values, vectors = np.linalg.eigh(M)
    if values[0] >= -1e-12:
        assert excess(z) >= -1e-9
    else:
        assert excess(vectors[:-1, 0] / vectors[-1, 0]) < 0


@given(numbers(0, 3), arrays(2), numbers())
@example(1, np.array([2, 0]), 1)
@example(0, np.zeros(2), -1)
def test_step_3_the_lmi_is_its_schur_complement(alpha, slope, height):
    semidefinite = np.linalg.eigvalsh(lmi(alpha, slope, height))[0] >= -1e-12
    assert semidefinite == (height >= 0 and slope @ slope <= 4 * alpha * height + 1e-12)


@given(cases(), sigmas)
def test_step_3_so_second_order_cones_give_the_same_value(case, sigma):
    assert optimum(cone_program(*case, sigma)) == close(optimum(lmi_program(*case, sigma)))


@given(cases(), sigmas)
def test_step_4_the_dual_blocks_have_the_lmis_value(case, sigma):
    value = optimum(block_program(*case, sigma))
    assert value == close(optimum(lmi_program(*case, sigma)))


@given(cases(), sigmas)
def test_step_4_the_blocks_atoms_attain_it_within_the_budget(case, sigma):
    """Any budget that is left can be spent on a mean-preserving spread, which loses nothing."""
    A, b, x = case
    program = block_program(A, b, x, sigma)
    value = optimum(program)
    p, m = program.var_dict["p"].value, program.var_dict["m"].value
    weights, atoms = p[p > 0], m[p > 0] / p[p > 0, None]
    assert weights @ atoms == close(x)
    assert weights @ ((atoms - x) ** 2).sum(axis=1) <= sigma + 1e-5
    assert expected_loss(A, b, atoms, weights) == close(value)


@given(cases(dimensions=(4, 5), pieces=(2, 3, 4)), sigmas)
def test_step_5_only_the_span_of_the_slopes_differences_matters(case, sigma):
    A, b, x = case
    basis = np.linalg.qr((A[1:] - A[0]).T)[0]
    reduced = (A - A[0]) @ basis, A @ x + b, np.zeros(len(A) - 1)
    assert optimum(cone_program(*reduced, sigma)) == close(optimum(cone_program(*case, sigma)))


@given(cases(), sigmas)
def test_step_6_only_the_masses_are_left_to_choose(case, sigma):
    value = optimum(simplex_program(*case, sigma))
    assert value == close(optimum(cone_program(*case, sigma)))


@given(cases(pieces=3), sigmas, arrays(3, 0.1, 1))
def test_step_6_each_atom_moves_along_its_slope_less_the_mean_slope(case, sigma, masses):
    A, b, x = case
    assume(np.ptp(A, axis=0).any())
    p = masses / masses.sum()
    variance = p @ ((A[:, None] - A) ** 2).sum(axis=2) @ p / 2
    atoms = x + np.sqrt(sigma / variance) * (A - p @ A)
    assert p @ atoms == close(x)
    assert p @ ((atoms - x) ** 2).sum(axis=1) == close(sigma)
    assert p @ ((A * atoms).sum(axis=1) + b) == close(p @ (A @ x + b) + np.sqrt(sigma * variance))


@given(arrays(3), arrays(3), labels, sigmas)
def test_step_7_two_classes_give_theorem_3_6(w, x, y, sigma):
    pieces = np.array([0 * w, -y * w]), np.array([0, 1])
    assert optimum(lmi_program(*pieces, x, sigma)) == close(theorem_3_6(w, 1 - y * w @ x, sigma))


@given(arrays(3), numbers())
def test_step_8_as_sigma_goes_to_0_it_falls_to_the_hinge(w, h):
    sigma = 10.0 ** -np.arange(17)
    excess = theorem_3_6(w, h, sigma) - max(h, 0)
    assert (np.diff(excess) <= 0).all() and excess[-1] >= 0
    assert (excess <= np.sqrt(sigma * (w @ w)) / 2 + 1e-15).all()


@pytest.mark.parametrize("form", ["lmi", "cone", "reduced", "direct"])
def test_each_form_of_the_package_agrees(form):
    def formula(A, b, x):
        return optimum(simplex_program(A, b, x, 0.3))

    check_formula(formula, adv.MeanSquare(0.3), max_examples=20, form=form)
