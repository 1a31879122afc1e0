"""Test accuracy when each column carries noise of a known and very unequal size.

Run ``python -m benchmarks.uneven_noise [NAME ...] [--data DIR]`` from the repository's root.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

import advsvm as adv
from benchmarks.datasets import FILES, load, split
from benchmarks.harness import machine, markdown

NAMES = ("breast_cancer", "digits", "satimage", "letter", "adult")  # mnist5k takes too long
SEEDS = 5  # the fewest that give a usable standard error
TRAINING_ROWS = 600  # at most, so that a full run takes minutes
HELD_ROWS = 3000  # at most, for validation and again for the test
DRAWS = 3  # noisy copies of each held-out row, which steady the scores of the small sets
NOISE_RANGE = 0.1, 3.0  # in typical deviations of a column: from nearly exact to drowned
COPIES = 10  # of each training row, in augmentation
ROUGH = 1e-3  # the tolerance where only accuracy is measured
ITERATIONS = 1000  # so that LogisticRegression converges at its weakest penalty
CANDIDATES = 7  # for every method, evenly spaced in the logarithm

SQUARE, AUGMENTED = "`MeanSquare(scale=)`", "augmentation"


def methods(scales, rng):
    """For each method, a function that fits it at a given strength, and the range of strengths."""

    def robust(preset, scale=None):
        return lambda sigma, X, y: adv.RobustSVC(preset(sigma, scale=scale), tol=ROUGH).fit(X, y)

    def svm(C, X, y):
        return LinearSVC(C=C, random_state=0).fit(X, y)

    def logistic(C, X, y):
        return LogisticRegression(C=C, max_iter=ITERATIONS).fit(X, y)

    def rescaled(C, X, y):
        in_noise_units = FunctionTransformer(lambda rows: rows / scales)
        return make_pipeline(in_noise_units, LogisticRegression(C=C, max_iter=ITERATIONS)).fit(X, y)

    def augmented(multiple, X, y):
        return logistic(1 / COPIES, *noisy(X, y, multiple * scales, COPIES, rng))

    return {
        SQUARE: (robust(adv.MeanSquare, scales), (0.1, 10)),
        "`MeanNorm(scale=)`": (robust(adv.MeanNorm, scales), (0.1, 3)),
        AUGMENTED: (augmented, (0.25, 4)),
        "rescaled logistic": (rescaled, (1e-3, 1)),
        "`MeanNorm`": (robust(adv.MeanNorm), (0.03, 2)),
        "`LinearSVC`": (svm, (1e-5, 1)),
        "`LogisticRegression`": (logistic, (1e-3, 10)),
    }


def noisy(X, y, scales, copies, rng):
    """Copies of the rows, each with its own Gaussian noise, and their labels."""
    X = np.tile(X, (copies, 1))
    return X + scales * rng.standard_normal(X.shape), np.tile(y, copies)


def trial(X, y, seed, noisy_training, ends):
    """Each method's test accuracy in percent. ``ends`` counts choices at the end of a range."""
    rng = np.random.default_rng(seed)
    scales = np.exp(rng.uniform(*np.log(NOISE_RANGE), X.shape[1])) * np.sqrt(X.var(axis=0).mean())
    X, X_held, y, y_held = split(X, y, len(y) - min(TRAINING_ROWS, len(y) // 2), seed)
    X_valid, X_test, y_valid, y_test = split(X_held, y_held, 0.5, seed)
    valid = noisy(X_valid[:HELD_ROWS], y_valid[:HELD_ROWS], scales, DRAWS, rng)
    test = noisy(X_test[:HELD_ROWS], y_test[:HELD_ROWS], scales, DRAWS, rng)
    if noisy_training:
        X, y = noisy(X, y, scales, 1, rng)
    scores = {}
    for method, (fit, strengths) in methods(scales, rng).items():
        models = [fit(strength, X, y) for strength in np.geomspace(*strengths, CANDIDATES)]
        best = int(np.argmax([model.score(*valid) for model in models]))
        ends[method] += best in (0, CANDIDATES - 1)
        scores[method] = 100 * models[best].score(*test)
    return scores


def compare(names, directory, noisy_training):
    """A table with a column for each data set, and a line on the tuning."""
    columns, ends = [], Counter()
    for name in names:
        X, y = load(name, directory)
        trials = [trial(X, y, seed, noisy_training, ends) for seed in range(SEEDS)]
        scores = {method: np.array([each[method] for each in trials]) for method in trials[0]}
        column = {method: _summary(values) for method, values in scores.items()}
        for rival in (AUGMENTED, "rescaled logistic", "`LogisticRegression`"):
            column[f"{SQUARE} less {rival}"] = _summary(scores[SQUARE] - scores[rival], "+")
        columns.append(column)
    table = markdown(["", *names], [[row, *(c[row] for c in columns)] for row in columns[0]])
    counts = ", ".join(f"{method} {count}" for method, count in ends.items())
    return f"{table}\n\nChoices at the end of a range, out of {SEEDS * len(names)}: {counts}."


def _summary(values, sign=""):
    return f"{values.mean():{sign}.1f} ± {values.std(ddof=1) / len(values) ** 0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--data", help="a directory with satimage.npz, letter.npz and adult.npz")
    options = parser.parse_args()
    if set(options.names) - set(NAMES):
        parser.error(f"the data sets are {', '.join(NAMES)}")
    names = options.names or [name for name in NAMES if options.data or name not in FILES]
    warnings.simplefilter("ignore", ConvergenceWarning)  # liblinear's, at its default limit
    warnings.filterwarnings("ignore", "W = 0 is optimal")  # a range may reach past useful strengths
    with threadpool_limits(1):
        for title, noisy_training in (("Clean", False), ("Noisy", True)):
            table = compare(names, options.data, noisy_training)
            print(f"{title} training rows\n\n{table}\n", flush=True)
    print(machine("scikit-learn", "numba", "numpy"))


if __name__ == "__main__":
    main()
