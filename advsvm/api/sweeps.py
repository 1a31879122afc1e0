"""A program whose numbers follow the user's parameters, so that CVXPY compiles it only once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import CANCELLATION
from advsvm.certify.candidate import Atoms
from advsvm.certify.lower import Measurement
from advsvm.errors import UncertifiedWarning, warn
from advsvm.reformulate.motion import Factor, Factors, MovingMatrix, Symbols
from advsvm.reformulate.planner import Compiled
from advsvm.reformulate.scaling import power_of_two
from advsvm.solvers.backend import maximise
from advsvm.solvers.diagnosis import refuse_empty
from advsvm.spec.bounds import SlackAt, at_current_values, parameters_of, without_bounds
from advsvm.spec.conic import ConicSet
from advsvm.spec.decisions import at_zero
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Values, current_values, fingerprint
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem, is_symmetric
from advsvm.spec.trees import square_root

_ONE = Factor()  # of the fixed terms, so that they too can be given another unit


class _Reading(NamedTuple):
    """The factors and the multipliers' unit, at the parameters' values with this fingerprint."""

    key: bytes
    factors: Factors
    unit: float


class _Computed(cp.CallbackParam):
    """A parameter that skips CVXPY's check of each value, a quarter of a small re-solve."""

    def __init__(
        self, compute: Callable[[], Array | float | None], shape: tuple[int, ...], name: str
    ) -> None:
        super().__init__(compute, shape, name=name)
        self._compute = compute

    @property
    def value(self) -> Array | float | None:
        return self._compute()


class Sweep:
    """The two sides of a template's program, with ``conic`` for its cones.

    Each factor of its motion is a ``cp.CallbackParam``, which CVXPY reads before every solve. The
    first of them to meet new values checks those, and works out all the factors.
    """

    def __init__(self, template: Problem, compiled: Compiled, conic: ConicSet) -> None:
        self._template, self._compiled, self._conic = template, compiled, conic
        self._motion, self._parameters = compiled.program.motion(), parameters_of(template)
        self._slacks = [SlackAt(c, template, template.X) for c in template.moments if c.bound]
        M, offset = compiled.cost_map
        self._first_costs = M @ at_zero(compiled.problem.loss) + offset
        self._latest: _Reading | None = None
        if fingerprint(self._parameters) is not None:
            refuse_empty(at_current_values(template))

    def dual(self) -> tuple[cp.Expression, list[cp.Constraint], cp.Expression | Array]:
        """The objective, the constraints and the cost. Only the first constraint has that cost."""
        compiled, G = self._compiled, self._motion.G
        gain, h = self._motion.gain.with_factor(_ONE), self._motion.h.with_factor(_ONE)
        M, offset = compiled.cost_map
        coefficients, ties = _without_parameters(compiled.problem.loss.coefficients())
        cost = gain.times(M @ coefficients + offset, self._symbols(gain, power=-1))
        y, members = self._conic.dual_variable()
        balance = G.transpose_times(y, self._symbols(G)) + cost
        h = h.scaled(1 / compiled.problem.n)
        objective = h.transpose_times(y, self._symbols(h, power=1))[0] + compiled.constant
        return objective, [(cp.hstack([balance, *ties]) if ties else balance) == 0, *members], cost

    def primal(self, z: cp.Variable) -> tuple[cp.Expression, list[cp.Constraint]]:
        """The point in the units of the fixed costs, and the constraints on it."""
        G, h, gain, height = self._motion.G, self._motion.h, self._motion.gain, len(self._conic.h)
        slack = G.times(z, self._symbols(G)) + h.times(np.ones(1), self._symbols(h))
        identity, zero = sp.eye_array(height, format="csr"), np.zeros(height)
        constraints = replace(self._conic, G=identity, h=zero).constraints(slack)
        point = gain.transpose_times(z, self._symbols(gain))
        theta = self._compiled.problem.loss.theta
        if theta is None or not theta.parameters():
            return point, constraints
        point, ties = _without_parameters(point)
        return point, [*constraints, *(tie == 0 for tie in ties)]

    def _symbols(self, matrix: MovingMatrix, power: int = 0) -> Symbols:
        """A parameter for each factor, times that power of the multipliers' unit."""
        name = f"a function of {' and '.join(p.name() for p in self._parameters)}"
        return {
            f: _Computed(partial(self._value_of, f, power), f.shape, name) for f in matrix.factors
        }

    def _value_of(self, factor: Factor, power: int) -> Array | float | None:
        if (key := fingerprint(self._parameters)) is None:
            return None
        if self._latest is None or self._latest.key != key:
            factors = {_ONE: 1.0, **self._checked_factors(current_values(self._parameters))}
            self._latest = _Reading(key, factors, self._unit(factors))
        return self._latest.factors[factor] * self._latest.unit**power

    def _unit(self, factors: Factors) -> float:
        """By the mean of the costs, since their median would vanish with the budget.

        A solver's tolerances grow with the length of its whole point, and its value is what the
        user gets. The root of the number of rows keeps that length near one.
        """
        sizes = np.abs(self._motion.gain.times(self._first_costs, factors))
        size = power_of_two(sizes[sizes > 0].mean()) if sizes.any() else 1.0
        return self._compiled.unit_for(float(size)) * self._compiled.problem.n**0.5

    def _checked_factors(self, values: Values) -> Factors:
        """An empty adversary has no worst case, and would make a chance constraint say nothing."""
        slacks = [slack(values) for slack in self._slacks]
        for c, slack in zip((one.constraint for one in self._slacks), slacks):
            if not np.isfinite(slack).all():
                raise c.error("the bound is not finite. Give the parameter another value.")
            if c.semidefinite and not is_symmetric(slack.reshape(-1, *c.slack.shape)):
                raise c.error("the bound is not symmetric. Give the parameter a symmetric value.")
        factors = self._motion.read(values)
        if self._motion.may_be_empty and not (self._may_stay(slacks) or self._solvable(factors)):
            refuse_empty(at_current_values(self._template))
            warn(
                "A solver finds no distribution that meets the adversary's constraints at these "
                "values of its parameters. Check them with worst_case.",
                UncertifiedWarning,
            )
        return factors

    def _may_stay(self, slacks: list[Array]) -> bool:
        """Whether the adversary may leave every row where it is."""
        for c, slack in zip((one.constraint for one in self._slacks), slacks):
            if c.semidefinite:
                holds = all(square_root(S) is not None for S in slack.reshape(-1, *c.slack.shape))
            else:
                holds = bool((slack == 0 if c.relation == "==" else slack >= 0).all())
            if not holds:
                return False
        return self._others_allow_staying

    @cached_property
    def _others_allow_staying(self) -> bool:
        others = without_bounds(self._template).with_loss(Loss.flat(self._template.d))
        with np.errstate(all="ignore"):
            residuals = Measurement(others, Atoms.at(others.X)).worst_residual()
        return bool((residuals <= CANCELLATION).all())

    def _solvable(self, factors: Factors) -> bool:
        G, h = self._motion.G.value(factors), self._motion.h.times(np.ones(1), factors)
        return maximise(replace(self._conic, G=G, h=h), np.zeros(G.shape[1])) is not None


def _without_parameters(
    vector: cp.Expression | Array,
) -> tuple[cp.Expression | Array, list[cp.Expression]]:
    """The vector, or a variable in its place and their difference.

    DPP allows no product of two expressions that both hold parameters.
    """
    if not (isinstance(vector, cp.Expression) and vector.parameters()):
        return vector, []
    copy = cp.Variable(vector.size)
    return copy, [copy - vector]
