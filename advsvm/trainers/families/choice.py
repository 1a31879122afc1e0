"""Which objective serves which family."""

from advsvm.spec.family import Family
from advsvm.trainers.families import interval_passes
from advsvm.trainers.families.budgets import Budgets
from advsvm.trainers.families.first_moment import FirstMoment
from advsvm.trainers.families.intervals import Intervals
from advsvm.trainers.families.second_moment import MatrixMoment, SecondMoment
from advsvm.trainers.families.shifted import Ball, Transport
from advsvm.trainers.objective import Objective, Setting, Unopposed


def objective_for(setting: Setting, family: Family) -> Objective:
    if family.kind == "intervals" and family.limits is not None:
        sums = setting.rows.reduce(interval_passes.survey)
        if not sums["displaced"]:
            return Intervals(setting, sums["widths"] / setting.space.total, family.limits.pooled)
    if family.limits is not None:
        return Budgets(setting, family.limits)
    if setting.frame.sigma == 0:
        return Unopposed(setting)
    if family.kind in ("norm", "wasserstein"):
        return FirstMoment(setting, family)
    if family.kind == "ball":
        return Ball(setting, family)
    if family.kind == "wasserstein2":
        return Transport(setting)
    if family.kind == "covariance" and setting.frame.n_classes > 2:
        return MatrixMoment(setting, family.matrix)
    return SecondMoment(setting, family.matrix)


def refusal(family: Family | None, n_classes: int) -> str | None:
    """Why the log-loss has no worst case that we can work out, or None."""
    if family is not None and family.takes_log_loss(n_classes):
        return None
    return (
        "The log-loss needs a first-moment adversary, such as MeanNorm or Wasserstein of order 1 "
        "with one scale for each column. With two classes it also takes a ball, or an interval for "
        "each entry. RobustSVC takes any adversary."
    )
