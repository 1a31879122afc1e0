"""Search random moment problems for false certificates: python tests/random_specs.py 2000

The seeds take the kinds of ``random_search.draws`` in turn, and odd seeds are posed in random
units. It prints each seed that is wrong, raises, or is exact and bounded but not certified, and
then a tally by kind. The exit status is 1 if any was wrong or raised. With ``--kind polynomials``,
it draws those of ``random_search.polynomials``.
"""

import argparse
import sys
from collections import Counter, defaultdict

import numpy as np
from random_search import polynomials
from random_search.draws import KINDS, draw_units
from random_search.judge import outcome
from random_search.problem import Problem

__all__ = ["Problem", "draw_units", "outcome"]

POLYNOMIALS = "polynomials"
COLUMNS = ["drawn", "wrong", "raised", "exact", "exact ok", "relaxed", "relaxed ok", "unbounded"]
NEARNESS = (1e-6, 2e-3)  # how close to a certified value the oracle came, relative to the scale


def case(seed, kind=None):
    """The kind, the problem and the units of a seed."""
    if kind == POLYNOMIALS:
        return kind, polynomials.draw(seed), polynomials.draw_units(seed) if seed % 2 else {}
    kind = kind or list(KINDS)[seed // 2 % len(KINDS)]
    problem = Problem.draw(seed, kind)
    return kind, problem, draw_units(seed, problem.dimension) if seed % 2 else {}


def judged(seed, units, kind, lp):
    if kind == POLYNOMIALS:
        return polynomials.outcome(seed, units, lp)
    return outcome(seed, units, kind, lp)


def labels(found):
    """The tallies that an outcome adds to."""
    group = "unbounded" if found["unbounded"] else "exact" if found["exact"] else "relaxed"
    names = [group, *found["remarks"]]
    if found["wrong"]:
        names.append("wrong")
    elif found["ok"]:
        names.append(f"{group} ok")
        for near in NEARNESS:
            if found["value"] - found["floor"] <= near * found["scale"]:
                names.append(f"ok, and the oracle is within {near:g}")
    return names


def search(seeds, only=None, lp=True):
    """Judge each seed, print those that fail, and return a tally for each kind."""
    tallies = defaultdict(Counter)
    for seed in seeds:
        kind, problem, units = case(seed, only)
        try:
            found = judged(seed, units, kind, lp)
        except Exception as error:
            names, failure = ["raised"], f"RAISED {error!r:.200}"
        else:
            names, failure = labels(found), None
            if found["wrong"]:
                failure = f"WRONG: {'; '.join(found['faults'])}"
            elif "exact" in names and not found["ok"]:
                failure = f"not certified: [{found['lower']:.9g}, {found['value']:.9g}]"
        tallies[kind].update(["drawn", *names])
        if failure:
            print(f"{seed} {kind}{', in units' if units else ''}: {problem}: {failure}", flush=True)
    return tallies


def report(tallies):
    total = sum(tallies.values(), Counter())
    print("\n| kind | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for kind, tally in [*tallies.items(), ("all", total)]:
        print(f"| {kind} | " + " | ".join(str(tally[name]) for name in COLUMNS) + " |")
    print(f"\nexact and certified: {total['exact ok'] / max(total['exact'], 1):.2%}")
    for name in sorted(set(total) - set(COLUMNS)):
        print(f"{name}: {total[name]}")
    return total


def show(seed, only=None, lp=True):
    """Print one problem in full, and its outcome."""
    kind, problem, units = case(seed, only)
    print(f"seed {seed}, {kind}: {problem}\n")
    with np.printoptions(precision=12, linewidth=100):
        for name, value in {**vars(problem), "units": units}.items():
            print(f"{name}: {value}")
    print()
    for name, value in judged(seed, units, kind, lp).items():
        print(f"{name}: {value}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=180, help="how many seeds")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--kind", choices=[*KINDS, POLYNOMIALS], help="draw only this kind")
    parser.add_argument("--no-lp", action="store_true", help="skip the LP, and check the rest")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one seed in full")
    options = parser.parse_args(arguments)
    if options.show is not None:
        show(options.show, options.kind, not options.no_lp)
        return 0
    seeds = range(options.first, options.first + options.count)
    total = report(search(seeds, options.kind, not options.no_lp))
    return int(total["wrong"] + total["raised"] > 0)


if __name__ == "__main__":
    sys.exit(main())
