"""Every DCP atom of the installed CVXPY gives the value of a plain CVXPY solve, or a true reason.

Each atom limits three coordinates of its own, in a box, under a linear loss. By Jensen's inequality
the worst case is the same whether the limit holds surely or on average.

By default each atom is called in one way, as a support, as a moment and in the duality tools. With
``ADVSVM_EVERY_CALL=1`` it is called in every way that was found, and also in a loss, in ``derive``
and in ``solve``. That takes about a minute.
"""

import os
from dataclasses import dataclass
from functools import cache, cached_property

import cvxpy as cp
import numpy as np
import pytest
from spec.cvxpy_atoms import RADIUS, Call, X, calls, one_call_of_each, public_atoms

import advsvm as adv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::advsvm.UncertifiedWarning")

EVERY_CALL = bool(os.environ.get("ADVSVM_EVERY_CALL"))
BATCH = 1 if EVERY_CALL else 14  # atoms in one problem for the duality tools, which saves time
SLOPE = np.array([1.0, -0.7, 0.4])
ROOM = 0.01  # of each limit at X, so that most of them bind
ERROR = 5e-6  # relative, of a plain solve


def total(call, z):
    """A convex or concave number in which every entry of the atom counts differently."""
    entries = cp.vec(call(z), order="C")
    return np.linspace(0.5, 1.5, entries.size) @ entries


@cache
def at_x(call):
    """The total, and 1 if it is convex or else -1."""
    expr = total(call, cp.Variable(3, value=X))
    return float(expr.value), 1 if expr.is_convex() else -1


@dataclass(frozen=True)
class Batch:
    calls: tuple[Call, ...]

    @property
    def x(self):
        return np.tile(X, len(self.calls))

    @property
    def box(self):
        return adv.Box(self.x - RADIUS, self.x + RADIUS)

    def gain(self, z):
        return np.tile(SLOPE, len(self.calls)) @ z

    def excesses(self, z):
        """A convex function for each atom, which is zero at ``x``."""
        parts = [(call, z[3 * k : 3 * k + 3], *at_x(call)) for k, call in enumerate(self.calls)]
        return [sign * (total(call, own) - value) for call, own, value, sign in parts]

    def adversary(self, mean):
        return adv.Adversary(lambda z, x: [mean(f) <= ROOM for f in self.excesses(z)]) & self.box

    @cached_property
    def problem(self):
        z = cp.Variable(self.x.size)
        limits = [
            z >= self.x - RADIUS,
            z <= self.x + RADIUS,
            *(f <= ROOM for f in self.excesses(z)),
        ]
        return cp.Problem(cp.Maximize(self.gain(z)), limits)

    @cached_property
    def truth(self):
        return pytest.approx(self.problem.solve(cp.CLARABEL, canon_backend="SCIPY"), rel=ERROR)

    @cached_property
    def dual(self):
        return adv.dual(self.problem)


def as_support(batch):
    assert adv.worst_case(batch.gain, batch.adversary(lambda f: f), batch.x).value == batch.truth


def as_moment(batch):
    assert adv.worst_case(batch.gain, batch.adversary(adv.E), batch.x).value == batch.truth


def as_both(batch):
    """One worst case, with a support on some coordinates and a moment on as many others."""
    twice = Batch(batch.calls * 2)

    def spec(z, x):
        surely, on_average = twice.excesses(z)
        return [surely <= ROOM, adv.E(on_average) <= ROOM]

    value = adv.worst_case(twice.gain, adv.Adversary(spec) & twice.box, twice.x).value
    assert value / 2 == batch.truth


def in_loss(batch):
    def concave(z):
        return batch.gain(z) - sum(batch.excesses(z))

    z = cp.Variable(batch.x.size, bounds=[batch.x - RADIUS, batch.x + RADIUS])
    value = adv.worst_case(concave, batch.box, batch.x).value
    truth = cp.Problem(cp.Maximize(concave(z))).solve(cp.CLARABEL, canon_backend="SCIPY")
    assert value == pytest.approx(truth, rel=ERROR)


def in_derive(batch):
    if "stack" in batch.calls[0].arguments:
        with pytest.raises(adv.SpecError, match="no notation for three axes"):
            adv.derive(batch.gain, batch.adversary(adv.E), batch.x)
        return
    dual = adv.derive(batch.gain, batch.adversary(adv.E), batch.x).dual
    assert dual.solve(cp.CLARABEL, canon_backend="SCIPY") == batch.truth


def in_duality(batch):
    """The problem has been solved, and so has its dual, when the checks see them."""
    assert batch.dual.solve(cp.CLARABEL) == batch.truth
    certificate = adv.check_dual(batch.problem, batch.dual)
    assert certificate.ok and certificate.upper == batch.truth
    assert adv.check_kkt(batch.problem).ok
    if EVERY_CALL:
        assert adv.solve(batch.problem).upper == batch.truth


def is_quadrature(call):
    return call.name.startswith("quantum_")


def has_no_interior(call):
    """Its conic form has no strictly feasible point, so `check_dual` cannot prove the optima."""
    return is_quadrature(call) or call.name == "von_neumann_entr"


def cvxpy_cannot_solve(call):
    return call.name in ("real", "imag")


def chosen():
    return calls()[0] if EVERY_CALL else one_call_of_each()


def failures(check, some):
    """The calls that fail. They are tried together first, since their values add up."""
    try:
        check(Batch(tuple(some)))
    except Exception as error:
        if len(some) == 1:
            return [f"{check.__name__} of {some[0]}: {error!r}"]
        return [failure for call in some for failure in failures(check, [call])]
    return []


def test_every_dcp_atom_works_in_a_worst_case():
    checks = [as_support, as_moment, in_loss, in_derive] if EVERY_CALL else [as_both]
    exact = [call for call in chosen() if not (is_quadrature(call) or cvxpy_cannot_solve(call))]
    assert not [one for call in exact for check in checks for one in failures(check, [call])]


def test_every_dcp_atom_works_in_the_duality_tools():
    usual = [call for call in chosen() if not (has_no_interior(call) or cvxpy_cannot_solve(call))]
    batches = [usual[k : k + BATCH] for k in range(0, len(usual), BATCH)]
    assert not [one for batch in batches for one in failures(in_duality, batch)]


def test_a_quadrature_is_refused_in_a_worst_case():
    for call in filter(is_quadrature, chosen()):
        for check in (as_support, as_moment, in_loss, in_derive):
            with pytest.raises(adv.SpecError, match="quadrature"):
                check(Batch((call,)))


def test_an_atom_without_an_interior_has_the_right_dual():
    for call in filter(has_no_interior, chosen()):
        batch = Batch((call,))
        report = adv.check_dual(batch.problem, batch.dual)
        if call.name == "quantum_rel_entr" and cp.__version__.startswith("1.9."):
            assert not report.ok  # neither Clarabel nor SCS solves that release's conic form
        else:
            assert report.upper == batch.truth


@pytest.mark.parametrize("name, same", [("real", "conj"), ("imag", None)])
def test_what_cvxpy_cannot_solve_works_in_a_worst_case_and_is_refused_by_dual(name, same):
    batch = Batch((Call(name, ("vector",)),))
    unlimited = pytest.approx(SLOPE @ X + RADIUS * np.abs(SLOPE).sum())
    truth = Batch((Call(same, ("vector",)),)).truth if same else unlimited
    assert adv.worst_case(batch.gain, batch.adversary(adv.E), X).value == truth
    with pytest.raises(adv.SpecError, match="CVXPY itself cannot"):
        adv.dual(batch.problem)


NOT_DCP = {
    "ceil", "condition_number", "cumprod", "diff_pos", "dist_ratio", "eye_minus_inv", "floor",
    "gen_lambda_max", "gmatmul", "length", "one_minus_pos", "pf_eigenvalue", "Prod", "prod",
    "resolvent", "sign",
}  # fmt: skip
TESTED_BY_NAME = {"perspective", "QuadForm"}
"""The first takes only variables, and the second is what ``quad_form`` builds."""


def test_arguments_are_found_for_every_dcp_atom():
    """A new atom that fails here needs a new kind of argument, unless it is never DCP."""
    assert len(public_atoms()) > 100
    assert set(calls()[1]) <= NOT_DCP | TESTED_BY_NAME
