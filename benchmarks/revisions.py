"""Time this checkout's package beside another checkout's, on the same jobs in the same run.

Run ``python -m benchmarks.revisions OTHER_CHECKOUT [--data DIR] [cases...]`` from the root.

The two take turns, each time in a new process, and the least CPU time of each is kept. Work of
under a second is repeated within a turn. A case whose times differ gets further turns.
"""

# Each job's process imports this module before it chooses a checkout. So whatever imports advsvm
# is imported inside a function.
import argparse
import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import machine, markdown, measure

HERE = Path(__file__).resolve().parents[1]
ALIKE = (0.7, 1.1)  # a ratio outside may come from noise or from compiling, so it is timed again
FURTHER_TURNS = 2
SLOWER = 1.2  # the ratio that counts as a regression
SECONDS = 120  # the limit on one timing


class Case(NamedTuple):
    group: str
    label: str
    job: Callable
    arguments: tuple

    @property
    def name(self):
        return f"{self.group}: {self.label}"


def in_checkout(checkout, pickled):
    """A job for ``measure``: the pickled job and arguments, on the package of ``checkout``."""
    sys.path.insert(0, str(checkout))
    import advsvm

    sys.path.pop(0)  # the jobs are always this checkout's
    if Path(advsvm.__file__).resolve().parents[1] != checkout:
        raise ImportError(f"advsvm came from {advsvm.__file__}")
    job, arguments = pickle.loads(pickled)
    return job(*arguments)


def all_cases(directory, grids):
    """advsvm's side of each section, then the classical SVM, then single calls."""
    from benchmarks import classical, comparisons, jobs

    cases = []
    for group, section in comparisons.SECTIONS.items():
        if section is comparisons.imports:
            continue
        for job, arguments in _jobs_of(section, directory):
            if job is jobs.worst_case:
                rows, kind, sigma, form = arguments
                cases.append(Case(group, f"{rows:,} rows, {kind}({sigma}), {form}", job, arguments))
            elif job is jobs.robust_svc and (grids or not _only_in_a_grid(group, *arguments[2:4])):
                cases.append(Case(group, _fit_label(*arguments), job, arguments))
    for name, settings in (
        classical.SETTINGS | (classical.FROM_FILES if directory else {})
    ).items():
        for kernel, C in settings:
            label, arguments = f"{name}, {kernel}, C={C}", (name, directory, kernel, C)
            cases.append(Case("classical", label, jobs.classical_svc, arguments))
    return cases + [Case("single", name, jobs.single_call, (name,)) for name in jobs.SINGLE_CALLS]


def _jobs_of(section, directory):
    """The jobs that a section asks for, without running them."""
    asked = []

    def record(job, *arguments, **limits):
        asked.append((job, arguments))
        return {"stopped": "not run"}

    list(section(record, directory))
    return list(dict.fromkeys(asked))


def _only_in_a_grid(group, sigma, tol):
    """Whether a fit is one that its section runs only to choose ``sigma``, or to confirm 1e-6."""
    if group == "liblinear":
        return tol == 1e-6
    return group in ("unscaled", "text") and sigma != 0.001


def _fit_label(data, kind, sigma, tol, box=False):
    rows = f"{data.rows:,} rows of " if data.rows else ""
    name = f"raw {data.name}" if data.raw else data.name
    return f"{rows}{name}, {kind}({sigma}){' & Box' if box else ''}, tol={tol:g}"


def compare(case, other, turns):
    """The figures of each turn, for this checkout and for the other."""
    pickled = pickle.dumps((case.job, case.arguments))
    ours, theirs = [], []
    for turn in range(turns + FURTHER_TURNS):
        sides = [(HERE, ours), (other, theirs)]
        for checkout, figures in reversed(sides) if turn % 2 else sides:
            figures.append(measure(in_checkout, checkout, pickled, seconds=SECONDS))
        ratio = _seconds(ours) / _seconds(theirs)
        if math.isnan(ratio) or (turn + 1 >= turns and ALIKE[0] <= ratio <= ALIKE[1]):
            break
    return ours, theirs


def _seconds(figures):
    return min((turn["seconds"] for turn in figures if "stopped" not in turn), default=math.nan)


def _fault(figures):
    """Why a side did not certify, or None."""
    for turn in figures:
        if not turn.get("ok"):
            return turn.get("stopped", "not certified")
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a directory that holds another advsvm/")
    parser.add_argument("cases", nargs="*", help="run those whose names hold one of these texts")
    parser.add_argument("--data", help="the directory of the data files; without it, skip those")
    parser.add_argument("--turns", type=int, default=1, help="the least number of turns")
    parser.add_argument(
        "--grids",
        action="store_true",
        help="add the fits that the sections run only to choose sigma or to confirm 1e-6",
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names, and stop")
    options = parser.parse_intermixed_args()
    other = options.other.resolve()
    if not (other / "advsvm" / "__init__.py").is_file():
        parser.error(f"{other} holds no advsvm package")
    cases = all_cases(options.data, options.grids)
    if options.cases:
        cases = [case for case in cases if any(text in case.name for text in options.cases)]
    if not cases:
        parser.error("no case matches; see --list")
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    header = ["case", "this, s", "other, s", "ratio", "turns", "both certified"]
    print(markdown(header, []), flush=True)
    failed = []
    for case in cases:
        ours, theirs = compare(case, other, options.turns)
        ratio = _seconds(ours) / _seconds(theirs)
        faults = {"this": _fault(ours), "other": _fault(theirs)}
        certified = "; ".join(f"{side}: {fault}" for side, fault in faults.items() if fault)
        times = f"{_seconds(ours):.3g}", f"{_seconds(theirs):.3g}", f"{ratio:.2f}"
        row = [case.name, *times, len(ours), certified or "yes"]
        print(markdown(header, [row]).splitlines()[-1], flush=True)
        if ratio > SLOWER or faults["this"]:
            failed.append(case.name)
    print(f"\nOver {SLOWER} times slower, or not certified: {'; '.join(failed) or 'none'}.")
    print(machine("cvxpy", "clarabel", "numba", "numpy"))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
