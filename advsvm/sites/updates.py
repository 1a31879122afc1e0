"""The two ways to move the prices. Each yields one round after another, for ever."""

from collections import deque
from collections.abc import Generator, Iterator

import numpy as np

from advsvm.errors import SolveError
from advsvm.sites.rounds import Coordinator, Round

MEMORY = 30  # rounds that Anderson acceleration looks back on
GRAM_RIDGE, MISS_RIDGE = 1e-10, 1e-6
"""Anderson's least squares is damped by these shares of its matrix and of the last miss, since
the changes in the misses become dependent as they shrink."""

SMALLEST, LARGEST = 1e-30, 1e30
"""Limits on a penalty or a step, far enough inside the floats for their squares."""

FAR_OFF = 2  # decades of imbalance, beyond which the penalty is still being searched for
SEARCH_EPOCH, MAX_SEARCHES = 3, 20  # the rounds of such an epoch, and how many there may be
FIRST_EPOCH, EPOCH_GROWTH = 4, 2  # later epochs grow, so that the acceleration has a history
LONG_EPOCH = 14
BALANCING, DAMPED = 0.5, 0.25
"""Powers of the imbalance by which the penalty moves. The first would remove it at once. Long
epochs take half of that step, so that the penalty settles."""

COMMON_DECADES, OWN_DECADES = 4, 2
"""The most imbalance that one epoch is believed on: of all coordinates, and of one against them."""

STILL = 1e-3  # a coordinate with this share of the mean squared move has hardly moved

RECENT = 10  # dual values that a step is compared with, since spectral steps do not always rise
DUAL_NOISE = 1e-9  # a smaller fall, relative to the objective, is the solvers' error
CUT_BACK = 4  # divides the step after a fall
MAX_GROWTH, FLAT_GROWTH = 100, 2  # of the step in one round, with curvature to go by and without


def admm(sites: Coordinator, size: int) -> Iterator[Round]:
    """Consensus ADMM, with Anderson acceleration and one adaptive penalty for each coordinate.

    The penalty is constant within an epoch. Epochs are short while it is far off, and then grow.
    """
    state = np.zeros((1 + len(sites.names), size))  # theta, then each site's prices
    penalty = np.ones(size)
    length, searches, searching = FIRST_EPOCH, MAX_SEARCHES, True
    while True:
        reached = yield from _epoch(sites, state, penalty, SEARCH_EPOCH if searching else length)
        ratio, state = _imbalance(penalty, reached - state), reached
        searching = searches > 0 and abs(np.log10(ratio).mean()) > FAR_OFF
        if searching:
            searches -= 1
        else:
            length += EPOCH_GROWTH
        rate = BALANCING if searching or length < LONG_EPOCH else DAMPED
        penalty = np.clip(penalty * ratio**rate, SMALLEST, LARGEST)


def _epoch(
    sites: Coordinator, state: np.ndarray, penalty: np.ndarray, length: int
) -> Generator[Round, None, np.ndarray]:
    history, guess = deque[tuple[np.ndarray, np.ndarray]](maxlen=MEMORY), None
    for _ in range(length):
        offer = state if guess is None else guess
        theta, prices = offer[0], offer[1:] - offer[1:].mean(axis=0)
        try:
            now = Round(theta, prices, penalty, *sites.propose(theta, prices, penalty))
        except SolveError:
            if guess is None:
                raise
            break  # a wild guess can defeat a solver
        yield now
        misses = now.misses.ravel()
        # A plain step never makes the misses larger, so a guess that does is dropped.
        if guess is not None and np.linalg.norm(misses) > np.linalg.norm(history[-1][1]):
            history, guess = deque([history[-1]], MEMORY), None
            continue
        mean = now.points.mean(axis=0)
        state = np.vstack([mean, prices + penalty * (now.points - mean)])
        history.append((state, misses))
        guess = extrapolate(history)
    return state


def price_update(sites: Coordinator, size: int) -> Iterator[Round]:
    """Dual ascent: each site's price rises by a step times its excess over the mean proposal.

    The step is the inverse of the curvature seen over the last move (Barzilai and Borwein), and is
    cut back whenever the dual value falls below its recent values.
    """
    prices = np.zeros((len(sites.names), size))
    centre, step, last = np.zeros(size), 1.0, None
    recent = deque[float](maxlen=RECENT)
    while True:
        penalty = np.full(size, step)
        points, values = sites.propose(centre, prices, penalty, pull=0.0)
        centre = points.mean(axis=0)
        yield Round(centre, prices, penalty, points, values)
        excess = points - centre
        dual = values.sum() + (prices * excess).sum()
        if last is not None and dual < min(recent) - DUAL_NOISE * sites.scale:
            step /= CUT_BACK
        else:
            if last is not None:
                moved, bent = prices - last[0], last[1] - excess
                curved = (moved * bent).sum()
                if curved > 0:
                    step = min(curved / (bent**2).sum(), MAX_GROWTH * step)
                else:
                    step *= FLAT_GROWTH
            last = prices, excess
            recent.append(dual)
        step = min(max(step, SMALLEST), LARGEST)
        prices = last[0] + step * last[1]
        prices -= prices.mean(axis=0)


def extrapolate(history: deque[tuple[np.ndarray, np.ndarray]]) -> np.ndarray | None:
    """The combination of past states whose misses would cancel best."""
    if len(history) < 2:
        return None
    states, misses = (np.array(part) for part in zip(*history))
    changes = np.diff(misses, axis=0)
    gram = changes @ changes.T
    ridge = GRAM_RIDGE * np.trace(gram) + MISS_RIDGE * misses[-1] @ misses[-1]
    if not ridge > 0:
        return None
    mix = np.linalg.solve(gram + ridge * np.eye(len(gram)), changes @ misses[-1])
    return states[-1] - np.tensordot(mix, np.diff(states, axis=0), 1)


def _imbalance(penalty: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """The squared ratio of how far each coordinate's prices went to how far it went itself."""
    by_theta, by_prices = penalty * moved[0] ** 2, (moved[1:] ** 2).mean(axis=0) / penalty
    if not (total := np.mean(by_theta + by_prices)) > 0:
        return np.ones_like(penalty)
    # A coordinate that has hardly moved follows the others.
    by_theta, by_prices = (
        part + STILL * part.mean() + SMALLEST * total for part in (by_theta, by_prices)
    )
    digits = np.log10(by_prices / by_theta)
    common = np.clip(digits.mean(), -COMMON_DECADES, COMMON_DECADES)
    own = np.clip(digits - digits.mean(), -OWN_DECADES, OWN_DECADES)
    return 10 ** (common + own)
