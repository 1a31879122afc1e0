"""Refuse a function whose domain would confine the adversary without the user having said so."""

from advsvm.spec.domains import imposed
from advsvm.spec.interval import Array
from advsvm.spec.nodes import constant
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import nonnegative


def check_domains(problem: Problem, centre: Array) -> None:
    regions = [region.constraint for region in problem.loss.regions]
    at = problem.on(centre[:, None])
    loss = [Constraint("<=", constant(0.0), problem.loss.features)] if problem.loss.features else []
    for c in (*problem.constraints, *regions, *loss):
        for node in c.slack.walk():
            if not (node.random and node.one_sided) or nonnegative(node.args[0]):
                continue
            if node.multiplies:  # an odd power whose base is known not to be negative
                continue
            base, stated = node.args[0], [*problem.support, *_same_region(problem, c)]
            if not (at(base) > 0).all() and not imposed(base, stated, at, centre.shape):
                raise c.error(
                    "CVXPY would silently confine the argument of this power or logarithm to be "
                    "non-negative. State that bound as a constraint if you mean it, or use cp.abs "
                    "or cp.pos."
                )


def _same_region(problem: Problem, c: Constraint) -> list[Constraint]:
    pieces = {region.constraint: region.binds.any(axis=1) for region in problem.loss.regions}
    return [other for other in pieces if c in pieces and (pieces[other] == pieces[c]).all()]
