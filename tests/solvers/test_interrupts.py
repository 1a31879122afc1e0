"""Ctrl-C stops a solve at once, is not retried, and changes nothing of the user's."""

import _thread
import operator
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import clarabel
import cvxpy as cp
import highspy
import numpy as np
import pytest

import advsvm as adv
from advsvm.solvers import backend

RANDOM = np.random.default_rng(0)
LOSS = adv.MaxAffine(RANDOM.normal(size=(6, 4)), RANDOM.normal(size=6))
X, Y = RANDOM.uniform(-1, 1, size=(12, 4)), np.arange(12) % 2
X[:, 0] += Y
BOXED, LINEAR = adv.MeanSquare(0.1) & adv.Box(-3, 3), adv.MeanNorm(0.5, p=1) & adv.Box(-3, 3)


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A test runner's worker may have been started with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c_in_clarabel(monkeypatch, at=1):
    """The signal comes as that solve starts. Returns a list that gathers Clarabel's solvers."""
    real, solvers = clarabel.DefaultSolver, []

    class Pressed:
        def __init__(self, *arguments):
            solvers.append(real(*arguments))
            self.set_termination_callback = solvers[-1].set_termination_callback

        def solve(self):
            steps = [_thread.interrupt_main] * (len(solvers) == at) + [solvers[-1].solve]
            return list(map(operator.call, steps))[-1]  # no Python code runs between the two

    monkeypatch.setattr(clarabel, "DefaultSolver", Pressed)
    return solvers


def newsvendor(q):
    return lambda z: cp.maximum(q - z, 5 * (z - q))


def least_cost(q):
    return cp.Problem(cp.Minimize(adv.sup_expectation(newsvendor(q), adv.MeanSquare(16), 10)))


def in_disc(q):
    return cp.Problem(cp.Minimize(q), [cp.square(q) <= 1])


CALLS = {
    "worst_case": lambda q: adv.worst_case(LOSS, BOXED, X[0]),
    "best_case": lambda q: adv.best_case(cp.abs, BOXED, 0.5),
    "compile": lambda q: adv.compile(newsvendor(q), adv.MeanSquare(16), 10).solve(),
    "solve": lambda q: adv.solve(least_cost(q)),
    "dual": lambda q: adv.dual(in_disc(q)),
    "check_dual": lambda q: adv.check_dual(in_disc(q), cp.Problem(cp.Maximize(q), [q <= -1])),
    "consensus": lambda q: adv.consensus([lambda t: (cp.abs(t - 1), [])] * 2, ()),
    "classical": lambda q: adv.ClassicalSVC(form="dual").fit(X, Y),
}


@pytest.mark.parametrize("name", CALLS)
def test_clarabel_stops_before_its_next_iteration(name, monkeypatch, capfd):
    solvers, q = press_ctrl_c_in_clarabel(monkeypatch), cp.Variable(value=7.0)
    with pytest.raises(KeyboardInterrupt):
        CALLS[name](q)
    assert [solver.get_info().iterations for solver in solvers] == [0]
    assert q.value == 7 and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("at", [2, 4])
def test_a_later_solve_undoes_the_earlier_ones(at, monkeypatch):
    q, sigma = cp.Variable(value=7.0), cp.Parameter(value=16.0)
    programs = adv.compile(newsvendor(q), adv.MeanSquare(sigma), 10)
    solvers = press_ctrl_c_in_clarabel(monkeypatch, at)
    with pytest.raises(KeyboardInterrupt):
        programs.solve()
    assert len(solvers) == at and q.value == 7


def test_an_interrupted_fit_keeps_the_last_model(monkeypatch):
    model = adv.RobustSVC(BOXED, form="cone").fit(X, Y)
    before, solvers = dict(vars(model)), press_ctrl_c_in_clarabel(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        model.fit(2 * X, 1 - Y)
    assert len(solvers) == 1 and vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())


def test_the_users_own_handler_decides(monkeypatch):
    presses = []
    press_ctrl_c_in_clarabel(monkeypatch)
    signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    assert adv.worst_case(LOSS, BOXED, X[0]).certificate.ok and presses == [1]

    solvers = press_ctrl_c_in_clarabel(monkeypatch)
    signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
    with pytest.raises(SystemExit):
        adv.worst_case(LOSS, BOXED, X[0])
    assert len(solvers) == 1


@pytest.mark.parametrize("solver", ["CLARABEL", "HIGHS"])
def test_a_solve_works_outside_the_main_thread(solver):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(adv.worst_case, LOSS, LINEAR, X[0], solver=solver).result()
    assert result.certificate.ok


def test_highs_is_cancelled(monkeypatch):
    solvers, cancelled = [], threading.Event()

    class Pressed(highspy.Highs):
        def run(self):
            solvers.append(self)
            _thread.interrupt_main()
            cancelled.wait(60)
            return super().run()

        def cancelSolve(self):
            super().cancelSolve()
            cancelled.set()

    monkeypatch.setattr(highspy, "Highs", Pressed)
    with pytest.raises(KeyboardInterrupt):
        adv.worst_case(LOSS, LINEAR, X[0], solver="HIGHS")
    assert cancelled.is_set() and len(solvers) == 1


ENDLESS = {
    "SCS": {"eps_abs": 0.0, "eps_rel": 0.0, "max_iters": 10**9, "time_limit_secs": 60},
    "OSQP": {"check_termination": 0, "max_iter": 10**9, "time_limit": 60},
}


@pytest.mark.skipif(sys.platform == "win32", reason="there they listen to the console instead")
@pytest.mark.parametrize("solver", ENDLESS)
def test_a_solver_that_traps_the_signal_is_not_retried(solver, monkeypatch):
    """Python's handler is idle here, so only a signal that the solver took can end the call."""
    real, calls, done = backend.solution_of, [], threading.Event()

    def endless(problem, chosen, options):
        calls.append(1)
        return real(problem, chosen, options | ENDLESS[solver])

    def keep_pressing():
        while not done.wait(0.01):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(backend, "solution_of", endless)
    signal.signal(signal.SIGINT, lambda *_: None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_pressing)
        try:
            with pytest.raises(KeyboardInterrupt):
                adv.worst_case(LOSS, LINEAR, X[0], solver=solver)
        finally:
            done.set()
    assert len(calls) == 1


def test_an_interrupt_that_numba_has_wrapped_is_unwrapped(monkeypatch):
    def train(*arguments, **options):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr("advsvm.fitting.direct.train", train)
    with pytest.raises(KeyboardInterrupt):
        adv.RobustSVC(adv.MeanNorm(0.1)).fit(X, Y)
