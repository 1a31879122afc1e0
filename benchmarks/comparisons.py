"""What training is compared with. Each section runs its jobs, and yields lines of a table."""

import tempfile
from dataclasses import dataclass, field

from benchmarks import datasets, jobs
from benchmarks.jobs import Data

ADVERSARIES = (("MeanNorm", 0.1), ("MeanNorm", 0.01), ("MeanSquare", 0.5), ("MeanSquare", 0.01))
KINDS = ("MeanNorm", "MeanSquare")
AGREE = 1e-5  # the peers' own solvers are no more accurate than this


@dataclass
class Comparison:
    """One line of the table. ``faults`` says why its two sides may not be comparable."""

    case: str
    ours: dict
    peer_name: str
    peer: dict
    notes: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def __post_init__(self):
        if "stopped" in self.ours:
            self.faults.append(f"advsvm: {self.ours['stopped']}")
        elif not self.ours.get("ok", True):
            self.faults.append("not certified")
        if "value" in self.peer and "upper" in self.ours:
            self.agree(self.ours["upper"], self.peer["value"])
        if "accuracy" in self.peer and "accuracy" in self.ours:
            self.notes.append(f"accuracy {self.ours['accuracy']:.3f} / {self.peer['accuracy']:.3f}")
        if "others" in self.ours:
            self.notes.append(f"other sigma: {', '.join(self.ours['others'])}")

    def agree(self, ours, theirs):
        """Record how far apart two optima are."""
        difference = abs(ours - theirs)
        (self.notes if difference <= AGREE else self.faults).append(
            f"optima {difference:.0e} apart"
        )

    @property
    def speedup(self):
        """``None`` when neither side has a time that bounds the ratio."""
        times = [side.get("seconds") for side in (self.peer, self.ours)]
        both_stopped = "stopped" in self.ours and "stopped" in self.peer
        return None if None in times or both_stopped else times[0] / times[1]


def small(run, directory):
    """iris, wine, breast cancer; gap 1e-6"""
    for name in datasets.BUNDLED[:3]:
        for kind, sigma in ADVERSARIES:
            ours = run(jobs.robust_svc, Data(name), kind, sigma, 1e-6)
            rivals = [("RSOME", "rsome"), ("tuned CVXPY", "tuned")]
            if kind == "MeanSquare":
                rivals.insert(1, ("literal SDP", "literal_sdp"))
            for label, program in rivals:
                peer = run(jobs.program, Data(name), program, kind, sigma, seconds=40)
                yield Comparison(f"{name}, {kind}({sigma})", ours, label, peer)


def digits(run, directory):
    """digits; gap 1e-6"""
    for kind, sigma in ADVERSARIES:
        ours = run(jobs.robust_svc, Data("digits"), kind, sigma, 1e-6)
        peer = run(jobs.program, Data("digits"), "tuned", kind, sigma, seconds=60)
        yield Comparison(f"digits, {kind}({sigma})", ours, "tuned CVXPY", peer)


def liblinear(run, directory):
    """Five data sets; gap 1e-4, with the time to 1e-6 among the checks"""
    for name in ("digits", *(datasets.FILES if directory else ())):
        data = Data(name, directory, held_out=True)
        peer = run(jobs.linear_svc, data, "crammer_singer")
        fits = []
        for kind, sigma in ADVERSARIES:
            ours = run(jobs.robust_svc, data, kind, sigma, 1e-4, seconds=30)
            line = Comparison(f"{name}, {kind}({sigma})", ours, "Crammer–Singer", peer)
            tight = run(jobs.robust_svc, data, kind, sigma, 1e-6, seconds=45)
            if tight.get("ok"):
                line.notes.append(f"1e-6 in {tight['seconds']:.2g} s")
            else:
                line.faults.append(f"1e-6: {tight.get('stopped', 'not certified')}")
            fits.append((line.case, ours))
            yield line
        case, best = max(fits, key=lambda fit: fit[1].get("accuracy", 0))
        default = run(jobs.linear_svc, data, "ovr", seconds=20)
        yield Comparison(case, best, "default LinearSVC", default)


def unscaled(run, directory):
    """Raw columns beside standardised ones; gap 1e-6"""
    for name in ("breast_cancer", *(["adult"] if directory else [])):
        raw, scaled = (Data(name, directory, raw, held_out=True) for raw in (True, False))
        for kind in KINDS:
            sigma, ours = _most_accurate(run, raw, kind, (0.1, 0.01, 0.001), 1e-6, 20)
            rival, peer = _most_accurate(run, scaled, kind, (0.1, 0.01, 0.001), 1e-6, 20)
            case = f"raw {name}, {kind}({sigma})"
            yield Comparison(case, ours, f"scaled, {kind}({rival})", peer)


def text(run, directory):
    """Sparse text, 20,000 × 250,000; gap 1e-3"""
    data = Data("text", held_out=True)
    peer = run(jobs.linear_svc, data, "crammer_singer")
    for kind, grid in zip(KINDS, [(0.003, 0.001, 0.0003), (0.01, 0.001, 0.0001)]):
        sigma, ours = _most_accurate(run, data, kind, grid, 1e-3, 45)
        yield Comparison(f"text, {kind}({sigma})", ours, "Crammer–Singer", peer)


def rows(run, directory):
    """Ten times the rows, up to a million; gap 1e-4"""
    sizes = (10_000, 100_000, 1_000_000)
    for kind, sigma in ADVERSARIES:
        fits = [run(jobs.robust_svc, Data("gaussian", rows=n), kind, sigma, 1e-4) for n in sizes]
        for n, fewer, more in zip(sizes[1:], fits, fits[1:]):
            line = Comparison(f"{n:,} rows, {kind}({sigma})", more, "a tenth", fewer)
            if "data_mb" in fewer and "data_mb" in more:
                before, after = (fit["data_mb"] + fit["added_mb"] for fit in (fewer, more))
                line.notes.append(f"{after / before:.1f} times the memory")
            yield line


def worst_case(run, directory):
    """worst_case on 100,000 rows, with its certificate"""
    for kind, sigma in ADVERSARIES:
        ours = run(jobs.worst_case, 100_000, kind, sigma, "auto")
        peer = run(jobs.worst_case, 500, kind, sigma, "cone")
        if "seconds" in peer:
            peer = {**peer, "seconds": peer["seconds"] * 200}
        line = Comparison(f"worst_case, {kind}({sigma})", ours, "cone, 500 rows × 200", peer)
        if "head" in ours and "head" in peer:
            line.agree(ours["head"], peer["head"])
        yield line


def general(run, directory):
    """The conic program, form="cone"; gap 1e-6"""
    data = Data("digits", rows=60)
    ours = run(jobs.robust_svc, data, "MeanSquare", 0.5, 1e-6, True)
    peer = run(jobs.program, data, "tuned_box", 0.5)
    yield Comparison("60 digits, MeanSquare(0.5) & Box(0, 1)", ours, "tuned CVXPY", peer)


def imports(run, directory):
    """The import"""
    with tempfile.TemporaryDirectory() as cache:  # the first turn fills it with bytecode
        compiled = {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        statements = "import advsvm", "import cvxpy"
        turns = [[jobs.fresh_python("pass", s, **compiled) for s in statements] for _ in range(6)]
    ours, peer = ({"seconds": min(times)} for times in zip(*turns))
    yield Comparison("import advsvm", ours, "import cvxpy", peer)


def _most_accurate(run, data, kind, grid, tol, seconds):
    """The ``sigma`` of the grid with the best test accuracy, and its fit."""
    fits = {sigma: run(jobs.robust_svc, data, kind, sigma, tol, seconds=seconds) for sigma in grid}
    best = max(fits, key=lambda sigma: fits[sigma].get("accuracy", 0))
    others = [f"{sigma} ({_outcome(fit)})" for sigma, fit in fits.items() if sigma != best]
    return best, {**fits[best], "others": others}


def _outcome(fit):
    if "stopped" in fit:
        return fit["stopped"]
    return f"{fit['accuracy']:.3f}, {fit['seconds']:.2g} s" + ", not certified" * (not fit["ok"])


SECTIONS = {
    section.__name__: section
    for section in (small, digits, liblinear, unscaled, text, rows, worst_case, general, imports)
}
