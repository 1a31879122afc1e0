"""Multiply out the linear steps of a CVXPY expression into one sparse matrix.

The coefficients of an expanded loss are a chain of such steps, which its pieces share. CVXPY would
follow the chain anew for each piece, whenever it compiles or evaluates them.
"""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.spec.trees import linear_parts


def flattened(vector: cp.Expression) -> cp.Expression:
    """The same vector as ``matrix @ leaves + constant``.

    The leaves are variables, parameters, and whatever is not a linear step, such as their products.
    """
    steps: dict[int, list[tuple[cp.Expression, sp.csr_array]]] = {}
    constants: dict[int, cp.Constant] = {}
    leaves: dict[int, cp.Expression] = {}

    def visit(expr: cp.Expression) -> None:
        if any(id(expr) in seen for seen in (steps, constants, leaves)):
            return
        if isinstance(expr, cp.Constant):
            constants[id(expr)] = expr
        elif parts := linear_parts(expr):
            for arg, _ in parts:
                visit(arg)
            steps[id(expr)] = parts
        else:
            leaves[id(expr)] = expr

    visit(vector)
    # Each expression is a matrix times the vector that holds a one and then the leaves.
    starts = np.cumsum([1, *(leaf.size for leaf in leaves.values())]).tolist()
    maps = {key: _first_column(expr, starts[-1]) for key, expr in constants.items()}
    for (key, leaf), start in zip(leaves.items(), starts):
        maps[key] = sp.eye_array(leaf.size, starts[-1], k=start, format="csr")
    for key, parts in steps.items():  # each comes after its arguments
        first, *others = (matrix @ maps[id(arg)] for arg, matrix in parts)
        maps[key] = sum(others, first)
    whole = maps[id(vector)]
    stacked = cp.hstack([cp.vec(leaf, order="C") for leaf in leaves.values()])
    return whole[:, 1:] @ stacked + whole[:, :1].toarray().ravel()


def _first_column(constant: cp.Constant, width: int) -> sp.csr_array:
    value = constant.value.toarray() if sp.issparse(constant.value) else constant.value
    matrix = sp.csr_array(np.reshape(value, (-1, 1)))
    matrix.resize(constant.size, width)
    return matrix
