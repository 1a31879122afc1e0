"""dual() and check_dual(), against the primal's own solution and duals derived by hand."""

import cvxpy as cp
import numpy as np
import pytest
from duality.problem_zoo import UNITS, ZOO, A, b, in_units, snapshot

import advsvm as adv

SEVERAL_MULTIPLIERS = {"chebyshev"}


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_dual_has_the_primals_value_and_multipliers(name):
    primal = ZOO[name]()
    dual = adv.dual(primal)
    assert type(dual.objective) is not type(primal.objective)
    value = dual.solve(solver="CLARABEL")
    assert all(v.value is None for v in primal.variables())
    assert value == dual.value == pytest.approx(primal.solve(solver="CLARABEL"), rel=1e-6, abs=1e-7)
    assert adv.dual(dual).solve(solver="CLARABEL") == pytest.approx(value, rel=1e-6, abs=1e-6)
    for constraint in [] if name in SEVERAL_MULTIPLIERS else primal.constraints:
        ours = dual.multipliers[constraint]
        for a, b_ in zip(ours if isinstance(ours, list) else [ours], constraint.dual_variables):
            assert a.value == pytest.approx(np.reshape(b_.value, a.shape), abs=1e-3)


def test_the_lectures_example():
    primal = ZOO["disc"]()
    primal.solve(solver="CLARABEL")
    dual = adv.dual(primal)
    assert dual.solve() == pytest.approx(10)
    assert primal.variables()[0].value == pytest.approx([3 / 5, 4 / 5], abs=1e-5)
    assert dual.multipliers[primal.constraints[0]].value == pytest.approx(5, abs=1e-4)
    assert adv.check_kkt(primal).ok and adv.check_kkt(dual).ok


def test_fixing_a_multiplier_gives_the_dual_function():
    primal = ZOO["disc"]()
    dual = adv.dual(primal)
    fixed = [*dual.constraints, dual.multipliers[primal.constraints[0]] == 2]
    assert cp.Problem(dual.objective, fixed).solve() == pytest.approx(2 + 25 / 2)


@pytest.mark.filterwarnings("error")
def test_several_matrix_inequalities_solve_without_a_warning():
    assert adv.dual(ZOO["semidefinite"]()).solve() == pytest.approx(-1.4435, abs=1e-3)


@pytest.mark.parametrize("sense, end", [(cp.Minimize, -np.inf), (cp.Maximize, np.inf)])
def test_unbounded_has_an_infeasible_dual_and_the_reverse(sense, end):
    x = cp.Variable(2)
    for constraints in ([], [cp.square(x[1]) <= 1]):
        dual = adv.dual(cp.Problem(sense(x[0]), constraints))
        assert (dual.solve(), dual.status) == (end, "infeasible")
    dual = adv.dual(cp.Problem(sense(x[0]), [x >= 1, x <= 0]))
    assert (dual.solve(), dual.status) == (-end, "unbounded")


@pytest.mark.parametrize("unit, size, shift", UNITS)
def test_units_do_not_matter(unit, size, shift):
    for plain, scaled in zip(in_units(1, 1, 0), in_units(unit, size, shift)):
        optimum = size * plain.solve(solver="CLARABEL")
        dual = adv.dual(scaled)
        assert dual.solve(solver="CLARABEL") == pytest.approx(optimum, rel=1e-6, abs=0)
        certificate = adv.check_dual(scaled, dual)
        assert certificate.ok and certificate.upper == pytest.approx(optimum, rel=1e-6, abs=0)


@pytest.mark.parametrize("bound", [1e2, 1e5])
def test_a_distant_constraint_costs_no_accuracy(bound):
    x = cp.Variable(4)
    primal = cp.Problem(cp.Minimize(cp.sum_squares(x - 1)), [A @ x <= bound])
    assert adv.dual(primal).solve() == pytest.approx(0, abs=1e-7)


def lasso_pair(size=1.0, bound=2.0, half=0.5):
    x, u = cp.Variable(4), cp.Variable(8)
    primal = cp.Minimize(cp.sum_squares(A @ x - size * b) / 2 + 2 * size * cp.norm1(x))
    dual = cp.Maximize(size * b @ u - half * cp.sum_squares(u))
    return cp.Problem(primal), cp.Problem(dual, [cp.norm_inf(A.T @ u) <= size * bound])


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_check_dual_tells_a_right_dual_from_a_wrong_one(size):
    primal, dual = lasso_pair(size)
    assert adv.check_dual(primal, dual).ok and adv.check_dual(dual, primal).ok
    loose = adv.check_dual(*lasso_pair(size, half=0.499))
    assert not loose.ok and loose.gap < 0 and "Weak duality fails" in loose.reason
    tight = adv.check_dual(*lasso_pair(size, bound=1.0))
    assert not tight.ok and tight.gap > 0 and "A gap remains" in tight.reason


def test_check_dual_is_not_blinded_by_a_constant():
    primal, dual = (
        cp.Problem(p.objective + type(p.objective)(1e7), p.constraints)
        for p in lasso_pair(half=0.49)
    )
    assert not adv.check_dual(primal, dual).ok


def test_check_dual_without_a_finite_optimum():
    x, y = cp.Variable(), cp.Variable()
    unbounded, empty = cp.Problem(cp.Minimize(x)), cp.Problem(cp.Maximize(y), [y >= 1, y <= 0])
    both = adv.check_dual(unbounded, empty)
    assert not both.ok and "fits duality" in both.reason
    one = adv.check_dual(cp.Problem(cp.Minimize(x), [x >= 0]), cp.Problem(cp.Maximize(y)))
    assert not one.ok and "dual as unbounded" in one.reason and "fits" not in one.reason


def test_check_dual_does_not_believe_the_solver(monkeypatch):
    """A solver that always stops at once finds two equal values here, and both are wrong."""

    def lazy(self, cost, **options):
        return np.zeros(len(cost)), np.zeros(len(self.h))

    monkeypatch.setattr("advsvm.duality.optimum.maximise", lazy)
    x = cp.Variable()
    pair = (cp.Problem(sense(x), [x >= -1, x <= 1]) for sense in (cp.Minimize, cp.Maximize))
    certificate = adv.check_dual(*pair)
    assert abs(certificate.gap) < 1e-9 and not certificate.ok


@pytest.mark.parametrize("name", ["linear", "log_det", "signs_and_bounds"])
def test_nothing_of_the_users_changes(name):
    problem = ZOO[name]()
    problem.solve(solver="SCS", eps=1e-2)
    before, dual = snapshot(problem), adv.dual(problem)
    assert adv.check_dual(problem, dual).ok
    adv.check_kkt(problem)
    assert snapshot(problem) == before and all(v.value is None for v in dual.variables())


def refused():
    x = cp.Variable(2)
    square = cp.Minimize(cp.sum_squares(x))
    return [
        (cp.Problem(square, [x >= cp.Variable(2, integer=True)]), "integer"),
        (cp.Problem(square, [x >= cp.Variable(2, boolean=[(0,)])]), "boolean"),
        (cp.Problem(cp.Minimize(cp.abs(cp.Variable(complex=True)))), "complex"),
        (cp.Problem(cp.Minimize(cp.norm(x - 1j))), "complex"),
        (cp.Problem(square, [cp.norm(x) >= 1]), "not DCP"),
        (cp.Problem(cp.Maximize(cp.norm(x))), "not DCP"),
        (cp.Problem(square, [cp.FiniteSet(x, [1, 2])]), "FiniteSet"),
        (cp.Problem(square, [x >= cp.Parameter(name="floor")]), "floor has no value"),
        (cp.Problem(cp.Minimize(1)), "no variables"),
        (square, "cvxpy.Problem"),
    ]


@pytest.mark.parametrize("problem, message", refused())
def test_unsupported_input(problem, message):
    for tool in (adv.dual, adv.check_kkt, lambda p: adv.check_dual(ZOO["disc"](), p)):
        with pytest.raises(adv.SpecError, match=message):
            tool(problem)


def test_other_refusals():
    x = cp.Variable()
    for bound in (np.nan, np.inf):
        with pytest.raises(adv.SpecError, match="NaN or infinity"):
            adv.dual(cp.Problem(cp.Minimize(x), [x >= bound]))
    with pytest.raises(adv.SpecError, match="opposite sense"):
        adv.check_dual(ZOO["lasso"](), ZOO["linear"]())
    with pytest.raises(adv.SpecError, match="tol"):
        adv.check_dual(*lasso_pair(), tol=np.inf)
