import os

# Tests run in several processes, and small matrices gain nothing from BLAS threads.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from sklearn.datasets import load_iris  # noqa: E402
from sklearn.preprocessing import scale  # noqa: E402

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def iris():
    X, y = load_iris(return_X_y=True)
    return scale(X), y


@pytest.fixture
def overlap():
    """Two classes that no line separates."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=60)
    return rng.normal(size=(60, 3)) + np.outer(y, [1.5, -1, 0.5]), y
