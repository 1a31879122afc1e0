"""One training problem, and the model that solving it gives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from advsvm.certify.certificate import Certificate
from advsvm.certify.families.candidate import Classifier
from advsvm.fitting.embedding import Embedding
from advsvm.fitting.sample import Sample
from advsvm.solvers.options import SolverOptions
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import Matrix
from advsvm.spec.family import Family
from advsvm.spec.recognition import NoFamily
from advsvm.trainers.proposer import reported
from advsvm.trainers.rows import Rows


@dataclass(frozen=True)
class Task:
    """One training problem, and how it is to be solved."""

    sample: Sample
    adversary: Adversary
    family: Family | NoFamily
    loss: str
    fit_intercept: bool
    form: str
    solver: str | None
    alpha: float
    tol: float
    max_iter: int | None
    start: Any
    watched: bool  # refresh the lower bound at every iteration, at some cost
    embedding: Embedding | None = None  # with a kernel, where `sample.X` holds its coordinates
    solver_options: SolverOptions = None

    @cached_property
    def rows(self) -> Rows:
        return self.sample.rows(self.family if isinstance(self.family, Family) else None)

    @property
    def variables(self) -> int:
        """About how many the compiled program has."""
        (n, d), is_matrix = self.sample.shape, getattr(self.family, "kind", None) == "covariance"
        return n * len(self.sample.classes) * d * (d if is_matrix else 1)

    def store(self, W: np.ndarray, intercept: np.ndarray) -> Classifier:
        """The model that the estimator keeps, and that the upper bound is for."""
        return (reported if self.embedding is None else self.embedding.store)(W, intercept)


@dataclass(frozen=True)
class Centred:
    """The sample's rows less a ``centre``, which a dedicated solver may work on instead."""

    X: Matrix
    centre: np.ndarray


@dataclass(frozen=True)
class Model:
    """Weights ``(K, d)`` and intercepts ``(K,)`` on the sample's rows, and their ``stored`` form.

    A dedicated solver can resume from ``state``.
    """

    W: np.ndarray
    intercept: np.ndarray
    stored: Classifier
    certificate: Certificate
    form: str
    n_iter: int
    state: Any = None
    solved: bool = False  # the convex part is certified, and only a fair search leaves a gap
    diverges: bool = False
