"""What users type to declare events and unions: ``P``, ``either`` and CVXPY's ``FiniteSet``.

Each becomes an `Indicator`. A union is the constraint that its indicator is one.
"""

from collections.abc import Sequence

import cvxpy as cp
import numpy as np
from cvxpy.constraints import Equality, Inequality

from advsvm.errors import SpecError
from advsvm.spec.atoms import Expectation, Indicator
from advsvm.spec.trees import expectations, leaves_of, quote, sides, without_indicators


def P(*conditions: cp.Constraint, pooled: bool = False) -> cp.Expression:
    """The probability that all of the ``conditions`` on ``xbar`` hold, as a CVXPY expression.

    Parameters
    ----------
    *conditions : cvxpy.Constraint
        Comparisons, ``cp.FiniteSet`` or `either`. The event is closed.
    pooled : bool
        As in `E`.

    Examples
    --------
    >>> import cvxpy as cp
    >>> print(P(cp.Variable(name="xbar") >= 2) <= 0.05)
    P(2.0 <= xbar) <= 0.05
    """
    every = _checked(conditions, "P")
    event = indicator([every], ", ".join(map(quote, every)))
    event.conditions = every
    return Expectation(event, bool(pooled))


def spelled_out(written: cp.Constraint) -> list[cp.Constraint]:
    """The plain constraints that one of a spec stands for. What is no constraint is left alone."""
    if not isinstance(written, cp.Constraint):
        return [written]
    if any(0 in arg.shape for arg in written.args) and not isinstance(written, cp.FiniteSet):
        return []
    if isinstance(written, cp.PSD) and len(written.shape) > 2:
        return [written.expr[index] >> 0 for index in np.ndindex(written.shape[:-2])]
    plain, imposed = without_indicators(written)
    if imposed and written.is_dcp():
        says_nothing = not any(map(leaves_of, plain.args)) and plain.value()
        return [c for one in [plain] * (not says_nothing) + imposed for c in spelled_out(one)]
    return _sure_conditions(written)


def _sure_conditions(written: cp.Constraint) -> list[cp.Constraint]:
    """``P(conditions) == 1`` says that the conditions are the support. So does ``>= 1``."""
    if isinstance(written, Equality):
        orders = [written.args, written.args[::-1]]
    else:
        orders = [written.args] if isinstance(written, Inequality) else []
    for bound, mean in orders:
        sure = isinstance(bound, cp.Constant) and bound.size == 1 and bound.value == 1
        if sure and isinstance(mean, Expectation) and isinstance(mean.args[0], Indicator):
            return mean.args[0].conditions or [written]
    return [written]


def either(*alternatives: Sequence[cp.Constraint] | cp.Constraint) -> cp.Constraint:
    """The constraint that all the conditions of at least one of the ``alternatives`` hold.

    It may stand in a spec, as a support, and in a region of `probability` or `P`.

    Examples
    --------
    >>> import advsvm as adv
    >>> print(adv.Adversary(lambda z, x: [either([z >= -3, z <= -1], [z >= 2])]))
    Adversary(<lambda>)
      either([-3.0 <= xbar, xbar <= -1.0], [2.0 <= xbar])
    """
    return indicator_of_union([_checked([one], "either") for one in alternatives or [[]]]) >= 1


def indicator_of_union(alternatives: Sequence[Sequence[cp.Constraint]]) -> Indicator:
    text = ", ".join(f"[{', '.join(map(quote, one))}]" for one in alternatives)
    return indicator(alternatives, f"either({text})")


def indicator(alternatives: Sequence[Sequence[cp.Constraint]], text: str) -> Indicator:
    """The function that is 1 where all the constraints of some alternative hold."""
    each = [[side for c in one for side in sides(as_comparison(c))] for one in alternatives]
    sizes = [sum((right - left).size for left, right in zip(one[::2], one[1::2])) for one in each]
    owner = np.repeat(np.arange(len(each)), sizes)
    marks = np.arange(len(each))[:, None] == owner
    return Indicator([side for one in each for side in one], marks, text)


def as_comparison(constraint: cp.Constraint) -> cp.Constraint:
    """A cone as an inequality. A ``FiniteSet`` gives each entry a choice of values."""
    args = constraint.args
    if isinstance(constraint, cp.SOC):
        return cp.norm(args[1], 2, axis=constraint.axis if args[1].ndim > 1 else None) <= args[0]
    if isinstance(constraint, cp.ExpCone):
        return args[0] + cp.rel_entr(args[1], args[2]) <= 0
    if isinstance(constraint, cp.NonPos):
        return args[0] <= 0
    if not isinstance(constraint, cp.FiniteSet):
        return constraint
    expr, values = (cp.vec(arg, order="C") for arg in constraint.args)
    text = f"FiniteSet({', '.join(map(quote, constraint.args))})"
    both_ways = np.tile(np.eye(values.size, dtype=bool), 2)
    each = [Indicator(sides(expr[j] == values), both_ways, text) >= 1 for j in range(expr.size)]
    return each[0] if len(each) == 1 else indicator([each], text) >= 1


def _checked(given: Sequence[object], name: str) -> list[cp.Constraint]:
    """The conditions, which may come in lists."""
    flat = [c for part in given for c in (part if isinstance(part, list | tuple) else [part])]
    conditions: list[cp.Constraint] = [c for c in flat if isinstance(c, cp.Constraint)]
    if not flat or len(conditions) < len(flat):
        raise SpecError(f"{name}() needs comparisons that involve xbar, such as xbar >= 2.")
    for c in conditions:
        if any(map(expectations, c.args)):
            raise SpecError(
                f"{quote(c)}: {name}() takes conditions on one point, without E or P. For a choice "
                "between moments, find the worst case under each and take the larger."
            )
    return conditions
