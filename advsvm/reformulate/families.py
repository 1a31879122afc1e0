"""A problem's constraints as one of the families, and the base of the rules that need that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from advsvm.certify.cells import cut_into_cells
from advsvm.certify.upper import rows_are_alike
from advsvm.reformulate.norm_bounds import NormBound, norm_bound
from advsvm.reformulate.rule import Rule
from advsvm.spec.family import Family
from advsvm.spec.interval import Array
from advsvm.spec.linear_maps import Unreadable
from advsvm.spec.problem import Problem
from advsvm.spec.recognition import Roles, family_in, read_roles
from advsvm.spec.structure import Term, family


class Groups(NamedTuple):
    """Groups of rows that have the same slopes and the same constraints on δ.

    ``first`` holds a row of each group, and ``of_row`` each row's group. Unless ``shared``, each
    row is a group of its own.
    """

    first: Array
    of_row: Array
    shared: bool

    @classmethod
    def each_row(cls, n: int) -> "Groups":
        return cls(np.arange(n), np.arange(n), False)

    def on_rows(self, values: Array) -> Array:
        """From a line for each group to a line for each row."""
        return values[self.of_row] if self.shared else values

    def slopes(self, problem: Problem) -> Array:
        """The gradients ``(groups, L, d)`` of the pieces."""
        slopes = problem.loss.take(self.first).slopes().mid
        return np.broadcast_to(slopes, (len(self.first), *slopes.shape[1:]))


@dataclass(frozen=True)
class Spec:
    """A ``family``, with the constraints as written in their ``roles``."""

    family: Family
    roles: Roles

    @classmethod
    def of(cls, problem: Problem, by_entry: bool = False) -> "Spec | None":
        try:
            with np.errstate(all="ignore"):
                roles = read_roles(problem.constraints, problem.on(problem.X[:, None]), problem.d)
                return cls(family_in(roles, problem.constraints, by_entry), roles)
        except Unreadable:
            return None

    @cached_property
    def norm(self) -> NormBound | None:
        """The one bound on a norm, if the spec has nothing else but means and frozen entries."""
        return norm_bound(self.family, self.roles)

    @cached_property
    def shared(self) -> bool:
        """Whether nothing that was read differs between the rows."""
        arrays = []
        for slack in (*self.roles.means, *self.roles.faces, *self.roles.others):
            for affine in (slack.affine, *(charge.argument for charge in slack.charges)):
                arrays += [affine.offset, affine.slope.values]
            arrays += [charge.weight.values for charge in slack.charges]
        return all(len(array) == 1 for array in arrays)

    def groups(self, problem: Problem) -> Groups:
        """Rows share a dual point only if the checker too will find that they are alike."""
        first, of_row = problem.loss.groups(problem.n)
        worthwhile = self.shared and len(first) < problem.n
        if worthwhile and rows_are_alike(problem, cut_into_cells(problem), problem.X):
            return Groups(first, of_row, True)
        return Groups.each_row(problem.n)


def spec_for_rules(problem: Problem, terms: list[Term] | None) -> Spec | None:
    """The spec, unless its ``terms`` are a plain family, which has rules that need no more."""
    return Spec.of(problem) if family(terms) is None else None


class FamilyRule(Rule):
    """A formula for a `Spec`. Under ``form="auto"``, programs take the rows that it leaves open."""

    forms = ("direct", "auto")

    def __init__(
        self,
        problem: Problem,
        form: str,
        terms: list[Term] | None,
        read_spec: Callable[[], Spec | None],
    ) -> None:
        """``read_spec`` remembers its answer, so that all these rules share one reading."""
        super().__init__(problem, form, terms)
        self._read_spec = read_spec

    @property
    def spec(self) -> Spec | None:
        """Reading it takes half a millisecond, so a `refusal` asks its cheaper questions first."""
        return self._read_spec()

    @property
    def norm(self) -> NormBound | None:
        return self.spec.norm if self.spec else None

    def rows_at_once(self) -> int:
        """Half as many as usual, since the checker holds many arrays for a slope on each row."""
        return super().rows_at_once() // 2

    def spec_on(self, problem: Problem) -> Spec:
        """That of some rows of a problem that was accepted."""
        spec = self.spec
        if spec and not (spec.shared or problem is self.whole):
            spec = Spec.of(problem, by_entry=spec.family.limits is not None)
        assert spec
        return spec
