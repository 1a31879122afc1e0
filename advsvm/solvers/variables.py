"""The user's CVXPY variables, which a solve overwrites."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cvxpy as cp


@contextmanager
def restored(variables: Sequence[cp.Variable], only_on_failure: bool = False) -> Iterator[None]:
    """Bring back the variables' values when the block ends. Ctrl-C counts as a failure."""
    before, keep_new = [variable.value for variable in variables], False
    try:
        yield
        keep_new = only_on_failure
    finally:
        if not keep_new:
            for variable, value in zip(variables, before):
                variable.save_value(value)
