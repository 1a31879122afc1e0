"""Choose between a dedicated solver (``direct.py``) and the compiler (``compiled.py``)."""

from contextlib import suppress

from scipy import sparse

from advsvm.certify.families.comparison import PLAIN
from advsvm.errors import AdvsvmError, SpecError, warn
from advsvm.fitting.compiled import (
    by_compiled_program,
    constant_if_optimal,
)
from advsvm.fitting.direct import Referee, by_dedicated_solver
from advsvm.fitting.sample import Sample
from advsvm.fitting.task import Centred, Model, Task
from advsvm.solvers.interrupts import through_numba
from advsvm.spec.family import Family
from advsvm.spec.recognition import NoFamily
from advsvm.trainers.families.choice import refusal
from advsvm.trainers.train import Callback

_DENSE_ENTRIES = 10**7  # a program on more entries would take hours
_QUICK_VARIABLES = 30_000  # a few seconds of Clarabel
_INSTANT_VARIABLES = 3_000  # a fraction of a second, and less than loading a row solver takes
_LARGEST_ENTRY = 1e150  # the squares of larger ones overflow, unless the compiler scales them


def solve(
    task: Task, progress: Callback, referee: Referee | None = None, centred: Centred | None = None
) -> Model:
    """Minimise the mean worst-case loss, plus the ridge."""
    family = task.family
    if task.loss == "log" and (reason := _log_loss_refusal(task)):
        raise SpecError(reason)
    if isinstance(family, NoFamily):
        if task.form == "direct":
            raise SpecError(
                f'form="direct" needs an adversary with a dedicated solver. {family.reason}. Leave '
                'form="auto" to train it as a compiled program.'
            )
        return _instead_of_direct(task, f"No dedicated solver applies: {family.reason}.", progress)
    # On the four plain moments, a large compiled program would do no better than their solvers.
    plain, may_compile = family.kind in PLAIN and not family.units, _may_compile(task)
    overflows = may_compile and abs(task.sample.X).max() > _LARGEST_ENTRY
    instant = may_compile and family.limits and task.variables <= _INSTANT_VARIABLES
    if task.form not in ("auto", "direct") or instant or (overflows and not plain):
        return _instead_of_direct(task, "", progress)

    with through_numba():
        model = by_dedicated_solver(
            task, family, progress, referee or Referee(task, family), centred
        )
    affordable = task.variables <= _QUICK_VARIABLES or not plain
    if not model.certificate.ok and affordable and may_compile and not overflows:
        with suppress(AdvsvmError):
            why = f"The dedicated solver left a gap of {model.certificate.gap:.1e}."
            backup = _instead_of_direct(task, why, None)
            return backup if backup.certificate.ok else model
    return model


def _log_loss_refusal(task: Task) -> str | None:
    family = task.family if isinstance(task.family, Family) else None
    reason = refusal(family, len(task.sample.classes))
    return reason and f"{task.adversary!r} will not do. {reason}"


def _may_compile(task: Task) -> bool:
    """Whether the compiled program may stand in for a dedicated solver."""
    free = (task.form, task.loss, task.max_iter) == ("auto", "hinge", None)
    return free and isinstance(task.sample, Sample)


def _instead_of_direct(task: Task, why: str, progress: Callback | None) -> Model:
    """Train by the compiled program. If that is slow and was not asked for, say ``why`` first."""
    n, d = task.sample.shape
    if sparse.issparse(task.sample.X) and n * d > _DENSE_ENTRIES:
        raise SpecError(
            f"A compiled program would make this {n:,} x {d:,} sparse matrix dense. {why} Leave "
            'form="auto", and use an adversary with a dedicated solver, such as MeanNorm, '
            "MeanSquare, Wasserstein or Ball."
        )
    if task.form == "auto" and task.variables > _QUICK_VARIABLES:
        warn(
            f"{why} So this fit uses a conic program of about {task.variables:,} variables, which "
            'may take minutes. Change that constraint, or pass form="cone" to go on in silence.',
        )
    model = by_compiled_program(task)
    if progress:
        progress(1, model.certificate.lower, model.certificate.upper)
    return constant_if_optimal(task, model)
