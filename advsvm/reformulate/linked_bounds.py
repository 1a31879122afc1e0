"""The bounds that move in a part of a sum, whose rows are the coordinates of the whole's."""

from dataclasses import replace
from functools import partial

import numpy as np

from advsvm.certify.parts import Link, Part
from advsvm.spec.interval import Array
from advsvm.spec.parameters import Bound, Values
from advsvm.spec.problem import Problem


def with_linked_bounds(part: Part) -> Problem:
    """The part's problem, as a template if any of its constraints stems from a bound that moves."""
    problem, constraints = part.problem, []
    if not any(link.written.bound for link in part.links):
        return problem
    for c in problem.constraints:
        links = [link for link in part.links if link.own is c and link.written.bound]
        if links:
            first = problem.on(problem.X[:, None], pool=True).flat(c.right)[:, 0]
            bounds = [link.written.bound for link in links if link.written.bound]
            parameters = {id(p): p for bound in bounds for p in bound.parameters}
            at = partial(_bound_at, part, links, first)
            c = replace(c, bound=Bound(tuple(parameters.values()), at, by_row=not c.pooled))
        constraints.append(c)
    return replace(problem, constraints=tuple(constraints))


def _bound_at(part: Part, links: list[Link], first: Array, values: Values) -> Array:
    """The ``first`` bounds, with each entry that has a link taken from the whole."""
    bounds = np.array(np.broadcast_to(first, (part.problem.n, 1))).reshape(-1, part.copies)
    written = {link.written.bound for link in links}
    wholes = {bound: bound.at(values) for bound in written if bound}
    for link in links:
        assert link.written.bound
        whole = wholes[link.written.bound]
        copies = slice(None) if link.copy is None else [link.copy]
        bounds[:, copies] = whole[part.rows % len(whole), link.entry, None]
    return bounds.reshape(-1, 1)[: 1 if links[0].own.pooled else None]
