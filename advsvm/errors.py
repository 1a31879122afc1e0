"""The errors and warnings that advsvm raises."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class AdvsvmError(Exception):
    """Base class of advsvm's errors."""


class SpecError(AdvsvmError, ValueError):
    """An adversary, a loss, their data or an option cannot be used as written."""


class EmptyAdversaryError(AdvsvmError):
    """No distribution meets the adversary's constraints."""


class TooLarge(SpecError):
    """The input was refused for its size."""


class NotEnoughMemory(TooLarge):
    """That size is in bytes, so another machine may take the same input."""


class SolveError(AdvsvmError):
    """The solver gave up."""


class UncertifiedWarning(UserWarning):
    """The lower and upper bounds do not meet, so the answer is only a bound."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on which extra to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This feature needs {error.name or 'a package'}, which advsvm's '{extra}' extra "
            f'installs. In a checkout of advsvm, run: pip install ".[{extra}]"'
        ) from error


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn in the name of the nearest caller outside advsvm."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("advsvm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)
