"""The adversary's best masses against one model, which the checker's upper bound asks for."""

import numpy as np

from advsvm.certify.families.candidate import Maximiser
from advsvm.spec.family import Family
from advsvm.trainers.families.covariance import Covariance
from advsvm.trainers.losses import RowState
from advsvm.trainers.simplex import worst_weights

SMOOTHINGS = (1e-4, 1e-8, 1e-11)
"""In units of the loss, or of its noise if that is larger. Newton's method needs a near start, so
each stage starts the next."""

DAMPING = 1e-3
"""Classes with equal weights can trade mass freely, and long steps that way upset the others."""


def maximiser(family: Family) -> Maximiser:
    return _under_covariance if family.kind == "covariance" else _under_variance


def _under_variance(pieces: np.ndarray, distances: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    return worst_weights(pieces, distances[None], sigma)


def _under_covariance(pieces: np.ndarray, positions: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    basis, lengths, _ = np.linalg.svd(positions - positions.mean(axis=0), full_matrices=False)
    masses = np.zeros(pieces.shape)
    # Dividing a row's pieces and its noise alike changes no mass.
    unit = np.maximum(np.sqrt(sigma) * lengths.max(), 1.0)
    labels, weights = np.zeros(len(pieces), int), np.ones(len(pieces))
    rows = RowState(pieces / unit[:, None], masses, masses, labels, weights, sigma / unit**2)
    for smoothing in SMOOTHINGS:
        Covariance(basis, lengths**2, smoothing, smoothing, DAMPING).reply(rows)
    return rows.P
