"""Whether a dedicated solver can take an adversary on some rows."""

from advsvm.errors import SpecError
from advsvm.fitting.sample import Sample
from advsvm.spec.adversary import Adversary
from advsvm.spec.family import Family
from advsvm.spec.recognition import NoFamily, as_ball
from advsvm.trainers.cholesky import MAX_WEIGHTS

MAX_MOVES = 3 * 10**8
"""Under `Limits`, each row holds a few moves for each class. So many entries take some 10 GB."""


def dedicated_family(sample: Sample, adversary: Adversary) -> Family | NoFamily:
    """The adversary's family, unless its solver cannot take these rows."""
    family = sample.family(adversary)
    if isinstance(family, NoFamily):
        return family
    if sample.embedded and (family.limits or family.units):
        return NoFamily(f"{adversary!r} is more than one bound on a length, and there is a kernel")
    if family.limits is None:
        return family
    (n, d), K = sample.shape, len(sample.classes)
    weights, in_memory = (K if K > 2 else 1) * (d + 1), isinstance(sample, Sample)
    if weights <= MAX_WEIGHTS and (n * K * d <= MAX_MOVES or not in_memory):
        return family
    too_large = NoFamily(
        f"{adversary!r} needs a move for every row, class and column, and a dense Hessian, which "
        f"are too large for {n:,} rows and {weights:,} weights"
    )
    if not in_memory:
        raise SpecError(f"{too_large.reason}. Use fewer columns, or MeanNorm, MeanSquare or Ball.")
    return as_ball(family.limits) or too_large
