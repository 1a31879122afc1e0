"""Make a row's equations orthonormal, which changes none of their solutions.

Raw moments far from zero are nearly the same equation: ``z⁸`` is mostly a combination of the lower
powers there. A solver cannot tell them apart until each has lost what the others say already.
"""

import numpy as np

from advsvm.reformulate.forms import Form
from advsvm.reformulate.space import Space
from advsvm.spec.nodes import repeated

REDUNDANT = 1e-12
"""An equation that keeps less than this share of its length says nothing new."""


def orthonormal(space: Space, equations: Form) -> Form:
    """Gram and Schmidt's method on each row, on the coefficients of all its cells side by side.

    A cell's coefficients count in inverse proportion to their size, as its mass will.
    """
    k, real = equations.shape[0] // space.lines, ~space.perturbs[equations.col]
    columns, place = np.unique(equations.col[real], return_inverse=True)
    dense = np.zeros((space.lines * k, len(columns)))
    dense[equations.row[real], place] = equations.data[real]
    dense = dense.reshape(space.n, space.cells, k, -1)
    sizes = space.sizes(equations).reshape(space.n, space.cells, k, 1)
    use = (np.abs(dense) / np.where(sizes > 0, sizes, np.inf)).max(
        axis=(2, 3), keepdims=True, initial=1
    )
    vectors = (dense / use).swapaxes(1, 2).reshape(space.n, k, -1)

    mix, lengths = np.tile(np.eye(k), (space.n, 1, 1)), np.linalg.norm(vectors, axis=2)
    for i in range(k):
        left = np.linalg.norm(vectors[:, i], axis=1, keepdims=True)
        left = np.where(left > REDUNDANT * lengths[:, i, None], left, np.inf)
        vectors[:, i], mix[:, i] = vectors[:, i] / left, mix[:, i] / left
        shares = vectors[:, i + 1 :] @ vectors[:, i, :, None]
        vectors[:, i + 1 :] -= shares * vectors[:, None, i]
        mix[:, i + 1 :] -= shares * mix[:, None, i]
    blocks = np.repeat(mix, space.cells, axis=0).reshape(space.lines, -1)
    rows, columns = np.divmod(np.arange(k * k), k)
    return repeated(rows, columns, blocks, (k, k), space.lines) @ equations
