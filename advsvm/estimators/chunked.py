"""Read a Dask array for ``fit``. The rows stay on the workers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from advsvm.distributed.sample import Census, DaskSample
from advsvm.errors import SpecError
from advsvm.estimators.inputs import check_classes, class_factors
from advsvm.spec.arrays import MatrixLike


def read_chunked(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    row_data: ArrayLike | None,
) -> Any:
    """Refuse what would gather the rows, and survey the blocks."""
    options = estimator.get_params()
    allowed: dict[str, list] = {
        "kernel": ["linear"],
        "form": ["auto", "direct"],
        "fairness": [None],
    }
    for name, value in options.items():
        gathers = name.endswith("sigma") and isinstance(value, str) and value == "neighbors"
        if gathers or (name in allowed and value not in allowed[name]):
            remedy = "auto" if gathers else allowed[name][0]
            raise SpecError(
                f"{name}={value!r} needs all the rows in one place, and a Dask array is never "
                f"gathered. Use {name}={remedy!r}, or fit on X.compute()."
            )
    census = Census(X, y, sample_weight, row_data)
    check_classification_targets(census.labels.repeat(2))  # twice, lest they look like a regression
    validate_data(estimator, np.zeros((1, census.n_features)))
    factors = class_factors(estimator.class_weight, census.labels, census.totals)
    sample = DaskSample(census, factors)
    check_classes(sample.classes)
    return sample
