"""The list of families. The first that accepts a problem trains it."""

from advsvm.certify.families.kinds.table import proofs_for
from advsvm.spec.family import Family
from advsvm.trainers.families.budgets import Budgets
from advsvm.trainers.families.error_bars import ErrorBars
from advsvm.trainers.families.first_moment import FirstMoment
from advsvm.trainers.families.intervals import Intervals
from advsvm.trainers.families.second_moment import MatrixMoment, SecondMoment
from advsvm.trainers.families.shifted import Ball, Transport
from advsvm.trainers.families.unopposed import Unopposed
from advsvm.trainers.objective import Objective, Setting

OBJECTIVES: tuple[type[Objective], ...] = (
    Unopposed,
    FirstMoment,
    MatrixMoment,
    SecondMoment,
    Ball,
    Transport,
    Intervals,
    ErrorBars,
    Budgets,  # takes any `Limits`, so their special cases go above it
)


def objective_for(setting: Setting, family: Family) -> Objective:
    chosen = next(objective for objective in OBJECTIVES if objective.accepts(setting, family))
    return chosen(setting, family)


def refusal(family: Family | None, n_classes: int) -> str | None:
    """Why the log-loss has no worst case that we can work out, or None."""
    if family is not None and proofs_for(family).takes_log_loss(n_classes):
        return None
    return (
        "The log-loss needs a first-moment adversary, such as MeanNorm or Wasserstein of order 1 "
        "with one scale for each column. With two classes it also takes a ball, or an interval for "
        "each entry. RobustSVC takes any adversary."
    )
