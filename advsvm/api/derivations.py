"""``derive``."""

from numpy.typing import ArrayLike

from advsvm.derivation.plan import planned
from advsvm.derivation.result import Derivation
from advsvm.derivation.statement import state
from advsvm.errors import SpecError
from advsvm.memory import within_memory
from advsvm.spec.adversary import Adversary, in_order
from advsvm.spec.problem import pose


def derive(
    loss: object,
    adversary: Adversary,
    x: ArrayLike,
    row_data: ArrayLike | None = None,
    form: str = "cone",
) -> Derivation:
    """The duality argument for a worst case, in symbols, and the two programs that it ends in.

    Parameters
    ----------
    loss : MaxAffine, a hinge, probability(...), or a function of xbar
        With CVXPY variables in it, the derivation is that of training. Parameters count at their
        current values.
    adversary : Adversary
        Its keywords keep their names. To find them, its function is run again for each.
    x : scalar, point (d,) or rows (n, d)
    row_data : array with one entry per row, optional
    form : {"cone", "lmi"}
        With ``"lmi"``, all quadratics go into a matrix inequality.

    Returns
    -------
    Derivation
        Nothing has been solved.

    Examples
    --------
    >>> import advsvm as adv
    >>> derivation = derive(adv.hinge([1, 2], +1), adv.MeanSquare(0.3), [0.5, 0.2])
    >>> print(derivation)
    1. The adversary's problem
    ...
        minimise    γ + σ α
    ...
    >>> print(f"{derivation.dual.solve('CLARABEL'):.5f} {derivation.multipliers[1].value:.3f}")
    0.66441 1.017
    """
    if not isinstance(form, str) or form not in ("cone", "lmi"):
        raise SpecError(f'derive has the forms "cone" and "lmi", not {form!r}.')
    with within_memory():
        problem = pose(loss, adversary, x, row_data).expanded()
        adversary = in_order(adversary, problem.labels.columns, problem.d)
        return Derivation(planned(state(problem, adversary), form))
