"""A plain bound on the move is the same term, and the same family, however it is spelled."""

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Adversary, E
from advsvm.spec.problem import pose
from advsvm.spec.recognition import recognise
from advsvm.spec.structure import family, terms

X, S = np.array([1.0, -2.0, 0.5]), np.diag([1.0, 2.0, 3.0])
LOSS = adv.MaxAffine([[0, 0, 0], [1, 2, -1]], [0, 1])


def column(move):
    return cp.reshape(move, (3, 1), order="C")


SPELLINGS = [
    (adv.MeanSquare(2), lambda m: E(cp.sum_squares(-3 * m)) <= 18),
    (adv.MeanSquare(2), lambda m: 1 - cp.sum(E(m**2)) / 2 >= 0),
    (adv.MeanSquare(2), lambda m: E(np.ones(3) @ m**2) <= 2),
    (adv.MeanNorm(2), lambda m: E(cp.norm(m / 2)) + 1 <= 2),
    (adv.MeanNorm(2, p=1), lambda m: E(cp.sum(cp.abs(-2 * m))) <= 4),
    (adv.Covariance(S), lambda m: E(column(m) @ column(m).T) << S),
    (adv.Covariance(S), lambda m: E(cp.outer(2 * m, m)) << 2 * S),
    (adv.Covariance(S), lambda m: E(cp.outer(m, -m)) >> -S),
]


@pytest.mark.parametrize(("preset", "bound"), SPELLINGS)
def test_a_spelling_has_the_family_and_the_value_of_its_preset(preset, bound):
    spelled = Adversary(lambda z, x: [E(z) == x, bound(z - x)])
    expected = recognise(preset, 3)
    for found in (family(terms(pose(LOSS, spelled, X))), recognise(spelled, 3)):
        assert (found.kind, found.p) == (expected.kind, expected.p)
        assert found.sigma == pytest.approx(expected.sigma)
        assert found.matrix is None or np.allclose(found.matrix, S)
    result = adv.worst_case(LOSS, spelled, X)
    assert result.certificate.ok
    assert result.value == pytest.approx(adv.worst_case(LOSS, preset, X).value)


@pytest.mark.parametrize(
    "spec",
    [
        lambda z, x: [E(z) == 2 * x - X],
        lambda z, x: [E(cp.norm(z - 2 * x + X)) <= 1],
        lambda z, x: [E(cp.norm(S @ (z - x))) <= 1],
        lambda z, x: [E(cp.sum_squares((z - x)[:2])) <= 1],
        lambda z, x: [cp.norm(E(z - x)) <= 1],
    ],
)
def test_what_is_plain_only_at_this_point_or_on_some_entries_is_no_term(spec):
    assert terms(pose(LOSS, Adversary(spec), X)) is None
