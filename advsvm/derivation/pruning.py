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
from advsvm.derivation.programs import Model, settings
from advsvm.derivation.relations import slack
from advsvm.spec.interval import EPS, Array

_ROUNDING = 4 * EPS  # relative: two edges this close are one, as those of 0.1 z >= 0.3 and z >= 3


class Face(NamedTuple):
    """``normal·z + offset >= 0``, from the condition at a ``position``."""

    offset: float
    strict: bool
    position: int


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
    for at in settings(list(dict.fromkeys(i for c in linear.values() for i in c.indices))):
        tightest = faces.tightest(at)
        needed |= {conditions[face.position] for face in tightest.values()}
        is_empty, closure_is_empty = _emptiness(tightest)
        inhabited |= not is_empty
        on_edge |= is_empty and not closure_is_empty
    kept = tuple(dict.fromkeys(c for c in conditions if c in needed))
    return Pruned(kept, on_edge) if inhabited else None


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

    def tightest(self, at: At) -> dict[tuple[float, ...], Face]:
        """For each normal, the face that cuts off most. Those that cut off nothing are left out."""
        tightest: dict[tuple[float, ...], Face] = {}
        for position, c in self._conditions.items():
            normals, offsets = self._numbers(position, at)
            if c.kind == "==":
                normals, offsets = np.vstack([normals, -normals]), np.r_[offsets, -offsets]
            for normal, offset in zip(normals, offsets):
                length, strict = np.abs(normal).max(), c.kind == ">"
                if not length and (offset > 0 or offset == 0 and not strict):
                    continue
                key, face = (
                    tuple(normal / (length or 1)),
                    Face(offset / (length or 1), strict, position),
                )
                old = tightest.setdefault(key, face)
                if (face.offset, not face.strict) < (old.offset, not old.strict):
                    tightest[key] = face
        return tightest

    def _numbers(self, position: int, at: At) -> tuple[Array, Array]:
        along = [{**at, self._axis: axis} for axis in range(self._axis.size)]
        columns = [np.ravel(self._model.value(self._slopes[position], one)) for one in along]
        return np.column_stack(columns), np.ravel(self._model.value(self._offsets[position], at))


def _emptiness(faces: dict[tuple[float, ...], Face]) -> tuple[bool, bool]:
    """Whether two opposite faces leave no point, and whether they would if neither were strict."""
    is_empty = closure_is_empty = False
    for normal, face in faces.items():
        if opposite := faces.get(tuple(-entry for entry in normal)):
            width = face.offset + opposite.offset
            rounding = _ROUNDING * (abs(face.offset) + abs(opposite.offset))
            closure_is_empty |= width < -rounding
            is_empty |= width < -rounding or (face.strict and width <= rounding)
    return is_empty, closure_is_empty
