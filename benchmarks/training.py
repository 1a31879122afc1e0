"""Time advsvm against its peers, and write a table and a plot.

    python -m benchmarks.training --data DIR            every section
    python -m benchmarks.training digits text           some of them

Each measurement is saved as it is made, and --resume goes on from what is saved.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import datasets, jobs
from benchmarks.comparisons import KINDS, SECTIONS
from benchmarks.harness import machine, markdown, measure

PACKAGES = ("advsvm", "numpy", "numba", "cvxpy", "clarabel", "scikit-learn", "rsome", "ecos")
HEADER = [
    "case",
    "seconds",
    "MB",
    "gap",
    "peer",
    "its seconds",
    "its MB",
    "speed-up",
    "checks",
]
PLOTTED = {
    "small": "iris, wine, breast cancer",
    "digits": "digits",
    "liblinear": "five data sets",
    "text": "sparse text",
}
"""The sections whose peer is another tool, and what their data is called."""


class Log:
    """Runs each distinct job once, and keeps the figures in a JSON file."""

    def __init__(self, path, resume, patience):
        self.path, self.patience = path, patience
        self.figures = json.loads(path.read_text()) if resume and path.exists() else {}

    def run(self, job, *args, seconds=60):
        key = f"{job.__name__}{args}"
        if key not in self.figures:
            self.figures[key] = measure(job, *args, seconds=seconds * self.patience)
            self.path.write_text(json.dumps(self.figures, indent=1))
        return self.figures[key]


def cells(line):
    """One comparison as a row of the table."""
    ours, peer = line.ours, line.peer
    speedup = "–"
    if line.speedup is not None:
        bound = "≥ " if "stopped" in peer else "≤ " if "stopped" in ours else ""
        speedup = bound + _figure(line.speedup)
    gap = f"{ours['upper'] - ours['lower']:.0e}" if "upper" in ours else "–"
    stopped = [f"peer: {peer['stopped']}"] if "stopped" in peer else []
    checks = "; ".join(line.faults + line.notes + stopped)
    return [line.case, *_cost(ours), gap, line.peer_name, *_cost(peer), speedup, checks]


def _cost(figures):
    seconds = _figure(figures["seconds"]) if "seconds" in figures else "–"
    over = "> " if "stopped" in figures and "seconds" in figures else ""
    return over + seconds, f"{figures['peak_mb']:.0f}" if "peak_mb" in figures else "–"


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.2g}".rstrip(".")


def plot(results, path):
    """Draw each speed-up, grouped by peer and data. A triangle is a bound: the peer was stopped."""
    groups = {}
    for name, data in PLOTTED.items():
        for line in results.get(name, ()):
            if line.speedup is not None:
                groups.setdefault(f"{line.peer_name}: {data}", []).append(line)
    figure = Figure(figsize=(8, 1 + 0.34 * len(groups)), layout="constrained")
    ax = figure.subplots()
    ax.axvline(1, color="k", linewidth=1)
    for height, lines in enumerate(groups.values()):
        for line in lines:
            shape = ">" if "stopped" in line.peer else "<" if "stopped" in line.ours else "o"
            ax.plot(line.speedup, height, shape, c="C0" if line.speedup >= 1 else "C3", alpha=0.7)
    ax.set(xscale="log", xlabel="peer's time / advsvm's time (right of the line, advsvm is faster)")
    ax.set_yticks(range(len(groups)), list(groups))
    ax.invert_yaxis()
    ax.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def report(results):
    """The tables of all sections run so far."""
    sections = [machine(*PACKAGES)]
    for name, lines in results.items():
        table = markdown(HEADER, map(cells, lines))
        sections.append(f"### {name}\n\n{SECTIONS[name].__doc__}.\n\n{table}")
    return "\n\n".join(sections) + "\n"


def compilation():
    """The table of first calls."""
    rows = [[kind, *map(_figure, times)] for kind, *times in jobs.first_fits(KINDS)]
    header = ["first fit on iris", "seconds, compiling", "seconds, from the cache on disk"]
    return f"\n### compilation\n\n{markdown(header, rows)}\n"


def arguments():
    names = [*SECTIONS, "compilation"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--data", help=f"a directory with {'.npz, '.join(datasets.FILES)}.npz")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(names):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(names)}")
    for name in datasets.FILES if options.data else ():
        if not Path(options.data, f"{name}.npz").exists():
            parser.error(f"{options.data} holds no {name}.npz")
    options.sections = options.sections or names
    return options


def main():
    options = arguments()
    if not options.data:
        print(f"Without --data, {', '.join(datasets.FILES)} are left out.")
    options.out.mkdir(parents=True, exist_ok=True)
    log = Log(options.out / "training.json", options.resume, options.patience)
    table, results = options.out / "training.md", {}
    for name in (name for name in options.sections if name in SECTIONS):
        for line in SECTIONS[name](log.run, options.data):
            results.setdefault(name, []).append(line)
            print(" | ".join(cells(line)), flush=True)
            table.write_text(report(results), encoding="utf-8")
        plot(results, options.out / "training.png")
    if "compilation" in options.sections:
        table.write_text(report(results) + compilation(), encoding="utf-8")
    print(f"Wrote {table}")


if __name__ == "__main__":
    main()
