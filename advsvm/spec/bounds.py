"""A problem whose bounds on moments are to follow the user's parameters.

Such a problem is a *template*. Each constraint with a parameter reads ``moment <= right``, where
``right`` holds the values that it was first given, and its ``bound`` gives any others.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from advsvm.errors import SpecError
from advsvm.spec.adversary import Adversary
from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node
from advsvm.spec.parameters import (
    Bound,
    Values,
    first_values,
    moment_and_bound,
    parameters_in,
    with_numbers,
)
from advsvm.spec.problem import Problem, checked_constraints, read_problem
from advsvm.spec.tracing import Constraint, at_values, trace_with_parameters
from advsvm.spec.trees import quote


def pose_template(
    loss: object, adversary: Adversary, x: ArrayLike, row_data: ArrayLike | None = None
) -> Problem:
    """As ``pose``, for a program that outlives the call. Without parameters they are the same."""
    problem = read_problem(trace_with_parameters, loss, adversary, x, row_data)
    constraints = tuple(_with_bound(c, problem) for c in problem.constraints)
    return checked_constraints(replace(problem, constraints=constraints))


def _with_bound(c: Constraint, problem: Problem) -> Constraint:
    if "given" not in c.slack.uses:
        return c
    parameters = parameters_in(c.slack)
    if not c.moments:
        raise c.error(
            f"the parameter {quote(parameters[0])} shapes the support, and a program can follow "
            "only a bound on a moment. Pass its .value, and build the program again when that "
            "changes."
        )
    try:
        moment, right = moment_and_bound(c.slack)
    except SpecError as error:
        raise c.error(error) from None
    values = first_values(parameters, sets_units=c.curved)
    at_values(c, values)  # which refuses whatever is wrong beside the parameters
    by_row = bool(right.uses & {"x", "row_data"})
    bound = Bound(parameters, partial(_bound_at, problem, right), by_row)
    return replace(c, left=moment, right=with_numbers(right, values), bound=bound)


def _bound_at(problem: Problem, right: Node, values: Values) -> Array:
    return problem.on(problem.X[:, None]).flat(with_numbers(right, values))[:, 0]


def parameters_of(template: Problem) -> list[cp.Parameter]:
    found = {id(p): p for c in template.constraints if c.bound for p in c.bound.parameters}
    return list(found.values())


def at_current_values(template: Problem) -> Problem:
    """The problem as if the user had typed the values that the parameters have now."""
    if not template.parametric:
        return template
    constraints = tuple(at_values(c) if c.bound else c for c in template.constraints)
    return checked_constraints(replace(template, constraints=constraints))


def with_bounds(template: Problem, bounds: Mapping[Constraint, Array]) -> Problem:
    """The same trees with other right sides ``(1 or n, size)``, for some constraints."""
    constraints, leaves = [], dict(template.loss.leaves)
    for index, c in enumerate(template.constraints):
        if c in bounds:
            name, shape = f"bound {index}", c.slack.shape
            right = np.broadcast_to(bounds[c], (template.n, c.slack.size))
            leaves[name] = right.reshape(template.n, *shape)
            c = replace(c, right=Node(name, shape), bound=None)
        constraints.append(c)
    loss = replace(template.loss, leaves=leaves)
    return replace(template, constraints=tuple(constraints), loss=loss)


def without_bounds(template: Problem) -> Problem:
    """The constraints that hold whatever the parameters are."""
    return replace(template, constraints=tuple(c for c in template.constraints if not c.bound))


class SlackAt:
    """The slack ``(1 or n, size)`` of a constraint with a bound, if each row stays at its point."""

    def __init__(self, c: Constraint, problem: Problem, points: Array) -> None:
        assert c.bound
        spent = problem.on(points[:, None], pool=True).flat(c.left)[:, 0]
        self.constraint, self._bound, self._spent = c, c.bound, shared_line(spent)

    def __call__(self, values: Values) -> Array:
        return self._bound.at(values) - self._spent


def shared_line(lines: Array) -> Array:
    """One line for all, if they are equal."""
    return lines[:1] if (lines == lines[0]).all() else lines
