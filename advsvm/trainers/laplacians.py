"""Linear systems in a Laplacian on the classes, which say how moves can cancel a gradient."""

import numpy as np

RIDGE = 1e-15
"""Of a Laplacian's trace, for classes that fall into groups with no link between them."""

LEAK = 1e-14
"""The same, as a share of each class's own links, which keeps the weakest classes accurate."""


def solve_laplacian(L: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """``L⁺ gradient``, for one ``L`` ``(k, k)`` or a stack of them.

    With two classes ``k`` is 1, since the first class is held at zero.
    """
    k = L.shape[-1]
    size = np.trace(L, axis1=-2, axis2=-1)[..., None, None] + 1e-300
    common = size / k**2 * (k > 1)  # fills the null space
    return np.linalg.solve(L + common + RIDGE * size * np.eye(k), gradient)


def column_laplacians(links: np.ndarray) -> np.ndarray:
    """``(d, K, K)``, from the ``links`` ``(K, K, d)``. Those of either direction are added up."""
    both = (links + links.transpose(1, 0, 2)).transpose(2, 0, 1)
    L = np.negative(both, order="C")
    np.einsum("jkk->jk", L)[:] += both.sum(axis=2)
    return L


def cancelling_drops(links: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Drops of potential ``(K, K, d)``, under which the flows along the links cancel a gradient.

    The gradient adds up to zero but for rounding. In each column, that goes to the class with the
    strongest links, where it matters least.
    """
    gradient = gradient if len(gradient) > 1 else np.vstack([-gradient, gradient])
    L = column_laplacians(links)
    degrees = np.einsum("jkk->jk", L)
    degrees[np.arange(len(L)), degrees.argmax(axis=1)] *= 2
    degrees += LEAK * degrees + (degrees == 0)
    potentials = np.linalg.solve(L, gradient.T[:, :, None])[:, :, 0].T
    return (potentials[:, None] - potentials) * (links > 0)
