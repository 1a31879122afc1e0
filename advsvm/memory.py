"""How much memory is left, and the refusal of work that needs more.

An allocation that fails inside a solver ends the process, so sizes are estimated beforehand.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from advsvm.errors import NotEnoughMemory

FLOAT_BYTES = 8

ALWAYS_FITS = 2**25
"""In bytes. This is less than importing CVXPY takes, so the system is not asked about it."""

FEWER = "Use fewer rows, pieces or coordinates."
_SMALLEST_FORM = (
    'Or leave form="auto", which takes the far smaller "direct" or "reduced" form where the '
    "adversary has one."
)


def memory_limit() -> int:
    """The bytes that this process can still take.

    That is the system's available memory, or what is left under a cap on the address space
    (``ulimit -v``) if that is less.
    """
    import psutil  # few calls come this far, and the others need not wait for it

    limit = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):  # only the systems that enforce the cap have it
        process = psutil.Process()
        cap, _ = process.rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            limit = min(limit, cap - process.memory_info().vms)
    return max(int(limit), 0)


def fits(needed: float) -> bool:
    """Whether so many more bytes can be had."""
    return needed <= ALWAYS_FITS or needed <= memory_limit()


def check_memory(needed: float, what: str, remedy: str) -> None:
    """Raise `TooLarge` unless ``needed`` more bytes can be had.

    ``what`` is the subject of the message's first sentence, and ``remedy`` is its last.
    """
    if not fits(needed):
        raise NotEnoughMemory(
            f"{what} would need about {_in_words(needed)} of memory, and the limit is the "
            f"{_in_words(memory_limit())} that this process has left. {remedy}"
        )


@contextmanager
def within_memory(form: str = "auto") -> Iterator[None]:
    """Round a public call: an allocation that no estimate foresaw fails as `TooLarge` too.

    ``form`` is the user's, which the code that refuses does not know.
    """
    try:
        yield
    except MemoryError as error:
        raise NotEnoughMemory(
            f"This input needs more memory than the limit, which is the {_in_words(memory_limit())}"
            f" that this process has left ({str(error) or 'an allocation failed'}). {FEWER}"
        ) from error
    except NotEnoughMemory as error:
        if form in ("lmi", "cone", "reduced"):
            error.args = (f"{error} {_SMALLEST_FORM}",)
        raise


def _in_words(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e6:.0f} MB"
