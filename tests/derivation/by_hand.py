"""The programs of the derivations, written out in plain CVXPY.

A loss is ``max_k A[k] @ xbar + b[k]``, the nominal point is ``x``, and ``δ = xbar - x``.
"""

import warnings

import cvxpy as cp
import numpy as np
import pytest

from advsvm.testing import instances


def cases(**sizes):
    """Draw ``A, b, x`` of about unit size, since the programs here do not rescale themselves."""

    def shrunk(case):
        A, b, x = case
        return A / (np.abs(A).max() or 1), b / max(1, np.abs(b).max() / 3), x

    return instances(**sizes, x_range=(-3, 3)).map(shrunk)


def optimum(problem):
    """The optimal value. A solver that stalls short of this accuracy still gives its last one."""
    accuracy = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-10)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return problem.solve(solver="CLARABEL", accept_unknown=True, **accuracy)


def close(value, tol=1e-6):
    return pytest.approx(value, rel=tol, abs=tol)


def expected_loss(A, b, points, weights):
    return weights @ (points @ A.T + b).max(axis=1)


def hinge_pieces(W, y):
    """The multiclass hinge of an example with label ``y``."""
    return W - W[y], 1 - np.eye(len(W))[y]


def enclosing_ball(A, q):
    """The centre and radius of the smallest ball round the slopes, and its multipliers."""
    centre, radius = cp.Variable(A.shape[1]), cp.Variable()
    inside = cp.hstack([cp.norm(a - centre, q) for a in A]) <= radius
    optimum(cp.Problem(cp.Minimize(radius), [inside]))
    return centre.value, float(radius.value), inside.dual_value


def block(top_left, column, corner):
    """The symmetric matrix ``[[top_left, column], [columnᵀ, corner]]``."""
    column = cp.reshape(column, (-1, 1), order="C")
    return cp.bmat([[top_left, column], [column.T, cp.reshape(corner, (1, 1), order="C")]])


def lmi_program(A, b, x, sigma, alpha=None):
    """Theorem 3.5: the least mean of a quadratic ``α‖z‖² + β·z + γ`` above every piece."""
    alpha = cp.Variable(name="alpha") if alpha is None else alpha
    beta, gamma = cp.Variable(len(x), name="beta"), cp.Variable(name="gamma")
    above = [block(alpha * np.eye(len(x)), (beta - a) / 2, gamma - c) >> 0 for a, c in zip(A, b)]
    return cp.Problem(cp.Minimize(alpha * (sigma + x @ x) + beta @ x + gamma), above)


def theorem_3_6(w, h, sigma):
    """The worst-case hinge of two classes, where ``h = 1 - y w·x``."""
    return (np.sqrt(sigma * (w @ w) + h**2) + h) / 2
