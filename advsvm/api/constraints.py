"""Chance constraints for the user's own problem, as bounds on a worst-case CVaR.

Let ``g`` be the most by which a point violates any inequality of the region. If some ``t`` has
``E max(0, g + t) <= eps * t``, then ``g > 0`` has a probability of at most ``eps``, by Markov's
inequality. The converse holds for an affine ``g`` if the adversary may move any part of its mass to
that part's mean: a tail whose mean violates the inequality then violates it surely.
"""

from collections.abc import Callable

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from advsvm.api.risk import Origin, as_expression, dual_program
from advsvm.errors import SpecError, UncertifiedWarning, warn
from advsvm.memory import within_memory
from advsvm.reformulate.ellipsoids import second_moments
from advsvm.reformulate.scaling import power_of_two, room_about
from advsvm.spec.adversary import Adversary, call, wants_row_data
from advsvm.spec.arrays import as_floats
from advsvm.spec.bounds import pose_template
from advsvm.spec.decisions import probes
from advsvm.spec.interval import Array, Interval
from advsvm.spec.losses import read_loss
from advsvm.spec.pieces import Loss
from advsvm.spec.problem import Problem
from advsvm.spec.structure import family, terms
from advsvm.spec.symbols import NamedConstant
from advsvm.spec.tracing import Constraint
from advsvm.spec.trees import cvxpy_slack, expectations, quote

_SMALL_LEVEL = 1e-5  # below it, Clarabel at its defaults has missed a VaR by 5% and more


def chance(
    region: Callable,
    adversary: Adversary,
    x: ArrayLike,
    eps: float,
    row_data: ArrayLike | None = None,
) -> list[cp.Constraint]:
    """Constraints under which ``xbar`` is in a region with probability at least ``1 - eps``,
    whatever the adversary does.

    Parameters
    ----------
    region : callable
        Maps ``xbar`` to a list of inequalities that are affine in it, with coefficients that are
        affine in your CVXPY variables. They must all hold at once. It may also take ``row_data``.
    adversary : Adversary
        Its bounds on moments may be ``cp.Parameter``s, which the constraints then follow.
    x : scalar, point (d,) or rows (n, d)
        For rows, the probability is the mean over them.
    eps : float
        Strictly between 0 and 1.
    row_data : array with one entry per row, optional

    Returns
    -------
    list of cvxpy.Constraint
        They bound the worst-case CVaR of the violation by zero, which is always safe. That is
        exact for one inequality about one point, under a spec that is convex or has only means
        and quadratic moments. Otherwise an ``UncertifiedWarning`` says that it may be conservative.

    Examples
    --------
    The stock that meets a demand of mean 10 and variance 16 nine times in ten:

    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> stock = cp.Variable()
    >>> enough = chance(lambda z: [z <= stock], adv.MeanSquare(16), 10, eps=0.1)
    >>> round(float(cp.Problem(cp.Minimize(stock), enough).solve()), 4)
    22.0
    """
    if not callable(region):
        raise SpecError(
            f"The region must be a function such as lambda z: [w @ z >= 1], not {region!r:.80}. "
            "The order of the arguments is (region, adversary, x, eps)."
        )
    eps = _checked_level(eps)
    with within_memory():
        problem = pose_template(_no_loss, adversary, x, row_data)
        certain: list[cp.Constraint] = []
        if problem.row_data is not None and wants_row_data(region):
            violations = [_violation(region, problem, row, certain) for row in problem.row_data]
        else:
            violations = [_violation(region, problem, None, certain)]
        t = cp.Variable(name="threshold")
        problem = problem.with_loss(_excess(violations, _unit(problem, violations[0]), t))
        dual = dual_program(problem, "auto")
    if doubt := _why_conservative(problem, dual.relaxed):
        warn(
            f"These constraints are safe, but may be conservative: {doubt} After solving, "
            "worst_case of the probability that the region fails shows by how much.",
            UncertifiedWarning,
        )
    if eps < _SMALL_LEVEL:
        warn(
            f"eps={eps:g} is near a solver's own tolerances, so its answer may not be safe. After "
            "solving, check it by worst_case of the probability that the region fails.",
            UncertifiedWarning,
        )
    excess = as_expression(dual, Origin(problem, "auto", conservative=bool(doubt)))
    return [excess / eps <= t, *certain]


def _no_loss(xbar: cp.Expression) -> float:
    return 0.0


def _checked_level(eps: float) -> float:
    if isinstance(eps, cp.Expression):
        raise SpecError("eps must be a number, not a CVXPY expression. Pass its .value.")
    level = as_floats(eps, "eps")
    if level.ndim or not 0 < level < 1:
        raise SpecError(
            f"eps must be one number strictly between 0 and 1, such as 0.05 for 95%, but it is "
            f"{eps!r:.80}. For a region that must always hold, give the adversary only a support."
        )
    return float(level)


def _violation(
    region: Callable, problem: Problem, data: Array | None, certain: list[cp.Constraint]
) -> Loss:
    """One piece for each inequality. Constraints that leave out ``xbar`` go to ``certain``."""

    uncertain: list[cp.Constraint] = []

    def largest(xbar: cp.Expression) -> cp.Expression:
        own = None if data is None else NamedConstant(data).named("row_data", problem.labels.data)
        found = call(region, xbar, row_data=own)
        certain.extend(c for c in found if _leaves_out(c, xbar))
        uncertain.extend([_inequality(c) for c in found if not _leaves_out(c, xbar)])
        if not uncertain:
            raise SpecError(
                "The region does not involve xbar. Return inequalities such as [w @ xbar >= 1]."
            )
        return cp.max(cp.hstack([cp.vec(-cvxpy_slack(c)[1], order="C") for c in uncertain]))

    cause = None
    try:
        loss = read_loss(largest, problem.X[:1], problem.shape, None, problem.labels)
        if loss.is_max_affine and probes(loss):  # which refuses what is not finite
            return loss
    except SpecError as error:
        if not uncertain:  # the region itself failed, and the error says why
            raise
        cause = error
    raise SpecError(
        f"{', '.join(map(quote, uncertain))}: the inequalities of a chance constraint must be "
        "affine in xbar, with finite coefficients that are affine in your variables. Give any "
        "other function of your variables a variable of its own. For a curved region, use a "
        "polyhedron inside it."
    ) from cause


def _leaves_out(c: object, xbar: cp.Expression) -> bool:
    return isinstance(c, cp.Constraint) and not any(v is xbar for v in c.variables())


def _inequality(c: object) -> cp.Constraint:
    if not isinstance(c, cp.constraints.Inequality | cp.constraints.NonNeg):
        raise SpecError(
            f"{quote(c)}: the region of a chance constraint is a list of comparisons by <= or >=. "
            "Give an equation some width, as two inequalities."
        )
    if any(map(expectations, c.args)):
        raise SpecError(f"{quote(c)}: a region is a set of points. Move E(...) to the adversary.")
    return c


def _unit(problem: Problem, violation: Loss) -> float:
    """A guess at the size of ``g``. Dividing by it changes only what a solver's tolerances mean.

    If the decisions are of size one, that is how far ``g`` varies. If they multiply ``xbar`` and
    are in other units, a constant bound tells more. Either may mislead, so take the middle.
    """
    probed, room = probes(violation), room_about(problem, problem.X)
    at_zero, at_one = probed[0], probed[-1]
    moves = np.nan_to_num(room.up + room.down, posinf=0).mean(axis=0) / 2
    sizes = [np.linalg.norm(at_one.A.mid * moves, axis=2).max()]
    if not at_zero.A.mid.any():
        sizes.append(np.abs(at_zero.b.mid).max())
    known = [size for size in sizes if size > 0] or [1.0]
    return float(power_of_two(np.exp(np.log(known).mean())))


def _excess(violations: list[Loss], unit: float, t: cp.Variable) -> Loss:
    """The loss ``max(0, g / unit + t)``, from the pieces of ``g`` on each row or on all."""
    n, (_, count, d) = len(violations), violations[0].A.shape
    if any(violation.count != count for violation in violations):
        raise SpecError("The region differs in form by row. List its inequalities one by one.")
    slopes, offsets = [], []
    for violation in violations:
        theta = violation.coefficients() / unit
        slopes += [np.zeros(d), theta[: count * d]]
        offsets += [np.zeros(1), theta[count * d :] + t]
    A, b = Interval(np.zeros((n, count + 1, d))), Interval(np.zeros((n, count + 1)))
    return Loss(A, b, theta=cp.hstack([*slopes, *offsets]))


def _why_conservative(problem: Problem, relaxed: list[str]) -> str | None:
    if relaxed:
        return f"they relax {' and '.join(relaxed)}."
    if problem.loss.count > 2:
        return (
            "they bound the CVaR of the largest of several violations. Multiplying each "
            "inequality by its own positive number is just as safe, and may cost less."
        )
    if problem.n > 1:
        return "they bound a CVaR, which over several rows is more than the probability needs."
    if not _tails_collapse(problem):
        return "they bound a CVaR, which is exact only if the adversary's constraints are convex."
    return None


def _tails_collapse(problem: Problem) -> bool:
    """Whether the adversary may move any part of its mass to that part's mean.

    A convex spec allows it by Jensen's inequality. Without a support, the rest of the mass can make
    up for any quadratic moments that are lost, or for the one moment of a family.
    """
    if all(_is_convex(c, problem) for c in problem.constraints):
        return True
    quadratic = all(
        node.affine or node.linear or node.quadratic
        for c in problem.moments
        for moment in c.moments
        for node in moment.walk()
    )
    return not problem.support and (quadratic or family(terms(problem)) is not None)


def _is_convex(c: Constraint, problem: Problem) -> bool:
    if c.relation == "<<" and second_moments(c, problem):
        return True
    # CVXPY takes an odd power for convex, by forbidding a negative base.
    return c.written.is_dcp() and not c.slack.uses & {"odd_power", "indicator"}
