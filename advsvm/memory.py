"""How much memory is left, and the refusal of work that needs more.

An allocation that fails inside a solver ends the process, so sizes are estimated beforehand.
"""

from advsvm.errors import TooLarge

FLOAT_BYTES = 8

ALWAYS_FITS = 2**25
"""In bytes. This is less than importing CVXPY takes, so the system is not asked about it."""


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
        raise TooLarge(
            f"{what} would need about {_in_words(needed)} of memory, and the limit is the "
            f"{_in_words(memory_limit())} that this process has left. {remedy}"
        )


def _in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
