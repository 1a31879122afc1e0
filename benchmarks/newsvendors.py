"""Time many newsvendors with one stock limit, against RSOME and against CVXPY reduced by hand.

Run ``python -m benchmarks.newsvendors`` from the repository's root.
"""

import argparse
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm import E
from benchmarks.harness import machine, markdown, measure

SIZES = [(20, 10), (200, 10), (20, 50)]  # items and samples
BOXED, EUCLIDEAN, TYPE_2, MOMENTS = MODELS = (
    "type 1, 1-norm, in a box",
    "type 1, Euclidean",
    "type 2",
    "means and variances",
)
RADIUS, RADIUS_PER_ITEM = 5.0, 3.0


@dataclass(frozen=True)
class Shop:
    mean: np.ndarray
    deviation: np.ndarray
    holding: np.ndarray
    backlog: np.ndarray
    samples: np.ndarray

    @classmethod
    def of(cls, items, count):
        """The demands are normal, and are cut off two deviations from their means."""
        i, draws = np.arange(1, items + 1), np.random.default_rng(0).normal(size=(items, count))
        mean, deviation = 20.0 + i, 2.0 + i % 7
        samples = mean + deviation * np.clip(draws.T, -2, 2)
        return cls(mean, deviation, 1.0 + i % 3, 4.0 + i % 5, samples)

    @property
    def stock(self):
        return self.mean.sum() + len(self.mean) / 2

    @property
    def box(self):
        return self.mean - 2 * self.deviation, self.mean + 2 * self.deviation


def ours(shop, model):
    def cost(z):
        return cp.sum(
            cp.maximum(cp.multiply(shop.holding, q - z), cp.multiply(shop.backlog, z - q))
        )

    def type_2(z, x):
        return [E(cp.sum_squares(z - x), pooled=True) <= RADIUS**2]

    def moments(z, x):
        return [E(z) == x, E(cp.square(z - x)) <= shop.deviation**2]

    q = cp.Variable(len(shop.mean))
    adversary = {
        BOXED: adv.Wasserstein(RADIUS_PER_ITEM * q.size, p=1) & adv.Box(*shop.box),
        EUCLIDEAN: adv.Wasserstein(RADIUS),
        TYPE_2: adv.Adversary(type_2),
        MOMENTS: adv.Adversary(moments),
    }[model]
    risk = adv.sup_expectation(cost, adversary, shop.mean if model == MOMENTS else shop.samples)
    return cp.Problem(cp.Minimize(risk), [cp.sum(q) <= shop.stock]).solve(solver=cp.CLARABEL)


def by_hand(shop, model):
    """Scarf's formula, or the dual of the ball with each maximum over the demand worked out."""
    q, price = cp.Variable(len(shop.mean)), cp.Variable(nonneg=True)
    h, b = (np.tile(costs, (len(shop.samples), 1)) for costs in (shop.holding, shop.backlog))
    surplus = np.ones((len(shop.samples), 1)) @ q[None] - shop.samples
    over, under = cp.multiply(h, surplus), cp.multiply(b, -surplus)
    if model == MOMENTS:
        short = shop.mean - q
        root = cp.norm(cp.vstack([short, shop.deviation]), axis=0)
        risk = ((b[0] - h[0]) @ short + (b[0] + h[0]) @ root) / 2
    else:
        if model == BOXED:
            (low, high), rent = shop.box, RADIUS_PER_ITEM * q.size * price
            over += cp.multiply(shop.samples - low, cp.pos(h - price))
            under += cp.multiply(high - shop.samples, cp.pos(b - price))
        elif model == TYPE_2:
            inverse, rent = cp.inv_pos(price), RADIUS**2 * price
            over, under = over + h**2 / 4 * inverse, under + b**2 / 4 * inverse
        else:
            rent = RADIUS * np.linalg.norm(np.maximum(h[0], b[0]))
        risk = rent + cp.sum(cp.maximum(over, under)) / len(shop.samples)
    return cp.Problem(cp.Minimize(risk), [cp.sum(q) <= shop.stock]).solve(solver=cp.CLARABEL)


def rsome(shop, model, split=False):
    """Each item's cost is a decision rule, affine in the demand and its lift, for each sample.

    The ball is lifted by one variable. If it is ``split``, each item has a lifted variable of its
    own, and its rule sees only that and its own demand.
    """
    import rsome as rso
    from rsome import dro, eco_solver

    d, centres = len(shop.mean), shop.mean[None] if model == MOMENTS else shop.samples
    program = dro.Model(len(centres))
    each = split or model == MOMENTS
    z, lift = program.rvar(d), program.rvar(d if each else 1)
    ambiguity = program.ambiguity()
    for k, centre in enumerate(centres):
        move = z - centre
        if model == BOXED:
            size = abs(move) if each else rso.norm(move, 1)
            ambiguity[k].suppset(size <= lift, z >= shop.box[0], z <= shop.box[1])
        elif model == EUCLIDEAN:
            ambiguity[k].suppset(rso.norm(move) <= lift)
        else:
            ambiguity[k].suppset((rso.square(move) if each else rso.sumsqr(move)) <= lift)
    if model == MOMENTS:
        ambiguity.exptset(rso.E(z) == shop.mean, rso.E(lift) <= shop.deviation**2)
    else:
        budget = {BOXED: RADIUS_PER_ITEM * d, EUCLIDEAN: RADIUS, TYPE_2: RADIUS**2}[model]
        ambiguity.exptset(rso.E(lift).sum() <= budget)
    ambiguity.probset(program.p == 1 / len(centres))

    q, cost = program.dvar(d), program.dvar(d)
    for j in range(d) if split else [slice(None)]:
        cost[j].adapt(z[j])
        cost[j].adapt(lift[j])
    for k in range(len(centres)):
        cost.adapt(k)
    program.minsup(rso.E(cost.sum()), ambiguity)
    program.st(cost >= shop.holding * (q - z), cost >= shop.backlog * (z - q))
    program.st(q.sum() <= shop.stock)
    program.solve(eco_solver, display=False)
    return program.get()


def rsome_split(shop, model):
    return rsome(shop, model, split=True)


def job(method, model, size):
    method(Shop.of(6, 2), model)  # imports and caches are not timed
    shop = Shop.of(*size)
    return lambda: method(shop, model), lambda value: {"value": float(value)}


def cell(result, truth, own):
    """Seconds, their ratio to our ``own``, and the value's excess over the optimum if any."""
    if result is None:
        return "–"
    if "stopped" in result:
        return f"over {result['seconds']:.0f}" if "seconds" in result else result["stopped"]
    excess = result["value"] / truth - 1
    text = f"{result['seconds']:.3g}"
    text += f" ({result['seconds'] / own['seconds']:.2g}×)" if own else ""
    return text + (f", {excess:.0%} too high" if abs(excess) > 1e-5 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="the limit on each run")
    options = parser.parse_args()
    table = []
    for model in MODELS:
        for items, count in SIZES[: 2 if model == MOMENTS else None]:
            hand, own, plain, split = (
                measure(job, method, model, (items, count), seconds=options.seconds)
                if method is not rsome_split or model in (BOXED, TYPE_2)
                else None
                for method in (by_hand, ours, rsome, rsome_split)
            )
            cells = [cell(result, hand["value"], own) for result in (plain, split, hand)]
            samples = "–" if model == MOMENTS else count
            table.append([model, items, samples, cell(own, hand["value"], None), *cells])
    header = ["adversary", "items", "samples", "advsvm", "RSOME", "RSOME split by hand"]
    print(markdown([*header, "CVXPY reduced by hand"], table))
    print("\n" + machine("cvxpy", "clarabel", "rsome", "ecos"))


if __name__ == "__main__":
    main()
