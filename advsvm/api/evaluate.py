"""``worst_case`` and ``best_case``."""

import re

import numpy as np
from numpy.typing import ArrayLike

from advsvm.certify.certificate import cause, judge, warn_unless_ok
from advsvm.certify.results import BestCase, WorstCase
from advsvm.memory import within_memory
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.options import SolverOptions, checked
from advsvm.spec.adversary import Adversary
from advsvm.spec.negation import negated
from advsvm.spec.problem import pose

_OPPOSITES = {"worst case": "best case", "upper bound": "lower bound", "raises": "lowers"}


def worst_case(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
    solver_options: SolverOptions = None,
) -> WorstCase:
    """The largest expected loss over the adversary's distributions, bounded from both sides.

    Parameters
    ----------
    loss : MaxAffine, a hinge, probability(...), or a function of xbar
        CVXPY variables in it count at their current values.
    adversary : Adversary
    x : scalar, point (d,) or rows (n, d)
        For rows, the value is the mean over them.
    row_data : array with one entry per row, optional
        Passed to a spec that has a parameter of that name.
    form : {"auto", "direct", "reduced", "cone", "lmi"}
    solver : str, optional
        By default Clarabel.
    tol : float
        The relative gap and residual at which the certificate is ``ok``.
    solver_options : dict, optional
        For the solver, under its own names. They win over advsvm's. A limit on iterations or time
        holds for each solve, and reaching it ends the retries. A closed form ignores them.

    Returns
    -------
    WorstCase
        If its certificate is not ``ok``, an ``UncertifiedWarning`` is given too.

    Examples
    --------
    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> r = worst_case(lambda z: cp.pos(1 - z), adv.MeanSquare(3), 0)
    >>> round(r.value, 6), r.certificate.ok
    (1.5, True)
    """
    result = quiet_worst_case(loss, adversary, x, row_data, form, solver, tol, solver_options)
    warn_unless_ok(result.certificate)
    return result


def quiet_worst_case(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
    solver_options: SolverOptions = None,
) -> WorstCase:
    """``worst_case`` without the warning."""
    options = checked(form, solver, tol, solver_options)
    with within_memory(form):
        problem = pose(loss, adversary, x, row_data)
        return evaluate(problem.with_loss(problem.loss.numeric()), options)


def best_case(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
    solver_options: SolverOptions = None,
) -> BestCase:
    """The smallest expected loss over the adversary's distributions, bounded from both sides.

    The arguments and the result are those of `worst_case`, but ``value`` is the lower bound, which
    is the safe side here. The distributions earn the upper one.

    Examples
    --------
    Berger's bound on the mean size of a number with known second and fourth moments:

    >>> import cvxpy as cp
    >>> from advsvm import Adversary, E
    >>> moments = Adversary(lambda z, x: [E(z) == 0, E(z**2) == 1, E(z**4) == 3])
    >>> round(best_case(cp.abs, moments, 0).value, 5)
    0.57735
    """
    with within_memory():
        problem = pose(loss, adversary, x, row_data)
        opposite = negated(loss, problem)
    worst = quiet_worst_case(opposite, adversary, x, row_data, form, solver, tol, solver_options)
    result = _mirrored(worst, 0.0 if problem.loss.probability else -np.inf, tol)
    warn_unless_ok(result.certificate)
    return result


def _mirrored(worst: WorstCase, least: float, tol: float) -> BestCase:
    """The best case, from the worst case of the negative of a loss that is at ``least`` so much."""
    found, curves = worst.certificate, worst._curves
    hint = re.sub("|".join(_OPPOSITES), lambda words: _OPPOSITES[words[0]], cause(found))
    lower, upper = max(least, 0 - found.upper), 0 - found.lower
    certificate = judge(lower, upper, found.residual, tol=tol, scale=worst._scale, hint=hint)

    def mirrored_curves(row: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert curves
        loss, bound = curves(row, points)
        return -loss, -bound

    return BestCase(
        lower,
        np.maximum(0 - worst.values, least),
        certificate,
        worst.distributions,
        worst.attained,
        [None if price is None else -price for price in worst.multipliers],
        worst.form,
        worst._scale,
        mirrored_curves,
        worst._labels,
    )
