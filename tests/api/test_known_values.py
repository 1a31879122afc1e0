"""Published values. Each was recomputed without advsvm, to about 1e-7."""

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Adversary, E

mean = Adversary(lambda z, x: [E(z) == x])
positive = adv.Box(0, np.inf)


def variance(v):
    return Adversary(lambda z, x: [E(z) == x, E(cp.sum_squares(z - x)) == v])


def covariance(S):
    return Adversary(lambda z, x: [E(z) == x, E(adv.outer(z - x)) == np.array(S)])


def three_kinks(z):
    return cp.maximum(3 - z, z / 2 - 1, 2 * z - 12)


def outside(vertices):
    vertices = np.array(vertices)
    normals = (np.roll(vertices, -1, axis=0) - vertices) @ [[0, -1], [1, 0]]
    return adv.probability(
        *[lambda z, n=n, v=v: [n @ z >= n @ v] for n, v in zip(normals, vertices)]
    )


hexagon = outside([(1, 1), (-1, 2), (-2, 1), (-2, -1), (0, -2), (1.5, -1)])
deviation = Adversary(lambda z, x: [E(cp.abs(z - x)) == 2])
tails = adv.probability(lambda z: [z >= 4], lambda z: [z <= -2])
mixed = adv.multiclass_hinge([(1, 0), (-0.5, 1), (-0.5, -1.5)], 0)
labelled, rows = adv.hinge([2, 1], [1, 1, -1]), [(1, 1), (0.5, -1), (-1, 0.5)]
two_equalities = Adversary(lambda z, x: [E(z) == 0, E(cp.abs(z)) == 0.9, E(z**2) == 1])

CASES = {
    "Scarf": (lambda z: cp.pos(z - 12), variance(16), 10, 1.236068),
    "Scarf, small order": (lambda z: cp.pos(z - 3), variance(16), 10, 7.531129),
    "Scarf, positive demand": (lambda z: cp.pos(z - 3), variance(16) & positive, 10, 7.413793),
    "Ben-Tal and Hochman": (three_kinks, mean & deviation & adv.Box(0, 11), 4, 2.785714),
    "Edmundson-Madansky": (three_kinks, mean & adv.Box(0, 11), 4, 5.545455),
    "Markov": (adv.probability(lambda z: [z >= 7]), mean & positive, 2, 2 / 7),
    "Cantelli": (adv.probability(lambda z: [z >= 4]), variance(4), 1, 4 / 13),
    "Chebyshev": (tails, variance(4), 1, 4 / 9),
    "Boyd and Vandenberghe": (hexagon, covariance(np.eye(2)), [0, 0], 1 - 0.2047619),
    "the same, s = 0.5": (hexagon, covariance(np.eye(2) / 4), [0, 0], 1 - 0.7644609),
    "variance": (mixed, variance(0.3), [0.8, 0.3], 0.5723597),
    "variance and box": (mixed, variance(0.3) & adv.Box(0, 1), [0.8, 0.3], 0.4488372),
    "covariance": (mixed, adv.Covariance([[0.2, 0.05], [0.05, 0.1]]), [0.8, 0.3], 0.5241199),
    "Wasserstein 2": (labelled, adv.Wasserstein(0.3), rows, 1.004154),
    "Wasserstein 1": (labelled, adv.Wasserstein(0.3, 1), rows, 0.9333333),
    "Wasserstein inf": (labelled, adv.Wasserstein(0.3, np.inf), rows, 1.233333),
    "two equalities": (lambda z: cp.pos(z - 3), two_equalities, 0, 0.0223805),
}


@pytest.mark.parametrize("form", ["auto", "cone", "lmi"])
@pytest.mark.parametrize("name", CASES)
def test_published_worst_case(name, form):
    *problem, value = CASES[name]
    result = adv.worst_case(*problem, form=form)
    assert result.certificate.ok and result.attained
    assert result.value == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_both_programs_have_the_published_value(name):
    *problem, value = CASES[name]
    programs = adv.compile(*problem)
    assert programs.exact and programs.solve().ok
    assert [programs.primal.value, programs.dual.value] == pytest.approx([value] * 2, abs=1e-6)


@pytest.mark.parametrize("form", ["direct", "reduced", "cone", "lmi"])
@pytest.mark.parametrize(
    "moment, multiclass, binary",
    [
        (cp.norm, 0.6743416, 0.4354102),
        (cp.norm1, 0.65, 0.4),
        (cp.norm_inf, 0.8, 0.55),
        (cp.sum_squares, 1.017468, 0.6644103),
    ],
)
def test_theorems_of_the_paper(moment, multiclass, binary, form):
    adversary = Adversary(lambda z, x: [x == E(z), 0.3 == E(moment(z - x))])  # noqa: SIM300
    losses = adv.multiclass_hinge([(1, 0), (-1, 1), (0, -2)], 0), adv.hinge([1, 2], 1)
    for loss, value in zip(losses, (multiclass, binary)):
        result = adv.worst_case(loss, adversary, [0.5, 0.2], form=form)
        assert result.certificate.ok and result.form == form
        assert result.value == pytest.approx(value, abs=1e-6)
        assert result.attained == (moment is cp.sum_squares)
        spent = result.distribution.expect(lambda z: moment(z - [0.5, 0.2]))
        assert spent == pytest.approx(0.3, rel=1e-6)
        assert result.distribution.expect(loss) == pytest.approx(result.certificate.lower)


def test_the_box_leaves_no_room_for_a_larger_variance():
    with pytest.raises(adv.EmptyAdversaryError):
        adv.worst_case(mixed, variance(0.5) & adv.Box(0, 1), [0.8, 0.3])


def minimise(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints)).solve(cp.CLARABEL)


def test_scarfs_order_rule():
    q = cp.Variable()
    cost = adv.sup_expectation(lambda z: cp.pos(q - z) + 5 * cp.pos(z - q), variance(16), 10)
    assert minimise(cost) == pytest.approx(8.944272, abs=1e-6)
    assert q.value == pytest.approx(13.578, abs=1e-3)


def test_worst_case_cvar_of_chen_he_and_zhang():
    t, w, adversary = cp.Variable(), np.array([0.6, 0.4]), covariance([[2, 0.6], [0.6, 1]])
    tail = adv.sup_expectation(lambda z: cp.pos(-w @ z - t), adversary, [1, -0.5])
    assert minimise(t + 20 * tail) == pytest.approx(4.310839, abs=1e-6)


def test_the_value_printed_by_picos():
    C, u = np.random.RandomState(1).normal(size=(5, 4)), cp.Variable()
    loss = adv.MaxAffine(C[:, 0] * u + C[:, 2], C[:, 1] * u + C[:, 3])
    moments = Adversary(lambda z, x: [(E(z) - x) ** 2 <= 0.1 / 16, E((z - x) ** 2) <= 1.1 / 16])
    programs = adv.compile(loss, moments & adv.Box(-1, 1), 0.5)
    certificate = programs.solve()
    assert certificate.ok and certificate.upper == pytest.approx(-0.6121937, abs=1e-6)
    assert u.value == pytest.approx(1.5897, abs=1e-3)


def test_the_value_printed_by_rsome():
    g, i = np.random.RandomState(1), np.arange(1, 11)
    N1, N2 = g.normal(size=(30, 10)), g.normal(size=(30, 10))
    samples = np.maximum(0.02 * N1 + 0.03 * i + 0.025 * i * N2, -1)
    w, t = cp.Variable(10, nonneg=True), cp.Variable()
    adversary = adv.Wasserstein(0.01, p=1) & adv.Box(-1, np.inf)
    loss = adv.MaxAffine([-w, -51 * w], [10 * t, -40 * t])
    risk = adv.sup_expectation(loss, adversary, samples)
    assert minimise(risk, cp.sum(w) == 1) == pytest.approx(-1.136207, abs=1e-6)
    assert adv.worst_case(loss, adversary, samples).certificate.ok
