"""Certify the solution of a program that minimises over the coefficients of its loss."""



from advsvm.reformulate.rule import Program
from advsvm.solvers.tally import Tally
from advsvm.spec.interval import Array
from advsvm.spec.problem import Problem

MOST_DISTRIBUTIONS = 6


def offer_dual_points(
    tally: Tally, program: Program, problem: Problem, y: Array, target: float, back=None
) -> None:
    pass
