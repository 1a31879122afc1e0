"""The one certificate type, and the one rule that makes it ``ok``."""

import math
import re
from dataclasses import dataclass

from advsvm.display import Report
from advsvm.errors import UncertifiedWarning, warn


@dataclass(frozen=True, repr=False)
class Certificate(Report):
    """Two recomputed bounds on one number, and whether they meet.

    Attributes
    ----------
    lower, upper : float
        The true value lies between them.
    residual : float
        The largest relative violation by the evidence behind either bound.
    ok : bool
        Whether ``|upper - lower| <= tol * scale`` and ``residual <= tol``.
    reason : str or None
        Why the certificate is not ``ok``.
    covers : str or None
        What is bounded, where that is narrower than the problem that was posed.
    """

    # Fitted models are pickled with their certificate: this class must stay importable from
    # this module, and a new field needs a default.
    lower: float
    upper: float
    residual: float
    ok: bool
    reason: str | None = None
    covers: str | None = None

    @property
    def gap(self) -> float:
        """``upper - lower``."""
        return self.upper - self.lower

    def _report(self) -> tuple[str, dict[str, object]]:
        fields: dict[str, object] = {
            "lower": self.lower,
            "upper": self.upper,
            "gap": f"{self.gap:.1e}",
            "residual": f"{self.residual:.1e}",
        }
        notes = {"reason": self.reason, "covers": self.covers}
        fields.update({label: note for label, note in notes.items() if note})
        return f"Certificate: {'ok' if self.ok else 'NOT ok'}", fields


def judge(
    lower: float,
    upper: float,
    residual: float,
    *,
    tol: float,
    scale: float | None = None,
    hint: str | None = None,
    covers: str | None = None,
) -> Certificate:
    """Make a certificate from recomputed bounds.

    ``scale`` defaults to that of training, ``max(1, |upper|)``. ``hint`` is the likely cause and
    its remedy, and leads the reason if the bounds fail.
    """
    lower, upper, residual = float(lower), float(upper), float(residual)
    allowed = tol * (max(1.0, abs(upper)) if scale is None else scale)
    faults = []
    if not (math.isfinite(upper - lower) and abs(upper - lower) <= allowed):
        faults.append(f"The bounds {lower:.9g} and {upper:.9g} do not meet within tol={tol:g}.")
    if not residual <= tol:
        faults.append(f"The residual {residual:.1e} exceeds tol={tol:g}.")
    reason = " ".join(filter(None, [hint, *faults])) if faults else None
    return Certificate(lower, upper, residual, not faults, reason, covers)


def cause(certificate: Certificate) -> str:
    """The hint that leads a reason, to pass on to a certificate that has bounds of its own."""
    return re.split(r"The (?:bounds|residual) [-+\din]", certificate.reason or "")[0].strip()


def warn_unless_ok(certificate: Certificate) -> None:
    """Warn that an answer is only a bound."""
    if not certificate.ok:
        warn(f"Not certified. {certificate.reason}", UncertifiedWarning)
