"""Time ``audit`` a row under many adversaries, beside ``form="cone"`` on a few of the same rows.

    python -m benchmarks.evaluation --data DIR

The model is a logistic regression on columns scaled to [0, 1]. Times are of the processor, and
include the certificate. Under a covariance ``form="cone"`` takes minutes for one row, so those
lines run only if ``--only`` names them.
"""

import argparse
import time
import warnings

import cvxpy as cp
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import minmax_scale

import advsvm as adv
from advsvm import Adversary, Ball, Box, E, MeanNorm, MeanSquare, Wasserstein
from benchmarks import datasets
from benchmarks.harness import machine

PROBE_ROWS = 512
"""Enough for every rule to accept. A first run on them shows the form, and compiles any code."""
COVARIANCE_ROWS = 200
"""Under a covariance each row is still a small program, and more rows are no faster."""


def adversaries(X):
    """By name: an adversary, and its ``row_data``."""
    rng, d = np.random.default_rng(0), X.shape[1]
    scale = rng.uniform(0.5, 2, d)
    frozen = scale * (np.arange(d) % 3 > 0)
    M = np.eye(d) + rng.normal(size=(d, d)) / (3 * d**0.5)
    entries = rng.uniform(0.5, 2, X.shape) * (rng.random(X.shape) < 0.8)
    unit = Box(0, 1)

    def mapped_norm(z, x):
        return [E(z) == x, E(cp.norm(M @ (z - x))) <= 0.01]

    def mapped_square(z, x):
        return [E(z) == x, E(cp.sum_squares(M @ (z - x))) <= 0.002]

    def mapped_covariance(z, x):
        return [E(z) == x, E(adv.outer(M @ (z - x))) << 0.001 * np.eye(d)]

    def intervals(z, x, row_data):
        return [x - 0.01 * row_data <= z, z <= x + 0.02 * row_data]

    def error_bars(z, x, row_data):
        return [E(z) == x, E(cp.square(z - x)) <= 1e-4 * row_data]

    def huber(z, x):
        return [E(z) == x, E(cp.sum(cp.huber(z - x, 0.05))) <= 0.002]

    return {
        "MeanNorm, scaled": (MeanNorm(0.01, scale=scale), None),
        "MeanNorm, frozen": (MeanNorm(0.01, scale=frozen), None),
        "MeanNorm, mapped": (Adversary(mapped_norm), None),
        "MeanSquare, scaled": (MeanSquare(0.002, scale=scale), None),
        "MeanSquare, frozen": (MeanSquare(0.002, scale=frozen), None),
        "MeanSquare, mapped": (Adversary(mapped_square), None),
        "Covariance, frozen": (adv.Covariance(np.diag(0.001 * frozen)), None),
        "Covariance, mapped": (Adversary(mapped_covariance), None),
        "Wasserstein, frozen": (Wasserstein(0.01, scale=frozen), None),
        "Ball, p=2": (Ball(0.05), None),
        "Ball, p=1": (Ball(0.1, 1), None),
        "Ball, frozen": (Ball(0.05, scale=frozen), None),
        "Wasserstein of order 2": (Wasserstein(0.05, order=2), None),
        "Wasserstein of order 2, frozen": (Wasserstein(0.05, order=2, scale=frozen), None),
        "intervals": (Adversary(intervals), entries),
        "Ball, p=inf": (Ball(0.01, np.inf), None),
        "Ball, p=inf & Box": (Ball(0.01, np.inf) & unit, None),
        "Ball, p=inf, by entry": (Ball(0.01, np.inf, scale="row_data"), entries),
        "Wasserstein, p=1 & Box": (Wasserstein(0.05, 1) & unit, None),
        "error bars": (Adversary(error_bars), entries),
        "MeanSquare & Box": (MeanSquare(0.002) & unit, None),
        "Huber": (Adversary(huber), None),
        "MeanSquare, by entry": (MeanSquare(0.002, scale="row_data"), entries),
    }


def cases(X):
    """The hinge under every adversary, and the error rate under those without a moment."""
    for name, (adversary, data) in adversaries(X).items():
        yield name, "hinge", adversary, data
        if name.startswith(("Ball", "intervals")):
            yield name, "error", adversary, data


def time_a_row(model, adversary, X, y, data, loss, count, form):
    """In seconds, on the first ``count`` rows. Also returns the result."""
    data = None if data is None else data[:count]
    start = time.process_time()
    result = adv.audit(model, adversary, X[:count], y[:count], loss, row_data=data, form=form)
    return (time.process_time() - start) / len(result.values), result


def compare(name, options):
    X, y = datasets.load(name, options.data, raw=True)
    rows = np.random.default_rng(0).permutation(len(X))[: options.rows]
    X, y = minmax_scale(X[rows]).clip(0, 1), y[rows]
    model = LogisticRegression(max_iter=1000).fit(X, y)
    print(f"\n{name}: {len(X)} rows, {X.shape[1]} columns, {len(model.classes_)} classes\n")
    print("| adversary | loss | form | value | ok | µs a row | cone, µs a row | speed-up |")
    print("|---|---|---|---|---|---|---|---|")
    for label, loss, adversary, data in cases(X):
        if options.only and not any(word in f"{label} {loss}" for word in options.only):
            continue
        arguments = model, adversary, X, y, data, loss
        count, few = len(X), options.cone_rows
        if label.startswith("Covariance"):
            if not options.only:
                continue
            count, few = COVARIANCE_ROWS, 1
        if time_a_row(*arguments, min(count, PROBE_ROWS), "auto")[1].form == "cone":
            count = few  # no faster form applies, and all rows would take minutes
        runs = [time_a_row(*arguments, count, "auto") for _ in range(options.repeats)]
        fast, result = min(runs, key=lambda run: run[0])
        slow, _ = time_a_row(*arguments, few, "cone")
        print(
            f"| {label} | {loss} | {result.form} | {result.value:.6f} | {result.certificate.ok} | "
            f"{1e6 * fast:.1f} | {1e6 * slow:.0f} | {slow / fast:.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a directory that holds satimage.npz and adult.npz")
    parser.add_argument("--sets", nargs="+", help="by default digits, and those two with --data")
    parser.add_argument("--only", nargs="+", help="words of the lines to run")
    parser.add_argument("--rows", type=int, default=5000, help="at most so many of each set")
    parser.add_argument("--cone-rows", type=int, default=40, help='for form="cone"')
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts")
    options = parser.parse_args()
    warnings.simplefilter("ignore", adv.UncertifiedWarning)  # the table has a column for that
    for name in options.sets or ["digits", *(["satimage", "adult"] if options.data else [])]:
        compare(name, options)
    print("\n" + machine("numpy", "cvxpy", "clarabel"))


if __name__ == "__main__":
    main()
