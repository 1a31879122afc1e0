"""The upper bound: a feasible point, whose levels the checker has put above their worst cases."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from advsvm.certify.certificate import cause
from advsvm.decisions.joint import Answer, Joint
from advsvm.duality.bounds import feasible_point, value_at
from advsvm.duality.optimum import Optimum
from advsvm.reformulate.scaling import power_of_two
from advsvm.spec.interval import Array

ROUND, NOISE = 2.0**-6, 1e-7
"""As shares of an entry's unit: a multiple of the first is round, and the second is a solver's
error."""


@dataclass(frozen=True)
class Decision:
    """A point ``z`` of the outer program, which is feasible to rounding.

    Attributes
    ----------
    value
        The objective there, rounded up, plus what the solver's prices say that any excess gains.
    y
        The solver's multipliers for the outer program.
    excess
        The most by which a worst case may exceed its level, relative to its size.
    doubt
        Why a worst case has no finite bound, if so.
    """

    z: Array
    value: float
    y: Array
    excess: float = 0.0
    doubt: str = ""


def decisions(joint: Joint, answer: Answer) -> Iterator[Decision]:
    """The solver's point, and then the same with the entries that are nearly round made so.

    Against an unlimited adversary, only a slope of exactly zero has a finite worst case.
    """
    found, units = answer.outer, joint.outer.scaling.units
    step = power_of_two(ROUND * units)
    rounded = np.round(found.z / step) * step
    near = np.abs(found.z - rounded) <= NOISE * units
    near[sum(v.size for v in joint.model.variables) :] = False
    tidy = replace(found, z=np.where(near, rounded, found.z), reach=np.where(near, 0, found.reach))
    for start in [found, tidy] if (tidy.z != found.z).any() else [found]:
        point = feasible_point(joint.outer, start, lenient=True)
        if point is not None:
            yield _checked(joint, answer, replace(found, z=joint.model.assign(point)))


def _checked(joint: Joint, answer: Answer, point: Optimum) -> Decision:
    """Hold the decisions, put each level at its proved bound, and let the other columns follow."""
    model, search = joint.model, joint.outer
    plain = Decision(point.z, value_at(search, point.z), answer.y)
    if not model.terms:
        return plain
    proved = [saddle.upper_bound(joint.options) for saddle in answer.saddles]
    for certificate in proved:
        if not np.isfinite(certificate.upper):
            return replace(plain, excess=np.inf, doubt=cause(certificate))
    bounds = np.array([certificate.upper for certificate in proved])
    held = np.r_[point.z[: model.n_decisions], bounds]
    if (z := feasible_point(search, point, held, lenient=True)) is not None:
        return Decision(z, value_at(search, z), answer.y)
    over = np.maximum(bounds - point.z[model.levels], 0)
    worth = float(over @ [saddle.price for saddle in answer.saddles])
    excess = float(np.max(over / [saddle.size for saddle in answer.saddles]))
    return replace(plain, value=plain.value + worth, excess=excess)
