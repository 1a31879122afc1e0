"""Which cells are empty, and which conditions add nothing, as far as parallel faces show that.

On the line this decides both questions. In more dimensions an empty cell may go unnoticed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from advsvm.derivation import algebra as al
from advsvm.derivation.expression import At, Expr, Index, Name
from advsvm.derivation.linearity import fixed_part, is_affine, moving_part
from advsvm.derivation.notation import data
from advsvm.derivation.programs import Model, assignments
from advsvm.derivation.relations import slack
from advsvm.spec.interval import EPS, Array

_ROUNDING = 4 * EPS  # relative: two edges this close are one, as those of 0.1 z >= 0.3 and z >= 3


class Face(NamedTuple):
    """``normal·z + offset >= 0``, from the condition at a ``position``."""

    offset: float
    strict: bool
    position: int
    opposite: bytes


class Pruned(NamedTuple):
    """If ``on_edge``, the cell is empty for some rows only because an inequality is strict."""

    conditions: tuple[Expr, ...]
    on_edge: bool


def pruned(conditions: Sequence[Expr], point: Expr) -> Pruned | None:
    """None if no point meets the conditions, on any row."""
    linear = {
        position: c
        for position, c in enumerate(conditions)
        if c.kind in ("<=", ">=", ">", "==") and is_affine(slack(c))
    }
    faces = _Faces(linear, point)
    needed, inhabited, on_edge = set(conditions) - set(linear.values()), False, False
    for at in assignments(list(dict.fromkeys(i for c in linear.values() for i in c.indices))):
        tightest = faces.tightest(at)
        needed |= {conditions[face.position] for face in tightest.values()}
        is_empty, closure_is_empty = _emptiness(tightest)
        inhabited |= not is_empty
        on_edge |= is_empty and not closure_is_empty
    kept = tuple(dict.fromkeys(c for c in conditions if c in needed))
    return Pruned(kept, on_edge) if inhabited else None


class _Normal(NamedTuple):
    """A face's normal and its opposite, as keys, once they are divided by the ``length``."""

    key: bytes
    opposite: bytes
    length: float


class _Faces:
    def __init__(self, conditions: dict[int, Expr], point: Expr) -> None:
        self._conditions, self._model = conditions, Model()
        self._axis = Index(Name("", "", ""), point.size, depth=0)
        units = data(self._axis.name, np.eye(point.size), (self._axis,))
        slacks = {position: slack(c) for position, c in conditions.items()}
        self._offsets = {position: fixed_part(one) for position, one in slacks.items()}
        self._slopes = {
            position: al.substituted(moving_part(one), {point: units})
            for position, one in slacks.items()
        }
        self._known: dict[tuple[int, ...], list[_Normal]] = {}

    def tightest(self, at: At) -> dict[bytes, Face]:
        """For each normal, the face that cuts off most. Those that cut off nothing are left out."""
        tightest: dict[bytes, Face] = {}
        for position, c in self._conditions.items():
            offsets = np.ravel(self._model.value(self._offsets[position], at)).tolist()
            strict = c.kind == ">"
            for (key, opposite, length), offset in zip(self._normals(position, at), offsets):
                sides = [(key, opposite, offset), (opposite, key, -offset)]
                for own, other, height in sides if c.kind == "==" else sides[:1]:
                    if not length and (height > 0 or (height == 0 and not strict)):
                        continue
                    face = Face(height / (length or 1), strict, position, other)
                    old = tightest.setdefault(own, face)
                    if (face.offset, not face.strict) < (old.offset, not old.strict):
                        tightest[own] = face
        return tightest

    def _normals(self, position: int, at: At) -> list[_Normal]:
        slope = self._slopes[position]
        key = position, *(at[index] for index in slope.indices if index is not self._axis)
        if key not in self._known:
            along = [{**at, self._axis: axis} for axis in range(self._axis.size)]
            normals = np.column_stack([np.ravel(self._model.value(slope, one)) for one in along])
            self._known[key] = list(map(_normal, normals))
        return self._known[key]


def _normal(slope: Array) -> _Normal:
    length = float(np.abs(slope).max())
    unit = slope / (length or 1)
    return _Normal((0.0 + unit).tobytes(), (0.0 - unit).tobytes(), length)  # with no negative zero


def _emptiness(faces: dict[bytes, Face]) -> tuple[bool, bool]:
    """Whether two opposite faces leave no point, and whether they would if neither were strict."""
    is_empty = closure_is_empty = False
    for face in faces.values():
        if opposite := faces.get(face.opposite):
            width = face.offset + opposite.offset
            rounding = _ROUNDING * (abs(face.offset) + abs(opposite.offset))
            closure_is_empty |= width < -rounding
            is_empty |= width < -rounding or (face.strict and width <= rounding)
    return is_empty, closure_is_empty
