"""Adversaries as objects, losses as functions, and the structure that is read from a spec."""

import copy
import pickle

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Adversary, E
from advsvm.spec.recognition import NoFamily, recognise
from advsvm.spec.structure import rotation_invariant

M = np.array([[1.0, -2, 0], [0.5, 1, 3]])
PRICES = cp.Parameter(3, nonneg=True, value=np.array([1.0, 2, 5]))


def test_parameters_of_parts_can_be_set_and_a_refused_one_changes_nothing():
    both = adv.MeanNorm(0.1) & Adversary(lambda z, x, top: [z <= top], top=2)
    assert both.set_params(left__sigma=0.2, right__top=3).get_params()["left__sigma"] == 0.2
    with pytest.raises(adv.SpecError):
        both.set_params(right__top=4, left__sigma=-1)
    for twin in (both, copy.deepcopy(both), pickle.loads(pickle.dumps(both))):
        assert (twin.left.sigma, twin.right.top) == (0.2, 3) and "xbar <= 3" in str(twin)
    assert "xbar &lt;= 3" in both._repr_html_()


@pytest.mark.filterwarnings("ignore:You are solving a parameterized problem")
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: cp.sum(cp.pos(M @ z - 1)) + 2 * cp.abs(z[0]),
        lambda z: cp.sum(cp.max(cp.vstack([z, 2 * z - 1]), axis=0)) + cp.norm(z[0], 1),
        lambda z: cp.max(cp.norm1(cp.vstack([z, M[0] - z]), axis=1)),
        lambda z: PRICES @ cp.pos(z - 1) - PRICES[0] * cp.minimum(z[0], 1) / PRICES[1],
        lambda z: cp.max(M @ z) - cp.min(z) / 3,
        lambda z: cp.norm1(z - 1) + cp.norm_inf(M @ z),
        lambda z: cp.maximum(cp.abs(z[1]) + z[2], cp.neg(z[0]), 0.5),
        lambda z: np.array([1, 2]) @ cp.maximum(M @ z, z[:2]),
    ],
)
def test_a_function_expands_to_pieces_with_the_same_values(loss):
    X = np.random.default_rng(0).normal(size=(20, 3))
    programs = adv.compile(loss, adv.Ball(0), X, form="cone")  # the dual sees only the pieces
    assert programs.dual.solve() == pytest.approx(np.mean([loss(cp.Constant(x)).value for x in X]))


def test_variables_in_a_function_count_at_their_values():
    w, t = cp.Variable(3, value=np.array([1.0, -1, 2])), cp.Variable(value=0.5)
    found = adv.worst_case(lambda z: t + 4 * cp.pos(-w @ z - t), adv.MeanSquare(1), [0, 0, 0])
    assert found.value == pytest.approx(0.5 + 2 * (np.sqrt(6.25) - 0.5))


@pytest.mark.parametrize(
    "spec, kind, sigma",
    [
        (lambda z, x: [x == E(z), E(cp.norm(x - z)) == 2], "norm", 2),
        (lambda z, x: [E(z - x) == 0, E(cp.sum(cp.abs(z - x))) / 2 <= 1], "norm", 2),
        (lambda z, x: [E(z) == x, E(cp.norm(z - x) ** 2) <= 2], "square", 2),
        (lambda z, x: [cp.sum(E(cp.square(2 * (z - x)))) <= 2, E(z) == x], "square", 0.5),
        (lambda z, x: [E(cp.norm(z - x, 3), pooled=True) <= 2], "wasserstein", 2),
        (lambda z, x: [E(z) == x, E(cp.outer(z - x, z - x)) << np.eye(3)], "covariance", 1),
    ],
)
def test_a_hand_typed_spec_is_recognised(spec, kind, sigma):
    family = recognise(Adversary(spec), 3)
    assert (family.kind, family.sigma) == (kind, sigma)


@pytest.mark.parametrize(
    "spec",
    [
        lambda z, x: [E(z) == x, E(cp.norm(z)) <= 2],
        lambda z, x: [E(z) == 2 * x, E(cp.norm(z - x)) <= 2],
        lambda z, x: [E(z) <= x, E(cp.norm(z - x)) <= 2],
        lambda z, x: [E(z) == x, cp.norm(E(z - x)) <= 2],
        lambda z, x: [E(z) == x, E(cp.norm(z - x)) ** 2 <= 2],
        lambda z, x: [E(z) == x, E(cp.sum_squares(z - x)) >= 2],
        lambda z, x: [E(z) == x, E(cp.norm((z - x)[:2])) <= 2],
        lambda z, x: [E(z) == x, E(cp.norm(z - x)) <= 2, z >= 0],
    ],
)
def test_a_near_miss_is_not_recognised(spec):
    family = recognise(Adversary(spec), 3)
    assert isinstance(family, NoFamily) or family.kind == "budgets"


def test_rotation_invariance_is_read_from_the_structure():
    cubed = Adversary(lambda z, x: [cp.norm(E(z) - x) <= 1, E(cp.norm(z - x) ** 3) <= 1])
    assert all(rotation_invariant(a, 3) for a in (cubed, adv.MeanSquare(1), adv.Ball(1)))
    assert not any(rotation_invariant(a, 3) for a in (adv.MeanNorm(1, 1), adv.Box(0, 1)))
