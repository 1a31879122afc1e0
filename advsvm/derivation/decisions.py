"""The user's variables as one vector ``θ``, and the loss's coefficients as affine in it."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.errors import SpecError
from advsvm.spec.interval import Array
from advsvm.spec.pieces import Loss
from advsvm.spec.trees import cvxpy_value

_LINEAR_ATTRIBUTES = {"nonneg", "nonpos", "pos", "neg", "bounds"}


@dataclass(frozen=True)
class Dependence:
    """The coefficients are ``offset + matrix @ θ``, for any ``θ`` with ``lower <= θ <= upper``.

    ``θ`` lists the entries of the ``variables``, of which there may be none.
    """

    variables: list[cp.Variable]
    offset: Array
    matrix: sp.csr_array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, loss: Loss) -> "Dependence":
        """Parameters count at their current values."""
        if loss.theta is not None:
            _check(loss, loss.theta)
        if loss.theta is None or not loss.theta.variables():
            numbers = loss.coefficients() if loss.theta is None else loss.theta.value
            offset, empty = np.asarray(numbers), np.zeros(0)
            return cls([], offset, sp.csr_array((offset.size, 0)), empty, empty)
        variables = loss.theta.variables()
        values = {id(v): np.zeros(v.shape) for v in variables}
        offset, columns = cvxpy_value(loss.theta, values), []
        for variable in variables:
            for position in range(variable.size):
                unit = np.eye(1, variable.size, position).reshape(variable.shape)
                change = cvxpy_value(loss.theta, values | {id(variable): unit}) - offset
                columns.append(sp.csr_array(change[None]))
        lower, upper = np.hstack([_limits(variable) for variable in variables])
        return cls(variables, offset, sp.csr_array(sp.vstack(columns).T), lower, upper)

    def is_zero(self, positions: Array) -> bool:
        """Whether these coefficients vanish for every ``θ``."""
        return not (self.offset[positions].any() or self.matrix[positions].count_nonzero())

    def variable_at(self, positions: Array) -> cp.Variable | None:
        """The variable, if any, whose entries are just these coefficients."""
        if self.offset[positions].any():
            return None
        rows, first = self.matrix[positions], 0
        for variable in self.variables:
            picks = sp.eye_array(variable.size, self.lower.size, k=first)
            if rows.shape == picks.shape and not (rows - picks).count_nonzero():
                return variable
            first += variable.size
        return None

    def vector(self) -> cp.Expression:
        return cp.hstack([cp.vec(variable, order="C") for variable in self.variables])


def _check(loss: Loss, theta: cp.Expression) -> None:
    for parameter in theta.parameters():
        if parameter.value is None:
            raise SpecError(
                f"The loss depends on {parameter.name()}, which has no value. Set its .value."
            )
    if any(node.source.variables() for node in loss.given):
        raise SpecError(
            "derive needs pieces whose coefficients are affine in your variables, but here they "
            "stand inside a power or another function. Pass their values to derive the worst case "
            "of one decision, or use compile for the program that trains."
        )
    for variable in theta.variables():
        given = {k for k, value in variable.attributes.items() if value}
        if unsupported := sorted(given - _LINEAR_ATTRIBUTES):
            raise SpecError(
                f"{variable.name()} is declared {unsupported[0]}, but derive knows only signs and "
                "bounds on a decision. Derive with a plain variable, and add the constraint to "
                "those of the dual."
            )


def _limits(variable: cp.Variable) -> Array:
    """The least and the largest value of each entry, as two lines."""
    bounds = variable.attributes["bounds"] or (None, None)
    if any(isinstance(bound, cp.Expression) for bound in bounds):
        raise SpecError(f"The bounds of {variable.name()} are expressions. Give it numbers.")
    lower, upper = (np.nan if bound is None else bound for bound in bounds)
    lower = np.fmax(lower, 0 if variable.is_nonneg() else -np.inf)
    upper = np.fmin(upper, 0 if variable.is_nonpos() else np.inf)
    return np.array([np.broadcast_to(limit, variable.shape).ravel() for limit in (lower, upper)])
