"""What the loop knows of the objective at one model."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from advsvm.trainers import passes
from advsvm.trainers.rows import Sums

Detail = TypeVar("Detail")


@dataclass
class Point(Generic[Detail]):
    """A model, with the smoothed objective there and the adversary's reply."""

    query: passes.Query
    sums: Sums
    detail: Detail
    """What the family keeps of its own part of the reply."""
    gradient: np.ndarray
    value: float
    upper: float
    """An estimate of the true objective."""
    dual: float
    """Against the reply, any model loses at least this plus ``<gradient, model>``."""
    proximal: float
    """What the reply pays for leaving its anchors."""
    promise: float = np.inf
    """Of the step that led here: the fall along it, to first order."""

    @property
    def V(self) -> np.ndarray:
        return self.query.V

    @property
    def lost(self) -> bool:
        """Whether some chunk had lost its state."""
        return self.sums["lost"] > 0
