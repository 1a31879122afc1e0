"""A covariance as users hold it: symmetric and semidefinite only to within its own rounding.

Saving a singular covariance, or computing it in single precision, leaves eigenvalues just below
zero, and then no distribution fits under it. Such eigenvalues are raised to zero. That only widens
what the adversary may do.
"""

import numpy as np

from advsvm.errors import SpecError
from advsvm.spec.trees import square_root

ASYMMETRY = 1e-9
"""Of a matrix's entries. So much is taken for rounding in the user's hands."""

_TEN_DIGITS = 1e-9
"""The rounding that any matrix is allowed, since rescaling hides how many digits it once had."""

_SINGLE_PRECISION = 4 * float(np.finfo(np.float32).eps)
"""A few operations in float32, as in ``D @ correlation @ D``."""

COARSEST_ROUNDING = 1e-5
"""Numbers with fewer digits than this were typed, not rounded: 1.1 does not stand for 1.05."""

_MOST_DIGITS = 15  # that a float64 always keeps


def as_covariance(S: np.ndarray, name: str) -> np.ndarray:
    """``S`` itself if it is symmetric and semidefinite, and else the matrix that it rounds."""
    if (S == S.T).all() and square_root(S) is not None:
        return S
    variances = np.diag(S)
    if (variances < 0).any() or S[variances == 0].any() or S[:, variances == 0].any():
        raise _indefinite(S, name)
    deviations = np.sqrt(np.where(variances > 0, variances, 1.0))
    units = np.outer(deviations, deviations)
    correlation, rounding = S / units, _rounding(S, units)
    asymmetry = np.abs(correlation - correlation.T)
    if asymmetry.max() > 2 * rounding:
        i, j = np.unravel_index(asymmetry.argmax(), S.shape)
        raise SpecError(
            f"{name} is not symmetric: it has {S[i, j]:.9g} at ({i}, {j}) and {S[j, i]:.9g} at "
            f"({j}, {i}). Pass a covariance matrix, or (S + S.T) / 2."
        )
    symmetric = (S + S.T) / 2
    if square_root(symmetric) is not None:
        return symmetric
    values, vectors = np.linalg.eigh(symmetric / units)
    if values[0] < -len(S) * rounding:  # by Weyl's inequality, rounding moves none further
        raise _indefinite(symmetric, name)
    root = vectors * np.sqrt(np.maximum(values, 0)) * np.sqrt(variances)[:, None]
    return root @ root.T


def _rounding(S: np.ndarray, units: np.ndarray) -> float:
    """How far an entry of ``S / units`` may be off, judging by the digits that ``S`` has."""
    with np.errstate(over="ignore"):
        single = (S.astype(np.float32) == S).all()
    entries, units = S[S != 0], units[S != 0]
    leading = 10.0 ** np.floor(np.log10(np.abs(entries)))
    significant_figures = _last_place(entries, leading)
    decimal_places = _last_place(entries, np.full(len(entries), leading.max()))
    decimal = (np.maximum(significant_figures, decimal_places) / units).max()
    return max(_TEN_DIGITS, _SINGLE_PRECISION * single, decimal * (decimal <= COARSEST_ROUNDING))


def _last_place(entries: np.ndarray, leading: np.ndarray) -> np.ndarray:
    """The largest ``leading / 10**k`` of which the entries are whole multiples, or zeros."""
    for k in range(_MOST_DIGITS):
        multiples = entries / leading * 10.0**k
        noise = 4 * np.finfo(float).eps * np.abs(multiples)
        if (np.abs(multiples - multiples.round()) <= noise).all():
            return leading / 10.0**k
    return np.zeros(len(entries))


def _indefinite(S: np.ndarray, name: str) -> SpecError:
    values = np.linalg.eigvalsh(S)
    return SpecError(
        f"{name} is not positive semidefinite: its eigenvalues run from {values[0]:.3g} to "
        f"{values[-1]:.3g}, so no distribution has such moments. Check its entries, or clip its "
        "eigenvalues at zero."
    )
