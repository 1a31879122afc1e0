"""Time training under custom adversaries, as multiples of the time under the paper's two.

    python -m benchmarks.custom --data DIR
    python -m benchmarks.custom --data DIR --peers --rows 300
    python -m benchmarks.custom --data DIR --growth

Columns are scaled to [0, 1]. Times are of the processor, for all of ``fit`` with its certificate,
and the yardstick is the slower of ``MeanNorm(0.01)`` and ``MeanSquare(0.002)`` in the same run.
"""

import argparse
import time
import tracemalloc
import warnings

import cvxpy as cp
import numpy as np
from sklearn.preprocessing import minmax_scale

import advsvm as adv
from advsvm import Adversary, Ball, Box, E, MeanNorm, MeanSquare, Wasserstein
from benchmarks import datasets, peers
from benchmarks.harness import machine

REPEAT_BELOW, REPEATS = 2.0, 3
"""A fit of fewer seconds than this is repeated, and the fastest counts."""

WARM_UP_ROWS = 100
BOXED_SIGMA = 0.01

IMAGE_COLUMNS = (64, 784)
"""Images get larger supports, or they would stay separable. Those would leave adult no model."""


def adversaries(X):
    """By name: an adversary and its ``row_data``."""
    rng, d = np.random.default_rng(0), X.shape[1]
    scale = rng.uniform(0.5, 2, d)
    frozen = scale * (np.arange(d) % 8 > 0)
    M = np.eye(d) + rng.normal(size=(d, d)) / (3 * d**0.5)
    radius, width = (0.2, 0.04) if d in IMAGE_COLUMNS else (0.1, 0.015)
    entries, unit = rng.uniform(0, 2, X.shape), Box(0, 1)

    def mapped_square(z, x):
        return [E(z) == x, E(cp.sum_squares(M @ (z - x))) <= 0.002]

    def intervals(z, x, row_data):
        return [cp.abs(z - x) <= row_data]

    def error_bars(z, x, row_data):
        return [E(z) == x, E(cp.square(z - x)) <= row_data**2]

    def huber(z, x):
        return [E(z) == x, E(cp.sum(cp.huber(z - x, 0.1))) <= 0.002]

    return {
        "MeanNorm, scaled": (MeanNorm(0.01, scale=scale), None),
        "MeanNorm, frozen": (MeanNorm(0.01, scale=frozen), None),
        "MeanSquare, scaled": (MeanSquare(0.002, scale=scale), None),
        "MeanSquare, frozen": (MeanSquare(0.002, scale=frozen), None),
        "MeanSquare, mapped": (Adversary(mapped_square), None),
        "Ball, p=2": (Ball(radius), None),
        "Wasserstein of order 2": (Wasserstein(0.05, order=2), None),
        "intervals": (Adversary(intervals), width * entries),
        "Ball, p=inf": (Ball(width, np.inf), None),
        "Ball, p=inf & Box": (Ball(width, np.inf) & unit, None),
        "error bars": (Adversary(error_bars), 0.01 * entries),
        "MeanSquare & Box": (MeanSquare(BOXED_SIGMA) & unit, None),
        "Wasserstein, p=1 & Box": (Wasserstein(0.05, 1) & unit, None),
        "Huber": (Adversary(huber), None),
        "MeanNorm & Box": (MeanNorm(0.01) & unit, None),
        "MeanNorm & MeanSquare": (MeanNorm(0.01) & MeanSquare(0.002), None),
        "Ball & MeanSquare": (Ball(0.5) & MeanSquare(0.002), None),
    }


def timed(adversary, X, y, data=None, **settings):
    """The seconds of a fit, and the model."""
    times = []
    while len(times) < REPEATS and min(times, default=0) < REPEAT_BELOW:
        start = time.process_time()
        model = adv.RobustSVC(adversary, **settings).fit(X, y, row_data=data)
        times.append(time.process_time() - start)
    return min(times), model


def chosen(X, options):
    for name, case in adversaries(X).items():
        if not options.only or name in options.only:
            yield name, *case


def against_presets(X, y, options):
    settings = {"tol": options.tol, "form": "direct", "max_iter": options.max_iter}
    presets = MeanNorm(0.01), MeanSquare(0.002)
    yardstick = max(timed(preset, X, y, **settings)[0] for preset in presets)
    print(f"The slower preset takes {yardstick:.3f} s.\n")
    print("| adversary | seconds | multiple | steps | objective | gap | ok |")
    print("|---|---|---|---|---|---|---|")
    for name, adversary, data in chosen(X, options):
        seconds, model = timed(adversary, X, y, data, **settings)
        bounds = model.certificate_
        print(
            f"| {name} | {seconds:.2f} | {seconds / yardstick:.1f} | "
            f"{model.n_iter_} | {bounds.upper:.5f} | {bounds.gap:.0e} | {bounds.ok} |",
            flush=True,
        )


def against_programs(X, y, options):
    print('| adversary | seconds | ok | `form="cone"` | speed-up | tuned CVXPY | speed-up |')
    print("|---|---|---|---|---|---|---|")
    for name, adversary, data in chosen(X, options):
        fast, model = timed(adversary, X, y, data, tol=options.tol, form="direct")
        slow, _ = timed(adversary, X, y, data, tol=options.tol, form="cone")
        by_hand = " | "
        if name == "MeanSquare & Box":
            start = time.process_time()
            peers.tuned_box(X, y, BOXED_SIGMA)
            seconds = time.process_time() - start
            by_hand = f"{seconds:.1f} | {seconds / fast:.0f}"
        print(
            f"| {name} | {fast:.2f} | {model.certificate_.ok} | {slow:.1f} | {slow / fast:.0f} | "
            f"{by_hand} |",
            flush=True,
        )


def growth(X, y, options):
    print("| adversary | time, all rows over a tenth | memory that NumPy takes, likewise |")
    print("|---|---|---|")
    for name, adversary, data in chosen(X, options):
        figures = []
        for n in (len(X) // 10, len(X)):
            rows = X[:n], y[:n], None if data is None else data[:n]
            seconds, model = timed(adversary, *rows, tol=options.tol, form="direct")
            tracemalloc.start()
            model.fit(*rows[:2], row_data=rows[2])
            figures.append((seconds, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        seconds, memory = np.divide(figures[1], figures[0])
        print(f"| {name} | {seconds:.1f} | {memory:.1f} |", flush=True)


def warm_up():
    """Load or compile the inner loops."""
    X, y = datasets.load("digits", None, raw=True)
    boxed = (preset & Box(0, X.max()) for preset in (MeanSquare(0.01), Wasserstein(0.1, 1)))
    for adversary in (MeanNorm(0.01), MeanSquare(0.01), Ball(0.2), *boxed):
        adv.RobustSVC(adversary, form="direct", max_iter=3).fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a directory that holds satimage.npz and adult.npz")
    parser.add_argument("--sets", nargs="+", help="by default digits, and those two with --data")
    parser.add_argument("--only", nargs="+", help="the names of the lines to run")
    parser.add_argument("--rows", type=int, help="at most so many of each set")
    parser.add_argument("--tol", type=float, default=1e-4)
    parser.add_argument("--max-iter", type=int, help="cuts a slow fit short")
    parser.add_argument("--peers", action="store_true", help="compare with conic programs")
    parser.add_argument("--growth", action="store_true", help="compare with a tenth of the rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # the table has a column for the certificate
    table = against_programs if options.peers else growth if options.growth else against_presets
    warm_up()
    for name in options.sets or ["digits", *(["satimage", "adult"] if options.data else [])]:
        X, y = datasets.load(name, options.data, raw=True)
        rows = np.random.default_rng(0).permutation(len(X))[: options.rows]
        X, y = minmax_scale(X).clip(0, 1)[rows], y[rows]
        print(f"\n{name}: {len(X)} rows, {X.shape[1]} columns, {y.max() + 1} classes\n")
        table(X, y, options)
    print("\n" + machine("numpy", "numba", "cvxpy", "clarabel"))


if __name__ == "__main__":
    main()
