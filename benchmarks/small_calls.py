"""Time one small ``worst_case`` beside its dual, written by hand in CVXPY and solved by Clarabel.

Run ``python -m benchmarks.small_calls [--turns N]`` from the root.

Both sides start from the numbers at every call. They take turns in one process, and the least CPU
time of each is kept.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm import Adversary, E
from benchmarks.harness import machine, markdown

AGREEMENT = 1e-6  # the default tolerance of a certificate

MEAN, SECOND_MOMENT, ORDER = 10.0, 116.0, 3.0
PIECES, END, CENTRE, DEVIATION = [(-1.0, 3.0), (0.5, -1.0), (2.0, -12.0)], 11.0, 4.0, 2.0
THRESHOLD = 18.0
RETURNS, HOLDINGS = np.array([0.05, 0.08, 0.02]), np.array([0.3, 0.5, 0.2])
COVARIANCE = np.array([[0.04, 0.01, 0.0], [0.01, 0.09, 0.01], [0.0, 0.01, 0.01]])


def scarf():
    demand = Adversary(lambda z, x: [E(z) == MEAN, E(z**2) == SECOND_MOMENT])
    return adv.worst_case(lambda z: cp.pos(z - ORDER), demand, MEAN)


def scarf_by_hand():
    a, b, c = cp.Variable(), cp.Variable(), cp.Variable()
    above = [_never_negative(a, b, c), _never_negative(a, b - 1, c + ORDER)]
    return _least(a * SECOND_MOMENT + b * MEAN + c, above)


def scarf_on_half_line():
    demand = Adversary(lambda z, x: [E(z) == MEAN, E(z**2) == SECOND_MOMENT, z >= 0])
    return adv.worst_case(lambda z: cp.pos(z - ORDER), demand, MEAN)


def scarf_on_half_line_by_hand():
    a, b, c, s = cp.Variable(), cp.Variable(), cp.Variable(), cp.Variable(2, nonneg=True)
    above = [_never_negative(a, b - s[0], c), _never_negative(a, b - 1 - s[1], c + ORDER)]
    return _least(a * SECOND_MOMENT + b * MEAN + c, above)


def tail():
    demand = Adversary(lambda z, x: [E(z) == MEAN, E(z**2) == SECOND_MOMENT, z >= 0])
    return adv.worst_case(adv.probability(lambda z: [z >= THRESHOLD]), demand, MEAN)


def tail_by_hand():
    a, b, c, s = cp.Variable(), cp.Variable(), cp.Variable(), cp.Variable(2, nonneg=True)
    above = [
        _never_negative(a, b - s[0], c),
        _never_negative(a, b - s[1], c - 1 + s[1] * THRESHOLD),
    ]
    return _least(a * SECOND_MOMENT + b * MEAN + c, above)


def mean_deviation():
    spec = Adversary(lambda z, x: [E(z) == x, E(cp.abs(z - x)) == DEVIATION, z >= 0, z <= END])
    return adv.worst_case(lambda z: cp.maximum(*(a * z + b for a, b in PIECES)), spec, CENTRE)


def mean_deviation_by_hand():
    """The bound is affine on either side of the mean, so three points decide."""
    a, b, c = cp.Variable(), cp.Variable(), cp.Variable()
    z = np.array([0, CENTRE, END])
    above = [a * np.abs(z - CENTRE) + b * z + c >= slope * z + height for slope, height in PIECES]
    return _least(a * DEVIATION + b * CENTRE + c, above)


def shortfall():
    def spec(z, x):
        return [E(z) == x, E(cp.outer(z - x, z - x)) << COVARIANCE]

    return adv.worst_case(lambda z: cp.pos(-HOLDINGS @ z), Adversary(spec), RETURNS)


def shortfall_by_hand():
    """The quadratic ``[δ; 1]ᵀ M [δ; 1]`` lies above both pieces."""
    d = len(RETURNS)
    M, piece, moments = (
        cp.Variable((d + 1, d + 1), PSD=True),
        np.zeros((d + 1, d + 1)),
        np.eye(d + 1),
    )
    piece[:d, d] = piece[d, :d] = -HOLDINGS / 2
    piece[d, d], moments[:d, :d] = -HOLDINGS @ RETURNS, COVARIANCE
    return _least(cp.trace(moments @ M), [M >> piece])


def _never_negative(a, b, c):
    """``a z² + b z + c >= 0`` for all ``z``, which is ``b² <= 4 a c`` with ``a, c >= 0``."""
    return cp.SOC(a + c, cp.hstack([b, a - c]))


def _least(objective, constraints):
    return cp.Problem(cp.Minimize(objective), constraints).solve(solver=cp.CLARABEL)


class Case(NamedTuple):
    name: str
    ours: Callable
    by_hand: Callable


CASES = [
    Case("Scarf", scarf, scarf_by_hand),
    Case("Scarf, z >= 0", scarf_on_half_line, scarf_on_half_line_by_hand),
    Case("a tail probability, z >= 0", tail, tail_by_hand),
    Case("mean absolute deviation on an interval", mean_deviation, mean_deviation_by_hand),
    Case("shortfall of 3 assets, given a covariance", shortfall, shortfall_by_hand),
]


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=50, help="how often each side is timed")
    turns = parser.parse_args().turns
    rows, wrong = [], []
    for name, ours, by_hand in CASES:
        result = ours()
        agree = result.certificate.ok and math.isclose(result.value, by_hand(), rel_tol=AGREEMENT)
        mine, theirs = np.min([(seconds(ours), seconds(by_hand)) for _ in range(turns)], axis=0)
        figures = f"{1000 * mine:.1f}", f"{1000 * theirs:.1f}", f"{mine / theirs:.2f}"
        rows.append([name, *figures, "yes" if agree else "NO"])
        if not agree:
            wrong.append(name)
    print(markdown(["case", "advsvm, ms", "by hand, ms", "ratio", "certified and equal"], rows))
    print(f"\nWrong: {'; '.join(wrong) or 'none'}.")
    print(machine("cvxpy", "clarabel", "numpy", "scipy"))
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
