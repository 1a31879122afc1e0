"""All that the package knows of CVXPY's expression trees.

=============  ==================================================================================
``parts``      walk, copy and take apart CVXPY's own expressions
``reading``    turn them into nodes
``matrices``   the matrices of linear atoms, and the roots of quadratic forms
``functions``  what CVXPY knows of a node's function: signs, curvature, and how to build it again
``values``     CVXPY's own values
``quoting``    expressions in messages
``problems``   what the duality tools need of a whole problem
=============  ==================================================================================
"""

from advsvm.spec.trees.functions import (
    curvature,
    degree,
    function_name,
    monotonicity,
    nonnegative,
    rebuild,
)
from advsvm.spec.trees.matrices import square_root
from advsvm.spec.trees.parts import (
    cvxpy_slack,
    expectations,
    leaves_of,
    read_by_value,
    subexpressions,
    substituted,
    with_values,
)
from advsvm.spec.trees.problems import (
    approximated,
    implied_constraints,
    with_whole_squares,
    without_indicators,
    without_values,
)
from advsvm.spec.trees.quoting import quote
from advsvm.spec.trees.reading import (
    largest_entries,
    own_shape,
    read,
    read_constraint,
    sides,
)
from advsvm.spec.trees.values import atom_value, current_value, cvxpy_function, cvxpy_value

__all__ = [
    "approximated", "atom_value", "current_value", "curvature", "cvxpy_function", "cvxpy_slack",
    "cvxpy_value", "degree", "expectations", "function_name", "implied_constraints",
    "largest_entries", "leaves_of", "monotonicity", "nonnegative", "own_shape", "quote",
    "read", "read_by_value", "read_constraint", "rebuild", "sides", "square_root",
    "subexpressions", "substituted", "with_values", "with_whole_squares", "without_indicators",
    "without_values",
]  # fmt: skip
