"""What differs between solvers: the names of their options, and their habits under CVXPY."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cvxpy as cp

from advsvm.reformulate.sizes import CVXPY, SPARSE_SOLVER, Footprint

SCS_ITERATIONS = 20_000
"""SCS gains few digits after so many, and its own limit is five times as long a wait."""

CVXOPT_FINEST = 1e-8
"""Asked for more, CVXOPT tends to break down, and CVXPY then keeps nothing of its work."""


@dataclass(frozen=True)
class Traits:
    """One solver's entry.

    Attributes
    ----------
    tolerances
        The options that ask for an accuracy, which is no finer than ``finest``.
    defaults
        Our other options.
    iteration_limits, time_limits
        The options that end a solve early. The latter come with their unit, in seconds.
    group
        The option that holds those limits, if CVXPY wants them in a dict of their own.
    names
        All of its options, if it would pass over a wrong one in silence.
    trapped_interrupt
        For a solver that catches Ctrl-C itself, whether its raw result says so.
    stacks_matrices
        Whether CVXPY can be trusted to hand it a stack of LMIs as one constraint.
    footprint
        The memory that a solve of one of our programs takes.
    """

    tolerances: tuple[str, ...] = ()
    finest: float = 0.0
    defaults: Mapping[str, object] = field(default_factory=dict)
    iteration_limits: tuple[str, ...] = ()
    time_limits: Mapping[str, float] = field(default_factory=dict)
    group: str | None = None
    names: tuple[str, ...] | None = None
    trapped_interrupt: Callable[[Any], bool] = lambda raw: False
    stacks_matrices: bool = False
    footprint: Footprint = CVXPY + SPARSE_SOLVER


_CATALOGUE = {
    cp.CLARABEL: Traits(
        tolerances=("tol_gap_abs", "tol_gap_rel", "tol_feas"),
        defaults={"accept_unknown": True},
        iteration_limits=("max_iter",),
        time_limits={"time_limit": 1.0},
        stacks_matrices=True,
        footprint=replace(SPARSE_SOLVER, dense=96),  # it holds a block in several layouts
    ),
    cp.SCS: Traits(
        tolerances=("eps_abs", "eps_rel"),
        defaults={"max_iters": SCS_ITERATIONS},
        iteration_limits=("max_iters",),
        time_limits={"time_limit_secs": 1.0},
        trapped_interrupt=lambda raw: "interrupted" in raw["info"]["status"],
        stacks_matrices=True,
    ),
    cp.CVXOPT: Traits(
        tolerances=("abstol", "reltol", "feastol"),
        finest=CVXOPT_FINEST,
        defaults={"kktsolver": "robust"},  # the usual one fails on some programs even at 1e-7
        iteration_limits=("maxiters", "max_iters"),
        names=(
            *("abstol", "reltol", "feastol", "maxiters", "max_iters"),
            *("refinement", "kktsolver", "kktreg", "debug"),
        ),
        footprint=replace(CVXPY, pair=16),
    ),
    cp.HIGHS: Traits(
        iteration_limits=("simplex_iteration_limit", "ipm_iteration_limit", "qp_iteration_limit"),
        time_limits={"time_limit": 1.0},
    ),
    cp.OSQP: Traits(
        iteration_limits=("max_iter",),
        time_limits={"time_limit": 1.0},
        trapped_interrupt=lambda raw: raw.info.status == "interrupted",
    ),
    cp.SCIPY: Traits(
        iteration_limits=("maxiter",),
        time_limits={"time_limit": 1.0},
        group="scipy_options",
        names=("scipy_options",),
    ),
    cp.GLPK: Traits(
        iteration_limits=("it_lim",), time_limits={"tm_lim": 1e-3}, group="glpk", names=("glpk",)
    ),
    cp.ECOS: Traits(
        iteration_limits=("max_iters",),
        trapped_interrupt=lambda raw: raw["info"]["exitFlag"] == -4,  # ECOS_SIGINT
    ),
    cp.PIQP: Traits(iteration_limits=("max_iter",)),
    cp.QOCO: Traits(iteration_limits=("max_iters",)),
    cp.GUROBI: Traits(
        iteration_limits=("BarIterLimit", "IterationLimit"), time_limits={"TimeLimit": 1.0}
    ),
    cp.MOSEK: Traits(
        iteration_limits=("MSK_IPAR_INTPNT_MAX_ITERATIONS", "MSK_IPAR_SIM_MAX_ITERATIONS"),
        time_limits={"MSK_DPAR_OPTIMIZER_MAX_TIME": 1.0},
        group="mosek_params",
    ),
}


def traits_of(name: str) -> Traits:
    """A solver that is not listed runs with its own defaults."""
    return _CATALOGUE.get(name) or Traits()
