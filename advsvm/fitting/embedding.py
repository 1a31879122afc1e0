"""Training with a kernel: the trainers see coordinates, and the checker sees the kernel."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from advsvm.certify.families.candidate import Classifier
from advsvm.certify.families.kernel import FeatureSpace
from advsvm.errors import SpecError
from advsvm.fitting.kernels import Kernel, factor, training_gram
from advsvm.fitting.sample import Sample
from advsvm.trainers.proposer import reported
from advsvm.trainers.rows import MemoryRows

KERNEL_HINT = (
    "Rounding in the kernel matrix counts against the bounds. Standardise the features, so that "
    "its entries are of one size."
)


@dataclass(frozen=True)
class Embedding:
    """The training rows in a kernel's feature space, which the rows ``basis`` span."""

    space: FeatureSpace
    basis: np.ndarray

    @classmethod
    def of(cls, kernel: Kernel, sample: Sample) -> "Embedding":
        K, matrix = training_gram(kernel, sample.X, sample.index, sample.n_given)
        F, basis = factor(K)
        if not len(basis):
            raise SpecError(
                "The kernel matrix is zero, so there is no feature space for the adversary to act "
                "in. Use another kernel; a polynomial one needs gamma > 0 or coef0 > 0."
            )
        return cls(FeatureSpace(matrix, F), basis)

    def store(self, W: np.ndarray, intercept: np.ndarray) -> Classifier:
        """Weights on the coordinates, as a combination of the training rows."""
        F, model = self.space.factor, reported(W, intercept)
        coef = np.zeros((len(model.coef), len(F)))
        options = {"lower": True, "trans": "T", "check_finite": False}
        coef[:, self.basis] = solve_triangular(F[self.basis], model.coef.T, **options).T
        return Classifier(coef, model.intercept)

    def rows(self, sample: Sample, sigma: np.ndarray | None) -> MemoryRows:
        """The rows as the checker takes them, where each stands for its own feature vector."""
        identity = sparse.eye_array(len(sample.y), format="csr")
        return MemoryRows(identity, sample.y, len(sample.classes), sample.weights, sigma)
