"""The classical SVM, from its primal to its dual and back.

The primal works on the features ``φ(x)``, and the dual only on the kernel ``(1 + x·x')²``.
"""

from types import SimpleNamespace

import cvxpy as cp
import numpy as np
from derivation.by_hand import close, optimum
from hypothesis import given
from hypothesis import strategies as st

import advsvm as adv
from advsvm.testing import arrays, numbers

N = 6
points, costs = arrays((N, 2), -1, 1), numbers(0.1, 5)
labels = st.integers(1, N - 1).map(lambda positives: np.where(np.arange(N) < positives, 1.0, -1.0))


def phi(X):
    u, v = X.T
    return np.c_[np.ones(len(X)), u * u, v * v, np.sqrt(2) * np.c_[u, v, u * v]]


def kernel(X):
    return (1 + X @ X.T) ** 2


def primal_value(X, y, C, theta, b):
    return C * np.maximum(1 - y * (phi(X) @ theta + b), 0).sum() + theta @ theta / 2


def dual_value(X, y, alpha):
    return alpha.sum() - (alpha * y) @ kernel(X) @ (alpha * y) / 2


def solve_primal(X, y, C):
    theta, b, loss = cp.Variable(6), cp.Variable(), cp.Variable(len(y))
    constraints = [loss >= 0, loss >= 1 - cp.multiply(y, phi(X) @ theta + b)]
    value = optimum(cp.Problem(cp.Minimize(C * sum(loss) + cp.sum_squares(theta) / 2), constraints))
    margins = y * (phi(X) @ theta.value + b.value)
    return SimpleNamespace(value=value, theta=theta.value, loss=loss.value, margins=margins)


def solve_dual(X, y, C):
    alpha = cp.Variable(len(y))
    objective = sum(alpha) - cp.quad_form(alpha, np.outer(y, y) * kernel(X), assume_PSD=True) / 2
    optimum(cp.Problem(cp.Maximize(objective), [alpha >= 0, alpha <= C, y @ alpha == 0]))
    return alpha.value


@given(points)
def test_step_1_the_kernel_is_the_inner_product_of_the_features(X):
    assert phi(X) @ phi(X).T == close(kernel(X))


@given(points, labels, costs, arrays(6), numbers(), arrays(N, 0, 1))
def test_step_2_weak_duality_the_gap_is_a_sum_of_terms_that_cannot_be_negative(
    X, y, C, theta, b, u
):
    lighter = min(u[y > 0].sum(), u[y < 0].sum())
    alpha = C * u * lighter / np.maximum((y[:, None] == y) @ u, 1e-9)  # in its box, and balanced
    shortfall = 1 - y * (phi(X) @ theta + b)
    loss, error = np.maximum(shortfall, 0), theta - (alpha * y) @ phi(X)
    terms = np.r_[(C - alpha) * loss, alpha * (loss - shortfall), error @ error / 2]
    assert terms.min() >= -1e-12
    assert primal_value(X, y, C, theta, b) - dual_value(X, y, alpha) == close(terms.sum())


@given(points, labels, costs)
def test_step_3_strong_duality_the_gap_closes(X, y, C):
    assert solve_primal(X, y, C).value == close(dual_value(X, y, solve_dual(X, y, C)))


@given(points, labels, costs)
def test_step_4_complementary_slackness_each_term_is_then_0(X, y, C):
    primal, alpha = solve_primal(X, y, C), solve_dual(X, y, C)
    assert (C - alpha) * primal.loss == close(0)
    assert alpha * (primal.loss - 1 + primal.margins) == close(0)


@given(points, labels, costs)
def test_step_5_theta_is_the_sum_of_alpha_y_phi(X, y, C):
    """The gap holds the square of this error, so it is known to the root of a solver's accuracy."""
    assert solve_primal(X, y, C).theta == close((solve_dual(X, y, C) * y) @ phi(X), tol=1e-4)


@given(points, labels, costs)
def test_step_6_the_intercept_is_selected_among_the_kinks(X, y, C):
    primal, positives = solve_primal(X, y, C), (y > 0).sum()
    kinks = np.sort(y - phi(X) @ primal.theta)
    for b in kinks[positives - 1], kinks[positives]:
        assert primal_value(X, y, C, primal.theta, b) == close(primal.value)


@given(points, labels, costs)
def test_step_7_deleting_rows_that_are_not_support_vectors_leaves_theta(X, y, C):
    support = solve_dual(X, y, C) > 1e-7
    assert solve_primal(X[support], y[support], C).theta == close(
        solve_primal(X, y, C).theta, tol=1e-4
    )


@given(points, labels, costs)
def test_the_package_agrees(X, y, C):
    primal = solve_primal(X, y, C)
    options = {"kernel": "poly", "degree": 2, "gamma": 1.0, "coef0": 1.0}
    model = adv.ClassicalSVC(C, **options).fit(X, y)
    assert model.dual_coef_[0] @ phi(model.support_vectors_) == close(primal.theta, tol=1e-4)
    assert 1 / model.margin_ == close(np.linalg.norm(primal.theta), tol=1e-4)
    certificate = adv.check_dual(*adv.svm_programs(X, y, C, **options))
    assert certificate.ok and certificate.upper == close(primal.value)
