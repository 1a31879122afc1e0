"""``worst_case``."""

from numpy.typing import ArrayLike

from advsvm.certify.certificate import warn_unless_ok
from advsvm.certify.results import WorstCase
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.options import checked
from advsvm.spec.adversary import Adversary
from advsvm.spec.problem import pose


def worst_case(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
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
    result = quiet_worst_case(loss, adversary, x, row_data, form, solver, tol)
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
) -> WorstCase:
    """``worst_case`` without the warning."""
    options, problem = checked(form, solver, tol), pose(loss, adversary, x, row_data)
    return evaluate(problem.with_loss(problem.loss.numeric()), options)
