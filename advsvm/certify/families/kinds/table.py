"""The proofs of each kind of `Family`."""

from advsvm.certify.families.kinds.ball import BallProofs
from advsvm.certify.families.kinds.covariance import CovarianceProofs
from advsvm.certify.families.kinds.limits import LimitsProofs
from advsvm.certify.families.kinds.mean_norm import NormProofs
from advsvm.certify.families.kinds.proofs import Proofs
from advsvm.certify.families.kinds.variance import VarianceProofs
from advsvm.certify.families.kinds.wasserstein import WassersteinProofs
from advsvm.certify.families.kinds.wasserstein2 import Wasserstein2Proofs
from advsvm.spec.family import Family, Kind

PROOFS: dict[Kind, type[Proofs]] = {
    "norm": NormProofs,
    "square": VarianceProofs,
    "covariance": CovarianceProofs,
    "wasserstein": WassersteinProofs,
    "wasserstein2": Wasserstein2Proofs,
    "ball": BallProofs,
    "intervals": LimitsProofs,
    "budgets": LimitsProofs,
}


def proofs_for(family: Family) -> Proofs:
    return PROOFS[family.kind](family)
