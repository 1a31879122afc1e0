"""The perspective ``p g(u / p)``: the integral of ``g`` over an atom of mass ``p`` at ``u / p``."""

from functools import partial

import cvxpy as cp

from advsvm.derivation import algebra as al
from advsvm.derivation import cones
from advsvm.derivation import functions as fn
from advsvm.derivation.conjugates import computed, relative_entropy
from advsvm.derivation.expression import Expr
from advsvm.derivation.linearity import is_affine
from advsvm.derivation.relations import signed
from advsvm.spec.trees import degree


def perspective(function: Expr, args: list[Expr], mass: Expr) -> Expr:
    """``args`` are the integrals of the function's arguments."""
    kind, node, shape = function.kind, function.op.node, function.shape
    if kind in ("abs", "norm", "max", "largest") or (node and degree(node) == 1):
        return al.with_arguments(function, args)  # it is homogeneous, and its own perspective
    u, masses = args[0], al.spread(mass, args[0].shape)
    if kind == "sum_squares":
        return al.shown(fn.fraction(fn.sum_squares(u), mass), computed(cp.quad_over_lin, u, mass))
    if kind == "log":
        value = al.scaled(-1, relative_entropy(masses, u))
    elif kind == "entr":
        value = al.scaled(-1, relative_entropy(u, masses))
    elif kind == "exp":
        value = computed(cones.exp_perspective, u, masses, shape=shape)
    elif kind == "huber":
        value = computed(cones.huber_perspective, u, masses, function.args[1], shape=shape)
    elif kind == "power":
        value = computed(
            partial(cones.power_perspective, function.op.setting), u, masses, shape=shape
        )
    else:
        assert node
        value = computed(partial(cones.conic_perspective, node), mass, *args, shape=shape)
    atom = (
        [al.divide(u, mass), function.args[1]]
        if kind == "huber"
        else [al.divide(a, mass) for a in args]
    )
    return al.shown(al.times(mass, al.with_arguments(function, atom)), value)


def domain(function: Expr, args: list[Expr]) -> list[Expr]:
    """A power that is not even is defined only where its argument is not negative."""
    one_sided = function.kind == "power" and function.op.setting > 1 and not fn.is_even(function)
    return signed(args[0], 1) if one_sided and is_affine(function.args[0]) else []
