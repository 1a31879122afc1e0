"""The way from a solution of each row under `Limits` to a candidate for the spec as written."""

import cvxpy as cp
import numpy as np
import pytest

import advsvm as adv
from advsvm import Adversary, Ball, Box, E, MeanNorm, MeanSquare
from advsvm.certify.checker import check
from advsvm.reformulate.families import Spec
from advsvm.reformulate.row_solutions import candidate_of
from advsvm.spec.problem import pose

D, L = 3, 2
X = np.array([0.0, 0.9, 0.4])  # one entry on an edge of the unit box, and one near it
LOSS = adv.MaxAffine([[0.5, 2.0, -1.0], [-1.0, -1.5, 0.5]], [-1.7, 1.0])
ACCURACY = 1e-12
"""Asked of the conic solver, whose moves are good only to about the root of this."""

SPECS = {
    "error bars": Adversary(lambda z, x: [E(z) == x, 3 * E(cp.square(z - x)) <= [0.1, 0.2, 0.3]]),
    "error bars in two parts, one of them zero": Adversary(
        lambda z, x: [
            E(z) == x,
            E(cp.square(z - x)[1:]) <= [0.05, 0],
            E(cp.square(2 * (z[0] - x[0]))) <= 0.1,
        ]
    )
    & Box(-1, 1),
    "a variance in a box": MeanSquare(0.1, scale=[1, 2, 0.5]) & Box(0, 1),
    "a variance in half a box": MeanSquare(0.1) & Box(-np.inf, 1),
    "a length in a box": MeanNorm(0.2) & Box(-1, 1),
    "two budgets": MeanSquare(0.1) & MeanNorm(0.35, p=1),
    "a variance in a ball": MeanSquare(0.1) & Ball(0.33),
    "huber": Adversary(lambda z, x: [E(z) == x, E(cp.sum(cp.huber(z - x, 0.2))) <= 0.05])
    & Box(-1, 1),
}


def cost(limits, budget, mass, moment):
    """Mass times the cost of the move ``moment / mass``, which is convex in both."""
    square, absolute, huber = (weights[0] for weights in budget.weights)
    if budget.form == "root":
        return cp.norm(cp.multiply(np.sqrt(square), moment))
    inner = cp.Variable(D)  # Huber's function is the infimal convolution of a square and a line

    def squares(v):
        return cp.hstack([cp.quad_over_lin(entry, mass) for entry in v])

    hubers = squares(inner) + cp.multiply(2 * limits.threshold[0], cp.abs(moment - inner))
    terms = [(square, squares(moment)), (absolute, cp.abs(moment)), (huber, hubers)]
    costs = sum(cp.multiply(weights, term) for weights, term in terms if weights.any())
    return costs if budget.form == "each" else cp.sum(costs)


def solve_row(problem, limits):
    """The value, and the masses, moves, mean's multiplier and prices, by a program of our own."""
    masses, moments = cp.Variable(L, nonneg=True), cp.Variable((L, D))
    mean, bounds, box = cp.sum(moments, axis=0) == 0, [], []
    for k, j in np.ndindex(L, D):
        for sign, end in ((1, limits.high[0, j]), (-1, limits.low[0, j])):
            box += [sign * moments[k, j] <= sign * end * masses[k]] if np.isfinite(end) else []
    for budget in limits.budgets:
        costs = [cost(limits, budget, masses[k], moments[k]) for k in range(L)]
        if budget.scope == "surely":
            bounds.append(cp.hstack(costs) <= budget.bound[0, 0] * masses)
        else:
            bounds.append(sum(costs) <= budget.bound[0])
    loss = problem.loss
    earned = masses @ loss.heights(problem.X)[0] + cp.sum(cp.multiply(loss.A.mid[0], moments))
    program = cp.Problem(cp.Maximize(earned), [cp.sum(masses) == 1, mean, *bounds, *box])
    program.solve(cp.CLARABEL, tol_gap_abs=ACCURACY, tol_gap_rel=ACCURACY, tol_feas=ACCURACY)
    moves = moments.value / masses.value[:, None]
    prices = [np.reshape(bound.dual_value, (1, -1)) for bound in bounds]
    return program.value, (masses.value[None], moves[None], mean.dual_value[None], prices)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", SPECS)
def test_a_solution_of_the_row_earns_its_value_on_both_sides(name):
    problem = pose(LOSS, SPECS[name], X)
    spec = Spec.of(problem)
    assert spec.family.kind == "budgets"
    value, solution = solve_row(problem, spec.family.limits)
    with np.errstate(all="ignore"):
        bounds = check(problem, candidate_of(problem, spec, *solution), tol=1e-12)
    assert bounds.lower.value[0] == pytest.approx(value, rel=1e-6)
    assert bounds.upper.value[0] == pytest.approx(value, rel=1e-6)
