"""The solver of one call: its name, the user's options, and whether their limit has stopped it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cvxpy as cp

from advsvm.certify.certificate import Certificate, cause
from advsvm.reformulate.sizes import Size, check_program
from advsvm.solvers.catalogue import Traits, traits_of


@dataclass
class Solver:
    """A solver by CVXPY's name.

    Attributes
    ----------
    options
        The user's, which win over ours.
    max_iter
        The user's limit on the iterations, whatever the solver calls it.
    is_a_choice
        Whether the call takes ``solver=``, so that a message may suggest another.
    stopped
        Once a limit of the user's has ended a solve, a sentence that says so. Nothing is retried
        after that, so each public call needs a `Solver` of its own.
    """

    name: str = cp.CLARABEL
    options: Mapping[str, Any] = field(default_factory=dict)
    max_iter: int | None = None
    is_a_choice: bool = False
    stopped: str = ""

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    def all_options(self, accuracy: float, for_clarabel: Mapping[str, float]) -> dict[str, Any]:
        """Ours and the user's, in dicts that CVXPY is free to change."""
        traits = self.traits
        found = dict.fromkeys(traits.tolerances, max(accuracy, traits.finest)) | {**traits.defaults}
        if self.name == cp.CLARABEL:
            found |= for_clarabel
        for name, value in self.options.items():
            found[name] = dict(value) if isinstance(value, Mapping) else value
        if limits := self._limits():
            found |= {traits.group: limits} if traits.group else limits
        return found

    def note_early_end(self, iterations: int | None, seconds: float) -> None:
        """A solve has ended without a verdict. If it reached a limit of the user's, that is why.

        CVXPY does not pass on every solver's count of ``iterations``.
        """
        traits = self.traits
        for name, limit in self._limits().items():
            timed_out = name in traits.time_limits and seconds >= limit * traits.time_limits[name]
            counts = name in traits.iteration_limits
            if timed_out or (counts and iterations is not None and iterations >= limit):
                self._stop("stopped", name, limit)
                return
            if counts and iterations is None:
                self._stop("seems to have stopped", name, limit)

    def _stop(self, verb: str, name: str, limit: float) -> None:
        shown = name if name in self._given() else "max_iter"
        self.stopped = (
            f"{self.name} {verb} at your limit {shown}={limit}, so nothing was retried. Raise that "
            "limit."
        )

    def check_memory(self, size: Size) -> None:
        check_program(size, self.traits.footprint, self.is_a_choice)

    def explain(self, certificate: Certificate) -> Certificate:
        """If a limit was reached, it replaces our guess at why the bounds do not meet."""
        if not (self.stopped and certificate.reason):
            return certificate
        faults = certificate.reason.removeprefix(cause(certificate)).strip()
        return replace(certificate, reason=f"{self.stopped} {faults}".strip())

    def _given(self) -> Mapping[str, Any]:
        """The user's options, at the level where the solver keeps its limits."""
        group = self.traits.group
        return self.options.get(group, {}) if group else self.options

    def _limits(self) -> dict[str, Any]:
        """Those options, with ``max_iter`` unless they limit the iterations themselves."""
        given, names = self._given(), self.traits.iteration_limits
        if self.max_iter is None or given.keys() & names:
            return dict(given)
        return dict.fromkeys(names, self.max_iter) | dict(given)
