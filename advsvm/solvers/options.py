"""What a user may ask of a solve."""

from dataclasses import dataclass

import numpy as np

from advsvm.reformulate.planner import check_form
from advsvm.solvers.backend import solver_name
from advsvm.spec.arrays import as_tolerance

FINEST, COARSEST = 1e-13, 1e-8
"""No solver reaches more in float64, and less would make its atoms hard to tell from its noise."""


@dataclass(frozen=True)
class Options:
    form: str
    solver: str | None
    tol: float

    def accuracy(self, share: float) -> float:
        """What to ask of a solver, for a share of ``tol``."""
        return float(np.clip(self.tol * share, FINEST, COARSEST))


def checked(form: str, solver: str | None, tol: float) -> Options:
    check_form(form)
    return Options(form, None if solver is None else solver_name(solver), as_tolerance(tol))
