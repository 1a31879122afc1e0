"""Our own CVXPY atoms."""

import inspect
from collections.abc import Callable
from typing import NoReturn

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise

from advsvm.errors import SpecError


class _Identity(AffAtom):
    def shape_from_args(self) -> tuple[int, ...]:
        return self.args[0].shape

    def numeric(self, values: list[np.ndarray]) -> np.ndarray:
        return values[0]

    def is_incr(self, idx: int) -> bool:
        return True

    def is_decr(self, idx: int) -> bool:
        return False

    def _supports_diffengine(self) -> bool:
        """That back end knows only CVXPY's own atoms. The others call ``graph_implementation``."""
        return False


class Expectation(_Identity):
    """The atom behind ``E``. It is affine, so CVXPY's operators accept it on either side."""

    def __init__(self, expr: cp.Expression, pooled: bool = False) -> None:
        self.pooled = pooled
        super().__init__(expr)

    def get_data(self) -> list:
        return [self.pooled]

    def name(self) -> str:
        inner, pooling = self.args[0], ", pooled=True" * self.pooled
        return f"{'P' if isinstance(inner, Indicator) else 'E'}({inner.name()}{pooling})"

    def graph_implementation(self, *args: object, **kwargs: object) -> NoReturn:
        raise SpecError(
            f"{self.name()}: E(...) has a meaning only in an Adversary's constraints. To put a "
            "worst-case expectation in a CVXPY problem, use sup_expectation."
        )


class Indicator(_Identity):
    """1 if all the inequalities of some alternative hold, and else 0. It prints as ``text``.

    The arguments are the lesser and the greater side of each inequality in turn. ``alternatives``
    has a line for each alternative, which marks its own among all their entries.
    """

    def __init__(self, sides: list[cp.Expression], alternatives: np.ndarray, text: str) -> None:
        self.alternatives, self.text = alternatives, text
        self.conditions: list[cp.Constraint] = []  # as they were given to `P`
        super().__init__(*sides)

    def shape_from_args(self) -> tuple[int, ...]:
        return ()

    def sign_from_args(self) -> tuple[bool, bool]:
        return True, False

    @property
    def has_equation(self) -> bool:
        """An equation is two inequalities in a row, with the same sides in the other order."""
        ids = [id(side) for side in self.args]
        return any(ids[k : k + 2] == ids[k + 3 : k + 1 : -1] for k in range(0, len(ids), 2))

    def numeric(self, values: list[np.ndarray]) -> np.ndarray:
        holds = [np.ravel(left <= right) for left, right in zip(values[::2], values[1::2])]
        return 1.0 * (np.concatenate(holds) | ~self.alternatives).all(axis=1).any()

    def copy(self, args: list | None = None, id_objects: object = None) -> "Indicator":
        return Indicator(args or self.args, self.alternatives, self.text)

    def name(self) -> str:
        return self.text

    def graph_implementation(self, *args: object, **kwargs: object) -> NoReturn:
        raise SpecError(
            f"{self.text} has a meaning only in an Adversary's constraints or a region."
        )


class Frozen(Elementwise):
    """1 where a scale in ``row_data`` is zero, and else 0. It is only ever evaluated."""

    def numeric(self, values: list[np.ndarray]) -> np.ndarray:
        if not (np.isfinite(values[0]) & (values[0] >= 0)).all():
            raise SpecError(
                'With scale="row_data", every entry of row_data must be finite and not negative. '
                "Use 0 for an entry that is exact."
            )
        return 1.0 * (values[0] == 0)

    def sign_from_args(self) -> tuple[bool, bool]:
        return True, False

    def is_atom_convex(self) -> bool:
        return False

    def is_atom_concave(self) -> bool:
        return False

    def is_incr(self, idx: int) -> bool:
        return False

    def is_decr(self, idx: int) -> bool:
        return False

    def _grad(self, values: list[np.ndarray]) -> list[None]:
        return [None]

    def name(self) -> str:
        return f"({self.args[0].name()} == 0)"


class Risk(_Identity):
    """The least value of an objective over hidden variables. Reading ``value`` may solve.

    ``origin`` is whatever its maker wants to remember of the worst case that it stands for.
    """

    def __init__(
        self,
        expr: cp.Expression,
        evaluate: Callable[[], float | None],
        cost: cp.Expression,
        origin: object,
    ) -> None:
        self.evaluate, self.cost, self.origin = evaluate, cost, origin
        super().__init__(expr)

    @classmethod
    def of(
        cls,
        objective: cp.Expression,
        constraints: list,
        evaluate: Callable[[], float | None],
        origin: object,
    ) -> "Risk":
        """The user's variables and parameters enter only the first constraint."""
        return cls(objective + _indicator(constraints), evaluate, constraints[0].expr, origin)

    def get_data(self) -> list:
        return [self.evaluate, self.cost, self.origin]

    def hidden_variables(self) -> list[cp.Variable]:
        """Those of the objective, which are minimised out."""
        return self.args[0].args[0].variables()

    def is_convex(self) -> bool:
        # This is also how CVXPY asks whether parameters may stay symbolic, and an indicator
        # would say yes without looking.
        return self.cost.is_affine() and super().is_convex()

    def name(self) -> str:
        return "sup_expectation(...)"

    def graph_implementation(
        self, arg_objs: list, shape: tuple[int, ...], data: object = None
    ) -> tuple:
        return arg_objs[0], []

    def _value_impl(self) -> float | None:
        return self.evaluate()

    def __reduce__(self) -> NoReturn:
        raise SpecError(
            "A sup_expectation cannot be pickled or deep-copied. Store the adversary and the data, "
            "and call sup_expectation again."
        )

    def __deepcopy__(self, memo: dict) -> NoReturn:
        self.__reduce__()


def solution_is_being_stored() -> bool:
    """Whether the caller runs within ``Problem.unpack``, which reads the objective after a solve.

    Only then are an expression's hidden variables known to be those of an optimum. CVXPY offers no
    other sign of it: a term in a slack constraint gets its values in the same way.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not cp.Problem.unpack.__code__:
        frame = frame.f_back
    return frame is not None


def _indicator(constraints: list) -> cp.Expression:
    """CVXPY's own ``copy`` fails on an indicator, and it is how parameters get their values."""
    indicator = cp.transforms.indicator(constraints)
    indicator.copy = lambda args=None, id_objects=None: _indicator(args or constraints)
    return indicator
