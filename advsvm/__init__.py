"""Declare an adversary in CVXPY, get a certified worst case, and train against it.

The names in ``__all__`` and the modules ``games``, ``plotting`` and ``testing`` are public.
Every other module is private.
"""

from importlib import import_module
from typing import Any

from advsvm.api.constraints import chance
from advsvm.api.evaluate import best_case, worst_case
from advsvm.api.evidence import verify
from advsvm.api.programs import compile
from advsvm.api.risk import sup_expectation
from advsvm.certify.certificate import Certificate
from advsvm.certify.results import Distribution
from advsvm.errors import (
    AdvsvmError,
    EmptyAdversaryError,
    SolveError,
    SpecError,
    UncertifiedWarning,
)
from advsvm.spec.adversary import Adversary, E, outer
from advsvm.spec.events import P, either
from advsvm.spec.losses import MaxAffine, hinge, multiclass_hinge, probability
from advsvm.spec.presets import Ball, Box, Covariance, MeanNorm, MeanSquare, Wasserstein

__version__ = "0.1.0"

# Loaded on first use, so that `import advsvm` costs no more than `import cvxpy`.
_LAZY = {
    "ClassicalSVC": "estimators.classical",
    "Parity": "estimators.fairness",
    "RobustLogisticRegression": "estimators.logistic",
    "RobustSVC": "estimators.svc",
    "Separation": "estimators.fairness",
    "audit": "estimators.audit",
    "check_dual": "duality.check",
    "check_kkt": "duality.kkt",
    "consensus": "sites.consensus",
    "derive": "api.derivations",
    "dual": "duality.lagrange",
    "solve": "decisions.optimise",
    "svm_programs": "estimators.classical",
}
_MODULES = ("games", "plotting", "testing")

__all__ = [
    "AdvsvmError", "Adversary", "Ball", "Box", "Certificate", "Covariance", "Distribution", "E",
    "EmptyAdversaryError", "MaxAffine", "MeanNorm", "MeanSquare", "SolveError", "SpecError",
    "UncertifiedWarning", "Wasserstein", "compile", "hinge", "multiclass_hinge", "outer",
    "probability", "P", "either", "best_case", "chance", "sup_expectation", "verify", "worst_case",
    *_LAZY,
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"advsvm.{_LAZY[name]}"), name)
    if name in _MODULES:
        return import_module(f"advsvm.{name}")
    raise AttributeError(f"module 'advsvm' has no attribute {name!r}")
