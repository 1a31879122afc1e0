"""Minimise a sum of convex problems whose owners exchange only parameters and prices."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from advsvm.display import Report
from advsvm.errors import SpecError, UncertifiedWarning, warn
from advsvm.sites import placement
from advsvm.sites.rounds import Coordinator, Round
from advsvm.sites.updates import admm, price_update
from advsvm.sites.verdict import Verdict, refuse_runaway, weigh

METHODS = {"admm": admm, "price": price_update}
PATIENCE = 15  # rounds without progress before the bounds are consulted anyway
PROGRESS = 2  # the factor by which the residual must fall below its record
FIRST_TARGET = 10  # the bounds are first consulted at a residual so many times below tol
NEXT_TARGET = 3  # and, if they are apart, again when it has fallen by this factor


@dataclass(frozen=True, repr=False, eq=False)
class Consensus(Report):
    """The outcome of :func:`consensus`.

    Attributes
    ----------
    theta : ndarray of shape ``shape``
        The agreed parameters.
    value : float
        The sum of the sites' objectives at ``theta``. A site whose constraints exclude ``theta``
        counts at its own last proposal.
    multipliers : ndarray of shape (n_sites, *shape)
        Each site's prices. They sum to zero, and at the optimum ``-multipliers[i]`` is a
        subgradient of site ``i``.
    rounds : int
        How many times the prices were offered.
    converged : bool
        Whether the sites agree, and ``value`` is within ``tol`` of the dual value that the sites'
        solvers report. It says why the rounds stopped; the proof is ``lower`` and ``upper``.
    lower : float
        A bound on the pooled minimum by weak duality. Each site exhibits a feasible point of the
        dual of its own problem at its prices, and the values are summed. It is ``-inf`` if a site
        finds none, as when it is unbounded there. It rests on CVXPY's conic form of each site, and
        on taking a slope that cancels to the rounding of its terms for zero, but on no solver's
        status or tolerance.
    upper : float
        The sum of the objectives at a point that meets every site's constraints to rounding:
        ``theta``, or one within a solver's error of it. It is ``inf`` if none was found.
    history : ndarray of shape (rounds, *shape)
        The ``theta`` of each round.
    """

    theta: np.ndarray
    value: float
    multipliers: np.ndarray
    rounds: int
    converged: bool
    lower: float
    upper: float
    history: np.ndarray

    def _report(self) -> tuple[str, dict[str, object]]:
        outcome = "converged" if self.converged else "NOT converged"
        fields = {name: getattr(self, name) for name in ("value", "lower", "upper", "rounds")}
        return f"Consensus of {len(self.multipliers)} sites: {outcome}", {
            "theta": np.array2string(self.theta, precision=6, threshold=20),
            **fields,
        }


def consensus(
    sites: Iterable | Mapping,
    shape: int | tuple[int, ...],
    *,
    client: Any = None,
    method: str = "admm",
    max_rounds: int = 2000,
    tol: float = 1e-6,
    verbose: bool = False,
) -> Consensus:
    """Minimise ``Σ f_i(θ)``, where only site ``i`` knows ``f_i``.

    Each site keeps a copy ``θ_i`` and pays ``λ_i·θ_i`` for it. The prices ``λ_i`` sum to zero,
    and move until the copies agree.

    Parameters
    ----------
    sites : list or dict of functions
        Each maps a ``cvxpy.Variable`` to ``(objective, constraints)``, a convex problem that may
        have variables of its own. It is called once, where the site runs. The keys of a dict
        name the sites in errors. With a client, a site may be a future of such a function, and
        then runs on the worker that holds it.
    shape : int or tuple of int
        The shape of ``θ``.
    client : dask.distributed.Client, optional
        Runs the sites on its workers. By default they run in this process.
    method : {"admm", "price"}
        ``"price"`` is the plain price update, which needs strictly convex sites.
    max_rounds : int
        Running out gives ``converged=False`` and an ``UncertifiedWarning``.
    tol : float
        The accuracy of ``value``, relative to the size of the sites' objectives.
    verbose : bool
        Show a progress bar.

    Returns
    -------
    Consensus
        With ``theta``, ``value``, ``multipliers``, ``rounds``, ``converged``, the bounds ``lower``
        and ``upper``, and ``history``.

    Raises
    ------
    SpecError
        If a site raises or does not return a convex problem.
    SolveError
        If a site is infeasible or unbounded, or the sites' constraints cannot agree.

    Examples
    --------
    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> north = lambda theta: (cp.square(theta - 1), [])
    >>> south = lambda theta: (cp.square(theta - 5), [theta <= 2])
    >>> result = adv.consensus([north, south], shape=())
    >>> result.converged, result.theta.round(4).item(), result.multipliers.round(4).tolist()
    (True, 2.0, [-2.0, 2.0])
    """
    shape = _check_options(shape, method, max_rounds, tol)
    builders = _named(sites, futures=client is not None)
    if client is None:
        ask = placement.here(builders, shape)
    else:
        ask = placement.OnWorkers(builders, shape, client)
    coordinator = Coordinator(list(builders), ask)
    rounds = METHODS[method](coordinator, math.prod(shape))
    verdict, last, history = _negotiate(coordinator, rounds, max_rounds, tol, verbose)
    lower = coordinator.lower_bound(verdict.theta, last.prices)
    upper = coordinator.upper_bound(verdict.theta)
    if not verdict.converged:
        warn(
            f"The sites reached no consensus in {max_rounds} rounds. The pooled optimum lies "
            f"between {lower:.9g} and {upper:.9g}. Raise max_rounds or tol.",
            UncertifiedWarning,
        )
    return Consensus(
        theta=verdict.theta.reshape(shape),
        value=verdict.value,
        multipliers=last.prices.reshape(-1, *shape),
        rounds=len(history),
        converged=verdict.converged,
        lower=lower,
        upper=upper,
        history=np.reshape(history, (-1, *shape)),
    )


def _negotiate(
    sites: Coordinator, rounds: Iterator[Round], max_rounds: int, tol: float, verbose: bool
) -> tuple[Verdict, Round, list[np.ndarray]]:
    """Go on until the bounds close. They cost solves, so small or stalled misses prompt them."""
    history: list[np.ndarray] = []
    record, target, waited, closed = math.inf, tol / FIRST_TARGET, 0, False
    with tqdm(desc="consensus", unit=" rounds", disable=not verbose) as bar:
        while True:
            now = next(rounds)
            refuse_runaway(now)
            history.append(now.theta)
            bar.set_postfix_str(f"residual {now.residual:.1e}", refresh=False)
            bar.update()
            if now.residual < record / PROGRESS:
                record, waited = now.residual, 0
            else:
                waited += 1
            if now.residual <= target or waited >= PATIENCE or len(history) == max_rounds:
                verdict = weigh(sites, now, tol)
                # Bounds close long before theta settles, so a stall gets a second chance.
                settled = verdict.converged and (closed or now.residual <= tol)
                if settled or len(history) == max_rounds:
                    return verdict, now, history
                target = min(target, now.residual / NEXT_TARGET)
                waited, closed = 0, verdict.converged


def _named(sites: Iterable | Mapping, futures: bool) -> dict[str, Any]:
    if not isinstance(sites, Iterable):
        raise SpecError(f"sites must be a list or a dict of functions, not {sites!r}.")
    named = {}
    for key, site in sites.items() if isinstance(sites, Mapping) else enumerate(sites):
        own = getattr(site, "__name__", "")
        name = f"site {key!r}" + (
            f" ({own})" if isinstance(key, int) and own.isidentifier() else ""
        )
        if not callable(site) and not (futures and type(site).__name__ == "Future"):
            raise SpecError(
                f"{name} is a {type(site).__name__}, not a function that maps a variable to "
                "(objective, constraints). A future of such a function needs client= as well."
            )
        named[name] = site
    if not named:
        raise SpecError("sites is empty. Give at least one function.")
    return named


def _check_options(shape: object, method: str, max_rounds: int, tol: float) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
        raise SpecError(f"shape must be a positive integer or a tuple of them, not {shape!r}.")
    if not isinstance(method, str) or method not in METHODS:
        raise SpecError(f"method must be 'admm' or 'price', not {method!r}.")
    if not (isinstance(max_rounds, numbers.Integral) and int(max_rounds) > 0):
        raise SpecError(f"max_rounds must be a positive integer, not {max_rounds!r}.")
    if not (isinstance(tol, numbers.Real) and 0 < tol < 1):
        raise SpecError(f"tol must be a number between 0 and 1, not {tol!r}.")
    return tuple(map(int, sizes))
