"""Trees that are thousands deep, or that share their parts, all the way through ``worst_case``."""

import sys

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import E
from advsvm.errors import TooLarge
from advsvm.spec.trees import quote

DEPTH = 1200
assert sys.getrecursionlimit() < DEPTH


def repeated(step, z, times):
    for _ in range(times):
        z = step(z)
    return z


def halved(z, times):
    """The same ``z``, with ``2 ** times`` ways down to it."""
    return repeated(lambda z: 0.5 * z + 0.5 * z, z, times)


def queue(z):
    waiting = 0
    for t in range(z.size):
        waiting = cp.pos(waiting + z[t] - 1)
    return waiting


def in_loss(size):
    """The mean of ``|z|`` is at most its root mean square."""
    return adv.worst_case(size, adv.MeanSquare(1), 0)


def in_moment(size):
    return adv.worst_case(cp.abs, adv.Adversary(lambda z, x: [E(z) == x, E(size(z)) <= 1]), 0)


def in_support(size):
    return adv.worst_case(cp.abs, adv.Adversary(lambda z, x: [size(z) <= 1]), 0)


@pytest.mark.parametrize(
    "place, size",
    [
        (in_loss, lambda z: repeated(cp.abs, z, DEPTH)),
        (in_moment, lambda z: repeated(cp.abs, z, DEPTH)),
        (in_support, lambda z: cp.abs(repeated(lambda z: -z, z, DEPTH))),
        (in_moment, lambda z: repeated(lambda u: cp.abs(u / 2 + u / 2), z, 35)),
    ],
)
def test_deep_and_shared_functions_are_certified(place, size):
    assert place(size).value == pytest.approx(1, rel=1e-6)


def test_a_queue_over_200_periods():
    """Each period adds at most 1 to the wait."""
    assert adv.worst_case(queue, adv.Box(0, 2), np.ones(200)).value == pytest.approx(200)


def calls_in(function, *args):
    """How many Python functions are called, of ours and of CVXPY's."""
    count, before = 0, sys.getprofile()

    def counted(frame, event, _):
        nonlocal count
        count += event == "call"

    sys.setprofile(counted)
    try:
        assert function(*args).value == pytest.approx(1, rel=1e-6)
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("place", [in_loss, in_moment, in_support])
def test_the_work_is_linear_in_the_distinct_parts(place):
    """Work of ``a + b * n`` grows twice as much in the second step, and a square four times."""
    place(cp.abs)  # fills the caches
    sizes = [lambda z, n=n: cp.abs(halved(z, n)) for n in (14, 28, 56)]
    few, more, most = (calls_in(place, size) for size in sizes)
    assert most - more <= 2.2 * (more - few)


@pytest.mark.parametrize("tree", [lambda z: halved(z, 50), lambda z: repeated(cp.abs, z, DEPTH)])
def test_a_large_tree_is_quoted_in_brief(tree):
    assert len(quote(cp.abs(tree(cp.Variable(name="z"))) <= 1)) <= 200
    nested = adv.Adversary(lambda z, x: [E(cp.abs(tree(E(z)))) <= 1])
    with pytest.raises(adv.SpecError, match=r"(?s)^E\(abs\(.*\.\.\..*<= 1.0: E is nested in E"):
        adv.worst_case(cp.abs, nested, 0)


@pytest.mark.parametrize("tree", [lambda z: halved(z, 50), lambda z: repeated(cp.abs, z, DEPTH)])
def test_derive_refuses_what_it_cannot_write_out(tree):
    with pytest.raises(TooLarge, match="Derive a smaller instance"):
        adv.derive(cp.abs, adv.Adversary(lambda z, x: [E(cp.abs(tree(z))) <= 1]), 0)


def test_an_overflow_within_cvxpy_is_named():
    chain = adv.Adversary(lambda z, x: [repeated(lambda z: -z, z, DEPTH) <= 1])
    with pytest.raises(adv.SpecError, match="CVXPY checks a chain of affine operations"):
        adv.worst_case(cp.sum, chain, 0)


@pytest.mark.parametrize("tool", [adv.dual, adv.check_kkt, adv.solve])
def test_the_duality_tools_name_a_depth_that_cvxpy_cannot_compile(tool):
    problem = cp.Problem(cp.Minimize(repeated(cp.abs, cp.Variable(value=0.0), 400)))
    with pytest.raises(adv.SpecError, match="nested too deeply for CVXPY"):
        tool(problem)


def test_a_long_sum_is_answered_if_it_splits_and_else_refused():
    x = np.ones(2000)
    with pytest.raises(TooLarge, match="such as Box"):
        adv.worst_case(cp.norm1, adv.Ball(1), x)
    assert adv.worst_case(cp.norm1, adv.Box(0, 2), x).value == pytest.approx(4000)
