"""The hint that the checker's upper bound needs for a model that no trainer proposed."""

from advsvm.certify.families.candidate import Maximiser
from advsvm.spec.family import Family
from advsvm.trainers.families.choice import OBJECTIVES


def maximiser(family: Family) -> Maximiser | None:
    """That of the first objective that has one for this family."""
    offers = (objective.maximiser(family) for objective in OBJECTIVES)
    return next((offer for offer in offers if offer is not None), None)
