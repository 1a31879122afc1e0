"""The bounds after each iteration: kept for plotting, and shown on request."""

from typing import Any

from tqdm import tqdm

from advsvm.certify.certificate import Certificate


class Progress:
    """Collects ``(lower, upper)`` pairs, under a progress bar if ``verbose``."""

    def __init__(self, title: str, verbose: bool) -> None:
        self.bounds: list[tuple[float, float]] = []
        self._bar = tqdm(desc=title) if verbose else None

    def __call__(self, iteration: int, lower: float, upper: float) -> None:
        self.bounds.append((lower, upper))
        if self._bar is not None:
            self._bar.set_postfix_str(_status(lower, upper), False)
            self._bar.update()

    def settle(self, certificate: Certificate) -> None:
        """End with the certificate, and widen any earlier pair that claimed more than it proves."""
        least, most = certificate.lower, certificate.upper
        earlier = [(min(least, lower), max(most, upper)) for lower, upper in self.bounds[:-1]]
        self.bounds = [*earlier, (least, most)]
        if self._bar is not None:
            self._bar.set_postfix_str(_status(least, most), False)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._bar is not None:
            self._bar.close()


def _status(lower: float, upper: float) -> str:
    return f"objective={upper:.7g}, gap={upper - lower:.1e}"
