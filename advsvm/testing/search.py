"""Try a formula or a dual on drawn data, and shrink the first case that refutes it."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from itertools import islice
from random import Random
from typing import Any

import cvxpy as cp
import hypothesis
import numpy as np
from hypothesis import strategies as st

from advsvm.api.evaluate import quiet_worst_case
from advsvm.certify.certificate import Certificate
from advsvm.duality.check import compare
from advsvm.errors import (
    EmptyAdversaryError,
    SolveError,
    SpecError,
    UncertifiedWarning,
    warn,
)
from advsvm.spec.adversary import Adversary
from advsvm.spec.arguments import as_tolerance
from advsvm.spec.losses import MaxAffine
from advsvm.testing.strategies import instances

OPTIONS = ("row_data", "form", "solver", "solver_options")
"""What `check_formula` passes on to ``worst_case``."""


def check_formula(
    formula: Callable,
    adversary: Adversary,
    *,
    cases: st.SearchStrategy | None = None,
    max_examples: int = 200,
    tol: float = 1e-5,
    seed: int = 0,
    **options: Any,
) -> None:
    """Search for ``A, b, x`` where ``formula(A, b, x)`` is not the worst case of the loss.

    The loss is ``MaxAffine(A, b)``. A formula is refuted when it falls outside the certificate of
    ``worst_case``, is NaN, or raises. Passing is evidence, not proof.

    Parameters
    ----------
    formula : callable
        Takes arrays of shapes ``(L, d)``, ``(L,)`` and ``(d,)``, and returns a number.
    adversary : Adversary
        Points where it allows no distribution are skipped.
    cases : strategy, optional
        Draws ``(A, b, x)``. By default, ``instances`` in the dimensions that the adversary takes.
    max_examples, seed : int
        How many cases to try, and which.
    tol : float
        Relative to the largest of 1, the worst case and the entries of ``A``.
    **options
        For ``worst_case``: ``row_data``, ``form``, ``solver`` and ``solver_options``. A strategy
        under the name of one of the adversary's parameters draws that parameter for each case, and
        the formula gets it as a keyword.

    Raises
    ------
    AssertionError
        With the smallest counterexample found, which is also its ``example``, as a dict.

    Warns
    -----
    UncertifiedWarning
        If some cases could be neither confirmed nor refuted.

    Examples
    --------
    >>> import advsvm as adv
    >>> def robust(A, b, x):
    ...     return max(A @ x + b + 0.5 * np.linalg.norm(A, axis=1))
    >>> check_formula(robust, adv.Ball(0.5), max_examples=20)

    The same for any radius:

    >>> from advsvm.testing import numbers
    >>> def robust(A, b, x, radius):
    ...     return max(A @ x + b + radius * np.linalg.norm(A, axis=1))
    >>> check_formula(robust, adv.Ball(1), radius=numbers(0, 3), max_examples=20)
    """
    if not (callable(formula) and isinstance(adversary, Adversary)):
        raise SpecError("check_formula takes a function of (A, b, x), and then an Adversary.")
    tol = as_tolerance(tol)
    strategies = {name: options.pop(name) for name in list(options) if name not in OPTIONS}
    _check_strategies(formula, adversary, strategies, options)

    def fault(A: np.ndarray, b: np.ndarray, x: np.ndarray, **drawn: object) -> str | None:
        loss, varied = MaxAffine(A, b), _varied(adversary, drawn)
        bounds = quiet_worst_case(loss, varied, x, tol=tol / 10, **options).certificate
        try:
            value = float(np.asarray(formula(A.copy(), b.copy(), x.copy(), **drawn)).item())
        except hypothesis.errors.HypothesisException:  # the formula may call assume()
            raise
        except Exception as error:
            return f"The formula fails with {error!r}."
        size = max(1, np.abs(A).max(), abs(value) if math.isfinite(value) else 0)
        return _against(value, bounds, tol * size)

    if cases is None:
        cases = instances(_dimensions(adversary, options.get("row_data")))
    named = cases.map(lambda case: dict(zip("Abx", (np.asarray(v, float) for v in case))))
    if strategies:
        named = st.builds(dict, named, **strategies)
    _search(fault, named, max_examples, seed)


def check_duals(
    build: Callable,
    *,
    max_examples: int = 50,
    tol: float = 1e-6,
    seed: int = 0,
    **strategies: st.SearchStrategy,
) -> None:
    """Search for data on which ``check_dual`` shows a hand-derived dual to be wrong.

    This finds what one instance cannot, such as a missing constraint that is usually slack.
    Data on which neither problem has a finite optimum is skipped.

    Parameters
    ----------
    build : callable
        ``build(**data)`` returns the primal and the dual, as ``cvxpy.Problem``s.
    max_examples, seed : int
        How many cases to try, and which.
    tol : float
        As in ``check_dual``.
    **strategies
        A Hypothesis strategy for each parameter of ``build``.

    Raises
    ------
    AssertionError
        With the smallest counterexample found, which is also its ``example``, as a dict.

    Warns
    -----
    UncertifiedWarning
        If some cases could be neither confirmed nor refuted.

    Examples
    --------
    >>> from advsvm.testing import numbers
    >>> def build(c):
    ...     x, u = cp.Variable(), cp.Variable()
    ...     primal = cp.Problem(cp.Minimize(cp.square(x - c) / 2 + cp.abs(x)))
    ...     return primal, cp.Problem(cp.Maximize(c * u - cp.square(u) / 2), [u <= 1])
    >>> check_duals(build, c=numbers())  # u >= -1 is missing
    Traceback (most recent call last):
    AssertionError: The primal gives 1.5 and the dual 2. Weak duality fails: ...
      c = -2.0
    """
    if not (strategies and all(isinstance(s, st.SearchStrategy) for s in strategies.values())):
        raise SpecError("Name a Hypothesis strategy for each parameter, such as b=arrays(3).")

    def fault(**data: Any) -> str | None:
        pair = build(**deepcopy(data))
        if not (isinstance(pair, Sequence) and len(pair) == 2):
            raise SpecError("build must return two cvxpy.Problems: the primal and the dual.")
        bounds, difference = compare(pair[0], pair[1], tol)
        if bounds.ok or difference:
            return difference
        infinite = math.isinf(bounds.lower) and math.isinf(bounds.upper)
        raise _Skip if infinite else SolveError(bounds.reason)

    _search(fault, st.fixed_dictionaries(strategies), max_examples, seed)


def _check_strategies(
    formula: Callable,
    adversary: Adversary,
    strategies: dict[str, object],
    options: dict[str, object],
) -> None:
    """Each strategy must draw a parameter that both the adversary and the formula take."""
    parameters = adversary.get_params()
    for name, value in (options | strategies).items():
        drawn = isinstance(value, st.SearchStrategy)
        if name in OPTIONS and drawn:
            raise SpecError(f"{name} cannot be drawn. Give it one value.")
        if name in OPTIONS:
            continue
        if name not in parameters:
            raise SpecError(
                f"{name} is neither a parameter of {adversary!r} nor an option. The parameters to "
                f"draw are {list(parameters)}, and the options are {list(OPTIONS)}."
            )
        if not drawn:
            raise SpecError(
                f"{name}={value!r} is not a strategy. Set a fixed value in the adversary itself, "
                f"or draw it, as in {name}=numbers(0, 3)."
            )
        if name in ("A", "b", "x"):
            raise SpecError(f"The formula has its own {name}. Rename the adversary's, to draw it.")
    try:
        if strategies:
            inspect.signature(formula).bind("A", "b", "x", **strategies)
    except TypeError:
        raise SpecError(
            "The formula must take what is drawn. Write it as "
            f"formula(A, b, x, {', '.join(strategies)})."
        ) from None


def _varied(adversary: Adversary, drawn: dict[str, object]) -> Adversary:
    """A copy with the drawn parameters."""
    try:
        return copy(adversary).set_params(**drawn) if drawn else adversary
    except SpecError as error:
        raise SpecError(f"{error} Draw from another range, such as numbers(0, 3).") from None


class _Skip(Exception):
    """The case has no finite optimum to compare."""


def _against(value: float, bounds: Certificate, slack: float) -> str | None:
    """How a formula's value contradicts the worst case, if it does."""
    if (bounds.reason or "").startswith("The worst case is unbounded"):
        bounds = Certificate(math.inf, math.inf, 0.0, ok=True)
    if not bounds.lower - slack <= value <= bounds.upper + slack:
        known = f"between {bounds.lower:.7g} and " * (not bounds.ok) + f"{bounds.upper:.7g}"
        return f"The formula gives {value:.7g}, but the worst case is {known}."
    if not bounds.ok:
        raise SolveError(bounds.reason)
    return None


def _search(fault: Callable, cases: Any, max_examples: int, seed: int) -> None:
    """Raise for the smallest case that has a fault. A ``SolveError`` leaves a case undecided."""
    outcomes: dict[str, Any] = {}  # by case, since many draws give the same numbers

    def refutes(case: dict) -> bool:
        key = _show(case)
        if key not in outcomes:
            try:
                outcomes[key] = fault(**case)
            except (SolveError, EmptyAdversaryError, _Skip) as error:
                outcomes[key] = error
        return isinstance(outcomes[key], str)

    settings = hypothesis.settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    with suppress(hypothesis.errors.NoSuchExample, hypothesis.errors.Unsatisfiable):
        case = hypothesis.find(cases, refutes, settings=settings, random=Random(seed))
        refutation: Any = AssertionError(outcomes[_show(case)] + _show(case))
        refutation.example = case
        raise refutation
    _require_evidence(outcomes)


def _require_evidence(outcomes: dict[str, Any]) -> None:
    """A search that refuted nothing must not pass for having checked nothing."""
    agreed = list(outcomes.values()).count(None)
    undecided = [key for key, outcome in outcomes.items() if isinstance(outcome, SolveError)]
    if undecided:
        key, count = min(undecided, key=len), f"{len(undecided)} of {len(outcomes)}"
        message = f"{count} cases could not be decided, such as this one. {outcomes[key]}{key}"
        if len(undecided) > agreed:
            raise SolveError(message)
        warn(message, UncertifiedWarning)
    if agreed <= len(outcomes) / 20:
        raise SpecError(
            f"Only {agreed} of {len(outcomes)} cases had an optimum to check. Draw from other "
            "ranges, as in instances(x_range=(10, 20)) or arrays(3, low=0, high=1)."
        )


def _show(case: dict) -> str:
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in case.items()}
    return "".join(f"\n  {name} = {value!r}" for name, value in plain.items())


def _dimensions(adversary: Adversary, row_data: Any) -> list[int]:
    """The lowest dimensions that the spec takes. One that is tied to its own gets just that."""

    def takes(d: int) -> bool:
        with suppress(SpecError):
            adversary._constraints(cp.Variable(d), cp.Parameter(d), row_data)
            return True
        return False

    found = list(islice(filter(takes, range(2, 101)), 3))
    return found if len(found) == 1 or (found and not takes(1)) else [1, *found]
