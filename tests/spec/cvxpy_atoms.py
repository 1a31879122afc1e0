"""Every public atom of the installed CVXPY, applied to arguments that are found by trying."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import islice, product

import cvxpy as cp
import numpy as np

X = np.array([1.0, 1.5, 0.7])
RADIUS = 0.3
"""Within this box round ``X``, every vector below is positive and every matrix is definite."""

_MIX = np.random.default_rng(0).uniform(-0.1, 0.1, (4, 3))
_PAIRS = np.array([[0.6, 0, 0], [0, 0.1, -0.1], [0, 0.1, -0.1], [0, 0.3, 0.4]])


def _symmetric(z):
    return cp.symmetric_wrap(cp.reshape(_PAIRS @ z, (2, 2), order="C"))


VARYING = {
    "vector": lambda z: z,
    "matrix": _symmetric,
    "sizes": cp.abs,
    "list": lambda z: [z, z[::-1] / 2],
    "lists": lambda z: [[_symmetric(z), np.eye(2)]],
    "number": lambda z: z[1] + z[2] / 4,
    "stack": lambda z: cp.reshape(cp.hstack([z, _MIX @ z + 1, z[:1] / 2]), (2, 2, 2), order="C"),
}
FIXED = {
    "array": np.array([0.5, 2.0, 1.2]),
    "definite": np.array([[2.0, 0.5], [0.5, 1.0]]),
    "2": 2,
    "1.5": 1.5,
    "0.4": 0.4,
    "0": 0,
    "dims": (2, 1),
    "shape": (2, 3),
    "axes": (1, 0),
    "first": [0],
    "subscripts": "i,i->",
}


@dataclass(frozen=True)
class Call:
    """The atom ``name`` of the arguments with these names, and with an ``axis`` if there is one."""

    name: str
    arguments: tuple[str, ...]
    axis: int | tuple[int, ...] | None = None

    def __call__(self, z):
        return self.of({name: VARYING[name](z) for name in self.arguments if name in VARYING})

    def of(self, varying):
        args = [varying[name] if name in VARYING else FIXED[name] for name in self.arguments]
        axis = {} if self.axis is None else {"axis": self.axis}
        return getattr(cp, self.name)(*args, **axis)

    def __str__(self):
        axis = [] if self.axis is None else [f"axis={self.axis}"]
        return f"{self.name}({','.join([*self.arguments, *axis])})".replace(" ", "")


def public_atoms() -> dict[str, Callable]:
    found = {name: f for name, f in vars(cp).items() if callable(f) and not name.startswith("_")}
    return {
        n: f for n, f in found.items() if getattr(f, "__module__", "").startswith("cvxpy.atoms")
    }


def _is_dcp(call, varying):
    """Whether CVXPY builds it, calls it DCP, and gives it a real value at ``X``."""
    try:
        expr = call.of(varying)
        usable = expr.is_dcp() and not expr.is_constant() and expr.is_real()
        usable = usable and isinstance(expr.shape, tuple)  # CVXPY accepts any object as one
        return usable and np.isfinite(np.reshape(expr.value, expr.shape)).all()
    except Exception:
        return False


def _candidates(name, function):
    """Lists of calls, of which the first that is DCP is taken: one list for each choice of the
    arguments that vary, and one for each way to give an axis."""
    parameters = inspect.signature(function).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    fewest = sum(p.kind != p.VAR_POSITIONAL for p in required)
    for count in range(max(fewest, 1), 4):
        for varies in product([True, False], repeat=count):
            if any(varies):
                choices = product(*(VARYING if v else FIXED for v in varies))
                yield count, [Call(name, arguments) for arguments in choices]
        if "axis" in parameters:
            rest = list(product(FIXED, repeat=count - 1))
            yield count, [Call(name, ("matrix", *more), 0) for more in rest]
            yield count, [Call(name, ("stack", *more), (0, 1)) for more in rest]
        if fewest == len(required):
            return


@cache
def calls() -> tuple[list[Call], list[str]]:
    """DCP calls that build different expressions, and the atoms of which no call was DCP."""
    z = cp.Variable(3, value=X)
    varying = {name: make(z) for name, make in VARYING.items()}
    distinct, without = {}, []
    with warnings.catch_warnings(action="ignore"):
        for name, function in public_atoms().items():
            found = []
            for count, candidates in _candidates(name, function):
                if found and count > len(found[0].arguments):
                    break
                found += islice((call for call in candidates if _is_dcp(call, varying)), 1)
            for call in found:
                distinct.setdefault((str(call(z)), call(z).shape), call)
            without += [name] * (not found)
    return list(distinct.values()), without


@cache
def one_call_of_each() -> list[Call]:
    """The first call of each atom, unless it adds no class of CVXPY's to those before it."""
    seen, chosen, z = set(), [], cp.Variable(3)
    for call in calls()[0]:
        expr = call(z)
        classes = {(kind, type(expr)) for kind in expr.atoms()}
        if call.name not in {other.name for other in chosen} and not classes <= seen:
            seen |= classes
            chosen.append(call)
    return chosen
