"""One machine for each pair of classes: start from libsvm or a program, polish, and certify."""

from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np

from advsvm.certify.budget import TRAINER_SHARE
from advsvm.certify.certificate import Certificate, judge
from advsvm.errors import SpecError
from advsvm.fitting.classical.machines import CAPS, Machine, checked_machine, hard_margin_machine
from advsvm.fitting.classical.polish import polish
from advsvm.fitting.classical.programs import solve_program
from advsvm.fitting.classical.rows import KernelRows
from advsvm.spec.interval import EPS, Array

_FEW_CLASSES = 5  # with more, a last round of polishing for each pair would be felt


@dataclass(frozen=True)
class Pairs:
    """The machines, and ``αᵢ yᵢ`` in libsvm's layout with a column for every row."""

    machines: list[Machine]
    coef: Array
    n_iter: Array
    certificate: Certificate


def fit_pairs(
    rows: KernelRows, labels: Array, classes: Array, C: Array, form: str, tol: float
) -> Pairs:
    """``labels`` are places in ``classes``. ``C`` is each row's, infinite for a hard margin."""
    covers, hard, K = rows.assumption(), np.isinf(C).all(), len(classes)
    if hard:
        C = np.full(len(C), CAPS[0] / (rows.squared_radius() or 1.0))
    if form == "auto":
        coef, n_iter = rows.libsvm(labels, C, tol)
    else:
        coef, n_iter = np.zeros((K - 1, len(labels))), np.zeros(comb(K, 2), int)

    def solve(pair: KernelRows, y: Array, C: Array, start: Array) -> Machine:
        alpha = y * start if form == "auto" else solve_program(form, pair.features(), y, C)
        if hard:
            return hard_margin_machine(pair, y, C, alpha, tol)
        exact = K <= _FEW_CLASSES
        solution = polish(alpha, y, C, pair.block, pair.product, TRAINER_SHARE * tol, exact)
        return checked_machine(pair, y, C, solution, tol)

    machines = []
    for i, j in combinations(range(K), 2):
        index = np.flatnonzero((labels == i) | (labels == j))
        signs = np.where(labels[index] == i, 1.0, -1.0)
        place = np.where(signs > 0, j - 1, i), index
        machine = solve(rows.take(index), signs, C[index], coef[place])
        if hard and machine.bounds.upper == np.inf:
            raise _not_separated(classes[[i, j]], machine)
        coef[place] = machine.dual_coef
        machines.append(machine)
    return Pairs(machines, coef, n_iter, _certificate(machines, tol, covers))


def _not_separated(pair: Array, machine: Machine) -> SpecError:
    """The dual's value bounds ``‖θ‖²/2`` from below, and so the margin from above."""
    first, second = pair.tolist()
    widest = (2 * machine.bounds.lower) ** -0.5 if machine.bounds.lower > 0 else np.inf
    return SpecError(
        f"C=inf asks for a hard margin, but the classes {first!r} and {second!r} are not separable "
        f"with this kernel, or only by a margin below {widest:.2g}. Use a finite C. If the "
        "features differ widely in size, standardise them."
    )


def _certificate(machines: list[Machine], tol: float, covers: str | None) -> Certificate:
    """Add up the pairs' bounds. Each pair must be certified on its own."""
    hint = "A smaller C, or standardised features, make the problem easier."
    pairs = [machine.bounds for machine in machines]
    each = [judge(b.lower, b.upper, 0.0, tol=tol, scale=b.upper, hint=hint) for b in pairs]
    reason = next((c.reason for c in each if not c.ok), None)
    rounding = (len(pairs) - 1) * EPS  # no term is negative
    lower = sum(b.lower for b in pairs) * (1 - rounding)
    upper = sum(b.upper for b in pairs) * (1 + rounding)
    return Certificate(lower, upper, 0.0, not reason, reason, covers)
