"""The slope of each class's piece on a row of each label, and the gradient through them."""

import numpy as np


def slopes_of(W: np.ndarray) -> np.ndarray:
    """``w_k - w_y`` at ``[y, k]``. Two classes have one row of weights, and the first is zero."""
    W = W if len(W) > 1 else np.vstack([np.zeros_like(W), W])
    return W - W[:, None]


def net_inflow(flows: np.ndarray) -> np.ndarray:
    """The transpose of `slopes_of`: what each class receives in each column, less what it sends."""
    net = flows.sum(axis=0) - flows.sum(axis=1)
    return net if len(net) > 2 else net[1:]


def net_pushes(by_label: np.ndarray) -> np.ndarray:
    """A push for class ``k`` on label ``y`` adds to the gradient of ``k``, and takes from ``y``."""
    return net_inflow(by_label * (1 - np.eye(len(by_label)))[:, :, None])
