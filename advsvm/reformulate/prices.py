"""From the prices that a formula finds to a dual point of the constraints as they were written.

A formula knows the Lagrangian ``loss - beta·δ + Σ price (bound - cost(δ))`` of a family. The user's
constraints are multiples of those, and their functions have arguments that are linear in δ. Each
function gets the tangent that cancels the slope of each piece, as far as it can. The checker
charges what is left at the ends of a finite box, which is exact, so that needs no multipliers.
"""

import numpy as np

from advsvm.certify.candidate import DualPoint, known
from advsvm.reformulate.coordinates import times
from advsvm.reformulate.families import Spec
from advsvm.spec.evaluation import norm
from advsvm.spec.interval import Array
from advsvm.spec.limits import Limits
from advsvm.spec.linear_maps import LinearMap
from advsvm.spec.slacks import Charge, Slack
from advsvm.spec.tracing import Constraint

SMOOTH = ("square", "huber")
ORDER = (*SMOOTH, "abs", "norm", "outer")
"""In which the functions take their shares of a slope. At a kink, the move does not fix the
tangent, so those functions come last and take what is left."""


def multiplier_of(slack: Slack, price: Array, bound: Array) -> Array:
    """The multiplier ``(n, 1 or L, size)`` of a slack, from the ``price`` of a family's ``bound``.

    Scaling a constraint leaves its multiplier times its bound as it is. A sure bound on a square
    is one on a length to the family, and has half that product. A bound of zero gets NaN: the
    checker knows that nothing moves there.
    """
    offset = slack.affine.offset[:, None]
    squared = not slack.constraint.moments and slack.charges[0].function == "square"
    return price * (bound / (1 + squared) / np.where(offset == 0, np.nan, offset))


def dual_point(
    spec: Spec,
    centre: Array,
    slopes: Array,
    multipliers: dict[Constraint, Array],
    beta: Array | None = None,
    moves: Array | None = None,
    by_group: bool = False,
) -> DualPoint:
    """For pieces with these ``slopes`` ``(n, L, d)``. With ``by_group``, ``n`` counts groups.

    ``multipliers`` are those of the constraints that have functions, and ``beta`` ``(n, 1, d)`` is
    that of ``E δ = 0``. Each piece's best ``moves`` ``(n, L, d)`` are needed unless there is one
    function alone, and its support is either frozen entries or, for ``abs``, a finite box.
    """
    dual = DualPoint(centre, dict(multipliers), by_group=by_group)
    if beta is not None:
        slopes = slopes - beta
        _price_means(dual, spec.roles.means, beta)
    if moves is not None:
        _share_slopes(dual, spec, slopes, moves)
        return dual
    (slack,), box = spec.roles.others, spec.roles.box
    (charge,), noisy = slack.charges, (box.low != 0) | (box.high != 0)
    _set_tangent(dual, charge, _cancelling(charge.argument.slope, slopes, noisy, _weights(charge)))
    return dual


def _set_tangent(dual: DualPoint, charge: Charge, slopes: Array) -> None:
    if charge.node.op != "matmul":  # the checker completes the square of a product itself
        dual.slopes[charge.node] = slopes


def _price_means(dual: DualPoint, means: list[Slack], beta: Array) -> None:
    """A mean that is stated twice is paid for once."""
    for slack in means:
        stated = np.bincount(slack.affine.slope.inputs, minlength=beta.shape[-1]) > 0
        dual.multipliers[slack.constraint] = _cancelling(slack.affine.slope, beta, stated[None])
        beta = beta * ~stated


def _share_slopes(dual: DualPoint, spec: Spec, slopes: Array, moves: Array) -> None:
    """Share the slopes among functions whose arguments select entries of δ, and then the box.

    Each function takes what it can with a tangent at some point of the box. A smooth one that
    others follow is held to the tangent at the move.
    """
    limits, d = spec.family.limits, slopes.shape[-1]
    assert limits
    faces_pay = not _checker_maximises(limits, spec.roles.box)
    charges = [(charge, slack) for slack in spec.roles.others for charge in slack.charges]
    charges.sort(key=lambda pair: ORDER.index(pair[0].function))
    for place, (charge, slack) in enumerate(charges, 1):
        argument, multiplier = charge.argument.slope, known(dual.multipliers[slack.constraint])
        entries = 1 if charge.function == "norm" else argument.size
        scale = _pulled_back(multiplier, charge.weight, entries)
        held = charge.function in SMOOTH and place < len(charges)
        ends = (moves, moves) if held else (limits.low[:, None], limits.high[:, None])
        first, second = (known(-scale * _derivative(charge, end, moves)) for end in ends)
        wanted = _cancelling(argument, slopes, np.ones((1, d), bool))
        tangent = np.clip(wanted, np.minimum(first, second), np.maximum(first, second))
        _set_tangent(dual, charge, tangent)
        if place < len(charges) or faces_pay:
            slopes = slopes + _pulled_back(tangent, argument, d)
    if faces_pay:
        can_move = limits.low < limits.high
        _price_faces(dual, spec.roles.faces, spec.roles.box, slopes * can_move[:, None])


def _checker_maximises(limits: Limits, box: Limits) -> bool:
    """Whether the box is finite, and no entry is held still by a budget of zero alone."""
    on_edge = (box.low == 0) | (box.high == 0)
    held = (limits.low == limits.high) & (box.low < box.high) & ~(on_edge & box.unbiased)
    return bool(np.isfinite(box.high - box.low).all() and not held.any())


def _derivative(charge: Charge, at: Array, moves: Array) -> Array:
    """Of each entry's function. A norm is taken to keep the length that it has at the ``moves``."""
    u = _applied(charge.argument.slope, at)
    if charge.function == "square":
        return 2 * u
    if charge.function == "huber":
        return 2 * np.clip(u, -charge.parameter, charge.parameter)
    if charge.function == "abs":
        return np.sign(u)
    return np.clip(u / norm(_applied(charge.argument.slope, moves), 2)[..., None], -1, 1)


def _price_faces(dual: DualPoint, faces: list[Slack], box: Limits, slopes: Array) -> None:
    """The tightest linear inequality on each side takes the rest."""
    d = slopes.shape[-1]
    for face in faces:
        slope = face.affine.slope
        if face.charges or face.constraint.relation == "==" or slope.empty:
            continue
        ends = -face.affine.offset[:, slope.outputs] / slope.values
        low, high = box.low[:, slope.inputs], box.high[:, slope.inputs]
        tight = np.isfinite(ends) & np.where(slope.values > 0, ends >= low, ends <= high)
        prices = np.maximum(-_picked(slopes, slope.inputs) / slope.values[:, None], 0)
        multiplier = _placed(np.where(tight[:, None], prices, 0), slope.outputs, slope.size)
        dual.multipliers[face.constraint] = multiplier
        slopes = slopes + _pulled_back(multiplier, slope, d)


def _weights(charge: Charge) -> Array | None:
    """The weights of a sum of squares. Those of the other rows are multiples of the first's."""
    if charge.function != "square":
        return None
    weight, size = charge.weight, charge.argument.slope.size
    return np.bincount(weight.inputs, np.abs(weight.values[0]), size)


def _cancelling(
    argument: LinearMap, slopes: Array, marked: Array, weights: Array | None = None
) -> Array:
    """The ``s`` for which ``s·argument(δ) + slopes·δ`` has no slope along the ``marked`` entries.

    If there are several, it is the one with the least ``Σ s² / weights``.
    """
    d, values = marked.shape[1], argument.values
    if argument.selects and np.bincount(argument.inputs, minlength=d).max() <= 1:
        factors = np.divide(-1, values, out=np.zeros_like(values), where=values != 0)
        factors = factors * _picked(marked, argument.inputs)
        terms = _picked(slopes, argument.inputs) * factors[:, None]
        return _placed(terms, argument.outputs, argument.size)
    columns = marked.any(axis=0) & (np.bincount(argument.inputs, minlength=d) > 0)
    roots = np.ones(argument.size) if weights is None else np.sqrt(weights)
    matrix = roots[:, None] * argument.matrix(d)[:, columns]
    lengths = np.linalg.norm(matrix, axis=0)  # so that the columns' units do not decide the rank
    inverse = np.linalg.pinv(matrix / lengths) / lengths[:, None] * roots
    row_factors = values[:, :1, None] / values[0, 0]
    return times(slopes.compress(columns, axis=-1), -inverse) / row_factors


def _applied(matrix: LinearMap, vectors: Array) -> Array:
    """The images of ``vectors`` ``(n, L, d)``."""
    terms = _picked(vectors, matrix.inputs) * matrix.values[:, None]
    return _placed(terms, matrix.outputs, matrix.size)


def _pulled_back(weights: Array, matrix: LinearMap, width: int) -> Array:
    """The same for the transposed map, whose results have this ``width``."""
    terms = _picked(weights, matrix.outputs) * matrix.values[:, None]
    return _placed(terms, matrix.inputs, width)


def _picked(array: Array, entries: Array) -> Array:
    whole = np.array_equal(entries, np.arange(array.shape[-1]))
    return array if whole else array.take(entries, axis=-1)


def _placed(terms: Array, entries: Array, size: int) -> Array:
    """Add each term to its entry of a vector of this size."""
    if np.array_equal(entries, np.arange(size)):
        return terms
    sums = np.zeros((*terms.shape[:-1], size))
    if len(np.unique(entries)) == len(entries):
        sums[..., entries] = terms
    else:
        np.add.at(sums.T, entries, terms.T)
    return sums
