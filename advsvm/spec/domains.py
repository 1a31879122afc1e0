"""Whether the support keeps the argument of a function inside that function's domain."""

import numpy as np

from advsvm.spec.derivatives import Derivatives
from advsvm.spec.evaluation import Evaluator
from advsvm.spec.interval import EPS, Array
from advsvm.spec.nodes import Node
from advsvm.spec.tracing import Constraint

_ROUNDING = 8 * EPS


def imposed(base: Node, stated: list[Constraint], at: Evaluator, shape: tuple[int, ...]) -> bool:
    """Whether bounds on coordinates, or one affine constraint, keep a node non-negative.

    ``at`` evaluates at any one point of each row. Those points have the ``shape`` ``(n, d)``.
    """
    if not base.affine or "given" in base.uses:
        return False
    if not base.random:
        return bool((at(base) >= 0).all())
    n, d = shape
    derivatives = Derivatives(at, n, 1, d)

    def values(node: Node) -> Array:
        return np.broadcast_to(at.flat(node), (n, 1, node.size)).ravel()

    slopes = derivatives(base)[:, : n * d]
    low, high = np.full(n * d, -np.inf), np.full(n * d, np.inf)
    for c in stated:
        if not c.slack.affine:
            continue
        J, slack = derivatives(c.slack)[:, : n * d], values(c.slack)
        if J.shape == slopes.shape and not (slopes != J).nnz and (values(base) >= slack).all():
            return True
        rows = J.tocoo().row
        alone = np.diff(J.indptr)[rows] == 1
        edge, slope = -slack[rows[alone]] / J.data[alone], J.data[alone]
        np.maximum.at(
            low, J.indices[alone], np.where((slope > 0) | (c.relation == "=="), edge, -np.inf)
        )
        np.minimum.at(
            high, J.indices[alone], np.where((slope < 0) | (c.relation == "=="), edge, np.inf)
        )
    slopes.eliminate_zeros()
    worst = slopes.data * np.where(slopes.data > 0, low[slopes.indices], high[slopes.indices])
    least = values(base) + np.bincount(slopes.tocoo().row, worst, slopes.shape[0])
    return bool((least >= -_ROUNDING * np.abs(values(base))).all())
