"""The Wasserstein ball of either order."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
from estimators.stored_objects import STORED
from sklearn.base import clone

import advsvm as adv

X, Y = np.array([(1, 1), (0.5, -1), (-1, 0.5)]), np.array([1, 1, -1])


@pytest.mark.parametrize("p, dual_norm", [(1, 4), (2, 5), (np.inf, 7)])
def test_order_two_moves_a_linear_loss_by_the_radius(p, dual_norm):
    result = adv.worst_case(lambda z: 3 * z[0] + 4 * z[1], adv.Wasserstein(0.3, p, order=2), X)
    assert result.value == pytest.approx(np.mean(X @ [3, 4]) + 0.3 * dual_norm)


@pytest.mark.parametrize("unit", [1, 1e-5, 1e5])
def test_order_two_round_one_point_is_a_bound_on_its_second_moment(unit):
    """The mass ``r² / 4k²`` goes to twice the kink ``k``."""
    result = adv.worst_case(lambda z: cp.pos(z - 3 * unit), adv.Wasserstein(2 * unit, order=2), 0)
    assert result.value == pytest.approx(unit * 2**2 / (4 * 3))


def test_order_two_trains_as_its_dual_by_hand():
    w, price = cp.Variable(2), cp.Variable(nonneg=True)
    hinges = cp.pos(1 - cp.multiply(Y, X @ w) + cp.quad_over_lin(w, 4 * price))
    truth = cp.Problem(cp.Minimize(price * 0.3**2 + cp.mean(hinges))).solve()
    model = adv.RobustSVC(adv.Wasserstein(0.3, order=2), fit_intercept=False).fit(X, Y)
    assert model.certificate_.upper == pytest.approx(truth, abs=1e-6)
    with pytest.raises(adv.SpecError, match="Wasserstein of order 1"):
        adv.RobustLogisticRegression(adv.Wasserstein(0.3, order=2)).fit(X, Y)


def test_only_order_two_is_printed():
    assert repr(adv.Wasserstein(0.3)) == "Wasserstein(radius=0.3, p=2)"
    assert repr(adv.Wasserstein(0.3, 1, 2)) == "Wasserstein(radius=0.3, p=1, order=2)"


def test_a_ball_that_was_pickled_without_an_order_has_order_one():
    stored = pickle.loads((STORED / "0.1.0-adversaries.pickle").read_bytes())["Wasserstein"]
    assert (repr(stored), stored.order) == ("Wasserstein(radius=0.5, p=2)", 1)
    model = clone(adv.RobustSVC(stored))
    first = model.fit(X, Y).certificate_
    second = model.set_params(adversary__order=2).fit(X, Y).certificate_
    assert second.upper < first.lower  # it is the smaller ball


@pytest.mark.parametrize("order", [0, 3, 1.5, np.inf, "2", None, [1, 2]])
def test_another_order_is_refused(order):
    with pytest.raises(adv.SpecError, match="order must be 1 or 2"):
        adv.Wasserstein(0.3, order=order)


@pytest.mark.parametrize("p, value", [(1, 0.9333333), (2, 1.004154), (np.inf, 1.233333)])
def test_the_reduced_form_evaluates_what_it_compiles(p, value):
    loss, ball = adv.hinge([2, 1], Y), adv.Wasserstein(0.3, p)
    assert adv.worst_case(loss, ball, X, form="reduced").value == pytest.approx(value, abs=1e-6)
    assert adv.compile(loss, ball, X, form="reduced").solve().upper == pytest.approx(
        value, abs=1e-6
    )
