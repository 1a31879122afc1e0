"""What to tell the user about a model that is certified, but not what they hoped for."""

from collections.abc import Hashable

import numpy as np

from advsvm.fitting.sigma import strength_name
from advsvm.fitting.task import Model, Task
from advsvm.reformulate.scaling import room_about
from advsvm.spec.arrays import dense
from advsvm.spec.labels import listed
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import pose

_NO_WEIGHT = 1e-7  # of the largest weight: a conic solver's zero


def advice(task: Task, model: Model) -> str | None:
    """Why the weights are huge or zero, if they are, with a remedy."""
    if model.diverges:
        return (
            "No finite weights are optimal: columns that the adversary cannot move separate "
            "some rows from a class, so larger weights on them always do a little better. The "
            f"fit stopped with weights of up to {np.abs(model.stored.coef).max():.3g}. Set "
            "alpha, say to 1e-4, or give those columns some noise."
        )
    constant = ""
    if not model.W.any() and model.certificate.ok:
        constant = (
            f"W = 0 is optimal against {task.adversary!r}, so the model ignores X and predicts "
            "one class. "
        )
    if model.form != "direct" and (unused := _unbounded_columns(task, model)):
        return (
            f"{constant}The adversary can move these columns without limit, so their weights are "
            f"zero: {listed(unused)}. Bound their moments, or freeze them with xbar[j] == x[j]."
        )
    if constant:
        return (
            f"{constant}Lower {strength_name(task.adversary)}; if one class dominates, try "
            'class_weight="balanced".'
        )
    return None


def _unbounded_columns(task: Task, model: Model) -> list[Hashable]:
    """Those that the model ignores, since any weight on them makes the worst case infinite."""
    ignored = np.abs(model.W).max(axis=0) <= _NO_WEIGHT * np.abs(model.W).max()
    if not ignored.any() or task.embedding is not None:  # a kernel's features are no columns
        return []
    sample = task.sample
    loss, X = Loss.flat(sample.shape[1]), dense(sample.X)
    problem = pose(loss, task.adversary, X, sample.row_data, labels=sample.labels)
    room = room_about(problem, problem.X)
    unbounded = np.isinf(room.up + room.down).any(axis=0)
    names = sample.labels.columns or range(len(ignored))
    return [names[j] for j in np.flatnonzero(ignored & unbounded)]
