"""The Schur complement, backwards: ``‖v‖ <= t`` is ``[[t, vᵀ], [v, tI]] ⪰ 0``."""

import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.cones import Cone
from advsvm.spec.conic import ConicSet


def as_lmi(cones: ConicSet) -> tuple[sp.csr_array, tuple[Cone, ...]]:
    """New cones with an arrow matrix for each second-order one, and the map to their entries."""
    sources, weights, result, start = [], [], [], 0
    for cone in cones.cones:
        if cone.kind in ("exp", "pow"):
            raise SpecError(
                f'it needs {cone}, which no matrix inequality describes. Use form="cone".'
            )
        rows, weight = cone.rows, np.ones(cone.rows.shape[1])
        if cone.kind == "soc":
            i, j = np.triu_indices(rows.shape[1])
            rows, weight = rows[:, np.where(i == j, 0, j)], np.where(i == j, 1, (i == 0) * 2**0.5)
        sources.append(rows.ravel())
        weights.append(np.tile(weight, len(rows)))
        kind = "psd" if cone.kind == "soc" else cone.kind
        result.append(Cone(kind, start + np.arange(rows.size).reshape(rows.shape)))
        start += rows.size
    where = np.arange(start), np.concatenate(sources)
    mix = sp.csr_array((np.concatenate(weights), where), (start, len(cones.h)))
    return mix, tuple(result)
