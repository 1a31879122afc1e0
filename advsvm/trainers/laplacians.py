"""Linear systems in a Laplacian on the classes, which say how moves can cancel a gradient."""

import numpy as np

RIDGE = 1e-15
"""Of a Laplacian's trace, for classes that fall into groups with no link between them."""


def solve_laplacian(L: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """``L⁺ gradient``, for one ``L`` ``(k, k)`` or a stack of them.

    With two classes ``k`` is 1, since the first class is held at zero.
    """
    k = L.shape[-1]
    size = np.trace(L, axis1=-2, axis2=-1)[..., None, None] + 1e-300
    common = size / k**2 * (k > 1)  # fills the null space
    return np.linalg.solve(L + common + RIDGE * size * np.eye(k), gradient)
