"""The dual function of one row's worst case under `Limits`, smoothed by proximal terms.

The adversary has an atom for each piece ``s_k + a_k·δ`` of the loss, with mass ``p_k`` and move
``δ_k``. Give the mean a multiplier ``β``, and the budgets prices. The best move for a piece is then

    argmax over the support of  (a_k - β)·δ - Σ price cost(δ) - Σ_j softness_j (δ_j - anchor_j)²,

which each entry solves in closed form. Its value plus ``s_k`` is the piece's *level*. The masses
are a softmax of the levels, drawn to their own anchors (the exponential method of multipliers).
The dual function is that softmax plus the prices, since every budget is scaled to one.

Where a cost grows only linearly, the worst case sends a vanishing mass ever further. Each piece
then has a second atom, the *escape*, whose mass is fixed and next to nothing.

The unknowns of a row form one vector: ``β`` ``(d,)``, the prices of the budgets on each entry
``(d,)``, and those of the budgets on sums.
"""

from typing import NamedTuple

import numpy as np

from advsvm.spec.interval import Array
from advsvm.trainers.jit import subroutine

SQUARE, ABSOLUTE, HUBER, ROOT = range(4)
"""The functions that a term of a cost may have."""

EACH, SURELY = -1, -2
"""In place of the number of a budget on a sum: a budget on each entry, and a ball."""

ESCAPE_MASS = 1e-30
"""So small that only its product with a move counts, and so large that no square overflows."""

PINNED = 1e60
"""A curvature that holds a move at zero, as the kink of a norm does."""

LOG_OF_NOTHING = -60.0
"""Smaller masses are zero. Numbers near underflow would slow the arithmetic."""

MAX_ROOT_STEPS, ROOT_ACCURACY = 60, 1e-13
"""Of Newton's method on the length of a move. It usually takes three steps."""

SEARCH_FACTOR = 100
"""By which that method's bracket grows, while it is open."""


class Terms(NamedTuple):
    """`Limits` as compiled code takes them. Arrays have a line for each row, or one for all."""

    low: Array
    high: Array
    threshold: Array
    softness: Array
    """``(n, 2, d)``. Times ``eps``, the least curvature of the proximal term on a move, and that on
    its product with its mass. A cost that grows linearly needs the second."""
    variance: Array
    """The squared length of a typical move."""
    weights: Array
    """``(n, terms, d)``, for budgets that are scaled to one."""
    function: Array
    budget: Array
    unknown: Array
    """Which of a row's unknowns it chooses. A pooled price is given, and the others are zero."""
    error_bars: bool
    """Whether the mean is fixed, and the only budgets are a variance for each entry."""


class Stage(NamedTuple):
    """How a row's problem is smoothed, and how well it is to be solved."""

    temperature: float
    eps: float
    least_anchor: float
    """No mass is anchored lower, so that a piece can come back into play."""
    faint: float
    """A piece with less mass is left out of the Hessian in the model."""
    blur: float
    """There, a move that its interval clips by about this many widths still has some curvature."""
    accuracy: float
    """Newton's method ends with a step that promises less."""


class Row(NamedTuple):
    """One row's problem. There are as many atoms as pieces, or with escapes twice as many."""

    scores: Array
    slopes: Array
    anchor_masses: Array
    anchors: Array
    threshold: Array
    softness: Array
    weights: Array
    function: Array
    budget: Array
    unknown: Array
    stage: Stage


class Atoms(NamedTuple):
    """The adversary's reply to some multipliers, and room to work it out."""

    masses: Array
    moves: Array
    levels: Array
    compliance: Array
    """The derivative of each entry of a move in its own slope, at a fixed ``bend``."""
    bend: Array
    """Each atom's curvature that stands for the norm or the ball."""
    coupling: Array
    """What the change of ``bend`` adds to that derivative is this times a matrix of rank one."""
    logs: Array
    """Of each piece: `ANCHOR`, `MASS` and `PRIOR`."""
    columns: Array
    """Of each column: the total price of each function, then `LOW`, `HIGH`, `SLOPE` and `SOFT`. For
    `ROOT` there are the weights alone."""

    @classmethod
    def empty(cls, pieces: int, count: int, d: int) -> "Atoms":
        masses, levels, bend, coupling = np.zeros((4, count))
        moves, compliance = np.zeros((2, count, d))
        logs, columns = np.zeros((3, pieces)), np.zeros((8, d))
        return cls(masses, moves, levels, compliance, bend, coupling, logs, columns)


ANCHOR, MASS, PRIOR = range(3)
"""The logarithms of a piece's anchor, of its mass, and of what the softmax weighs it by."""

LOW, HIGH, SLOPE, SOFT = range(4, 8)
"""The ends of an entry's interval, and the slope and the softness of the atom in hand."""


@subroutine
def fill(target: Array, value: float) -> None:
    """Compiling a loop takes a small part of the time that assigning to a slice does."""
    for j in range(len(target)):
        target[j] = value


@subroutine
def copy(source: Array, target: Array) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@subroutine
def set_softness(row: Row, m: int, out: Array) -> None:
    """The curvature of the proximal term on an atom's move."""
    is_escape = m >= len(row.scores)
    mass = ESCAPE_MASS if is_escape else row.anchor_masses[m]
    for j in range(len(out)):
        least = 0.0 if is_escape & (row.softness[1, j] > 0) else row.softness[0, j]
        out[j] = row.stage.eps * max(least, mass * row.softness[1, j])


@subroutine
def find_levels(row: Row, unknowns: Array, atoms: Atoms) -> None:
    """Each atom's best move, and its level."""
    (pieces, d), columns = row.slopes.shape, atoms.columns
    norm_price, has_ball = _total_prices(row, unknowns, columns)
    for m in range(len(atoms.masses)):
        k = m % pieces
        set_softness(row, m, columns[SOFT])
        for j in range(d):
            columns[SLOPE, j] = row.slopes[k, j] - unknowns[j]
        atoms.coupling[m], length = 0.0, 0.0
        if has_ball or norm_price > 0:
            length = _radial_move(row, atoms, m, norm_price)
        else:
            atoms.bend[m] = 0.0
            _move(columns, row.threshold, row.anchors[m], 0.0, atoms.moves[m], atoms.compliance[m])
        gain = _gain(columns, row.threshold, row.anchors[m], atoms.moves[m])
        atoms.levels[m] = row.scores[k] + gain - norm_price * length


@subroutine
def dual_value(unknowns: Array, temperature: float, atoms: Atoms) -> float:
    """The dual function, once the levels are found. ``atoms`` receives the masses."""
    logs, value, top, total = atoms.logs, 0.0, -np.inf, 0.0
    pieces = logs.shape[1]
    for j in range(atoms.moves.shape[1], len(unknowns)):
        value += unknowns[j]
    for m in range(pieces, len(atoms.masses)):
        atoms.masses[m] = ESCAPE_MASS
        value += ESCAPE_MASS * atoms.levels[m]
    for k in range(pieces):
        top = max(top, atoms.levels[k] + temperature * logs[PRIOR, k])
    for k in range(pieces):
        logs[MASS, k] = (atoms.levels[k] - top) / temperature + logs[PRIOR, k]
        atoms.masses[k] = np.exp(logs[MASS, k]) if logs[MASS, k] > LOG_OF_NOTHING else 0.0
        total += atoms.masses[k]
    log_total = np.log(total)
    for k in range(pieces):
        atoms.masses[k] /= total
        logs[MASS, k] -= log_total
    return value + top + temperature * log_total


@subroutine
def _total_prices(row: Row, unknowns: Array, prices: Array) -> tuple[float, bool]:
    """Fill in the prices of `Atoms.columns`. Return a norm's price, and if there is a ball."""
    d, norm_price, has_ball = prices.shape[1], 0.0, False
    for function in range(ROOT + 1):
        fill(prices[function], 0.0)
    for t in range(len(row.function)):
        function, budget = row.function[t], row.budget[t]
        price = unknowns[2 * d + budget] if budget >= 0 else 1.0
        if function == ROOT:
            has_ball = budget == SURELY
            norm_price, price = 0.0 if has_ball else price, 1.0
        if budget == EACH:
            for j in range(d):
                prices[function, j] += unknowns[d + j] * row.weights[t, j]
        else:
            for j in range(d):
                prices[function, j] += price * row.weights[t, j]
    return norm_price, has_ball


@subroutine
def _move(
    columns: Array, threshold: Array, anchor: Array, bend: float, move: Array, compliance: Array
) -> None:
    """The best move if ``bend / 2`` prices its squared length, and its derivative."""
    for j in range(len(move)):
        soft, absolute, huber = 2 * columns[SOFT, j], columns[ABSOLUTE, j], 2 * columns[HUBER, j]
        low, high, slope = columns[LOW, j], columns[HIGH, j], columns[SLOPE, j] + soft * anchor[j]
        excess = max(abs(slope) - absolute, 0.0)
        # The size of the move is convex in the slope: one line inside Huber's threshold, and a
        # steeper one outside.
        curvature = soft + 2 * columns[SQUARE, j] + bend * columns[ROOT, j]
        outer_compliance, inner_compliance = 1 / curvature, 1 / (curvature + huber)
        outer, inner = (excess - huber * threshold[j]) * outer_compliance, excess * inner_compliance
        free = np.copysign(max(inner, outer), slope)
        responds = (free >= low) & (free <= high) & (low < high) & (abs(slope) >= absolute)
        move[j] = min(max(free, low), high)
        compliance[j] = (
            (outer_compliance if outer > inner else inner_compliance) if responds else 0.0
        )


@subroutine
def _radial_move(row: Row, atoms: Atoms, m: int, norm_price: float) -> float:
    """The best move under a priced norm, or if there is none in the ball; and its length.

    Either is a `_move` with the right ``bend``: the one for which ``bend * length`` is the price,
    or the length is the radius. As in trust-region methods, the reciprocal of that equation is
    nearly linear, in ``1 / bend`` or in ``bend``. That unknown is ``x``.
    """
    is_norm, move, compliance = norm_price > 0, atoms.moves[m], atoms.compliance[m]
    target = norm_price if is_norm else 1.0
    least = 1 / PINNED if is_norm else 0.0
    x = least
    if 0 < atoms.bend[m] < PINNED / 2:
        x = 1 / atoms.bend[m] if is_norm else atoms.bend[m]
    below, above, length, fall = -1.0, np.inf, 0.0, 0.0
    for _ in range(MAX_ROOT_STEPS):
        atoms.bend[m] = bend = 1 / x if is_norm else x
        _move(atoms.columns, row.threshold, row.anchors[m], bend, move, compliance)
        squared_length, fall = 0.0, 0.0  # how fast half of that falls as the bend grows
        for j in range(len(move)):
            weighted = atoms.columns[ROOT, j] * move[j]
            squared_length += weighted * move[j]
            fall += compliance[j] * weighted * weighted
        length = np.sqrt(squared_length)
        if is_norm:
            error, rate = x / length - 1 / target, (1 - bend * fall / squared_length) / length
        else:
            error, rate = 1 / length - 1 / target, fall / (length * squared_length)
        if length == 0 or (x == least and error >= 0):
            return length  # the norm holds the move at zero, or the ball is not reached
        if abs(error) * target <= ROOT_ACCURACY:
            break
        below, above = (x, above) if error < 0 else (below, x)
        x = x - error / rate if x > least or not is_norm else np.nan
        if not max(below, least) < x < above:
            x = _inside(below, above, least)
    along = fall / length**2
    if is_norm:
        atoms.coupling[m] = 1 / max(x - along, ROOT_ACCURACY * x)
    elif along > 0:
        atoms.coupling[m] = -1 / along
    return length


@subroutine
def _inside(below: float, above: float, least: float) -> float:
    """A point to try when Newton's step leaves the bracket. A negative end is not known yet."""
    if below < 0:
        return least
    if above == np.inf:
        return SEARCH_FACTOR * below if below > least else 1.0
    return np.sqrt(below * above) if below > least else above / SEARCH_FACTOR


@subroutine
def _gain(columns: Array, threshold: Array, anchor: Array, move: Array) -> float:
    """What a move earns, less its costs other than a norm."""
    gain = 0.0
    for j in range(len(move)):
        size, drift = abs(move[j]), move[j] - anchor[j]
        inner = min(size, threshold[j])
        gain += columns[SLOPE, j] * move[j] - columns[SOFT, j] * drift * drift
        gain -= size * (columns[SQUARE, j] * size + columns[ABSOLUTE, j])
        gain -= columns[HUBER, j] * inner * (2 * size - inner)
    return gain


@subroutine
def add_cost(row: Row, t: int, move: Array, costs: Array, marginal: Array) -> None:
    """Add term ``t`` of each entry's cost to ``costs``, and its derivative to ``marginal``."""
    function, weights = row.function[t], row.weights[t]
    if function == SQUARE:
        for j in range(len(move)):
            costs[j] += weights[j] * move[j] * move[j]
            marginal[j] += 2 * weights[j] * move[j]
    elif function == ABSOLUTE:
        for j in range(len(move)):
            costs[j] += weights[j] * abs(move[j])
            marginal[j] += np.copysign(weights[j], move[j])
    elif function == HUBER:
        for j in range(len(move)):
            inner = min(abs(move[j]), row.threshold[j])
            costs[j] += weights[j] * inner * (2 * abs(move[j]) - inner)
            marginal[j] += np.copysign(2 * weights[j] * inner, move[j])
    else:
        squared_length = 1e-300
        for j in range(len(move)):
            squared_length += weights[j] * move[j] * move[j]
        unit = 1 / np.sqrt(squared_length)
        for j in range(len(move)):
            costs[j] += unit * weights[j] * move[j] * move[j]
            marginal[j] += unit * weights[j] * move[j]
