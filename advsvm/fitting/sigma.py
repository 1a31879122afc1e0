"""The rules that choose ``sigma`` from the data."""

import math

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.neighbors import NearestNeighbors

from advsvm.errors import SpecError
from advsvm.fitting.merging import distinct_rows
from advsvm.fitting.sample import Sample
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.presets import MeanNorm, column_scales

AUTO_FACTOR = 0.3
"""Found by trial. ``docs/benchmarks/estimators.md`` compares the rule with a tuned ``sigma``."""

_CONSTANT = 1e-24  # a variance below this share of the squared mean is rounding


def resolve_sigma(
    adversary: Adversary | None, sample: Sample | None
) -> tuple[Adversary, float | None]:
    """Return a copy of the adversary with numbers for its rules and parameters, and its ``sigma``.

    The latter is None unless exactly one parameter has that name. Without a sample each rule
    gives 1, which is enough to read the adversary's structure.
    """
    if adversary is None:
        adversary = MeanNorm("auto")
    if not isinstance(adversary, Adversary):
        raise SpecError(
            f"adversary must be an Adversary, not {adversary!r}. Use a preset such as "
            "MeanNorm(0.1), or wrap your function: Adversary(function, sigma=0.1)."
        )
    adversary = clone(with_current_values(adversary))
    parameters, sigmas = adversary.get_params(deep=True), []
    for key, value in parameters.items():
        path, _, name = key.rpartition("__")
        if name in ("sigma", "radius") and isinstance(value, str):
            value = _apply(value, parameters[path] if path else adversary, sample)
            adversary.set_params(**{key: value})
        if name == "sigma":
            sigmas.append(value)
    return adversary, sigmas[0] if len(sigmas) == 1 else None


def strength_name(adversary: Adversary) -> str:
    """For a message: the parameters that say how strong the adversary is."""
    names = [key.rpartition("__")[2] for key in adversary.get_params()]
    known = [name for name in ("sigma", "radius", "S") if name in names]
    return " or ".join(known) or "the bounds on the adversary"


def _apply(rule: str, owner: object, sample: Sample | None) -> float:
    if not isinstance(owner, MeanNorm) or rule not in ("auto", "neighbors"):
        raise SpecError(
            f'{owner!r} needs a number in place of {rule!r}. The rules are "auto" and '
            '"neighbors", and only MeanNorm takes them.'
        )
    if sample is None:
        return 1.0
    if isinstance(owner.scale, str):
        raise SpecError(
            f'{rule!r} needs one scale for each column. With "row_data", pass a number.'
        )
    p, d = float(owner.p), sample.shape[1]
    scale = np.ones(d)
    if owner.scale is not None:
        scale = column_scales(owner.scale, sample.labels.columns, d)
    return auto_sigma(sample, p, scale) if rule == "auto" else neighbors_sigma(sample, p, scale)


def auto_sigma(sample: Sample, p: float, scale: np.ndarray) -> float:
    """Our rule, ``0.3 * sqrt(2 * impurity * total variance / n)``, made of sums over the rows.

    The root is about the length that chance alone gives to the gradient of the mean loss.
    ``impurity`` is Gini's, so that a rare class is not drowned. The total variance counts each
    column that varies as the median one, so that a few in large units do not drown the others.
    """
    (means, variances), shares = sample.moments(), sample.shares()
    noisy = scale > 0
    means, variances = means[noisy] / scale[noisy], variances[noisy] / scale[noisy] ** 2
    rounding = _CONSTANT * np.maximum(means**2, variances.max(initial=0.0))
    varying = variances[variances > rounding]
    if not len(varying):
        return 0.0
    total = varying.sum() if sample.embedded else len(varying) * np.median(varying)
    # A typical step's p-norm is this many times its Euclidean length.
    stretch = len(varying) ** (1 / p - 1 / 2)
    return AUTO_FACTOR * stretch * math.sqrt(2 * shares @ (1 - shares) * total / sample.size)


def neighbors_sigma(sample: Sample, p: float, scale: np.ndarray) -> float:
    """The paper's rule: the mean distance to the nearest other point, over ``sqrt(d)``.

    A copy of a row is not its neighbour, or else doubling every weight would give zero.
    """
    if not scale.any():
        return 0.0
    X = (
        sample.X
        if (scale == 1).all()
        else sample.X[:, scale > 0] @ sparse.diags_array(1 / scale[scale > 0])
    )
    first, group = distinct_rows([X])
    if len(first) < 2:
        return 0.0
    points = X[first]
    if not sparse.issparse(points):
        points -= points.mean(axis=0)  # distances come from inner products, which cancel far out
    elif p not in (1, 2):
        raise SpecError('On sparse data, sigma="neighbors" needs p=1 or p=2. Use "auto".')
    distances = NearestNeighbors(n_neighbors=1, p=p).fit(points).kneighbors()[0][:, 0]
    return float(sample.weights @ distances[group]) / math.sqrt(points.shape[1])
