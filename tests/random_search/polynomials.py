"""Random problems with piecewise polynomials, events and unions, judged by an LP on a grid.

Each function is written once, for a module ``m`` that is either CVXPY or its likeness in NumPy. It
takes a list of coordinates, in units in which the distributions have about unit variance.
"""

import warnings
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
from scipy.optimize import linprog

import advsvm as adv
from advsvm.spec.negation import negated
from advsvm.spec.problem import pose

NUMPY = SimpleNamespace(
    abs=np.abs,
    pos=lambda t: np.maximum(t, 0),
    minimum=np.minimum,
    maximum=np.maximum,
    huber=lambda t, M: np.where(np.abs(t) <= M, t**2, M * (2 * np.abs(t) - M)),
)
LP_OPTIONS = {"primal_feasibility_tolerance": 1e-9, "time_limit": 3}
LP_RESIDUAL = 1e-13  # of the grid's distribution, in orthonormal equations
LP_ERROR = 1e-7  # raw moments are rounded by up to 1e-9, and their multipliers reach a hundred
NOISE = 1e-9  # of a point in plain units, after its way back from the user's


def _function(rng, d, loss):
    """A name, and a function of the module and the coordinates."""
    k, j = round(rng.uniform(-1.2, 1.5), 2), rng.integers(d)
    a = np.round(rng.normal(size=d), 1) + 0.05 if d > 1 else np.ones(1)

    def t(u):
        return sum(float(c) * v for c, v in zip(a, u)) - k

    both = {
        "call": lambda m, u: m.pos(t(u)),
        "semivariance": lambda m, u: m.pos(t(u)) ** 2,
        "spread": lambda m, u: m.pos(t(u)) - m.pos(t(u) - 1),
        "Huber": lambda m, u: m.huber(u[j] - k, 0.7),
        "deviation": lambda m, u: m.abs(u[j] - k),
    }
    losses = {
        "capped": lambda m, u: m.minimum(m.pos(t(u)), 0.8),
        "concave": lambda m, u: m.maximum(1 - t(u) ** 2, 0.3 * u[j]),
        "cubic": lambda m, u: m.abs(u[j] - k) ** 3 - u[0],
        "square": lambda m, u: t(u) ** 2 - 2 * m.abs(u[j]),
    }
    functions = both | losses if loss else both
    name = str(rng.choice(list(functions)))
    return f"{name} at {k}", functions[name]


def _event(rng, d):
    """A name, and alternatives: each a function that lists margins, which must not be negative."""
    k, j = round(rng.uniform(0.3, 2.2), 2), rng.integers(d)
    events = {
        "tail": [lambda m, u: [sum(u) - k]],
        "both tails": [lambda m, u: [m.abs(u[j]) - k]],
        "middle": [lambda m, u: [k / 2 - m.abs(u[j])]],
        "band": [lambda m, u: [u[j] + k / 3, k - u[j]]],
        "either end": [lambda m, u: [u[j] - k], lambda m, u: [-1 - u[0]]],
    }
    name = str(rng.choice(list(events)))
    return f"{name} at {k}", events[name]


def _support(rng, d):
    supports = {
        "anywhere": [],
        "half-line": [lambda m, u: [v + 2.25 for v in u]],
        "box": [lambda m, u: [v + 2.5 for v in u] + [3 - v for v in u]],
        "hole": [lambda m, u: [m.abs(u[0]) - 0.25]],
        "ring": [lambda m, u: [sum(v**2 for v in u) - 0.25, 9 - sum(v**2 for v in u)]],
        "union": [lambda m, u: [u[0] + 3, -0.5 - u[0]], lambda m, u: [u[0] - 0.25]],
        "finite": [],
    }
    name = str(rng.choice([*supports, "anywhere", "box"]))
    return name, supports[name]


LATTICE = np.arange(-6, 8) / 2


def _holds(alternatives, u, allowance=0.0):
    each = [reduce(np.minimum, margins(NUMPY, u)) >= -allowance for margins in alternatives]
    return np.any(each, axis=0)


def _written(alternatives, u):
    each = [[margin >= 0 for margin in margins(cp, u)] for margins in alternatives]
    return each[0] if len(each) == 1 else [adv.either(*each)]


@dataclass(frozen=True)
class Drawn:
    """A moment is a name, a function or the alternatives of an event, a relation and a bound.

    Powers are of ``u + origin``, so they are raw moments unless that is zero.
    """

    d: int
    loss: tuple
    best: bool
    support: tuple
    moments: list
    origin: float
    reference: np.ndarray

    def __str__(self):
        moments = ", ".join(f"{name} {relation}" for name, _, relation, _ in self.moments)
        side = "best" if self.best else "worst"
        return f"d={self.d}, {side} {self.loss[0]}, {self.support[0]}, {moments}, at {self.origin}"

    def posed(self, scale=1.0, size=1.0):
        """The loss and the adversary for ``xbar = scale * (u + origin)``, with ``x = 0``."""

        def plain(z):
            return [v / scale - self.origin for v in ([z] if self.d == 1 else z)]

        def spec(z, x):
            name, alternatives = self.support
            constraints = _written(alternatives, plain(z)) if alternatives else []
            if name == "finite":
                constraints.append(cp.FiniteSet(z, scale * (LATTICE + self.origin)))
            for _, f, relation, bound in self.moments:
                u = plain(z)
                side = adv.E(f(cp, u)) if callable(f) else adv.P(*_written(f, u))
                constraints.append(
                    {"==": side == bound, "<=": side <= bound}.get(relation, side >= bound)
                )
            return constraints

        f = self.loss[1]
        if callable(f):
            return lambda z: size * f(cp, plain(z)), adv.Adversary(spec)
        return adv.probability(lambda z: _written(f, plain(z))), adv.Adversary(spec)

    def values(self, f, points, allowance=0.0):
        u = list(points.T)
        return f(NUMPY, u) if callable(f) else 1.0 * _holds(f, u, allowance)

    def supported(self, points, allowance=0.0):
        return _supported(self.support, points, allowance)

    def grid(self):
        """Edges and kinks are multiples of 0.005. The grid lies just to either side of those."""
        if self.support[0] == "finite":
            line = LATTICE
        elif self.d == 1:
            fine, far = np.arange(-800, 801) / 200, np.geomspace(4, 30, 60)
            line = np.r_[fine - 1e-7, fine + 1e-7, far, -far]
        else:
            line = np.r_[np.arange(-28, 29) / 8 + 1e-7, -10, -6, 6, 10]
        points = np.stack(np.meshgrid(*[line] * self.d), axis=-1).reshape(-1, self.d)
        points = np.vstack([points, self.reference])
        return points[self.supported(points)]

    def on_grid(self):
        """What the best distribution on the grid earns, or None if none was found."""
        points, sign = self.grid(), 1 if self.best else -1
        equal, less = [np.ones(len(points))], []
        for _, f, relation, bound in self.moments:
            line = (self.values(f, points) - bound) * (-1 if relation == ">=" else 1)
            (equal if relation == "==" else less).append(line)
        # Raw moments are nearly dependent, and an orthonormal basis of their span is not.
        near = 1 / (1 + (points**2).sum(axis=1)) ** 4
        Q, R = np.linalg.qr((np.array(equal) * near).T)
        cost, less = (
            sign * self.values(self.loss[1], points) * near,
            np.reshape(less, (-1, len(near))),
        )
        target = np.linalg.lstsq(R.T, np.eye(len(equal))[0])[0]
        found = linprog(
            cost, less * near, np.zeros(len(less)), Q.T * 1e3, target * 1e3, options=LP_OPTIONS
        )
        if found.status:
            return None
        # HiGHS drops tiny coefficients, so its solution is corrected on its own atoms, and checked.
        atoms, tight = found.x > 0, found.slack <= 1e-9
        rows = np.vstack([Q.T, (less * near)[tight]])[:, atoms] * found.x[atoms]
        target = np.r_[target, np.zeros(tight.sum())]
        growth = 1 + np.linalg.lstsq(rows, target - rows.sum(axis=1))[0]
        weights = found.x[atoms] * growth
        met = np.allclose(rows @ growth, target, 0, LP_RESIDUAL) and (weights >= 0).all()
        met = met and ((less * near)[:, atoms] @ weights <= LP_RESIDUAL).all()
        return float(sign * cost[atoms] @ weights) if met else None


def _supported(support, points, allowance=0.0):
    name, alternatives = support
    if name == "finite":
        return (np.abs(points[..., None] - LATTICE).min(axis=2) <= allowance).all(axis=1)
    return (
        _holds(alternatives, list(points.T), allowance)
        if alternatives
        else np.ones(len(points), bool)
    )


def draw(seed):
    """The moments are those of a real distribution, so that the spec is never empty."""
    rng = np.random.default_rng([seed, 2])
    d = int(rng.choice([1, 1, 1, 2]))
    support, origin = _support(rng, d), float(rng.choice([0, 0, 2, 5])) * (d == 1)
    points = rng.normal(size=(200, d))
    points = np.round(2 * points) / 2 if support[0] == "finite" else points
    points = points[_supported(support, points)][:40]
    loss = _event(rng, d) if rng.random() < 0.3 else _function(rng, d, loss=True)

    degree = int(rng.choice([2, 3, 4, 4, 5, 6, 8] if d == 1 else [2, 2, 3, 4]))
    degree = max(degree, 4) if loss[0].startswith("cubic") else degree
    named = []
    for k in range(1, degree + 1):
        # The second moment is bounded, and the fourth for a cubic, so that the value is finite.
        relations = ["=="] * 4 + ["<="] + [">="] * (k not in (2, 4))
        relation = str(rng.choice(relations if k == degree or not origin else ["=="]))
        for j in range(d):
            named.append((f"u{j}^{k}", lambda m, u, j=j, k=k: (u[j] + origin) ** k, relation))
    if d > 1 and rng.random() < 0.5:
        named.append(("u0 u1", lambda m, u: u[0] * u[1], "=="))
    for _ in range(rng.choice([0, 0, 1, 2])):
        extra = _event(rng, d) if rng.random() < 0.4 else _function(rng, d, loss=False)
        named.append((*extra, str(rng.choice(["==", "<=", ">="]))))

    drawn = Drawn(d, loss, rng.random() < 0.35, support, [], origin, points)
    for name, f, relation in named:
        room = {"==": 0, "<=": 1, ">=": -1}[relation] * rng.uniform(0.01, 0.1)
        mean = float(drawn.values(f, points).mean())
        if callable(f) or 0 < mean + room < 1:
            drawn.moments.append(
                (name, f, relation, max(mean + room, 0.0) if mean >= 0 else mean + room)
            )
    return drawn


def draw_units(seed):
    """The scale is a power of two, so that edges and lattice points stay where they are."""
    rng = np.random.default_rng([seed, 3])
    return {"scale": 2.0 ** rng.integers(-20, 21), "size": float(rng.choice([1e-8, 1, 1e4]))}


def outcome(seed, units=None, lp=True):
    """What advsvm says of a draw in plain units, and what is wrong with that."""
    drawn, units = draw(seed), units or {}
    loss, adversary = drawn.posed(**units)
    x = 0.0 if drawn.d == 1 else np.zeros(drawn.d)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", adv.UncertifiedWarning)
        result = (adv.best_case if drawn.best else adv.worst_case)(loss, adversary, x)
    size = units.get("size", 1.0) if callable(drawn.loss[1]) else 1.0
    sign, proof = -1 if drawn.best else 1, result.certificate
    earned, value = sorted(sign * bound / size for bound in (proof.lower, proof.upper))
    floor = drawn.on_grid() if lp else None
    floor = -np.inf if floor is None else sign * floor

    faults = [f"the grid earns {floor:.9g}, more than {value:.9g}"] * (floor > value + LP_ERROR)
    if np.isfinite(earned):
        points = result.distribution.points / units.get("scale", 1.0) - drawn.origin
        faults += _faults(drawn, points, result.distribution.weights, earned)
    if proof.ok and value - earned > 1e-6 * max(abs(value), 10):
        faults.append(f"ok with a gap of {value - earned:.1e}")
    return {
        "wrong": bool(faults),
        "faults": faults,
        "ok": proof.ok,
        "exact": drawn.d == 1 or _is_exact(loss, adversary, x, drawn),
        "unbounded": False,
        "remarks": [],
        "lower": earned,
        "value": value,
        "floor": floor,
        "scale": max(abs(value), 1),
    }


def _is_exact(loss, adversary, x, drawn):
    return adv.compile(
        negated(loss, pose(loss, adversary, x)) if drawn.best else loss, adversary, x
    ).exact


def _faults(drawn, points, weights, earned):
    """Check a distribution in NumPy. An atom within rounding of an edge may count either way."""

    def mean(f):
        ends = [weights @ drawn.values(f, points, allowance) for allowance in (-NOISE, NOISE)]
        error = 1e-6 * weights @ np.abs(drawn.values(f, points)) + NOISE
        return min(ends) - error, max(ends) + error

    faults = ["an atom is outside the support"] * (not drawn.supported(points, NOISE).all())
    for name, f, relation, bound in drawn.moments:
        low, high = mean(f)
        if (relation != ">=" and low > bound) or (relation != "<=" and high < bound):
            faults.append(f"the distribution misses {name} {relation} {bound:.9g}")
    low, high = mean(drawn.loss[1])
    if (-low if drawn.best else high) < earned:
        faults.append("the distribution earns less than its bound")
    return faults
